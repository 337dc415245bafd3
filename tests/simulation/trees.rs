//! Work on whole trees: opening, loading, replacing, listing and dropping them.
//!
//! The catalog is checked like a tree whose keys are the trees' names.

use std::time::Duration;

use farleaf::{AsyncClient, AsyncTree, Error};
use farleaf_tests::history::{Found, Left, Value};
use fastrand::Rng;
use futures_util::TryStreamExt;

use crate::faults::Call;
use crate::run::{MAIN_TREE, Run};
use crate::scenario::pick;

/// The trees that come and go.
pub const OTHER_TREES: [&str; 2] = ["a", "b"];
const EXISTS: Left = Left::Exactly(Value(1));

pub async fn open_main(run: &Run, client: &AsyncClient, number: u32) -> Result<AsyncTree, Error> {
    open(run, client, number, MAIN_TREE).await
}

pub async fn open(
    run: &Run,
    client: &AsyncClient,
    number: u32,
    name: &str,
) -> Result<AsyncTree, Error> {
    // Unless it is seen to succeed, it may or may not have made the tree.
    let pending = run.catalog.begin(number, name.as_bytes(), Found::Anything, EXISTS);
    client.open_tree_with(name, run.options()).await.inspect(|_| pending.applied())
}

/// Makes the main tree by a bulk load of most of the keys.
pub async fn preload(run: &Run, client: &AsyncClient, rng: &mut Rng) {
    let mut entries: Vec<_> = run.keys.iter().map(|key| (key, run.fresh_value(rng))).collect();
    entries.retain(|_| rng.u8(..5) > 0);
    entries.iter().for_each(|(key, value)| run.main.begin_put(0, key, value).applied());
    run.catalog.begin(0, MAIN_TREE.as_bytes(), Found::Nothing, EXISTS).applied();
    client.bulk_load(MAIN_TREE, run.options(), entries).await.expect("the first load");
}

pub async fn manage(run: &Run, client: &AsyncClient, number: u32, rng: &mut Rng) {
    let name = pick(rng, &OTHER_TREES);
    let (call, result) = match rng.u8(..8) {
        0 => (Call::Reads, list(run, client, number).await),
        1 | 2 => (Call::Loads, load(run, client, number, name, rng).await),
        3 => (Call::Removes, drop_tree(run, client, number, name).await),
        4 | 5 => (Call::Reads, read_back(run, client, number, name).await),
        _ => (Call::Allocates, scribble(run, client, number, name, rng).await),
    };
    if !matches!(result, Err(Error::TreeDropped { .. })) {
        run.judge(call, result);
    }
}

/// Goes on reading and writing long values in a tree that may have lost its name, and been swept since.
pub async fn linger(
    run: &Run,
    client: &AsyncClient,
    number: u32,
    handle: &mut Option<AsyncTree>,
    rng: &mut Rng,
) {
    let key = [b'w', rng.u8(..24)];
    let written = match handle {
        Some(tree) if rng.u8(..3) == 0 => tree.get(key).await.map(drop),
        Some(tree) => tree.put(key, run.fresh_value(rng)).await,
        None => open(run, client, number, OTHER_TREES[0]).await.map(|tree| *handle = Some(tree)),
    };
    match written {
        Err(Error::TreeDropped { .. }) => *handle = None,
        written => _ = run.judge(Call::Allocates, written),
    }
}

pub async fn open_or_drop(run: &Run, client: &AsyncClient, number: u32, rng: &mut Rng) {
    let name = OTHER_TREES[0];
    // Each creation excuses one sighting of the tree, so they are few and come from one worker.
    match rng.u8(..3) {
        0 if number % 2 == 1 => {
            _ = run.judge(Call::Allocates, open(run, client, number, name).await)
        }
        0 | 1 => _ = run.judge(Call::Removes, drop_tree(run, client, number, name).await),
        _ => _ = run.judge(Call::Reads, list(run, client, number).await),
    }
}

pub async fn list(run: &Run, client: &AsyncClient, number: u32) -> Result<(), Error> {
    let start = run.catalog.tick();
    let names = client.list_trees().await?;
    for name in OTHER_TREES.into_iter().chain([MAIN_TREE]) {
        let listed = names.iter().any(|listed| listed == name);
        let found = if listed { Found::Something } else { Found::Nothing };
        run.catalog.saw(number, start, name.as_bytes(), found);
    }
    Ok(())
}

pub async fn drop_tree(
    run: &Run,
    client: &AsyncClient,
    number: u32,
    name: &str,
) -> Result<(), Error> {
    let pending = run.catalog.begin(number, name.as_bytes(), Found::Anything, Left::Nothing);
    let result = client.drop_tree(name).await;
    match &result {
        Ok(true) => pending.returned(Found::Something, Left::Nothing),
        Ok(false) => pending.returned(Found::Nothing, Left::Unchanged),
        Err(error) => pending.failed(error),
    }
    result.map(drop)
}

/// What the load numbered `serial` puts in a tree. Any one of its values tells which load it was.
fn cargo(run: &Run, serial: u16) -> Vec<(Vec<u8>, Vec<u8>)> {
    let value = serial.to_le_bytes().repeat(1 + usize::from(serial % 3) * 10);
    let keys = run.keys.iter().take(usize::from(serial % 24));
    keys.map(|key| ([b"L", &key[..key.len().min(60)]].concat(), value.clone()))
        .collect::<std::collections::BTreeMap<_, _>>()
        .into_iter()
        .collect()
}

async fn load(
    run: &Run,
    client: &AsyncClient,
    number: u32,
    name: &str,
    rng: &mut Rng,
) -> Result<(), Error> {
    let replacing = rng.bool();
    let found = if replacing { Found::Anything } else { Found::Nothing };
    let pending = run.catalog.begin(number, name.as_bytes(), found, EXISTS);
    let result = async {
        let mut loader = client.bulk_loader(name, run.options()).await?;
        for (key, value) in cargo(run, run.serial()) {
            loader.push(key, value).await?;
        }
        // A whole sweep may pass meanwhile.
        if run.scenario.upkeep.is_some() && rng.u8(..4) == 0 {
            run.cluster.sim.sleep(Duration::from_micros(rng.u64(..4000))).await;
        }
        if replacing { loader.replace().await } else { loader.finish().await }
    };
    match result.await {
        Ok(tree) => {
            pending.applied();
            if run.scenario.upkeep.is_some() {
                let report = tree.check().await?;
                assert!(report.ok(), "check of a new load: {:?}", report.problems);
            }
        }
        Err(Error::TreeExists { .. }) if !replacing => {
            pending.returned(Found::Something, Left::Unchanged);
        }
        Err(error) => {
            pending.failed(&error);
            return Err(error);
        }
    }
    Ok(())
}

/// A tree holds the whole of one load, or nothing of any.
pub async fn read_back(
    run: &Run,
    client: &AsyncClient,
    number: u32,
    name: &str,
) -> Result<(), Error> {
    let start = run.catalog.tick();
    let tree = client.find_tree(name).await?;
    let found = if tree.is_some() { Found::Something } else { Found::Nothing };
    run.catalog.saw(number, start, name.as_bytes(), found);
    let Some(tree) = tree else { return Ok(()) };
    let entries = tree.prefix(b"L").map_ok(|(key, value)| (key.to_vec(), value.to_vec()));
    let entries: Vec<_> = entries.try_collect().await?;
    if let Some(serial) = entries.first().and_then(|(_, value)| value.first_chunk()) {
        assert_eq!(entries, cargo(run, u16::from_le_bytes(*serial)), "a load is not whole");
    }
    Ok(())
}

/// Writes to a tree that may be dropped at any moment, which must harm no other tree.
async fn scribble(
    run: &Run,
    client: &AsyncClient,
    number: u32,
    name: &str,
    rng: &mut Rng,
) -> Result<(), Error> {
    let tree = open(run, client, number, name).await?;
    let inserting = rng.bool();
    for last in rng.u8(..8)..8 {
        if inserting {
            tree.put([b'w', last], run.fresh_value(rng)).await?;
        } else {
            tree.delete([b'w', last]).await?;
        }
    }
    Ok(())
}
