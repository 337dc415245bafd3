//! Put, delete and compare-and-swap: lock and read a bucket, then write a slot and its commit word.

use std::ops::ControlFlow::{self, Break, Continue};

use super::Index;
use super::get::Found;
use super::hints::Unhinted;
use super::locked::{LockedLeaf, Riders, Start};
use crate::cluster::op::{Attempt, Op, retry};
use crate::format::bucket::Entry;
use crate::format::edit::{Editor, OnePut};
use crate::format::leaf::Leaf;
use crate::format::node::Route;
use crate::format::page::Page;
use crate::format::record::Part;
use crate::format::shape::{Key, Shape};
use crate::lock::{Guard, Swift};
use crate::{Bytes, Result};

/// A delete that leaves at most this many entries in a bucket looks at whether to merge the leaf.
const SPARSE_BUCKET: usize = 2;

/// What a write does to its key.
#[derive(Clone, Copy)]
pub(crate) struct Change<'a> {
    /// If there is a condition: the value that the key must have, or `None` for it to be absent.
    pub expect: Option<Option<&'a [u8]>>,
    /// The new value, or `None` to delete the key.
    pub value: Option<&'a [u8]>,
    pub riders: Option<&'a Riders<'a>>,
}

impl<'a> Change<'a> {
    pub const DELETE: Self = Self { expect: None, value: None, riders: None };

    pub fn put(value: &'a [u8]) -> Self {
        Self { expect: None, value: Some(value), riders: None }
    }

    pub fn swap(expect: Option<&'a [u8]>, value: Option<&'a [u8]>) -> Self {
        Self { expect: Some(expect), value, riders: None }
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

impl Index {
    pub async fn write(&self, op: &mut Op, key: &[u8], change: Change<'_>) -> Result<Outcome> {
        self.shape.admit(key, change.value.unwrap_or_default())?;
        let key = self.shape.key(key);
        let mut start = match (self.cache.route(key.bytes), change) {
            (Some(route), Change { expect: None, value: Some(value), riders: None })
                if self.shape.is_inline(key.bytes, value) =>
            {
                match self.put_swiftly(op, route, key, value).await? {
                    Break(()) => return Ok(Outcome::Done),
                    Continue(start) => start,
                }
            }
            (route, _) => route.map_or(Start::Unknown, Start::Cached),
        };
        let (outcome, sequel) = retry!(&self.cluster, op, {
            self.try_write(op, std::mem::replace(&mut start, Start::Unknown), key, change).await
        })?;
        match sequel {
            Sequel::Nothing => {}
            Sequel::AddHint(new) => self.add_hint(op, 0, new.separator, new.child).await,
            Sequel::Shrink => Box::pin(self.shrink(op, key.bytes)).await,
        }
        Ok(outcome)
    }

    /// Puts an inline entry in the cached leaf if nothing is in the way, or says how far it got.
    async fn put_swiftly(
        &self,
        op: &mut Op,
        route: Route,
        key: Key<'_>,
        value: &[u8],
    ) -> Result<ControlFlow<(), Start<'_>>> {
        let (span, mut page, before) =
            (self.shape.bucket_span(key.home), Page::new(), self.moment());
        let plan = |page: &mut Page| {
            if op.cancel.is_set() {
                return None;
            }
            self.shape.specialised(
                #[inline(always)]
                |shape| plan_at_home(shape, route, key, value, page),
            )
        };
        match Guard::swiftly(&self.cluster, route.addr, span, &mut page, plan).await {
            Swift::Sent(Ok(())) => {}
            Swift::Sent(Err(failure)) => {
                op.recover(&self.cluster, failure.of_commit()).await?;
                return Ok(Continue(Start::Cached(route)));
            }
            Swift::Locked(guard) => return Ok(Continue(Start::Locked(route, guard, page))),
            Swift::Held(foremost) if self.may_be_absorbed(Change::put(value)) => {
                let absorbed = Box::pin(self.is_absorbed(op, route, key, before, &mut page)).await;
                drop(foremost);
                if !matches!(absorbed, Ok(true)) {
                    if let Err(fault) = absorbed {
                        op.recover(&self.cluster, fault).await?;
                    }
                    return Ok(Continue(Start::Contended(route)));
                }
            }
            Swift::Held(_) | Swift::Busy => return Ok(Continue(Start::Cached(route))),
        }
        self.count_lookup(true);
        Ok(Break(()))
    }

    async fn try_write<'a>(
        &'a self,
        op: &mut Op,
        start: Start<'a>,
        key: Key<'_>,
        change: Change<'a>,
    ) -> Attempt<(Outcome, Sequel)> {
        let Some(mut leaf) = self.lock_leaf_for(op, start, key, change).await? else {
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
            (None, Some(old)) => {
                let is_sparse = leaf.plan_remove(key, old.place) <= SPARSE_BUCKET;
                leaf.commit(key, &mut []).await?;
                (Outcome::Done, if is_sparse { Sequel::Shrink } else { Sequel::Nothing })
            }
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
            if old.is_some_and(|old| leaf.may_update_with_group(old)) {
                return leaf.update_with_group(key, value).await.map(|()| Sequel::Nothing);
            }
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
        leaf.commit(key, &mut blocks).await.map(|()| Sequel::Nothing)
    }
}

/// Plans the put of an inline entry, if its home bucket is valid and is all that the put needs.
#[inline(always)]
fn plan_at_home(
    shape: &Shape,
    route: Route,
    key: Key<'_>,
    value: &[u8],
    page: &mut Page,
) -> Option<OnePut> {
    let (leaf, mut writes) = (Leaf { shape, image: &**page }, OnePut::default());
    if !leaf.bucket(key.home).is_valid(route.seal) {
        return None;
    }
    let berth = leaf.berth(key, false)?;
    let mut editor = Editor { shape, seal: route.seal, image: &mut **page, writes: &mut writes };
    editor.put(key.home, berth, &Entry::Inline { key: key.bytes, value }).then_some(writes)
}
