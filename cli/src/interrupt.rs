//! Stopping tidily on SIGINT, SIGTERM and SIGHUP: no temporary file is left, and no block leaks.
//!
//! A signal closes the command's client, wherever the command is waiting, and then ends the
//! process. A command that changes something [`defer`]s that, and stops by itself at a safe place.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, LazyLock};
use std::time::{Duration, Instant};
use std::{io, thread};

use farleaf::{Client, block_on};
use farleaf_fabric::os::is_ignored;
use parking_lot::Mutex;
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};
use signal_hook::flag;
use signal_hook::iterator::Signals;

/// How long a signal waits for a client that is connecting. It holds blocks only while a server
/// that answers is being set up.
const CONNECT_GRACE: Duration = Duration::from_secs(1);
/// Signals this close together are one request: `timeout` and systemd each send two.
const ECHO: Duration = Duration::from_millis(500);

/// The signal that was caught, or zero.
static CAUGHT: LazyLock<Arc<AtomicUsize>> = LazyLock::new(Arc::default);
static COMMAND: Mutex<Command> = Mutex::new(Command { client: None, is_deferring: false });

struct Command {
    client: Option<Client>,
    is_deferring: bool,
}

fn close(client: &Client) {
    block_on(client.as_async().close());
}

/// Catches the signals, except any that the process was started to ignore, as by `nohup`.
pub fn watch() -> io::Result<()> {
    let wanted = Vec::from_iter([SIGHUP, SIGINT, SIGTERM].into_iter().filter(|&s| !is_ignored(s)));
    let (sender, ready) = std::sync::mpsc::channel();
    // The thread comes first, so that no signal is ever caught with nobody to act on it.
    thread::Builder::new().name("signals".into()).spawn(move || {
        if let Ok(signals) = ready.recv() {
            act_on(signals);
        }
    })?;
    let signals = Signals::new::<_, i32>([])?;
    let handle = signals.handle();
    let _ = sender.send(signals);
    for signal in wanted {
        flag::register_usize(signal, CAUGHT.clone(), signal as usize)?;
        handle.add_signal(signal)?;
    }
    Ok(())
}

/// The first signal stops the command tidily. A later SIGINT or SIGTERM ends it at once.
fn act_on(mut signals: Signals) {
    let mut first = None;
    for signal in &mut signals {
        match first {
            None => {
                first = Some(Instant::now());
                thread::Builder::new().spawn(stop).map_or_else(|_| stop(), drop);
            }
            Some(first) if signal != SIGHUP && first.elapsed() > ECHO => resume(),
            Some(_) => {}
        }
    }
}

fn stop() {
    // The lock is kept to the end, so the command cannot report that its client was closed.
    match COMMAND.try_lock_for(CONNECT_GRACE) {
        Some(command) if command.is_deferring && command.client.is_some() => {}
        Some(command) => {
            command.client.iter().for_each(close);
            resume();
        }
        None => resume(),
    }
}

/// From now on, once there is a client, a signal only makes [`check`] fail.
pub fn defer() {
    COMMAND.lock().is_deferring = true;
}

/// Makes the command's client with `connect`, and keeps it so that it can be closed.
pub fn attach(connect: impl FnOnce() -> farleaf::Result<Client>) -> farleaf::Result<Client> {
    let mut command = COMMAND.lock();
    connect().inspect(|client| command.client = Some(client.clone()))
}

/// Closes the command's client, which gives back the blocks that it had leased.
pub fn detach() {
    defer();
    // Not under the lock, or a signal would take a slow close for a client that is connecting.
    let client = COMMAND.lock().client.clone();
    client.iter().for_each(close);
}

/// Fails once a signal has been caught.
pub fn check() -> io::Result<()> {
    match CAUGHT.load(Ordering::Relaxed) {
        0 => Ok(()),
        // Not `ErrorKind::Interrupted`, which readers take as a reason to try again.
        _ => Err(io::Error::other("interrupted")),
    }
}

/// Dies of the signal that was caught, if any, so that a calling shell stops too.
pub fn resume() {
    if let signal @ 1.. = CAUGHT.load(Ordering::Relaxed) {
        let _ = signal_hook::low_level::emulate_default_handler(signal as i32);
    }
}
