//! Numbered slots that keep their contents when released, so that buffers are reused.

use std::ops::{Index, IndexMut};

#[derive(Default)]
pub(super) struct Slab<T> {
    slots: Vec<T>,
    vacant: Vec<u32>,
}

impl<T: Default> Slab<T> {
    /// A vacant slot, holding whatever its last user left there.
    pub fn claim(&mut self) -> u32 {
        self.vacant.pop().unwrap_or_else(|| {
            self.slots.push(T::default());
            self.slots.len() as u32 - 1
        })
    }

    pub fn release(&mut self, slot: u32) {
        self.vacant.push(slot);
    }

    /// Every slot that was ever claimed.
    pub fn numbers(&self) -> std::ops::Range<u32> {
        0..self.slots.len() as u32
    }
}

impl<T> Index<u32> for Slab<T> {
    type Output = T;

    fn index(&self, slot: u32) -> &T {
        &self.slots[slot as usize]
    }
}

impl<T> IndexMut<u32> for Slab<T> {
    fn index_mut(&mut self, slot: u32) -> &mut T {
        &mut self.slots[slot as usize]
    }
}
