//! Signals and cores.

use std::io;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, LazyLock};

use farleaf_fabric::os::is_ignored;
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};
use signal_hook::flag;

use crate::failure::Failure;

static INTERRUPTED: LazyLock<Arc<AtomicBool>> = LazyLock::new(Arc::default);

/// Makes the first Ctrl-C, hang-up or SIGTERM end the run in good order. A second ends it at once.
pub(crate) fn catch_interrupts() -> io::Result<()> {
    for signal in [SIGINT, SIGTERM].into_iter().chain((!is_ignored(SIGHUP)).then_some(SIGHUP)) {
        let seen = Arc::new(AtomicBool::new(false));
        flag::register_conditional_default(signal, seen.clone())?;
        flag::register(signal, seen)?;
        flag::register(signal, INTERRUPTED.clone())?;
    }
    Ok(())
}

/// Ends the run as Ctrl-C would.
pub(crate) fn interrupt() {
    INTERRUPTED.store(true, Relaxed);
}

pub(crate) fn check_interrupt() -> Result<(), Failure> {
    if INTERRUPTED.load(Relaxed) { Err(Failure::Interrupted) } else { Ok(()) }
}

/// Pins this thread to the `nth` of the cores it may use, counting round them if need be.
pub(crate) fn pin(nth: usize) -> io::Result<()> {
    let (allowed, mut chosen) = (sched_getaffinity(None)?, CpuSet::new());
    let cores = (0..CpuSet::MAX_CPU).filter(|&core| allowed.is_set(core));
    cores.cycle().nth(nth).into_iter().for_each(|core| chosen.set(core));
    Ok(sched_setaffinity(None, &chosen)?)
}
