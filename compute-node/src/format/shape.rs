//! The sizes of one tree's nodes, and the seed of its hashes.

use farleaf_common::block::MAX_NODE_BYTES;
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::kernels::Cpu;
use super::sizes::{BUCKET_HEADER_BYTES, LEAF_HEADER_BYTES, MAX_INLINE_KEY_BYTES};
use super::sizes::{HEAP_BYTES, PACKED_BUCKETS, PACKED_SLOTS};
pub(crate) use super::sizes::{MAX_BUCKETS, MAX_SLOT_BYTES, MAX_SLOTS, MIN_SLOT_BYTES};
use crate::{Error, MAX_KEY_BYTES, MAX_VALUE_BYTES, Result};

/// Keys and values of this length, as integers are, get code of their own on the hot paths.
pub(crate) const WORD: usize = 8;
pub(crate) const FINGERPRINT_BITS: u32 = 15;

const TINY_HEAP_BYTES: usize = 96;

/// The low bits of a key's hash. Its own lowest bits choose the key's home bucket.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Fingerprint(pub u16);

/// The versions of the layouts in this module.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TreeFormat {
    /// Every leaf has slots, of one width that was chosen for the tree.
    Slotted = 1,
    /// A leaf is packed, or has the narrowest slots if its entries fit them.
    Mixed = 2,
}

/// What is fixed for a tree when it is created, with the sizes of one kind of its leaves.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Shape {
    /// Random, and part of every checksum, so no bytes from elsewhere pass for this tree's nodes.
    pub salt: u64,
    pub format: TreeFormat,
    /// A bucket has slots of this width, or else a heap.
    pub slot_bytes: usize,
    pub heap_bytes: usize,
    pub slots: usize,
    pub buckets: usize,
    pub inner_bytes: usize,
    pub max_hints: usize,
    pub max_key_bytes: usize,
    fingerprint_mask: u16,
    /// Not the tree's, but kept here so that it is specialised along with the sizes.
    pub cpu: Cpu,
}

/// A key, with its hash and its home in one kind of leaf.
#[derive(Clone, Copy)]
pub(crate) struct Key<'a> {
    pub bytes: &'a [u8],
    pub hash: u64,
    pub fingerprint: Fingerprint,
    pub home: usize,
}

impl Key<'_> {
    /// The same key, in a leaf of this `shape`.
    #[inline(always)]
    pub fn in_leaf_of(self, shape: &Shape) -> Self {
        Self { home: shape.home(self.fingerprint), ..self }
    }
}

/// Keeps `body` out of its caller's stack frame.
#[inline(never)]
pub(crate) fn apart<T>(body: impl FnOnce() -> T) -> T {
    body()
}

/// The width that a slot of at least `bytes` has.
pub(crate) fn slot_width(bytes: usize) -> Result<usize> {
    if (1..=MAX_SLOT_BYTES).contains(&bytes) {
        Ok(bytes.next_multiple_of(MIN_SLOT_BYTES))
    } else {
        Err(Error::invalid(format!(
            "a slot cannot be {bytes} bytes wide: the most is {MAX_SLOT_BYTES}"
        )))
    }
}

impl Shape {
    /// Gives `body` this shape. A `body` marked to be inlined is compiled again for the default
    /// sizes and each kind of CPU, where its multiplications, bounds checks and choices fold away.
    #[inline(always)]
    pub fn specialised<T>(&self, body: impl FnOnce(&Self) -> T) -> T {
        if !self.is_narrow() || !self.cpu.has_vectors() {
            return apart(|| body(self));
        }
        self.with_sizes::<MIN_SLOT_BYTES, 0, MAX_SLOTS, MAX_BUCKETS, T>(body)
    }

    /// As [`specialised`](Self::specialised), for the shape of a packed leaf.
    #[inline(always)]
    pub fn specialised_packed<T>(&self, body: impl FnOnce(&Self) -> T) -> T {
        if self.heap_bytes != HEAP_BYTES || !self.cpu.has_vectors() {
            return apart(|| body(self));
        }
        self.with_sizes::<0, HEAP_BYTES, PACKED_SLOTS, PACKED_BUCKETS, T>(body)
    }

    /// As [`specialised`](Self::specialised), for the shape of either kind of leaf.
    #[inline(always)]
    pub fn specialised_either<T>(&self, body: impl FnOnce(&Self) -> T) -> T {
        if self.is_packed() { self.specialised_packed(body) } else { self.specialised(body) }
    }

    /// The closure runs in a function of its own, where any size that it captured would be a variable.
    #[inline(always)]
    fn with_sizes<
        const SLOT: usize,
        const HEAP: usize,
        const SLOTS: usize,
        const BUCKETS: usize,
        T,
    >(
        &self,
        body: impl FnOnce(&Self) -> T,
    ) -> T {
        self.cpu.enable(
            #[inline(always)]
            move |cpu| {
                let fingerprint_mask = (1 << FINGERPRINT_BITS) - 1;
                body(&Self {
                    slot_bytes: SLOT,
                    heap_bytes: HEAP,
                    slots: SLOTS,
                    buckets: BUCKETS,
                    fingerprint_mask,
                    cpu,
                    ..*self
                })
            },
        )
    }

    /// Whether it has the narrowest slots, and the usual number of them.
    #[inline(always)]
    pub fn is_narrow(&self) -> bool {
        self.slot_bytes == MIN_SLOT_BYTES && self.slots == MAX_SLOTS
    }

    #[inline(always)]
    pub fn is_packed(&self) -> bool {
        self.heap_bytes != 0
    }

    /// Whether the tree can have packed leaves.
    #[inline(always)]
    pub fn may_pack(&self) -> bool {
        self.format == TreeFormat::Mixed
    }

    /// The shape of a tree's leaves with slots, whose width counts only in format 1. `tiny` nodes
    /// make splits, merges and equal fingerprints common in the simulator.
    pub fn new(format: TreeFormat, salt: u64, slot_bytes: usize, tiny: bool) -> Result<Self> {
        let slot_bytes = match (format, slot_width(slot_bytes)?) {
            (TreeFormat::Slotted, width) => width,
            (TreeFormat::Mixed, _) => MIN_SLOT_BYTES,
        };
        let (slots, buckets, inner_bytes, max_hints, max_key_bytes) = if tiny {
            (3, 2, 640, 4, 64)
        } else {
            let buckets = if slot_bytes <= 64 { MAX_BUCKETS } else { 2 };
            (MAX_SLOTS, buckets, MAX_NODE_BYTES, usize::MAX, MAX_KEY_BYTES)
        };
        let fingerprint_mask = (1 << if tiny { 3 } else { FINGERPRINT_BITS }) - 1;
        Ok(Self {
            salt,
            format,
            slot_bytes,
            heap_bytes: 0,
            slots,
            buckets,
            inner_bytes,
            max_hints,
            max_key_bytes,
            fingerprint_mask,
            cpu: Cpu::detect(),
        })
    }

    /// The shape of the same tree's packed leaves.
    pub fn packed(&self) -> Self {
        let (heap_bytes, slots, buckets) = match self.max_key_bytes {
            MAX_KEY_BYTES => (HEAP_BYTES, PACKED_SLOTS, PACKED_BUCKETS),
            _ => (TINY_HEAP_BYTES, self.slots, self.buckets),
        };
        Self { slot_bytes: 0, heap_bytes, slots, buckets, ..*self }
    }

    #[inline(always)]
    pub fn bucket_bytes(&self) -> usize {
        BUCKET_HEADER_BYTES + self.slots * self.slot_bytes + self.heap_bytes
    }

    /// Where a bucket lies in its leaf.
    #[inline(always)]
    pub fn bucket_span(&self, bucket: usize) -> std::ops::Range<usize> {
        let start = LEAF_HEADER_BYTES + bucket * self.bucket_bytes();
        start..start + self.bucket_bytes()
    }

    #[inline(always)]
    pub fn leaf_bytes(&self) -> usize {
        LEAF_HEADER_BYTES + self.buckets * self.bucket_bytes()
    }

    pub fn node_bytes(&self, level: u8) -> usize {
        if level == 0 { self.leaf_bytes() } else { self.inner_bytes }
    }

    /// The most entries in a bucket: one slot stays spare for updates.
    #[inline(always)]
    pub fn bucket_capacity(&self) -> usize {
        self.slots - 1
    }

    pub fn leaf_capacity(&self) -> usize {
        self.buckets * self.bucket_capacity()
    }

    /// About how much of a leaf an entry takes that would take so many `bytes` of a heap.
    pub fn share_of_leaf(&self, bytes: usize) -> f64 {
        let by_bytes = if self.is_packed() { bytes as f64 / self.heap_room() as f64 } else { 0.0 };
        by_bytes.max(1.0 / self.leaf_capacity() as f64)
    }

    /// The bytes that a packed leaf has for entries. About an eighth of each heap is kept for updates.
    pub fn heap_room(&self) -> usize {
        self.buckets * self.heap_bytes * 7 / 8
    }

    #[inline(always)]
    pub fn hash(&self, key: &[u8]) -> u64 {
        xxh3_64_with_seed(key, self.salt)
    }

    #[inline(always)]
    pub fn fingerprint(&self, key: &[u8]) -> Fingerprint {
        self.key(key).fingerprint
    }

    #[inline(always)]
    pub fn home(&self, fingerprint: Fingerprint) -> usize {
        usize::from(fingerprint.0) & (self.buckets - 1)
    }

    #[inline(always)]
    pub fn key<'a>(&self, bytes: &'a [u8]) -> Key<'a> {
        let hash = self.hash(bytes);
        let fingerprint = Fingerprint(hash as u16 & self.fingerprint_mask);
        Key { bytes, hash, fingerprint, home: self.home(fingerprint) }
    }

    /// Whether an entry fits a slot.
    #[inline(always)]
    pub fn fits_slot(&self, key: &[u8], value: &[u8]) -> bool {
        key.len() + value.len() <= self.slot_bytes && key.len() <= MAX_INLINE_KEY_BYTES
    }

    /// Refuses a key or a value that is too long.
    #[inline(always)]
    pub fn admit(&self, key: &[u8], value: &[u8]) -> Result<()> {
        if key.len() > self.max_key_bytes {
            Err(Error::KeyTooLong { len: key.len(), limit: self.max_key_bytes })
        } else if value.len() > MAX_VALUE_BYTES {
            Err(Error::ValueTooLong { len: value.len(), limit: MAX_VALUE_BYTES })
        } else {
            Ok(())
        }
    }
}

#[cfg(test)]
impl Shape {
    /// A shape of format 1 with the shipped sizes.
    pub fn of_slots(salt: u64, slot_bytes: usize) -> Self {
        Self::new(TreeFormat::Slotted, salt, slot_bytes, false).unwrap()
    }
}
