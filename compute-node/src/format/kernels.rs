//! The inner loops that have a vector form, chosen at run time. Every form gives the same result.
//!
//! Safety: a vector form is called only after the CPU is seen to have its instructions. It reads
//! memory only through references to arrays of the size that it loads.

#![allow(unsafe_code)]

use super::shape::{MAX_SLOT_BYTES, MAX_SLOTS};
use super::{bits, word};

/// The slots are hashed in lanes of 16 bytes, after two lanes that stand for the bucket's header.
const MAX_LANES: usize = 2 + MAX_SLOTS * MAX_SLOT_BYTES / 16;

/// The most entries that [`ranks`] takes, rounded up to whole vectors.
pub(crate) const MAX_RANKED: usize = 56;

/// SplitMix64's finaliser: a bijection in which every bit depends on every other.
#[inline(always)]
pub(crate) const fn mix(mut x: u64) -> u64 {
    x = (x ^ x >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    x = (x ^ x >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
    x ^ x >> 31
}

/// Two words for each lane: SplitMix64's output from seed 0.
static LANE_KEYS: [[u64; 2]; MAX_LANES] = {
    let mut keys = [[0; 2]; MAX_LANES];
    let mut i = 0;
    while i < 2 * MAX_LANES {
        keys[i / 2][i % 2] = mix((i as u64 + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15));
        i += 1;
    }
    keys
};

/// What a bucket's checksum covers.
pub(crate) struct Covered<'a> {
    pub seed: u64,
    /// One byte for each slot; those of slots that are not live count as zero.
    pub meta: &'a [u8; 16],
    /// The rest of the header.
    pub fields: [u64; 2],
    pub live: u16,
    pub slots: &'a [u8],
    pub slot_bytes: usize,
}

/// The XOR, over the header's two lanes and each lane of each live slot, of the carry-less product
/// of the lane's two words, each first XORed with its key and the seed. This is the CLNH family, in
/// which two different inputs collide for one key in 2^64.
#[inline(always)]
pub(crate) fn lane_sum(covered: &Covered<'_>) -> u128 {
    #[cfg(target_arch = "x86_64")]
    if x86::is_available() {
        // SAFETY: the CPU has the features that the function enables.
        return unsafe { x86::lane_sum(covered) };
    }
    portable_lane_sum(covered)
}

/// A bit for each slot whose first word, under `mask`, is `wanted`.
#[inline(always)]
pub(crate) fn slots_starting(slots: &[u8], slot_bytes: usize, wanted: u64, mask: u64) -> u16 {
    #[cfg(target_arch = "x86_64")]
    if slot_bytes == 16
        && let Ok(slots) = slots.try_into()
        && x86::is_available()
    {
        // SAFETY: the CPU has the features that the function enables.
        return unsafe { x86::slots_starting(slots, wanted, mask) };
    }
    portable_slots_starting(slots, slot_bytes, wanted, mask)
}

/// For each of the first `count` keys, how many of them are less than it.
#[inline(always)]
pub(crate) fn ranks(keys: &[i32; MAX_RANKED], count: usize) -> [i32; MAX_RANKED] {
    #[cfg(target_arch = "x86_64")]
    if x86::is_available() {
        // SAFETY: the CPU has the features that the function enables.
        return unsafe { x86::ranks(keys, count) };
    }
    portable_ranks(keys, count)
}

/// How many of the ascending `numbers` are above `bound`.
#[inline(always)]
pub(crate) fn count_above(numbers: &[i32; 16], bound: i32) -> usize {
    #[cfg(target_arch = "x86_64")]
    return x86::count_above(numbers, bound);
    #[cfg(not(target_arch = "x86_64"))]
    numbers.iter().filter(|&&number| number > bound).count()
}

/// Starts to bring the `len` bytes at `address` into the CPU's cache. They need not be valid.
#[inline(always)]
pub(crate) fn prefetch(address: usize, len: usize) {
    #[cfg(target_arch = "x86_64")]
    for line in (0..len).step_by(64) {
        use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
        // SAFETY: every x86-64 CPU has SSE, and a prefetch never faults.
        unsafe {
            _mm_prefetch::<_MM_HINT_T0>(std::ptr::without_provenance(address.wrapping_add(line)))
        };
    }
    #[cfg(not(target_arch = "x86_64"))]
    let _ = (address, len);
}

#[inline(never)]
fn portable_lane_sum(covered: &Covered<'_>) -> u128 {
    let lane = |index: usize, a: u64, b: u64| {
        let [key_a, key_b] = LANE_KEYS[index];
        carryless_product(a ^ key_a ^ covered.seed, b ^ key_b ^ covered.seed)
    };
    let mut meta = [0; 16];
    let mut sum = lane(1, covered.fields[0], covered.fields[1]);
    for slot in bits(covered.live) {
        meta[slot] = covered.meta[slot];
        for at in (slot * covered.slot_bytes..(slot + 1) * covered.slot_bytes).step_by(16) {
            sum ^= lane(2 + at / 16, word(covered.slots, at), word(covered.slots, at + 8));
        }
    }
    sum ^ lane(0, word(&meta, 0), word(&meta, 8))
}

/// Multiplies four bits of `b` at a time, from a table of the multiples of `a`.
fn carryless_product(a: u64, b: u64) -> u128 {
    let mut multiples = [0; 16];
    for i in 1..16 {
        multiples[i] = multiples[i / 2] << 1 ^ if i % 2 == 1 { u128::from(a) } else { 0 };
    }
    (0..16).rev().fold(0, |sum, nibble| sum << 4 ^ multiples[(b >> (4 * nibble)) as usize & 15])
}

fn portable_slots_starting(slots: &[u8], slot_bytes: usize, wanted: u64, mask: u64) -> u16 {
    let matches = slots.chunks_exact(slot_bytes).map(|slot| word(slot, 0) & mask == wanted);
    matches.enumerate().fold(0, |found, (slot, matches)| found | u16::from(matches) << slot)
}

fn portable_ranks(keys: &[i32; MAX_RANKED], count: usize) -> [i32; MAX_RANKED] {
    let mut ranks = [0; MAX_RANKED];
    for &other in &keys[..count] {
        for (rank, &key) in ranks.iter_mut().zip(keys) {
            *rank += i32::from(other < key);
        }
    }
    ranks
}

#[cfg(target_arch = "x86_64")]
mod x86 {
    use std::arch::x86_64::*;
    use std::mem::transmute;

    use super::{Covered, LANE_KEYS, MAX_RANKED, MAX_SLOTS, bits};

    #[inline(always)]
    pub fn is_available() -> bool {
        is_x86_feature_detected!("avx2") && is_x86_feature_detected!("pclmulqdq")
    }

    #[inline(always)]
    fn vector(bytes: &[u8; 16]) -> __m128i {
        // SAFETY: both types are 16 plain bytes.
        unsafe { transmute(*bytes) }
    }

    #[target_feature(enable = "avx2,pclmulqdq")]
    pub fn lane_sum(covered: &Covered<'_>) -> u128 {
        let seed = _mm_set1_epi64x(covered.seed as i64);
        let lane = |index: usize, words: __m128i| {
            let [key_a, key_b] = LANE_KEYS[index];
            let keys = _mm_xor_si128(_mm_set_epi64x(key_b as i64, key_a as i64), seed);
            let factors = _mm_xor_si128(words, keys);
            _mm_clmulepi64_si128::<0x10>(factors, factors)
        };
        // Byte i is all ones if slot i is live.
        let bit_of_byte = _mm_set1_epi64x(0x8040_2010_0804_0201_u64 as i64);
        let spread = _mm_set_epi64x(0x0101_0101_0101_0101, 0);
        let live = _mm_shuffle_epi8(_mm_cvtsi32_si128(covered.live.into()), spread);
        let live = _mm_cmpeq_epi8(_mm_and_si128(live, bit_of_byte), bit_of_byte);

        let fields = _mm_set_epi64x(covered.fields[1] as i64, covered.fields[0] as i64);
        let mut sum = lane(0, _mm_and_si128(vector(covered.meta), live));
        sum = _mm_xor_si128(sum, lane(1, fields));
        let (lanes, _) = covered.slots.as_chunks::<16>();
        if covered.slot_bytes == 16 && lanes.len() == MAX_SLOTS {
            // Masking every slot costs less than one mispredicted exit from a loop over live ones.
            for (slot, bytes) in lanes[..MAX_SLOTS].iter().enumerate() {
                let mask = _mm_shuffle_epi8(live, _mm_set1_epi8(slot as i8));
                sum = _mm_xor_si128(sum, _mm_and_si128(lane(2 + slot, vector(bytes)), mask));
            }
        } else {
            let per_slot = covered.slot_bytes / 16;
            for index in bits(covered.live).flat_map(|slot| slot * per_slot..(slot + 1) * per_slot)
            {
                sum = _mm_xor_si128(sum, lane(2 + index, vector(&lanes[index])));
            }
        }
        // SAFETY: both types are 16 plain bytes.
        unsafe { transmute(sum) }
    }

    #[target_feature(enable = "avx2")]
    pub fn slots_starting(slots: &[u8; 16 * MAX_SLOTS], wanted: u64, mask: u64) -> u16 {
        // SAFETY: both types are 224 plain bytes.
        let pairs: [__m256i; MAX_SLOTS / 2] = unsafe { transmute(*slots) };
        let (wanted, mask) = (_mm256_set1_epi64x(wanted as i64), _mm256_set1_epi64x(mask as i64));
        let mut found = 0;
        for (index, four) in pairs.chunks(2).enumerate() {
            let firsts = _mm256_unpacklo_epi64(four[0], four[four.len() - 1]);
            let firsts = _mm256_permute4x64_epi64::<0b11_01_10_00>(firsts);
            let equal = _mm256_cmpeq_epi64(_mm256_and_si256(firsts, mask), wanted);
            found |= (_mm256_movemask_pd(_mm256_castsi256_pd(equal)) as u16) << (4 * index);
        }
        found & ((1 << MAX_SLOTS) - 1)
    }

    #[inline(always)]
    pub fn count_above(numbers: &[i32; 16], bound: i32) -> usize {
        // SAFETY: both types are 64 plain bytes, and every x86-64 CPU has SSE2.
        let above = unsafe {
            let [a, b, c, d] = transmute::<[i32; 16], [__m128i; 4]>(*numbers);
            let bound = _mm_set1_epi32(bound);
            let low = _mm_packs_epi32(_mm_cmpgt_epi32(a, bound), _mm_cmpgt_epi32(b, bound));
            let high = _mm_packs_epi32(_mm_cmpgt_epi32(c, bound), _mm_cmpgt_epi32(d, bound));
            _mm_movemask_epi8(_mm_packs_epi16(low, high))
        };
        16 - (above | 1 << 16).trailing_zeros() as usize
    }

    #[target_feature(enable = "avx2")]
    pub fn ranks(keys: &[i32; MAX_RANKED], count: usize) -> [i32; MAX_RANKED] {
        // SAFETY: both types are 224 plain bytes.
        let vectors: [__m256i; MAX_RANKED / 8] = unsafe { transmute(*keys) };
        let mut ranks = [_mm256_setzero_si256(); MAX_RANKED / 8];
        for &other in &keys[..count] {
            let other = _mm256_set1_epi32(other);
            for (rank, keys) in ranks.iter_mut().zip(vectors) {
                *rank = _mm256_sub_epi32(*rank, _mm256_cmpgt_epi32(keys, other));
            }
        }
        // SAFETY: both types are 224 plain bytes.
        unsafe { transmute(ranks) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_chosen_forms_agree_with_the_portable_ones() {
        let mut rng = fastrand::Rng::with_seed(2);
        for _ in 0..2_000 {
            let (count, slot_bytes) = ([3, MAX_SLOTS][rng.usize(..2)], [16, 48][rng.usize(..2)]);
            let slots: Vec<u8> = (0..count * slot_bytes).map(|_| rng.u8(..2) * 0xa7).collect();
            let covered = Covered {
                seed: rng.u64(..),
                meta: &rng.u128(..).to_le_bytes(),
                fields: [rng.u64(..), rng.u64(..)],
                live: rng.u16(..1 << count),
                slots: &slots,
                slot_bytes,
            };
            assert_eq!(lane_sum(&covered), portable_lane_sum(&covered));
            assert_eq!(
                slots_starting(&slots, slot_bytes, 0xa700, 0xffff),
                portable_slots_starting(&slots, slot_bytes, 0xa700, 0xffff)
            );
            let (keys, count) = (std::array::from_fn(|_| rng.i32(..)), rng.usize(..=MAX_RANKED));
            assert_eq!(ranks(&keys, count), portable_ranks(&keys, count));
        }
    }

    #[test]
    fn the_keys_and_the_product_are_the_specified_ones() {
        assert_eq!(LANE_KEYS[0], [0xe220_a839_7b1d_cdaf, 0x6e78_9e6a_a1b9_65f4]);
        assert_eq!(carryless_product(0b11, 0b111), 0b1001);
        assert_eq!(carryless_product(1 << 63, 1 << 63), 1 << 126);
    }
}
