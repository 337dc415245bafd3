//! The sweep that runs alone. A client that knows the trees says what to keep, and the rest is freed.

use std::ops::Range;

use farleaf_common::control::Reply;
use farleaf_common::ids::SessionId;
use farleaf_common::probe::{Rule, follows};

use super::Pool;
use super::allocator::Block;
use super::bitmap;
use super::layout::LEAKED_AT;

const NOT_SWEEPING: &str = "this session has begun no sweep";

pub(super) struct Sweep {
    owner: SessionId,
    pub kept: Kept,
}

/// One bit for each granule, set at the first of each block to keep.
#[derive(Default)]
pub(super) struct Kept(Vec<u64>);

impl Kept {
    pub fn add(&mut self, block: &Block) {
        let word = (block.granules.start / 64) as usize;
        self.0.resize(self.0.len().max(word + 1), 0);
        self.0[word] |= 1 << (block.granules.start % 64);
    }

    /// Keeps every block that starts in `granules`.
    pub fn add_all(&mut self, granules: Range<u64>) {
        self.0.resize(self.0.len().max(granules.end.div_ceil(64) as usize), 0);
        for word in granules.start / 64..granules.end.div_ceil(64) {
            self.0[word as usize] |= bitmap::code(&(granules.start..granules.end + 1), word);
        }
    }

    pub fn has(&self, block: &Block) -> bool {
        let word = self.0.get((block.granules.start / 64) as usize);
        word.is_some_and(|word| word >> (block.granules.start % 64) & 1 == 1)
    }
}

impl Pool {
    pub(super) fn begin_sweep(&mut self, owner: SessionId) -> Result<Reply, String> {
        let others = self.sessions.len() - 1;
        if others > 0 && follows(Rule::SweepAlone) {
            let node = self.header.identity.node;
            let clients = if others == 1 { "client is" } else { "clients are" };
            return Err(format!("{others} other {clients} connected to {node}; stop them first"));
        }
        if self.is_rebuilding() {
            return Err("its tables are being rebuilt; run this release's `farleaf gc`".into());
        }
        self.end_round();
        self.sweep = Some(Sweep { owner, kept: Kept::default() });
        Ok(Reply::Done)
    }

    pub(super) fn keep(&mut self, session: SessionId, offsets: &[u64]) -> Result<Reply, String> {
        let sweep =
            self.sweep.as_mut().filter(|sweep| sweep.owner == session).ok_or(NOT_SWEEPING)?;
        let blocks = offsets.iter().filter_map(|&offset| self.allocator.find(&self.store, offset));
        blocks.for_each(|block| sweep.kept.add(&block));
        Ok(Reply::Done)
    }

    pub(super) fn finish_sweep(&mut self, session: SessionId) -> Result<Reply, String> {
        let sweep = self.sweep.take_if(|sweep| sweep.owner == session).ok_or(NOT_SWEEPING)?;
        let leaked = Vec::from_iter(
            self.allocator.blocks(&self.store).filter(|block| !sweep.kept.has(block)),
        );
        let (blocks, bytes) = (leaked.len() as u64, leaked.iter().map(Block::bytes).sum());
        leaked.into_iter().for_each(|block| self.erase_and_free(block));
        self.store.set(LEAKED_AT, 0);
        Ok(Reply::Swept { blocks, bytes })
    }

    pub(super) fn abort_sweep(&mut self, session: SessionId) {
        self.sweep.take_if(|sweep| sweep.owner == session);
    }
}
