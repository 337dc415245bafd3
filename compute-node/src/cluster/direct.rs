//! Batches on shared memory, run as plain calls with no future and no list of verbs.

use farleaf_common::ids::RegionId;
use farleaf_fabric::memory::{LockTable, Memory, OutOfBounds};
use farleaf_fabric::shm::ShmFabric;
use farleaf_fabric::{CasTarget, Fabric};

use super::Cluster;
use super::session::{Failure, Session};
use crate::counters::Tally;

/// An open shm session, in the hands of one thread.
#[derive(Clone, Copy)]
pub(crate) struct Direct<'a> {
    pub session: &'a Session,
    fabric: &'a ShmFabric,
    pub tally: &'a Tally,
}

/// The verbs of a batch under way. Each runs, and is counted, as it is called.
pub(crate) struct Verbs<'a> {
    memory: &'a Memory,
    locks: LockTable,
    tally: &'a Tally,
}

impl Cluster {
    /// The session with a region's server, if it is open and on shm. `tally` is this thread's.
    #[inline(always)]
    pub fn direct<'a>(&'a self, id: RegionId, tally: &'a Tally) -> Option<Direct<'a>> {
        let session = self.open_session(id)?;
        Some(Direct { session, fabric: session.shm.as_deref()?, tally })
    }
}

impl Direct<'_> {
    #[inline(always)]
    pub fn prefetch(self, offset: u64, len: usize) {
        self.fabric.prefetch(offset, len);
    }

    /// Runs one batch. If it fails the session ends, as with [`Session::run`].
    #[inline(always)]
    pub fn run<T>(
        self,
        batch: impl FnOnce(Verbs<'_>) -> Result<T, OutOfBounds>,
    ) -> Result<T, Failure> {
        let tally = self.tally;
        tally.round_trips.add(1);
        let ran = self.fabric.batch(
            #[inline(always)]
            |memory, locks| batch(Verbs { memory, locks, tally }),
        );
        ran.map_err(|error| self.session.failed(error))
    }

    /// A batch of one READ.
    #[inline(always)]
    pub fn read(self, offset: u64, into: &mut [u8]) -> Result<(), Failure> {
        self.run(
            #[inline(always)]
            |verbs| verbs.read(offset, into),
        )
    }
}

impl Verbs<'_> {
    #[inline(always)]
    pub fn read(&self, offset: u64, into: &mut [u8]) -> Result<(), OutOfBounds> {
        self.tally.verbs.add(1);
        self.tally.bytes_read.add(into.len());
        self.memory.read(offset, into)
    }

    #[inline(always)]
    pub fn write(&self, offset: u64, from: &[u8]) -> Result<(), OutOfBounds> {
        self.tally.verbs.add(1);
        self.tally.bytes_written.add(from.len());
        self.memory.write(offset, from)
    }

    /// A CAS on an entry of the lock table. Says whether it took effect.
    #[inline(always)]
    pub fn swap_lock(&self, lock: u32, expect: u64, swap: u64) -> Result<bool, OutOfBounds> {
        self.tally.verbs.add(1);
        Ok(self.memory.cas(self.locks.locate(CasTarget::Lock(lock))?, expect, swap)? == expect)
    }
}
