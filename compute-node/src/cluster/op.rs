//! An operation's deadline, and what it does between one attempt and the next.

use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use farleaf_common::ids::{RegionId, SessionId};
use futures_util::future::{BoxFuture, Either, select};

use super::Cluster;
use super::blocks::Placement;
use crate::{Error, Result};

const FIRST_PAUSE: Duration = Duration::from_micros(2);
const LONGEST_PAUSE: Duration = Duration::from_millis(2);
const FIRST_RECONNECT_PAUSE: Duration = Duration::from_millis(2);
const LONGEST_RECONNECT_PAUSE: Duration = Duration::from_millis(200);
/// How many faults best-effort work recovers from before it gives up.
const BEST_EFFORT_FAULTS: u32 = 12;
/// How often an operation scrapes a nearly full pool for blocks before it calls the pool full.
const MAX_SHORTAGES: u32 = 6;

/// Why one attempt stopped. It had no effect, unless the error inside says otherwise.
#[derive(Debug)]
pub(crate) enum Fault {
    /// There is no open session for this region.
    Connect(RegionId),
    /// No block of this size is at hand.
    Stock(u32, Placement),
    /// The tree changed under the attempt.
    Again,
    /// A session ended. This is the error to give if the deadline passes.
    Lost(Box<Error>),
    /// The operation is over.
    Fatal(Box<Error>),
}

pub(crate) type Attempt<T> = Result<T, Fault>;

impl Fault {
    /// The fault for an error that another attempt may not meet, if a server was the cause.
    pub fn retrying(error: Error) -> Self {
        if matches!(error, Error::Unavailable { .. }) {
            Self::Lost(Box::new(error))
        } else {
            error.into()
        }
    }

    /// The error to give when there will be no other attempt.
    pub fn into_error(self) -> Error {
        match self {
            Self::Lost(error) | Self::Fatal(error) => *error,
            Self::Connect(_) | Self::Stock(..) | Self::Again => Error::Timeout {
                reason: "while other clients kept changing this part of the tree".to_owned(),
            },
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

/// Set when the future of an operation that goes on in the background is dropped.
#[derive(Clone, Default)]
pub(crate) struct Cancel(Option<Arc<AtomicBool>>);

impl Cancel {
    pub fn armed() -> Self {
        Self(Some(Arc::default()))
    }

    pub fn set(&self) {
        if let Some(flag) = &self.0 {
            flag.store(true, SeqCst);
        }
    }

    #[inline]
    pub fn is_set(&self) -> bool {
        self.0.as_ref().is_some_and(|flag| flag.load(SeqCst))
    }
}

/// The state of one operation across its attempts.
#[derive(Default)]
pub(crate) struct Op {
    deadline: Option<Duration>,
    faults: u32,
    shortages: u32,
    reconnects: u32,
    best_effort: bool,
    pub cancel: Cancel,
    /// The only session through which the operation may commit.
    pub pinned: Option<SessionId>,
}

impl Op {
    /// On shared memory nothing takes time until something waits, so the clock is not read yet.
    #[inline(always)]
    pub fn new(cluster: &Cluster) -> Self {
        let mut op = Self::default();
        if cluster.is_remote() {
            op.deadline(cluster);
        }
        op
    }

    /// For upkeep on the side, which gives up as soon as a server or a block is not to be had.
    pub fn best_effort(&self) -> Self {
        Self { deadline: self.deadline, best_effort: true, ..Self::default() }
    }

    pub fn is_best_effort(&self) -> bool {
        self.best_effort
    }

    fn deadline(&mut self, cluster: &Cluster) -> Duration {
        let from_now = || cluster.host.now().saturating_add(cluster.tuning.timeout);
        *self.deadline.get_or_insert_with(from_now)
    }

    fn time_left(&mut self, cluster: &Cluster) -> Duration {
        self.deadline(cluster).saturating_sub(cluster.host.now())
    }

    pub fn is_late(&mut self, cluster: &Cluster) -> bool {
        self.time_left(cluster).is_zero()
    }

    /// What `future` gives, unless the deadline comes first.
    pub async fn within<T>(
        &mut self,
        cluster: &Cluster,
        future: impl Future<Output = T>,
    ) -> Option<T> {
        match select(pin!(future), cluster.host.sleep(self.time_left(cluster))).await {
            Either::Left((output, _)) => Some(output),
            Either::Right(_) => None,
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
            self.faults += 1;
            let spent = self.best_effort && self.faults > BEST_EFFORT_FAULTS;
            let give_up = spent || self.is_late(cluster) || self.cancel.is_set();
            match fault {
                Fault::Fatal(error) => Err(*error),
                Fault::Lost(error) if give_up || self.best_effort => Err(*error),
                Fault::Connect(region) => self.connect(cluster, region).await,
                Fault::Stock(..) | Fault::Again if give_up => Err(fault.into_error()),
                Fault::Stock(bytes, placement) => self.restock(cluster, bytes, placement).await,
                Fault::Lost(_) | Fault::Again => {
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
        let mut may_scrape = !self.best_effort && self.shortages < MAX_SHORTAGES;
        loop {
            match cluster.restock(self, bytes, placement).await {
                Ok(()) => return Ok(()),
                Err(Error::PoolFull { .. }) if may_scrape => {
                    (may_scrape, self.shortages) = (false, self.shortages + 1);
                    cluster.scrape().await;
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
        let wanted = !self.best_effort && !self.cancel.is_set() && !cluster.is_closing();
        if !wanted
            || !matches!(error, Error::Unavailable { .. })
            || self.time_left(cluster) <= 2 * pause
        {
            return Err(error);
        }
        cluster.host.sleep(pause).await;
        Ok(())
    }
}

/// Sleeps for a random time that doubles with each of `failures`, and not at all for none.
pub(crate) async fn back_off(cluster: &Cluster, failures: u32) {
    if let Some(doublings) = failures.checked_sub(1) {
        let longest = LONGEST_PAUSE.min(FIRST_PAUSE * (1 << doublings.min(16))).as_nanos() as u64;
        cluster.host.sleep(Duration::from_nanos(1 + cluster.host.random() % longest)).await;
    }
}
