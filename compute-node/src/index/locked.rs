//! A leaf that is locked for one key's write, and the queued puts that go along with it.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use farleaf_common::probe::{Mark, Rule, follows, mark};
use farleaf_macros::also_now;
use smallvec::SmallVec;

use super::lookup::Lookup;
use super::write::Change;
use super::{Index, specialised};
use crate::Bytes;
use crate::cluster::batch::Writes;
use crate::cluster::blocks::Block;
use crate::cluster::lock_queues::{Offer, Turn, Waiter};
use crate::cluster::op::{Attempt, Fault, Op};
use crate::cluster::port::{Now, Port};
use crate::cluster::session::unavailable;
use crate::format::bucket::Bucket;
use crate::format::edit::{Editor, WriteList};
use crate::format::entry::{Entry, Form, Size};
use crate::format::leaf::{Leaf, Place};
use crate::format::node::Route;
use crate::format::note::Note;
use crate::format::page::Page;
use crate::format::record::Part;
use crate::format::shape::{Key, Shape};
use crate::lock::{Claim, Guard, Then};

/// The most keys of queued puts that one batch carries.
const MAX_GROUP: usize = 64;

/// A locked leaf, and what has been read of it.
pub(super) struct LockedLeaf<P: Port> {
    pub guard: Guard<P>,
    route: Route,
    pub page: Page,
    /// Whether all of it has been read, and not just one key's home bucket.
    pub is_whole: bool,
    /// Whether the key was found in a damaged record.
    pub is_damaged: bool,
}

/// The queued puts that a batch carries, and their distinct keys.
#[derive(Default)]
struct Group {
    waiters: Vec<Arc<Waiter<Offer>>>,
    keys: SmallVec<[Bytes; 2]>,
}

/// A batch, and the pool offset of the leaf that it changes.
impl<P: Port> WriteList for (&mut Writes<'_, P>, u64) {
    #[inline(always)]
    fn push(&mut self, at: usize, bytes: &[u8]) {
        self.0.push(self.1 + at as u64, bytes);
    }
}

impl Index {
    /// Locks the leaf at `route`. Returns `None` if a holder of the lock has seen to the put.
    #[also_now]
    #[inline(always)]
    pub(super) async fn lock_leaf<P: Port>(
        &self,
        port: P,
        shape: &Shape,
        op: &Op,
        route: Route,
        key: Key<'_>,
        change: Change<'_>,
    ) -> Attempt<Option<LockedLeaf<P>>> {
        let (tuning, home) = (&self.cluster.tuning, shape.bucket_span(key.home));
        let put =
            change.value.filter(|_| P::WAITS && change.expect.is_none() && change.note.is_plain());
        let (mut page, mut may_watch) = (Page::new(), put.is_some() && tuning.absorbing);
        loop {
            let mut claim = Claim::new(port, route.addr)?;
            if !claim.try_turn() {
                P::may_wait()?;
                // Whether it is inline in the end depends on the leaf's prefix.
                let shape = self.shape_at(route.addr);
                let form = |value| Form::of(shape, key.bytes.len(), key.bytes, value, Note::PLAIN);
                let value = put.filter(|value| tuning.combining && form(value) == Form::Inline);
                let offer = value.map(|value| self.offer(op, route, key.bytes, value));
                if !Box::pin(claim.wait_turn(op, offer)).await? {
                    return Ok(None);
                }
            }
            // With threads queued behind, the whole leaf is read so that their puts can go along.
            // Not so on a first try: it often fails, and a hot server's link is soon full of them.
            let is_whole = claim.has_waiters() && tuning.combining && !may_watch;
            let span = if is_whole { 0..shape.leaf_bytes() } else { home.clone() };
            let (at, before) = (span.start, self.moment());
            if let Some(holder) = claim.try_lock(op, 0, at, &mut page[span.clone()]).await? {
                P::may_wait()?;
                // There is no use in waiting for a leaf that has split since the route was made.
                let has_seal = |read: &[u8]| {
                    Bucket::alone(self.shape_at(route.addr), &read[home.start - at..], key.home)
                        .has_seal(route.seal)
                };
                if std::mem::take(&mut may_watch) && has_seal(&page[span.clone()]) {
                    if Box::pin(self.is_absorbed(op, &claim, route, key, before, &mut page)).await?
                    {
                        return Ok(None);
                    } else if !claim.is_slow() {
                        continue;
                    }
                }
                Box::pin(claim.contend(op, holder, at, &mut page[span], has_seal)).await?;
            }
            return Ok(Some(LockedLeaf {
                guard: claim.won(),
                route,
                page,
                is_whole,
                is_damaged: false,
            }));
        }
    }

    fn offer(&self, op: &Op, route: Route, key: &[u8], value: &[u8]) -> Offer {
        let number = self.cluster.offers_made.fetch_add(1, SeqCst) + 1;
        Offer { number, route, key: key.into(), value: value.into(), cancel: op.cancel.clone() }
    }
}

impl<P: Port> LockedLeaf<P> {
    /// Finds the key and any `value`, reading as much of the leaf as a write of `new` needs. Fails if
    /// the leaf is not the one that the route stands for, or if the write may not be made now.
    #[also_now]
    #[inline(always)]
    pub async fn find(
        &mut self,
        (index, shape): (&Index, &Shape),
        op: &Op,
        key: Key<'_>,
        (new, note): (Option<&[u8]>, Note),
        mut value: Option<&mut Bytes>,
    ) -> Attempt<Option<Place>> {
        let (port, seal, session) = (self.guard.port, self.route.seal, self.guard.session());
        // A write that is dropped from here on has the lock, and so lands before any later one.
        op.check_wanted(&index.cluster)?;
        if P::WAITS {
            session.check_copies()?;
        }
        if op.pinned.is_some_and(|pin| pin != session.id()) {
            let reason = "the session in which this write had to be made has ended";
            return Err(unavailable(session.node, reason).into());
        }
        loop {
            let (image, is_whole) = (&self.page[..], self.is_whole);
            let sight = specialised(
                port,
                shape,
                #[inline(always)]
                |shape| Leaf { shape, image }.sight(seal, key, is_whole),
            );
            let home = Bucket::of(shape, image, key.home);
            let may_be_elsewhere = home.has_spilled() && follows(Rule::WriterFollowsSpill);
            match index
                .lookup(port, sight, Leaf { shape, image }, key, value.as_deref_mut())
                .await?
            {
                Lookup::Found(place) => return Ok(Some(place)),
                Lookup::Invalid => {
                    self.guard.unlock().await;
                    return Err(Fault::Again);
                }
                _ if !is_whole && (may_be_elsewhere || !suits(shape, home, key, new, note)) => {}
                Lookup::Absent => return Ok(None),
                Lookup::Unreadable(place) => {
                    let part = if value.is_some() { Part::Whole } else { Part::Key };
                    let record = Bucket::of(shape, image, place.0).record(place.1);
                    let record = record.ok_or(Fault::Again)?;
                    self.is_damaged =
                        Box::pin(index.may_replace(&self.guard, record, key.bytes, part)).await?;
                    return Ok(self.is_damaged.then_some(place));
                }
            }
            self.guard.read(0, &mut self.page[..shape.leaf_bytes()]).await?;
            self.is_whole = true;
        }
    }

    /// Sends the `edit` of `key`, along with any queued puts, and unlocks. If it `may_yield`, a
    /// queued put of the same key counts as overwriting it, and is written in its place.
    #[also_now]
    #[inline(always)]
    pub async fn commit(
        &mut self,
        shape: &Shape,
        (key, may_yield): (Key<'_>, bool),
        blocks: &mut [Block],
        edit: impl FnOnce(&mut Editor<'_, (&mut Writes<'_, P>, u64)>),
    ) -> Attempt<()> {
        if self.guard.must_write_ahead(blocks) {
            Box::pin(self.guard.write_ahead(blocks)).await?;
        }
        let (route, image, mut group) = (self.route, &mut self.page[..], None);
        let (seal, base, only) =
            (route.seal, route.addr.offset(), (!self.is_whole).then_some(key.home));
        let is_once = follows(Rule::OneWriteOfKeyInBatch);
        let sent = self
            .guard
            .commit(
                blocks,
                Then::Unlock,
                #[inline(always)]
                |guard, writes| {
                    if P::WAITS && may_yield && is_once && guard.has_waiters() {
                        let editor = Editor { shape, seal, image, writes: (&mut *writes, base) };
                        let group: &mut Group = group.insert(Group::default());
                        group.plan(guard, (route, only), &|other| other == key.bytes, editor);
                    }
                    if group.as_ref().is_none_or(|group| group.keys.is_empty()) {
                        specialised(
                            guard.port,
                            shape,
                            #[inline(always)]
                            |shape| {
                                let writes = (&mut *writes, base);
                                edit(&mut Editor { shape, seal, image, writes });
                            },
                        );
                    }
                    if P::WAITS && guard.has_waiters() {
                        let editor = Editor { shape, seal, image, writes: (writes, base) };
                        let is_wanted = |other: &[u8]| other != key.bytes || !is_once;
                        group.get_or_insert_default().plan(
                            guard,
                            (route, only),
                            &is_wanted,
                            editor,
                        );
                    }
                },
            )
            .await;
        let sent = sent.map_err(|failure| failure.of_commit());
        if let Some(group) = group {
            group.answer(&sent);
        }
        sent
    }

    /// Puts `entry` at the key's `home`, or in place of an `old` one, where it first has to bring
    /// the free bytes together. Then it unlocks.
    #[also_now]
    #[inline(never)]
    pub async fn compact_and_put(
        &mut self,
        shape: &Shape,
        op: &Op,
        (home, old, is_conditional): (usize, Option<Place>, bool),
        entry: &Entry<'_>,
        blocks: &mut [Block],
    ) -> Attempt<()> {
        let (bucket, replacing) = (old.map_or(home, |old| old.0), old.map(|old| old.1));
        let (seal, image) = (self.route.seal, &mut self.page[..]);
        let mut editor = Editor { shape, seal, image, writes: () };
        if is_conditional {
            editor.clear_plain(bucket);
        }
        editor.compact_and_put(bucket, replacing, entry);
        mark(Mark::BucketCompacted);
        let span = shape.bucket_span(bucket);
        let rewrite =
            self.guard.rewrite_from(op, blocks, (span.start, &self.page[span]), Then::Unlock);
        Box::pin(rewrite).await?.map_err(|failure| failure.of_commit())
    }
}

/// Whether `home` has room for any `new` value of a key that it does not hold.
#[inline(always)]
fn suits(shape: &Shape, home: Bucket<'_>, key: Key<'_>, new: Option<&[u8]>, note: Note) -> bool {
    let Some(new) = new else { return true };
    home.has_room(Size::of(shape, home.prefix(), key.bytes, new, note))
}

impl Group {
    /// Plans the queued puts of wanted keys that need no further reads, given the `only` bucket that
    /// has been read, if not all have. Of several to one key only the latest is written, which
    /// leaves the leaf as if each had been applied in turn. No batch writes a key twice, which
    /// absorbing relies on.
    #[cold]
    fn plan<P: Port>(
        &mut self,
        guard: &Guard<P>,
        (route, only): (Route, Option<usize>),
        is_wanted: &dyn Fn(&[u8]) -> bool,
        mut editor: Editor<'_, impl WriteList>,
    ) {
        let keys = &mut self.keys;
        let waiters = guard.take_offers(|offer| {
            if offer.route != route || offer.cancel.is_set() || !is_wanted(&offer.key) {
                return false;
            }
            if keys.contains(&offer.key) {
                return true;
            }
            let (key, value) = (editor.shape.key(&offer.key), &offer.value);
            let is_known = keys.len() < MAX_GROUP && only.is_none_or(|only| only == key.home);
            let berth = is_known.then(|| editor.leaf().berth(key, value, only.is_none())).flatten();
            if let Some(berth) = berth {
                editor.put(
                    key.fingerprint,
                    berth,
                    &Entry::Inline { key: key.bytes, value, note: Note::PLAIN },
                );
                keys.push(offer.key.clone());
            }
            berth.is_some()
        });
        if !waiters.is_empty() {
            mark(Mark::WritesCombined);
            guard.port.tally().combined_writes.add(waiters.len());
        }
        self.waiters.extend(waiters);
        if !follows(Rule::GroupAnsweredAfterBatch) {
            self.answer(&Ok(()));
        }
    }

    fn answer(&self, sent: &Attempt<()>) {
        for waiter in &self.waiters {
            waiter.answer(match sent {
                Ok(()) => Turn::Served,
                Err(Fault::Fatal(error)) => Turn::Failed(error.clone()),
                Err(_) => Turn::Declined,
            });
        }
    }
}
