//! A server's settings.

use std::fmt;
use std::path::PathBuf;
use std::time::Duration;

use farleaf_common::control::FabricKind;
use farleaf_common::ids::{MAX_POOL_BYTES, NodeId};
use farleaf_common::units::format_size;
use farleaf_common::url::{DEFAULT_CLUSTER, DEFAULT_MEMCACHED_PORT, parse_address, parse_cluster};
use farleaf_fabric::rdma::choose::Selection;

use crate::pool::MAX_SESSIONS;
use crate::{Error, Server};

const MIN_POOL_BYTES: u64 = 64 << 10;
const MIN_LEASE: Duration = Duration::from_millis(100);
const MAX_LEASE: Duration = Duration::from_secs(3600);

/// The settings of a [`Server`]. Errors name them by the matching flags of `memory-server`.
#[derive(Clone)]
#[must_use]
pub struct ServerBuilder {
    pub(crate) node: NodeId,
    pub(crate) listen: String,
    pub(crate) advertise: Option<String>,
    pub(crate) size: Option<u64>,
    pub(crate) fabrics: Vec<FabricKind>,
    pub(crate) memcached: Option<String>,
    pub(crate) cluster: String,
    pub(crate) pool_file: Option<PathBuf>,
    pub(crate) secret: Option<Vec<u8>>,
    pub(crate) secret_file: Option<PathBuf>,
    pub(crate) insecure: bool,
    pub(crate) lease: Duration,
    pub(crate) max_sessions: Option<u32>,
    pub(crate) metrics: Option<String>,
    pub(crate) nic: Selection,
    pub(crate) host_locks: bool,
}

impl Default for ServerBuilder {
    fn default() -> Self {
        Self {
            node: NodeId(0),
            listen: "127.0.0.1:0".into(),
            advertise: None,
            size: None,
            fabrics: Vec::new(),
            memcached: None,
            cluster: DEFAULT_CLUSTER.into(),
            pool_file: None,
            secret: None,
            secret_file: None,
            insecure: false,
            lease: Duration::from_secs(2),
            max_sessions: None,
            metrics: None,
            nic: Selection::default(),
            host_locks: false,
        }
    }
}

impl ServerBuilder {
    /// The server's number in its cluster. The default is 0, the node that holds the catalog.
    pub fn id(self, id: u16) -> Self {
        Self { node: NodeId(id), ..self }
    }

    /// The `host:port` to listen on. The default is a free port on 127.0.0.1. Any address but
    /// loopback needs a secret, or [`insecure`](Self::insecure).
    pub fn listen(self, address: impl Into<String>) -> Self {
        Self { listen: address.into(), ..self }
    }

    /// The `host` or `host:port` by which clients reach the server, if not the one it listens on.
    pub fn advertise(self, address: impl Into<String>) -> Self {
        Self { advertise: Some(address.into()), ..self }
    }

    /// The size of the pool, from 64 KiB to 4 TiB. The default is that of an existing pool file, or
    /// else 4 GiB or half of the host's memory, whichever is less. Except on rdma, memory is taken
    /// as it is needed.
    pub fn size(self, bytes: u64) -> Self {
        Self { size: Some(bytes), ..self }
    }

    /// The fabrics to serve: rdma alone, or shm, tcp or both. The default is the best available.
    pub fn fabrics(self, fabrics: impl IntoIterator<Item = FabricKind>) -> Self {
        Self { fabrics: fabrics.into_iter().collect(), ..self }
    }

    /// The `host:port` of a memcached in which to publish the server.
    pub fn memcached(self, address: impl Into<String>) -> Self {
        Self { memcached: Some(address.into()), ..self }
    }

    /// The cluster's name. The default is `farleaf`.
    pub fn cluster(self, name: impl Into<String>) -> Self {
        Self { cluster: name.into(), ..self }
    }

    /// Keeps the pool in a file, which is made if it is missing, so that it outlives the server.
    pub fn pool_file(self, path: impl Into<PathBuf>) -> Self {
        Self { pool_file: Some(path.into()), ..self }
    }

    /// The secret that clients must know. It wins over [`secret_file`](Self::secret_file).
    pub fn secret(self, secret: impl Into<Vec<u8>>) -> Self {
        Self { secret: Some(secret.into()), ..self }
    }

    /// The file that holds the secret that clients must know.
    pub fn secret_file(self, path: impl Into<PathBuf>) -> Self {
        Self { secret_file: Some(path.into()), ..self }
    }

    /// Allows listening beyond loopback with no secret, which lets anyone read and write the pool.
    pub fn insecure(self, insecure: bool) -> Self {
        Self { insecure, ..self }
    }

    /// How long a tcp or rdma client may be silent before it is fenced, from 100 ms to an hour.
    /// The default is 2 s.
    pub fn lease(self, lease: Duration) -> Self {
        Self { lease, ..self }
    }

    /// How many clients a new pool has log space for. The default is one for each MiB of the pool,
    /// from 32 to 4,096.
    pub fn max_sessions(self, sessions: u32) -> Self {
        Self { max_sessions: Some(sessions), ..self }
    }

    /// The `host:port` on which to serve `/metrics` and `/health` over HTTP.
    pub fn metrics(self, address: impl Into<String>) -> Self {
        Self { metrics: Some(address.into()), ..self }
    }

    /// The RDMA device to use.
    pub fn device(self, name: impl Into<String>) -> Self {
        Self { nic: Selection { device: Some(name.into()), ..self.nic }, ..self }
    }

    /// The port of the RDMA device to use.
    pub fn port(self, port: u8) -> Self {
        Self { nic: Selection { port: Some(port), ..self.nic }, ..self }
    }

    /// The RDMA GID to use.
    pub fn gid_index(self, index: u32) -> Self {
        Self { nic: Selection { gid_index: Some(index), ..self.nic }, ..self }
    }

    /// Keeps the lock table in host memory, even if the NIC has memory of its own.
    pub fn host_locks(self, host_locks: bool) -> Self {
        Self { host_locks, ..self }
    }

    /// Starts the server on threads of its own, and returns once it serves.
    pub fn start(self) -> Result<Server, Error> {
        Server::start(self.checked().map_err(Error::Settings)?)
    }

    /// Whether a failure of rdma is an error, and not a reason to serve shm and tcp instead.
    pub(crate) fn needs_rdma(&self) -> bool {
        self.fabrics.contains(&FabricKind::Rdma) || self.nic != Selection::default()
    }

    /// Refuses what is wrong whatever the host is like.
    fn checked(mut self) -> Result<Self, String> {
        parse_cluster(&self.cluster)?;
        if let Some(address) = &mut self.memcached {
            *address = parse_address(address, DEFAULT_MEMCACHED_PORT)
                .map_err(|why| format!("bad --memcached: {why}"))?;
        }
        if let Some(size) =
            self.size.filter(|size| !(MIN_POOL_BYTES..=MAX_POOL_BYTES).contains(size))
        {
            let [size, min, max] = [size, MIN_POOL_BYTES, MAX_POOL_BYTES].map(format_size);
            return Err(format!(
                "--size must be from {min} to {max}, not {size}; write it like 4GiB"
            ));
        }
        if !(MIN_LEASE..=MAX_LEASE).contains(&self.lease) {
            return Err(format!(
                "--lease must be from {MIN_LEASE:?} to {MAX_LEASE:?}, not {:?}",
                self.lease
            ));
        }
        if self.max_sessions.is_some_and(|sessions| !(1..=MAX_SESSIONS).contains(&sessions)) {
            return Err(format!("--max-sessions must be from 1 to {MAX_SESSIONS}"));
        }
        let served = [FabricKind::Rdma, FabricKind::Shm, FabricKind::Tcp];
        if let Some(other) = self.fabrics.iter().find(|kind| !served.contains(kind)) {
            return Err(format!("a server cannot serve the fabric {other}"));
        }
        self.fabrics = served.into_iter().filter(|kind| self.fabrics.contains(kind)).collect();
        if let [FabricKind::Rdma, other, ..] = self.fabrics[..] {
            return Err(format!(
                "rdma cannot be served together with {other}, since a NIC's atomics are not atomic \
                 against a CPU's; choose one"
            ));
        }
        if self.needs_rdma() && self.fabrics.iter().any(|kind| *kind != FabricKind::Rdma) {
            return Err("--device, --port and --gid-index choose an RDMA NIC, so they do not go \
                        with --fabric shm or tcp; the TCP port is part of --listen"
                .into());
        }
        Ok(self)
    }
}

/// Leaves the secret out.
impl fmt::Debug for ServerBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ServerBuilder")
            .field("id", &self.node.0)
            .field("cluster", &self.cluster)
            .field("listen", &self.listen)
            .field("size", &self.size)
            .field("fabrics", &self.fabrics)
            .field("pool_file", &self.pool_file)
            .finish_non_exhaustive()
    }
}
