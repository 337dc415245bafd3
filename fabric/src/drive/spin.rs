//! Decides when polling is a better way to wait than sleeping.

use std::time::{Duration, Instant};

/// A yield that takes this long gave the core to a thread that used a whole time slice.
const SLOW_YIELD: Duration = Duration::from_micros(500);

/// The shortest and the longest time for which a slow yield puts a stop to polling.
const MIN_REST: Duration = Duration::from_millis(1);
const MAX_REST: Duration = Duration::from_millis(256);

/// Polling saves a wake-up while there are cores to spare. On a crowded machine it is far worse
/// than sleeping, because a thread that yields waits out others' time slices and one that is woken
/// does not. So each slow yield stops the polling for a while, and longer if they keep coming.
pub(crate) struct Spinner {
    resting_until: Instant,
    rest: Duration,
}

impl Spinner {
    pub fn new() -> Self {
        Self { resting_until: Instant::now(), rest: MIN_REST }
    }

    /// Whether other threads have lately been wanting this core.
    pub fn is_crowded(&self, now: Instant) -> bool {
        now < self.resting_until
    }

    /// Yields the core and returns the time, or returns `None` if it is time to sleep instead.
    pub fn pause(&mut self, give_up: Instant) -> Option<Instant> {
        let before = Instant::now();
        if before >= give_up || self.is_crowded(before) {
            return None;
        }
        std::thread::yield_now();
        let now = Instant::now();
        let took = now - before;
        // Where the kernel does a NIC's work, a long yield within the time allowed is that work.
        if took >= SLOW_YIELD && now > give_up {
            let polled_for = before - self.resting_until;
            self.rest = if polled_for < took * 4 { MAX_REST.min(self.rest * 4) } else { MIN_REST };
            self.resting_until = now + self.rest;
        }
        Some(now)
    }
}
