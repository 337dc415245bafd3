//! The typed view behaves as a `BTreeMap` of the same types does.

use std::collections::BTreeMap;
use std::ops::Bound;

use farleaf::{Client, Error, Result};
use futures_util::TryStreamExt;
use memory_server::LocalCluster;

type Key = (String, i16, Vec<u8>);

fn key(rng: &mut fastrand::Rng) -> Key {
    let name = ["", "a", "a\0", "a\0b", "ab", "é"][rng.usize(..6)];
    (
        name.into(),
        rng.i16(-3..3) * 200,
        (0..rng.usize(..3)).map(|_| [0, 255][rng.usize(..2)]).collect(),
    )
}

#[test]
fn tuple_keys_match_a_btreemap() -> Result<()> {
    let cluster = LocalCluster::start(1).unwrap();
    let tree = Client::connect(cluster.url())?.open_tree("t")?.typed::<Key, i64>();
    let mut model = BTreeMap::new();
    let mut rng = fastrand::Rng::with_seed(3);
    for _ in 0..3000 {
        let (a, b, value) = (key(&mut rng), key(&mut rng), rng.i64(-2..2));
        match rng.usize(..7) {
            0 | 1 => {
                tree.put(&a, value)?;
                model.insert(a, value);
            }
            2 => assert_eq!(tree.delete(&a)?, model.remove(&a).is_some()),
            3 => {
                let (expected, found) = (rng.bool().then_some(&0), model.get(&a).copied());
                match tree.compare_and_swap(&a, expected, Some(&value))? {
                    Ok(()) => assert_eq!(model.insert(a, value).as_ref(), expected),
                    Err(mismatch) => assert!(mismatch.found == found && found.as_ref() != expected),
                }
            }
            4 => assert_eq!(tree.get_many(&[&a, &b])?, [&a, &b].map(|key| model.get(key).copied())),
            5 => {
                let range = (Bound::Excluded(a.clone().min(b.clone())), Bound::Included(a.max(b)));
                let expected: Vec<_> =
                    model.range(range.clone()).rev().map(|(k, v)| (k.clone(), *v)).collect();
                assert_eq!(tree.range(range).rev().collect::<Result<Vec<_>>>()?, expected);
            }
            _ => {
                let matching = |key: &&Key| (&key.0, key.1) == (&a.0, a.1);
                let expected: Vec<Key> = model.keys().filter(matching).cloned().collect();
                assert_eq!(tree.prefix((&a.0, a.1)).keys().collect::<Result<Vec<_>>>()?, expected);
                assert_eq!(
                    tree.prefix((&a.0,)).count(),
                    model.keys().filter(|key| key.0 == a.0).count()
                );
            }
        }
    }
    assert_eq!(tree.iter().collect::<Result<BTreeMap<_, _>>>()?, model);
    Ok(())
}

#[test]
fn bytes_of_another_type_are_an_error_that_names_the_key() -> Result<()> {
    let cluster = LocalCluster::start(1).unwrap();
    let tree = Client::connect(cluster.url())?.open_tree("t")?;
    let typed = tree.typed::<String, u64>();
    typed.put_many(&[("a", 1), ("c", 3)])?;
    tree.put("b", "two")?;
    assert_eq!(tree.get("c")?.unwrap(), 3u64.to_be_bytes());

    let error = typed.get("b").unwrap_err();
    assert!(matches!(&error, Error::Undecodable { key, .. } if key == "b"));
    assert!(error.to_string().contains("its value is not a u64"), "{error}");
    assert!(typed.compare_and_swap("b", Some(&2), None).is_err());
    let decoded: Vec<bool> = typed.range("a".."d").map(|entry| entry.is_ok()).collect();
    assert_eq!(decoded, [true, false, true]);
    Ok(())
}

#[tokio::test]
async fn the_async_view_runs_on_any_task() {
    let cluster = LocalCluster::start(1).unwrap();
    let client = Client::builder().connect_async(cluster.url()).await.unwrap();
    let task = tokio::spawn(async move {
        let tree = client.open_tree("t").await?.typed::<(bool, i8), String>();
        tree.put_many(&[((true, -1), "a"), ((true, 1), "b"), ((false, 0), "c")]).await?;
        tree.put((true, 0), "d").await?;
        assert!(tree.delete((false, 0)).await?);
        let swap = tree.compare_and_swap((true, 0), None, None).await?;
        assert_eq!(swap.unwrap_err().found, tree.get((true, 0)).await?);
        assert_eq!(tree.get_many(&[(false, 0), (true, 1)]).await?, [None, Some("b".into())]);

        let last: Vec<_> = tree.prefix((true,)).rev().limit(2).keys().try_collect().await?;
        assert_eq!(last, [(true, 1), (true, 0)]);
        assert_eq!(tree.iter().keys().rev().try_next().await?, Some((true, 1)));
        assert_eq!(tree.as_blocking().get((true, 1))?.unwrap(), "b");
        let first: Vec<_> = tree.range(..(true, 0)).try_collect().await?;
        assert_eq!(first, [((true, -1), "a".into())]);
        Ok::<(), Error>(())
    });
    task.await.unwrap().unwrap();
}
