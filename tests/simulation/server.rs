//! The shipped server core, behind simulated control connections.

use std::collections::BTreeMap;
use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use farleaf_common::control::upkeep::Chore;
use farleaf_common::control::{FabricKind, Notice, Reply, Request, ServerInfo, Version};
use farleaf_common::ids::{NodeId, PoolId, SessionId};
use farleaf_fabric::memory::Memory;
use farleaf_fabric::sim::{Access, Fuse, Mishap, Process, ServerId, Sim, SimFabric, Target};
use farleaf_fabric::{BoxFuture, ConnectError, Connection, Control, Fabric, SessionEnded, Shared};
use futures_util::FutureExt;
use futures_util::future::{Either, select};
use memory_server::pool::{Geometry, Identity, Pool};
use parking_lot::Mutex;
use tokio::sync::{mpsc, oneshot, watch};

type Call = (Request, oneshot::Sender<Reply>);
/// Which request to hold, and whom to give the means of releasing it.
type Trap = (fn(&Request) -> bool, oneshot::Sender<oneshot::Sender<()>>);

/// How a server's clients reach its memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reach {
    Only(Access),
    /// Each session draws its own, as with a server that has both shm and tcp clients.
    Either,
}

/// Long enough for a sweep to walk the trees.
const STALL: Duration = Duration::from_millis(2);

pub const QUEUED: Reach = Reach::Only(Access::Queued);
pub const MAPPED: Reach = Reach::Only(Access::Mapped);

/// How a server's control connections get in the way of a round of upkeep.
#[derive(Clone, Copy, Debug, Default)]
pub struct Mischief {
    /// How often a session is not told that a round has begun. Its client then stalls while it
    /// writes a node, and is fenced.
    pub deaf_percent: u8,
    /// Whether a request to free leaks is long on its way.
    pub delays_reaping: bool,
}

pub struct Server {
    pub address: String,
    sim: Sim,
    /// Runs the sessions' tasks. It outlives every crash.
    process: Process,
    id: ServerId,
    target: Target,
    reach: Reach,
    state: Mutex<State>,
}

struct State {
    /// `None` while the server is down.
    pool: Option<Pool>,
    /// The path of each session, until it is finished.
    links: BTreeMap<SessionId, SimFabric>,
    crashes: u32,
    full: bool,
    mischief: Mischief,
    trap: Option<Trap>,
    /// The sessions that get no more notices.
    deaf: Vec<SessionId>,
    is_stopped: bool,
    calls: u64,
}

impl Server {
    pub fn start(
        sim: &Sim,
        node: u16,
        pool_bytes: u64,
        geometry: Geometry,
        reach: Reach,
    ) -> Arc<Self> {
        let memory = Arc::new(Memory::heap(pool_bytes));
        let identity =
            Identity { pool: PoolId(sim.random() | 1), node: NodeId(node), cluster: "sim".into() };
        let pool = Pool::format(memory.clone(), geometry, identity).expect("a valid geometry");
        let target = Target { memory, locks: pool.locks() };
        let state = State {
            pool: Some(pool),
            links: BTreeMap::new(),
            crashes: 0,
            full: false,
            mischief: Mischief::default(),
            trap: None,
            deaf: Vec::new(),
            is_stopped: false,
            calls: 0,
        };
        Arc::new(Self {
            address: format!("node{node}:1"),
            sim: sim.clone(),
            process: sim.process(),
            id: sim.server(target.clone()),
            target,
            reach,
            state: Mutex::new(state),
        })
    }

    pub fn info(&self) -> Result<ServerInfo, ConnectError> {
        let info = self.state.lock().pool.as_ref().ok_or_else(|| self.down())?.info();
        Ok(ServerInfo { address: self.address.clone(), fabrics: vec![FabricKind::Sim], ..info })
    }

    fn down(&self) -> ConnectError {
        ConnectError::Unreachable(format!("{} is down", self.address))
    }

    /// How long one side takes to act on the other's end: from a closed socket to a lease.
    fn lag(&self) -> Duration {
        Duration::from_micros(1 << (self.sim.random() % 8))
    }

    pub async fn await_no_sessions(&self) {
        while !self.is_stopped() && !self.info().is_ok_and(|info| info.sessions == 0) {
            self.sim.sleep(Duration::from_millis(1)).await;
        }
    }

    /// The sessions that the lock table names.
    pub fn lock_holders(&self) -> Vec<SessionId> {
        let Target { memory, locks } = &self.target;
        let mut table = vec![0; 8 * locks.count as usize];
        memory.read(locks.offset, &mut table).expect("the lock table is in the pool");
        let words = table.as_chunks().0.iter().map(|word| u64::from_le_bytes(*word));
        words.filter(|&word| word != 0).map(SessionId).collect()
    }

    /// The size of each block that is handed out.
    pub fn block_sizes(&self) -> Vec<u32> {
        self.state.lock().pool.iter().flat_map(Pool::blocks).map(|(_, size)| size).collect()
    }

    /// How many requests it has handled.
    #[cfg(test)]
    pub fn calls(&self) -> u64 {
        self.state.lock().calls
    }

    /// While `full`, every request for blocks gets the answer of a pool that has none.
    pub fn set_full(&self, full: bool) {
        self.state.lock().full = full;
    }

    pub fn set_mischief(&self, mischief: Mischief) {
        self.state.lock().mischief = mischief;
    }

    /// Holds the next request that `is_awaited`, until what the future gives is dropped.
    pub fn intercept(&self, is_awaited: fn(&Request) -> bool) -> impl Future<Output: Send> + use<> {
        let (tell, told) = oneshot::channel();
        self.state.lock().trap = Some((is_awaited, tell));
        told
    }

    /// Stops telling its present sessions anything unasked, and gives their links.
    pub fn deafen(&self) -> Vec<SimFabric> {
        let State { deaf, links, .. } = &mut *self.state.lock();
        deaf.extend(links.keys());
        links.values().cloned().collect()
    }

    pub fn stop_for_good(&self) {
        self.crash();
        self.state.lock().is_stopped = true;
    }

    pub fn is_stopped(&self) -> bool {
        self.state.lock().is_stopped
    }

    /// Loses all that is not in the pool. Verbs that a NIC or a server thread runs stop with the
    /// server, but a client that maps the pool goes on until it notices.
    pub fn crash(&self) {
        let mut state = self.state.lock();
        state.pool = None;
        state.crashes += 1;
        state.links.values().for_each(SimFabric::fence);
    }

    pub fn restart(&self) {
        let State { pool, links, is_stopped, .. } = &mut *self.state.lock();
        if pool.is_none() && !*is_stopped {
            let reopened = Pool::reopen(self.target.memory.clone()).expect("the pool reopens");
            pool.insert(reopened).inherit(|id| links.get(&id).is_some_and(SimFabric::is_mapped));
        }
    }

    /// Opens a session for `client`, and gives the server's end of its link as well.
    pub fn admit(
        self: &Arc<Self>,
        client: &Process,
    ) -> Result<(Connection, SimFabric), ConnectError> {
        let server = self.info()?;
        let mut state = self.state.lock();
        let grant = state.pool.as_mut().ok_or_else(|| self.down())?.open_session(None);
        let grant = grant.map_err(|refusal| ConnectError::Unreachable(refusal.to_string()))?;
        let access = match self.reach {
            Reach::Only(access) => access,
            Reach::Either => [Access::Queued, Access::Mapped][self.sim.random() as usize % 2],
        };
        let link = client.link(self.id, access);
        state.links.insert(grant.session, link.clone());

        let (calls, inbox) = mpsc::unbounded_channel();
        let (finish, finished) = oneshot::channel();
        let attendant = Attendant {
            server: self.clone(),
            id: grant.session,
            link: link.clone(),
            client: client.clone(),
            crashes: state.crashes,
        };
        let (latest, notices) = watch::channel(Notice::default());
        self.process.spawn(Box::pin(attendant.serve(inbox, latest).map(|()| drop(finish))));
        let (sim, finished) = (self.sim.clone(), Shared::new(finished));
        let control = Box::new(Line { sim, link: link.clone(), calls, notices, finished });
        let (version, fabric) = (Version::LATEST, Arc::new(link.clone()));
        let server = ServerInfo { sessions: server.sessions + 1, ..server };
        Ok((Connection { server, version, grant, fabric, control }, link))
    }
}

/// The server's end of a control connection.
struct Attendant {
    server: Arc<Server>,
    id: SessionId,
    link: SimFabric,
    client: Process,
    /// A session is served only by the run of the server that opened it.
    crashes: u32,
}

impl Attendant {
    async fn serve(self, inbox: mpsc::UnboundedReceiver<Call>, latest: watch::Sender<Notice>) {
        let sim = &self.server.sim;
        select(Box::pin(self.answer(inbox)), Box::pin(self.notify(latest))).await;
        if !self.link.is_mapped() {
            self.link.close();
            sim.sleep(self.server.lag()).await;
        }
        self.link.fence();
        sim.sleep(self.server.lag()).await;
        while !self.try_finish() {
            self.link.closed().await;
            sim.sleep(self.server.lag()).await;
        }
    }

    async fn answer(&self, mut inbox: mpsc::UnboundedReceiver<Call>) {
        let sim = &self.server.sim;
        let (mut hung_up, mut has_listed_leaks) = (pin!(self.link.hung_up()), false);
        // What was sent before the connection closed still arrives, unless the sender died.
        while let Either::Left((Some((request, answer)), _)) =
            select(pin!(inbox.recv()), hung_up.as_mut()).await
        {
            let trap =
                self.server.state.lock().trap.take_if(|(is_awaited, _)| is_awaited(&request));
            if let Some((_, tell)) = trap {
                let (release, released) = oneshot::channel();
                let _ = tell.send(release);
                let _ = released.await;
            }
            let delays_reaping = self.server.state.lock().mischief.delays_reaping;
            match request {
                // Nobody waits for these, and what follows them is already on its way.
                Request::Chore(Chore::Idle(_) | Chore::Introduce { .. }) => {}
                Request::Chore(Chore::Reap(_)) if delays_reaping && has_listed_leaks => {
                    sim.sleep(Duration::from_micros(sim.random() % 1500)).await;
                }
                _ => sim.sleep(sim.hop()).await,
            }
            has_listed_leaks = matches!(request, Request::Chore(Chore::Leaks(_)));
            let lost = self.client.is_dead() && sim.random().is_multiple_of(2);
            let Some(reply) = (!lost).then(|| self.handle(request)).flatten() else { break };
            // The caller need not wait for the answer.
            let _ = answer.send(reply);
        }
    }

    async fn notify(&self, latest: watch::Sender<Notice>) {
        let sim = &self.server.sim;
        loop {
            let notice = poll_fn(|cx| match &mut *self.server.state.lock() {
                State { pool: Some(pool), crashes, .. } if *crashes == self.crashes => {
                    pool.poll_notice(self.id, cx)
                }
                _ => Poll::Pending,
            });
            let notice = notice.await;
            if self.server.state.lock().deaf.contains(&self.id) {
                continue;
            }
            let deaf_percent = u64::from(self.server.state.lock().mischief.deaf_percent);
            let is_news = notice.season.floor != 0 && latest.borrow().season.floor == 0;
            if is_news && deaf_percent > 0 && sim.random() % 100 < deaf_percent {
                sim.sleep(Duration::from_micros(10 + sim.random() % 100)).await;
                let (pieces, mishap) = (sim.random() as u32 % 2, Mishap::Stall(STALL));
                self.client.set_fuse(Some(Fuse { pieces, write_bytes: 150, mishap }));
                return sim.sleep(Duration::from_micros(600)).await;
            }
            sim.sleep(sim.hop()).await;
            latest.send_replace(notice);
        }
    }

    /// Says whether there is no more to do. A server that is down finishes it when it restarts.
    fn try_finish(&self) -> bool {
        let (state, is_mapped) = (&mut *self.server.state.lock(), self.link.is_mapped());
        let is_over = match &mut state.pool {
            Some(pool) => pool.finish_if_unmapped(self.id, is_mapped).is_some(),
            None => !is_mapped,
        };
        if is_over {
            state.links.remove(&self.id);
        }
        is_over
    }

    fn handle(&self, mut request: Request) -> Option<Reply> {
        let state = &mut *self.server.state.lock();
        let pool = state.pool.as_mut().filter(|_| state.crashes == self.crashes)?;
        state.calls += 1;
        match &mut request {
            Request::Allocate { count, .. } if state.full => *count = 0,
            Request::AllocateMany(orders) if state.full => {
                orders.iter_mut().for_each(|order| order.count = 0);
            }
            _ => {}
        }
        Some(pool.handle(self.id, request))
    }
}

/// The client's end of a control connection.
struct Line {
    sim: Sim,
    link: SimFabric,
    calls: mpsc::UnboundedSender<Call>,
    notices: watch::Receiver<Notice>,
    finished: Shared<oneshot::Receiver<()>>,
}

impl Control for Line {
    fn call(&self, request: Request) -> BoxFuture<Result<Reply, SessionEnded>> {
        let (answer, reply) = oneshot::channel();
        if self.is_open() {
            // If the session has ended, `answer` is dropped and the future says so.
            let _ = self.calls.send((request, answer));
        }
        let (sim, link) = (self.sim.clone(), self.link.clone());
        Box::pin(async move {
            let reply = reply.await.ok();
            sim.sleep(sim.hop()).await;
            reply.filter(|_| !link.is_closed()).ok_or_else(|| SessionEnded("link down".into()))
        })
    }

    fn next_notice(&self, last: Notice) -> BoxFuture<Option<Notice>> {
        let mut notices = self.notices.clone();
        Box::pin(async move { Some(*notices.wait_for(|notice| *notice != last).await.ok()?) })
    }

    fn is_open(&self) -> bool {
        !self.link.is_closed()
    }

    fn close(&self) -> BoxFuture<()> {
        self.link.close();
        Box::pin(self.finished.clone().map(drop))
    }
}

impl Drop for Line {
    fn drop(&mut self) {
        self.link.close();
    }
}
