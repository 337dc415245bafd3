//! A locked leaf: the only way to change a leaf's entries in place.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use farleaf_common::probe::{Mark, Rule, follows, mark};
use smallvec::SmallVec;

use super::Index;
use super::get::{Found, Lookup};
use super::records::damaged_record;
use super::write::Change;
use crate::cluster::blocks::Block;
use crate::cluster::op::{Attempt, Fault, Op};
use crate::cluster::session::unavailable;
use crate::format::bucket::Entry;
use crate::format::edit::{Editor, Writes};
use crate::format::keys::Seek;
use crate::format::leaf::{Berth, Leaf, Place};
use crate::format::node::Route;
use crate::format::page::Page;
use crate::format::record::Part;
use crate::format::shape::Key;
use crate::lock::{Acquired, Guard, IfHeld, Offer, Then, Turn, Waiter};
use crate::{Bytes, Error};

/// The most keys of queued puts that one batch carries.
const MAX_GROUP: usize = 64;

/// The queued puts that a batch carries.
type Group = Vec<Arc<Waiter<Offer>>>;

/// Puts of other keys that follow a put, and go in its batch while they fit in its leaf.
pub(crate) struct Riders<'a> {
    pub entries: &'a [(&'a [u8], &'a [u8])],
    /// How many of them, from the first, have been written.
    pub carried: AtomicUsize,
}

/// What is known of a key's leaf when an attempt to write begins.
pub(super) enum Start<'a> {
    Unknown,
    Cached(Route),
    /// Another client had the cached leaf's lock, and that did not absorb this put.
    Contended(Route),
    /// The cached leaf is locked, and the key's home bucket is in the page.
    Locked(Route, Guard<'a>, Page),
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
    riders: Option<&'a Riders<'a>>,
    is_conditional: bool,
}

impl Index {
    /// Locks the leaf that covers `key`. Returns `None` if a holder of the lock has seen to the put.
    pub(super) async fn lock_leaf_for<'a>(
        &'a self,
        op: &mut Op,
        start: Start<'a>,
        key: Key<'_>,
        change: Change<'a>,
    ) -> Attempt<Option<LockedLeaf<'a>>> {
        let is_cached = !matches!(start, Start::Unknown);
        let (route, locked) = match start {
            Start::Locked(route, guard, page) => (route, Some((guard, page, Some(key.home)))),
            Start::Cached(route) => (route, self.lock_route(op, route, key, change, true).await?),
            Start::Contended(route) => {
                (route, self.lock_route(op, route, key, change, false).await?)
            }
            Start::Unknown => {
                self.count_lookup(false);
                let route = self.route_to(&self.find(op, Seek::At(key.bytes), 0).await?);
                (route, self.lock_route(op, route, key, change, true).await?)
            }
        };
        let (writes, riders) = (Writes::default(), change.riders);
        let mut leaf = locked.map(|(guard, page, only)| LockedLeaf {
            index: self,
            guard,
            route,
            page,
            only,
            writes,
            riders,
            is_conditional: change.expect.is_some(),
        });
        if let Some(leaf) = &mut leaf {
            let unwanted =
                op.cancel.is_set() || op.pinned.is_some_and(|pin| pin != leaf.guard.session.id());
            if unwanted || !leaf.is_valid() {
                return Err(leaf.give_up(unwanted).await);
            }
        }
        if is_cached {
            self.count_lookup(true);
        }
        Ok(leaf)
    }

    /// Returns the lock, what was read with it, and which bucket that is if it is not all of them.
    async fn lock_route(
        &self,
        op: &mut Op,
        route: Route,
        key: Key<'_>,
        change: Change<'_>,
        is_first_try: bool,
    ) -> Attempt<Option<(Guard<'_>, Page, Option<usize>)>> {
        let (combining, riders) = (self.cluster.tuning.combining, change.riders);
        let offer = |op: &Op| {
            let value = change.value.filter(|value| self.shape.is_inline(key.bytes, value))?;
            let (key, value, cancel) = (key.bytes.into(), value.into(), op.cancel.clone());
            (combining && change.expect.is_none() && riders.is_none()).then(|| Offer {
                number: self.cluster.offers_made.fetch_add(1, SeqCst) + 1,
                route,
                key,
                value,
                cancel,
            })
        };
        let (mut page, mut may_watch) = (Page::new(), is_first_try && self.may_be_absorbed(change));
        loop {
            // With threads queued behind, the whole leaf is read so that their puts can go along.
            // Not so on a first try: it often fails, and a hot server's link is soon full of them.
            let (mut only, mut before) = (None, self.moment());
            let span = |queued: bool| {
                let whole = queued && combining && !may_watch || riders.is_some();
                (only, before) = (Some(key.home).filter(|_| !whole), self.moment());
                only.map_or(0..self.shape.leaf_bytes(), |home| self.shape.bucket_span(home))
            };
            let if_held = if may_watch { IfHeld::Return } else { IfHeld::Wait };
            match Guard::acquire(&self.cluster, op, route.addr, offer, span, &mut *page, if_held)
                .await?
            {
                Acquired::Locked(guard) => return Ok(Some((guard, page, only))),
                Acquired::Served => return Ok(None),
                Acquired::Held(_foremost)
                    if Box::pin(self.is_absorbed(op, route, key, before, &mut page)).await? =>
                {
                    return Ok(None);
                }
                Acquired::Held(_) => may_watch = false,
            }
        }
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

    async fn give_up(&mut self, unwanted: bool) -> Fault {
        self.guard.unlock().await;
        if !unwanted {
            return Fault::Again;
        }
        let reason = "the session in which this write had to be made has ended";
        unavailable(self.guard.session.node, reason).into()
    }

    pub async fn read_whole(&mut self) -> Attempt<()> {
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

    pub async fn find(&mut self, key: Key<'_>, part: Part) -> Attempt<Option<Found>> {
        let mut buckets = key.home..key.home + 1;
        loop {
            let seen_all = buckets.len() > 1 || !follows(Rule::WriterFollowsSpill);
            match self.index.lookup(&self.page, key, buckets, part).await? {
                Lookup::Found(found) => return Ok(Some(found)),
                Lookup::Stale => return Err(self.guard.blame(damaged_record()).await),
                Lookup::Absent if seen_all || !self.leaf().bucket(key.home).has_spilled() => {
                    return Ok(None);
                }
                Lookup::Absent => self.read_whole().await?,
            }
            buckets = 0..self.index.shape.buckets;
        }
    }

    /// Plans the WRITEs for a put, if there is room among the buckets that have been read.
    pub fn plan_put(&mut self, key: Key<'_>, entry: &Entry<'_>, old: Option<Place>) -> bool {
        let berth = match old {
            Some((bucket, slot)) => Some(Berth { bucket, replacing: Some(slot) }),
            None => self.leaf().new_berth(key.home, self.only.is_none()),
        };
        let Some(berth) = berth else { return false };
        if self.is_conditional {
            self.editor().clear_plain(berth.bucket);
        }
        self.editor().put(key.home, berth, entry)
    }

    /// Plans the WRITEs for a delete, and says how many entries that leaves in the bucket.
    pub fn plan_remove(&mut self, key: Key<'_>, place: Place) -> usize {
        self.editor().remove(place, key.home);
        self.leaf().bucket(place.0).len()
    }

    /// Sends the WRITEs planned for `key`, along with those of any queued puts, and unlocks.
    pub async fn commit(&mut self, key: Key<'_>, blocks: &mut [Block]) -> Attempt<()> {
        if !blocks.is_empty() {
            Box::pin(self.guard.write_ahead(blocks)).await?;
        }
        let carried = self.riders.map_or(&[][..], |riders| self.plan_riders(riders));
        let is_written = |other: &[u8]| {
            (other == key.bytes || carried.iter().any(|&(rider, _)| rider == other))
                && follows(Rule::OneWriteOfKeyInBatch)
        };
        let group =
            if self.guard.has_waiters() { self.plan_group(is_written).0 } else { Vec::new() };
        self.send(blocks, group).await?;
        if let Some(riders) = self.riders {
            riders.carried.store(carried.len(), Relaxed);
        }
        Ok(())
    }

    /// Whether [`update_with_group`](Self::update_with_group) suits a put that replaces `old`.
    pub fn may_update_with_group(&self, old: &Found) -> bool {
        self.guard.has_waiters()
            && !self.is_conditional
            && self.riders.is_none()
            && follows(Rule::OneWriteOfKeyInBatch)
            && old.record.is_none()
            && self.leaf().bucket(old.place.0).free_slot().is_some()
    }

    /// Replaces one inline entry with another, as the earliest of the queued puts, and unlocks.
    pub async fn update_with_group(&mut self, key: Key<'_>, value: &[u8]) -> Attempt<()> {
        let (group, planned) = self.plan_group(|_| false);
        if !planned.iter().any(|planned| *planned == key.bytes) {
            let fits = self.plan_extra(key.bytes, value);
            debug_assert!(fits, "the group's inserts leave a slot spare");
        }
        self.send(&mut [], group).await
    }

    async fn send(&mut self, blocks: &mut [Block], group: Group) -> Attempt<()> {
        let writes = self.writes.at(self.route.addr.offset());
        let sent = self.guard.commit(blocks, writes, Then::Unlock).await;
        let result = sent.map_err(|failure| failure.of_commit());
        for waiter in group {
            waiter.answer(match &result {
                Ok(()) => Turn::Served,
                Err(Fault::Fatal(error)) => Turn::Failed(error.clone()),
                Err(_) => Turn::Declined,
            });
        }
        result
    }

    /// Plans the queued puts to this leaf that need no further reads, and returns them with their
    /// keys. Of several to one key, only the latest is written, which leaves the leaf as if each
    /// had been applied in turn. No batch writes a key twice, which absorbing relies on.
    #[cold]
    fn plan_group(&mut self, is_written: impl Fn(&[u8]) -> bool) -> (Group, SmallVec<[Bytes; 4]>) {
        let mut planned = SmallVec::<[Bytes; 4]>::new();
        let (session, lock) = (self.guard.session, self.guard.lock_index());
        let group = session.locks.take_offers(lock, |offer| {
            if offer.route != self.route || offer.cancel.is_set() || is_written(&offer.key) {
                return false;
            }
            if planned.contains(&offer.key) {
                return true;
            }
            let fits = planned.len() < MAX_GROUP && self.plan_extra(&offer.key, &offer.value);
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
        (group, planned)
    }

    #[cold]
    fn plan_riders<'r>(&mut self, riders: &Riders<'r>) -> &'r [(&'r [u8], &'r [u8])] {
        let (index, route) = (self.index, self.route);
        let rides = |&&(key, value): &&(&[u8], &[u8])| {
            index.shape.is_inline(key, value)
                && index.cache.route(key) == Some(route)
                && self.plan_extra(key, value)
        };
        &riders.entries[..riders.entries.iter().take_while(rides).count()]
    }

    /// Plans the put of an inline entry in this leaf's range, if that needs no further reads.
    fn plan_extra(&mut self, key: &[u8], value: &[u8]) -> bool {
        let key = self.index.shape.key(key);
        self.only.is_none_or(|only| only == key.home)
            && self.leaf().berth(key, self.only.is_none()).is_some_and(|berth| {
                self.editor().put(key.home, berth, &Entry::Inline { key: key.bytes, value })
            })
    }
}
