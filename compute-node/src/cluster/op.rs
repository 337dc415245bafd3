//! An operation's deadline, and what it does between one attempt and the next.

use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::task::{Context, Poll};
use std::time::Duration;

use farleaf_common::ids::{RegionId, SessionId};
use futures_util::future::{BoxFuture, Either, select};
use pin_project_lite::pin_project;

use super::Cluster;
use super::blocks::Placement;
use super::close::client_closed;
use crate::{Error, Result};

const FIRST_PAUSE: Duration = Duration::from_micros(2);
const LONGEST_PAUSE: Duration = Duration::from_millis(2);
const FIRST_RECONNECT_PAUSE: Duration = Duration::from_millis(2);
const LONGEST_RECONNECT_PAUSE: Duration = Duration::from_millis(200);
/// How many faults best-effort work recovers from before it gives up.
const BEST_EFFORT_FAULTS: u32 = 12;
/// How often an operation scrapes a nearly full pool for blocks before it calls the pool full.
const MAX_SHORTAGES: u32 = 6;
/// How often it then waits for upkeep to make room.
const MAX_RELIEFS: u32 = 8;

/// Why one attempt stopped. It had no effect, unless the error inside says otherwise.
#[derive(Debug)]
#[repr(u64)] // Two whole words, which are copied with no stall.
pub(crate) enum Fault {
    /// There is no open session for this region.
    Connect(RegionId),
    /// No block of this size is at hand.
    Stock(u32, Placement),
    /// The tree changed under the attempt.
    Again,
    /// The attempt is on the ready port, and would have to wait.
    Wait,
    /// The key's entry has a note, so what it holds has to be settled first.
    Unsettled,
    /// A session ended. This is the error to give if the deadline passes.
    Lost(Box<Error>),
    /// The operation is over.
    Fatal(Box<Error>),
}

pub(crate) type Attempt<T> = Result<T, Fault>;

impl Fault {
    /// The fault for an error that another attempt may not meet, if a server was the cause.
    pub fn retrying(error: Error) -> Self {
        match error {
            Error::Unavailable { .. } => Self::Lost(Box::new(error)),
            _ => error.into(),
        }
    }

    /// The error to give when there will be no other attempt.
    pub fn into_error(self) -> Error {
        match self {
            Self::Lost(error) | Self::Fatal(error) => *error,
            Self::Connect(_) | Self::Stock(..) | Self::Again | Self::Wait | Self::Unsettled => {
                Error::Timeout {
                    reason: "while other clients kept changing this part of the tree".to_owned(),
                }
            }
        }
    }
}

impl From<Error> for Fault {
    #[cold]
    fn from(error: Error) -> Self {
        Self::Fatal(Box::new(error))
    }
}

/// Repeats an attempt until it succeeds or `$op` cannot recover from its fault.
macro_rules! retry {
    ($cluster:expr, $op:expr, $attempt:expr) => {
        loop {
            let fault = match $attempt {
                Ok(done) => break Ok(done),
                Err(fault) => fault,
            };
            if let Err(error) = $op.recover($cluster, fault).await {
                break Err(error);
            }
        }
    };
}
pub(crate) use retry;

/// Set when the future of an operation that goes on in the background is dropped. The operation
/// is polled after that, so its waits need no waking.
#[derive(Clone, Default)]
pub(crate) struct Cancel(Option<Arc<AtomicBool>>);

impl Cancel {
    pub fn armed() -> Self {
        Self(Some(Arc::default()))
    }

    pub fn set(&self) {
        self.0.iter().for_each(|flag| flag.store(true, SeqCst));
    }

    #[inline]
    pub fn is_set(&self) -> bool {
        self.0.as_ref().is_some_and(|flag| flag.load(SeqCst))
    }

    /// Fails if it is set, with an error that nobody is left to see.
    pub fn check(&self) -> Result<()> {
        if self.is_set() { Err(client_closed()) } else { Ok(()) }
    }
}

/// How hard an operation tries.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Effort {
    /// Mending what others left. It gives way to a crowd, where someone else will see to it.
    Repair,
    /// Upkeep on the side, which gives up as soon as a server or a block is not to be had.
    Best,
    /// Until the deadline, unless its caller or the client goes away.
    Asked,
    /// Until the deadline, since memory is lost otherwise.
    Owed,
}

/// The state of one operation across its attempts.
pub(crate) struct Op {
    deadline: Duration,
    faults: u32,
    shortages: u32,
    reliefs: u32,
    reconnects: u32,
    /// Whether upkeep is waiting for it, so that it must not wait for upkeep to make room.
    is_upkeep: bool,
    pub effort: Effort,
    pub cancel: Cancel,
    /// The only session through which the operation may commit.
    pub pinned: Option<SessionId>,
}

impl Op {
    /// Serves the ready port, where nothing waits and so no deadline is needed.
    pub const PLAIN: Self = Self {
        deadline: Duration::ZERO,
        faults: 0,
        shortages: 0,
        reliefs: 0,
        reconnects: 0,
        is_upkeep: false,
        effort: Effort::Asked,
        cancel: Cancel(None),
        pinned: None,
    };

    pub fn new(cluster: &Cluster) -> Self {
        Self::unless(cluster, &Cancel::default())
    }

    /// An operation that stops soon after `cancel` is set.
    pub fn unless(cluster: &Cluster, cancel: &Cancel) -> Self {
        let deadline = cluster.host.now().saturating_add(cluster.tuning.timeout);
        Self { deadline, cancel: cancel.clone(), ..Self::PLAIN }
    }

    /// As [`unless`](Self::unless), for a part of a sweep or a move.
    pub fn of_upkeep(cluster: &Cluster, cancel: &Cancel) -> Self {
        Self { is_upkeep: true, ..Self::unless(cluster, cancel) }
    }

    /// Further work with the same deadline, which cannot be cancelled.
    pub fn aside(&self, effort: Effort) -> Self {
        Self { deadline: self.deadline, is_upkeep: self.is_upkeep, effort, ..Self::PLAIN }
    }

    /// The same operation, with its faults forgotten.
    pub fn again(&self) -> Self {
        Self { cancel: self.cancel.clone(), pinned: self.pinned, ..self.aside(self.effort) }
    }

    /// Whether it has met more than a few faults.
    pub fn has_struggled(&self) -> bool {
        self.faults > 2
    }

    pub fn time_left(&self, cluster: &Cluster) -> Duration {
        self.deadline.saturating_sub(cluster.host.now())
    }

    pub fn is_late(&self, cluster: &Cluster) -> bool {
        self.time_left(cluster).is_zero()
    }

    /// Fails if the operation's future has been dropped, or its client is closing.
    #[inline(always)]
    pub fn check_wanted(&self, cluster: &Cluster) -> Result<()> {
        let is_unwanted =
            self.cancel.is_set() || self.effort == Effort::Asked && cluster.is_closing();
        if is_unwanted { Err(client_closed()) } else { Ok(()) }
    }

    /// Waits for `future`, which must be safe to drop, for as long as the operation is wanted.
    pub fn while_wanted<'a, F>(&'a self, cluster: &'a Cluster, future: F) -> WhileWanted<'a, F> {
        WhileWanted { op: self, cluster, future }
    }

    /// As [`while_wanted`](Self::while_wanted), and gives `None` if the deadline comes first.
    pub async fn within<T>(
        &self,
        cluster: &Cluster,
        future: impl Future<Output = T>,
    ) -> Result<Option<T>> {
        let deadline = cluster.host.sleep(self.time_left(cluster));
        match self.while_wanted(cluster, select(pin!(future), deadline)).await? {
            Either::Left((output, _)) => Ok(Some(output)),
            Either::Right(_) => Ok(None),
        }
    }

    /// Removes the cause of `fault` if it can, so that the next attempt may succeed.
    #[cold]
    pub fn recover<'a>(
        &'a mut self,
        cluster: &'a Arc<Cluster>,
        fault: Fault,
    ) -> BoxFuture<'a, Result<()>> {
        Box::pin(async move {
            if let Fault::Fatal(error) = fault {
                return Err(*error);
            }
            self.check_wanted(cluster)?;
            self.faults += 1;
            let is_lazy = self.effort <= Effort::Best;
            match fault {
                Fault::Connect(region) => self.connect(cluster, region).await,
                Fault::Lost(error) if is_lazy => Err(*error),
                _ if is_lazy && self.faults > BEST_EFFORT_FAULTS || self.is_late(cluster) => {
                    Err(fault.into_error())
                }
                Fault::Stock(bytes, placement) => self.restock(cluster, bytes, placement).await,
                _ => {
                    back_off(cluster, self.faults.saturating_sub(2)).await;
                    Ok(())
                }
            }
        })
    }

    /// Opens a session for `region`, trying until the deadline.
    pub async fn connect(&mut self, cluster: &Arc<Cluster>, region: RegionId) -> Result<()> {
        loop {
            let Err(error) = cluster.connect(self, region).await else { return Ok(()) };
            self.outwait(cluster, error).await?;
        }
    }

    async fn restock(
        &mut self,
        cluster: &Arc<Cluster>,
        bytes: u32,
        placement: Placement,
    ) -> Result<()> {
        let mut may_scrape = self.effort > Effort::Best && self.shortages < MAX_SHORTAGES;
        loop {
            match cluster.restock(self, bytes, placement).await {
                Ok(()) => return Ok(()),
                Err(Error::PoolFull { .. }) if may_scrape => {
                    (may_scrape, self.shortages) = (false, self.shortages + 1);
                    cluster.scrape(self).await;
                }
                Err(full @ Error::PoolFull { .. }) if self.effort > Effort::Best => {
                    self.reliefs += 1;
                    let Ok(directory) = cluster.directory() else { return Err(full) };
                    let may_wait = self.reliefs <= MAX_RELIEFS && !self.is_upkeep;
                    let made = directory.make_room(self, (bytes, placement), may_wait).await;
                    made.map_err(|holders| Error::PoolFull { bytes, holders })?;
                }
                Err(error) => self.outwait(cluster, error).await?,
            }
        }
    }

    /// Pauses before another try at a server that is unavailable. Gives `error` back if it is of
    /// another kind, or if there is no time left.
    pub async fn outwait(&mut self, cluster: &Cluster, error: Error) -> Result<()> {
        let pause =
            LONGEST_RECONNECT_PAUSE.min(FIRST_RECONNECT_PAUSE * (1 << self.reconnects.min(16)));
        self.reconnects += 1;
        let may_pass = matches!(error, Error::Unavailable { .. }) && !cluster.is_closing();
        if !may_pass || self.effort <= Effort::Best || self.time_left(cluster) <= 2 * pause {
            return Err(error);
        }
        self.while_wanted(cluster, cluster.host.sleep(pause)).await?;
        // A try that has no time would only hide the cause behind its own lateness.
        if self.is_late(cluster) { Err(error) } else { Ok(()) }
    }
}

pin_project! {
    /// The future of [`Op::while_wanted`]. That of an `async fn` would hold its argument twice.
    pub(crate) struct WhileWanted<'a, F> {
        op: &'a Op,
        cluster: &'a Cluster,
        #[pin]
        future: F,
    }
}

impl<F: Future> Future for WhileWanted<'_, F> {
    type Output = Result<F::Output>;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let this = self.project();
        match this.future.poll(cx) {
            Poll::Pending => this.op.check_wanted(this.cluster).map(|()| Poll::Pending)?,
            ready => ready.map(Ok),
        }
    }
}

/// Sleeps for a random time that doubles with each of `failures`, and not at all for none.
pub(crate) async fn back_off(cluster: &Cluster, failures: u32) {
    if let Some(doublings) = failures.checked_sub(1) {
        pause(cluster, LONGEST_PAUSE.min(FIRST_PAUSE * (1 << doublings.min(16)))).await;
    }
}

/// Sleeps for a random time up to `longest`.
pub(crate) async fn pause(cluster: &Cluster, longest: Duration) {
    let nanos = cluster.host.random() % (longest.as_nanos() as u64).max(1);
    cluster.host.sleep(Duration::from_nanos(1 + nanos)).await;
}

/// Lets the thread's other futures run.
pub(crate) async fn yield_once() {
    let mut yielded = false;
    poll_fn(|cx| {
        if std::mem::replace(&mut yielded, true) {
            return Poll::Ready(());
        }
        cx.waker().wake_by_ref();
        Poll::Pending
    })
    .await;
}
