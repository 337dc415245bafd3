//! Writing to a leaf that names a damaged record.
//!
//! The reference still gives the key's length and fingerprint, so the key can be overwritten or
//! deleted. If the key itself cannot be recovered, a split cannot tell which side it is on, and
//! names the record on both: a get of that key must go on failing, and not say that it is absent.

use super::{Index, shrug};
use crate::cluster::op::{Attempt, Op, retry};
use crate::cluster::port::Port;
use crate::format::edit::Editor;
use crate::format::keys::{KeyRange, Seek};
use crate::format::record::{Part, RecordRef};
use crate::lock::{Guard, Then};
use crate::{Bytes, Error};

impl Index {
    /// Fails because a record fails its checks while its leaf is locked, when nobody can free it.
    pub(super) async fn damaged<T>(&self, guard: &Guard<impl Port>) -> Attempt<T> {
        guard.confirm().await?;
        self.check_unswept()?;
        let reason = "a record fails its checksum; `check` names its key, which can be overwritten or deleted";
        Err(Error::corrupt(reason).into())
    }

    /// Whether a write of `key`, which needs `part` of the old entry, replaces a damaged record
    /// that has the key's length and fingerprint.
    pub(super) async fn may_replace(
        &self,
        guard: &Guard<impl Port>,
        record: RecordRef,
        key: &[u8],
        part: Part,
    ) -> Attempt<bool> {
        if !record.has_key {
            return self.damaged(guard).await;
        }
        let fetched = self.fetch_keys(guard, vec![record]).await?;
        match fetched.key(0) {
            Some(other) if other != key => Ok(false),
            _ if part == Part::Whole => self.damaged(guard).await,
            _ => guard.confirm().await.map(|()| true),
        }
    }

    /// Removes a damaged record, which held `key`, from the leaves that splits have copied it to.
    pub(super) async fn forget(&self, record: RecordRef, key: Bytes) {
        for backward in [false, true] {
            let (mut edge, mut is_first) = (Some(key.clone()), true);
            while let Some(from) = edge.filter(|edge| is_first || !edge.is_empty()) {
                let seek =
                    if backward && !is_first { Seek::Before(&from) } else { Seek::At(&from) };
                let mut op = Op::new(&self.cluster);
                let removed = retry!(&self.cluster, op, self.forget_at(&op, record, seek).await);
                let Some((range, _)) =
                    shrug(removed).filter(|(_, was_named)| *was_named || is_first)
                else {
                    break;
                };
                (edge, is_first) = (if backward { Some(range.low) } else { range.high }, false);
            }
        }
    }

    async fn forget_at(
        &self,
        op: &Op,
        record: RecordRef,
        seek: Seek<'_>,
    ) -> Attempt<(KeyRange, bool)> {
        let (mut guard, mut node) = self.lock_covering(op, seek, 0).await?;
        let (shape, seal) = (self.shape_at(node.at.addr), self.route_to(&node).seal);
        let places: Vec<_> = self.leaf_of(&node).places_of(record).collect();
        guard
            .commit(&mut [], Then::Unlock, |guard, writes| {
                let mut editor = Editor {
                    shape,
                    seal,
                    image: &mut *node.page,
                    writes: (writes, guard.offset(0)),
                };
                places
                    .iter()
                    .for_each(|&place| editor.remove(place, record.fingerprint, &node.range.low));
            })
            .await?;
        Ok((node.range, !places.is_empty()))
    }
}
