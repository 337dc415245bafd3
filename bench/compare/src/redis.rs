//! A Redis server of this run's own, holding one sorted set.

use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use tempfile::TempDir;

use crate::benchmark::output;
use crate::{Result, wait_for};

const PATIENCE: Duration = Duration::from_secs(60);
const MEMBERS_PER_ZADD: usize = 10_000;

/// A prime above any count of members. Its multiples add them in no order, like Farleaf's keys.
const SCATTER: u64 = 2_654_435_761;

pub struct Redis {
    process: Child,
    port: u16,
    members: u64,
    folder: TempDir,
}

impl Drop for Redis {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}

impl Redis {
    /// Member `n` is `n` in twelve digits, as redis-benchmark writes its random numbers, and its
    /// score is `n`. Nothing is saved to disk.
    pub fn start(members: u64) -> Result<Self> {
        // To Redis, port 0 means no TCP at all, so a free port is found for it.
        let port = TcpListener::bind("127.0.0.1:0")?.local_addr()?.port();
        let folder = tempfile::tempdir()?;
        let process = Command::new("redis-server")
            .args([
                "--bind",
                "127.0.0.1",
                "--port",
                &port.to_string(),
                "--save",
                "",
                "--appendonly",
                "no",
            ])
            .args(["--disable-thp", "no", "--logfile", "log"])
            .env("MALLOC_CONF", "thp:always")
            .current_dir(folder.path())
            .stdin(Stdio::null())
            .spawn()
            .map_err(|error| format!("cannot run redis-server: {error}"))?;
        let mut redis = Self { process, port, members, folder };
        // Its own word that it listens shows that nothing else took the port meanwhile.
        wait_for("redis-server to start", PATIENCE, || {
            let log = std::fs::read_to_string(redis.folder.path().join("log")).unwrap_or_default();
            match redis.process.try_wait()? {
                Some(status) => Err(format!("redis-server ended ({status}):\n{log}").into()),
                None => Ok(log.contains("Ready to accept connections").then_some(())),
            }
        })?;
        redis.load()?;
        Ok(redis)
    }

    fn load(&self) -> Result<()> {
        let mut stream = BufReader::new(TcpStream::connect(("127.0.0.1", self.port))?);
        stream.get_ref().set_read_timeout(Some(PATIENCE))?;
        for first in (0..self.members).step_by(MEMBERS_PER_ZADD) {
            let count = (self.members - first).min(MEMBERS_PER_ZADD as u64);
            let mut request =
                format!("*{}\r\n$4\r\nZADD\r\n$3\r\nset\r\n", 2 + 2 * count).into_bytes();
            for n in (first..first + count).map(|n| n * SCATTER % self.members) {
                write!(request, "$12\r\n{n:012}\r\n$12\r\n{n:012}\r\n")?;
            }
            stream.get_mut().write_all(&request)?;
            let mut reply = String::new();
            stream.read_line(&mut reply)?;
            if reply != format!(":{count}\r\n") {
                return Err(format!("Redis answered ZADD with {reply:?}").into());
            }
        }
        Ok(())
    }

    /// The rate of `requests` of `command` on one connection.
    pub fn rate(&self, command: &str, pipeline: u64, requests: u64) -> Result<f64> {
        let (port, members) = (self.port, self.members);
        let requests = requests.next_multiple_of(pipeline);
        let args = format!(
            "-h 127.0.0.1 -p {port} -c 1 -P {pipeline} -n {requests} -r {members} --csv {command}"
        );
        let table = output(Command::new("redis-benchmark").args(args.split_whitespace()))?;
        let rate =
            table.lines().last().and_then(|line| line.split('"').nth(3)?.parse::<f64>().ok());
        Ok(rate
            .filter(|rate| rate.is_finite())
            .ok_or_else(|| format!("redis-benchmark printed {table:?}"))?)
    }

    pub fn version() -> Result<String> {
        let text = output(Command::new("redis-server").arg("--version"))?;
        Ok(text.split_whitespace().find_map(|word| word.strip_prefix("v=")).unwrap_or("").into())
    }
}
