//! A pool as a primary: its journal, the images that repair followers, and what a joiner is sent.

use std::collections::BTreeSet;
use std::ops::Range;

use farleaf_common::block::MAX_NODE_BYTES;
use farleaf_common::control::Reply;
use farleaf_common::control::peer::{Change, Words};
use farleaf_common::ids::SessionId;
use farleaf_common::probe::{Rule, follows};

use super::bitmap::GRANULE_BYTES;
use super::layout::{
    HIGH_WATER_AT, LEAKED_AT, NEXT_INCARNATION_AT, NEXT_SESSION_AT, RETIRED_AT, ROOTS_AT, ROUNDS_AT,
};
use super::store::MAX_RUN_BYTES;
use super::{Pool, PoolError, sessions};

/// The granules that one word of the bitmap stands for.
const WORD_GRANULES: u64 = 64;

impl Pool {
    /// Starts keeping a journal. Every client must have been fenced.
    pub fn lead(&mut self) -> Result<(), PoolError> {
        if self.store.journal.is_none() {
            for session in Vec::from_iter(self.follower.guests.keys().copied()) {
                self.settle_guest(session);
            }
            let max_sessions = self.header.geometry.max_sessions;
            (self.sessions, self.vacant) =
                sessions::recover(&self.store, self.layout, max_sessions)?;
            // What it knew as an earlier primary is out of date.
            self.accounts = Default::default();
            self.end_round();
            self.store.journal = Some(Default::default());
        }
        Ok(())
    }

    /// Stops keeping a journal, if no session is unfinished and followers have been sent it all.
    /// Only then does it differ from them in nothing, and so can follow one of them.
    pub fn step_down(&mut self) -> bool {
        let is_clean = self.sessions.is_empty() && !self.has_changes();
        if is_clean {
            self.store.journal = None;
            self.clear_locks();
        }
        is_clean
    }

    /// Frees every lock, or forgets every note. Followers do not hear of it.
    pub fn clear_locks(&mut self) {
        let journal = self.store.journal.take();
        self.store.clear(self.layout.locks..self.layout.sessions);
        self.store.journal = journal;
    }

    /// Whether the journal holds anything.
    pub fn has_changes(&self) -> bool {
        self.store.journal.as_ref().is_some_and(|journal| !journal.borrow().is_empty())
    }

    /// Empties the journal.
    pub fn take_changes(&mut self) -> Vec<Change> {
        self.store.journal.as_ref().map(|journal| journal.take()).unwrap_or_default()
    }

    pub(super) fn claim_root(&mut self, index: u8, value: u64) -> Result<Reply, String> {
        if index >= 8 || self.store.journal.is_none() {
            return Err("only a primary sets root words, of which there are eight".into());
        }
        let at = ROOTS_AT + 8 * u64::from(index);
        if self.store.get(at) == 0 && value != 0 {
            self.store.set(at, value);
        }
        Ok(Reply::Root(self.store.get(at)))
    }

    /// The locks that any of these `sessions` holds.
    pub fn locks_of(&self, sessions: &[SessionId]) -> Vec<u32> {
        let holder = |lock| SessionId(self.store.get(self.layout.locks + 8 * u64::from(lock)));
        (0..self.locks().count).filter(|&lock| sessions.contains(&holder(lock))).collect()
    }

    /// Finishes `sessions`, which are fenced on every member, and first has followers given this
    /// pool's image of each node in `notes`. Returns how many redo records were replayed.
    pub fn finish_everywhere(&mut self, sessions: &[SessionId], notes: &BTreeSet<u64>) -> u32 {
        let placed = |session: &SessionId| Some((*session, *self.sessions.get(session)?));
        let unfinished = Vec::from_iter(sessions.iter().filter_map(placed));
        let Some(&(session, place)) = unfinished.first() else { return 0 };
        let replayed = unfinished.iter().map(|&(session, place)| self.replay(session, place)).sum();
        for &offset in notes.iter().filter(|_| follows(Rule::RepairBeforeFinish)) {
            if let Some(block) = self.allocator.find(&self.store, offset)
                && block.offset == offset
                && block.bytes() <= MAX_NODE_BYTES as u64
            {
                let words = self.words(offset..offset + block.bytes());
                self.store.record(Change::Image { session, place, offset, words });
            }
        }
        unfinished.into_iter().for_each(|(session, _)| _ = self.finish(session));
        replayed
    }

    fn words(&self, bytes: Range<u64>) -> Words {
        let mut words = vec![0; (bytes.end - bytes.start) as usize];
        self.store.read(bytes.start, &mut words);
        Words(words)
    }

    /// Puts what `bytes` hold into the journal, which changes nothing on a mirror.
    fn restate(&self, bytes: Range<u64>) {
        for offset in bytes.clone().step_by(MAX_RUN_BYTES) {
            let words = self.words(offset..bytes.end.min(offset + MAX_RUN_BYTES as u64));
            self.store.record(Change::Stored { offset, words });
        }
    }

    /// How many bytes at the start of the heap hold all that has ever been lent.
    pub fn touched_bytes(&self) -> u64 {
        (self.allocator.bitmap.high_water() * WORD_GRANULES).min(self.layout.granules)
            * GRANULE_BYTES
    }

    /// Has a joiner poison about `len` bytes of the heap, `from` where the last call ended, and
    /// learn which of them are lent. Returns where this call ends.
    pub fn survey(&mut self, from: u64, len: u64) -> u64 {
        let end =
            (from + len).next_multiple_of(WORD_GRANULES * GRANULE_BYTES).min(self.touched_bytes());
        if from >= end {
            return from;
        }
        let (granules, bitmap) =
            (from / GRANULE_BYTES..end / GRANULE_BYTES, &self.allocator.bitmap);
        self.store.record(Change::Surveyed(granules.clone()));
        let words = granules.start / WORD_GRANULES..granules.end.div_ceil(WORD_GRANULES);
        self.restate(bitmap.word_at(words.start)..bitmap.word_at(words.end));
        let withheld = self.allocator.compaction.withheld.overlapping(&granules);
        for hole in self.allocator.holes.overlapping(&granules).chain(withheld) {
            let within = hole.start.max(granules.start)..hole.end.min(granules.end);
            self.store.record(Change::Freed(within));
        }
        end
    }

    /// Ends a survey that has reached `from`, while no session is open. Returns how many bytes of
    /// the heap the joiner must now be given.
    pub fn end_survey(&mut self, from: u64) -> u64 {
        let (touched, mut end) = (self.touched_bytes(), from);
        while end < touched && follows(Rule::PoisonLateBlocks) {
            end = self.survey(end, MAX_RUN_BYTES as u64);
        }
        self.store.record(Change::Freed(touched / GRANULE_BYTES..self.layout.granules));
        for at in
            [NEXT_SESSION_AT, NEXT_INCARNATION_AT, HIGH_WATER_AT, ROUNDS_AT, LEAKED_AT, RETIRED_AT]
        {
            self.restate(at..at + 8);
        }
        self.restate(ROOTS_AT..ROOTS_AT + 64);
        self.store.record(Change::Mirrored);
        end
    }

    /// The pool offset of some `bytes` of the heap, and what they hold.
    pub fn heap_words(&self, bytes: Range<u64>) -> (u64, Words) {
        let start = self.layout.heap + bytes.start;
        (start, self.words(start..self.layout.heap + bytes.end))
    }
}
