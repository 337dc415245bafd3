//! Laying a leaf out afresh, and splitting it if need be: write the new leaves on its right, then
//! commit it with its new link.

use farleaf_common::ids::Incarnation;
use farleaf_common::probe::{Mark, Rule, follows, mark};

use super::Index;
use super::hints::Unhinted;
use super::locked::LockedLeaf;
use super::read::{Node, Seen, Target};
use super::records::Fetched;
use super::write::Sequel;
use crate::Error;
use crate::cluster::blocks::Block;
use crate::cluster::op::{Attempt, Fault, Op};
use crate::cluster::port::Port;
use crate::format::contents::{Body, Contents, Cut, Item, prefix_between};
use crate::format::entry::{Entry, Form};
use crate::format::keys::{KeyRange, Seek};
use crate::format::lay_out::{self, Frame};
use crate::format::leaf::WholeKeys;
use crate::format::node::{self, NodeRef};
use crate::format::note::Note;
use crate::format::order::Order;
use crate::format::page::Page;
use crate::format::record::RecordRef;
use crate::format::word;
use crate::lock::{Guard, Then};

/// The keys of a locked leaf that are not whole in its image.
pub(super) struct Keys {
    packed: WholeKeys,
    fetched: Fetched,
}

fn damaged(node: &Node) -> Fault {
    let addr = node.at.addr;
    Error::corrupt(format!("the leaf at {addr:?} holds a key twice, or none that can be read"))
        .into()
}

impl Index {
    /// Puts an entry for which its leaf has no room as it is. It may replace one in an `old` record.
    pub(super) async fn split_and_put<P: Port>(
        &self,
        op: &Op,
        locked: &mut LockedLeaf<P>,
        (key, value, note): (&[u8], &[u8], Note),
        old: Option<RecordRef>,
    ) -> Attempt<Vec<Sequel>> {
        let (guard, mut page) =
            (&mut locked.guard, std::mem::replace(&mut locked.page, Page::new()));
        if !locked.is_whole {
            guard.read(0, &mut page[..self.shape_at(guard.addr).leaf_bytes()]).await?;
        }
        // On shared memory, this starts the cache misses of adding the hint.
        if let Some(parent) = self.cache.ready_parent(key) {
            self.cluster.prefetch(parent, self.shape.inner_bytes);
        }
        let at = NodeRef { addr: guard.addr, incarnation: Incarnation(word(&*page, 0)) };
        let likely = self.cache.lead(Seek::At(key), 0).map(|(_, range)| range);
        let target = likely.as_ref().map_or(Target::new(at, 0), |it| Target::likely(at, 0, it));
        let Seen::Live(node) = self.examine_locked(guard, target, page).await? else {
            return Err(Fault::Again);
        };
        let keys = self.keys_of(guard, &node).await?;
        let mut contents = self.contents(&node, &keys)?;
        contents.nameless.retain(|entry| entry.record() != old);
        contents.put(key, value, note);
        self.split(op, guard, &node, &contents).await
    }

    pub(super) async fn keys_of(&self, guard: &Guard<impl Port>, node: &Node) -> Attempt<Keys> {
        let fetched = self.fetch_keys(guard, self.keyed_records_of(node)).await?;
        Ok(Keys { packed: self.leaf_of(node).whole_keys(&node.range.low), fetched })
    }

    pub(super) fn contents<'a>(&'a self, node: &'a Node, keys: &'a Keys) -> Attempt<Contents<'a>> {
        let (leaf, page) = (self.leaf_of(node), &node.page);
        let (mut items, mut nameless, mut records) = (Vec::with_capacity(96), Vec::new(), 0..);
        if leaf.shape.is_packed() || leaf.has_records() {
            for (_, entry) in leaf.entries(&keys.packed) {
                let key = entry.key().or_else(|| keys.fetched.key(records.next()?));
                match key.filter(|key| entry.key().is_some() || node.range.contains(Seek::At(key)))
                {
                    Some(key) => items.push((key, Body::Kept(entry))),
                    None => nameless.push(entry),
                }
            }
            let skip = leaf.bucket(0).prefix();
            items.sort_unstable_by_key(|&(key, _)| key.get(skip..));
            items.dedup_by_key(|&mut (key, _)| key);
        } else {
            let order = Order::of(leaf.shape, page, node.range.shared_bytes());
            for spot in (0..order.len).map(|position| order.spot(position)) {
                let (key, value) = (spot.key(page), spot.value(page));
                items.push((key, Body::Kept(Entry::Inline { key, value, note: Note::PLAIN })));
            }
        }
        Some(Contents::new(items, nameless))
            .filter(|it| it.len() == leaf.len())
            .ok_or_else(|| damaged(node))
    }

    /// Lays `contents` out in a leaf and as many new ones as it takes, and unlocks.
    pub(super) async fn split<P: Port>(
        &self,
        op: &Op,
        guard: &mut Guard<P>,
        node: &Node,
        contents: &Contents<'_>,
    ) -> Attempt<Vec<Sequel>> {
        let was_packed = node::is_packed(node.at.addr);
        let cuts =
            contents.cuts(&self.shape, was_packed, &node.range).ok_or_else(|| damaged(node))?;
        let leaves_stub = !was_packed && cuts.first().is_some_and(|cut| cut.is_packed);
        let new = self.split_at(op, guard, node, contents, cuts).await?;
        mark(match new.len() {
            _ if leaves_stub => Mark::LeafOutgrewSlots,
            0 => Mark::LeafLaidOutAfresh,
            1 => Mark::LeafSplit,
            _ => Mark::LeafSplitManyWays,
        });
        let shrink = leaves_stub.then(|| Sequel::shrink(node.at.addr, &node.range.low));
        Ok([Sequel::AddHints(new)].into_iter().chain(shrink).collect())
    }

    /// As [`split`](Self::split), with a new leaf for each of the `cuts`.
    pub(super) async fn split_at<P: Port>(
        &self,
        op: &Op,
        guard: &mut Guard<P>,
        node: &Node,
        contents: &Contents<'_>,
        cuts: Vec<Cut>,
    ) -> Attempt<Vec<Unhinted>> {
        let old = self.leaf_of(node);
        // From the right, since each leaf names the next.
        let (mut link, mut high_key, mut high) = (node.link(), node.range.high.clone(), old.high());
        let (mut new, mut blocks, mut rest) = (Vec::new(), Vec::new(), &contents.items[..]);
        let mut build = |at: NodeRef, low_key: &[u8], low: _, from: usize, blocks: &mut _| {
            let range = KeyRange { low: low_key.into(), high: high_key.replace(low_key.into()) };
            let items = rest.split_off(from..).unwrap_or_default();
            let mut entries = self.entries_for(at, &range, items, blocks)?;
            entries.extend(&contents.nameless);
            let frame = Frame {
                node: at,
                range: &range,
                stamp: old.stamp().wrapping_add(1),
                link: link.replace(at),
                high: std::mem::replace(&mut high, Clone::clone(&low)),
                low,
            };
            lay_out::build(self.shape_at(at.addr), &frame, &entries).ok_or_else(|| damaged(node))
        };
        for Cut { at, separator, is_packed } in cuts.into_iter().rev() {
            let mut block = self.new_leaf_block(is_packed)?;
            let child = block.node();
            self.cluster.prefetch(child.addr, self.shape_at(child.addr).leaf_bytes());
            let fence = self.new_fence(node.at.addr, &separator, &mut blocks)?;
            block.image = build(child, &separator, fence, at, &mut blocks)?;
            blocks.push(block);
            new.push(Unhinted { separator, child });
        }
        new.reverse();
        let left = build(node.at, &node.range.low, old.low(), 0, &mut blocks)?;
        if let Err(failure) = guard.rewrite(op, &mut blocks, &left, Then::Unlock).await? {
            if !follows(Rule::HintAfterSplit) && P::WAITS {
                self.add_hints(op, 0, new).await;
            }
            return Err(failure.of_commit());
        }
        guard.port.tally().splits.add(new.len());
        Ok(new)
    }

    /// The entries that a leaf `at` some place, which covers `range`, has for `items`.
    pub(super) fn entries_for<'a>(
        &self,
        at: NodeRef,
        range: &KeyRange,
        items: &[Item<'a>],
        blocks: &mut Vec<Block>,
    ) -> Attempt<Vec<Entry<'a>>> {
        let (shape, mut entries) = (self.shape_at(at.addr), Vec::with_capacity(items.len()));
        let prefix = prefix_between(&range.low, range.high.as_deref());
        for &(key, body) in items {
            entries.push(match body {
                Body::Kept(entry) => entry,
                Body::New(value, note) => match Form::of(shape, prefix, key, value, note) {
                    Form::Inline => Entry::Inline { key, value, note },
                    form => {
                        let (entry, block) =
                            self.new_record(form, at.addr, None, (shape.key(key), value, note))?;
                        blocks.push(block);
                        entry
                    }
                },
            });
        }
        Ok(entries)
    }
}
