//! Adding and dropping the hints in inner nodes. This is best effort: a hint that is missing or
//! dangles costs time, and whoever notices mends it.

use farleaf_common::probe::{Mark, Rule, follows, mark};
use futures_util::future::BoxFuture;

use super::Index;
use super::load::{Node, Seen};
use crate::cluster::blocks::Block;
use crate::cluster::op::{Attempt, Fault, Op, retry};
use crate::format::inner::{Draft, Hint, Inner};
use crate::format::keys::Seek;
use crate::format::node::NodeRef;
use crate::lock::{Guard, Then};
use crate::{Bytes, Result};

/// A new right node that its parent does not know of yet.
pub(super) struct Unhinted {
    pub separator: Bytes,
    pub child: NodeRef,
}

impl Node {
    /// This inner node, with other hints.
    pub(super) fn draft<'a>(&'a self, hints: &'a [Hint<'a>]) -> Draft<'a> {
        let (low, high) = (&*self.range.low, self.range.high.as_deref());
        Draft { level: self.level, low, high, link: self.link(), hints }
    }

    pub(super) fn hints(&self) -> Vec<Hint<'_>> {
        let mut hints = Vec::with_capacity(256);
        hints.extend(self.inner().hints());
        hints
    }
}

/// Notes best-effort work that was given up.
pub(crate) fn shrug<T>(result: Result<T>) -> Option<T> {
    result.inspect_err(|error| tracing::debug!(%error, "left a repair for later")).ok()
}

impl Index {
    /// Tells the parent of `child`, a node of `level`, about it, splitting upwards as need be.
    pub(super) fn add_hint<'a>(
        &'a self,
        op: &Op,
        level: u8,
        separator: Bytes,
        child: NodeRef,
    ) -> BoxFuture<'a, ()> {
        let mut op = op.best_effort();
        Box::pin(async move {
            let mut next =
                Some(Unhinted { separator, child }).filter(|_| self.cluster.tuning.repairs);
            for level in level..u8::MAX - 2 {
                let Some(new) = next else { return };
                let added =
                    retry!(&self.cluster, op, self.try_add_hint(&mut op, level, &new).await);
                next = shrug(added).flatten();
            }
        })
    }

    async fn try_add_hint(
        &self,
        op: &mut Op,
        level: u8,
        new: &Unhinted,
    ) -> Attempt<Option<Unhinted>> {
        let hint = Hint { separator: &new.separator, child: new.child };
        if !self.is_below_root(level) {
            return self.grow(op, level, hint).await.map(|()| None);
        }
        let (mut guard, parent) =
            self.lock_covering(op, Seek::At(hint.separator), level + 1).await?;
        if let Some((image, position)) = parent.inner().with_hint(&self.shape, hint) {
            let slot = guard.log_slot(op).await?;
            guard.rewrite(slot, parent.at.addr, &mut [], &image, Then::Unlock).await?;
            self.cache.add_hint(parent.at, parent.inner().version(), Inner(&image), position, hint);
            return Ok(None);
        }
        let mut hints = parent.hints();
        match hints.binary_search_by_key(&hint.separator, |hint| hint.separator) {
            Ok(position) if hints[position] == hint => {
                guard.unlock().await;
                self.cache.install(parent.at, parent.inner(), false);
                return Ok(None);
            }
            Ok(position) => hints[position] = hint,
            Err(position) => hints.insert(position, hint),
        }
        let whole = parent.draft(&hints);
        if whole.fits(&self.shape) {
            return self.rewrite_inner(op, guard, parent.at, &whole, &mut []).await.map(|()| None);
        }

        let (left, right) = hints.split_at(whole.middle());
        let separator = right[0].separator;
        let mut block = self.new_node_block(parent.level)?;
        let child = block.node();
        block.image = Draft { low: separator, hints: right, ..whole }.build(&self.shape, child);
        let left = Draft { high: Some(separator), link: Some(child), hints: left, ..whole };
        self.rewrite_inner(op, guard, parent.at, &left, &mut [block]).await?;
        mark(Mark::InnerSplit);
        self.cluster.tallies.mine().splits.add(1);
        Ok(Some(Unhinted { separator: separator.into(), child }))
    }

    /// Puts a new root above the root of `level`, which has the right neighbour that `hint` names.
    async fn grow(&self, op: &mut Op, level: u8, hint: Hint<'_>) -> Attempt<()> {
        let (mut guard, Seen::Live(anchor)) = self.load_locked(op, self.anchor_target()).await?
        else {
            return Err(self.mark_dropped().into());
        };
        if anchor.level != level + 1 {
            mark(Mark::RootGrownByAnother);
            guard.unlock().await;
            return Err(Fault::Again);
        }
        let mut hints = anchor.hints();
        hints.push(hint);
        let mut root = self.new_node_block(anchor.level)?;
        root.image = anchor.draft(&hints).build(&self.shape, root.node());
        let hints = [Hint { separator: &[], child: root.node() }];
        let taller = Draft { level: anchor.level + 1, ..anchor.draft(&hints) };
        self.rewrite_inner(op, guard, anchor.at, &taller, &mut [root]).await?;
        self.height.fetch_max(taller.level, std::sync::atomic::Ordering::Relaxed);
        mark(Mark::RootGrown);
        Ok(())
    }

    /// Removes the hint for `child`, a dead node of `level`.
    pub(super) fn drop_hint<'a>(
        &'a self,
        op: &Op,
        level: u8,
        separator: &'a [u8],
        child: NodeRef,
    ) -> BoxFuture<'a, ()> {
        let mut op = op.best_effort();
        Box::pin(async move {
            if self.cluster.tuning.repairs && self.is_below_root(level) {
                let hint = Hint { separator, child };
                shrug(retry!(&self.cluster, op, self.try_drop_hint(&mut op, level, hint).await));
            }
        })
    }

    async fn try_drop_hint(&self, op: &mut Op, level: u8, dead: Hint<'_>) -> Attempt<()> {
        let (mut guard, parent) =
            self.lock_covering(op, Seek::At(dead.separator), level + 1).await?;
        let mut hints = parent.hints();
        // A later split may have put a live node at the same separator, even at the same address.
        let is_dead = |hint: &Hint<'_>| {
            *hint == dead
                || hint.separator == dead.separator && !follows(Rule::DropOnlyMatchingHint)
        };
        let Some(position) = hints.iter().position(is_dead) else {
            guard.unlock().await;
            return Ok(());
        };
        hints.remove(position);
        self.rewrite_inner(op, guard, parent.at, &parent.draft(&hints), &mut []).await
    }

    async fn rewrite_inner(
        &self,
        op: &mut Op,
        mut guard: Guard<'_>,
        at: NodeRef,
        draft: &Draft<'_>,
        blocks: &mut [Block],
    ) -> Attempt<()> {
        let image = draft.build(&self.shape, at);
        guard.write_ahead(blocks).await?;
        let slot = guard.log_slot(op).await?;
        guard.rewrite(slot, at.addr, blocks, &image, Then::Unlock).await?;
        self.cache.install(at, Inner(&image), at == self.anchor);
        Ok(())
    }
}
