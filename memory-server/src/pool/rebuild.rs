//! The checksum of a closed pool's tables, and making them anew when they are damaged.
//!
//! A pool that is being rebuilt lends and frees nothing, so its trees can be read safely. A sweep
//! then names every block that they hold, and those become its bitmap.

use std::ops::Range;
use std::sync::Arc;

use farleaf_common::control::upkeep::Extent;
use farleaf_fabric::memory::Memory;
use xxhash_rust::xxh3::Xxh3Default;

use super::allocator::{Allocator, FIRST_INCARNATION};
use super::bitmap::GRANULE_BYTES;
use super::layout::{
    BOOT_AT, COPY_AT, FEATURES_AT, Format, LEAKED_AT, Layout, NEXT_INCARNATION_AT, NEXT_SESSION_AT,
    REBUILDING, RETIRED_AT, ROUNDS_AT, TABLES_SUM_AT,
};
use super::store::Store;
use super::{Header, Pool, PoolError, SUPERBLOCK_BYTES, sessions};

/// No pool that works reaches a number so far beyond where its numbers start.
const FAR: u64 = 1 << 56;

impl Pool {
    /// A hash of all that the server goes by, but for the logs, which check themselves. Never zero.
    fn tables_sum(&self) -> u64 {
        let bitmap = &self.allocator.bitmap;
        let words = if self.is_rebuilding() { 0 } else { bitmap.high_water() };
        let parts = [
            FEATURES_AT..TABLES_SUM_AT,
            NEXT_SESSION_AT..BOOT_AT,
            BOOT_AT + 8..self.layout.page_table,
            bitmap.word_at(0)..bitmap.word_at(words),
        ];
        let (mut hasher, mut buffer) = (Xxh3Default::new(), [0; 4096]);
        for Range { start, end } in parts {
            for at in (start..end).step_by(buffer.len()) {
                let bytes = &mut buffer[..(end - at).min(4096) as usize];
                self.store.read(at, bytes);
                hasher.update(bytes);
            }
        }
        hasher.digest() | 1
    }

    /// Stores the checksum of the tables, which nothing may change from here on.
    pub fn seal_tables(&self) {
        if self.upgrade.is_none() {
            self.set_tables_sum(self.tables_sum());
        }
    }

    /// Checks the tables of a pool that was closed, unless it was closed with no checksum.
    pub fn verify_tables(&self) -> Result<(), PoolError> {
        let sum = if self.upgrade.is_none() { self.store.get(TABLES_SUM_AT) } else { 0 };
        if sum == 0 || sum == self.tables_sum() {
            return Ok(());
        }
        Err(PoolError::Damaged("its tables fail their checksum".into()))
    }

    /// Clears the checksum, before the tables change.
    pub fn unseal_tables(&self) {
        if self.upgrade.is_none() {
            self.set_tables_sum(0);
        }
    }

    /// It is this copy's own, so it stays out of the journal.
    fn set_tables_sum(&self, sum: u64) {
        let _ = self.memory().write(TABLES_SUM_AT, &sum.to_le_bytes());
    }

    /// Opens a pool whose tables cannot be trusted. It stays so, through restarts too, until a sweep
    /// has rebuilt them. `random` keeps new incarnations apart from those that it has given.
    pub fn reopen_to_rebuild(memory: Arc<Memory>, random: u64) -> Result<Self, PoolError> {
        let mut superblock = vec![0; memory.len().min(SUPERBLOCK_BYTES as u64) as usize];
        let store = Store::new(memory.clone());
        store.read(0, &mut superblock);
        let (header, format) = Header::decode_with_format(&superblock, memory.len())?;
        if format != Format::Present {
            let why = "only a pool of format 2 can be rebuilt; restore its trees from a dump";
            return Err(PoolError::Settings(why.into()));
        }
        let layout = Layout::new(header.pool_bytes, header.geometry)?;
        store.set(FEATURES_AT, REBUILDING);
        for at in [COPY_AT, TABLES_SUM_AT, LEAKED_AT, RETIRED_AT] {
            store.set(at, 0);
        }
        store.set(ROUNDS_AT, store.get(ROUNDS_AT) % FAR);
        store.set(NEXT_INCARNATION_AT, FIRST_INCARNATION + FAR + random % FAR);
        store.set(NEXT_SESSION_AT, FAR + random % FAR);
        store.clear(layout.locks..layout.sessions);
        if sessions::recover(&store, layout, header.geometry.max_sessions).is_err() {
            store.clear(layout.sessions..layout.page_table);
        }
        Self::reopen(memory)
    }

    /// Whether it lends nothing until a sweep has rebuilt its tables.
    pub fn is_rebuilding(&self) -> bool {
        self.allocator.is_rebuilding
    }

    /// Marks as lent a block that a tree holds.
    pub(super) fn relend(&mut self, Extent { offset, bytes }: Extent) -> Result<(), String> {
        let start = offset.wrapping_sub(self.layout.heap) / GRANULE_BYTES;
        let granules = start..start + u64::from(bytes) / GRANULE_BYTES;
        let is_aligned = (offset | u64::from(bytes)).is_multiple_of(GRANULE_BYTES);
        let other = self.allocator.blocks_from(&self.store, offset).next();
        match other.filter(|other| other.granules.start < granules.end) {
            Some(other) if other.granules == granules => return Ok(()),
            Some(_) => return Err(format!("two blocks of the trees overlap at offset {offset}")),
            None if is_aligned && self.allocator.could_hold(&granules) => {}
            None => return Err(format!("no block can be at offset {offset}")),
        }
        let bitmap = &mut self.allocator.bitmap;
        bitmap.cover(&mut self.store, &granules).map_err(|error| error.to_string())?;
        bitmap.lend(&self.store, &granules);
        Ok(())
    }

    pub(super) fn finish_rebuilding(&mut self) -> Result<(), PoolError> {
        if self.is_rebuilding() {
            self.allocator.bitmap.store_high_water(&self.store);
            self.allocator = Allocator::recover(&self.store, self.layout)?;
            self.store.set(FEATURES_AT, 0);
            tracing::info!("rebuilt the pool's tables");
        }
        Ok(())
    }

    /// The parts of the pool that have ever been used, some of which a client may read at any time.
    pub fn touched(&self) -> Vec<Range<u64>> {
        let (heap, log_bytes) = (self.layout.heap, self.layout.log_bytes);
        let bytes =
            if self.is_rebuilding() { self.allocator.heap_bytes() } else { self.touched_bytes() };
        let logs = self.sessions.values().map(|&place| self.log_at(place));
        logs.map(|log| log..log + log_bytes).chain(std::iter::once(heap..heap + bytes)).collect()
    }
}

impl Header {
    /// How much of the pool comes before its logs. A server may read any of that as it starts.
    pub fn tables_bytes(&self) -> Result<u64, PoolError> {
        Ok(Layout::new(self.pool_bytes, self.geometry)?.logs)
    }
}
