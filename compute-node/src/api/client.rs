//! The blocking client.

use super::{AsyncClient, BulkLoader, ClientBuilder, Tree, block_on};
use crate::{Counters, FabricKind, GcReport, NodeStatus, Result, TreeOptions};

/// A connection to a cluster, shared by cloning.
///
/// A process needs only one: its threads share the connections, the index cache and the queues for
/// locks. When the last handle to the client or to any of its trees is dropped, the client gives
/// back the memory that it has leased and leaves the cluster.
///
/// # Forking
///
/// A client and its trees and scans go on working in a forked child, which connects for itself on
/// first use and never touches its parent's sessions. A future or a bulk load that had begun stays
/// the parent's, and fails in the child with [`Error::Forked`](crate::Error::Forked). A child's
/// counters start from zero, and it emits no `tracing` events.
///
/// ```
/// # let cluster = memory_server::LocalCluster::start(1)?;
/// let client = farleaf::Client::connect(cluster.url())?;
/// client.open_tree("orders")?.put("1001", "two pears")?;
/// assert_eq!(client.list_trees()?, ["orders"]);
/// assert!(client.drop_tree("orders")?);
/// assert!(client.find_tree("orders")?.is_none());
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone)]
pub struct Client(pub(super) AsyncClient);

impl Client {
    /// Connects to `farleaf://host:port[,host:port…]` or `memcached://host:port[/cluster]`, either
    /// with an optional `?fabric=auto|rdma|shm|tcp` and `&ordering=auto|strict|native`.
    /// The URL must lead to node 0.
    pub fn connect(url: impl AsRef<str>) -> Result<Self> {
        Self::builder().connect(url)
    }

    /// Starts on a client with settings of its own.
    pub fn builder() -> ClientBuilder {
        ClientBuilder::default()
    }

    /// Opens a tree, and creates it if there is none of that name.
    pub fn open_tree(&self, name: &str) -> Result<Tree> {
        self.open_tree_with(name, TreeOptions::new())
    }

    /// Opens a tree, and creates it with `options` if there is none of that name. A tree that
    /// exists keeps the options that it was created with.
    pub fn open_tree_with(&self, name: &str, options: TreeOptions) -> Result<Tree> {
        block_on(self.0.open_tree_with(name, options)).map(|tree| tree.as_blocking())
    }

    /// Opens a tree if there is one of that name.
    pub fn find_tree(&self, name: &str) -> Result<Option<Tree>> {
        Ok(block_on(self.0.find_tree(name))?.map(|tree| tree.as_blocking()))
    }

    /// The names of all the trees, in order.
    pub fn list_trees(&self) -> Result<Vec<String>> {
        block_on(self.0.list_trees())
    }

    /// Removes a tree and frees its memory, and says whether there was one. Handles to it, in any
    /// client, then fail with [`Error::TreeDropped`](crate::Error::TreeDropped).
    pub fn drop_tree(&self, name: &str) -> Result<bool> {
        block_on(self.0.drop_tree(name))
    }

    /// Creates a tree from entries in ascending key order, with full leaves. The tree appears
    /// whole or not at all, and no tree of that name may exist.
    ///
    /// ```
    /// # let cluster = memory_server::LocalCluster::start(1)?;
    /// # let client = farleaf::Client::connect(cluster.url())?;
    /// let squares = (0..1000_u64).map(|n| (n.to_be_bytes(), (n * n).to_be_bytes()));
    /// let tree = client.bulk_load("squares", farleaf::TreeOptions::new(), squares)?;
    /// assert_eq!(tree.count()?, 1000);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn bulk_load<K: AsRef<[u8]>, V: AsRef<[u8]>>(
        &self,
        name: &str,
        options: TreeOptions,
        entries: impl IntoIterator<Item = (K, V)>,
    ) -> Result<Tree> {
        block_on(self.0.bulk_load(name, options, entries)).map(|tree| tree.as_blocking())
    }

    /// Starts a bulk load that takes its entries one at a time.
    pub fn bulk_loader(&self, name: &str, options: TreeOptions) -> Result<BulkLoader> {
        block_on(self.0.bulk_loader(name, options)).map(BulkLoader)
    }

    /// What this client has done so far.
    pub fn counters(&self) -> Counters {
        self.0.counters()
    }

    /// The fabrics of the sessions that are open now, each once.
    pub fn fabrics(&self) -> Vec<FabricKind> {
        self.0.fabrics()
    }

    /// Asks each memory server how it stands.
    pub fn status(&self) -> Result<Vec<NodeStatus>> {
        block_on(self.0.status())
    }

    /// Makes a mirror of a replicated `node` its primary, and returns that server's address. The
    /// old primary becomes a mirror.
    pub fn switch_over(&self, node: u16) -> Result<String> {
        block_on(self.0.switch_over(node))
    }

    /// Frees the blocks that crashed clients leaked, with the cluster to itself. As a rule
    /// [`sweep`](Self::sweep) is better, but servers of release 0.1 have only this.
    ///
    /// It is refused while any other client is attached to any server. It ends this client's own
    /// sessions first, which fails any write that its other threads have in flight.
    ///
    /// A server that does not answer is left out and [reported](GcReport::unreached). If a tree has
    /// a part there, the call fails and nothing is freed anywhere.
    pub fn gc(&self) -> Result<GcReport> {
        block_on(self.0.gc())
    }

    /// Leaves the cluster now, as dropping the last handle does. Writes that hold a lock finish
    /// first, unfinished bulk loads are freed, and every handle of this client fails from then on.
    ///
    /// A server that cannot be reached is no error, and nor is closing twice.
    pub fn close(&self) -> Result<()> {
        block_on(self.0.close());
        Ok(())
    }

    /// The same client, with async methods.
    pub fn as_async(&self) -> AsyncClient {
        self.0.clone()
    }
}
