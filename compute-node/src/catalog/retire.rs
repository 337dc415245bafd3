//! Taking a node out of the cluster: by draining it, or by giving it up for lost.

use std::sync::Arc;

use farleaf_common::control::Request;
use farleaf_common::control::upkeep::Chore;
use farleaf_common::ids::RegionId;
use farleaf_common::units::format_size;
use farleaf_fabric::log;
use futures_util::FutureExt;

use super::Catalog;
use super::job::Job;
use super::moves::{MoveReport, Plan};
use super::round::{Round, Trees};
use crate::cluster::blocks::Placement;
use crate::cluster::op::{Fault, Op, retry};
use crate::cluster::port::{Port, Queued};
use crate::cluster::region::{Fate, Region};
use crate::cluster::{Cluster, Directory};
use crate::index::Index;
use crate::index::relocate::Wish;
use crate::index::walk::Stop;
use crate::{Error, Refusal, Result};

/// A drain gives up after so many passes in a row have found something, and moved nothing.
const MAX_IDLE_PASSES: u32 = 4;

fn needed(reason: String) -> Error {
    Error::refused(Refusal::NodeNeeded, reason)
}

/// Moves everything off one region.
struct Exodus {
    cluster: Arc<Cluster>,
    from: RegionId,
    /// Whether it has met a node there that cannot move.
    is_pinned: bool,
}

impl Plan for Exodus {
    fn wishes(&mut self, _: &Index, stop: &Stop) -> Vec<Wish> {
        let (mut home, mut blocks) = (stop.block().0.region(), Vec::from_iter(stop.blocks()));
        blocks.retain(|(addr, _)| addr.region() == self.from);
        if home == self.from {
            self.is_pinned |= stop.is_first();
            home = self.cluster.choose(Placement::Anywhere).map_or(home, |region| region.id);
        }
        blocks.into_iter().map(|block| (block, Placement::Near(home))).collect()
    }
}

impl Catalog {
    /// The latest region of a `node` that may leave.
    async fn leaver(&self, node: u16) -> Result<Arc<Region>> {
        if node == 0 {
            return Err(needed(
                "node 0 holds the catalog, and cannot leave; to move it to another host, add a copy \
                 there and switch over"
                    .into(),
            ));
        }
        self.learn_regions().await?;
        self.find_node(node, || self.cluster.all_regions()).await.cloned()
    }

    async fn retire(&self, region: &Region, fate: Fate, job: &Job) -> Result<()> {
        if !job.options.is_dry_run {
            self.list_as_retired(region, fate).await?;
            // It has left all the same, and running the command again tries this again.
            if let Err(error) = self.drop_view(region, job.op()).await {
                log!(warn, %error, "any view of {} is still in etcd", region.node);
            }
        }
        Ok(())
    }

    /// Has a server of another replicated node delete the retired region's view, if it has one.
    async fn drop_view(&self, region: &Region, mut op: Op) -> Result<()> {
        let (cluster, Region { node, pool, .. }) = (&self.cluster, region);
        let is_other = |other: &&Arc<Region>| other.is_replicated() && other.node != *node;
        let Some(other) = self.current_regions().find(is_other) else { return Ok(()) };
        let request = || Request::DropView { node: *node, pool: *pool };
        let ask = async || {
            let session = Queued(cluster).session(other.id)?;
            session.call(request()).await.map_err(Fault::retrying)
        };
        retry!(cluster, op, ask().await).map(drop)
    }

    pub async fn drain(self: &Arc<Self>, node: u16, job: &Arc<Job>) -> Result<MoveReport> {
        let region = self.leaver(node).await?;
        let report = self.in_asked_round(job, true, |round| round.drain(region.clone()).boxed());
        let report = report.await?;
        self.retire(&region, Fate::Drained, job).await.map(|()| report)
    }

    /// Gives the names of the trees that have a part on the node.
    pub async fn forget(&self, node: u16, job: &Job) -> Result<Vec<String>> {
        let region = self.leaver(node).await?;
        if region.fate() == Some(Fate::Drained) {
            return Ok(Vec::new());
        }
        match self.cluster.connect(&job.op(), region.id).await {
            Ok(()) => {
                if let Some(session) = region.session()
                    && session.inquire(session.id()).await.is_ok()
                {
                    return Err(needed(format!("node {node} still answers; drain it instead")));
                }
            }
            Err(Error::Unavailable { .. } | Error::DataLost { .. }) => {}
            Err(error) => return Err(error),
        }
        let (mut trees, mut broken) = (Trees::list(self, job).await?, Vec::new());
        while let Some(tree) = trees.next().await? {
            if !tree.is_hidden() && has_part_in(&tree, &region, job).await? {
                broken.extend(tree.name.clone());
            }
        }
        self.retire(&region, Fate::Forgotten, job).await.map(|()| broken)
    }
}

/// A walk goes from the top down, so as a rule it sees a pointer before it would have to follow it.
async fn has_part_in(tree: &Index, region: &Region, job: &Job) -> Result<bool> {
    let mut walk = tree.walk(&job.cancel);
    if tree.descriptor().anchor.addr.region() == region.id {
        return Ok(true);
    }
    loop {
        match walk.next().await {
            Ok(Some(stops)) if stops.iter().any(|stop| stop.names(region.id)) => return Ok(true),
            Ok(Some(stops)) => {
                job.rest(stops.iter().map(|it| u64::from(it.block().1)).sum()).await?
            }
            Ok(None) | Err(Error::TreeDropped { .. }) => return Ok(false),
            // It is broken already, or another node that is down hides the rest of it.
            Err(Error::Unavailable { .. } | Error::DataLost { .. } | Error::Corrupt { .. }) => {
                return Ok(true);
            }
            Err(error) => return Err(error),
        }
    }
}

impl Round {
    async fn drain(&mut self, region: Arc<Region>) -> Result<MoveReport> {
        let (node, mut total) = (region.node, MoveReport::default());
        let session = match (self.sessions.get(&region.id), self.unreached.get(&region.id)) {
            _ if region.fate() == Some(Fate::Drained) => return Ok(total),
            (Some(session), _) => session.clone(),
            (_, Some((node, why))) => {
                let reason = format!("{why}; if it is gone for good, `farleaf forget` retires it");
                return Err(Error::Unavailable { node: *node, reason });
            }
            _ => {
                return Err(needed(format!("the pool of {node} is gone, so nothing can be moved")));
            }
        };
        let cluster = self.catalog.cluster.clone();
        let mut plan = Exodus { cluster, from: region.id, is_pinned: false };
        if self.job.options.is_dry_run {
            return Ok(self.pass(&mut plan).await?.report);
        }
        session.chore(Chore::Shut).await?;
        region.set_free_bytes(0);
        self.shut_out_old_blocks().await?;

        // Nothing more of it can come into a tree, so a pass that finds nothing is proof.
        let mut idle_passes = 0;
        loop {
            let pass = self.pass(&mut plan).await?;
            if pass.wished_in.is_empty() {
                break;
            }
            total.add(&pass.report);
            idle_passes = if pass.report.blocks_moved == 0 { idle_passes + 1 } else { 0 };
            let trees = Vec::from_iter(pass.wished_in).join(", ");
            if let Some(&bytes) = pass.unplaced.get(&region.id).filter(|_| idle_passes > 0) {
                let moved = format_size(total.bytes_moved);
                let holders =
                    format!("{node} stays, with parts of {trees}, after {moved} had moved");
                return Err(Error::PoolFull { bytes, holders });
            } else if plan.is_pinned && idle_passes > 0 {
                return Err(needed(format!(
                    "{node} stays, since it holds the first nodes of {trees}, which release 0.1 \
                     put there and which cannot move; dump each, restore it with --replace, and \
                     drain again"
                )));
            } else if idle_passes == MAX_IDLE_PASSES {
                return Err(needed(format!(
                    "{node} stays, since parts of {trees} cannot be moved; `farleaf check` names \
                     any records that are damaged"
                )));
            }
        }
        // A leaked node elsewhere may have its fence there.
        let (_, mut left) = self.free_leaks().await?;
        match session.chore(Chore::Retire).await {
            // This client may hear that it is retired, and end the session, before it has the reply.
            Err(error) if region.fate() != Some(Fate::Drained) => return Err(error),
            _ => left.remove(&region.id),
        };
        self.end_sweep(left).await.map(|()| total)
    }
}
