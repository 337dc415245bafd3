//! The writes that are made of a read and a change under one lock: counters, expiry times, and
//! deletes of many keys.

use std::sync::Arc;

use farleaf_common::probe::{Mark, mark};
use farleaf_fabric::sync::Mutex;

use super::Index;
use super::revise::{Need, Revision};
use super::scan::{Cursor, Step};
use super::settle::Writer;
use crate::cluster::op::{Cancel, Op, yield_once};
use crate::format::keys::KeyRange;
use crate::format::note::{Expiry, Held};
use crate::{Bytes, Error, Result};

/// The most keys that are deleted together.
const WINDOW: usize = 4096;

/// A counter is stored as the typed view stores an `i64`.
const SIGN: u64 = 1 << 63;

/// An addition to a counter, which counts only if it is still wanted under the lock.
pub(super) type Addition = (i64, Cancel);

fn add(key: &[u8], held: &mut Option<Held>, amount: i64) -> Result<i64> {
    let old = match held.as_ref().map(|held| <[u8; 8]>::try_from(&*held.value)) {
        None => 0,
        Some(Ok(bytes)) => (u64::from_be_bytes(bytes) ^ SIGN) as i64,
        Some(Err(_)) => {
            let len = held.as_ref().map_or(0, |held| held.value.len());
            let reason = format!("a counter has 8 bytes, and this value has {len}");
            return Err(Error::Undecodable { key: key.into(), reason });
        }
    };
    let overflow =
        || Error::invalid(format!("adding {amount} to the counter's {old} would overflow"));
    let new = old.checked_add(amount).ok_or_else(overflow)?;
    held.get_or_insert_default().value = (new as u64 ^ SIGN).to_be_bytes()[..].into();
    Ok(new)
}

impl Index {
    /// Adds to a counter. The additions that queue for one key are made in one write.
    pub async fn increment(self: Arc<Self>, key: Bytes, addition: Addition) -> Result<i64> {
        let (index, own) = (self.clone(), key.clone());
        let run = async move |additions: Vec<_>| index.add_all(&own, &additions).await;
        self.additions.ride(key, addition, run).await
    }

    async fn add_all(&self, key: &[u8], additions: &[Addition]) -> Vec<Result<i64>> {
        let sums = Mutex::new(Vec::new());
        let choose = |old: Option<&Held>| {
            let mut held = old.cloned();
            let each = |(amount, cancel): &Addition| {
                cancel.check().and_then(|()| add(key, &mut held, *amount))
            };
            *sums.lock() = additions.iter().map(each).collect();
            if held.as_ref() == old { Revision::Keep } else { Revision::to(held) }
        };
        if additions.len() > 1 {
            mark(Mark::AdditionsCombined);
        }
        match self
            .modify_one(&Op::new(&self.cluster), key, (Need::Values, Writer::Plain), choose)
            .await
        {
            Ok(_) => std::mem::take(&mut *sums.lock()),
            Err(error) => vec![Err(error); additions.len()],
        }
    }

    /// Sets or clears a key's expiry time. Says whether the key is there.
    pub async fn set_expiry(&self, op: &Op, key: &[u8], expiry: Option<Expiry>) -> Result<bool> {
        let choose = |old: Option<&Held>| match old {
            Some(old) if old.expiry != expiry => Revision::to(Some(Held { expiry, ..old.clone() })),
            _ => Revision::Keep,
        };
        let how = (Need::Values, Writer::Plain);
        let old = match self.modify_one(op, key, how, choose).await {
            Err(Error::PoolFull { .. }) if expiry.is_some() => {
                self.reap_for_room().await;
                self.modify_one(op, key, how, choose).await?
            }
            old => old?,
        };
        let new = old.map(|old| Held { expiry, ..old });
        self.pay_for(new.iter()).await;
        Ok(new.is_some())
    }

    /// Swaps a key's value and keeps its expiry time, if it is as expected. Gives what it was.
    pub async fn swap_value(
        &self,
        op: &Op,
        key: &[u8],
        expected: Option<&[u8]>,
        new: Option<Bytes>,
    ) -> Result<Option<Bytes>> {
        self.shape.admit(key, new.as_deref().unwrap_or_default())?;
        let choose = |old: Option<&Held>| match old.map(|old| &*old.value) == expected {
            true => Revision::to(
                new.clone().map(|value| Held { value, expiry: old.and_then(|it| it.expiry) }),
            ),
            false => Revision::Keep,
        };
        let old = self.modify_one(op, key, (Need::Values, Writer::Plain), choose).await?;
        Ok(old.map(|old| old.value))
    }

    /// Deletes `keys`, and says how many of them were there.
    pub async fn delete_many(&self, mut keys: Vec<&[u8]>, cancel: &Cancel) -> Result<u64> {
        keys.iter().try_for_each(|key| self.shape.admit(key, &[]))?;
        keys.sort_unstable();
        keys.dedup();
        let mut deleted = 0;
        for window in keys.chunks(WINDOW) {
            self.delete_window(window, cancel, &mut deleted).await?;
        }
        Ok(deleted)
    }

    /// Deletes the keys that a scan of `range` finds, and says how many that was.
    pub async fn delete_range(&self, range: KeyRange, cancel: &Cancel) -> Result<u64> {
        let (mut cursor, mut keys, mut deleted) = (Cursor::new(range).keys_only(), Vec::new(), 0);
        cursor.cancel = cancel.clone();
        loop {
            let is_over = match cursor.step(self) {
                Step::Entry(key, _) => {
                    keys.push(key);
                    false
                }
                Step::Fill => cursor
                    .fill(self)
                    .await
                    .map(|()| false)
                    .map_err(|cause| stopped(deleted, cause))?,
                Step::End => true,
            };
            if is_over || keys.len() == WINDOW {
                let window = Vec::from_iter(keys.iter().map(|key| &**key));
                self.delete_window(&window, cancel, &mut deleted).await?;
                keys.clear();
            }
            if is_over {
                return Ok(deleted);
            }
        }
    }

    async fn delete_window(
        &self,
        keys: &[&[u8]],
        cancel: &Cancel,
        deleted: &mut u64,
    ) -> Result<()> {
        let (op, how) = (Op::unless(&self.cluster, cancel), (Need::Envelopes, Writer::Plain));
        let found = self.modify(&op, keys, how, &|_, _| Revision::Delete).await;
        *deleted += found.iter().filter(|found| matches!(found, Ok(Some(_)))).count() as u64;
        if let Some(cause) =
            found.into_iter().filter_map(Result::err).max_by_key(Error::is_outcome_unknown)
        {
            return Err(stopped(*deleted, cause));
        }
        yield_once().await;
        Ok(())
    }
}

/// The error of a call that had already `deleted` so many keys.
fn stopped(deleted: u64, cause: Error) -> Error {
    match deleted {
        0 => cause,
        deleted => Error::PartlyDeleted { deleted, cause: Box::new(cause) },
    }
}
