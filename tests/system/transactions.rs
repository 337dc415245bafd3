//! Transactions between real processes, and what they refuse.
//!
//! `FARLEAF_TEST_KILLS` sets how many tellers are killed.

use std::time::Duration;

use farleaf::{
    Bytes, Client, Error, MAX_TRANSACTION_BYTES, MAX_TRANSACTION_KEYS, MAX_VALUE_BYTES, Tree,
};
use fastrand::Rng;

use crate::crashes::kills;
use crate::support::{self, ServerProcess, cluster, patient_client, scaled, url_of};

const ACCOUNTS: u8 = 16;

/// Accounts lie in two trees, and every fourth has a long value.
struct Bank {
    client: Client,
    trees: [Tree; 2],
}

impl Bank {
    fn open(url: &str) -> Self {
        let client = patient_client(url);
        Self { trees: ["even", "odd"].map(|name| client.open_tree(name).unwrap()), client }
    }

    fn tree(&self, account: u8) -> &Tree {
        &self.trees[usize::from(account % 2)]
    }

    fn transfer(&self, rng: &mut Rng) -> Result<(), Error> {
        let moves = rng.choose_multiple(0..ACCOUNTS, 2).into_iter().zip([7, -7]);
        self.client.transact(|tx| {
            for (account, amount) in moves.clone() {
                let mut value = (balance(tx.get(self.tree(account), [account])?) + amount)
                    .to_le_bytes()
                    .to_vec();
                value.resize(if account % 4 == 0 { 200 } else { 8 }, 0);
                tx.put(self.tree(account), [account], value)?;
            }
            Ok(())
        })
    }

    /// The sum of the balances, and of their sizes.
    fn totals(&self) -> (i64, i64) {
        let balances = self.client.transact(|tx| {
            let each =
                (0..ACCOUNTS).map(|account| tx.get(self.tree(account), [account]).map(balance));
            each.collect::<Result<Vec<_>, Error>>()
        });
        balances.unwrap().iter().fold((0, 0), |(sum, size), it| (sum + it, size + it.abs()))
    }
}

fn balance(value: Option<Bytes>) -> i64 {
    value.map_or(0, |value| i64::from_le_bytes(*value.first_chunk().unwrap()))
}

#[test]
fn a_bank_keeps_its_total_while_its_tellers_are_killed() {
    let children = support::children(|arguments| {
        let (bank, mut rng) =
            (Bank::open(arguments[0]), Rng::with_seed(arguments[1].parse().unwrap()));
        for count in 0.. {
            bank.transfer(&mut rng).unwrap();
            if count == 3 {
                println!("at work");
            }
        }
    });
    let (kills, mut rng) = (kills(scaled(30).max(3)), Rng::with_seed(1));
    let size = format!("{}MiB", 32 + kills);
    let servers = ["0", "1"].map(|id| ServerProcess::start(&["--id", id, "--size", &size]));
    let (url, mut tellers) = (url_of(&servers), Vec::new());
    let bank = Bank::open(&url);
    for round in 0..kills {
        tellers.push(children.spawn(&[&url, &round.to_string()]));
        assert_eq!(tellers[tellers.len() - 1].line(), "at work");
        std::thread::sleep(Duration::from_micros(rng.u64(..3000)));
        if tellers.len() == 2 {
            tellers.drain(..).for_each(|mut teller| teller.kill());
            assert_eq!(bank.totals().0, 0, "after {round} kills");
            bank.transfer(&mut rng).unwrap();
        }
    }
    tellers.iter_mut().for_each(|teller| teller.kill());
    let report = bank.client.gc().unwrap();
    let (sum, moved) = bank.totals();
    assert!(sum == 0 && moved > 0, "{sum} of {moved}");
    let entries = bank.trees.iter().flat_map(Tree::iter);
    assert_eq!(entries.map(|entry| balance(Some(entry.unwrap().1))).sum::<i64>(), 0);
    assert!(bank.trees.iter().all(|tree| tree.check().unwrap().ok()));
    assert!(report.bytes_used < 64 << 10, "{report:?}");
    assert_eq!(bank.client.list_trees().unwrap(), ["even", "odd"]);
}

#[test]
fn a_closure_sees_its_own_writes_runs_again_after_a_conflict_and_may_fail_in_its_own_way() {
    let cluster = cluster(1, 16 << 20);
    let client = patient_client(cluster.url());
    let (tree, mut runs) = (client.open_tree("t").unwrap(), 0);
    let last = client.transact(|tx| {
        runs += 1;
        let seen = tx.get(&tree, "a")?;
        if runs == 1 {
            tree.put("a", "theirs")?;
            assert_eq!(tx.get(&tree, "a")?, None);
        }
        tx.put(&tree, "b", "mine")?;
        tx.delete(&tree, "a")?;
        assert_eq!(tx.get_many(&tree, &["a", "b"])?, [None, Some(b"mine"[..].into())]);
        Ok::<_, Error>(seen)
    });
    assert!(last.unwrap().unwrap() == "theirs" && runs == 2);

    let failed: Result<(), Box<dyn std::error::Error>> = client.transact(|tx| {
        tx.get_many(&tree, &["a", "b"])?;
        tx.put(&tree, "c", "never")?;
        Err("not today".into())
    });
    assert_eq!(failed.unwrap_err().to_string(), "not today");
    assert!(tree.iter().keys().map(Result::unwrap).eq(["b"]));
}

#[test]
fn a_transaction_that_always_loses_gives_up() {
    let cluster = cluster(1, 16 << 20);
    let client = Client::builder().timeout(Duration::from_secs(2)).connect(cluster.url()).unwrap();
    let tree = client.open_tree("t").unwrap();
    let lost = client.transact(|tx| {
        tx.get(&tree, "n")?;
        tree.increment("n", 1)?;
        tx.put(&tree, "other", "never")
    });
    assert!(matches!(lost, Err(Error::Conflict { .. })), "{lost:?}");
    assert_eq!(tree.get("other").unwrap(), None);
}

#[test]
fn each_limit_is_met_and_then_refused_with_nothing_written() {
    let cluster = cluster(1, 128 << 20);
    let client = patient_client(cluster.url());
    let tree = client.open_tree("t").unwrap();
    let fill = |keys: usize, byte: u8, len: usize| {
        client.transact(|tx| {
            (0..keys).try_for_each(|n| tx.put(&tree, n.to_be_bytes(), vec![byte; len]))
        })
    };
    let assert_refused = |result: Result<(), Error>, words: &str| {
        let error = result.unwrap_err();
        assert!(error.is_invalid_input() && error.to_string().contains(words), "{error}");
    };
    let most = MAX_TRANSACTION_BYTES / MAX_VALUE_BYTES;
    assert_refused(fill(MAX_TRANSACTION_KEYS + 1, 1, 8), "1024 keys");
    assert_refused(fill(most + 1, 1, MAX_VALUE_BYTES), "16777216 bytes");
    let foreign = patient_client(cluster.url()).open_tree("t").unwrap();
    assert_refused(client.transact(|tx| tx.put(&foreign, "k", "v")), "its own client");
    assert_eq!(tree.count().unwrap(), 0);

    fill(MAX_TRANSACTION_KEYS, 1, 8).unwrap();
    fill(most, 2, MAX_VALUE_BYTES).unwrap();
    assert_refused(fill(most + 5, 3, MAX_VALUE_BYTES / 2), "old and new values");
    let firsts = Vec::from_iter(tree.iter().map(|entry| entry.unwrap().1[0]));
    assert_eq!(firsts, [vec![2; most], vec![1; MAX_TRANSACTION_KEYS - most]].concat());
}

#[test]
fn a_stale_run_that_passes_a_limit_is_run_again() {
    let cluster = cluster(1, 32 << 20);
    let client = patient_client(cluster.url());
    let [a, b] = ["a", "b"].map(|name| client.open_tree(name).unwrap());
    let large = vec![1; MAX_VALUE_BYTES * 2 / 3];
    for (key, guarded) in [("in the same tree", &a), ("in another", &b)] {
        let is_first = client.transact(|tx| {
            let is_first = tx.get(&a, key)?.is_none();
            if is_first {
                a.put(key, "theirs")?;
                guarded.put(key, &large)?;
                tx.put(guarded, key, vec![2; large.len()])?;
                tx.put(&a, "other", "mine")?;
            }
            Ok::<_, Error>(is_first)
        });
        assert!(!is_first.unwrap(), "{key}");
    }
}

#[test]
fn a_client_that_closes_leaves_no_decision_and_no_block() {
    let cluster = cluster(1, 16 << 20);
    let transfers = |count| {
        let (bank, mut rng) = (Bank::open(cluster.url()), Rng::with_seed(1));
        (0..count).for_each(|_| bank.transfer(&mut rng).unwrap());
    };
    transfers(scaled(2000).max(50));
    assert_nothing_is_left(cluster.url());
}

#[test]
fn a_transaction_with_values_of_many_sizes_is_cleared_up_after() {
    let cluster = cluster(1, 64 << 20);
    for byte in [1, 2] {
        let client = patient_client(cluster.url());
        let tree = client.open_tree("t").unwrap();
        let value = |key: u8| vec![byte; (200.0 * 1.2_f64.powi(key.into())) as usize];
        client.transact(|tx| (0..32).try_for_each(|key| tx.put(&tree, [key], value(key)))).unwrap();
    }
    assert_nothing_is_left(cluster.url());
}

#[track_caller]
fn assert_nothing_is_left(url: &str) {
    let client = patient_client(url);
    let before = client.counters().bytes_written;
    assert_eq!(client.gc().unwrap().blocks_freed, 0);
    assert_eq!(client.counters().bytes_written, before, "gc had a transaction to finish");
}
