//! A leaf: a header and a few buckets, and how one is read.
//!
//! ```text
//! 0                 32          48           64
//! | as every node   | low fence | high fence | bucket 0 | bucket 1 | ...
//! ```

use farleaf_common::probe::{Rule, follows};
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::bucket::{self, Bucket};
use super::entry::{Entry, Form, Size};
use super::heap::Gap;
use super::node::{self, NodeRef, Seal, State};
use super::note::Note;
use super::record::RecordRef;
use super::shape::{Key, Shape};
use super::sizes::LEAF_HEADER_BYTES;
use super::{bits, set_word, word};
use crate::Bytes;

const LOW_AT: usize = 32;
const HIGH_AT: usize = 48;

/// One end of a leaf's range, in 16 bytes. The last byte is the length of a key that stands before
/// it, or one of two marks. A long key's record is shared by the two leaves that it parts, and is
/// freed with the right one.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Fence {
    Short(Bytes),
    Long(RecordRef),
    Infinite,
}

impl Fence {
    pub const MAX_SHORT_BYTES: usize = 15;
    const LONG: u8 = 0xfe;
    const INFINITE: u8 = 0xff;

    fn to_bytes(&self) -> [u8; 16] {
        let mut bytes = [0; 16];
        bytes[15] = match self {
            Self::Short(key) => {
                bytes[..key.len()].copy_from_slice(key);
                key.len() as u8
            }
            // The mark overwrites part of the fingerprint, for which a fence has no use.
            Self::Long(record) => {
                bytes = record.to_bytes();
                Self::LONG
            }
            Self::Infinite => Self::INFINITE,
        };
        bytes
    }

    fn from_bytes(bytes: &[u8]) -> Self {
        match bytes[15] {
            Self::LONG => Self::Long(RecordRef::from_bytes(bytes)),
            Self::INFINITE => Self::Infinite,
            len => Self::Short(Bytes::from_front(bytes, usize::from(len & 15))),
        }
    }

    pub fn record(&self) -> Option<RecordRef> {
        if let Self::Long(record) = self { Some(*record) } else { None }
    }
}

/// A bucket, and a slot in it.
pub(crate) type Place = (usize, usize);

/// Where a put goes. An update stays in its bucket, where a slot is always spare.
#[derive(Clone, Copy)]
pub(crate) struct Berth {
    pub bucket: usize,
    /// The slot that holds the key now.
    pub replacing: Option<usize>,
    /// Where it goes in a packed bucket.
    pub gap: Gap,
}

/// What a leaf can do for a put without being laid out afresh.
#[derive(Clone, Copy)]
pub(crate) enum Room {
    Berth(Berth),
    /// The key's packed bucket has enough free bytes, but they lie apart.
    Scattered,
    Full,
}

impl Room {
    #[inline(always)]
    pub fn berth(self) -> Option<Berth> {
        if let Self::Berth(berth) = self { Some(berth) } else { None }
    }
}

/// The whole keys of a packed leaf, end to end, in the order of its slots.
pub(crate) struct WholeKeys(Vec<u8>);

/// Whether a packed leaf of so many `entries` may have so many of them away from home. Each costs
/// its readers a round trip, and one with no pointer a read of the whole leaf. The fewer entries
/// fill a bucket, the more of them that would be.
pub(super) fn may_spill(shape: &Shape, entries: usize, spills: usize, have_pointers: bool) -> bool {
    entries > 6 * shape.buckets
        || have_pointers && (entries > 3 * shape.buckets || 6 * spills <= entries + 2)
}

/// What a read of a leaf shows of one key.
#[derive(Clone, Copy)]
pub(crate) enum Sight {
    /// Nothing, since it is not valid.
    Invalid,
    /// The key itself is in this slot.
    Here(Place),
    /// It is in no slot, but may be in a record.
    InRecords { is_whole: bool },
    /// It is not in the buckets that were read.
    Absent,
}

/// The image of a leaf.
#[derive(Clone, Copy)]
pub(crate) struct Leaf<'a> {
    pub shape: &'a Shape,
    pub image: &'a [u8],
}

impl<'a> Leaf<'a> {
    #[inline(always)]
    pub fn bucket(self, index: usize) -> Bucket<'a> {
        Bucket::of(self.shape, self.image, index)
    }

    #[inline(always)]
    pub fn buckets(self) -> impl Iterator<Item = Bucket<'a>> {
        (0..self.shape.buckets).map(move |index| self.bucket(index))
    }

    /// Whether every bucket is valid under `seal`, and all come from one layout of the leaf.
    pub fn buckets_agree(self, seal: Seal) -> bool {
        self.shape.specialised_either(
            #[inline(always)]
            |shape| Leaf { shape, ..self }.agrees_inlined(seal),
        )
    }

    /// As [`buckets_agree`](Self::buckets_agree), for code that is already specialised.
    #[inline(always)]
    fn agrees_inlined(self, seal: Seal) -> bool {
        for index in 0..self.shape.buckets {
            let bucket = self.bucket(index);
            if !bucket.is_valid(seal)
                || bucket.stamp() != self.stamp() && follows(Rule::EqualStamps)
            {
                return false;
            }
        }
        true
    }

    /// What the header alone says. It is tied to the buckets by their stamp.
    pub fn state(self, node: NodeRef) -> State {
        node::state(node, self.image, Some(self.header_checksum()))
    }

    fn header_checksum(self) -> u64 {
        let seed = self.shape.salt ^ word(self.image, 0).rotate_left(32) ^ u64::from(self.stamp());
        xxh3_64_with_seed(&self.image[node::LINK_AT..LEAF_HEADER_BYTES], seed)
    }

    #[inline(always)]
    pub fn stamp(self) -> u32 {
        self.bucket(0).stamp()
    }

    pub fn low(self) -> Fence {
        Fence::from_bytes(&self.image[LOW_AT..])
    }

    pub fn high(self) -> Fence {
        Fence::from_bytes(&self.image[HIGH_AT..])
    }

    pub fn len(self) -> usize {
        self.buckets().map(|bucket| bucket.len()).sum()
    }

    /// How full it is, from 0 to about 1.
    pub fn load(self) -> f64 {
        let by_count = self.len() as f64 / self.shape.leaf_capacity() as f64;
        if !self.shape.is_packed() {
            return by_count;
        }
        let bytes: usize = self.buckets().map(|bucket| bucket.heap().usage(None).bytes).sum();
        by_count.max(bytes as f64 / self.shape.heap_room() as f64)
    }

    /// The entries, whose keys lack the leaf's prefix.
    fn stored(self) -> impl Iterator<Item = (Place, Entry<'a>)> {
        self.buckets().enumerate().flat_map(|(index, bucket)| {
            bits(bucket.live()).map(move |slot| ((index, slot), bucket.stored(slot)))
        })
    }

    /// What [`entries`](Self::entries) needs. `sample` is any key in the leaf's range.
    pub fn whole_keys(self, sample: &[u8]) -> WholeKeys {
        let mut text = Vec::new();
        if self.shape.is_packed() {
            text.reserve(self.shape.leaf_bytes() + self.len() * self.bucket(0).prefix());
            for ((index, _), entry) in self.stored() {
                let (start, prefix) = (text.len(), self.bucket(index).prefix());
                text.extend_from_slice(&sample[..prefix.min(sample.len())]);
                text.resize(start + prefix, 0);
                text.extend_from_slice(entry.key().unwrap_or_default());
            }
        }
        WholeKeys(text)
    }

    pub fn entries(self, keys: &'a WholeKeys) -> impl Iterator<Item = (Place, Entry<'a>)> {
        let mut rest = &keys.0[..];
        self.stored().map(move |(place, entry)| {
            if !self.shape.is_packed() {
                return (place, entry);
            }
            let len = self.bucket(place.0).prefix() + entry.key().map_or(0, <[u8]>::len);
            (place, entry.with_key(rest.split_off(..len).unwrap_or_default()))
        })
    }

    /// Whether any key whose home is `home` lies elsewhere. `sample` is any key in the leaf's range.
    #[inline(never)]
    pub fn has_spills(self, home: usize, sample: &[u8]) -> bool {
        let keys = self.whole_keys(sample);
        let mut entries = self.entries(&keys);
        entries.any(|((index, _), entry)| index != home && entry.home(self.shape) == home)
    }

    /// Whether any of its keys or values is in a record.
    pub fn has_records(self) -> bool {
        if self.shape.is_packed() {
            return self.buckets().any(|it| it.heap().slots_of(Form::Inline) != it.live());
        }
        self.shape.specialised(
            #[inline(always)]
            |shape| {
                let leaf = Leaf { shape, ..self };
                let mut records = 0;
                for index in 0..shape.buckets {
                    records |= leaf.bucket(index).records();
                }
                records != 0
            },
        )
    }

    /// The records of its entries, in the order of [`entries`](Self::entries).
    pub fn records(self) -> impl Iterator<Item = RecordRef> + 'a {
        self.stored().filter_map(|(_, entry)| entry.record())
    }

    /// The slots that name `record`.
    pub fn places_of(self, record: RecordRef) -> impl Iterator<Item = Place> + 'a {
        self.stored().filter(move |(_, entry)| entry.record() == Some(record)).map(|it| it.0)
    }

    /// The buckets that a look for `key` has read: all of them if `whole`, and otherwise its home.
    #[inline(always)]
    fn known(self, key: Key<'_>, whole: bool) -> std::ops::Range<usize> {
        if whole { 0..self.shape.buckets } else { key.home..key.home + 1 }
    }

    #[inline(always)]
    pub fn sight(self, seal: Seal, key: Key<'_>, whole: bool) -> Sight {
        if whole {
            Leaf { shape: &{ *self.shape }, ..self }.sight_whole(seal, key)
        } else if self.bucket(key.home).is_valid(seal) {
            self.search(key, false)
        } else {
            Sight::Invalid
        }
    }

    #[inline(never)]
    fn sight_whole(self, seal: Seal, key: Key<'_>) -> Sight {
        self.shape.specialised_either(
            #[inline(always)]
            |shape| {
                let leaf = Leaf { shape, ..self };
                if leaf.agrees_inlined(seal) { leaf.search(key, true) } else { Sight::Invalid }
            },
        )
    }

    #[inline(always)]
    pub fn search(self, key: Key<'_>, whole: bool) -> Sight {
        let mut sight = Sight::Absent;
        for index in self.known(key, whole) {
            if let Some(slot) = self.bucket(index).find(key.bytes) {
                return Sight::Here((index, slot));
            } else if self.bucket(index).may_hold_in_record(key) {
                sight = Sight::InRecords { is_whole: whole };
            }
        }
        sight
    }

    /// The records that may hold `key`.
    pub fn likely_records(self, key: Key<'_>, whole: bool) -> Vec<(Place, RecordRef)> {
        let likely = |index| {
            self.bucket(index).likely_records(key).map(move |(slot, it)| ((index, slot), it))
        };
        self.known(key, whole).flat_map(likely).collect()
    }

    pub fn place_of(self, entry: Entry<'_>) -> Option<Place> {
        match entry {
            Entry::Inline { key, .. } | Entry::Outside { key, .. } => {
                self.buckets().enumerate().find_map(|(index, it)| Some((index, it.find(key)?)))
            }
            Entry::Record(record) => self.places_of(record).next(),
        }
    }

    /// Whether each bucket has a slot spare, as all but a damaged one do.
    pub fn has_spare_slots(self) -> bool {
        self.buckets().all(|bucket| bucket.len() <= self.shape.bucket_capacity())
    }

    /// Where the put of an inline entry goes, if that is settled by the valid buckets at hand and
    /// frees no record.
    pub fn berth(self, key: Key<'_>, value: &[u8], whole: bool) -> Option<Berth> {
        let prefix = self.bucket(key.home).prefix();
        let old = match self.search(key, whole) {
            Sight::Here(place) if self.bucket(place.0).outside(place.1).is_none() => Some(place),
            Sight::Absent if whole || !self.bucket(key.home).has_spilled() => None,
            _ => return None,
        };
        let form = Some(Form::of(self.shape, prefix, key.bytes, value, Note::PLAIN));
        let size =
            form.filter(|&form| form == Form::Inline)?.size(prefix, key.bytes, value, Note::PLAIN);
        self.room(key.home, size, old, whole).berth()
    }

    /// Where a put goes that replaces the entry at `old`, or none. Its `size` counts if the leaf
    /// is packed.
    #[inline(always)]
    pub fn room(self, home: usize, size: Size, old: Option<Place>, whole: bool) -> Room {
        let (index, replacing) = (old.map_or(home, |old| old.0), old.map(|old| old.1));
        let bucket = self.bucket(index);
        let has_room = match replacing {
            None => bucket.has_room(size),
            Some(_) if bucket.free_slot().is_none() => false,
            Some(_) if !self.shape.is_packed() => true,
            Some(slot) => {
                let (heap, old) = (bucket.heap(), bucket.heap().size(slot));
                size.key <= old.key && size.piece <= old.piece
                    || heap.usage(replacing).with(size).fits(self.shape)
            }
        };
        if has_room {
            self.berth_in(index, size, replacing).map_or(Room::Scattered, Room::Berth)
        } else if old.is_none() && whole && self.takes_spill(home) {
            self.roomiest(size).map_or(Room::Full, Room::Berth)
        } else {
            Room::Full
        }
    }

    #[inline(always)]
    fn berth_in(self, bucket: usize, size: Size, replacing: Option<usize>) -> Option<Berth> {
        let gap = match self.shape.is_packed() {
            true => self.bucket(bucket).heap().gap(size, replacing)?,
            false => Gap::default(),
        };
        Some(Berth { bucket, replacing, gap })
    }

    #[inline(always)]
    fn takes_spill(self, home: usize) -> bool {
        // A call that saw the caller's own shape would keep its sizes from being constants there.
        !self.shape.is_packed() || Leaf { shape: &{ *self.shape }, ..self }.packs_spill(home)
    }

    fn packs_spill(self, home: usize) -> bool {
        let spills = self.buckets().flat_map(|it| it.pointer_bytes()).filter(|&&it| it != 0);
        let has_pointer = self.bucket(home).pointer_bytes().contains(&0);
        may_spill(self.shape, self.len() + 1, spills.count() + 1, has_pointer)
    }

    /// A berth in the emptiest bucket, if it can take another entry.
    #[inline(always)]
    pub fn roomiest(self, size: Size) -> Option<Berth> {
        let mut emptiest = (usize::MAX, None);
        for index in 0..self.shape.buckets {
            let bucket = self.bucket(index);
            let used =
                if self.shape.is_packed() { bucket.heap().usage(None).bytes } else { bucket.len() };
            if used < emptiest.0
                && bucket.has_room(size)
                && let Some(berth) = self.berth_in(index, size, None)
            {
                emptiest = (used, Some(berth));
            }
        }
        emptiest.1
    }
}

/// The image of a live `leaf` as another `node`, which has that `seal` and its own `low` fence.
pub(crate) fn copy(leaf: Leaf<'_>, node: NodeRef, seal: Seal, low: &Fence) -> Vec<u8> {
    let (shape, mut image) = (leaf.shape, leaf.image[..leaf.shape.leaf_bytes()].to_vec());
    node::start(&mut image, node, node::link(leaf.image));
    (0..shape.buckets).for_each(|index| bucket::reseal(shape, &mut image, index, seal));
    finish_header(shape, &mut image, low, &leaf.high());
    image
}

/// The header of a live `leaf` with another `link`, and the same `high` fence in another record.
pub(crate) fn relinked_header(leaf: Leaf<'_>, link: NodeRef, high: &Fence) -> Vec<u8> {
    let mut image = leaf.image[..leaf.shape.leaf_bytes()].to_vec();
    image[node::LINK_AT..LOW_AT].copy_from_slice(&link.to_bytes());
    finish_header(leaf.shape, &mut image, &leaf.low(), high);
    image.truncate(LEAF_HEADER_BYTES);
    image
}

/// Sets the fences and the state of a leaf whose image is otherwise complete.
pub(super) fn finish_header(shape: &Shape, image: &mut [u8], low: &Fence, high: &Fence) {
    image[LOW_AT..HIGH_AT].copy_from_slice(&low.to_bytes());
    image[HIGH_AT..LEAF_HEADER_BYTES].copy_from_slice(&high.to_bytes());
    let checksum = Leaf { shape, image }.header_checksum();
    set_word(image, node::STATE_AT, checksum);
}
