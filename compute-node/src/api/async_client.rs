//! The async client.

use std::sync::Arc;

use farleaf_fabric::Host;
use farleaf_fabric::net::NetHost;

use super::detached::Detached;
use super::{AsyncBulkLoader, AsyncTree, Attachment, Client};
use crate::tuning::Tuning;
use crate::{Counters, Error, FabricKind, GcReport, NodeStatus, Result, TreeOptions};

/// A [`Client`] with async methods, for tokio or any other executor.
///
/// Its futures are `Send`, and may be dropped at any point: an operation that has begun is wound up
/// in the background, and leaves no lock held and no memory lost. A dropped put, delete or swap
/// either never takes effect, or does so before any write to that key that begins later.
///
/// ```
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// # let cluster = memory_server::LocalCluster::start(1)?;
/// let client = farleaf::AsyncClient::connect(cluster.url()).await?;
/// let tree = client.open_tree("orders").await?;
/// tree.put("1001", "two pears").await?;
/// assert_eq!(tree.get("1001").await?.unwrap(), "two pears");
/// client.close().await;
/// # Ok(())
/// # }
/// ```
#[derive(Clone)]
pub struct AsyncClient(pub(super) Arc<Attachment>);

/// Awaits `$body` with its own copies of the catalog and the name, so that it is safe to cancel.
macro_rules! with_catalog {
    ($client:expr, |$catalog:ident, $cancel:pat_param $(, $name:ident)?| $body:expr) => {{
        let catalog = $client.0.catalog().await?;
        $(let $name = $name.to_owned();)?
        Detached::on(&catalog.cluster, catalog, |$catalog, $cancel| async move { $body.await }).await
    }};
}
pub(super) use with_catalog;

impl AsyncClient {
    /// See [`Client::connect`]. For other settings, see
    /// [`ClientBuilder::connect_async`](crate::ClientBuilder::connect_async).
    pub async fn connect(url: impl AsRef<str>) -> Result<Self> {
        Client::builder().connect_async(url).await
    }

    /// `net` is `host` again, if that is the real world.
    pub(crate) async fn attach(
        host: Arc<dyn Host>,
        net: Option<Arc<NetHost>>,
        tuning: Tuning,
    ) -> Result<Self> {
        Attachment::new(host, net, tuning).await.map(Self)
    }

    /// See [`Client::open_tree`].
    pub async fn open_tree(&self, name: &str) -> Result<AsyncTree> {
        self.open_tree_with(name, TreeOptions::new()).await
    }

    /// See [`Client::open_tree_with`].
    pub async fn open_tree_with(&self, name: &str, options: TreeOptions) -> Result<AsyncTree> {
        let index = with_catalog!(self, |catalog, cancel, name| catalog
            .open_tree(&name, options, &cancel))?;
        Ok(AsyncTree(self.0.tree(index)))
    }

    /// See [`Client::find_tree`].
    pub async fn find_tree(&self, name: &str) -> Result<Option<AsyncTree>> {
        let index = with_catalog!(self, |catalog, cancel, name| catalog.find_tree(&name, &cancel))?;
        Ok(index.map(|index| AsyncTree(self.0.tree(index))))
    }

    /// See [`Client::list_trees`].
    pub async fn list_trees(&self) -> Result<Vec<String>> {
        with_catalog!(self, |catalog, cancel| catalog.list_trees(cancel))
    }

    /// See [`Client::drop_tree`].
    pub async fn drop_tree(&self, name: &str) -> Result<bool> {
        with_catalog!(self, |catalog, cancel, name| catalog.drop_tree(&name, &cancel))
    }

    /// See [`Client::bulk_load`].
    pub async fn bulk_load<K: AsRef<[u8]>, V: AsRef<[u8]>>(
        &self,
        name: &str,
        options: TreeOptions,
        entries: impl IntoIterator<Item = (K, V)>,
    ) -> Result<AsyncTree> {
        if self.find_tree(name).await?.is_some() {
            return Err(Error::TreeExists { name: name.to_owned() });
        }
        let mut loader = self.bulk_loader(name, options).await?;
        for (key, value) in entries {
            loader.push(key, value).await?;
        }
        loader.finish().await
    }

    /// See [`Client::bulk_loader`].
    pub async fn bulk_loader(&self, name: &str, options: TreeOptions) -> Result<AsyncBulkLoader> {
        let builder = with_catalog!(self, |catalog, _, name| catalog.builder(&name, options))?;
        AsyncBulkLoader::new(self.clone(), name, builder)
    }

    /// See [`Client::counters`].
    pub fn counters(&self) -> Counters {
        self.0.here().map_or_else(Counters::default, |catalog| {
            catalog.cluster.tallies.sum(catalog.cluster.caches.used_bytes() as u64)
        })
    }

    /// See [`Client::fabrics`].
    pub fn fabrics(&self) -> Vec<FabricKind> {
        let mut kinds = Vec::new();
        let regions = self.0.here().into_iter().flat_map(|catalog| catalog.cluster.all_regions());
        for session in regions.filter(|it| !it.is_retired()).filter_map(|it| it.session()) {
            if !kinds.contains(&session.kind) {
                kinds.push(session.kind);
            }
        }
        kinds
    }

    /// See [`Client::status`].
    pub async fn status(&self) -> Result<Vec<NodeStatus>> {
        with_catalog!(self, |catalog, _| catalog.status())
    }

    /// See [`Client::switch_over`].
    pub async fn switch_over(&self, node: u16) -> Result<String> {
        with_catalog!(self, |catalog, cancel| catalog.switch_over(node, &cancel))
    }

    /// See [`Client::gc`].
    pub async fn gc(&self) -> Result<GcReport> {
        with_catalog!(self, |catalog, cancel| catalog.gc(&cancel))
    }

    /// Leaves the cluster now. Writes that hold a lock finish first, unfinished bulk loads are
    /// freed, and every handle of this client fails from then on.
    ///
    /// Dropping the last handle does the same. That blocks for a few round trips, except inside a
    /// tokio runtime: there another thread does it, and the process waits up to 5 seconds for that
    /// thread when it exits.
    pub async fn close(&self) {
        self.0.close().await;
    }

    /// The same client, with blocking methods.
    pub fn as_blocking(&self) -> Client {
        Client(self.clone())
    }
}
