//! Stand-ins whose every step the shuttle scheduler sees.

pub(crate) use shuttle::sync::atomic::{AtomicBool, AtomicU8, AtomicUsize};

/// Runs `test` under `count` random schedules, and as many with a few changes of priority.
pub(crate) fn explore(count: usize, test: fn()) {
    use shuttle::scheduler::{PctScheduler, RandomScheduler};
    let config = || {
        let mut config = shuttle::Config::new();
        config.silence_warnings = true;
        config
    };
    shuttle::Runner::new(RandomScheduler::new_from_seed(1, count), config()).run(test);
    shuttle::Runner::new(PctScheduler::new_from_seed(1, 4, count), config()).run(test);
}

pub(crate) struct Mutex<T>(shuttle::sync::Mutex<T>);

impl<T> Mutex<T> {
    pub fn new(value: T) -> Self {
        Self(shuttle::sync::Mutex::new(value))
    }

    pub fn lock(&self) -> shuttle::sync::MutexGuard<'_, T> {
        self.0.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
    }
}

/// An epoch collector that frees nothing, and panics wherever a real one might have freed too soon
/// or twice. Shuttle runs all of a test's threads on one of the system's, which holds the counts.
pub(crate) mod epoch {
    #![allow(unsafe_code, reason = "the signatures are those of the real collector")]

    use std::cell::Cell;
    use std::marker::PhantomData;
    use std::sync::atomic::Ordering;
    use std::sync::{Mutex, OnceLock};

    thread_local! {
        static CLOCK: Cell<u64> = const { Cell::new(0) };
        /// Allocations that have not been retired.
        pub static ALIVE: Cell<usize> = const { Cell::new(0) };
    }

    /// Lets another thread run, and then gives a time that is later than any before it.
    fn step() -> u64 {
        if !std::thread::panicking() {
            shuttle::thread::sleep(std::time::Duration::ZERO);
        }
        CLOCK.replace(CLOCK.get() + 1)
    }

    struct Tracked<T> {
        value: T,
        retired_at: OnceLock<u64>,
    }

    pub struct Guard {
        pinned_at: u64,
    }

    pub fn pin() -> Guard {
        Guard { pinned_at: step() }
    }

    impl Guard {
        pub unsafe fn defer_destroy<T>(&self, pointer: Shared<'_, T>) {
            let retired_at = &pointer.target.expect("a null pointer was retired").retired_at;
            retired_at.set(step()).expect("a node was retired twice");
            ALIVE.set(ALIVE.get() - 1);
        }

        pub fn flush(&self) {}
    }

    pub struct Owned<T>(T);

    impl<T> Owned<T> {
        pub fn new(value: T) -> Self {
            Self(value)
        }

        pub fn into_shared(self, guard: &Guard) -> Shared<'_, T> {
            ALIVE.set(ALIVE.get() + 1);
            let tracked =
                Box::leak(Box::new(Tracked { value: self.0, retired_at: OnceLock::new() }));
            Shared { target: Some(tracked), pinned_at: guard.pinned_at, guard: PhantomData }
        }
    }

    pub struct Shared<'g, T: 'static> {
        target: Option<&'static Tracked<T>>,
        pinned_at: u64,
        guard: PhantomData<&'g Guard>,
    }

    impl<'g, T> Shared<'g, T> {
        pub fn null() -> Self {
            Self { target: None, pinned_at: 0, guard: PhantomData }
        }

        pub unsafe fn as_ref(&self) -> Option<&'g T> {
            let Tracked { value, retired_at } = self.target?;
            let is_protected = retired_at.get().is_none_or(|&at| at > self.pinned_at);
            assert!(is_protected, "a node was reached under a guard taken after it was retired");
            Some(value)
        }

        fn address(&self) -> Option<*const Tracked<T>> {
            self.target.map(std::ptr::from_ref)
        }
    }

    impl<T> PartialEq for Shared<'_, T> {
        fn eq(&self, other: &Self) -> bool {
            self.address() == other.address()
        }
    }

    impl<T> Eq for Shared<'_, T> {}

    impl<T> PartialOrd for Shared<'_, T> {
        fn partial_cmp(&self, other: &Self) -> Option<std::cmp::Ordering> {
            Some(self.cmp(other))
        }
    }

    impl<T> Ord for Shared<'_, T> {
        fn cmp(&self, other: &Self) -> std::cmp::Ordering {
            self.address().cmp(&other.address())
        }
    }

    impl<T> Clone for Shared<'_, T> {
        fn clone(&self) -> Self {
            *self
        }
    }

    impl<T> Copy for Shared<'_, T> {}

    pub struct Atomic<T: 'static>(Mutex<Option<&'static Tracked<T>>>);

    impl<T> Atomic<T> {
        pub fn null() -> Self {
            Self(Mutex::new(None))
        }

        pub fn load<'g>(&self, _: Ordering, guard: &'g Guard) -> Shared<'g, T> {
            step();
            Shared {
                target: *self.0.lock().unwrap(),
                pinned_at: guard.pinned_at,
                guard: PhantomData,
            }
        }

        pub fn store(&self, new: Shared<'_, T>, _: Ordering) {
            step();
            *self.0.lock().unwrap() = new.target;
        }
    }
}
