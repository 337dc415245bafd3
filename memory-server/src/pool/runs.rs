//! The pages that belong to no slab, as maximal runs.

use std::collections::{BTreeMap, BTreeSet};

#[derive(Default)]
pub(super) struct Runs {
    by_start: BTreeMap<u32, u32>,
    by_length: BTreeSet<(u32, u32)>,
}

impl Runs {
    /// Takes from the shortest run that is long enough, which spares long runs for large blocks and
    /// leaves untouched memory for last.
    pub fn take(&mut self, pages: u32) -> Option<u32> {
        let &(length, start) = self.by_length.range((pages, 0)..).next()?;
        self.remove(start, length);
        if length > pages {
            self.insert(start + pages, length - pages);
        }
        Some(start)
    }

    pub fn give(&mut self, mut start: u32, mut length: u32) {
        if let Some(&after) = self.by_start.get(&(start + length)) {
            self.remove(start + length, after);
            length += after;
        }
        if let Some((&before, &pages)) = self.by_start.range(..start).next_back()
            && before + pages == start
        {
            self.remove(before, pages);
            (start, length) = (before, length + pages);
        }
        self.insert(start, length);
    }

    fn insert(&mut self, start: u32, length: u32) {
        self.by_start.insert(start, length);
        self.by_length.insert((length, start));
    }

    fn remove(&mut self, start: u32, length: u32) {
        self.by_start.remove(&start);
        self.by_length.remove(&(length, start));
    }
}
