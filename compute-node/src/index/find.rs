//! Finding the live node that covers a key, whatever the cache and the hints say.

use std::sync::atomic::Ordering::SeqCst;

use farleaf_common::probe::{Mark, Rule, follows, mark};
use futures_util::future::BoxFuture;

use super::Index;
use super::load::{Node, Seen, Target};
use crate::cluster::op::{Attempt, Fault, Op};
use crate::format::keys::{KeyRange, Seek};
use crate::format::node::NodeRef;
use crate::lock::Guard;
use crate::{Bytes, Error};

impl Index {
    /// The live node of `level` that covers `seek`. It mends the cache and the hints on its way.
    pub(super) fn find<'a>(
        &'a self,
        op: &'a mut Op,
        seek: Seek<'a>,
        level: u8,
    ) -> BoxFuture<'a, Attempt<Node>> {
        Box::pin(async move {
            if self.is_dropped.load(SeqCst) {
                return Err(self.mark_dropped().into());
            }
            if let Some((at, range)) = self.cache.lead(seek, level) {
                match self.load(op, Target::likely(at, level, &range)).await? {
                    Seen::Live(node) if node.range == range => return Ok(self.remember(node)),
                    _ => mark(Mark::StaleCache),
                }
            }
            let (node, expected_high) = self.land(op, seek, level).await?;
            let node = self.walk_right(op, node, expected_high, seek).await?;
            Ok(self.remember(node))
        })
    }

    /// A live node at or to the left of `seek`, and where its parent expects its range to end.
    async fn land(&self, op: &mut Op, seek: Seek<'_>, level: u8) -> Attempt<(Node, Option<Bytes>)> {
        let mut below: Option<Bytes> = None;
        loop {
            let bound = below.as_deref().map_or(seek, Seek::Before);
            let parent = self.find_parent(op, bound, level).await?;
            let Some((at, range)) = parent.inner().hint_for(bound) else {
                mark(Mark::HintInPreviousParent);
                below = Some(Self::step_left(parent.range.low)?);
                continue;
            };
            match self.load(op, Target::likely(at, level, &range)).await? {
                Seen::Live(node) if node.range.low == range.low => return Ok((node, range.high)),
                Seen::Live(node) => return Err(misplaced(&node).into()),
                Seen::Frozen(node) => return self.resolve(op, node).await.and(Err(Fault::Again)),
                // The leftmost node of a level dies only with its tree.
                Seen::Gone if range.low.is_empty() => return Err(self.mark_dropped().into()),
                Seen::Gone if !follows(Rule::HintsMayDangle) => return Err(Fault::Again),
                Seen::Gone => {
                    mark(Mark::DanglingHint);
                    if let Some(_busy) = self.cluster.busy_unless_closing() {
                        self.drop_hint(op, level, &range.low, at).await;
                    }
                    below = Some(range.low);
                }
            }
        }
    }

    fn step_left(low: Bytes) -> Attempt<Bytes> {
        if low.is_empty() {
            return Err(
                Error::corrupt("the leftmost node of a level has lost its first hint").into()
            );
        }
        Ok(low)
    }

    async fn walk_right(
        &self,
        op: &mut Op,
        mut node: Node,
        expected_high: Option<Bytes>,
        seek: Seek<'_>,
    ) -> Attempt<Node> {
        while let (Some(high), Some(link)) = (&node.range.high, node.link()) {
            if expected_high.as_ref().is_none_or(|expected| high < expected)
                && let Some(_busy) = self.cluster.busy_unless_closing()
            {
                mark(Mark::HintRepaired);
                self.add_hint(op, node.level, high.clone(), link).await;
            }
            if !seek.reaches(high) {
                break;
            }
            mark(Mark::LinkFollowed);
            node = match self.load(op, Target::new(link, node.level)).await? {
                Seen::Live(next) if next.range.low == *high && !next.range.is_empty() => next,
                Seen::Live(next) => return Err(misplaced(&next).into()),
                Seen::Frozen(next) => return self.resolve(op, next).await.and(Err(Fault::Again)),
                Seen::Gone => return Err(Fault::Again),
            };
        }
        if node.range.contains(seek) { Ok(node) } else { Err(misplaced(&node).into()) }
    }

    /// The node above `level` that covers `seek`, which above the root is the anchor.
    pub(super) async fn find_parent(
        &self,
        op: &mut Op,
        seek: Seek<'_>,
        level: u8,
    ) -> Attempt<Node> {
        if !self.is_below_root(level) {
            let anchor = self.load_anchor(op).await?;
            if anchor.level <= level.saturating_add(1) {
                return Ok(anchor);
            }
        }
        self.find(op, seek, level + 1).await
    }

    pub(super) async fn load_anchor(&self, op: &mut Op) -> Attempt<Node> {
        match self.load(op, self.anchor_target()).await? {
            Seen::Live(anchor) => Ok(self.remember(anchor)),
            _ => Err(self.mark_dropped().into()),
        }
    }

    /// Locks the live node of `level` that covers `seek`.
    pub(super) async fn lock_covering(
        &self,
        op: &mut Op,
        seek: Seek<'_>,
        level: u8,
    ) -> Attempt<(Guard<'_>, Node)> {
        if let Some((at, range)) = self.cache.lead(seek, level)
            && let Some(locked) = self.lock_if_covers(op, at, level, &range, seek).await?
        {
            return Ok(locked);
        }
        let node = self.find(op, seek, level).await?;
        self.lock_if_covers(op, node.at, level, &node.range, seek).await?.ok_or(Fault::Again)
    }

    async fn lock_if_covers(
        &self,
        op: &mut Op,
        at: NodeRef,
        level: u8,
        likely: &KeyRange,
        seek: Seek<'_>,
    ) -> Attempt<Option<(Guard<'_>, Node)>> {
        match self.load_locked(op, Target::likely(at, level, likely)).await? {
            (guard, Seen::Live(node)) if node.range.contains(seek) => Ok(Some((guard, node))),
            (mut guard, _) => {
                guard.unlock().await;
                Ok(None)
            }
        }
    }

    fn remember(&self, node: Node) -> Node {
        if node.level > 0 {
            self.cache.install(node.at, node.inner(), node.at == self.anchor);
        }
        node
    }
}

fn misplaced(node: &Node) -> Error {
    Error::corrupt(format!(
        "the node at {:?} does not have the range that its place implies",
        node.at.addr
    ))
}
