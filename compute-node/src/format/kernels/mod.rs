//! The inner loops that have vector forms, chosen at run time. Every form gives the same result.
//!
//! Safety: a [`Cpu`] is made only here, and only for instructions that the CPU is seen to have. A
//! vector form is called only through one, and reads memory only through references to arrays of
//! the size that it loads.

#![allow(unsafe_code)]

#[cfg(target_arch = "x86_64")]
mod avx2;
#[cfg(target_arch = "x86_64")]
mod avx512;
mod portable;
#[cfg(test)]
mod tests;

pub(crate) use super::sizes::NARROW_BUCKET_BYTES;
use super::sizes::{BUCKET_HEADER_BYTES, HEAP_BYTES, MAX_BUCKETS, MAX_SLOT_BYTES, MAX_SLOTS};
use super::sizes::{META_AT, MIN_SLOT_BYTES, PACKED_BUCKET_BYTES, STAMP_AT};
use super::word;

/// The slots are hashed in lanes of 16 bytes, after two lanes that stand for the bucket's header.
const MAX_LANES: usize = 2 + MAX_SLOTS * MAX_SLOT_BYTES / 16;

type NarrowBucket = [u8; NARROW_BUCKET_BYTES];
type PackedBucket = [u8; PACKED_BUCKET_BYTES];
/// A bit for each byte of a heap.
type HeapMask = [u64; HEAP_BYTES / 64];

/// The most entries that [`Cpu::ranks`] takes, rounded up to whole vectors.
pub(crate) const MAX_RANKED: usize = 56;

/// SplitMix64's finaliser: a bijection in which every bit depends on every other.
#[inline(always)]
pub(crate) const fn mix(mut x: u64) -> u64 {
    x = (x ^ x >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    x = (x ^ x >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
    x ^ x >> 31
}

#[repr(align(64))]
struct LaneKeys([[u64; 2]; MAX_LANES]);

/// Two words for each lane: SplitMix64's output from seed 0.
static LANE_KEYS: LaneKeys = {
    let mut keys = [[0; 2]; MAX_LANES];
    let mut i = 0;
    while i < 2 * MAX_LANES {
        keys[i / 2][i % 2] = mix((i as u64 + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15));
        i += 1;
    }
    LaneKeys(keys)
};

/// What a bucket's checksum covers besides its bytes. It is two words, to be passed in registers.
#[derive(Clone, Copy)]
pub(crate) struct Covered {
    pub seed: u64,
    /// The commit word's flags, and above them the bucket's number.
    pub flags: u32,
}

impl Covered {
    #[inline(always)]
    fn live(self) -> u16 {
        self.flags as u16 & ((1 << MAX_SLOTS) - 1)
    }

    /// The two words of the header's second lane.
    #[inline(always)]
    fn fields(self, bucket: &[u8]) -> [u64; 2] {
        [self.flags.into(), word(bucket, STAMP_AT) & u64::from(u32::MAX)]
    }
}

#[inline(always)]
fn meta(bucket: &[u8]) -> &[u8; 16] {
    bucket[META_AT..].first_chunk().expect("a bucket has a header")
}

/// The widest vector instructions that this CPU has been seen to have.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Cpu(Level);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Level {
    Portable,
    #[cfg(target_arch = "x86_64")]
    Avx2,
    #[cfg(target_arch = "x86_64")]
    Avx512,
}

impl Cpu {
    pub fn detect() -> Self {
        Self::all().last().unwrap_or(Self(Level::Portable))
    }

    /// Every level that this CPU has, narrowest first.
    pub fn all() -> impl Iterator<Item = Self> {
        let levels = [
            (Level::Portable, true),
            #[cfg(target_arch = "x86_64")]
            (Level::Avx2, avx2::is_available()),
            #[cfg(target_arch = "x86_64")]
            (Level::Avx512, avx512::is_available()),
        ];
        levels.into_iter().filter(|&(_, available)| available).map(|(level, _)| Self(level))
    }

    #[inline(always)]
    pub fn has_vectors(self) -> bool {
        self.0 != Level::Portable
    }

    /// Runs `body`. If that is inlined, it is compiled once for each level, with that level's
    /// instructions, and with the kernels that it calls inlined too. A debug build has one copy
    /// that calls them, since the three would take a third of its time to compile.
    #[inline(always)]
    pub fn enable<T>(self, body: impl FnOnce(Self) -> T) -> T {
        if cfg!(debug_assertions) {
            return body(self);
        }
        match self.0 {
            Level::Portable => body(Self(Level::Portable)),
            // SAFETY: the CPU has this level.
            #[cfg(target_arch = "x86_64")]
            Level::Avx2 => unsafe { avx2::enable(body) },
            // SAFETY: the CPU has this level.
            #[cfg(target_arch = "x86_64")]
            Level::Avx512 => unsafe { avx512::enable(body) },
        }
    }

    /// The XOR, over the header's two lanes and each lane of each live slot, of the carry-less
    /// product of the lane's two words, each first XORed with its key and the seed. This is the
    /// CLNH family, in which two different inputs collide for one key in 2^64.
    #[inline(always)]
    pub fn lane_sum(self, covered: Covered, bucket: &[u8], slot_bytes: usize) -> u128 {
        match (self.0, narrow(bucket, slot_bytes)) {
            (Level::Portable, _) => portable::lane_sum(covered, bucket, slot_bytes),
            // SAFETY: the CPU has this level.
            #[cfg(target_arch = "x86_64")]
            (Level::Avx512, Some(bucket)) => unsafe { avx512::lane_sum(covered, bucket) },
            // SAFETY: the CPU has this level.
            #[cfg(target_arch = "x86_64")]
            (Level::Avx2, Some(bucket)) => unsafe { avx2::narrow_lane_sum(covered, bucket) },
            // SAFETY: the CPU has this level, or one that includes it.
            #[cfg(target_arch = "x86_64")]
            (_, None) => unsafe { avx2::lane_sum(covered, bucket, slot_bytes) },
        }
    }

    /// As [`lane_sum`](Self::lane_sum), over every lane of a packed bucket's heap, in which the
    /// bytes that are not `used` count as zero.
    #[inline(always)]
    pub fn heap_sum(self, covered: Covered, bucket: &[u8], used: HeapMask) -> u128 {
        match (self.0, <&PackedBucket>::try_from(bucket)) {
            (Level::Portable, _) => portable::heap_sum(covered, bucket, used),
            // SAFETY: the CPU has this level.
            #[cfg(target_arch = "x86_64")]
            (Level::Avx512, Ok(bucket)) => unsafe { avx512::heap_sum(covered, bucket, used) },
            // SAFETY: the CPU has this level, or one that includes it.
            #[cfg(target_arch = "x86_64")]
            _ => unsafe { avx2::heap_sum(covered, bucket, used) },
        }
    }

    /// A bit for each slot of `bucket` whose first word, under `mask`, is `wanted`.
    #[inline(always)]
    pub fn slots_starting(self, bucket: &[u8], slot_bytes: usize, wanted: u64, mask: u64) -> u16 {
        match (self.0, narrow(bucket, slot_bytes)) {
            // SAFETY: the CPU has this level.
            #[cfg(target_arch = "x86_64")]
            (Level::Avx2, Some(bucket)) => unsafe { avx2::slots_starting(bucket, wanted, mask) },
            // SAFETY: the CPU has this level.
            #[cfg(target_arch = "x86_64")]
            (Level::Avx512, Some(bucket)) => unsafe {
                avx512::slots_starting(bucket, wanted, mask)
            },
            _ => portable::slots_starting(&bucket[BUCKET_HEADER_BYTES..], slot_bytes, wanted, mask),
        }
    }

    /// For each of the first `count` keys, how many of them are less than it.
    #[inline(always)]
    pub fn ranks(self, keys: &[i32; MAX_RANKED], count: usize) -> [i32; MAX_RANKED] {
        match self.0 {
            Level::Portable => portable::ranks(keys, count),
            // SAFETY: the CPU has this level, or one that includes it.
            #[cfg(target_arch = "x86_64")]
            _ => unsafe { avx2::ranks(keys, count) },
        }
    }

    /// The numbers of the `live` ones among 64 lanes, in the order of their first words under
    /// `mask`, read as big-endian. Returns `None` if two of the words are too close to tell apart
    /// by 25 bits of where they lie between the least and the greatest.
    #[inline(always)]
    pub fn sort_lanes(
        self,
        lanes: &[u8; MAX_BUCKETS * NARROW_BUCKET_BYTES],
        live: u64,
        mask: u64,
    ) -> Option<[u32; 64]> {
        match self.0 {
            // SAFETY: the CPU has this level. Miri lacks some of this form's instructions.
            #[cfg(target_arch = "x86_64")]
            Level::Avx512 if !cfg!(miri) => unsafe { avx512::sort_lanes(lanes, live, mask) },
            _ => portable::sort_lanes(self, lanes, live, mask),
        }
    }

    /// How many of the ascending `numbers` are at most `bound`.
    #[inline(always)]
    pub fn count_up_to(self, numbers: &[i32; 16], bound: i32) -> usize {
        match self.0 {
            Level::Portable => numbers.iter().filter(|&&number| number <= bound).count(),
            // SAFETY: the CPU has this level.
            #[cfg(target_arch = "x86_64")]
            Level::Avx2 => unsafe { avx2::count_up_to(numbers, bound) },
            // SAFETY: the CPU has this level.
            #[cfg(target_arch = "x86_64")]
            Level::Avx512 => unsafe { avx512::count_up_to(numbers, bound) },
        }
    }
}

#[inline(always)]
fn narrow(bucket: &[u8], slot_bytes: usize) -> Option<&NarrowBucket> {
    bucket.try_into().ok().filter(|_| slot_bytes == MIN_SLOT_BYTES)
}

/// Starts to bring the `len` bytes at `address` into the CPU's cache. They need not be valid.
#[inline(always)]
pub(crate) fn prefetch(address: usize, len: usize) {
    for line in (0..len).step_by(64) {
        farleaf_fabric::memory::prefetch(address.wrapping_add(line));
    }
}
