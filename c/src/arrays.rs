//! The calls that take a pointer and a count: batches, and gets into the caller's buffer.
//!
//! Safety argument: the caller has promised that each pointer leads to as many items as its count
//! says. None is used until it is known not to be null, and its count is within a limit.

use std::cell::Cell;
use std::ffi::c_void;
use std::mem::MaybeUninit;
use std::{ptr, slice};

use crate::memory::{Owned, Slice, need, null, optional, place};
use crate::status::{FARLEAF_BUFFER_TOO_SMALL, Failure, Outcome, Status, found, guard};
use crate::transaction::Transaction;
use crate::tree::Tree;

/// The most keys in one batch.
pub const FARLEAF_MAX_BATCH_KEYS: usize = 1048576;

const TOO_SMALL: Failure =
    Failure::plain(FARLEAF_BUFFER_TOO_SMALL, c"the value is longer than the buffer");

thread_local! {
    /// What the library reads a value into, so that a get allocates nothing.
    static SCRATCH: Cell<Vec<u8>> = const { Cell::new(Vec::new()) };
}

/// A key and its value.
#[repr(C)]
pub struct Entry {
    key: Slice,
    value: Slice,
}

/// A pointer that is fit to make a slice of `count` items with.
fn checked<T>(items: *const T, count: usize, what: &str) -> Outcome<*mut T> {
    if count > FARLEAF_MAX_BATCH_KEYS {
        let why = format!("the batch has {count} keys, and the limit is {FARLEAF_MAX_BATCH_KEYS}");
        Err(Failure::invalid(why))
    } else if count == 0 {
        Ok(ptr::dangling_mut())
    } else if items.is_null() {
        Err(null(what))
    } else {
        Ok(items.cast_mut())
    }
}

/// # Safety
///
/// `keys` is null, or leads to `count` slices that last for `'a`.
unsafe fn read_keys<'a>(keys: *const Slice, count: usize) -> Outcome<Vec<&'a [u8]>> {
    // SAFETY: as the function says.
    let keys = unsafe { slice::from_raw_parts(checked(keys, count, "array of keys")?, count) };
    keys.iter().map(Slice::key).collect()
}

/// # Safety
///
/// Each pointer is null, or leads to `count` items.
unsafe fn get_each(
    (keys, count, values): (*const Slice, usize, *mut Owned),
    get: impl FnOnce(&[&[u8]]) -> Outcome<Vec<Option<farleaf::Bytes>>>,
) -> Status {
    guard(|| {
        let values = checked(values, count, "array of values")?.cast::<MaybeUninit<Owned>>();
        // SAFETY: as the function says.
        let values = unsafe { slice::from_raw_parts_mut(values, count) };
        values.fill_with(|| MaybeUninit::new(Owned::ABSENT));
        // SAFETY: as the function says.
        for (place, value) in values.iter_mut().zip(get(&unsafe { read_keys(keys, count) }?)?) {
            place.write(Owned::new(value));
        }
        Ok(())
    })
}

/// Copies a key's value into the caller's `buffer`, and sets `*len` to its length.
///
/// If that is over `capacity` it copies nothing, and returns FARLEAF_BUFFER_TOO_SMALL. `buffer` may
/// be NULL if `capacity` is 0. On shared memory this call allocates nothing, as a rule.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn farleaf_get_into(
    tree: Option<&Tree>,
    key: Slice,
    buffer: *mut c_void,
    capacity: usize,
    len: Option<&mut MaybeUninit<usize>>,
) -> Status {
    guard(|| {
        let (len, tree, key) = (place(len, 0)?, need(tree, "tree")?, key.key()?);
        if buffer.is_null() && capacity > 0 {
            return Err(null("buffer"));
        } else if capacity > isize::MAX as usize {
            return Err(Failure::invalid(format!("no buffer has a capacity of {capacity} bytes")));
        }
        let mut get = |scratch: &mut Vec<u8>| {
            found(tree.0.get_into(key, scratch)?)?;
            *len = scratch.len();
            if scratch.len() > capacity {
                return Err(TOO_SMALL);
            }
            // SAFETY: the buffer has room, and is null only if there is nothing to copy.
            unsafe { ptr::copy_nonoverlapping(scratch.as_ptr(), buffer.cast(), scratch.len()) };
            Ok(())
        };
        let reusing = SCRATCH.try_with(|kept| {
            let mut scratch = kept.take();
            let outcome = get(&mut scratch);
            kept.set(scratch);
            outcome
        });
        reusing.unwrap_or_else(|_| get(&mut Vec::new()))
    })
}

/// Gets `count` keys, which share their round trips. Together they are no snapshot.
///
/// The caller owns each of the `values`. That of a missing key is absent, and the call succeeds.
/// A `count` that is over the limit leaves them untouched.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn farleaf_get_many(
    tree: Option<&Tree>,
    keys: *const Slice,
    count: usize,
    values: *mut Owned,
) -> Status {
    let get = |keys: &[&[u8]]| Ok(need(tree, "tree")?.0.get_many(keys)?);
    // SAFETY: as the module says.
    unsafe { get_each((keys, count, values), get) }
}

/// As farleaf_get_many, within a transaction.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn farleaf_transaction_get_many(
    tx: Option<&mut Transaction>,
    tree: Option<&Tree>,
    keys: *const Slice,
    count: usize,
    values: *mut Owned,
) -> Status {
    let get =
        |keys: &[&[u8]]| Ok(need(tx, "transaction")?.0.get_many(&need(tree, "tree")?.0, keys)?);
    // SAFETY: as the module says.
    unsafe { get_each((keys, count, values), get) }
}

/// Puts `count` entries, which share their round trips and are not one transaction.
///
/// Of several with one key, the last wins. If any is unfit, none is written.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn farleaf_put_many(
    tree: Option<&Tree>,
    entries: *const Entry,
    count: usize,
) -> Status {
    guard(|| {
        let (tree, entries) = (need(tree, "tree")?, checked(entries, count, "array of entries")?);
        // SAFETY: as the module says.
        let entries = unsafe { slice::from_raw_parts(entries, count) };
        let entries = entries.iter().map(|entry| Ok((entry.key.key()?, entry.value.value()?)));
        Ok(tree.0.put_many(&entries.collect::<Outcome<Vec<_>>>()?)?)
    })
}

/// Deletes `count` keys, and sets `*deleted`, unless that is NULL, to how many were there.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn farleaf_delete_many(
    tree: Option<&Tree>,
    keys: *const Slice,
    count: usize,
    deleted: Option<&mut MaybeUninit<u64>>,
) -> Status {
    // SAFETY: as the module says.
    let keys = || unsafe { read_keys(keys, count) };
    guard(|| optional(deleted, || Ok(need(tree, "tree")?.0.delete_many(&keys()?)?)))
}
