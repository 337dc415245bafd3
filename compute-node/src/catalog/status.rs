//! Asking each server how it stands.

use farleaf_common::control::{FabricKind, ServerInfo};
use futures_util::future::join_all;

use super::Catalog;
use crate::Result;
use crate::cluster::region::Region;

/// One memory server, as [`Client::status`](crate::Client::status) found it.
///
/// ```
/// # let cluster = memory_server::LocalCluster::start(2)?;
/// # let client = farleaf::Client::connect(cluster.url())?;
/// for status in client.status()? {
///     let free = status.server.map(|server| server.free_bytes);
///     println!("node {} at {} has {free:?} bytes free", status.node, status.address);
/// }
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct NodeStatus {
    /// Its id.
    pub node: u16,
    /// The `host:port` at which it was asked.
    pub address: String,
    /// Why it did not answer, if it did not.
    pub error: Option<String>,
    /// What it said, if it did.
    pub server: Option<ServerStatus>,
}

/// What a memory server says of itself, in a [`NodeStatus`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ServerStatus {
    /// Its cluster's name.
    pub cluster: String,
    /// The fabrics it offers.
    pub fabrics: Vec<FabricKind>,
    /// What backs its pool, such as "2 MiB hugepages".
    pub pages: String,
    /// Whether its lock table is in the NIC's own memory.
    pub locks_on_chip: bool,
    /// The size of its pool.
    pub pool_bytes: u64,
    /// The bytes of blocks that trees hold or that clients have leased.
    pub used_bytes: u64,
    /// The bytes left for blocks.
    pub free_bytes: u64,
    /// How many sessions it has.
    pub sessions: u32,
}

impl ServerStatus {
    /// Not a `From`, which would make the wire's type part of the public API.
    fn new(server: ServerInfo) -> Self {
        Self {
            cluster: server.cluster,
            fabrics: server.fabrics,
            pages: server.pages,
            locks_on_chip: server.locks_on_chip,
            pool_bytes: server.pool_bytes,
            used_bytes: server.used_bytes,
            free_bytes: server.free_bytes,
            sessions: server.sessions,
        }
    }
}

impl Catalog {
    pub async fn status(&self) -> Result<Vec<NodeStatus>> {
        if let Err(error) = self.refresh().await {
            tracing::warn!(%error, "the list of servers may be out of date");
        }
        let current =
            self.cluster.all_regions().filter(|region| !self.cluster.is_superseded(region));
        let asking: Vec<_> = current.map(|region| self.status_of(region)).collect();
        let mut statuses = join_all(asking).await;
        statuses.sort_by_key(|status| status.node);
        Ok(statuses)
    }

    async fn status_of(&self, region: &Region) -> NodeStatus {
        let address = region.address();
        let (server, error) = match self.cluster.host.describe(&address).await {
            Err(error) => (None, Some(error.to_string())),
            Ok(server) => match region.expect(&server, &address) {
                Err(error) => (None, Some(error.to_string())),
                Ok(()) => (Some(ServerStatus::new(server)), None),
            },
        };
        NodeStatus { node: region.node.0, address, error, server }
    }
}
