//! Lets gets of one hot bucket share a READ.
//!
//! A group closes before its READ is posted, so each member gets bytes that were read after it
//! began. Joining a READ already in flight could return a value older than an acknowledged put.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

use farleaf_common::probe::{Mark, Rule, follows, mark};
use farleaf_fabric::sync::Mutex;
use farleaf_fabric::{BoxFuture, Shared, Verb, WeakShared};

use super::Cluster;
use super::batch::Failure;
use super::op::{Attempt, yield_once};
use super::session::Session;

const COUNTER_BITS: u32 = 11;
/// A bucket is hot when this many READs of it are already under way.
const HOT_READERS: u32 = 2;

type GroupRead = BoxFuture<Result<Arc<[u8]>, Failure>>;

pub(crate) struct SharedReads {
    /// READs under way, by a hash of their offset.
    readers: Box<[AtomicU32]>,
    /// Groups that can still be joined, by offset and length. Whichever member is polled drives
    /// the READ, so a member that is dropped or neglected holds up nobody.
    open: Mutex<BTreeMap<(u64, usize), WeakShared<GroupRead>>>,
}

impl Default for SharedReads {
    fn default() -> Self {
        let readers = (0..1 << COUNTER_BITS).map(|_| AtomicU32::new(0)).collect();
        Self { readers, open: Mutex::default() }
    }
}

struct Reading<'a>(&'a AtomicU32);

impl Drop for Reading<'_> {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Relaxed);
    }
}

impl Session {
    /// One READ, which is shared with other threads if they are reading the same bytes.
    pub async fn read_shared(
        self: &Arc<Self>,
        cluster: &Cluster,
        offset: u64,
        into: &mut [u8],
    ) -> Attempt<()> {
        let counter = offset.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (64 - COUNTER_BITS);
        let reading = Reading(&self.shared_reads.readers[counter as usize]);
        if reading.0.fetch_add(1, Relaxed) < HOT_READERS {
            return Ok(self.run(&mut [Verb::Read { offset, into }]).await?);
        }
        let group = self.join_group(cluster, offset, into.len());
        into.copy_from_slice(&group.await?);
        Ok(())
    }

    fn join_group(
        self: &Arc<Self>,
        cluster: &Cluster,
        offset: u64,
        len: usize,
    ) -> Shared<GroupRead> {
        let mut open = self.shared_reads.open.lock();
        if let Some(group) = open.get(&(offset, len)).and_then(WeakShared::upgrade) {
            mark(Mark::ReadShared);
            cluster.tallies.mine().shared_reads.add(1);
            return group;
        }
        let session = self.clone();
        let read: GroupRead = Box::pin(async move {
            // The other futures of this thread may join meanwhile.
            yield_once().await;
            let close = || drop(session.shared_reads.open.lock().remove(&(offset, len)));
            if follows(Rule::GroupClosesBeforePost) {
                close();
            }
            let mut bytes = vec![0; len];
            let done = session.run(&mut [Verb::Read { offset, into: &mut bytes }]).await;
            if !follows(Rule::GroupClosesBeforePost) {
                close();
            }
            done.map(|()| bytes.into())
        });
        let group = Shared::new(read);
        open.extend(group.downgrade().map(|weak| ((offset, len), weak)));
        group
    }
}
