//! A bucket: the part of a leaf that one lookup reads and one commit word covers.
//!
//! ```text
//! 0        8                 22      26     32
//! | commit | meta, 1 a slot  | stamp | seal | slot 0 | slot 1 | ...    or a heap
//! ```
//!
//! The commit word has a bit for each live slot (0 to 13), the spill flag (14), the plain flag (15),
//! and 48 bits of checksum. Where there are slots, a meta byte is [`RECORD`], with [`FULL`] added if
//! the value is an envelope; or an inline key's
//! length, with [`FULL`] added if the value fills the rest of the slot; if it does not, the slot's
//! last byte is its length. A packed bucket has a [heap](super::heap) instead, and the top of its
//! stamp is the length of the prefix that its keys are stored without.

use farleaf_common::probe::{Rule, follows};

use super::entry::{Entry, Form, Size};
use super::heap::Heap;
use super::kernels::{Covered, mix};
use super::keys::{byte_mask, first_bytes};
use super::node::Seal;
use super::note::Note;
use super::record::RecordRef;
use super::shape::{Fingerprint, Key, Shape};
use super::sizes::{BUCKET_HEADER_BYTES, META_AT, STAMP_AT};
use super::{bits, set_word, spill, word};
use crate::Bytes;

const SEAL_AT: usize = 26;
const SEAL_MASK: u64 = (1 << 48) - 1;

const SPILLED: u16 = 1 << 14;
/// Set when the leaf is laid out, and cleared before a conditional put lands in the bucket.
const PLAIN: u16 = 1 << 15;
const RECORD: u8 = 0x7f;
const FULL: u8 = 0x80;

const PREFIX_SHIFT: u32 = 23;

/// How much of the `shared_bytes` that all its keys start with a packed leaf leaves out.
#[inline(always)]
pub(crate) fn prefix_len(shared_bytes: usize) -> usize {
    shared_bytes.min((u32::MAX >> PREFIX_SHIFT) as usize)
}

/// The stamp of a packed leaf.
pub(super) fn packed_stamp(count: u32, prefix: usize) -> u32 {
    count & ((1 << PREFIX_SHIFT) - 1) | (prefix as u32) << PREFIX_SHIFT
}

/// What a key's home bucket settles by itself.
pub(crate) enum Glance {
    /// The key's value, or its absence.
    Answer(Option<Bytes>),
    /// The key's value, unless this note says otherwise.
    Noted(Bytes, Note),
    /// The value is in this record, unless its note says otherwise.
    Outside(RecordRef),
    /// The bucket is valid, and the key may be in another.
    Spilled,
    Nothing,
}

/// One bucket of a leaf image. Nothing in it means anything until [`is_valid`](Self::is_valid).
#[derive(Clone, Copy)]
pub(crate) struct Bucket<'a> {
    shape: &'a Shape,
    index: usize,
    /// From the bucket's first byte to the end of the image.
    bytes: &'a [u8],
}

impl<'a> Bucket<'a> {
    #[inline(always)]
    pub fn of(shape: &'a Shape, leaf: &'a [u8], index: usize) -> Self {
        Self::alone(shape, &leaf[shape.bucket_span(index).start..], index)
    }

    /// The bucket `index`, whose image starts at `bytes`.
    #[inline(always)]
    pub fn alone(shape: &'a Shape, bytes: &'a [u8], index: usize) -> Self {
        Self { shape, index, bytes }
    }

    /// Looks for a key whose home this is. A long value takes the memory of `spare`.
    #[inline(always)]
    pub fn glance(&self, seal: Seal, key: &[u8], spare: &mut Vec<u8>) -> Glance {
        if !self.is_valid(seal) {
            return Glance::Nothing;
        }
        match self.find(key) {
            Some(slot) => match self.outside(slot) {
                Some(record) => Glance::Outside(record),
                None if !self.shape.is_packed() || self.note(slot).is_plain() => {
                    Glance::Answer(Some(self.inline_value(slot, spare)))
                }
                None => Glance::Noted(self.inline_value(slot, spare), self.note(slot)),
            },
            None if self.has_spilled() => Glance::Spilled,
            None if self.records() != 0 => Glance::Nothing,
            None => Glance::Answer(None),
        }
    }

    /// Whether this is a whole read of a live bucket of the leaf and range that `seal` stands for.
    #[inline(always)]
    pub fn is_valid(&self, seal: Seal) -> bool {
        let commit = word(self.bytes, 0);
        if !follows(Rule::SealCheck) {
            return commit != 0;
        }
        self.has_seal(seal)
            && (Some(commit) == self.commit_word(commit as u16, seal)
                || !follows(Rule::BucketChecksum))
    }

    /// Whether it claims to belong under `seal`. If so and it is not valid, it is torn or frozen.
    #[inline(always)]
    pub fn has_seal(&self, seal: Seal) -> bool {
        word(self.bytes, BUCKET_HEADER_BYTES - 8) >> 16 == seal.0 & SEAL_MASK
    }

    /// The commit word with these flags, unless they make live a piece that makes no sense.
    #[inline(always)]
    fn commit_word(&self, flags: u16, seal: Seal) -> Option<u64> {
        let covered = Covered { seed: seal.0, flags: u32::from(flags) | (self.index as u32) << 16 };
        let sum = if self.shape.is_packed() {
            let used = Heap::new(self.shape, self.bytes, flags).survey()?;
            self.shape.cpu.heap_sum(covered, self.whole(), used.0)
        } else {
            self.shape.cpu.lane_sum(covered, self.whole(), self.shape.slot_bytes)
        };
        let folded = sum as u64 ^ ((sum >> 64) as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        Some(mix(folded) << 16 | u64::from(flags))
    }

    #[inline(always)]
    pub(super) fn heap(&self) -> Heap<'a> {
        Heap::new(self.shape, self.bytes, self.live())
    }

    #[inline(always)]
    fn meta(&self) -> &'a [u8; 16] {
        self.bytes[META_AT..].first_chunk().expect("a bucket has a header")
    }

    #[inline(always)]
    fn whole(&self) -> &'a [u8] {
        &self.bytes[..self.shape.bucket_bytes()]
    }

    #[inline(always)]
    fn all_slots(&self) -> u16 {
        (1 << self.shape.slots) - 1
    }

    /// A bit for each live slot.
    #[inline(always)]
    pub fn live(&self) -> u16 {
        word(self.bytes, 0) as u16 & self.all_slots()
    }

    #[inline(always)]
    pub fn len(&self) -> usize {
        self.live().count_ones() as usize
    }

    /// Whether keys whose home this is may be in other buckets.
    #[inline(always)]
    pub fn has_spilled(&self) -> bool {
        word(self.bytes, 0) as u16 & SPILLED != 0
    }

    /// A bit for each bucket to which a key of this packed one's may have spilled.
    #[inline(always)]
    pub fn pointers(&self, fingerprint: Fingerprint) -> u16 {
        spill::follow(self.shape, self.pointer_bytes(), fingerprint)
    }

    #[inline(always)]
    pub(super) fn pointer_bytes(&self) -> &'a [u8] {
        &self.bytes[spill::span(self.live())]
    }

    /// Whether every put to it since its [`stamp`](Self::stamp) was set has been unconditional.
    #[inline(always)]
    pub fn is_plain(&self) -> bool {
        word(self.bytes, 0) as u16 & PLAIN != 0
    }

    /// A number that changes whenever the leaf's entries are laid out afresh.
    #[inline(always)]
    pub fn stamp(&self) -> u32 {
        word(self.bytes, STAMP_AT) as u32
    }

    /// How many bytes of each key it leaves out.
    #[inline(always)]
    pub fn prefix(&self) -> usize {
        if self.shape.is_packed() { (self.stamp() >> PREFIX_SHIFT) as usize } else { 0 }
    }

    /// Whether it can take one more entry, of this `size` if it is packed.
    #[inline(always)]
    pub fn has_room(&self, size: Size) -> bool {
        if self.shape.is_packed() {
            self.heap().usage(None).with(size).fits(self.shape)
        } else {
            self.len() < self.shape.bucket_capacity()
        }
    }

    /// The lowest slot that is not live.
    #[inline(always)]
    pub fn free_slot(&self) -> Option<usize> {
        bits(!self.live() & self.all_slots()).next()
    }

    /// Where a slot starts, from the start of its bucket.
    #[inline(always)]
    pub fn slot_at(shape: &Shape, slot: usize) -> usize {
        BUCKET_HEADER_BYTES + slot * shape.slot_bytes
    }

    /// An inline key's length, or `None` if the slot names a record.
    #[inline(always)]
    fn key_len(&self, slot: usize) -> Option<usize> {
        let meta = self.meta()[slot & 15];
        (meta & !FULL != RECORD).then_some(usize::from(meta & !FULL).min(self.shape.slot_bytes))
    }

    /// The key's and the value's length, if every slot, live or not, is marked as filled by them.
    #[inline(always)]
    pub fn uniform_lengths(&self) -> Option<(usize, usize)> {
        let (meta, first) = (u128::from_le_bytes(*self.meta()), self.meta()[0]);
        let is_uniform =
            (meta ^ u128::from_le_bytes([first; 16])) << (8 * (16 - self.shape.slots)) == 0;
        let (_, key_len, value_len) = self.inline(0);
        (is_uniform && first & FULL != 0).then_some((key_len, value_len))
    }

    /// The bytes from the start of an inline slot on, with its key's and its value's lengths.
    #[inline(always)]
    pub fn inline(&self, slot: usize) -> (&'a [u8], usize, usize) {
        let (meta, width) = (self.meta()[slot & 15], self.shape.slot_bytes);
        let bytes = &self.bytes[Self::slot_at(self.shape, slot)..];
        let key_len = usize::from(meta & !FULL).min(width);
        let room = width - key_len;
        let value_len = if meta & FULL != 0 { room } else { room.min(bytes[width - 1].into()) };
        (bytes, key_len, value_len)
    }

    /// The value of an inline entry. A long one takes the memory of `spare`.
    #[inline(always)]
    pub fn inline_value(&self, slot: usize, spare: &mut Vec<u8>) -> Bytes {
        let (bytes, len) = if self.shape.is_packed() {
            self.heap().body(slot)
        } else {
            let (bytes, key_len, value_len) = self.inline(slot);
            (&bytes[key_len..], value_len)
        };
        Bytes::from_front_reusing(bytes, len, spare)
    }

    /// The record that holds the value of an entry whose key is here.
    #[inline(always)]
    pub fn outside(&self, slot: usize) -> Option<RecordRef> {
        if self.shape.is_packed() { self.heap().entry(slot).record() } else { None }
    }

    /// The record that holds an entry's value, with its key or not.
    #[inline(always)]
    pub fn record(&self, slot: usize) -> Option<RecordRef> {
        if self.shape.is_packed() || self.key_len(slot).is_none() {
            self.stored(slot).record()
        } else {
            None
        }
    }

    #[inline(always)]
    pub fn note(&self, slot: usize) -> Note {
        if self.shape.is_packed() {
            self.heap().note(slot)
        } else if self.meta()[slot & 15] == RECORD | FULL {
            Note::WRAPPED
        } else {
            Note::PLAIN
        }
    }

    /// The entry in a slot, whose key lacks the [prefix](Self::prefix).
    #[inline(always)]
    pub fn stored(&self, slot: usize) -> Entry<'a> {
        if self.shape.is_packed() {
            return self.heap().entry(slot);
        }
        let (bytes, key_len, value_len) = self.inline(slot);
        match self.key_len(slot) {
            None => {
                Entry::Record(RecordRef { note: self.note(slot), ..RecordRef::from_bytes(bytes) })
            }
            Some(_) => Entry::Inline {
                key: &bytes[..key_len],
                value: &bytes[key_len..][..value_len],
                note: Note::PLAIN,
            },
        }
    }

    /// The live slot that holds `key` itself, which must be in the leaf's range.
    #[inline(always)]
    pub fn find(&self, key: &[u8]) -> Option<usize> {
        if self.shape.is_packed() {
            return self.heap().find(key.get(self.prefix()..)?);
        }
        let (start, mask) = (first_bytes(key) as u64, byte_mask(key.len()));
        let likely =
            self.shape.cpu.slots_starting(self.whole(), self.shape.slot_bytes, start, mask);
        let mut likely = likely & self.live();
        while likely != 0 {
            let slot = likely.trailing_zeros() as usize;
            if self.key_len(slot) == Some(key.len())
                && (key.len() <= 8 || self.inline(slot).0.starts_with(key))
            {
                return Some(slot);
            }
            likely &= likely - 1;
        }
        None
    }

    /// A bit for each live slot whose key is in a record.
    #[inline(always)]
    pub fn records(&self) -> u16 {
        if self.shape.is_packed() {
            return self.heap().slots_of(Form::Record);
        }
        // Flags each byte that names a record, then gathers the eight flags into one byte.
        let flags = |at: usize| {
            const LOW_BITS: u64 = u64::from_le_bytes([0x7f; 8]);
            let differs = word(self.meta(), at) ^ u64::from_le_bytes([RECORD; 8]);
            let equal = !(((differs & LOW_BITS) + LOW_BITS) | LOW_BITS);
            ((equal >> 7).wrapping_mul(0x0102_0408_1020_4080) >> 56) as u16
        };
        (flags(0) | flags(8) << 8) & self.live()
    }

    /// Whether one of its records may hold `key`.
    #[inline(always)]
    pub fn may_hold_in_record(self, key: Key<'_>) -> bool {
        // The copy keeps a specialised shape's address from escaping, so that it still folds.
        self.records() != 0
            && Bucket { shape: &{ *self.shape }, ..self }.likely_records(key).next().is_some()
    }

    /// The live records that may hold `key`. Only reading one tells.
    #[inline]
    pub fn likely_records(
        self,
        key: Key<'_>,
    ) -> impl Iterator<Item = (usize, RecordRef)> + use<'a> {
        let (key_len, fingerprint) = (key.bytes.len(), key.fingerprint);
        bits(self.records())
            .filter_map(move |slot| Some((slot, self.stored(slot).record()?)))
            .filter(move |(_, record)| {
                record.key_len == key_len && record.fingerprint == fingerprint
            })
    }
}

/// Starts an empty bucket in a zeroed leaf image. It is not valid until it is committed.
#[inline(always)]
pub(super) fn start(shape: &Shape, leaf: &mut [u8], index: usize, stamp: u32, seal: Seal) {
    let bytes = &mut leaf[shape.bucket_span(index)];
    set_word(bytes, 0, PLAIN.into());
    bytes[STAMP_AT..SEAL_AT].copy_from_slice(&stamp.to_le_bytes());
    bytes[SEAL_AT..BUCKET_HEADER_BYTES].copy_from_slice(&seal.0.to_le_bytes()[..6]);
}

/// Makes a valid bucket of a leaf image valid under another `seal`.
pub(super) fn reseal(shape: &Shape, leaf: &mut [u8], index: usize, seal: Seal) {
    let bucket = Bucket::of(shape, leaf, index);
    let flags = (bucket.live(), bucket.has_spilled());
    let bytes = &mut leaf[shape.bucket_span(index)];
    bytes[SEAL_AT..BUCKET_HEADER_BYTES].copy_from_slice(&seal.0.to_le_bytes()[..6]);
    commit(shape, leaf, index, seal, flags);
}

/// Puts `entry`, which must suit it, in a slot of a leaf image. Says whether the slot's meta byte changed.
#[inline(always)]
pub(super) fn fill(
    shape: &Shape,
    leaf: &mut [u8],
    (index, slot): (usize, usize),
    entry: &Entry<'_>,
) -> bool {
    let bucket = &mut leaf[shape.bucket_span(index)];
    let bytes = &mut bucket[Bucket::slot_at(shape, slot)..][..shape.slot_bytes];
    let meta = match *entry {
        Entry::Outside { .. } => unreachable!("only a packed leaf has a value outside"),
        Entry::Record(record) => {
            bytes[..16].copy_from_slice(&record.to_bytes());
            if record.note.is_wrapped() { RECORD | FULL } else { RECORD }
        }
        Entry::Inline { key, value, .. } => {
            let used = key.len() + value.len();
            if let Ok(narrow) = <&mut [u8; 16]>::try_from(&mut *bytes) {
                let value = first_bytes(value).checked_shl(8 * key.len() as u32).unwrap_or(0);
                *narrow = (first_bytes(key) | value).to_le_bytes();
            } else {
                bytes[..key.len()].copy_from_slice(key);
                bytes[key.len()..used].copy_from_slice(value);
            }
            if used == shape.slot_bytes {
                key.len() as u8 | FULL
            } else {
                bytes[shape.slot_bytes - 1] = value.len() as u8;
                key.len() as u8
            }
        }
    };
    std::mem::replace(&mut bucket[META_AT + slot], meta) != meta
}

/// Clears a bucket's plain flag in a leaf image. It is not valid until it is committed.
pub(super) fn clear_plain(shape: &Shape, leaf: &mut [u8], index: usize) {
    let at = shape.bucket_span(index).start;
    set_word(leaf, at, word(leaf, at) & !u64::from(PLAIN));
}

/// Sets a bucket's commit word in a leaf image.
#[inline(always)]
pub(super) fn commit(
    shape: &Shape,
    leaf: &mut [u8],
    index: usize,
    seal: Seal,
    (live, spilled): (u16, bool),
) {
    let bucket = Bucket::of(shape, leaf, index);
    let flags = live | if spilled { SPILLED } else { 0 } | word(bucket.bytes, 0) as u16 & PLAIN;
    // The entries of a bucket that was valid, and those put in since, all make sense.
    let commit = bucket.commit_word(flags, seal).unwrap_or(0);
    set_word(leaf, shape.bucket_span(index).start, commit);
}
