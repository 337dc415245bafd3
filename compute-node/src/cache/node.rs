//! An inner node as the cache holds it, laid out so that a lookup touches about four CPU lines.
//!
//! The separators' shared prefix is set aside, and the next four bytes of each are its *head*. A
//! search counts heads, sixteen at a time with vector compares: first the leading head of each
//! group, then the heads of one group. Whole separators are read only on a tie.

use std::mem::offset_of;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use farleaf_common::ids::FarAddr;

use crate::Bytes;
use crate::format::inner::{Hint, Inner};
use crate::format::kernels::{count_above, prefetch};
use crate::format::keys::{KeyRange, Seek, common_prefix, first_bytes};
use crate::format::node::{FenceHash, NodeRef, Route, Seal};
use crate::format::shape::Shape;
use crate::sync::AtomicBool;
use crate::sync::epoch::Atomic;

const GROUP: usize = 16;
/// The longest prefix that, with a head, fits in a [`Probe`]'s number.
const MAX_PACKED_PREFIX: usize = 12;

/// A key, with its first 16 bytes as a number that sorts as they do.
#[derive(Clone, Copy)]
pub(super) struct Probe<'a> {
    key: &'a [u8],
    packed: u128,
}

impl<'a> Probe<'a> {
    #[inline(always)]
    pub fn new(key: &'a [u8]) -> Self {
        Self { key, packed: first_bytes(key).swap_bytes() }
    }

    /// The four bytes from `skip` on, as a signed number because vector compares are signed.
    #[inline(always)]
    fn head(self, skip: usize) -> i32 {
        let from_skip = if skip <= MAX_PACKED_PREFIX {
            self.packed << (8 * skip)
        } else {
            first_bytes(self.key.get(skip..).unwrap_or_default()).swap_bytes()
        };
        (from_skip >> 96) as i32 ^ i32::MIN
    }
}

#[derive(Clone)]
#[repr(C, align(64))]
struct Group {
    heads: [i32; GROUP],
    routes: [Route; GROUP],
}

impl Group {
    const EMPTY: Self = Self {
        heads: [i32::MAX; GROUP],
        routes: [Route { addr: FarAddr::from_bits(0), seal: Seal(0) }; GROUP],
    };
}

/// What a node knows of a cached parent of leaves, to guess which of its groups a key will need and
/// fetch that while its header is still on its way. A wrong guess costs only time.
struct Aim {
    /// The address of its groups, and in the top byte how many children it has. Never dereferenced.
    groups: AtomicU64,
    /// The heads that its range spans.
    first: i32,
    width: u32,
}

#[repr(C, align(64))]
pub(super) struct Cached {
    /// The first head of each group.
    leaders: [i32; GROUP],
    /// The shared prefix, packed as in a probe, and its mask.
    prefix: u128,
    prefix_mask: u128,
    groups: Box<[Group]>,
    prefix_len: u16,
    len: u16,
    pub level: u8,
    has_high: bool,
    /// Whether it covers every key, so that its first and last child need no fence check.
    is_unbounded: bool,
    pub used_lately: AtomicBool,
    /// The children that are cached. Empty if they are leaves.
    pub below: Box<[Atomic<Cached>]>,
    /// The separators and then the high fence, end to end; and where each starts and the last ends.
    text: Box<[u8]>,
    starts: Box<[u16]>,
    pub node: NodeRef,
    aims: Box<[Aim]>,
    pub version: u64,
}

impl Cached {
    /// Returns `None` for a node with no hints.
    #[inline(never)]
    pub fn new(shape: &Shape, node: NodeRef, inner: Inner<'_>) -> Option<Self> {
        let range = inner.range();
        let mut hints = Vec::with_capacity(GROUP * GROUP);
        hints.extend(inner.hints().take(GROUP * GROUP));
        let (first, rest) = hints.split_first()?;
        let high = range.high.as_deref();
        let prefix = match rest {
            [] => &[][..],
            [second, ..] => {
                &second.separator[..common_prefix(second.separator, rest[rest.len() - 1].separator)]
            }
        };

        let mut groups: Box<[Group]> = vec![Group::EMPTY; hints.len().div_ceil(GROUP)].into();
        let text_bytes = hints.iter().map(|hint| hint.separator.len()).sum::<usize>();
        let mut text = Vec::with_capacity(text_bytes + high.map_or(0, <[u8]>::len));
        let mut starts = Vec::with_capacity(hints.len() + 2);
        let mut low = FenceHash::of(shape, Some(first.separator));
        for (index, hint) in hints.iter().enumerate() {
            let next =
                FenceHash::of(shape, hints.get(index + 1).map(|next| next.separator).or(high));
            let seal = Seal(hint.child.incarnation.0 ^ low.range_mask(next));
            let group = &mut groups[index / GROUP];
            group.routes[index % GROUP] = Route { addr: hint.child.addr, seal };
            group.heads[index % GROUP] = Probe::new(hint.separator).head(prefix.len());
            starts.push(text.len() as u16);
            text.extend_from_slice(hint.separator);
            low = next;
        }
        starts.push(text.len() as u16);
        text.extend_from_slice(high.unwrap_or_default());
        starts.push(text.len() as u16);
        groups[0].heads[0] = i32::MIN;

        let children = if inner.level() > 1 { hints.len() } else { 0 };
        let head =
            |fence: &[u8]| fence.starts_with(prefix).then(|| Probe::new(fence).head(prefix.len()));
        let aim = |index: usize| {
            let first = head(hints[index].separator).unwrap_or(i32::MIN);
            let end = hints.get(index + 1).map(|next| next.separator).or(high).and_then(head);
            Aim {
                groups: AtomicU64::new(0),
                first,
                width: end.unwrap_or(i32::MAX).abs_diff(first).max(1),
            }
        };
        Some(Self {
            aims: (0..if inner.level() == 2 { children } else { 0 }).map(aim).collect(),
            version: inner.version(),
            leaders: leaders(&groups),
            prefix: Probe::new(prefix).packed,
            prefix_mask: !u128::MAX.checked_shr(8 * prefix.len() as u32).unwrap_or(0),
            groups,
            prefix_len: prefix.len() as u16,
            len: hints.len() as u16,
            level: inner.level(),
            has_high: high.is_some(),
            is_unbounded: first.separator.is_empty() && high.is_none(),
            used_lately: AtomicBool::new(true),
            below: (0..children).map(|_| Atomic::null()).collect(),
            text: text.into(),
            starts: starts.into(),
            node,
        })
    }

    /// This parent of leaves with one more hint, which is far cheaper than laying it out afresh.
    /// Returns `None` if the hint changes the shared prefix.
    pub fn with_hint(
        &self,
        shape: &Shape,
        version: u64,
        position: usize,
        hint: Hint<'_>,
    ) -> Option<Self> {
        let (len, skip) = (self.len(), usize::from(self.prefix_len));
        let fits =
            self.level == 1 && len > 1 && (1..=len).contains(&position) && len < GROUP * GROUP - 1;
        if !fits || !hint.separator.starts_with(&self.separator(1)[..skip]) {
            return None;
        }
        let mut groups = Vec::with_capacity(len / GROUP + 1);
        groups.extend_from_slice(&self.groups);
        groups.resize(len / GROUP + 1, Group::EMPTY);
        let old = self.range(position - 1);
        let left = self.route(position - 1).node(shape, &old);
        let (separator, KeyRange { low, high }) = (Bytes::from(hint.separator), old);
        groups[(position - 1) / GROUP].routes[(position - 1) % GROUP] =
            Route::to(shape, left, &KeyRange { low, high: Some(separator.clone()) });
        let mut carried = (
            Probe::new(hint.separator).head(skip),
            Route::to(shape, hint.child, &KeyRange { low: separator, high }),
        );
        for (index, group) in groups.iter_mut().enumerate().skip(position / GROUP) {
            let at = position.saturating_sub(index * GROUP);
            let pushed_out = (group.heads[GROUP - 1], group.routes[GROUP - 1]);
            group.heads.copy_within(at..GROUP - 1, at + 1);
            group.routes.copy_within(at..GROUP - 1, at + 1);
            (group.heads[at], group.routes[at]) = std::mem::replace(&mut carried, pushed_out);
        }

        let (before, after) = self.text.split_at(self.starts[position].into());
        let moved = self.starts[position..].iter().map(|start| start + hint.separator.len() as u16);
        Some(Self {
            leaders: leaders(&groups),
            groups: groups.into(),
            len: self.len + 1,
            used_lately: AtomicBool::new(true),
            below: Box::default(),
            text: [before, hint.separator, after].concat().into(),
            starts: self.starts[..=position].iter().copied().chain(moved).collect(),
            aims: Box::default(),
            version,
            ..*self
        })
    }

    /// Notes where the groups of `child`, which is about to be child `index`, lie.
    pub fn aim_at(&self, index: usize, child: &Self) {
        if let Some(aim) = self.aims.get(index) {
            aim.groups
                .store(child.groups.as_ptr().addr() as u64 | (child.len() as u64) << 56, Relaxed);
        }
    }

    /// Starts to fetch the group of child `index` in which the key lies, if keys are evenly spread.
    #[inline(always)]
    pub fn prefetch_below(&self, index: usize, probe: Probe<'_>) {
        let Some(aim) = self.aims.get(index) else { return };
        let groups = aim.groups.load(Relaxed);
        let along = probe.head(self.prefix_len.into()).abs_diff(aim.first).min(aim.width - 1);
        let child = u64::from(along) * (groups >> 56) / u64::from(aim.width);
        let group = (groups << 8 >> 8) as usize + child as usize / GROUP * size_of::<Group>();
        let route = |index: usize| group + offset_of!(Group, routes) + index * size_of::<Route>();
        let index = child as usize % GROUP;
        for line in [group, route(index.saturating_sub(2)), route((index + 2).min(GROUP - 1))] {
            prefetch(line, 1);
        }
    }

    /// The heap bytes that it takes.
    pub fn bytes(&self) -> usize {
        let parts =
            size_of_val(&*self.groups) + size_of_val(&*self.below) + size_of_val(&*self.aims);
        size_of::<Self>() + parts + self.text.len() + size_of_val(&*self.starts)
    }

    #[inline(always)]
    pub fn len(&self) -> usize {
        self.len.into()
    }

    #[inline(always)]
    pub fn touch(&self) {
        if !self.used_lately.load(Relaxed) {
            self.used_lately.store(true, Relaxed);
        }
    }

    /// The separator of child `index`; one past the last child, the high fence.
    #[inline]
    pub fn separator(&self, index: usize) -> &[u8] {
        &self.text[self.starts[index].into()..self.starts[index + 1].into()]
    }

    /// Where the range of child `index` ends.
    #[inline]
    fn high(&self, index: usize) -> Option<&[u8]> {
        (index + 1 < self.len() || self.has_high).then(|| self.separator(index + 1))
    }

    #[inline]
    pub fn range(&self, index: usize) -> KeyRange {
        KeyRange { low: self.separator(index).into(), high: self.high(index).map(Into::into) }
    }

    #[inline(always)]
    pub fn route(&self, index: usize) -> Route {
        self.groups[index / GROUP].routes[index % GROUP]
    }

    /// The route to the leaf whose range holds the key, if this is its parent.
    #[inline(always)]
    pub fn route_for(&self, probe: Probe<'_>) -> Option<Route> {
        self.touch();
        self.search(probe).map(|index| self.route(index))
    }

    /// The child whose range holds the key, if there is one.
    #[inline(always)]
    pub fn search(&self, probe: Probe<'_>) -> Option<usize> {
        let last = self.len() - 1;
        let skip = usize::from(self.prefix_len);
        let index = if last == 0 {
            0
        } else if probe.packed & self.prefix_mask != self.prefix {
            if probe.packed < self.prefix { 0 } else { last }
        } else if skip > MAX_PACKED_PREFIX && !probe.key.starts_with(&self.separator(1)[..skip]) {
            return self.search_exactly(Seek::At(probe.key));
        } else {
            let head = probe.head(skip);
            let at = (GROUP - 1 - count_above(&self.leaders, head)).min(last / GROUP);
            let group = &self.groups[at];
            let index = (at * GROUP + GROUP - 1 - count_above(&group.heads, head)).min(last);
            if group.heads[index % GROUP] == head {
                return self.search_exactly(Seek::At(probe.key));
            }
            index
        };
        let at_edge = !self.is_unbounded && (index == 0 || index == last);
        if at_edge { self.if_inside(Seek::At(probe.key), index) } else { Some(index) }
    }

    /// As [`search`](Self::search), by whole separators.
    #[inline(never)]
    pub fn search_exactly(&self, seek: Seek<'_>) -> Option<usize> {
        let (mut low, mut high) = (0, self.len());
        while high - low > 1 {
            let middle = (low + high) / 2;
            *(if seek.reaches(self.separator(middle)) { &mut low } else { &mut high }) = middle;
        }
        self.if_inside(seek, low)
    }

    #[inline(never)]
    fn if_inside(&self, seek: Seek<'_>, index: usize) -> Option<usize> {
        let past = self.high(index).is_some_and(|high| seek.reaches(high));
        (seek.reaches(self.separator(index)) && !past).then_some(index)
    }
}

fn leaders(groups: &[Group]) -> [i32; GROUP] {
    std::array::from_fn(|index| groups.get(index).map_or(i32::MAX, |group| group.heads[0]))
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;
    use crate::format::inner::Draft;
    use crate::format::keys::awkward_key;

    #[test]
    fn a_search_by_heads_finds_what_a_linear_search_finds() {
        let mut rng = fastrand::Rng::with_seed(7);
        let shape = Shape::new(1, 16, false).unwrap();
        for _ in 0..600 {
            let stem = awkward_key(&mut rng, 20);
            let key = |rng: &mut fastrand::Rng| {
                let kept = if rng.u8(..) < 8 { rng.usize(..=stem.len()) } else { stem.len() };
                [&stem[..kept], &awkward_key(rng, 6)].concat()
            };
            let fences: BTreeSet<_> = (0..rng.usize(1..80)).map(|_| key(&mut rng)).collect();
            let mut fences: Vec<_> = fences.into_iter().collect();
            let high = if fences.len() > 1 && rng.bool() { fences.pop() } else { None };
            let hints: Vec<_> = fences
                .iter()
                .map(|separator| Hint { separator, child: NodeRef::default() })
                .collect();
            let draft = Draft {
                level: 1,
                low: &fences[0],
                high: high.as_deref(),
                link: None,
                hints: &hints,
            };
            let image = draft.build(&shape, NodeRef::default());
            let cached = Cached::new(&shape, NodeRef::default(), Inner(&image)).unwrap();
            let separator = key(&mut rng);
            let hint = Hint { separator: &separator, child: NodeRef::default() };
            if Inner(&image).range().contains(Seek::At(&separator))
                && let Some((image, position)) = Inner(&image).with_hint(&shape, hint)
                && let Some(grown) = cached.with_hint(&shape, 0, position, hint)
            {
                let afresh = Cached::new(&shape, NodeRef::default(), Inner(&image)).unwrap();
                for index in 0..afresh.len() {
                    assert_eq!(
                        (grown.route(index), grown.range(index)),
                        (afresh.route(index), afresh.range(index))
                    );
                    let inside = Bytes::successor(afresh.separator(index));
                    assert_eq!(
                        grown.search(Probe::new(&inside)),
                        afresh.search_exactly(Seek::At(&inside))
                    );
                }
            }
            for _ in 0..100 {
                let key = key(&mut rng);
                let inside = high.as_ref().is_none_or(|high| key < *high);
                let expected = fences.iter().rposition(|fence| *fence <= key).filter(|_| inside);
                assert_eq!(cached.search(Probe::new(&key)), expected, "{key:?} in {fences:?}");
            }
        }
    }
}
