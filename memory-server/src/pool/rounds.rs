//! A round of upkeep, beside working clients: its barriers, and freeing the blocks that it finds leaked.
//!
//! A *leak* is a block that was lent when the round began, and that its owner has not said to keep.
//! Whatever is lent later is kept at once, so a block that has been lent again is never a leak.

use std::collections::BTreeSet;

use farleaf_common::block::MAX_NODE_BYTES;
use farleaf_common::control::upkeep::{Chore, Extent, Finding, Season};
use farleaf_common::control::{MAX_BLOCKS_PER_MESSAGE, Reply};
use farleaf_common::ids::SessionId;
use farleaf_common::probe::{Rule, follows};

use super::Pool;
use super::allocator::{Block, FIRST_INCARNATION};
use super::bitmap::GRANULE_BYTES;
use super::layout::{LEAKED_AT, NEXT_INCARNATION_AT, RETIRED_AT, ROUNDS_AT};
use super::sweep::Kept;

/// How many blocks one request looks at, so that it holds up other sessions only briefly.
const BLOCKS_PER_LOOK: usize = 1 << 15;
/// More than any run of blocks that a client asks it to spare.
const MAX_SPARED_BYTES: u32 = 8 << 20;

pub(super) struct Round {
    pub owner: SessionId,
    is_asked: bool,
    /// Zero unless the round is strict.
    floor: u64,
    barrier: u64,
    is_last: bool,
    /// The sessions that have yet to pass the barrier.
    pub awaited: BTreeSet<SessionId>,
    pub kept: Kept,
    /// The estimate of leaked bytes when it began.
    leaked_bytes: u64,
    has_compacted: bool,
}

pub(super) fn found(finding: Finding) -> Result<Reply, String> {
    Ok(Reply::Found(finding))
}

impl Pool {
    pub(super) fn do_chore(&mut self, session: SessionId, chore: Chore) -> Result<Reply, String> {
        match chore {
            Chore::Introduce { host, pid } => self.accounts.introduce(session, host, pid),
            Chore::Idle(bytes) => self.accounts.set_idle(session, bytes),
            Chore::Leave => self.note_goodbye(session),
            Chore::Abandon => self.suspect_leak(self.bytes_worth_a_sweep()),
            Chore::Figures => return found(Finding::Figures(self.figures())),
            Chore::Visitors(after) => return found(Finding::Visitors(self.visitors(after))),
            Chore::Audit(mut extents) => {
                extents.retain(|&extent| !self.is_rebuilding() && !self.is_one_block(extent));
                return found(Finding::Extents { extents, next: None });
            }
            Chore::Pass(barrier) => {
                let round = self.round.as_mut().filter(|round| round.barrier == barrier);
                round.map(|round| round.awaited.remove(&session));
            }
            Chore::Spare(_) if self.allocator.is_shut => {
                return found(Finding::Busy("it is being drained".into()));
            }
            Chore::Spare(extents) => {
                let (heap, granules) = (self.layout.heap, self.layout.granules);
                let granule = |at: u64| (at.saturating_sub(heap) / GRANULE_BYTES).min(granules);
                for Extent { offset, bytes } in extents {
                    let end = offset.saturating_add(bytes.min(MAX_SPARED_BYTES).into());
                    self.round
                        .iter_mut()
                        .for_each(|it| it.kept.add_all(granule(offset)..granule(end)));
                }
            }
            Chore::Reopen => self.allocator.reopen_half(),
            Chore::Begin { number, is_strict, is_asked } => {
                return found(self.begin_round(session, number, is_strict, is_asked));
            }
            chore => {
                let Some(mut round) = self.round.take_if(|round| round.owner == session) else {
                    return found(Finding::Busy("other upkeep has taken its place".into()));
                };
                let is_over = matches!(chore, Chore::End { .. });
                let reply = self.go_on(&mut round, chore);
                self.round = Some(round);
                if is_over {
                    self.end_round();
                }
                return reply;
            }
        }
        Ok(Reply::Done)
    }

    fn begin_round(
        &mut self,
        owner: SessionId,
        number: u64,
        is_strict: bool,
        is_asked: bool,
    ) -> Finding {
        let rival = self.round.as_ref().filter(|round| round.owner != owner);
        if let Some(rival) = rival.filter(|rival| rival.is_asked || !is_asked) {
            return Finding::Busy(format!(
                "{} is running other upkeep",
                self.describe(rival.owner)
            ));
        } else if self.sweep.is_some() {
            return Finding::Busy("it is collecting garbage".into());
        }
        self.end_round();
        let last = self.store.get(ROUNDS_AT);
        let number = if number == 0 { last.saturating_add(1) } else { number };
        if is_strict {
            self.store.set(ROUNDS_AT, number.max(last));
        }
        let floor = self.store.get(NEXT_INCARNATION_AT).max(FIRST_INCARNATION);
        self.round = Some(Round {
            owner,
            is_asked,
            floor: if is_strict { floor } else { 0 },
            barrier: 0,
            is_last: false,
            awaited: BTreeSet::new(),
            kept: Kept::default(),
            leaked_bytes: self.store.get(LEAKED_AT),
            has_compacted: false,
        });
        Finding::Begun(number)
    }

    /// Carries out a request of the round's owner.
    fn go_on(&mut self, round: &mut Round, chore: Chore) -> Result<Reply, String> {
        let is_clear = round.is_last && round.awaited.is_empty() && round.floor != 0;
        if round.floor != 0 && matches!(chore, Chore::Shut | Chore::Withhold { .. }) {
            // Sessions must also give back what they have leased there since the round began.
            round.floor = self.store.get(NEXT_INCARNATION_AT).max(FIRST_INCARNATION);
        }
        match chore {
            Chore::Barrier { is_last } => {
                self.barriers += 1;
                (round.barrier, round.is_last) = (self.barriers, is_last);
                round.awaited = self.sessions.keys().copied().collect();
                return self.awaited(round);
            }
            Chore::Awaited => return self.awaited(round),
            Chore::Keep(extents) => {
                for extent in extents {
                    if self.is_rebuilding() {
                        self.relend(extent)?;
                    }
                    self.keep_extent(&mut round.kept, extent);
                }
            }
            Chore::Leaks(from) => return found(self.leaks(round, from)),
            Chore::Reap(offsets) if is_clear => return Ok(self.reap(round, &offsets)),
            Chore::Shut => self.allocator.is_shut = true,
            Chore::Withhold { from, wanted_bytes } => {
                if !std::mem::replace(&mut round.has_compacted, true) {
                    self.allocator.begin_compaction();
                }
                let (extents, next) = self.allocator.withhold(from, wanted_bytes);
                return found(Finding::Extents { extents, next });
            }
            Chore::Retire if is_clear && self.allocator.is_shut => self.store.set(RETIRED_AT, 1),
            Chore::End { leaked_bytes: None } => {}
            Chore::End { leaked_bytes: Some(left) } if is_clear => {
                let since = self.store.get(LEAKED_AT).saturating_sub(round.leaked_bytes);
                self.store.set(LEAKED_AT, since.saturating_add(left));
                self.finish_rebuilding().map_err(|error| error.to_string())?;
            }
            _ => return Err("the round has not passed its last barrier".into()),
        }
        Ok(Reply::Done)
    }

    /// Ends any round, and frees nothing.
    pub(super) fn end_round(&mut self) {
        if self.round.take().is_some_and(|round| round.has_compacted) {
            self.allocator.end_compaction();
        }
        self.allocator.is_shut = self.is_retired();
    }

    /// Takes a finished session out of the round.
    pub(super) fn leave_round(&mut self, session: SessionId) {
        match &mut self.round {
            Some(round) if round.owner == session => self.end_round(),
            Some(round) => _ = round.awaited.remove(&session),
            None => {}
        }
    }

    /// A session that can never pass comes first.
    fn awaited(&self, round: &Round) -> Result<Reply, String> {
        let old = round.awaited.iter().find(|&&session| self.accounts.is_old(session));
        let first = old.or(round.awaited.first());
        found(Finding::Visitors(first.map(|&it| self.visitor(it)).into_iter().collect()))
    }

    fn is_one_block(&self, Extent { offset, bytes }: Extent) -> bool {
        let block = self.allocator.find(&self.store, offset);
        block.is_some_and(|block| block.offset == offset && block.bytes() == u64::from(bytes))
    }

    /// Keeps every block that has a part in `extent`. Only damage makes that more than one.
    fn keep_extent(&self, kept: &mut Kept, Extent { mut offset, bytes }: Extent) {
        let end = offset.saturating_add(bytes.into());
        while offset < end
            && let Some(block) = self.allocator.find(&self.store, offset)
        {
            kept.add(&block);
            offset = block.offset + block.bytes();
        }
    }

    fn leaks(&self, round: &Round, from: u64) -> Finding {
        let (mut extents, mut next) = (Vec::new(), None);
        for (looked, block) in self.allocator.blocks_from(&self.store, from).enumerate() {
            if looked == BLOCKS_PER_LOOK || extents.len() == MAX_BLOCKS_PER_MESSAGE {
                next = Some(block.offset);
                break;
            } else if !round.kept.has(&block) {
                extents.push(Extent { offset: block.offset, bytes: block.bytes() as u32 });
            }
        }
        Finding::Extents { extents, next }
    }

    fn reap(&mut self, round: &Round, offsets: &[u64]) -> Reply {
        let (mut blocks, mut bytes) = (0, 0);
        for &offset in offsets {
            if let Some(block) = self.allocator.find(&self.store, offset)
                && block.offset == offset
                && (!round.kept.has(&block) || !follows(Rule::ReapOnlyOlderBlocks))
            {
                (blocks, bytes) = (blocks + 1, bytes + block.bytes());
                self.erase_and_free(block);
            }
        }
        Reply::Swept { blocks, bytes }
    }

    /// A leaked node was never marked dead, so its buckets would still validate.
    pub(super) fn erase_and_free(&mut self, block: Block) {
        if block.bytes() <= MAX_NODE_BYTES as u64 {
            self.store.clear(block.offset..block.offset + block.bytes());
        }
        self.allocator.free(&self.store, block);
    }

    /// Whether it has been drained, and lends nothing any more.
    pub fn is_retired(&self) -> bool {
        self.upgrade.is_none() && self.store.get(RETIRED_AT) != 0
    }

    pub(super) fn season(&self) -> Season {
        let (round, leaked_bytes) = (self.round.as_ref(), self.store.get(LEAKED_AT));
        Season {
            number: self.store.get(ROUNDS_AT),
            is_running: round.is_some(),
            floor: round.map_or(0, |round| round.floor),
            barrier: round.map_or(0, |round| round.barrier),
            is_last: round.is_some_and(|round| round.is_last),
            has_leaks: leaked_bytes > 0,
            needs_sweep: leaked_bytes >= self.bytes_worth_a_sweep(),
            needs_compaction: self.allocator.needs_compaction(),
            is_retired: self.is_retired(),
        }
    }
}
