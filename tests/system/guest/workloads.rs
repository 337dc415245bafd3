//! Trees over real verbs.

use std::collections::BTreeMap;
use std::sync::Barrier;
use std::thread;

use farleaf::{Client, Tree};
use memory_server::{FabricKind, Server};

use super::resources;
use crate::support::{Memcached, PATIENCE, ServerProcess, children, eventually, patient_client};

type Entries = BTreeMap<Vec<u8>, Vec<u8>>;

/// Puts, deletes, gets and scans keys that are this writer's alone and that share leaves with
/// everyone's. Returns what it leaves behind.
fn mixed_workload(tree: &Tree, writer: u8, operations: usize) -> Entries {
    let mut random = fastrand::Rng::with_seed(writer.into());
    let mut own = Entries::new();
    for _ in 0..operations {
        let key = vec![random.u8(..), writer];
        match random.u8(..10) {
            0..5 => {
                let value = vec![random.u8(..); [0, 8, 8, 8, 300, 5000][random.usize(..6)]];
                tree.put(&key, &value).unwrap();
                own.insert(key, value);
            }
            5 => assert_eq!(tree.delete(&key).unwrap(), own.remove(&key).is_some()),
            6..9 => {
                assert_eq!(tree.get(&key).unwrap().as_deref(), own.get(&key).map(Vec::as_slice))
            }
            _ => {
                let end = vec![key[0].saturating_add(8), writer];
                let keys = tree.range(&key[..]..&end[..]).keys().map(|key| key.unwrap().to_vec());
                let mine = Vec::from_iter(keys.filter(|key| key[1] == writer));
                assert_eq!(mine, Vec::from_iter(own.range(key..end).map(|(key, _)| key.clone())));
            }
        }
    }
    own
}

/// Runs [`mixed_workload`] on a thread for each of `writers`, and checks what they leave.
pub fn on_threads(tree: &Tree, writers: std::ops::Range<u8>, operations: usize) -> usize {
    let start = &Barrier::new(writers.len());
    let expected: Entries = thread::scope(|scope| {
        let work = |writer| {
            scope.spawn(move || {
                start.wait();
                mixed_workload(tree, writer, operations)
            })
        };
        let threads = Vec::from_iter(writers.clone().map(work));
        threads.into_iter().flat_map(|thread| thread.join().unwrap()).collect()
    });
    let entries =
        tree.iter().map(Result::unwrap).map(|(key, value)| (key.to_vec(), value.to_vec()));
    let found = Entries::from_iter(entries.filter(|(key, _)| writers.contains(&key[1])));
    assert!(found == expected, "{} entries were left, and {} found", expected.len(), found.len());
    found.len()
}

#[test]
#[ignore = "needs the Soft-RoCE guest"]
fn two_processes_share_two_servers_that_they_find_through_memcached() {
    let clients = children(|arguments| {
        let client = patient_client(arguments[0]);
        let first: u8 = arguments[1].parse().unwrap();
        let keys = on_threads(&client.open_tree("mixed").unwrap(), first..first + 4, 500);
        assert!(client.fabrics().iter().all(|fabric| *fabric == FabricKind::Rdma));
        println!("{keys}");
    });
    let memcached = Memcached::start();
    let _servers = ["0", "1"].map(|id| {
        ServerProcess::start(&["--id", id, "--lease", "60s", "--memcached", &memcached.address])
    });
    let clients = ["0", "4"].map(|first| clients.spawn(&[&memcached.url(), first]));
    let keys = clients.map(|mut client| client.succeed()[0].parse::<u64>().unwrap());

    let tree = patient_client(&memcached.url()).open_tree("mixed").unwrap();
    let report = tree.check().unwrap();
    assert!(report.ok(), "{report:?}");
    assert_eq!((report.keys, report.bytes_by_node.len()), (keys[0] + keys[1], 2));
}

#[test]
#[ignore = "needs the Soft-RoCE guest"]
fn sixty_four_threads_share_two_queue_pairs_and_nothing_is_left_behind() {
    let before = resources();
    let server = Server::builder().size(64 << 20).lease(PATIENCE).start().unwrap();
    let client = Client::builder().connections(2).timeout(PATIENCE).connect(server.url()).unwrap();
    let tree = client.open_tree("crowd").unwrap();
    let keys = on_threads(&tree, 0..64, 50);
    let report = tree.check().unwrap();
    assert!(report.ok() && report.keys == keys as u64, "{report:?}");
    assert_eq!(resources()[0], before[0] + 4, "two queue pairs, each with two ends");

    drop((tree, client));
    eventually("the session's queue pairs are gone", || resources()[0] == before[0]);
    server.stop().unwrap();
    eventually("the device is closed", || resources() == before);
}
