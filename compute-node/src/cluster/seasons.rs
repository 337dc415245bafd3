//! A client's part in a round of upkeep that any client runs.
//!
//! While a strict round lasts, a session uses no block that was lent before it, and reuses none
//! that it frees. It passes a barrier once every write that might hold such a block has ended.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicU64, fence};
use std::sync::{Arc, Weak};
use std::time::Duration;

use farleaf_common::control::upkeep::{Chore, Extent, Finding, Season};
use farleaf_common::control::{MAX_BLOCKS_PER_MESSAGE, Reply, Request, Version};
use farleaf_common::ids::RegionId;
use farleaf_common::probe::{Mark, Rule, follows, mark};
use farleaf_fabric::BoxFuture;
use farleaf_fabric::sync::Mutex;

use super::blocks::{Block, Placement};
use super::op::{Attempt, Op};
use super::region::{Fate, Region};
use super::session::Session;
use super::{CATALOG_REGION, Cluster};
use crate::{Error, Refusal, Result};

const FIRST_PAUSE: Duration = Duration::from_micros(10);
const LONGEST_PAUSE: Duration = Duration::from_millis(10);
/// The most bytes in one run of a bulk load's blocks.
const MAX_RUN_BYTES: u32 = 4 << 20;

#[derive(Default)]
pub(crate) struct Seasons {
    /// Its low bit says which of two counts a new [`Hold`] joins, so that the other can drain.
    generation: AtomicU64,
    /// The last strict round whose walk this client knows to be over.
    era: AtomicU64,
    loads: Mutex<Vec<Weak<Load>>>,
    /// When the latest round on node 0 began, and when it ended if it has.
    last_round: Mutex<Option<(Duration, Option<Duration>)>>,
}

impl Seasons {
    /// A tree that was dropped before this changed may have had its blocks swept.
    #[inline]
    pub fn era(&self) -> u64 {
        self.era.load(Relaxed)
    }

    /// How long the latest round took, and when it ended.
    pub fn last_round(&self) -> Option<(Duration, Duration)> {
        let (began, ended) = (*self.last_round.lock())?;
        ended.map(|ended| (ended.saturating_sub(began), ended))
    }
}

/// Work on the queued port that may have blocks in hand. No barrier passes it.
pub(crate) struct Hold<'a>(&'a Cluster, u8);

impl Drop for Hold<'_> {
    fn drop(&mut self) {
        self.0.end_hold(self.1);
    }
}

/// The blocks that a bulk load has taken. No tree names them yet, so a sweep is told of them.
#[derive(Default)]
pub(crate) struct Load(Mutex<BTreeMap<(RegionId, u32), Vec<Extent>>>);

impl Load {
    /// A barrier that reads the list later finds the block in it.
    pub fn take(&self, cluster: &Arc<Cluster>, bytes: usize, place: Placement) -> Attempt<Block> {
        let mut taken = self.0.lock();
        let block = cluster.take_block(bytes, place)?;
        let (addr, bytes) = (block.node().addr, block.size());
        let runs = taken.entry((addr.region(), bytes)).or_default();
        match runs.last_mut().filter(|run| run.bytes < MAX_RUN_BYTES) {
            Some(run) if run.offset + u64::from(run.bytes) == addr.offset() => run.bytes += bytes,
            _ => runs.push(Extent { offset: addr.offset(), bytes }),
        }
        Ok(block)
    }
}

impl Session {
    /// Sends a request of upkeep now. A server that says it is busy gives [`Refusal::Busy`].
    pub fn chore(self: &Arc<Self>, chore: Chore) -> BoxFuture<Result<Reply>> {
        let node = self.node;
        if !self.knows_upkeep() {
            let reason = format!("{node} is of a release that has no such upkeep; upgrade it");
            return Box::pin(std::future::ready(Err(Error::refused(Refusal::Version, reason))));
        }
        let reply = self.call(Request::Chore(chore));
        Box::pin(async move {
            match reply.await? {
                Reply::Found(Finding::Busy(why)) => {
                    Err(Error::refused(Refusal::Busy, format!("{node} is busy: {why}")))
                }
                reply => Ok(reply),
            }
        })
    }

    /// As [`chore`](Self::chore), for one whose answer `read` must make something of.
    pub async fn ask<T>(
        self: &Arc<Self>,
        chore: Chore,
        read: impl FnOnce(Finding) -> Option<T>,
    ) -> Result<T> {
        match self.chore(chore).await? {
            Reply::Found(finding) => read(finding).ok_or_else(|| self.bad_reply()),
            _ => Err(self.bad_reply()),
        }
    }

    pub fn knows_upkeep(&self) -> bool {
        self.version() > Version::First
    }

    /// What its server last said of upkeep.
    pub fn season(&self) -> Season {
        *self.season.lock()
    }

    pub(super) fn introduce(self: &Arc<Self>) {
        // A server knows the process at the other end of a Unix socket.
        if self.ready.is_none() {
            let host = std::fs::read_to_string("/proc/sys/kernel/hostname").unwrap_or_default();
            drop(
                self.chore(Chore::Introduce { host: host.trim().into(), pid: std::process::id() }),
            );
        }
    }

    /// Tells the server how much it holds idle, if that has changed.
    pub fn report_idle(self: &Arc<Self>) {
        let bytes = self.shelves.held_bytes() + self.spares.bytes();
        if self.reported_idle.swap(bytes, Relaxed) != bytes {
            drop(self.chore(Chore::Idle(bytes)));
        }
    }
}

impl Cluster {
    /// Gives what [`end_hold`](Self::end_hold) needs.
    pub fn begin_hold(&self) -> u8 {
        let side = self.seasons.generation.load(SeqCst) as u8 & 1;
        self.tallies.mine().holds[usize::from(side)].begin();
        side
    }

    pub fn end_hold(&self, side: u8) {
        self.tallies.mine().holds[usize::from(side)].end();
    }

    pub fn hold(&self) -> Hold<'_> {
        Hold(self, self.begin_hold())
    }

    pub fn begin_load(&self) -> Arc<Load> {
        let (load, mut loads) = (Arc::default(), self.seasons.loads.lock());
        loads.retain(|load| load.strong_count() > 0);
        loads.push(Arc::downgrade(&load));
        load
    }

    /// Acts on what a server has said of upkeep.
    pub(super) fn heed_season(
        self: &Arc<Self>,
        region: &Arc<Region>,
        session: &Arc<Session>,
        season: Season,
    ) {
        let last = std::mem::replace(&mut *session.season.lock(), season);
        let is_walking = season.floor != 0 && !season.is_last;
        self.seasons.era.fetch_max(season.number.saturating_sub(is_walking.into()), SeqCst);
        session.spares.set_open(season.floor == 0 || !follows(Rule::NoReuseDuringSweep));
        if season.floor != 0 && season.floor != last.floor {
            self.free_spares(session, true);
            if follows(Rule::BarrierTakesLeases) {
                session.return_leases(&session.shelves.raise_floor(season.floor));
            }
        }
        if region.id == CATALOG_REGION && season.is_running != last.is_running {
            let (now, mut round) = (self.host.now(), self.seasons.last_round.lock());
            let began = round.filter(|_| last.is_running).map_or(now, |(began, _)| began);
            *round = Some((began, last.is_running.then_some(now)));
        }
        if season.is_retired {
            region.retire(Fate::Drained);
            drop(session.close());
        } else if season.barrier != 0 && season.barrier != last.barrier {
            let (cluster, region, session) = (self.clone(), region.clone(), session.clone());
            self.host.spawn(Box::pin(async move {
                cluster.pass_barrier(&region, &session, season).await;
            }));
        }
    }

    async fn pass_barrier(
        self: &Arc<Self>,
        region: &Arc<Region>,
        session: &Arc<Session>,
        Season { barrier, is_last, .. }: Season,
    ) -> Option<()> {
        let mut pause = FIRST_PAUSE;
        let mut wait = || {
            mark(Mark::BarrierWaited);
            pause = LONGEST_PAUSE.min(pause * 2);
            (session.is_open() && session.season().barrier == barrier)
                .then(|| self.host.sleep(pause))
        };
        fence(SeqCst);
        // Another barrier may be part-way through the first of these steps.
        let (generation, mut thread) = (&self.seasons.generation, 0);
        let goal = generation.load(SeqCst) + 3;
        while let now = generation.load(SeqCst)
            && now < goal
            && follows(Rule::BarrierAwaitsWrites)
        {
            if self.tallies.is_holding((now + 1) as usize & 1) {
                wait()?.await;
            } else {
                let _ = generation.compare_exchange(now, now + 1, SeqCst, SeqCst);
            }
        }
        while let Some(writing) = self.tallies.next_writing(thread)
            && follows(Rule::BarrierAwaitsWrites)
        {
            thread = writing;
            wait()?.await;
        }
        // A load can be published only through the session that it began with on node 0.
        if region.id == CATALOG_REGION && !is_last && follows(Rule::LoadsAreSpared) {
            while self.spare_loads().await.is_err() {
                wait()?.await;
            }
        }
        self.send_frees(region);
        drop(session.chore(Chore::Pass(barrier)));
        Some(())
    }

    /// Tells each server what this client's bulk loads have there. One that is being drained
    /// refuses, and so waits for them to end.
    async fn spare_loads(self: &Arc<Self>) -> Result<()> {
        let loads = Vec::from_iter(self.seasons.loads.lock().iter().filter_map(Weak::upgrade));
        let mut taken = BTreeMap::<_, Vec<Extent>>::new();
        for load in loads {
            for (&(region, _), runs) in &*load.0.lock() {
                taken.entry(region).or_default().extend(runs);
            }
        }
        for (id, runs) in taken {
            self.connect(&Op::new(self), id).await?;
            let Some(region) = self.region(id) else { continue };
            let session = region.new_session()?;
            for runs in runs.chunks(MAX_BLOCKS_PER_MESSAGE / 32) {
                session.chore(Chore::Spare(runs.to_vec())).await?;
            }
        }
        Ok(())
    }
}
