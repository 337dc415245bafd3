//! The client's side of the TCP fabric.

use std::io;
use std::net::TcpStream;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock};
use std::task::{Context, Poll};
use std::time::Duration;

use farleaf_common::control::FabricKind;

use super::MAX_CONNECTIONS;
use super::socket::{Shared, Socket};
use super::wire::Bounds;
use crate::drive::Driven;
use crate::{Fabric, FabricError, Posted, Ticket, Verb};

/// One session's data connections. Each thread always posts on the same one.
pub struct TcpFabric {
    sockets: Vec<Arc<Driven<Socket>>>,
    bounds: Bounds,
}

impl TcpFabric {
    /// Takes over `streams`, which the server has admitted to one session, and on which nothing
    /// is unread. A batch that gets no answer in `timeout` closes the fabric.
    pub fn new(
        streams: Vec<TcpStream>,
        pool_bytes: u64,
        lock_count: u32,
        timeout: Duration,
    ) -> io::Result<Self> {
        let count = streams.len();
        if !(1..=MAX_CONNECTIONS).contains(&count) {
            let text = format!("a session has 1 to {MAX_CONNECTIONS} connections, not {count}");
            return Err(io::Error::new(io::ErrorKind::InvalidInput, text));
        }
        for stream in &streams {
            stream.set_nonblocking(true)?;
            stream.set_nodelay(true)?;
        }
        let shared = Arc::new(Shared { streams, timeout, failure: OnceLock::new() });
        let sockets = (0..count).map(|index| Driven::new(Socket::new(shared.clone(), index)));
        Ok(Self {
            sockets: sockets.collect::<io::Result<_>>()?,
            bounds: Bounds { pool_bytes, lock_count },
        })
    }

    #[inline]
    fn locate(&self, ticket: Ticket) -> (&Arc<Driven<Socket>>, u32) {
        (&self.sockets[(ticket.0 >> 32) as usize], ticket.0 as u32)
    }

    #[cfg(test)]
    pub(super) fn writes(&self) -> u64 {
        self.sockets.iter().map(|socket| socket.writes()).sum()
    }
}

/// Numbers threads in the order in which they first post, which spreads them evenly.
#[inline]
fn thread_number() -> usize {
    static NEXT: AtomicUsize = AtomicUsize::new(0);
    thread_local!(static NUMBER: usize = NEXT.fetch_add(1, Ordering::Relaxed));
    NUMBER.with(|number| *number)
}

impl Fabric for TcpFabric {
    fn kind(&self) -> FabricKind {
        FabricKind::Tcp
    }

    fn post(&self, verbs: &mut [Verb<'_>]) -> Result<Posted, FabricError> {
        if !verbs.iter().all(|verb| self.bounds.admit(verb)) {
            return Err(FabricError::OutOfBounds);
        }
        let index = if self.sockets.len() > 1 { thread_number() % self.sockets.len() } else { 0 };
        let socket = &self.sockets[index];
        let slot = socket.post(verbs)?;
        socket.attend();
        Ok(Posted::InFlight(Ticket((index as u64) << 32 | u64::from(slot))))
    }

    fn poll(
        &self,
        ticket: Ticket,
        verbs: &mut [Verb<'_>],
        cx: &mut Context<'_>,
    ) -> Poll<Result<(), FabricError>> {
        let (socket, slot) = self.locate(ticket);
        let polled = socket.poll(slot, verbs, cx.waker());
        if polled.is_pending() {
            socket.attend();
        }
        polled
    }

    fn abandon(&self, ticket: Ticket) {
        let (socket, slot) = self.locate(ticket);
        socket.abandon(slot);
    }

    fn close(&self) {
        self.sockets.iter().for_each(|socket| socket.fail("the session has ended"));
    }
}

impl Drop for TcpFabric {
    fn drop(&mut self) {
        self.close();
    }
}
