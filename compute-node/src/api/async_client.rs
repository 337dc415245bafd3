//! The async client.

use std::sync::Arc;

use farleaf_fabric::Host;

use super::detached::Detached;
use super::{AsyncBulkLoader, AsyncTree, Attachment, Client, TreeOptions};
use crate::catalog::Catalog;
use crate::cluster::Cluster;
use crate::tuning::Tuning;
use crate::{Counters, Error, FabricKind, GcReport, NodeStatus, Result};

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
    ($client:expr, |$catalog:ident $(, $name:ident)?| $body:expr) => {{
        let $catalog = $client.0.catalog.clone();
        $(let $name = $name.to_owned();)?
        Detached::new(&$client.0.catalog.cluster, async move { $body.await }).await
    }};
}
pub(super) use with_catalog;

impl AsyncClient {
    /// See [`Client::connect`]. For other settings, see
    /// [`ClientBuilder::connect_async`](crate::ClientBuilder::connect_async).
    pub async fn connect(url: impl AsRef<str>) -> Result<Self> {
        Client::builder().connect_async(url).await
    }

    pub(crate) async fn attach(
        host: Arc<dyn Host>,
        tuning: Tuning,
        may_block: bool,
    ) -> Result<Self> {
        let cluster = Cluster::new(host, tuning);
        // If this future is dropped or fails, the cluster is left as soon as the attempt is over.
        let mut leaving = Leaving { cluster: cluster.clone(), armed: true };
        let connected = Detached::new(&cluster, Catalog::connect(cluster.clone())).await;
        if connected.is_err() {
            cluster.close().await;
        }
        leaving.armed = false;
        Ok(Self(Arc::new(Attachment { catalog: connected?, may_block })))
    }

    /// See [`Client::open_tree`].
    pub async fn open_tree(&self, name: &str) -> Result<AsyncTree> {
        self.open_tree_with(name, TreeOptions::new()).await
    }

    /// See [`Client::open_tree_with`].
    pub async fn open_tree_with(&self, name: &str, options: TreeOptions) -> Result<AsyncTree> {
        let index = with_catalog!(self, |catalog, name| catalog.open_tree(&name, options))?;
        Ok(AsyncTree(self.0.tree(index)))
    }

    /// See [`Client::find_tree`].
    pub async fn find_tree(&self, name: &str) -> Result<Option<AsyncTree>> {
        let index = with_catalog!(self, |catalog, name| catalog.find_tree(&name))?;
        Ok(index.map(|index| AsyncTree(self.0.tree(index))))
    }

    /// See [`Client::list_trees`].
    pub async fn list_trees(&self) -> Result<Vec<String>> {
        with_catalog!(self, |catalog| catalog.list_trees())
    }

    /// See [`Client::drop_tree`].
    pub async fn drop_tree(&self, name: &str) -> Result<bool> {
        with_catalog!(self, |catalog, name| catalog.drop_tree(&name))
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
        let builder = with_catalog!(self, |catalog, name| catalog.builder(&name, options))?;
        Ok(AsyncBulkLoader { builder: Some(builder), name: name.to_owned(), client: self.clone() })
    }

    /// See [`Client::counters`].
    pub fn counters(&self) -> Counters {
        let cluster = &self.0.catalog.cluster;
        cluster.tallies.sum(cluster.caches.used_bytes() as u64)
    }

    /// See [`Client::fabrics`].
    pub fn fabrics(&self) -> Vec<FabricKind> {
        let mut kinds = Vec::new();
        for session in self.0.catalog.cluster.all_regions().filter_map(|region| region.session()) {
            if !kinds.contains(&session.kind) {
                kinds.push(session.kind);
            }
        }
        kinds
    }

    /// See [`Client::status`].
    pub async fn status(&self) -> Result<Vec<NodeStatus>> {
        with_catalog!(self, |catalog| catalog.status())
    }

    /// See [`Client::gc`].
    pub async fn gc(&self) -> Result<GcReport> {
        with_catalog!(self, |catalog| catalog.gc())
    }

    /// Leaves the cluster now. Every handle of this client fails from then on.
    ///
    /// Dropping the last handle does the same, but blocks its thread for a few round trips.
    pub async fn close(&self) {
        self.0.catalog.cluster.close().await;
    }

    /// The same client, with blocking methods.
    pub fn as_blocking(&self) -> Client {
        Client(self.clone())
    }
}

/// Leaves the cluster if it is dropped while armed.
struct Leaving {
    cluster: Arc<Cluster>,
    armed: bool,
}

impl Drop for Leaving {
    fn drop(&mut self) {
        if self.armed {
            self.cluster.close_in_background();
        }
    }
}
