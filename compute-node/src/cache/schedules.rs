//! The cache under many schedules: readers race with installs, evictions and clearing.

use std::sync::Arc;

use farleaf_common::ids::{FarAddr, Incarnation};
use shuttle::thread;

use super::{Cache, Caches};
use crate::format::inner::{Draft, Hint, Inner};
use crate::format::keys::Seek;
use crate::format::node::NodeRef;
use crate::format::shape::Shape;
use crate::sync::epoch::ALIVE;

/// The tree has a leaf for each one-byte key below this, and two children in each inner node.
const LEAVES: u8 = 8;
const TOP_LEVEL: u8 = 3;

/// The node of `level` whose range starts at `low`.
fn node(level: u8, low: u8) -> NodeRef {
    let number = u64::from(level) << 8 | u64::from(low);
    NodeRef { addr: FarAddr::from_bits(number << 6), incarnation: Incarnation(number + 1) }
}

/// Installs each node on the way down to `key`, as a lookup that misses does.
fn install_path(cache: &Cache, key: u8) {
    for level in (1..=TOP_LEVEL).rev() {
        let low = key >> level << level;
        let [low, middle, high] = [0, 1, 2].map(|halves| [low + (halves << (level - 1))]);
        let hints = [&low, &middle].map(|at| Hint { separator: at, child: node(level - 1, at[0]) });
        let draft = Draft { level, low: &low, high: Some(&high), link: None, hints: &hints };
        let this = node(level, low[0]);
        cache.install(this, Inner(&draft.build(&cache.shape, this)), level == TOP_LEVEL);
    }
}

/// Whatever the cache says of a tree that never changes must be right.
fn look_up(cache: &Cache, key: u8) -> bool {
    assert!(cache.route(&[key]).is_none_or(|route| route.addr == node(0, key).addr));
    let lead = cache.lead(Seek::At(&[key]), 0);
    lead.inspect(|(leaf, range)| assert_eq!((*leaf, &range.low[..]), (node(0, key), &[key][..])))
        .is_some()
}

fn race(limit_bytes: usize) {
    let all = Arc::new(Caches::new(limit_bytes));
    let shape = Shape::new(1, 16, false).unwrap();
    let [first, second] = [(); 2].map(|()| Arc::new(Cache::new(all.clone(), shape)));
    install_path(&first, 0);
    assert!(look_up(&first, 0));

    let spawn = |cache: &Arc<Cache>, work: fn(&Cache)| {
        let cache = cache.clone();
        thread::spawn(move || work(&cache))
    };
    let threads = [
        spawn(&first, |cache| [2, 5].into_iter().for_each(|key| install_path(cache, key))),
        spawn(&first, |cache| (0..LEAVES).for_each(|key| _ = look_up(cache, key))),
        spawn(&first, |cache| {
            cache.clear();
            install_path(cache, 1);
        }),
        spawn(&second, |cache| install_path(cache, 7)),
    ];
    drop(second);
    threads.into_iter().for_each(|thread| thread.join().unwrap());
    assert!(all.used_bytes() <= limit_bytes);
    drop(first);
    assert_eq!((all.used_bytes(), ALIVE.get()), (0, 0), "bytes or nodes were lost");
}

#[test]
fn no_reader_meets_a_freed_node_and_every_node_is_freed_once() {
    crate::sync::explore(1500, || race(usize::MAX));
}

#[test]
fn evictions_keep_to_the_budget_while_readers_and_writers_race() {
    crate::sync::explore(1500, || race(2400));
}
