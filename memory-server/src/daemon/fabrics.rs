//! The server's side of each fabric: attaching a session to it, and fencing that session.

use std::collections::HashMap;
use std::fs::File;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use farleaf_common::control::FabricKind;
use farleaf_common::control::handshake::random_bytes;
use farleaf_common::ids::SessionId;
use farleaf_fabric::memory::LockTable;
use farleaf_fabric::{shm, tcp};
use parking_lot::Mutex;
use tokio::net::{UnixListener, UnixStream};

use crate::error::cannot;
use crate::pool::Pool;
use crate::{Error, ServerBuilder};

/// The longest pause between two looks at whether an shm client has let go of the pool.
const MAX_SHM_POLL_INTERVAL: Duration = Duration::from_millis(20);

/// Which fabrics to serve, decided before the pool is made.
pub(super) struct Plan {
    pub kinds: Vec<FabricKind>,
    /// The size of lock table that a new pool should have, if a fabric cares.
    pub lock_count: Option<u32>,
}

impl Plan {
    pub fn new(settings: &ServerBuilder) -> Result<Self, Error> {
        let names_a_nic =
            settings.device.is_some() || settings.port.is_some() || settings.gid_index.is_some();
        if settings.fabrics.contains(&FabricKind::Rdma) || names_a_nic {
            let why = "this server was built without rdma; build it with `--features rdma`";
            return Err(Error::Settings(why.into()));
        }
        let mut kinds = settings.fabrics.clone();
        if kinds.is_empty() {
            kinds = vec![FabricKind::Shm, FabricKind::Tcp];
        }
        Ok(Self { kinds, lock_count: None })
    }
}

/// The fabrics that are being served.
pub(super) struct Fabrics {
    locks: LockTable,
    /// The pool's file. A server that does not serve shm may still inherit shm sessions in it.
    file: Option<Arc<File>>,
    shm: Option<(UnixListener, String)>,
    tcp: Option<tcp::Engine>,
    /// The open tcp sessions, each with the ticket that its data connections must show.
    joinable: Mutex<HashMap<SessionId, Joinable>>,
}

type Joinable = ([u8; 16], Arc<tcp::Session>);

/// What must be fenced before a session is finished.
pub(super) enum Attachment {
    /// A lock on the pool's file, which the client's mapping holds.
    Shm,
    Tcp(Arc<tcp::Session>),
}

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
            Ok((UnixListener::bind(format!("\0{name}"))?, name))
        };
        let start_engine =
            || tcp::Engine::start(pool.memory().clone(), locks, tcp::default_parallelism());
        let shm = plan.kinds.contains(&FabricKind::Shm).then(listen_locally).transpose();
        let tcp = plan.kinds.contains(&FabricKind::Tcp).then(start_engine).transpose();
        Ok(Self {
            locks,
            file,
            shm: shm.map_err(cannot("listen for shm clients"))?,
            tcp: tcp.map_err(cannot("start the tcp fabric"))?,
            joinable: Mutex::default(),
        })
    }

    pub fn kinds(&self) -> Vec<FabricKind> {
        let served = [(self.shm.is_some(), FabricKind::Shm), (self.tcp.is_some(), FabricKind::Tcp)];
        served.into_iter().filter_map(|(served, kind)| served.then_some(kind)).collect()
    }

    pub fn locks_on_chip(&self) -> bool {
        false
    }

    pub fn advert(&self) -> Vec<u8> {
        Vec::new()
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
            Some((listener, _)) => Ok(listener.accept().await?.0),
            None => std::future::pending().await,
        }
    }

    /// Lets `session` run verbs. After a failure it can run none.
    pub async fn attach(
        &self,
        kind: FabricKind,
        session: SessionId,
        _payload: Vec<u8>,
    ) -> Result<Attached, String> {
        let attached = match (kind, &self.file, &self.tcp) {
            (FabricKind::Shm, Some(file), _) if self.shm.is_some() => {
                self.attach_shm(file, session)
            }
            (FabricKind::Tcp, _, Some(engine)) => self.attach_tcp(engine, session),
            _ => return Err(format!("it does not serve {kind}")),
        };
        attached.map_err(|error| format!("it cannot open a session on {kind}: {error}"))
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
    pub fn joinable(&self, session: SessionId, ticket: &[u8]) -> Option<Arc<tcp::Session>> {
        let joinable = self.joinable.lock();
        joinable.get(&session).filter(|(own, _)| own == ticket).map(|(_, session)| session.clone())
    }

    /// Whether some process still has the pool mapped as `session`. In doubt, it has.
    pub fn is_mapped_by(&self, session: SessionId) -> bool {
        let is_locked = |file| shm::os::is_locked(file, session.0..session.0 + 1).unwrap_or(true);
        self.file.as_deref().is_some_and(is_locked)
    }

    /// Completes once no verb of `session` can land any more. On shm that is up to the client.
    pub async fn fence(&self, session: SessionId, attachment: &Attachment) {
        match attachment {
            Attachment::Shm => {
                let mut pause = Duration::from_micros(250);
                while self.is_mapped_by(session) {
                    tokio::time::sleep(pause).await;
                    pause = MAX_SHM_POLL_INTERVAL.min(pause * 3 / 2);
                }
            }
            Attachment::Tcp(connections) => {
                self.joinable.lock().remove(&session);
                connections.fence();
            }
        }
    }
}
