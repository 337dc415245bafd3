//! Compacting and rebalancing: passes through every tree that move the blocks which a plan picks.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use farleaf_common::control::upkeep::{Chore, Extent, Finding};
use farleaf_common::ids::{FarAddr, RegionId};
use farleaf_common::probe::{Mark, mark};
use futures_util::FutureExt;
use futures_util::future::join_all;

use super::Catalog;
use super::job::Job;
use super::round::{Round, Trees, describe, figures};
use crate::cluster::blocks::Placement;
use crate::cluster::session::{Session, unavailable};
use crate::index::Index;
use crate::index::relocate::{Moved, Wish};
use crate::index::walk::Stop;
use crate::{Error, Result};

/// Neighbours would get in each other's way, so each of so many lanes takes a stretch of a run.
const LANES: usize = 4;
/// The lanes take a rest when they have this much to move.
const BYTES_AT_ONCE: u64 = 256 << 10;
/// `compact` takes a hole for useless if it is shorter than this.
const WANTED_HOLE_BYTES: u32 = 64 << 10;
const MAX_COMPACTIONS: usize = 4;
const MAX_REBALANCINGS: usize = 4;
/// A server is even when it is within one part in this many of its share.
const EVEN_TO_ONE_IN: u64 = 50;

/// What a compaction, a rebalancing or a drain did.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct MoveReport {
    /// How many nodes and records it moved.
    pub blocks_moved: u64,
    /// The sum of their sizes.
    pub bytes_moved: u64,
}

/// Says which blocks move, and where to.
pub(super) trait Plan: Send {
    fn wishes(&mut self, tree: &Index, stop: &Stop) -> Vec<Wish>;
}

/// What one pass found.
#[derive(Default)]
pub(super) struct Pass {
    pub report: MoveReport,
    /// The trees in which the plan picked anything.
    pub wished_in: BTreeSet<String>,
    /// For each region, the size of the smallest of its blocks for which there was no room.
    pub unplaced: BTreeMap<RegionId, u32>,
}

impl MoveReport {
    pub(super) fn add(&mut self, other: &Self) {
        self.blocks_moved += other.blocks_moved;
        self.bytes_moved += other.bytes_moved;
    }
}

impl Catalog {
    pub async fn compact(self: &Arc<Self>, job: &Arc<Job>) -> Result<MoveReport> {
        let mut total = MoveReport::default();
        for _ in 0..if job.options.is_dry_run { 1 } else { MAX_COMPACTIONS } {
            let compacted =
                self.in_asked_round(job, true, |it| it.compact(WANTED_HOLE_BYTES).boxed());
            let report = compacted.await?;
            total.add(&report);
            if report.bytes_moved * 16 <= total.bytes_moved {
                break;
            }
        }
        Ok(total)
    }

    pub async fn rebalance(self: &Arc<Self>, job: &Arc<Job>) -> Result<MoveReport> {
        self.in_asked_round(job, false, |round| round.rebalance().boxed()).await
    }
}

impl Round {
    /// Empties the sparse stretches of each heap, where holes are shorter than `wanted_bytes`.
    pub async fn compact(&mut self, wanted_bytes: u32) -> Result<MoveReport> {
        let mut closed = BTreeMap::new();
        for (&id, session) in &self.sessions {
            let mut next = Some(0);
            while let Some(from) = next {
                let read = |finding| match finding {
                    Finding::Extents { extents, next } => Some((extents, next)),
                    _ => None,
                };
                let (extents, after) =
                    session.ask(Chore::Withhold { from, wanted_bytes }, read).await?;
                next = after.filter(|&after| after > from);
                let stretch = |Extent { offset, bytes }| (FarAddr::new(id, offset), bytes);
                closed.extend(extents.into_iter().map(stretch));
            }
        }
        let mut report = MoveReport::default();
        if !closed.is_empty() {
            mark(Mark::HeapCompacted);
            report = self.pass(&mut Closed(closed)).await?.report;
        }
        for session in std::mem::take(&mut self.sessions).into_values() {
            session.chore(Chore::End { leaked_bytes: None }).await?;
        }
        Ok(report)
    }

    async fn rebalance(&mut self) -> Result<MoveReport> {
        let mut total = MoveReport::default();
        for _ in 0..if self.job.options.is_dry_run { 1 } else { MAX_REBALANCINGS } {
            let mut heaps = Vec::new();
            for (&id, session) in &self.sessions {
                let figures = figures(session).await?;
                let heap = figures.used.saturating_add(figures.free);
                let held = figures.used.saturating_sub(figures.leased);
                heaps.extend((!figures.is_shut).then_some((id, held, heap)));
            }
            let Some(mut plan) = Balance::of(&heaps) else { break };
            let report = self.pass(&mut plan).await?.report;
            total.add(&report);
            if report.blocks_moved == 0 {
                break;
            }
        }
        Ok(total)
    }

    /// Goes through every tree, and then gives back the blocks that it has leased and emptied.
    pub async fn pass(&self, plan: &mut dyn Plan) -> Result<Pass> {
        let (mut pass, cluster) = (Pass::default(), &self.catalog.cluster);
        let mut trees = Trees::list(&self.catalog, &self.job).await?;
        while let Some(tree) = trees.next().await? {
            if let Err(error) = self.pass_through(&tree, plan, &mut pass).await
                && self.catalog.is_listed(&tree).await?
            {
                return Err(match error {
                    Error::Corrupt { reason } => {
                        Error::corrupt(format!("in {}, {reason}", describe(&tree)))
                    }
                    error => error,
                });
            }
        }
        for region in cluster.all_regions() {
            cluster.give_back(region).await;
            region.session().inspect(Session::report_idle);
        }
        Ok(pass)
    }

    async fn pass_through(&self, tree: &Index, plan: &mut dyn Plan, pass: &mut Pass) -> Result<()> {
        let (job, mut walk) = (&self.job, tree.walk(&self.job.cancel));
        while let Some(stops) = walk.next().await? {
            let (mut chosen, mut chosen_bytes) = (Vec::new(), 0);
            for (position, stop) in stops.iter().enumerate() {
                let mut wishes = plan.wishes(tree, stop);
                if !wishes.is_empty() {
                    pass.wished_in.insert(describe(tree));
                }
                wishes.retain(|((addr, bytes), _)| {
                    pass.unplaced.get(&addr.region()).is_none_or(|too_large| bytes < too_large)
                });
                chosen_bytes += wishes.iter().map(|((_, bytes), _)| u64::from(*bytes)).sum::<u64>();
                chosen.extend((!wishes.is_empty()).then_some((stop, wishes)));
                if chosen_bytes >= BYTES_AT_ONCE || position + 1 == stops.len() {
                    self.move_all(tree, &std::mem::take(&mut chosen), pass).await?;
                    chosen_bytes = 0;
                }
            }
            let seen = stops.iter().flat_map(Stop::blocks).map(|(_, bytes)| u64::from(bytes));
            let seen: u64 = seen.sum();
            job.advance(|progress| progress.bytes_seen += seen);
            job.rest(stops.iter().map(|stop| u64::from(stop.block().1)).sum()).await?;
            if let Some(session) = self.sessions.values().find(|session| !session.is_open()) {
                return Err(unavailable(session.node, "a session ended"));
            }
        }
        Ok(())
    }

    async fn move_all(
        &self,
        tree: &Index,
        chosen: &[(&Stop, Vec<Wish>)],
        pass: &mut Pass,
    ) -> Result<()> {
        let (job, before) = (&self.job, pass.report.bytes_moved);
        let mut count = |bytes: u32| {
            pass.report.add(&MoveReport { blocks_moved: 1, bytes_moved: bytes.into() });
        };
        if job.options.is_dry_run {
            chosen.iter().flat_map(|(_, wishes)| wishes).for_each(|((_, bytes), _)| count(*bytes));
            return Ok(());
        }
        let mut lanes = Vec::new();
        for stretch in chosen.chunks(chosen.len().div_ceil(LANES).max(1)) {
            lanes.push(async move {
                let mut moved = Moved::default();
                for (stop, wishes) in stretch {
                    tree.relocate(&job.op(), stop, wishes, &mut moved).await?;
                }
                Ok::<_, Error>(moved)
            });
        }
        for moved in join_all(lanes).await {
            let Moved { sizes, unplaced } = moved?;
            sizes.into_iter().for_each(&mut count);
            for (addr, bytes) in unplaced {
                let least = pass.unplaced.entry(addr.region()).or_insert(bytes);
                *least = bytes.min(*least);
            }
        }
        let bytes = pass.report.bytes_moved - before;
        job.advance(|progress| progress.bytes_moved += bytes);
        job.rest(bytes).await
    }
}

/// The stretches that servers are withholding, each by its start.
struct Closed(BTreeMap<FarAddr, u32>);

impl Plan for Closed {
    fn wishes(&mut self, _: &Index, stop: &Stop) -> Vec<Wish> {
        let is_closed = |&(addr, bytes): &(FarAddr, u32)| {
            let last = self.0.range(..addr.plus(bytes as usize)).next_back();
            last.is_some_and(|(start, &len)| start.plus(len as usize) > addr)
        };
        let blocks = stop.blocks().skip(stop.is_first().into()).filter(is_closed);
        blocks.map(|block| (block, Placement::Only(block.0.region()))).collect()
    }
}

/// Takes the same share of every part of the trees from each server that has too much, so that
/// the work on any range of keys is spread too.
struct Balance {
    /// For each such server, that share, and how many bytes it is behind with.
    surplus: BTreeMap<RegionId, (f64, f64)>,
    /// How many bytes each of the others is short of.
    deficit: BTreeMap<RegionId, i64>,
}

impl Balance {
    /// The plan for regions that use so much of heaps of such a size, unless they are even.
    fn of(heaps: &[(RegionId, u64, u64)]) -> Option<Self> {
        let used: f64 = heaps.iter().map(|&(_, used, _)| used as f64).sum();
        let room: f64 = heaps.iter().map(|&(.., heap)| heap as f64).sum();
        let (mut surplus, mut deficit, mut is_even) = (BTreeMap::new(), BTreeMap::new(), true);
        for &(id, own, heap) in heaps {
            let share = (used * heap as f64 / room) as u64;
            is_even &= own.abs_diff(share) <= share / EVEN_TO_ONE_IN;
            if own > share {
                surplus.insert(id, ((own - share) as f64 / own as f64, 0.0));
            } else {
                deficit.insert(id, (share - own) as i64);
            }
        }
        (!is_even).then_some(Self { surplus, deficit })
    }
}

impl Plan for Balance {
    fn wishes(&mut self, tree: &Index, stop: &Stop) -> Vec<Wish> {
        let (mut wishes, mut home) = (Vec::new(), stop.block().0.region());
        for (&id, (share, behind)) in self.surplus.iter_mut().filter(|_| !tree.is_hidden()) {
            let blocks = stop.blocks().skip(stop.is_first().into());
            let blocks = Vec::from_iter(blocks.filter(|(addr, _)| addr.region() == id));
            let bytes: u32 = blocks.iter().map(|(_, bytes)| bytes).sum();
            *behind += f64::from(bytes) * *share;
            // Records go to their leaf's server if that is short, since a write then takes one batch.
            let near = self.deficit.get_key_value(&home).filter(|(_, short)| **short > 0);
            let neediest = near.or_else(|| self.deficit.iter().max_by_key(|(_, short)| **short));
            let Some((&to, _)) = neediest.filter(|_| bytes > 0 && *behind > f64::from(bytes) / 2.0)
            else {
                continue;
            };
            *behind -= f64::from(bytes);
            self.deficit.entry(to).and_modify(|short| *short -= i64::from(bytes));
            home = if home == id { to } else { home };
            wishes.extend(blocks.into_iter().map(|block| (block, Placement::Only(to))));
        }
        wishes
    }
}
