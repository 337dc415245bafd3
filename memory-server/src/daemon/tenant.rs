//! An open session: its requests and its lease, and the fence and replay at its end.

use std::fmt::Display;
use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use farleaf_common::control::upkeep::Visitor;
use farleaf_common::control::wire::{ToClient, ToServer};
use farleaf_common::control::{FabricKind, Notice, Version};
use farleaf_common::ids::SessionId;
use farleaf_fabric::net::channel::{self, ChannelError, Stream};
use futures_util::StreamExt;
use futures_util::future::OptionFuture;
use futures_util::stream::{FusedStream, unfold};
use tokio::task::JoinSet;
use tokio::time::timeout;

use super::Daemon;
use super::fabrics::Attachment;
use crate::replica::Seat;

/// How long to spend on telling a client why it is dropped.
const FAREWELL_TIMEOUT: Duration = Duration::from_millis(50);
/// A lease that seems to have run out gets this much more. If it was the server that stalled,
/// heartbeats are waiting to be read.
const SECOND_CHANCE: Duration = Duration::from_millis(20);
/// The longest pause between two looks at whether an shm client has let go of the pool.
const MAX_SHM_POLL_INTERVAL: Duration = Duration::from_millis(20);

/// Why a session ended.
#[derive(Debug, thiserror::Error)]
enum End {
    #[error("it said goodbye")]
    Goodbye,
    #[error("the server is stopping")]
    Stopping,
    #[error("the copies of its node are changing")]
    Evicted,
    #[error("the server's RDMA device has failed or been removed")]
    Severed,
    #[error("the client was silent for longer than its lease of {0:?}")]
    Silent(Duration),
    #[error(transparent)]
    Lost(#[from] ChannelError),
}

/// Tells the client why its connection is about to close, if it will listen.
pub(super) async fn refuse(stream: &mut impl Stream, why: impl Display, retry: bool) {
    let closing = ToClient::Closing { why: why.to_string(), retry };
    let _ = timeout(FAREWELL_TIMEOUT, channel::send(stream, &closing)).await;
}

/// Finishes the sessions that an earlier server left in the pool. Those whose clients still have
/// it mapped are adopted: their locks and logs stand until they let go.
pub(super) fn inherit(daemon: &Arc<Daemon>, tasks: &mut JoinSet<()>) {
    let inherited = daemon.pool.lock().inherit(|id| daemon.fabrics.is_mapped_by(id));
    for (id, replayed) in inherited {
        if let Some(replayed) = replayed {
            daemon.counters.replays.add(replayed.into());
            tracing::info!(session = id.0, replayed, "finished a session of the last server");
        } else {
            tracing::info!(session = id.0, "adopted a session whose client still maps the pool");
            let tenant =
                Tenant { daemon: daemon.clone(), id, attachment: Attachment::Shm, seat: None };
            tasks.spawn(async move { _ = tenant.fence_and_finish().await });
        }
    }
}

/// The server's side of one client's session.
pub(super) struct Tenant {
    pub daemon: Arc<Daemon>,
    pub id: SessionId,
    pub attachment: Attachment,
    /// Its place in the group, if the node is replicated.
    pub seat: Option<Seat>,
}

impl Tenant {
    /// Serves the session to its end. `opened` is whether the client could be told of it.
    pub async fn run(
        self,
        mut stream: impl Stream,
        (version, fabric): (Version, FabricKind),
        opened: Result<(), ChannelError>,
        (peer, host): (&(dyn Display + Sync), &str),
    ) {
        let is_old = version == Version::First;
        let opened_millis = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_millis() as u64;
        let (session, fabric, host) = (self.id, Some(fabric), host.to_owned());
        let visitor =
            Visitor { session, fabric, host, opened_millis, is_old, ..Visitor::default() };
        self.daemon.pool.lock().note_visitor(visitor);
        let end = match opened {
            Err(error) => error.into(),
            Ok(()) => tokio::select! {
                end = self.answer_requests(&mut stream, version) => end,
                () = self.daemon.stopping() => End::Stopping,
                () = self.attachment.severed() => End::Severed,
                Some(()) = OptionFuture::from(self.seat.as_ref().map(Seat::evicted)) => End::Evicted,
            },
        };
        // A client that said goodbye takes the closing of the connection to mean that its session
        // is finished. Any other must hear first, since on shm only it can give up its mapping.
        let _kept_open = match end {
            End::Goodbye => {
                // A later client says so itself, since it also says goodbye when it gives up.
                if is_old {
                    self.daemon.pool.lock().note_goodbye(self.id);
                }
                Some(stream)
            }
            _ => {
                refuse(&mut stream, &end, true).await;
                drop(stream);
                None
            }
        };
        let replayed = self.fence_and_finish().await;
        if let End::Goodbye | End::Stopping | End::Evicted = end {
            tracing::debug!(session = self.id.0, %peer, replayed, "finished a session: {end}");
        } else {
            self.daemon.counters.fencings.add(1);
            self.daemon.counters.expired_leases.add(matches!(end, End::Silent(_)).into());
            tracing::info!(session = self.id.0, %peer, replayed, "fenced a client: {end}");
        }
    }

    async fn answer_requests(&self, stream: &mut impl Stream, version: Version) -> End {
        let lease = (!matches!(self.attachment, Attachment::Shm)).then_some(self.daemon.lease);
        let (mut reply, mut notices) = (None, pin!(self.notices()));
        loop {
            let unsent = reply.take();
            let exchange = async {
                if let Some(reply) = unsent {
                    channel::send(stream, &ToClient::Reply(reply)).await?;
                }
                receive(stream, version, &mut notices).await
            };
            match within_lease(lease, exchange).await {
                Ok(ToServer::Request(request)) => {
                    reply = match &self.seat {
                        Some(seat) => seat.handle(request).await,
                        None => Some(self.daemon.pool.lock().handle(self.id, request)),
                    };
                    if reply.is_none() {
                        return End::Evicted;
                    }
                }
                Ok(ToServer::Heartbeat) => {}
                Ok(ToServer::Goodbye) => return End::Goodbye,
                Ok(_) => return ChannelError::UNEXPECTED.into(),
                Err(end) => return end,
            }
        }
    }

    /// One that waits for a mirror holds up no heartbeat, and is kept until it can be sent.
    fn notices(&self) -> impl FusedStream<Item = Notice> {
        unfold((), async |()| match &self.seat {
            Some(seat) => Some((seat.next_notice().await, ())),
            None => {
                Some((poll_fn(|cx| self.daemon.pool.lock().poll_notice(self.id, cx)).await, ()))
            }
        })
        .fuse()
    }

    async fn fence_and_finish(&self) -> u32 {
        let Daemon { fabrics, pool, counters, .. } = &*self.daemon;
        fabrics.fence(self.id, &self.attachment).await;
        if let Some(seat) = &self.seat {
            tokio::select! {
                biased;
                () = seat.vacate() => {}
                () = self.daemon.stopping() => {}
            }
            return 0;
        }
        let mut pause = Duration::from_micros(250);
        loop {
            let is_mapped =
                matches!(self.attachment, Attachment::Shm) && fabrics.is_mapped_by(self.id);
            if let Some(replayed) = pool.lock().finish_if_unmapped(self.id, is_mapped) {
                counters.replays.add(replayed.into());
                return replayed;
            }
            tokio::time::sleep(pause).await;
            pause = MAX_SHM_POLL_INTERVAL.min(pause * 3 / 2);
        }
    }
}

/// Waits for the client's next message, and meanwhile sends it any notices that it can read.
async fn receive(
    stream: &mut impl Stream,
    version: Version,
    notices: &mut (impl FusedStream<Item = Notice> + Unpin),
) -> Result<ToServer, ChannelError> {
    let (mut reader, mut writer) = tokio::io::split(stream);
    let mut message = pin!(channel::receive(&mut reader));
    loop {
        tokio::select! {
            biased;
            notice = notices.select_next_some(), if version > Version::First => {
                // A client that has just left may have last words that are still to be read.
                match channel::send(&mut writer, &ToClient::Notice(notice)).await {
                    Ok(()) | Err(ChannelError::Closed) => {}
                    Err(error) => return Err(error),
                }
            }
            message = &mut message => return message,
        }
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
