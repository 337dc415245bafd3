//! Status codes, the message of a thread's last failure, and the guard that no panic passes.

use std::any::Any;
use std::borrow::Cow;
use std::cell::RefCell;
use std::ffi::{CStr, CString, c_char, c_int};
use std::panic::{AssertUnwindSafe, catch_unwind};

use farleaf::Error;

/// FARLEAF_OK, or why a call did not do what was asked. Later releases may add codes below 1000.
///
/// A write that fails was certainly not applied, unless its status is FARLEAF_OUTCOME_UNKNOWN or
/// FARLEAF_INTERNAL.
pub type Status = c_int;

/// The call succeeded.
pub const FARLEAF_OK: Status = 0;
/// There is no such key or tree.
pub const FARLEAF_NOT_FOUND: Status = 1;
/// The scan has no more entries.
pub const FARLEAF_END: Status = 2;
/// The key does not have the value that a compare-and-swap expected.
pub const FARLEAF_MISMATCH: Status = 3;
/// The value does not fit in the caller's buffer.
pub const FARLEAF_BUFFER_TOO_SMALL: Status = 4;
/// A pointer is null, an argument is wrong or passes a limit, or the client has been closed.
pub const FARLEAF_INVALID_ARGUMENT: Status = 5;
/// A bulk load would replace a tree, and was not told to.
pub const FARLEAF_TREE_EXISTS: Status = 6;
/// The tree has been dropped or replaced. Open it again.
pub const FARLEAF_TREE_DROPPED: Status = 7;
/// A server turned the client or the call away. The message has the cause and the cure.
pub const FARLEAF_REFUSED: Status = 8;
/// A server could not be reached within the timeout. Try again.
pub const FARLEAF_UNAVAILABLE: Status = 9;
/// Other clients were in the way for the whole timeout. Try again.
pub const FARLEAF_TIMEOUT: Status = 10;
/// Other writes kept getting in the way of a transaction. Try again.
pub const FARLEAF_CONFLICT: Status = 11;
/// No server has room. Reads and deletes still work.
pub const FARLEAF_POOL_FULL: Status = 12;
/// A write was sent and not acknowledged, or a call on many keys stopped part-way.
pub const FARLEAF_OUTCOME_UNKNOWN: Status = 13;
/// The call needs memory that a server no longer has.
pub const FARLEAF_DATA_LOST: Status = 14;
/// The pool is damaged.
pub const FARLEAF_CORRUPT: Status = 15;
/// The library has a bug.
pub const FARLEAF_INTERNAL: Status = 16;

pub(crate) type Outcome<T = ()> = Result<T, Failure>;

#[derive(Clone)]
pub(crate) struct Failure {
    status: Status,
    message: Cow<'static, CStr>,
}

pub(crate) const NO_SUCH_KEY: Failure = Failure::plain(FARLEAF_NOT_FOUND, c"there is no such key");

thread_local! {
    static LAST: RefCell<Failure> = const { RefCell::new(Failure::plain(FARLEAF_OK, c"")) };
}

impl Failure {
    /// For an answer that is common enough not to allocate.
    pub const fn plain(status: Status, message: &'static CStr) -> Self {
        Self { status, message: Cow::Borrowed(message) }
    }

    #[cold]
    pub fn new(status: Status, message: impl ToString) -> Self {
        let message = CString::new(message.to_string().replace('\0', "\\0"));
        Self { status, message: message.unwrap_or_default().into() }
    }

    pub fn invalid(message: impl ToString) -> Self {
        Self::new(FARLEAF_INVALID_ARGUMENT, message)
    }

    /// What a caller's function returned. If it passed on this thread's last failure, that is kept.
    pub fn returned(status: Status) -> Self {
        let last = LAST.try_with(|last| last.borrow().clone()).ok();
        last.filter(|last| last.status == status).unwrap_or_else(|| {
            Self::new(status, format_args!("the transaction's body returned {status}"))
        })
    }

    fn of_panic(payload: Box<dyn Any + Send>) -> Self {
        let text = payload.downcast_ref::<String>().map(String::as_str);
        let text = text.or(payload.downcast_ref::<&str>().copied()).unwrap_or("no message");
        Self::new(FARLEAF_INTERNAL, format_args!("the call panicked, which is a bug: {text}"))
    }

    #[inline(never)]
    fn record(self) -> Status {
        let status = self.status;
        let _ = LAST.try_with(|last| last.replace(self));
        status
    }
}

impl From<Error> for Failure {
    #[cold]
    fn from(error: Error) -> Self {
        let status = match error {
            Error::TreeExists { .. } => FARLEAF_TREE_EXISTS,
            Error::TreeDropped { .. } => FARLEAF_TREE_DROPPED,
            Error::Refused { .. } => FARLEAF_REFUSED,
            Error::Unavailable { .. } => FARLEAF_UNAVAILABLE,
            Error::Timeout { .. } => FARLEAF_TIMEOUT,
            Error::Conflict { .. } => FARLEAF_CONFLICT,
            Error::PoolFull { .. } => FARLEAF_POOL_FULL,
            Error::DataLost { .. } => FARLEAF_DATA_LOST,
            Error::Corrupt { .. } => FARLEAF_CORRUPT,
            _ if error.is_outcome_unknown() => FARLEAF_OUTCOME_UNKNOWN,
            _ if error.is_invalid_input() => FARLEAF_INVALID_ARGUMENT,
            _ => FARLEAF_INTERNAL,
        };
        Self::new(status, error)
    }
}

/// Runs the body of an exported function.
#[inline(always)]
pub(crate) fn guard(body: impl FnOnce() -> Outcome) -> Status {
    let run = || body().map_or_else(Failure::record, |()| FARLEAF_OK);
    catch_unwind(AssertUnwindSafe(run)).unwrap_or_else(|panic| Failure::of_panic(panic).record())
}

/// Frees a handle, which may be null.
pub(crate) fn release<T>(handle: Option<Box<T>>) {
    guard(|| {
        drop(handle);
        Ok(())
    });
}

pub(crate) fn found(is_there: bool) -> Outcome {
    if is_there { Ok(()) } else { Err(NO_SUCH_KEY) }
}

/// Why this thread's last call that did not return FARLEAF_OK did not. It is never NULL.
///
/// The library owns the text, which lasts until this thread's next call or its end.
#[unsafe(no_mangle)]
pub extern "C" fn farleaf_message() -> *const c_char {
    let message = LAST.try_with(|last| last.borrow().message.as_ptr());
    message.unwrap_or(c"no message is kept once a thread has begun to exit".as_ptr())
}

/// The library's version, such as "0.1.0". The text lasts for ever.
#[unsafe(no_mangle)]
pub extern "C" fn farleaf_version() -> *const c_char {
    concat!(env!("CARGO_PKG_VERSION"), "\0").as_ptr().cast()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_panic_becomes_a_status_and_a_message() {
        assert_eq!(guard(|| panic!("a nul \0 and {}", 7)), FARLEAF_INTERNAL);
        let message = LAST.with_borrow(|last| last.message.clone());
        assert_eq!(&*message, c"the call panicked, which is a bug: a nul \\0 and 7");
    }
}
