//! All on one host: node 0 starts the others, and they talk in lines of JSON over pipes.
//!
//! A child ends when its standard input does, so none outlives node 0, however that ends.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::unix::process::CommandExt;
use std::process::{self, Command, Stdio};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::time::{Duration, Instant};
use std::{env, thread};

use serde_json::{Value, json};

use super::{Meeting, relayed};
use crate::failure::Failure;
use crate::os;

/// How long children get to leave by themselves before they are killed.
const GRACE: Duration = Duration::from_secs(3);

/// The lines that one process sends to this one.
struct Lines(Receiver<Value>);

impl Lines {
    fn read(pipe: impl Read + Send + 'static, at_end: fn()) -> io::Result<Self> {
        let (sender, receiver) = mpsc::channel();
        thread::Builder::new().spawn(move || {
            let lines = BufReader::new(pipe).lines();
            let mut messages = lines.map_while(|line| serde_json::from_str(&line.ok()?).ok());
            let _ = messages.try_for_each(|message| sender.send(message));
            at_end();
        })?;
        Ok(Self(receiver))
    }

    fn next(&self, node: usize, patience: Duration) -> Result<Value, Failure> {
        let start = Instant::now();
        loop {
            let why = match self.0.recv_timeout(Duration::from_millis(25)) {
                Ok(message) => return Ok(message),
                Err(RecvTimeoutError::Disconnected) => Some("ended unexpectedly".into()),
                Err(RecvTimeoutError::Timeout) => (start.elapsed() > patience)
                    .then(|| format!("said nothing for {patience:?}; --wait gives it longer")),
            };
            os::check_interrupt()?;
            if let Some(why) = why {
                return Err(Failure::Cluster(format!("node {node} {why}")));
            }
        }
    }
}

/// Node 0.
pub(crate) struct Parent {
    children: Vec<process::Child>,
    lines: Vec<Lines>,
    patience: Duration,
}

impl Parent {
    /// Starts this program again for each other node, with the same arguments.
    pub fn start(nodes: usize, patience: Duration) -> Result<Self, Failure> {
        let mut parent = Self { children: Vec::new(), lines: Vec::new(), patience };
        for node in 1..nodes {
            let failed = |error| Failure::Cluster(format!("cannot start node {node}: {error}"));
            parent.start_child(node).map_err(failed)?;
        }
        Ok(parent)
    }

    fn start_child(&mut self, node: usize) -> io::Result<()> {
        // In a group of its own a child gets no Ctrl-C, so node 0 decides the order of leaving.
        let mut child = Command::new(env::current_exe()?)
            .arg(format!("--child={node}"))
            .args(env::args_os().skip(1))
            .process_group(0)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()?;
        let output = child.stdout.take();
        self.children.push(child);
        self.lines.push(Lines::read(output.ok_or(io::ErrorKind::BrokenPipe)?, || {})?);
        Ok(())
    }
}

impl Meeting for Parent {
    fn node(&self) -> usize {
        0
    }

    fn exchange(&mut self, message: Value) -> Result<Vec<Value>, Failure> {
        let mut all = vec![message];
        for (lines, node) in self.lines.iter().zip(1..) {
            let line = lines.next(node, self.patience)?;
            if let Some(why) = line["gave_up"].as_str() {
                return Err(relayed(node, why));
            }
            all.push(line["said"].clone());
        }
        let line = format!("{}\n", json!(all));
        for mut input in self.children.iter().filter_map(|child| child.stdin.as_ref()) {
            // A child that has gone is missed at the next exchange.
            let _ = input.write_all(line.as_bytes());
        }
        Ok(all)
    }

    fn give_up(&mut self, _: &Failure) -> Vec<Failure> {
        self.children.iter_mut().for_each(|child| child.stdin = None);
        let deadline = Instant::now() + GRACE;
        for mut child in self.children.drain(..) {
            while matches!(child.try_wait(), Ok(None)) && Instant::now() < deadline {
                thread::sleep(Duration::from_millis(5));
            }
            let _ = child.kill();
            let _ = child.wait();
        }
        // A child that was only told to leave says that it was interrupted.
        let told = Failure::Interrupted.to_string();
        let reasons = self.lines.drain(..).zip(1..).filter_map(|(lines, node)| {
            let last = lines.0.iter().last()?;
            last["gave_up"].as_str().filter(|why| *why != told).map(|why| relayed(node, why))
        });
        reasons.collect()
    }
}

impl Drop for Parent {
    fn drop(&mut self) {
        self.give_up(&Failure::Interrupted);
    }
}

/// Any other node.
pub(crate) struct Child {
    node: usize,
    lines: Lines,
    patience: Duration,
}

impl Child {
    pub fn join(node: usize, patience: Duration) -> Result<Self, Failure> {
        let lines = Lines::read(io::stdin(), os::interrupt).map_err(Failure::cluster)?;
        // Node 0 may be waiting for a third, and is the one to say so.
        Ok(Self { node, lines, patience: patience * 2 })
    }

    fn say(line: &Value) {
        let _ = writeln!(io::stdout(), "{line}");
    }
}

impl Meeting for Child {
    fn node(&self) -> usize {
        self.node
    }

    fn exchange(&mut self, message: Value) -> Result<Vec<Value>, Failure> {
        Self::say(&json!({ "said": message }));
        serde_json::from_value(self.lines.next(0, self.patience)?).map_err(Failure::cluster)
    }

    fn give_up(&mut self, why: &Failure) -> Vec<Failure> {
        Self::say(&json!({ "gave_up": why.to_string() }));
        Vec::new()
    }
}
