//! Removing expired entries that nobody reads, at the pace at which expiring ones are written.
//!
//! A scan removes each expired entry that it meets. So a writer now and then scans the next few
//! leaves, about four entries for each that it writes, and goes round the tree for ever.

use farleaf_common::probe::{Mark, mark};

use futures_util::future::BoxFuture;

use super::scan::Cursor;
use super::{Index, shrug};
use crate::Result;
use crate::cluster::op::{Op, retry};
use crate::format::keys::{KeyRange, Seek};
use crate::format::note::Held;

/// One round of reaping is due for about so many writes, or so many bytes of values.
const WRITES_PER_ROUND: u64 = 64;
const BYTES_PER_ROUND: u64 = 256 << 10;
const LEAVES_PER_ROUND: usize = 8;
/// The rounds that a write makes before it calls the pool full.
const ROUNDS_WHEN_FULL: usize = 32;

impl Index {
    /// Draws whether the write of an expiring value of `len` bytes brings on a round. No count is
    /// kept, so clients that write just a few entries each do their share.
    pub(super) fn is_reaping_due(&self, len: usize) -> bool {
        let weight = (BYTES_PER_ROUND / WRITES_PER_ROUND).max(len as u64);
        self.cluster.host.random() % BYTES_PER_ROUND < weight
    }

    /// Reaps as much as is due for having written these values.
    pub(super) fn pay_for<'a>(
        &self,
        written: impl Iterator<Item = &'a Held>,
    ) -> impl Future<Output = ()> + Send + '_ {
        let due =
            written.filter(|held| held.expiry.is_some() && self.is_reaping_due(held.value.len()));
        self.reap(due.count())
    }

    /// Looks for room for an expiring write that has found the pool full.
    pub async fn reap_for_room(&self) {
        self.reap(ROUNDS_WHEN_FULL).await;
    }

    pub(super) async fn reap(&self, rounds: usize) {
        for _ in 0..rounds {
            mark(Mark::Reaped);
            if shrug(self.reap_once().await).is_none() {
                return;
            }
        }
    }

    fn reap_once(&self) -> BoxFuture<'_, Result<()>> {
        Box::pin(async move {
            let mut op = Op::new(&self.cluster);
            let range = match self.next_to_reap() {
                Some(range) => range,
                None => {
                    let from = self.reaped_up_to.lock().clone().unwrap_or_default();
                    let leaf = retry!(&self.cluster, op, self.find(&op, Seek::At(&from), 0).await)?;
                    *self.reaped_up_to.lock() = Some(leaf.range.high.clone().unwrap_or_default());
                    leaf.range
                }
            };
            self.for_each(Cursor::new(range).keys_only(), |_, _| {}).await
        })
    }

    /// Takes the range of the next few leaves, if the cache knows it.
    fn next_to_reap(&self) -> Option<KeyRange> {
        let mut place = self.reaped_up_to.lock();
        let low =
            place.get_or_insert_with(|| self.cache.somewhere(self.cluster.host.random())).clone();
        let mut end = None;
        self.cache.run(Seek::At(&low), (false, LEAVES_PER_ROUND), drop, |_, leaf| {
            end = Some(leaf.high);
            true
        });
        let high = end?;
        *place = Some(high.clone().unwrap_or_default());
        Some(KeyRange { low, high })
    }
}
