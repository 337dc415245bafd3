//! Prometheus metrics and a health check, over just enough HTTP.

use std::convert::Infallible;
use std::fmt::Write;
use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinSet;

use super::Daemon;
use super::listen::{ACCEPT_PAUSE, accept};
use crate::Role;

const MAX_REQUEST_BYTES: u64 = 8 << 10;
const MAX_OPEN_REQUESTS: usize = 64;
const REQUEST_TIMEOUT: Duration = Duration::from_secs(2);

#[derive(Default)]
pub(super) struct Counter(AtomicU64);

impl Counter {
    /// Returns the new count.
    pub fn add(&self, amount: u64) -> u64 {
        self.0.fetch_add(amount, Ordering::Relaxed) + amount
    }

    fn get(&self) -> u64 {
        self.0.load(Ordering::Relaxed)
    }
}

#[derive(Default)]
pub(super) struct Counters {
    pub sessions: Counter,
    pub fencings: Counter,
    pub expired_leases: Counter,
    pub replays: Counter,
    pub dropped_connections: Counter,
}

pub(super) async fn serve(listener: Option<TcpListener>, daemon: &Arc<Daemon>) -> Infallible {
    let Some(listener) = listener else { return std::future::pending().await };
    let mut requests = JoinSet::new();
    loop {
        tokio::select! {
            Some(_) = requests.join_next() => {}
            accepted = accept(|cx| listener.poll_accept(cx)), if requests.len() < MAX_OPEN_REQUESTS => match accepted {
                Ok((stream, _)) => {
                    requests.spawn(tokio::time::timeout(REQUEST_TIMEOUT, answer(stream, daemon.clone())));
                }
                Err(_) => tokio::time::sleep(ACCEPT_PAUSE).await,
            },
        }
    }
}

async fn answer(mut stream: TcpStream, daemon: Arc<Daemon>) -> io::Result<()> {
    let mut request = Vec::new();
    let mut limited = (&mut stream).take(MAX_REQUEST_BYTES);
    while !request.windows(4).any(|end| end == b"\r\n\r\n") && !request.ends_with(b"\n\n") {
        if limited.read_buf(&mut request).await? == 0 {
            return Ok(());
        }
    }
    let mut words = request.split(|byte| b" ?".contains(byte));
    let method = words.next().unwrap_or_default();
    let (status, body) = match (method, words.next().unwrap_or_default()) {
        (b"GET" | b"HEAD", b"/metrics") => ("200 OK", render(&daemon)),
        (b"GET" | b"HEAD", b"/health" | b"/healthz") => ("200 OK", health(&daemon).1),
        (b"GET" | b"HEAD", b"/protected") => match health(&daemon) {
            (true, body) => ("200 OK", body),
            (false, body) => ("503 Service Unavailable", body),
        },
        (b"GET" | b"HEAD", _) => ("404 Not Found", "try /metrics or /health\n".into()),
        _ => ("405 Method Not Allowed", "use GET\n".into()),
    };
    let response = format!(
        "HTTP/1.1 {status}\r\nContent-Type: text/plain; version=0.0.4; charset=utf-8\r\n\
         Content-Length: {}\r\nConnection: close\r\n\r\n{}",
        body.len(),
        if method == b"HEAD" { "" } else { &body },
    );
    stream.write_all(response.as_bytes()).await
}

/// Whether the node has all its copies and could fail over, and a line for each thing that is amiss.
fn health(daemon: &Daemon) -> (bool, String) {
    let nic = daemon.fabrics.fault();
    let Some(group) = daemon.info().group else {
        return (false, nic.map_or("ok\n".into(), |fault| format!("degraded\n{fault}\n")));
    };
    let (whole, wanted) = (group.whole_copies(), group.wanted);
    let mut faults = Vec::from_iter(nic.into_iter().chain(group.problem.clone()));
    faults.extend((!group.is_complete()).then(|| format!("short of copies: {whole} of {wanted}")));
    let mut text = String::from(if faults.is_empty() { "ok\n" } else { "degraded\n" });
    let shared = group.shared_host().map(|host| format!("two copies share the host {host}"));
    for line in faults.iter().chain(&shared) {
        let _ = writeln!(text, "{line}");
    }
    (faults.is_empty(), text)
}

#[rustfmt::skip]
fn render(daemon: &Daemon) -> String {
    let (info, counters) = (daemon.info(), &daemon.counters);
    let max_sessions = daemon.pool.lock().header().geometry.max_sessions;
    let figures = daemon.pool.lock().figures();
    let tally = daemon.replica.get().map(|replica| replica.tally()).unwrap_or_default();
    let mut metrics = vec![
        ("pool_bytes", info.pool_bytes, "The size of the pool."),
        ("pool_used_bytes", info.used_bytes, "The blocks that are handed out."),
        ("pool_free_bytes", info.free_bytes, "What is left for blocks."),
        ("pool_leased_bytes", figures.leased, "Of those handed out, what clients hold idle."),
        ("pool_leaked_bytes", figures.leaked, "Of those handed out, an estimate of what clients have left behind since the last sweep."),
        ("pool_unusable_bytes", figures.unusable, "Of what is left, the holes that are too short for a node."),
        ("pool_shut", figures.is_shut.into(), "Whether it lends nothing, because it is being drained or has been."),
        ("pool_rebuilding", figures.is_rebuilding.into(), "Whether it lends nothing until `farleaf gc` has rebuilt its tables."),
        ("sessions", info.sessions.into(), "Sessions that are not finished."),
        ("sessions_max", max_sessions.into(), "The most sessions that the pool has logs for."),
        ("sessions_opened_total", counters.sessions.get(), "Sessions opened."),
        ("fencings_total", counters.fencings.get(), "Sessions that ended with no goodbye."),
        ("leases_expired_total", counters.expired_leases.get(), "Clients fenced for silence."),
        ("replays_total", counters.replays.get() + tally.replays, "Redo records replayed."),
        ("connections_dropped_total", counters.dropped_connections.get(), "Connections dropped before a session."),
        ("tcp_verbs_total", daemon.fabrics.tcp_verbs(), "Verbs run for tcp clients."),
    ];
    if let Some(group) = &info.group {
        let joined = group.posts.iter().find(|post| post.role == Role::Joining).map_or(0, |post| post.percent);
        metrics.extend([
            ("primary", (group.role == Role::Primary).into(), "Whether this server is its node's primary."),
            ("view_epoch", group.epoch, "The latest view that it knows."),
            ("copies", group.whole_copies() as u64, "The node's whole copies."),
            ("copies_wanted", group.wanted.into(), "How many it should have."),
            ("copies_share_host", group.shared_host().is_some().into(), "Whether two of them are on one host."),
            ("join_percent", joined.into(), "How much a joining server has been given."),
            ("replication_problem", group.problem.is_some().into(), "Whether etcd or a join is failing."),
            ("promotions_total", tally.promotions, "Times that this server became the primary."),
            ("copied_bytes_total", tally.copied_bytes, "Bytes sent to joining servers."),
        ]);
    }
    let mut text = String::new();
    for (name, value, help) in metrics {
        let kind = if name.ends_with("_total") { "counter" } else { "gauge" };
        let name = format!("farleaf_{name}");
        let _ = writeln!(text, "# HELP {name} {help}\n# TYPE {name} {kind}\n{name} {value}");
    }
    text
}
