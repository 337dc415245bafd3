//! One operation, and the two ways to wait for it: on this thread, or on an event loop.

use std::convert::Infallible;
use std::sync::{Arc, mpsc};
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use farleaf::{Bytes, block_on};
use farleaf_fabric::BoxFuture;
use farleaf_fabric::drive::sleep;
use farleaf_fabric::sync::Mutex;
use futures_util::FutureExt;
use futures_util::future::{Either, select};
use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use pyo3::types::PyBytes;

use crate::bell::Bell;
use crate::failure::Failure;
use crate::job::{Driver, Job};
use crate::link::Link;

/// How long a thread waits before it lets Python run its signal handlers.
const SIGNAL_INTERVAL: Duration = Duration::from_millis(50);
/// The most keys in a batch that is [`Pace::Brief`].
const BRIEF_BATCH_KEYS: usize = 64;

/// A result that becomes a Python object once the GIL is held.
type Reply = Box<dyn FnOnce(Python<'_>) -> PyResult<Py<PyAny>> + Send>;
pub type Outcome = Result<Reply, Failure>;
pub type Task = BoxFuture<Outcome>;

/// A key or a value on its way to becoming `bytes`.
pub struct Found(pub Bytes);

impl<'py> IntoPyObject<'py> for Found {
    type Target = PyBytes;
    type Output = Bound<'py, PyBytes>;
    type Error = Infallible;

    fn into_pyobject(self, py: Python<'py>) -> Result<Self::Output, Infallible> {
        Ok(PyBytes::new(py, &self.0))
    }
}

/// Whether to try a call with the GIL held. Taking the GIL back from a busy thread costs
/// milliseconds, so a call that takes microseconds and does not wait is better off keeping it.
#[derive(Clone, Copy)]
pub enum Pace {
    /// It stays within this process, as a rule.
    Local,
    /// It takes microseconds on shared memory.
    Brief,
    Long,
}

impl Pace {
    pub fn of_batch(keys: usize) -> Self {
        if keys <= BRIEF_BATCH_KEYS { Self::Brief } else { Self::Long }
    }
}

enum Stage {
    New(Task),
    Running(Job),
    Ended(Outcome),
    Spent,
}

/// An operation that has not begun until it is waited for. Dropping it cancels it.
#[pyclass(module = "farleaf._native")]
pub struct Call {
    /// The mutex is never locked. It only makes the class `Sync`.
    stage: Mutex<Stage>,
    pace: Pace,
    /// Dropped after the task, so that only a thread of Python's ever drops a link's last handle.
    link: Arc<Link>,
}

impl Call {
    pub fn new<T: for<'py> IntoPyObject<'py> + Send + 'static>(
        link: &Arc<Link>,
        pace: Pace,
        task: impl Future<Output = Result<T, Failure>> + Send + 'static,
    ) -> Self {
        let reply = |result: T| Box::new(move |py: Python<'_>| result.into_py_any(py)) as Reply;
        let task = Box::pin(task.map(move |outcome| outcome.map(reply)));
        Self { stage: Mutex::new(Stage::New(task)), pace, link: link.clone() }
    }

    fn take_stage(&mut self) -> Stage {
        std::mem::replace(self.stage.get_mut(), Stage::Spent)
    }

    /// Takes the task, and polls it up to `tries` times if it is likely to end at once.
    fn begin(&mut self, tries: usize) -> PyResult<Either<Outcome, Task>> {
        let Stage::New(mut task) = self.take_stage() else { return Err(misused()) };
        let is_quick = match self.pace {
            Pace::Local => true,
            Pace::Brief => self.link.is_on_shared_memory(),
            Pace::Long => false,
        };
        for _ in 0..if is_quick { tries } else { 0 } {
            if let Poll::Ready(outcome) = task.poll_unpin(&mut Context::from_waker(Waker::noop())) {
                return Ok(Either::Left(outcome));
            }
        }
        Ok(Either::Right(task))
    }
}

#[pymethods]
impl Call {
    /// Blocks with the GIL released. An exception from a signal handler cancels the call.
    fn wait(&mut self, py: Python<'_>) -> PyResult<Py<PyAny>> {
        // The second try is for a call that only yielded to be fair to other futures.
        let outcome = match self.begin(2)? {
            Either::Left(outcome) => outcome,
            Either::Right(task) => wait_detached(py, task)?,
        };
        outcome?(py)
    }

    /// Says whether the call has ended at once. If not, `bell` gives `ticket` when it has.
    fn start(&mut self, bell: &Bell, ticket: u64) -> PyResult<bool> {
        let driver = Driver::get()?;
        let stage = match self.begin(1)? {
            Either::Left(outcome) => Stage::Ended(outcome),
            Either::Right(task) => {
                let job = Job::new(task);
                driver.run(&job, bell.ringer(ticket));
                Stage::Running(job)
            }
        };
        *self.stage.get_mut() = stage;
        Ok(matches!(self.stage.get_mut(), Stage::Ended(_)))
    }

    /// The result of a call that was started and has ended.
    fn result(&mut self, py: Python<'_>) -> PyResult<Py<PyAny>> {
        match self.take_stage() {
            Stage::Ended(outcome) => outcome?(py),
            Stage::Running(job) => job.outcome()?(py),
            Stage::New(_) | Stage::Spent => Err(misused()),
        }
    }

    fn cancel(&mut self) {
        drop(self.take_stage());
    }
}

pub fn misused() -> PyErr {
    Failure::other("an object of farleaf._native was used out of turn").into()
}

/// This thread drives the task for one interval. Signal handlers need the GIL and may do anything,
/// so a task that takes longer moves to a thread where they cannot hold it up.
fn wait_detached(py: Python<'_>, mut task: Task) -> PyResult<Outcome> {
    let first_interval = || {
        // The timer is dropped inside `block_on`, or else the background thread would inherit it.
        let ended = block_on(async {
            match select(&mut task, sleep(SIGNAL_INTERVAL)).await {
                Either::Left((outcome, _)) => Some(outcome),
                Either::Right(_) => None,
            }
        });
        ended.ok_or_else(|| {
            let job = Job::new(task);
            let ended = job.run_apart();
            (job, ended)
        })
    };
    let (job, mut ended) = match py.detach(first_interval) {
        Ok(outcome) => return Ok(outcome),
        Err(running) => running,
    };
    loop {
        py.check_signals()?;
        let ended = &mut ended;
        if job.is_inherited()
            || py.detach(move || ended.recv_timeout(SIGNAL_INTERVAL))
                != Err(mpsc::RecvTimeoutError::Timeout)
        {
            return Ok(job.outcome());
        }
    }
}
