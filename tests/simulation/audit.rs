//! What must hold once every client has gone: no lock held, every tree whole and usable, and every
//! block accounted for.

use std::sync::atomic::Ordering::Relaxed;

use farleaf::sim::Tuning;
use farleaf::{AsyncClient, AsyncTree};
use farleaf_fabric::sim::{Chaos, Pace};
use fastrand::Rng;
use futures_util::future::OptionFuture;

use crate::cells::{self, Cells};
use crate::janitor;
use crate::journal::ScanPlan;
use crate::run::Run;
use crate::trees::{self, OTHER_TREES};

/// The auditor's number in histories.
const AUDITOR: u32 = 99;

/// A patient client, in a process of its own.
pub async fn connect(run: &Run) -> AsyncClient {
    let tuning = Tuning { tree_format: run.scenario.tree_format, ..run.scenario.sizes.tuning() };
    farleaf::sim::connect(run.cluster.host(), tuning).await.expect("connecting with no fault")
}

pub async fn audit(run: &Run, rng: &mut Rng) {
    let gentle =
        Chaos { tear: 0, shred: 0, instant: 900, stall: 0, stall_within: 0, ..run.scenario.chaos };
    run.cluster.sim.set_pace(Pace::Chaos(gentle));
    for server in &run.cluster.servers {
        server.await_no_sessions().await;
    }
    OptionFuture::from(run.cluster.groups.as_ref().map(|it| it.await_no_sessions())).await;
    if run.is_draining.load(Relaxed) {
        let client = connect(run).await;
        janitor::drain(run, &client).await.expect("a drain that is run again");
        client.close().await;
    }
    let tidy = run.is_tidy();
    if tidy {
        for server in run.cluster.servers.iter().filter(|server| !server.is_stopped()) {
            assert_eq!(server.lock_holders(), [], "locks were left held on {}", server.address);
        }
    }
    // Using a tree repairs it, so half the runs sweep it as the faults left it.
    if rng.bool() {
        sweep(run, tidy).await;
        exercise(run, rng).await;
    } else {
        exercise(run, rng).await;
        sweep(run, tidy).await;
        let client = connect(run).await;
        inspect(run, &client).await;
        client.close().await;
    }
}

/// Checks the structure of each tree, and reads all of it into the history.
async fn inspect(run: &Run, client: &AsyncClient) {
    trees::list(run, client, AUDITOR).await.expect("listing the trees");
    for name in OTHER_TREES {
        if let Some(tree) = client.find_tree(name).await.expect("finding a tree") {
            let report = tree.check_copies().await.expect("checking a tree");
            assert!(report.ok(), "check of {name}: {:?}", report.problems);
            trees::read_back(run, client, AUDITOR, name).await.expect("reading a tree");
        }
    }
    if run.scenario.mix.is_some() {
        let trees = &cells::open(run, client, AUDITOR).await.expect("opening the cells");
        // The auditor's clock is the slowest, as is that of any new host.
        Cells { run, client, host: &run.cluster.host(), trees }.inspect().await;
    }
    let tree = trees::open_main(run, client, AUDITOR).await.expect("opening the tree");
    let report = tree.check_copies().await.expect("checking the tree");
    assert!(report.ok(), "check: {:?}", report.problems);
    let scanned = run.main.witness(&tree, AUDITOR).scan(ScanPlan::EVERYTHING).await;
    assert_eq!(scanned.expect("the last scan") as u64, report.keys, "a scan and check disagree");
}

/// Reads and writes every key, which meets each lock and frozen node that the dead left.
async fn exercise(run: &Run, rng: &mut Rng) {
    let client = connect(run).await;
    inspect(run, &client).await;
    let tree = trees::open_main(run, &client, AUDITOR).await.expect("opening the tree");
    if rng.u8(..4) == 0 {
        read_until_cached(run, &client, &tree).await;
    }
    let tree = run.main.witness(&tree, AUDITOR);
    for key in &run.keys {
        tree.get(key).await.expect("a get after the faults");
        let written = if rng.u8(..4) == 0 {
            tree.put(key, &run.fresh_value(rng)).await
        } else {
            tree.delete(key).await
        };
        written.expect("a write after the faults");
    }
    client.close().await;
}

/// Reading alone mends whatever keeps the cache from naming a leaf. A pass mends at least a level.
async fn read_until_cached(run: &Run, client: &AsyncClient, tree: &AsyncTree) {
    for _ in 0..8 {
        let misses = client.counters().cache_misses;
        for key in &run.keys {
            tree.get(key).await.expect("a get after the faults");
        }
        if client.counters().cache_misses == misses {
            return;
        }
    }
    panic!("some keys stay out of the cache's reach");
}

async fn sweep(run: &Run, tidy: bool) {
    let sizes = || run.cluster.servers.iter().flat_map(|server| server.block_sizes());
    let client = connect(run).await;
    let mut before: Vec<u32> = sizes().collect();
    if run.scenario.upkeep.is_some() && !tidy {
        client.sweep(janitor::options()).await.expect("the last sweep");
    }
    let report = client.gc().await.expect("the last gc");
    assert!(
        run.scenario.upkeep.is_none() || tidy || report.blocks_freed == 0,
        "a sweep left leaks"
    );
    client.close().await;
    if tidy && report.blocks_freed > 0 {
        for kept in sizes() {
            before.iter().position(|&size| size == kept).map(|at| before.swap_remove(at));
        }
        panic!("blocks were lost though no session was: their sizes are {before:?}");
    }
    let mut used_bytes: u64 = sizes().map(u64::from).sum();
    if let Some(groups) = &run.cluster.groups {
        let nodes = run.scenario.servers - u16::from(run.is_draining.load(Relaxed));
        groups.await_no_sessions().await;
        used_bytes += groups.block_sizes(nodes.into()).into_iter().map(u64::from).sum::<u64>();
    }
    assert_eq!(used_bytes, report.bytes_used, "after gc, the pools and the trees disagree");
}
