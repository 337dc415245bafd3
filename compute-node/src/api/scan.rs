//! Blocking scans.

use std::iter::FusedIterator;
use std::pin::pin;
use std::sync::Arc;

use super::{OpenTree, block_on};
use crate::format::keys::KeyRange;
use crate::index::scan::{Cursor, Step};
use crate::{Bytes, Result};

/// The entries of a range, in key order, or with [`rev`](Iterator::rev) in reverse.
///
/// A scan streams in bounded memory, and is not a snapshot. It yields each key at most once, and
/// yields every key that is present for the whole scan, with a value that the key held during it.
/// After an error it ends.
///
/// ```
/// # let cluster = memory_server::LocalCluster::start(1)?;
/// # let tree = farleaf::Client::connect(cluster.url())?.open_tree("t")?;
/// tree.put_many(&[("log/1", "a"), ("log/2", "b"), ("log/3", "c"), ("m", "d")])?;
/// let latest = tree.prefix("log/").limit(2).keys().rev().collect::<Result<Vec<_>, _>>()?;
/// assert_eq!(latest, ["log/3", "log/2"]);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[must_use = "a scan reads nothing until it is iterated"]
pub struct Scan {
    cursor: Cursor,
    /// What the slow path has found. Passing it through here keeps the fast path in registers.
    found: Option<Result<(Bytes, Bytes)>>,
    tree: Arc<OpenTree>,
}

impl Scan {
    pub(super) fn new(tree: Arc<OpenTree>, range: KeyRange) -> Self {
        Self { cursor: Cursor::new(range), found: None, tree }
    }

    /// Stops after `entries`, from whichever end they are taken. Unlike [`take`](Iterator::take),
    /// this tells the scan how far to read ahead, so a short one takes a single round trip.
    pub fn limit(mut self, entries: usize) -> Self {
        self.cursor.limit = self.cursor.limit.min(entries);
        self
    }

    /// Yields only the keys, and fetches no long values.
    pub fn keys(mut self) -> Keys {
        self.cursor.keys_only = true;
        Keys(self)
    }

    /// As [`next`](Iterator::next), but lends the key and the value until the next call, which
    /// saves copying them.
    ///
    /// ```
    /// # let cluster = memory_server::LocalCluster::start(1)?;
    /// # let tree = farleaf::Client::connect(cluster.url())?.open_tree("t")?;
    /// tree.put_many(&[("a", "12"), ("b", "345")])?;
    /// let (mut scan, mut bytes) = (tree.iter(), 0);
    /// while let Some((_key, value)) = scan.next_borrowed()? {
    ///     bytes += value.len();
    /// }
    /// assert_eq!(bytes, 5);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    #[inline]
    pub fn next_borrowed(&mut self) -> Result<Option<(&[u8], &[u8])>> {
        if !self.cursor.is_backward()
            && let Some(spot) = self.cursor.next_spot()
        {
            return Ok(Some(self.cursor.entry_at(spot)));
        }
        self.find_next(false);
        match &self.found {
            Some(Ok((key, value))) => Ok(Some((key, value))),
            Some(Err(error)) => Err(error.clone()),
            None => Ok(None),
        }
    }

    #[inline(always)]
    fn step(&mut self, backward: bool) -> Option<Result<(Bytes, Bytes)>> {
        if self.cursor.is_backward() == backward
            && let Some(entry) = self.cursor.next_small()
        {
            return Some(Ok(entry));
        }
        self.find_next(backward);
        self.found.take()
    }

    #[inline(never)]
    fn find_next(&mut self, backward: bool) {
        self.found = self.step_slowly(backward);
    }

    fn step_slowly(&mut self, backward: bool) -> Option<Result<(Bytes, Bytes)>> {
        if self.cursor.is_backward() != backward {
            self.cursor.turn(&self.tree.index);
        }
        loop {
            match self.cursor.step(&self.tree.index) {
                Step::Entry(key, value) => return Some(Ok((key, value))),
                Step::End => return None,
                Step::Fill => {
                    if let Err(error) = self.fill() {
                        return Some(Err(error));
                    }
                }
            }
        }
    }

    fn fill(&mut self) -> Result<()> {
        block_on(pin!(self.cursor.fill(&self.tree.index)))
    }
}

impl Iterator for Scan {
    type Item = Result<(Bytes, Bytes)>;

    #[inline]
    fn next(&mut self) -> Option<Self::Item> {
        self.step(false)
    }
}

impl DoubleEndedIterator for Scan {
    #[inline]
    fn next_back(&mut self) -> Option<Self::Item> {
        self.step(true)
    }
}

impl FusedIterator for Scan {}

/// The keys of a [`Scan`].
#[must_use = "a scan reads nothing until it is iterated"]
pub struct Keys(Scan);

impl Iterator for Keys {
    type Item = Result<Bytes>;

    #[inline]
    fn next(&mut self) -> Option<Self::Item> {
        Some(self.0.next()?.map(|(key, _)| key))
    }
}

impl DoubleEndedIterator for Keys {
    #[inline]
    fn next_back(&mut self) -> Option<Self::Item> {
        Some(self.0.next_back()?.map(|(key, _)| key))
    }
}

impl FusedIterator for Keys {}
