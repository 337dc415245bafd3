//! Leaks are freed, and sparse memory is made usable, while clients work and with no command run.

use std::time::Duration;

use farleaf::{Client, Error, Refusal, Tree, TreeOptions};
use farleaf_common::control::Request;
use fastrand::Rng;

use super::{assert_as_loaded, key, load, scatter, under_load, unpaced, used_bytes, value};
use crate::support::{
    RawSession, ServerProcess, Workload, cluster, eventually, farleaf, patient_client, scaled,
    url_of,
};

/// Leaves blocks lent that nothing holds, as a crashed client does.
fn leak(server: &ServerProcess, size: u32, count: u32) {
    let before = server.metric("pool_leaked_bytes");
    RawSession::open(&server.url()).call(Request::Allocate { size, count });
    eventually("the leak is noticed", || server.metric("pool_leaked_bytes") > before);
}

/// Puts values under new keys until the pools are full. Gives how many fitted, and the error.
fn fill(tree: &Tree, from: usize, value_bytes: usize) -> (usize, Error) {
    let value = vec![1; value_bytes];
    let put = |n: usize| tree.put((n as u64).to_be_bytes(), &value);
    let (n, error) = (from..).find_map(|n| Some((n, put(n).err()?))).unwrap();
    assert!(matches!(error, Error::PoolFull { .. }), "{error}");
    (n - from, error)
}

#[test]
fn a_sweep_under_load_frees_what_was_leaked_and_a_dry_run_frees_nothing() {
    let servers = [ServerProcess::start(&[]), ServerProcess::start(&["--id", "1"])];
    let (url, keys) = (url_of(&servers), scaled(10_000));
    load(&patient_client(&url), "t", keys);
    leak(&servers[0], 4096, 100);
    leak(&servers[1], 256, 1000);
    assert_eq!(servers[1].metric("pool_leaked_bytes"), 256_000);
    farleaf(&url, &["gc", "--dry-run"]).expect(0, &["would free 1100 blocks"]);
    assert_eq!(servers[0].metric("pool_leaked_bytes"), 409_600);

    let client = patient_client(&url);
    let freed = under_load(&url, "t", keys, |_| client.sweep(unpaced()).unwrap().bytes_freed);
    assert!(freed >= 665_600, "{freed}");
    assert_eq!(servers.each_ref().map(|server| server.metric("pool_leaked_bytes")), [0, 0]);
    assert_eq!(client.gc().unwrap().blocks_freed, 0);
}

#[test]
fn what_killed_writers_leak_is_freed_while_others_write() {
    let children = Workload::children();
    let kills = std::env::var("FARLEAF_TEST_KILLS").map_or(5, |kills| kills.parse().unwrap());
    let servers = [ServerProcess::start(&["--size", "256MiB", "--lease", "90s"])];
    let mut workload = Workload::start(children, &servers[0].url(), 2, false);
    for _ in 0..kills {
        workload.await_progress(0, fastrand::u64(1..200));
        workload.kill_and_replace(0);
    }
    workload.await_all(1);
    let client = Client::builder().routine_upkeep(false).timeout(Duration::from_secs(60));
    let swept = client.connect(servers[0].url()).unwrap().sweep(unpaced()).unwrap();
    let figures = workload.finish(&servers);
    println!("{kills} kills; a sweep under load freed {} bytes; then {figures}", swept.bytes_freed);
    assert!(figures.contains("gc freed 0 bytes"), "{figures}");
}

#[test]
fn a_bulk_load_that_is_under_way_is_spared() {
    let cluster = cluster(2, 16 << 20);
    let [client, sweeper] = [(); 2].map(|()| patient_client(cluster.url()));
    let (mut loader, keys) = (client.bulk_loader("t", TreeOptions::new()).unwrap(), 6000);
    for n in 0..keys {
        loader.push(key(n), value(n, 0)).unwrap();
        if n % 2000 == 1999 {
            assert_eq!(sweeper.sweep(unpaced()).unwrap().blocks_freed, 0);
        }
    }
    let tree = loader.finish().unwrap();
    load(&sweeper, "other", keys);
    assert_as_loaded(&tree, keys);
}

#[test]
fn a_client_that_passes_no_barrier_is_named_and_nothing_is_freed() {
    let server = ServerProcess::start(&["--lease", "90s"]);
    leak(&server, 64, 1);
    let (stopped, used) = (RawSession::open(&server.url()), server.metric("pool_used_bytes"));
    let session = stopped.id().to_string();
    farleaf(&server.url(), &["gc", "--timeout", "1s"]).expect(3, &[&session, "has held up upkeep"]);
    assert!(server.metric("pool_used_bytes") >= used && server.metric("pool_leaked_bytes") > 0);

    let slow = farleaf::UpkeepOptions::new().rate(1);
    assert!(patient_client(&server.url()).sweep(slow).unwrap_err().is_invalid_input());
    assert_eq!(
        patient_client(&server.url()).drain(0, unpaced()).unwrap_err().refusal(),
        Some(Refusal::NodeNeeded)
    );
}

#[test]
fn a_writer_that_finds_the_pool_full_of_leaks_has_them_swept() {
    let server = ServerProcess::start(&["--size", "4MiB"]);
    let tree = patient_client(&server.url()).open_tree("t").unwrap();
    leak(&server, 64 << 10, 64);
    let (fitted, error) = fill(&tree, 0, 10_000);
    assert!(fitted > 250, "{fitted}");
    assert!(error.to_string().contains("trees hold 3."), "{error}");
}

#[test]
#[ignore = "it waits for the ten seconds that a client lets pass"]
fn routine_upkeep_frees_leaks_with_no_command() {
    let server = ServerProcess::start(&[]);
    let _tree = load(&patient_client(&server.url()), "t", 100);
    leak(&server, 64 << 10, 64);
    eventually("a client sweeps", || server.metric("pool_used_bytes") < 1 << 20);
}

#[test]
fn memory_that_small_values_leave_in_pieces_holds_large_ones_with_no_command() {
    for is_in_order in [true, false] {
        let pool_bytes = scaled(64 << 20).max(8 << 20);
        let cluster = cluster(1, pool_bytes as u64);
        let (client, mut rng) = (patient_client(cluster.url()), Rng::with_seed(1));
        let tree = client.open_tree("t").unwrap();
        let (small, _) = fill(&tree, 0, 200);
        let is_kept = |&n: &usize| if is_in_order { n % 10 == 0 } else { rng.u8(..10) == 0 };
        let (kept, gone): (Vec<_>, Vec<_>) = (0..small).partition(is_kept);
        gone.iter().for_each(|&n| assert!(tree.delete((n as u64).to_be_bytes()).unwrap()));

        let (large, error) = fill(&tree, small, 1000);
        let mib = (large * 1000) as f64 / f64::from(1 << 20);
        println!(
            "in order: {is_in_order}; {mib:.1} MiB fitted in {pool_bytes} bytes, and then {error}"
        );
        assert!(large * 1000 >= pool_bytes / 64 * 38, "{mib} MiB");
        let report = tree.check().unwrap();
        assert!(report.ok() && report.keys == (kept.len() + large) as u64, "{report:?}");
    }
}

#[test]
fn compact_makes_holes_usable_under_load() {
    let server = ServerProcess::start(&["--size", "16MiB"]);
    let (client, keys) = (patient_client(&server.url()), scaled(6000).max(600));
    scatter(&client, "t", keys);
    let before = server.metric("pool_unusable_bytes");
    assert!(before > keys as u64 * 300, "{before}");
    let planned = client.compact(unpaced().dry_run(true)).unwrap();
    assert!(planned.bytes_moved > 0 && server.metric("pool_unusable_bytes") > before / 2);

    let moved = under_load(&server.url(), "t", keys, |_| client.compact(unpaced()).unwrap());
    let after = server.metric("pool_unusable_bytes");
    assert!(moved.bytes_moved > 0 && after < before / 2, "{before} to {after}, by {moved:?}");
    assert_eq!(client.gc().unwrap().bytes_used, used_bytes(&client)[0]);
}
