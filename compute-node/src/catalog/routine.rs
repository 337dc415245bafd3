//! The upkeep that nobody asks for: when a server says that some is due, and before a writer is
//! told that the pools are full.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use farleaf_common::block::MAX_NODE_BYTES;
use farleaf_common::control::upkeep::{Chore, Figures};
use farleaf_common::units::format_size;
use farleaf_fabric::log;
use futures_util::FutureExt;
use futures_util::future::join_all;

use super::Catalog;
use super::job::{Job, UpkeepOptions};
use super::round::figures;
use crate::cluster::blocks::Placement;
use crate::cluster::op::{Cancel, Op};
use crate::cluster::session::Session;

/// In upkeep periods, which are a tenth of a second: how long a client has been connected before
/// it starts any, and how long the cluster then rests between two rounds, at the least.
const SETTLING_PERIODS: u32 = 100;
/// How long a few leaked blocks are left, and the longest pause after failures.
const PATIENT_PERIODS: u32 = 6000;
/// The rest between two rounds is also at least this many times as long as the first took.
const REST_PER_ROUND: u32 = 4;

#[derive(Clone, Copy)]
enum Task {
    Sweep,
    /// For blocks of this size.
    Compact(u32),
}

impl Task {
    fn kind(self) -> usize {
        matches!(self, Self::Compact(_)).into()
    }
}

/// What this client knows of its own routine.
#[derive(Default)]
pub(super) struct Routine {
    connected: Duration,
    /// The job that it has started, until that ends.
    started: Option<Arc<Job>>,
    /// For each kind of task, how often it has failed in a row, and when it may be tried again.
    failures: [(u32, Duration); 2],
}

impl Routine {
    pub fn new(connected: Duration) -> Self {
        Self { connected, ..Self::default() }
    }
}

impl Catalog {
    fn sessions_in(&self, placement: Placement) -> Vec<Arc<Session>> {
        let sessions = self.cluster.candidates(placement).filter_map(|region| region.session());
        sessions.filter(|session| session.knows_upkeep()).collect()
    }

    /// Starts whatever the servers say is due, if the cluster has rested.
    pub(super) fn tend(&self) {
        let (cluster, period) = (&self.cluster, self.cluster.tuning.upkeep_period);
        let seasons =
            Vec::from_iter(self.sessions_in(Placement::Anywhere).iter().map(|it| it.season()));
        let connected = (Duration::ZERO, self.routine.lock().connected);
        let (took, ended) = cluster.seasons.last_round().unwrap_or(connected);
        let rested = cluster.host.now().saturating_sub(ended);
        if rested < (period * SETTLING_PERIODS).max(took * REST_PER_ROUND)
            || seasons.iter().any(|season| season.is_running)
        {
            return;
        }
        let is_patient = rested < period * PATIENT_PERIODS;
        let needs_sweep = seasons.iter().any(|it| it.needs_sweep || it.has_leaks && !is_patient);
        if !(needs_sweep && self.start(Task::Sweep)) && seasons.iter().any(|it| it.needs_compaction)
        {
            self.start(Task::Compact(MAX_NODE_BYTES as u32));
        }
    }

    /// Says whether some task is now under way.
    fn start(&self, task: Task) -> bool {
        let (cluster, mut routine) = (&self.cluster, self.routine.lock());
        if routine.started.is_some() {
            return true;
        } else if !cluster.tuning.tends || cluster.host.now() < routine.failures[task.kind()].1 {
            return false;
        }
        let job = Job::new(cluster, UpkeepOptions::new(), Cancel::default(), false);
        let (Some(catalog), Ok(job)) = (self.this.upgrade(), job) else { return false };
        routine.started = Some(job.clone());
        drop(routine);
        cluster.spawn(async move { catalog.carry_out(task, job).await });
        true
    }

    async fn carry_out(self: Arc<Self>, task: Task, job: Arc<Job>) {
        let done = match task {
            Task::Sweep => {
                self.in_round(&job, true, |round| round.sweep().boxed()).await.map(|swept| {
                    swept
                        .inspect(|it| log!(info, bytes = it.bytes_freed, "swept up leaked blocks"));
                })
            }
            Task::Compact(size) => {
                let moved = self.in_round(&job, true, |round| round.compact(size).boxed()).await;
                moved.map(|it| _ = it.inspect(|it| log!(info, bytes = it.bytes_moved, "compacted")))
            }
        };
        let (cluster, mut routine) = (&self.cluster, self.routine.lock());
        routine.started = None;
        let (failures, not_before) = &mut routine.failures[task.kind()];
        match done {
            Ok(()) => *failures = 0,
            Err(_) if cluster.is_closing() || job.must_yield.load(Relaxed) => {}
            Err(error) => {
                let periods = PATIENT_PERIODS.min(SETTLING_PERIODS << (*failures).min(8));
                *not_before = cluster.host.now() + cluster.tuning.upkeep_period * periods;
                *failures += 1;
                log!(warn, %error, "routine upkeep failed, and will be tried again");
            }
        }
    }

    /// See [`Directory::make_room`](crate::cluster::Directory::make_room).
    pub(super) async fn relieve(
        &self,
        op: &Op,
        (size, placement): (u32, Placement),
        may_wait: bool,
    ) -> Result<(), String> {
        let (cluster, sessions) = (&self.cluster, self.sessions_in(placement));
        let asked = join_all(Vec::from_iter(sessions.iter().map(figures))).await;
        let pools = Vec::from_iter(asked.into_iter().flatten());
        let is_running = || sessions.iter().any(|it| it.is_open() && it.season().is_running);
        let tasks = [
            pools.iter().any(|pool| pool.leaked > 0).then_some(Task::Sweep),
            (pools.iter().any(|pool| pool.may_compact && pool.free > 2 * u64::from(size)))
                .then_some(Task::Compact(size.max(MAX_NODE_BYTES as u32))),
        ];
        let is_withheld = pools.iter().any(|pool| pool.withheld > 0);
        let patience = (cluster.tuning.timeout / 4).min(op.time_left(cluster) / 2);
        let will_help = may_wait
            && patience > cluster.tuning.timeout / 32
            && !pools.iter().any(|pool| pool.is_rebuilding)
            && (is_withheld
                || tasks.into_iter().flatten().any(|it| is_running() || self.start(it)));
        if !will_help {
            return Err(explain(&pools, is_running()));
        }
        let (deadline, mut pause) = (cluster.host.now() + patience, Duration::from_micros(50));
        loop {
            let started = self.routine.lock().started.clone();
            started.iter().for_each(|job| job.is_hurried.store(true, Relaxed));
            // A client that is closing passes no barrier, so the round would be waiting for it.
            let slept = op.while_wanted(cluster, cluster.host.sleep(pause)).await;
            if slept.is_err() || cluster.is_closing() {
                return Err(explain(&pools, true));
            } else if started.is_none() && !is_running() {
                return Ok(());
            } else if cluster.host.now() >= deadline {
                join_all(Vec::from_iter(sessions.iter().map(|it| it.chore(Chore::Reopen)))).await;
                return Ok(());
            }
            pause = (pause * 2).min(patience / 64);
        }
    }
}

/// What holds the memory of these pools.
fn explain(pools: &[Figures], is_running: bool) -> String {
    let sum = |part: fn(&Figures) -> u64| pools.iter().map(part).fold(0, u64::saturating_add);
    if pools.iter().any(|pool| pool.is_rebuilding) {
        return "a server lends nothing until `farleaf gc` has rebuilt its tables".into();
    } else if pools.is_empty() {
        return "its servers do not say what holds it, and `farleaf gc` frees any leaks".into();
    }
    let others = [
        (sum(|pool| pool.leased), "are leased to clients"),
        (sum(|pool| pool.leaked), "may be leaked, which `farleaf gc` frees"),
        (sum(|it| if it.is_shut { 0 } else { it.free }), "are free in shorter pieces"),
        (
            sum(|it| if it.is_shut { it.free } else { 0 }),
            "are free on a node that is being drained",
        ),
    ];
    let trees = sum(|pool| pool.used).saturating_sub(others[0].0.saturating_add(others[1].0));
    let mut parts = vec![format!("trees hold {}", format_size(trees))];
    let others = others.into_iter().filter(|&(bytes, _)| bytes > 0);
    parts.extend(others.map(|(bytes, what)| format!("{} {what}", format_size(bytes))));
    parts.extend(is_running.then(|| "upkeep is under way".into()));
    parts.join(", ")
}
