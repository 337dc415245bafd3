//! Entries that expire.

use std::mem::MaybeUninit;
use std::time::Duration;

use farleaf::TimeToLive;

use crate::memory::{Owned, Slice, need, place};
use crate::status::{NO_SUCH_KEY, Status, found, guard};
use crate::tree::{Tree, swap};

/// As farleaf_put, for a value that expires after `ttl_ms`, which may be up to 100 years.
#[unsafe(no_mangle)]
pub extern "C" fn farleaf_put_expiring(
    tree: Option<&Tree>,
    key: Slice,
    value: Slice,
    ttl_ms: u64,
) -> Status {
    let ttl = Duration::from_millis(ttl_ms);
    guard(|| Ok(need(tree, "tree")?.0.put_expiring(key.key()?, value.value()?, ttl)?))
}

/// As farleaf_compare_and_swap, to a value that expires. This takes or renews a lease.
#[unsafe(no_mangle)]
pub extern "C" fn farleaf_compare_and_swap_expiring(
    tree: Option<&Tree>,
    key: Slice,
    expected: Option<&Slice>,
    desired: Slice,
    ttl_ms: u64,
    found: Option<&mut MaybeUninit<Owned>>,
) -> Status {
    swap(found, || {
        let (tree, expected) = (need(tree, "tree")?, expected.map(Slice::value).transpose()?);
        let ttl = Duration::from_millis(ttl_ms);
        Ok(tree.0.compare_and_swap_expiring(key.key()?, expected, desired.value()?, ttl)?)
    })
}

/// Makes a key expire after `ttl_ms`, or returns FARLEAF_NOT_FOUND.
#[unsafe(no_mangle)]
pub extern "C" fn farleaf_expire(tree: Option<&Tree>, key: Slice, ttl_ms: u64) -> Status {
    guard(|| found(need(tree, "tree")?.0.expire(key.key()?, Duration::from_millis(ttl_ms))?))
}

/// Makes a key last for ever, or returns FARLEAF_NOT_FOUND.
#[unsafe(no_mangle)]
pub extern "C" fn farleaf_persist(tree: Option<&Tree>, key: Slice) -> Status {
    guard(|| found(need(tree, "tree")?.0.persist(key.key()?)?))
}

/// Sets `*ttl_ms` to how long a key has left, or to FARLEAF_FOREVER, or returns FARLEAF_NOT_FOUND.
#[unsafe(no_mangle)]
pub extern "C" fn farleaf_time_to_live(
    tree: Option<&Tree>,
    key: Slice,
    ttl_ms: Option<&mut MaybeUninit<u64>>,
) -> Status {
    guard(|| {
        let ttl_ms = place(ttl_ms, 0)?;
        *ttl_ms = match need(tree, "tree")?.0.time_to_live(key.key()?)? {
            TimeToLive::Absent => return Err(NO_SUCH_KEY),
            TimeToLive::Forever => u64::MAX,
            TimeToLive::For(left) => left.as_millis() as u64,
        };
        Ok(())
    })
}
