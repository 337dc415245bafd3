//! Sweeps and moves beside the workers, by clients that are struck by the run's faults too.

use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use farleaf::sim::Tuning;
use farleaf::{AsyncClient, Error, Refusal, UpkeepOptions};
use farleaf_common::probe::Mark;
use farleaf_fabric::sim::{Chaos, Fuse};
use fastrand::Rng;

use crate::cancel::Cancel;
use crate::faults::{Call, Fault};
use crate::host::SimHost;
use crate::keys::KeyStyle;
use crate::prologue::Prologue;
use crate::run::Run;
use crate::scenario::{Action, Scenario, Sizes, THEMES, pick};
use crate::server::{Mischief, QUEUED};

/// The theme that dwells on upkeep.
pub const UPKEEP_THEME: u64 = 21;
/// One seed in this many of every other theme has upkeep too.
pub const UPKEEP_ONE_IN: u64 = 8;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Chore {
    Sweep,
    Compact,
    Rebalance,
    /// Of the last node, which is then stopped for good.
    Drain,
}

#[derive(Debug)]
pub struct Upkeep {
    pub janitors: usize,
    pub chores: Vec<Chore>,
    /// The most that one janitor begins.
    pub max_chores: u32,
    pub mischief: Mischief,
    /// Whether every client leases and frees many blocks at a time.
    pub hoards: bool,
    /// Whether workers often pause, which lets sweeps keep up with them.
    pub dawdles: bool,
    pub prologue: Option<Prologue>,
}

pub fn has_upkeep(seed: u64) -> bool {
    seed % THEMES == UPKEEP_THEME || seed / THEMES % UPKEEP_ONE_IN == UPKEEP_ONE_IN - 1
}

impl Scenario {
    /// Adds upkeep to whatever else the run does.
    pub fn add_upkeep(&mut self, rng: &mut Rng, is_theme: bool) {
        let all = [Chore::Sweep, Chore::Sweep, Chore::Compact, Chore::Rebalance, Chore::Drain];
        let chores = Vec::from_iter((0..rng.usize(1..4)).map(|_| pick(rng, &all)));
        let mischief = Mischief { deaf_percent: 0, delays_reaping: is_theme || rng.bool() };
        let janitors = pick(rng, &[1, 1, 1, 2]);
        let (max_chores, hoards, dawdles, prologue) = (12, false, false, None);
        let mut upkeep =
            Upkeep { janitors, chores, max_chores, mischief, hoards, dawdles, prologue };
        if is_theme {
            self.dwell_on_upkeep(rng, &mut upkeep);
        } else {
            let marks = [Mark::LeafMoved, Mark::InnerMoved, Mark::RecordMoved, Mark::LeakReaped];
            self.triggers[2] = pick(rng, &marks);
        }
        if self.sizes == Sizes::Tiny {
            self.geometry.max_sessions = 16;
        }
        (self.upkeep, self.collector) = (Some(upkeep), false);
    }

    fn dwell_on_upkeep(&mut self, rng: &mut Rng, upkeep: &mut Upkeep) {
        let with_faults = !self.faults.is_empty();
        let mut faults = self.faults.clone();
        (upkeep.chores, upkeep.janitors, upkeep.max_chores) = (vec![Chore::Sweep], 1, 60);
        (self.departures, self.late_server, self.actions) = (false, false, 400);
        (self.chaos.stall, self.chaos.longest_stall_ns) = (20, pick(rng, &[100_000, 600_000]));
        let flavour = rng.u8(..6);
        if matches!(flavour, 1 | 3 | 4) {
            // Sweeps are quick and many, and the servers' mischief supplies the stalls.
            self.chaos = Chaos { stall: 0, stall_within: 0, stall_within_reads: 0, ..self.chaos };
            (self.triggers, self.cancel_percent) = ([Mark::NameRemoved; 3], 0);
            upkeep.dawdles = true;
        }
        match flavour {
            // Nodes and records move under splits and merges.
            0 => {
                self.race_merges(rng);
                upkeep.chores = vec![Chore::Compact, Chore::Rebalance, Chore::Drain];
                upkeep.max_chores = 12;
                (self.servers, self.preloaded, faults) = (3, true, self.faults.clone());
                self.key_style = pick(rng, &[KeyStyle::Long, self.key_style]);
                (self.key_count, self.contrary_percent) = (20, 40);
                self.triggers = [Mark::LeafMoved, Mark::InnerMoved, Mark::FrozenSeen];
            }
            // Trees are loaded, and are written to after their droppers have died.
            1 => {
                (self.tree_format, self.long_value_percent) =
                    (farleaf::sim::TreeFormat::Mixed, 100);
                (self.servers, self.clients, self.tasks_per_client) = (1, 4, 1);
                (self.reuses_at_once, self.preloaded, self.reach) = (true, false, [QUEUED; 3]);
                (self.key_count, upkeep.prologue) = (36, with_faults.then_some(Prologue::Orphan));
                (self.geometry.lock_count, self.actions) = (64, 200);
                self.weights = vec![(Action::Linger, 200), (Action::Write, 100)];
                self.weights.push(pick(rng, &[(Action::Manage, 40), (Action::OpenOrDrop, 20)]));
                (faults, self.fault_per_mille) = (vec![Fault::Death; 12], 2);
            }
            // Merges that were cut short are met while they are being swept.
            2 => {
                self.churn_nodes(rng);
                (faults, self.actions) = (self.faults.clone(), 400);
                self.chaos.longest_stall_ns = pick(rng, &[100_000, 600_000]);
            }
            // Blocks are written on one server, and committed on another.
            3 => {
                (self.servers, self.reach, self.clients, self.tasks_per_client) =
                    (3, [QUEUED; 3], 3, 2);
                (self.key_style, self.long_value_percent) = (KeyStyle::Long, 90);
                (self.key_count, self.spread, self.phase_actions) = (20, 20, 40);
                (self.weights, self.actions) = (vec![(Action::Write, 100)], 600);
                (self.geometry.lock_count, upkeep.hoards) = (64, true);
                (faults, self.fault_per_mille) = (vec![Fault::Fencing], 1);
                (self.preloaded, upkeep.prologue) =
                    (false, with_faults.then_some(Prologue::Straggler));
                upkeep.mischief.deaf_percent = if with_faults { 30 } else { 0 };
            }
            // Long values are overwritten all over the tree, perhaps by clients that are fenced and
            // send their frees late.
            _ => {
                if flavour == 4 {
                    (self.servers, self.reach, upkeep.hoards) = (1, [QUEUED; 3], true);
                    (self.clients, self.tasks_per_client, self.actions) = (3, 1, 600);
                    (faults, self.fault_per_mille) = (vec![Fault::Fencing], 60);
                }
                (self.tree_format, self.long_value_percent) = (farleaf::sim::TreeFormat::Mixed, 90);
                (self.key_count, self.spread, self.preloaded) = (20, 20, true);
                self.weights = vec![(Action::Write, 100), (Action::Get, 20)];
                self.contrary_percent = 50;
            }
        }
        self.faults = if with_faults { faults } else { Vec::new() };
    }
}

/// Starts a janitor, and another in its place whenever it dies, for as long as the workers work.
pub async fn keep_a_janitor(run: &Arc<Run>, mut rng: Rng) {
    let left = Arc::new(AtomicU32::new(run.scenario.upkeep.as_ref().map_or(0, |it| it.max_chores)));
    while run.has_actions_left() && left.load(Relaxed) > 0 {
        let host = run.cluster.host();
        run.hosts.lock().push(host.clone());
        let (run, left, mut rng) = (run.clone(), left.clone(), rng.fork());
        let own = host.clone();
        let life = async move {
            let upkeep_period = Duration::from_micros(pick(&mut rng, &[150, 2000]));
            let max_lease_blocks = pick(&mut rng, &[1, 4096]);
            let tuning = Tuning { upkeep_period, max_lease_blocks, ..run.scenario.sizes.tuning() };
            left.fetch_sub(1, Relaxed);
            let connected = farleaf::sim::connect(own.clone(), tuning).await;
            let Some(client) = run.judge(Call::Allocates, connected) else { return };
            while run.has_actions_left() && left.load(Relaxed) > 0 {
                left.fetch_sub(1, Relaxed);
                run.cluster.sim.sleep(Duration::from_micros(rng.u64(..100))).await;
                strike(&run, &own, &mut rng);
                if rng.u8(..100) < run.scenario.cancel_percent {
                    Cancel::draw(&mut rng)
                        .run(&run.cluster.sim, tend(&run, &client, &mut rng))
                        .await;
                } else {
                    tend(&run, &client, &mut rng).await;
                }
            }
            client.close().await;
        };
        host.task(life).await;
        host.process.kill();
    }
}

/// Now and then has a fault strike at any word of the next chore.
fn strike(run: &Arc<Run>, host: &SimHost, rng: &mut Rng) {
    let fault = rng.choice(&run.scenario.faults).filter(|_| rng.u8(..3) == 0 && !run.is_calm());
    if let Some(mishap) = fault.and_then(|fault| fault.mishap()) {
        let pieces = rng.u32(..8 << rng.clone().u32(..8));
        host.process.set_fuse(Some(Fuse { pieces, write_bytes: pick(rng, &[0, 0, 60]), mishap }));
    } else if fault == Some(&Fault::Fencing) {
        Fault::Fencing.strike(rng, run, host);
    }
}

pub fn options() -> UpkeepOptions {
    UpkeepOptions::new().rate(u64::MAX)
}

async fn tend(run: &Run, client: &AsyncClient, rng: &mut Rng) {
    let Some(upkeep) = &run.scenario.upkeep else { return };
    let last = run.scenario.servers - 1;
    let is_listed = !run.scenario.late_server;
    let done = match pick(rng, &upkeep.chores) {
        Chore::Compact => client.compact(options()).await.map(drop),
        Chore::Rebalance => client.rebalance(options()).await.map(drop),
        Chore::Drain if last > 0 && is_listed => {
            run.is_draining.store(true, Relaxed);
            drain(run, client).await
        }
        Chore::Sweep | Chore::Drain => {
            client.sweep(options().dry_run(rng.u8(..16) == 0)).await.map(drop)
        }
    };
    match done {
        // Two sweeps of different kinds wait for each other.
        Err(Error::Refused { kind: Refusal::Busy, .. })
            if run
                .scenario
                .faults
                .iter()
                .any(|it| matches!(it, Fault::OwnSweep | Fault::Blackout)) => {}
        // No client may yet have found the node between two changes of its copies.
        Err(Error::InvalidArgument { reason, .. })
            if run.scenario.replication.is_some() && reason.contains("has no node") => {}
        done => _ = run.judge(Call::Loads, done),
    }
}

/// Drains the last node, and stops its server.
pub async fn drain(run: &Run, client: &AsyncClient) -> Result<(), Error> {
    let last = run.scenario.servers - 1;
    client.drain(last, options()).await?;
    run.cluster.servers.get(usize::from(last)).inspect(|server| server.stop_for_good());
    Ok(())
}
