//! What a client sends on a data connection, and what it gets back.
//!
//! Each frame starts with one little-endian word:
//!
//! ```text
//! bit 0    8        24                                  64
//!     | op | length | address                           |
//! ```
//!
//! | op | frame | length | address | then | result |
//! | --- | --- | --- | --- | --- | --- |
//! | 1 | READ | words | word in the pool | | the words |
//! | 2 | WRITE | words | word in the pool | the words | |
//! | 3 | CAS | 0 | word in the pool | expect, swap | the word found |
//! | 4 | CAS | 0 | index of a lock | expect, swap | the word found |
//! | 5 | acknowledge | 0 | 0 | | a zero word |
//!
//! Results have no header, since the client knows what it asked. Batches have none either: the
//! server runs frames strictly in order, which is all that a batch promises. A long verb goes as
//! several frames, and a batch that ends in a WRITE is followed by an acknowledge. The server's
//! only answer to a bad frame is to close the connection.

use farleaf_common::ids::MAX_POOL_BYTES;

use crate::{CasTarget, Verb};

/// The most that one frame may read or write.
pub const MAX_PIECE_BYTES: usize = 32 << 10;

const READ: u8 = 1;
const WRITE: u8 = 2;
const CAS_POOL: u8 = 3;
const CAS_LOCK: u8 = 4;
const ACKNOWLEDGE: u8 = 5;

/// One step for the server to take.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Frame<'a> {
    /// Sends back part of the pool.
    Read {
        /// Where to start.
        offset: u64,
        /// How many bytes.
        len: usize,
    },
    /// Changes part of the pool.
    Write {
        /// Where to start.
        offset: u64,
        /// What to put there.
        from: &'a [u8],
    },
    /// Swaps a word, and sends back what it held.
    Cas {
        /// The word.
        target: CasTarget,
        /// What it must hold.
        expect: u64,
        /// What to put there.
        swap: u64,
    },
    /// Sends back a zero word.
    Acknowledge,
}

/// Why a connection is dropped.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Violation {
    /// No frame starts with this word.
    #[error("{0:#018x} does not start a frame")]
    Malformed(u64),
    /// A frame reaches outside the pool or the lock table.
    #[error("a verb reaches outside the pool")]
    OutOfBounds,
}

impl<'a> Frame<'a> {
    /// The frame that `bytes` starts with and what follows it, or `None` if it is incomplete.
    #[inline]
    pub fn decode(bytes: &'a [u8]) -> Result<Option<(Self, &'a [u8])>, Violation> {
        const MAX_WORDS: usize = MAX_PIECE_BYTES / 8;
        let Some((header, rest)) = take_word(bytes) else { return Ok(None) };
        let (words, address) = (usize::from((header >> 8) as u16), header >> 24);
        let (offset, len) = (address * 8, words * 8);
        let cas = |target| {
            let (expect, rest) = take_word(rest)?;
            let (swap, rest) = take_word(rest)?;
            Some((Self::Cas { target, expect, swap }, rest))
        };
        Ok(match (header as u8, words, u32::try_from(address)) {
            (READ, 1..=MAX_WORDS, _) => Some((Self::Read { offset, len }, rest)),
            (WRITE, 1..=MAX_WORDS, _) => {
                rest.split_at_checked(len).map(|(from, rest)| (Self::Write { offset, from }, rest))
            }
            (CAS_POOL, 0, _) => cas(CasTarget::Pool(offset)),
            (CAS_LOCK, 0, Ok(index)) => cas(CasTarget::Lock(index)),
            (ACKNOWLEDGE, 0, Ok(0)) => Some((Self::Acknowledge, rest)),
            _ => return Err(Violation::Malformed(header)),
        })
    }

    /// Appends the frame, which must be one that [`decode`](Self::decode) could give.
    #[inline]
    pub fn encode(&self, out: &mut Vec<u8>) {
        let mut header = |op: u8, len: usize, address: u64| {
            let word = u64::from(op) | (len as u64 / 8) << 8 | address << 24;
            out.extend_from_slice(&word.to_le_bytes());
        };
        match *self {
            Self::Read { offset, len } => header(READ, len, offset / 8),
            Self::Write { offset, from } => {
                header(WRITE, from.len(), offset / 8);
                out.extend_from_slice(from);
            }
            Self::Cas { target, expect, swap } => {
                match target {
                    CasTarget::Pool(offset) => header(CAS_POOL, 0, offset / 8),
                    CasTarget::Lock(index) => header(CAS_LOCK, 0, index.into()),
                }
                out.extend_from_slice([expect.to_le_bytes(), swap.to_le_bytes()].as_flattened());
            }
            Self::Acknowledge => header(ACKNOWLEDGE, 0, 0),
        }
    }

    /// How many bytes the server sends back for it.
    #[inline]
    pub fn result_bytes(&self) -> usize {
        match *self {
            Self::Read { len, .. } => len,
            Self::Write { .. } => 0,
            Self::Cas { .. } | Self::Acknowledge => 8,
        }
    }
}

#[inline]
fn take_word(bytes: &[u8]) -> Option<(u64, &[u8])> {
    bytes.split_first_chunk().map(|(word, rest)| (u64::from_le_bytes(*word), rest))
}

/// What a client's verbs must stay inside.
#[derive(Clone, Copy, Debug)]
pub(super) struct Bounds {
    pub pool_bytes: u64,
    pub lock_count: u32,
}

impl Bounds {
    #[inline]
    pub fn admit(self, verb: &Verb<'_>) -> bool {
        let (offset, len) = match verb {
            Verb::Read { offset, into } => (*offset, into.len() as u64),
            Verb::Write { offset, from } => (*offset, from.len() as u64),
            Verb::Cas { target: CasTarget::Pool(offset), .. } => (*offset, 8),
            Verb::Cas { target: CasTarget::Lock(index), .. } => return *index < self.lock_count,
        };
        let limit = self.pool_bytes.min(MAX_POOL_BYTES);
        (offset | len).is_multiple_of(8) && offset.checked_add(len).is_some_and(|end| end <= limit)
    }
}

/// Appends the frames of a batch that is in bounds. Returns the size of its results, never zero.
#[inline]
pub(super) fn encode_batch(verbs: &[Verb<'_>], out: &mut Vec<u8>) -> usize {
    let (mut results, mut last) = (0, 0);
    let mut push = |frame: Frame<'_>| {
        frame.encode(out);
        last = frame.result_bytes();
        results += last;
    };
    for verb in verbs {
        let starts = |offset: u64| (0..).map(move |n| offset + n * MAX_PIECE_BYTES as u64);
        match verb {
            Verb::Read { offset, into } => {
                for (piece, offset) in into.chunks(MAX_PIECE_BYTES).zip(starts(*offset)) {
                    push(Frame::Read { offset, len: piece.len() });
                }
            }
            Verb::Write { offset, from } => {
                for (from, offset) in from.chunks(MAX_PIECE_BYTES).zip(starts(*offset)) {
                    push(Frame::Write { offset, from });
                }
            }
            &Verb::Cas { target, expect, swap, .. } => push(Frame::Cas { target, expect, swap }),
        }
    }
    if last == 0 {
        Frame::Acknowledge.encode(out);
        results += Frame::Acknowledge.result_bytes();
    }
    results
}

/// Hands each verb its share of `results`. `None` if these are not the verbs that were posted.
#[inline]
pub(super) fn deliver(mut results: &[u8], verbs: &mut [Verb<'_>]) -> Option<()> {
    for verb in verbs {
        match verb {
            Verb::Read { into, .. } => into.copy_from_slice(results.split_off(..into.len())?),
            Verb::Write { .. } => {}
            Verb::Cas { found, .. } => (**found, results) = take_word(results)?,
        }
    }
    Some(())
}
