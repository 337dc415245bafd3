//! A client's control connection to a machine, at both its ends.

use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use farleaf_common::control::{Notice, Reply, Request, ServerInfo, Version};
use farleaf_common::ids::SessionId;
use farleaf_fabric::sim::{Access, Process, SimFabric};
use farleaf_fabric::{BoxFuture, ConnectError, Connection, Control, Fabric, SessionEnded, Shared};
use futures_util::FutureExt;
use futures_util::future::{Either, select};
use memory_server::replica::Seat;
use tokio::sync::{mpsc, oneshot, watch};

use super::TICK;
use super::machine::{Life, Machine};
use super::network::{Network, Party};

type Call = (Request, oneshot::Sender<Reply>);
type Signal = Shared<oneshot::Receiver<()>>;

impl Machine {
    /// Has the machine do `work` for a client, and gives its answer when that has come back.
    async fn visit<T, F>(
        self: Arc<Self>,
        client: Party,
        work: impl FnOnce(Arc<Self>, Life, oneshot::Sender<T>) -> F,
    ) -> Result<T, ConnectError>
    where
        F: Future<Output = ()> + Send + 'static,
    {
        let (answer, answered) = oneshot::channel();
        self.network.carry(client, self.party()).await;
        match self.life() {
            Some(life) => life.process.clone().spawn(Box::pin(work(self.clone(), life, answer))),
            None => drop(answer),
        }
        let answer = answered.await;
        self.network.carry(self.party(), client).await;
        answer.map_err(|_| ConnectError::Unreachable(format!("{} is down", self.address)))
    }

    pub fn describe(self: Arc<Self>, client: Party) -> BoxFuture<Result<ServerInfo, ConnectError>> {
        let describe = async |machine: Arc<Self>, _, answer: oneshot::Sender<_>| {
            if let Some(info) = machine.info() {
                let _ = answer.send(info);
            }
        };
        Box::pin(self.visit(client, describe))
    }

    /// Opens a session, or with `following` joins one. It gives the server's end of its link as well.
    pub fn connect(
        self: Arc<Self>,
        (party, client): (Party, Process),
        following: Option<SessionId>,
    ) -> BoxFuture<Result<(Connection, SimFabric), ConnectError>> {
        let serve = async move |machine: Arc<Self>,
                                life: Life,
                                answer: oneshot::Sender<Result<_, String>>| {
            let Some(server) = machine.info() else { return };
            let seat = match following {
                None => life.replica.open().await,
                Some(session) => life.replica.admit(session),
            };
            let seat = match seat {
                Ok(seat) => seat,
                Err(why) => return drop(answer.send(Err(why))),
            };
            if following.is_none() && machine.info().is_some_and(|info| info.sessions <= 2) {
                machine.compare_with_mirrors();
            }
            let link = client.link(life.target, Access::Queued);
            life.links.lock().push(link.clone());
            let ((calls, inbox), (latest, notices)) =
                (mpsc::unbounded_channel(), watch::channel(Notice::default()));
            let ((_finish, finished), (end, ended)) = (oneshot::channel(), oneshot::channel());
            let (network, ends) = (machine.network.clone(), [party, machine.party()]);
            let line = Line {
                network: network.clone(),
                ends,
                client,
                link: link.clone(),
                calls,
                notices,
                is_open: Arc::new(true.into()),
                ended: Shared::new(ended),
                finished: Shared::new(finished),
            };
            let (fabric, control) = (Arc::new(link.clone()), Box::new(line));
            let connection =
                Connection { server, version: Version::LATEST, grant: seat.grant, fabric, control };
            drop((machine, answer.send(Ok((connection, link.clone())))));
            Attendant { network, ends, seat, link }.serve(inbox, latest, end).await;
        };
        Box::pin(self.visit(party, serve).map(|answer| answer?.map_err(ConnectError::Unreachable)))
    }
}

/// The server's end.
struct Attendant {
    network: Arc<Network>,
    /// The client, and the machine.
    ends: [Party; 2],
    seat: Seat,
    link: SimFabric,
}

impl Attendant {
    async fn serve(
        self,
        inbox: mpsc::UnboundedReceiver<Call>,
        latest: watch::Sender<Notice>,
        end: oneshot::Sender<()>,
    ) {
        let at_work = select(Box::pin(self.answer(inbox)), Box::pin(self.notify(&latest)));
        select(pin!(self.seat.evicted()), at_work).await;
        drop(end);
        // It may be slow to notice a client that has gone, but not an eviction.
        let sim = &self.network.sim;
        select(pin!(self.seat.evicted()), sim.sleep(TICK * (sim.random() % 2) as u32)).await;
        sim.sleep(Duration::from_micros(1 << (sim.random() % 4))).await;
        self.link.fence();
        self.seat.vacate().await;
    }

    async fn answer(&self, mut inbox: mpsc::UnboundedReceiver<Call>) {
        let (mut hung_up, [client, machine]) = (pin!(self.link.closed()), self.ends);
        while let Either::Left((Some((request, answer)), _)) =
            select(pin!(inbox.recv()), hung_up.as_mut()).await
        {
            self.network.carry(client, machine).await;
            let Some(reply) = self.seat.handle(request).await else { return };
            let _ = answer.send(reply);
        }
        self.network.carry(client, machine).await;
    }

    async fn notify(&self, latest: &watch::Sender<Notice>) {
        loop {
            let notice = self.seat.next_notice().await;
            self.network.carry(self.ends[1], self.ends[0]).await;
            latest.send_replace(notice);
        }
    }
}

/// The client's end.
struct Line {
    network: Arc<Network>,
    ends: [Party; 2],
    client: Process,
    link: SimFabric,
    calls: mpsc::UnboundedSender<Call>,
    notices: watch::Receiver<Notice>,
    is_open: Arc<AtomicBool>,
    ended: Signal,
    finished: Signal,
}

impl Control for Line {
    fn call(&self, request: Request) -> BoxFuture<Result<Reply, SessionEnded>> {
        let (answer, reply) = oneshot::channel();
        // The tasks of a process that is killed are dropped, but no real one runs destructors.
        if self.is_open() && !self.client.is_dead() {
            let _ = self.calls.send((request, answer));
        }
        let (network, [client, machine]) = (self.network.clone(), self.ends);
        let ended = self.ended.clone();
        Box::pin(async move {
            let reply = match select(reply, ended).await {
                Either::Left((reply, _)) => reply.ok(),
                Either::Right(_) => None,
            };
            network.carry(machine, client).await;
            reply.ok_or_else(|| SessionEnded("link down".into()))
        })
    }

    fn next_notice(&self, last: Notice) -> BoxFuture<Option<Notice>> {
        let (mut notices, ended, is_open) =
            (self.notices.clone(), self.ended.clone(), self.is_open.clone());
        let (network, [client, machine], link) =
            (self.network.clone(), self.ends, self.link.clone());
        Box::pin(async move {
            let next = async { notices.wait_for(|notice| *notice != last).await.map(|it| *it) };
            if let Either::Left((Ok(notice), _)) = select(pin!(next), ended).await {
                return Some(notice);
            }
            network.carry(machine, client).await;
            // The word that it has closed may be lost at first.
            network.sim.sleep(2 * TICK * u32::from(network.sim.random().is_multiple_of(4))).await;
            is_open.store(false, Relaxed);
            link.close();
            None
        })
    }

    fn is_open(&self) -> bool {
        self.is_open.load(Relaxed)
    }

    fn close(&self) -> BoxFuture<()> {
        self.is_open.store(false, Relaxed);
        self.link.close();
        Box::pin(self.finished.clone().map(drop))
    }
}

impl Drop for Line {
    fn drop(&mut self) {
        self.link.close();
    }
}

#[cfg(test)]
mod tests {
    use farleaf_fabric::sim::{Pace, Simulation};
    use fastrand::Rng;
    use memory_server::pool::Geometry;

    use super::super::{Groups, Replication};
    use super::*;
    use crate::model::NIC;

    #[test]
    fn a_client_that_has_been_killed_makes_no_more_requests() {
        let simulation = Simulation::new(1, Pace::Nic(NIC));
        let (sim, settings) =
            (simulation.handle(), Replication::draw(&mut Rng::with_seed(1), 1, false));
        let groups = Groups::start(&sim, 1, (1 << 20, Geometry::for_pool(1 << 20)), &settings);
        let lent_blocks = simulation.run(1_000_000, async {
            groups.await_protection().await;
            let (primary, client) = (groups.members().unwrap()[0][0].clone(), sim.process());
            let connecting = primary.connect((Party::Clients(false), client.clone()), None);
            let control = connecting.await.unwrap().0.control;
            let allocate = || control.call(Request::Allocate { size: 64, count: 1 });
            allocate().await.unwrap();
            client.kill();
            drop(allocate());
            groups.await_no_sessions().await;
            groups.block_sizes(1)
        });
        assert_eq!(lent_blocks, Ok(vec![64]));
    }
}
