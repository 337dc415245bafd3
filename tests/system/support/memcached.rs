//! A real memcached of one test's own. Tests that use it are ignored by default, have `memcached`
//! in their names, and fail if it is not installed.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::net::TcpStream;
use std::process::Command;

use super::{PATIENCE, Process, eventually, own_loopback};

pub struct Memcached {
    pub process: Process,
    pub address: String,
}

impl Memcached {
    pub fn start() -> Self {
        // To memcached, port -1 means any free one.
        Self::start_at(&own_loopback(), "-1")
    }

    fn start_at(host: &str, port: &str) -> Self {
        let directory = tempfile::tempdir().unwrap();
        let port_file = directory.path().join("port");
        let mut command = Command::new("memcached");
        // Only root heeds -u. Becoming another user would untie it from this process.
        command.args(["-l", host, "-p", port, "-U", "0", "-t", "1", "-u", "root"]);
        command.env("MEMCACHED_PORT_FILENAME", &port_file);
        let process = Process::spawn(command);
        eventually("memcached listens", || port_file.exists());
        let listening = fs::read_to_string(port_file).unwrap();
        let port = listening.split_whitespace().last().unwrap();
        Self { process, address: format!("{host}:{port}") }
    }

    /// The URL of the cluster with the default name.
    pub fn url(&self) -> String {
        format!("memcached://{}", self.address)
    }

    /// Starts it again, after it has ended: empty, and at the same address.
    pub fn restart(&mut self) {
        let (host, port) = self.address.split_once(':').unwrap();
        *self = Self::start_at(host, port);
    }

    /// Sends a command of the text protocol, and returns the first line of the answer.
    pub fn command(&self, command: &str) -> String {
        let mut stream = TcpStream::connect(&self.address).unwrap();
        stream.set_read_timeout(Some(PATIENCE)).unwrap();
        stream.write_all(format!("{command}\r\n").as_bytes()).unwrap();
        BufReader::new(stream).lines().next().unwrap().unwrap()
    }

    /// Stores a value that never expires.
    pub fn set(&self, key: &str, value: &str) {
        assert_eq!(self.command(&format!("set {key} 0 0 {}\r\n{value}", value.len())), "STORED");
    }
}
