//! How much to ask of a NIC: queue pairs, outstanding READs, inline data and on-chip memory.

/// The most queue pairs that one session may have.
pub const MAX_QUEUE_PAIRS: usize = 64;

/// Each of these fills a whole number of the 64-byte blocks that make up a ConnectX send queue.
const INLINE_BYTES: [u32; 4] = [220, 92, 28, 0];

/// With fewer locks than the first size holds, chance collisions would cost more than the chip
/// saves.
const ON_CHIP_BYTES: [u64; 5] = [16 << 10, 32 << 10, 64 << 10, 128 << 10, 256 << 10];

/// How many READs and atomics a queue pair keeps outstanding. NICs round this up to a power of
/// two, and a requester that outruns its responder breaks the connection, so it is rounded down.
pub fn read_depth(requester_sends: u32, responder_serves: u32) -> u8 {
    1 << requester_sends.min(responder_serves).clamp(1, 128).ilog2()
}

/// How many queue pairs a session opens.
pub fn queue_pair_count(asked: Option<usize>, cores: usize, routes: usize) -> usize {
    asked.unwrap_or(cores.clamp(2, 8).next_multiple_of(routes)).clamp(1, MAX_QUEUE_PAIRS)
}

/// Makes a queue pair with the most room for inline data that `create` accepts. No device reports
/// its limit.
pub fn with_most_inline<T, E>(mut create: impl FnMut(u32) -> Result<T, E>) -> Result<T, E> {
    let [most, smaller @ ..] = INLINE_BYTES;
    smaller.into_iter().fold(create(most), |made, bytes| made.or_else(|_| create(bytes)))
}

/// Takes the largest lock table that `allocate` grants, on a chip that reports `reported_bytes`.
pub fn most_on_chip<T>(reported_bytes: u64, allocate: impl FnMut(u64) -> Option<T>) -> Option<T> {
    ON_CHIP_BYTES.into_iter().rev().filter(|bytes| *bytes <= reported_bytes).find_map(allocate)
}
