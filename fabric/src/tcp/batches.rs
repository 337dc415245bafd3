//! The batches of one connection, from posting to collection. It does no I/O.

use std::collections::VecDeque;
use std::task::Waker;
use std::time::{Duration, Instant};

use super::wire::{deliver, encode_batch};
use crate::Verb;

/// A slot keeps a buffer up to this size for its next batch.
const KEPT_RESULT_BYTES: usize = 32 << 10;

#[derive(Default)]
pub(super) struct Batches {
    /// Frames that no thread has begun to send.
    queued: Vec<u8>,
    queued_batches: usize,
    slots: Vec<Slot>,
    free: Vec<u32>,
    /// The slots that await results, oldest first.
    in_flight: VecDeque<u32>,
    answered: u64,
    /// How many batches had been posted by each of some past moments, oldest first.
    marks: VecDeque<(u64, Instant)>,
}

#[derive(Default)]
struct Slot {
    results: Vec<u8>,
    expected_bytes: usize,
    waker: Option<Waker>,
    abandoned: bool,
}

impl Slot {
    fn is_answered(&self) -> bool {
        self.results.len() == self.expected_bytes
    }
}

/// The server sent more than was asked for.
pub(super) struct Unsolicited;

impl Batches {
    pub fn is_busy(&self) -> bool {
        !self.in_flight.is_empty()
    }

    /// Queues a batch that is in bounds, and returns its slot.
    #[inline]
    pub fn post(&mut self, verbs: &[Verb<'_>]) -> u32 {
        let index = self.free.pop().unwrap_or_else(|| {
            self.slots.push(Slot::default());
            self.slots.len() as u32 - 1
        });
        let slot = &mut self.slots[index as usize];
        slot.expected_bytes = encode_batch(verbs, &mut self.queued);
        slot.results.reserve(slot.expected_bytes);
        self.in_flight.push_back(index);
        self.queued_batches += 1;
        index
    }

    /// Swaps the queued frames for an empty buffer.
    pub fn take_queued(&mut self, empty: &mut Vec<u8>) {
        std::mem::swap(empty, &mut self.queued);
        self.queued_batches = 0;
    }

    pub fn awaits_answer(&self) -> bool {
        self.in_flight.len() > self.queued_batches
    }

    /// Shares bytes from the server out among the batches, adding to `woken` for each it completes.
    pub fn receive(&mut self, mut bytes: &[u8], woken: &mut Vec<Waker>) -> Result<(), Unsolicited> {
        while !bytes.is_empty() {
            let &index = self.in_flight.front().ok_or(Unsolicited)?;
            let slot = &mut self.slots[index as usize];
            let (own, rest) =
                bytes.split_at(bytes.len().min(slot.expected_bytes - slot.results.len()));
            slot.results.extend_from_slice(own);
            bytes = rest;
            if slot.is_answered() {
                woken.extend(slot.waker.take());
                if slot.abandoned {
                    self.release(index);
                }
                self.in_flight.pop_front();
                self.answered += 1;
            }
        }
        Ok(())
    }

    /// If the batch is answered, fills in `verbs`, frees the slot, and says whether they matched.
    #[inline]
    pub fn collect(&mut self, index: u32, verbs: &mut [Verb<'_>]) -> Option<bool> {
        let slot = self.slots.get(index as usize).filter(|slot| slot.is_answered())?;
        let matched = deliver(&slot.results, verbs).is_some();
        self.release(index);
        Some(matched)
    }

    /// Notes whom to wake. The waker it replaces is returned, to be dropped with no lock held.
    #[inline]
    #[must_use]
    pub fn wake_later(&mut self, index: u32, waker: &Waker) -> Option<Waker> {
        let known = &mut self.slots.get_mut(index as usize)?.waker;
        if known.as_ref().is_some_and(|known| known.will_wake(waker)) {
            return None;
        }
        known.replace(waker.clone())
    }

    /// Frees the slot once its results are in. Returns its waker, as `wake_later` does.
    #[must_use]
    pub fn abandon(&mut self, index: u32) -> Option<Waker> {
        let slot = self.slots.get_mut(index as usize)?;
        slot.abandoned = true;
        let waker = slot.waker.take();
        if slot.is_answered() {
            self.release(index);
        }
        waker
    }

    #[inline]
    fn release(&mut self, index: u32) {
        let slot = &mut self.slots[index as usize];
        slot.abandoned = false;
        slot.results.clear();
        if slot.results.capacity() > KEPT_RESULT_BYTES {
            slot.results = Vec::new();
        }
        self.free.push(index);
    }

    /// Whether a batch that an earlier call saw in flight has now been so for `timeout`.
    pub fn is_overdue(&mut self, now: Instant, timeout: Duration) -> bool {
        let posted = self.answered + self.in_flight.len() as u64;
        if self.marks.back().is_none_or(|&(count, _)| count < posted) {
            self.marks.push_back((posted, now));
        }
        self.marks.retain(|&(count, _)| count > self.answered);
        self.marks.front().is_some_and(|&(_, since)| now.duration_since(since) >= timeout)
    }

    /// Gives up on every unanswered batch, for good. Answered ones can still be collected.
    pub fn fail(&mut self) -> Vec<Waker> {
        self.queued = Vec::new();
        self.in_flight.clear();
        self.slots.iter_mut().filter_map(|slot| slot.waker.take()).collect()
    }
}
