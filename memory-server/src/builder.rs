//! A server's settings.

use std::fmt;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use farleaf_common::control::FabricKind;
use farleaf_common::control::group::MAX_COPIES;
use farleaf_common::ids::{MAX_POOL_BYTES, NodeId};
use farleaf_common::units::format_size;
use farleaf_common::url::{DEFAULT_CLUSTER, DEFAULT_MEMCACHED_PORT, parse_address, parse_cluster};
use farleaf_fabric::rdma::choose::Selection;
use farleaf_fabric::rdma::device::{FULL_MEMBER, MAX_SERVICE_LEVEL, Traffic};

use crate::pool::MAX_SESSIONS;
use crate::replica::MemoryStore;
use crate::{Error, Server};

const MIN_POOL_BYTES: u64 = 64 << 10;
const MIN_LEASE: Duration = Duration::from_millis(100);
const MAX_LEASE: Duration = Duration::from_secs(3600);
/// The time between two pings within a group.
pub(crate) const TICK: Duration = Duration::from_millis(50);
const MIN_FAILOVER_AFTER: Duration = Duration::from_millis(200);
const MAX_FAILOVER_AFTER: Duration = Duration::from_secs(60);
const MIN_COPY_RATE: u64 = 64 << 10;

/// Where a replicated node's views are kept.
#[derive(Clone)]
pub(crate) enum Views {
    Etcd,
    Memory(Arc<MemoryStore>),
}

#[derive(Clone, Default, PartialEq)]
pub(crate) struct EtcdSettings {
    pub urls: Vec<String>,
    pub ca_file: Option<PathBuf>,
    /// The certificate and its key.
    pub identity_files: Option<(PathBuf, PathBuf)>,
    pub user_file: Option<PathBuf>,
}

#[derive(Clone)]
pub(crate) struct Replication {
    /// `None` for a server that is not replicated.
    pub views: Option<Views>,
    pub etcd: EtcdSettings,
    copies: Option<u8>,
    pub min_copies: Option<u8>,
    pub failover_after: Duration,
    pub copy_rate: u64,
    pub force_primary: bool,
}

impl Replication {
    pub fn copies(&self) -> u8 {
        self.copies.unwrap_or(2)
    }

    fn check(&self, fabrics: &[FabricKind]) -> Result<(), String> {
        let (copies, min_copies) = (self.copies(), self.min_copies.unwrap_or(1));
        let wants_copies = self.copies.unwrap_or(1).max(min_copies) > 1 || self.force_primary;
        if !(1..=MAX_COPIES).contains(&copies) {
            Err(format!("--copies must be from 1 to {MAX_COPIES}"))
        } else if self.views.is_none() && (wants_copies || self.etcd != EtcdSettings::default()) {
            Err("replication needs --etcd, to say where the copies agree on which is the primary"
                .into())
        } else if !(1..=copies).contains(&min_copies) {
            Err(format!("--min-copies must be from 1 to --copies, which is {copies}"))
        } else if self.views.is_some() && fabrics.contains(&FabricKind::Shm) {
            Err("a replicated node cannot serve shm, since no server can fence a client that maps \
                 its pool; use --fabric tcp or rdma"
                .into())
        } else if !(MIN_FAILOVER_AFTER..=MAX_FAILOVER_AFTER).contains(&self.failover_after) {
            Err(format!(
                "--failover-after must be from {MIN_FAILOVER_AFTER:?} to {MAX_FAILOVER_AFTER:?}"
            ))
        } else if self.copy_rate < MIN_COPY_RATE {
            Err(format!("--copy-rate must be at least {}", format_size(MIN_COPY_RATE)))
        } else {
            Ok(())
        }
    }
}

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
    pub(crate) rebuild: bool,
    pub(crate) secret: Option<Vec<u8>>,
    pub(crate) secret_file: Option<PathBuf>,
    pub(crate) insecure: bool,
    pub(crate) lease: Duration,
    pub(crate) max_sessions: Option<u32>,
    pub(crate) metrics: Option<String>,
    pub(crate) nic: Selection,
    pub(crate) traffic: Traffic,
    pub(crate) expects_nic: bool,
    pub(crate) host_locks: bool,
    pub(crate) replication: Replication,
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
            rebuild: false,
            secret: None,
            secret_file: None,
            insecure: false,
            lease: Duration::from_secs(2),
            max_sessions: None,
            metrics: None,
            nic: Selection::default(),
            traffic: Traffic::default(),
            expects_nic: false,
            host_locks: false,
            replication: Replication {
                views: None,
                etcd: EtcdSettings::default(),
                copies: None,
                min_copies: None,
                failover_after: Duration::from_millis(500),
                copy_rate: 1 << 30,
                force_primary: false,
            },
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

    /// Opens a pool file whose tables are damaged. The server then lends nothing until a sweep has
    /// made them anew from the trees. Its trees can be read meanwhile.
    pub fn rebuild(self, rebuild: bool) -> Self {
        Self { rebuild, ..self }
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

    /// The traffic class of RDMA packets, this server's and its clients'. On RoCE v2 it is the DSCP
    /// times four, plus two for ECN. The default is 0.
    pub fn traffic_class(self, class: u8) -> Self {
        Self { traffic: Traffic { class, ..self.traffic }, ..self }
    }

    /// The service level of those packets, from 0 to 15. The default is 0.
    pub fn service_level(self, service_level: u8) -> Self {
        Self { traffic: Traffic { service_level, ..self.traffic }, ..self }
    }

    /// The key of the InfiniBand partition that they travel in. The default is each port's first.
    pub fn pkey(self, key: u16) -> Self {
        Self { traffic: Traffic { partition: key | FULL_MEMBER, ..self.traffic }, ..self }
    }

    /// Makes an RDMA device that is needed and cannot be found or opened an [`Error::Host`], and
    /// not an [`Error::Settings`], as suits a host that may still be booting.
    pub fn expect_nic(self, expects_nic: bool) -> Self {
        Self { expects_nic, ..self }
    }

    /// Keeps the lock table in host memory, even if the NIC has memory of its own.
    pub fn host_locks(self, host_locks: bool) -> Self {
        Self { host_locks, ..self }
    }

    /// Makes the server one copy of a replicated node, whose views are kept in the etcd at these
    /// URLs. Servers with the same cluster and id are copies of one node.
    pub fn etcd(mut self, urls: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.replication.etcd.urls = urls.into_iter().map(Into::into).collect();
        self.replication.views = Some(Views::Etcd);
        self
    }

    /// The PEM file of the authority that signed etcd's certificate. The default is the public ones.
    pub fn etcd_ca(mut self, path: impl Into<PathBuf>) -> Self {
        self.replication.etcd.ca_file = Some(path.into());
        self
    }

    /// The PEM files of the certificate and the key by which etcd knows this server.
    pub fn etcd_identity(
        mut self,
        certificate: impl Into<PathBuf>,
        key: impl Into<PathBuf>,
    ) -> Self {
        self.replication.etcd.identity_files = Some((certificate.into(), key.into()));
        self
    }

    /// The file that holds the `USER:PASSWORD` with which to log in to etcd.
    pub fn etcd_user_file(mut self, path: impl Into<PathBuf>) -> Self {
        self.replication.etcd.user_file = Some(path.into());
        self
    }

    /// How many copies a replicated node should have, from 1 to 3. The default is 2.
    pub fn copies(mut self, copies: u8) -> Self {
        self.replication.copies = Some(copies);
        self
    }

    /// With fewer whole copies than this, writes are refused and reads go on. The default is 1.
    pub fn min_copies(mut self, copies: u8) -> Self {
        self.replication.min_copies = Some(copies);
        self
    }

    /// How long another copy may be silent before it is given up, from 200 ms to a minute. The
    /// default is 500 ms.
    pub fn failover_after(mut self, silence: Duration) -> Self {
        self.replication.failover_after = silence;
        self
    }

    /// The most bytes a second that a primary sends to a new copy, from 64 KiB up. The default is 1 GiB.
    pub fn copy_rate(mut self, bytes_per_second: u64) -> Self {
        self.replication.copy_rate = bytes_per_second;
        self
    }

    /// Makes the pool file the node's only copy, although no view says that it is up to date.
    /// Whatever was written after it was dropped is lost.
    pub fn force_primary(mut self, force: bool) -> Self {
        self.replication.force_primary = force;
        self
    }

    /// Starts the server on threads of its own, and returns once it serves.
    pub fn start(self) -> Result<Server, Error> {
        Server::start(self.checked().map_err(Error::Settings)?)
    }

    /// Whether a failure of rdma is an error, and not a reason to serve shm and tcp instead.
    pub(crate) fn needs_rdma(&self) -> bool {
        self.fabrics.contains(&FabricKind::Rdma)
            || self.nic != Selection::default()
            || self.traffic != Traffic::default()
    }

    pub(crate) fn is_replicated(&self) -> bool {
        self.replication.views.is_some()
    }

    /// Refuses what is wrong whatever the host is like.
    fn checked(mut self) -> Result<Self, String> {
        parse_cluster(&self.cluster)?;
        self.replication.check(&self.fabrics)?;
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
        if self.traffic.service_level > MAX_SERVICE_LEVEL {
            return Err(format!("--service-level must be from 0 to {MAX_SERVICE_LEVEL}"));
        }
        if self.traffic.partition == FULL_MEMBER {
            return Err(
                "--pkey names no partition if it is 0 or 0x8000; write it like 0x8001".into()
            );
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
            return Err(
                "--device, --port, --gid-index, --traffic-class, --service-level and --pkey \
                        are for an RDMA NIC, so they do not go with --fabric shm or tcp; the TCP \
                        port is part of --listen"
                    .into(),
            );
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
