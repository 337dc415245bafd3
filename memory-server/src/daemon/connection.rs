//! A new connection: the handshake, the welcome, and opening or joining a session.

use std::fmt::Display;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use farleaf_common::control::wire::{ToClient, ToServer};
use farleaf_common::control::{FabricKind, Grant, Version};
use farleaf_fabric::net::channel::{self, ChannelError, Stream};
use farleaf_fabric::shm;
use tokio::net::{TcpStream, UnixStream};
use tokio::time::timeout;

use super::fabrics::Attached;
use super::tenant::{Tenant, refuse};
use super::{Daemon, group, os};
use crate::replica::Seat;

/// How long an admitted client may take to say what it wants.
const CLIENT_TIMEOUT: Duration = Duration::from_secs(30);

/// Serves a connection to the TCP port. `reached` is the address to give as the server's own.
pub(super) async fn over_tcp(
    daemon: Arc<Daemon>,
    mut stream: TcpStream,
    peer: SocketAddr,
    reached: Option<SocketAddr>,
) {
    let _ = stream.set_nodelay(true);
    let Some((version, first)) = admit(&daemon, &mut stream, &peer, reached).await else { return };
    let (place, fabric, payload) = match (first, daemon.replica.get()) {
        (ToServer::Open { fabric, payload }, None) if fabric != FabricKind::Shm => {
            (Place::in_pool(&daemon, None), fabric, payload)
        }
        (ToServer::Open { fabric, payload }, Some(replica)) => {
            (replica.open().await.map(Place::Seat), fabric, payload)
        }
        (ToServer::Follow { session, fabric, payload }, Some(replica)) => {
            (replica.admit(session).map(Place::Seat), fabric, payload)
        }
        (ToServer::Peer, Some(replica)) => {
            return group::answer_peer(&daemon, replica, stream).await;
        }
        (ToServer::Join { session, ticket }, _) => {
            return match daemon.fabrics.joinable(session, &ticket) {
                None => refuse(&mut stream, "the session has ended", true).await,
                Some(connections) => {
                    if channel::send(&mut stream, &ToClient::Joined).await.is_ok()
                        && let Err(error) =
                            stream.into_std().and_then(|stream| connections.adopt(stream))
                    {
                        tracing::debug!(%peer, %error, "dropped a data connection");
                    }
                }
            };
        }
        _ => return refuse(&mut stream, ChannelError::UNEXPECTED, false).await,
    };
    if let Some((place, attached)) = open(&daemon, &mut stream, place, fabric, payload).await {
        let (Attached { attachment, payload, .. }, grant) = (attached, place.grant());
        let opened = channel::send(&mut stream, &ToClient::Opened { grant, payload }).await;
        let tenant = Tenant { daemon, id: grant.session, attachment, seat: place.into_seat() };
        tenant.run(stream, (version, fabric), opened, (&peer, &peer.ip().to_string())).await;
    }
}

/// A session that has been opened, and not yet attached to a fabric.
enum Place {
    Pool(Grant),
    Seat(Seat),
}

impl Place {
    fn in_pool(daemon: &Daemon, pid: Option<u32>) -> Result<Self, String> {
        daemon.pool.lock().open_session(pid).map(Self::Pool).map_err(|why| why.to_string())
    }

    fn grant(&self) -> Grant {
        match self {
            Self::Pool(grant) | Self::Seat(Seat { grant, .. }) => *grant,
        }
    }

    fn into_seat(self) -> Option<Seat> {
        if let Self::Seat(seat) = self { Some(seat) } else { None }
    }
}

/// Serves a connection to the shm socket.
pub(super) async fn over_unix(daemon: Arc<Daemon>, mut stream: UnixStream) {
    let Ok(credentials) = stream.peer_cred() else { return };
    let pid = credentials.pid().map(|pid| pid as u32);
    let peer = format!("pid {}", pid.unwrap_or(0));
    let owner = shm::os::user();
    let Some((version, first)) = admit(&daemon, &mut stream, &peer, None).await else { return };
    match first {
        _ if ![owner, 0].contains(&credentials.uid()) => {
            let why = format!("only user {owner} may map its pool; run as that user, or use tcp");
            refuse(&mut stream, why, false).await;
        }
        ToServer::Open { fabric: fabric @ FabricKind::Shm, payload } => {
            let place = Place::in_pool(&daemon, pid);
            if let Some((place, attached)) =
                open(&daemon, &mut stream, place, fabric, payload).await
            {
                let (Attached { attachment, payload, file }, grant) = (attached, place.grant());
                let mut opened =
                    channel::send(&mut stream, &ToClient::Opened { grant, payload }).await;
                if let Some(file) = file.filter(|_| opened.is_ok()) {
                    opened = shm::os::send_file(&stream, &file).await.map_err(Into::into);
                }
                let tenant = Tenant { daemon, id: grant.session, attachment, seat: None };
                tenant.run(stream, (version, fabric), opened, (&peer, &os::host_name())).await;
            }
        }
        _ => refuse(&mut stream, ChannelError::UNEXPECTED, false).await,
    }
}

/// Takes a connection through the handshake and the welcome, and returns its version and its first
/// message.
async fn admit(
    daemon: &Daemon,
    stream: &mut impl Stream,
    peer: &(dyn Display + Sync),
    reached: Option<SocketAddr>,
) -> Option<(Version, ToServer)> {
    let introductions = async {
        let version = match daemon.lobby.hold(channel::admit(stream, &daemon.secret)).await? {
            // Port scanners and load balancers' probes do this all day.
            Err(ChannelError::Closed) => return Ok(None),
            admitted => admitted.map_err(|error| error.to_string())?,
        };
        let mut welcome = daemon.welcome();
        welcome.info.address = reached.map_or(welcome.info.address, |at| at.to_string());
        let welcome = match welcome.info.group.take() {
            None => ToClient::Welcome(welcome),
            Some(group) if version > Version::First => ToClient::GroupWelcome(welcome, group),
            Some(_) => {
                let why = "its node is replicated, which this client's release cannot work with; upgrade the client";
                refuse(stream, why, false).await;
                return Err("its release is too old for a replicated node".into());
            }
        };
        let exchange = async {
            channel::send(stream, &welcome).await?;
            channel::receive(stream).await
        };
        match timeout(CLIENT_TIMEOUT, exchange).await.map_err(|_| "it asked for nothing")? {
            Err(ChannelError::Closed) => Ok(None),
            first => first.map(|first| Some((version, first))).map_err(|error| error.to_string()),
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

/// Attaches a new session to `fabric`, or tells the client why not.
async fn open(
    daemon: &Daemon,
    stream: &mut impl Stream,
    place: Result<Place, String>,
    fabric: FabricKind,
    payload: Vec<u8>,
) -> Option<(Place, Attached)> {
    let (why, retry) = match place {
        Err(why) => (why, true),
        Ok(place) => match daemon.fabrics.attach(fabric, place.grant().session, payload).await {
            Ok(attached) => {
                daemon.counters.sessions.add(1);
                tracing::debug!(session = place.grant().session.0, %fabric, "opened a session");
                return Some((place, attached));
            }
            Err(refusal) => {
                match place {
                    Place::Pool(grant) => _ = daemon.pool.lock().finish(grant.session),
                    Place::Seat(seat) => seat.vacate().await,
                }
                refusal
            }
        },
    };
    tracing::debug!("refused a session: {why}");
    refuse(stream, why, retry).await;
    None
}
