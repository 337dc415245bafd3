//! Expiry times, counters, updates and wide deletes.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::time::{Duration, Instant, SystemTime};

use farleaf::{Error, MAX_TIME_TO_LIVE, MAX_VALUE_BYTES, TimeToLive, TreeOptions};

use crate::support::{cluster, eventually, patient_client, scaled};

const HOUR: Duration = Duration::from_secs(3600);

fn is_about_an_hour(ttl: Result<TimeToLive, Error>) -> bool {
    matches!(ttl.unwrap(), TimeToLive::For(left) if HOUR / 2 < left && left <= HOUR + Duration::from_millis(1))
}

#[test]
fn entries_of_every_form_keep_their_times_and_go_when_those_come() {
    let cluster = cluster(1, 64 << 20);
    let tree = patient_client(cluster.url()).open_tree("t").unwrap();
    // The empty key is the low fence of a leaf with slots, which has no room for a time.
    let keys = ["".to_owned(), "k".into(), "k".repeat(512)];
    for (key, len) in
        keys.iter().flat_map(|key| [0, 8, 56, 60, MAX_VALUE_BYTES].map(|len| (key, len)))
    {
        let value = vec![7; len];
        tree.put_expiring(key, &value, HOUR).unwrap();
        assert!(
            tree.get(key).unwrap().unwrap() == value && is_about_an_hour(tree.time_to_live(key))
        );
        let (_, scanned, expiry) = tree.iter().next_with_expiry().unwrap().unwrap();
        assert!(scanned == value && expiry.unwrap() > SystemTime::now());
        assert!(tree.persist(key).unwrap());
        assert_eq!(tree.time_to_live(key).unwrap(), TimeToLive::Forever);
        assert!(tree.expire(key, HOUR).unwrap() && is_about_an_hour(tree.time_to_live(key)));
        tree.put(key, &value).unwrap();
        assert_eq!(tree.time_to_live(key).unwrap(), TimeToLive::Forever);

        assert!(tree.expire(key, Duration::ZERO).unwrap());
        eventually("it expires", || tree.count().unwrap() == 0);
        assert_eq!(
            (tree.get(key).unwrap(), tree.time_to_live(key).unwrap()),
            (None, TimeToLive::Absent)
        );
        assert!(!tree.expire(key, HOUR).unwrap() && !tree.delete(key).unwrap());
        assert_eq!(tree.check().unwrap().keys, 0);
    }
    tree.put_expiring("k", "v", MAX_TIME_TO_LIVE).unwrap();
    assert!(
        tree.put_expiring("k", "v", Duration::MAX).unwrap_err().to_string().contains("100 years")
    );
}

#[test]
fn a_lease_is_taken_renewed_and_taken_over_once_it_has_run_out() {
    let cluster = cluster(1, 16 << 20);
    let tree = patient_client(cluster.url()).open_tree("t").unwrap();
    let take = |who| tree.put_if_absent_expiring("lease", who, HOUR).unwrap();
    let renew =
        |who: &[u8], ttl| tree.compare_and_swap_expiring("lease", Some(who), who, ttl).unwrap();
    assert!(take("a").is_ok() && take("b").unwrap_err().found.unwrap() == "a");
    assert!(renew(b"b", HOUR).is_err() && renew(b"a", Duration::ZERO).is_ok());
    eventually("it runs out", || take("b").is_ok());
    assert!(renew(b"a", HOUR).is_err());
}

#[test]
fn a_bulk_load_takes_expiry_times() {
    let cluster = cluster(1, 16 << 20);
    let mut loader = patient_client(cluster.url()).bulk_loader("t", TreeOptions::new()).unwrap();
    for n in 0..900_u32 {
        let (key, value) = (n.to_be_bytes(), vec![1; if n % 100 < 3 { 5000 } else { 4 }]);
        match n % 3 {
            0 => loader.push(key, value),
            1 => loader.push_expiring(key, value, SystemTime::now() + HOUR),
            _ => loader.push_expiring(key, value, SystemTime::UNIX_EPOCH),
        }
        .unwrap();
    }
    let tree = loader.finish().unwrap();
    assert!(is_about_an_hour(tree.time_to_live(1_u32.to_be_bytes())));
    assert_eq!(tree.iter().rev().map(Result::unwrap).count(), 600);
    assert_eq!(tree.check().unwrap().keys, 600);
}

#[test]
fn writers_alone_keep_expired_entries_from_filling_the_pool() {
    let cluster = cluster(1, 4 << 20);
    let tree = patient_client(cluster.url()).open_tree("t").unwrap();
    let key = |n: usize| (n as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15).to_be_bytes();
    (0..1700).for_each(|n| tree.put_expiring(key(n), [1; 1000], HOUR).unwrap());
    for n in 1700..scaled(40_000).max(6000) {
        tree.put_expiring(key(n), [2; 1000], Duration::ZERO).unwrap();
    }
    assert!(tree.check().unwrap().keys < 3000);
    eventually("the last expires", || tree.count().unwrap() == 1700);
}

#[test]
fn a_transaction_that_finds_the_pool_full_of_expired_entries_makes_room() {
    let cluster = cluster(1, 4 << 20);
    let client = patient_client(cluster.url());
    let (tree, end) = (client.open_tree("t").unwrap(), Instant::now() + Duration::from_secs(3));
    let (value, left) = (vec![1; 100_000], || end.saturating_duration_since(Instant::now()));
    let full = (0..=u8::MAX).find_map(|key| tree.put_expiring([key], &value, left()).err());
    // On a very slow host they expire before they have filled it.
    assert!(matches!(full, Some(Error::PoolFull { .. })) || left().is_zero(), "{full:?}");
    std::thread::sleep(left() + Duration::from_millis(5));
    let both = client.transact(|tx| {
        ["one", "two"].into_iter().try_for_each(|key| tx.put_expiring(&tree, key, &value, HOUR))
    });
    both.unwrap();
    assert_eq!(tree.count().unwrap(), 2);
}

#[test]
fn counters_and_updates_lose_nothing_between_threads_and_keep_their_times() {
    let cluster = cluster(1, 16 << 20);
    let trees = [(); 2].map(|()| patient_client(cluster.url()).open_tree("t").unwrap());
    let (tree, rounds) = (&trees[0], scaled(300).max(20));
    assert_eq!(tree.increment("n", -5).unwrap(), -5);
    tree.put_expiring("log", "", HOUR).unwrap();
    tree.expire("n", HOUR).unwrap();
    let mut sums = std::thread::scope(|scope| {
        let work = |tree: &farleaf::Tree| {
            Vec::from_iter((0..rounds).map(|_| {
                tree.update("log", |old| Some([old?, b"x"].concat())).unwrap();
                tree.increment("n", 1).unwrap()
            }))
        };
        let threads =
            Vec::from_iter(trees.iter().cycle().take(4).map(|it| scope.spawn(move || work(it))));
        Vec::from_iter(threads.into_iter().flat_map(|thread| thread.join().unwrap()))
    });
    sums.sort_unstable();
    assert!(sums.into_iter().eq(-4..4 * rounds as i64 - 4));
    assert_eq!(tree.typed::<String, i64>().get("n").unwrap(), Some(4 * rounds as i64 - 5));
    assert_eq!(tree.get("log").unwrap().unwrap().len(), 4 * rounds);
    assert!(is_about_an_hour(tree.time_to_live("n")) && is_about_an_hour(tree.time_to_live("log")));

    assert!(matches!(tree.increment("log", 1), Err(Error::Undecodable { .. })));
    assert!(tree.increment("n", i64::MAX).unwrap_err().to_string().contains("overflow"));
    assert_eq!(tree.increment("n", 0).unwrap(), 4 * rounds as i64 - 5);
    assert_eq!(tree.update("log", |_| None::<&str>).unwrap(), None);
    assert_eq!(tree.count().unwrap(), 1);
}

#[test]
fn wide_deletes_take_just_their_keys_read_no_value_and_give_the_leaves_back() {
    let cluster = cluster(2, 64 << 20);
    let client = patient_client(cluster.url());
    let key = |n: usize| format!("{}/{n:05}", ["a", "b", "c"][n / 3000]);
    let tree =
        client.bulk_load("t", TreeOptions::new(), (0..9000).map(|n| (key(n), [1; 2000]))).unwrap();
    let before = client.counters().bytes_read;
    assert_eq!(tree.delete_prefix("b/").unwrap(), 3000);
    let read = client.counters().bytes_read - before;
    assert!(read < 3000 * 1000, "{read}");
    assert_eq!(tree.delete_range(key(10).as_bytes()..=key(8989).as_bytes()).unwrap(), 5980);
    assert_eq!(tree.delete_many(&[key(0), key(0), key(5000), key(8999)]).unwrap(), 2);
    assert!(tree.iter().keys().map(Result::unwrap).eq((1..10).chain(8990..8999).map(key)));
    let report = tree.check().unwrap();
    assert!(report.ok() && report.leaves <= 4, "{report:?}");
    assert_eq!(client.gc().unwrap().blocks_freed, 0);
}

/// Run by `scripts/test cache`.
#[test]
#[ignore = "takes ten minutes"]
fn a_cache_whose_unexpired_data_fills_half_the_pool_is_never_full() {
    const POOL_BYTES: usize = 64 << 20;
    let cluster = cluster(1, POOL_BYTES as u64);
    let tree = patient_client(cluster.url()).open_tree("t").unwrap();
    let (began, mut rng) = (Instant::now(), fastrand::Rng::with_seed(1));
    let (mut unexpired, mut bytes, mut written) = (BinaryHeap::new(), 0, 0);
    while began.elapsed().as_secs() < 600 {
        while bytes >= POOL_BYTES / 2 {
            let (Reverse::<Instant>(end), len) = unexpired.pop().unwrap();
            std::thread::sleep(end.saturating_duration_since(Instant::now()));
            bytes -= len;
        }
        let (key, len) = (format!("session/{:016x}", rng.u64(..)), rng.usize(200..2000));
        let ttl = Duration::from_millis(rng.u64(1000..20_000));
        tree.put_expiring(&key, vec![1; len], ttl).unwrap();
        unexpired.push((Reverse(Instant::now() + ttl), key.len() + len));
        (bytes, written) = (bytes + key.len() + len, written + key.len() + len);
    }
    println!("it wrote {} times the pool", written / POOL_BYTES);
    assert!(written > 10 * POOL_BYTES && tree.check().unwrap().ok());
}
