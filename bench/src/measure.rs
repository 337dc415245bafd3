//! Runs tasks on threads, and counts and times what they do.

use std::cell::RefCell;
use std::error::Error;
use std::sync::RwLock;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::task::Poll;
use std::thread;
use std::time::{Duration, Instant};

use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt};
use hdrhistogram::Histogram;

use crate::failure::Failure;
use crate::os;

/// On shm no operation ever waits, so a task makes way for its thread's others this often.
const STEPS_PER_TURN: u32 = 4096;

/// A stream of operations.
#[allow(async_fn_in_trait, reason = "these futures never leave their thread")]
pub trait Task {
    /// Whether a step does its work, blocking if need be, when first polled.
    const BLOCKS: bool;

    /// Carries out the next operation, or the next batch of them.
    async fn step(&mut self) -> Result<Done, Halt>;
}

/// What one step did.
#[derive(Clone, Copy, Debug)]
pub struct Done {
    /// The operations that completed.
    pub ops: u64,
    /// Those of them whose result was wrong.
    pub wrong: u64,
}

/// Why a step did nothing.
#[derive(Debug)]
pub enum Halt {
    /// The operation failed. The task goes on.
    Error(String),
    /// The task has done all it had to.
    Finished,
    /// There is no key left to insert or to delete. All tasks stop.
    OutOfKeys,
    /// The run cannot go on.
    Fatal(String),
}

impl From<Box<dyn Error>> for Halt {
    #[cold]
    fn from(error: Box<dyn Error>) -> Self {
        Self::Error(error.to_string())
    }
}

/// What some tasks did.
#[derive(Clone, Debug, Default)]
pub(crate) struct Tally {
    pub ops: u64,
    pub wrong_reads: u64,
    pub errors: u64,
    pub first_error: Option<String>,
    pub out_of_keys: bool,
    pub elapsed: Duration,
    pub latency_ns: Latencies,
}

/// How often each latency was seen, to within 1%.
#[derive(Clone, Debug)]
pub(crate) struct Latencies(pub Histogram<u64>);

impl Default for Latencies {
    fn default() -> Self {
        Self(Histogram::new_with_max(1 << 50, 2).expect("these bounds are valid"))
    }
}

impl Tally {
    pub fn add(&mut self, other: &Self) {
        self.ops = self.ops.saturating_add(other.ops);
        self.wrong_reads = self.wrong_reads.saturating_add(other.wrong_reads);
        self.errors = self.errors.saturating_add(other.errors);
        self.first_error = self.first_error.take().or_else(|| other.first_error.clone());
        self.out_of_keys |= other.out_of_keys;
        self.elapsed = self.elapsed.max(other.elapsed);
        self.latency_ns.0 += &other.latency_ns.0;
    }
}

/// The threads of one process.
pub(crate) struct Crew {
    pub threads: usize,
    /// One step in this many is timed.
    pub sample: u32,
    /// If threads are pinned, which of the allowed cores the first one gets.
    pub first_core: Option<usize>,
}

/// A crew at work, as the thread that oversees it sees it.
pub(crate) struct Progress {
    stop: AtomicBool,
    running: AtomicUsize,
    ops: Vec<Count>,
}

/// One thread's count, on cache lines of its own.
#[derive(Default)]
#[repr(align(128))]
struct Count(AtomicU64);

impl Progress {
    pub fn ops(&self) -> u64 {
        self.ops.iter().map(|count| count.0.load(Relaxed)).sum()
    }

    pub fn is_over(&self) -> bool {
        self.running.load(Relaxed) == 0
    }

    pub fn is_stopped(&self) -> bool {
        self.stop.load(Relaxed)
    }

    pub fn stop(&self) {
        self.stop.store(true, Relaxed);
    }

    /// Sleeps until `deadline`, or until every task has ended.
    pub fn wait_until(&self, deadline: Instant) -> Result<(), Failure> {
        while let Some(left) = deadline.checked_duration_since(Instant::now())
            && !self.is_over()
        {
            thread::sleep(left.min(Duration::from_millis(25)));
            os::check_interrupt()?;
        }
        Ok(())
    }
}

impl Crew {
    /// Runs the `tasks` of each thread until they end or `oversee` returns.
    pub fn run<T: Task>(
        &self,
        tasks: impl Fn(usize) -> Vec<T> + Sync,
        oversee: impl FnOnce(&Progress) -> Result<(), Failure>,
    ) -> Result<Tally, Failure> {
        let progress = Progress {
            stop: false.into(),
            running: self.threads.into(),
            ops: (0..self.threads).map(|_| Count::default()).collect(),
        };
        // Threads wait here until all have been started, and then read when that was.
        let gate = RwLock::new(Instant::now());
        let work = |thread: usize| {
            let _leaving = Leaving(&progress);
            if let Some(first) = self.first_core {
                os::pin(first + thread).map_err(|error| format!("cannot pin a thread: {error}"))?;
            }
            let tasks = tasks(thread);
            let start = *gate.read().map_err(|error| error.to_string())?;
            let tally = self.run_thread(tasks, &progress, &progress.ops[thread])?;
            Ok::<_, String>(Tally { elapsed: start.elapsed(), ..tally })
        };
        thread::scope(|scope| {
            let mut closed = gate.write().map_err(Failure::cluster)?;
            let spawn = |n| thread::Builder::new().spawn_scoped(scope, move || work(n));
            let threads: Result<Vec<_>, _> = (0..self.threads).map(spawn).collect();
            *closed = Instant::now();
            drop(closed);
            let overseen = if threads.is_ok() { oversee(&progress) } else { Ok(()) };
            progress.stop();
            let mut total = Tally::default();
            for thread in
                threads.map_err(|e| Failure::cluster(format!("cannot start a thread: {e}")))?
            {
                let tally = thread.join().unwrap_or_else(|_| Err("a thread panicked".into()));
                total.add(
                    &tally
                        .map_err(|why| overseen.clone().err().unwrap_or(Failure::Cluster(why)))?,
                );
            }
            overseen.map(|()| total)
        })
    }

    fn run_thread<T: Task>(
        &self,
        tasks: Vec<T>,
        progress: &Progress,
        count: &Count,
    ) -> Result<Tally, String> {
        let tally = RefCell::default();
        let shares = tasks.len() > 1;
        let run = |task| self.run_task(task, shares, &tally, progress, count);
        let mut tasks: Vec<_> = tasks.into_iter().map(run).collect();
        let all = async {
            if !shares && let Some(only) = tasks.pop() {
                return only.await;
            }
            let all = FuturesUnordered::from_iter(tasks);
            all.fold(Ok(()), async |all, one| all.and(one)).await
        };
        if T::BLOCKS && !shares {
            all.now_or_never().ok_or("a blocking task did not block")??;
        } else {
            farleaf::block_on(all)?;
        }
        Ok(Tally { ops: count.0.load(Relaxed), ..tally.take() })
    }

    async fn run_task<T: Task>(
        &self,
        mut task: T,
        shares_thread: bool,
        tally: &RefCell<Tally>,
        progress: &Progress,
        count: &Count,
    ) -> Result<(), String> {
        let (mut until_sample, mut until_yield) = (1, STEPS_PER_TURN);
        // A thread that starts late still takes a step, so no run is empty.
        loop {
            until_sample -= 1;
            let start = (until_sample == 0).then(Instant::now);
            let step = task.step().await;
            if let Some(start) = start {
                tally
                    .borrow_mut()
                    .latency_ns
                    .0
                    .saturating_record(start.elapsed().as_nanos() as u64);
                until_sample = self.sample;
            }
            match step {
                Ok(done) => {
                    count.0.store(count.0.load(Relaxed) + done.ops, Relaxed);
                    if done.wrong > 0 {
                        tally.borrow_mut().wrong_reads += done.wrong;
                    }
                }
                Err(Halt::Error(error)) => {
                    let mut tally = tally.borrow_mut();
                    tally.errors += 1;
                    tally.first_error.get_or_insert(error);
                }
                Err(Halt::Finished) => break,
                Err(Halt::OutOfKeys) => {
                    tally.borrow_mut().out_of_keys = true;
                    progress.stop();
                }
                Err(Halt::Fatal(why)) => {
                    progress.stop();
                    return Err(why);
                }
            }
            if shares_thread {
                until_yield -= 1;
                if until_yield == 0 {
                    until_yield = STEPS_PER_TURN;
                    yield_now().await;
                }
            }
            if progress.stop.load(Relaxed) {
                break;
            }
        }
        Ok(())
    }
}

/// Counts a thread out, however it ends.
struct Leaving<'a>(&'a Progress);

impl Drop for Leaving<'_> {
    fn drop(&mut self) {
        self.0.running.fetch_sub(1, Relaxed);
    }
}

fn yield_now() -> impl Future<Output = ()> {
    let mut yielded = false;
    std::future::poll_fn(move |cx| {
        if std::mem::replace(&mut yielded, true) {
            return Poll::Ready(());
        }
        cx.waker().wake_by_ref();
        Poll::Pending
    })
}
