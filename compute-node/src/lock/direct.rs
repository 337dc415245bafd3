//! A lock on shared memory that is taken at once or not at all.
//!
//! There the server's lock is as cheap as the local one, so only the server's is taken. A thread
//! of the same session that comes through the local queue finds it held, and tries again.

use std::mem::ManuallyDrop;
use std::ops::Range;

use farleaf_common::ids::FarAddr;
use farleaf_fabric::memory::OutOfBounds;

use super::lock_of;
use crate::cluster::direct::{Direct, Verbs};
use crate::cluster::session::Failure;
use crate::format::edit::WriteList;

/// The lock of one node. Dropping it releases the lock.
pub(crate) struct DirectGuard<'a> {
    pub direct: Direct<'a>,
    lock: u32,
    offset: u64,
}

/// Sends each WRITE to a locked node as soon as it is noted.
pub(crate) struct Immediate<'a> {
    verbs: &'a Verbs<'a>,
    offset: u64,
    result: Result<(), OutOfBounds>,
}

impl WriteList for Immediate<'_> {
    #[inline(always)]
    fn push(&mut self, image: &[u8], at: usize, len: usize) {
        if self.result.is_ok() {
            self.result = self.verbs.write(self.offset + at as u64, &image[at..at + len]);
        }
    }
}

impl<'a> DirectGuard<'a> {
    /// Locks the node at `addr` and reads `span` of it to the same place in `image`, unless
    /// anyone else holds the lock or is after it.
    #[inline(always)]
    pub fn lock(
        direct: Direct<'a>,
        addr: FarAddr,
        span: Range<usize>,
        image: &mut [u8],
    ) -> Option<Self> {
        let (session, offset) = (direct.session, addr.offset());
        let (lock, start) = (lock_of(session, addr), offset + span.start as u64);
        // The bucket's cache miss then overlaps the lock's.
        direct.prefetch(start, span.len());
        if !session.locks.is_free(lock) {
            return None;
        }
        let read = direct.run(
            #[inline(always)]
            |verbs| {
                let taken = verbs.swap_lock(lock, 0, session.id().0)?;
                Ok(taken.then(
                    #[inline(always)]
                    || verbs.read(start, &mut image[span]),
                ))
            },
        );
        let read = read.ok()??;
        let guard = Self { direct, lock, offset };
        read.is_ok().then_some(guard)
    }

    /// Reads the start of the node.
    #[inline(always)]
    pub fn read(&self, into: &mut [u8]) -> Result<(), Failure> {
        self.direct.read(self.offset, into)
    }

    /// Sends the WRITEs that `edit` notes, and unlocks, in one batch.
    #[inline(always)]
    pub fn commit<T>(self, edit: impl FnOnce(&mut Immediate<'_>) -> T) -> Result<T, Failure> {
        let Self { direct, lock, offset } = *ManuallyDrop::new(self);
        direct.run(
            #[inline(always)]
            |verbs| {
                let mut writes = Immediate { verbs: &verbs, offset, result: Ok(()) };
                let output = edit(&mut writes);
                verbs.swap_lock(lock, direct.session.id().0, 0)?;
                writes.result.map(|()| output)
            },
        )
    }
}

impl Drop for DirectGuard<'_> {
    fn drop(&mut self) {
        // If this fails the session has ended, which releases the lock too.
        drop(self.direct.run(|verbs| verbs.swap_lock(self.lock, self.direct.session.id().0, 0)));
    }
}
