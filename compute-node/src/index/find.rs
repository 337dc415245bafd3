//! Finding the live node that covers a key, whatever the cache and the hints say.

use std::sync::atomic::Ordering::SeqCst;

use farleaf_common::probe::{Mark, Rule, follows, mark};
use futures_util::future::BoxFuture;

use super::Index;
use super::hints::Unhinted;
use super::read::{Node, Seen, Target};
use crate::cluster::close::Busy;
use crate::cluster::op::{Attempt, Effort, Fault, Op};
use crate::cluster::port::Queued;
use crate::format::keys::{KeyRange, Seek};
use crate::format::node::{NodeRef, Route};
use crate::lock::Guard;
use crate::{Bytes, Error};

impl Index {
    /// The live node of `level` that covers `seek`. It mends the cache and the hints on its way.
    pub(super) fn find<'a>(
        &'a self,
        op: &'a Op,
        seek: Seek<'a>,
        level: u8,
    ) -> BoxFuture<'a, Attempt<Node>> {
        Box::pin(async move {
            self.check_not_dropped()?;
            if let Some((at, range)) = self.cache.lead(seek, level) {
                match self.read(op, Target::cached(at, level, &range)).await? {
                    Seen::Live(node) if node.range == range => return Ok(self.remember(node)),
                    _ => mark(Mark::StaleCache),
                }
            }
            let (node, expected_high) = self.land(op, seek, level).await?;
            let node = self.walk_right(op, node, expected_high, seek).await?;
            Ok(self.remember(node))
        })
    }

    pub(super) fn check_not_dropped(&self) -> Attempt<()> {
        if self.is_dropped.load(SeqCst) { Err(self.mark_dropped().into()) } else { Ok(()) }
    }

    /// A route for a writer that has had none, or a `stale` one, for the `misses`th time. Taking the
    /// lock checks it, so as a rule the leaf itself is not read here.
    pub(super) async fn reroute(
        &self,
        op: &Op,
        key: &[u8],
        stale: Option<Route>,
        misses: u32,
    ) -> Attempt<Route> {
        let (seek, is_new) = (Seek::At(key), |route: &Route| Some(*route) != stale);
        if misses % 2 == 1 {
            if let Some(route) = self.cache.route(key).filter(is_new) {
                return Ok(route);
            }
            let hint = self.find_parent(op, seek, 0).await?.inner().hint_for(seek);
            if let Some(route) =
                hint.map(|(at, range)| Route::to(&self.shape, at, &range)).filter(is_new)
            {
                return Ok(route);
            }
        }
        Ok(self.route_to(&self.find(op, seek, 0).await?))
    }

    /// A live node at or to the left of `seek`, and where the hints resume on the right of `seek`.
    async fn land(&self, op: &Op, seek: Seek<'_>, level: u8) -> Attempt<(Node, Option<Bytes>)> {
        let (mut below, mut resumes): (Option<Bytes>, _) = (None, None);
        loop {
            let bound = below.as_deref().map_or(seek, Seek::Before);
            let parent = self.find_parent(op, bound, level).await?;
            let resumes = resumes.get_or_insert_with(|| parent.inner().next_separator(seek));
            let Some((at, range)) = parent.inner().hint_for(bound) else {
                mark(Mark::HintInPreviousParent);
                if parent.range.low.is_empty() {
                    let reason = "the leftmost node of a level has lost its first hint";
                    return Err(Error::corrupt(reason).into());
                }
                below = Some(parent.range.low);
                continue;
            };
            match self.read(op, Target::likely(at, level, &range)).await? {
                Seen::Live(node) if node.range.low == range.low => {
                    if let Some(seam) = range.high.filter(|it| node.range.contains(Seek::At(it))) {
                        Box::pin(self.mend_overreach(op, &parent, &node, &seam)).await;
                    }
                    return Ok((node, resumes.take()));
                }
                Seen::Live(node) => return Err(misplaced(&node).into()),
                Seen::Frozen(node) => return Err(self.resolve(op, node).await),
                // The leftmost node of a level dies only with its tree.
                Seen::Gone if range.low.is_empty() => return Err(self.mark_dropped().into()),
                Seen::Gone if !follows(Rule::HintsMayDangle) => return Err(Fault::Again),
                Seen::Gone => {
                    mark(Mark::DanglingHint);
                    if let Ok(_busy) = Busy::unless_closing(&*self.cluster) {
                        self.drop_hint(op.aside(Effort::Repair), level, &range.low, at).await;
                    }
                    below = Some(range.low);
                }
            }
        }
    }

    async fn walk_right(
        &self,
        op: &Op,
        mut node: Node,
        expected_high: Option<Bytes>,
        seek: Seek<'_>,
    ) -> Attempt<Node> {
        let mut unhinted = Vec::new();
        while let (Some(high), Some(link)) = (&node.range.high, node.link()) {
            if expected_high.as_ref().is_none_or(|expected| high < expected) {
                unhinted.push(Unhinted { separator: high.clone(), child: link });
            }
            if !seek.reaches(high) {
                break;
            }
            mark(Mark::LinkFollowed);
            let likely = KeyRange { low: high.clone(), high: expected_high.clone() };
            node = match self.read(op, Target::likely(link, node.level, &likely)).await? {
                Seen::Live(next) if next.range.low == *high && !next.range.is_empty() => next,
                Seen::Live(next) => return Err(misplaced(&next).into()),
                Seen::Frozen(next) => return Err(self.resolve(op, next).await),
                Seen::Gone => return Err(Fault::Again),
            };
        }
        if !unhinted.is_empty()
            && let Ok(_busy) = Busy::unless_closing(&*self.cluster)
        {
            mark(Mark::HintRepaired);
            self.add_hints(&op.aside(Effort::Repair), node.level, unhinted).await;
        }
        if node.range.contains(seek) { Ok(node) } else { Err(misplaced(&node).into()) }
    }

    /// The node above `level` that covers `seek`, which above the root is the anchor.
    pub(super) async fn find_parent(&self, op: &Op, seek: Seek<'_>, level: u8) -> Attempt<Node> {
        self.check_not_dropped()?;
        if !self.is_below_root(level) {
            let anchor = self.read_anchor(op).await?;
            if anchor.level <= level.saturating_add(1) {
                return Ok(anchor);
            }
        }
        self.find(op, seek, level + 1).await
    }

    pub(super) async fn read_anchor(&self, op: &Op) -> Attempt<Node> {
        match self.read(op, self.anchor_target()).await? {
            Seen::Live(anchor) => Ok(self.remember(anchor)),
            _ => Err(self.mark_dropped().into()),
        }
    }

    /// Locks the live node of `level` that covers `seek`.
    pub(super) async fn lock_covering(
        &self,
        op: &Op,
        seek: Seek<'_>,
        level: u8,
    ) -> Attempt<(Guard<Queued<'_>>, Node)> {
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
        op: &Op,
        at: NodeRef,
        level: u8,
        likely: &KeyRange,
        seek: Seek<'_>,
    ) -> Attempt<Option<(Guard<Queued<'_>>, Node)>> {
        match self.read_locked(op, Target::cached(at, level, likely)).await? {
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
