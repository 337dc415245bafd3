//! Leaving the cluster with nothing lost: refuse new work, wait for the rest, give all back.

use std::ops::Deref;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::fence;
use std::time::Duration;

use futures_util::future::join_all;

use super::Cluster;
use super::op::Op;
use crate::{Error, Result};

pub(crate) fn client_closed() -> Error {
    Error::invalid("the client has been closed")
}

/// Work that may hold locks or blocks. [`Cluster::close`] waits until this is dropped.
pub(crate) struct Busy<C: Deref<Target = Cluster>>(C);

impl<C: Deref<Target = Cluster>> Busy<C> {
    /// For new work. Once `close` has stopped waiting, it would lose its session half-way.
    pub fn unless_closing(cluster: C) -> Result<Self> {
        cluster.tallies.mine().work.begin();
        fence(SeqCst);
        Some(Self(cluster)).filter(|busy| !busy.0.is_closing()).ok_or_else(client_closed)
    }
}

impl<C: Deref<Target = Cluster>> Drop for Busy<C> {
    fn drop(&mut self) {
        self.0.tallies.mine().work.end();
    }
}

impl Cluster {
    /// Runs `task` in the background. [`leave`](Self::leave) waits for it.
    pub fn spawn(self: &Arc<Self>, task: impl Future<Output = ()> + Send + 'static) {
        let cluster = self.clone();
        self.tasks.fetch_add(1, SeqCst);
        self.host.spawn(Box::pin(async move {
            task.await;
            cluster.tasks.fetch_sub(1, SeqCst);
        }));
    }

    #[inline(always)]
    pub fn is_closing(&self) -> bool {
        self.closing.load(SeqCst)
    }

    /// Waits for background work, gives back every block, and ends every session. Later
    /// operations open new ones.
    pub async fn leave(self: &Arc<Self>) {
        let op = Op::new(self);
        // Work may start tasks, so it is looked at first.
        let is_busy = || self.is_closing() && self.tallies.is_at_work();
        while (is_busy() || self.tasks.load(SeqCst) > 0) && !op.is_late(self) {
            self.host.sleep(Duration::from_micros(200)).await;
        }
        let goodbyes: Vec<_> = self.all_regions().map(|region| self.say_goodbye(region)).collect();
        join_all(goodbyes).await;
    }

    /// Leaves for good.
    pub async fn close(self: &Arc<Self>) {
        self.closing.store(true, SeqCst);
        fence(SeqCst);
        if !self.closed.load(SeqCst) {
            self.leave().await;
            self.closed.store(true, SeqCst);
            // A session may have opened while the others were being closed.
            for session in self.all_regions().filter_map(|region| region.session()) {
                drop(session.close());
            }
        }
    }

    pub fn close_in_background(self: &Arc<Self>) {
        // Frees may still need to look a region up.
        let (cluster, directory) = (self.clone(), self.directory());
        self.host.spawn(Box::pin(async move {
            cluster.close().await;
            drop(directory);
        }));
    }
}
