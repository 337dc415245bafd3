//! One client's view of the memory servers: their regions, its sessions, and the blocks it holds.
//!
//! Nothing here that a lock holder calls ever connects or makes a control call. Such a call
//! returns a [`Fault`] instead; the locks are dropped on the way out, and [`Op::recover`] does the
//! slow part before the operation tries again.

pub(crate) mod blocks;
pub(crate) mod direct;
pub(crate) mod frees;
pub(crate) mod log;
pub(crate) mod op;
pub(crate) mod region;
pub(crate) mod session;
pub(crate) mod shared_reads;

use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::sync::{Arc, OnceLock, Weak};
use std::time::Duration;

use farleaf_common::ids::{FarAddr, RegionId};
use farleaf_fabric::{Host, Verb};
use futures_util::future::join_all;
use smallvec::SmallVec;

use crate::cache::Caches;
use crate::catalog::Catalog;
use crate::counters::Tallies;
use crate::tuning::Tuning;
use op::{Attempt, Fault, Op};
use region::Region;
use session::Session;

/// Node 0's pool, which holds the catalog.
pub(crate) const CATALOG_REGION: RegionId = RegionId(0);

pub(crate) struct Cluster {
    pub host: Arc<dyn Host>,
    pub tuning: Tuning,
    pub tallies: Arc<Tallies>,
    pub caches: Arc<Caches>,
    /// Indexed by region number.
    pub regions: boxcar::Vec<Arc<Region>>,
    /// The first session with each of the first few regions, which saves two look-ups while it lasts.
    first_sessions: [OnceLock<Arc<Session>>; 16],
    pub catalog: OnceLock<Weak<Catalog>>,
    /// How many puts have queued behind other threads.
    pub offers_made: AtomicU64,
    is_remote: AtomicBool,
    /// Background tasks that hold locks or blocks.
    tasks: AtomicUsize,
    closing: AtomicBool,
    closed: AtomicBool,
}

/// Verbs sorted into one batch for each session.
#[derive(Default)]
struct Batches<'s, 'v>(SmallVec<[(&'s Session, Vec<Verb<'v>>); 2]>);

impl<'s, 'v> Batches<'s, 'v> {
    #[inline]
    fn push(&mut self, session: &'s Session, verb: Verb<'v>) {
        let known = self.0.iter().position(|(known, _)| std::ptr::eq(*known, session));
        let index = known.unwrap_or_else(|| {
            self.0.push((session, Vec::with_capacity(16)));
            self.0.len() - 1
        });
        self.0[index].1.push(verb);
    }

    /// Runs the batches side by side, each to its end whatever becomes of the others.
    async fn run(mut self) -> Attempt<()> {
        if let [(session, verbs)] = &mut self.0[..] {
            return Ok(session.run(verbs).await?);
        }
        let runs: Vec<_> = self.0.iter_mut().map(|(session, verbs)| session.run(verbs)).collect();
        Ok(join_all(runs).await.into_iter().collect::<Result<(), _>>()?)
    }
}

impl Cluster {
    pub fn new(host: Arc<dyn Host>, tuning: Tuning) -> Arc<Self> {
        Arc::new(Self {
            host,
            caches: Arc::new(Caches::new(tuning.cache_bytes)),
            tuning,
            tallies: Arc::default(),
            regions: boxcar::Vec::new(),
            first_sessions: Default::default(),
            catalog: OnceLock::new(),
            offers_made: AtomicU64::new(0),
            is_remote: AtomicBool::new(false),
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

    /// The open session with a region's server.
    #[inline(always)]
    pub fn session(&self, id: RegionId) -> Attempt<&Arc<Session>> {
        match self.open_session(id) {
            Some(session) => Ok(session),
            None => Err(Fault::Connect(id)),
        }
    }

    #[inline(always)]
    fn open_session(&self, id: RegionId) -> Option<&Arc<Session>> {
        match self.first_sessions.get(usize::from(id.0)).and_then(OnceLock::get) {
            Some(first) if first.is_open() => Some(first),
            _ => self.later_session(id),
        }
    }

    #[inline(never)]
    fn later_session(&self, id: RegionId) -> Option<&Arc<Session>> {
        self.region(id)?.session()
    }

    /// Whether any session has used a fabric on which a batch takes time.
    #[inline(always)]
    pub fn is_remote(&self) -> bool {
        self.is_remote.load(Relaxed)
    }

    /// One READ.
    pub async fn read(&self, addr: FarAddr, into: &mut [u8]) -> Attempt<()> {
        let session = self.session(addr.region())?;
        Ok(session.run(&mut [Verb::Read { offset: addr.offset(), into }]).await?)
    }

    /// Many READs, as one batch to each server.
    pub fn read_all<'a>(
        &'a self,
        reads: impl IntoIterator<Item = (FarAddr, &'a mut [u8])>,
    ) -> Attempt<impl Future<Output = Attempt<()>> + Send + 'a> {
        let mut batches = Batches::default();
        for (addr, into) in reads {
            batches.push(self.session(addr.region())?, Verb::Read { offset: addr.offset(), into });
        }
        Ok(batches.run())
    }

    /// Hints that these bytes will soon be read.
    #[inline(always)]
    pub fn prefetch(&self, addr: FarAddr, len: usize) {
        if let Ok(session) = self.session(addr.region()) {
            session.fabric.prefetch(addr.offset(), len);
        }
    }

    /// Runs `task` in the background. [`leave`](Self::leave) waits for it.
    pub fn spawn(self: &Arc<Self>, task: impl Future<Output = ()> + Send + 'static) {
        let busy = self.busy();
        self.host.spawn(Box::pin(async move {
            task.await;
            drop(busy);
        }));
    }

    /// Makes [`leave`](Self::leave) wait until the result is dropped.
    fn busy(self: &Arc<Self>) -> Busy {
        self.tasks.fetch_add(1, SeqCst);
        Busy(self.clone())
    }

    /// For work that takes locks and that nobody has asked for. Begun once [`close`](Self::close)
    /// has stopped waiting, it would lose its session half-way and leave a lock to be taken over.
    pub fn busy_unless_closing(self: &Arc<Self>) -> Option<Busy> {
        Some(self.busy()).filter(|_| !self.is_closing())
    }

    pub fn is_closing(&self) -> bool {
        self.closing.load(SeqCst)
    }

    /// Waits for background work, gives back every block, and ends every session. Later
    /// operations open new ones.
    pub async fn leave(self: &Arc<Self>) {
        let mut op = Op::new(self);
        while self.tasks.load(SeqCst) > 0 && !op.is_late(self) {
            self.host.sleep(Duration::from_micros(200)).await;
        }
        let goodbyes: Vec<_> = self.all_regions().map(|region| self.say_goodbye(region)).collect();
        join_all(goodbyes).await;
    }

    /// Leaves for good.
    pub async fn close(self: &Arc<Self>) {
        self.closing.store(true, SeqCst);
        if !self.closed.load(SeqCst) {
            self.leave().await;
            self.closed.store(true, SeqCst);
            // A session may have opened while the others were being closed.
            for session in self.all_regions().filter_map(|region| region.session()) {
                drop(session.close());
            }
        }
    }

    pub fn close_in_background(self: &Arc<Self>) {
        // Frees may still need to look a region up.
        let (cluster, catalog) = (self.clone(), self.catalog());
        self.host.spawn(Box::pin(async move {
            cluster.close().await;
            drop(catalog);
        }));
    }
}

pub(crate) struct Busy(Arc<Cluster>);

impl Drop for Busy {
    fn drop(&mut self) {
        self.0.tasks.fetch_sub(1, SeqCst);
    }
}
