//! The sweep that runs alone, which is the only one that servers of release 0.1 have.
//!
//! It has the only session on every server, marks what the trees hold, and frees the rest. It
//! works through sessions of its own, so that this client's other threads are shut out too.
//!
//! A server that does not answer is left out, provided that no tree has a block there. Clients may
//! still be at work on such a server, but they can bring nothing of it into a tree without a
//! session on one that is being swept.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use farleaf_common::control::{MAX_BLOCKS_PER_MESSAGE, Reply, Request};
use farleaf_common::ids::{FarAddr, RegionId};
use farleaf_common::probe::{Mark, mark};
use farleaf_fabric::BoxFuture;
use futures_util::future::join_all;

use super::Catalog;
use super::decisions::DECISIONS;
use crate::cluster::op::{Cancel, Op};
use crate::cluster::region::{Member, Region};
use crate::cluster::session::Session;
use crate::cluster::{CATALOG_REGION, Cluster, Directory};
use crate::index::{Index, shrug};
use crate::tuning::Tuning;
use crate::{Error, Refusal, Result};

/// The pause before asking again while other sessions are open. A dead client's soon ends.
const BUSY_PAUSE: Duration = Duration::from_millis(50);

/// What [`Client::gc`](crate::Client::gc) did.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct GcReport {
    /// How many leaked blocks it freed.
    pub blocks_freed: u64,
    /// The sum of their sizes.
    pub bytes_freed: u64,
    /// The bytes that the trees and the catalog hold.
    pub bytes_used: u64,
    /// The id of each server that could not be reached, and why. No tree has a part on it, and
    /// whatever has leaked there is left.
    pub unreached: BTreeMap<u16, String>,
}

struct Swept {
    report: GcReport,
    /// Whether other clients may have left transactions unfinished.
    has_transactions: bool,
}

/// The sessions in which a sweep has begun, and the blocks still to be named to each.
#[derive(Default)]
struct Marker {
    regions: BTreeMap<RegionId, (Arc<Session>, Vec<u64>)>,
    replies: Vec<BoxFuture<Result<Reply>>>,
    /// The regions that are left out, and their nodes.
    unreached: BTreeMap<RegionId, u16>,
    cancel: Cancel,
}

impl Marker {
    /// Keeps every block of `tree`, or fails if the walk cannot be sure that it saw them all.
    async fn mark(&mut self, tree: &Index, what: &str, report: &mut GcReport) -> Result<()> {
        let mut outside = None;
        let cancel = self.cancel.clone();
        let checked = tree.check(&cancel, |addr| {
            outside = outside.or(self.unreached.get(&addr.region()).copied());
            self.keep(addr);
        });
        let unseen = |node, why: &str| {
            let reason = format!("nothing was freed, because {what} has a part there: {why}");
            Error::Unavailable { node, reason }
        };
        let checked = match checked.await {
            Err(Error::Unavailable { node, reason }) => return Err(unseen(node, &reason)),
            checked => checked?,
        };
        // Such a server has come back during the walk, with nothing to keep other clients off it.
        if let Some(node) = outside {
            return Err(unseen(node, "it did not answer when the sweep began"));
        }
        if let Some(problem) = checked.problems.first().filter(|_| checked.may_hide_blocks) {
            let reason = format!(
                "nothing was freed, because {what} is damaged and must be dropped first: {problem}"
            );
            return Err(Error::refused(Refusal::DamagedTree, reason));
        }
        report.bytes_used += checked.bytes_used;
        Ok(())
    }

    fn keep(&mut self, addr: FarAddr) {
        if let Some((session, offsets)) = self.regions.get_mut(&addr.region()) {
            offsets.push(addr.offset());
            if offsets.len() == MAX_BLOCKS_PER_MESSAGE {
                self.replies.push(session.call(Request::Keep(std::mem::take(offsets))));
            }
        }
    }

    async fn finish(mut self, report: &mut GcReport) -> Result<()> {
        // If every session is still there after the walk, nothing changed during it.
        for (session, offsets) in self.regions.values_mut() {
            self.replies.push(session.call(Request::Keep(std::mem::take(offsets))));
        }
        for reply in self.replies {
            reply.await?;
        }
        for (session, _) in self.regions.into_values() {
            let Reply::Swept { blocks, bytes } = session.call(Request::FinishSweep).await? else {
                return Err(session.bad_reply());
            };
            report.blocks_freed = report.blocks_freed.saturating_add(blocks);
            report.bytes_freed = report.bytes_freed.saturating_add(bytes);
        }
        Ok(())
    }
}

impl Catalog {
    pub async fn gc(&self, cancel: &Cancel) -> Result<GcReport> {
        // The sweep shows that no other client is at work, and makes room to resolve intents in.
        let Swept { report: first, has_transactions } = self.sweep(cancel).await?;
        // Even a read may mend a tree, and so add to it. Nothing may come after the last count.
        if !has_transactions {
            return Ok(first);
        }
        shrug(self.finish_transactions(cancel).await);
        let second = self.sweep(cancel).await?.report;
        let blocks_freed = first.blocks_freed.saturating_add(second.blocks_freed);
        let bytes_freed = first.bytes_freed.saturating_add(second.bytes_freed);
        Ok(GcReport { blocks_freed, bytes_freed, ..second })
    }

    async fn sweep(&self, cancel: &Cancel) -> Result<Swept> {
        self.sweeps.fetch_add(1, SeqCst);
        self.job.lock().iter().for_each(|job| job.must_yield.store(true, SeqCst));
        let op = Op::new(&self.cluster);
        let report = loop {
            self.cluster.leave().await;
            let tuning = Tuning { repairs: false, ..self.cluster.tuning };
            let cluster = Cluster::new(self.cluster.host.clone(), tuning);
            let swept = self.sweep_through(&cluster, cancel).await;
            cluster.close().await;
            match swept {
                Ok(Err(busy)) if op.is_late(&self.cluster) || cancel.is_set() => break Err(busy),
                Ok(Err(_)) => self.cluster.host.sleep(BUSY_PAUSE).await,
                Ok(report) => break report,
                Err(error) => break Err(error),
            }
        };
        self.sweeps.fetch_sub(1, SeqCst);
        report
    }

    /// The inner error is a server's refusal to begin, because other sessions are open.
    async fn sweep_through(
        &self,
        cluster: &Arc<Cluster>,
        cancel: &Cancel,
    ) -> Result<Result<Swept>> {
        if let Some(zero) = self.cluster.region(CATALOG_REGION) {
            let member = Member { node: zero.node, pool: zero.pool, address: zero.address() };
            let region = Region::new(CATALOG_REGION, member);
            region.copies.lock().clone_from(&zero.copies.lock());
            cluster.regions.push(region);
        }
        let catalog = Self::open(cluster).await?;
        catalog.answered.lock().clone_from(&self.answered.lock());

        let (mut marker, mut report) = (Marker::default(), GcReport::default());
        marker.cancel = cancel.clone();
        match catalog.begin_sweeps(&self.cluster, &mut marker, &mut report).await {
            Err(busy @ Error::Refused { kind: Refusal::Busy, .. }) => return Ok(Err(busy)),
            begun => begun?,
        }
        for name in catalog.list_trees(cancel.clone()).await? {
            let Some(tree) = catalog.find_tree(&name, cancel).await? else { continue };
            marker.mark(&tree, &format!("the tree {name:?}"), &mut report).await?;
        }
        let mut has_transactions = false;
        if let Some(decisions) = catalog.find_listed(DECISIONS, cancel).await? {
            let tickets = shrug(self.ledger.of_others(&decisions, cancel).await);
            has_transactions = tickets.is_none_or(|tickets| !tickets.is_empty());
            marker.mark(&decisions, "the tree of transactions' decisions", &mut report).await?;
        }
        marker.mark(&catalog.index, "the catalog", &mut report).await?;
        for region in cluster.all_regions() {
            cluster.give_back(region).await;
        }
        marker.finish(&mut report).await?;
        if report.blocks_freed > 0 {
            mark(Mark::LeakSwept);
        }
        Ok(Ok(Swept { report, has_transactions }))
    }

    /// Shuts other clients out of every server that answers. `outer` knows where their copies are.
    async fn begin_sweeps(
        &self,
        outer: &Cluster,
        marker: &mut Marker,
        report: &mut GcReport,
    ) -> Result<()> {
        // Node 0 comes first: once it is shut, no region can be added.
        let cluster = &self.cluster;
        Op::new(cluster).connect(cluster, CATALOG_REGION).await?;
        marker.regions.insert(CATALOG_REGION, (begin(cluster, CATALOG_REGION).await?, Vec::new()));
        self.learn_regions().await?;

        for (region, known) in cluster.all_regions().zip(outer.all_regions()).skip(1) {
            region.copies.lock().clone_from(&known.copies.lock());
        }

        let others: Vec<_> = cluster
            .all_regions()
            .skip(1)
            .filter(|it| !it.is_retired())
            .map(|region| region.id)
            .collect();
        let begun = join_all(others.iter().map(|&id| begin(cluster, id))).await;
        for (id, begun) in others.into_iter().zip(begun) {
            match begun {
                Ok(session) => drop(marker.regions.insert(id, (session, Vec::new()))),
                Err(Error::DataLost { .. }) => {}
                Err(Error::Unavailable { node, reason }) => {
                    marker.unreached.insert(id, node);
                    report.unreached.insert(node, reason);
                }
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }
}

/// Makes one attempt to begin a sweep of a region.
async fn begin(cluster: &Arc<Cluster>, id: RegionId) -> Result<Arc<Session>> {
    cluster.connect(&Op::new(cluster), id).await?;
    let region = cluster.region(id).ok_or_else(|| Error::corrupt(format!("{id} is not listed")))?;
    let session = region.new_session()?.clone();
    match session.call(Request::BeginSweep).await {
        Err(Error::Refused { reason, .. }) => Err(Error::refused(Refusal::Busy, reason)),
        begun => begun.map(|_| session),
    }
}
