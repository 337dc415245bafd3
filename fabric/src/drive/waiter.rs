//! What a thread does while its future is pending: turn lanes, fire timers, poll, then sleep.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::task::Waker;
use std::time::{Duration, Instant};

use super::lane::{AnyLane, DEFAULT_SPIN};
use super::parker::{NAP, Parker, interest};
use super::timer::Timers;
use super::{Spinner, background};

const MAX_SLEEP: Duration = Duration::from_secs(3600);

/// How often to look for a wake-up between two yields, when there is no lane to turn.
const LOOKS_PER_YIELD: u32 = 16;

pub(super) struct Waiter {
    pub parker: Arc<Parker>,
    pub lanes: Vec<AnyLane>,
    pub timers: Timers,
    spinner: Spinner,
    descriptors: Vec<libc::pollfd>,
    /// For each lane, whether this thread watches it during the present sleep.
    watching: Vec<bool>,
}

impl Waiter {
    pub fn new() -> Self {
        Self {
            parker: Arc::default(),
            lanes: Vec::new(),
            timers: Timers::default(),
            spinner: Spinner::new(),
            descriptors: Vec::new(),
            watching: Vec::new(),
        }
    }

    pub fn id(&self) -> usize {
        Arc::as_ptr(&self.parker).addr()
    }

    pub fn waker(&self) -> Waker {
        self.parker.clone().into()
    }

    #[inline]
    pub fn attends(&self, lane: *const ()) -> bool {
        self.lanes.iter().any(|known| Arc::as_ptr(known).cast() == lane)
    }

    pub fn attend(&mut self, lane: AnyLane) {
        lane.attendants.fetch_add(1, SeqCst);
        self.lanes.push(lane);
    }

    /// Returns when the thread has been woken.
    pub fn wait(&mut self) {
        // Even a future that wakes itself at every poll gets its batches and timers seen to.
        while !self.poll_briefly(None) {
            self.lanes.extract_if(.., |lane| !lane.is_busy()).for_each(release);
            self.sleep(self.timers.next_deadline());
        }
    }

    /// Turns the lanes for as long as that is worth it, but not past `until`. True if the thread
    /// has been woken.
    pub fn poll_briefly(&mut self, until: Option<Instant>) -> bool {
        let spin = self.lanes.iter().map(|lane| lane.spin()).max().unwrap_or(DEFAULT_SPIN);
        let mut now = Instant::now();
        let mut give_up = now + spin;
        // Threads that are waiting for this core get to add their batches to the same flush.
        if self.lanes.iter().any(|lane| lane.attendants.load(SeqCst) > 1) {
            self.spinner.pause(give_up);
        }
        loop {
            self.timers.fire_due(now);
            let woken = self.parker.take_wake();
            let progressed = self.turn(!woken && self.spinner.is_crowded(now));
            if woken || self.parker.take_wake() || self.lanes.is_empty() && self.look_for_wake() {
                return true;
            }
            if progressed {
                give_up = now + spin;
            }
            match self.spinner.pause(until.map_or(give_up, |until| until.min(give_up))) {
                Some(later) => now = later,
                None => return false,
            }
        }
    }

    fn look_for_wake(&self) -> bool {
        (0..LOOKS_PER_YIELD).any(|_| {
            std::hint::spin_loop();
            self.parker.take_wake()
        })
    }

    /// Flushes and reaps. A thread that is `crowded` out is about to sleep, and reaps then.
    fn turn(&self, crowded: bool) -> bool {
        // With no core to spare, system calls cost more than the wait for an answer already due.
        let can_wait = |lane: &AnyLane| {
            crowded
                && lane.attendants.load(SeqCst) > 1
                && lane.backed_up().is_none()
                && lane.awaits_answer()
        };
        let busy = || self.lanes.iter().filter(|lane| lane.is_busy());
        busy().filter(|lane| !can_wait(lane)).for_each(|lane| lane.flush());
        busy().fold(false, |progressed, lane| progressed | (!crowded && lane.reap_and_flush()))
    }

    /// Sleeps until a lane has news, `until` comes, or the thread is woken or nudged.
    pub fn sleep(&mut self, until: Option<Instant>) {
        let mut limit = until.map_or(MAX_SLEEP, |deadline| {
            deadline.saturating_duration_since(Instant::now()).min(MAX_SLEEP)
        });
        self.descriptors.clear();
        for lane in &self.lanes {
            let watching = self.join_watch(lane);
            self.watching.push(watching);
            if watching {
                match lane.arm() {
                    Some(fd) => self.descriptors.push(interest(fd, libc::POLLIN)),
                    None => limit = limit.min(NAP),
                }
                if lane.reap_and_flush() {
                    limit = Duration::ZERO;
                }
            }
            self.descriptors.extend(lane.backed_up().map(|fd| interest(fd, libc::POLLOUT)));
        }
        if !limit.is_zero() {
            self.parker.sleep(&mut self.descriptors, limit);
        }
        for (lane, &watching) in self.lanes.iter().zip(&self.watching) {
            // Reaping first wakes the followers that have an answer, so none is nudged for nothing.
            if watching {
                lane.reap_and_flush();
            }
            self.leave_watch(lane, watching);
        }
        self.watching.clear();
    }

    /// True if this thread is to watch the lane's descriptor, and false if another does.
    fn join_watch(&self, lane: &AnyLane) -> bool {
        let mut watch = lane.watch.lock();
        if watch.watched {
            watch.followers.push(self.parker.clone());
        }
        !std::mem::replace(&mut watch.watched, true)
    }

    /// Whoever leaves a busy lane unwatched nudges a follower, which takes over or does the same.
    fn leave_watch(&self, lane: &AnyLane, watching: bool) {
        let mut watch = lane.watch.lock();
        if watching {
            watch.watched = false;
        } else if let Some(at) = watch.followers.iter().position(|p| Arc::ptr_eq(p, &self.parker)) {
            watch.followers.swap_remove(at);
        }
        let heir = watch.followers.last().filter(|_| !watch.watched && lane.is_busy()).cloned();
        drop(watch);
        if let Some(heir) = heir {
            heir.nudge();
        }
    }

    /// Passes on whatever is unfinished, as the thread leaves `block_on`.
    pub fn leave(&mut self) {
        for lane in self.lanes.drain(..) {
            if lane.is_busy() {
                lane.flush();
            }
            release(lane);
        }
        self.timers.drain_live().for_each(background::keep);
    }
}

/// Stops attending `lane`.
fn release(lane: AnyLane) {
    let last = lane.attendants.fetch_sub(1, SeqCst) == 1;
    if lane.is_busy() && (last || lane.backed_up().is_some()) {
        background::adopt(&lane);
    }
}
