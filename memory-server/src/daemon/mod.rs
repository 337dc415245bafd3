//! The running server: a [`Pool`] with sockets and a clock around it.
//!
//! One thread does all of this. Verbs never pass through it.

mod connection;
mod etcd;
mod fabrics;
mod group;
mod listen;
mod lobby;
mod metrics;
mod nic;
mod os;
mod pool_file;
mod publish;
mod storage;
mod stored_view;
mod tenant;

use std::net::SocketAddr;
use std::sync::{Arc, OnceLock, Weak};
use std::time::Duration;

use farleaf_common::control::handshake::Secret;
use farleaf_common::control::wire::Welcome;
use farleaf_common::control::{FabricKind, ServerInfo};
use farleaf_common::units::format_size;
use farleaf_fabric::sync::Mutex;
use tokio::net::TcpListener;
use tokio::sync::watch;
use tokio::task::JoinSet;

use crate::pool::Pool;
use crate::replica::Replica;
use crate::{Error, ServerBuilder};
use fabrics::{Fabrics, Plan};
use group::Prospect;
use listen::Listener;
use lobby::Lobby;
use metrics::Counters;
use publish::Publisher;
use storage::Storage;

/// How long a stopping server waits for shm clients to let go of the pool.
const STOP_GRACE: Duration = Duration::from_secs(2);

/// What all connections share.
struct Daemon {
    pool: Arc<Mutex<Pool>>,
    /// Set before anyone is admitted, if the node is replicated.
    replica: OnceLock<Arc<Replica>>,
    fabrics: Fabrics,
    secret: Secret,
    lease: Duration,
    address: String,
    lobby: Lobby,
    counters: Counters,
    stopping: watch::Sender<bool>,
}

impl Daemon {
    fn info(&self) -> ServerInfo {
        let (info, replica) = (self.pool.lock().info(), self.replica.get());
        ServerInfo {
            pool: replica.map_or(info.pool, |replica| replica.pool_id()),
            group: replica.map(|replica| replica.group()),
            address: self.address.clone(),
            fabrics: self.fabrics.kinds(),
            locks_on_chip: self.fabrics.locks_on_chip(),
            pages: self.fabrics.pinned_pages().map_or(info.pages, |pages| pages.to_string()),
            ..info
        }
    }

    fn welcome(&self) -> Welcome {
        Welcome {
            info: self.info(),
            lease_millis: self.lease.as_millis() as u32,
            shm_socket: self.fabrics.shm_socket().to_owned(),
            advert: self.fabrics.advert(),
        }
    }

    /// Completes when the server begins to stop.
    async fn stopping(&self) {
        let _ = self.stopping.subscribe().wait_for(|stopping| *stopping).await;
    }
}

/// A server that has all it needs, and has not yet admitted anyone.
pub(crate) struct Starting {
    daemon: Arc<Daemon>,
    storage: Storage,
    listener: Listener,
    metrics: Option<TcpListener>,
    publisher: Option<Publisher>,
    tasks: JoinSet<()>,
}

impl Starting {
    /// All that can be refused without the pool is tried first, so that it leaves no file behind.
    pub async fn new(settings: ServerBuilder) -> Result<Self, Error> {
        let secret = Secret::load(settings.secret.as_deref(), settings.secret_file.as_deref())
            .map_err(Error::Settings)?;
        os::raise_file_limit();
        let listener = Listener::bind(&settings, &secret)?;
        let metrics = settings.metrics.as_deref().map(listen::bind_metrics).transpose()?;
        let mut plan = Plan::new(&settings, listener.ip)?;
        let prospect = Prospect::find(&settings, &secret, &listener.address).await?;
        plan.spec = prospect.as_ref().and_then(|it| it.view.as_ref()).map(|view| view.pool);
        let mut publisher = Publisher::new(&settings, &listener.address, &secret);
        if let Some(publisher) = &mut publisher {
            publisher.claim().await?;
        }
        let (pool, storage, fabrics) = match Self::lend(&settings, plan, prospect.as_ref()) {
            Ok(lent) => lent,
            Err(error) => {
                publish::withdraw(publisher).await;
                return Err(error);
            }
        };
        let daemon = Arc::new(Daemon {
            pool: Arc::new(Mutex::new(pool)),
            replica: OnceLock::new(),
            fabrics,
            secret,
            lease: settings.lease,
            address: listener.address.clone(),
            lobby: Lobby::default(),
            counters: Counters::default(),
            stopping: watch::Sender::new(false),
        });
        let mut tasks = JoinSet::new();
        tenant::inherit(&daemon, &mut tasks);
        if let Some(prospect) = prospect {
            match prospect.enlist(daemon.pool.clone(), &settings, &listener.address).await {
                Ok(replica) => _ = daemon.replica.set(replica),
                Err(error) => return storage.close(&daemon.pool.lock()).and(Err(error)),
            }
        }
        let info = daemon.info();
        tracing::info!(
            node = info.node.0,
            cluster = %info.cluster,
            address = %info.address,
            fabrics = %Vec::from_iter(info.fabrics.iter().map(FabricKind::to_string)).join(","),
            locks = %if info.locks_on_chip { "on-chip" } else { "host" },
            "lending {} on {}",
            format_size(info.pool_bytes),
            info.pages,
        );
        Ok(Self { daemon, storage, listener, metrics, publisher, tasks })
    }

    fn lend(
        settings: &ServerBuilder,
        plan: Plan,
        prospect: Option<&Prospect>,
    ) -> Result<(Pool, Storage, Fabrics), Error> {
        let (pool, storage) = Storage::open(settings, &plan)?;
        if let Some(Err(error)) = prospect.map(|prospect| prospect.vet(&pool, settings)) {
            return storage.close(&pool).and(Err(error));
        }
        let (tries_rdma, spec) = (plan.kinds.contains(&FabricKind::Rdma), plan.spec);
        match Fabrics::start(plan, &pool, storage.file()) {
            Ok(fabrics) => Ok((pool, storage, fabrics)),
            Err(error) if tries_rdma => {
                storage.close(&pool)?;
                drop((pool, storage));
                let mut plan = Plan::fall_back(settings, error)?;
                plan.spec = spec;
                Self::lend(settings, plan, prospect)
            }
            Err(error) => storage.close(&pool).and(Err(error)),
        }
    }

    pub fn info(&self) -> ServerInfo {
        self.daemon.info()
    }

    /// Where it listens for clients, and where for requests of its metrics.
    pub fn addresses(&self) -> (SocketAddr, Option<SocketAddr>) {
        (self.listener.bound, self.metrics.as_ref().and_then(|listener| listener.local_addr().ok()))
    }

    pub fn replica(&self) -> Weak<Replica> {
        self.daemon.replica.get().map_or_else(Weak::new, Arc::downgrade)
    }

    /// Serves until `stop` completes, then ends every session and closes the pool. If `stop` gives
    /// true, a replica first leaves its group.
    pub async fn serve(self, stop: impl Future<Output = bool>) -> Result<(), Error> {
        let Self { daemon, storage, listener, metrics, mut publisher, mut tasks } = self;
        let replica = daemon.replica.get();
        let part = replica.map(|replica| tokio::spawn(replica.clone().run()));
        let leave = async {
            if let (true, Some(replica)) = (stop.await, replica) {
                replica.leave(storage.outlives_server()).await;
            }
        };
        tokio::select! {
            () = leave => {}
            never = listener.serve(&daemon, &mut tasks) => match never {},
            never = daemon.fabrics.follow() => match never {},
            never = metrics::serve(metrics, &daemon) => match never {},
            never = publish::keep_listed(&mut publisher, replica) => match never {},
        }
        drop(listener);
        part.inspect(|part| part.abort());
        daemon.stopping.send_replace(true);
        let sessions_end = async { while tasks.join_next().await.is_some() {} };
        let _ = tokio::join!(
            tokio::time::timeout(STOP_GRACE, sessions_end),
            publish::withdraw(publisher)
        );
        tasks.shutdown().await;
        storage.close(&daemon.pool.lock()).inspect(|()| tracing::info!("stopped"))
    }
}
