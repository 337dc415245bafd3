//! One batch in flight: its verbs cut into pieces, and the orders in which they may land.

use std::ops::Range;
use std::sync::Arc;

use fastrand::Rng;

use super::pace::{Chaos, chance};
use crate::memory::{LockTable, Memory};
use crate::{CasTarget, FabricError, Verb};

/// The memory that a server lends.
#[derive(Clone)]
pub struct Target {
    /// The pool.
    pub memory: Arc<Memory>,
    /// Where the lock table is.
    pub locks: LockTable,
}

impl Target {
    /// Where `verb` starts and how long it is, if it is aligned and in bounds.
    fn span_of(&self, verb: &Verb<'_>) -> Option<(u64, usize)> {
        let (offset, len) = match verb {
            Verb::Read { offset, into } => (*offset, into.len()),
            Verb::Write { offset, from } => (*offset, from.len()),
            Verb::Cas { target, .. } => (self.locks.locate(*target).ok()?, 8),
        };
        self.memory.check(offset, len).ok().map(|()| (offset, len))
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Op {
    Read,
    Write,
    Cas { target: CasTarget, expect: u64, swap: u64 },
}

/// A verb, with its data in the batch's buffer.
pub(super) struct Work {
    pub op: Op,
    offset: u64,
    pub bytes: Range<usize>,
    pieces_left: u32,
}

/// Words of one verb that land together.
struct Piece {
    verb: usize,
    words: Range<usize>,
}

#[derive(Default)]
pub(super) struct Batch {
    pub work: Vec<Work>,
    buffer: Vec<u8>,
    /// What has yet to land, in the order to try it from the back.
    pieces: Vec<Piece>,
    /// How many verbs there are up to the last that has changed memory.
    begun: usize,
}

impl Batch {
    /// Copies `verbs` in, each as one piece, to land in order.
    pub fn load(&mut self, target: &Target, verbs: &[Verb<'_>]) -> Result<(), FabricError> {
        self.work.clear();
        self.buffer.clear();
        self.pieces.clear();
        self.begun = 0;
        for verb in verbs {
            let (offset, len) = target.span_of(verb).ok_or(FabricError::OutOfBounds)?;
            let bytes = self.buffer.len()..self.buffer.len() + len;
            let op = match *verb {
                Verb::Read { .. } => Op::Read,
                Verb::Cas { target, expect, swap, .. } => Op::Cas { target, expect, swap },
                Verb::Write { from, .. } => {
                    self.buffer.extend_from_slice(from);
                    Op::Write
                }
            };
            self.buffer.resize(bytes.end, 0);
            self.work.push(Work { op, offset, bytes, pieces_left: 1 });
        }
        let whole = |(verb, work): (usize, &Work)| Piece { verb, words: 0..work.bytes.len() / 8 };
        self.pieces.extend(self.work.iter().enumerate().rev().map(whole));
        Ok(())
    }

    /// Cuts each verb at a few words, or now and then at all of them, and shuffles the pieces.
    pub fn tear(&mut self, rng: &mut Rng, &Chaos { shred, seam, .. }: &Chaos) {
        /// Longer verbs are never shredded: it would only be slow.
        const MAX_SHRED_WORDS: usize = 64;
        self.pieces.clear();
        for (verb, work) in self.work.iter_mut().enumerate() {
            let words = work.bytes.len() / 8;
            let shredded = words <= MAX_SHRED_WORDS && chance(rng, shred);
            let mut cuts = if shredded { words } else { rng.usize(..3) };
            let mut start = 0;
            if cuts == 1 && seam < words && rng.bool() {
                self.pieces.push(Piece { verb, words: 0..seam });
                work.pieces_left += 1;
                (start, cuts) = (seam, 0);
            }
            while cuts > 0 && start + 1 < words {
                let end = if shredded { start + 1 } else { rng.usize(start + 1..words) };
                self.pieces.push(Piece { verb, words: start..end });
                work.pieces_left += 1;
                (start, cuts) = (end, cuts - 1);
            }
            self.pieces.push(Piece { verb, words: start..words });
        }
        rng.shuffle(&mut self.pieces);
    }

    pub fn has_landed(&self) -> bool {
        self.pieces.is_empty()
    }

    /// Whether the batch may be reported complete: WRITEs that nothing follows need not have landed.
    pub fn is_answered(&self) -> bool {
        self.work.iter().all(|work| work.op == Op::Write || work.pieces_left == 0)
    }

    pub fn longest_write_bytes(&self) -> usize {
        let writes = self.work.iter().filter(|work| work.op == Op::Write);
        writes.map(|work| work.bytes.len()).max().unwrap_or(0)
    }

    pub fn only_reads(&self) -> bool {
        self.work.iter().all(|work| work.op == Op::Read)
    }

    pub fn ends_in_write(&self) -> bool {
        self.work.last().is_some_and(|work| work.op == Op::Write)
    }

    /// Lands one piece, and says whether it changed memory.
    pub fn step(&mut self, target: &Target) -> bool {
        // The whole of the ordering contract: all waits for an earlier WRITE, and a READ for a CAS.
        let first_unfinished = |is_kind: fn(Op) -> bool| {
            let first = self.work.iter().position(|work| work.pieces_left > 0 && is_kind(work.op));
            first.unwrap_or(usize::MAX)
        };
        let write = first_unfinished(|op| op == Op::Write);
        let cas = first_unfinished(|op| matches!(op, Op::Cas { .. }));
        let next = self.pieces.iter().rposition(|&Piece { verb, .. }| {
            verb <= write && (verb < cas || self.work[verb].op != Op::Read)
        });
        next.is_some_and(|next| {
            let piece = self.pieces.remove(next);
            self.land(target, &piece)
        })
    }

    pub fn finish(&mut self, target: &Target) {
        while !self.has_landed() {
            self.step(target);
        }
    }

    /// Stops the batch for good, leaving a prefix of it run: a CAS that was overtaken still lands.
    pub fn cut(&mut self, target: &Target) {
        while let Some(piece) = self.pieces.pop() {
            if piece.verb + 1 < self.begun {
                self.land(target, &piece);
            }
        }
    }

    /// Copies the results out.
    pub fn deliver(&self, verbs: &mut [Verb<'_>]) {
        for (verb, work) in verbs.iter_mut().zip(&self.work) {
            let bytes = &self.buffer[work.bytes.clone()];
            match verb {
                Verb::Read { into, .. } => into.copy_from_slice(bytes),
                Verb::Write { .. } => {}
                Verb::Cas { found, .. } => {
                    **found = u64::from_le_bytes(bytes.try_into().expect("a CAS has one word"));
                }
            }
        }
    }

    fn land(&mut self, target: &Target, piece: &Piece) -> bool {
        let work = &mut self.work[piece.verb];
        work.pieces_left -= 1;
        let offset = work.offset + 8 * piece.words.start as u64;
        let bytes =
            &mut self.buffer[work.bytes.clone()][8 * piece.words.start..8 * piece.words.end];
        let memory = &target.memory;
        let changed = match work.op {
            Op::Read => memory.read(offset, bytes).map(|()| false),
            Op::Write => memory.write(offset, bytes).map(|()| true),
            Op::Cas { expect, swap, .. } => memory.cas(offset, expect, swap).map(|found| {
                bytes.copy_from_slice(&found.to_le_bytes());
                found == expect
            }),
        };
        let changed = changed.expect("bounds were checked when the batch was loaded");
        if changed {
            self.begun = self.begun.max(piece.verb + 1);
        }
        changed
    }
}
