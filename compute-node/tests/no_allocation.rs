//! An uncontended update on shared memory never uses the heap, nor does a get that has a buffer.

#![allow(unsafe_code)]

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::sync::{Mutex, MutexGuard, PoisonError};

thread_local! {
    static ALLOCATIONS: Cell<u64> = const { Cell::new(0) };
}

struct Counting;

// SAFETY: every call is passed on, unchanged, to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: the caller keeps the same contract.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: the caller keeps the same contract.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

/// A thread helps to collect what other threads' trees have retired, and that may allocate.
fn alone() -> MutexGuard<'static, ()> {
    static TURN: Mutex<()> = Mutex::new(());
    TURN.lock().unwrap_or_else(PoisonError::into_inner)
}

#[test]
fn small_gets_and_updates_allocate_nothing() {
    let _alone = alone();
    let cluster = memory_server::LocalCluster::start(1).unwrap();
    let client = farleaf::Client::connect(format!("{}?fabric=shm", cluster.url())).unwrap();
    // Full leaves, so that some keys have spilled.
    let keys = (0..20_000_u64).map(u64::to_be_bytes);
    let tree =
        client.bulk_load("t", Default::default(), keys.clone().map(|key| (key, key))).unwrap();
    let allocations = [(); 2].map(|()| {
        let before = ALLOCATIONS.get();
        for key in keys.clone() {
            tree.put(key, [1; 8]).unwrap();
            assert_eq!(tree.get(key).unwrap().unwrap(), [1; 8]);
        }
        ALLOCATIONS.get() - before
    });
    assert!(allocations[0] > 0, "filling the cache should have been counted");
    assert_eq!(allocations[1], 0);
}

#[test]
fn gets_into_a_buffer_and_updates_allocate_nothing_at_any_size() {
    let _alone = alone();
    let cluster = memory_server::LocalCluster::start(1).unwrap();
    let client = farleaf::Client::connect(format!("{}?fabric=shm", cluster.url())).unwrap();
    let mut rng = fastrand::Rng::with_seed(1);
    for (key_len, value_len) in [(16, 16), (24, 40), (70, 8), (24, 100), (24, 1000), (24, 20_000)] {
        let tree = client.open_tree(&format!("{key_len}+{value_len}")).unwrap();
        let key = |_| Vec::from_iter((0..key_len).map(|_| rng.u8(..)));
        let keys = Vec::from_iter((0..1000).map(key));
        let (mut value, mut buffer) = (vec![0; value_len], Vec::new());
        let allocations = [1, 2, 3, 4].map(|round| {
            let before = ALLOCATIONS.get();
            value.fill(round);
            for key in &keys {
                tree.put(key, &value).unwrap();
                assert!(tree.get_into(key, &mut buffer).unwrap() && buffer == value);
            }
            ALLOCATIONS.get() - before
        });
        assert!(
            allocations[0] > 0 && allocations[3] == 0,
            "{key_len}+{value_len}: {allocations:?}"
        );
    }
}

#[test]
fn integer_entries_take_sixteen_bytes_and_no_heap() -> farleaf::Result<()> {
    let _alone = alone();
    let cluster = memory_server::LocalCluster::start(1).unwrap();
    let client = farleaf::Client::connect(format!("{}?fabric=shm", cluster.url()))?;
    let tree = client.open_tree("t")?.typed::<u64, u64>();
    let round = |value| {
        (0..1000).try_for_each(|key| {
            tree.put(key, value)?;
            tree.get(key).map(|found| assert_eq!(found, Some(value)))
        })
    };
    // The first round splits leaves, and the second fills the cache.
    round(1)?;
    round(2)?;
    let before = ALLOCATIONS.get();
    round(3)?;
    assert_eq!(ALLOCATIONS.get(), before);

    let (key, value) = tree.untyped().iter().next_back().unwrap()?;
    assert_eq!((&*key, &*value), (&999u64.to_be_bytes()[..], &3u64.to_be_bytes()[..]));
    Ok(())
}

#[test]
fn a_tcp_server_does_not_keep_puts_to_an_shm_server_off_the_ready_port() {
    let _alone = alone();
    let start = |id, fabric| {
        memory_server::Server::builder().id(id).size(16 << 20).fabrics([fabric]).start().unwrap()
    };
    let servers = [start(0, farleaf::FabricKind::Shm), start(1, farleaf::FabricKind::Tcp)];
    let url = format!("farleaf://{},{}", servers[0].address(), servers[1].address());
    let client = farleaf::Client::connect(url).unwrap();
    let keys = (0..10_000_u64).map(u64::to_be_bytes);
    let load = |n: u8| {
        let tree = client.open_tree(&n.to_string()).unwrap();
        keys.clone().for_each(|key| tree.put(key, [0; 8]).unwrap());
        let report = tree.check().unwrap();
        (tree, report.bytes_by_node[&0] as f64 / report.bytes_used as f64)
    };
    // Writers take what blocks are at hand, so a server that is late gets less than its share.
    let (tree, shm_share) =
        (0..10).map(load).find(|(_, shm_share)| (0.2..0.8).contains(shm_share)).unwrap();

    // An async put allocates as soon as it may have to wait.
    let tree = tree.as_async();
    let allocates_nothing = |key: &[u8; 8]| {
        let before = ALLOCATIONS.get();
        farleaf::block_on(tree.put(key, [1; 8])).unwrap();
        ALLOCATIONS.get() == before
    };
    let ready_share = keys.filter(allocates_nothing).count() as f64 / 10_000.0;
    assert!((ready_share - shm_share).abs() < 0.1, "{ready_share} and {shm_share}");
}
