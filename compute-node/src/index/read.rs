//! Reading a whole node, and finding out what state it is in.

use std::sync::atomic::Ordering::Relaxed;

use farleaf_common::probe::{Mark, Rule, follows, mark};

use super::Index;
use crate::cluster::op::{Attempt, Op};
use crate::cluster::port::{self, Port, Queued};
use crate::format::inner::Inner;
use crate::format::keys::KeyRange;
use crate::format::leaf::Fence;
use crate::format::node::{self, NodeRef, Route, State};
use crate::format::page::Page;
use crate::format::record::Part;
use crate::lock::Guard;
use crate::{Bytes, Error};

/// How many torn reads come before a read under the lock, so that a hot node starves nobody.
pub(super) const UNLOCKED_READS: u32 = 3;

/// Stands for the anchor's level, which is not known until it has been read.
const ANY_LEVEL: u8 = u8::MAX;

/// A whole read of a node.
#[derive(Clone)]
pub(super) struct Node {
    pub at: NodeRef,
    pub level: u8,
    /// Of a frozen leaf, only the low fence is known.
    pub range: KeyRange,
    pub page: Page,
}

impl Node {
    pub fn link(&self) -> Option<NodeRef> {
        node::link(&*self.page)
    }

    pub fn inner(&self) -> Inner<'_> {
        Inner(&*self.page)
    }
}

pub(super) enum Seen {
    Live(Node),
    Frozen(Node),
    Gone,
}

/// A node to read.
#[derive(Clone, Copy)]
pub(super) struct Target<'a> {
    pub at: NodeRef,
    pub level: u8,
    /// The range that it probably has. If so, long fences need not be fetched.
    pub likely: Option<&'a KeyRange>,
    /// Whether it counts as gone if it fails its checks. Its block may have been freed long ago,
    /// and hold other bytes that start with its incarnation.
    is_cached: bool,
}

impl<'a> Target<'a> {
    pub fn new(at: NodeRef, level: u8) -> Self {
        Self { at, level, likely: None, is_cached: false }
    }

    pub fn likely(at: NodeRef, level: u8, range: &'a KeyRange) -> Self {
        Self { at, level, likely: Some(range), is_cached: false }
    }

    /// For a caller that asks the node's parent if this is not the node that it wants.
    pub fn cached(at: NodeRef, level: u8, range: &'a KeyRange) -> Self {
        Self { is_cached: true, ..Self::likely(at, level, range) }
    }
}

impl Index {
    pub(super) fn route_to(&self, node: &Node) -> Route {
        Route::to(&self.shape, node.at, &node.range)
    }

    pub(super) fn anchor_target(&self) -> Target<'static> {
        Target::new(self.anchor, ANY_LEVEL)
    }

    pub(super) async fn read(&self, op: &Op, target: Target<'_>) -> Attempt<Seen> {
        for _ in 0..UNLOCKED_READS {
            let read = async {
                let (mut page, bytes) =
                    (Page::new(), self.node_bytes(target.at.addr, target.level));
                port::read(self.port(), target.at.addr, &mut page[..bytes]).await?;
                self.examine(self.port(), target, page).await
            };
            if let Some(seen) = op.while_wanted(&self.cluster, read).await?? {
                return Ok(seen);
            }
            mark(Mark::TornNode);
        }
        mark(Mark::ReadUnderLock);
        let (mut guard, seen) = self.read_locked(op, target).await?;
        guard.unlock().await;
        Ok(seen)
    }

    pub(super) async fn read_locked(
        &self,
        op: &Op,
        target: Target<'_>,
    ) -> Attempt<(Guard<Queued<'_>>, Seen)> {
        let mut page = Page::new();
        let image = &mut page[..self.node_bytes(target.at.addr, target.level)];
        let guard = Guard::lock(self.port(), op, target.at.addr, image).await?;
        let seen = self.examine_locked(&guard, target, page).await?;
        Ok((guard, seen))
    }

    /// Tries for the lock of a second node. If that fails, nothing is waited for.
    pub(super) async fn read_second<'a>(
        &self,
        op: &Op,
        first: &Guard<Queued<'a>>,
        target: Target<'_>,
    ) -> Attempt<Option<(Guard<Queued<'a>>, Seen)>> {
        let mut page = Page::new();
        let image = &mut page[..self.node_bytes(target.at.addr, target.level)];
        let Some(guard) = first.try_second(op, target.at.addr, image).await? else {
            return Ok(None);
        };
        let seen = self.examine_locked(&guard, target, page).await?;
        Ok(Some((guard, seen)))
    }

    pub(super) async fn examine_locked(
        &self,
        guard: &Guard<impl Port>,
        target: Target<'_>,
        page: Page,
    ) -> Attempt<Seen> {
        if let Some(seen) = self.examine(guard.port, target, page).await? {
            return Ok(seen);
        }
        // No lock guards a dead node's block, which may have been reused during the read. Then a
        // second read shows another incarnation.
        let mut page = Page::new();
        guard.read(0, &mut page[..self.node_bytes(target.at.addr, target.level)]).await?;
        let range = Box::pin(self.range_despite_damage(guard.port, target, &page)).await?;
        let target = Target { likely: range.as_ref(), ..target };
        if let Some(seen) = self.examine(guard.port, target, page).await? {
            return Ok(seen);
        } else if target.is_cached {
            return Ok(Seen::Gone);
        }
        let damage = format!("the node at {:?} fails its checksums", target.at.addr);
        guard.confirm().await.and(self.check_unswept()).and(Err(Error::corrupt(damage).into()))
    }

    /// What `page` shows of the target, or `None` if the read was torn.
    async fn examine(
        &self,
        port: impl Port,
        target: Target<'_>,
        page: Page,
    ) -> Attempt<Option<Seen>> {
        let Target { at, level, likely, .. } = target;
        let (leaf, inner) = (self.leaf(at.addr, &*page), Inner(&*page));
        let state = if level == 0 { leaf.state(at) } else { inner.state(&self.shape, at) };
        let seen = match state {
            State::Live => Seen::Live,
            State::Frozen => Seen::Frozen,
            State::Gone => return Ok(Some(Seen::Gone)),
            State::Torn => return Ok(None),
        };
        if level > 0 {
            if level == ANY_LEVEL {
                self.height.fetch_max(inner.level(), Relaxed);
            }
            let expected = inner.level() == level || level == ANY_LEVEL && inner.level() > 0;
            let (level, range) = (inner.level(), inner.range());
            return Ok(expected.then(|| seen(Node { at, level, range, page })));
        }

        // A link or a range counts only from a read in which the header and every bucket agree.
        let agrees = |range: &KeyRange| leaf.buckets_agree(Route::to(&self.shape, at, range).seal);
        if let Some(range) = likely.filter(|range| state == State::Live && agrees(range)) {
            return Ok(Some(seen(Node { at, level, range: range.clone(), page })));
        }
        let Some(Some(low)) = self.fence_key(port, leaf.low()).await? else { return Ok(None) };
        let mut range = KeyRange { low, high: None };
        if state == State::Live {
            let Some(high) = self.fence_key(port, leaf.high()).await? else { return Ok(None) };
            range.high = high;
            if !agrees(&range) && follows(Rule::LinkOnlyFromWholeRead) {
                return Ok(None);
            }
        }
        Ok(Some(seen(Node { at, level, range, page })))
    }

    /// The range of a live leaf, even if one of its long fences fails its checks. Each guess at
    /// such a fence is tried against the seal, which a wrong one cannot pass.
    async fn range_despite_damage(
        &self,
        port: impl Port,
        Target { at, level, likely, .. }: Target<'_>,
        page: &Page,
    ) -> Attempt<Option<KeyRange>> {
        let leaf = self.leaf(at.addr, &**page);
        if level > 0 || leaf.state(at) != State::Live {
            return Ok(None);
        }
        let mut ends = [
            Vec::from_iter(likely.map(|range| Some(range.low.clone()))),
            Vec::from_iter(likely.map(|range| range.high.clone())),
        ];
        for (guesses, fence) in ends.iter_mut().zip([leaf.low(), leaf.high()]) {
            guesses.push(match fence {
                Fence::Short(key) => Some(key),
                Fence::Infinite => None,
                Fence::Long(record) => {
                    let fetched = self.fetch(port, vec![(record, Part::Key)]).await?;
                    Some(fetched.likeliest_key(0))
                }
            });
        }
        let [lows, highs] = ends;
        let mut ranges = lows.iter().flatten().flat_map(|low| {
            highs.iter().map(|high| KeyRange { low: low.clone(), high: high.clone() })
        });
        let agrees = |range: &KeyRange| leaf.buckets_agree(Route::to(&self.shape, at, range).seal);
        Ok(ranges.find(agrees))
    }

    /// The key of a fence, or `None` if its record has been freed since the header was read.
    async fn fence_key(&self, port: impl Port, fence: Fence) -> Attempt<Option<Option<Bytes>>> {
        Ok(match fence {
            Fence::Short(key) => Some(Some(key)),
            Fence::Infinite => Some(None),
            Fence::Long(record) => {
                mark(Mark::LongFence);
                let fetched = Box::pin(self.fetch(port, vec![(record, Part::Key)])).await?;
                fetched.key(0).map(|key| Some(key.into()))
            }
        })
    }
}
