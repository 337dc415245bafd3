//! A new block, and which server it comes from.

use std::borrow::Borrow;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use farleaf_common::block::{Lent, Returned, block_size};
use farleaf_common::control::Request;
use farleaf_common::ids::{FarAddr, Incarnation, RegionId};
use farleaf_common::probe::{Mark, Rule, follows, mark};
use farleaf_fabric::Verb;

use super::Cluster;
use super::batch::Writes;
use super::op::{Attempt, Fault};
use super::port::{Batches, Port};
use super::region::Region;
use super::session::{Session, unavailable};
use super::spares::Spare;
use crate::format::node::{NodeRef, leaf_addr};
use crate::format::shape::Shape;

/// Where a new block should lie.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Placement {
    /// On any server, favouring those with more room.
    Anywhere,
    /// In this region, unless it has much less room than another.
    Near(RegionId),
    Only(RegionId),
}

/// A leased block that nothing in the tree names yet. Dropping it gives it back.
pub(crate) struct Block {
    session: Arc<Session>,
    addr: FarAddr,
    lent: Lent,
    /// What it was until now, if it did not come from its server.
    spare: Option<Returned>,
    size: u32,
    stage: Stage,
    /// What to write to it.
    pub image: Vec<u8>,
}

enum Stage {
    Unwritten,
    Written,
    Published,
}

impl Block {
    fn new(session: Arc<Session>, lent: Lent, size: u32, spare: Option<Returned>) -> Self {
        let (addr, stage) = (FarAddr::new(session.region, lent.offset), Stage::Unwritten);
        Self { session, addr, lent, spare, size, stage, image: Vec::new() }
    }

    /// One of the session's spare blocks, for a value's record that this session will commit. Its
    /// incarnation is no more than a tag.
    #[inline]
    pub fn spare(session: &Arc<Session>, bytes: usize) -> Option<Self> {
        let spare @ Spare { size, block } = session.spares.take(block_size(bytes as u32))?;
        let incarnation = Incarnation(spare.next_tag().to_bits().into());
        mark(Mark::BlockReused);
        Some(Self::new(
            session.clone(),
            Lent { offset: block.offset, incarnation },
            size,
            Some(block),
        ))
    }

    /// The same block, at the address that a leaf of this `shape` has in it.
    pub fn for_leaf(mut self, shape: &Shape) -> Self {
        self.addr = leaf_addr(shape, self.addr);
        self
    }

    pub fn node(&self) -> NodeRef {
        NodeRef { addr: self.addr, incarnation: self.lent.incarnation }
    }

    pub fn size(&self) -> u32 {
        self.size
    }

    pub fn identity(&self) -> (FarAddr, Incarnation) {
        (self.addr, self.lent.incarnation)
    }

    /// Whether a commit through `session` can carry it in its own batch.
    pub fn rides_with(&self, session: &Session) -> bool {
        self.is_from(session) && !session.mirrors.as_ref().is_some_and(|it| it.needs_blocks_ahead())
    }

    fn is_from(&self, session: &Session) -> bool {
        std::ptr::eq(&*self.session, session)
    }

    /// Adds its WRITE to a batch of its own session.
    #[inline(always)]
    pub fn write(&mut self, writes: &mut Writes<'_, impl Port>) {
        writes.push_vec(self.lent.offset, std::mem::take(&mut self.image));
    }

    /// From here on the tree may name the block, so it is not this client's to give back.
    pub fn publish(&mut self) {
        self.stage = Stage::Published;
    }

    /// Writes blocks that no commit batch will carry, and sees that the bytes have arrived. It must
    /// be run to its end, since a block that is dropped is given back.
    pub async fn write_all(port: impl Port, blocks: &mut [&mut Self]) -> Attempt<()> {
        let (mut echoes, mut batches) = (vec![[0; 8]; blocks.len()], Batches::new(port));
        for block in blocks {
            let (node, ended) = (block.session.node, "the session that leased a block has ended");
            match batches.to(block.session.region) {
                Ok((session, verbs)) if block.is_from(Borrow::<Arc<_>>::borrow(session)) => {
                    block.stage = Stage::Written;
                    verbs.push(Verb::Write { offset: block.lent.offset, from: &block.image });
                }
                Err(Fault::Wait) => return Err(Fault::Wait),
                _ => return Err(Fault::retrying(unavailable(node, ended))),
            }
        }
        for (verbs, into) in batches.verbs().zip(&mut echoes) {
            if let Some(&Verb::Write { offset, .. }) = verbs.last()
                && follows(Rule::ReadBack)
            {
                verbs.push(Verb::Read { offset, into });
            }
        }
        batches.run_everywhere().await
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        // Both go through the block's own session. If that has ended, a WRITE to the block may
        // still be on its way, so the block is left for a sweep.
        match (&self.stage, self.spare) {
            (Stage::Published, _) => {}
            (Stage::Unwritten, Some(old)) => drop(self.session.call(Request::Free(vec![old]))),
            (Stage::Unwritten, None) if self.session.shelves.put_back(self.size, self.lent) => {}
            (Stage::Unwritten | Stage::Written, _) => self.session.return_leases(&[self.lent]),
        }
    }
}

impl Cluster {
    /// A block of at least `bytes` from those at hand.
    pub fn take_block(self: &Arc<Self>, bytes: usize, placement: Placement) -> Attempt<Block> {
        let size = block_size(bytes as u32);
        let chosen = self.choose(placement);
        if let Some(region) = chosen.filter(|region| region.session().is_none()) {
            drop(self.open_once(region));
        }
        let is_other = |region: &&Arc<Region>| chosen.is_none_or(|chosen| chosen.id != region.id);
        for region in chosen.into_iter().chain(self.candidates(placement).filter(is_other)) {
            let Some(session) = region.session() else { continue };
            let (lent, refill) = session.shelves.take(size);
            if refill {
                drop(self.refill(region, &session, size));
            }
            if let Some(lent) = lent {
                return Ok(Block::new(session, lent, size, None));
            }
        }
        Err(Fault::Stock(size, placement))
    }

    pub fn candidates(&self, placement: Placement) -> impl Iterator<Item = &Arc<Region>> + Clone {
        self.all_regions().filter(move |region| match placement {
            Placement::Only(id) => region.id == id,
            Placement::Anywhere | Placement::Near(_) => !region.is_retired(),
        })
    }

    /// Draws a region with a chance in proportion to its free space.
    pub fn choose(&self, placement: Placement) -> Option<&Arc<Region>> {
        let mut up = self.candidates(placement).filter(|region| !region.is_down.load(Relaxed));
        let most = up.clone().filter_map(|region| region.free_bytes()).max().unwrap_or(0);
        // A full server is still drawn now and then, which is how news of room there arrives.
        let weight = |region: &Region| region.free_bytes().unwrap_or(most) + most / 256 + 1;
        if let Placement::Near(id) = placement
            && let Some(near) =
                up.clone().find(|region| region.id == id && weight(region) > most / 2)
        {
            return Some(near);
        }
        let total: u64 = up.clone().map(|region| weight(region)).sum();
        let (draw, mut passed) = (self.host.random() % total.max(1), 0);
        up.find(|region| {
            passed += weight(region);
            passed > draw
        })
    }
}
