//! Following what a leaf shows of a key into the records that it names.

use farleaf_common::probe::{Mark, Rule, follows, mark};
use farleaf_macros::also_now;

use super::Index;
use crate::Bytes;
use crate::cluster::op::Attempt;
use crate::cluster::port::{self, Now, Port};
use crate::format::leaf::{Leaf, Place, Sight};
use crate::format::note::Note;
use crate::format::record::{Part, RecordRef};
use crate::format::shape::Key;

/// How much of a record on shared memory is asked for at once. The CPU sees to the rest.
pub(super) const PREFETCHED_BYTES: usize = 1024;

/// It holds no [`RecordRef`], whose odd-sized copies would stall every get and put.
#[derive(Clone, Copy)]
pub(super) enum Lookup {
    /// What was read is torn, frozen or of another leaf.
    Invalid,
    Found(Place),
    Absent,
    /// A record that might hold the key fails its checks: it has been freed, or is damaged.
    Unreadable(Place),
}

impl Lookup {
    /// The note of the entry that was found in `leaf`.
    pub fn note(self, leaf: Leaf<'_>) -> Note {
        match self {
            Self::Found((bucket, slot)) => leaf.bucket(bucket).note(slot),
            _ => Note::PLAIN,
        }
    }

    /// The answer to a get, if this is one and its `value` was read.
    pub fn answer(self, value: Bytes) -> Option<Option<Bytes>> {
        match self {
            Self::Found(_) => Some(Some(value)),
            Self::Absent => Some(None),
            Self::Unreadable(_) if !follows(Rule::RereadAfterStaleRecord) => Some(None),
            Self::Unreadable(_) | Self::Invalid => None,
        }
    }
}

impl Index {
    /// Follows up what a `leaf` shows of `key`. If it is found, any `value` is set to its value.
    #[also_now]
    #[inline(always)]
    pub(super) async fn lookup(
        &self,
        port: impl Port,
        sight: Sight,
        leaf: Leaf<'_>,
        key: Key<'_>,
        value: Option<&mut Bytes>,
    ) -> Attempt<Lookup> {
        match sight {
            Sight::Invalid => Ok(Lookup::Invalid),
            Sight::Absent => Ok(Lookup::Absent),
            Sight::Here(place) => {
                let Some(value) = value else { return Ok(Lookup::Found(place)) };
                let (bucket, spare) = (leaf.bucket(place.0), &mut Vec::new());
                match bucket.outside(place.1) {
                    None => *value = bucket.inline_value(place.1, spare),
                    Some(record) => match self.read_value(port, key, (record, false), spare).await?
                    {
                        Some(read) => *value = read,
                        None => return Ok(Lookup::Unreadable(place)),
                    },
                }
                Ok(Lookup::Found(place))
            }
            Sight::InRecords { is_whole } => {
                let likely = Leaf { shape: &{ *leaf.shape }, ..leaf }.likely_records(key, is_whole);
                Box::pin(self.lookup_in_records(port, key.bytes, likely, value)).await
            }
        }
    }

    /// The key's value, unless its `record` has been freed. `spare` may hold that block already,
    /// from a guess: a record never changes, so it does not matter whether it or its bucket was read first.
    #[also_now]
    #[inline(never)]
    pub(super) async fn read_value(
        &self,
        port: impl Port,
        key: Key<'_>,
        (record, is_read): (RecordRef, bool),
        spare: &mut Vec<u8>,
    ) -> Attempt<Option<Bytes>> {
        let mut span = if is_read { record.value_span(key.hash, spare) } else { None };
        if span.is_some() {
            mark(Mark::RecordGuessed);
        } else {
            let bytes = record.bytes(Part::Whole);
            self.cluster.prefetch(record.addr, bytes.min(PREFETCHED_BYTES));
            self.cluster.caches.remember(key.hash, record);
            spare.resize(bytes, 0);
            port::read(port, record.addr, spare).await?;
            span = record.value_span(key.hash, spare);
        }
        let Some(span) = span else {
            mark(Mark::StaleRecord);
            return Ok(None);
        };
        spare.truncate(span.end);
        spare.drain(..span.start);
        Ok(Some(std::mem::take(spare).into()))
    }

    async fn lookup_in_records(
        &self,
        port: impl Port,
        key: &[u8],
        likely: Vec<(Place, RecordRef)>,
        mut value: Option<&mut Bytes>,
    ) -> Attempt<Lookup> {
        let part = if value.is_some() { Part::Whole } else { Part::Key };
        let wanted = likely.iter().map(|&(_, record)| (record, part)).collect();
        let (fetched, mut lookup) = (self.fetch(port, wanted).await?, Lookup::Absent);
        for (index, (place, _)) in likely.into_iter().enumerate() {
            let is_read = match fetched.key(index) {
                Some(other) if other != key && follows(Rule::FingerprintIsNotEquality) => continue,
                Some(_) => value.as_mut().is_none_or(|value| {
                    fetched.value(index, key).map(|read| **value = read.into()).is_some()
                }),
                None => false,
            };
            if is_read {
                return Ok(Lookup::Found(place));
            }
            lookup = Lookup::Unreadable(place);
        }
        Ok(lookup)
    }
}
