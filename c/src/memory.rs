//! The byte strings and pointers that cross the boundary.
//!
//! Safety argument: a `Slice` and a `Text` come from the caller, who has promised that they point
//! to what they say for the length of the call. Nothing is read through one until its pointer and
//! its length have been checked. An `Owned` holds nothing, or a box that this library gave up.

use std::ffi::{CStr, c_char, c_void};
use std::mem::MaybeUninit;
use std::{ptr, slice};

use crate::status::{Failure, Outcome};

/// The longest key. A prefix, or an end of a range, may be one byte longer.
pub const FARLEAF_MAX_KEY_BYTES: usize = 512;
/// The longest value.
pub const FARLEAF_MAX_VALUE_BYTES: usize = 1048576;

// cbindgen can print only what is written out here.
const _: () = assert!(FARLEAF_MAX_KEY_BYTES == farleaf::MAX_KEY_BYTES);
const _: () = assert!(FARLEAF_MAX_VALUE_BYTES == farleaf::MAX_VALUE_BYTES);

/// Borrowed bytes. The library keeps none after a call. `data` may be NULL if `len` is 0.
#[repr(C)]
pub struct Slice {
    data: *const c_void,
    len: usize,
}

impl Slice {
    pub(crate) const EMPTY: Self = Self { data: ptr::null(), len: 0 };

    /// For the caller to read, for as long as the function that gives it says.
    pub(crate) fn lend(bytes: &[u8]) -> Self {
        Self { data: bytes.as_ptr().cast(), len: bytes.len() }
    }

    #[inline(always)]
    pub(crate) fn read(&self, what: &str, limit: usize) -> Outcome<&[u8]> {
        if self.len == 0 {
            Ok(&[])
        } else if self.data.is_null() || self.len > limit {
            Err(self.unfit(what, limit))
        } else {
            // SAFETY: as the module says.
            Ok(unsafe { slice::from_raw_parts(self.data.cast(), self.len) })
        }
    }

    #[cold]
    fn unfit(&self, what: &str, limit: usize) -> Failure {
        if self.data.is_null() {
            return null(what);
        }
        Failure::invalid(format!("the {what} is {} bytes long, and the limit is {limit}", self.len))
    }

    #[inline(always)]
    pub(crate) fn key(&self) -> Outcome<&[u8]> {
        self.read("key", FARLEAF_MAX_KEY_BYTES)
    }

    pub(crate) fn value(&self) -> Outcome<&[u8]> {
        self.read("value", FARLEAF_MAX_VALUE_BYTES)
    }

    pub(crate) fn bound(&self) -> Outcome<&[u8]> {
        self.read("bound", FARLEAF_MAX_KEY_BYTES + 1)
    }
}

/// A string that ends in a nul.
#[repr(transparent)]
pub struct Text(*const c_char);

impl Text {
    pub(crate) fn bytes(&self) -> Option<&[u8]> {
        // SAFETY: as the module says.
        (!self.0.is_null()).then(|| unsafe { CStr::from_ptr(self.0) }.to_bytes())
    }

    pub(crate) fn read(&self, what: &str) -> Outcome<&str> {
        str::from_utf8(need(self.bytes(), what)?)
            .map_err(|_| Failure::invalid(format!("the {what} is not UTF-8")))
    }
}

/// Bytes that the caller owns, and must pass unchanged to farleaf_bytes_free.
///
/// `data` is NULL for a value that is absent, and never for one that is empty. No nul is added.
#[repr(C)]
pub struct Owned {
    data: *mut u8,
    len: usize,
}

impl Owned {
    pub(crate) const ABSENT: Self = Self { data: ptr::null_mut(), len: 0 };

    #[inline]
    pub(crate) fn new(value: Option<farleaf::Bytes>) -> Self {
        value.map_or(Self::ABSENT, |value| {
            let bytes = Box::into_raw(value.into_vec().into_boxed_slice());
            Self { data: bytes.cast(), len: bytes.len() }
        })
    }
}

/// The bytes of a C string, without its nul. For NULL it gives a slice that every call refuses.
#[unsafe(no_mangle)]
pub extern "C" fn farleaf_text(text: Text) -> Slice {
    text.bytes().map_or(Slice { len: 1, ..Slice::EMPTY }, Slice::lend)
}

/// Frees the bytes and marks them absent. It does nothing for NULL, or if they are absent.
#[unsafe(no_mangle)]
pub extern "C" fn farleaf_bytes_free(bytes: Option<&mut Owned>) {
    if let Some(Owned { data, len }) = bytes.map(|bytes| std::mem::replace(bytes, Owned::ABSENT))
        && !data.is_null()
    {
        // SAFETY: as the module says.
        drop(unsafe { Box::from_raw(ptr::slice_from_raw_parts_mut(data, len)) });
    }
}

#[cold]
pub(crate) fn null(what: &str) -> Failure {
    Failure::invalid(format!("the {what} is a null pointer"))
}

#[inline(always)]
pub(crate) fn need<T>(pointer: Option<T>, what: &str) -> Outcome<T> {
    pointer.ok_or_else(|| null(what))
}

/// Sets the place for a result to what it holds if the call fails.
#[inline(always)]
pub(crate) fn place<T>(out: Option<&mut MaybeUninit<T>>, empty: T) -> Outcome<&mut T> {
    Ok(need(out, "place for the result")?.write(empty))
}

/// Runs `body` for a result that the caller may not want.
pub(crate) fn optional<T: Default>(
    out: Option<&mut MaybeUninit<T>>,
    body: impl FnOnce() -> Outcome<T>,
) -> Outcome {
    let mut unwanted = T::default();
    let out = out.map_or(&mut unwanted, |out| out.write(T::default()));
    body().map(|result| *out = result)
}
