//! A held lock, and the batches that write under it.

use std::sync::Arc;

use farleaf_common::ids::FarAddr;
use farleaf_common::probe::{Mark, Rule, follows, mark};
use farleaf_common::redo::{Redo, VOID};
use farleaf_fabric::{CasTarget, Verb};
use futures_util::future::BoxFuture;
use smallvec::SmallVec;

use super::Turn;
use crate::Error;
use crate::cluster::Cluster;
use crate::cluster::blocks::Block;
use crate::cluster::log::LogSlot;
use crate::cluster::op::{Attempt, Fault, Op, back_off};
use crate::cluster::session::{Failure, Session};

/// How often a lock passes between threads before other processes get a chance at it.
const MAX_HAND_OVERS: u8 = 4;

/// What a guard holds.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Hold {
    /// Nothing of its own. A second guard on the first one's lock stays so.
    Nothing,
    Local,
    Both,
}

/// What to do with the lock once a batch has been written.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Then {
    Unlock,
    Keep,
}

/// A lock. It posts only through the session that took it, so once that session is fenced it can
/// write nothing. Dropping it releases the lock in the background.
pub(crate) struct Guard<'a> {
    pub(super) cluster: &'a Arc<Cluster>,
    pub session: &'a Arc<Session>,
    pub(super) lock: u32,
    pub(super) hold: Hold,
    pub(super) hand_overs: u8,
}

impl<'a> Guard<'a> {
    #[inline(always)]
    pub(super) fn new(cluster: &'a Arc<Cluster>, session: &'a Arc<Session>, lock: u32) -> Self {
        Self { cluster, session, lock, hold: Hold::Nothing, hand_overs: 0 }
    }

    #[inline(always)]
    pub fn has_waiters(&self) -> bool {
        self.session.locks.has_waiters(self.lock)
    }

    /// Its place in the lock table.
    pub fn lock_index(&self) -> u32 {
        self.lock
    }

    pub async fn read(&self, addr: FarAddr, into: &mut [u8]) -> Attempt<()> {
        Ok(self.session.run(&mut [Verb::Read { offset: addr.offset(), into }]).await?)
    }

    /// Succeeds only if the lock has been held all along. A session can be fenced, and its locks
    /// taken, while it is reading through other sessions, and what it then sees is not damage.
    pub async fn confirm(&self) -> Attempt<()> {
        if follows(Rule::DamageOnlyUnderLiveLock) {
            let offset = self.session.grant.roots_offset;
            self.session.run(&mut [Verb::Read { offset, into: &mut [0; 8] }]).await?;
        }
        Ok(())
    }

    /// The fault for `damage` that was seen under this lock.
    #[cold]
    pub fn blame(&self, damage: Error) -> BoxFuture<'_, Fault> {
        Box::pin(async move { self.confirm().await.err().unwrap_or_else(|| damage.into()) })
    }

    /// Writes those of the new `blocks` that the commit's own batch cannot carry. A block is in
    /// memory before anything names it.
    pub async fn write_ahead(&self, blocks: &mut [Block]) -> Attempt<()> {
        let mut elsewhere: Vec<_> =
            blocks.iter_mut().filter(|block| !block.is_from(self.session)).collect();
        if elsewhere.is_empty() {
            return Ok(());
        }
        mark(Mark::BlockOnOtherServer);
        Block::write_all(&mut elsewhere).await
    }

    /// Replaces the start of the node at `addr` with `image`, through the redo log: if the client
    /// dies part-way, the server finishes the write before anyone else gets the lock.
    pub async fn rewrite(
        &mut self,
        slot: LogSlot<'_>,
        addr: FarAddr,
        blocks: &mut [Block],
        image: &[u8],
        then: Then,
    ) -> Result<(), Failure> {
        let record = Redo { target: addr.offset(), image }.encode(self.session.id(), slot.sequence);
        let mut writes = SmallVec::<[_; 3]>::new();
        writes.extend(follows(Rule::RedoBeforeRewrite).then_some((slot.offset(), &record[..])));
        writes.push((addr.offset(), image));
        writes.extend(follows(Rule::VoidRedo).then_some((slot.offset(), &VOID[..])));
        self.commit(blocks, writes.into_iter(), then).await
    }

    /// Waits for a log slot. A slot is held for one batch only, so this waits for no lock.
    pub async fn log_slot(&self, op: &mut Op) -> Attempt<LogSlot<'a>> {
        let mut waits = 0;
        loop {
            if let Some(slot) = self.session.log.try_take() {
                return Ok(slot);
            }
            if op.is_late(self.cluster) {
                let reason = format!("waiting for a log slot on {}", self.session.node);
                return Err(Error::Timeout { reason }.into());
            }
            mark(Mark::WaitedForLogSlot);
            waits += 1;
            back_off(self.cluster, waits).await;
        }
    }

    /// Releases the lock. If that fails the session has ended, which releases it too.
    pub async fn unlock(&mut self) {
        if self.hold == Hold::Both && !(self.may_hand_over() && self.hand_over()) {
            self.unlock_on_server().await;
        }
    }

    /// Sends `writes`, each to its pool offset, after the new `blocks` that they name.
    pub async fn commit<'w>(
        &mut self,
        blocks: &mut [Block],
        writes: impl Iterator<Item = (u64, &'w [u8])>,
        then: Then,
    ) -> Result<(), Failure> {
        let release = then == Then::Unlock && self.hold == Hold::Both;
        let unlock = release && !self.may_hand_over();
        if follows(Rule::UnknownFreesNothing) {
            blocks.iter_mut().for_each(Block::publish);
        }
        {
            let (mut found, mut echo, mut last) = (0, [0; 8], 0);
            let mut verbs = SmallVec::<[Verb<'_>; 5]>::new();
            for block in blocks.iter().filter(|block| block.is_from(self.session)) {
                verbs.push(block.write());
            }
            for (offset, from) in writes {
                verbs.push(Verb::Write { offset, from });
                last = offset;
            }
            // Only a verb that returns data shows that the WRITEs before it have reached memory.
            if unlock {
                verbs.push(self.unlock_verb(&mut found));
            } else if follows(Rule::BatchEndsInData) {
                verbs.push(Verb::Read { offset: last, into: &mut echo });
            }
            self.session.run(&mut verbs).await?;
        }
        if !follows(Rule::UnknownFreesNothing) {
            blocks.iter_mut().for_each(Block::publish);
        }
        if unlock {
            self.release_local();
        } else if release && !self.hand_over() {
            Box::pin(self.unlock_on_server()).await;
        }
        Ok(())
    }

    #[inline(always)]
    pub(super) fn lock_verb<'v>(&self, expect: u64, found: &'v mut u64) -> Verb<'v> {
        Verb::Cas { target: CasTarget::Lock(self.lock), expect, swap: self.session.id().0, found }
    }

    #[inline(always)]
    pub(super) fn unlock_verb<'v>(&self, found: &'v mut u64) -> Verb<'v> {
        Verb::Cas {
            target: CasTarget::Lock(self.lock),
            expect: self.session.id().0,
            swap: 0,
            found,
        }
    }

    async fn unlock_on_server(&mut self) {
        self.hold = Hold::Local;
        drop(self.session.run(&mut [self.unlock_verb(&mut 0)]).await);
        self.release_local();
    }

    #[inline(always)]
    fn may_hand_over(&self) -> bool {
        self.has_waiters() && self.hand_overs < MAX_HAND_OVERS && self.cluster.tuning.hand_over
    }

    fn hand_over(&mut self) -> bool {
        let passed = self.session.locks.pass(self.lock, Turn::HandedOver(self.hand_overs + 1));
        if passed {
            mark(Mark::LockHandedOver);
            self.cluster.tallies.mine().hand_overs.add(1);
            self.hold = Hold::Nothing;
        }
        passed
    }

    #[inline(always)]
    pub(super) fn release_local(&mut self) {
        self.hold = Hold::Nothing;
        if self.cluster.tuning.local_queues {
            self.session.locks.release(self.lock);
        }
    }

    #[cold]
    fn abandon(&mut self) {
        if self.hold == Hold::Local || !self.session.is_open() {
            return self.release_local();
        }
        let (cluster, session, lock) = (self.cluster.clone(), self.session.clone(), self.lock);
        self.cluster.spawn(async move {
            Guard::new(&cluster, &session, lock).unlock_on_server().await;
        });
    }
}

impl Drop for Guard<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        if self.hold != Hold::Nothing {
            self.abandon();
        }
    }
}
