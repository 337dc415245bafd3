//! What operations cost far from their servers, or in a crowd. Virtual time makes these exact.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use farleaf::sim::Tuning;
use farleaf::{AsyncClient, AsyncTree, Error};
use farleaf_fabric::sim::{Nic, Pace, Simulation};
use fastrand::Rng;
use futures_util::future::{join, join_all};
use memory_server::pool::Geometry;

use crate::host::SimCluster;
use crate::model::NIC;
use crate::server::{QUEUED, Server};

const FAR: Nic = Nic { round_trip_ns: 50_000_000, ..NIC };
/// About what one core serves over tcp.
const SLOW: Nic = Nic { round_trip_ns: 30_000, verbs_per_second: 200_000, ..NIC };

fn simulate<T>(nic: Nic, servers: u16, body: impl AsyncFnOnce(Arc<SimCluster>) -> T) -> T {
    let simulation = Simulation::new(1, Pace::Nic(nic));
    let (sim, geometry) = (simulation.handle(), Geometry::for_pool(1 << 30));
    let start = |node| Server::start(&sim, node, 128 << 20, geometry, QUEUED);
    let cluster = SimCluster::new(sim.clone(), (0..servers).map(start).collect());
    simulation.run(u64::MAX, body(cluster)).unwrap()
}

async fn open(cluster: &Arc<SimCluster>) -> (AsyncClient, AsyncTree) {
    let client = farleaf::sim::connect(cluster.host(), Tuning::default()).await.unwrap();
    let tree = client.open_tree("t").await.unwrap();
    (client, tree)
}

/// How many round trips, one after another, it takes to load `rows` sorted rows as `farleaf load`
/// does, to load them again, to get them all, to check the tree, and to drop it. The leaves must
/// `fill` so far.
fn waits(rows: usize, fill: f64, row: fn(usize) -> (String, String)) -> [u64; 5] {
    simulate(FAR, 2, async |cluster| {
        let ((client, tree), rows) = (open(&cluster).await, Vec::from_iter((0..rows).map(row)));
        let mut last = cluster.sim.now();
        let mut lap = || {
            let began = std::mem::replace(&mut last, cluster.sim.now());
            (last - began).as_nanos() as u64 / FAR.round_trip_ns
        };
        let load = async || {
            for batch in rows.chunks(4096) {
                tree.put_many(batch).await.unwrap();
            }
        };
        load().await;
        let loaded = lap();
        load().await;
        let reloaded = lap();
        let values = tree.get_many(&Vec::from_iter(rows.iter().map(|row| &row.0))).await.unwrap();
        assert!(values.iter().zip(&rows).all(|(value, row)| *value.as_ref().unwrap() == row.1));
        let got = lap();
        let report = tree.check().await.unwrap();
        assert!(
            report.ok() && report.keys == rows.len() as u64 && report.fill > fill,
            "{report:?}"
        );
        let checked = lap();
        assert!(client.drop_tree("t").await.unwrap());
        let dropped = lap();
        assert_eq!(client.gc().await.unwrap().blocks_freed, 0);
        [loaded, reloaded, got, checked, dropped]
    })
}

#[test]
fn round_trips_go_with_batches_and_levels_and_not_with_rows_or_leaves() {
    let small = waits(5000, 0.98, |n| (format!("{n:08}"), n.to_string()));
    let long =
        waits(5000, 0.6, |n| (format!("/usr/share/doc/package/{n:08}"), "v".repeat(n % 100)));
    println!("small rows: {small:?}; of long ones: {long:?}");
    // All are far below one for each leaf.
    for (waits, budgets) in [(small, [16, 6, 12, 5, 15]), (long, [30, 28, 18, 10, 20])] {
        assert!(waits.iter().zip(budgets).all(|(&waits, budget)| waits <= budget), "{waits:?}");
    }
}

#[test]
fn a_drain_frees_what_it_has_moved_in_batches() {
    simulate(SLOW, 2, async |cluster| {
        let (client, tree) = open(&cluster).await;
        let entries = Vec::from_iter((0..8000_u64).map(|n| (n.to_be_bytes(), [0; 200])));
        tree.put_many(&entries).await.unwrap();
        let before = cluster.servers[1].calls();
        let moved = client.drain(1, crate::janitor::options()).await.unwrap().blocks_moved;
        let calls = cluster.servers[1].calls() - before;
        assert!(moved > 2000 && calls < moved / 20, "{calls} calls for {moved} blocks");
    });
}

/// The round trips that it takes for `tasks` to delete 10,000 adjacent keys, where `pick` gives a
/// task's `n`th key.
fn deleting(tasks: u64, pick: fn(u64, u64) -> u64) -> u64 {
    simulate(SLOW, 1, async |cluster| {
        let (client, tree) = open(&cluster).await;
        let keys = Vec::from_iter((0..10_000_u64).map(|n| (n.to_be_bytes(), [0; 8])));
        tree.put_many(&keys).await.unwrap();
        let before = client.counters().round_trips;
        let delete = async |task| {
            for n in 0..10_000 / tasks {
                assert!(tree.delete(pick(task, n).to_be_bytes()).await.unwrap());
            }
        };
        join_all((0..tasks).map(delete)).await;
        let round_trips = client.counters().round_trips - before;
        assert!(tree.check().await.unwrap().leaves <= 4, "the leaves were not merged");
        round_trips
    })
}

#[test]
fn eight_tasks_delete_adjacent_keys_at_nearly_the_cost_of_one() {
    let alone = deleting(1, |_, n| n);
    let together =
        [|task, n| 8 * n + task, |task, n| 9999 - 8 * n - task, |task, n| 1250 * task + n];
    let together = together.map(|pick| deleting(8, pick));
    println!("one task: {alone} round trips; eight: {together:?}");
    assert!(alone <= 30_000 && together.iter().all(|&together| 2 * together <= 3 * alone));
}

/// How many random keys some clients insert into a new tree in two seconds.
fn inserting(clients: u64) -> u64 {
    simulate(SLOW, 1, async |cluster| {
        let opened = join_all((0..clients).map(|_| open(&cluster))).await;
        let (end, puts) = (cluster.sim.now() + Duration::from_secs(2), Arc::new(AtomicU64::new(0)));
        let mut tasks = Vec::new();
        for (seed, (_, tree)) in opened.iter().enumerate() {
            let (sim, tree, puts) = (cluster.sim.clone(), tree.clone(), puts.clone());
            tasks.push(cluster.host().task(async move {
                let mut rng = Rng::with_seed(seed as u64);
                while sim.now() < end {
                    tree.put(rng.u64(..).to_be_bytes(), [0; 8]).await.unwrap();
                    puts.fetch_add(1, Relaxed);
                }
            }));
        }
        join_all(tasks).await;
        assert_eq!(opened[0].1.count().await.unwrap(), puts.load(Relaxed));
        puts.load(Relaxed)
    })
}

#[test]
fn five_hundred_clients_fill_a_new_tree_at_half_the_rate_of_eight_or_better() {
    let (few, crowd) = (inserting(8), inserting(500));
    println!("8 clients: {few} puts; 500 clients: {crowd}");
    assert!(2 * crowd >= few);
}

/// How many round trips, one after another, `work` takes on a far cluster.
async fn waits_of(cluster: &SimCluster, work: impl Future) -> u64 {
    // Whatever went before has finished in the background.
    cluster.sim.sleep(Duration::from_millis(40)).await;
    let began = cluster.sim.now();
    work.await;
    (cluster.sim.now() - began).as_nanos() as u64 / NEARER.round_trip_ns
}

/// Near enough that leased blocks do not go back between one commit and the next.
const NEARER: Nic = Nic { round_trip_ns: 1_000_000, ..NIC };

#[test]
fn a_commit_takes_five_round_trips_however_many_keys_it_has_and_wherever_they_lie() {
    for (value_len, step, expected) in [(8, 1, 4), (8, 300, 4), (500, 1, 5), (500, 300, 5)] {
        simulate(NEARER, 2, async |cluster| {
            let (client, tree) = open(&cluster).await;
            let entries = (0..5000_u64).map(|n| (n.to_be_bytes(), vec![0; value_len]));
            tree.put_many(&Vec::from_iter(entries)).await.unwrap();
            let commit = |keys: u64, round: u8| {
                let tree = &tree;
                client.transact(move |tx| async move {
                    (0..keys).try_for_each(|n| {
                        tx.put(tree, (n * step).to_be_bytes(), vec![round; value_len])
                    })
                })
            };
            for keys in [2, 16] {
                let mut waits = Vec::new();
                for round in 1..=15 {
                    waits.push(
                        waits_of(&cluster, async { commit(keys, round).await.unwrap() }).await,
                    );
                }
                println!("{keys} keys of {value_len} bytes, {step} apart: {waits:?}");
                // The first few lease blocks, and make the decision entry.
                assert!(waits[8..].iter().all(|&waits| waits == expected), "{waits:?}");
            }
        });
    }
}

#[test]
fn expiry_times_cost_gets_and_puts_no_round_trip() {
    simulate(NEARER, 1, async |cluster| {
        let ((_client, tree), hour) = (open(&cluster).await, Duration::from_secs(36_000));
        for key in ["a", "b", "a"] {
            tree.put_expiring(key, "v", hour).await.unwrap();
        }
        assert_eq!(waits_of(&cluster, tree.get("a")).await, 1);
        assert_eq!(waits_of(&cluster, tree.put_expiring("a", "w", hour)).await, 2);
        assert_eq!(waits_of(&cluster, tree.put("b", "w")).await, 2);
    });
}

#[test]
fn sixty_four_tasks_that_increment_one_key_share_their_round_trips() {
    simulate(SLOW, 1, async |cluster| {
        let (client, tree) = open(&cluster).await;
        let before = client.counters().round_trips;
        let count = async |_| {
            for _ in 0..20 {
                tree.increment("n", 1).await.unwrap();
            }
        };
        join_all((0..64).map(count)).await;
        let round_trips = client.counters().round_trips - before;
        println!("1280 increments: {round_trips} round trips");
        assert!(round_trips <= 100 && tree.increment("n", 0).await.unwrap() == 1280);
    });
}

#[test]
fn deleting_a_range_takes_round_trips_by_the_leaf_and_not_by_the_key() {
    simulate(NEARER, 2, async |cluster| {
        let (client, tree) = open(&cluster).await;
        tree.put_many(&Vec::from_iter((0..52_000_u64).map(|n| (n.to_be_bytes(), [0; 8]))))
            .await
            .unwrap();
        let before = client.counters().round_trips;
        let waits = waits_of(&cluster, async { tree.delete_prefix("").await.unwrap() }).await;
        let in_all = client.counters().round_trips - before;
        let report = tree.check().await.unwrap();
        println!(
            "1000 leaves: {waits} round trips in turn, {in_all} in all, and {} leaves are left",
            report.leaves
        );
        // Nearly all of them merge the emptied leaves, which takes 14 each if nothing gets in the way.
        assert!(waits < 3300 && in_all < 17_000 && report.keys == 0 && report.leaves <= 4);
    });
}

/// Kills a client so many round trips into a transaction that puts `value_len` bytes in "a" and "b".
async fn kill_a_transaction(cluster: &Arc<SimCluster>, value_len: usize, stop_after: u64) {
    let host = cluster.host();
    let owner = farleaf::sim::connect(host.clone(), Tuning::default()).await.unwrap();
    let own = owner.open_tree("t").await.unwrap();
    let (warm, is_warm) = tokio::sync::oneshot::channel();
    let (sim, mut warm) = (cluster.sim.clone(), Some(warm));
    drop(host.task(async move {
        for round in 0..=u8::MAX {
            let (own, value) = (&own, &vec![round; value_len]);
            let both = |tx: farleaf::AsyncTransaction| async move {
                tx.put(own, "a", value).and_then(|()| tx.put(own, "b", value))
            };
            owner.transact(both).await.unwrap();
            sim.sleep(Duration::from_millis(20)).await;
            warm.take_if(|_| round == 5).map(|warm| warm.send(()));
        }
    }));
    is_warm.await.unwrap();
    cluster.sim.sleep(Duration::from_micros(1000 * stop_after + 100)).await;
    host.process.kill();
}

#[test]
fn a_dead_transaction_holds_up_no_reader_and_a_writer_for_under_100_ms() {
    for stop_after in 1..=6 {
        simulate(NEARER, 1, async |cluster| {
            let (_client, tree) = open(&cluster).await;
            kill_a_transaction(&cluster, 1, stop_after).await;
            assert!(
                waits_of(&cluster, async { tree.get("a").await.unwrap().unwrap() }).await <= 16
            );
            let waits = waits_of(&cluster, async { tree.put("b", "mine").await.unwrap() }).await;
            println!("stopped after {stop_after} round trips: a put takes {waits} ms");
            assert!(waits < 100);
        });
    }
}

#[test]
fn a_sweep_that_needs_room_to_finish_a_dead_transaction_does_not_wait_for_itself() {
    for stop_after in 1..=8 {
        simulate(NEARER, 1, async |cluster| {
            let (client, _) = open(&cluster).await;
            kill_a_transaction(&cluster, 500, stop_after).await;
            cluster.servers[0].set_full(true);
            let sweep = async { client.sweep(farleaf::UpkeepOptions::new()).await.unwrap() };
            let waits = waits_of(&cluster, sweep).await;
            println!("stopped after {stop_after} round trips: a sweep takes {waits} ms");
            assert!(waits < 1000);
        });
    }
}

#[test]
fn in_a_full_pool_a_delete_aborts_a_transaction_while_its_own_client_can_begin_none() {
    for stop_after in 2..=3 {
        simulate(NEARER, 1, async |cluster| {
            kill_a_transaction(&cluster, 1, stop_after).await;
            cluster.servers[0].set_full(true);
            let tuning = Tuning { tends: false, ..Tuning::default() };
            let client = farleaf::sim::connect(cluster.host(), tuning).await.unwrap();
            let tree = &client.open_tree("t").await.unwrap();
            // Every few milliseconds, more of them begin than a leaf has decisions.
            let begin = async |n: u16| {
                cluster.sim.sleep(Duration::from_micros(u64::from(n) * 20)).await;
                let both = move |tx: farleaf::AsyncTransaction| async move {
                    [n, !n].into_iter().try_for_each(|it| tx.put(tree, it.to_be_bytes(), [0; 500]))
                };
                assert!(matches!(client.transact(both).await, Err(Error::PoolFull { .. })));
            };
            let (deleted, _) = join(tree.delete("a"), join_all((0..4000).map(begin))).await;
            assert!(deleted.unwrap());
        });
    }
}
