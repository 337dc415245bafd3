//! Replicated nodes: the shipped replica on machines that die, stall and lose sight of each other.

mod havoc;
mod line;
mod machine;
mod network;

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use farleaf::Role;
use farleaf_common::ids::NodeId;
use farleaf_fabric::sim::Sim;
use fastrand::Rng;
use memory_server::pool::Geometry;
use memory_server::replica::Timing;

use crate::scenario::pick;
pub use havoc::Blow;
pub use machine::Machine;
pub use network::{Network, Party};

pub const TICK: Duration = Duration::from_micros(100);

/// How the nodes of a run are replicated.
#[derive(Clone, Debug)]
pub struct Replication {
    pub copies: u8,
    /// How many servers each node has, spares included.
    pub servers: u8,
    pub timing: Timing,
    pub step_bytes: u64,
    pub copy_rate: u64,
    /// Whether clients start while the first copies are still being made.
    pub starts_early: bool,
    /// Whether every other client only gets, so that no write ends its session.
    pub has_readers: bool,
    /// What may befall the servers.
    pub blows: Vec<Blow>,
}

impl Replication {
    pub fn draw(rng: &mut Rng, copies: u8, with_faults: bool) -> Self {
        let patience = if with_faults { pick(rng, &[6, 6, 10]) } else { 200 };
        let mut blows = Vec::new();
        while blows.is_empty() {
            blows.extend(Blow::ALL.into_iter().filter(|_| rng.u8(..3) == 0));
        }
        Self {
            copies,
            servers: copies + rng.u8(..2),
            timing: Timing { tick: TICK, patience, lease: TICK * pick(rng, &[4, 8, 24]) },
            step_bytes: pick(rng, &[256, 1024, 4096]),
            copy_rate: pick(rng, &[16 << 20, 64 << 20, 1 << 30]),
            starts_early: rng.bool(),
            has_readers: false,
            blows,
        }
    }
}

/// Every machine of a run.
pub struct Groups {
    pub machines: Vec<Arc<Machine>>,
    pub network: Arc<Network>,
    settings: Replication,
    /// Whether a planned change is under way.
    is_maintained: AtomicBool,
}

impl Groups {
    pub fn start(
        sim: &Sim,
        nodes: u16,
        pool: (u64, Geometry),
        settings: &Replication,
    ) -> Arc<Self> {
        let network = Network::new(sim);
        let count = usize::from(nodes) * usize::from(settings.servers);
        let machine = |index| {
            let node = NodeId((index / usize::from(settings.servers)) as u16);
            Machine::new(&network, index, node, pool, settings.clone())
        };
        let machines = Vec::from_iter((0..count).map(machine));
        *network.machines.lock() = machines.iter().map(Arc::downgrade).collect();
        machines.iter().for_each(|machine| machine.boot(false));
        Arc::new(Self {
            machines,
            network,
            settings: settings.clone(),
            is_maintained: false.into(),
        })
    }

    /// The running members of each node's stored view, the primary first, if all know that view
    /// and there are as many as there should be.
    fn members(&self) -> Option<Vec<Vec<&Arc<Machine>>>> {
        let nodes = self.machines.chunks(self.settings.servers.into());
        let members = nodes.map(|machines| {
            let view = self.network.store.view(machines[0].node)?;
            let members = view.members().map(|member| {
                let machine = machines.iter().find(|machine| machine.address == member.address)?;
                let group = machine.info()?.group?;
                let is_ready =
                    group.epoch == view.epoch && group.role <= Role::Mirror && group.is_complete();
                is_ready.then_some(machine)
            });
            members.collect::<Option<Vec<_>>>()
        });
        members.collect()
    }

    /// Waits until every node has all its copies.
    pub async fn await_protection(&self) {
        while self.members().is_none() {
            self.network.sim.sleep(2 * TICK).await;
        }
    }

    /// Waits until every fault is over, and no change is under way or called for.
    pub async fn await_calm(&self) {
        self.network.await_calm().await;
        while self.is_maintained.load(std::sync::atomic::Ordering::Relaxed)
            || self.members().is_none()
        {
            self.network.sim.sleep(2 * TICK).await;
        }
    }

    pub async fn await_no_sessions(&self) {
        let is_busy =
            |machines: &Vec<&Arc<Machine>>| machines[0].info().is_none_or(|it| it.sessions > 0);
        while self.members().is_none_or(|nodes| nodes.iter().any(is_busy)) {
            self.network.sim.sleep(2 * TICK).await;
        }
    }

    /// The size of each block that is handed out, once no client is left. Every copy must agree.
    pub fn block_sizes(&self, nodes: usize) -> Vec<u32> {
        let mut sizes = Vec::new();
        for (node, members) in self.members().expect("every node has its copies").iter().enumerate()
        {
            let (blocks, free_bytes) = members[0].allocation();
            for mirror in &members[1..] {
                let theirs = mirror.allocation();
                assert!(
                    theirs.0 == blocks,
                    "{} has lent other blocks than its primary",
                    mirror.address
                );
                assert_eq!(
                    theirs.1, free_bytes,
                    "{} has other holes than its primary",
                    mirror.address
                );
            }
            sizes.extend(blocks.into_iter().map(|(_, size)| size).filter(|_| node < nodes));
        }
        sizes
    }
}
