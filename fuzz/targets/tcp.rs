//! A TCP data connection: the server's executor against a plain model of it.
#![no_main]

use farleaf_fabric::CasTarget;
use farleaf_fabric::memory::{LockTable, Memory};
use farleaf_fabric::tcp::execute;
use farleaf_fabric::tcp::wire::Frame;

const POOL_BYTES: usize = 4096;
const OUTPUT_BYTES: usize = 8192;
const LOCKS: LockTable = LockTable { offset: 512, count: 16 };

/// Runs `frame` on ordinary bytes, or gives `None` if it is out of bounds.
fn model(frame: Frame, pool: &mut [u8], output: &mut Vec<u8>) -> Option<()> {
    match frame {
        Frame::Read { offset, len } => output.extend(pool.get(offset as usize..)?.get(..len)?),
        Frame::Write { offset, from } => {
            pool.get_mut(offset as usize..)?.get_mut(..from.len())?.copy_from_slice(from);
        }
        Frame::Cas { target, expect, swap } => {
            let offset = match target {
                CasTarget::Pool(offset) => offset,
                CasTarget::Lock(index) if index < LOCKS.count => LOCKS.offset + index as u64 * 8,
                CasTarget::Lock(_) => return None,
            };
            let word = pool.get_mut(offset as usize..)?.first_chunk_mut()?;
            output.extend(*word);
            if *word == expect.to_le_bytes() {
                *word = swap.to_le_bytes();
            }
        }
        Frame::Acknowledge => output.extend([0; 8]),
    }
    Some(())
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let (mut pool, mut expected, mut rest) = ([0; POOL_BYTES], Vec::new(), input);
    let lawful = loop {
        match Frame::decode(rest) {
            Ok(Some((frame, after))) if expected.len() + frame.result_bytes() <= OUTPUT_BYTES => {
                let mut encoded = Vec::new();
                frame.encode(&mut encoded);
                assert_eq!(encoded, rest[..rest.len() - after.len()]);
                if model(frame, &mut pool, &mut expected).is_none() {
                    break false;
                }
                rest = after;
            }
            decoded => break decoded.is_ok(),
        }
    };

    let (memory, mut output) = (Memory::heap(POOL_BYTES as u64), [0; OUTPUT_BYTES]);
    let done = execute(&memory, LOCKS, input, &mut output);
    assert_eq!(done.is_ok(), lawful);
    if let Ok(done) = done {
        assert_eq!(done.consumed, input.len() - rest.len());
        assert_eq!(output[..done.produced], expected);
    }
    let mut left = [0; POOL_BYTES];
    memory.read(0, &mut left).unwrap();
    assert_eq!(left, pool);
});
