//! A put that finds its leaf locked, and sees another put overwrite its key, need write nothing.
//!
//! It takes effect just before that other put, where nobody can have seen it. This is how puts of
//! one hot key combine across clients. The other put must be unconditional: a compare-and-swap
//! relied on the value that it replaced, so nothing can be slipped in before it.

use farleaf_common::probe::{Mark, Rule, follows, mark};

use super::Index;
use super::write::Change;
use crate::Bytes;
use crate::format::node::Route;
use crate::format::page::Page;
use crate::format::shape::Key;

/// How often a bucket is read again. A holder commits within a round trip of taking the lock.
const LOOKS: u32 = 2;

/// A key as one valid read of its bucket showed it.
struct Sighting {
    bucket: usize,
    stamp: u32,
    is_plain: bool,
    /// Its slot and its value. Under one stamp, only a put changes either.
    entry: (usize, Bytes),
}

impl Index {
    pub(super) fn may_be_absorbed(&self, change: Change<'_>) -> bool {
        matches!(change, Change { expect: None, value: Some(_), riders: None })
            && self.cluster.tuning.absorbing
    }

    /// Whether an unconditional put of `key` commits after the read of its home bucket that is in
    /// `page`, which must have been posted after this operation began.
    pub(super) async fn is_absorbed(&self, route: Route, key: Key<'_>, page: &mut Page) -> bool {
        let absorbed = self.watch(route, key, page).await.is_some();
        if absorbed {
            mark(Mark::PutAbsorbed);
            self.cluster.tallies.mine().absorbed_puts.add(1);
        }
        absorbed
    }

    async fn watch(&self, route: Route, key: Key<'_>, page: &mut Page) -> Option<()> {
        let first = match self.sight(route, key, page, key.home) {
            Some(first) => first,
            None if self.leaf(&**page).bucket(key.home).has_spilled() => {
                self.cluster.read(route.addr, &mut page[..self.shape.leaf_bytes()]).await.ok()?;
                (0..self.shape.buckets).find_map(|bucket| self.sight(route, key, page, bucket))?
            }
            None => return None,
        };
        for _ in 0..if first.is_plain { LOOKS } else { 0 } {
            let span = self.shape.bucket_span(first.bucket);
            self.cluster.read(route.addr.plus(span.start), &mut page[span]).await.ok()?;
            let now = self.sight(route, key, page, first.bucket).filter(|now| now.is_plain)?;
            if now.stamp != first.stamp && follows(Rule::EqualStamps) {
                return None;
            }
            if now.entry != first.entry || !follows(Rule::AbsorbedOnlyByLaterPut) {
                return Some(());
            }
        }
        None
    }

    fn sight(&self, route: Route, key: Key<'_>, page: &Page, index: usize) -> Option<Sighting> {
        let bucket = Some(self.leaf(&**page).bucket(index)).filter(|it| it.is_valid(route.seal))?;
        let slot = bucket.find_inline(key.bytes)?;
        let (stamp, is_plain) = (bucket.stamp(), bucket.is_plain());
        Some(Sighting { bucket: index, stamp, is_plain, entry: (slot, bucket.inline_value(slot)) })
    }
}
