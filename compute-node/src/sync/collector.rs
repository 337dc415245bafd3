//! crossbeam-epoch, with a collector for each process.
//!
//! A forked child would find the default collector pinned by threads that it does not have, and
//! could never free anything through it.

pub(crate) use crossbeam_epoch::{Atomic, Guard, Owned, Shared};
use crossbeam_epoch::{Collector, LocalHandle};
use farleaf_fabric::fork::PerProcess;

#[inline(always)]
pub(crate) fn pin() -> Guard {
    #[cfg(feature = "sim")]
    if let Ok(Some(pin)) = PRIVATE.try_with(|own| own.borrow().as_ref().map(LocalHandle::pin)) {
        return pin;
    }
    thread_local!(static HANDLE: PerProcess<LocalHandle> = const { PerProcess::new() });
    HANDLE.try_with(|handle| handle.get_or_init(register).pin()).unwrap_or_else(|_| pin_once())
}

#[cfg(feature = "sim")]
thread_local! {
    static PRIVATE: std::cell::RefCell<Option<LocalHandle>> = const { std::cell::RefCell::new(None) };
}

/// Gives this thread a new collector of its own, so that other threads have no say in when its
/// values are dropped. It must share no client with them from then on.
#[cfg(feature = "sim")]
pub(crate) fn isolate_thread() {
    drop(PRIVATE.replace(Some(Collector::new().register())));
}

/// Serves destructors of thread-locals.
#[cold]
fn pin_once() -> Guard {
    register().pin()
}

fn register() -> LocalHandle {
    static COLLECTOR: PerProcess<Collector> = PerProcess::new();
    COLLECTOR.get_or_init(Collector::new).register()
}
