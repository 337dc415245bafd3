//! A tree behaves as an ordered map, for any keys and values and with any cache.

use std::collections::BTreeMap;
use std::ops::Bound;

use farleaf::{Bytes, Client, Error, MAX_KEY_BYTES, MAX_VALUE_BYTES, Tree, TreeOptions};
use fastrand::Rng;

use crate::support::{cluster, scaled};

type Model = BTreeMap<Vec<u8>, Vec<u8>>;

fn collect(scan: impl Iterator<Item = farleaf::Result<(Bytes, Bytes)>>) -> Vec<(Vec<u8>, Vec<u8>)> {
    scan.map(|entry| entry.map(|(key, value)| (key.into_vec(), value.into_vec())).unwrap())
        .collect()
}

#[track_caller]
fn assert_holds(tree: &Tree, model: &Model) {
    assert!(collect(tree.iter()).into_iter().eq(model.clone()), "a forward scan differs");
    assert!(
        collect(tree.iter().rev()).into_iter().eq(model.clone().into_iter().rev()),
        "a backward scan differs"
    );
    let report = tree.check().unwrap();
    assert!(report.ok(), "{:?}", report.problems);
    assert_eq!(report.keys, model.len() as u64);
}

/// Keys that share `stem` bytes, or now and then fewer, and are made of few different bytes.
fn key(rng: &mut Rng, stem: usize) -> Vec<u8> {
    let mut key = vec![b'k'; if rng.u8(..) < 16 { rng.usize(..=stem) } else { stem }];
    key.extend((0..rng.usize(..=6)).map(|_| [0, 1, b'k', 0x80, 0xff][rng.usize(..5)]));
    key
}

fn value(rng: &mut Rng) -> Vec<u8> {
    let longest = match rng.u16(..2000) {
        0 => MAX_VALUE_BYTES,
        1..40 => 5000,
        40..400 => 200,
        _ => 10,
    };
    let mut value = vec![0; rng.usize(..=longest)];
    rng.fill(&mut value);
    value
}

fn compare_scan(rng: &mut Rng, tree: &Tree, model: &Model, stem: usize) {
    let (a, b) = (key(rng, stem), key(rng, stem));
    let mut bound =
        |key| [Bound::Included(key), Bound::Excluded(key), Bound::Unbounded][rng.usize(..3)];
    let bounds: (Bound<&[u8]>, Bound<&[u8]>) = (bound(&a[..]), bound(&b[..]));
    let by_prefix = rng.u8(..4) == 0;
    let mut expected = model.iter().filter(|(key, _)| {
        if by_prefix {
            key.starts_with(&a)
        } else {
            std::ops::RangeBounds::<[u8]>::contains(&bounds, &key[..])
        }
    });
    let limit = rng.usize(..150);
    let mut scan = if by_prefix { tree.prefix(&a) } else { tree.range(bounds) }.limit(limit);
    let mut backward = rng.bool();
    for _ in 0..limit {
        backward ^= rng.u8(..40) == 0;
        let (found, expected) = if backward {
            (scan.next_back(), expected.next_back())
        } else if rng.bool() {
            let lent = scan.next_borrowed().transpose();
            (lent.map(|lent| lent.map(|(key, value)| (key.into(), value.into()))), expected.next())
        } else {
            (scan.next(), expected.next())
        };
        let found = found.transpose().unwrap();
        assert_eq!(
            found.as_ref().map(|(key, value)| (&**key, &**value)),
            expected.map(|(key, value)| (&key[..], &value[..]))
        );
    }
    assert!(scan.next().is_none());
}

fn compare_with_btreemap(seed: u64, slot_bytes: usize, stem: usize) {
    let (cluster, mut rng, mut model) = (cluster(2, 128 << 20), Rng::with_seed(seed), Model::new());
    // Each client's changes leave the other's cache stale.
    let open = || {
        let client = Client::connect(cluster.url()).unwrap();
        client.open_tree_with("t", TreeOptions::new().slot_bytes(slot_bytes)).unwrap()
    };
    let (trees, steps) = ([open(), open()], scaled(24_000));
    for step in 0..steps {
        let (tree, mut key) = (&trees[rng.usize(..2)], key(&mut rng, stem));
        let is_growing = step < steps / 2;
        match rng.u8(..100) {
            0..70 if is_growing => {
                let value = value(&mut rng);
                tree.put(&key, &value).unwrap();
                model.insert(key, value);
            }
            0..75 => {
                key = model.range(key.clone()..).next().map_or(key, |(key, _)| key.clone());
                assert_eq!(tree.delete(&key).unwrap(), model.remove(&key).is_some());
            }
            75..83 => {
                let actual = model.get(&key).cloned();
                let expected =
                    if rng.bool() { actual.clone() } else { rng.bool().then(|| value(&mut rng)) };
                let new = rng.bool().then(|| value(&mut rng));
                match tree.compare_and_swap(&key, expected.as_deref(), new.as_deref()).unwrap() {
                    Ok(()) => assert_eq!(
                        new.map_or(model.remove(&key), |new| model.insert(key, new).or(actual)),
                        expected
                    ),
                    Err(mismatch) => {
                        assert!(mismatch.found.map(Bytes::into_vec) == actual && actual != expected)
                    }
                }
            }
            83 => {
                let entries: Vec<_> = (0..rng.usize(..20))
                    .map(|_| (self::key(&mut rng, stem), value(&mut rng)))
                    .collect();
                tree.put_many(&entries).unwrap();
                model.extend(entries);
            }
            84 => {
                let keys: Vec<_> =
                    (0..rng.usize(..100)).map(|_| self::key(&mut rng, stem)).collect();
                let found = tree
                    .get_many(&keys)
                    .unwrap()
                    .into_iter()
                    .map(|value| value.map(Bytes::into_vec));
                assert!(found.eq(keys.iter().map(|key| model.get(key).cloned())));
            }
            85..87 => compare_scan(&mut rng, tree, &model, stem),
            _ => assert_eq!(tree.get(&key).unwrap().as_deref(), model.get(&key).map(Vec::as_slice)),
        }
        if step == steps / 2 {
            assert_holds(tree, &model);
        }
    }
    assert_holds(&trees[0], &model);
}

#[test]
fn short_keys_behave_as_in_a_btreemap() {
    compare_with_btreemap(1, 16, 1);
}

#[test]
fn keys_up_to_the_limit_with_long_common_prefixes_behave_as_in_a_btreemap() {
    compare_with_btreemap(2, 16, MAX_KEY_BYTES - 6);
}

#[test]
fn wide_slots_behave_as_a_btreemap() {
    compare_with_btreemap(3, 48, 20);
    compare_with_btreemap(4, 128, 122);
}

#[test]
fn no_key_or_value_is_reserved_and_the_limits_are_exact() {
    let cluster = cluster(1, 64 << 20);
    let tree = Client::connect(cluster.url()).unwrap().open_tree("t").unwrap();
    let mut model = Model::new();
    for byte in [0, 0xff] {
        for len in [0, 1, 8, 16, 17, MAX_KEY_BYTES] {
            model.insert(vec![byte; len], vec![byte; len % 3 * 4]);
        }
    }
    model.insert(b"largest".to_vec(), vec![7; MAX_VALUE_BYTES]);
    for (key, value) in &model {
        assert!(tree.get(key).unwrap().is_none());
        tree.put(key, value).unwrap();
        assert_eq!(tree.get(key).unwrap().unwrap(), value);
    }
    let (long_key, long_value) = ([0; MAX_KEY_BYTES + 1], vec![0; MAX_VALUE_BYTES + 1]);
    assert!(matches!(tree.put(long_key, ""), Err(Error::KeyTooLong { len: 513, limit: 512, .. })));
    assert!(matches!(tree.get(long_key), Err(Error::KeyTooLong { .. })));
    assert!(matches!(tree.delete(long_key), Err(Error::KeyTooLong { .. })));
    assert!(matches!(tree.put("k", &long_value), Err(Error::ValueTooLong { .. })));
    assert!(matches!(
        tree.put_many(&[("k", &b"v"[..]), ("l", &long_value)]),
        Err(Error::ValueTooLong { .. })
    ));
    assert_holds(&tree, &model);
}

#[test]
fn a_cold_stale_or_tiny_cache_misses_nothing() {
    let cluster = cluster(2, 64 << 20);
    let open = |cache_bytes| {
        let client = Client::builder().cache_bytes(cache_bytes).connect(cluster.url()).unwrap();
        (client.open_tree("t").unwrap(), client)
    };
    let ((writer, _), (stale, _)) = (open(1 << 20), open(1 << 20));
    let (mut rng, mut model) = (Rng::with_seed(5), Model::new());
    for round in 0..3 {
        for _ in 0..scaled(30_000) {
            let key = rng.u64(..).to_be_bytes().to_vec();
            writer.put(&key, [round]).unwrap();
            model.insert(key, vec![round]);
        }
        model.retain(|key, _| key[0] % 3 != round || !writer.delete(key).unwrap());
        assert_holds(&stale, &model);
    }
    for cache_bytes in [0, 6000, 1 << 20] {
        let (tree, client) = open(cache_bytes);
        assert_holds(&tree, &model);
        for (key, value) in model.iter().step_by(50) {
            assert_eq!(tree.get(key).unwrap().unwrap(), value);
            assert!(client.counters().cache_bytes <= cache_bytes as u64);
        }
    }
}

#[test]
fn named_trees_are_apart_and_a_dropped_one_refuses_its_old_handles() {
    let cluster = cluster(2, 64 << 20);
    let [client, other] = [(); 2].map(|()| Client::connect(cluster.url()).unwrap());
    let (a, b) = (client.open_tree("a").unwrap(), client.open_tree("b").unwrap());
    a.put("k", "in a").unwrap();
    b.put("k", "in b").unwrap();
    assert_eq!(other.list_trees().unwrap(), ["a", "b"]);
    assert!(other.drop_tree("a").unwrap() && !other.drop_tree("a").unwrap());
    assert!(matches!(a.get("k"), Err(Error::TreeDropped { .. })));
    assert!(matches!(a.put("k", "v"), Err(Error::TreeDropped { .. })));
    assert_eq!(client.open_tree("a").unwrap().count().unwrap(), 0);
    assert_eq!(b.get("k").unwrap().unwrap(), "in b");

    for name in [String::new(), "n".repeat(256)] {
        assert!(matches!(client.open_tree(&name), Err(Error::InvalidArgument { .. })));
    }
    for width in [0, 129] {
        assert!(
            client
                .open_tree_with("c", TreeOptions::new().slot_bytes(width))
                .unwrap_err()
                .is_invalid_input()
        );
    }
}

#[test]
fn a_bulk_load_appears_whole_or_not_at_all() {
    let cluster = cluster(2, 128 << 20);
    let (client, mut rng) = (Client::connect(cluster.url()).unwrap(), Rng::with_seed(6));
    let mut model: Model =
        (0..scaled(8_000)).map(|_| (key(&mut rng, 500), value(&mut rng))).collect();

    let unsorted = model.clone().into_iter().chain([(Vec::new(), Vec::new())]);
    let error = client.bulk_load("t", TreeOptions::new(), unsorted).unwrap_err();
    assert!(matches!(error, Error::Unsorted { position, .. } if position == model.len() as u64));
    assert!(client.list_trees().unwrap().is_empty());

    let tree = client.bulk_load("t", TreeOptions::new(), &model).unwrap();
    assert_holds(&tree, &model);
    assert!(matches!(
        client.bulk_load("t", TreeOptions::new(), &model),
        Err(Error::TreeExists { .. })
    ));
    for _ in 0..scaled(1_000) {
        let (key, value) = (key(&mut rng, 500), value(&mut rng));
        tree.put(&key, &value).unwrap();
        model.insert(key, value);
    }
    assert_holds(&tree, &model);

    assert_eq!(
        client.bulk_loader("t", TreeOptions::new()).unwrap().replace().unwrap().count().unwrap(),
        0
    );
    assert_eq!(client.gc().unwrap().blocks_freed, 0, "the failed load or the replaced tree leaked");
}
