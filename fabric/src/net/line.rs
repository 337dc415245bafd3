//! The client's end of a session's control connection.

use std::collections::VecDeque;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use farleaf_common::control::wire::{ToClient, ToServer};
use farleaf_common::control::{Notice, Reply, Request};
use futures_util::FutureExt;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::sync::{mpsc, oneshot, watch};
use tokio::task::unconstrained;
use tokio::time::{Instant, sleep_until, timeout};

use super::channel::{self, ChannelError, Stream};
use crate::sync::Mutex;
use crate::{BoxFuture, Control, Fabric, SessionEnded, Shared};

type Outgoing = (ToServer, Option<oneshot::Sender<Reply>>);
type Unanswered = Mutex<VecDeque<(Instant, oneshot::Sender<Reply>)>>;

/// Dropping it ends the session.
pub(super) struct ControlLine {
    fate: Arc<Fate>,
    outgoing: mpsc::UnboundedSender<Outgoing>,
    /// Its sender is dropped when the connection is. Waiting on a `watch` would panic in a thread
    /// that is exiting, as when a client is closed by `atexit`.
    disconnected: Shared<oneshot::Receiver<()>>,
    notices: watch::Receiver<Notice>,
}

/// Why the session ended, once it has, and the fabric that ends with it.
#[derive(Default)]
struct Fate {
    ended: OnceLock<String>,
    fabric: Mutex<Option<Arc<dyn Fabric>>>,
}

impl Fate {
    fn end(&self, why: &str) {
        self.ended.get_or_init(|| why.to_owned());
        // Closed under the lock, so that no second caller returns while the fabric is still open.
        let mut fabric = self.fabric.lock();
        fabric.take().inspect(|fabric| fabric.close());
    }
}

/// Ends the session even if its task is dropped with the runtime.
struct EndOnDrop(Arc<Fate>);

impl Drop for EndOnDrop {
    fn drop(&mut self) {
        self.0.end("the client was shut down");
    }
}

impl ControlLine {
    /// Takes over the stream of a session that has just been opened, and keeps its `lease`.
    pub fn start(stream: impl Stream, lease: Option<Duration>, patience: Duration) -> Self {
        let fate = Arc::new(Fate::default());
        let (outgoing, queue) = mpsc::unbounded_channel();
        let (still_connected, disconnected) = oneshot::channel();
        let (latest, notices) = watch::channel(Notice::default());
        let guard = EndOnDrop(fate.clone());
        tokio::spawn(async move {
            let _still_connected = still_connected;
            let (mut reader, mut writer) = tokio::io::split(stream);
            let unanswered = Unanswered::default();
            let why = tokio::select! {
                biased;
                why = read_replies(&mut reader, &unanswered, &latest) => why,
                why = write_requests(&mut writer, queue, &unanswered, lease, patience) => why,
            };
            if guard.0.ended.get().is_none() {
                crate::log!(debug, %why, "a session ended");
            }
            guard.0.end(&why);
        });
        Self { fate, outgoing, disconnected: Shared::new(disconnected), notices }
    }

    /// Has `fabric` closed when the session ends, or now if it has.
    pub fn watch_over(&self, fabric: Arc<dyn Fabric>) {
        *self.fate.fabric.lock() = Some(fabric);
        if let Some(why) = self.fate.ended.get() {
            self.fate.end(why);
        }
    }

    fn say_goodbye(&self) {
        self.fate.end("the session was closed");
        // If the task has gone, so has the connection, which tells the server as much.
        let _ = self.outgoing.send((ToServer::Goodbye, None));
    }
}

impl Control for ControlLine {
    fn call(&self, request: Request) -> BoxFuture<Result<Reply, SessionEnded>> {
        let (answer, reply) = oneshot::channel();
        if self.is_open() {
            let _ = self.outgoing.send((ToServer::Request(request), Some(answer)));
        }
        let (fate, disconnected) = (self.fate.clone(), self.disconnected.clone());
        // Tokio's budget would otherwise stall a blocking call that is made from inside a task.
        Box::pin(unconstrained(async move {
            // A request that is sent just as the task ends stays in the queue, and is never dropped.
            let reply = tokio::select! {
                biased;
                reply = reply => reply.ok(),
                _ = disconnected => None,
            };
            reply.ok_or_else(|| {
                let why = fate.ended.get().map_or("the control connection was lost", |why| why);
                SessionEnded(why.to_owned())
            })
        }))
    }

    fn next_notice(&self, last: Notice) -> BoxFuture<Option<Notice>> {
        let mut notices = self.notices.clone();
        Box::pin(async move { Some(*notices.wait_for(|notice| *notice != last).await.ok()?) })
    }

    fn is_open(&self) -> bool {
        self.fate.ended.get().is_none()
    }

    fn close(&self) -> BoxFuture<()> {
        self.say_goodbye();
        Box::pin(unconstrained(self.disconnected.clone().map(drop)))
    }
}

impl Drop for ControlLine {
    fn drop(&mut self) {
        self.say_goodbye();
    }
}

/// Hands replies to their callers, until the connection ends for the reason returned.
async fn read_replies(
    reader: &mut (impl AsyncRead + Unpin),
    unanswered: &Unanswered,
    latest: &watch::Sender<Notice>,
) -> String {
    let error = loop {
        match channel::receive(reader).await {
            Ok(ToClient::Reply(reply)) => match unanswered.lock().pop_front() {
                Some((_, caller)) => _ = caller.send(reply),
                None => break ChannelError::UNEXPECTED,
            },
            Ok(ToClient::Notice(notice)) => _ = latest.send_replace(notice),
            Ok(ToClient::Closing { why, .. }) => {
                return format!("the server ended the session: {why}");
            }
            Ok(_) => break ChannelError::UNEXPECTED,
            Err(error) => break error,
        }
    };
    format!("the server was lost: {error}")
}

/// Sends requests and heartbeats, until the server is too slow or the connection fails.
async fn write_requests(
    writer: &mut (impl AsyncWrite + Unpin),
    mut queue: mpsc::UnboundedReceiver<Outgoing>,
    unanswered: &Unanswered,
    lease: Option<Duration>,
    patience: Duration,
) -> String {
    let silent = || format!("the server gave no answer within {patience:?}");
    let oldest_deadline = || unanswered.lock().front().map(|(deadline, _)| *deadline);
    let until = async |deadline: Option<Instant>| match deadline {
        Some(deadline) => sleep_until(deadline).await,
        None => std::future::pending().await,
    };
    let next_heartbeat = || lease.map(|lease| Instant::now() + lease / HEARTBEATS_PER_LEASE);
    let mut heartbeat = next_heartbeat();
    loop {
        let (message, caller) = tokio::select! {
            next = queue.recv() => next.unwrap_or((ToServer::Goodbye, None)),
            () = until(heartbeat) => (ToServer::Heartbeat, None),
            () = until(oldest_deadline()) => {
                if oldest_deadline().is_some_and(|deadline| deadline <= Instant::now()) {
                    return silent();
                }
                continue;
            }
        };
        unanswered.lock().extend(caller.map(|caller| (Instant::now() + patience, caller)));
        match timeout(patience, channel::send(writer, &message)).await {
            Ok(Ok(())) => heartbeat = next_heartbeat(),
            Ok(Err(error)) => return format!("the server was lost: {error}"),
            Err(_) => return silent(),
        }
        if message == ToServer::Goodbye {
            // The reader ends this wait when the server has finished the session.
            tokio::time::sleep(patience).await;
            return silent();
        }
    }
}

/// Most of a lease can pass without this thread being scheduled, and the session still lives.
const HEARTBEATS_PER_LEASE: u32 = 8;

#[cfg(test)]
mod tests {
    use std::task::{Context, Poll, Waker};
    use std::thread;

    use super::*;

    #[test]
    fn a_call_that_races_the_end_of_the_connection_fails_and_does_not_hang() {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap();
        let _inside = runtime.enter();
        for round in 0..10_000 {
            let (ours, theirs) = tokio::io::duplex(64);
            let line = ControlLine::start(ours, None, Duration::from_secs(60));
            let replies = thread::scope(|scope| {
                let (started, has_started) = std::sync::mpsc::channel();
                let line = &line;
                let caller = scope.spawn(move || {
                    started.send(()).unwrap();
                    let calls = (0..1000).take_while(|_| line.is_open());
                    Vec::from_iter(calls.map(|_| line.call(Request::AbortSweep)))
                });
                has_started.recv().unwrap();
                drop(theirs);
                let _ = runtime.block_on(line.disconnected.clone());
                caller.join().unwrap()
            });
            for mut reply in replies {
                let polled = reply.as_mut().poll(&mut Context::from_waker(Waker::noop()));
                assert!(matches!(polled, Poll::Ready(Err(_))), "round {round}");
            }
        }
    }
}
