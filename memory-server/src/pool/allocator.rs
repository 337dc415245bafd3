//! Blocks of every size, cut from one heap by best fit. A freed block joins the holes beside it.
//!
//! The pool holds only the [`Bitmap`], which is whole wherever the server is killed. The holes are
//! worked out from it at each start.

use std::ops::Range;

use farleaf_common::block::{Lent, Tag};
use farleaf_common::control::peer::Change;
use farleaf_common::ids::Incarnation;

use super::PoolError;
use super::bitmap::{self, Bitmap, GRANULE_BYTES, MAX_BLOCK_GRANULES};
use super::compaction::Compaction;
use super::holes::Holes;
use super::layout::{Layout, NEXT_INCARNATION_AT};
use super::store::Store;

/// A block that is handed out.
pub(super) struct Block {
    pub offset: u64,
    /// Its granules, counted from the start of the heap.
    pub granules: Range<u64>,
}

impl Block {
    pub fn bytes(&self) -> u64 {
        (self.granules.end - self.granules.start) * GRANULE_BYTES
    }
}

pub(super) struct Allocator {
    layout: Layout,
    pub bitmap: Bitmap,
    /// Those from which it lends.
    pub holes: Holes,
    pub compaction: Compaction,
    /// Whether it lends nothing, because its node is being drained or has been.
    pub is_shut: bool,
    /// Whether it neither lends nor frees, because the bitmap is being made anew.
    pub is_rebuilding: bool,
}

impl Allocator {
    /// Writes the state of a heap that has lent nothing.
    pub fn format(store: &Store, layout: Layout) -> Self {
        let mut this = Self::with_no_holes(layout);
        this.bitmap.store_high_water(store);
        this.holes.give(0..layout.granules);
        this
    }

    /// That of a joiner, which is told of each hole.
    pub fn with_no_holes(layout: Layout) -> Self {
        let (holes, compaction, is_shut, is_rebuilding) = Default::default();
        Self { layout, bitmap: Bitmap::new(layout, 0), holes, compaction, is_shut, is_rebuilding }
    }

    /// That of a pool whose bitmap cannot be trusted.
    pub fn to_rebuild(layout: Layout) -> Self {
        Self { is_rebuilding: true, ..Self::with_no_holes(layout) }
    }

    pub fn recover(store: &Store, layout: Layout) -> Result<Self, PoolError> {
        let high_water = Bitmap::stored_high_water(store, layout)
            .ok_or_else(|| PoolError::Damaged("its bitmap's length is impossible".into()))?;
        Self::of(layout, high_water, Bitmap::new(layout, high_water).words(store))
    }

    /// The allocator of a pool whose bitmap is `words`, of which there are `high_water`.
    pub fn of(
        layout: Layout,
        high_water: u64,
        words: impl Iterator<Item = u64>,
    ) -> Result<Self, PoolError> {
        let mut this =
            Self { bitmap: Bitmap::new(layout, high_water), ..Self::with_no_holes(layout) };
        let mut passed = 0;
        for granules in bitmap::blocks(words) {
            let block = this.block(granules.clone()).ok_or_else(|| {
                let offset = this.offset_of(granules.start);
                PoolError::Damaged(format!("the block at offset {offset} is impossible"))
            })?;
            if passed < block.granules.start {
                this.holes.give(passed..block.granules.start);
            }
            passed = block.granules.end;
        }
        this.holes.give(passed..layout.granules);
        Ok(this)
    }

    pub fn used_bytes(&self) -> u64 {
        self.heap_bytes() - self.free_bytes()
    }

    pub fn heap_bytes(&self) -> u64 {
        self.layout.granules * GRANULE_BYTES
    }

    /// The free bytes, as clients are told of them when they choose where to put a block.
    pub fn offered_bytes(&self) -> u64 {
        if self.is_shut { 0 } else { self.free_bytes() }
    }

    pub fn free_bytes(&self) -> u64 {
        self.holes.granules() * GRANULE_BYTES + self.withheld_bytes()
    }

    /// Hands out up to `count` blocks of `block_bytes`, which must be a block size.
    pub fn allocate(&mut self, store: &mut Store, block_bytes: u32, count: usize) -> Vec<Lent> {
        let length = u64::from(block_bytes) / GRANULE_BYTES;
        let mut blocks = Vec::with_capacity(count);
        while blocks.len() < count
            && !self.is_shut
            && let Some(run) = self.holes.take(length, (count - blocks.len()) as u64)
        {
            let bytes = (run.end - run.start) * GRANULE_BYTES;
            let backed = store.back(self.offset_of(run.start), bytes);
            if let Err(error) = backed.and_then(|()| self.bitmap.cover(store, &run)) {
                tracing::warn!(%error, "the host has no memory or file space left for the pool");
                self.holes.give(run);
                break;
            }
            store.record(Change::Taken(run.clone()));
            for start in run.step_by(length as usize) {
                blocks.push(stamp(store, self.offset_of(start)));
                self.bitmap.lend(store, &(start..start + length));
            }
        }
        self.compaction.has_refused |= blocks.len() < count;
        blocks
    }

    /// The handed-out block that holds the byte at `offset`, which may be any number.
    pub fn find(&self, store: &Store, offset: u64) -> Option<Block> {
        let granule = offset.checked_sub(self.layout.heap)? / GRANULE_BYTES;
        self.block(self.bitmap.find(store, granule)?)
    }

    /// Takes a block back. Its first word goes first, so that no free block ever looks alive.
    pub fn free(&mut self, store: &Store, block: Block) {
        if self.is_rebuilding {
            return;
        }
        if let Some((_, freed)) = &mut self.compaction.since {
            *freed += block.bytes();
        }
        store.set(block.offset, 0);
        self.bitmap.free(store, &block.granules);
        store.record(Change::Freed(block.granules.clone()));
        self.give(block.granules);
    }

    /// Every handed-out block, in order of offset.
    pub fn blocks(&self, store: &Store) -> impl Iterator<Item = Block> {
        bitmap::blocks(self.bitmap.words(store)).filter_map(|granules| self.block(granules))
    }

    /// Those that end after `offset`, which may be any number.
    pub fn blocks_from(&self, store: &Store, offset: u64) -> impl Iterator<Item = Block> {
        let first =
            self.bitmap.next(store, offset.saturating_sub(self.layout.heap) / GRANULE_BYTES);
        std::iter::successors(first, |last| self.bitmap.next(store, last.end))
            .filter_map(|granules| self.block(granules))
    }

    /// Whether a block could have these granules.
    pub fn could_hold(&self, granules: &Range<u64>) -> bool {
        granules.end <= self.layout.granules
            && (2..=MAX_BLOCK_GRANULES).contains(&(granules.end - granules.start))
    }

    /// The block of these granules, unless no block could be there.
    fn block(&self, granules: Range<u64>) -> Option<Block> {
        let is_possible = granules.end <= self.layout.granules.min(self.bitmap.high_water() * 64)
            && granules.end - granules.start <= MAX_BLOCK_GRANULES;
        is_possible.then(|| Block { offset: self.offset_of(granules.start), granules })
    }

    pub fn offset_of(&self, granule: u64) -> u64 {
        self.layout.heap + granule * GRANULE_BYTES
    }
}

/// Where incarnations start. Any data may come to lie where a freed node began, and small numbers
/// are common in data.
pub(super) const FIRST_INCARNATION: u64 = 0x4d3a_c1e7_9000_0000;

/// Gives the block at `offset` a fresh incarnation, which the pool counts as used first.
fn stamp(store: &Store, offset: u64) -> Lent {
    let mut incarnation = Incarnation(store.get(NEXT_INCARNATION_AT).max(FIRST_INCARNATION));
    if Tag::from(incarnation).to_bits() == 0 {
        incarnation.0 += 1;
    }
    store.set(NEXT_INCARNATION_AT, incarnation.0.wrapping_add(1));
    store.set(offset, incarnation.0);
    Lent { offset, incarnation }
}
