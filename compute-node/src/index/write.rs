//! Put, delete and compare-and-swap: lock and read a bucket, then write a slot and its commit word.

use std::sync::Arc;

use farleaf_common::probe::{Mark, Rule, follows, mark};
use smallvec::SmallVec;

use super::Index;
use super::get::{Found, Key, Lookup};
use super::hints::Unhinted;
use super::records::damaged_record;
use crate::cluster::blocks::Block;
use crate::cluster::op::{Attempt, Fault, Op, retry};
use crate::format::bucket::Entry;
use crate::format::keys::Seek;
use crate::format::leaf::{Editor, Leaf, Place, Writes};
use crate::format::node::Route;
use crate::format::page::Page;
use crate::format::record::Part;
use crate::lock::{Acquired, Guard, Offer, Then, Turn, Waiter};
use crate::{Bytes, Error, Result};

/// The most queued puts that one batch carries.
const MAX_GROUP: usize = 64;
/// A delete that leaves at most this many entries in a bucket looks at whether to merge the leaf.
const SPARSE_BUCKET: usize = 2;

/// What a write does to its key.
#[derive(Clone, Copy)]
pub(crate) struct Change<'a> {
    /// If there is a condition: the value that the key must have, or `None` for it to be absent.
    pub expect: Option<Option<&'a [u8]>>,
    /// The new value, or `None` to delete the key.
    pub value: Option<&'a [u8]>,
}

impl<'a> Change<'a> {
    pub const DELETE: Self = Self { expect: None, value: None };

    pub fn put(value: &'a [u8]) -> Self {
        Self { expect: None, value: Some(value) }
    }

    pub fn swap(expect: Option<&'a [u8]>, value: Option<&'a [u8]>) -> Self {
        Self { expect: Some(expect), value }
    }
}

/// What a write found.
#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Outcome {
    Done,
    /// There was no key to delete.
    Absent,
    /// The condition did not hold, and this is the key's value.
    Mismatch(Option<Bytes>),
}

/// What is left to do once the lock is released. It never changes the outcome.
enum Sequel {
    Nothing,
    AddHint(Box<Unhinted>),
    Shrink,
}

/// A locked leaf, of which at least one key's home bucket has been read and found valid.
pub(super) struct LockedLeaf<'a> {
    index: &'a Index,
    pub guard: Guard<'a>,
    pub route: Route,
    pub page: Page,
    /// The one bucket that has been read, unless the whole leaf has.
    only: Option<usize>,
    writes: Writes,
}

impl Index {
    pub async fn write(&self, op: &mut Op, key: &[u8], change: Change<'_>) -> Result<Outcome> {
        self.shape.admit(key, change.value.unwrap_or_default())?;
        let key = self.key(key);
        let mut cached = self.cache.route(key.bytes);
        let (outcome, sequel) =
            retry!(&self.cluster, op, self.try_write(op, cached.take(), key, change).await)?;
        match sequel {
            Sequel::Nothing => {}
            Sequel::AddHint(new) => self.add_hint(op, 0, new.separator, new.child).await,
            Sequel::Shrink => Box::pin(self.shrink(op, key.bytes)).await,
        }
        Ok(outcome)
    }

    #[inline(always)]
    async fn try_write(
        &self,
        op: &mut Op,
        cached: Option<Route>,
        key: Key<'_>,
        change: Change<'_>,
    ) -> Attempt<(Outcome, Sequel)> {
        let Some(mut leaf) = self.lock_leaf_for(op, cached, key, change).await? else {
            return Ok((Outcome::Done, Sequel::Nothing));
        };
        let old =
            leaf.find(key, if change.expect.is_some() { Part::Whole } else { Part::Key }).await?;
        let holds = |expect| expect == old.as_ref().map(|old| &*old.value);
        let (outcome, sequel) = match (change.value, &old) {
            _ if !change.expect.is_none_or(holds) => {
                leaf.guard.unlock().await;
                return Ok((Outcome::Mismatch(old.map(|old| old.value)), Sequel::Nothing));
            }
            (Some(value), _) => {
                (Outcome::Done, self.put(op, &mut leaf, key, value, old.as_ref()).await?)
            }
            (None, Some(old)) => (Outcome::Done, leaf.remove(key, old.place).await?),
            (None, None) => {
                leaf.guard.unlock().await;
                (Outcome::Absent, Sequel::Nothing)
            }
        };
        if let Some(record) = old.and_then(|old| old.record) {
            self.cluster.free_record(record);
        }
        Ok((outcome, sequel))
    }

    #[inline(always)]
    async fn put(
        &self,
        op: &mut Op,
        leaf: &mut LockedLeaf<'_>,
        key: Key<'_>,
        value: &[u8],
        old: Option<&Found>,
    ) -> Attempt<Sequel> {
        let mut blocks = Vec::new();
        let entry = if self.shape.is_inline(key.bytes, value) {
            Entry::Inline { key: key.bytes, value }
        } else {
            Entry::Record(self.new_record(
                leaf.route.addr.region(),
                (key.bytes, value),
                &mut blocks,
            )?)
        };
        let old = old.map(|old| old.place);
        if !leaf.plan_put(key, &entry, old) {
            leaf.read_whole().await?;
            if !leaf.plan_put(key, &entry, old) {
                let new = Box::pin(self.split_and_put(op, leaf, key.bytes, entry, blocks)).await?;
                return Ok(Sequel::AddHint(Box::new(new)));
            }
        }
        leaf.commit(&mut blocks).await.map(|()| Sequel::Nothing)
    }

    /// Locks the leaf that covers `key`. Returns `None` if the lock's holder did the put instead.
    #[inline(always)]
    async fn lock_leaf_for(
        &self,
        op: &mut Op,
        cached: Option<Route>,
        key: Key<'_>,
        change: Change<'_>,
    ) -> Attempt<Option<LockedLeaf<'_>>> {
        let route = match cached {
            Some(route) => route,
            None => {
                self.count_lookup(false);
                self.route_to(&self.find(op, Seek::At(key.bytes), 0).await?)
            }
        };
        let combining = self.cluster.tuning.combining;
        let offer = |op: &Op| {
            let value = change.value.filter(|value| self.shape.is_inline(key.bytes, value))?;
            let (key, value, cancel) = (key.bytes.into(), value.into(), op.cancel.clone());
            (combining && change.expect.is_none()).then_some(Offer { route, key, value, cancel })
        };
        // With threads queued behind, the whole leaf is read so that their puts can go along.
        let (mut page, mut only) = (Page::new(), None);
        let span = |queued: bool| {
            only = Some(key.home).filter(|_| !(queued && combining));
            only.map_or(0..self.shape.leaf_bytes(), |home| self.shape.bucket_span(home))
        };
        let acquired =
            Guard::acquire(&self.cluster, op, route.addr, offer, span, &mut *page).await?;
        let Acquired::Locked(guard) = acquired else {
            self.count_lookup(true);
            return Ok(None);
        };
        let leaf = LockedLeaf { index: self, guard, route, page, only, writes: Writes::default() };
        let unwanted =
            op.cancel.is_set() || op.pinned.is_some_and(|pin| pin != leaf.guard.session.id());
        if unwanted || !leaf.is_valid() {
            return Err(Box::pin(leaf.give_up(unwanted)).await);
        }
        if cached.is_some() {
            self.count_lookup(true);
        }
        Ok(Some(leaf))
    }
}

impl LockedLeaf<'_> {
    #[inline(always)]
    fn leaf(&self) -> Leaf<'_> {
        self.index.leaf(&*self.page)
    }

    #[inline(always)]
    fn editor(&mut self) -> Editor<'_> {
        let (shape, seal) = (&self.index.shape, self.route.seal);
        Editor { shape, seal, image: &mut *self.page, writes: &mut self.writes }
    }

    #[inline(always)]
    fn is_valid(&self) -> bool {
        match self.only {
            Some(home) => self.leaf().bucket(home).is_valid(self.route.seal),
            None => self.leaf().buckets_agree(self.route.seal),
        }
    }

    async fn give_up(mut self, unwanted: bool) -> Fault {
        self.guard.unlock().await;
        if !unwanted {
            return Fault::Again;
        }
        let reason = "the session in which this write had to be made has ended";
        crate::cluster::session::unavailable(self.guard.session.node, reason).into()
    }

    async fn read_whole(&mut self) -> Attempt<()> {
        if self.only.take().is_some() {
            self.guard
                .read(self.route.addr, &mut self.page[..self.index.shape.leaf_bytes()])
                .await?;
            if !self.is_valid() {
                let addr = self.route.addr;
                return Err(Error::corrupt(format!(
                    "the buckets of the leaf at {addr:?} disagree"
                ))
                .into());
            }
        }
        Ok(())
    }

    #[inline(always)]
    async fn find(&mut self, key: Key<'_>, part: Part) -> Attempt<Option<Found>> {
        let mut buckets = key.home..key.home + 1;
        loop {
            let seen_all = buckets.len() > 1 || !follows(Rule::WriterFollowsSpill);
            match self.index.lookup(&self.page, key, buckets, part).await? {
                Lookup::Found(found) => return Ok(Some(found)),
                Lookup::Stale => return Err(damaged_record().into()),
                Lookup::Absent if seen_all || !self.leaf().bucket(key.home).has_spilled() => {
                    return Ok(None);
                }
                Lookup::Absent => self.read_whole().await?,
            }
            buckets = 0..self.index.shape.buckets;
        }
    }

    /// Plans the WRITEs for a put, if there is room among the buckets that have been read. An
    /// update stays in its bucket, where a slot is always spare.
    #[inline(always)]
    fn plan_put(&mut self, key: Key<'_>, entry: &Entry<'_>, old: Option<Place>) -> bool {
        if let Some((bucket, slot)) = old {
            self.editor().put(bucket, entry, Some(slot))
        } else if self.leaf().bucket(key.home).len() < self.index.shape.bucket_capacity() {
            self.editor().put(key.home, entry, None)
        } else {
            let roomiest = if self.only.is_none() { self.leaf().roomiest() } else { None };
            roomiest.is_some_and(|bucket| self.editor().spill(key.home, bucket, entry))
        }
    }

    async fn remove(&mut self, key: Key<'_>, place: Place) -> Attempt<Sequel> {
        self.editor().remove(place, key.home);
        let is_sparse = self.leaf().bucket(place.0).len() <= SPARSE_BUCKET;
        self.commit(&mut []).await?;
        Ok(if is_sparse { Sequel::Shrink } else { Sequel::Nothing })
    }

    /// Sends the planned WRITEs, along with those of any queued puts, and unlocks.
    #[inline(always)]
    async fn commit(&mut self, blocks: &mut [Block]) -> Attempt<()> {
        if !blocks.is_empty() {
            Box::pin(self.guard.write_ahead(blocks)).await?;
        }
        let group = if self.guard.has_waiters() { self.plan_group() } else { Vec::new() };
        let writes = self.writes.at(self.route.addr.offset());
        let result = self
            .guard
            .commit(blocks, writes, Then::Unlock)
            .await
            .map_err(|failure| failure.of_commit());
        for waiter in group {
            waiter.answer(match &result {
                Ok(()) => Turn::Served,
                Err(Fault::Fatal(error)) => Turn::Failed(error.clone()),
                Err(_) => Turn::Declined,
            });
        }
        result
    }

    /// Plans the queued puts to this leaf that need no further reads. Of several to one key, only
    /// the latest is written, which leaves the leaf as if each had been applied in turn.
    #[cold]
    fn plan_group(&mut self) -> Vec<Arc<Waiter<Offer>>> {
        let mut planned = SmallVec::<[Bytes; 4]>::new();
        let (session, lock) = (self.guard.session, self.guard.lock_index());
        let group = session.locks.take_offers(lock, |offer| {
            if offer.route != self.route || offer.cancel.is_set() {
                return false;
            }
            if planned.contains(&offer.key) {
                return true;
            }
            let fits = planned.len() < MAX_GROUP && self.plan_offer(offer);
            planned.extend(fits.then(|| offer.key.clone()));
            fits
        });
        if !group.is_empty() {
            mark(Mark::WritesCombined);
            self.index.cluster.tallies.mine().combined_writes.add(group.len());
        }
        if !follows(Rule::GroupAnsweredAfterBatch) {
            group.iter().for_each(|waiter| waiter.answer(Turn::Served));
        }
        group
    }

    fn plan_offer(&mut self, offer: &Offer) -> bool {
        let key = self.index.key(&offer.key);
        let known = self.only.map_or(0..self.index.shape.buckets, |only| only..only + 1);
        if !known.contains(&key.home) {
            return false;
        }
        let leaf = self.leaf();
        let old = known
            .clone()
            .find_map(|index| Some((index, leaf.bucket(index).find_inline(key.bytes)?)));
        let in_record = |index| {
            leaf.bucket(index).likely_records(key.bytes.len(), key.fingerprint).next().is_some()
        };
        let unsure = self.only.is_some() && leaf.bucket(key.home).has_spilled()
            || known.clone().any(in_record);
        (old.is_some() || !unsure)
            && self.plan_put(key, &Entry::Inline { key: key.bytes, value: &offer.value }, old)
    }
}
