//! Ranges, counts and searches give what a `BTreeMap` does, in the round trips that they promise.

use std::collections::BTreeMap;
use std::iter::Rev;
use std::ops::{Bound, RangeBounds};

use farleaf::{Bytes, Client, Error, Result, ReversedScan, Scan, Tree, TreeOptions, block_on};
use futures_util::TryStreamExt;
use memory_server::LocalCluster;

fn connect(cluster: &LocalCluster, fabric: &str) -> Client {
    Client::connect(format!("{}?fabric={fabric}", cluster.url())).unwrap()
}

fn keys(scan: Scan) -> String {
    scan.keys().map(|key| String::from_utf8(key.unwrap().into()).unwrap()).collect()
}

#[test]
fn a_range_takes_every_type_of_key() -> Result<()> {
    fn generic<'k>(tree: &Tree, range: impl RangeBounds<&'k [u8]>) -> Scan {
        tree.range(range)
    }
    let cluster = LocalCluster::start(1).unwrap();
    let tree = connect(&cluster, "shm").open_tree("t")?;
    tree.put_many(&["a", "b", "c", "d"].map(|key| (key, "")))?;
    let (b, d) = (b"b".as_slice(), b"d".as_slice());
    let scans = [
        tree.range("b".."d"),
        tree.range("b"..="c"),
        tree.range(b"b"..b"d"),
        tree.range(*b"b"..*b"d"),
        tree.range(b..d),
        tree.range(&b..&d),
        tree.range(b.to_vec()..d.to_vec()),
        tree.range(&b.to_vec()..&d.to_vec()),
        tree.range(String::from("b")..String::from("d")),
        tree.range(&Bytes::from(b)..&Bytes::from(d)),
        tree.range((Bound::Excluded("a"), Bound::Included("c"))),
        tree.range((Bound::Included(&b), Bound::Excluded(&d))),
        generic(&tree, b..d),
    ];
    assert_eq!(scans.map(keys), ["bc"; 13]);
    let open = [tree.range(..), tree.range("c"..), tree.range(.."c"), tree.range(..="c")];
    assert_eq!(open.map(keys), ["abcd", "cd", "ab", "abc"]);
    assert_eq!(tree.count_range("d".."a")?, 0);
    Ok(())
}

#[test]
fn searches_and_counts_match_a_btreemap() -> Result<()> {
    let mut rng = fastrand::Rng::with_seed(5);
    let mut key = || -> Vec<u8> {
        let stem = vec![1; [0, 0, 0, 200][rng.usize(..4)]];
        stem.into_iter().chain((0..rng.usize(..8)).map(|_| [0, 1, 0xff][rng.usize(..3)])).collect()
    };
    let owned =
        |(key, value): (&Vec<u8>, &Vec<u8>)| (Bytes::from(key.clone()), Bytes::from(value.clone()));
    for fabric in ["shm", "tcp"] {
        let cluster = LocalCluster::start(1).unwrap();
        let tree = connect(&cluster, fabric).open_tree("t")?;
        let (mut model, other) = (BTreeMap::<Vec<u8>, Vec<u8>>::new(), tree.as_async());
        macro_rules! both {
            ($call:ident($($argument:expr)?), $expected:expr) => {
                assert_eq!(tree.$call($($argument)?)?, $expected);
                assert_eq!(block_on(other.$call($($argument)?))?, $expected);
            };
        }
        for round in 0..120 {
            let (a, b) = (key(), key());
            both!(first(), model.first_key_value().map(owned));
            both!(last(), model.last_key_value().map(owned));
            both!(contains_key(&a), model.contains_key(&a));
            both!(floor(&a), model.range(..=a.clone()).next_back().map(owned));
            both!(ceiling(&a), model.range(a.clone()..).next().map(owned));
            both!(longest_prefix(&a), model.iter().rfind(|(key, _)| a.starts_with(key)).map(owned));
            let count = |test: &dyn Fn(&Vec<u8>) -> bool| model.keys().filter(|k| test(k)).count();
            both!(count_prefix(&a), count(&|key| key.starts_with(&a)) as u64);
            both!(count_range(&a..&b), count(&|key| (&a..&b).contains(&key)) as u64);
            let entries = [0, 3, 3, 300].map(|bytes| (key(), vec![round; bytes]));
            tree.put_many(&entries)?;
            model.extend(entries);
        }
        assert!(tree.check()?.leaves > 2);

        let (longest, longer) = ([7; farleaf::MAX_KEY_BYTES], [7; 5000]);
        tree.put(longest, "v")?;
        assert!(tree.contains_key(longest)?);
        assert_eq!(tree.longest_prefix(longer)?.unwrap().0, longest);
        assert!(matches!(tree.contains_key(longer), Err(Error::KeyTooLong { .. })));
        assert!(matches!(block_on(other.contains_key(longer)), Err(Error::KeyTooLong { .. })));
    }
    Ok(())
}

/// What `call` gives, and the round trips and the bytes that it takes once the cache is warm.
/// It is the cheapest of a few tries, since the client also reads the catalog once a second.
fn cost<T>(client: &Client, call: impl Fn() -> Result<T>) -> (T, u64, u64) {
    call().unwrap();
    let measure = |_| {
        let before = client.counters();
        let (result, after) = (call().unwrap(), client.counters());
        (result, after.round_trips - before.round_trips, after.bytes_read - before.bytes_read)
    };
    (0..5).map(measure).min_by_key(|&(_, trips, bytes)| (trips, bytes)).unwrap()
}

fn numbers(client: &Client, count: u32, value: &[u8]) -> Tree {
    let entries = (0..count).map(|n| ((2 * n).to_be_bytes(), value));
    client.bulk_load(&format!("t{}", value.len()), TreeOptions::new(), entries).unwrap()
}

#[test]
fn a_search_takes_one_round_trip_and_a_count_one_for_each_batch_of_leaves() -> Result<()> {
    let cluster = LocalCluster::start(1).unwrap();
    let client = connect(&cluster, "tcp");
    let tree = numbers(&client, 5000, b"v");
    let (absent, present) = (21_u32.to_be_bytes(), 20_u32.to_be_bytes());
    let below = [&present[..], b"/more"].concat();
    let searches = [
        cost(&client, || tree.first()),
        cost(&client, || tree.last()),
        cost(&client, || tree.floor(absent)),
        cost(&client, || tree.ceiling(absent)),
        cost(&client, || tree.longest_prefix(&below)),
        cost(&client, || block_on(tree.as_async().floor(absent))),
        cost(&client, || block_on(tree.as_async().ceiling(absent))),
    ];
    assert_eq!(searches.map(|(found, trips, _)| (found.is_some(), trips)), [(true, 1); 7]);
    for key in [absent, present] {
        let (found, trips, _) = cost(&client, || tree.contains_key(key));
        assert_eq!((found, trips), (key == present, 1));
    }

    // Batches of 2, 4, 8 and 16 leaves, and then of 32.
    let leaves = tree.check()?.leaves;
    let (count, trips, _) = cost(&client, || tree.count_range(..));
    assert_eq!((count, trips), (5000, 4 + (leaves - 30).div_ceil(32)), "{leaves} leaves");
    Ok(())
}

#[test]
fn counts_and_contains_key_read_no_long_value() {
    const VALUE_BYTES: u64 = 50_000;
    let cluster = LocalCluster::start(1).unwrap();
    let client = connect(&cluster, "tcp");
    let tree = numbers(&client, 10, &[7; VALUE_BYTES as usize]);
    let costs = [
        cost(&client, || tree.count_range(..)),
        cost(&client, || tree.count_prefix([0])),
        cost(&client, || tree.contains_key([0; 4]).map(u64::from)),
    ];
    assert_eq!(costs.map(|(count, trips, _)| (count, trips)), [(10, 1), (10, 1), (1, 1)]);
    assert!(costs.iter().all(|&(_, _, bytes)| bytes < VALUE_BYTES), "{costs:?}");
}

#[test]
fn rev_and_limit_give_and_cost_the_same_in_either_order() {
    let cluster = LocalCluster::start(1).unwrap();
    let client = connect(&cluster, "tcp");
    let tree = numbers(&client, 1000, b"v");
    let typed = tree.typed::<u32, String>();
    let (stream, typed_stream) = (tree.as_async(), typed.as_async());
    for limit in [0, 1, 300, usize::MAX] {
        macro_rules! same {
            ($collect:expr; $($scan:expr),*) => {$(
                let before = cost(&client, || $collect($scan.limit(limit).rev()));
                assert_eq!(before, cost(&client, || $collect($scan.rev().limit(limit))));
                assert_eq!(Vec::len(&before.0), limit.min(1000));
            )*};
        }
        same!(Iterator::collect::<Result<Vec<_>>>;
            tree.iter(), tree.iter().keys(), typed.iter(), typed.iter().keys());
        same!(|scan| block_on(TryStreamExt::try_collect::<Vec<_>>(scan));
            stream.iter(), stream.iter().keys(), typed_stream.iter(), typed_stream.iter().keys());
    }
    let latest: Result<Vec<u32>> = typed.iter().keys().rev().limit(9).limit(2).collect();
    assert_eq!(latest.unwrap(), [1998, 1996]);
    let mut reversed: Rev<Scan> = tree.iter().rev();
    assert!(reversed.nth(usize::MAX).is_none() && reversed.next().is_none());
}

#[test]
fn close_gives_everything_back_and_ends_every_handle() -> Result<()> {
    let cluster = LocalCluster::start(1).unwrap();
    let client = connect(&cluster, "tcp");
    let tree = client.open_tree("t")?;
    tree.put("k", [7; 1000])?;
    client.close()?;
    client.close()?;
    assert!(tree.put("k", "v").unwrap_err().to_string().contains("closed"));
    assert!(tree.first().is_err());

    // A sweep is refused while any other client is attached.
    let next = connect(&cluster, "tcp");
    assert_eq!(next.gc()?.blocks_freed, 0);
    assert_eq!(next.open_tree("t")?.get("k")?.unwrap(), [7; 1000]);
    Ok(())
}
