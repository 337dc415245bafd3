//! The server's side of each fabric: attaching a session to it, and fencing that session.

use std::collections::HashMap;
use std::convert::Infallible;
use std::fs::File;
use std::future::pending;
use std::io;
use std::net::IpAddr;
use std::sync::Arc;

use farleaf_common::control::FabricKind;
use farleaf_common::control::group::PoolSpec;
use farleaf_common::control::handshake::random_bytes;
use farleaf_common::ids::SessionId;
use farleaf_fabric::memory::{LockTable, Pages};
use farleaf_fabric::rdma::{self, ProblemKind};
use farleaf_fabric::sync::Mutex;
use farleaf_fabric::{fork, shm, tcp};
use tokio::net::{UnixListener, UnixStream};

use super::nic::{self, Joined, Nic};
use super::{listen, os};
use crate::error::cannot;
use crate::pool::Pool;
use crate::{Error, ServerBuilder};

fn without_rdma(settings: &ServerBuilder) -> Vec<FabricKind> {
    let shm = (!settings.is_replicated()).then_some(FabricKind::Shm);
    shm.into_iter().chain([FabricKind::Tcp]).collect()
}

/// Which fabrics to serve, decided before the pool is made.
pub(super) struct Plan {
    pub kinds: Vec<FabricKind>,
    /// The most locks that a new pool should have, if a fabric cares.
    pub lock_count: Option<u32>,
    /// What a new pool must be like, if its node has copies already.
    pub spec: Option<PoolSpec>,
    nic: Option<(rdma::Nic, nic::Settings)>,
}

impl Plan {
    /// The fabrics that the settings ask for. If they ask for none, rdma if it works here.
    pub fn new(settings: &ServerBuilder, listen: IpAddr) -> Result<Self, Error> {
        if settings.fabrics.iter().any(|kind| *kind != FabricKind::Rdma) {
            return Ok(Self::without_nic(settings.fabrics.clone()));
        }
        let nic = match rdma::Nic::open(&settings.nic, listen, settings.traffic) {
            Ok(nic) => nic,
            Err(problem) if problem.kind == ProblemKind::Absent && !settings.needs_rdma() => {
                tracing::debug!("not serving rdma: {problem}");
                return Ok(Self::without_nic(without_rdma(settings)));
            }
            Err(problem) if problem.kind == ProblemKind::Passing || settings.expects_nic => {
                return Self::fall_back(settings, Error::Host(problem.to_string()));
            }
            Err(problem) => return Self::fall_back(settings, Error::Settings(problem.to_string())),
        };
        if let Some(path) = settings.pool_file.as_deref().filter(|path| os::is_on_disk(path)) {
            let why = format!(
                "cannot serve {path:?} over rdma: a NIC's writes to a file on disk may be lost; \
                 put the pool file on tmpfs or hugetlbfs"
            );
            return Self::fall_back(settings, Error::Settings(why));
        }
        // A primary reads the locks of a session that it finishes.
        let may_use_chip = !settings.host_locks && !settings.is_replicated();
        let lock_count = may_use_chip.then(|| nic.on_chip_lock_count()).flatten();
        let (selection, traffic) = (settings.nic.clone(), settings.traffic);
        let nic = Some((nic, nic::Settings { selection, listen, traffic, may_use_chip }));
        Ok(Self { kinds: vec![FabricKind::Rdma], lock_count, spec: None, nic })
    }

    /// What to do when rdma has failed with `error`.
    pub fn fall_back(settings: &ServerBuilder, error: Error) -> Result<Self, Error> {
        if settings.needs_rdma() {
            return Err(error);
        }
        let others = if settings.is_replicated() { "tcp" } else { "shm and tcp" };
        tracing::warn!("serving {others}, and not rdma: {error}");
        Ok(Self::without_nic(without_rdma(settings)))
    }

    fn without_nic(kinds: Vec<FabricKind>) -> Self {
        Self { kinds, lock_count: None, spec: None, nic: None }
    }
}

/// The fabrics that are being served.
pub(super) struct Fabrics {
    locks: LockTable,
    /// The pool's file. A server that does not serve shm may still inherit shm sessions in it.
    file: Option<Arc<File>>,
    shm: Option<(UnixListener, String)>,
    tcp: Option<tcp::Engine>,
    rdma: Option<Nic>,
    /// The open tcp sessions, each with the ticket that its data connections must show.
    joinable: Mutex<HashMap<SessionId, Joinable>>,
}

type Joinable = ([u8; 16], Arc<tcp::Connections>);

/// What must be fenced before a session is finished.
pub(super) enum Attachment {
    /// A lock on the pool's file, which the client's mapping holds.
    Shm,
    Tcp(Arc<tcp::Connections>),
    Rdma(Arc<Joined>),
}

impl Attachment {
    /// Completes if the session's device goes.
    pub async fn severed(&self) {
        match self {
            Self::Rdma(joined) => joined.severed().await,
            Self::Shm | Self::Tcp(_) => pending().await,
        }
    }
}

/// Why a session could not be attached, and whether trying again may work.
pub(super) type NotAttached = (String, bool);

/// A session that has just been attached.
pub(super) struct Attached {
    pub attachment: Attachment,
    /// For the fabric's client side.
    pub payload: Vec<u8>,
    /// To be passed to the client, and closed here.
    pub file: Option<File>,
}

impl Fabrics {
    pub fn start(plan: Plan, pool: &Pool, file: Option<Arc<File>>) -> Result<Self, Error> {
        let locks = pool.locks();
        let listen_locally = || {
            let name = format!("farleaf-{:032x}", u128::from_le_bytes(random_bytes()?));
            Ok((fork::withheld(|| UnixListener::bind(format!("\0{name}")))?, name))
        };
        let start_engine =
            || tcp::Engine::start(pool.memory().clone(), locks, tcp::default_parallelism());
        let shm = plan.kinds.contains(&FabricKind::Shm).then(listen_locally).transpose();
        let tcp = plan.kinds.contains(&FabricKind::Tcp).then(start_engine).transpose();
        let rdma =
            plan.nic.map(|(nic, settings)| Nic::serve(nic, settings, pool.memory().clone(), locks));
        Ok(Self {
            locks,
            file,
            rdma: rdma.transpose().map_err(|problem| Error::Host(problem.to_string()))?,
            shm: shm.map_err(cannot("listen for shm clients"))?,
            tcp: tcp.map_err(cannot("start the tcp fabric"))?,
            joinable: Mutex::default(),
        })
    }

    pub fn kinds(&self) -> Vec<FabricKind> {
        let served = [
            (self.rdma.is_some(), FabricKind::Rdma),
            (self.shm.is_some(), FabricKind::Shm),
            (self.tcp.is_some(), FabricKind::Tcp),
        ];
        served.into_iter().filter_map(|(served, kind)| served.then_some(kind)).collect()
    }

    pub fn locks_on_chip(&self) -> bool {
        self.rdma.as_ref().is_some_and(Nic::locks_on_chip)
    }

    pub fn advert(&self) -> Vec<u8> {
        self.rdma.as_ref().map_or_else(Vec::new, Nic::advert)
    }

    /// What the pool is on, if a fabric has pinned all of it.
    pub fn pinned_pages(&self) -> Option<Pages> {
        self.rdma.as_ref().map(|nic| nic.pages)
    }

    /// Why clients may not reach the pool just now.
    pub fn fault(&self) -> Option<String> {
        self.rdma.as_ref()?.fault()
    }

    /// Keeps up with what happens to the host's devices.
    pub async fn follow(&self) -> Infallible {
        match &self.rdma {
            Some(nic) => nic.follow().await,
            None => pending().await,
        }
    }

    pub fn shm_socket(&self) -> &str {
        self.shm.as_ref().map_or("", |(_, name)| name)
    }

    pub fn tcp_verbs(&self) -> u64 {
        self.tcp.as_ref().map_or(0, tcp::Engine::verbs)
    }

    /// The next connection to the shm socket.
    pub async fn accept_local(&self) -> io::Result<UnixStream> {
        match &self.shm {
            Some((listener, _)) => Ok(listen::accept(|cx| listener.poll_accept(cx)).await?.0),
            None => pending().await,
        }
    }

    /// Lets `session` run verbs. After a failure it can run none.
    pub async fn attach(
        &self,
        kind: FabricKind,
        session: SessionId,
        payload: Vec<u8>,
    ) -> Result<Attached, NotAttached> {
        if let (FabricKind::Rdma, Some(nic)) = (kind, &self.rdma) {
            let (joined, payload) = nic.attach(payload).await?;
            return Ok(Attached {
                attachment: Attachment::Rdma(joined.into()),
                payload,
                file: None,
            });
        }
        let attached = match (kind, &self.file, &self.tcp) {
            (FabricKind::Shm, Some(file), _) if self.shm.is_some() => {
                self.attach_shm(file, session)
            }
            (FabricKind::Tcp, _, Some(engine)) => self.attach_tcp(engine, session),
            _ => return Err((format!("it does not serve {kind}"), false)),
        };
        attached.map_err(|error| (format!("it cannot open a session on {kind}: {error}"), false))
    }

    fn attach_shm(&self, file: &File, session: SessionId) -> io::Result<Attached> {
        let own = shm::os::reopen(file)?;
        if !shm::os::try_lock(&own, session.0)? {
            return Err(io::Error::other("another program has locked the pool file"));
        }
        let payload = self.locks.offset.to_le_bytes().into();
        Ok(Attached { attachment: Attachment::Shm, payload, file: Some(own) })
    }

    fn attach_tcp(&self, engine: &tcp::Engine, session: SessionId) -> io::Result<Attached> {
        let (ticket, connections) = (random_bytes()?, Arc::new(engine.session()));
        self.joinable.lock().insert(session, (ticket, connections.clone()));
        Ok(Attached {
            attachment: Attachment::Tcp(connections),
            payload: ticket.into(),
            file: None,
        })
    }

    /// The open tcp session that `ticket` admits a data connection to.
    pub fn joinable(&self, session: SessionId, ticket: &[u8]) -> Option<Arc<tcp::Connections>> {
        let joinable = self.joinable.lock();
        joinable.get(&session).filter(|(own, _)| own == ticket).map(|(_, session)| session.clone())
    }

    /// Whether some process still has the pool mapped as `session`. In doubt, it has.
    pub fn is_mapped_by(&self, session: SessionId) -> bool {
        let is_locked = |file| shm::os::is_locked(file, session.0..session.0 + 1).unwrap_or(true);
        self.file.as_deref().is_some_and(is_locked)
    }

    /// Stops the verbs of `session` from landing, except on shm, where only its client can.
    pub async fn fence(&self, session: SessionId, attachment: &Attachment) {
        match attachment {
            Attachment::Shm => {}
            Attachment::Tcp(connections) => {
                self.joinable.lock().remove(&session);
                connections.fence();
            }
            Attachment::Rdma(joined) => {
                let elsewhere = joined.clone();
                if tokio::task::spawn_blocking(move || elsewhere.pairs.fence()).await.is_err() {
                    joined.pairs.fence();
                }
            }
        }
    }
}
