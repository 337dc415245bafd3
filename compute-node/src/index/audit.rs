//! Finding blocks that a tree holds and their server does not call lent. It would lend them again.

use std::collections::BTreeMap;

use farleaf_common::control::MAX_BLOCKS_PER_MESSAGE;
use farleaf_common::control::upkeep::{Chore, Extent, Finding};
use farleaf_common::ids::FarAddr;

use super::Index;
use super::read::{Node, Seen, Target};
use crate::cluster::op::{Attempt, Fault, Op};
use crate::cluster::port::Port;

impl Index {
    /// Those of the `blocks` that are not lent just as they are. A server of release 0.1 cannot say.
    pub(super) async fn unlent(&self, blocks: &[(FarAddr, u32)]) -> Attempt<Vec<FarAddr>> {
        let (mut extents, mut unlent) = (BTreeMap::<_, Vec<_>>::new(), Vec::new());
        for &(addr, bytes) in blocks {
            extents.entry(addr.region()).or_default().push(Extent { offset: addr.offset(), bytes });
        }
        for (region, extents) in extents {
            let session = self.port().session(region)?;
            for some in extents.chunks(MAX_BLOCKS_PER_MESSAGE).filter(|_| session.knows_upkeep()) {
                let found = session.ask(Chore::Audit(some.to_vec()), |finding| match finding {
                    Finding::Extents { extents, .. } => Some(extents),
                    _ => None,
                });
                let found = found.await.map_err(Fault::retrying)?;
                unlent.extend(found.iter().map(|extent| FarAddr::new(region, extent.offset)));
            }
        }
        Ok(unlent)
    }

    /// Whether the block at `addr` is the node's own, or one of its records.
    pub(super) fn holds(&self, node: &Node, addr: FarAddr) -> bool {
        let leaf = (node.level == 0).then(|| self.leaf_of(node));
        let mut records =
            leaf.into_iter().flat_map(|leaf| leaf.records().chain(leaf.low().record()));
        node.at.addr.plus(0) == addr || records.any(|record| record.addr == addr)
    }

    /// One of the node's blocks that is not lent, under its lock, when nobody can be freeing it.
    pub(super) async fn surely_unlent(&self, op: &Op, node: &Node) -> Attempt<Option<FarAddr>> {
        let target = match node.at == self.anchor {
            true => self.anchor_target(),
            false => Target::cached(node.at, node.level, &node.range),
        };
        let (mut guard, seen) = self.read_locked(op, target).await?;
        let mut unlent = None;
        if let Seen::Live(node) = seen {
            unlent = self.unlent(&Vec::from_iter(self.stop(node).blocks())).await?.pop();
        }
        guard.confirm().await?;
        guard.unlock().await;
        Ok(unlent)
    }
}
