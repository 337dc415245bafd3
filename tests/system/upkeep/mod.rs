//! Upkeep while clients work: sweeps, moves, damaged pools, the manual's recipes, and the soak.

mod damaged;
mod figures;
mod moves;
mod recipes;
mod soak;
mod sweeps;

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};

use farleaf::{Client, Tree, TreeOptions, UpkeepOptions};
use fastrand::Rng;

use crate::support::{eventually, patient_client};

fn unpaced() -> UpkeepOptions {
    UpkeepOptions::new().rate(u64::MAX)
}

/// Keys that ascend with `n`, and are long enough for their fences to be records.
fn key(n: usize) -> String {
    format!("a prefix of some length/{n:09}")
}

/// One value in three is short enough to lie in its leaf.
fn value(n: usize, version: u8) -> Vec<u8> {
    vec![version; [8, 200, 700][n % 3]]
}

fn load(client: &Client, name: &str, keys: usize) -> Tree {
    // This opens a session with each server. A load could otherwise be over before some are open.
    client.sessions().unwrap();
    client.bulk_load(name, TreeOptions::new(), (0..keys).map(|n| (key(n), value(n, 0)))).unwrap()
}

/// Puts what [`load`] does, in turn with values that then go and leave the pools in pieces.
fn scatter(client: &Client, name: &str, keys: usize) {
    let [tree, filler] = [name, "filler"].map(|name| client.open_tree(name).unwrap());
    for n in 0..keys {
        tree.put(key(n), value(n, 0)).unwrap();
        // A client leases the blocks of each size side by side.
        (2 * n..2 * n + 2).for_each(|twin| filler.put(key(twin), value(n, 0)).unwrap());
    }
    client.drop_tree("filler").unwrap();
}

#[track_caller]
fn assert_as_loaded(tree: &Tree, keys: usize) {
    assert_eq!(tree.check().unwrap().problems, [""; 0]);
    let found = tree.iter().map(Result::unwrap).map(|(key, value)| (key.to_vec(), value.to_vec()));
    assert!(found.eq((0..keys).map(|n| (key(n).into_bytes(), value(n, 0)))));
}

/// What each server has lent, in order of node.
fn used_bytes(client: &Client) -> Vec<u64> {
    client.status().unwrap().into_iter().map(|node| node.server.unwrap().used_bytes).collect()
}

/// Does `work` while another client reads, writes, scans and transacts in the tree that [`load`]
/// made, and meets no error and no wrong value. `work` is given the count of its operations.
fn under_load<T>(url: &str, name: &str, keys: usize, work: impl FnOnce(&AtomicU64) -> T) -> T {
    struct Stop<'a>(&'a AtomicBool);
    impl Drop for Stop<'_> {
        fn drop(&mut self) {
            self.0.store(true, Relaxed);
        }
    }
    let (client, stop, done) = (patient_client(url), AtomicBool::new(false), AtomicU64::new(0));
    let tree = client.open_tree(name).unwrap();
    let mut versions = Vec::from_iter(tree.iter().map(|entry| entry.unwrap().1[0]));
    let result = std::thread::scope(|scope| {
        scope.spawn(|| {
            let mut rng = Rng::with_seed(1);
            while !stop.load(Relaxed) {
                let (n, other) = (rng.usize(..keys), rng.usize(..keys));
                assert_eq!(tree.get(key(n)).unwrap().unwrap(), value(n, versions[n]));
                versions[n] = versions[n].wrapping_add(1);
                match rng.u8(..16) {
                    0 => {
                        let both = client.transact(|tx| {
                            tx.get(&tree, key(other))?;
                            tx.put(&tree, key(n), value(n, versions[n]))
                        });
                        both.unwrap();
                    }
                    _ => tree.put(key(n), value(n, versions[n])).unwrap(),
                }
                if rng.u8(..32) == 0 {
                    let scanned =
                        tree.range(key(n)..).limit(20).map(|entry| entry.unwrap().1.to_vec());
                    assert!(scanned.eq((n..keys).take(20).map(|n| value(n, versions[n]))));
                }
                done.fetch_add(1, Relaxed);
            }
        });
        let _stop = Stop(&stop);
        eventually("the load begins", || done.load(Relaxed) > 0);
        work(&done)
    });
    assert_eq!(tree.check().unwrap().problems, [""; 0]);
    let found = tree.iter().map(|entry| entry.unwrap().1.to_vec());
    assert!(found.eq((0..keys).map(|n| value(n, versions[n]))));
    result
}
