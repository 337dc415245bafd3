//! Freeing a tree whose name has been removed, while other clients may still be using it.

use std::collections::BTreeSet;
use std::sync::atomic::Ordering::Relaxed;

use farleaf_common::probe::{Mark, mark};
use futures_util::future::join_all;

use super::read::{Node, Seen, Target};
use super::{Index, SIDE_BY_SIDE};
use crate::cluster::op::{Attempt, Effort, Op, retry, yield_once};
use crate::format::node::{self, DEAD, NodeRef, STATE_AT};
use crate::lock::Then;
use crate::{Error, Result};

impl Index {
    /// Kills and frees every node: the anchor first, so that the tree cannot grow, then each level.
    pub async fn destroy(&self) -> Result<()> {
        self.mark_dropped();
        let mut hinted = self.kill_level(self.anchor_target().level, vec![self.anchor]).await?;
        for level in (0..self.height.load(Relaxed)).rev() {
            hinted = self.kill_level(level, hinted).await?;
        }
        mark(Mark::TreeDestroyed);
        Ok(())
    }

    /// Kills the `hinted` nodes side by side, then those that they link to, and so on. That misses
    /// none, since a node is only ever merged into a live left neighbour. Returns their hints.
    async fn kill_level(&self, level: u8, hinted: Vec<NodeRef>) -> Result<Vec<NodeRef>> {
        let (mut killed, mut children, mut fences) = (BTreeSet::new(), Vec::new(), Vec::new());
        let (mut wave, mut is_linked) = (hinted, false);
        while !wave.is_empty() {
            let mut links = Vec::new();
            for nodes in wave.chunks(SIDE_BY_SIDE) {
                let kill = async |at| {
                    let mut op = Op::new(&self.cluster).aside(Effort::Owed);
                    retry!(
                        &self.cluster,
                        op,
                        self.kill(&op, Target::new(at, level), is_linked).await
                    )
                };
                let kills: Vec<_> = nodes.iter().copied().map(kill).collect();
                for node in join_all(kills).await {
                    let node = match node {
                        Ok(Some(node)) => node,
                        Ok(None)
                        | Err(
                            Error::DataLost { .. }
                            | Error::Corrupt { .. }
                            | Error::TreeDropped { .. },
                        ) => continue,
                        Err(error) => return Err(error),
                    };
                    killed.insert(node.at);
                    links.extend(node.link());
                    self.cluster.free_node(node.at, self.node_bytes(node.at.addr, level));
                    if level == 0 {
                        self.leaf_of(&node).records().for_each(|it| self.cluster.free_record(it));
                        fences.extend(self.leaf_of(&node).low().record());
                    } else {
                        children.extend(node.inner().hints().map(|hint| hint.child));
                    }
                }
                yield_once().await;
            }
            links.retain(|link| !killed.contains(link));
            (wave, is_linked) = (links, true);
        }
        // A fence is the left neighbour's too, which could not be read without it.
        fences.into_iter().for_each(|fence| self.cluster.free_record(fence));
        Ok(children)
    }

    /// Kills one node, unless it is not there to kill.
    async fn kill(&self, op: &Op, target: Target<'_>, is_linked: bool) -> Attempt<Option<Node>> {
        let (mut guard, mut node, is_live) = match self.read_locked(op, target).await? {
            (guard, Seen::Live(node)) => (guard, node, true),
            // A frozen node that its left neighbour links to was not merged, and owns its entries.
            (guard, Seen::Frozen(node)) if is_linked => (guard, node, false),
            (mut guard, _) => {
                guard.unlock().await;
                return Ok(None);
            }
        };
        let shape = self.shape_at(node.at.addr);
        let buckets = if is_live && node.level == 0 { shape.buckets } else { 0 };
        node::toggle_frozen(shape, node.level, &mut *node.page);
        // No log is needed. If only some of this lands, the buckets that are left valid are like
        // leaves that the drop never reached, and nothing has been freed.
        guard
            .commit(&mut [], Then::Unlock, |guard, writes| {
                writes.push(guard.offset(STATE_AT), &DEAD);
                for at in (0..buckets).map(|bucket| shape.bucket_span(bucket).start) {
                    writes.push(guard.offset(at), &node.page[at..at + 8]);
                }
            })
            .await?;
        Ok(Some(node))
    }
}
