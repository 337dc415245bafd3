//! Which granules of the heap are lent, and where each block ends, in one bit for each granule.
//!
//! ```text
//! granule   a a a a . . b b c c c .
//! bit       1 1 1 0 0 0 1 0 1 1 0 0
//! ```
//!
//! A block's bits are all set but for its last, so a block has at least two granules. They are set
//! from the first word on and cleared from the last, so a change that is cut short leaves a shorter
//! block at the same place, and no other block is touched.

use std::io;
use std::ops::Range;

use farleaf_common::block::MAX_BLOCK_BYTES;

use super::layout::{HIGH_WATER_AT, Layout};
use super::store::Store;

pub(super) const GRANULE_BYTES: u64 = 16;
pub(super) const MAX_BLOCK_GRANULES: u64 = MAX_BLOCK_BYTES as u64 / GRANULE_BYTES;

pub(super) struct Bitmap {
    offset: u64,
    /// How many words count. The rest stand for free granules whatever they hold, and are not read,
    /// so a large pool needs no memory for them.
    high_water: u64,
}

impl Bitmap {
    pub fn new(layout: Layout, high_water: u64) -> Self {
        Self { offset: layout.bitmap, high_water }
    }

    /// The high-water mark in the superblock, unless it is damaged or was never written.
    pub fn stored_high_water(store: &Store, layout: Layout) -> Option<u64> {
        let word = store.get(HIGH_WATER_AT);
        let mark = u64::from(word as u32);
        (word == with_check(mark) && mark <= layout.granules.div_ceil(64)).then_some(mark)
    }

    pub fn store_high_water(&self, store: &Store) {
        store.set(HIGH_WATER_AT, with_check(self.high_water));
    }

    pub fn high_water(&self) -> u64 {
        self.high_water
    }

    pub fn word_at(&self, index: u64) -> u64 {
        self.offset + index * 8
    }

    pub fn words(&self, store: &Store) -> impl Iterator<Item = u64> {
        (0..self.high_water).map(|index| store.get(self.word_at(index)))
    }

    /// Makes the bits of `run` ready to be set.
    pub fn cover(&mut self, store: &mut Store, run: &Range<u64>) -> io::Result<()> {
        let end = run.end.div_ceil(64);
        let first = self.high_water.min(run.start / 64);
        store.back(self.word_at(first), (end - first) * 8)?;
        if end > self.high_water {
            store.clear(self.word_at(self.high_water)..self.word_at(end));
            self.high_water = end;
            self.store_high_water(store);
        }
        Ok(())
    }

    pub fn lend(&self, store: &Store, block: &Range<u64>) {
        for index in words_of(block) {
            store.set(self.word_at(index), store.get(self.word_at(index)) | code(block, index));
        }
    }

    pub fn free(&self, store: &Store, block: &Range<u64>) {
        for index in words_of(block).rev() {
            store.set(self.word_at(index), store.get(self.word_at(index)) & !code(block, index));
        }
    }

    /// The first block that ends after the start of `granule`.
    pub fn next(&self, store: &Store, granule: u64) -> Option<Range<u64>> {
        self.find(store, granule).or_else(|| {
            (granule / 64..self.high_water).find_map(|index| {
                let passed = if index == granule / 64 { granule % 64 } else { 0 };
                let word = store.get(self.word_at(index)) >> passed << passed;
                let first = (word != 0).then(|| index * 64 + u64::from(word.trailing_zeros()))?;
                self.find(store, first)
            })
        })
    }

    /// The block that holds `granule`, which may be any number.
    pub fn find(&self, store: &Store, granule: u64) -> Option<Range<u64>> {
        let word = |index| if index < self.high_water { store.get(self.word_at(index)) } else { 0 };
        let is_set = |bit: &u64| word(bit / 64) >> (bit % 64) & 1 == 1;
        let inside = [granule, granule.saturating_sub(1)].into_iter().find(is_set)?;
        let (mut start, mut last) = (inside, inside);
        while start > 0 && is_set(&(start - 1)) && inside - start < MAX_BLOCK_GRANULES {
            let below = word((start - 1) / 64) << (63 - (start - 1) % 64);
            start -= u64::from(below.leading_ones().max(1));
        }
        while is_set(&last) && last - start < MAX_BLOCK_GRANULES {
            last += u64::from((word(last / 64) >> (last % 64)).trailing_ones().max(1));
        }
        (last - start < MAX_BLOCK_GRANULES).then_some(start..last + 1)
    }
}

/// The mark, with its complement in the high half. Were it lowered by damage, blocks in use would
/// be lent again.
fn with_check(mark: u64) -> u64 {
    !mark << 32 | mark
}

/// The words in which `block` has bits that are set.
fn words_of(block: &Range<u64>) -> Range<u64> {
    block.start / 64..(block.end - 1).div_ceil(64)
}

/// The bits that `block` sets in the word at `index`.
pub(super) fn code(block: &Range<u64>, index: u64) -> u64 {
    let below = |bit: u64| ((1_u128 << bit.saturating_sub(index * 64).min(64)) - 1) as u64;
    below(block.end - 1) & !below(block.start)
}

/// The blocks that a bitmap of these `words` holds, in order.
pub(super) fn blocks(words: impl Iterator<Item = u64>) -> impl Iterator<Item = Range<u64>> {
    let mut carry = 0;
    let mut edges = (0..).zip(words.chain([0])).flat_map(move |(index, word): (u64, u64)| {
        let mut edges = word ^ (word << 1 | std::mem::replace(&mut carry, word >> 63));
        std::iter::from_fn(move || {
            let bit = u64::from(edges.trailing_zeros());
            edges &= edges.checked_sub(1)?;
            Some(index * 64 + bit)
        })
    });
    std::iter::from_fn(move || Some(edges.next()?..edges.next()? + 1))
}
