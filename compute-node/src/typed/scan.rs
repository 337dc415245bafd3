//! Scans that decode what they yield.

use std::marker::PhantomData;
use std::pin::Pin;
use std::task::{Context, Poll};

use futures_core::Stream;
use futures_util::StreamExt;

use super::{Decode, Types, decode_entry, decode_key};
use crate::{AsyncKeys, AsyncScan, Keys, Result, Scan};

/// The entries of a [`TypedTree`](super::TypedTree), in key order from either end.
///
/// An entry that cannot be decoded is an error in its place, and the scan goes on after it. Any
/// other error ends the scan.
#[derive(Debug)]
#[must_use = "a scan reads nothing until it is iterated"]
pub struct TypedScan<K, V>(Scan, Types<(K, V)>);

impl<K, V> TypedScan<K, V> {
    pub(super) fn new(scan: Scan) -> Self {
        Self(scan, PhantomData)
    }

    /// Stops after `count` entries, and reads only that far.
    pub fn limit(self, count: usize) -> Self {
        Self::new(self.0.limit(count))
    }

    /// Yields keys alone, and fetches no long values.
    pub fn keys(self) -> TypedKeys<K> {
        TypedKeys(self.0.keys(), PhantomData)
    }
}

impl<K: Decode, V: Decode> Iterator for TypedScan<K, V> {
    type Item = Result<(K, V)>;

    #[inline]
    fn next(&mut self) -> Option<Self::Item> {
        self.0.next().map(decode_entry)
    }
}

impl<K: Decode, V: Decode> DoubleEndedIterator for TypedScan<K, V> {
    #[inline]
    fn next_back(&mut self) -> Option<Self::Item> {
        self.0.next_back().map(decode_entry)
    }
}

/// The keys of a [`TypedScan`].
#[derive(Debug)]
#[must_use = "a scan reads nothing until it is iterated"]
pub struct TypedKeys<K>(Keys, Types<K>);

impl<K: Decode> Iterator for TypedKeys<K> {
    type Item = Result<K>;

    #[inline]
    fn next(&mut self) -> Option<Self::Item> {
        self.0.next().map(|key| decode_key(&key?))
    }
}

impl<K: Decode> DoubleEndedIterator for TypedKeys<K> {
    #[inline]
    fn next_back(&mut self) -> Option<Self::Item> {
        self.0.next_back().map(|key| decode_key(&key?))
    }
}

/// The entries of an [`AsyncTypedTree`](super::AsyncTypedTree), as a stream in key order. It
/// treats errors as a [`TypedScan`] does.
#[derive(Debug)]
#[must_use = "a scan reads nothing until it is polled"]
pub struct AsyncTypedScan<K, V>(AsyncScan, Types<(K, V)>);

impl<K, V> AsyncTypedScan<K, V> {
    pub(super) fn new(scan: AsyncScan) -> Self {
        Self(scan, PhantomData)
    }

    /// Goes from the highest key down.
    pub fn rev(self) -> Self {
        Self::new(self.0.rev())
    }

    /// Stops after `count` entries, and reads only that far.
    pub fn limit(self, count: usize) -> Self {
        Self::new(self.0.limit(count))
    }

    /// Yields keys alone, and fetches no long values.
    pub fn keys(self) -> AsyncTypedKeys<K> {
        AsyncTypedKeys(self.0.keys(), PhantomData)
    }
}

impl<K: Decode, V: Decode> Stream for AsyncTypedScan<K, V> {
    type Item = Result<(K, V)>;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        self.0.poll_next_unpin(cx).map(|entry| entry.map(decode_entry))
    }
}

/// The keys of an [`AsyncTypedScan`].
#[derive(Debug)]
#[must_use = "a scan reads nothing until it is polled"]
pub struct AsyncTypedKeys<K>(AsyncKeys, Types<K>);

impl<K> AsyncTypedKeys<K> {
    /// Goes from the highest key down.
    pub fn rev(self) -> Self {
        Self(self.0.rev(), PhantomData)
    }
}

impl<K: Decode> Stream for AsyncTypedKeys<K> {
    type Item = Result<K>;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        self.0.poll_next_unpin(cx).map(|key| key.map(|key| decode_key(&key?)))
    }
}
