//! The granules that no block holds, as maximal runs.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use farleaf_common::block::MAX_NODE_BYTES;

use super::bitmap::GRANULE_BYTES;

/// A block whose size is a multiple of this many granules starts at such a multiple.
const LINE_GRANULES: u64 = 4;
/// A hole is short if it has fewer granules than the largest node.
const NODE_GRANULES: u64 = MAX_NODE_BYTES as u64 / GRANULE_BYTES;

#[derive(Default)]
pub(super) struct Holes {
    /// Each hole's start, by its end. Cutting blocks from the front of a hole leaves its key alone.
    by_end: BTreeMap<u64, u64>,
    by_fit: BTreeSet<Fit>,
    granules: u64,
    short_granules: u64,
}

/// A hole, in the order in which holes are tried: the shortest, the best aligned, the lowest.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Fit(u128);

impl Fit {
    fn of(hole: &Range<u64>) -> Self {
        let padding = hole.start.next_multiple_of(LINE_GRANULES) - hole.start;
        Self(Self::first(hole.end - hole.start).0 | u128::from(padding << 62 | hole.start))
    }

    fn first(length: u64) -> Self {
        Self(u128::from(length) << 64)
    }

    fn hole(self) -> Range<u64> {
        let start = self.0 as u64 & (u64::MAX >> 2);
        start..start + (self.0 >> 64) as u64
    }
}

impl Holes {
    pub fn granules(&self) -> u64 {
        self.granules
    }

    pub fn short_granules(&self) -> u64 {
        self.short_granules
    }

    pub fn count(&self) -> usize {
        self.by_end.len()
    }

    /// Takes room for up to `count` blocks of `length`, side by side, from the shortest hole that
    /// holds one. That spares long holes for large blocks, and leaves untouched memory for last.
    pub fn take(&mut self, length: u64, count: u64) -> Option<Range<u64>> {
        let alignment = if length.is_multiple_of(LINE_GRANULES) { LINE_GRANULES } else { 1 };
        let mut shortest = length;
        // If the best aligned hole of some length is too short, so are the rest of that length.
        let (hole, start) = loop {
            let hole = self.by_fit.range(Fit::first(shortest)..).next()?.hole();
            let start = hole.start.next_multiple_of(alignment);
            if start + length <= hole.end {
                break (hole, start);
            }
            shortest = hole.end - hole.start + 1;
        };
        let end = start + length * count.min((hole.end - start) / length);
        self.unfit(&hole);
        if end == hole.end {
            self.by_end.remove(&hole.end);
        }
        self.list(hole.start..start);
        self.list(end..hole.end);
        self.granules -= end - start;
        Some(start..end)
    }

    /// Adds `run`, joined to its neighbours. A run that overlaps a hole is ignored: only a stray
    /// write to the bitmap can make a block of free granules.
    pub fn give(&mut self, run: Range<u64>) {
        let mut onwards =
            self.by_end.range(run.start..).map(|(&end, &start)| start..end).peekable();
        let before = onwards.next_if(|hole| hole.end == run.start);
        let after = onwards.next().filter(|hole| hole.start <= run.end);
        if run.is_empty() || after.as_ref().is_some_and(|hole| hole.start < run.end) {
            return;
        }
        self.granules += run.end - run.start;
        let mut joined = run;
        if let Some(hole) = before {
            self.unfit(&hole);
            self.by_end.remove(&hole.end);
            joined.start = hole.start;
        }
        if let Some(hole) = after {
            self.unfit(&hole);
            joined.end = hole.end;
        }
        self.list(joined);
    }

    /// Takes away those granules of `run` that are free.
    pub fn remove(&mut self, run: &Range<u64>) {
        for hole in Vec::from_iter(self.overlapping(run)) {
            self.unfit(&hole);
            self.by_end.remove(&hole.end);
            self.granules -= hole.end.min(run.end) - hole.start.max(run.start);
            self.list(hole.start..run.start);
            self.list(run.end..hole.end);
        }
    }

    /// The holes that have granules in `run`.
    pub fn overlapping(&self, run: &Range<u64>) -> impl Iterator<Item = Range<u64>> {
        let onwards = self.by_end.range(run.start + 1..).map(|(&end, &start)| start..end);
        onwards.take_while(|hole| hole.start < run.end && !run.is_empty())
    }

    fn list(&mut self, hole: Range<u64>) {
        if !hole.is_empty() {
            self.by_end.insert(hole.end, hole.start);
            self.by_fit.insert(Fit::of(&hole));
            self.short_granules += length_if_short(&hole);
        }
    }

    fn unfit(&mut self, hole: &Range<u64>) {
        self.by_fit.remove(&Fit::of(hole));
        self.short_granules -= length_if_short(hole);
    }
}

fn length_if_short(hole: &Range<u64>) -> u64 {
    Some(hole.end - hole.start).filter(|&length| length < NODE_GRANULES).unwrap_or(0)
}
