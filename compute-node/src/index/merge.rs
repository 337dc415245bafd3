//! Merging a node R into its left neighbour L, and finishing a merge that another client began.
//!
//! Holding both locks, the merger freezes R, commits L with R's contents, and buries R. The second
//! step is the merge. Whoever meets a frozen R tells from L's link whether it happened.

use farleaf_common::probe::{Mark, Rule, follows, mark};

use super::Index;
use super::read::{Node, Seen, Target};
use crate::cluster::close::Busy;
use crate::cluster::op::{Attempt, Effort, Fault, Op};
use crate::cluster::port::Queued;
use crate::format::entry::Entry;
use crate::format::inner::{Draft, Inner};
use crate::format::keys::{KeyRange, Seek};
use crate::format::lay_out::{self, Frame};
use crate::format::node::{self, DEAD, STATE_AT};
use crate::lock::{Guard, Then};

type Locked<'a> = (Guard<Queued<'a>>, Seen);

impl Index {
    /// The left node with the right one's contents, if they are neighbours and worth merging: if
    /// the result is at most three quarters full, or one of them holds next to nothing.
    pub(super) fn merged_image(&self, left: &Node, right: &Node) -> Option<Vec<u8>> {
        if left.link() != Some(right.at) {
            return None;
        }
        let range = KeyRange { low: left.range.low.clone(), high: right.range.high.clone() };
        if left.level > 0 {
            let (mut hints, more) = (left.hints(), right.hints());
            let quarters = if hints.len().min(more.len()) <= 1 { 4 } else { 3 };
            hints.extend(more);
            let draft =
                Draft { high: range.high.as_deref(), link: right.link(), ..left.draft(&hints) };
            return draft.fits_in(&self.shape, quarters).then(|| draft.build(&self.shape, left.at));
        }
        let (a, b) = (self.leaf_of(left), self.leaf_of(right));
        let keys = (a.whole_keys(&left.range.low), b.whole_keys(&right.range.low));
        // A split may have left a damaged record in both.
        let is_own = |entry: &Entry<'_>| match *entry {
            Entry::Record(record) => a.places_of(record).next().is_none(),
            _ => true,
        };
        let more = b.entries(&keys.1).map(|(_, entry)| entry).filter(is_own);
        let mut entries: Vec<_> = a.entries(&keys.0).map(|(_, entry)| entry).chain(more).collect();
        let frame = Frame {
            node: left.at,
            range: &range,
            stamp: a.stamp().wrapping_add(1),
            link: right.link(),
            low: a.low(),
            high: b.high(),
        };
        // A wider range has a shorter prefix, so only laying the entries out tells their size.
        let mut image = lay_out::build(a.shape, &frame, &entries);
        while image.is_none()
            && !follows(Rule::MergeOnlyIfEntriesFit)
            && a.load() + b.load() <= 0.75
        {
            entries.pop();
            image = lay_out::build(a.shape, &frame, &entries);
        }
        image.filter(|image| {
            a.len().min(b.len()) == 0
                || self.leaf(left.at.addr, image).load() <= 0.75
                || !follows(Rule::MergeOnlyIfEntriesFit)
        })
    }

    /// Merges two nodes, if under their locks that is still worth doing.
    pub(super) async fn merge(
        &self,
        op: &Op,
        parent: &Node,
        left: &Node,
        right: &Node,
    ) -> Attempt<bool> {
        let [left, right] =
            [left, right].map(|node| Target::likely(node.at, node.level, &node.range));
        let ((mut left_guard, left), (mut right_guard, right)) =
            self.lock_pair(op, (left, right)).await?;
        let image = match (&left, &right) {
            (Seen::Live(left), Seen::Live(right)) => self.merged_image(left, right),
            _ => None,
        };
        let (Some(image), Seen::Live(left), Seen::Live(mut right)) = (image, left, right) else {
            right_guard.unlock().await;
            left_guard.unlock().await;
            return Ok(false);
        };

        if follows(Rule::FreezeBeforeMerge) {
            self.toggle_frozen(op, &mut right_guard, &mut right, Then::Keep).await?;
        }
        left_guard.rewrite(op, &mut [], &image, Then::Keep).await??;
        mark(if left.level == 0 { Mark::LeafMerged } else { Mark::InnerMerged });
        self.cluster.tallies.mine().merges.add(1);
        // The tasks that are queued for the right node then find its keys with no search.
        let hints: Vec<_> = parent.inner().hints().filter(|hint| hint.child != right.at).collect();
        self.cache.install(
            parent.at,
            Inner(&parent.draft(&hints).build(&self.shape, parent.at)),
            false,
        );
        self.bury(op, left_guard, right_guard, &right).await?;
        if left.level > 0 {
            self.cache.install(left.at, Inner(&image), false);
        }
        Ok(true)
    }

    /// Locks two neighbours. A busy node's lock is seldom free when it is tried for, but its turn comes.
    pub(super) async fn lock_pair(
        &self,
        op: &Op,
        (left, right): (Target<'_>, Target<'_>),
    ) -> Attempt<(Locked<'_>, Locked<'_>)> {
        match self.lock_both(op, left, right).await? {
            Some(locked) => Ok(locked),
            None => self.lock_both(op, right, left).await?.map(|(a, b)| (b, a)).ok_or(Fault::Again),
        }
    }

    /// Waits for one node's lock and tries for another's. Holds both or neither.
    async fn lock_both(
        &self,
        op: &Op,
        first: Target<'_>,
        second: Target<'_>,
    ) -> Attempt<Option<(Locked<'_>, Locked<'_>)>> {
        let (mut guard, seen) = self.read_locked(op, first).await?;
        if let Some(second) = self.read_second(op, &guard, second).await? {
            return Ok(Some(((guard, seen), second)));
        }
        guard.unlock().await;
        Ok(None)
    }

    /// Takes the right node's lock as well. If it is held, lets go of the left one, waits until
    /// the right one is free, and fails so that the caller starts again.
    async fn lock_right<'a>(
        &self,
        op: &Op,
        left: &mut Guard<Queued<'a>>,
        right: &Node,
    ) -> Attempt<Locked<'a>> {
        let target = Target::likely(right.at, right.level, &right.range);
        if let Some(locked) = self.read_second(op, left, target).await? {
            return Ok(locked);
        }
        left.unlock().await;
        Guard::lock(self.port(), op, right.at.addr, &mut [0; 8]).await?.unlock().await;
        Err(Fault::Again)
    }

    /// Thaws or buries a frozen node, unless its merger or another helper gets there first.
    /// Returns the fault with which the search that met it starts again.
    pub(super) async fn resolve(&self, op: &Op, frozen: Node) -> Fault {
        mark(Mark::FrozenSeen);
        if !follows(Rule::ResolveFrozenFirst) {
            return Fault::Again;
        }
        self.thaw_or_bury(op, frozen).await.err().unwrap_or(Fault::Again)
    }

    async fn thaw_or_bury(&self, op: &Op, frozen: Node) -> Attempt<()> {
        let _busy = Busy::unless_closing(&*self.cluster)?;
        let (mut guard, seen) = self.read_locked(op, Target::new(frozen.at, frozen.level)).await?;
        guard.unlock().await;
        if !matches!(seen, Seen::Frozen(_)) {
            return Ok(());
        }
        let before = Seek::Before(&frozen.range.low);
        let (mut left_guard, left) = self.lock_covering(op, before, frozen.level).await?;
        if !follows(Rule::ResolveUnderBothLocks) {
            left_guard.unlock().await;
        }
        let (mut right_guard, right) = self.lock_right(op, &mut left_guard, &frozen).await?;
        let unmerged = if follows(Rule::ThawOnlyIfLinked) {
            left.link() == Some(frozen.at)
        } else {
            left.range.high.as_ref() == Some(&frozen.range.low)
        };
        match right {
            Seen::Frozen(mut right) if unmerged => {
                mark(Mark::Thawed);
                self.toggle_frozen(op, &mut right_guard, &mut right, Then::Unlock).await?;
            }
            Seen::Frozen(right) => {
                mark(Mark::BuriedByHelper);
                return self.bury(op, left_guard, right_guard, &right).await;
            }
            _ => right_guard.unlock().await,
        }
        left_guard.unlock().await;
        Ok(())
    }

    pub(super) async fn toggle_frozen(
        &self,
        op: &Op,
        guard: &mut Guard<Queued<'_>>,
        node: &mut Node,
        then: Then,
    ) -> Attempt<()> {
        let changed = node::toggle_frozen(self.shape_at(node.at.addr), node.level, &mut *node.page);
        Ok(guard.rewrite(op, &mut [], &node.page[..changed], then).await??)
    }

    /// Marks a merged, frozen node dead, unlocks both, drops its hint and frees it. If the mark is
    /// not acknowledged, another client may bury the node, so this one frees nothing.
    async fn bury(
        &self,
        op: &Op,
        mut left: Guard<Queued<'_>>,
        mut right: Guard<Queued<'_>>,
        node: &Node,
    ) -> Attempt<()> {
        if !follows(Rule::OnlyBurierFrees) {
            self.free_dead(node);
        }
        right
            .commit(&mut [], Then::Unlock, |right, writes| {
                writes.push(right.offset(STATE_AT), &DEAD)
            })
            .await?;
        left.unlock().await;
        self.drop_hint(op.aside(Effort::Best), node.level, &node.range.low, node.at).await;
        self.free_dead(node);
        Ok(())
    }

    /// Frees a dead node's block and its low fence. Its entries are not its own any more.
    pub(super) fn free_dead(&self, node: &Node) {
        self.cluster.free_node(node.at, self.node_bytes(node.at.addr, node.level));
        if node.level == 0
            && let Some(fence) = self.leaf_of(node).low().record()
        {
            self.cluster.free_record(fence);
        }
    }
}
