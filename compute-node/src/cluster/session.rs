//! A session with one server: its control calls, and all that ends with it.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64};

use farleaf_common::control::upkeep::Season;
use farleaf_common::control::{FabricKind, Grant, Notice, Reply, Request, SessionState, Version};
use farleaf_common::ids::{MAX_POOL_BYTES, NodeId, RegionId, SessionId};
use farleaf_common::probe::{Mark, mark};
use farleaf_fabric::sync::Mutex;
use farleaf_fabric::{BoxFuture, CasTarget, Connection, Control, Fabric, ReadyFabric, Verb, log};

use super::batch::Batch;
use super::lock_queues::{LocalLocks, Offer};
use super::log::Log;
use super::mirrors::Mirrors;
use super::op::{Attempt, Fault};
use super::share::Share;
use super::shared_reads::SharedReads;
use super::shelves::Shelves;
use super::spares::Spares;
use crate::counters::Tallies;
use crate::{Error, Result};

/// The largest lock table that a server may announce.
const MAX_LOCKS: u32 = 1 << 24;
/// How many finished sessions are remembered, to save asking about each of their locks.
const REMEMBERED_SESSIONS: usize = 16;

pub(crate) struct Session {
    pub region: RegionId,
    pub node: NodeId,
    pub grant: Grant,
    pub kind: FabricKind,
    pub fabric: Arc<dyn Fabric>,
    /// The same fabric, if a thread runs its own verbs on it.
    pub ready: Option<ReadyFabric>,
    /// Its part on the followers, if the node is replicated.
    pub mirrors: Option<Mirrors>,
    pub locks: LocalLocks<Offer>,
    pub log: Log,
    pub shelves: Shelves,
    pub shared_reads: SharedReads,
    pub(super) spares: Spares,
    pub(super) share: Share,
    pub(super) season: Mutex<Season>,
    pub(super) reported_idle: AtomicU64,
    version: Version,
    control: Box<dyn Control>,
    open: AtomicBool,
    /// Whether new attempts may use it. This is cleared first when it ends.
    pub(super) is_offered: AtomicBool,
    finished: Mutex<Vec<SessionId>>,
    tallies: Arc<Tallies>,
}

/// The words in each pool that clients set once, by CAS.
#[derive(Clone, Copy)]
pub(crate) enum Root {
    /// On node 0: the offset of the catalog's anchor.
    Catalog = 0,
    /// On other nodes: the id of the pool whose catalog lists this one.
    EnrolledIn = 1,
}

pub(crate) fn unavailable(node: NodeId, reason: impl ToString) -> Error {
    Error::Unavailable { node: node.0, reason: reason.to_string() }
}

impl Session {
    pub fn new(
        region: RegionId,
        (connection, mirrors): (Connection, Option<Mirrors>),
        tallies: Arc<Tallies>,
    ) -> Result<Self> {
        let Connection { server, version, grant, fabric, control } = connection;
        let is_sound = grant.session.0 != 0
            && grant.lock_count.is_power_of_two()
            && grant.lock_count <= MAX_LOCKS
            && (1..=64).contains(&grant.log_slots)
            && grant.log_offset.max(grant.roots_offset) < MAX_POOL_BYTES;
        if !is_sound {
            drop(control.close());
            let reason =
                format!("{} granted a session that makes no sense: {grant:?}", server.node);
            return Err(Error::protocol(reason));
        }
        let spares = Spares::default();
        spares.set_open(version == Version::First);
        Ok(Self {
            region,
            node: server.node,
            kind: fabric.kind(),
            ready: fabric.clone().into_ready(),
            fabric,
            mirrors,
            locks: LocalLocks::new(grant.lock_count),
            log: Log::new(&grant),
            shelves: Shelves::default(),
            shared_reads: SharedReads::default(),
            spares,
            season: Mutex::default(),
            reported_idle: AtomicU64::new(0),
            share: Share::new(&server),
            version,
            grant,
            control,
            open: AtomicBool::new(true),
            is_offered: AtomicBool::new(true),
            finished: Mutex::default(),
            tallies,
        })
    }

    #[inline(always)]
    pub fn id(&self) -> SessionId {
        self.grant.session
    }

    #[inline(always)]
    pub fn is_open(&self) -> bool {
        self.open.load(Acquire)
    }

    /// How many bytes of blocks this session may hold idle. It shrinks as the pool fills and as
    /// sessions join.
    #[inline]
    pub fn allowance(&self) -> u64 {
        self.share.allowance()
    }

    pub(super) fn version(&self) -> Version {
        self.version
    }

    pub(super) fn next_notice(&self, last: Notice) -> BoxFuture<Option<Notice>> {
        self.control.next_notice(last)
    }

    /// Runs one batch on the queued port.
    pub fn run<'a, 'v>(&'a self, verbs: &'a mut [Verb<'v>]) -> Batch<'a, 'v> {
        Batch::post(self, self.tallies.mine(), verbs)
    }

    /// Sets a root word unless it is set, and returns what it now holds.
    pub async fn claim_root(self: &Arc<Self>, root: Root, value: u64) -> Attempt<u64> {
        if self.mirrors.is_some() {
            let reply = self.call(Request::ClaimRoot { index: root as u8, value }).await;
            let Reply::Root(held) = reply.map_err(Fault::retrying)? else {
                return Err(self.bad_reply().into());
            };
            return Ok(held);
        }
        let mut found = 0;
        let target = CasTarget::Pool(self.grant.roots_offset + 8 * root as u64);
        self.run(&mut [Verb::Cas { target, expect: 0, swap: value, found: &mut found }]).await?;
        Ok(if found == 0 { value } else { found })
    }

    /// Sends a request now. A failure ends the session; a refusal does not.
    pub fn call(self: &Arc<Self>, request: Request) -> BoxFuture<Result<Reply>> {
        let (session, mut reply) = (self.clone(), self.control.call(request));
        if let Some(mirrors) = &self.mirrors {
            reply = mirrors.unless_ended(reply);
        }
        Box::pin(async move {
            match reply.await {
                Ok(Reply::Refused(reason)) => {
                    Err(Error::protocol(format!("{}: {reason}", session.node)))
                }
                Ok(reply) => Ok(reply),
                Err(ended) => {
                    session.lose(&ended);
                    Err(unavailable(session.node, ended))
                }
            }
        })
    }

    /// The error for a reply that does not answer its request.
    pub fn bad_reply(&self) -> Error {
        let reason = format!("{} gave a reply that does not fit the request", self.node);
        self.lose(&reason);
        Error::protocol(reason)
    }

    pub fn knows_finished(&self, holder: SessionId) -> bool {
        self.finished.lock().contains(&holder)
    }

    /// Asks the server whether the holder of a lock can still write.
    pub async fn inquire(self: &Arc<Self>, holder: SessionId) -> Result<SessionState> {
        let Reply::Session(state) = self.call(Request::Inquire(holder)).await? else {
            return Err(self.bad_reply());
        };
        if state == SessionState::Finished {
            let mut finished = self.finished.lock();
            finished.truncate(REMEMBERED_SESSIONS - 1);
            finished.insert(0, holder);
        }
        Ok(state)
    }

    /// Notices a control connection that has gone down while the session was idle.
    pub fn check_control(&self) {
        if !self.control.is_open() {
            self.lose(&"the control connection is down");
        }
    }

    /// Once this returns nothing more is sent, even if another thread began to end the session and
    /// has got no further. A block that was given back then could be lent under a WRITE in flight.
    pub(super) fn lose(&self, reason: &dyn std::fmt::Display) {
        self.is_offered.store(false, SeqCst);
        if self.open.swap(false, SeqCst) {
            mark(Mark::SessionLost);
            self.tallies.mine().sessions_lost.add(1);
            log!(warn, node = self.node.0, session = self.id().0, %reason, "session lost");
        }
        drop(self.close());
    }

    /// Ends the session now. The future tells when the server has finished it.
    pub fn close(&self) -> BoxFuture<()> {
        self.is_offered.store(false, SeqCst);
        self.open.store(false, SeqCst);
        self.mirrors.iter().for_each(Mirrors::close);
        self.control.close()
    }
}

#[cfg(test)]
mod tests {
    use std::future::{pending, ready};
    use std::sync::atomic::AtomicU32;
    use std::sync::mpsc;

    use farleaf_common::block::Lent;
    use farleaf_common::ids::{Incarnation, PoolId};
    use farleaf_fabric::SessionEnded;

    use super::super::region::{Member, Region};
    use super::super::{CATALOG_REGION, void};
    use super::*;

    /// A control connection whose first `close` is held up before it takes effect.
    struct SlowToClose {
        gate: Mutex<Option<mpsc::SyncSender<()>>>,
        is_open: AtomicBool,
        sent: Arc<AtomicU32>,
    }

    impl Control for SlowToClose {
        fn call(&self, _: Request) -> BoxFuture<Result<Reply, SessionEnded>> {
            self.sent.fetch_add(self.is_open().into(), SeqCst);
            Box::pin(pending())
        }

        fn next_notice(&self, _: Notice) -> BoxFuture<Option<Notice>> {
            Box::pin(pending())
        }

        fn is_open(&self) -> bool {
            self.is_open.load(SeqCst)
        }

        fn close(&self) -> BoxFuture<()> {
            let gate = self.gate.lock().take();
            gate.inspect(|gate| (0..2).for_each(|_| gate.send(()).unwrap()));
            self.is_open.store(false, SeqCst);
            Box::pin(ready(()))
        }
    }

    #[test]
    fn no_block_is_given_back_through_a_session_that_another_thread_is_still_closing() {
        let ((gate, passes), sent) = (mpsc::sync_channel(0), Arc::<AtomicU32>::default());
        let control =
            SlowToClose { gate: Mutex::new(Some(gate)), is_open: true.into(), sent: sent.clone() };
        let member = Member { node: NodeId(0), pool: PoolId(1), address: String::new() };
        let void = void::connection(&Region::new(CATALOG_REGION, member));
        let connection = Connection { control: Box::new(control), ..void };
        let session = Session::new(CATALOG_REGION, (connection, None), Arc::default()).unwrap();
        let (session, block) =
            (Arc::new(session), Lent { offset: 64, incarnation: Incarnation(1) });
        session.return_leases(&[block]);
        std::thread::scope(|scope| {
            scope.spawn(|| session.lose(&"a batch failed"));
            passes.recv().unwrap();
            session.lose(&"so did another");
            session.return_leases(&[block]);
            passes.recv().unwrap();
        });
        assert_eq!(sent.load(SeqCst), 1);
    }
}
