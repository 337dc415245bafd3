//! The blocks of records that this client has just replaced, which serve its next puts.
//!
//! They belong to the session that committed the replacement. It keeps none while a sweep runs,
//! or before its server has said whether one does, so a block that it has is still this client's.

use std::collections::VecDeque;

use farleaf_common::block::{Returned, Tag};
use farleaf_common::probe::{Rule, follows};
use farleaf_fabric::fork::thread_number;
use farleaf_fabric::sync::Mutex;

/// Threads are spread over so many lists, so that they seldom meet.
const LISTS: usize = 8;
const MAX_BLOCKS: usize = 128;

/// What a block's tag goes up by each time it is reused. It is odd, so that all tags come before
/// any repeats, and far from the small steps by which the server's next tag will differ.
const TAG_STEP: u32 = 0x09e3_779b;

/// A block that nothing names, and that still holds its old record.
#[derive(Clone, Copy)]
pub(super) struct Spare {
    pub size: u32,
    pub block: Returned,
}

impl Spare {
    /// The tag of its next record, which no reader of the last one accepts.
    pub fn next_tag(&self) -> Tag {
        let step = if follows(Rule::ReusedBlockGetsNewTag) { TAG_STEP } else { 0 };
        Tag::from_bits((self.block.tag.to_bits() + step).into())
    }
}

#[derive(Default)]
pub(crate) struct Spares([List; LISTS]);

#[derive(Default)]
#[repr(align(64))]
struct List(Mutex<Kept>);

#[derive(Default)]
struct Kept {
    /// The latest last.
    blocks: VecDeque<Spare>,
    bytes: u64,
    used_lately: bool,
    is_open: bool,
}

impl Spares {
    fn mine(&self) -> &Mutex<Kept> {
        &self.0[thread_number() % LISTS].0
    }

    pub(super) fn set_open(&self, is_open: bool) {
        self.0.iter().for_each(|list| list.0.lock().is_open = is_open);
    }

    pub(super) fn bytes(&self) -> u64 {
        self.0.iter().map(|list| list.0.lock().bytes).sum()
    }

    pub(super) fn take(&self, size: u32) -> Option<Spare> {
        let mut kept = self.mine().lock();
        let at = kept.blocks.iter().rposition(|spare| spare.size == size)?;
        (kept.bytes, kept.used_lately) = (kept.bytes - u64::from(size), true);
        kept.blocks.remove(at)
    }

    /// Keeps `spare`, and gives `free` the oldest blocks until all lists together could hold no
    /// more than `allowance` bytes.
    pub(super) fn keep(&self, spare: Spare, allowance: u64, mut free: impl FnMut(Spare)) {
        let mut new = Some(spare);
        loop {
            let mut kept = self.mine().lock();
            kept.bytes += new.map_or(0, |new| u64::from(new.size));
            kept.blocks.extend(new.take());
            let is_over = !kept.is_open
                || kept.blocks.len() > MAX_BLOCKS
                || kept.bytes > allowance / LISTS as u64;
            let Some(oldest) = is_over.then(|| kept.blocks.pop_front()).flatten() else { return };
            kept.bytes -= u64::from(oldest.size);
            drop(kept);
            free(oldest);
        }
    }

    /// Empties the lists that have not been taken from since the last call, or with `all` every one.
    pub(super) fn clear(&self, all: bool) -> Vec<Spare> {
        let mut cleared = Vec::new();
        for list in &self.0 {
            let mut kept = list.0.lock();
            if !std::mem::take(&mut kept.used_lately) || all {
                cleared.extend(kept.blocks.drain(..));
                kept.bytes = 0;
            }
        }
        cleared
    }
}
