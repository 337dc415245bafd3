//! How an event loop hears that calls have ended, with no other thread taking the GIL.

use std::io::{Read, Write};
use std::os::fd::{AsRawFd, RawFd};
use std::os::unix::net::UnixStream;
use std::sync::Arc;

use farleaf_fabric::fork::Generation;
use farleaf_fabric::sync::Mutex;
use pyo3::prelude::*;

/// A descriptor that is readable while there are tickets to collect.
#[pyclass(frozen, module = "farleaf._native")]
pub struct Bell(Arc<Shared>);

struct Shared {
    made: Generation,
    tickets: Mutex<Vec<u64>>,
    reader: UnixStream,
    writer: UnixStream,
}

impl Bell {
    /// What to call when the call with this ticket has ended.
    pub fn ringer(&self, ticket: u64) -> impl FnOnce() + Send + use<> {
        let shared = self.0.clone();
        move || {
            let mut tickets = shared.tickets.lock();
            tickets.push(ticket);
            let is_first = tickets.len() == 1;
            drop(tickets);
            if is_first {
                // It fails only if the socket is full, and then the bell is ringing.
                let _ = (&shared.writer).write(&[0]);
            }
        }
    }
}

#[pymethods]
impl Bell {
    #[new]
    fn new() -> PyResult<Self> {
        let (reader, writer) = UnixStream::pair()?;
        reader.set_nonblocking(true)?;
        writer.set_nonblocking(true)?;
        let (made, tickets) = (Generation::current(), Mutex::default());
        Ok(Self(Arc::new(Shared { made, tickets, reader, writer })))
    }

    fn fileno(&self) -> RawFd {
        self.0.reader.as_raw_fd()
    }

    /// The tickets of the calls that have ended. A forked child leaves them to its parent.
    fn collect(&self) -> Vec<u64> {
        if !self.0.made.is_current() {
            return Vec::new();
        }
        // Read first, so that a ticket which comes too late for this collection rings again.
        let _ = (&self.0.reader).read(&mut [0; 64]);
        std::mem::take(&mut self.0.tickets.lock())
    }
}
