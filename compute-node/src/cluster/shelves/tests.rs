use farleaf_common::block::block_size;
use farleaf_common::control::MAX_ORDERS;
use farleaf_common::ids::Incarnation;

use super::*;

const BLOCK: Lent = Lent { offset: 0, incarnation: Incarnation(1) };

/// Shelves whose server answers at once, and in full.
struct Shop {
    shelves: Shelves,
    limits: Limits,
    requests: u32,
}

impl Shop {
    fn new(allowance: u64) -> Self {
        let limits = Limits { allowance, blocks_of_a_size: 4096, sizes: MAX_ORDERS };
        Self { shelves: Shelves::default(), limits, requests: 0 }
    }

    fn refill(&mut self, size: u32) -> Vec<Order> {
        let mut placed = Vec::new();
        drop(self.shelves.refill(size, self.limits, |orders, _| {
            placed = orders;
            Shared::new(Box::pin(std::future::pending()))
        }));
        assert_eq!(placed[0].size, size);
        let lots = placed.iter().map(|order| vec![BLOCK; order.count as usize]);
        self.shelves.deliver(&placed, lots.collect());
        self.requests += 1;
        placed
    }

    fn take(&mut self, size: u32) {
        let (lent, is_due) = self.shelves.take(size);
        if is_due {
            self.refill(size);
        }
        assert!(lent.or_else(|| self.shelves.take(size).0).is_some());
    }

    fn held_bytes(&self) -> u64 {
        self.shelves.0.lock().bytes(Shelf::len)
    }
}

#[test]
fn a_mix_of_sizes_stays_within_the_allowance_and_shares_its_requests() {
    let mut random = fastrand::Rng::with_seed(1);
    for (allowance, takes_per_request) in [(0, 1), (256 << 10, 15), (1 << 20, 60), (4 << 20, 250)] {
        let mut shop = Shop::new(allowance);
        for _ in 0..50_000 {
            shop.take(block_size(random.u32(1..4000)));
            assert!(shop.held_bytes() <= allowance + 4096);
        }
        println!("{allowance} bytes: {} takes for each request", 50_000 / shop.requests);
        assert!(50_000 / shop.requests >= takes_per_request);
    }
}

#[test]
fn the_allowance_follows_the_sizes_in_use_and_shrinks_at_once() {
    let mut shop = Shop::new(256 << 10);
    for size in [4096, 1024] {
        (0..20_000).for_each(|_| shop.take(size));
        shop.requests = 0;
        (0..1000).for_each(|_| shop.take(size));
        assert!(shop.requests * (100 << 10) <= 1000 * size, "{} for {size}", shop.requests);
    }
    assert!(!shop.shelves.trim(16 << 10).is_empty());
    assert!((8 << 10..=16 << 10).contains(&shop.held_bytes()));
}

#[test]
fn a_writer_that_needs_many_blocks_gathers_them_with_no_allowance() {
    let mut shop = Shop::new(0);
    for attempt in 0..10 {
        let taken = Vec::from_iter(std::iter::from_fn(|| shop.shelves.take(64).0));
        assert_eq!(taken.len(), attempt);
        taken.into_iter().for_each(|lent| assert!(shop.shelves.put_back(64, lent)));
        assert!(!shop.shelves.has_enough(64));
        shop.refill(64);
        shop.take(128);
        assert!(shop.shelves.has_enough(64));
    }
}

#[test]
fn a_request_asks_for_no_more_than_a_server_gives() {
    for (unit, sizes) in [(64, MAX_ORDERS), (128 << 10, MAX_ORDERS), (64, 1)] {
        let mut shop = Shop::new(4 << 20);
        shop.limits.sizes = sizes;
        (1..=8).for_each(|units| shop.shelves.expect(units * unit, 4096));
        let orders = shop.refill(8 * unit);
        let bytes: u32 = orders.iter().map(|order| order.size * order.count).sum();
        let blocks: u32 = orders.iter().map(|order| order.count).sum();
        assert!(bytes <= MAX_LENT_BYTES && blocks as usize <= MAX_BLOCKS_PER_MESSAGE);
        assert_eq!(orders.len() == 1, sizes == 1);
    }
}
