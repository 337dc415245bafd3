//! Visiting every node of a tree in use, level by level and by key, in bounded memory.
//!
//! Each level is covered by ranges with no gap between them, each from one whole read. A node's low
//! fence never changes and a record stays with its key, so the walk meets every block that is in
//! the tree from its start to its end, whichever leaves that passes between.

use std::collections::VecDeque;

use farleaf_common::block::block_size;
use farleaf_common::ids::{FarAddr, RegionId};
use farleaf_common::probe::{Rule, follows};
use futures_util::future::join_all;

use super::Index;
use super::read::{Node, Seen, Target};
use crate::cluster::op::{Attempt, Cancel, Op, retry};
use crate::format::keys::{KeyRange, Seek};
use crate::format::record::RecordRef;
use crate::{Bytes, Result};

/// How many nodes are read side by side.
const RUN_NODES: usize = 64;

/// A node as a walk found it.
pub(crate) struct Stop {
    pub(super) node: Node,
    node_bytes: u32,
    pub(super) fence: Option<RecordRef>,
    pub(super) records: Vec<RecordRef>,
    /// How many entries it holds, if it is a leaf.
    pub keys: usize,
}

impl Stop {
    /// The node's own block, and its size.
    pub fn block(&self) -> (FarAddr, u32) {
        // With no mark of a packed leaf.
        (self.node.at.addr.plus(0), self.node_bytes)
    }

    /// The blocks that are freed with it, which include its own.
    pub fn blocks(&self) -> impl Iterator<Item = (FarAddr, u32)> {
        let records = self.fence.iter().chain(&self.records);
        [self.block()].into_iter().chain(records.map(|it| (it.addr, it.block_bytes())))
    }

    /// Whether it is the first of its level, or the anchor. Those never move.
    pub fn is_first(&self) -> bool {
        self.node.range.low.is_empty()
    }

    /// Whether it holds a pointer of any kind into `region`.
    pub fn names(&self, region: RegionId) -> bool {
        let hints = if self.node.level > 0 { self.node.hints() } else { Vec::new() };
        let nodes = hints.iter().map(|hint| hint.child).chain(self.node.link());
        let mut named = nodes.map(|node| node.addr).chain(self.blocks().map(|(addr, _)| addr));
        named.any(|addr| addr.region() == region)
    }
}

pub(crate) struct Walk<'a> {
    index: &'a Index,
    cancel: &'a Cancel,
    /// The level that is being walked and the next key in it, once the anchor has been read.
    place: Option<(u8, Option<Bytes>)>,
}

impl Index {
    pub fn walk<'a>(&'a self, cancel: &'a Cancel) -> Walk<'a> {
        Walk { index: self, cancel, place: None }
    }

    pub(super) fn stop(&self, node: Node) -> Stop {
        let node_bytes = block_size(self.node_bytes(node.at.addr, node.level) as u32);
        let leaf = (node.level == 0).then(|| self.leaf_of(&node));
        let fence = leaf.and_then(|leaf| leaf.low().record());
        let (keys, records) = leaf.map_or((0, Vec::new()), |it| (it.len(), it.records().collect()));
        Stop { node, node_bytes, fence, records, keys }
    }

    /// Nodes of `level` that cover the keys from `from` on, for some way.
    async fn run_from(&self, op: &Op, level: u8, from: &Bytes) -> Attempt<Vec<Node>> {
        let parent = self.find_parent(op, Seek::At(from), level).await?;
        let hints = parent.hints();
        let hinted = hints.iter().enumerate().filter(|(_, hint)| hint.separator >= &**from);
        let hinted = Vec::from_iter(hinted.take(RUN_NODES).map(|(position, hint)| {
            let next = hints.get(position + 1).map(|next| next.separator.into());
            let high = next.or_else(|| parent.range.high.clone());
            (hint.child, KeyRange { low: hint.separator.into(), high })
        }));
        let targets = hinted.iter().map(|(at, range)| Target::cached(*at, level, range));
        let reads = join_all(Vec::from_iter(targets.map(|target| self.read(op, target)))).await;
        let mut ahead = VecDeque::from_iter(reads.into_iter().filter_map(|seen| match seen {
            Ok(Seen::Live(node)) => Some(node),
            _ => None,
        }));
        let (mut run, mut place) = (Vec::new(), Some(from.clone()));
        while let Some(from) = place.filter(|_| run.len() < RUN_NODES) {
            ahead.retain(|node| node.range.low >= from);
            let node = match ahead.front() {
                None if !run.is_empty() => break,
                Some(next) if next.range.low == from || !follows(Rule::WalkByKey) => {
                    ahead.pop_front()
                }
                _ => None,
            };
            let node = match node {
                Some(node) => node,
                None => self.find(op, Seek::At(&from), level).await?,
            };
            place = node.range.high.clone();
            run.push(node);
        }
        Ok(run)
    }
}

impl Walk<'_> {
    /// The next few nodes: the anchor first, and the leaves last.
    pub async fn next(&mut self) -> Result<Option<Vec<Stop>>> {
        let (index, cluster) = (self.index, &self.index.cluster);
        let mut op = Op::unless(cluster, self.cancel);
        op.check_wanted(cluster)?;
        let (level, from) = match self.place.take() {
            None => {
                let anchor = retry!(cluster, op, index.read_anchor(&op).await)?;
                self.place = Some((anchor.level, None));
                return Ok(Some(vec![index.stop(anchor)]));
            }
            Some((0, None)) => return Ok(None),
            Some((level, None)) => (level - 1, Bytes::default()),
            Some((level, Some(from))) => (level, from),
        };
        let run = retry!(cluster, op, index.run_from(&op, level, &from).await)?;
        self.place = Some((level, run.last().and_then(|node| node.range.high.clone())));
        Ok(Some(run.into_iter().map(|node| index.stop(node)).collect()))
    }
}
