//! How much of a pool a session may hold idle, and calling back what sessions hold when it is full.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use farleaf_common::control::{Notice, Reply, Request, ServerInfo, Version};
use farleaf_common::probe::{Mark, mark};
use farleaf_fabric::sync::Mutex;

use super::Cluster;
use super::close::Busy;
use super::op::Op;
use super::region::Region;
use super::session::Session;

/// All sessions' allowances together are one part in this many of what the pool has left.
const IDLE_ONE_IN: u64 = 16;
const MAX_ALLOWANCE_BYTES: u64 = 4 << 20;

/// How long a recall waits for other clients, unless that is over a quarter of the timeout.
const RECALL_PATIENCE: Duration = Duration::from_secs(1);
const FIRST_RECALL_PAUSE: Duration = Duration::from_micros(50);
const LONGEST_RECALL_PAUSE: Duration = Duration::from_millis(10);

/// A session's allowance, which follows what its server last said.
pub(super) struct Share {
    allowance: AtomicU64,
    /// The pool's free bytes and its sessions.
    basis: Mutex<(u64, u32)>,
}

impl Share {
    pub fn new(server: &ServerInfo) -> Self {
        let this = Self { allowance: 0.into(), basis: Mutex::default() };
        this.update(|basis| *basis = (server.free_bytes, server.sessions));
        this
    }

    #[inline]
    pub fn allowance(&self) -> u64 {
        self.allowance.load(Relaxed)
    }

    pub fn set_free_bytes(&self, free_bytes: u64) {
        self.update(|basis| basis.0 = free_bytes);
    }

    fn update(&self, change: impl FnOnce(&mut (u64, u32))) {
        let mut basis = self.basis.lock();
        change(&mut basis);
        let (free_bytes, sessions) = *basis;
        let allowance = free_bytes / IDLE_ONE_IN / u64::from(sessions.max(1));
        self.allowance.store(allowance.min(MAX_ALLOWANCE_BYTES), Relaxed);
    }
}

impl Cluster {
    /// Acts on a session's notices for as long as it lasts, without keeping it or the client alive.
    pub(super) fn heed_notices(self: &Arc<Self>, region: &Arc<Region>, session: &Arc<Session>) {
        let (cluster, region) = (Arc::downgrade(self), Arc::downgrade(region));
        let session = Arc::downgrade(session);
        let mut last = Notice::default();
        let mut heed_next = async move || {
            let next = session.upgrade()?.next_notice(last);
            let Some(notice) = next.await else {
                // Its followers hold to their promises until they hear of this.
                session
                    .upgrade()
                    .filter(|it| it.mirrors.is_some())?
                    .lose(&"the primary has ended the session, or is gone");
                return None;
            };
            let (cluster, region) = (cluster.upgrade()?, region.upgrade()?);
            let session = session.upgrade().filter(|session| session.is_open())?;
            // A client that is closing gives everything back anyway.
            let _busy = Busy::unless_closing(&*cluster).ok()?;
            if notice.leave {
                cluster.retire(&region, session).await;
                return None;
            }
            cluster.heed_season(&region, &session, notice.season);
            if notice.free_bytes == 0 || last.free_bytes == 0 {
                region.set_free_bytes(notice.free_bytes);
            }
            session.share.update(|basis| *basis = (notice.free_bytes, notice.sessions));
            if std::mem::replace(&mut last, notice).recall == notice.recall {
                session.return_leases(&session.shelves.trim(session.allowance()));
            } else {
                mark(Mark::LeasesRecalled);
                cluster.give_back(&region).await;
                drop(session.call(Request::AnswerRecall));
            }
            Some(())
        };
        self.host.spawn(Box::pin(async move { while heed_next().await.is_some() {} }));
    }

    /// Has the other clients of a region's server give back what they hold idle, and waits a short
    /// while for them.
    pub(super) async fn recall(&self, op: &Op, region: &Region) {
        let Some(session) = region.session().filter(|session| session.version() > Version::First)
        else {
            return;
        };
        let deadline = self.host.now() + RECALL_PATIENCE.min(self.tuning.timeout / 4);
        let (mut request, mut pause) = (Request::Recall, FIRST_RECALL_PAUSE);
        while let Ok(Reply::Recalling { recall, awaited: 1.. }) = session.call(request).await {
            let give_up = self.host.now() >= deadline;
            request = Request::CheckRecall { recall, give_up };
            if give_up {
                mark(Mark::RecallGivenUp);
                return drop(session.call(request));
            }
            if !matches!(op.within(self, self.host.sleep(pause)).await, Ok(Some(()))) {
                return;
            }
            pause = LONGEST_RECALL_PAUSE.min(pause * 2);
        }
    }
}
