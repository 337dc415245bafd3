//! A whole cluster inside one process.

use farleaf_common::control::FabricKind;

use crate::{Error, Server, ServerBuilder};

const POOL_BYTES: u64 = 1 << 30;
const MAX_SERVERS: usize = 256;

/// Memory servers on free loopback ports, for examples and tests. Dropping it stops them.
#[derive(Debug)]
pub struct LocalCluster {
    url: String,
    servers: Vec<Server>,
}

impl LocalCluster {
    /// Starts 1 to 256 servers of shm and tcp. Each lends 1 GiB, which it takes as it is needed.
    pub fn start(servers: usize) -> Result<Self, Error> {
        let settings =
            Server::builder().size(POOL_BYTES).fabrics([FabricKind::Shm, FabricKind::Tcp]);
        Self::start_with(servers, settings)
    }

    /// Starts servers that have these `settings`, and the ids from 0 up.
    ///
    /// ```
    /// use memory_server::{LocalCluster, Server};
    ///
    /// let cluster = LocalCluster::start_with(3, Server::builder().size(16 << 20))?;
    /// assert_eq!(cluster.servers().len(), 3);
    /// # Ok::<(), memory_server::Error>(())
    /// ```
    pub fn start_with(servers: usize, settings: ServerBuilder) -> Result<Self, Error> {
        if !(1..=MAX_SERVERS).contains(&servers) {
            let why = format!("a local cluster has 1 to {MAX_SERVERS} servers, not {servers}");
            return Err(Error::Settings(why));
        }
        let servers = (0..servers as u16).map(|id| settings.clone().id(id).start());
        let servers = servers.collect::<Result<Vec<_>, _>>()?;
        let addresses = Vec::from_iter(servers.iter().map(Server::address));
        Ok(Self { url: format!("farleaf://{}", addresses.join(",")), servers })
    }

    /// The URL to connect to.
    pub fn url(&self) -> &str {
        &self.url
    }

    /// The servers, in order of id.
    pub fn servers(&self) -> &[Server] {
        &self.servers
    }
}
