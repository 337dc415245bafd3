//! Puts the entries of a leaf that has no records in key order.

use farleaf_common::probe::{Mark, Rule, follows, mark};

use farleaf_common::block::MAX_NODE_BYTES;

use super::bucket::Bucket;
use super::kernels::{MAX_RANKED, ranks};
use super::keys::byte_mask;
use super::page::PAGE_BYTES;
use super::shape::{Shape, specialised};
use super::{bits, word};
use crate::bytes::{Bytes, INLINE_BYTES};

type Image = [u8; PAGE_BYTES];

/// Where an inline entry lies in a leaf's image.
#[derive(Clone, Copy, Default)]
#[repr(align(4))]
pub(crate) struct Spot {
    at: u16,
    key_len: u8,
    value_len: u8,
}

impl Spot {
    /// The image from the key on. The mask lets the compiler see that every copy is in bounds.
    #[inline(always)]
    fn bytes(self, image: &Image) -> &[u8] {
        &image[usize::from(self.at) & (MAX_NODE_BYTES - 1)..]
    }

    #[inline(always)]
    pub fn key(self, image: &Image) -> &[u8] {
        &self.bytes(image)[..self.key_len.into()]
    }

    pub fn value(self, image: &Image) -> &[u8] {
        &self.bytes(image)[self.key_len.into()..][..self.value_len.into()]
    }

    /// The key and the value, if neither needs the heap.
    #[inline(always)]
    pub fn small_entry(self, image: &Image) -> Option<(Bytes, Bytes)> {
        let (bytes, key_len, value_len) =
            (self.bytes(image), self.key_len.into(), self.value_len.into());
        (key_len <= INLINE_BYTES && value_len <= INLINE_BYTES).then(|| {
            (Bytes::from_front(bytes, key_len), Bytes::from_front(&bytes[key_len..], value_len))
        })
    }
}

/// A leaf's entries in key order.
pub(crate) struct Order {
    spots: [Spot; 64],
    pub len: usize,
}

impl Order {
    /// Sorts the entries of a leaf whose keys are all inline and all start with the same
    /// `shared_bytes`. A key that moved while the leaf was read, and was seen twice, appears once.
    pub fn of(shape: &Shape, image: &Image, shared_bytes: usize) -> Self {
        let (mut words, mut spots, mut len) = ([0; 64], [Spot::default(); 64], 0);
        let skip = shared_bytes.min(u8::MAX.into());
        specialised!(*shape, |shape| {
            for index in 0..shape.buckets {
                let (bucket, start) =
                    (Bucket::of(shape, image, index), shape.bucket_span(index).start);
                let mut note = |slot: usize, key_len: usize, value_len: usize, is_live: bool| {
                    let at = (start + Bucket::slot_at(shape, slot)) as u16;
                    let spot = Spot { at, key_len: key_len as u8, value_len: value_len as u8 };
                    let next =
                        word(spot.bytes(image), skip) & byte_mask(key_len.saturating_sub(skip));
                    (words[len & 63], spots[len & 63]) = (next.swap_bytes(), spot);
                    len += usize::from(is_live);
                };
                if let Some((key_len, value_len)) = bucket.uniform_lengths() {
                    // Without a branch for each slot, which the CPU could not predict.
                    (0..shape.slots).for_each(|slot| {
                        note(slot, key_len, value_len, bucket.live() >> slot & 1 != 0)
                    });
                } else {
                    for slot in bits(bucket.live()) {
                        let (_, key_len, value_len) = bucket.inline(slot);
                        note(slot, key_len, value_len, true);
                    }
                }
            }
        });

        // Ranks the 26 bits from the first in which any two keys differ, made unique by position.
        let shift = words[..len]
            .iter()
            .fold(0, |differ, word| differ | word ^ words[0])
            .leading_zeros()
            .min(63);
        let keys: [i32; MAX_RANKED] =
            std::array::from_fn(|i| ((words[i] << shift >> 32) as i32 & !63 ^ i32::MIN) | i as i32);
        let (mut order, mut sorted) = (Self { spots: [Spot::default(); 64], len }, [0; 64]);
        for ((&key, &rank), spot) in keys[..len].iter().zip(&ranks(&keys, len)).zip(spots) {
            (sorted[rank as usize & 63], order.spots[rank as usize & 63]) = (key >> 6, spot);
        }
        let ties = sorted[..len].iter().zip(&sorted[1..len.max(1)]).filter(|(a, b)| a == b).count();
        if ties > 0 {
            order.settle_ties(image);
        }
        order
    }

    #[cold]
    fn settle_ties(&mut self, image: &Image) {
        self.spots[..self.len].sort_by_key(|spot| spot.key(image));
        let mut kept = 1;
        for next in 1..self.len {
            let spot = self.spots[next];
            if spot.key(image) != self.spots[kept - 1].key(image)
                || !follows(Rule::ScanDropsDoubles)
            {
                self.spots[kept] = spot;
                kept += 1;
            } else {
                mark(Mark::ScanSawKeyTwice);
            }
        }
        self.len = kept;
    }

    #[inline(always)]
    pub fn spot(&self, position: usize) -> Spot {
        self.spots[position & 63]
    }

    /// How many keys are below `bound`.
    pub fn count_below(&self, image: &Image, bound: &[u8]) -> usize {
        self.spots[..self.len].partition_point(|spot| spot.key(image) < bound)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::format::leaf::tests::sample;

    #[test]
    fn entries_come_out_as_a_btreemap_sorts_them() {
        let mut rng = fastrand::Rng::with_seed(6);
        for round in 0..2_000 {
            let shape = &Shape::new(rng.u64(..), 16 * (1 + round % 3), false).unwrap();
            let (image, map) = sample(&mut rng, shape);
            let image = image[..].try_into().unwrap();
            let order = Order::of(shape, image, 0);
            let keys = (0..order.len).map(|position| order.spot(position).key(image));
            assert!(keys.eq(map.keys().map(Vec::as_slice)));
        }
    }
}
