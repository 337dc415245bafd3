//! Processes meet on one tree, servers join a running cluster, and strangers are refused by name.

use std::io::stdin;

use farleaf::{Client, Error};

use crate::support::{
    self, Memcached, ServerProcess, Workload, eventually, patient_client, scaled, url_of,
};

#[test]
fn four_processes_that_create_and_fill_one_tree_at_once_lose_nothing() {
    let keys = |writer: u64| {
        let all = (writer..scaled(40_000) as u64).step_by(4);
        all.map(|n| n.wrapping_mul(0x9e37_79b9_7f4a_7c15).to_be_bytes())
    };
    let children = support::children(|arguments| {
        stdin().lines().next();
        let tree = patient_client(arguments[0]).open_tree("new").unwrap();
        keys(arguments[1].parse().unwrap()).for_each(|key| tree.put(key, key).unwrap());
    });
    let mut all = Vec::from_iter((0..4).flat_map(keys));
    all.sort_unstable();
    for _ in 0..3 {
        let servers = ["0", "1"].map(|id| ServerProcess::start(&["--id", id, "--lease", "60s"]));
        let url = url_of(&servers);
        let mut writers = ["0", "1", "2", "3"].map(|writer| children.spawn(&[&url, writer]));
        writers.iter_mut().for_each(|writer| writer.tell("go"));
        let stale = patient_client(&url).open_tree("new").unwrap();
        eventually("the tree has grown", || stale.count().unwrap() > all.len() as u64 / 8);
        writers.iter_mut().for_each(|writer| _ = writer.succeed());

        let cold = patient_client(&url);
        let tiny = Client::builder().cache_bytes(1).connect(&url).unwrap();
        assert_eq!(cold.list_trees().unwrap(), ["new"]);
        for tree in [stale, cold.open_tree("new").unwrap(), tiny.open_tree("new").unwrap()] {
            let entries = Vec::from_iter(tree.iter().map(Result::unwrap));
            assert!(entries.iter().map(|(key, _)| &**key).eq(all.iter().map(|key| &key[..])));
            assert!(entries.iter().all(|(key, value)| key == value));
        }
        assert_eq!(cold.open_tree("new").unwrap().check().unwrap().problems, [""; 0]);
    }
}

/// Waits until the running writers keep allocating on `server`, as nothing else does.
fn await_use(server: &ServerProcess, writers: u64) {
    eventually("the writers use the new server", || {
        server.metric("sessions") >= writers && server.metric("pool_used_bytes") > 8 << 10
    });
}

#[test]
fn running_clients_use_a_server_that_another_client_has_named() {
    let children = Workload::children();
    let first = ServerProcess::start(&["--size", "16MiB", "--lease", "90s"]);
    let workload = Workload::start(children, &first.url(), 1, false);
    let servers = [first, ServerProcess::start(&["--id", "1", "--lease", "90s"])];
    drop(patient_client(&url_of(&servers)));
    await_use(&servers[1], 1);
    workload.finish(&servers);
}

#[test]
#[ignore = "needs memcached"]
fn running_clients_use_a_new_server_and_do_not_notice_faults_of_memcached() {
    let children = Workload::children();
    let mut memcached = Memcached::start();
    let (address, url) = (memcached.address.clone(), memcached.url());
    let start = |id| ServerProcess::start(&["--memcached", &address, "--id", id, "--lease", "60s"]);
    let first = start("0");
    let mut workload = Workload::start(children, &url, 1, false);
    let mut carry_on = || {
        // Long enough for the servers and the client to go to memcached.
        std::thread::sleep(farleaf_common::rendezvous::REPUBLISH_INTERVAL * 3 / 2);
        workload.await_all(scaled(1000) as u64);
    };
    assert_eq!(memcached.command("flush_all"), "OK");
    carry_on();
    memcached.process.freeze();
    carry_on();
    memcached.process.kill();
    carry_on();
    let impatient = Client::builder().timeout(std::time::Duration::from_millis(300));
    let error = impatient.connect(&url).err().unwrap();
    assert!(error.to_string().contains(&address), "{error}");

    memcached.restart();
    let second = start("1");
    await_use(&second, 1);
    assert_eq!(patient_client(&url).status().unwrap().len(), 2);
    workload.finish(&[first, second]);
}

#[test]
fn a_second_claim_to_an_id_and_a_server_of_another_cluster_are_refused_by_name() {
    let first = ServerProcess::start(&[]);
    let second = ServerProcess::start(&["--id", "1"]);
    let known = url_of([&first, &second]);
    patient_client(&known).open_tree("t").unwrap().put("key", "value").unwrap();
    let strangers = [
        (&["--id", "0"][..], "node 0"),
        (&["--id", "1"], "node 1"),
        (&["--id", "2", "--cluster", "other"], "\"other\""),
    ];
    for (flags, name) in strangers {
        let stranger = ServerProcess::start(flags);
        let error = Client::connect(url_of([&first, &second, &stranger])).err().unwrap();
        assert!(matches!(error, Error::Refused { .. }), "{error}");
        let text = error.to_string();
        assert!(text.contains(name) && text.contains(&stranger.address), "{text}");
    }
    // A URL that hides the running node 1 must not make its twin take its place.
    let twin = ServerProcess::start(&["--id", "1"]);
    let error = Client::connect(url_of([&first, &twin])).err().unwrap();
    assert!(
        matches!(error, Error::Refused { .. }) && error.to_string().contains("node 1"),
        "{error}"
    );
    let tree = patient_client(&known).open_tree("t").unwrap();
    assert_eq!(tree.get("key").unwrap().as_deref(), Some(&b"value"[..]));
}
