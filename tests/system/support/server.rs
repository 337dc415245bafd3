//! A real `memory-server` process.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::process::Command;

use super::{PATIENCE, Process, binary, fabric, own_loopback};

pub struct ServerProcess {
    pub process: Process,
    pub address: String,
    flags: Vec<String>,
}

impl ServerProcess {
    /// Starts a server. Unless `flags` say otherwise it lends 64 MiB over the fabric under test,
    /// on a free loopback port.
    pub fn start(flags: &[&str]) -> Self {
        let process = Process::spawn(Self::command(flags));
        let ready = process.line();
        let address = ready.strip_prefix("ready farleaf://").expect(&ready).to_owned();
        Self { process, address, flags: flags.iter().map(|&flag| flag.into()).collect() }
    }

    /// The exit code and standard error of a server that must refuse to start.
    #[track_caller]
    pub fn refusal(flags: &[&str]) -> (i32, String) {
        let mut process = Process::spawn(Self::command(flags));
        assert_eq!(process.next_line(), None, "it started with {flags:?}");
        (process.wait().code().unwrap(), process.stderr())
    }

    fn command(flags: &[&str]) -> Command {
        let mut command = binary("memory-server");
        command.args(flags);
        let defaults = [
            ("--listen", format!("{}:0", own_loopback())),
            ("--size", "64MiB".into()),
            ("--fabric", fabric().to_string()),
            ("--metrics", "127.0.0.1:0".into()),
        ];
        for (flag, value) in defaults.iter().filter(|(flag, _)| !flags.contains(flag)) {
            command.args([flag, value.as_str()]);
        }
        command
    }

    pub fn url(&self) -> String {
        format!("farleaf://{}", self.address)
    }

    /// Stops it with SIGTERM, which must go well.
    pub fn terminate(&mut self) {
        self.process.signal(libc::SIGTERM);
        self.process.succeed();
    }

    /// Starts it again, after it has ended, with the same flags and address.
    pub fn restart(&mut self) {
        let mut flags = Vec::from_iter(self.flags.iter().map(String::as_str));
        if !flags.contains(&"--listen") {
            flags.extend(["--listen", &self.address]);
        }
        *self = Self::start(&flags);
    }

    /// The whole HTTP response to a GET of `path` on its metrics port.
    pub fn http_get(&self, path: &str) -> String {
        let log = self.process.stderr();
        let address = log.split("http://").nth(1).and_then(|rest| rest.split('/').next());
        let mut stream = TcpStream::connect(address.expect(&log)).unwrap();
        stream.set_read_timeout(Some(PATIENCE)).unwrap();
        write!(stream, "GET {path} HTTP/1.1\r\nHost: farleaf\r\n\r\n").unwrap();
        let mut response = String::new();
        stream.read_to_string(&mut response).unwrap();
        response
    }

    /// The value of the metric `farleaf_<name>`.
    pub fn metric(&self, name: &str) -> u64 {
        let (metrics, prefix) = (self.http_get("/metrics"), format!("farleaf_{name} "));
        let value = metrics.lines().find_map(|line| line.strip_prefix(&prefix));
        value.expect(&metrics).parse().unwrap()
    }
}

/// The URL that names all of `servers`.
pub fn url_of<'a>(servers: impl IntoIterator<Item = &'a ServerProcess>) -> String {
    let addresses = Vec::from_iter(servers.into_iter().map(|server| server.address.as_str()));
    format!("farleaf://{}", addresses.join(","))
}
