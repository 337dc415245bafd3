//! Owned handles to libibverbs' objects.
//!
//! Safety argument, for this module and those under it: each handle owns one object and destroys
//! it once, on drop. It holds an `Arc` of whatever that object needs, so nothing is destroyed while
//! in use. libibverbs lets any thread call it on any object. Its attribute structs are plain data,
//! for which all zeroes is a valid value.
//!
//! The barriers between CPU and NIC are the library's: posting orders this thread's earlier stores
//! before the doorbell, and polling orders its later loads after the completion. So the thread that
//! fills a staging buffer posts it, and the thread that polls a completion empties it.
//!
//! The library is loaded when the program starts. Where it is missing, listing devices fails, and
//! no other call can be reached without a device.
#![allow(unsafe_code)]

mod context;
mod pair;
mod region;

use std::ffi::c_int;
use std::io;
use std::ptr::NonNull;

pub use context::{Context, cannot_open, open_all};
pub use pair::{Completions, Pair, Side, Terms};
pub use region::{Chip, Region};

use super::problem::{Problem, memlock_bytes};

/// A pointer to an object of the library's.
struct Raw<T>(NonNull<T>);

// SAFETY: libibverbs is thread-safe, and the fields that are read directly never change.
unsafe impl<T> Send for Raw<T> {}
// SAFETY: as for `Send`.
unsafe impl<T> Sync for Raw<T> {}

impl<T> Raw<T> {
    /// Takes the result of a call that has just returned, with null and `errno` if it failed.
    fn new(pointer: *mut T) -> io::Result<Self> {
        NonNull::new(pointer).map(Self).ok_or_else(io::Error::last_os_error)
    }

    fn get(&self) -> *mut T {
        self.0.as_ptr()
    }
}

/// Takes the result of a call that returns an error number.
fn checked(result: c_int) -> io::Result<()> {
    match result {
        0 => Ok(()),
        -1 => Err(io::Error::last_os_error()),
        number => Err(io::Error::from_raw_os_error(number.saturating_abs())),
    }
}

/// Takes the result of destroying something. The kernel frees it when the process ends.
fn destroyed(what: &str, result: c_int) {
    if let Err(error) = checked(result) {
        crate::log!(error, "cannot destroy an RDMA {what}: {error}");
    }
}

fn pinning(attempt: String, error: &io::Error) -> Problem {
    Problem::pinning(&attempt, error, memlock_bytes())
}
