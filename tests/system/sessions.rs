//! A session is finished only once its client can write no more and its log is replayed.

use std::io::stdin;
use std::time::Duration;

use farleaf_common::control::{FabricKind, Request, SessionState};
use farleaf_common::ids::SessionId;
use farleaf_common::redo::Redo;
use farleaf_fabric::drive::block_on;
use farleaf_fabric::tcp::MAX_CONNECTIONS;
use farleaf_fabric::{ConnectError, FabricError, Host};

use crate::support::{self, Children, Process, RawSession, ServerProcess, eventually, fabric};

const LOCK: u32 = 5;
const NEW: [u8; 56] = [7; 56];

/// A client that stops halfway through a logged write, holding a lock.
pub struct HalfWriter {
    pub process: Process,
    pub session: SessionId,
    target: u64,
}

impl HalfWriter {
    /// Told to go on, the child waits to find itself fenced, and then tries to write.
    pub fn children() -> Children {
        support::children(|arguments| {
            let raw = RawSession::open(arguments[0]);
            let target = raw.allocate(64).offset + 8;
            assert_eq!(raw.cas_lock(LOCK, 0, raw.id().0), 0);
            let record = Redo { target, image: &NEW }.encode(raw.id(), 1);
            raw.write(raw.connection.grant.log_offset, &record).unwrap();
            raw.write(target, &NEW[..16]).unwrap();
            println!("{} {target}", raw.id().0);
            stdin().lines().next();
            eventually("the session ends", || !raw.connection.control.is_open());
            assert!(raw.write(target, &[9; 56]).is_err());
        })
    }

    pub fn start(children: &Children, url: &str) -> Self {
        let process = children.spawn(&[url]);
        let line = process.line();
        let (session, target) = line.split_once(' ').unwrap();
        Self {
            process,
            session: SessionId(session.parse().unwrap()),
            target: target.parse().unwrap(),
        }
    }

    pub fn assert_untouched(&self, watcher: &RawSession) {
        let pid = (watcher.connection.fabric.kind() == FabricKind::Shm).then(|| self.process.pid());
        assert_eq!(watcher.state_of(self.session), SessionState::Unfinished { pid });
        assert_eq!(watcher.read(self.target, 56), [&NEW[..16], &[0; 40]].concat());
        assert_eq!(watcher.cas_lock(LOCK, 0, 0), self.session.0);
    }

    pub fn await_recovery(&self, watcher: &RawSession) {
        eventually("it is finished", || watcher.state_of(self.session) == SessionState::Finished);
        assert_eq!(watcher.read(self.target, 56), NEW);
    }
}

#[test]
fn a_killed_clients_half_done_write_is_finished_for_it() {
    let children = HalfWriter::children();
    let server = ServerProcess::start(&[]);
    let watcher = RawSession::open(&server.url());
    let mut writer = HalfWriter::start(&children, &server.url());
    writer.assert_untouched(&watcher);
    writer.process.kill();
    writer.await_recovery(&watcher);
    assert_eq!(watcher.cas_lock(LOCK, writer.session.0, 0), writer.session.0);
    assert_eq!(
        ["fencings_total", "replays_total", "sessions"].map(|m| server.metric(m)),
        [1, 1, 1]
    );
}

#[test]
fn a_stopped_client_loses_its_lease_except_on_shm_and_an_idle_one_keeps_it() {
    let children = HalfWriter::children();
    let server = ServerProcess::start(&["--lease", "1500ms"]);
    let (idle, watcher) = (RawSession::open(&server.url()), RawSession::open(&server.url()));
    let mut writer = HalfWriter::start(&children, &server.url());
    writer.process.freeze();
    if fabric() == FabricKind::Shm {
        std::thread::sleep(Duration::from_secs(2));
        writer.assert_untouched(&watcher);
    } else {
        writer.await_recovery(&watcher);
        writer.process.thaw();
        writer.process.succeed();
        writer.await_recovery(&watcher);
        assert_eq!(server.metric("leases_expired_total"), 1);
    }
    idle.allocate(64);
}

#[test]
fn a_server_that_was_stopped_does_not_blame_its_clients() {
    let mut server = ServerProcess::start(&["--lease", "1500ms"]);
    let raw = RawSession::open(&server.url());
    server.process.freeze();
    std::thread::sleep(Duration::from_secs(2));
    server.process.thaw();
    assert_eq!(server.metric("fencings_total"), 0);
    raw.allocate(64);
}

#[test]
fn a_closed_session_is_finished_and_its_last_requests_are_served() {
    let cluster = support::cluster(1, 16 << 20);
    let (raw, watcher) = (RawSession::open(cluster.url()), RawSession::open(cluster.url()));
    drop(raw.connection.control.call(Request::Allocate { size: 64, count: 3 }));
    block_on(raw.connection.control.close());
    assert_eq!(watcher.state_of(raw.id()), SessionState::Finished);
    assert_eq!(raw.write(raw.connection.grant.log_offset, &[1; 8]), Err(FabricError::Closed));
    assert!(block_on(raw.connection.control.call(Request::AbortSweep)).is_err());
    let info =
        block_on(support::host(cluster.url()).describe(cluster.servers()[0].address())).unwrap();
    assert_eq!((info.used_bytes, info.sessions), (192, 1));
}

#[test]
fn a_client_sees_its_server_go() {
    for kill in [true, false] {
        let mut server = ServerProcess::start(&[]);
        let raw = RawSession::open(&server.url());
        if kill {
            server.process.kill()
        } else {
            server.terminate()
        }
        eventually("the session ends", || !raw.connection.control.is_open());
        eventually("the fabric closes", || {
            raw.write(raw.connection.grant.log_offset, &[0; 8]).is_err()
        });
        let error = block_on(support::host(&server.url()).describe(&server.address)).unwrap_err();
        assert!(matches!(&error, ConnectError::Unreachable(why) if why.contains(&server.address)));
    }
}

#[test]
fn a_full_server_says_so_and_admits_again_when_a_session_ends() {
    let server = ServerProcess::start(&["--max-sessions", "1"]);
    let raw = RawSession::open(&server.url());
    let error = block_on(support::host(&server.url()).connect(&server.address)).err().unwrap();
    assert!(matches!(&error, ConnectError::Unreachable(why) if why.contains("--max-sessions")));
    block_on(raw.connection.control.close());
    assert!(RawSession::open(&server.url()).id() > raw.id());
}

#[test]
fn the_url_or_else_the_best_fabric_is_chosen() {
    let both = memory_server::LocalCluster::start(1).unwrap();
    let kind = |query| RawSession::open(&format!("{}{query}", both.url())).connection.fabric.kind();
    assert_eq!(["", "?fabric=tcp"].map(kind), [FabricKind::Shm, FabricKind::Tcp]);
    let host = support::host(&format!("{}?fabric=rdma", both.url()));
    let error = block_on(host.connect(both.servers()[0].address())).err().unwrap();
    assert!(
        matches!(&error, ConnectError::Refused(_, why) if why.contains("shm and tcp, not rdma"))
    );
}

#[test]
fn a_count_of_connections_past_the_limit_is_refused() {
    let cluster = support::cluster(1, 8 << 20);
    for count in [0, MAX_CONNECTIONS + 1] {
        let refused = farleaf::Client::builder().connections(count).connect(cluster.url());
        assert!(refused.unwrap_err().to_string().ends_with(&format!("not {count}")));
    }
}
