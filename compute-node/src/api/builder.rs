//! A client's settings, and connecting with them.

use std::fmt;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use farleaf_common::ids::NodeId;
use farleaf_common::url::ClusterUrl;
use farleaf_fabric::net::{NetHost, NetOptions};
use farleaf_fabric::tcp::MAX_CONNECTIONS;

use super::{AsyncClient, Client, block_on};
use crate::cluster::region::connect_error;
use crate::tuning::Tuning;
use crate::{Error, Result};

const MIN_TIMEOUT: Duration = Duration::from_millis(1);
const MAX_TIMEOUT: Duration = Duration::from_secs(24 * 60 * 60);

/// Connects a client with settings other than the defaults.
///
/// ```
/// # let cluster = memory_server::LocalCluster::start(1)?;
/// let client = farleaf::Client::builder()
///     .cache_bytes(64 << 20)
///     .timeout(std::time::Duration::from_secs(30))
///     .connect(cluster.url())?;
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Default)]
#[must_use]
pub struct ClientBuilder {
    tuning: Tuning,
    net: NetOptions,
}

impl ClientBuilder {
    /// The most memory that the index cache may use, over all trees. The default is 256 MiB. All
    /// the inner nodes of a tree take about a byte a key; with less, lookups take more round trips.
    pub fn cache_bytes(mut self, bytes: usize) -> Self {
        self.tuning.cache_bytes = bytes;
        self
    }

    /// How long an operation goes on trying, from 1 ms to a day. The default is 5 seconds. It
    /// should be longer than the servers' lease, or a dead client's lock outlasts it.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.tuning.timeout = timeout;
        self
    }

    /// Whether this client takes its turn at sweeping and compacting in the background, when a server
    /// says that it is due or when the pools seem full. It does by default. Some client should.
    pub fn routine_upkeep(mut self, takes_part: bool) -> Self {
        self.tuning.tends = takes_part;
        self
    }

    /// The file that holds the cluster's secret.
    pub fn secret_file(mut self, path: impl Into<PathBuf>) -> Self {
        self.net.secret_file = Some(path.into());
        self
    }

    /// The cluster's secret itself. It wins over [`secret_file`](Self::secret_file).
    pub fn secret(mut self, secret: impl AsRef<[u8]>) -> Self {
        self.net.secret = Some(secret.as_ref().to_vec());
        self
    }

    /// The RDMA device to use, such as `mlx5_0`, in place of the one the client would choose.
    pub fn device(mut self, name: impl Into<String>) -> Self {
        self.net.device = Some(name.into());
        self
    }

    /// The RDMA device's port to use.
    pub fn port(mut self, port: u8) -> Self {
        self.net.port = Some(port);
        self
    }

    /// The entry of the port's GID table to use.
    pub fn gid_index(mut self, index: u32) -> Self {
        self.net.gid_index = Some(index);
        self
    }

    /// How many queue pairs or sockets the client's threads share for each server, from 1 to 64.
    pub fn connections(mut self, count: usize) -> Self {
        self.net.connections = Some(count);
        self
    }

    /// Connects to the cluster at `url`. See [`Client::connect`].
    pub fn connect(self, url: impl AsRef<str>) -> Result<Client> {
        block_on(self.connect_async(url)).map(|client| client.as_blocking())
    }

    /// Connects to the cluster at `url`, without blocking.
    pub async fn connect_async(mut self, url: impl AsRef<str>) -> Result<AsyncClient> {
        let url: ClusterUrl = url.as_ref().parse().map_err(Error::invalid)?;
        let timeout = self.tuning.timeout;
        if !(MIN_TIMEOUT..=MAX_TIMEOUT).contains(&timeout) {
            return Err(Error::invalid(format!(
                "the timeout must be from 1 ms to a day, not {timeout:?}"
            )));
        }
        if let Some(count) = self.net.connections.filter(|n| !(1..=MAX_CONNECTIONS).contains(n)) {
            return Err(Error::invalid(format!(
                "a client has from 1 to {MAX_CONNECTIONS} connections to each server, not {count}"
            )));
        }
        self.net.timeout = timeout;
        let host = NetHost::new(&url, self.net).map_err(|error| connect_error(NodeId(0), error))?;
        let host = Arc::new(host);
        AsyncClient::attach(host.clone(), Some(host), self.tuning).await
    }
}

impl fmt::Debug for ClientBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut builder = f.debug_struct("ClientBuilder");
        builder
            .field("cache_bytes", &self.tuning.cache_bytes)
            .field("timeout", &self.tuning.timeout);
        builder.finish_non_exhaustive()
    }
}
