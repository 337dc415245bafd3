//! The sweep that runs beside clients: barriers, a walk of every tree, a last barrier, and then
//! freeing what was lent before it and was not reached.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use farleaf_common::block::block_size;
use farleaf_common::control::upkeep::{Chore, Extent, Finding};
use farleaf_common::control::{MAX_BLOCKS_PER_MESSAGE, Reply};
use farleaf_common::ids::{FarAddr, RegionId};
use farleaf_common::probe::{Mark, Rule, follows, mark};
use futures_util::FutureExt;
use futures_util::future::join_all;

use super::job::Job;
use super::round::{Round, Trees, describe};
use super::{Catalog, GcReport};
use crate::cluster::op::retry;
use crate::cluster::port::Queued;
use crate::cluster::session::Session;
use crate::format::shape::{Shape, TreeFormat};
use crate::index::{Index, shrug};
use crate::lock::Guard;
use crate::{Error, Refusal, Result};

/// How many leaked nodes are locked and freed side by side.
const NODES_AT_ONCE: usize = 32;
/// How many other blocks one request frees, so that it holds up other sessions only briefly.
const RECORDS_AT_ONCE: usize = 512;

/// The blocks that are still to be named to each server.
type Unsent = BTreeMap<RegionId, Vec<Extent>>;

impl Catalog {
    pub async fn collect(self: &Arc<Self>, job: &Arc<Job>) -> Result<GcReport> {
        self.in_asked_round(job, true, |round| round.sweep().boxed()).await
    }
}

/// The size of every block that could hold a node.
fn node_sizes(tiny: bool) -> BTreeSet<u32> {
    let slotted =
        (16..=128).step_by(16).map(|width| Shape::new(TreeFormat::Slotted, 0, width, tiny));
    let packed = Shape::new(TreeFormat::Mixed, 0, 16, tiny).map(|shape| shape.packed());
    let sizes = slotted.chain([packed]).flatten().flat_map(|it| [it.leaf_bytes(), it.inner_bytes]);
    sizes.map(|bytes| block_size(bytes as u32)).collect()
}

impl Round {
    pub async fn sweep(&mut self) -> Result<GcReport> {
        let (catalog, job) = (self.catalog.clone(), self.job.clone());
        let tickets = shrug(catalog.others_tickets(&job.cancel).await).unwrap_or_default();
        self.shut_out_old_blocks().await?;
        let (report, left) = self.free_leaks().await?;
        if !job.options.is_dry_run {
            shrug(catalog.finish_stale(tickets, &job).await);
        }
        self.end_sweep(left).await.map(|()| report)
    }

    /// Tells each server how many bytes of leaks it has `left`.
    pub async fn end_sweep(&mut self, left: BTreeMap<RegionId, u64>) -> Result<()> {
        for (id, bytes) in left {
            let Some(session) = self.sessions.get(&id) else { continue };
            session.chore(Chore::End { leaked_bytes: Some(bytes) }).await?;
            self.sessions.remove(&id);
        }
        Ok(())
    }

    /// All of a sweep that follows its first barriers. Gives what a dry run leaves on each server.
    pub async fn free_leaks(&self) -> Result<(GcReport, BTreeMap<RegionId, u64>)> {
        let (mut report, mut unsent) = (GcReport::default(), Unsent::new());
        let mut trees = Trees::list(&self.catalog, &self.job).await?;
        while let Some(tree) = trees.next().await? {
            report.bytes_used += self.keep_tree(&tree, &mut unsent).await?;
        }
        self.send_kept(&mut unsent, 1).await?;
        // A write that replaced a record before the walk came to it may yet keep the block.
        self.barrier(true).await?;

        // Nodes go first, on every server: a frozen leaf cannot be read without its fence.
        let (sizes, mut left) = (node_sizes(self.catalog.cluster.tuning.tiny), BTreeMap::new());
        for are_nodes in [true, false] {
            for (&id, session) in &self.sessions {
                let (left, mut next): (&mut u64, _) = (left.entry(id).or_default(), Some(0));
                while let Some(from) = next {
                    let read = |finding| match finding {
                        Finding::Extents { extents, next } => Some((extents, next)),
                        _ => None,
                    };
                    let (mut leaks, after) = session.ask(Chore::Leaks(from), read).await?;
                    next = after.filter(|&after| after > from);
                    leaks.retain(|leak| sizes.contains(&leak.bytes) == are_nodes);
                    let (blocks, bytes) = self.reap(session, &leaks, are_nodes).await?;
                    *left += if self.job.options.is_dry_run { bytes } else { 0 };
                    report.blocks_freed = report.blocks_freed.saturating_add(blocks);
                    report.bytes_freed = report.bytes_freed.saturating_add(bytes);
                    self.job.rest(0).await?;
                }
            }
        }
        report.unreached = self.unreached.values().cloned().collect();
        Ok((report, left))
    }

    /// Keeps every block of `tree`, or fails if the walk cannot be sure that it saw them all.
    async fn keep_tree(&self, tree: &Index, unsent: &mut Unsent) -> Result<u64> {
        let unseen = |node, why: &str| {
            let what = describe(tree);
            let reason = format!("nothing was freed, because {what} has a part there: {why}");
            Error::Unavailable { node, reason }
        };
        let (mut walk, mut total) = (tree.walk(&self.job.cancel), 0);
        loop {
            let stops = match walk.next().await {
                Ok(Some(stops)) => stops,
                Ok(None) => return Ok(total),
                // Damage can look like a drop, so the catalog is asked.
                Err(_) if !self.catalog.is_listed(tree).await? => return Ok(0),
                Err(Error::Unavailable { node, reason }) => return Err(unseen(node, &reason)),
                Err(
                    error @ (Error::Corrupt { .. }
                    | Error::DataLost { .. }
                    | Error::TreeDropped { .. }),
                ) => {
                    let what = describe(tree);
                    let reason = format!(
                        "nothing was freed, because {what} is damaged and must be dropped first: {error}"
                    );
                    return Err(Error::refused(Refusal::DamagedTree, reason));
                }
                Err(error) => return Err(error),
            };
            let before = total;
            for (addr, bytes) in stops.iter().flat_map(|stop| stop.blocks()) {
                // Clients may be at work there, and have passed no barrier.
                if let Some((node, why)) = self.unreached.get(&addr.region()) {
                    return Err(unseen(
                        *node,
                        &format!("it did not answer when the sweep began: {why}"),
                    ));
                }
                total += u64::from(bytes);
                let extent = Extent { offset: addr.offset(), bytes };
                unsent.entry(addr.region()).or_default().push(extent);
            }
            self.send_kept(unsent, MAX_BLOCKS_PER_MESSAGE / 4).await?;
            self.job.advance(|progress| progress.bytes_seen += total - before);
            self.job.rest(stops.iter().map(|stop| u64::from(stop.block().1)).sum()).await?;
        }
    }

    /// Names the waiting blocks to each server that has at least so `many`.
    async fn send_kept(&self, unsent: &mut Unsent, many: usize) -> Result<()> {
        for (id, extents) in unsent.iter_mut().filter(|(_, extents)| extents.len() >= many) {
            let extents = std::mem::take(extents);
            let Some(session) = self.sessions.get(id) else { continue };
            for extents in extents.chunks(MAX_BLOCKS_PER_MESSAGE) {
                session.chore(Chore::Keep(extents.to_vec())).await?;
            }
        }
        Ok(())
    }

    /// Frees leaks, and says how many blocks and bytes they were.
    async fn reap(
        &self,
        session: &Arc<Session>,
        leaks: &[Extent],
        are_nodes: bool,
    ) -> Result<(u64, u64)> {
        if self.job.options.is_dry_run {
            return Ok((leaks.len() as u64, leaks.iter().map(|it| u64::from(it.bytes)).sum()));
        }
        let (mut blocks, mut bytes) = (0_u64, 0_u64);
        for leaks in leaks.chunks(if are_nodes { NODES_AT_ONCE } else { RECORDS_AT_ONCE }) {
            let offsets = leaks.iter().map(|leak| leak.offset);
            let replies = if are_nodes && follows(Rule::ReapUnderLock) {
                join_all(Vec::from_iter(offsets.map(|at| self.reap_node(session, at)))).await
            } else {
                vec![session.chore(Chore::Reap(offsets.collect())).await]
            };
            for reply in replies {
                let Reply::Swept { blocks: more, bytes: size } = reply? else {
                    return Err(session.bad_reply());
                };
                mark(Mark::LeakReaped);
                (blocks, bytes) = (blocks.saturating_add(more), bytes.saturating_add(size));
            }
            self.job.rest(0).await?;
        }
        Ok((blocks, bytes))
    }

    /// Caches and hints may name a leaked node, and a client may be about to write to it.
    async fn reap_node(&self, session: &Arc<Session>, offset: u64) -> Result<Reply> {
        let (cluster, mut op) = (&self.catalog.cluster, self.job.op());
        let addr = FarAddr::new(session.region, offset);
        let mut guard =
            retry!(cluster, op, Guard::lock(Queued(cluster), &op, addr, &mut [0; 8]).await)?;
        // If the lock is a later session's, this one has ended and the request fails.
        let reply = session.chore(Chore::Reap(vec![offset])).await;
        guard.unlock().await;
        reply
    }
}
