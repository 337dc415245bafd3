//! Choosing the sparse stretches of a heap, and lending nothing there while clients empty them.
//!
//! None of this is stored or journalled. A withheld hole is a hole like any other to a follower.

use std::collections::BTreeMap;
use std::ops::Range;

use farleaf_common::control::upkeep::Extent;

use super::allocator::Allocator;
use super::bitmap::GRANULE_BYTES;
use super::holes::Holes;

/// The least size of a stretch, in all but a tiny heap.
const STRETCH_GRANULES: u64 = (256 << 10) / GRANULE_BYTES;
/// How many holes and stretches one request looks at, so that it holds up others only briefly.
const HOLES_PER_LOOK: usize = 1 << 15;
const STRETCHES_PER_LOOK: usize = 4096;
/// The most holes that one compaction withholds. They all come back in one step.
const MAX_WITHHELD_HOLES: usize = 1 << 18;
/// The holes that one compaction makes let the next move larger blocks. So up to this many follow
/// each other in a full heap that nothing else changes.
const MAX_IN_A_ROW: u8 = 6;
/// A client that finds no room heeds a change of one part in this many of the heap.
const LEAST_CHANGE: u64 = 256;

#[derive(Default)]
pub(super) struct Compaction {
    /// Each closed stretch's end, by its start.
    closed: BTreeMap<u64, u64>,
    /// Their starts, in the order in which they were chosen.
    chosen: Vec<u64>,
    /// The free granules in them.
    pub withheld: Holes,
    /// The lent granules that they held when they were chosen.
    owed: u64,
    /// The granules that have been freed in them since.
    emptied: u64,
    /// The bytes that were in use when the last compaction chose its stretches, and those freed since.
    pub since: Option<(u64, u64)>,
    /// How many compactions in a row have found the heap as the one before left it.
    in_a_row: u8,
    /// Whether a request for blocks has been refused since the stretches were chosen.
    pub has_refused: bool,
    /// Whether it closes only every other one of the stretches that it might.
    is_sparing: bool,
    /// Whether the last one made enough holes for another to be worth while.
    was_fruitful: bool,
    /// Whether most of the last one's blocks found no room. The only holes that are long enough
    /// for them may be in the sparsest stretches, so the next one spares half of those.
    was_stuck: bool,
}

struct Stretch {
    granules: Range<u64>,
    holes: usize,
    free: u64,
    scattered: u64,
}

impl Stretch {
    fn lent(&self) -> u64 {
        self.granules.end - self.granules.start - self.free
    }
}

fn overlap(a: &Range<u64>, b: &Range<u64>) -> Range<u64> {
    a.start.max(b.start)..a.end.min(b.end)
}

/// Moves the free granules of `stretch` from one set of holes to the other.
fn pass(stretch: &Range<u64>, from: &mut Holes, to: &mut Holes) {
    from.overlapping(stretch).for_each(|hole| to.give(overlap(&hole, stretch)));
    from.remove(stretch);
}

impl Allocator {
    /// Makes holes of the granules of a block.
    pub fn give(&mut self, mut run: Range<u64>) {
        let Compaction { closed, withheld, emptied, .. } = &mut self.compaction;
        for (&start, &end) in closed.range(..run.end).rev() {
            if end <= run.start {
                break;
            }
            let inside = overlap(&run, &(start..end));
            *emptied += inside.end - inside.start;
            withheld.give(inside);
            if end < run.end {
                self.holes.give(end..run.end);
            }
            run.end = start.max(run.start);
        }
        if !run.is_empty() {
            self.holes.give(run);
        }
    }

    /// Notes how the heap stands. What writers do to it from now on may call for another compaction.
    pub fn begin_compaction(&mut self) {
        let in_a_row = match self.has_changed(LEAST_CHANGE) {
            true => 1,
            false => self.compaction.in_a_row.saturating_add(1),
        };
        let (since, is_sparing) = (Some((self.used_bytes(), 0)), self.compaction.was_stuck);
        self.compaction = Compaction { since, in_a_row, is_sparing, ..Default::default() };
    }

    /// Closes the sparsest stretches from the offset `from` on, for as long as the holes elsewhere
    /// could take their blocks. Gives them, and the offset at which it stopped looking.
    pub fn withhold(&mut self, from: u64, wanted_bytes: u32) -> (Vec<Extent>, Option<u64>) {
        let (heap, wanted) = (self.heap_bytes() / GRANULE_BYTES, u64::from(wanted_bytes) / 16);
        let length = STRETCH_GRANULES.max(2 * wanted).min(heap / 16).max(1);
        let touched = (self.bitmap.high_water() * 64).min(heap);
        let mut start = from.saturating_sub(self.offset_of(0)) / GRANULE_BYTES;
        start = start.max(self.compaction.closed.last_key_value().map_or(0, |(_, &end)| end));
        let (mut stretches, mut looked) = (Vec::new(), 0);
        while start < touched && looked < HOLES_PER_LOOK && stretches.len() < STRETCHES_PER_LOOK {
            let granules = start..heap.min(start + length);
            let mut it = Stretch { granules: granules.clone(), holes: 0, free: 0, scattered: 0 };
            for hole in self.holes.overlapping(&granules) {
                let inside = overlap(&hole, &granules);
                let is_short = hole.end - hole.start < wanted.min(length / 2);
                (it.holes, it.free) = (it.holes + 1, it.free + inside.end - inside.start);
                it.scattered += if is_short { inside.end - inside.start } else { 0 };
            }
            (start, looked) = (granules.end, looked + it.holes);
            stretches.push(it);
        }
        stretches.retain(|stretch| stretch.scattered * 16 >= length);
        stretches.sort_by_key(Stretch::lent);
        let (this, mut extents) = (&self.compaction, Vec::new());
        let (mut owed, mut room) = (this.owed, self.holes.granules());
        let affordable = stretches.into_iter().take_while(|stretch| {
            (owed, room) = (owed + stretch.lent(), room - stretch.free);
            owed <= room - room / 8
        });
        for stretch in affordable.step_by(if this.is_sparing { 2 } else { 1 }) {
            let this = &mut self.compaction;
            if this.withheld.count() + stretch.holes > MAX_WITHHELD_HOLES {
                start = touched;
                break;
            }
            this.owed += stretch.lent();
            let Range { start, end } = stretch.granules;
            pass(&(start..end), &mut self.holes, &mut this.withheld);
            this.closed.insert(start, end);
            this.chosen.push(start);
            let bytes = ((end - start) * GRANULE_BYTES) as u32;
            extents.push(Extent { offset: self.offset_of(start), bytes });
        }
        extents.sort_unstable();
        (extents, (start < touched).then(|| self.offset_of(start)))
    }

    /// Lends again from the half of the closed stretches that were chosen last.
    pub fn reopen_half(&mut self) {
        let this = &mut self.compaction;
        for start in this.chosen.split_off(this.chosen.len() / 2) {
            let end = this.closed.remove(&start).unwrap_or(start);
            pass(&(start..end), &mut this.withheld, &mut self.holes);
        }
    }

    pub fn end_compaction(&mut self) {
        while !self.compaction.chosen.is_empty() {
            self.reopen_half();
        }
        let (least_bytes, this) = (self.heap_bytes() / LEAST_CHANGE, &mut self.compaction);
        this.was_fruitful = this.emptied * GRANULE_BYTES >= least_bytes;
        this.was_stuck = this.has_refused && 2 * this.emptied < this.owed;
    }

    pub fn withheld_bytes(&self) -> u64 {
        self.compaction.withheld.granules() * GRANULE_BYTES
    }

    /// The free bytes in holes that are too short for a node.
    pub fn unusable_bytes(&self) -> u64 {
        (self.holes.short_granules() + self.compaction.withheld.short_granules()) * GRANULE_BYTES
    }

    /// Whether the heap has changed by one part in `parts` since the last compaction.
    fn has_changed(&self, parts: u64) -> bool {
        let heap = self.heap_bytes();
        self.compaction.since.is_none_or(|(used, freed)| {
            used.abs_diff(self.used_bytes()) >= heap / parts || freed >= heap
        })
    }

    /// Whether a client that finds no room should try a compaction.
    pub fn may_compact(&self) -> bool {
        let Compaction { was_fruitful, was_stuck, is_sparing, in_a_row, .. } = self.compaction;
        let has_hope = was_fruitful || was_stuck && !is_sparing;
        (has_hope && in_a_row < MAX_IN_A_ROW || self.has_changed(LEAST_CHANGE))
            && self.free_bytes() >= self.heap_bytes() / 64
            && !self.is_shut
    }

    /// Whether one is due although there is still room.
    pub fn needs_compaction(&self) -> bool {
        let unusable = self.unusable_bytes();
        unusable > (self.heap_bytes() / 8).max(self.free_bytes() / 2)
            && !self.is_shut
            && self.has_changed(16)
    }
}
