//! Freeing the blocks that crashed clients leaked. A client that knows the trees says what to keep.

use farleaf_common::block::MAX_NODE_BYTES;
use farleaf_common::control::Reply;
use farleaf_common::ids::SessionId;
use farleaf_common::probe::{Rule, follows};

use super::Pool;
use super::allocator::Block;

const NOT_SWEEPING: &str = "this session has begun no sweep";

pub(super) struct Sweep {
    owner: SessionId,
    kept: Vec<u64>,
}

impl Sweep {
    pub fn keep(&mut self, block: Block) {
        self.kept[(block.bit / 64) as usize] |= 1 << (block.bit % 64);
    }

    fn keeps(&self, block: Block) -> bool {
        self.kept[(block.bit / 64) as usize] >> (block.bit % 64) & 1 == 1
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
        self.sweep =
            Some(Sweep { owner, kept: vec![0; (self.allocator.bit_count() / 64) as usize] });
        Ok(Reply::Done)
    }

    pub(super) fn keep(&mut self, session: SessionId, offsets: &[u64]) -> Result<Reply, String> {
        let sweep =
            self.sweep.as_mut().filter(|sweep| sweep.owner == session).ok_or(NOT_SWEEPING)?;
        let blocks = offsets.iter().filter_map(|&offset| self.allocator.find(&self.store, offset));
        blocks.for_each(|block| sweep.keep(block));
        Ok(Reply::Done)
    }

    pub(super) fn finish_sweep(&mut self, session: SessionId) -> Result<Reply, String> {
        let sweep = self.sweep.take_if(|sweep| sweep.owner == session).ok_or(NOT_SWEEPING)?;
        let (mut blocks, mut bytes) = (0, 0);
        for page in 0..self.layout.pages {
            for block in self.allocator.blocks_at(&self.store, page) {
                if !sweep.keeps(block) {
                    // A leaked node was never marked dead, so its buckets would still validate.
                    let node = &[0; MAX_NODE_BYTES][..MAX_NODE_BYTES.min(block.bytes() as usize)];
                    self.store.write(block.offset, node);
                    self.allocator.free(&self.store, block);
                    blocks += 1;
                    bytes += block.bytes();
                }
            }
        }
        Ok(Reply::Swept { blocks, bytes })
    }

    pub(super) fn abort_sweep(&mut self, session: SessionId) {
        self.sweep.take_if(|sweep| sweep.owner == session);
    }
}
