//! Taking a lock, and reading what it guards in the same round trip.

use std::sync::Arc;
use std::time::Duration;

use farleaf_common::control::SessionState;
use farleaf_common::ids::{FarAddr, SessionId};
use farleaf_common::probe::{Mark, Rule, follows, mark};
use farleaf_fabric::{Verb, log};
use farleaf_macros::also_now;

use super::guard::{Guard, Hold};
use crate::Error;
use crate::cluster::batch::Batch;
use crate::cluster::lock_queues::{Offer, Turn};
use crate::cluster::op::{Attempt, Effort, Fault, Op, back_off, pause};
use crate::cluster::port::{Now, Port, Queued};

/// How many attempts follow at once, since a round trip is already a pause.
const EAGER_ATTEMPTS: u32 = 4;
/// This many failures mean that a crowd is after the lock. Its attempts hold up each holder's own
/// batches, so they are spaced out, but only so far.
const CROWDED_ATTEMPTS: u32 = 10;
const MAX_CROWDED_DOUBLINGS: u32 = 6;
/// After an attempt that took this long, the pauses start at up to 16 times its length, and double.
/// Those who wait then leave the server to those who can go on.
const SLOW_ATTEMPT: Duration = Duration::from_millis(1);
/// How often one holder is seen before the server is asked about it.
const SIGHTINGS_BEFORE_INQUIRY: u32 = 10;

/// A lock that is being taken. Once it has its turn, no other thread goes to the server.
pub(crate) struct Claim<P: Port> {
    guard: Guard<P>,
    /// The longest that a failed attempt has taken.
    slowest: Duration,
}

impl<P: Port> Guard<P> {
    /// Locks the node at `addr`, and reads its first bytes into `image`.
    pub async fn lock(port: P, op: &Op, addr: FarAddr, image: &mut [u8]) -> Attempt<Self> {
        let mut claim = Claim::new(port, addr)?;
        if !claim.try_turn() {
            Box::pin(claim.wait_turn(op, None)).await?;
        }
        if let Some(holder) = claim.try_lock(op, 0, 0, image).await? {
            Box::pin(claim.contend(op, holder, 0, image, |_| true)).await?;
        }
        Ok(claim.won())
    }

    /// Tries once for the lock of a second node, and reads the node into `image`.
    pub async fn try_second(
        &self,
        op: &Op,
        addr: FarAddr,
        image: &mut [u8],
    ) -> Attempt<Option<Self>> {
        let mut claim = Claim::new(self.port, addr)?;
        if Arc::ptr_eq(claim.guard.session(), self.session()) && claim.guard.lock == self.lock {
            mark(Mark::SecondLockIsFirst);
            claim.guard.read(0, image).await?;
            return Ok(Some(claim.guard));
        }
        if !follows(Rule::SecondLockOnlyByTrying) {
            return Self::lock(self.port, op, addr, image).await.map(Some);
        }
        if claim.try_turn() && claim.try_lock(op, 0, 0, image).await?.is_none() {
            return Ok(Some(claim.won()));
        }
        mark(Mark::SecondLockBusy);
        Ok(None)
    }
}

impl<P: Port> Claim<P> {
    #[inline(always)]
    pub fn new(port: P, addr: FarAddr) -> Attempt<Self> {
        Ok(Self {
            guard: Guard::new(port, port.session(addr.region())?, addr),
            slowest: Duration::ZERO,
        })
    }

    /// The guard, once [`try_lock`](Self::try_lock) or [`contend`](Self::contend) has succeeded.
    #[inline(always)]
    pub fn won(self) -> Guard<P> {
        debug_assert!(self.guard.hold == Hold::Both);
        self.guard
    }

    #[inline(always)]
    pub fn has_waiters(&self) -> bool {
        self.guard.has_waiters()
    }

    /// Whether its attempts may be queueing at a server that a crowd has swamped.
    pub fn is_slow(&self) -> bool {
        self.slowest >= SLOW_ATTEMPT
    }

    /// Answers the queued puts that `is_done` picks, and says how many there were.
    pub fn serve_offers(&self, is_done: impl FnMut(&Offer) -> bool) -> usize {
        self.guard.take_offers(is_done).iter().map(|waiter| waiter.answer(Turn::Served)).count()
    }

    /// Takes the head of the local queue, if it is empty.
    #[inline(always)]
    pub fn try_turn(&mut self) -> bool {
        let guard = &mut self.guard;
        let (locks, queues) = (&guard.session().locks, guard.port.cluster().tuning.local_queues);
        let taken = if P::WAITS {
            !queues || locks.try_acquire(guard.lock)
        } else {
            locks.is_free(guard.lock)
        };
        if taken {
            guard.hold = Hold::Local;
        }
        taken
    }

    /// Waits in the local queue. Returns false if the holder carried out the offer instead.
    pub async fn wait_turn(&mut self, op: &Op, offer: Option<Offer>) -> Attempt<bool> {
        P::may_wait()?;
        let guard = &mut self.guard;
        let (cluster, session) = (guard.port.cluster(), guard.session());
        let turn = match session.locks.enqueue(guard.lock, offer) {
            None => Turn::Local,
            Some(waiter) => match op.within(cluster, waiter.turn()).await {
                Ok(Some(turn)) => turn,
                stopped if session.locks.withdraw(guard.lock, &waiter) => {
                    stopped?;
                    let node = session.node;
                    let reason = format!("behind this client's other threads for a lock on {node}");
                    return Err(Error::Timeout { reason }.into());
                }
                // Its turn has come, or its offer is on its way to the server.
                _ => op.aside(Effort::Owed).within(cluster, waiter.turn()).await?.ok_or_else(
                    || {
                        let reason = "another thread sent it, and had no answer in time".to_owned();
                        Error::OutcomeUnknown { node: session.node.0, reason }
                    },
                )?,
            },
        };
        match turn {
            Turn::Local => guard.hold = Hold::Local,
            Turn::HandedOver(times) => (guard.hold, guard.hand_overs) = (Hold::Both, times),
            Turn::Served => return Ok(false),
            Turn::Failed(error) => return Err(Fault::Fatal(error)),
            Turn::Declined => return Err(Fault::Again),
        }
        Ok(true)
    }

    /// Tries for the server's lock, unless it was handed over, and reads the node's bytes from `at`
    /// whether or not it gets it. Returns the holder if the lock did not hold `expect`.
    #[also_now]
    #[inline(always)]
    pub async fn try_lock(
        &mut self,
        op: &Op,
        expect: u64,
        at: usize,
        into: &mut [u8],
    ) -> Attempt<Option<SessionId>> {
        let guard = &mut self.guard;
        if P::WAITS && guard.hold == Hold::Both {
            return guard.read(at, into).await.map(|()| None);
        }
        let (mut found, mine, len) = (0, guard.session().id().0, into.len());
        let read = Verb::Read { offset: guard.offset(at), into };
        let mut verbs = [guard.lock_verb(expect, mine, &mut found), read];
        let began = P::WAITS.then(|| guard.port.cluster().host.now());
        if P::WAITS {
            let posted = guard.try_while_wanted(op, expect, &mut verbs, len);
            posted.await?;
        } else {
            guard.port.run(guard.session(), &mut verbs).await?;
        }
        // This session's own number in the lock proves nothing: another thread may have put it there.
        if found == expect || found == mine && !follows(Rule::OwnSessionProvesNothing) {
            guard.hold = Hold::Both;
            return Ok(None);
        }
        guard.port.tally().lock_retries.add(1);
        if let Some(began) = began {
            self.slowest = self.slowest.max(guard.port.cluster().host.now().saturating_sub(began));
        }
        Ok(Some(SessionId(found)))
    }

    /// Keeps trying for a lock that was found held, for as long as the bytes read show that it
    /// `is_worth` having. Takes it over if its holder is finished.
    pub async fn contend(
        &mut self,
        op: &Op,
        mut holder: SessionId,
        at: usize,
        into: &mut [u8],
        is_worth: impl Fn(&[u8]) -> bool,
    ) -> Attempt<()> {
        P::may_wait()?;
        let (port, session) = (self.guard.port, self.guard.session().clone());
        let (cluster, node) = (port.cluster(), session.node);
        let (mut attempts, mut sightings, mut pid) = (0u32, 1, None);
        loop {
            attempts = attempts.saturating_add(1);
            let mut finished = session.knows_finished(holder);
            let is_steady = sightings >= if self.is_slow() { 2 } else { SIGHTINGS_BEFORE_INQUIRY };
            if !finished && is_steady && holder != session.id() {
                let state = op.while_wanted(cluster, session.inquire(holder)).await?;
                match state.map_err(|error| Fault::Lost(error.into()))? {
                    SessionState::Finished => finished = true,
                    SessionState::Unfinished { pid: known } => pid = known,
                }
                finished |= !follows(Rule::NoLockBrokenByClock);
            }
            if !finished {
                op.check_wanted(cluster)?;
                // Work on the side is left to whoever in the crowd has the lock next.
                let gives_way = match op.effort {
                    Effort::Repair | Effort::Best if cluster.is_closing() => is_steady,
                    Effort::Repair => attempts > sightings || self.is_slow(),
                    Effort::Best => attempts > sightings + 1 && self.is_slow(),
                    Effort::Asked | Effort::Owed => false,
                };
                if gives_way || op.is_late(cluster) {
                    let process = pid.map(|pid| format!(" (process {pid})")).unwrap_or_default();
                    let reason =
                        format!("waiting for a lock on {node} that {holder}{process} holds");
                    return Err(Error::Timeout { reason }.into());
                }
                if !is_worth(into) {
                    return Err(Fault::Again);
                }
                if self.is_slow() && !is_steady {
                    let longest =
                        (self.slowest * (8 << attempts.min(8))).min(cluster.tuning.timeout / 16);
                    op.while_wanted(cluster, pause(cluster, longest)).await?;
                }
                // A lock that changes hands is making progress, so only a steady holder slows us much.
                let crowded = attempts.saturating_sub(CROWDED_ATTEMPTS).min(MAX_CROWDED_DOUBLINGS);
                back_off(cluster, sightings.saturating_sub(EAGER_ATTEMPTS).max(crowded)).await;
            }
            match self.try_lock(op, if finished { holder.0 } else { 0 }, at, into).await? {
                None if finished => break,
                None => return Ok(()),
                Some(seen) if seen == holder => sightings += 1,
                Some(seen) => (holder, sightings, pid) = (seen, 1, None),
            }
        }
        mark(Mark::LockTakenOver);
        port.tally().locks_recovered.add(1);
        log!(info, node = node.0, holder = holder.0, "took over a dead client's lock");
        Ok(())
    }
}

impl<P: Port> Guard<P> {
    /// Runs a try for the lock, which reads `len` bytes. If the operation stops being wanted first,
    /// a small task sees the try through and undoes it, so its value is not kept for a slow server.
    async fn try_while_wanted(
        &mut self,
        op: &Op,
        expect: u64,
        verbs: &mut [Verb<'_>],
        len: usize,
    ) -> Attempt<()> {
        let mut batch = self.port.run(self.session(), verbs);
        let ran = op.while_wanted(self.port.cluster(), &mut batch).await;
        if ran.is_err() && matches!(batch, Batch::Waiting(_)) {
            return Ok(batch.await?);
        }
        let Some(ticket) = batch.into_ticket() else { return Ok(ran??) };
        let (cluster, session, addr) =
            (self.port.cluster().clone(), self.session().clone(), self.addr);
        self.hold = Hold::Nothing;
        self.port.cluster().spawn(async move {
            let mut guard = Guard::new(Queued(&cluster), session.clone(), addr);
            let (mut found, mut bytes) = (0, vec![0; len]);
            guard.hold = Hold::Local;
            let mut verbs = [
                guard.lock_verb(expect, 0, &mut found),
                Verb::Read { offset: 0, into: &mut bytes },
            ];
            let mut run = farleaf_fabric::run(&*session.fabric, &mut verbs);
            run.resume(ticket);
            if Batch::Posted(&session, run).await.is_ok() && found == expect {
                guard.hold = Hold::Both;
                guard.unlock().await;
            }
        });
        Ok(ran??)
    }
}
