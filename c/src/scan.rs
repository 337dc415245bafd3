//! Scans, and the other calls on a range of keys.

use std::mem::MaybeUninit;
use std::ops::Bound;

use farleaf::Bytes;

use crate::memory::{Slice, need, optional, place};
use crate::status::{FARLEAF_END, Failure, Outcome, Status, guard, release};
use crate::tree::Tree;

/// A flag that makes a scan go from its greatest key down.
pub const FARLEAF_REVERSE: u32 = 1;
/// A flag that makes a scan give every value as empty, and so fetch no long ones.
pub const FARLEAF_KEYS_ONLY: u32 = 2;

const END: Failure = Failure::plain(FARLEAF_END, c"the scan has no more entries");

/// Entries in order of key, for one thread at a time. It streams in bounded memory, and is no
/// snapshot: it gives each key at most once, and every key that is there throughout.
pub struct Scan {
    source: Source,
    /// A scan that has failed goes on saying so, and never seems to have ended.
    failure: Option<Failure>,
}

type Entries = Box<dyn Iterator<Item = farleaf::Result<(Bytes, Bytes)>>>;

enum Source {
    /// Only a plain scan can lend its entries.
    Lending(Box<farleaf::Scan>),
    Copying(Entries, Option<(Bytes, Bytes)>),
}

impl Source {
    fn new(scan: farleaf::Scan, flags: u32) -> Outcome<Self> {
        const REVERSED_KEYS: u32 = FARLEAF_REVERSE | FARLEAF_KEYS_ONLY;
        let alone = |key: farleaf::Result<Bytes>| key.map(|key| (key, Bytes::default()));
        let entries: Entries = match flags {
            0 => return Ok(Self::Lending(Box::new(scan))),
            FARLEAF_REVERSE => Box::new(scan.rev()),
            FARLEAF_KEYS_ONLY => Box::new(scan.keys().map(alone)),
            REVERSED_KEYS => Box::new(scan.keys().rev().map(alone)),
            _ => return Err(Failure::invalid(format!("a scan has no flags {flags:#x}"))),
        };
        Ok(Self::Copying(entries, None))
    }

    fn next(&mut self) -> farleaf::Result<Option<(&[u8], &[u8])>> {
        match self {
            Self::Lending(scan) => scan.next_borrowed(),
            Self::Copying(entries, held) => {
                *held = entries.next().transpose()?;
                Ok(held.as_ref().map(|(key, value)| (&**key, &**value)))
            }
        }
    }
}

type Bounds<'a> = (Bound<&'a [u8]>, Bound<&'a [u8]>);

fn bounds<'a>(start: Option<&'a Slice>, stop: Option<&'a Slice>) -> Outcome<Bounds<'a>> {
    let [start, stop] = [start, stop].map(|end| end.map(Slice::bound).transpose());
    let open = Bound::Unbounded;
    Ok((start?.map_or(open, Bound::Included), stop?.map_or(open, Bound::Excluded)))
}

fn begin(
    out: Option<&mut MaybeUninit<Option<Box<Scan>>>>,
    (flags, limit): (u32, usize),
    scan: impl FnOnce() -> Outcome<farleaf::Scan>,
) -> Status {
    guard(|| {
        let out = place(out, None)?;
        let source = Source::new(scan()?.limit(limit), flags)?;
        *out = Some(Box::new(Scan { source, failure: None }));
        Ok(())
    })
}

/// Begins a scan of the keys from `start` to below `stop`, where NULL is an open end.
///
/// It gives at most `limit` entries, which may be FARLEAF_NO_LIMIT. Free it with farleaf_scan_free.
#[unsafe(no_mangle)]
pub extern "C" fn farleaf_scan_range(
    tree: Option<&Tree>,
    start: Option<&Slice>,
    stop: Option<&Slice>,
    flags: u32,
    limit: usize,
    scan: Option<&mut MaybeUninit<Option<Box<Scan>>>>,
) -> Status {
    begin(scan, (flags, limit), || Ok(need(tree, "tree")?.0.range::<&[u8]>(bounds(start, stop)?)))
}

/// As farleaf_scan_range, for the keys that start with `prefix`.
#[unsafe(no_mangle)]
pub extern "C" fn farleaf_scan_prefix(
    tree: Option<&Tree>,
    prefix: Slice,
    flags: u32,
    limit: usize,
    scan: Option<&mut MaybeUninit<Option<Box<Scan>>>>,
) -> Status {
    begin(scan, (flags, limit), || Ok(need(tree, "tree")?.0.prefix(prefix.bound()?)))
}

/// Gives the next entry, or returns FARLEAF_END. `key` or `value` may be NULL, if it is not wanted.
///
/// The scan owns the bytes, which last until its next call.
#[unsafe(no_mangle)]
pub extern "C" fn farleaf_scan_next(
    scan: Option<&mut Scan>,
    key: Option<&mut MaybeUninit<Slice>>,
    value: Option<&mut MaybeUninit<Slice>>,
) -> Status {
    guard(|| {
        let places = [key, value].map(|place| place.map(|place| place.write(Slice::EMPTY)));
        let Scan { source, failure } = need(scan, "scan")?;
        failure.clone().map_or(Ok(()), Err)?;
        let entry = source.next().map_err(|error| failure.insert(error.into()).clone())?;
        for (place, bytes) in places.into_iter().zip(<[_; 2]>::from(entry.ok_or(END)?)) {
            if let Some(place) = place {
                *place = Slice::lend(bytes);
            }
        }
        Ok(())
    })
}

/// Frees a scan, which need not have ended. It does nothing for NULL.
#[unsafe(no_mangle)]
pub extern "C" fn farleaf_scan_free(scan: Option<Box<Scan>>) {
    release(scan);
}

/// Counts the keys that farleaf_scan_range would give. It fetches no long values.
#[unsafe(no_mangle)]
pub extern "C" fn farleaf_count_range(
    tree: Option<&Tree>,
    start: Option<&Slice>,
    stop: Option<&Slice>,
    count: Option<&mut MaybeUninit<u64>>,
) -> Status {
    guard(|| {
        let (count, tree) = (place(count, 0)?, need(tree, "tree")?);
        *count = tree.0.count_range::<&[u8]>(bounds(start, stop)?)?;
        Ok(())
    })
}

/// Counts the keys that start with `prefix`.
#[unsafe(no_mangle)]
pub extern "C" fn farleaf_count_prefix(
    tree: Option<&Tree>,
    prefix: Slice,
    count: Option<&mut MaybeUninit<u64>>,
) -> Status {
    guard(|| {
        let (count, tree) = (place(count, 0)?, need(tree, "tree")?);
        *count = tree.0.count_prefix(prefix.bound()?)?;
        Ok(())
    })
}

/// Deletes the keys that farleaf_scan_range would give, and sets `*deleted` unless that is NULL.
/// Each delete is atomic, and the whole is not.
#[unsafe(no_mangle)]
pub extern "C" fn farleaf_delete_range(
    tree: Option<&Tree>,
    start: Option<&Slice>,
    stop: Option<&Slice>,
    deleted: Option<&mut MaybeUninit<u64>>,
) -> Status {
    let delete = || Ok(need(tree, "tree")?.0.delete_range::<&[u8]>(bounds(start, stop)?)?);
    guard(|| optional(deleted, delete))
}

/// As farleaf_delete_range, for the keys that start with `prefix`.
#[unsafe(no_mangle)]
pub extern "C" fn farleaf_delete_prefix(
    tree: Option<&Tree>,
    prefix: Slice,
    deleted: Option<&mut MaybeUninit<u64>>,
) -> Status {
    guard(|| optional(deleted, || Ok(need(tree, "tree")?.0.delete_prefix(prefix.bound()?)?)))
}
