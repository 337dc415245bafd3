//! Choosing the nodes to merge after deletes. This is best effort: a sparse node only costs room.

use std::ops::Bound::{self, Excluded, Included, Unbounded};
use std::ops::RangeBounds;

use farleaf_common::ids::FarAddr;
use farleaf_common::probe::{Mark, mark};
use futures_util::future::{BoxFuture, join};

use super::read::{Node, Seen, Target};
use super::{Index, shrug};
use crate::Bytes;
use crate::cluster::op::{Attempt, Effort, Op, retry};
use crate::format::keys::Seek;

/// The most nodes that one delete looks at merging.
const MAX_SHRINK_STEPS: usize = 64;
/// The most merges that go side by side, and the fewest leaves that are worth a lane of their own.
const MAX_LANES: usize = 16;
const MIN_LANE_LEAVES: usize = 4;

/// A leaf that may be sparse, and a key that it held.
pub(crate) struct Thinned {
    pub leaf: FarAddr,
    pub key: Bytes,
}

/// A node that may be worth merging: the one of `level` at `key`, or just before it.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Suspect {
    level: u8,
    key: Bytes,
    before: bool,
}

/// The separators that one lane may do away with. Lanes that shared a leaf would each undo the
/// others' tries for its lock.
type Lane<'a> = (Bound<&'a [u8]>, Bound<&'a [u8]>);

impl Index {
    /// Merges those of `leaves`, which are in key order, that are sparse.
    pub(super) async fn shrink(&self, leaves: &[Thinned]) {
        self.shrink_in_lanes(leaves, MAX_LANES, (Unbounded, Unbounded)).await;
    }

    /// Shrinks each half of `leaves` beside the other, and then where they meet. Like the functions
    /// below it, returns the sparse nodes whose neighbours are outside `lane`.
    fn shrink_in_lanes<'a>(
        &'a self,
        leaves: &'a [Thinned],
        lanes: usize,
        lane: Lane<'a>,
    ) -> BoxFuture<'a, Vec<Suspect>> {
        Box::pin(async move {
            let mut at_edges = Vec::new();
            if lanes == 1 || leaves.len() < 2 * MIN_LANE_LEAVES {
                for leaf in leaves {
                    at_edges.extend(self.shrink_leaf(leaf, lane).await);
                }
            } else {
                mark(Mark::MergedInLanes);
                let (left, right) = leaves.split_at(leaves.len() / 2);
                let (last, first) = (&*left[left.len() - 1].key, &*right[0].key);
                let (left, right) = join(
                    self.shrink_in_lanes(left, lanes / 2, (lane.0, Included(last))),
                    self.shrink_in_lanes(right, lanes / 2, (Excluded(first), lane.1)),
                )
                .await;
                let op = Op::new(&self.cluster);
                for suspect in left.into_iter().chain(right) {
                    at_edges.extend(self.shrink_from(&op, suspect, lane).await);
                }
            }
            at_edges.sort_unstable();
            at_edges.dedup();
            at_edges
        })
    }

    /// If another task is seeing to the leaf, it is asked to look once more instead: together they
    /// would only get in each other's way.
    async fn shrink_leaf(&self, Thinned { leaf, key }: &Thinned, lane: Lane<'_>) -> Vec<Suspect> {
        if *self.shrinking.lock().entry(*leaf).and_modify(|again| *again = true).or_default() {
            return Vec::new();
        }
        let op = Op::new(&self.cluster);
        let mut at_edges = Vec::new();
        loop {
            let suspect = Suspect { level: 0, key: key.clone(), before: false };
            at_edges.extend(self.shrink_from(&op, suspect, lane).await);
            let mut shrinking = self.shrinking.lock();
            if shrinking.insert(*leaf, false) != Some(true) || op.is_late(&self.cluster) {
                shrinking.remove(leaf);
                return at_edges;
            }
        }
    }

    /// Merges a node if it is sparse, and then whatever that leaves sparse.
    async fn shrink_from(&self, op: &Op, first: Suspect, lane: Lane<'_>) -> Vec<Suspect> {
        let (mut suspects, mut at_edges) = (vec![first], Vec::new());
        for _ in 0..MAX_SHRINK_STEPS {
            let Some(suspect) = suspects.pop().filter(|_| !self.cluster.is_closing()) else {
                break;
            };
            let mut op = op.aside(Effort::Best);
            let merged = retry!(
                &self.cluster,
                op,
                self.merge_if_sparse(&op, &suspect, lane, &mut at_edges).await
            );
            let Some(merged) = shrug(merged) else { break };
            let Some(seam) = merged else { continue };
            let mut suspect_also =
                |level, before| suspects.push(Suspect { level, key: seam.clone(), before });
            suspect_also(suspect.level + 1, false);
            suspect_also(suspect.level, false);
            // Only children of one parent merge, and the two at the seam have just got one.
            if let Some(below) = suspect.level.checked_sub(1) {
                suspect_also(below, false);
                suspect_also(below, true);
            }
        }
        at_edges
    }

    /// Returns the separator that a merge did away with.
    async fn merge_if_sparse(
        &self,
        op: &Op,
        &Suspect { level, ref key, before }: &Suspect,
        lane: Lane<'_>,
        at_edges: &mut Vec<Suspect>,
    ) -> Attempt<Option<Bytes>> {
        if !self.is_below_root(level) {
            return Ok(None);
        }
        let seek = if before { Seek::Before(key) } else { Seek::At(key) };
        let node = self.find(op, seek, level).await?;
        if !self.is_sparse(&node) {
            return Ok(None);
        }
        let (low, high) = (&*node.range.low, node.range.high.as_deref());
        let sides = [Some((low, Seek::Before(low))), high.map(|high| (high, Seek::At(high)))];
        let (inside, outside): (Vec<_>, Vec<_>) = sides
            .into_iter()
            .flatten()
            .partition(|(seam, _)| RangeBounds::<[u8]>::contains(&lane, *seam));
        if !inside.is_empty() {
            let parent = self.find_parent(op, Seek::At(low), level).await?;
            for (_, seek) in inside {
                if let Some(seam) = self.merge_with_sibling(op, &parent, &node, seek).await? {
                    return Ok(Some(seam));
                }
            }
        }
        if !outside.is_empty() {
            at_edges.push(Suspect { level, key: low.into(), before: false });
        }
        Ok(None)
    }

    /// Merges `node` with the child of `parent` at `seek`, and returns the separator between them.
    async fn merge_with_sibling(
        &self,
        op: &Op,
        parent: &Node,
        node: &Node,
        seek: Seek<'_>,
    ) -> Attempt<Option<Bytes>> {
        let sibling = parent.inner().hint_for(seek).filter(|_| parent.range.contains(seek));
        let Some((at, range)) = sibling else { return Ok(None) };
        let Seen::Live(sibling) = self.read(op, Target::likely(at, node.level, &range)).await?
        else {
            return Ok(None);
        };
        let is_left = sibling.range.low < node.range.low;
        let (left, right) = if is_left { (&sibling, node) } else { (node, &sibling) };
        let is_merged =
            self.merged_image(left, right).is_some() && self.merge(op, parent, left, right).await?;
        Ok(is_merged.then(|| right.range.low.clone()))
    }

    fn is_sparse(&self, node: &Node) -> bool {
        if node.level == 0 {
            self.leaf_of(node).load() <= 0.25
        } else {
            let hints = node.hints();
            hints.len() <= 1 || node.draft(&hints).fits_in(&self.shape, 1)
        }
    }
}
