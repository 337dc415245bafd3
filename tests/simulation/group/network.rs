//! What lies between machines, clients and the store of views: messages are held while a way is cut.
//!
//! Verbs do not pass through here. So a machine that is cut off goes on answering them, which is
//! the hardest case for leases.

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};
use std::time::Duration;

use farleaf_common::control::group::View;
use farleaf_common::control::peer::Call;
use farleaf_common::ids::NodeId;
use farleaf_fabric::BoxFuture;
use farleaf_fabric::sim::{Process, Sim};
use futures_util::future::{Either, select};
use memory_server::replica::{MemoryStore, ViewStore};
use parking_lot::Mutex;
use tokio::sync::oneshot;

use super::{Machine, TICK};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Party {
    Machine(usize),
    Store,
    /// Half of the clients.
    Clients(bool),
}

pub struct Network {
    pub sim: Sim,
    pub store: MemoryStore,
    pub machines: Mutex<Vec<Weak<Machine>>>,
    /// Runs what is on its way, whatever becomes of its sender.
    pub ether: Process,
    /// When each way that has been cut is mended.
    cuts: Mutex<BTreeMap<(Party, Party), Duration>>,
    /// Until when each party's writes to the store are held.
    held_swaps: Mutex<BTreeMap<Party, Duration>>,
    calm_from: Mutex<Duration>,
    pub tripwire: Mutex<Option<Tripwire>>,
}

/// Which calls between machines count, how many more go by, and what is then set off.
type Tripwire = (Awaited, u32, oneshot::Sender<[usize; 2]>);

#[derive(Clone, Copy)]
pub enum Awaited {
    /// Any that is not routine.
    Any,
    Settle,
    Apply,
    Seal,
}

impl Network {
    pub fn new(sim: &Sim) -> Arc<Self> {
        let (store, machines, cuts, held_swaps, calm_from, tripwire) = Default::default();
        Arc::new(Self {
            sim: sim.clone(),
            ether: sim.process(),
            store,
            machines,
            cuts,
            held_swaps,
            calm_from,
            tripwire,
        })
    }

    pub fn machine(&self, address: &str) -> Option<Arc<Machine>> {
        self.machines.lock().iter().filter_map(Weak::upgrade).find(|it| it.address == address)
    }

    pub fn cut(&self, from: Party, to: Party, length: Duration) {
        self.trouble_for(length);
        let mended = self.sim.now() + length;
        self.cuts.lock().entry((from, to)).and_modify(|it| *it = mended.max(*it)).or_insert(mended);
    }

    /// Completes when a message that is sent now arrives.
    pub async fn carry(&self, from: Party, to: Party) {
        self.sim.sleep(self.sim.hop()).await;
        let left = || self.cuts.lock().get(&(from, to))?.checked_sub(self.sim.now());
        while let Some(left) = left().filter(|left| !left.is_zero()) {
            self.sim.sleep(left).await;
        }
    }

    /// Holds the writes that `party` sends to the store for the next `length`.
    pub fn hold_swaps(&self, party: Party, length: Duration) {
        self.trouble_for(length);
        self.held_swaps.lock().insert(party, self.sim.now() + length);
    }

    /// Notes that a fault lasts this much longer.
    pub fn trouble_for(&self, length: Duration) {
        let mut calm = self.calm_from.lock();
        *calm = calm.max(self.sim.now() + length + TICK);
    }

    /// Sets off no more traps, and waits until every fault is over.
    pub async fn await_calm(&self) {
        loop {
            self.tripwire.lock().take();
            let left = self.calm_from.lock().saturating_sub(self.sim.now());
            if left.is_zero() {
                return;
            }
            self.sim.sleep(left).await;
        }
    }

    /// Counts a call against the tripwire.
    pub fn trip(&self, call: &Call, caller_and_callee: [usize; 2]) {
        let mut tripwire = self.tripwire.lock();
        let Some((awaited, left, _)) = &mut *tripwire else { return };
        let counts = match awaited {
            Awaited::Any => !matches!(call, Call::Ping { .. } | Call::Offer(_) | Call::Fill { .. }),
            Awaited::Settle => matches!(call, Call::Settle { .. }),
            Awaited::Apply => matches!(call, Call::Apply { .. }),
            Awaited::Seal => matches!(call, Call::Seal),
        };
        if counts && std::mem::replace(left, left.saturating_sub(1)) == 0 {
            tripwire.take().into_iter().for_each(|(.., trap)| _ = trap.send(caller_and_callee));
        }
    }
}

/// The store as one machine reaches it. A request that times out may still land, at any time.
pub struct Store(pub Arc<Network>, pub Party);

impl Store {
    fn request<T: Send + 'static>(
        &self,
        held: Duration,
        serve: impl FnOnce(&MemoryStore) -> BoxFuture<Result<T, String>> + Send + 'static,
    ) -> BoxFuture<Result<T, String>> {
        let (network, party, (answer, answered)) = (self.0.clone(), self.1, oneshot::channel());
        self.0.ether.spawn(Box::pin(async move {
            network.sim.sleep(held).await;
            network.carry(party, Party::Store).await;
            let served = serve(&network.store).await;
            network.carry(Party::Store, party).await;
            let _ = answer.send(served);
        }));
        let late = self.0.sim.sleep(6 * TICK);
        Box::pin(async move {
            match select(answered, late).await {
                Either::Left((Ok(answer), _)) => answer,
                _ => Err("the store gave no answer".into()),
            }
        })
    }
}

impl ViewStore for Store {
    fn read(&self, node: NodeId) -> BoxFuture<Result<Option<View>, String>> {
        self.request(Duration::ZERO, move |store| store.read(node))
    }

    fn swap(
        &self,
        node: NodeId,
        old: Option<View>,
        new: Option<View>,
    ) -> BoxFuture<Result<Option<View>, String>> {
        let machines = Vec::from_iter(self.0.machines.lock().iter().filter_map(Weak::upgrade));
        if !machines.iter().any(|it| it.party() == self.1 && it.node == node) {
            return Box::pin(std::future::ready(Err("a drained node keeps its view here".into())));
        }
        let until = self.0.held_swaps.lock().get(&self.1).copied().unwrap_or_default();
        self.request(until.saturating_sub(self.0.sim.now()), move |store| {
            store.swap(node, old, new)
        })
    }

    fn others(&self, node: NodeId) -> BoxFuture<Result<Vec<View>, String>> {
        self.request(Duration::ZERO, move |store| store.others(node))
    }
}
