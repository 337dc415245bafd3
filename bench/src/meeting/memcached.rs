//! One process a host, meeting through memcached.
//!
//! A process takes the lowest free *seat*, which is its node id, by adding the key
//! `<cluster>/benchmark/seat/<id>` with a random token and a short expiry. It renews the seat while
//! it lives. The run is named by a hash of all the tokens, and its barriers are keys under that
//! name. So nothing that an earlier run left can be taken for part of this one, and the seat of a
//! process that was killed comes free by itself.

use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use farleaf_common::rendezvous;
use memcache::{Client, CommandError, MemcacheError};
use serde_json::Value;

use super::{Meeting, relayed};
use crate::failure::Failure;
use crate::os;

const SEAT_SECONDS: u32 = 6;
const NOTICE_SECONDS: u32 = 120;
const RENEW_EVERY: Duration = Duration::from_secs(1);
const RETRY_FOR: Duration = Duration::from_secs(2);

/// How long a seat may be missing, as after a flush, before its process is taken for dead.
const MAX_ABSENCE: Duration = Duration::from_secs(3);

/// The pauses between looks at memcached grow from the first of these to the second.
const MIN_PAUSE: Duration = Duration::from_micros(500);
const MAX_PAUSE: Duration = Duration::from_millis(20);

pub(crate) struct Memcached {
    board: Board,
    node: usize,
    /// Each node's token, once all have met.
    tokens: Vec<String>,
    step: u64,
    patience: Duration,
    /// This process's last two messages. No process can be further behind than that.
    notices: Arc<Mutex<Vec<(String, String)>>>,
    renewer: Option<(mpsc::Sender<()>, JoinHandle<()>)>,
}

#[derive(Clone)]
struct Board {
    connection: Arc<Mutex<rendezvous::Board>>,
    address: String,
    prefix: String,
}

impl Board {
    fn new(address: &str, cluster: &str) -> Self {
        Self {
            connection: Arc::new(Mutex::new(rendezvous::Board::new(address, cluster))),
            address: address.into(),
            prefix: format!("{cluster}/benchmark"),
        }
    }

    /// A busy host or a restart of memcached may fail a call, and every call here can be repeated.
    fn call<T>(&self, work: impl Fn(&Client) -> Result<T, MemcacheError>) -> Result<T, Failure> {
        let pacer = Pacer(Instant::now());
        loop {
            let outcome = self.connection.lock().map_err(Failure::cluster)?.call(&work);
            if outcome.is_ok() || pacer.pause()? > RETRY_FOR {
                return outcome.map_err(Failure::cluster);
            }
        }
    }

    fn seat(&self, node: usize) -> String {
        format!("{}/seat/{node}", self.prefix)
    }

    fn get(&self, key: &str) -> Result<Option<String>, Failure> {
        let bytes: Option<Vec<u8>> = self.call(|client| client.get(key))?;
        Ok(bytes.map(|bytes| String::from_utf8_lossy(&bytes).into_owned()))
    }

    fn set(&self, key: &str, value: &str, seconds: u32) -> Result<(), Failure> {
        self.call(|client| client.set(key, value, seconds))
    }

    fn take_seat(&self, node: usize, token: &str) -> Result<bool, Failure> {
        self.call(|client| match client.add(&self.seat(node), token, SEAT_SECONDS) {
            Err(MemcacheError::CommandError(CommandError::KeyExists)) => Ok(()),
            added => added,
        })?;
        Ok(self.get(&self.seat(node))?.is_some_and(|holder| holder == token))
    }
}

/// Paces a wait, and ends it on Ctrl-C.
struct Pacer(Instant);

impl Pacer {
    fn pause(&self) -> Result<Duration, Failure> {
        thread::sleep((self.0.elapsed() / 8).clamp(MIN_PAUSE, MAX_PAUSE));
        os::check_interrupt().map(|()| self.0.elapsed())
    }
}

impl Memcached {
    /// Takes a seat, and returns once all `nodes` are there.
    pub fn join(
        address: &str,
        cluster: &str,
        nodes: usize,
        patience: Duration,
    ) -> Result<Self, Failure> {
        let board = Board::new(address, cluster);
        let token =
            format!("{:032x} of {nodes}", fastrand::u128(..) ^ u128::from(std::process::id()));
        let pacer = Pacer(Instant::now());
        let node = 'seated: loop {
            for node in 0..nodes {
                if board.take_seat(node, &token)? {
                    break 'seated node;
                }
            }
            if pacer.pause()? > patience {
                return Err(Failure::Cluster(format!(
                    "another run held all {nodes} node ids for {patience:?}; let it end, or give \
                     this one its own --cluster"
                )));
            }
        };
        let mut meeting = Self {
            board,
            node,
            tokens: Vec::new(),
            step: 0,
            patience,
            notices: Arc::default(),
            renewer: None,
        };
        meeting.keep_renewing(token)?;
        meeting.gather(nodes, &pacer)?;
        Ok(meeting)
    }

    fn keep_renewing(&mut self, token: String) -> Result<(), Failure> {
        let (board, node, notices) = (self.board.clone(), self.node, self.notices.clone());
        let (sender, receiver) = mpsc::channel();
        // Failures are left for the main thread to meet and report.
        let renew = move || {
            let is_ours =
                || board.get(&board.seat(node)).is_ok_and(|t| t.is_none_or(|t| t == token));
            while receiver.recv_timeout(RENEW_EVERY) == Err(RecvTimeoutError::Timeout) {
                if is_ours() {
                    let _ = board.set(&board.seat(node), &token, SEAT_SECONDS);
                    for (key, value) in notices.lock().map(|all| all.clone()).unwrap_or_default() {
                        let _ = board.set(&key, &value, NOTICE_SECONDS);
                    }
                }
            }
            if is_ours() {
                let _ = board.call(|client| client.delete(&board.seat(node)));
            }
        };
        self.renewer =
            Some((sender, thread::Builder::new().spawn(renew).map_err(Failure::cluster)?));
        Ok(())
    }

    /// Waits until every seat is held by a process that has seen these same holders.
    fn gather(&mut self, nodes: usize, pacer: &Pacer) -> Result<(), Failure> {
        let mut agreed_at = Duration::ZERO;
        loop {
            let seats = (0..nodes).map(|node| self.board.get(&self.board.seat(node)));
            let tokens: Vec<String> =
                seats.filter_map(Result::transpose).collect::<Result<_, _>>()?;
            let seated = tokens.len();
            let alike = tokens.iter().all(|token| token.ends_with(&format!(" of {nodes}")));
            if seated == nodes && tokens != self.tokens {
                self.tokens = tokens;
                self.post(&Value::Null)?;
            }
            let greeted = |node| self.board.get(&self.key(node, "0")).map(|found| found.is_some());
            if !self.tokens.is_empty()
                && (0..nodes).try_fold(true, |all, n| Ok::<_, Failure>(all && greeted(n)?))?
            {
                return Ok(());
            }
            let waited = pacer.pause()?;
            agreed_at = if alike { waited } else { agreed_at };
            if waited - agreed_at > Duration::from_secs(SEAT_SECONDS.into()) + RENEW_EVERY {
                return Err(Failure::Usage(format!(
                    "another process is here for a run of other than {nodes} nodes; give all the \
                     same command, or give this run its own --cluster"
                )));
            }
            if waited > self.patience {
                return Err(Failure::Cluster(format!(
                    "only {seated} of {nodes} processes came to memcached at {} in {:?}; run the \
                     same command on each host, or raise --wait",
                    self.board.address, self.patience
                )));
            }
        }
    }

    fn key(&self, node: usize, what: &str) -> String {
        let run = self
            .tokens
            .iter()
            .fold(0, |hash, token| crate::keys::hash_bytes(token.as_bytes(), hash));
        format!("{}/{run:016x}/{node}/{what}", self.board.prefix)
    }

    fn post(&self, message: &Value) -> Result<(), Failure> {
        let notice = (self.key(self.node, &self.step.to_string()), message.to_string());
        self.board.set(&notice.0, &notice.1, NOTICE_SECONDS)?;
        let mut notices = self.notices.lock().map_err(Failure::cluster)?;
        notices.insert(0, notice);
        notices.truncate(2);
        Ok(())
    }

    fn hear(&self, node: usize) -> Result<Value, Failure> {
        let (pacer, mut seen_at) = (Pacer(Instant::now()), Duration::ZERO);
        let key = self.key(node, &self.step.to_string());
        loop {
            if let Some(text) = self.board.get(&key)? {
                let garbled =
                    |_| Failure::Cluster(format!("memcached garbled node {node}'s message"));
                return serde_json::from_str(&text).map_err(garbled);
            }
            if let Some(why) = self.board.get(&self.key(node, "gave-up"))? {
                return Err(relayed(node, &why));
            }
            let waited = pacer.pause()?;
            if self.board.get(&self.board.seat(node))?.as_ref() == Some(&self.tokens[node]) {
                seen_at = waited;
            }
            if waited - seen_at > MAX_ABSENCE {
                return Err(Failure::Cluster(format!(
                    "node {node} has died or lost touch with memcached"
                )));
            }
            if waited > self.patience {
                let why = format!(
                    "node {node} said nothing for {:?}; --wait gives it longer",
                    self.patience
                );
                return Err(Failure::Cluster(why));
            }
        }
    }
}

impl Meeting for Memcached {
    fn node(&self) -> usize {
        self.node
    }

    fn exchange(&mut self, message: Value) -> Result<Vec<Value>, Failure> {
        self.step += 1;
        self.post(&message)?;
        (0..self.tokens.len()).map(|node| self.hear(node)).collect()
    }

    fn give_up(&mut self, why: &Failure) -> Vec<Failure> {
        let key = |node| self.key(node, "gave-up");
        if self.board.set(&key(self.node), &why.to_string(), NOTICE_SECONDS).is_err() {
            return Vec::new();
        }
        (0..self.tokens.len())
            .filter(|&node| node != self.node)
            .map_while(|node| Some((node, self.board.get(&key(node)).ok()?)))
            .filter_map(|(node, why)| Some(relayed(node, &why?)))
            .collect()
    }
}

impl Drop for Memcached {
    fn drop(&mut self) {
        if let Some((sender, renewer)) = self.renewer.take() {
            drop(sender);
            let _ = renewer.join();
        }
    }
}
