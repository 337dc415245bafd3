//! The calls on one key.

use std::mem::MaybeUninit;

use farleaf::Mismatch;

use crate::memory::{Owned, Slice, need, optional, place};
use crate::status::{FARLEAF_MISMATCH, Failure, NO_SUCH_KEY, Outcome, Status, found, guard};

const MISMATCH: Failure =
    Failure::plain(FARLEAF_MISMATCH, c"the key does not have the expected value");

/// An ordered map from bytes to bytes. Threads may share it. Each call on one key is linearizable.
pub struct Tree(pub(crate) farleaf::Tree);

/// Gets a key's value, which the caller then owns, or returns FARLEAF_NOT_FOUND.
#[unsafe(no_mangle)]
pub extern "C" fn farleaf_get(
    tree: Option<&Tree>,
    key: Slice,
    value: Option<&mut MaybeUninit<Owned>>,
) -> Status {
    give(value, || Ok(need(tree, "tree")?.0.get(key.key()?)?))
}

#[inline(always)]
pub(crate) fn give(
    value: Option<&mut MaybeUninit<Owned>>,
    get: impl FnOnce() -> Outcome<Option<farleaf::Bytes>>,
) -> Status {
    guard(|| {
        let value = place(value, Owned::ABSENT)?;
        *value = Owned::new(Some(get()?.ok_or(NO_SUCH_KEY)?));
        Ok(())
    })
}

/// Sets a key's value, and clears any time at which it was to expire.
#[unsafe(no_mangle)]
pub extern "C" fn farleaf_put(tree: Option<&Tree>, key: Slice, value: Slice) -> Status {
    guard(|| Ok(need(tree, "tree")?.0.put(key.key()?, value.value()?)?))
}

/// Removes a key, or returns FARLEAF_NOT_FOUND.
#[unsafe(no_mangle)]
pub extern "C" fn farleaf_delete(tree: Option<&Tree>, key: Slice) -> Status {
    guard(|| found(need(tree, "tree")?.0.delete(key.key()?)?))
}

/// Sets a key to `desired` if its value is `expected`. NULL means absent, on either side.
///
/// If not, it returns FARLEAF_MISMATCH and sets `*found`, unless that is NULL, to the key's value,
/// which the caller then owns.
#[unsafe(no_mangle)]
pub extern "C" fn farleaf_compare_and_swap(
    tree: Option<&Tree>,
    key: Slice,
    expected: Option<&Slice>,
    desired: Option<&Slice>,
    found: Option<&mut MaybeUninit<Owned>>,
) -> Status {
    swap(found, || {
        let [expected, desired] = [expected, desired].map(|it| it.map(Slice::value).transpose());
        Ok(need(tree, "tree")?.0.compare_and_swap(key.key()?, expected?, desired?)?)
    })
}

pub(crate) fn swap(
    found: Option<&mut MaybeUninit<Owned>>,
    attempt: impl FnOnce() -> Outcome<Result<(), Mismatch>>,
) -> Status {
    guard(|| {
        let found = found.map(|found| found.write(Owned::ABSENT));
        let Err(mismatch) = attempt()? else { return Ok(()) };
        if let Some(found) = found {
            *found = Owned::new(mismatch.found);
        }
        Err(MISMATCH)
    })
}

/// Adds to a counter, and sets `*sum` unless that is NULL. A missing key counts as 0.
#[unsafe(no_mangle)]
pub extern "C" fn farleaf_increment(
    tree: Option<&Tree>,
    key: Slice,
    amount: i64,
    sum: Option<&mut MaybeUninit<i64>>,
) -> Status {
    guard(|| optional(sum, || Ok(need(tree, "tree")?.0.increment(key.key()?, amount)?)))
}
