//! A region, and how a session with its server is opened: once, however many threads ask.

use std::sync::atomic::Ordering::{Acquire, Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use farleaf_common::control::ServerInfo;
use farleaf_common::control::upkeep::Chore;
use farleaf_common::ids::{MAX_POOL_BYTES, NodeId, PoolId, RegionId};
use farleaf_common::probe::{Mark, mark};
use farleaf_fabric::sync::Mutex;
use farleaf_fabric::{BoxFuture, ConnectError, Shared, WeakShared, log};
use futures_util::FutureExt;
use futures_util::future::select;

use super::close::client_closed;
use super::frees::Frees;
use super::op::{Effort, Op};
use super::session::{Session, unavailable};
use super::{CATALOG_REGION, Cluster, void};
use crate::sync::{Published, epoch};
use crate::{Error, Result};

/// How long a region counts as lost before its server is asked again. It may yet be restarted with
/// the right pool file.
const LOST_FOR: Duration = Duration::from_secs(1);
/// How long a leaving client waits for a session that is being opened, so as to end it properly.
const OPENING_GRACE: Duration = Duration::from_millis(250);

/// Which pool a region is, and where its server was last seen.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Member {
    pub node: NodeId,
    pub pool: PoolId,
    pub address: String,
}

/// How a region has left the cluster.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Fate {
    /// No tree has a part there.
    Drained,
    /// What it held is lost.
    Forgotten,
}

pub(crate) struct Region {
    pub id: RegionId,
    pub node: NodeId,
    pub pool: PoolId,
    pub address: Mutex<String>,
    /// Where its other servers were, if its node is replicated.
    pub copies: Mutex<Vec<String>>,
    /// Whether the last attempt to connect failed.
    pub is_down: AtomicBool,
    pub frees: Frees,
    /// What holds up the search for its primary, for callers that run out of time before that does.
    pub(super) hindrance: Mutex<Option<Error>>,
    free_bytes: AtomicU64,
    fate: OnceLock<Fate>,
    /// When its server was last found to have another pool.
    found_lost: Mutex<Option<Duration>>,
    session: Published<Arc<Session>>,
    opening: Mutex<Option<WeakShared<BoxFuture<Result<()>>>>>,
}

impl Region {
    pub fn new(id: RegionId, member: Member) -> Arc<Self> {
        Arc::new(Self {
            id,
            node: member.node,
            pool: member.pool,
            address: Mutex::new(member.address),
            copies: Mutex::default(),
            is_down: AtomicBool::new(false),
            frees: Frees::default(),
            hindrance: Mutex::default(),
            free_bytes: AtomicU64::new(u64::MAX),
            fate: OnceLock::new(),
            found_lost: Mutex::default(),
            session: Published::empty(),
            opening: Mutex::default(),
        })
    }

    /// The open session, for as long as this thread is pinned.
    #[inline(always)]
    pub fn borrow_session<'a>(&'a self, pin: &'a epoch::Guard) -> Option<&'a Arc<Session>> {
        self.session.get(pin).filter(|session| session.is_offered.load(Acquire))
    }

    pub fn session(&self) -> Option<Arc<Session>> {
        self.borrow_session(&epoch::pin()).cloned()
    }

    /// Frees a session that has ended, with its mappings and sockets, once nothing uses it.
    pub fn free_lost_session(&self) {
        // A new session is published only while `opening` is set.
        let opening = self.opening.lock();
        if opening.is_none() && self.session().is_none() {
            self.session.set(None);
        }
        drop(opening);
        self.session.collect();
    }

    /// The session that has just been opened, unless it has already ended.
    pub fn new_session(&self) -> Result<Arc<Session>> {
        self.session()
            .ok_or_else(|| unavailable(self.node, "the session ended as soon as it began"))
    }

    pub fn address(&self) -> String {
        self.address.lock().clone()
    }

    /// What its server last said it had left, if it has said.
    pub fn free_bytes(&self) -> Option<u64> {
        Some(self.free_bytes.load(Relaxed)).filter(|&free| free != u64::MAX)
    }

    pub fn set_free_bytes(&self, free: u64) {
        self.free_bytes.store(free.min(MAX_POOL_BYTES), Relaxed);
    }

    pub fn fate(&self) -> Option<Fate> {
        self.fate.get().copied()
    }

    pub fn is_retired(&self) -> bool {
        self.fate().is_some()
    }

    /// Stops using its server.
    pub fn retire(&self, fate: Fate) {
        if self.fate.set(fate).is_ok() {
            mark(Mark::NodeRetired);
            *self.found_lost.lock() = None;
            drop(self.session().map(|session| session.close()));
        }
    }

    fn lost(&self) -> Error {
        if self.fate() == Some(Fate::Forgotten) {
            let reason =
                "it has been forgotten; drop the trees that used it and restore them from dumps";
            return Error::DataLost { node: self.node.0, reason: reason.into() };
        }
        let cure = if self.id == CATALOG_REGION {
            "the catalog of trees went with it; restart every server empty and restore from dumps"
        } else {
            "drop the trees that used it and restore them from dumps"
        };
        let reason = format!("its server came back without {}; {cure}", self.pool);
        Error::DataLost { node: self.node.0, reason }
    }

    /// Checks that the server which answered is the one that lends this region.
    pub fn expect(&self, server: &ServerInfo, address: &str) -> Result<()> {
        if server.node != self.node {
            Err(unavailable(self.node, format!("{address} is now served by {}", server.node)))
        } else if server.pool != self.pool {
            Err(self.lost())
        } else {
            Ok(())
        }
    }
}

pub(crate) fn connect_error(node: NodeId, error: ConnectError) -> Error {
    match error {
        ConnectError::Unreachable(reason) => unavailable(node, reason),
        ConnectError::Refused(kind, reason) => Error::refused(kind, reason),
    }
}

impl Cluster {
    /// Makes one attempt to have an open session for a region.
    pub async fn connect(self: &Arc<Self>, op: &Op, id: RegionId) -> Result<()> {
        if self.region(id).is_none() {
            self.directory()?.learn_regions().await?;
        }
        let Some(region) = self.region(id) else {
            return Err(Error::corrupt(format!("a pointer names {id}, which the catalog lacks")));
        };
        if region.session().is_some() {
            return Ok(());
        }
        if region.found_lost.lock().is_some_and(|then| self.host.now() < then + LOST_FOR) {
            return Err(region.lost());
        }
        if op.effort <= Effort::Best && region.is_down.load(Relaxed) && !self.is_superseded(region)
        {
            return Err(unavailable(region.node, "it did not answer the last attempt"));
        }
        let opened = op.within(self, self.open_once(region)).await?;
        opened.unwrap_or_else(|| {
            let silent = format!("{} did not answer in time", region.address());
            Err(region.hindrance.lock().clone().unwrap_or_else(|| unavailable(region.node, silent)))
        })
    }

    /// Joins the attempt to open a session that is under way, or starts one.
    pub fn open_once(self: &Arc<Self>, region: &Arc<Region>) -> BoxFuture<Result<()>> {
        let mut opening = region.opening.lock();
        if let Some(attempt) = opening.as_ref().and_then(WeakShared::upgrade) {
            return Box::pin(attempt);
        }
        let (cluster, this) = (self.clone(), region.clone());
        let attempt: BoxFuture<Result<()>> = Box::pin(async move {
            let opened = cluster.open(&this).await;
            this.is_down.store(opened.is_err(), Relaxed);
            *this.found_lost.lock() =
                matches!(opened, Err(Error::DataLost { .. })).then(|| cluster.host.now());
            *this.hindrance.lock() = None;
            *this.opening.lock() = None;
            opened
        });
        let attempt = Shared::new(attempt);
        *opening = attempt.downgrade();
        drop(opening);
        // The attempt outlasts callers that run out of time, so no session is left half open.
        self.host.spawn(Box::pin(attempt.clone().map(drop)));
        Box::pin(attempt)
    }

    /// Gives back what this client holds in a region, and ends its session.
    pub(super) async fn say_goodbye(self: &Arc<Self>, region: &Arc<Region>) {
        let opening = region.opening.lock().as_ref().and_then(WeakShared::upgrade);
        if let Some(opening) = opening {
            select(opening, self.host.sleep(OPENING_GRACE)).await;
        }
        self.give_back(region).await;
        if let Some(session) = region.session() {
            drop(session.chore(Chore::Leave));
            session.close().await;
        }
    }

    async fn open(self: &Arc<Self>, region: &Arc<Region>) -> Result<()> {
        let wanted = || if self.closed.load(SeqCst) { Err(client_closed()) } else { Ok(()) };
        if region.session().is_some() {
            return Ok(());
        }
        wanted()?;
        let unless_lost = |error| if self.is_superseded(region) { region.lost() } else { error };
        let dialled =
            if region.is_retired() { Err(region.lost()) } else { self.dial(region).await };
        let (connection, mirrors) = match region.fate() {
            None => dialled.map_err(unless_lost)?,
            Some(Fate::Drained) => (void::connection(region), None),
            Some(Fate::Forgotten) => return Err(region.lost()),
        };
        if let Err(error) = wanted() {
            connection.control.close().await;
            return Err(unless_lost(error));
        }
        region.set_free_bytes(connection.server.free_bytes);
        let session =
            Arc::new(Session::new(region.id, (connection, mirrors), self.tallies.clone())?);
        log!(debug, node = region.node.0, session = session.id().0, "session open");
        if let Some(fabric) = &session.ready {
            self.has_ready.store(true, Relaxed);
            self.bases[usize::from(region.id.0 as u8)].store(fabric.base_address(), Relaxed);
        }
        region.session.set(Some(session.clone()));
        session.introduce();
        self.heed_notices(region, &session);
        self.keep_leases(&session);
        Ok(())
    }

    /// Whether it has been retired, or another pool has since joined under its node id.
    pub fn is_superseded(&self, region: &Region) -> bool {
        region.is_retired()
            || self.all_regions().any(|later| later.id > region.id && later.node == region.node)
    }
}
