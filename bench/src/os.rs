//! Signals and cores.
//!
//! The `unsafe` is system calls on plain local structs, and a signal handler that only stores to
//! an atomic.
#![allow(unsafe_code)]

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::{io, mem, ptr};

use crate::failure::Failure;

static INTERRUPTED: AtomicBool = AtomicBool::new(false);

/// Makes the first Ctrl-C, hang-up or SIGTERM end the run in good order. A second ends it at once.
pub(crate) fn catch_interrupts() {
    extern "C" fn note(_: libc::c_int) {
        INTERRUPTED.store(true, Relaxed);
    }
    for signal in [libc::SIGINT, libc::SIGTERM, libc::SIGHUP] {
        // SAFETY: all zeroes is a valid `sigaction`, and the handler is safe to run at any moment.
        unsafe {
            let mut action: libc::sigaction = mem::zeroed();
            libc::sigaction(signal, ptr::null(), &mut action);
            if signal == libc::SIGHUP && action.sa_sigaction == libc::SIG_IGN {
                continue; // Started by nohup.
            }
            action.sa_sigaction = note as *const () as libc::sighandler_t;
            action.sa_flags = libc::SA_RESETHAND | libc::SA_RESTART;
            libc::sigaction(signal, &action, ptr::null_mut());
        }
    }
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
    let checked = |result| if result == 0 { Ok(()) } else { Err(io::Error::last_os_error()) };
    // SAFETY: all zeroes is an empty set, each call is given its size, and each core is inside it.
    unsafe {
        let (mut allowed, mut chosen): (libc::cpu_set_t, libc::cpu_set_t) = mem::zeroed();
        checked(libc::sched_getaffinity(0, size_of_val(&allowed), &mut allowed))?;
        let cores = (0..libc::CPU_SETSIZE as usize).filter(|&core| libc::CPU_ISSET(core, &allowed));
        let cores: Vec<_> = cores.collect();
        libc::CPU_SET(cores[nth % cores.len()], &mut chosen);
        checked(libc::sched_setaffinity(0, size_of_val(&chosen), &chosen))
    }
}
