//! Adding and dropping the hints in inner nodes. This is best effort: a hint that is missing or
//! dangles costs time, and whoever notices mends it.

use farleaf_common::probe::{Mark, Rule, follows, mark};
use farleaf_fabric::log;
use futures_util::future::{BoxFuture, join_all};

use super::read::{Node, Seen};
use super::{Index, SIDE_BY_SIDE};
use crate::cluster::blocks::Block;
use crate::cluster::op::{Attempt, Fault, Op, retry};
use crate::cluster::port::Queued;
use crate::format::inner::{Draft, Hint, Inner};
use crate::format::keys::Seek;
use crate::format::node::NodeRef;
use crate::lock::{Guard, Then};
use crate::{Bytes, Result};

/// A new right node that its parent does not know of yet.
pub(crate) struct Unhinted {
    pub separator: Bytes,
    pub child: NodeRef,
}

impl Unhinted {
    fn hint(&self) -> Hint<'_> {
        Hint { separator: &self.separator, child: self.child }
    }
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
    result.inspect_err(|error| log!(debug, %error, "left a repair for later")).ok()
}

impl Index {
    /// Tells the parents of `new` nodes of `level`, which are in key order, about them, splitting
    /// upwards as need be.
    pub(super) fn add_hints<'a>(
        &'a self,
        op: &'a Op,
        level: u8,
        mut new: Vec<Unhinted>,
    ) -> BoxFuture<'a, ()> {
        Box::pin(async move {
            for level in level..u8::MAX - 2 {
                if new.is_empty() || !self.cluster.tuning.repairs {
                    return;
                }
                let parent = |new: &Unhinted| self.cache.lead(Seek::At(&new.separator), level + 1);
                let (runs, mut above): (Vec<_>, _) =
                    (new.chunk_by(|a, b| parent(a) == parent(b)).collect(), Vec::new());
                for runs in runs.chunks(SIDE_BY_SIDE) {
                    let adding: Vec<_> = runs
                        .iter()
                        .map(|run| self.add_run(op.aside(op.effort), level, run))
                        .collect();
                    above.extend(join_all(adding).await.into_iter().flatten());
                }
                new = above;
            }
        })
    }

    /// Adds hints to one parent after another, and returns the parents' new neighbours.
    async fn add_run(&self, mut op: Op, level: u8, mut new: &[Unhinted]) -> Vec<Unhinted> {
        let mut above = Vec::new();
        while !new.is_empty() {
            let added =
                retry!(&self.cluster, op, self.try_add_hints(&op, level, new, &mut above).await);
            new = &new[shrug(added).unwrap_or(new.len())..];
        }
        above
    }

    /// Adds those that belong to the first one's parent, and says how many that is.
    async fn try_add_hints(
        &self,
        op: &Op,
        level: u8,
        new: &[Unhinted],
        above: &mut Vec<Unhinted>,
    ) -> Attempt<usize> {
        let first = new[0].hint();
        if !self.is_below_root(level) {
            return self.grow(op, level, first).await.map(|()| 1);
        }
        let (mut guard, parent) =
            self.lock_covering(op, Seek::At(first.separator), level + 1).await?;
        let new =
            &new[..new.partition_point(|new| parent.range.contains(Seek::At(&new.separator)))];
        if let [_] = new
            && let Some((image, position)) = parent.inner().with_hint(&self.shape, first)
        {
            guard.rewrite(op, &mut [], &image, Then::Unlock).await??;
            self.cache.add_hint(
                parent.at,
                parent.inner().version(),
                Inner(&image),
                position,
                first,
            );
            return Ok(1);
        }
        let mut hints = parent.hints();
        for hint in new.iter().map(Unhinted::hint) {
            match hints.binary_search_by_key(&hint.separator, |hint| hint.separator) {
                Ok(position) => hints[position] = hint,
                Err(position) => hints.insert(position, hint),
            }
        }
        if hints.iter().copied().eq(parent.inner().hints()) {
            guard.unlock().await;
            self.cache.install(parent.at, parent.inner(), false);
            return Ok(new.len());
        }
        let pieces = parent.draft(&hints).divide(&self.shape);
        above.extend(self.split_inner(op, guard, &parent, pieces).await?);
        Ok(new.len())
    }

    /// Makes a locked inner node the first of `pieces`, and new nodes of the rest.
    pub(super) async fn split_inner(
        &self,
        op: &Op,
        guard: Guard<Queued<'_>>,
        node: &Node,
        mut pieces: Vec<Draft<'_>>,
    ) -> Attempt<Vec<Unhinted>> {
        // From the right, since each node names the next.
        let (mut link, mut blocks, mut made) = (node.link(), Vec::new(), Vec::new());
        for piece in pieces.split_off(1).into_iter().rev() {
            let mut block = self.new_inner_block()?;
            let child = block.node();
            block.image = Draft { link: link.replace(child), ..piece }.build(&self.shape, child);
            blocks.push(block);
            made.insert(0, Unhinted { separator: piece.low.into(), child });
            mark(Mark::InnerSplit);
        }
        self.rewrite_inner(op, guard, node.at, &Draft { link, ..pieces[0] }, &mut blocks).await?;
        self.cluster.tallies.mine().splits.add(made.len());
        Ok(made)
    }

    /// Puts a new root above the root of `level`, which has the right neighbour that `hint` names.
    async fn grow(&self, op: &Op, level: u8, hint: Hint<'_>) -> Attempt<()> {
        let (mut guard, Seen::Live(anchor)) = self.read_locked(op, self.anchor_target()).await?
        else {
            return Err(self.mark_dropped().into());
        };
        if anchor.level != level + 1 && follows(Rule::RootOnlyGrows) {
            mark(Mark::RootGrownByAnother);
            guard.unlock().await;
            return Err(Fault::Again);
        }
        let mut hints = anchor.hints();
        hints.push(hint);
        let mut root = self.first_inner_block()?;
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
        mut op: Op,
        level: u8,
        separator: &'a [u8],
        child: NodeRef,
    ) -> BoxFuture<'a, ()> {
        Box::pin(async move {
            if self.cluster.tuning.repairs && self.is_below_root(level) {
                let hint = Hint { separator, child };
                shrug(retry!(&self.cluster, op, self.try_drop_hint(&op, level, hint).await));
            }
        })
    }

    async fn try_drop_hint(&self, op: &Op, level: u8, dead: Hint<'_>) -> Attempt<()> {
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
        op: &Op,
        mut guard: Guard<Queued<'_>>,
        at: NodeRef,
        draft: &Draft<'_>,
        blocks: &mut [Block],
    ) -> Attempt<()> {
        let image = draft.build(&self.shape, at);
        guard.rewrite(op, blocks, &image, Then::Unlock).await??;
        self.cache.install(at, Inner(&image), at == self.anchor);
        Ok(())
    }
}
