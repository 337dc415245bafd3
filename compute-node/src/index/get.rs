//! Looking a key up: as a rule, one READ of one bucket.

use std::ops::Range;

use farleaf_common::control::FabricKind;
use farleaf_common::probe::{Mark, Rule, follows, mark};
use farleaf_fabric::Verb;

use super::Index;
use super::load::UNLOCKED_READS;
use super::records::damaged_record;
use crate::cluster::op::{Attempt, Op, retry};
use crate::format::bucket::Bucket;
use crate::format::keys::Seek;
use crate::format::leaf::Place;
use crate::format::node::Route;
use crate::format::page::Page;
use crate::format::record::{Part, RecordRef};
use crate::format::shape::Key;
use crate::{Bytes, Result};

/// Where a key is in its leaf.
pub(super) struct Found {
    pub place: Place,
    pub record: Option<RecordRef>,
    /// Empty if only the key was asked for.
    pub value: Bytes,
}

pub(super) enum Lookup {
    Found(Found),
    Absent,
    /// A record that might have held the key was freed before it was read.
    Stale,
}

impl Lookup {
    /// The value or its absence, if the lookup settled that.
    fn settled(self) -> Option<Option<Bytes>> {
        match self {
            Self::Found(found) => Some(Some(found.value)),
            Self::Absent => Some(None),
            Self::Stale => None,
        }
    }
}

impl Index {
    pub async fn get(&self, key: &[u8]) -> Result<Option<Bytes>> {
        self.shape.admit(key, &[])?;
        let mut op = Op::new(&self.cluster);
        match self.try_get(key).await {
            Some(value) => Ok(value),
            None => Box::pin(self.get_surely(&mut op, key)).await,
        }
    }

    /// Answers a get from the leaf that the cache names, if it can. This only reads, so its future
    /// may be dropped at any point.
    pub async fn try_get(&self, key: &[u8]) -> Option<Option<Bytes>> {
        let key = self.shape.key(key);
        let route = self.cache.route(key.bytes)?;
        let mut page = Page::new();
        let session = self.cluster.session(route.addr.region()).ok()?;
        let (offset, into) = self.home_of(route, key, &mut page);
        if session.kind != FabricKind::Shm && self.cluster.tuning.shared_reads {
            session.read_shared(&self.cluster, offset, into).await.ok()?;
        } else {
            session.run(&mut [Verb::Read { offset, into }]).await.ok()?;
        }
        match self.glance(route, key, &page) {
            Some(value) => Some(value),
            None => self.look_further(route, key, &mut page).await,
        }
    }

    /// Where a key's home bucket lies in the pool, and where it goes in `page`.
    #[inline(always)]
    pub(super) fn home_of<'p>(
        &self,
        route: Route,
        key: Key<'_>,
        page: &'p mut Page,
    ) -> (u64, &'p mut [u8]) {
        let span = self.shape.bucket_span(key.home);
        (route.addr.offset() + span.start as u64, &mut page[span])
    }

    /// The answer, if the home bucket in `page` is enough for one.
    #[inline(always)]
    pub(super) fn glance(&self, route: Route, key: Key<'_>, page: &Page) -> Option<Option<Bytes>> {
        let value = self.shape.specialised(
            #[inline(always)]
            |shape| Bucket::of(shape, &**page, key.home).answer(route.seal, key.bytes),
        )?;
        self.count_lookup(true);
        Some(value)
    }

    /// Goes on from a home bucket that was torn, has spilled, or names records.
    pub(super) async fn look_further(
        &self,
        route: Route,
        key: Key<'_>,
        page: &mut Page,
    ) -> Option<Option<Bytes>> {
        for reads in 0..UNLOCKED_READS {
            if reads > 0 {
                let span = self.shape.bucket_span(key.home);
                self.cluster.read(route.addr.plus(span.start), &mut page[span]).await.ok()?;
            }
            let home = self.leaf(&**page).bucket(key.home);
            if !home.has_seal(route.seal) {
                return None;
            }
            if !home.is_valid(route.seal) {
                mark(Mark::TornBucket);
                continue;
            }
            let spilled = home.has_spilled();
            let mut lookup =
                self.lookup(page, key, key.home..key.home + 1, Part::Whole).await.ok()?;
            if spilled && matches!(lookup, Lookup::Absent) {
                mark(Mark::SpillFollowed);
                self.cluster.read(route.addr, &mut page[..self.shape.leaf_bytes()]).await.ok()?;
                if !self.leaf(&**page).buckets_agree(route.seal) {
                    continue;
                }
                lookup = self.lookup(page, key, 0..self.shape.buckets, Part::Whole).await.ok()?;
            }
            if let Some(value) = lookup.settled() {
                self.count_lookup(true);
                return Some(value);
            }
        }
        None
    }

    /// Answers a get whatever the cache holds.
    pub async fn get_surely(&self, op: &mut Op, key: &[u8]) -> Result<Option<Bytes>> {
        self.count_lookup(false);
        retry!(&self.cluster, op, self.get_from_found_leaf(op, self.shape.key(key)).await)
    }

    async fn get_from_found_leaf(&self, op: &mut Op, key: Key<'_>) -> Attempt<Option<Bytes>> {
        let (seek, all) = (Seek::At(key.bytes), 0..self.shape.buckets);
        let leaf = self.find(op, seek, 0).await?;
        if let Some(value) = self.lookup(&leaf.page, key, all.clone(), Part::Whole).await?.settled()
        {
            return Ok(value);
        }
        // Writers replace the record faster than it can be read. Under the lock it stays put.
        let (mut guard, leaf) = self.lock_covering(op, seek, 0).await?;
        let lookup = self.lookup(&leaf.page, key, all, Part::Whole).await?;
        let Some(value) = lookup.settled() else { return Err(guard.blame(damaged_record()).await) };
        guard.unlock().await;
        Ok(value)
    }

    /// Looks for `key` in some valid buckets of the leaf in `page`, and in the records they name.
    pub(super) async fn lookup(
        &self,
        page: &Page,
        key: Key<'_>,
        buckets: Range<usize>,
        part: Part,
    ) -> Attempt<Lookup> {
        let mut likely = Vec::new();
        for index in buckets {
            let bucket = self.leaf(&**page).bucket(index);
            if let Some(slot) = bucket.find_inline(key.bytes) {
                let value =
                    if part == Part::Whole { bucket.inline_value(slot) } else { Bytes::default() };
                return Ok(Lookup::Found(Found { place: (index, slot), record: None, value }));
            }
            for (slot, record) in bucket.likely_records(key) {
                likely.push(((index, slot), record));
            }
        }
        if likely.is_empty() {
            return Ok(Lookup::Absent);
        }
        Box::pin(self.lookup_in_records(key.bytes, likely, part)).await
    }

    async fn lookup_in_records(
        &self,
        key: &[u8],
        likely: Vec<(Place, RecordRef)>,
        part: Part,
    ) -> Attempt<Lookup> {
        let fetched =
            self.fetch(likely.iter().map(|&(_, record)| (record, part)).collect()).await?;
        for (index, &(place, record)) in likely.iter().enumerate() {
            let Some(stored) = fetched.key(index) else { return Ok(Lookup::Stale) };
            if stored == key || !follows(Rule::FingerprintIsNotEquality) {
                let value = if part == Part::Whole { fetched.value(index) } else { Some(&[][..]) };
                let found =
                    |value: &[u8]| Found { place, record: Some(record), value: value.into() };
                return Ok(value.map(found).map_or(Lookup::Stale, Lookup::Found));
            }
        }
        Ok(Lookup::Absent)
    }
}
