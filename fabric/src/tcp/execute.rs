//! Runs frames on a pool. It knows nothing of sockets, so any bytes can be thrown at it.

use std::sync::atomic::{Ordering, fence};

use super::wire::{Frame, Violation};
use crate::memory::{LockTable, Memory, OutOfBounds};

/// How many frames ahead to prefetch: about as many cache misses as a core can have open.
const LOOK_AHEAD: usize = 8;

/// Past this much of a verb, the CPU's own prefetcher has taken over.
const PREFETCH_BYTES: usize = 512;

/// How far [`execute`] got.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Executed {
    /// The bytes of input that were used up.
    pub consumed: usize,
    /// The bytes of results.
    pub produced: usize,
    /// The frames that ran, not counting acknowledges.
    pub verbs: u64,
    /// Whether it stopped at a frame whose result did not fit.
    pub output_full: bool,
}

impl From<OutOfBounds> for Violation {
    fn from(_: OutOfBounds) -> Self {
        Self::OutOfBounds
    }
}

/// Runs the whole frames at the start of `input` in order, while their results fit in `output`.
pub fn execute(
    memory: &Memory,
    locks: LockTable,
    input: &[u8],
    output: &mut [u8],
) -> Result<Executed, Violation> {
    let mut done = Executed::default();
    let (mut rest, mut ahead) = (input, input);
    // Frames in one read come from unrelated operations, so their cache misses can overlap.
    let mut prefetch_one = || {
        let Ok(Some((frame, after))) = Frame::decode(ahead) else { return };
        ahead = after;
        let (offset, len) = match frame {
            Frame::Read { offset, len } => (offset, len),
            Frame::Write { offset, from } => (offset, from.len()),
            Frame::Cas { target, .. } => locks.locate(target).map_or((0, 0), |offset| (offset, 8)),
            Frame::Acknowledge => (0, 0),
        };
        memory.prefetch(offset, len.min(PREFETCH_BYTES));
    };
    (0..LOOK_AHEAD).for_each(|_| prefetch_one());

    // A result is the client's proof that earlier WRITEs are in memory, and those may have run in
    // an earlier call.
    let mut unflushed = true;
    while let Some((frame, after)) = Frame::decode(rest)? {
        let Some(result) = output[done.produced..].get_mut(..frame.result_bytes()) else {
            done.output_full = true;
            break;
        };
        prefetch_one();
        if matches!(frame, Frame::Read { .. } | Frame::Acknowledge) && unflushed {
            fence(Ordering::SeqCst);
        }
        match frame {
            Frame::Read { offset, .. } => memory.read(offset, result)?,
            Frame::Write { offset, from } => memory.write(offset, from)?,
            Frame::Cas { target, expect, swap } => {
                let found = memory.cas(locks.locate(target)?, expect, swap)?;
                result.copy_from_slice(&found.to_le_bytes());
            }
            Frame::Acknowledge => result.fill(0),
        }
        unflushed = matches!(frame, Frame::Write { .. });
        done.verbs += u64::from(frame != Frame::Acknowledge);
        done.produced += result.len();
        rest = after;
    }
    done.consumed = input.len() - rest.len();
    Ok(done)
}
