//! What operations cost in round trips and bytes, and what keys cost in memory. These are exact.

use farleaf::{Client, Counters, FabricKind, Tree, TreeOptions};
use fastrand::Rng;

use crate::support::{cluster, fabric, scaled};

/// The round trips and bytes read that each of `count` runs of `operation` takes.
fn cost(client: &Client, count: usize, operation: impl FnMut(usize)) -> (f64, f64) {
    let before = client.counters();
    (0..count).for_each(operation);
    let each = |field: fn(&Counters) -> u64| {
        (field(&client.counters()) - field(&before)) as f64 / count as f64
    };
    (each(|counters| counters.round_trips), each(|counters| counters.bytes_read))
}

fn bytes_a_key(tree: &Tree) -> f64 {
    let report = tree.check().unwrap();
    assert!(report.ok(), "{:?}", report.problems);
    report.bytes_used as f64 / report.keys as f64
}

#[test]
fn small_entries_meet_their_budgets_after_random_inserts() {
    let cluster = cluster(2, 64 << 20);
    let (client, mut rng) = (Client::connect(cluster.url()).unwrap(), Rng::with_seed(1));
    let tree = client.open_tree("t").unwrap();
    let keys: Vec<_> =
        (0..scaled(500_000).max(20_000)).map(|_| rng.u64(..).to_be_bytes()).collect();
    let (insert, _) = cost(&client, keys.len(), |i| tree.put(keys[i], keys[i]).unwrap());
    let samples = keys.len() / 10;
    let (get, get_bytes) = cost(&client, samples, |i| {
        assert_eq!(tree.get(keys[10 * i]).unwrap().unwrap(), keys[10 * i])
    });
    let (update, _) = cost(&client, samples, |i| tree.put(keys[10 * i], [1; 8]).unwrap());
    let (scan, scan_bytes) = cost(&client, samples / 20, |i| {
        assert!(tree.range(&keys[i][..]..).limit(100).map(Result::unwrap).count() > 0);
    });
    let (short, short_bytes) =
        cost(&client, samples / 20, |i| assert_eq!(tree.range(&keys[i][..]..).limit(1).count(), 1));
    let (many, _) =
        cost(&client, samples / 32, |i| drop(tree.get_many(&keys[32 * i..][..32]).unwrap()));
    let (pool, cache) =
        (bytes_a_key(&tree), client.counters().cache_bytes as f64 / keys.len() as f64);
    println!(
        "get {get:.3} round trips and {get_bytes:.0} B, update {update:.3}, insert {insert:.3}, scan of 100 {scan:.2} and \
         {scan_bytes:.0} B, get_many of 32 {many:.2}; {pool:.1} B a key in the pool and {cache:.2} in the cache"
    );
    assert!(get <= 1.05 && get_bytes <= 320.0 && update <= 2.05 && insert <= 2.5);
    assert!(scan <= 2.5 && scan_bytes <= 5500.0 && short <= 1.05 && short_bytes <= 1150.0);
    // On shared memory there is no trip to share: each bucket is prefetched, and read by itself.
    assert!(many <= if fabric() == FabricKind::Shm { 32.0 * 1.05 } else { 3.5 });
    assert!(pool <= 34.0 && cache <= 1.05);
}

#[test]
fn ascending_inserts_and_bulk_loads_leave_full_leaves() {
    let cluster = cluster(1, 64 << 20);
    let client = Client::connect(cluster.url()).unwrap();
    let entries =
        (0..scaled(200_000).max(10_000) as u64).map(|n| (n.to_be_bytes(), n.to_le_bytes()));
    let ascending = client.open_tree("ascending").unwrap();
    entries.clone().for_each(|(key, value)| ascending.put(key, value).unwrap());
    let batched = client.open_tree("batched").unwrap();
    batched.put_many(&entries.clone().collect::<Vec<_>>()).unwrap();
    assert!(bytes_a_key(&batched) <= 24.0);
    let loaded = client.bulk_load("loaded", TreeOptions::new(), entries).unwrap();
    let (ascending, loaded) = (bytes_a_key(&ascending), bytes_a_key(&loaded));
    println!("bytes a key: {ascending:.1} ascending, {loaded:.1} bulk-loaded");
    assert!(ascending <= 24.0 && loaded <= 24.0);
}

#[test]
fn a_wide_slot_saves_a_uuid_key_its_second_round_trip() {
    let cluster = cluster(1, 64 << 20);
    let (client, mut rng) = (Client::connect(cluster.url()).unwrap(), Rng::with_seed(2));
    let keys: Vec<_> = (0..scaled(20_000).max(1_000)).map(|_| rng.u128(..).to_be_bytes()).collect();
    for (slot_bytes, expected) in [(32, 1.0..1.1), (16, 2.0..2.1)] {
        let tree = client
            .open_tree_with(&slot_bytes.to_string(), TreeOptions::new().slot_bytes(slot_bytes))
            .unwrap();
        keys.iter().for_each(|key| tree.put(key, [0; 8]).unwrap());
        let (get, _) = cost(&client, keys.len(), |i| assert!(tree.get(keys[i]).unwrap().is_some()));
        assert!(expected.contains(&get), "{get} round trips with slots of {slot_bytes}");
    }
}

#[test]
fn a_scan_fetches_only_the_long_values_that_it_yields() {
    let cluster = cluster(1, 64 << 20);
    let client = Client::connect(cluster.url()).unwrap();
    let tree = client
        .bulk_load("t", TreeOptions::new(), (0..60_u8).map(|n| ([n], vec![n; 100_000])))
        .unwrap();
    let (_, keys) =
        cost(&client, 1, |_| assert_eq!(tree.iter().keys().map(Result::unwrap).count(), 60));
    let (_, two) =
        cost(&client, 1, |_| assert_eq!(tree.iter().limit(2).map(Result::unwrap).count(), 2));
    let (_, first) = cost(&client, 1, |_| assert!(tree.iter().next().unwrap().is_ok()));
    assert!(keys < 30_000.0 && two < 230_000.0 && first < 1_200_000.0, "{keys} {two} {first}");
}
