//! A cluster grows and shrinks while a client works, and that client sees no error.

use std::sync::mpsc;

use farleaf::{Error, Refusal};
use farleaf_fabric::Host;
use farleaf_fabric::drive::block_on;
use memory_server::{LocalCluster, Server};

use super::{assert_as_loaded, load, under_load, unpaced, used_bytes};
use crate::support::{
    Process, ServerProcess, binary, eventually, farleaf, host, patient_client, url_of,
};

fn servers(count: usize) -> Vec<ServerProcess> {
    (0..count)
        .map(|id| ServerProcess::start(&["--id", &id.to_string(), "--lease", "90s"]))
        .collect()
}

#[test]
fn a_fourth_server_gets_its_share_and_then_another_leaves() {
    // The working client holds tens of KiB on each server, which must be little beside the tree.
    let (mut servers, keys) = (servers(4), 30_000);
    let (first_three, url) = (url_of(&servers[..3]), url_of(&servers));
    load(&patient_client(&first_three), "t", keys);
    let client = patient_client(&url);
    assert_eq!(used_bytes(&client)[3], 0);
    under_load(&first_three, "t", keys, |_| {
        assert!(client.rebalance(unpaced()).unwrap().blocks_moved > 0);
    });
    let used = used_bytes(&client);
    let even = used.iter().sum::<u64>() / 4;
    println!("after rebalance, the servers have lent {used:?}");
    assert!(used.iter().all(|used| used.abs_diff(even) <= even / 10), "{used:?}");

    under_load(&url, "t", keys, |done| {
        farleaf(&url, &["drain", "1"]).expect(0, &["moved", "node 1 is retired"]);
        servers[1].terminate();
        let so_far = done.load(std::sync::atomic::Ordering::Relaxed);
        eventually("the client goes on", || {
            done.load(std::sync::atomic::Ordering::Relaxed) > so_far + 100
        });
    });
    let nodes = Vec::from_iter(client.status().unwrap().iter().map(|status| status.node));
    assert_eq!(nodes, [0, 2, 3]);
    farleaf(&url, &["drain", "1", "--json"]).expect(0, &[r#""blocks_moved":0"#]);
    assert!(!client.tree_sizes().unwrap()[0].bytes_by_node.contains_key(&1));
    assert_eq!(client.gc().unwrap().blocks_freed, 0);

    // An empty server may take the number again.
    servers[1].restart();
    assert_eq!(patient_client(&url).status().unwrap().len(), 4);
}

#[test]
fn a_drain_that_is_killed_leaves_its_node_at_work_and_can_be_run_again() {
    let (servers, keys) = (servers(2), 6000);
    let (url, client) = (url_of(&servers), patient_client(&url_of(&servers)));
    let tree = load(&client, "t", keys);
    let mut command = binary("farleaf");
    command.args(["--url", &url, "drain", "1", "--rate", "256KiB"]);
    let (mut drain, before) = (Process::spawn(command), servers[0].metric("pool_used_bytes"));
    eventually("the drain is under way", || {
        servers[1].metric("pool_shut") == 1 && servers[0].metric("pool_used_bytes") != before
    });
    drain.kill();
    eventually("the node lends again", || servers[1].metric("pool_shut") == 0);
    assert_as_loaded(&tree, keys);

    let (sender, reports) = mpsc::channel();
    let report =
        client.drain(1, unpaced().on_progress(move |it| sender.send(it).unwrap())).unwrap();
    let last = reports.into_iter().last().unwrap();
    assert!(last.pass >= 2 && last.bytes_moved == report.bytes_moved && report.bytes_moved > 0);
    assert_as_loaded(&tree, keys);
    assert_eq!(client.gc().unwrap().blocks_freed, 0);
}

#[test]
fn a_node_whose_blocks_fit_nowhere_else_stays() {
    let servers = [ServerProcess::start(&["--size", "1MiB"]), ServerProcess::start(&["--id", "1"])];
    let (client, keys) = (patient_client(&url_of(&servers)), 6000);
    let tree = load(&client, "t", keys);
    let error = client.drain(1, unpaced()).unwrap_err();
    assert!(matches!(error, Error::PoolFull { .. }) && error.to_string().contains("node 1 stays"));
    assert_as_loaded(&tree, keys);
    tree.put("more", [0; 100_000]).unwrap();
    assert_eq!(client.forget(1, unpaced()).unwrap_err().refusal(), Some(Refusal::NodeNeeded));
    assert!(client.drain(7, unpaced()).unwrap_err().is_invalid_input());
}

#[test]
fn replicated_nodes_are_swept_and_drained_and_their_copies_agree() {
    let (mut cluster, keys) = (LocalCluster::replicated(2, 2).unwrap(), 1500);
    let (url, client) = (cluster.url().to_owned(), patient_client(cluster.url()));
    let (tree, zero) = (load(&client, "t", keys), cluster.servers()[0].address().to_owned());
    let neighbours = || block_on(host(&url).describe(&zero)).unwrap().group.unwrap().neighbours;
    eventually("node 0 tells of node 1's servers", || neighbours().len() == 2);
    under_load(&url, "t", keys, |_| {
        client.sweep(unpaced()).unwrap();
        assert!(client.drain(1, unpaced()).unwrap().blocks_moved > 0);
    });
    let last_word =
        |server: &Server| block_on(host(&url).describe(server.address())).ok()?.group?.problem;
    eventually("node 1's servers know that they may stop", || {
        cluster.servers()[2..]
            .iter()
            .all(|it| last_word(it).is_some_and(|it| it.contains("drained")))
    });
    eventually("clients are told of them no more", || neighbours().is_empty());
    assert_eq!(tree.check_copies().unwrap().problems, [""; 0]);
    for server in [2, 3, cluster.primary(0).unwrap()] {
        cluster.kill(server).unwrap();
    }
    let report = tree.check().unwrap();
    assert!(report.ok() && report.keys == keys as u64, "{report:?}");
}
