//! A server that is down or comes back empty gives errors that name it, and never a wrong answer.

use std::time::Duration;

use farleaf::{Client, Error, Tree, TreeOptions};

use crate::support::{
    RawSession, ServerProcess, eventually, farleaf, patient_client, scaled, url_of,
};

fn entries() -> impl Iterator<Item = ([u8; 8], Vec<u8>)> {
    let value = |n: u64| n.to_le_bytes().repeat(if n.is_multiple_of(10) { 20 } else { 1 });
    (0..scaled(20_000).max(2000) as u64).map(move |n| (n.to_be_bytes(), value(n)))
}

/// Two servers, and a tree that has nodes on both.
fn two_servers() -> ([ServerProcess; 2], Client, Tree) {
    let servers = ["0", "1"].map(|id| ServerProcess::start(&["--id", id]));
    // On rdma the tests run on an emulated CPU.
    let timeout =
        Duration::from_secs(if crate::support::fabric() == memory_server::FabricKind::Rdma {
            15
        } else {
            2
        });
    let client = Client::builder().timeout(timeout).connect(url_of(&servers)).unwrap();
    let tree = load_on_both(&client);
    (servers, client, tree)
}

/// Writers take what blocks are at hand, so a load may be done before node 1 has lent any.
fn load_on_both(client: &Client) -> Tree {
    let mut loaded = None;
    eventually("the tree has nodes on both servers", || {
        client.drop_tree("t").unwrap();
        let tree = loaded.insert(client.open_tree("t").unwrap());
        tree.put_many(&Vec::from_iter(entries())).unwrap();
        tree.check().unwrap().bytes_by_node.into_keys().eq([0, 1])
    });
    loaded.unwrap()
}

/// The errors from getting each key. Every get that succeeds is right.
fn failed_gets(tree: &Tree) -> impl Iterator<Item = ([u8; 8], Error)> {
    entries().step_by(7).filter_map(|(key, value)| {
        let got = tree.get(key).map(|found| assert_eq!(found.as_deref(), Some(&value[..])));
        Some((key, got.err()?))
    })
}

#[test]
fn a_server_that_is_down_is_named_and_one_that_comes_back_empty_is_data_lost() {
    let (mut servers, client, tree) = two_servers();
    servers[1].process.kill();
    let mut failed = None;
    eventually("a get fails", || {
        failed = failed_gets(&tree).next();
        failed.is_some()
    });
    let (key, error) = failed.unwrap();
    assert!(matches!(error, Error::Unavailable { node: 1, .. }), "{error}");
    assert!(error.to_string().contains(&servers[1].address), "{error}");
    let status = client.status().unwrap();
    assert!(status[0].error.is_none() && status[1].error.is_some(), "{status:?}");

    servers[1].restart();
    eventually("the loss shows", || matches!(tree.get(key), Err(Error::DataLost { .. })));
    let newcomer = patient_client(&url_of(&servers));
    for tree in [tree.clone(), newcomer.open_tree("t").unwrap()] {
        let errors = Vec::from_iter(failed_gets(&tree).map(|(_, error)| error));
        assert!(!errors.is_empty());
        for error in errors.into_iter().chain([tree.iter().find_map(Result::err).unwrap()]) {
            assert!(matches!(error, Error::DataLost { node: 1, .. }), "{error}");
        }
        assert!(!tree.check().is_ok_and(|report| report.ok()));
    }

    assert!(newcomer.drop_tree("t").unwrap());
    let restored = newcomer.bulk_load("t", TreeOptions::new(), entries()).unwrap();
    assert!(restored.check().unwrap().ok());
    assert_eq!(failed_gets(&client.open_tree("t").unwrap()).count(), 0);
    drop((client, tree));
    eventually("gc runs alone", || newcomer.gc().is_ok());
    assert_eq!(failed_gets(&restored).count(), 0);
}

/// Leaves a block lent that nothing holds, as a crashed client does.
fn leak_a_block(server: &ServerProcess) {
    RawSession::open(&server.url()).allocate(64);
    eventually("the session ends", || server.metric("sessions") == 0);
}

#[test]
fn gc_and_status_go_on_without_a_dead_server_that_holds_nothing() {
    let zero = ServerProcess::start(&[]);
    patient_client(&zero.url()).bulk_load("t", TreeOptions::new(), entries()).unwrap();
    let mut idle = ServerProcess::start(&["--id", "1"]);
    let both = url_of([&zero, &idle]);
    farleaf(&both, &["status"]).expect(0, &[&idle.address]);
    idle.process.kill();

    for url in [&both, &zero.url()] {
        leak_a_block(&zero);
        farleaf(url, &["gc"]).expect(0, &["freed 1 block", "node 1 was not swept", &idle.address]);
        farleaf(url, &["gc", "--json"]).expect(0, &[r#""node":1"#, &idle.address]);
        let status = farleaf(url, &["status"]).expect(3, &["1 server of 2 failed"]);
        let rows = Vec::from_iter(status.stdout.lines());
        assert!(rows[1].contains("64 MiB") && rows[2].contains("cannot reach"), "{rows:?}");
    }
    let client = patient_client(&both);
    assert_eq!(Vec::from_iter(client.gc().unwrap().unreached.into_keys()), [1]);
    assert_eq!(failed_gets(&client.open_tree("t").unwrap()).count(), 0);

    // A server that died before it was ever enrolled is known only from the URL.
    let fresh = ServerProcess::start(&[]);
    farleaf(&url_of([&fresh, &idle]), &["status"]).expect(0, &["not among these", &idle.address]);
}

#[test]
fn gc_frees_nothing_while_part_of_a_tree_is_out_of_reach() {
    let (mut servers, client, tree) = two_servers();
    drop((client, tree));
    leak_a_block(&servers[0]);
    let used = servers[0].metric("pool_used_bytes");
    servers[1].process.kill();
    farleaf(&url_of(&servers), &["gc", "--timeout", "2s"])
        .expect(3, &["node 1", "nothing was freed", "the tree \"t\""]);
    assert_eq!(servers[0].metric("pool_used_bytes"), used);
}

#[test]
fn gc_frees_nothing_if_a_server_that_it_left_out_comes_back_during_the_walk() {
    let (_directory, path) = crate::pool_file::pool_path();
    let mut servers =
        [ServerProcess::start(&[]), ServerProcess::start(&["--id", "1", "--pool", &path])];
    load_on_both(&patient_client(&url_of(&servers)));
    leak_a_block(&servers[0]);
    servers[1].terminate();
    let client = patient_client(&servers[0].url());
    let error = std::thread::scope(|scope| {
        // This listener takes the sweep's one attempt to begin there, and drops it.
        let stand_in = std::net::TcpListener::bind(&servers[1].address).unwrap();
        let sweep = scope.spawn(|| client.gc());
        drop(stand_in.accept().unwrap());
        drop(stand_in);
        servers[1].restart();
        sweep.join().unwrap().unwrap_err()
    });
    assert!(error.to_string().contains("did not answer when the sweep began"), "{error}");
    let report = client.gc().unwrap();
    assert!(report.blocks_freed == 1 && report.unreached.is_empty(), "{report:?}");
}

#[test]
fn a_frozen_tcp_server_is_named_by_the_deadline_and_used_again_when_it_thaws() {
    let mut server = ServerProcess::start(&["--fabric", "tcp"]);
    let client = Client::builder().timeout(Duration::from_secs(1)).connect(server.url()).unwrap();
    let tree = client.open_tree("t").unwrap();
    tree.put("key", "old").unwrap();
    server.process.freeze();
    let error = tree.put("key", "new").unwrap_err();
    assert!(matches!(error, Error::Unavailable { node: 0, .. }), "{error}");
    server.process.thaw();
    eventually("it answers", || tree.get("key").is_ok_and(|value| &*value.unwrap() == b"old"));
    eventually("its lock comes free", || tree.put("key", "new").is_ok());
}

#[test]
fn losing_node_0_loses_the_cluster_and_says_so() {
    let (mut servers, _client, tree) = two_servers();
    servers[0].process.kill();
    servers[0].restart();
    eventually("the loss shows", || {
        failed_gets(&tree).any(|(_, error)| matches!(error, Error::DataLost { node: 0, .. }))
    });
    // The other server still holds pieces of trees that the new catalog knows nothing of.
    let error = Client::connect(url_of(&servers)).expect_err("the old pool was taken in");
    assert!(error.to_string().contains("node 1"), "{error}");

    servers[1].process.kill();
    servers[1].restart();
    let newcomer = patient_client(&url_of(&servers));
    assert_eq!(newcomer.list_trees().unwrap(), [""; 0]);
    let restored = newcomer.bulk_load("t", TreeOptions::new(), entries()).unwrap();
    assert_eq!(failed_gets(&restored).count(), 0);
}
