//! A held lock, and the batches that write under it.

use std::borrow::Borrow;
use std::sync::Arc;

use farleaf_common::block::lock_of;
use farleaf_common::ids::FarAddr;
use farleaf_common::probe::{Mark, Rule, follows, mark};
use farleaf_common::redo::{Redo, VOID};
use farleaf_fabric::{CasTarget, Verb};
use farleaf_macros::also_now;

use crate::Error;
use crate::cluster::batch::{Failure, Noted, Writes};
use crate::cluster::blocks::Block;
use crate::cluster::lock_queues::{Offer, Turn, Waiter};
use crate::cluster::op::{Attempt, Op, back_off};
use crate::cluster::port::{Port, Queued};
use crate::cluster::session::Session;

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

/// The lock of one node. It posts only through the session that took it, so once that session is
/// fenced it can write nothing. Dropping it releases the lock, in the background if need be.
pub(crate) struct Guard<P: Port> {
    pub port: P,
    session: P::Held,
    pub addr: FarAddr,
    /// Its entry in the lock table.
    pub(super) lock: u32,
    pub(super) hold: Hold,
    pub(super) hand_overs: u8,
    /// On the queued port, no barrier passes a guard, since new blocks are taken under one.
    generation: u8,
}

impl<P: Port> Guard<P> {
    #[inline(always)]
    pub(super) fn new(port: P, session: P::Held, addr: FarAddr) -> Self {
        let lock = lock_of(addr.offset(), session.borrow().grant.lock_count);
        let generation = if P::WAITS { port.cluster().begin_hold() } else { 0 };
        Self { port, session, addr, lock, hold: Hold::Nothing, hand_overs: 0, generation }
    }

    #[inline(always)]
    pub fn session(&self) -> &Arc<Session> {
        self.session.borrow()
    }

    /// The pool offset of the node's byte `at`.
    #[inline(always)]
    pub fn offset(&self, at: usize) -> u64 {
        self.addr.offset() + at as u64
    }

    #[inline(always)]
    pub fn has_waiters(&self) -> bool {
        P::WAITS && self.session().locks.has_waiters(self.lock)
    }

    /// Takes the queued puts that `accept` picks, trying the latest first. Each must be answered.
    pub fn take_offers(&self, accept: impl FnMut(&Offer) -> bool) -> Vec<Arc<Waiter<Offer>>> {
        self.session().locks.take_offers(self.lock, accept)
    }

    /// Reads the node's bytes from `at`.
    #[also_now]
    #[inline(always)]
    pub async fn read(&self, at: usize, into: &mut [u8]) -> Attempt<()> {
        let read = Verb::Read { offset: self.offset(at), into };
        Ok(self.port.run(self.session(), &mut [read]).await?)
    }

    /// Succeeds only if the lock has been held all along. A session can be fenced, and its locks
    /// taken, while it is reading through other sessions, and what it then sees is not damage.
    pub async fn confirm(&self) -> Attempt<()> {
        if follows(Rule::DamageOnlyUnderLiveLock) {
            self.read(0, &mut [0; 8]).await
        } else {
            Ok(())
        }
    }

    /// Whether the commit's own batch cannot carry all the new `blocks`.
    #[inline(always)]
    pub fn must_write_ahead(&self, blocks: &[Block]) -> bool {
        blocks.iter().any(|block| !block.rides_with(self.session()))
    }

    /// Writes those of the new `blocks` that the commit's own batch cannot carry. A block is in
    /// memory before anything names it.
    pub async fn write_ahead(&self, blocks: &mut [Block]) -> Attempt<()> {
        let mut elsewhere: Vec<_> =
            blocks.iter_mut().filter(|block| !block.rides_with(self.session())).collect();
        if elsewhere.is_empty() {
            return Ok(());
        }
        mark(Mark::BlockOnOtherServer);
        Block::write_all(self.port, &mut elsewhere).await
    }

    /// Replaces the start of the node with `image`, which may name the new `blocks`. It goes
    /// through the redo log: if the client dies part-way, the server finishes the write before
    /// anyone else gets the lock. The inner result is that of the commit itself.
    pub async fn rewrite(
        &mut self,
        op: &Op,
        blocks: &mut [Block],
        image: &[u8],
        then: Then,
    ) -> Attempt<Result<(), Failure>> {
        self.rewrite_from(op, blocks, (0, image), then).await
    }

    /// As [`rewrite`](Self::rewrite), from the node's byte `at`.
    pub async fn rewrite_from(
        &mut self,
        op: &Op,
        blocks: &mut [Block],
        (at, image): (usize, &[u8]),
        then: Then,
    ) -> Attempt<Result<(), Failure>> {
        self.write_ahead(blocks).await?;
        let (session, target, mut waits) = (self.session.clone(), self.offset(at), 0);
        let session: &Session = session.borrow();
        // A slot is held for one batch only, so this waits for no lock.
        let slot = loop {
            if let Some(slot) = session.log.try_take() {
                break slot;
            }
            P::may_wait()?;
            if op.is_late(self.port.cluster()) {
                let reason = format!("waiting for a log slot on {}", session.node);
                return Err(Error::Timeout { reason }.into());
            }
            mark(Mark::WaitedForLogSlot);
            waits += 1;
            back_off(self.port.cluster(), waits).await;
        };
        let record = Redo { target, image }.encode(session.id(), slot.sequence);
        let edit = |writes: &mut Writes<'_, P>| {
            if follows(Rule::RedoBeforeRewrite) {
                writes.push_vec(slot.offset(), record);
            }
            writes.push(target, image);
            if follows(Rule::VoidRedo) {
                writes.push(slot.offset(), &VOID);
            }
        };
        Ok(self.commit(blocks, then, |_, writes| edit(writes)).await)
    }

    /// Sends one batch: the new `blocks` that were not written ahead, then the WRITEs that `edit`
    /// makes.
    #[also_now]
    #[inline(always)]
    pub async fn commit(
        &mut self,
        blocks: &mut [Block],
        then: Then,
        edit: impl FnOnce(&Self, &mut Writes<'_, P>),
    ) -> Result<(), Failure> {
        if !follows(Rule::GuardUsesOwnSession)
            && let Ok(latest) = self.port.session(self.addr.region())
            && !Arc::ptr_eq(latest.borrow(), self.session())
        {
            (self.session, self.hold) = (latest, Hold::Nothing);
        }
        let committing = match &self.session().mirrors {
            Some(mirrors) if P::WAITS => {
                Some(mirrors.begin_commit().ok_or_else(|| Failure::unsent(self.session()))?)
            }
            _ => None,
        };
        let (mut found, mut echo) = (0, [0; 8]);
        let release = then == Then::Unlock && (!P::WAITS || self.hold == Hold::Both);
        let mut noted;
        let mut writes = Writes::new(self.port, self.session());
        if P::WAITS {
            noted = Noted::default();
            noted.under = (self.lock, self.addr.offset());
            writes.noted = Some(&mut noted);
        }
        for block in &mut *blocks {
            if block.rides_with(self.session()) {
                block.write(&mut writes);
            }
            if follows(Rule::UnknownFreesNothing) {
                block.publish();
            }
        }
        edit(self, &mut writes);
        let unlock = release && !self.may_hand_over();
        let last = match writes.last {
            _ if unlock => Some(self.lock_verb(self.session().id().0, 0, &mut found)),
            Some(offset) if follows(Rule::BatchEndsInData) => {
                Some(Verb::Read { offset, into: &mut echo })
            }
            _ => None,
        };
        writes.end(last).await?;
        drop(committing);
        if !follows(Rule::UnknownFreesNothing) {
            blocks.iter_mut().for_each(Block::publish);
        }
        if unlock {
            self.release_local();
        } else if P::WAITS && release {
            self.unlock().await;
        }
        Ok(())
    }

    /// Releases the lock. If that fails the session has ended, which releases it too.
    #[also_now]
    pub async fn unlock(&mut self) {
        if self.hold == Hold::Both && !self.hand_over() {
            self.hold = Hold::Local;
            let (mut found, mine) = (0, self.session().id().0);
            drop(self.port.run(self.session(), &mut [self.lock_verb(mine, 0, &mut found)]).await);
            self.release_local();
        }
    }

    #[inline(always)]
    pub(super) fn lock_verb<'v>(&self, expect: u64, swap: u64, found: &'v mut u64) -> Verb<'v> {
        Verb::Cas { target: CasTarget::Lock(self.lock), expect, swap, found }
    }

    #[inline(always)]
    fn may_hand_over(&self) -> bool {
        self.has_waiters()
            && self.hand_overs < MAX_HAND_OVERS
            && self.port.cluster().tuning.hand_over
    }

    fn hand_over(&mut self) -> bool {
        let turn = Turn::HandedOver(self.hand_overs + 1);
        let passed = self.may_hand_over() && self.session().locks.pass(self.lock, turn);
        if passed {
            mark(Mark::LockHandedOver);
            self.port.tally().hand_overs.add(1);
            self.hold = Hold::Nothing;
        }
        passed
    }

    #[inline(always)]
    fn release_local(&mut self) {
        self.hold = Hold::Nothing;
        if P::WAITS && self.port.cluster().tuning.local_queues {
            self.session().locks.release(self.lock);
        }
    }

    #[cold]
    fn abandon(&mut self) {
        if self.hold == Hold::Local || !self.session().is_open() {
            self.release_local();
        } else if P::WAITS {
            let (cluster, session, addr) =
                (self.port.cluster().clone(), self.session().clone(), self.addr);
            self.port.cluster().spawn(async move {
                let mut guard = Guard::new(Queued(&cluster), session, addr);
                (guard.hold, guard.hand_overs) = (Hold::Both, MAX_HAND_OVERS);
                guard.unlock().await;
            });
        } else {
            self.unlock_now();
        }
    }
}

impl<P: Port> Drop for Guard<P> {
    #[inline(always)]
    fn drop(&mut self) {
        if self.hold != Hold::Nothing {
            self.abandon();
        }
        if P::WAITS {
            self.port.cluster().end_hold(self.generation);
        }
    }
}
