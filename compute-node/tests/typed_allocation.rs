//! A `u64` key and value take 8 bytes each and no heap.
//!
//! Counting allocations takes an allocator, which is `unsafe` to implement. This one only counts,
//! and passes every call on to the system's.
#![allow(unsafe_code)]

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

use farleaf::{Client, Result};
use memory_server::LocalCluster;

thread_local! {
    static ALLOCATIONS: Cell<u64> = const { Cell::new(0) };
}

struct Counting;

// SAFETY: each call goes to `System` unchanged, and the counter neither allocates nor panics.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: the caller keeps `alloc`'s contract.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: `pointer` came from `System`, with this layout.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

#[test]
fn integer_entries_take_sixteen_bytes_and_no_heap() -> Result<()> {
    let cluster = LocalCluster::start(1).unwrap();
    let client = Client::connect(format!("{}?fabric=shm", cluster.url()))?;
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
