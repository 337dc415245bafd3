//! Splitting a full leaf: write the new right leaf, then commit the left one with its new link.

use farleaf_common::ids::Incarnation;
use farleaf_common::probe::{Mark, mark};

use super::Index;
use super::hints::Unhinted;
use super::load::{Node, Seen, Target};
use super::locked::LockedLeaf;
use super::records::{Fetched, damaged_record};
use crate::cluster::blocks::Block;
use crate::cluster::op::{Attempt, Op};
use crate::format::bucket::Entry;
use crate::format::keys::{KeyRange, Seek, separator_after, separator_before};
use crate::format::leaf::{self, Frame};
use crate::format::node::{NodeRef, Route};
use crate::format::order::Order;
use crate::format::page::Page;
use crate::format::record::Part;
use crate::format::word;
use crate::lock::Then;
use crate::{Bytes, Error};

impl Index {
    /// Splits a full leaf, which has been read whole, and inserts `entry` in the same commit.
    pub(super) async fn split_and_put(
        &self,
        op: &mut Op,
        locked: &mut LockedLeaf<'_>,
        key: &[u8],
        entry: Entry<'_>,
        mut blocks: Vec<Block>,
    ) -> Attempt<Unhinted> {
        let mut right_block = self.new_node_block(0)?;
        self.prefetch_for_split(key, right_block.node());
        let page = std::mem::replace(&mut locked.page, Page::new());
        let at = NodeRef { addr: locked.route.addr, incarnation: Incarnation(word(&*page, 0)) };
        let likely = self.cache.lead(Seek::At(key), 0).map(|(_, range)| range);
        let target = Target { at, level: 0, likely: likely.as_ref() };
        let Seen::Live(node) = self.examine_locked(&locked.guard, target, page).await? else {
            return Err(Error::corrupt(format!(
                "the leaf at {:?} has live buckets but is not live",
                at.addr
            ))
            .into());
        };
        let old = self.leaf(&*node.page);

        let fetched = match old.has_records() {
            true => {
                Some(self.fetch(old.records().map(|record| (record, Part::Key)).collect()).await?)
            }
            false => None,
        };
        let Some((mut keys, mut entries)) = self.in_order(&node, fetched.as_ref()) else {
            return Err(locked.guard.blame(damaged_record()).await);
        };
        let position = keys.partition_point(|other| *other < key);
        let is_doubled = keys.len() != old.len() || keys.get(position) == Some(&key);
        keys.insert(position, key);
        entries.insert(position, entry);
        if is_doubled || entries.len() > self.shape.leaf_capacity() + 1 {
            return Err(Error::corrupt(format!(
                "the leaf at {:?} holds a key twice, or too many",
                at.addr
            ))
            .into());
        }

        let (cut, separator) = choose_cut(&keys, position, node.range.high.is_none());
        let fence = self.new_fence(at.addr.region(), &separator, &mut blocks)?;
        let child = right_block.node();
        let build = |node, range: KeyRange, link, low, high, entries: &[Entry<'_>]| {
            let (seal, stamp) =
                (Route::to(&self.shape, node, &range).seal, old.stamp().wrapping_add(1));
            let frame = Frame { node, seal, stamp, link, low, high };
            leaf::build(&self.shape, &frame, entries)
        };
        let range = KeyRange { low: separator.clone(), high: node.range.high.clone() };
        right_block.image =
            build(child, range, node.link(), fence.clone(), old.high(), &entries[cut..]);
        let range = KeyRange { low: node.range.low.clone(), high: Some(separator.clone()) };
        let left = build(at, range, Some(child), old.low(), fence, &entries[..cut]);
        blocks.push(right_block);

        let guard = &mut locked.guard;
        guard.write_ahead(&mut blocks).await?;
        let slot = guard.log_slot(op).await?;
        let committed = guard.rewrite(slot, at.addr, &mut blocks, &left, Then::Unlock).await;
        committed.map_err(|failure| failure.of_commit())?;
        mark(Mark::LeafSplit);
        self.cluster.tallies.mine().splits.add(1);
        Ok(Unhinted { separator, child })
    }

    /// On shared memory, starts the cache misses of the split's later steps.
    fn prefetch_for_split(&self, key: &[u8], right: NodeRef) {
        self.cluster.prefetch(right.addr, self.shape.leaf_bytes());
        if let Some(parent) = self.cache.ready_parent(key) {
            self.cluster.prefetch(parent, self.shape.inner_bytes);
        }
    }

    /// The distinct keys of a leaf in order, and their entries; or `None` if a record is damaged.
    /// If the leaf has records, `fetched` holds their keys.
    fn in_order<'a>(
        &'a self,
        node: &'a Node,
        fetched: Option<&'a Fetched>,
    ) -> Option<(Vec<&'a [u8]>, Vec<Entry<'a>>)> {
        let (mut keys, mut entries) = (Vec::with_capacity(64), Vec::with_capacity(64));
        let Some(fetched) = fetched else {
            let order = Order::of(&self.shape, &node.page, node.range.shared_bytes());
            for spot in (0..order.len).map(|position| order.spot(position)) {
                keys.push(spot.key(&node.page));
                entries.push(Entry::Inline {
                    key: spot.key(&node.page),
                    value: spot.value(&node.page),
                });
            }
            return Some((keys, entries));
        };
        let (mut all, mut records) = (Vec::with_capacity(64), 0..);
        for (_, entry) in self.leaf(&*node.page).entries() {
            all.push(match entry {
                Entry::Inline { key, .. } => (key, entry),
                Entry::Record(_) => (fetched.key(records.next()?)?, entry),
            });
        }
        all.sort_unstable_by_key(|&(key, _)| key);
        all.dedup_by_key(|&mut (key, _)| key);
        Some(all.into_iter().unzip())
    }
}

/// How many entries stay on the left, and the separator. Inserts that run in order split at the
/// new key, at `position`, and so leave full leaves behind them.
fn choose_cut(keys: &[&[u8]], position: usize, is_rightmost: bool) -> (usize, Bytes) {
    let last = keys.len() - 1;
    let cut = match position {
        0 => 1,
        _ if position == last || is_rightmost && 4 * position >= 3 * last => position,
        _ => keys.len() / 2,
    };
    // The side that is still growing gets the gap between the two keys.
    let separate = if cut == position { separator_after } else { separator_before };
    (cut, separate(keys[cut - 1], keys[cut]))
}
