//! A tree whose dropper dies at once, and a client that goes on using it while it is swept up.

use std::pin::pin;
use std::time::Duration;

use farleaf::sim::Tuning;
use farleaf::{AsyncClient, AsyncTree, Error};
use farleaf_common::control::Request;
use farleaf_common::control::upkeep::Chore;
use farleaf_common::probe::Mark;
use farleaf_fabric::sim::{Fuse, Mishap};
use fastrand::Rng;
use futures_util::future::{join, select};

use super::{PLAYER, next};
use crate::faults::Call;
use crate::run::Run;
use crate::trees::{self, OTHER_TREES};
use crate::{audit, janitor};

const KEYS: u8 = 16;

pub async fn play(run: &Run, rng: &mut Rng) {
    let (sim, host) = (&run.cluster.sim, run.cluster.host());
    let tuning = Tuning { max_lease_blocks: 1, ..run.scenario.sizes.tuning() };
    let connect = |host| async { farleaf::sim::connect(host, tuning).await.expect("connecting") };
    let (lingerer, bystander) = (connect(host.clone()).await, connect(run.cluster.host()).await);
    let tree = trees::open(run, &lingerer, PLAYER, OTHER_TREES[0]).await.expect("opening");
    for key in (0..KEYS).step_by(2) {
        put(run, &tree, key, rng).await;
    }
    remove_name(run).await;

    let sweeper = audit::connect(run).await;
    let is_listing = |request: &Request| matches!(request, Request::Chore(Chore::Leaks(_)));
    let held = run.cluster.servers[0].intercept(is_listing);
    let meanwhile = async {
        let release = held.await;
        // These splits make leaves that outlast the sweep, and name records that do not.
        for _ in 0..rng.u8(..KEYS) {
            put(run, &tree, rng.u8(..KEYS), rng).await;
        }
        if rng.bool() {
            let mishap = Mishap::Stall(Duration::from_millis(2));
            host.process.set_fuse(Some(Fuse { pieces: 0, write_bytes: 1, mishap }));
        }
        let (key, mut own) = (rng.u8(..KEYS), rng.fork());
        let reuse = async {
            sim.sleep(Duration::from_micros(50)).await;
            drop(release);
            sim.sleep(Duration::from_micros(500)).await;
            fill_main(run, &bystander, rng).await;
        };
        join(put(run, &tree, key, &mut own), reuse).await;
    };
    join(sweeper.sweep(janitor::options()), meanwhile).await.0.expect("a sweep with no fault");

    let key = rng.u8(..KEYS);
    for _ in 0..4 {
        if rng.u8(..4) == 0 {
            unless_dropped(run, tree.get([b'w', key]).await);
        }
        put(run, &tree, key, rng).await;
    }
    let main = trees::open_main(run, &bystander, PLAYER).await.expect("opening");
    let report = main.check().await.expect("a check with no fault");
    assert!(report.ok(), "check after an orphan was swept: {:?}", report.problems);
    for client in [lingerer, bystander, sweeper] {
        client.close().await;
    }
}

/// Drops the tree from a process that dies as soon as the name is gone.
async fn remove_name(run: &Run) {
    let host = run.cluster.host();
    let dropper = farleaf::sim::connect(host.clone(), run.scenario.sizes.tuning()).await;
    let dropper = dropper.expect("connecting");
    let death = async {
        next(run, Mark::NameRemoved).await;
        host.process.kill();
    };
    select(pin!(death), pin!(trees::drop_tree(run, &dropper, PLAYER, OTHER_TREES[0]))).await;
}

async fn put(run: &Run, tree: &AsyncTree, key: u8, rng: &mut Rng) {
    unless_dropped(run, tree.put([b'w', key], run.fresh_value(rng)).await);
}

fn unless_dropped<T>(run: &Run, result: Result<T, Error>) {
    if !matches!(result, Err(Error::TreeDropped { .. })) {
        run.judge(Call::Allocates, result);
    }
}

/// Takes the blocks that have just been freed.
async fn fill_main(run: &Run, client: &AsyncClient, rng: &mut Rng) {
    let tree = trees::open_main(run, client, PLAYER).await.expect("opening");
    let tree = run.main.witness(&tree, PLAYER);
    for key in &run.keys {
        tree.put(key, &run.fresh_value(rng)).await.expect("a put with no fault");
    }
}
