//! Keeps the pool open to RDMA clients while links flap, addresses change and the device is reset.

use std::convert::Infallible;
use std::future::pending;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use farleaf_fabric::memory::{LockTable, Memory, Pages};
use farleaf_fabric::rdma::choose::Selection;
use farleaf_fabric::rdma::device::Traffic;
use farleaf_fabric::rdma::{self, Problem, ProblemKind, Standing};
use farleaf_fabric::sync::Mutex;
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::sync::watch;
use tokio::task::spawn_blocking;
use tokio::time::{sleep, timeout};

use super::fabrics::NotAttached;

/// How often the device is looked at when it has no events, and looked for when it has gone.
const LOOK_INTERVAL: Duration = Duration::from_secs(2);
const DRAIN_INTERVAL: Duration = Duration::from_millis(20);

/// What it takes to open the device again.
#[derive(Clone)]
pub(super) struct Settings {
    pub selection: Selection,
    pub listen: IpAddr,
    pub traffic: Traffic,
    pub may_use_chip: bool,
}

/// The pool as one opening of the device serves it.
struct Opening {
    server: rdma::Server,
    is_gone: watch::Sender<bool>,
}

/// One session's queue pairs. Keep it until the session is finished, not just fenced.
pub(super) struct Joined {
    pub pairs: rdma::Attachment,
    opening: Arc<Opening>,
}

impl Joined {
    /// Completes if the device goes, after which the session must end.
    pub async fn severed(&self) {
        let _ = self.opening.is_gone.subscribe().wait_for(|is_gone| *is_gone).await;
    }
}

struct State {
    /// `None` while the device is away.
    opening: Option<Arc<Opening>>,
    /// The latest, which a client needs in order to get as far as being told what is amiss.
    advert: Vec<u8>,
    fault: Option<String>,
}

/// The server's RDMA device.
pub(super) struct Nic {
    settings: Settings,
    name: String,
    pool: Arc<Memory>,
    locks: LockTable,
    pub pages: Pages,
    state: Mutex<State>,
}

impl Nic {
    pub fn serve(
        nic: rdma::Nic,
        mut settings: Settings,
        pool: Arc<Memory>,
        locks: LockTable,
    ) -> Result<Self, Problem> {
        let name = nic.name().to_owned();
        settings.selection.device = Some(name.clone());
        let opening = Opening::new(nic, &settings, pool.clone(), locks)?;
        let (pages, advert) = (opening.server.pages(), opening.server.advert());
        let state = Mutex::new(State { opening: Some(opening), advert, fault: None });
        Ok(Self { settings, name, pool, locks, pages, state })
    }

    fn opening(&self) -> Option<Arc<Opening>> {
        self.state.lock().opening.clone()
    }

    pub fn advert(&self) -> Vec<u8> {
        self.state.lock().advert.clone()
    }

    pub fn locks_on_chip(&self) -> bool {
        self.opening().is_some_and(|opening| opening.server.locks_on_chip())
    }

    /// Why clients may not reach the pool just now.
    pub fn fault(&self) -> Option<String> {
        self.state.lock().fault.clone()
    }

    /// Joins a client's queue pairs, and gives the answer to send it.
    pub async fn attach(&self, offer: Vec<u8>) -> Result<(Joined, Vec<u8>), NotAttached> {
        let away = || (format!("on its side, {}", self.fault().unwrap_or_default()), true);
        let opening = self.opening().ok_or_else(away)?;
        let attach = move || {
            let (pairs, answer) = opening.server.attach(&offer)?;
            Ok((Joined { pairs, opening }, answer))
        };
        let attached = spawn_blocking(attach).await.map_err(|error| (error.to_string(), true))?;
        attached.map_err(|problem: Problem| {
            tracing::warn!("cannot join a client's queue pairs: {problem}");
            (format!("on its side, {problem}"), problem.kind == ProblemKind::Passing)
        })
    }

    /// Follows the device for as long as the server runs.
    pub async fn follow(&self) -> Infallible {
        loop {
            if let Some(opening) = self.opening() {
                self.follow_until_gone(&opening).await;
                self.state.lock().opening = None;
                self.report(Some(format!("{} has failed or been removed", self.name)));
                opening.is_gone.send_replace(true);
                // Locks on the chip went with it, so no session may begin while one is unfinished.
                while Arc::strong_count(&opening) > 1 {
                    sleep(DRAIN_INTERVAL).await;
                }
                let _ = spawn_blocking(move || drop(opening)).await;
            }
            sleep(LOOK_INTERVAL).await;
            let (settings, pool, locks) = (self.settings.clone(), self.pool.clone(), self.locks);
            let open = move || {
                let nic = rdma::Nic::open(&settings.selection, settings.listen, settings.traffic)?;
                Opening::new(nic, &settings, pool, locks)
            };
            match spawn_blocking(open).await {
                Ok(Ok(opening)) => self.state.lock().opening = Some(opening),
                Ok(Err(problem)) => {
                    self.report(Some(format!("{} is not back: {}", self.name, problem.cause)))
                }
                Err(error) => self.report(Some(error.to_string())),
            }
        }
    }

    async fn follow_until_gone(&self, opening: &Arc<Opening>) {
        #[allow(
            deprecated,
            reason = "the borrow keeps it open, and older tokios have no other call"
        )]
        let events = AsyncFd::with_interest(opening.server.events(), Interest::READABLE);
        let mut route = opening.server.nic().describe();
        loop {
            let looked_at = opening.clone();
            let fault = match spawn_blocking(move || looked_at.server.refresh()).await {
                Ok(Standing::Gone) => return,
                Ok(Standing::Fine) => None,
                Ok(Standing::Amiss(problem)) => Some(problem.to_string()),
                Err(error) => Some(error.to_string()),
            };
            self.state.lock().advert = opening.server.advert();
            self.report(fault);
            if std::mem::replace(&mut route, opening.server.nic().describe()) != route {
                tracing::info!("rdma goes through {route}");
            }
            let event = async {
                let Ok(events) = &events else { return pending().await };
                events.readable().await.map(|mut ready| ready.clear_ready())
            };
            let _ = timeout(LOOK_INTERVAL, event).await;
            // Events come in bursts, and a descriptor that has hung up is always ready.
            sleep(DRAIN_INTERVAL).await;
        }
    }

    fn report(&self, fault: Option<String>) {
        if std::mem::replace(&mut self.state.lock().fault, fault.clone()) != fault {
            match fault {
                Some(fault) => tracing::warn!("clients may not reach the pool: {fault}"),
                None => tracing::info!("{} works again", self.name),
            }
        }
    }
}

impl Opening {
    fn new(
        nic: rdma::Nic,
        settings: &Settings,
        pool: Arc<Memory>,
        locks: LockTable,
    ) -> Result<Arc<Self>, Problem> {
        tracing::info!("rdma goes through {}", nic.describe());
        let server = nic.serve(pool, locks, settings.may_use_chip)?;
        Ok(Arc::new(Self { server, is_gone: watch::Sender::new(false) }))
    }
}
