//! A session with no tree on top: single verbs and requests.

use farleaf_common::block::Lent;
use farleaf_common::control::{Reply, Request, SessionState};
use farleaf_common::ids::SessionId;
use farleaf_fabric::drive::block_on;
use farleaf_fabric::net::NetHost;
use farleaf_fabric::{CasTarget, Connection, FabricError, Host, Verb, run};

pub struct RawSession {
    pub connection: Connection,
    _host: NetHost,
}

impl RawSession {
    /// Opens a session with the first server of `url`.
    #[track_caller]
    pub fn open(url: &str) -> Self {
        let host = super::host(url);
        let address = block_on(host.discover()).unwrap().remove(0);
        Self { connection: block_on(host.connect(&address)).unwrap(), _host: host }
    }

    pub fn id(&self) -> SessionId {
        self.connection.grant.session
    }

    #[track_caller]
    pub fn call(&self, request: Request) -> Reply {
        block_on(self.connection.control.call(request)).unwrap()
    }

    #[track_caller]
    pub fn allocate(&self, size: u32) -> Lent {
        match self.call(Request::Allocate { size, count: 1 }) {
            Reply::Blocks { blocks, .. } => blocks[0],
            other => panic!("{other:?}"),
        }
    }

    #[track_caller]
    pub fn state_of(&self, session: SessionId) -> SessionState {
        match self.call(Request::Inquire(session)) {
            Reply::Session(state) => state,
            other => panic!("{other:?}"),
        }
    }

    #[track_caller]
    pub fn read(&self, offset: u64, len: usize) -> Vec<u8> {
        let mut bytes = vec![0; len];
        self.run(&mut [Verb::Read { offset, into: &mut bytes }]).unwrap();
        bytes
    }

    /// Returns once the bytes are in memory.
    pub fn write(&self, offset: u64, from: &[u8]) -> Result<(), FabricError> {
        self.run(&mut [Verb::Write { offset, from }, Verb::Read { offset, into: &mut [0; 8] }])
    }

    /// Returns what the lock held.
    #[track_caller]
    pub fn cas_lock(&self, lock: u32, expect: u64, swap: u64) -> u64 {
        let (target, mut found) = (CasTarget::Lock(lock), 0);
        self.run(&mut [Verb::Cas { target, expect, swap, found: &mut found }]).unwrap();
        found
    }

    fn run(&self, verbs: &mut [Verb<'_>]) -> Result<(), FabricError> {
        block_on(run(&*self.connection.fabric, verbs))
    }
}
