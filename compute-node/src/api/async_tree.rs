//! The async handle to a tree.

use std::fmt;
use std::future::{Ready, ready};
use std::sync::Arc;

use farleaf_fabric::fork::Bound;
use futures_util::future::Either;

use super::bounds::key_range;
use super::detached::Detached;
use super::tree::deliver;
use super::{AsyncScan, KeyBounds, Mismatch, OpenTree, Tree};
use crate::cluster::op::{Cancel, Fault, Op};
use crate::counters::latencies::Call;
use crate::format::keys::KeyRange;
use crate::index::Index;
use crate::index::get::Answer;
use crate::index::write::{Change, Outcome};
use crate::{Bytes, CheckReport, Error, Result};

/// A [`Tree`] with async methods. [`AsyncClient`](crate::AsyncClient) has an example, and says
/// what dropping a future does.
#[derive(Clone)]
pub struct AsyncTree(pub(super) Arc<OpenTree>);

pub(super) type Writing<'a> = Either<Ready<Result<Outcome>>, Detached<'a, Outcome>>;

/// Runs what `task` makes of the index, so that it is safe to cancel.
pub(super) fn detached<T, F>(
    index: &Arc<Index>,
    task: impl FnOnce(Arc<Index>, Cancel) -> F,
) -> Detached<'_, T>
where
    F: Future<Output = Result<T>> + Send + 'static,
{
    Detached::on(&index.cluster, index, task)
}

/// A plain function, so that it is compiled here and not again in each crate that awaits a get.
#[inline(never)]
fn get_at_once(index: &Index, key: &[u8], spare: &mut Vec<u8>) -> Answer {
    index.get_now(key, spare, Some, |_| None)
}

impl AsyncTree {
    /// See [`Tree::get`].
    pub async fn get(&self, key: impl AsRef<[u8]>) -> Result<Option<Bytes>> {
        self.get_bytes(key.as_ref(), &mut Vec::new()).await
    }

    /// See [`Tree::get_into`]. If the future is dropped, the buffer may hold anything.
    pub async fn get_into(&self, key: impl AsRef<[u8]>, buffer: &mut Vec<u8>) -> Result<bool> {
        let value = self.get_bytes(key.as_ref(), buffer).await;
        deliver(value, buffer)
    }

    async fn get_bytes(&self, key: &[u8], spare: &mut Vec<u8>) -> Result<Option<Bytes>> {
        let index = self.0.index().await?;
        if let Some(value) = get_at_once(index, key, spare) {
            return Ok(value);
        }
        index.shape.admit(key, &[])?;
        let (mut op, _timer) = (Op::new(&index.cluster), Bound::new(index.time(Call::Get)));
        if let Some(value) = Bound::new(index.try_get(key, spare)).await.ok_or(Error::Forked)? {
            return Ok(value);
        }
        let key = Bytes::from(key);
        detached(index, |index, cancel| async move {
            op.cancel = cancel;
            index.get_surely(&mut op, &key).await
        })
        .await
    }

    /// See [`Tree::put`].
    pub async fn put(&self, key: impl AsRef<[u8]>, value: impl AsRef<[u8]>) -> Result<()> {
        Self::write(self.0.index().await?, key.as_ref(), Change::put(value.as_ref()))
            .await
            .map(drop)
    }

    /// See [`Tree::delete`].
    pub async fn delete(&self, key: impl AsRef<[u8]>) -> Result<bool> {
        Self::write(self.0.index().await?, key.as_ref(), Change::DELETE)
            .await
            .map(|outcome| outcome == Outcome::Done)
    }

    /// See [`Tree::compare_and_swap`].
    pub async fn compare_and_swap(
        &self,
        key: impl AsRef<[u8]>,
        expected: Option<&[u8]>,
        new: Option<&[u8]>,
    ) -> Result<Result<(), Mismatch>> {
        Self::write(self.0.index().await?, key.as_ref(), Change::swap(expected, new))
            .await
            .map(Outcome::of_swap)
    }

    /// Does what can be done at once. The future, which borrows no argument, does the rest.
    pub(super) fn write<'a>(index: &'a Arc<Index>, key: &[u8], change: Change<'_>) -> Writing<'a> {
        let mut sequels = Vec::new();
        match index.write_now(key, change, &mut sequels) {
            Ok(outcome) if sequels.is_empty() => return Either::Left(ready(Ok(outcome))),
            Ok(outcome) => {
                return Either::Right(detached(index, |index, _| async move {
                    index.follow_up(sequels).await;
                    Ok(outcome)
                }));
            }
            Err(Fault::Fatal(error)) => return Either::Left(ready(Err(*error))),
            Err(_) => {}
        }
        if let Err(error) = index.shape.admit(key, change.value.unwrap_or_default()) {
            return Either::Left(ready(Err(error)));
        }
        let (key, value) = (Bytes::from(key), change.value.map(Bytes::from));
        let (expect, note) = (change.expect.map(|expect| expect.map(Bytes::from)), change.note);
        Either::Right(detached(index, |index, cancel| async move {
            let change = Change {
                expect: expect.as_ref().map(Option::as_deref),
                value: value.as_deref(),
                note,
            };
            index.write(&mut Op::unless(&index.cluster, &cancel), &key, change).await
        }))
    }

    /// See [`Tree::get_many`].
    pub async fn get_many<K: AsRef<[u8]>>(&self, keys: &[K]) -> Result<Vec<Option<Bytes>>> {
        self.get_owned(keys.iter().map(|key| key.as_ref().into()).collect()).await
    }

    async fn get_owned(&self, keys: Vec<Bytes>) -> Result<Vec<Option<Bytes>>> {
        detached(self.0.index().await?, |index, cancel| async move {
            let keys: Vec<&[u8]> = keys.iter().map(AsRef::as_ref).collect();
            index.get_many(&keys, &cancel).await
        })
        .await
    }

    /// See [`Tree::put_many`].
    pub async fn put_many<K: AsRef<[u8]>, V: AsRef<[u8]>>(&self, entries: &[(K, V)]) -> Result<()> {
        self.put_owned(
            entries
                .iter()
                .map(|(key, value)| (key.as_ref().into(), value.as_ref().into()))
                .collect(),
        )
        .await
    }

    async fn put_owned(&self, entries: Vec<(Bytes, Bytes)>) -> Result<()> {
        detached(self.0.index().await?, |index, cancel| async move {
            let entries: Vec<(&[u8], &[u8])> =
                entries.iter().map(|(key, value)| (&**key, &**value)).collect();
            index.put_many(&entries, &cancel).await
        })
        .await
    }

    /// See [`Tree::range`].
    pub fn range<K: AsRef<[u8]>>(&self, range: impl KeyBounds<K>) -> AsyncScan {
        AsyncScan::new(self.0.clone(), key_range(&range))
    }

    /// See [`Tree::scan`].
    pub(crate) fn scan(&self, range: Result<KeyRange>) -> AsyncScan {
        match range {
            Ok(range) => AsyncScan::new(self.0.clone(), range),
            Err(error) => AsyncScan::failed(self.0.clone(), error),
        }
    }

    /// See [`Tree::iter`].
    pub fn iter(&self) -> AsyncScan {
        self.range(..)
    }

    /// See [`Tree::prefix`].
    pub fn prefix(&self, prefix: impl AsRef<[u8]>) -> AsyncScan {
        AsyncScan::new(self.0.clone(), KeyRange::with_prefix(prefix.as_ref()))
    }

    /// See [`Tree::count`].
    pub async fn count(&self) -> Result<u64> {
        let index = self.0.index().await?;
        detached(index, |index, cancel| async move { index.count(cancel).await }).await
    }

    /// See [`Tree::check`].
    pub async fn check(&self) -> Result<CheckReport> {
        let index = self.0.index().await?;
        detached(index, |index, cancel| async move { index.check(&cancel, |_| {}).await }).await
    }

    /// See [`Tree::check_copies`].
    pub async fn check_copies(&self) -> Result<CheckReport> {
        let index = self.0.index().await?;
        detached(
            index,
            |index, cancel| async move { index.check_with(&cancel, true, |_| {}).await },
        )
        .await
    }

    /// See [`Tree::name`].
    pub fn name(&self) -> &str {
        self.0.name()
    }

    /// See [`Tree::slot_bytes`].
    pub fn slot_bytes(&self) -> usize {
        self.0.slot_bytes()
    }

    /// The same tree, with blocking methods.
    pub fn as_blocking(&self) -> Tree {
        Tree(self.0.clone())
    }
}

impl fmt::Debug for AsyncTree {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("AsyncTree").field(&self.name()).finish()
    }
}
