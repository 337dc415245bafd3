//! Put, delete and compare-and-swap: lock and read a bucket, then write a slot and its commit word.

use std::sync::atomic::Ordering::Relaxed;

use farleaf_common::ids::FarAddr;
use farleaf_common::probe::{Rule, follows};
use farleaf_macros::also_now;

use super::Index;
use super::hints::Unhinted;
use super::locked::LockedLeaf;
use super::shrink::Thinned;
use crate::cluster::close::Busy;
use crate::cluster::op::{Attempt, Effort, Fault, Op};
use crate::cluster::port::{Now, Port, Ready};
use crate::counters::latencies::Call;
use crate::format::bucket::Bucket;
use crate::format::entry::{Entry, Form};
use crate::format::leaf::{Leaf, Place, Room};
use crate::format::node::{self, Route};
use crate::format::note::Note;
use crate::format::record::RecordRef;
use crate::format::shape::{Key, Shape, WORD};
use crate::sync::epoch;
use crate::{Bytes, Error, Result};

/// A delete that leaves at most this many entries in a bucket with slots, or none in a packed one,
/// looks at whether to merge the leaf.
const SPARSE_BUCKET: usize = 2;

/// What a write does to its key.
#[derive(Clone, Copy)]
pub(crate) struct Change<'a> {
    /// If there is a condition: the value that the key must have, or `None` for it to be absent.
    pub expect: Option<Option<&'a [u8]>>,
    /// The new value, or `None` to delete the key.
    pub value: Option<&'a [u8]>,
    /// When the new value expires.
    pub note: Note,
}

impl<'a> Change<'a> {
    pub const DELETE: Self = Self { expect: None, value: None, note: Note::PLAIN };

    pub fn put(value: &'a [u8]) -> Self {
        Self { expect: None, value: Some(value), note: Note::PLAIN }
    }

    pub fn swap(expect: Option<&'a [u8]>, value: Option<&'a [u8]>) -> Self {
        Self { expect: Some(expect), value, note: Note::PLAIN }
    }
}

/// What a write found.
#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Outcome {
    Done,
    /// There was no key to delete.
    Absent,
    /// The condition did not hold, and this is the key's value.
    Mismatch(Box<Option<Bytes>>),
}

/// What is left for [`Index::follow_up`] once the lock is released. It never changes the outcome.
pub(crate) enum Sequel {
    AddHints(Vec<Unhinted>),
    Shrink(Vec<Thinned>),
    /// A damaged record of this key has been replaced, and other leaves may still name it.
    Forget(RecordRef, Bytes),
    /// It is this writer's turn to remove some expired entries.
    Reap,
}

impl Sequel {
    pub(super) fn shrink(leaf: FarAddr, key: &[u8]) -> Self {
        Self::Shrink(vec![Thinned { leaf, key: key.into() }])
    }

    /// The same sequels, which are in key order: all the hints in one go, and then all the merges.
    pub fn together(sequels: Vec<Self>) -> Vec<Self> {
        let (mut hints, mut leaves, mut others) = (Vec::new(), Vec::new(), Vec::new());
        for sequel in sequels {
            match sequel {
                Self::AddHints(more) => hints.extend(more),
                Self::Shrink(more) => leaves.extend(more),
                other => others.push(other),
            }
        }
        [Self::AddHints(hints), Self::Shrink(leaves)].into_iter().chain(others).collect()
    }
}

impl Index {
    /// Tries a write on the ready port. Unless a fault is fatal, it has written nothing.
    #[inline(always)]
    pub fn write_now(
        &self,
        key: &[u8],
        change: Change<'_>,
        sequels: &mut Vec<Sequel>,
    ) -> Attempt<Outcome> {
        let Change { expect, value, note } = change;
        if !self.cluster.has_ready.load(Relaxed)
            || self.shape.admit(key, value.unwrap_or_default()).is_err()
        {
            return Err(Fault::Wait);
        }
        self.shape.specialised(
            #[inline(always)]
            move |shape| match (expect, value) {
                (None, Some(value))
                    if (key.len(), value.len()) == (WORD, WORD) && note.is_plain() =>
                {
                    self.route_and_write(shape, &key[..WORD], Change::put(&value[..WORD]), sequels)
                }
                _ => self.route_and_write(shape, key, Change { expect, value, note }, sequels),
            },
        )
    }

    #[inline(always)]
    fn route_and_write(
        &self,
        shape: &Shape,
        key: &[u8],
        change: Change<'_>,
        sequels: &mut Vec<Sequel>,
    ) -> Attempt<Outcome> {
        let pin = &epoch::pin();
        let Some((port, route, key)) = self.route_ready(shape, key, pin) else {
            return Err(Fault::Wait);
        };
        // The lock's CAS is the fence between this and the look at whether the client is closing.
        port.tally.begin_work();
        let written = if node::is_packed(route.addr) {
            self.write_packed(port, (route, key, change), sequels)
        } else {
            self.try_write_now(port, shape, &Op::PLAIN, (route, key, change), sequels)
        };
        port.tally.end_work();
        port.tally.cache_hits.add(written.is_ok().into());
        written
    }

    #[inline(never)]
    fn write_packed(
        &self,
        port: Ready<'_>,
        (route, key, change): (Route, Key<'_>, Change<'_>),
        sequels: &mut Vec<Sequel>,
    ) -> Attempt<Outcome> {
        self.packed.specialised_packed(
            #[inline(always)]
            |shape| {
                let write = (route, key.in_leaf_of(shape), change);
                self.try_write_now(port, shape, &Op::PLAIN, write, sequels)
            },
        )
    }

    /// Writes on the queued port, whatever the cache holds.
    pub async fn write(&self, op: &mut Op, key: &[u8], change: Change<'_>) -> Result<Outcome> {
        let mut may_reap = change.note.expiry().is_some();
        self.shape.admit(key, change.value.unwrap_or_default())?;
        let _busy = Busy::unless_closing(&*self.cluster)?;
        let (key, mut sequels, _timer) = (self.shape.key(key), Vec::new(), self.time(Call::Write));
        self.cluster.caches.records.prefetch(key.hash);
        let (mut route, mut stale, mut misses) = (self.cache.route(key.bytes), None, 0);
        let outcome = loop {
            let attempt = async {
                let route = match route {
                    Some(route) => route,
                    None => {
                        misses += 1;
                        *route.insert(Box::pin(self.reroute(op, key.bytes, stale, misses)).await?)
                    }
                };
                let shape = self.shape_at(route.addr);
                let write = (route, key.in_leaf_of(shape), change);
                self.try_write(self.port(), shape, op, write, &mut sequels).await
            };
            let recovered = match attempt.await {
                Ok(outcome) => break outcome,
                Err(Fault::Unsettled) => {
                    match Box::pin(self.write_settled(op, key.bytes, change)).await {
                        Ok(outcome) => break outcome,
                        Err(error) => Err(error),
                    }
                }
                Err(fault) => {
                    stale = route.take_if(|_| matches!(fault, Fault::Again)).or(stale);
                    op.recover(&self.cluster, fault).await
                }
            };
            match recovered {
                Err(Error::PoolFull { .. }) if std::mem::take(&mut may_reap) => {
                    Box::pin(self.reap_for_room()).await;
                    *op = op.again();
                }
                recovered => recovered?,
            }
        };
        self.count_lookup(misses == 0);
        if !sequels.is_empty() {
            Box::pin(self.follow_up(sequels)).await;
        }
        Ok(outcome)
    }

    /// The put, the delete and the compare-and-swap. `shape` is the leaf's, and on the ready port
    /// it is a constant.
    #[also_now]
    #[inline(always)]
    async fn try_write<P: Port>(
        &self,
        port: P,
        shape: &Shape,
        op: &Op,
        (route, key, change): (Route, Key<'_>, Change<'_>),
        sequels: &mut Vec<Sequel>,
    ) -> Attempt<Outcome> {
        let Some(mut leaf) = self.lock_leaf(port, shape, op, route, key, change).await? else {
            return Ok(Outcome::Done);
        };
        let (mut found, is_conditional) = (Bytes::default(), change.expect.is_some());
        let old = leaf
            .find(
                (self, shape),
                op,
                key,
                (change.value, change.note),
                is_conditional.then_some(&mut found),
            )
            .await?;
        let old = old.map(
            #[inline(always)]
            |place| (place, Bucket::of(shape, &*leaf.page, place.0).record(place.1)),
        );
        if let Some(((bucket, slot), record)) = old
            && (shape.is_packed() || record.is_some())
            && let note = Bucket::of(shape, &*leaf.page, bucket).note(slot)
            && !note.is_plain()
            && (note.is_wrapped() || is_conditional || change.value.is_none())
            && !leaf.is_damaged
        {
            leaf.guard.unlock().await;
            return Err(Fault::Unsettled);
        }
        if change.expect.is_some_and(|expect| expect != old.map(|_| &*found)) {
            leaf.guard.unlock().await;
            return Ok(Outcome::Mismatch(Box::new(old.map(|_| found))));
        }
        let committed = match (change.value, old) {
            (Some(value), _) => {
                let put = (key, value, change.note, is_conditional);
                self.put(shape, op, &mut leaf, put, old, sequels).await
            }
            (None, Some((place, _))) => self.delete(shape, &mut leaf, key, place, sequels).await,
            (None, None) => {
                leaf.guard.unlock().await;
                return Ok(Outcome::Absent);
            }
        };
        if let Some((_, Some(record))) = old
            && (committed.is_ok()
                || !follows(Rule::OldBlockOutlastsUnknown) && is_unknown(&committed))
        {
            if leaf.is_damaged {
                self.cluster.free_record(record);
                sequels.push(Sequel::Forget(record, key.bytes.into()));
            } else {
                self.recycle(leaf.guard.session(), record);
            }
        }
        if let (Some(value), Some(_), Ok(())) = (change.value, change.note.expiry(), &committed) {
            sequels.extend(self.is_reaping_due(value.len()).then_some(Sequel::Reap));
        }
        committed.map(|()| Outcome::Done)
    }

    /// Commits a value, in place of the entry at `old` if there is one.
    #[also_now]
    #[inline(always)]
    async fn put<P: Port>(
        &self,
        shape: &Shape,
        op: &Op,
        leaf: &mut LockedLeaf<P>,
        (key, value, note, is_conditional): (Key<'_>, &[u8], Note, bool),
        old: Option<(Place, Option<RecordRef>)>,
        sequels: &mut Vec<Sequel>,
    ) -> Attempt<()> {
        let (image, is_whole) = (Leaf { shape, image: &*leaf.page }, leaf.is_whole);
        let (place, old_record) = (old.map(|old| old.0), old.and_then(|old| old.1));
        let prefix = image.bucket(key.home).prefix();
        let form = Form::of(shape, prefix, key.bytes, value, note);
        let size = form.size(prefix, key.bytes, value, note);
        let outgrows_slots =
            form != Form::Inline && !shape.is_packed() && shape.may_pack() && old_record.is_none();
        let room =
            if outgrows_slots { Room::Full } else { image.room(key.home, size, place, is_whole) };
        if let Room::Full = room {
            let put = self.split_and_put(op, leaf, (key.bytes, value, note), old_record);
            sequels.extend(Box::pin(put).await?);
            return Ok(());
        }
        let (mut entry, mut block) = (Entry::Inline { key: key.bytes, value, note }, None);
        if form != Form::Inline {
            let guard = &leaf.guard;
            let new =
                self.new_record(form, guard.addr, Some(guard.session()), (key, value, note))?;
            (entry, block) = (new.0, Some(new.1));
        }
        let blocks = block.as_mut_slice();
        let Room::Berth(berth) = room else {
            let put = (key.home, place, is_conditional);
            // It lends a copy, so that `entry` can stay in registers on the usual path.
            return leaf.compact_and_put(&self.packed, op, put, &{ entry }, blocks).await;
        };
        let may_yield = matches!(old, Some((_, None))) && blocks.is_empty() && !is_conditional;
        leaf.commit(
            shape,
            (key, may_yield),
            blocks,
            #[inline(always)]
            |editor| {
                if is_conditional {
                    editor.clear_plain(berth.bucket);
                }
                if !follows(Rule::UpdateStaysInBucket)
                    && let (Some((old, _)), true) = (old, is_whole)
                    && let Some(other) =
                        editor.leaf().roomiest(size).filter(|it| it.bucket != old.0)
                {
                    editor.put(key.fingerprint, other, &entry);
                    return editor.remove(old, key.fingerprint, key.bytes);
                }
                editor.put(key.fingerprint, berth, &entry);
            },
        )
        .await
    }

    #[also_now]
    #[inline(always)]
    async fn delete<P: Port>(
        &self,
        shape: &Shape,
        leaf: &mut LockedLeaf<P>,
        key: Key<'_>,
        place: Place,
        sequels: &mut Vec<Sequel>,
    ) -> Attempt<()> {
        if !follows(Rule::DeleteAllocatesNothing) {
            self.new_inner_block()?;
        }
        let sparse = if shape.is_packed() { 0 } else { SPARSE_BUCKET };
        let is_sparse = Leaf { shape, image: &*leaf.page }.bucket(place.0).len() <= sparse + 1;
        leaf.commit(
            shape,
            (key, false),
            &mut [],
            #[inline(always)]
            |editor| editor.remove(place, key.fingerprint, key.bytes),
        )
        .await?;
        sequels.extend(is_sparse.then(|| Sequel::shrink(leaf.guard.addr, key.bytes)));
        Ok(())
    }

    pub async fn follow_up(&self, sequels: Vec<Sequel>) {
        let Ok(_busy) = Busy::unless_closing(&*self.cluster) else { return };
        for sequel in sequels {
            let op = Op::new(&self.cluster).aside(Effort::Best);
            match sequel {
                Sequel::AddHints(new) => self.add_hints(&op, 0, new).await,
                Sequel::Shrink(leaves) => self.shrink(&leaves).await,
                Sequel::Forget(record, key) => Box::pin(self.forget(record, key)).await,
                Sequel::Reap => self.reap(1).await,
            }
        }
    }
}

fn is_unknown<T>(attempt: &Attempt<T>) -> bool {
    matches!(attempt, Err(Fault::Fatal(error)) if error.is_outcome_unknown())
}
