//! Splitting a full leaf: write the new right leaf, then commit the left one with its new link.

use farleaf_common::ids::Incarnation;
use farleaf_common::probe::{Mark, mark};

use super::Index;
use super::hints::Unhinted;
use super::load::{Seen, Target};
use super::locked::LockedLeaf;
use super::records::damaged_record;
use crate::cluster::blocks::Block;
use crate::cluster::op::{Attempt, Op};
use crate::format::bucket::Entry;
use crate::format::keys::{KeyRange, Seek, first_bytes, separator_after, separator_before};
use crate::format::leaf::{self, Frame};
use crate::format::node::{NodeRef, Route};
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

        let fetched = self.fetch(old.records().map(|record| (record, Part::Key)).collect()).await?;
        let (mut entries, mut records) = (Vec::with_capacity(64), 0..);
        for (_, entry) in old.entries() {
            let key = match entry {
                Entry::Inline { key, .. } => Some(key),
                Entry::Record(_) => records.next().and_then(|index| fetched.key(index)),
            };
            let Some(key) = key else { return Err(locked.guard.blame(damaged_record()).await) };
            entries.push((key, entry));
        }
        let shared = node.range.shared_bytes();
        let start =
            |key: &[u8]| (first_bytes(key.get(shared..).unwrap_or_default()) as u64).swap_bytes();
        let mut order: Vec<_> =
            entries.iter().map(|(key, _)| start(key)).zip(0..entries.len()).collect();
        order.sort_unstable_by_key(|&(start, _)| start);
        for tied in order.chunk_by_mut(|a, b| a.0 == b.0).filter(|tied| tied.len() > 1) {
            tied.sort_unstable_by_key(|&(_, index)| entries[index].0);
        }
        let mut entries: Vec<_> = order.iter().map(|&(_, index)| entries[index]).collect();
        let position = entries.partition_point(|(other, _)| *other < key);
        entries.insert(position, (key, entry));
        if entries.len() > self.shape.leaf_capacity() + 1 || !entries.is_sorted_by(|a, b| a.0 < b.0)
        {
            return Err(Error::corrupt(format!(
                "the leaf at {:?} holds a key twice, or too many",
                at.addr
            ))
            .into());
        }

        let (cut, separator) = choose_cut(&entries, position, node.range.high.is_none());
        let fence = self.new_fence(at.addr.region(), &separator, &mut blocks)?;
        let child = right_block.node();
        let build = |node, range: KeyRange, link, low, high, entries: &[(&[u8], Entry<'_>)]| {
            let (seal, stamp) =
                (Route::to(&self.shape, node, &range).seal, old.stamp().wrapping_add(1));
            let frame = Frame { node, seal, stamp, link, low, high };
            leaf::build(&self.shape, &frame, entries.iter().map(|&(_, entry)| entry))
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
}

/// How many entries stay on the left, and the separator. Inserts that run in order split at the
/// new key, at `position`, and so leave full leaves behind them.
fn choose_cut<T>(entries: &[(&[u8], T)], position: usize, is_rightmost: bool) -> (usize, Bytes) {
    let last = entries.len() - 1;
    let cut = match position {
        0 => 1,
        _ if position == last || is_rightmost && 4 * position >= 3 * last => position,
        _ => entries.len() / 2,
    };
    // The side that is still growing gets the gap between the two keys.
    let separate = if cut == position { separator_after } else { separator_before };
    (cut, separate(entries[cut - 1].0, entries[cut].0))
}
