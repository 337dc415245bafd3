//! Moving blocks while the tree is in use.
//!
//! A record moves by a swap of its reference. A node moves as in a merge: holding its lock and its
//! left neighbour's, the mover freezes it, commits the neighbour with a link to its copy, and buries
//! it. So whoever meets it frozen thaws or buries it by the rule for merges, in any release.
//!
//! The first node of a level has no left neighbour, and never moves. Those lie on node 0.

use farleaf_common::ids::FarAddr;
use farleaf_common::probe::{Mark, Rule, follows, mark};

use super::Index;
use super::hints::Unhinted;
use super::read::{Node, Seen, Target};
use super::walk::Stop;
use crate::cluster::blocks::{Block, Placement};
use crate::cluster::close::Busy;
use crate::cluster::op::{Attempt, Effort, Fault, Op, retry};
use crate::format::edit::Editor;
use crate::format::entry::Entry;
use crate::format::inner::Draft;
use crate::format::keys::Seek;
use crate::format::leaf::{self, Fence, Room};
use crate::format::node::{DEAD, Route, STATE_AT};
use crate::format::record::{self, Part, RecordRef};
use crate::lock::Then;
use crate::{Error, Result};

/// One commit moves records until they come to this much, so that the lock is soon free again.
const COMMIT_BYTES: u32 = 256 << 10;

/// A block of a [`Stop`] that is to move, with its size, and where to.
pub(crate) type Wish = ((FarAddr, u32), Placement);

/// What a move did.
#[derive(Default)]
pub(crate) struct Moved {
    /// The size of each block that moved.
    pub sizes: Vec<u32>,
    /// The blocks for which there was no room.
    pub unplaced: Vec<(FarAddr, u32)>,
}

impl Index {
    /// Moves those of the blocks that `stop` still has. If its fence is to move, so does the leaf.
    pub async fn relocate(
        &self,
        op: &Op,
        stop: &Stop,
        wishes: &[Wish],
        moved: &mut Moved,
    ) -> Result<()> {
        let _busy = Busy::unless_closing(&*self.cluster)?;
        let wish_for = |addr| wishes.iter().find(|((at, _), _)| *at == addr).map(|wish| wish.1);
        let records = stop.records.iter().filter_map(|&it| Some((it, wish_for(it.addr)?)));
        let mut rest = &Vec::from_iter(records)[..];
        while !rest.is_empty() {
            let mut bytes = 0;
            let fits = |(record, _): &&(RecordRef, _)| {
                bytes += record.block_bytes();
                bytes <= COMMIT_BYTES
            };
            let some;
            (some, rest) = rest.split_at(rest.iter().take_while(fits).count().max(1));
            let mut op = op.again();
            retry!(&self.cluster, op, self.move_records(&op, &stop.node, some, moved).await)?;
        }
        let own = [stop.block().0].into_iter().chain(stop.fence.map(|fence| fence.addr));
        if let Some(placement) = own.filter_map(wish_for).next().filter(|_| !stop.is_first()) {
            let mut op = op.again();
            retry!(&self.cluster, op, self.move_node(&op, stop, placement, moved).await)?;
        }
        Ok(())
    }

    /// A block to take the place of `old`, unless there is no room. It makes none.
    async fn block_for(
        &self,
        op: &Op,
        (old, placement): Wish,
        moved: &mut Moved,
    ) -> Attempt<Option<Block>> {
        let (size, placement) = (old.1, self.placement(placement));
        while !moved.unplaced.iter().any(|&(_, too_large)| too_large <= size) {
            if let Ok(block) = self.cluster.take_block(size as usize, placement) {
                return Ok(Some(block));
            }
            match self.cluster.restock(op, size, placement).await {
                Ok(()) if op.is_late(&self.cluster) => return Err(Fault::Again),
                Ok(()) => {}
                Err(Error::PoolFull { .. }) => break,
                Err(error) => return Err(Fault::retrying(error)),
            }
        }
        moved.unplaced.push(old);
        Ok(None)
    }

    async fn move_records(
        &self,
        op: &Op,
        leaf: &Node,
        records: &[(RecordRef, Placement)],
        moved: &mut Moved,
    ) -> Attempt<()> {
        let (_hold, mut ready) = (self.cluster.hold(), Vec::new());
        for &(old, placement) in records {
            let wish = ((old.addr, old.block_bytes()), placement);
            ready.extend(self.block_for(op, wish, moved).await?.map(|block| (old, block)));
        }
        if ready.is_empty() {
            return Ok(());
        }
        // Records never change, so they are read with no lock. One that fails its checks has been
        // freed, or is damaged and stays where `check` can name it.
        let wanted = ready.iter().map(|(old, _)| (*old, Part::Whole)).collect();
        let fetched = self.fetch(self.port(), wanted).await?;
        let (mut guard, seen) =
            self.read_locked(op, Target::cached(leaf.at, 0, &leaf.range)).await?;
        let Seen::Live(node) = seen else {
            guard.unlock().await;
            return Ok(());
        };
        guard.session().check_copies()?;

        let (leaf, seal) = (self.leaf_of(&node), self.route_to(&node).seal);
        let (shape, keys) = (leaf.shape, leaf.whole_keys(&node.range.low));
        let mut image = node.page[..shape.leaf_bytes()].to_vec();
        let mut editor = Editor { shape, seal, image: &mut image, writes: () };
        let (mut olds, mut blocks) = (Vec::new(), Vec::new());
        for (index, (old, mut block)) in ready.into_iter().enumerate() {
            let held = leaf.entries(&keys).find(|(_, entry)| entry.record() == Some(old));
            let Some((place, entry)) = held else { continue };
            let Some(key) = entry.key().or_else(|| fetched.key(index)) else { continue };
            let Some(value) = fetched.value(index, key) else { continue };
            let (addr, incarnation) = block.identity();
            let entry = if old.has_key {
                let new =
                    record::encode(shape, (addr, incarnation), (key, value), &mut block.image);
                Entry::Record(RecordRef { note: old.note, ..new })
            } else {
                let at = (addr, incarnation.into());
                let new = record::encode_value(at, shape.hash(key), value, &mut block.image);
                Entry::Outside { key, value: RecordRef { note: old.note, ..new } }
            };
            let size = entry.size(leaf.bucket(place.0).prefix());
            // A put that watches this bucket must not take the move for another put.
            editor.clear_plain(place.0);
            match editor.leaf().room(place.0, size, Some(place), true) {
                Room::Berth(berth) => editor.put(entry.fingerprint(shape), berth, &entry),
                Room::Scattered => editor.compact_and_put(place.0, Some(place.1), &entry),
                Room::Full => continue,
            }
            olds.push(old);
            blocks.push(block);
        }
        if blocks.is_empty() {
            guard.unlock().await;
            return Ok(());
        }
        guard.rewrite(op, &mut blocks, &image, Then::Unlock).await??;
        for old in olds {
            mark(Mark::RecordMoved);
            self.cluster.free_record(old);
            moved.sizes.push(old.block_bytes());
        }
        Ok(())
    }

    async fn move_node(
        &self,
        op: &Op,
        stop: &Stop,
        placement: Placement,
        moved: &mut Moved,
    ) -> Attempt<()> {
        let (_hold, &Node { at, level, ref range, .. }) = (self.cluster.hold(), &stop.node);
        let Some(mut copy) = self.block_for(op, (stop.block(), placement), moved).await? else {
            return Ok(());
        };
        let (mut blocks, mut fence) = (Vec::new(), None);
        if let Some(old) = stop.fence.filter(|_| follows(Rule::FenceMovesWithLeaf)) {
            let wish = ((old.addr, old.block_bytes()), placement);
            let Some(mut block) = self.block_for(op, wish, moved).await? else { return Ok(()) };
            let new =
                record::encode(&self.shape, block.identity(), (&range.low, &[]), &mut block.image);
            fence = Some(Fence::Long(new));
            blocks.push(block);
        }

        let left = self.find(op, Seek::Before(&range.low), level).await?;
        if left.link() != Some(at) {
            return Ok(());
        }
        let targets =
            (Target::likely(left.at, level, &left.range), Target::cached(at, level, range));
        let ((mut left_guard, left), (mut guard, node)) = self.lock_pair(op, targets).await?;
        let (left, mut node) = match (left, node) {
            (Seen::Live(left), Seen::Live(node)) if left.link() == Some(at) => (left, node),
            (_, seen) => {
                guard.unlock().await;
                left_guard.unlock().await;
                let Seen::Frozen(node) = seen else { return Err(Fault::Again) };
                return Err(self.resolve(op, node).await);
            }
        };
        guard.session().check_copies().and(left_guard.session().check_copies())?;

        let relinked = if level == 0 {
            let (leaf, left) = (self.leaf_of(&node), self.leaf_of(&left));
            copy = copy.for_leaf(leaf.shape);
            let (new, fence) = (copy.node(), fence.unwrap_or_else(|| leaf.low()));
            copy.image =
                leaf::copy(leaf, new, Route::to(&self.shape, new, &node.range).seal, &fence);
            leaf::relinked_header(left, new, &fence)
        } else {
            copy.image = node.draft(&node.hints()).build(&self.shape, copy.node());
            let hints = left.hints();
            Draft { link: Some(copy.node()), ..left.draft(&hints) }.build(&self.shape, left.at)
        };
        let hint = Unhinted { separator: range.low.clone(), child: copy.node() };
        blocks.push(copy);
        if follows(Rule::FreezeBeforeMove) {
            self.toggle_frozen(op, &mut guard, &mut node, Then::Keep).await?;
        }
        left_guard.rewrite(op, &mut blocks, &relinked, Then::Keep).await??;
        mark(if level == 0 { Mark::LeafMoved } else { Mark::InnerMoved });
        moved.sizes.extend(blocks.iter().map(Block::size));

        if !follows(Rule::FreezeBeforeMove) {
            self.toggle_frozen(op, &mut guard, &mut node, Then::Keep).await?;
        }
        let bury = guard.commit(&mut [], Then::Unlock, |guard, writes| {
            writes.push(guard.offset(STATE_AT), &DEAD)
        });
        bury.await?;
        left_guard.unlock().await;
        self.add_hints(&op.aside(Effort::Best), level, vec![hint]).await;
        self.free_dead(&node);
        Ok(())
    }
}
