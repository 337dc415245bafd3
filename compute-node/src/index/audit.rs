//! Finding blocks that a tree holds and their server does not call lent. It would lend them again.

use std::collections::{BTreeMap, BTreeSet};

use farleaf_common::control::MAX_BLOCKS_PER_MESSAGE;
use farleaf_common::control::upkeep::{Chore, Extent, Finding};
use farleaf_common::ids::FarAddr;
use futures_util::future::join_all;

use super::Index;
use super::read::{Node, Seen, Target};
use super::walk::Stop;
use crate::cluster::op::{Attempt, Fault, Op};
use crate::cluster::port::Port;

impl Index {
    /// Those of their blocks that are not lent just as they are. A server of release 0.1 cannot say.
    pub(super) async fn unlent(&self, stops: &[Stop]) -> Attempt<BTreeSet<FarAddr>> {
        let mut extents = BTreeMap::<_, Vec<_>>::new();
        for (addr, bytes) in stops.iter().flat_map(Stop::blocks) {
            extents.entry(addr.region()).or_default().push(Extent { offset: addr.offset(), bytes });
        }
        let mut asked = Vec::new();
        for (region, extents) in extents {
            let session = self.port().session(region)?;
            for some in extents.chunks(MAX_BLOCKS_PER_MESSAGE).filter(|_| session.knows_upkeep()) {
                let (session, audit) = (session.clone(), Chore::Audit(some.to_vec()));
                let read = move |finding| match finding {
                    Finding::Extents { extents, .. } => {
                        Some(extents.into_iter().map(move |it| FarAddr::new(region, it.offset)))
                    }
                    _ => None,
                };
                asked.push(async move { session.ask(audit, read).await });
            }
        }
        let mut unlent = BTreeSet::new();
        for found in join_all(asked).await {
            unlent.extend(found.map_err(Fault::retrying)?);
        }
        Ok(unlent)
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
            unlent = self.unlent(&[self.stop(node)]).await?.pop_last();
        }
        guard.confirm().await?;
        guard.unlock().await;
        Ok(unlent)
    }
}
