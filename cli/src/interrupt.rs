//! Lets a long command stop tidily on Ctrl-C: with no temporary file left, and no blocks leaked.

use std::io;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, LazyLock};

use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::flag;

/// The signal that was caught, or zero.
static CAUGHT: LazyLock<Arc<AtomicUsize>> = LazyLock::new(Arc::default);

/// From now on the first SIGINT or SIGTERM only makes [`check`] fail. A second ends the process.
pub fn defer() {
    let is_second = Arc::new(AtomicBool::new(false));
    for signal in [SIGINT, SIGTERM] {
        // If a handler cannot be set, the signal ends the process as it would have anyway.
        let _ = flag::register_conditional_default(signal, is_second.clone())
            .and_then(|_| flag::register(signal, is_second.clone()))
            .and_then(|_| flag::register_usize(signal, CAUGHT.clone(), signal as usize));
    }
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
