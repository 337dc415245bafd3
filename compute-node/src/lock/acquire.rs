//! Taking a lock, and reading what it guards in the same round trip.

use std::ops::Range;
use std::sync::Arc;

use farleaf_common::control::SessionState;
use farleaf_common::ids::{FarAddr, SessionId};
use farleaf_common::probe::{Mark, Rule, follows, mark};
use farleaf_fabric::Verb;

use super::guard::Hold;
use super::{Guard, Offer, Turn, lock_of};
use crate::Error;
use crate::cluster::Cluster;
use crate::cluster::op::{Attempt, Fault, Op, back_off};

/// How many attempts follow at once, since a round trip is already a pause.
const EAGER_ATTEMPTS: u32 = 4;
/// This many failures on a lock that keeps changing hands mean that a crowd is after it. Its CAS
/// would then hold up each holder's unlocking one, so attempts are spaced out, but only so far.
const CROWDED_ATTEMPTS: u32 = 10;
const MAX_CROWDED_DOUBLINGS: u32 = 6;
/// How often one holder is seen before the server is asked about it.
const SIGHTINGS_BEFORE_INQUIRY: u32 = 10;

pub(crate) enum Acquired<'a> {
    Locked(Guard<'a>),
    /// Another thread has carried out the offer.
    Served,
    /// Another client has the lock. The bytes have been read all the same.
    Held(Foremost<'a>),
}

/// The head of a lock's local queue. Until it is dropped, no other thread goes to the server.
pub(crate) struct Foremost<'a> {
    pub(super) _local: Guard<'a>,
}

/// What to do about a lock that another client holds.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum IfHeld {
    Wait,
    Return,
}

impl<'a> Guard<'a> {
    /// Locks the node at `addr`, and reads its first bytes into `image`.
    pub async fn lock(
        cluster: &'a Arc<Cluster>,
        op: &mut Op,
        addr: FarAddr,
        image: &mut [u8],
    ) -> Attempt<Self> {
        let span = 0..image.len();
        match Self::acquire(cluster, op, addr, |_| None, |_| span, image, IfHeld::Wait).await? {
            Acquired::Locked(guard) => Ok(guard),
            Acquired::Served | Acquired::Held(_) => unreachable!("it made no offer, and waited"),
        }
    }

    /// Locks the node at `addr`, unless the holder takes the `offer`. It reads the bytes that
    /// `span` picks, given whether other threads are queued, to the same place in `image`.
    pub async fn acquire(
        cluster: &'a Arc<Cluster>,
        op: &mut Op,
        addr: FarAddr,
        offer: impl FnOnce(&Op) -> Option<Offer>,
        span: impl FnOnce(bool) -> Range<usize>,
        image: &mut [u8],
        if_held: IfHeld,
    ) -> Attempt<Acquired<'a>> {
        let session = cluster.session(addr.region())?;
        let mut guard = Self::new(cluster, session, lock_of(session, addr));
        if !guard.try_local() {
            let offer = offer(op);
            if !Box::pin(guard.queue(op, offer)).await? {
                return Ok(Acquired::Served);
            }
        }
        let span = span(guard.has_waiters());
        let (offset, into) = (addr.offset() + span.start as u64, &mut image[span]);
        if guard.hold == Hold::Both {
            session.run(&mut [Verb::Read { offset, into }]).await?;
        } else if let Some(holder) = guard.try_server(0, offset, into).await? {
            if if_held == IfHeld::Return {
                cluster.tallies.mine().lock_retries.add(1);
                return Ok(Acquired::Held(Foremost { _local: guard }));
            }
            Box::pin(guard.contend(op, holder, offset, into)).await?;
        }
        Ok(Acquired::Locked(guard))
    }

    /// Tries once for the lock of a second node, and reads the node into `image`.
    pub async fn try_second(
        &self,
        op: &mut Op,
        addr: FarAddr,
        image: &mut [u8],
    ) -> Attempt<Option<Self>> {
        let session = self.cluster.session(addr.region())?;
        let mut guard = Self::new(self.cluster, session, lock_of(session, addr));
        if Arc::ptr_eq(session, self.session) && guard.lock == self.lock {
            mark(Mark::SecondLockIsFirst);
            self.read(addr, image).await?;
            return Ok(Some(guard));
        }
        if !follows(Rule::SecondLockOnlyByTrying) {
            return Self::lock(self.cluster, op, addr, image).await.map(Some);
        }
        let taken = guard.try_local() && guard.try_server(0, addr.offset(), image).await?.is_none();
        if !taken {
            mark(Mark::SecondLockBusy);
        }
        Ok(taken.then_some(guard))
    }

    #[inline(always)]
    pub(super) fn try_local(&mut self) -> bool {
        let taken = !self.cluster.tuning.local_queues || self.session.locks.try_acquire(self.lock);
        if taken {
            self.hold = Hold::Local;
        }
        taken
    }

    /// Waits in the local queue. Returns false if the offer was carried out instead.
    async fn queue(&mut self, op: &mut Op, offer: Option<Offer>) -> Attempt<bool> {
        let (locks, node) = (&self.session.locks, self.session.node);
        let turn = match locks.enqueue(self.lock, offer) {
            None => Turn::Local,
            Some(waiter) => match op.within(self.cluster, waiter.turn()).await {
                Some(turn) => turn,
                None if locks.withdraw(self.lock, &waiter) => {
                    let reason = format!("behind this client's other threads for a lock on {node}");
                    return Err(Error::Timeout { reason }.into());
                }
                None => waiter.take_turn().ok_or_else(|| Error::OutcomeUnknown {
                    node: node.0,
                    reason: "another thread sent it, and had no answer in time".to_owned(),
                })?,
            },
        };
        match turn {
            Turn::Local => self.hold = Hold::Local,
            Turn::HandedOver(times) => (self.hold, self.hand_overs) = (Hold::Both, times),
            Turn::Served => return Ok(false),
            Turn::Failed(error) => return Err(Fault::Fatal(error)),
            Turn::Declined => return Err(Fault::Again),
        }
        Ok(true)
    }

    /// One CAS on the server's lock, with the READ behind it. Returns the holder if it fails.
    async fn try_server(
        &mut self,
        expect: u64,
        offset: u64,
        into: &mut [u8],
    ) -> Attempt<Option<SessionId>> {
        let (mut found, swap) = (0, self.session.id().0);
        let cas = self.lock_verb(expect, &mut found);
        self.session.run(&mut [cas, Verb::Read { offset, into }]).await?;
        // This session's own number in the lock proves nothing: another thread may have put it there.
        if found == expect || found == swap && !follows(Rule::OwnSessionProvesNothing) {
            self.hold = Hold::Both;
            return Ok(None);
        }
        Ok(Some(SessionId(found)))
    }

    /// Keeps trying for a lock that was found held, and takes it over if its holder is finished.
    async fn contend(
        &mut self,
        op: &mut Op,
        mut holder: SessionId,
        offset: u64,
        into: &mut [u8],
    ) -> Attempt<()> {
        let (cluster, session) = (self.cluster, self.session);
        let (mut attempts, mut sightings, mut pid) = (0u32, 1, None);
        loop {
            attempts = attempts.saturating_add(1);
            cluster.tallies.mine().lock_retries.add(1);
            let mut finished = session.knows_finished(holder);
            if !finished && sightings >= SIGHTINGS_BEFORE_INQUIRY && holder != session.id() {
                match session.inquire(holder).await.map_err(|error| Fault::Lost(error.into()))? {
                    SessionState::Finished => finished = true,
                    SessionState::Unfinished { pid: known } => pid = known,
                }
                finished |= !follows(Rule::NoLockBrokenByClock);
            }
            if !finished {
                if op.is_late(cluster) || op.cancel.is_set() {
                    let process = pid.map(|pid| format!(" (process {pid})")).unwrap_or_default();
                    let node = session.node;
                    let reason =
                        format!("waiting for a lock on {node} that {holder}{process} holds");
                    return Err(Error::Timeout { reason }.into());
                }
                // A lock that changes hands is making progress, so only a steady holder slows us much.
                let crowded = attempts.saturating_sub(CROWDED_ATTEMPTS).min(MAX_CROWDED_DOUBLINGS);
                back_off(cluster, sightings.saturating_sub(EAGER_ATTEMPTS).max(crowded)).await;
            }
            let expect = if finished { holder.0 } else { 0 };
            match self.try_server(expect, offset, into).await? {
                None if finished => break,
                None => return Ok(()),
                Some(seen) if seen == holder => sightings += 1,
                Some(seen) => (holder, sightings, pid) = (seen, 1, None),
            }
        }
        mark(Mark::LockTakenOver);
        cluster.tallies.mine().locks_recovered.add(1);
        tracing::info!(node = session.node.0, holder = holder.0, "took over a dead client's lock");
        Ok(())
    }
}
