//! What operations cost in round trips and bytes, and what keys cost in memory. These are exact.

use farleaf::{Client, Counters, FabricKind, Tree, TreeOptions};
use fastrand::Rng;

use crate::support::{cluster, fabric, scaled};

/// The fewest keys to average over. Each tree draws a salt, which moves the costs of fewer too much.
const SAMPLE: usize = 12_000;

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

/// What entries of some size cost after random inserts.
#[derive(Debug)]
struct Costs {
    get: f64,
    get_bytes: f64,
    /// Of a key that this client has just used.
    hot_get: f64,
    update: f64,
    /// Pool bytes for each of the user's.
    pool: f64,
}

fn costs_of(keys: &[Vec<u8>], value_len: usize, options: TreeOptions) -> Costs {
    let (cluster, value) = (cluster(1, 128 << 20), vec![7; value_len]);
    let tree = Client::connect(cluster.url()).unwrap().open_tree_with("t", options).unwrap();
    keys.iter().for_each(|key| tree.put(key, &value).unwrap());
    let client = Client::connect(cluster.url()).unwrap();
    let tree = client.open_tree("t").unwrap();
    keys.iter().step_by(2).for_each(|key| drop(tree.get(key).unwrap()));
    let get = |key: &[u8]| assert_eq!(tree.get(key).unwrap().unwrap(), value);
    let (cold, get_bytes) = cost(&client, keys.len() / 2, |i| get(&keys[2 * i + 1]));
    let (hot_get, _) = cost(&client, 5000, |i| get(&keys[i % 250]));
    let (update, _) = cost(&client, keys.len(), |i| tree.put(&keys[i], &value).unwrap());
    let key_len = keys.iter().map(Vec::len).sum::<usize>() as f64 / keys.len() as f64;
    let pool = bytes_a_key(&tree) / (key_len + value_len as f64);
    let costs = Costs { get: cold, get_bytes, hot_get, update, pool };
    println!("{key_len:.0} + {value_len} bytes: {costs:.3?}");
    costs
}

fn random_keys(len: usize) -> Vec<Vec<u8>> {
    let mut rng = Rng::with_seed(2);
    let key = |_| (0..len).map(|_| rng.alphanumeric() as u8).collect();
    (0..scaled(20_000).max(SAMPLE)).map(key).collect()
}

#[test]
fn entries_of_up_to_64_bytes_take_one_round_trip_whatever_slot_was_asked_for() {
    for (key_len, value_len, slot_bytes) in [(16, 8, 16), (16, 16, 128), (24, 40, 16), (56, 8, 32)]
    {
        let options = TreeOptions::new().slot_bytes(slot_bytes);
        let costs = costs_of(&random_keys(key_len), value_len, options);
        assert!(costs.get <= 1.1 && costs.get_bytes <= 320.0 && costs.update <= 2.1, "{costs:?}");
    }
}

#[test]
fn paths_take_less_of_the_pool_than_their_own_bytes() {
    let path = |(n, name): (usize, Vec<u8>)| {
        let folder = format!("/usr/lib/python3/dist-packages/package-{}/module-{}/", n % 7, n % 13);
        [folder.as_bytes(), &name, b".py"].concat()
    };
    let keys = Vec::from_iter(random_keys(14).into_iter().enumerate().map(path));
    let costs = costs_of(&keys, 8, TreeOptions::new());
    assert!(costs.get <= 1.1 && costs.update <= 2.1 && costs.pool <= 1.0, "{costs:?}");
}

#[test]
fn keys_that_come_in_order_share_their_prefix_too() {
    let key =
        |n: usize| format!("plant-7/hall-12/line-3/sensor-0042/2026-12-29T04:{n:08}").into_bytes();
    let mut keys = Vec::from_iter((0..scaled(20_000).max(SAMPLE)).map(key));
    for _ in ["rising", "falling"] {
        let costs = costs_of(&keys, 8, TreeOptions::new());
        assert!(costs.get <= 1.15 && costs.pool <= 0.65, "{costs:?}");
        keys.reverse();
    }
}

#[test]
fn a_long_value_takes_a_second_round_trip_unless_its_key_is_hot() {
    for (value_len, pool) in [(100, 1.53), (1000, 1.15)] {
        let costs = costs_of(&random_keys(24), value_len, TreeOptions::new());
        assert!(costs.get <= 2.1 && costs.hot_get <= 1.2 && costs.update <= 2.1, "{costs:?}");
        assert!(costs.get_bytes <= 340.0 + value_len as f64 && costs.pool <= pool, "{costs:?}");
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
