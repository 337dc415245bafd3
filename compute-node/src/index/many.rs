//! Many gets or puts at once, sharing round trips on a network and cache misses on one host.

use std::sync::atomic::AtomicUsize;

use futures_util::future::join_all;

use super::Index;
use super::locked::Riders;
use super::write::Change;
use crate::cluster::op::{Attempt, Cancel, Op};
use crate::format::node::Route;
use crate::format::page::Page;
use crate::format::shape::Key;
use crate::{Bytes, Error, Result};

/// How many operations are under way together.
pub(super) const WINDOW: usize = 64;

type Pair<'a> = (&'a [u8], &'a [u8]);

/// A get whose home bucket is being read.
struct Pending<'a> {
    position: usize,
    key: Key<'a>,
    route: Route,
    page: Page,
}

impl Index {
    pub async fn get_many(&self, keys: &[&[u8]]) -> Result<Vec<Option<Bytes>>> {
        keys.iter().try_for_each(|key| self.shape.admit(key, &[]))?;
        let mut values = vec![None; keys.len()];
        for (keys, values) in keys.chunks(WINDOW).zip(values.chunks_mut(WINDOW)) {
            if self.cluster.is_remote() {
                self.get_side_by_side(keys, values).await?;
            } else {
                let mut left = self.get_window_directly(keys, values);
                while left != 0 {
                    let position = left.trailing_zeros() as usize;
                    values[position] = self.get(keys[position]).await?;
                    left &= left - 1;
                }
            }
        }
        Ok(values)
    }

    async fn get_side_by_side(&self, keys: &[&[u8]], values: &mut [Option<Bytes>]) -> Result<()> {
        let (mut pending, mut uncached) = (Vec::with_capacity(keys.len()), Vec::new());
        self.prefetch_homes(keys, |position, key, route| match route {
            Some(route) => pending.push(Pending { position, key, route, page: Page::new() }),
            None => uncached.push(position),
        });
        if self.read_homes(&mut pending).await.is_err() {
            uncached.extend(pending.drain(..).map(|get| get.position));
        }
        pending.retain(|get| {
            self.glance(get.route, get.key, &get.page)
                .map(|value| values[get.position] = value)
                .is_none()
        });

        let further: Vec<_> = pending
            .iter_mut()
            .map(|get| self.look_further(get.route, get.key, &mut get.page))
            .collect();
        let answers = join_all(further).await;
        for (get, answer) in pending.iter().zip(answers) {
            answer
                .map_or_else(|| uncached.push(get.position), |value| values[get.position] = value);
        }
        // The first goes alone: what it brings into the cache often serves the rest.
        for positions in [&uncached[..uncached.len().min(1)], uncached.get(1..).unwrap_or_default()]
        {
            let gets: Vec<_> = positions.iter().map(|&position| self.get(keys[position])).collect();
            for (&position, value) in positions.iter().zip(join_all(gets).await) {
                values[position] = value?;
            }
        }
        Ok(())
    }

    async fn read_homes(&self, gets: &mut [Pending<'_>]) -> Attempt<()> {
        let reads = self.cluster.read_all(gets.iter_mut().map(|get| {
            let span = self.shape.bucket_span(get.key.home);
            (get.route.addr.plus(span.start), &mut get.page[span])
        }))?;
        reads.await
    }

    /// Finds each key's route in the cache, and starts its home bucket on its way to the CPU.
    #[inline]
    fn prefetch_homes<'k>(
        &self,
        keys: &[&'k [u8]],
        mut each: impl FnMut(usize, Key<'k>, Option<Route>),
    ) {
        self.cache.routes(self.shape.cpu, keys, |position, route| {
            let key = self.shape.key(keys[position]);
            if let Some(route) = route {
                let span = self.shape.bucket_span(key.home);
                self.cluster.prefetch(route.addr.plus(span.start), span.len());
            }
            each(position, key, route);
        });
    }

    /// Puts each entry. Of several with one key, the last wins.
    pub async fn put_many(&self, entries: &[(&[u8], &[u8])], cancel: &Cancel) -> Result<()> {
        entries.iter().try_for_each(|(key, value)| self.shape.admit(key, value))?;
        let mut written = 0;
        for window in entries.chunks(WINDOW) {
            let mut routed = Vec::with_capacity(window.len());
            let keys: Vec<_> = window.iter().map(|entry| entry.0).collect();
            self.prefetch_homes(&keys, |position, _, route| {
                routed.push((window[position], route));
            });
            let results = if self.cluster.is_remote() {
                self.put_by_leaf(routed, cancel).await
            } else {
                vec![self.put_run(window, false, cancel).await]
            };
            let touched = written > 0
                || results.iter().any(|(done, result)| {
                    *done > 0 || result.as_ref().is_err_and(Error::is_outcome_unknown)
                });
            if let Some(cause) = results.into_iter().find_map(|(_, result)| result.err()) {
                return Err(if touched {
                    Error::Partial { written, cause: Box::new(cause) }
                } else {
                    cause
                });
            }
            written += window.len();
        }
        Ok(())
    }

    /// Puts the entries of each leaf in key order, which keeps leaves full when the input is
    /// sorted, and those of different leaves side by side.
    async fn put_by_leaf(
        &self,
        mut routed: Vec<(Pair<'_>, Option<Route>)>,
        cancel: &Cancel,
    ) -> Vec<(usize, Result<()>)> {
        routed.reverse();
        routed.sort_by_key(|((key, _), _)| *key);
        routed.dedup_by_key(|((key, _), _)| *key);
        let runs: Vec<Vec<_>> = routed
            .chunk_by(|a, b| a.1 == b.1)
            .map(|run| run.iter().map(|(entry, _)| *entry).collect())
            .collect();
        let puts: Vec<_> = runs.iter().map(|run| self.put_run(run, true, cancel)).collect();
        join_all(puts).await
    }

    /// Puts entries one after another, and says how many were written. If they are `together` in a
    /// leaf, each batch takes as many as it can.
    async fn put_run(
        &self,
        entries: &[Pair<'_>],
        together: bool,
        cancel: &Cancel,
    ) -> (usize, Result<()>) {
        let mut done = 0;
        while let [(key, value), rest @ ..] = &entries[done..] {
            match (!cancel.is_set()).then(|| self.put_directly(key, value)).flatten() {
                Some(Ok(())) => {
                    done += 1;
                    continue;
                }
                Some(Err(error)) => return (done, Err(error)),
                None => {}
            }
            let mut op = Op::new(&self.cluster);
            op.cancel = cancel.clone();
            let riders = Riders { entries: rest, carried: AtomicUsize::new(0) };
            let change = Change {
                riders: (together && !rest.is_empty()).then_some(&riders),
                ..Change::put(value)
            };
            if let Err(error) = self.write(&mut op, key, change).await {
                return (done, Err(error));
            }
            done += 1 + riders.carried.into_inner();
        }
        (done, Ok(()))
    }
}
