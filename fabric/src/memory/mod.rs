//! A run of memory that many threads, processes or a NIC change at once.
//!
//! Safety argument: a [`Memory`] owns its address range until it is dropped, and the range stays
//! readable and writable for all that time, even after [`Memory::revoke`]. No reference to the
//! bytes is ever made other than as atomic words, and every offset is checked first.
//!
//! A thread's accesses take effect in the order that it makes them, by these barriers:
//!
//! | where | barrier | x86-64 | aarch64 |
//! | --- | --- | --- | --- |
//! | after a READ | acquire | none | `dmb ishld` |
//! | before a WRITE | release | none | `dmb ish` |
//! | on both sides of a CAS | full | none: `lock cmpxchg` is one | `dmb ish` |
//! | between a WRITE and a READ | full, by `flush` | a locked instruction | `dmb ish` |
#![allow(unsafe_code)]

mod copy;
mod mapping;
mod placement;

use std::fs::File;
use std::sync::atomic::{AtomicU64, Ordering, fence};
use std::{fmt, io};

use crate::{CasTarget, FabricError, Verb};
use copy::Mover;
pub use copy::prefetch;
use mapping::Mapping;

/// The size of a transparent hugepage, and the step in which [`Memory::back`] works.
pub const HUGE_PAGE_BYTES: u64 = 2 << 20;

/// Asks for the whole hugepages within `items`, before they are first touched. It is only a hint.
pub fn prefer_hugepages<T>(items: &mut [T]) {
    let (range, page) = (items.as_mut_ptr_range(), HUGE_PAGE_BYTES as usize);
    let (start, end) = (range.start.addr().next_multiple_of(page), range.end.addr() / page * page);
    if start < end && !cfg!(miri) {
        // SAFETY: the range lies within `items`, and this advice changes none of its bytes.
        unsafe {
            libc::madvise(range.start.with_addr(start).cast(), end - start, libc::MADV_HUGEPAGE)
        };
    }
}

/// What kind of pages hold a [`Memory`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pages {
    /// Reserved hugepages of this many bytes.
    Huge(u64),
    /// Transparent hugepages.
    Transparent,
    /// Transparent hugepages for this percentage, and ordinary pages for the rest.
    Mixed(u8),
    /// The system's ordinary pages.
    Plain,
}

impl fmt::Display for Pages {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Huge(bytes) if bytes >= 1 << 30 => write!(f, "{} GiB hugepages", bytes >> 30),
            Self::Huge(bytes) => write!(f, "{} MiB hugepages", bytes >> 20),
            Self::Transparent => f.write_str("transparent hugepages"),
            Self::Mixed(percent) => write!(f, "{percent}% transparent hugepages"),
            Self::Plain => f.write_str("plain pages"),
        }
    }
}

/// An access that is misaligned or outside the memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("an access is misaligned or outside the pool")]
pub struct OutOfBounds;

impl From<OutOfBounds> for FabricError {
    fn from(_: OutOfBounds) -> Self {
        Self::OutOfBounds
    }
}

/// Where a pool keeps its lock words.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LockTable {
    /// The offset of the first.
    pub offset: u64,
    /// How many there are.
    pub count: u32,
}

impl LockTable {
    /// The pool offset of the word that `target` names.
    #[inline]
    pub fn locate(self, target: CasTarget) -> Result<u64, OutOfBounds> {
        match target {
            CasTarget::Pool(offset) => Ok(offset),
            CasTarget::Lock(index) if index < self.count => {
                self.offset.checked_add(u64::from(index) * 8).ok_or(OutOfBounds)
            }
            CasTarget::Lock(_) => Err(OutOfBounds),
        }
    }
}

/// A run of atomic words. Offsets and lengths are in bytes, and must be multiples of 8.
pub struct Memory {
    base: *mut u64,
    len: u64,
    mover: Mover,
    pages: Pages,
    owner: Owner,
}

enum Owner {
    Heap(*mut [u64]),
    Mapped(Mapping),
}

// SAFETY: the bytes are reached only as atomic words, and the pointers own what they point to.
unsafe impl Send for Memory {}
// SAFETY: as for `Send`.
unsafe impl Sync for Memory {}

impl Memory {
    /// Zeroed memory on the heap, for the simulator and for tests.
    pub fn heap(len: u64) -> Self {
        let words = Box::into_raw(vec![0u64; (len / 8) as usize].into_boxed_slice());
        Self {
            base: words.cast(),
            len: len / 8 * 8,
            mover: Mover::detect(),
            pages: Pages::Plain,
            owner: Owner::Heap(words),
        }
    }

    /// Zeroed, page-aligned memory for this process alone, on the largest pages that suit `len`.
    pub fn private(len: u64) -> io::Result<Self> {
        let (mapping, pages) = Mapping::private(len)?;
        Ok(Self::mapped(mapping, len, pages))
    }

    /// Zeroed memory on the largest pages that suit `len`, and a file by which to share it.
    pub fn shared(len: u64) -> io::Result<(Self, File)> {
        let (mapping, file) = Mapping::shared(len)?;
        let pages = mapping::pages_of(&file)?;
        Ok((Self::mapped(mapping, len, pages), file))
    }

    /// The first `len` bytes of `file`, aligned so that its hugepages are mapped as such.
    pub fn map(file: &File, len: u64) -> io::Result<Self> {
        if file.metadata()?.len() < len {
            return Err(io::Error::other(format!("the file is shorter than {len} bytes")));
        }
        Ok(Self::mapped(Mapping::file(file, len)?, len, mapping::pages_of(file)?))
    }

    fn mapped(mapping: Mapping, len: u64, pages: Pages) -> Self {
        let (base, mover) = (mapping.base().cast(), Mover::detect());
        Self { base, len: len / 8 * 8, mover, pages, owner: Owner::Mapped(mapping) }
    }

    /// The size in bytes.
    #[inline]
    pub fn len(&self) -> u64 {
        self.len
    }

    /// Whether the size is zero.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The first byte, for registering with a NIC.
    pub fn as_ptr(&self) -> *mut u8 {
        self.base.cast()
    }

    /// What kind of pages hold this memory, once [`back`](Self::back) has been called on them.
    pub fn pages(&self) -> Pages {
        self.pages
    }

    /// Puts real pages, huge ones if possible, behind a range that is about to be used. Where a
    /// store would raise SIGBUS because the file system is full, this fails instead.
    pub fn back(&self, offset: u64, len: u64) -> io::Result<()> {
        match &self.owner {
            Owner::Heap(_) => Ok(()),
            Owner::Mapped(mapping) => mapping.back(offset, len, self.pages),
        }
    }

    /// Writes a mapped file's changes to its storage.
    pub fn sync(&self) -> io::Result<()> {
        match &self.owner {
            Owner::Heap(_) => Ok(()),
            Owner::Mapped(mapping) => mapping.sync(),
        }
    }

    /// Swaps a mapped file for private zeroes. Once this returns, no thread of this process can
    /// change the file through this memory, and the mapping no longer holds the file open.
    pub fn revoke(&self) -> io::Result<()> {
        match &self.owner {
            Owner::Heap(_) => Ok(()),
            Owner::Mapped(mapping) => mapping.revoke(),
        }
    }

    /// Whether `len` bytes at `offset` are whole words inside this memory.
    #[inline(always)]
    pub fn check(&self, offset: u64, len: usize) -> Result<(), OutOfBounds> {
        let len = len as u64;
        let inside = offset <= self.len && len <= self.len - offset;
        if inside && (offset | len).is_multiple_of(8) { Ok(()) } else { Err(OutOfBounds) }
    }

    /// The word at `offset`.
    #[inline(always)]
    pub fn word(&self, offset: u64) -> Result<&AtomicU64, OutOfBounds> {
        self.check(offset, 8)?;
        // SAFETY: the word is aligned, in bounds, and only ever accessed atomically.
        Ok(unsafe { AtomicU64::from_ptr(self.base.byte_add(offset as usize)) })
    }

    /// Copies from `offset`, tearing no word.
    #[inline(always)]
    pub fn read(&self, offset: u64, into: &mut [u8]) -> Result<(), OutOfBounds> {
        self.check(offset, into.len())?;
        // SAFETY: the range is whole words in bounds.
        unsafe { self.mover.load(self.base.byte_add(offset as usize), into) };
        fence(Ordering::Acquire);
        Ok(())
    }

    /// Copies to `offset`, tearing no word, after all of this thread's earlier stores.
    #[inline(always)]
    pub fn write(&self, offset: u64, from: &[u8]) -> Result<(), OutOfBounds> {
        self.check(offset, from.len())?;
        fence(Ordering::Release);
        // SAFETY: the range is whole words in bounds.
        unsafe { self.mover.store(self.base.byte_add(offset as usize), from) };
        Ok(())
    }

    /// Puts `swap` at `offset` if `expect` is there, and returns what was there. Either way,
    /// nothing that this thread does passes it in either direction.
    #[inline(always)]
    pub fn cas(&self, offset: u64, expect: u64, swap: u64) -> Result<u64, OutOfBounds> {
        let word = self.word(offset)?;
        fence_beside_cas();
        let (Ok(found) | Err(found)) =
            word.compare_exchange(expect.to_le(), swap.to_le(), Ordering::SeqCst, Ordering::SeqCst);
        fence_beside_cas();
        Ok(u64::from_le(found))
    }

    /// Asks the CPU to fetch these bytes, which need not be in bounds.
    #[inline(always)]
    pub fn prefetch(&self, offset: u64, len: usize) {
        let start = self.base.addr().wrapping_add(offset as usize);
        for line in 0..len.div_ceil(64) {
            prefetch(start.wrapping_add(64 * line));
        }
    }

    /// Runs a batch in order. If any verb is out of bounds, none runs.
    #[inline]
    pub fn run(&self, locks: LockTable, verbs: &mut [Verb<'_>]) -> Result<(), OutOfBounds> {
        if let [Verb::Read { offset, into }] = verbs {
            return self.read(*offset, into);
        }
        for verb in verbs.iter() {
            match verb {
                Verb::Read { offset, into } => {
                    self.check(*offset, into.len())?;
                    // A READ behind a CAS would otherwise take its cache miss only after the CAS's.
                    self.prefetch(*offset, into.len().min(PREFETCH_BYTES));
                }
                Verb::Write { offset, from } => self.check(*offset, from.len())?,
                Verb::Cas { target, .. } => self.check(locks.locate(*target)?, 8)?,
            }
        }
        let mut unflushed = false;
        for verb in verbs {
            match verb {
                Verb::Read { offset, into } => {
                    // A READ's completion is the caller's proof that earlier WRITEs are in memory.
                    if std::mem::take(&mut unflushed) {
                        flush();
                    }
                    // SAFETY: the first pass found the range to be whole words in bounds.
                    unsafe { self.mover.load(self.base.byte_add(*offset as usize), into) };
                    fence(Ordering::Acquire);
                }
                Verb::Write { offset, from } => {
                    fence(Ordering::Release);
                    // SAFETY: as for a READ.
                    unsafe { self.mover.store(self.base.byte_add(*offset as usize), from) };
                    unflushed = true;
                }
                Verb::Cas { target, expect, swap, found } => {
                    **found = self.cas(locks.locate(*target)?, *expect, *swap)?;
                    unflushed = false;
                }
            }
        }
        Ok(())
    }
}

/// Waits until every other thread and process can see this thread's writes.
#[inline(always)]
pub(crate) fn flush() {
    fence(Ordering::SeqCst);
}

/// Outside x86-64, a CAS that fails is only a load, which an earlier store may still follow. One
/// that succeeds may be a load and a store, and a later load may come between the two.
#[inline(always)]
fn fence_beside_cas() {
    if cfg!(any(miri, not(target_arch = "x86_64"))) {
        fence(Ordering::SeqCst);
    }
}

/// Past this much of a READ, the CPU's own prefetcher has taken over.
const PREFETCH_BYTES: usize = 512;

impl Drop for Memory {
    fn drop(&mut self) {
        if let Owner::Heap(words) = self.owner {
            // SAFETY: `words` came from `Box::into_raw`, and nothing borrows from `self` any more.
            drop(unsafe { Box::from_raw(words) });
        }
    }
}

impl fmt::Debug for Memory {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} bytes on {}", self.len, self.pages)
    }
}

#[cfg(test)]
mod tests;
