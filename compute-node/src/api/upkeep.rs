//! Upkeep while clients work, and seeing what needs it.

use super::async_client::with_catalog;
use super::detached::Detached;
use super::{AsyncClient, Client, block_on};
use crate::catalog::Job;
use crate::{GcReport, MoveReport, Result, SessionStatus, TreeSize, UpkeepOptions};

/// Awaits `$body` with the catalog, and a job that has these options.
macro_rules! with_job {
    ($client:expr, $options:expr, |$catalog:ident, $job:ident| $body:expr) => {
        with_catalog!($client, |$catalog, cancel| async {
            let $job = Job::new(&$catalog.cluster, $options, cancel, true)?;
            $body.await
        })
    };
}

impl Client {
    /// Frees the blocks that crashed clients leaked, while this client and others go on working.
    ///
    /// Clients do this [by themselves](crate::ClientBuilder::routine_upkeep) when it is due. It is
    /// refused as [busy](crate::Refusal::Busy) if, for as long as the timeout, another client runs
    /// upkeep that was asked for, or is stopped, or is of release 0.1.
    ///
    /// A server that does not answer is left out and [reported](GcReport::unreached). If a tree has
    /// a part there, the call fails and nothing is freed anywhere.
    ///
    /// ```
    /// # let cluster = memory_server::LocalCluster::start(1)?;
    /// # let client = farleaf::Client::connect(cluster.url())?;
    /// let other = farleaf::Client::connect(cluster.url())?;
    /// other.open_tree("orders")?.put("1001", "two pears")?;
    /// let report = client.sweep(farleaf::UpkeepOptions::new())?;
    /// assert!(report.bytes_used > 0);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn sweep(&self, options: UpkeepOptions) -> Result<GcReport> {
        block_on(self.0.sweep(options))
    }

    /// Empties the sparse stretches of each pool, so that their memory can hold blocks of any size.
    /// Clients do this by themselves when it is due.
    pub fn compact(&self, options: UpkeepOptions) -> Result<MoveReport> {
        block_on(self.0.compact(options))
    }

    /// Moves blocks until every server that answers uses about the same share of its pool.
    pub fn rebalance(&self, options: UpkeepOptions) -> Result<MoveReport> {
        block_on(self.0.rebalance(options))
    }

    /// Moves everything off a `node` other than 0, and retires it. Its servers can then be stopped.
    ///
    /// If it fails or is killed, the node goes on as before with what it still holds.
    ///
    /// ```
    /// # let cluster = memory_server::LocalCluster::start(2)?;
    /// # let client = farleaf::Client::connect(cluster.url())?;
    /// client.drain(1, farleaf::UpkeepOptions::new())?;
    /// assert_eq!(client.status()?.len(), 1);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn drain(&self, node: u16, options: UpkeepOptions) -> Result<MoveReport> {
        block_on(self.0.drain(node, options))
    }

    /// Retires a `node` that is gone for good, and gives the names of the trees that this breaks.
    /// It cannot be undone, so make a [dry run](UpkeepOptions::dry_run) first.
    ///
    /// Whatever needs the node fails at once from then on, with
    /// [`Error::DataLost`](crate::Error::DataLost). A node that answers is refused.
    pub fn forget(&self, node: u16, options: UpkeepOptions) -> Result<Vec<String>> {
        block_on(self.0.forget(node, options))
    }

    /// Every client's session with every server.
    pub fn sessions(&self) -> Result<Vec<SessionStatus>> {
        block_on(self.0.sessions())
    }

    /// The size of each tree, in order of name. It reads their nodes, and no long values.
    pub fn tree_sizes(&self) -> Result<Vec<TreeSize>> {
        block_on(self.0.tree_sizes())
    }

    /// This client's [counters](Self::counters) and latencies, in Prometheus's text format.
    ///
    /// ```
    /// # let cluster = memory_server::LocalCluster::start(1)?;
    /// # let client = farleaf::Client::connect(cluster.url())?;
    /// assert!(client.metrics().contains("farleaf_client_round_trips_total"));
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn metrics(&self) -> String {
        self.0.metrics()
    }
}

impl AsyncClient {
    /// See [`Client::sweep`].
    pub async fn sweep(&self, options: UpkeepOptions) -> Result<GcReport> {
        with_job!(self, options, |catalog, job| catalog.collect(&job))
    }

    /// See [`Client::compact`].
    pub async fn compact(&self, options: UpkeepOptions) -> Result<MoveReport> {
        with_job!(self, options, |catalog, job| catalog.compact(&job))
    }

    /// See [`Client::rebalance`].
    pub async fn rebalance(&self, options: UpkeepOptions) -> Result<MoveReport> {
        with_job!(self, options, |catalog, job| catalog.rebalance(&job))
    }

    /// See [`Client::drain`].
    pub async fn drain(&self, node: u16, options: UpkeepOptions) -> Result<MoveReport> {
        with_job!(self, options, |catalog, job| catalog.drain(node, &job))
    }

    /// See [`Client::forget`].
    pub async fn forget(&self, node: u16, options: UpkeepOptions) -> Result<Vec<String>> {
        with_job!(self, options, |catalog, job| catalog.forget(node, &job))
    }

    /// See [`Client::sessions`].
    pub async fn sessions(&self) -> Result<Vec<SessionStatus>> {
        with_catalog!(self, |catalog, cancel| catalog.sessions(&cancel))
    }

    /// See [`Client::tree_sizes`].
    pub async fn tree_sizes(&self) -> Result<Vec<TreeSize>> {
        with_job!(self, UpkeepOptions::new(), |catalog, job| catalog.tree_sizes(&job))
    }

    /// See [`Client::metrics`].
    pub fn metrics(&self) -> String {
        let none = Default::default();
        let tallies = self.0.here().map_or(&none, |catalog| &catalog.cluster.tallies);
        crate::counters::latencies::render(&self.counters(), tallies)
    }
}
