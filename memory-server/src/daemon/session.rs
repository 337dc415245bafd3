//! One connection's life: the handshake, a session's requests, and the fence and replay at its end.

use std::fmt::Display;
use std::net::SocketAddr;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use farleaf_common::control::wire::{ToClient, ToServer};
use farleaf_common::control::{FabricKind, Grant};
use farleaf_common::ids::SessionId;
use farleaf_fabric::net::channel::{self, ChannelError, Stream};
use farleaf_fabric::shm;
use tokio::net::{TcpStream, UnixStream};
use tokio::task::JoinSet;
use tokio::time::timeout;

use super::Daemon;
use super::fabrics::{Attached, Attachment};

/// How long an admitted client may take to say what it wants.
const CLIENT_TIMEOUT: Duration = Duration::from_secs(30);
/// How long to spend on telling a client why it is dropped.
const FAREWELL_TIMEOUT: Duration = Duration::from_millis(50);
/// A lease that seems to have run out gets this much more. If it was the server that stalled,
/// heartbeats are waiting to be read.
const SECOND_CHANCE: Duration = Duration::from_millis(20);

/// Why a session ended.
#[derive(Debug, thiserror::Error)]
enum End {
    #[error("it said goodbye")]
    Goodbye,
    #[error("the server is stopping")]
    Stopping,
    #[error("the client was silent for longer than its lease of {0:?}")]
    Silent(Duration),
    #[error(transparent)]
    Lost(#[from] ChannelError),
}

/// Serves a connection to the TCP port. `reached` is the address to give as the server's own.
pub(super) async fn over_tcp(
    daemon: Arc<Daemon>,
    mut stream: TcpStream,
    peer: SocketAddr,
    reached: Option<SocketAddr>,
) {
    let _ = stream.set_nodelay(true);
    match admit(&daemon, &mut stream, &peer, reached).await {
        Some(ToServer::Open { fabric, payload }) if fabric != FabricKind::Shm => {
            if let Some((grant, attached)) = open(&daemon, &mut stream, fabric, payload, None).await
            {
                let Attached { attachment, payload, .. } = attached;
                let opened = channel::send(&mut stream, &ToClient::Opened { grant, payload }).await;
                let session = Session { daemon, id: grant.session, attachment };
                session.run(stream, opened, &peer).await;
            }
        }
        Some(ToServer::Join { session, ticket }) => match daemon.fabrics.joinable(session, &ticket)
        {
            None => refuse(&mut stream, "the session has ended", true).await,
            Some(connections) => {
                if channel::send(&mut stream, &ToClient::Joined).await.is_ok()
                    && let Err(error) =
                        stream.into_std().and_then(|stream| connections.adopt(stream))
                {
                    tracing::debug!(%peer, %error, "dropped a data connection");
                }
            }
        },
        Some(_) => refuse(&mut stream, ChannelError::UNEXPECTED, false).await,
        None => {}
    }
}

/// Serves a connection to the shm socket.
pub(super) async fn over_unix(daemon: Arc<Daemon>, mut stream: UnixStream) {
    let Ok(credentials) = stream.peer_cred() else { return };
    let pid = credentials.pid().map(|pid| pid as u32);
    let peer = format!("pid {}", pid.unwrap_or(0));
    let owner = shm::os::user();
    match admit(&daemon, &mut stream, &peer, None).await {
        Some(_) if ![owner, 0].contains(&credentials.uid()) => {
            let why = format!("only user {owner} may map its pool; run as that user, or use tcp");
            refuse(&mut stream, why, false).await;
        }
        Some(ToServer::Open { fabric: fabric @ FabricKind::Shm, payload }) => {
            if let Some((grant, attached)) = open(&daemon, &mut stream, fabric, payload, pid).await
            {
                let Attached { attachment, payload, file } = attached;
                let mut opened =
                    channel::send(&mut stream, &ToClient::Opened { grant, payload }).await;
                if let Some(file) = file.filter(|_| opened.is_ok()) {
                    opened = shm::os::send_file(&stream, &file).await.map_err(Into::into);
                }
                let session = Session { daemon, id: grant.session, attachment };
                session.run(stream, opened, &peer).await;
            }
        }
        Some(_) => refuse(&mut stream, ChannelError::UNEXPECTED, false).await,
        None => {}
    }
}

/// Takes a connection through the handshake and the welcome, and returns its first message.
async fn admit(
    daemon: &Daemon,
    stream: &mut impl Stream,
    peer: &(dyn Display + Sync),
    reached: Option<SocketAddr>,
) -> Option<ToServer> {
    let introductions = async {
        match daemon.lobby.hold(channel::admit(stream, &daemon.secret)).await? {
            // Port scanners and load balancers' probes do this all day.
            Err(ChannelError::Closed) => return Ok(None),
            admitted => admitted.map_err(|error| error.to_string())?,
        }
        let mut welcome = daemon.welcome();
        welcome.info.address = reached.map_or(welcome.info.address, |at| at.to_string());
        let exchange = async {
            channel::send(stream, &ToClient::Welcome(welcome)).await?;
            channel::receive(stream).await
        };
        match timeout(CLIENT_TIMEOUT, exchange).await.map_err(|_| "it asked for nothing")? {
            Err(ChannelError::Closed) => Ok(None),
            first => first.map(Some).map_err(|error| error.to_string()),
        }
    };
    let first: Result<_, String> = tokio::select! {
        first = introductions => first,
        () = daemon.stopping() => Ok(None),
    };
    first.unwrap_or_else(|why| {
        // Anyone can cause this line, so it thins out as it repeats.
        let dropped = daemon.counters.dropped_connections.add(1);
        if dropped <= 100 || dropped.is_power_of_two() {
            tracing::warn!(%peer, dropped, "dropped a connection: {why}");
        }
        None
    })
}

/// Opens a session and attaches it to `fabric`, or tells the client why not.
async fn open(
    daemon: &Daemon,
    stream: &mut impl Stream,
    fabric: FabricKind,
    payload: Vec<u8>,
    pid: Option<u32>,
) -> Option<(Grant, Attached)> {
    let grant = daemon.pool.lock().open_session(pid);
    let (why, retry) = match grant {
        Err(not_admitted) => (not_admitted.to_string(), true),
        Ok(grant) => match daemon.fabrics.attach(fabric, grant.session, payload).await {
            Ok(attached) => {
                daemon.counters.sessions.add(1);
                tracing::debug!(session = grant.session.0, %fabric, "opened a session");
                return Some((grant, attached));
            }
            Err(refusal) => {
                daemon.pool.lock().finish(grant.session);
                refusal
            }
        },
    };
    tracing::debug!("refused a session: {why}");
    refuse(stream, why, retry).await;
    None
}

async fn refuse(stream: &mut impl Stream, why: impl Display, retry: bool) {
    let closing = ToClient::Closing { why: why.to_string(), retry };
    let _ = timeout(FAREWELL_TIMEOUT, channel::send(stream, &closing)).await;
}

/// Finishes the sessions that an earlier server left in the pool. Those whose clients still have
/// it mapped are adopted: their locks and logs stand until they let go.
pub(super) fn inherit(daemon: &Arc<Daemon>, tasks: &mut JoinSet<()>) {
    let unfinished = daemon.pool.lock().unfinished();
    for id in unfinished {
        let session = Session { daemon: daemon.clone(), id, attachment: Attachment::Shm };
        if daemon.fabrics.is_mapped_by(id) {
            tracing::info!(session = id.0, "adopted a session whose client still maps the pool");
            tasks.spawn(async move { _ = session.fence_and_finish().await });
        } else {
            let replayed = session.finish();
            tracing::info!(session = id.0, replayed, "finished a session of the last server");
        }
    }
}

struct Session {
    daemon: Arc<Daemon>,
    id: SessionId,
    attachment: Attachment,
}

impl Session {
    async fn run(
        self,
        mut stream: impl Stream,
        opened: Result<(), ChannelError>,
        peer: &(dyn Display + Sync),
    ) {
        let end = match opened {
            Err(error) => error.into(),
            Ok(()) => tokio::select! {
                end = self.answer_requests(&mut stream) => end,
                () = self.daemon.stopping() => End::Stopping,
            },
        };
        // A client that said goodbye takes the closing of the connection to mean that its session
        // is finished. Any other must hear first, since on shm only it can give up its mapping.
        let _kept_open = match end {
            End::Goodbye => Some(stream),
            _ => {
                refuse(&mut stream, &end, true).await;
                drop(stream);
                None
            }
        };
        let replayed = self.fence_and_finish().await;
        if let End::Goodbye | End::Stopping = end {
            tracing::debug!(session = self.id.0, %peer, replayed, "finished a session: {end}");
        } else {
            self.daemon.counters.fencings.add(1);
            self.daemon.counters.expired_leases.add(matches!(end, End::Silent(_)).into());
            tracing::info!(session = self.id.0, %peer, replayed, "fenced a client: {end}");
        }
    }

    async fn answer_requests(&self, stream: &mut impl Stream) -> End {
        let lease = (!matches!(self.attachment, Attachment::Shm)).then_some(self.daemon.lease);
        let mut reply = None;
        loop {
            let unsent = reply.take();
            let exchange = async {
                if let Some(reply) = unsent {
                    channel::send(stream, &ToClient::Reply(reply)).await?;
                }
                channel::receive(stream).await
            };
            match within_lease(lease, exchange).await {
                Ok(ToServer::Request(request)) => {
                    reply = Some(self.daemon.pool.lock().handle(self.id, request));
                }
                Ok(ToServer::Heartbeat) => {}
                Ok(ToServer::Goodbye) => return End::Goodbye,
                Ok(_) => return ChannelError::UNEXPECTED.into(),
                Err(end) => return end,
            }
        }
    }

    async fn fence_and_finish(&self) -> u32 {
        self.daemon.fabrics.fence(self.id, &self.attachment).await;
        self.finish()
    }

    fn finish(&self) -> u32 {
        let replayed = self.daemon.pool.lock().finish(self.id);
        self.daemon.counters.replays.add(replayed.into());
        replayed
    }
}

async fn within_lease(
    lease: Option<Duration>,
    exchange: impl Future<Output = Result<ToServer, ChannelError>>,
) -> Result<ToServer, End> {
    let Some(lease) = lease else { return Ok(exchange.await?) };
    let mut exchange = pin!(exchange);
    for patience in [lease, SECOND_CHANCE] {
        if let Ok(message) = timeout(patience, &mut exchange).await {
            return Ok(message?);
        }
    }
    Err(End::Silent(lease))
}
