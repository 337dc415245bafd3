//! Tasks that run on threads which the interpreter knows nothing of.

use std::future::poll_fn;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, mpsc};
use std::task::{Context, Poll, ready};

use farleaf::{Error, block_on};
use farleaf_fabric::BoxFuture;
use farleaf_fabric::fork::{self, PerProcess};
use farleaf_fabric::sync::Mutex;
use futures_util::stream::FuturesUnordered;
use futures_util::task::AtomicWaker;
use futures_util::{FutureExt, StreamExt};

use crate::call::{Outcome, Task};
use crate::failure::Failure;

/// A task that another thread polls.
///
/// Dropping the job drops the task there and then. So the library's promise holds for a cancelled
/// write: it takes effect before any that begins later, or never.
pub struct Job(fork::Bound<Arc<Shared>>);

struct Shared {
    /// Locked during each poll.
    state: Mutex<State>,
    /// Keeps the polling thread from taking the lock again and again while a drop waits for it.
    is_cancelled: AtomicBool,
    waker: AtomicWaker,
}

enum State {
    Running(Task),
    Ended(Outcome),
    Gone,
}

impl Shared {
    fn poll(&self, cx: &mut Context<'_>) -> Poll<()> {
        self.waker.register(cx.waker());
        if self.is_cancelled.load(SeqCst) {
            return Poll::Ready(());
        }
        let mut state = self.state.lock();
        if let State::Running(task) = &mut *state {
            let panicked =
                |_| Poll::Ready(Err(Failure::other("the call panicked, which is a bug")));
            let polled = catch_unwind(AssertUnwindSafe(|| task.poll_unpin(cx)));
            *state = State::Ended(ready!(polled.unwrap_or_else(panicked)));
        }
        Poll::Ready(())
    }

    fn take(&self) -> State {
        std::mem::replace(&mut self.state.lock(), State::Gone)
    }
}

impl Job {
    pub fn new(task: Task) -> Self {
        let (state, is_cancelled) = (State::Running(task).into(), false.into());
        Self(fork::Bound::new(Arc::new(Shared { state, is_cancelled, waker: AtomicWaker::new() })))
    }

    /// Whether this is a forked child, where the job will never end.
    pub fn is_inherited(&self) -> bool {
        self.0.get().is_none()
    }

    /// What a job that has ended came to.
    pub fn outcome(self) -> Outcome {
        match self.0.get().ok_or(Error::Forked)?.take() {
            State::Ended(outcome) => outcome,
            State::Running(_) | State::Gone => Err(Failure::other("the call has not ended")),
        }
    }

    fn work(&self) -> impl Future<Output = ()> + Send + use<> {
        let shared = self.0.peek().clone();
        poll_fn(move |cx| shared.poll(cx))
    }

    /// Runs the job on a thread of its own, or on this one if none can be started.
    pub fn run_apart(&self) -> mpsc::Receiver<()> {
        let (work, (end, ended)) = (self.work(), mpsc::channel());
        let run = move || {
            block_on(work);
            let _ = end.send(());
        };
        if fork::spawn(c"farleaf-call", run).is_err() {
            block_on(self.work());
        }
        ended
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        if let Some(shared) = self.0.get() {
            shared.is_cancelled.store(true, SeqCst);
            drop(shared.take());
            shared.waker.wake();
        }
    }
}

/// The thread that runs the jobs of every event loop, which so share their system calls.
#[derive(Default)]
pub struct Driver {
    is_started: AtomicBool,
    inbox: Mutex<Vec<BoxFuture<()>>>,
    waker: AtomicWaker,
}

impl Driver {
    /// This process's. The caller holds the GIL.
    pub fn get() -> Result<&'static Self, Failure> {
        static DRIVER: PerProcess<Driver> = PerProcess::new();
        let driver = DRIVER.get_or_init(Self::default);
        if !driver.is_started.load(SeqCst) {
            fork::spawn(c"farleaf-aio", || block_on(driver.serve()))
                .map_err(|error| Failure::other(format!("cannot start a thread: {error}")))?;
            driver.is_started.store(true, SeqCst);
        }
        Ok(driver)
    }

    /// Runs `job`, and then calls `ended`.
    pub fn run(&self, job: &Job, ended: impl FnOnce() + Send + 'static) {
        self.inbox.lock().push(Box::pin(job.work().map(|()| ended())));
        self.waker.wake();
    }

    fn serve(&self) -> impl Future<Output = ()> {
        let mut jobs = FuturesUnordered::new();
        poll_fn(move |cx| {
            self.waker.register(cx.waker());
            jobs.extend(self.inbox.lock().drain(..));
            while let Poll::Ready(Some(())) = jobs.poll_next_unpin(cx) {}
            Poll::Pending
        })
    }
}
