//! Slabs of equal blocks, cut from a common run of pages.
//!
//! The pool holds one word for each slab, at its first page, and one bit for each block. Every
//! change takes effect by a single store, so the state is whole wherever the server is killed. All
//! that is in this struct is rebuilt from those words and bits.

use std::collections::BTreeSet;

use farleaf_common::block::{Lent, MAX_BLOCK_BYTES, MAX_NODE_BYTES, Tag, block_size};
use farleaf_common::ids::Incarnation;

use super::PoolError;
use super::layout::{Layout, NEXT_INCARNATION_AT};
use super::runs::Runs;
use super::store::Store;

#[derive(Clone, Copy)]
struct Slab {
    first_page: u32,
    pages: u32,
    block_bytes: u32,
}

/// A block that is handed out.
#[derive(Clone, Copy)]
pub(super) struct Block {
    slab: Slab,
    index: u64,
    pub offset: u64,
    /// The block's place among all the bits of all the bitmaps.
    pub bit: u64,
}

impl Block {
    pub fn bytes(self) -> u64 {
        self.slab.block_bytes.into()
    }
}

pub(super) struct Allocator {
    layout: Layout,
    free_pages: Runs,
    /// The slabs that have a free block, by block size and first page.
    open: BTreeSet<(u32, u32)>,
    /// For each page, the first page of its slab plus one, or zero.
    owner: Vec<u32>,
    /// For each slab's first page, how many of its blocks are handed out.
    lent: Vec<u32>,
    used_bytes: u64,
    /// The tails of slabs that are too short for a block.
    wasted_bytes: u64,
}

impl Allocator {
    fn without_pages(layout: Layout) -> Self {
        Self {
            layout,
            free_pages: Runs::default(),
            open: BTreeSet::new(),
            owner: vec![0; layout.pages as usize],
            lent: vec![0; layout.pages as usize],
            used_bytes: 0,
            wasted_bytes: 0,
        }
    }

    pub fn empty(layout: Layout) -> Self {
        let mut this = Self::without_pages(layout);
        this.free_pages.give(0, layout.pages);
        this
    }

    /// Rebuilds the allocator from the pool, which it changes only if it finds nothing wrong.
    pub fn recover(store: &Store, layout: Layout) -> Result<Self, PoolError> {
        let mut this = Self::without_pages(layout);
        let mut unused = Vec::new();
        let mut page = 0;
        while page < layout.pages {
            let is_free = |page: &u32| store.get(this.entry_at(*page)) == 0;
            let free = (page..layout.pages).take_while(is_free).count() as u32;
            if free > 0 {
                this.free_pages.give(page, free);
                page += free;
                continue;
            }
            let slab = this.slab(store, page);
            let damaged = || PoolError::Damaged(format!("the slab at page {page} is impossible"));
            let valid = slab.block_bytes <= MAX_BLOCK_BYTES
                && block_size(slab.block_bytes) == slab.block_bytes
                && slab.pages <= (layout.pages - page).min(this.slab_pages(slab.block_bytes))
                && this.capacity(slab) > 0
                && (page + 1..page + slab.pages).all(|page| is_free(&page));
            if !valid {
                return Err(damaged());
            }
            let (mut lent, capacity) = (0, this.capacity(slab));
            for word in 0..capacity.div_ceil(64) {
                let bits = store.get(this.bits_at(slab, word));
                if word * 64 + u64::from(64 - bits.leading_zeros()) > capacity {
                    return Err(damaged());
                }
                lent += bits.count_ones();
            }
            this.enter(slab, lent);
            unused.extend((lent == 0).then_some(slab));
            page += slab.pages;
        }
        unused.into_iter().for_each(|slab| this.dissolve(store, slab));
        Ok(this)
    }

    pub fn used_bytes(&self) -> u64 {
        self.used_bytes
    }

    pub fn free_bytes(&self) -> u64 {
        u64::from(self.layout.pages) * self.layout.page_bytes - self.used_bytes - self.wasted_bytes
    }

    /// One more than the greatest [`Block::bit`].
    pub fn bit_count(&self) -> u64 {
        u64::from(self.layout.pages) * self.layout.bitmap_words * 64
    }

    /// Hands out up to `count` blocks of `block_bytes`, which must be a block size.
    pub fn allocate(&mut self, store: &mut Store, block_bytes: u32, count: usize) -> Vec<Lent> {
        let mut blocks = Vec::with_capacity(count);
        while blocks.len() < count {
            let open = self.open.range((block_bytes, 0)..=(block_bytes, u32::MAX)).next();
            let open = open.map(|&(_, page)| self.slab(store, page));
            let Some(slab) = open.or_else(|| self.cut_slab(store, block_bytes)) else { break };
            let (before, capacity) = (blocks.len(), self.capacity(slab));
            for word in 0..capacity.div_ceil(64) {
                let old = store.get(self.bits_at(slab, word));
                let mut bits = old;
                while blocks.len() < count && bits != u64::MAX {
                    let index = word * 64 + u64::from(bits.trailing_ones());
                    if index >= capacity {
                        break;
                    }
                    bits |= bits + 1;
                    blocks.push(stamp(store, self.block(slab, index).offset));
                }
                if bits != old {
                    store.set(self.bits_at(slab, word), bits);
                }
            }
            let taken = blocks.len() - before;
            self.used_bytes += taken as u64 * u64::from(block_bytes);
            self.lent[slab.first_page as usize] += taken as u32;
            if taken == 0 || u64::from(self.lent[slab.first_page as usize]) >= capacity {
                self.open.remove(&(block_bytes, slab.first_page));
            }
        }
        blocks
    }

    /// The handed-out block that holds the byte at `offset`, which may be any number.
    pub fn find(&self, store: &Store, offset: u64) -> Option<Block> {
        let page = offset.checked_sub(self.layout.heap)? / self.layout.page_bytes;
        let slab = self.slab(store, self.owner.get(page as usize)?.checked_sub(1)?);
        let index = (offset - self.start(slab)).checked_div(slab.block_bytes.into())?;
        let lent = index < self.capacity(slab)
            && store.get(self.bits_at(slab, index / 64)) >> (index % 64) & 1 == 1;
        lent.then(|| self.block(slab, index))
    }

    /// Takes a block back. Its incarnation goes first, so that no free block ever looks alive.
    pub fn free(&mut self, store: &Store, block: Block) {
        let Block { slab, index, offset, .. } = block;
        store.set(offset, 0);
        let bits_at = self.bits_at(slab, index / 64);
        store.set(bits_at, store.get(bits_at) & !(1 << (index % 64)));
        self.used_bytes -= block.bytes();
        self.lent[slab.first_page as usize] -= 1;
        if self.lent[slab.first_page as usize] == 0 {
            self.dissolve(store, slab);
        } else {
            self.open.insert((slab.block_bytes, slab.first_page));
        }
    }

    /// The handed-out blocks of the slab that starts at `page`, if one does.
    pub fn blocks_at(&self, store: &Store, page: u32) -> Vec<Block> {
        let mut blocks = Vec::new();
        if self.owner[page as usize] == page + 1 {
            let slab = self.slab(store, page);
            for word in 0..self.capacity(slab).div_ceil(64) {
                let mut bits = store.get(self.bits_at(slab, word));
                while bits != 0 {
                    blocks.push(self.block(slab, word * 64 + u64::from(bits.trailing_zeros())));
                    bits &= bits - 1;
                }
            }
        }
        blocks
    }

    /// The fewest pages that waste under 2% for a node-sized block, or an eighth for a larger one.
    fn slab_pages(&self, block_bytes: u32) -> u32 {
        let share = if block_bytes as usize <= MAX_NODE_BYTES { 51 } else { 8 };
        let mut bytes = self.layout.page_bytes;
        while bytes % u64::from(block_bytes) * share > bytes {
            bytes += self.layout.page_bytes;
        }
        (bytes / self.layout.page_bytes) as u32
    }

    fn cut_slab(&mut self, store: &mut Store, block_bytes: u32) -> Option<Slab> {
        // A pool that is nearly full or in pieces gets a slab that wastes more.
        let fewest = block_bytes.div_ceil(self.layout.page_bytes as u32);
        let slab = [self.slab_pages(block_bytes), fewest].into_iter().find_map(|pages| {
            Some(Slab { first_page: self.free_pages.take(pages)?, pages, block_bytes })
        })?;
        let bitmap_bytes = u64::from(slab.pages) * self.layout.bitmap_words * 8;
        let backed = (store.back(self.start(slab), self.span(slab)))
            .and_then(|()| store.back(self.entry_at(slab.first_page), 8))
            .and_then(|()| store.back(self.bits_at(slab, 0), bitmap_bytes));
        if let Err(error) = backed {
            tracing::warn!(%error, "the host has no memory or file space left for the pool");
            self.free_pages.give(slab.first_page, slab.pages);
            return None;
        }
        // Bits outside a slab mean nothing, and recovery has not checked them.
        (0..self.capacity(slab).div_ceil(64))
            .for_each(|word| store.set(self.bits_at(slab, word), 0));
        let entry = u64::from(slab.pages) << 32 | u64::from(block_bytes);
        store.set(self.entry_at(slab.first_page), entry);
        self.enter(slab, 0);
        Some(slab)
    }

    fn enter(&mut self, slab: Slab, lent: u32) {
        self.owner[slab.first_page as usize..][..slab.pages as usize].fill(slab.first_page + 1);
        self.lent[slab.first_page as usize] = lent;
        self.used_bytes += u64::from(lent) * u64::from(slab.block_bytes);
        self.wasted_bytes += self.span(slab) % u64::from(slab.block_bytes);
        if u64::from(lent) < self.capacity(slab) {
            self.open.insert((slab.block_bytes, slab.first_page));
        }
    }

    fn dissolve(&mut self, store: &Store, slab: Slab) {
        store.set(self.entry_at(slab.first_page), 0);
        self.owner[slab.first_page as usize..][..slab.pages as usize].fill(0);
        self.wasted_bytes -= self.span(slab) % u64::from(slab.block_bytes);
        self.open.remove(&(slab.block_bytes, slab.first_page));
        self.free_pages.give(slab.first_page, slab.pages);
    }

    fn slab(&self, store: &Store, first_page: u32) -> Slab {
        let entry = store.get(self.entry_at(first_page));
        Slab { first_page, pages: (entry >> 32) as u32, block_bytes: entry as u32 }
    }

    fn block(&self, slab: Slab, index: u64) -> Block {
        let offset = self.start(slab) + index * u64::from(slab.block_bytes);
        let bit = u64::from(slab.first_page) * self.layout.bitmap_words * 64 + index;
        Block { slab, index, offset, bit }
    }

    fn start(&self, slab: Slab) -> u64 {
        self.layout.heap + u64::from(slab.first_page) * self.layout.page_bytes
    }

    fn span(&self, slab: Slab) -> u64 {
        u64::from(slab.pages) * self.layout.page_bytes
    }

    fn capacity(&self, slab: Slab) -> u64 {
        self.span(slab) / u64::from(slab.block_bytes)
    }

    fn entry_at(&self, page: u32) -> u64 {
        self.layout.page_table + u64::from(page) * 8
    }

    fn bits_at(&self, slab: Slab, word: u64) -> u64 {
        self.layout.bitmaps + (u64::from(slab.first_page) * self.layout.bitmap_words + word) * 8
    }
}

/// Gives the block at `offset` a fresh incarnation, raising the high-water mark first.
fn stamp(store: &Store, offset: u64) -> Lent {
    let mut incarnation = Incarnation(store.get(NEXT_INCARNATION_AT));
    if Tag::from(incarnation).to_bits() == 0 {
        incarnation.0 += 1;
    }
    store.set(NEXT_INCARNATION_AT, incarnation.0 + 1);
    store.set(offset, incarnation.0);
    Lent { offset, incarnation }
}
