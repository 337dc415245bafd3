//! Freeing a tree whose name has been removed, while other clients may still be using it.

use farleaf_common::probe::{Mark, mark};

use super::Index;
use super::load::{Seen, Target};
use crate::cluster::op::{Attempt, Op, retry};
use crate::format::node::{self, DEAD, NodeRef, STATE_AT};
use crate::lock::Then;
use crate::{Error, Result};

impl Index {
    /// Kills and frees every node: the anchor first, so that the tree cannot grow, then each level
    /// from left to right, so that no node is merged into one that has been passed.
    pub async fn destroy(&self) -> Result<()> {
        self.mark_dropped();
        let mut children = Vec::new();
        self.kill_run(self.anchor_target(), &mut children).await?;
        for level in (0..self.height.load(std::sync::atomic::Ordering::Relaxed)).rev() {
            // The links lead to every node, unless a lost server breaks the chain. Then the hints
            // from the level above lead to the later runs.
            for start in std::mem::take(&mut children) {
                if self.kill_run(Target::new(start, level), &mut children).await? {
                    break;
                }
            }
        }
        mark(Mark::TreeDestroyed);
        Ok(())
    }

    /// Kills a node and those linked after it. Says whether it reached the end of the level.
    async fn kill_run(&self, mut target: Target<'_>, children: &mut Vec<NodeRef>) -> Result<bool> {
        let mut is_linked = false;
        loop {
            let mut op = Op::new(&self.cluster);
            match retry!(&self.cluster, op, self.kill(&mut op, target, is_linked, children).await) {
                Ok(Some(Some(link))) => (target.at, is_linked) = (link, true),
                Ok(Some(None)) => return Ok(true),
                Ok(None) | Err(Error::DataLost { .. } | Error::Corrupt { .. }) => return Ok(false),
                Err(error) => return Err(error),
            }
        }
    }

    /// Kills one node and returns its link, unless it is not there to kill.
    async fn kill(
        &self,
        op: &mut Op,
        target: Target<'_>,
        is_linked: bool,
        children: &mut Vec<NodeRef>,
    ) -> Attempt<Option<Option<NodeRef>>> {
        let (mut guard, seen) = self.load_locked(op, target).await?;
        let is_live = matches!(seen, Seen::Live(_));
        let mut node = match seen {
            Seen::Live(node) => node,
            // A frozen node that its left neighbour links to was not merged, and owns its entries.
            Seen::Frozen(node) if is_linked => node,
            _ => {
                guard.unlock().await;
                return Ok(None);
            }
        };
        let changed = if is_live {
            node::toggle_frozen(&self.shape, node.level, &mut *node.page)
        } else {
            STATE_AT + 8
        };
        node.page[STATE_AT..STATE_AT + 8].copy_from_slice(&DEAD);
        let slot = guard.log_slot(op).await?;
        guard.rewrite(slot, node.at.addr, &mut [], &node.page[..changed], Then::Unlock).await?;

        if node.level == 0 {
            self.leaf(&*node.page).records().for_each(|record| self.cluster.free_record(record));
        } else {
            children.extend(node.inner().hints().map(|hint| hint.child));
        }
        self.free_dead(&node);
        Ok(Some(node.link()))
    }
}
