//! Replicated nodes inside this process, which need no etcd.

use std::time::Duration;

use farleaf::{Refusal, Role, Tree};
use farleaf_fabric::drive::block_on;
use farleaf_fabric::{Host, Verb, run};
use memory_server::{LocalCluster, Server, ServerBuilder};

use super::replicated_fabric;
use crate::support::{PATIENCE, RawSession, eventually, host, patient_client, scaled};

fn settings() -> ServerBuilder {
    let settings = Server::builder().size(32 << 20).fabrics([replicated_fabric()]);
    settings.lease(PATIENCE).failover_after(Duration::from_secs(60))
}

fn value(key: u32) -> Vec<u8> {
    key.to_le_bytes().repeat(if key.is_multiple_of(16) { 200 } else { 2 })
}

fn fill(tree: &Tree, keys: std::ops::Range<u32>) {
    tree.put_many(&Vec::from_iter(keys.map(|key| (key.to_be_bytes(), value(key))))).unwrap();
}

#[track_caller]
fn assert_holds(tree: &Tree, count: u32) {
    let found =
        tree.iter().map(|entry| entry.map(|(key, value)| (key.to_vec(), value.to_vec())).unwrap());
    assert!(found.eq((0..count).map(|key| (key.to_be_bytes().to_vec(), value(key)))));
    let report = tree.check_copies().unwrap();
    assert!(report.ok(), "{:?}", report.problems);
}

#[test]
fn a_get_takes_one_round_trip_and_a_put_three_with_any_number_of_mirrors() {
    let costs = [1, 2, 3].map(|copies| {
        let cluster = LocalCluster::replicated_with(1, copies, settings()).unwrap();
        let client = patient_client(cluster.url());
        let tree = client.open_tree("t").unwrap();
        tree.put("8 bytes!", "a value!").unwrap();
        // The client's own upkeep reads the catalog now and then.
        let least = |call: &dyn Fn()| {
            let cost = |_| {
                let before = client.counters();
                call();
                let after = client.counters();
                (after.round_trips - before.round_trips, after.bytes_written - before.bytes_written)
            };
            (0..5).map(cost).min().unwrap()
        };
        assert_eq!(least(&|| drop(tree.get("8 bytes!").unwrap())), (1, 0));
        least(&|| tree.put("8 bytes!", "another!").unwrap())
    });
    // Each mirror gets the primary's WRITEs and a note of 8 bytes.
    let alone = costs[0].1;
    assert_eq!(costs, [(2, alone), (3, 2 * alone + 8), (3, 3 * alone + 16)]);
}

#[test]
fn every_server_is_killed_in_turn_and_nothing_is_lost() {
    let mut cluster = LocalCluster::replicated_with(2, 2, settings()).unwrap();
    let client = patient_client(cluster.url());
    let (tree, step) = (client.open_tree("t").unwrap(), scaled(4000) as u32);
    for index in 0..4 {
        let filled = index as u32 * step;
        fill(&tree, filled..filled + step);
        cluster.kill(index).unwrap();
        assert_eq!(cluster.servers()[index].role(), None);
        assert_holds(&tree, filled + step);
        cluster.restart(index).unwrap();
        cluster.await_protected().unwrap();
        assert_holds(&tree, filled + step);
    }
    client.gc().unwrap();
    assert_holds(&tree, 4 * step);
    assert!(cluster.kill(4).is_err() && LocalCluster::replicated(1, 4).is_err());
}

#[test]
fn three_copies_outlive_the_loss_of_two_at_once() {
    // The second may die as the primary, before it has a connection whose end the third would see.
    let settings = settings().failover_after(Duration::from_secs(10));
    let mut cluster = LocalCluster::replicated_with(1, 3, settings).unwrap();
    let tree = patient_client(cluster.url()).open_tree("t").unwrap();
    fill(&tree, 0..500);
    (0..2).for_each(|index| cluster.kill(index).unwrap());
    assert_holds(&tree, 500);
    assert_eq!(cluster.primary(0), Some(2));
}

#[test]
fn with_too_few_copies_writes_are_refused_and_reads_go_on() {
    let mut cluster = LocalCluster::replicated_with(1, 2, settings().min_copies(2)).unwrap();
    let tree = patient_client(cluster.url()).open_tree("t").unwrap();
    eventually("writes are taken", || tree.put(0_u32.to_be_bytes(), value(0)).is_ok());
    cluster.kill(0).unwrap();
    assert_holds(&patient_client(cluster.url()).open_tree("t").unwrap(), 1);
    assert_holds(&tree, 1);
    let refusals = [
        tree.put("k", "v").err(),
        tree.delete([0; 4]).err(),
        tree.put_many(&[("a", "1"), ("b", "2")]).err(),
    ];
    assert_eq!(refusals.map(|error| error?.refusal()), [Some(Refusal::TooFewCopies); 3]);
    cluster.restart(0).unwrap();
    eventually("writes are taken again", || tree.put(1_u32.to_be_bytes(), value(1)).is_ok());
    assert_holds(&tree, 2);
}

#[test]
fn a_check_of_copies_finds_a_mirror_that_differs() {
    let cluster = LocalCluster::replicated_with(1, 2, settings()).unwrap();
    let tree = patient_client(cluster.url()).open_tree("t").unwrap();
    tree.put("k", b"marker!!".repeat(100)).unwrap();
    assert_eq!(cluster.servers()[1].role(), Some(Role::Mirror));
    let (primary, mirror) = (RawSession::open(cluster.url()), cluster.servers()[1].address());
    let mut pages = (0..32 << 20).step_by(1 << 16).map(|at| (at, primary.read(at, 1 << 16)));
    let find = |(at, page): (u64, Vec<u8>)| {
        Some(at + page.windows(16).position(|it| it == b"marker!!marker!!")? as u64)
    };
    let offset = pages.find_map(find).unwrap().next_multiple_of(8);

    let host = host(cluster.url());
    let session = block_on(host.follow(mirror, primary.id())).unwrap();
    let damage =
        &mut [Verb::Write { offset, from: b"damaged!" }, Verb::Read { offset, into: &mut [0; 8] }];
    block_on(run(&*session.fabric, damage)).unwrap();
    assert!(tree.check().unwrap().ok());
    let problems = tree.check_copies().unwrap().problems;
    assert!(
        problems.len() == 1 && problems[0].contains(&format!("differs on the mirror {mirror}")),
        "{problems:?}"
    );
}
