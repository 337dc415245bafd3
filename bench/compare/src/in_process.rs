//! The tables that are measured in this process, where every contender runs the same loop.

use std::pin::pin;
use std::time::{Duration, Instant};

use farleaf::{Client, Tree};
use farleaf_bench::keys::{Keys, Values};
use farleaf_bench::workload::{Loader, Mix, Op, Store, Workload};
use farleaf_bench::{Halt, Task};
use futures_util::FutureExt;
use memory_server::{FabricKind, LocalCluster, Server};

use crate::peers::{Art, BPlus, Std};
use crate::row::{Row, Size, Table, Target, count_text};
use crate::{Result, Settings, take_turns};

pub const TREE: &str = "compare";

static KEYS: Keys = Keys::Generated(8);
const VALUES: Values = Values { bytes: 8 };

/// A turn begins untimed, to win back the CPU's caches from the contender before.
const WARM_UP: Duration = Duration::from_millis(100);
const TURN: Duration = Duration::from_millis(200);

/// In-process turns are short, so there are this many for each round of the other tables.
const TURNS_PER_ROUND: u64 = 2;

/// The most that a get may cost, and a key may take, in a tree with ten times the keys.
const MAX_COST_GROWTH: f64 = 1.5;
const MAX_SIZE_GROWTH: f64 = 1.1;

/// A tree on a server of its own, which serves shm and tcp.
pub struct Loaded {
    tree: Tree,
    pub cluster: LocalCluster,
    pub keys: u64,
}

impl Loaded {
    fn empty(keys: u64) -> Result<Self> {
        let size = (48 * keys + (256 << 20)).next_multiple_of(2 << 20);
        let server = Server::builder().size(size).fabrics([FabricKind::Shm, FabricKind::Tcp]);
        let cluster = LocalCluster::start_with(1, server)?;
        let client = Client::connect(format!("{}?fabric=shm", cluster.url()))?;
        Ok(Self { tree: client.open_tree(TREE)?, cluster, keys })
    }

    /// Inserts the keys in random order, on every core.
    pub fn with_keys(keys: u64) -> Result<Self> {
        let loaded = Self::empty(keys)?;
        let threads = std::thread::available_parallelism()?.get() as u64;
        let load = |n: u64| {
            let mut loader = Loader::new(
                &loaded.tree,
                &KEYS,
                VALUES,
                keys * n / threads..keys * (n + 1) / threads,
            );
            run(&mut loader, u64::MAX).map_err(|error| error.to_string())
        };
        std::thread::scope(|scope| {
            let loading: Vec<_> = (0..threads).map(|n| scope.spawn(move || load(n))).collect();
            loading
                .into_iter()
                .try_for_each(|thread| thread.join().expect("a loader panicked").map(drop))
        })?;
        Ok(loaded)
    }

    fn bytes_per_key(&self) -> Result<f64> {
        let report = self.tree.check()?;
        if !report.ok() || report.keys != self.keys {
            return Err(format!(
                "the tree has {} keys, and these problems: {:?}",
                report.keys, report.problems
            )
            .into());
        }
        Ok(report.bytes_used as f64 / self.keys as f64)
    }
}

/// Takes up to `steps` steps, and returns the operations done.
fn run(task: &mut impl Task, steps: u64) -> Result<u64> {
    let mut ops = 0;
    for _ in 0..steps {
        match pin!(task.step()).now_or_never() {
            Some(Ok(done)) if done.wrong == 0 => ops += done.ops,
            Some(Err(Halt::Finished)) => break,
            other => return Err(format!("an operation went wrong: {other:?}").into()),
        }
    }
    Ok(ops)
}

trait Contender {
    /// Inserts the next `count` keys, and returns the rate.
    fn insert(&self, from: u64, count: u64) -> Result<f64>;

    /// Takes one turn at `workload`, and returns the rate.
    fn turn(&self, workload: &Workload<'_>, seed: u64) -> Result<f64>;
}

impl<S: Store> Contender for S {
    fn insert(&self, from: u64, count: u64) -> Result<f64> {
        let workload = Workload::new(&KEYS, VALUES, from, &Mix::only(Op::Insert), 0.0);
        let (mut worker, start) = (workload.worker(self, 0, 1, 0), Instant::now());
        Ok(run(&mut worker, count)? as f64 / start.elapsed().as_secs_f64())
    }

    fn turn(&self, workload: &Workload<'_>, seed: u64) -> Result<f64> {
        let mut worker = workload.worker(self, 0, 1, seed);
        let mut run_for = |length| {
            let (start, mut ops) = (Instant::now(), 0);
            while start.elapsed() < length {
                ops += run(&mut worker, 256)?;
            }
            Ok(ops as f64 / start.elapsed().as_secs_f64())
        };
        run_for(WARM_UP).and_then(|_: f64| run_for(TURN))
    }
}

pub fn against_peers(settings: &Settings) -> Result<(Table, Loaded)> {
    let (keys, rounds) = (settings.keys, settings.rounds * TURNS_PER_ROUND);
    let loaded = Loaded::empty(keys)?;
    let (std, art, bplus) = (Std::default(), Art::default(), BPlus::default());
    let contenders: [&dyn Contender; 4] = [&loaded.tree, &std, &art, &bplus];

    // Each round adds an equal share of the keys, so the maps grow side by side.
    let mut shares = [0; 4];
    let inserts = take_turns(rounds, 4, |n| {
        let [from, to] = [shares[n], shares[n] + 1].map(|share| keys * share / rounds);
        shares[n] += 1;
        contenders[n].insert(from, to - from)
    })?;

    let half = Mix::new(&[(Op::Read, 50)]).ok_or("the shares exceed 100%")?;
    let mut rows = Vec::new();
    for (name, mix, theta, batch, target) in [
        ("get, uniform", Mix::only(Op::Read), 0.0, 1, Target::TimesAndAhead(1.5)),
        ("update, uniform", Mix::only(Op::Update), 0.0, 1, Target::Times(1.2)),
        ("50% updates, Zipf 0.99", half, 0.99, 1, Target::Times(1.1)),
        ("get_many of 32, in keys", Mix::only(Op::Read), 0.0, 32, Target::Times(4.0)),
        ("scan 100 keys", Mix::only(Op::Scan), 0.0, 1, Target::Times(1.2)),
    ] {
        if !settings.wants(name) {
            continue;
        }
        let workload = |batch| {
            let mut workload = Workload::new(&KEYS, VALUES, keys, &mix, theta);
            workload.batch = batch;
            workload
        };
        // No peer has a batched get, so against Farleaf's they run their plain one.
        let (ours, theirs, mut turns) = (workload(batch), workload(1), 0);
        let rates = take_turns(rounds, 4, |n| {
            turns += 1;
            contenders[n].turn(if n == 0 { &ours } else { &theirs }, (turns - 1) / 4)
        })?;
        rows.push(Row { name: name.into(), rates, target });
    }
    if settings.wants("insert") {
        rows.insert(
            rows.len().min(2),
            Row { name: "insert".into(), rates: inserts, target: Target::Times(1.0) },
        );
    }
    let method = format!(
        "{} keys, one thread, {rounds} rounds. Farleaf's pool was on {}, and the peers had {} MiB \
         on transparent hugepages.",
        count_text(keys),
        loaded.cluster.servers()[0].pages(),
        huge_heap_mib()
    );
    let contenders = ["Farleaf", "BTreeMap", "congee", "bplustree"].map(String::from).into();
    Ok((Table { contenders, rows, method, ..Table::default() }, loaded))
}

fn huge_heap_mib() -> u64 {
    let maps = std::fs::read_to_string("/proc/self/smaps_rollup").unwrap_or_default();
    let line =
        maps.lines().find_map(|line| line.strip_prefix("AnonHugePages:")?.strip_suffix("kB"));
    line.and_then(|kib| kib.trim().parse().ok()).unwrap_or(0) >> 10
}

pub fn large(settings: &Settings, small: &Loaded) -> Result<Table> {
    if !settings.wants("get, uniform") {
        return Ok(Table::default());
    }
    let large = Loaded::with_keys(10 * small.keys)?;
    let (trees, rounds, mut seed) = ([&large, small], settings.rounds * TURNS_PER_ROUND, 0);
    let gets = trees.map(|tree| Workload::new(&KEYS, VALUES, tree.keys, &Mix::only(Op::Read), 0.0));
    let rates = take_turns(rounds, 2, |n| {
        seed += 1;
        trees[n].tree.turn(&gets[n], seed)
    })?;
    let row =
        Row { name: "get, uniform".into(), rates, target: Target::Times(1.0 / MAX_COST_GROWTH) };

    let names = trees.map(|tree| format!("{} keys", count_text(tree.keys)));
    let (in_large, in_small) = (large.bytes_per_key()?, small.bytes_per_key()?);
    let mut sizes = vec![Size {
        name: format!("pool bytes a key, at {} and at {}", names[1], names[0]),
        figure: format!("{in_small:.1} and {in_large:.1}"),
        target: format!("grows by at most {MAX_SIZE_GROWTH}×"),
        met: in_large <= in_small * MAX_SIZE_GROWTH,
    }];
    for (tree, name) in trees.iter().zip(&names).rev() {
        let (bytes, hit_rate) = cache_for_all(tree)?;
        sizes.push(Size {
            name: format!("index cache bytes a key, at {name}"),
            figure: format!("{bytes:.2}, with {:.2}% hits", 100.0 * hit_rate),
            target: "at most 1".into(),
            met: bytes <= 1.0 && hit_rate >= 0.999,
        });
    }
    let method = format!(
        "One thread on shm, {rounds} rounds. Both trees were filled by inserts in random order."
    );
    Ok(Table { contenders: names.into(), rows: vec![row], sizes, method })
}

/// What a new client's cache holds for each key once it has seen every inner node, and its hit rate.
fn cache_for_all(loaded: &Loaded) -> Result<(f64, f64)> {
    let client = Client::builder()
        .cache_bytes(4 * loaded.keys as usize + (1 << 20))
        .connect(loaded.cluster.url())?;
    let tree = client.open_tree(TREE)?;
    let gets = Workload::new(&KEYS, VALUES, loaded.keys, &Mix::only(Op::Read), 0.0);
    let mut worker = gets.worker(&tree, 0, 1, 0);
    run(&mut worker, loaded.keys / 50)?;
    let before = client.counters();
    run(&mut worker, loaded.keys / 50)?;
    let after = client.counters();
    let (hits, misses) =
        (after.cache_hits - before.cache_hits, after.cache_misses - before.cache_misses);
    Ok((after.cache_bytes as f64 / loaded.keys as f64, hits as f64 / (hits + misses) as f64))
}
