//! One piece of upkeep: its settings, its pace, and what it tells its caller on the way.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use farleaf_fabric::sync::Mutex;

use crate::cluster::Cluster;
use crate::cluster::op::{Cancel, Op, yield_once};
use crate::{Error, Result};

/// The lowest [`rate`](UpkeepOptions::rate), in bytes a second.
pub const MIN_UPKEEP_RATE: u64 = 64 << 10;
const DEFAULT_RATE: u64 = 64 << 20;
/// It rests this many times as long as it works, so that clients keep most of a busy server.
const REST_PER_WORK: u32 = 3;
const LONGEST_REST: Duration = Duration::from_millis(100);

/// The settings of a [sweep](crate::Client::sweep) or a move.
///
/// ```
/// # let cluster = memory_server::LocalCluster::start(1)?;
/// # let client = farleaf::Client::connect(cluster.url())?;
/// let options = farleaf::UpkeepOptions::new()
///     .rate(8 << 20)
///     .on_progress(|progress| eprintln!("{} of {}", progress.bytes_seen, progress.bytes_lent));
/// client.compact(options)?;
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Default)]
#[must_use]
pub struct UpkeepOptions {
    rate: Option<u64>,
    pub(super) is_dry_run: bool,
    on_progress: Option<Arc<dyn Fn(Progress) + Send + Sync>>,
}

impl UpkeepOptions {
    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// The most bytes that it reads or moves in a second, from [`MIN_UPKEEP_RATE`] up. The default
    /// is 64 MiB. Whatever the rate, it works for at most a quarter of the time.
    pub fn rate(self, bytes_per_second: u64) -> Self {
        Self { rate: Some(bytes_per_second), ..self }
    }

    /// Has it report what it would free, move or break, and not do so.
    pub fn dry_run(self, is_dry_run: bool) -> Self {
        Self { is_dry_run, ..self }
    }

    /// Calls `report` after every few nodes, on whichever thread is running the upkeep.
    pub fn on_progress(self, report: impl Fn(Progress) + Send + Sync + 'static) -> Self {
        Self { on_progress: Some(Arc::new(report)), ..self }
    }
}

impl fmt::Debug for UpkeepOptions {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut options = f.debug_struct("UpkeepOptions");
        options.field("rate", &self.rate).field("dry_run", &self.is_dry_run).finish_non_exhaustive()
    }
}

/// How far a sweep or a move has come. It goes through all the trees once in each pass.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Progress {
    /// Which pass this is, from 1.
    pub pass: u32,
    /// The bytes of blocks that this pass has come to.
    pub bytes_seen: u64,
    /// The bytes that the servers had lent at the start, which is about where a pass ends.
    pub bytes_lent: u64,
    /// The bytes that all passes have moved.
    pub bytes_moved: u64,
}

pub(crate) struct Job {
    cluster: Arc<Cluster>,
    pub options: UpkeepOptions,
    pub cancel: Cancel,
    /// Whether a caller asked for it.
    pub is_asked: bool,
    /// Whether a writer is waiting for the room that it makes. Then it does not rest.
    pub is_hurried: AtomicBool,
    /// Whether it should stop, for one that was asked for.
    pub must_yield: AtomicBool,
    pub progress: Mutex<Progress>,
    /// When it last went back to work, and how much rest it has yet to take.
    pace: Mutex<(Duration, Duration)>,
}

impl Job {
    pub fn new(
        cluster: &Arc<Cluster>,
        options: UpkeepOptions,
        cancel: Cancel,
        is_asked: bool,
    ) -> Result<Arc<Self>> {
        if let Some(rate) = options.rate.filter(|&rate| rate < MIN_UPKEEP_RATE) {
            let why =
                format!("the rate of upkeep must be 64 KiB a second or more, not {rate} bytes");
            return Err(Error::invalid(why));
        }
        let (is_hurried, must_yield, progress) = Default::default();
        let (pace, cluster) = (Mutex::new((cluster.host.now(), Duration::ZERO)), cluster.clone());
        let job =
            Self { cluster, options, cancel, is_asked, is_hurried, must_yield, progress, pace };
        Ok(Arc::new(job))
    }

    pub fn op(&self) -> Op {
        Op::of_upkeep(&self.cluster, &self.cancel)
    }

    /// Fails if it is no longer wanted.
    pub fn check(&self) -> Result<()> {
        if self.must_yield.load(Relaxed) {
            return Err(Error::refused(crate::Refusal::Busy, "other upkeep has taken its place"));
        }
        self.op().check_wanted(&self.cluster)
    }

    pub fn advance(&self, change: impl FnOnce(&mut Progress)) {
        let progress = {
            let mut progress = self.progress.lock();
            change(&mut progress);
            *progress
        };
        self.options.on_progress.iter().for_each(|report| report(progress));
    }

    /// Keeps a wait for other clients from counting as work.
    pub fn has_rested(&self) {
        self.pace.lock().0 = self.cluster.host.now();
    }

    /// Rests as long as is due for the work since the last call, which read or moved `bytes`.
    pub async fn rest(&self, bytes: u64) -> Result<()> {
        // Shorter rests are saved up.
        let (host, shortest) = (&self.cluster.host, self.cluster.tuning.upkeep_period / 100);
        let (since, owed) = *self.pace.lock();
        let worked = host.now().saturating_sub(since);
        let rate = self.options.rate.unwrap_or(DEFAULT_RATE);
        let at_rate = Duration::from_secs_f64(bytes as f64 / rate as f64).saturating_sub(worked);
        let mut owed = owed + at_rate.max(worked.min(LONGEST_REST) * REST_PER_WORK);
        yield_once().await;
        while owed >= shortest && !self.is_hurried.load(Relaxed) {
            self.check()?;
            host.sleep(owed.min(LONGEST_REST)).await;
            owed = owed.saturating_sub(LONGEST_REST);
        }
        *self.pace.lock() = (host.now(), owed.min(shortest));
        self.check()
    }
}
