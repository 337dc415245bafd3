//! All that a seed settles before its run begins.
//!
//! Each setting is drawn from a few far-apart values, and most features are left out of most runs:
//! a rare interleaving is likelier in a run that does little else.

use std::time::Duration;

use farleaf::sim::{TreeFormat, Tuning};
use farleaf_common::probe::Mark;
use farleaf_fabric::sim::Chaos;
use fastrand::Rng;
use memory_server::pool::Geometry;

use crate::cells::Mix;
use crate::faults::Fault;
use crate::group::{Blow, Replication, TICK};
use crate::janitor::{UPKEEP_ONE_IN, UPKEEP_THEME, Upkeep};
use crate::keys::KeyStyle;
use crate::server::{MAPPED, QUEUED, Reach};

/// Far longer than any stall, so that only a hang reaches it.
pub const PATIENCE: Duration = Duration::from_secs(5);

/// A seed's remainder by this is its theme: what, if anything, its run dwells on.
pub const THEMES: u64 = 32;
/// The theme that has the shipped sizes.
pub const SHIPPED_THEME: u64 = 14;
/// The themes from this one to the next constant have transactions and expiry.
const FIRST_CELLS_THEME: u64 = 22;
/// The themes from this one on have replicated nodes.
const FIRST_REPLICATED_THEME: u64 = 26;

/// Which seeds a campaign plays.
#[derive(Clone, Copy, Debug, clap::ValueEnum)]
pub enum Subject {
    /// Every seed.
    All,
    /// Those whose nodes are replicated.
    Replication,
    /// Those that have transactions and expiry.
    Transactions,
    /// Those that have sweeps and moves.
    Upkeep,
}

impl Subject {
    /// One of its seeds, by its place among them.
    pub fn seed(self, place: u64) -> u64 {
        let (first, end) = match self {
            Self::All => (0, THEMES),
            Self::Replication => (FIRST_REPLICATED_THEME, THEMES),
            Self::Transactions => (FIRST_CELLS_THEME, FIRST_REPLICATED_THEME),
            Self::Upkeep if place.is_multiple_of(2) => return place / 2 * THEMES + UPKEEP_THEME,
            Self::Upkeep => {
                return ((place / 2 / THEMES + 1) * UPKEEP_ONE_IN - 1) * THEMES
                    + place / 2 % THEMES;
            }
        };
        place / (end - first) * THEMES + first + place % (end - first)
    }

    /// Whether some of its seeds must take this rare path.
    pub fn requires(self, mark: Mark) -> bool {
        match self {
            Self::All => true,
            Self::Replication => mark >= Mark::MirrorPromoted,
            Self::Transactions => (Mark::IntentsPlaced..=Mark::AdditionsCombined).contains(&mark),
            Self::Upkeep => (Mark::LeakReaped..=Mark::NodeRetired).contains(&mark),
        }
    }
}

/// What a worker can do.
#[derive(Clone, Copy, Debug)]
pub enum Action {
    Get,
    /// A put or a delete, as the phase has it.
    Write,
    Swap,
    GetMany,
    PutMany,
    /// Puts or deletes a long stretch of adjacent keys in one call.
    WriteStretch,
    Scan,
    /// Counts or checks the main tree.
    Survey,
    /// Creates, loads, replaces, uses or drops one of the other trees.
    Manage,
    /// Opens, drops or looks for one tree that is never used.
    OpenOrDrop,
    /// Writes to one of the other trees, through a handle that it keeps until that fails.
    Linger,
    /// Opens the main tree afresh.
    Reopen,
    /// Uses the [cells](crate::cells).
    Cells,
}

/// How large the nodes are, and with them all else.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sizes {
    /// A few entries to a node, with settings that vary from client to client.
    Tiny,
    /// The nodes, pool geometry and tuning that users get.
    Shipped,
}

impl Sizes {
    pub fn pool_bytes(self) -> u64 {
        match self {
            Self::Tiny => 768 << 10,
            Self::Shipped => 32 << 20,
        }
    }

    /// The settings of a patient client.
    pub fn tuning(self) -> Tuning {
        Tuning { tiny: self == Self::Tiny, timeout: PATIENCE, tends: false, ..Tuning::default() }
    }
}

#[derive(Debug)]
pub struct Scenario {
    pub chaos: Chaos,
    pub sizes: Sizes,
    pub servers: u16,
    /// How each of them is replicated, if they are.
    pub replication: Option<Replication>,
    /// For each server that there may be.
    pub reach: [Reach; 3],
    /// Whether the last server is first listed half-way through.
    pub late_server: bool,
    pub geometry: Geometry,
    pub clients: usize,
    pub tasks_per_client: usize,
    pub key_style: KeyStyle,
    pub key_count: usize,
    /// The format of the main tree and the others. Only format 1 heeds `slot_bytes`.
    pub tree_format: TreeFormat,
    pub slot_bytes: usize,
    pub long_value_percent: u8,
    /// Whether the main tree starts as a bulk load.
    pub preloaded: bool,
    /// Whether another client asks for a sweep part-way, which must wait until all have left.
    pub collector: bool,
    /// The sweeps and moves that run beside the workers.
    pub upkeep: Option<Upkeep>,
    /// Whether clients are closed while their tasks work, and others take their places.
    pub departures: bool,
    /// Whether every client frees and leases one block at a time.
    pub reuses_at_once: bool,
    /// What is done with the cells, if anything.
    pub mix: Option<Mix>,
    pub actions: u32,
    pub weights: Vec<(Action, u32)>,
    /// How many actions a phase of growing or shrinking lasts.
    pub phase_actions: u32,
    /// How often a write goes against its phase.
    pub contrary_percent: u8,
    /// How far from the moving focus a key may be.
    pub spread: usize,
    /// How often a future is dropped before it completes.
    pub cancel_percent: u8,
    /// A client that takes one of these rare paths may be stalled, or hit by a fault, just after.
    pub triggers: [Mark; 3],
    pub faults: Vec<Fault>,
    /// The chance, out of 1000, of a fault before each action.
    pub fault_per_mille: u32,
}

pub fn pick<T: Copy>(rng: &mut Rng, values: &[T]) -> T {
    values[rng.usize(..values.len())]
}

impl Scenario {
    pub fn draw(rng: &mut Rng, theme: u64, with_faults: bool) -> Self {
        let mut scenario = Self::draw_freely(rng, with_faults);
        match theme {
            0..4 => scenario.crowd_one_leaf(rng),
            4 => scenario.share_reads(rng),
            5 | 6 => scenario.race_merges(rng),
            7 => scenario.clear_stretches(rng),
            8 if with_faults => scenario.leave_merges_behind(rng),
            9 | 10 => scenario.churn_nodes(rng),
            11 | 12 => scenario.hammer_one_key(rng),
            13 => scenario.watch_slow_batches(rng),
            SHIPPED_THEME => scenario.use_shipped_sizes(rng),
            15 if with_faults => scenario.interrupt_loads(rng),
            16 if with_faults => scenario.fence_lock_holders(rng),
            17 if with_faults => scenario.race_creations(rng),
            18 if with_faults => scenario.outlive_sessions(rng),
            19 | 20 => scenario.reuse_records(rng),
            FIRST_CELLS_THEME..FIRST_REPLICATED_THEME => {
                scenario.use_cells(rng, theme - FIRST_CELLS_THEME)
            }
            FIRST_REPLICATED_THEME.. => scenario.replicate(rng, theme - FIRST_REPLICATED_THEME),
            _ => {}
        }
        scenario
    }

    /// Transactions and expiry, in one of four `flavours`.
    fn use_cells(&mut self, rng: &mut Rng, flavour: u64) {
        if flavour == 3 {
            let copies = rng.u64(..2);
            self.replicate(rng, copies);
        }
        self.mix = Some(Mix {
            cells: pick(rng, &[2, 2, 3, 7]),
            transaction_percent: pick(rng, &[10, 30, 60]),
            reading_percent: if flavour == 1 { 95 } else { pick(rng, &[30, 70]) },
            expiring_percent: if flavour == 2 {
                pick(rng, &[50, 90])
            } else {
                pick(rng, &[0, 0, 20])
            },
            skew: Duration::from_millis(pick(rng, &[0, 10, 100, 100])),
        });
        (self.clients, self.tasks_per_client) = pick(rng, &[(2, 3), (3, 1), (3, 2), (5, 1)]);
        (self.weights, self.actions) = (vec![(Action::Cells, 1)], 200);
        (self.tree_format, self.key_count) = (TreeFormat::Mixed, 4);
        self.cancel_percent = self.cancel_percent.min(5);
        self.triggers[0] =
            pick(rng, &[Mark::ReadThroughIntent, Mark::IntentsPlaced, Mark::IntentsPlaced]);
        if flavour == 1 && !self.faults.is_empty() && rng.bool() {
            self.leave_commits_in_doubt(rng);
        }
    }

    /// Commits whose links break, and whose last WRITE may land after their client has asked about them.
    fn leave_commits_in_doubt(&mut self, rng: &mut Rng) {
        (self.faults, self.triggers) = (vec![Fault::BrokenBatch; 8], [Mark::IntentsPlaced; 3]);
        (self.servers, self.reach, self.geometry.lock_count) = (1, [QUEUED; 3], 1);
        (self.chaos.stall, self.chaos.longest_stall_ns) = (0, pick(rng, &[60_000, 120_000]));
        self.fault_per_mille = 5;
    }

    /// Replicated nodes, in one of six `flavours`. Without faults they still have planned changes.
    fn replicate(&mut self, rng: &mut Rng, flavour: u64) {
        let with_faults = !self.faults.is_empty();
        let copies = if flavour.is_multiple_of(2) { 2 } else { 3 };
        let mut replication = Replication::draw(rng, copies, with_faults);
        let others = [
            Fault::Death,
            Fault::BrokenBatch,
            Fault::Fencing,
            Fault::Impatience,
            Fault::Maintenance,
        ];
        let mut faults = Vec::from_iter(others.into_iter().filter(|_| rng.u8(..3) == 0));
        let mut fault_per_mille = pick(rng, &[10, 30]);
        self.servers = pick(rng, &[1, 1, 2]);
        match flavour {
            // Nodes are rewritten, freed and lent again while their writers die.
            2 | 3 => {
                self.churn_nodes(rng);
                self.geometry.lock_count = pick(rng, &[1, 2, 64]);
                self.long_value_percent = pick(rng, &[0, 50]);
                faults = vec![Fault::BrokenBatch; pick(rng, &[1, 4])];
                fault_per_mille = pick(rng, &[40, 100]);
                self.weights.push((Action::Survey, 12));
                match rng.u8(..3) {
                    0 => replication.blows = vec![Blow::DeathInCall],
                    1 if copies == 3 => {
                        (replication.blows, replication.servers) = (vec![Blow::DeathInCall], 4)
                    }
                    // No server fails, so no new copy hides what a repair has done.
                    1 => {
                        replication.blows.clear();
                        faults.extend([Fault::Fencing, Fault::Death]);
                    }
                    _ => {}
                }
            }
            // A few keys are read through a primary that has been deposed.
            4 => {
                (self.key_count, self.spread, self.clients, self.tasks_per_client) = (2, 2, 4, 1);
                self.weights = vec![(Action::Write, 100), (Action::Get, 30)];
                replication.blows =
                    vec![pick(rng, &[Blow::Island, Blow::Island, Blow::Relapse, Blow::LateView])];
                replication.has_readers = true;
                replication.timing.lease = TICK * pick(rng, &[8, 16, 50]);
                (self.servers, self.actions, fault_per_mille) = (1, 900, 4);
                (self.departures, self.cancel_percent) = (false, 0);
                faults.clear();
            }
            _ => {}
        }
        faults.extend(replication.blows.iter().take(1).flat_map(|_| [Fault::Havoc; 2]));
        self.faults = if with_faults { faults } else { vec![Fault::Maintenance] };
        (self.replication, self.fault_per_mille) = (Some(replication), fault_per_mille);
        (self.late_server, self.collector) = (false, false);
        // Longer stalls would be taken for deaths so often that no copy was ever finished.
        self.chaos.longest_stall_ns = pick(rng, &[30_000, 100_000]);
    }

    /// A tree of the shipped sizes that shrinks until its leaves merge and grows until they split.
    /// Now and then its keys are so long that its inner nodes do too.
    fn use_shipped_sizes(&mut self, rng: &mut Rng) {
        self.sizes = Sizes::Shipped;
        self.geometry = Geometry::for_pool(self.sizes.pool_bytes());
        (self.key_style, self.slot_bytes, self.key_count) = match rng.u8(..8) {
            0 => (KeyStyle::Longest, 80, 200),
            1 | 2 => (self.key_style, pick(rng, &[16, 32, 128]), 90),
            _ => (KeyStyle::Word, 16, 90),
        };
        let others = self.weights.iter_mut().filter(|(action, _)| !matches!(action, Action::Write));
        others.for_each(|(_, weight)| *weight = weight.div_ceil(3));
        (self.spread, self.contrary_percent) = (pick(rng, &[1, 2, 4]), pick(rng, &[0, 5]));
        self.phase_actions = 4 * self.key_count as u32;
        (self.actions, self.preloaded) = (2 * self.phase_actions, rng.bool());
    }

    /// Clients that still map a pool, and hold its locks, when their server gives up on them.
    fn outlive_sessions(&mut self, rng: &mut Rng) {
        self.faults = vec![pick(rng, &[Fault::Fencing, Fault::Restart])];
        (self.servers, self.reach, self.fault_per_mille) = (1, [MAPPED; 3], 60);
        (self.clients, self.tasks_per_client) = (3, 2);
    }

    /// So few keys that one leaf spills, splits and merges back, under scans that stall between
    /// its two buckets.
    fn crowd_one_leaf(&mut self, rng: &mut Rng) {
        // Where the second bucket starts, in a leaf with slots and in a packed one.
        let (seam, long_value_percent) = pick(rng, &[(18, 0), (18, 0), (24, 20)]);
        if long_value_percent > 0 {
            self.tree_format = TreeFormat::Mixed;
        }
        self.key_count = pick(rng, &[4, 5, 5]);
        (self.spread, self.phase_actions) = (self.key_count, pick(rng, &[10, 20]));
        (self.key_style, self.slot_bytes, self.long_value_percent) =
            (KeyStyle::Short, 16, long_value_percent);
        (self.clients, self.tasks_per_client) = (pick(rng, &[3, 6]), 1);
        (self.contrary_percent, self.actions) = (pick(rng, &[10, 40]), 700);
        self.weights = vec![(Action::Write, 100), (Action::Scan, 60), (Action::Get, 20)];
        self.chaos = Chaos {
            tear: 1024,
            seam,
            stall: 0,
            stall_within: 0,
            stall_within_reads: pick(rng, &[200, 500]),
            longest_stall_ns: pick(rng, &[200_000, 800_000]),
            ..self.chaos
        };
    }

    /// Long values of a few hot keys, whose blocks are written again while readers are in them.
    fn reuse_records(&mut self, rng: &mut Rng) {
        (self.tree_format, self.long_value_percent) = (TreeFormat::Mixed, pick(rng, &[90, 100]));
        (self.key_count, self.spread, self.contrary_percent) = (pick(rng, &[1, 2, 3]), 3, 5);
        (self.clients, self.tasks_per_client) = pick(rng, &[(2, 1), (2, 3), (4, 1)]);
        (self.preloaded, self.phase_actions, self.servers) = (false, self.actions, 1);
        self.weights = vec![(Action::Write, 100), (Action::Get, 150), (Action::Scan, 10)];
        (self.chaos.stall, self.chaos.longest_stall_ns) = (60, pick(rng, &[20_000, 200_000]));
        (self.chaos.tear, self.chaos.stall_within_reads) = (1024, pick(rng, &[0, 300]));
    }

    /// Splits and merges side by side, many of which are held up or cut short.
    pub fn race_merges(&mut self, rng: &mut Rng) {
        if !self.faults.is_empty() {
            self.faults = vec![Fault::BrokenBatch, pick(rng, &[Fault::BrokenBatch, Fault::Death])];
            self.fault_per_mille = 150;
        }
        self.geometry.lock_count = 64;
        (self.clients, self.tasks_per_client) = pick(rng, &[(2, 5), (3, 3), (4, 1)]);
        self.key_count = pick(rng, &[7, 10, 20]);
        self.phase_actions = self.key_count as u32 * pick(rng, &[2, 3]);
        (self.spread, self.contrary_percent) = (pick(rng, &[2, self.key_count]), 0);
        self.weights = vec![(Action::Write, 100), (Action::Get, 15)];
        self.triggers = [Mark::FrozenSeen, Mark::LeafMerged, Mark::BuriedByHelper];
    }

    /// Calls that each empty many leaves and merge them side by side, among other clients' writes.
    fn clear_stretches(&mut self, rng: &mut Rng) {
        self.race_merges(rng);
        (self.clients, self.tasks_per_client) = pick(rng, &[(1, 1), (2, 1), (2, 2), (3, 1)]);
        (self.key_count, self.actions, self.phase_actions) = (pick(rng, &[50, 90]), 80, 20);
        self.weights.push((Action::WriteStretch, 20));
        self.triggers[2] = Mark::MergedInLanes;
    }

    /// Merges that are cut short and then left alone, until their left node has split again.
    fn leave_merges_behind(&mut self, rng: &mut Rng) {
        self.race_merges(rng);
        (self.clients, self.tasks_per_client, self.departures) = (2, 1, false);
        (self.key_count, self.spread, self.contrary_percent) = (pick(rng, &[8, 12]), 1, 20);
        (self.phase_actions, self.actions) = (2 * self.key_count as u32, 500);
        (self.servers, self.fault_per_mille, self.long_value_percent) = (1, 400, 0);
        self.weights = vec![(Action::Write, 100), (Action::Get, 30)];
    }

    /// Splits and bulk loads that take the blocks which merges have only just freed.
    pub fn churn_nodes(&mut self, rng: &mut Rng) {
        self.race_merges(rng);
        (self.servers, self.reuses_at_once, self.departures) = (1, true, false);
        self.geometry.lock_count = pick(rng, &[1, 64, 64, 64]);
        (self.contrary_percent, self.actions) = (10, 250);
        self.weights = vec![(Action::Write, 100), (Action::Get, 15), (Action::Manage, 40)];
        (self.chaos.stall, self.chaos.longest_stall_ns) = (pick(rng, &[20, 60]), 2_000_000);
    }

    /// Many tasks of each client reading the same bucket.
    fn share_reads(&mut self, rng: &mut Rng) {
        (self.key_count, self.spread, self.contrary_percent) = (2, 2, 25);
        (self.clients, self.tasks_per_client, self.long_value_percent) = (2, 8, 0);
        self.weights = vec![(Action::Write, 100), (Action::Get, pick(rng, &[300, 800]))];
        (self.chaos.stall, self.chaos.instant, self.reach) = (60, 0, [QUEUED; 3]);
    }

    /// Puts of one key from all sides, which absorb each other, among swaps and dropped futures.
    fn hammer_one_key(&mut self, rng: &mut Rng) {
        (self.key_count, self.spread, self.contrary_percent) = (pick(rng, &[1, 1, 2]), 2, 0);
        (self.key_style, self.long_value_percent) = (KeyStyle::Short, 0);
        (self.clients, self.tasks_per_client) = pick(rng, &[(2, 2), (3, 2), (3, 3), (5, 1)]);
        self.reach[0] = pick(rng, &[QUEUED, QUEUED, self.reach[0]]);
        (self.preloaded, self.phase_actions) = (false, self.actions);
        self.cancel_percent = pick(rng, &[0, 50]);
        let swaps = pick(rng, &[0, 0, 3, 600]);
        self.weights = vec![(Action::Write, 100), (Action::Get, 100), (Action::Swap, swaps)];
        (self.chaos.stall, self.chaos.longest_stall_ns) = (pick(rng, &[60, 200]), 20_000);
        (self.chaos.stall_within, self.chaos.instant) = (pick(rng, &[0, 300]), 0);
    }

    /// Batches of dropped puts that land so slowly that another client sees each step.
    fn watch_slow_batches(&mut self, rng: &mut Rng) {
        self.hammer_one_key(rng);
        (self.key_count, self.clients, self.tasks_per_client) = (1, 2, pick(rng, &[2, 3]));
        (self.reach, self.cancel_percent, self.departures) = ([QUEUED; 3], 50, false);
        self.weights = vec![(Action::Write, 100), (Action::Get, 100)];
        (self.chaos.tear, self.chaos.shred, self.chaos.stall) = (1024, 0, 0);
        (self.chaos.stall_within, self.chaos.stall_within_reads) = (pick(rng, &[500, 1024]), 0);
        self.chaos.longest_stall_ns = pick(rng, &[10_000, 20_000]);
    }

    /// Clients that lose a lock on one server while they read records from another.
    fn fence_lock_holders(&mut self, rng: &mut Rng) {
        (self.faults, self.fault_per_mille) = (vec![Fault::Fencing], 200);
        (self.servers, self.late_server, self.clients) = (3, false, 4);
        (self.key_count, self.spread, self.phase_actions) = (12, 1, pick(rng, &[24, 40]));
        (self.tasks_per_client, self.departures, self.geometry.lock_count) = (2, false, 64);
        (self.key_style, self.long_value_percent) = (KeyStyle::Long, 90);
        (self.reach, self.reuses_at_once) = ([QUEUED; 3], true);
        self.weights = vec![(Action::Write, 100), (Action::Swap, 100), (Action::Get, 10)];
        (self.chaos.stall, self.chaos.longest_stall_ns) = (60, 2_000_000);
    }

    /// Trees that are opened and dropped, while batches fail and their clients are held up.
    fn race_creations(&mut self, rng: &mut Rng) {
        (self.faults, self.fault_per_mille) = (vec![Fault::BrokenBatch], pick(rng, &[300, 700]));
        (self.servers, self.late_server, self.collector) = (1, false, false);
        (self.clients, self.tasks_per_client, self.cancel_percent) = (2, 1, 0);
        (self.weights, self.actions) = (vec![(Action::OpenOrDrop, 100)], 200);
        (self.chaos.stall, self.chaos.longest_stall_ns) = (20, 200_000);
        self.triggers = [Mark::OutcomeUnknown; 3];
    }

    /// Sweeps that come while trees are being built.
    fn interrupt_loads(&mut self, rng: &mut Rng) {
        self.faults = vec![Fault::Blackout, pick(rng, &[Fault::Fencing, Fault::Restart])];
        (self.collector, self.actions, self.reach) = (false, 80, [QUEUED; 3]);
        self.fault_per_mille = 60;
        self.weights = vec![(Action::Write, 100), (Action::Manage, 200)];
    }

    fn draw_freely(rng: &mut Rng, with_faults: bool) -> Self {
        let key_count = pick(rng, &[4, 6, 8, 12, 12, 20, 20, 36, 36, 70]);
        let weights = [
            (Action::Get, &[5, 30, 80][..]),
            (Action::Write, &[100]),
            (Action::Swap, &[0, 0, 10, 50]),
            (Action::GetMany, &[0, 0, 5]),
            (Action::PutMany, &[0, 0, 3]),
            (Action::Scan, &[0, 3, 15]),
            (Action::Survey, &[0, 0, 0, 2]),
            (Action::Manage, &[0, 0, 0, 0, 0, 15]),
            (Action::Reopen, &[0, 0, 0, 2]),
        ];
        let mut faults = Vec::new();
        while with_faults && faults.is_empty() {
            faults.extend(Fault::ALL.into_iter().filter(|_| rng.u8(..3) == 0));
        }
        Self {
            chaos: Chaos { relaxed: rng.u8(..3) == 0, ..Chaos::draw(rng) },
            sizes: Sizes::Tiny,
            servers: pick(rng, &[1, 1, 2, 2, 3]),
            replication: None,
            reach: match rng.u8(..4) {
                0 => [MAPPED; 3],
                1 => std::array::from_fn(|_| pick(rng, &[QUEUED, MAPPED, Reach::Either])),
                _ => [QUEUED; 3],
            },
            late_server: rng.u8(..8) == 0,
            geometry: Geometry {
                page_bytes: pick(rng, &[256, 1024]),
                lock_count: pick(rng, &[1, 2, 4, 16, 64]),
                log_slots: pick(rng, &[1, 2]),
                max_sessions: 12,
            },
            clients: pick(rng, &[1, 2, 2, 3, 3, 4, 6]),
            tasks_per_client: pick(rng, &[1, 1, 2, 3, 4]),
            key_style: pick(
                rng,
                &[
                    KeyStyle::Short,
                    KeyStyle::Short,
                    KeyStyle::Long,
                    KeyStyle::Awkward,
                    KeyStyle::Mixed,
                ],
            ),
            key_count,
            tree_format: if rng.u8(..4) == 0 { TreeFormat::Slotted } else { TreeFormat::Mixed },
            slot_bytes: pick(rng, &[16, 16, 16, 32, 80]),
            long_value_percent: pick(rng, &[0, 0, 20, 90]),
            preloaded: rng.u8(..4) == 0,
            collector: rng.u8(..8) == 0,
            departures: rng.u8(..8) == 0,
            mix: None,
            upkeep: None,
            reuses_at_once: false,
            actions: 240 + 3 * key_count as u32,
            weights: weights.map(|(action, weights)| (action, pick(rng, weights))).into(),
            phase_actions: key_count as u32 * pick(rng, &[2, 3, 5]),
            contrary_percent: pick(rng, &[0, 5, 25]),
            spread: pick(rng, &[1, 2, 4, key_count]),
            cancel_percent: pick(rng, &[0, 0, 0, 3, 20]),
            triggers: std::array::from_fn(|_| pick(rng, Mark::ALL)),
            faults,
            fault_per_mille: pick(rng, &[5, 20, 60]),
        }
    }

    /// The settings of one client.
    pub fn draw_tuning(&self, rng: &mut Rng) -> Tuning {
        let impatient = self.faults.contains(&Fault::Impatience) && rng.bool();
        let timeout = if impatient { Duration::from_micros(rng.u64(30..2000)) } else { PATIENCE };
        let tends = self.upkeep.is_some();
        let tuning =
            Tuning { timeout, tends, tree_format: self.tree_format, ..self.sizes.tuning() };
        if self.sizes == Sizes::Shipped {
            return tuning;
        }
        if self.upkeep.as_ref().is_some_and(|upkeep| upkeep.hoards) {
            return tuning;
        }
        let choices = if self.reuses_at_once { 1 } else { 5 };
        let mut usually = || rng.u8(..5) > 0;
        Tuning {
            patience: Duration::from_micros(if usually() { 20 } else { 2000 }),
            local_queues: usually(),
            combining: usually(),
            absorbing: usually(),
            hand_over: usually(),
            shared_reads: usually(),
            cache_bytes: pick(rng, &[0, 600, 1 << 20, 1 << 20, 1 << 20]),
            upkeep_period: Duration::from_micros(pick(rng, &[150, 2000, 100_000, 100_000])),
            // Small batches and leases get a freed block back into use while it is still named.
            free_batch_blocks: pick(rng, &[1, 1, 1, 4, 1024][..choices]),
            max_lease_blocks: pick(rng, &[1, 2, 2, 2, 4096][..choices]),
            ..tuning
        }
    }
}
