//! One seed's run: clients come, work, suffer and go, and then the cluster is audited.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::time::Duration;

use farleaf::{AsyncClient, Error, Refusal, TreeOptions};
use farleaf_fabric::BoxFuture;
use farleaf_fabric::sim::{Mishap, Pace, Process, Simulation};
use fastrand::Rng;
use futures_util::future::{Either, OptionFuture, join, join_all, select};
use parking_lot::Mutex;

use crate::departure::{self, Departure};
use crate::faults::{Call, LONGEST_FAULT};
use crate::group::Groups;
use crate::host::{Ambush, SimCluster, SimHost};
use crate::journal::Journal;
use crate::keys::{draw_keys, draw_value};
use crate::scenario::{PATIENCE, Scenario, THEMES};
use crate::server::Server;
use crate::worker::Worker;
use crate::{audit, cells, janitor, trees};

/// The tree that most of the work goes to.
pub const MAIN_TREE: &str = "main";
/// About a hundred times what a run takes.
const MAX_STEPS: u64 = 1_000_000;

pub struct Run {
    pub scenario: Scenario,
    pub cluster: Arc<SimCluster>,
    pub keys: Vec<Vec<u8>>,
    pub main: Journal,
    /// Has a key for each tree's name.
    pub catalog: Journal,
    pub cells: cells::Log,
    /// Runs what no fault may stop.
    pub fate: Process,
    actions_begun: AtomicU32,
    serial: AtomicU32,
    pub hosts: Mutex<Vec<Arc<SimHost>>>,
    swept: AtomicBool,
    /// Whether a drain has been begun.
    pub is_draining: AtomicBool,
    /// Completes when the client that was sent to sweep has gone.
    collector: Mutex<Option<BoxFuture<()>>>,
}

/// Plays one seed, and panics if anything is wrong. Gives a hash of all that happened.
pub fn play(seed: u64, with_faults: bool, verbose: bool) -> u64 {
    farleaf::sim::isolate_run();
    let mut rng = Rng::with_seed(seed << 1 | u64::from(with_faults));
    let mut scenario = Scenario::draw(&mut rng, seed % THEMES, with_faults);
    if janitor::has_upkeep(seed) {
        scenario.add_upkeep(&mut rng, seed % THEMES == janitor::UPKEEP_THEME);
    }
    if verbose {
        println!("{scenario:#?}");
    }
    let simulation = Simulation::new(rng.u64(..), Pace::Chaos(scenario.chaos));
    let sim = simulation.handle();
    let Scenario { sizes, geometry, reach, .. } = scenario;
    let start =
        |node| Server::start(&sim, node, sizes.pool_bytes(), geometry, reach[usize::from(node)]);
    let cluster = match &scenario.replication {
        None => SimCluster::new(sim.clone(), (0..scenario.servers).map(start).collect()),
        Some(settings) => {
            let pool = (sizes.pool_bytes(), geometry);
            SimCluster::replicated(
                sim.clone(),
                Groups::start(&sim, scenario.servers, pool, settings),
            )
        }
    };
    let run = Arc::new(Run {
        cluster,
        keys: draw_keys(&mut rng, scenario.key_style, scenario.key_count),
        main: Journal::default(),
        catalog: Journal::default(),
        cells: cells::Log::default(),
        fate: sim.process(),
        actions_begun: 0.into(),
        serial: 0.into(),
        hosts: Mutex::default(),
        swept: false.into(),
        is_draining: false.into(),
        collector: Mutex::default(),
        scenario,
    });
    let ended =
        simulation.run(MAX_STEPS * if run.cluster.groups.is_some() { 5 } else { 1 }, async {
            run.prepare(&mut rng).await;
            let clients =
                join_all((0..run.scenario.clients).map(|_| run.keep_a_client(rng.fork())));
            let janitors = 0..run.scenario.upkeep.as_ref().map_or(0, |upkeep| upkeep.janitors);
            join(clients, join_all(janitors.map(|_| janitor::keep_a_janitor(&run, rng.fork()))))
                .await;
            run.calm_down().await;
            let collector = run.collector.lock().take();
            OptionFuture::from(collector).await;
            audit::audit(&run, &mut rng).await;
        });
    // Writes still in flight enter the history as their tasks are dropped.
    drop(simulation);
    ended.unwrap_or_else(|stuck| panic!("{stuck}, at {:?}", sim.now()));

    if verbose {
        println!("it took {:?} of virtual time", sim.now());
    }
    let mut hasher = DefaultHasher::new();
    sim.trace().hash(&mut hasher);
    for (name, journal) in [("tree", &run.main), ("catalog", &run.catalog)] {
        let history = journal.take_history();
        history.hash(&mut hasher);
        history.check().unwrap_or_else(|violation| panic!("in the {name}, {violation}"));
    }
    run.cells.check().unwrap_or_else(|violation| panic!("{violation}")).hash(&mut hasher);
    hasher.finish()
}

impl Run {
    pub fn options(&self) -> TreeOptions {
        TreeOptions::new().slot_bytes(self.scenario.slot_bytes)
    }

    /// A number that this run has not used.
    pub fn serial(&self) -> u16 {
        self.serial.fetch_add(1, Relaxed) as u16
    }

    pub fn fresh_value(&self, rng: &mut Rng) -> Vec<u8> {
        draw_value(rng, self.serial(), self.scenario.long_value_percent)
    }

    /// How many actions came before this one, unless the run has had them all.
    pub fn next_action(&self) -> Option<u32> {
        let number = self.actions_begun.fetch_add(1, Relaxed);
        if number == self.scenario.actions / 2 {
            self.cluster.listed.store(self.cluster.servers.len(), Relaxed);
        }
        (number < self.scenario.actions).then_some(number)
    }

    pub fn has_actions_left(&self) -> bool {
        self.actions_begun.load(Relaxed) < self.scenario.actions
    }

    /// Whether no more faults may start.
    pub fn is_calm(&self) -> bool {
        self.cluster.ambush.lock().is_none()
    }

    /// Fails the run on an error that no fault excuses.
    #[track_caller]
    pub fn judge<T>(&self, call: Call, result: Result<T, Error>) -> Option<T> {
        let is_excused = |error: &Error| {
            self.scenario.departures && departure::excuses(error, !self.is_tidy())
                || self.scenario.faults.iter().any(|fault| fault.excuses(error, call))
        };
        match result {
            Err(error) if !is_excused(&error) => panic!("no fault excuses {error:?}"),
            result => result.ok(),
        }
    }

    /// Whether the run has no fault that may leave a lock or a block behind.
    pub fn is_tidy(&self) -> bool {
        !self.scenario.faults.iter().any(|fault| fault.ends_sessions())
    }

    /// True once only: a run has at most one sweep before its audit.
    pub fn is_first_sweep(&self) -> bool {
        !self.swept.swap(true, Relaxed)
    }

    /// Starts a client that does nothing but sweep.
    pub fn send_collector(self: &Arc<Self>, delay: Duration) {
        let (run, host) = (self.clone(), self.cluster.host());
        let gone = host.clone().task(async move {
            run.cluster.sim.sleep(delay).await;
            let connected = farleaf::sim::connect(host, run.scenario.sizes.tuning()).await;
            if let Some(client) = run.judge(Call::Allocates, connected) {
                run.sweep(&client).await;
                client.close().await;
            }
        });
        *self.collector.lock() = Some(Box::pin(gone));
    }

    pub async fn sweep(&self, client: &AsyncClient) {
        match client.gc().await {
            Ok(report) => assert!(report.blocks_freed == 0 || !self.is_tidy(), "blocks were lost"),
            Err(Error::Refused { kind: Refusal::Busy, .. }) => {}
            Err(error) => drop(self.judge::<()>(Call::Loads, Err(error))),
        }
    }

    pub async fn maintain(&self, client: &AsyncClient, rng: &mut Rng) {
        let Some(groups) = &self.cluster.groups else { return };
        let done = groups.maintain(client, rng).await;
        // A fault may take the mirror away first, and a drain the whole node.
        let is_gone = matches!(
            done,
            Err(Error::InvalidArgument { .. } | Error::Refused { kind: Refusal::NoMirror, .. })
        ) && self.is_draining.load(Relaxed);
        if !is_gone && self.scenario.faults == [crate::faults::Fault::Maintenance] {
            self.judge(Call::Reads, done);
        }
    }

    async fn prepare(&self, rng: &mut Rng) {
        let Scenario { late_server, servers, preloaded, triggers, ref faults, .. } = self.scenario;
        if late_server && servers > 1 {
            self.cluster.listed.store(usize::from(servers) - 1, Relaxed);
        }
        if let (Some(groups), Some(settings)) = (&self.cluster.groups, &self.scenario.replication)
            && (preloaded || !settings.starts_early)
        {
            groups.await_protection().await;
        }
        if preloaded {
            let client = audit::connect(self).await;
            trees::preload(self, &client, rng).await;
            client.close().await;
        }
        if let Some(prologue) = self.scenario.upkeep.as_ref().and_then(|upkeep| upkeep.prologue) {
            prologue.play(self, rng).await;
        }
        let stalls = [20, 100, 400].map(|micros| Mishap::Stall(Duration::from_micros(micros)));
        let mut mishaps: Vec<_> = faults.iter().filter_map(|fault| fault.mishap()).collect();
        mishaps.extend(stalls);
        let mischief = self.scenario.upkeep.as_ref().map(|it| it.mischief).unwrap_or_default();
        self.cluster.servers.iter().for_each(|server| server.set_mischief(mischief));
        *self.cluster.ambush.lock() = Some(Ambush { triggers, mishaps });
    }

    /// Starts a client, and another in its place whenever it dies or leaves early.
    async fn keep_a_client(self: &Arc<Self>, mut rng: Rng) {
        while self.actions_begun.load(Relaxed) < self.scenario.actions {
            let host = self.cluster.host();
            self.hosts.lock().push(host.clone());
            let number = self.hosts.lock().len() as u32;
            host.task(self.clone().live(number, host.clone(), rng.fork())).await;
            // A process that exits takes its background tasks with it.
            host.process.kill();
        }
    }

    async fn live(self: Arc<Self>, number: u32, host: Arc<SimHost>, mut rng: Rng) {
        let tuning = self.scenario.draw_tuning(&mut rng);
        if let Some(mix) = self.scenario.mix {
            *host.clock_lead.lock() = mix.skew * rng.u32(..=2) / 2;
        }
        let connected = farleaf::sim::connect(host.clone(), tuning).await;
        let Some(client) = self.judge(Call::Allocates, connected) else {
            return self.sit_out().await;
        };
        let stay = if self.scenario.departures { rng.u32(10..300) } else { self.scenario.actions };
        let departure = Arc::new(Departure::at(self.actions_begun.load(Relaxed) + stay));
        let mut start_worker = |_| {
            let worker = Worker::start(&self, number, &host, &client, rng.fork());
            host.task(worker.work(departure.clone()))
        };
        let tasks: Vec<_> = (0..self.scenario.tasks_per_client).map(&mut start_worker).collect();
        if let Either::Right(((), tasks)) = select(join_all(tasks), pin!(departure.due())).await {
            departure.close(&self.cluster.sim, &client).await;
            // Its process may exit as soon as the client is closed.
            OptionFuture::from(rng.bool().then_some(tasks)).await;
            return;
        }

        if tuning.timeout == PATIENCE {
            self.calm_down().await;
            self.prove_usable(&client, number, &mut rng).await;
        }
        client.close().await;
    }

    /// Uses up an action, so that a client that cannot start does not hold the run up for ever.
    pub async fn sit_out(&self) {
        self.next_action();
        self.cluster.sim.sleep(Duration::from_micros(100)).await;
    }

    /// A client that lived through the faults works once they are over, with no error.
    async fn prove_usable(&self, client: &AsyncClient, number: u32, rng: &mut Rng) {
        let tree = trees::open_main(self, client, number).await.expect("opening after the faults");
        let tree = self.main.witness(&tree, number);
        let key = &self.keys[rng.usize(..self.keys.len())];
        tree.put(key, &self.fresh_value(rng)).await.expect("a put after the faults");
        tree.get(key).await.expect("a get after the faults");
    }

    /// Starts no more faults, and waits for the last to end.
    async fn calm_down(&self) {
        *self.cluster.ambush.lock() = None;
        self.cluster.servers.iter().for_each(|server| server.set_mischief(Default::default()));
        self.hosts.lock().iter().for_each(|host| host.process.set_fuse(None));
        if let Some(groups) = &self.cluster.groups {
            // Their servers tick all the while, and no fault of a client there lasts longer.
            self.cluster.sim.sleep(LONGEST_FAULT / 8).await;
            groups.await_calm().await;
        } else if !self.scenario.faults.is_empty() {
            self.cluster.sim.sleep(LONGEST_FAULT).await;
        }
    }
}
