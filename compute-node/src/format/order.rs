//! Puts the entries of a leaf that has no records in key order.

use farleaf_common::probe::{Mark, Rule, follows, mark};

use super::kernels::{MAX_RANKED, ranks};
use super::keys::byte_mask;
use super::leaf::Leaf;
use super::{bits, word};

/// The places of a leaf's entries in key order, each as 16 times its bucket plus its slot.
pub(crate) struct Order {
    places: [u8; 64],
    pub len: usize,
}

impl Order {
    /// Sorts the entries of `leaf`, whose keys are all inline and all start with the same
    /// `shared_bytes`. A key that moved while the leaf was read, and was seen twice, appears once.
    pub fn of(leaf: Leaf<'_>, shared_bytes: usize) -> Self {
        let (mut words, mut places, mut len) = ([0; 64], [0; 64], 0);
        let (mut any, mut all) = (0, !0);
        for (index, bucket) in leaf.buckets().enumerate() {
            for slot in bits(bucket.live()) {
                let (bytes, key_len, _) = bucket.inline(slot);
                let skip = shared_bytes.min(key_len);
                let next = (word(bytes, skip) & byte_mask(key_len - skip)).swap_bytes();
                (words[len & 63], places[len & 63]) = (next, (index * 16 + slot) as u8);
                (any, all, len) = (any | next, all & next, len + 1);
            }
        }

        // Ranks the 26 bits from the first in which any two keys differ, made unique by the place.
        let shift = (any ^ all).leading_zeros().min(63);
        let keys: [i32; MAX_RANKED] = std::array::from_fn(|i| {
            ((words[i] << shift >> 32) as i32 & !63 ^ i32::MIN) | i32::from(places[i])
        });
        let mut sorted = [0; 64];
        for (&key, &rank) in keys.iter().zip(&ranks(&keys, len)).take(len) {
            sorted[rank as usize & 63] = key;
        }
        let mut order = Self { places: sorted.map(|key| key as u8 & 63), len };
        let pairs = sorted[..len].windows(2);
        if pairs.fold(false, |tied, pair| tied | ((pair[0] ^ pair[1]) & !63 == 0)) {
            order.settle_ties(leaf);
        }
        order
    }

    #[cold]
    fn settle_ties(&mut self, leaf: Leaf<'_>) {
        self.places[..self.len].sort_by_key(|&place| key(leaf, place));
        let mut kept = 1;
        for next in 1..self.len {
            let place = self.places[next];
            if key(leaf, place) != key(leaf, self.places[kept - 1])
                || !follows(Rule::ScanDropsDoubles)
            {
                self.places[kept] = place;
                kept += 1;
            } else {
                mark(Mark::ScanSawKeyTwice);
            }
        }
        self.len = kept;
    }

    /// The bytes from the start of the entry at `position` on, with its key's and value's lengths.
    #[inline(always)]
    pub fn entry<'a>(&self, leaf: Leaf<'a>, position: usize) -> (&'a [u8], usize, usize) {
        inline(leaf, self.places[position & 63])
    }

    /// How many keys are below `bound`.
    pub fn count_below(&self, leaf: Leaf<'_>, bound: &[u8]) -> usize {
        self.places[..self.len].partition_point(|&place| key(leaf, place) < bound)
    }
}

#[inline(always)]
fn inline(leaf: Leaf<'_>, place: u8) -> (&[u8], usize, usize) {
    leaf.bucket(usize::from(place / 16)).inline(usize::from(place % 16))
}

fn key(leaf: Leaf<'_>, place: u8) -> &[u8] {
    let (bytes, key_len, _) = inline(leaf, place);
    &bytes[..key_len]
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::format::leaf::tests::sample;
    use crate::format::shape::Shape;

    #[test]
    fn entries_come_out_as_a_btreemap_sorts_them() {
        let mut rng = fastrand::Rng::with_seed(6);
        for round in 0..2_000 {
            let shape = &Shape::new(rng.u64(..), 16 * (1 + round % 3), false).unwrap();
            let (image, map) = sample(&mut rng, shape);
            let leaf = Leaf { shape, image: &image };
            let order = Order::of(leaf, 0);
            let keys = order.places[..order.len].iter().map(|&place| key(leaf, place));
            assert!(keys.eq(map.keys().map(Vec::as_slice)));
        }
    }
}
