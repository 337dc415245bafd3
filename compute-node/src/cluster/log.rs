//! A session's log slots, each of which serves one node write at a time.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};

use farleaf_common::control::Grant;
use farleaf_common::probe::{Rule, follows};
use farleaf_common::redo::SLOT_BYTES;

pub(crate) struct Log {
    offset: u64,
    /// A bit for each slot that is not in use.
    free: AtomicU64,
    sequence: AtomicU64,
}

/// The use of one slot, for one batch.
pub(crate) struct LogSlot<'a> {
    log: &'a Log,
    index: u32,
    pub sequence: u64,
}

impl Log {
    pub fn new(grant: &Grant) -> Self {
        let free = AtomicU64::new(u64::MAX >> (64 - grant.log_slots));
        Self { offset: grant.log_offset, free, sequence: AtomicU64::new(1) }
    }

    pub fn try_take(&self) -> Option<LogSlot<'_>> {
        let without_lowest = |free: u64| free.checked_sub(1).map(|less| less & free);
        let index = if follows(Rule::OwnLogSlot) {
            self.free.fetch_update(AcqRel, Acquire, without_lowest).ok()?.trailing_zeros()
        } else {
            0
        };
        Some(LogSlot { log: self, index, sequence: self.sequence.fetch_add(1, Relaxed) })
    }
}

impl LogSlot<'_> {
    pub fn offset(&self) -> u64 {
        self.log.offset + u64::from(self.index) * SLOT_BYTES as u64
    }
}

impl Drop for LogSlot<'_> {
    fn drop(&mut self) {
        self.log.free.fetch_or(1 << self.index, Release);
    }
}
