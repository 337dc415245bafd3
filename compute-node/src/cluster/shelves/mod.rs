//! The blocks that a session holds ahead of need, and how many more to ask for.
//!
//! The session's allowance is shared among the sizes in proportion to how often each was taken
//! lately. One request tops up every size, so a mix of sizes costs few more requests than one.

use std::collections::BTreeMap;

use farleaf_common::block::Lent;
use farleaf_common::control::{MAX_BLOCKS_PER_MESSAGE, MAX_LENT_BYTES, Order};
use farleaf_fabric::sync::Mutex;
use farleaf_fabric::{BoxFuture, Shared, WeakShared};

use crate::Result;

/// The most that is held of one size, unless a single block is larger or writers are waiting.
const MAX_SHELF_BYTES: u64 = 1 << 20;
/// The most of one size that is asked for at once for writers that are waiting.
const MAX_WANTED_BYTES: u32 = 8 << 20;
/// Demand is remembered for about this many allowances' worth of blocks, or shelves' worth if that
/// is more.
const MEMORY_ALLOWANCES: u64 = 8;
/// A shelf that is meant to hold this many blocks is worth a request of its own.
const LARGE_SHELF_BLOCKS: u32 = 8;

/// A request for more blocks. It gives the sizes of which the server had none.
pub(super) type Refill = BoxFuture<Result<Vec<u32>>>;

/// A session's leased blocks, by size.
#[derive(Default)]
pub(crate) struct Shelves(Mutex<Stock>);

#[derive(Default)]
struct Stock {
    shelves: BTreeMap<u32, Shelf>,
    /// How many more bytes must be taken before a small shelf that runs low is worth a request.
    lull_bytes: u64,
    /// No block with a lower incarnation is kept, since a sweep may take it for leaked.
    floor: u64,
}

#[derive(Default)]
struct Shelf {
    blocks: Vec<Lent>,
    /// How many blocks were looked for lately.
    demand: u32,
    /// How many it is meant to hold.
    target: u32,
    /// How many it must hold for writers that are waiting, whatever the allowance.
    promised: u32,
    /// The request that is under way, and how many blocks that asks for.
    refill: Option<(WeakShared<Refill>, u32)>,
    /// Whether the server had none to give the last time.
    dry: bool,
    used_lately: bool,
}

impl Shelf {
    fn len(&self) -> u32 {
        self.blocks.len() as u32
    }
}

/// What bounds a refill.
#[derive(Clone, Copy)]
pub(super) struct Limits {
    pub allowance: u64,
    pub blocks_of_a_size: u32,
    pub sizes: usize,
}

impl Shelves {
    fn with<T>(&self, size: u32, change: impl FnOnce(&mut Shelf) -> T) -> T {
        change(self.0.lock().shelves.entry(size).or_default())
    }

    /// Takes a block, and says whether the caller should start a refill.
    pub(super) fn take(&self, size: u32) -> (Option<Lent>, bool) {
        let Stock { shelves, lull_bytes, .. } = &mut *self.0.lock();
        let shelf = shelves.entry(size).or_default();
        let lent = shelf.blocks.pop();
        shelf.used_lately = true;
        let is_due = if lent.is_some() {
            shelf.demand = shelf.demand.saturating_add(1);
            shelf.promised = shelf.promised.saturating_sub(1);
            *lull_bytes = lull_bytes.saturating_sub(size.into());
            2 * shelf.len() < shelf.target
                && (shelf.target >= LARGE_SHELF_BLOCKS || *lull_bytes == 0)
        } else {
            shelf.promised = shelf.promised.saturating_add(1);
            true
        };
        (lent, is_due && shelf.refill.is_none() && !shelf.dry)
    }

    /// Returns a block that was taken and not used. Its writer will most likely try again. Says
    /// whether it was kept.
    pub(super) fn put_back(&self, size: u32, lent: Lent) -> bool {
        let Stock { shelves, floor, .. } = &mut *self.0.lock();
        let (shelf, is_kept) = (shelves.entry(size).or_default(), lent.incarnation.0 >= *floor);
        shelf.blocks.extend(is_kept.then_some(lent));
        shelf.promised = shelf.promised.saturating_add(1);
        is_kept
    }

    /// Takes away the blocks whose incarnations are below `floor`, and keeps none from now on.
    pub(super) fn raise_floor(&self, floor: u64) -> Vec<Lent> {
        let mut stock = self.0.lock();
        stock.floor = floor;
        let shelves = stock.shelves.values_mut();
        shelves.flat_map(|it| it.blocks.extract_if(.., |lent| lent.incarnation.0 < floor)).collect()
    }

    pub(super) fn held_bytes(&self) -> u64 {
        self.0.lock().bytes(Shelf::len)
    }

    /// Notes that `count` blocks are about to be taken.
    pub(super) fn expect(&self, size: u32, count: u32) {
        self.with(size, |shelf| (shelf.promised, shelf.used_lately) = (count, true));
    }

    /// Whether there is a block for every writer that has been waiting for one.
    pub(super) fn has_enough(&self, size: u32) -> bool {
        self.with(size, |shelf| shelf.len() >= shelf.promised.max(1))
    }

    pub(super) fn is_dry(&self, size: u32) -> bool {
        self.with(size, |shelf| shelf.dry)
    }

    /// Joins the request for blocks of `size` that is under way. If there is none, `start` must
    /// make one of the orders that it is given, and return the surplus blocks.
    pub(super) fn refill(
        &self,
        size: u32,
        limits: Limits,
        start: impl FnOnce(Vec<Order>, Vec<Lent>) -> Shared<Refill>,
    ) -> Shared<Refill> {
        let mut stock = self.0.lock();
        let under_way = &stock.shelves.entry(size).or_default().refill;
        if let Some(refill) = under_way.as_ref().and_then(|(refill, _)| refill.upgrade()) {
            return refill;
        }
        let surplus = stock.set_targets(size, limits);
        let orders = stock.orders(size, limits);
        let refill = start(orders.clone(), surplus);
        for Order { size, count } in orders {
            stock.shelves.entry(size).or_default().refill = refill.downgrade().zip(Some(count));
        }
        refill
    }

    /// Ends the request for `orders` with the blocks that came for each, if it was answered. Gives
    /// the sizes of which none came, and the blocks that are below the floor.
    pub(super) fn deliver(&self, orders: &[Order], lots: Vec<Vec<Lent>>) -> (Vec<u32>, Vec<Lent>) {
        let (mut stock, mut lots, mut dry) = (self.0.lock(), lots.into_iter(), Vec::new());
        let (floor, mut stale) = (stock.floor, Vec::new());
        for order in orders {
            let shelf = stock.shelves.entry(order.size).or_default();
            shelf.refill = None;
            if let Some(mut blocks) = lots.next() {
                shelf.dry = blocks.is_empty();
                dry.extend(shelf.dry.then_some(order.size));
                stale.extend(blocks.extract_if(.., |lent| lent.incarnation.0 < floor));
                // Blocks are taken from the end, and so go out in the order they came.
                shelf.blocks.splice(..0, blocks.into_iter().rev());
            }
        }
        (dry, stale)
    }

    /// Empties the shelves that have not been used since the last call, or with `all` every one.
    pub fn clear(&self, all: bool) -> Vec<Lent> {
        let mut cleared = Vec::new();
        for shelf in self.0.lock().shelves.values_mut() {
            (shelf.dry, shelf.promised, shelf.demand) = (false, 0, shelf.demand.div_ceil(2));
            if !std::mem::take(&mut shelf.used_lately) || all {
                cleared.append(&mut shelf.blocks);
                (shelf.demand, shelf.target) = (0, 0);
            }
        }
        cleared
    }

    /// Takes away what is idle beyond `allowance`, from each shelf in proportion.
    pub(super) fn trim(&self, allowance: u64) -> Vec<Lent> {
        self.0.lock().trim(allowance)
    }
}

impl Stock {
    fn bytes(&self, count: impl Fn(&Shelf) -> u32) -> u64 {
        self.shelves.iter().map(|(&size, shelf)| u64::from(size) * u64::from(count(shelf))).sum()
    }

    /// What is held or on its way, and that no writer is waiting for.
    fn idle_bytes(&self) -> u64 {
        let ordered = |shelf: &Shelf| shelf.refill.as_ref().map_or(0, |(_, count)| *count);
        self.bytes(|shelf| (shelf.len() + ordered(shelf)).saturating_sub(shelf.promised))
    }

    fn trim(&mut self, allowance: u64) -> Vec<Lent> {
        let (idle_bytes, mut surplus) = (self.idle_bytes(), Vec::new());
        for shelf in self.shelves.values_mut().filter(|_| idle_bytes > allowance) {
            let idle = u64::from(shelf.len().saturating_sub(shelf.promised));
            surplus.extend(shelf.blocks.drain(..(idle - idle * allowance / idle_bytes) as usize));
        }
        surplus
    }

    /// Shares out the allowance anew, and gives the blocks that are far beyond their share.
    fn set_targets(&mut self, needed: u32, limits: Limits) -> Vec<Lent> {
        let Limits { allowance, blocks_of_a_size, .. } = limits;
        while self.bytes(|shelf| shelf.demand) > MEMORY_ALLOWANCES * allowance.max(MAX_SHELF_BYTES)
        {
            self.shelves.values_mut().for_each(|shelf| shelf.demand /= 2);
        }
        // A size starts with two blocks, and no shelf holds more than was taken from it lately.
        self.shelves.entry(needed).and_modify(|shelf| shelf.demand = shelf.demand.max(2));
        let (demand_bytes, mut surplus) = (self.bytes(|shelf| shelf.demand), Vec::new());
        for (&size, shelf) in &mut self.shelves {
            let share = (u64::from(shelf.demand) * allowance).div_ceil(demand_bytes.max(allowance));
            let most = (MAX_SHELF_BYTES / u64::from(size)).max(1).min(blocks_of_a_size.into());
            shelf.target = share.min(most) as u32;
            let beyond = shelf.len().saturating_sub(shelf.promised.max(2 * shelf.target));
            surplus.extend(shelf.blocks.drain(..beyond as usize));
        }
        // The allowance falls a little with each lease, which is no reason to give any back.
        if self.idle_bytes() > allowance + allowance / 4 {
            surplus.append(&mut self.trim(allowance));
        }
        self.lull_bytes = allowance.min(self.bytes(|shelf| shelf.target)) / 4;
        surplus
    }

    /// What to ask for. The first order is for the size that is `needed`.
    fn orders(&self, needed: u32, limits: Limits) -> Vec<Order> {
        let others = self.shelves.iter().filter(|(size, shelf)| {
            let is_short = shelf.len() < shelf.target.max(shelf.promised);
            **size != needed && is_short && shelf.refill.is_none() && !shelf.dry
        });
        let shelves = self.shelves.get_key_value(&needed).into_iter().chain(others);
        let shelves = shelves.take(limits.sizes);
        let mut orders = Vec::from_iter(shelves.map(|(&size, shelf)| (size, shelf, 0)));
        let mut room = limits.allowance.saturating_sub(self.idle_bytes());
        let (mut bytes_left, mut blocks_left) = (MAX_LENT_BYTES, MAX_BLOCKS_PER_MESSAGE as u32);
        // Waiting writers come first. Then the shelves rise together, in case the room runs out.
        for spare in [0, 1, 2, 3, 4, 6, 8, 12, 16, 32, u32::MAX] {
            for (size, shelf, count) in &mut orders {
                let (size, stocked) = (*size, shelf.len() + *count);
                let more = if spare == 0 {
                    let wanted = shelf.promised.saturating_sub(stocked);
                    wanted.min(MAX_WANTED_BYTES / size).max((size == needed).into())
                } else {
                    let goal = shelf.target.min(spare.saturating_add(shelf.promised));
                    u64::from(goal.saturating_sub(stocked)).min(room / u64::from(size)) as u32
                };
                let most = (limits.blocks_of_a_size - *count).min(bytes_left / size);
                let more = more.min(most).min(blocks_left);
                let promised = shelf.promised.saturating_sub(stocked).min(more);
                room = room.saturating_sub(((more - promised) * size).into());
                (bytes_left, blocks_left) = (bytes_left - more * size, blocks_left - more);
                *count += more;
            }
        }
        let orders = orders.into_iter().filter(|&(.., count)| count > 0);
        orders.map(|(size, _, count)| Order { size, count }).collect()
    }
}

#[cfg(test)]
mod tests;
