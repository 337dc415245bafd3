//! One client's view of the memory servers: their regions, its sessions, and the blocks it holds.
//!
//! Nothing here that a lock holder calls ever connects or waits for a control call. Such a call
//! returns a [`Fault`](op::Fault) instead; the locks are dropped on the way out, and
//! [`Op::recover`](op::Op::recover) does the slow part before the operation tries again.

pub(crate) mod batch;
pub(crate) mod blocks;
pub(crate) mod close;
mod compare;
pub(crate) mod frees;
mod leases;
pub(crate) mod lock_queues;
pub(crate) mod log;
pub(crate) mod mirrors;
pub(crate) mod op;
pub(crate) mod port;
mod primary;
pub(crate) mod region;
#[cfg(all(test, feature = "shuttle"))]
mod schedules;
pub(crate) mod seasons;
pub(crate) mod session;
mod share;
pub(crate) mod shared_reads;
pub(crate) mod shelves;
mod spares;
mod void;

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::sync::{Arc, OnceLock, Weak};

use farleaf_common::ids::{FarAddr, RegionId};
use farleaf_fabric::Host;
use futures_util::future::BoxFuture;

use crate::Result;
use crate::cache::Caches;
use crate::counters::Tallies;
use crate::format::kernels::prefetch;
use crate::sync::epoch;
use crate::tuning::Tuning;
use blocks::Placement;
use op::Op;
use region::Region;
use seasons::Seasons;
use session::Session;

/// Node 0's pool, which holds the catalog.
pub(crate) const CATALOG_REGION: RegionId = RegionId(0);

/// What tells a cluster where its regions are.
pub(crate) trait Directory: Send + Sync {
    /// Adds the regions that have joined, and notes those that have moved.
    fn learn_regions(&self) -> BoxFuture<'_, Result<()>>;

    /// Is called when no server has a block of some size. If upkeep could make room and the caller
    /// `may_wait`, it waits a while for that. Otherwise it says what holds the memory.
    fn make_room<'a>(
        &'a self,
        op: &'a Op,
        wanted: (u32, Placement),
        may_wait: bool,
    ) -> BoxFuture<'a, Result<(), String>>;
}

pub(crate) struct Cluster {
    pub host: Arc<dyn Host>,
    pub tuning: Tuning,
    pub tallies: Arc<Tallies>,
    pub caches: Arc<Caches>,
    /// Indexed by region number.
    pub regions: boxcar::Vec<Arc<Region>>,
    pub directory: OnceLock<Weak<dyn Directory>>,
    pub seasons: Seasons,
    /// How many puts have queued behind other threads.
    pub offers_made: AtomicU64,
    /// Whether the ready port has had a session, and so is worth trying.
    pub has_ready: AtomicBool,
    /// Where each region was last mapped, or zero, by the low byte of its number. A prefetch may be
    /// wrong, so it can start from this one load, before the session has been looked up.
    bases: [AtomicUsize; 256],
    /// Background tasks that hold locks or blocks.
    tasks: AtomicUsize,
    closing: AtomicBool,
    closed: AtomicBool,
}

impl Cluster {
    pub fn new(host: Arc<dyn Host>, tuning: Tuning) -> Arc<Self> {
        Arc::new(Self {
            host,
            caches: Arc::new(Caches::new(tuning.cache_bytes)),
            tuning,
            tallies: Arc::default(),
            regions: boxcar::Vec::new(),
            directory: OnceLock::new(),
            seasons: Seasons::default(),
            offers_made: AtomicU64::new(0),
            has_ready: AtomicBool::new(false),
            bases: [const { AtomicUsize::new(0) }; 256],
            tasks: AtomicUsize::new(0),
            closing: AtomicBool::new(false),
            closed: AtomicBool::new(false),
        })
    }

    #[inline(always)]
    pub fn region(&self, id: RegionId) -> Option<&Arc<Region>> {
        self.regions.get(id.0.into())
    }

    pub fn all_regions(&self) -> impl Iterator<Item = &Arc<Region>> + Clone + Send {
        (0..self.regions.count()).filter_map(|index| self.regions.get(index))
    }

    fn directory(&self) -> Result<Arc<dyn Directory>> {
        self.directory.get().and_then(Weak::upgrade).ok_or_else(close::client_closed)
    }

    /// The open session with a region's server, if this thread can run its verbs.
    #[inline(always)]
    pub fn ready_session<'a>(
        &'a self,
        id: RegionId,
        pin: &'a epoch::Guard,
    ) -> Option<&'a Arc<Session>> {
        self.region(id)?.borrow_session(pin).filter(|session| session.ready.is_some())
    }

    /// Hints that these bytes will soon be read.
    #[inline(always)]
    pub fn prefetch(&self, addr: FarAddr, len: usize) {
        match self.bases[usize::from(addr.region().0 as u8)].load(Relaxed) {
            0 => {}
            base => prefetch(base.wrapping_add(addr.offset() as usize), len),
        }
    }
}
