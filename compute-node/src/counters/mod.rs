//! What a client has done, counted without any word that two threads write.

pub(crate) mod latencies;

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use farleaf_fabric::fork::thread_number;

use latencies::Histogram;

macro_rules! counters {
    ($(#[doc = $doc:literal] $name:ident,)*) => {
        /// Totals since the client connected, over all its threads and trees.
        ///
        /// ```
        /// # let cluster = memory_server::LocalCluster::start(1)?;
        /// # let client = farleaf::Client::connect(cluster.url())?;
        /// # let tree = client.open_tree("t")?;
        /// let before = client.counters();
        /// tree.put("k", "v")?;
        /// assert!(client.counters().bytes_written > before.bytes_written);
        /// # Ok::<(), Box<dyn std::error::Error>>(())
        /// ```
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
        #[non_exhaustive]
        pub struct Counters {
            $(#[doc = $doc] pub $name: u64,)*
            /// The bytes that the index cache holds now.
            pub cache_bytes: u64,
        }

        /// One thread's share of the counters.
        #[derive(Default)]
        #[repr(align(128))]
        pub(crate) struct Tally {
            $(pub $name: Count,)*
            /// Writes on the ready port, each of which ends on the thread that began it.
            writes: Work,
            /// Other work that a closing client waits for.
            pub work: Work,
            /// What a barrier waits for, in two generations.
            pub holds: [Work; 2],
            /// The bytes read and written when [`has_moved`](Self::has_moved) last said yes.
            moved_mark: Count,
            /// By [`Call`](crate::counters::latencies::Call).
            pub latencies: [Histogram; 2],
        }

        impl Counters {
            /// The name, the meaning and the value of each total.
            pub(crate) fn described(&self) -> Vec<(&'static str, &'static str, u64)> {
                vec![$((stringify!($name), $doc, self.$name),)*]
            }
        }

        impl Tallies {
            pub fn sum(&self, cache_bytes: u64) -> Counters {
                let mut sum = Counters { cache_bytes, ..Counters::default() };
                for (_, tally) in &self.0 {
                    $(sum.$name += tally.$name.0.load(Relaxed);)*
                }
                sum
            }
        }
    };
}

counters! {
    /// Batches posted. Batches sent side by side to several servers count one each.
    round_trips,
    /// READs, WRITEs and CASes posted.
    verbs,
    /// Bytes fetched by READs.
    bytes_read,
    /// Bytes sent by WRITEs.
    bytes_written,
    /// Look-ups for which the index cache named the right leaf.
    cache_hits,
    /// Look-ups for which it named none, or one that had changed.
    cache_misses,
    /// Nodes split.
    splits,
    /// Nodes merged away.
    merges,
    /// Attempts on a server's lock that found it held.
    lock_retries,
    /// Locks taken over from dead clients.
    locks_recovered,
    /// Locks passed between threads without going back to the server.
    hand_overs,
    /// Puts that another thread carried out along with its own.
    combined_writes,
    /// Puts that wrote nothing, because they saw another client overwrite their key meanwhile.
    absorbed_puts,
    /// Gets answered by another get's READ.
    shared_reads,
    /// Sessions that ended without being closed.
    sessions_lost,
}

/// A counter that only its own thread adds to.
#[derive(Default)]
pub(crate) struct Count(AtomicU64);

impl Count {
    #[inline(always)]
    pub fn add(&self, amount: usize) {
        self.0.store(self.0.load(Relaxed) + amount as u64, Relaxed);
    }

    pub fn get(&self) -> u64 {
        self.0.load(Relaxed)
    }
}

/// How much work one thread has begun, and how much it has ended.
#[derive(Default)]
pub(crate) struct Work {
    begun: Count,
    ended: Count,
}

impl Work {
    #[inline(always)]
    pub fn begin(&self) {
        self.begun.add(1);
    }

    #[inline(always)]
    pub fn end(&self) {
        self.ended.0.store(self.ended.0.load(Relaxed) + 1, Release);
    }

    /// Whether any has begun and not ended. Ends are read first, so none lacks its beginning.
    fn is_under_way<'a>(all: impl Iterator<Item = &'a Self> + Clone) -> bool {
        let ended: u64 = all.clone().map(|work| work.ended.0.load(Acquire)).sum();
        all.map(|work| work.begun.0.load(Acquire)).sum::<u64>() > ended
    }
}

impl Tally {
    /// Whether this thread has read and written `bytes` since this last said yes.
    #[inline(always)]
    pub fn has_moved(&self, bytes: u64) -> bool {
        let moved = self.bytes_read.0.load(Relaxed) + self.bytes_written.0.load(Relaxed);
        let has_moved = moved - self.moved_mark.0.load(Relaxed) >= bytes;
        if has_moved {
            self.moved_mark.0.store(moved, Relaxed);
        }
        has_moved
    }

    /// Notes a write on the ready port, which a closing client and a barrier wait for.
    #[inline(always)]
    pub fn begin_work(&self) {
        self.writes.begin();
    }

    #[inline(always)]
    pub fn end_work(&self) {
        self.writes.end();
    }
}

/// Every thread's [`Tally`], by the thread's number.
#[derive(Default)]
pub(crate) struct Tallies(boxcar::Vec<Tally>);

impl Tallies {
    /// The calling thread's tally. It must not be kept across an await.
    #[inline(always)]
    pub fn mine(&self) -> &Tally {
        self.0.get(thread_number()).unwrap_or_else(|| self.grow())
    }

    #[cold]
    fn grow(&self) -> &Tally {
        loop {
            match self.0.get(thread_number()) {
                Some(tally) => return tally,
                // Another thread is adding it.
                None if self.0.count() > thread_number() => std::thread::yield_now(),
                None => _ = self.0.push(Tally::default()),
            }
        }
    }

    pub fn all(&self) -> impl Iterator<Item = &Tally> + Clone {
        self.0.iter().map(|(_, tally)| tally)
    }

    /// Whether any work has begun and not ended.
    pub fn is_at_work(&self) -> bool {
        Work::is_under_way(self.all().flat_map(|tally| [&tally.writes, &tally.work]))
    }

    pub fn is_holding(&self, side: usize) -> bool {
        Work::is_under_way(self.all().map(|tally| &tally.holds[side]))
    }

    /// The first thread, from the one with this number on, that is not seen between two writes
    /// on the ready port.
    pub fn next_writing(&self, thread: usize) -> Option<usize> {
        let is_writing = |tally: &Tally| {
            // A busy thread is between two writes for only a part of the time.
            (0..64).all(|_| Work::is_under_way([&tally.writes].into_iter()))
        };
        self.0.iter().find(|(number, tally)| *number >= thread && is_writing(tally)).map(|it| it.0)
    }
}
