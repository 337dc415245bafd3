//! Giving blocks back to their servers, in batches.

use std::sync::Arc;

use farleaf_common::block::{Lent, Returned, Tag};
use farleaf_common::control::{MAX_BLOCKS_PER_MESSAGE, Request};
use farleaf_common::ids::FarAddr;
use farleaf_common::probe::{Mark, mark};
use farleaf_fabric::sync::Mutex;
use futures_util::FutureExt;

use super::Cluster;
use super::op::{Effort, Op};
use super::region::Region;
use super::session::Session;
use super::spares::Spare;
use crate::Error;
use crate::format::node::NodeRef;
use crate::format::record::RecordRef;
use crate::sync::epoch;

/// Frees are sent when this many bytes, or a batch of blocks, are waiting, or else after a while.
const BATCH_BYTES: u64 = 1 << 20;

/// A region's blocks that nothing names any more, and the sum of their sizes.
#[derive(Default)]
pub(crate) struct Frees(Mutex<(Vec<Returned>, u64)>);

impl Frees {
    pub fn is_empty(&self) -> bool {
        self.0.lock().0.is_empty()
    }

    fn take(&self) -> Vec<Returned> {
        std::mem::take(&mut *self.0.lock()).0
    }
}

impl Session {
    /// Returns blocks that were leased through this session and never became part of a tree.
    pub fn return_leases(self: &Arc<Self>, leases: &[Lent]) {
        let returned = |lent: &Lent| Returned { offset: lent.offset, tag: lent.incarnation.into() };
        for blocks in leases.chunks(MAX_BLOCKS_PER_MESSAGE) {
            drop(self.call(Request::Free(blocks.iter().map(returned).collect())));
        }
    }
}

impl Cluster {
    pub fn free_record(self: &Arc<Self>, record: RecordRef) {
        self.free(record.addr, record.tag, record.block_bytes());
    }

    /// Frees a record that `session` has just replaced, or keeps its block for that session's puts.
    #[inline]
    pub fn recycle(self: &Arc<Self>, session: &Session, record: RecordRef) {
        if record.has_key || record.addr.region() != session.region {
            return self.free_record(record);
        }
        let block = Returned { offset: record.addr.offset(), tag: record.tag };
        let spare = Spare { size: record.block_bytes(), block };
        session.spares.keep(spare, session.allowance(), |old| self.free_spare(session, old));
    }

    /// Frees a session's spare blocks: `all`, or those of threads that have stopped putting.
    pub fn free_spares(self: &Arc<Self>, session: &Session, all: bool) {
        session.spares.clear(all).into_iter().for_each(|spare| self.free_spare(session, spare));
    }

    fn free_spare(self: &Arc<Self>, session: &Session, Spare { size, block }: Spare) {
        self.free(FarAddr::new(session.region, block.offset), block.tag, size);
    }

    pub fn free_node(self: &Arc<Self>, node: NodeRef, bytes: usize) {
        self.free(node.addr, node.incarnation.into(), bytes as u32);
    }

    /// Frees a block that an acknowledged commit has left unnamed.
    fn free(self: &Arc<Self>, addr: FarAddr, tag: Tag, bytes: u32) {
        let Some(region) = self.region(addr.region()) else {
            // The block is on a server that joined after this client last looked.
            let cluster = self.clone();
            return self.spawn(async move {
                let op = Op::new(&cluster).aside(Effort::Owed);
                if cluster.connect(&op, addr.region()).await.is_ok() {
                    cluster.free(addr, tag, bytes);
                }
            });
        };
        let allowance = region.borrow_session(&epoch::pin()).map(|session| session.allowance());
        // A node that is being drained allows nothing, and would fall behind with a request a block.
        let batch_bytes = allowance.filter(|&it| it > 0).unwrap_or(BATCH_BYTES).min(BATCH_BYTES);
        let mut frees = region.frees.0.lock();
        frees.0.push(Returned { offset: addr.offset(), tag });
        frees.1 += u64::from(bytes);
        let due = frees.0.len() >= self.tuning.free_batch_blocks || frees.1 >= batch_bytes;
        let is_first = frees.0.len() == 1;
        drop(frees);
        if due {
            self.send_frees(region);
        } else if is_first {
            let (cluster, region) = (Arc::downgrade(self), region.clone());
            let wait = self.host.sleep(self.tuning.upkeep_period);
            self.host.spawn(Box::pin(wait.map(move |()| {
                cluster.upgrade().inspect(|cluster| cluster.send_frees(&region));
            })));
        }
    }

    /// Sends a region's waiting frees, if it has a session. Those that may have been lost wait
    /// for the next session, since freeing twice does no harm.
    pub fn send_frees(self: &Arc<Self>, region: &Arc<Region>) {
        let Some(session) = region.session() else {
            if self.is_superseded(region) {
                region.frees.take();
            }
            return;
        };
        self.send_frees_through(region, &session);
    }

    fn send_frees_through(self: &Arc<Self>, region: &Arc<Region>, session: &Arc<Session>) {
        for blocks in region.frees.take().chunks(MAX_BLOCKS_PER_MESSAGE) {
            let (region, blocks) = (region.clone(), blocks.to_vec());
            let reply = session.call(Request::Free(blocks.clone()));
            self.spawn(async move {
                if let Err(Error::Unavailable { .. }) = reply.await {
                    mark(Mark::FreeSentAgain);
                    region.frees.0.lock().0.extend(blocks);
                }
            });
        }
    }

    /// Gives a server every block of its that this client holds, and waits until it has them.
    pub async fn give_back(self: &Arc<Self>, region: &Arc<Region>) {
        if !region.frees.is_empty() {
            drop(self.connect(&Op::new(self).aside(Effort::Best), region.id).await);
        }
        if let Some(session) = region.session() {
            self.give_back_through(region, &session).await;
        }
    }

    pub(super) async fn give_back_through(
        self: &Arc<Self>,
        region: &Arc<Region>,
        session: &Arc<Session>,
    ) {
        self.free_spares(session, true);
        self.send_frees_through(region, session);
        session.return_leases(&session.shelves.clear(true));
        // Requests are answered in order, so this is answered after every earlier free.
        drop(session.call(Request::Free(Vec::new())).await);
    }
}
