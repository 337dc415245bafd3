//! Gets and small puts on shared memory, as straight lines of code with no future.
//!
//! They send the batches that the async forms do, and leave every decision to the same functions
//! of [`format`](crate::format). Whatever is out of the ordinary they give up on, having changed
//! nothing, and the caller goes on to the async form.

use std::pin::pin;

use futures_util::FutureExt;

use super::Index;
use super::many::WINDOW;
use crate::cluster::direct::Direct;
use crate::cluster::op::Fault;
use crate::cluster::session::Failure;
use crate::counters::Tally;
use crate::format::bucket::{Bucket, Entry};
use crate::format::edit::Editor;
use crate::format::kernels::NARROW_BUCKET_BYTES;
use crate::format::leaf::{Berth, Leaf};
use crate::format::node::Route;
use crate::format::page::Page;
use crate::format::shape::{Key, NARROW_LEAF_BYTES, Shape, WORD};
use crate::lock::DirectGuard;
use crate::{Bytes, Result};

/// Room on the stack for part of a narrow leaf.
#[repr(align(64))]
struct Scratch<const BYTES: usize>([u8; BYTES]);

/// A get whose home bucket is on its way to the CPU.
#[derive(Clone, Copy)]
struct Aimed<'a> {
    key: Key<'a>,
    route: Route,
    direct: Direct<'a>,
}

impl Aimed<'_> {
    #[inline(always)]
    fn offset(&self, shape: &Shape) -> u64 {
        self.route.addr.offset() + shape.bucket_span(self.key.home).start as u64
    }
}

impl Index {
    #[inline(always)]
    fn may_go_direct(&self, key: &[u8]) -> bool {
        key.len() <= self.shape.max_key_bytes && !self.cluster.is_remote()
    }

    /// Gives `found` the value of `key` or its absence, or calls `otherwise` if it takes
    /// [`get`](Self::get) to tell. Either way the result is built in place.
    #[inline(always)]
    pub fn get_directly<T>(
        &self,
        key: &[u8],
        found: impl FnOnce(Option<Bytes>) -> T,
        otherwise: impl FnOnce() -> T,
    ) -> T {
        if !self.may_go_direct(key) {
            return otherwise();
        }
        self.shape.specialised(
            #[inline(always)]
            move |shape| {
                let value = match key.len() {
                    WORD => self.get_one(shape, &key[..WORD]),
                    _ => self.get_one(shape, key),
                };
                match value {
                    Some(value) => found(value),
                    None => otherwise(),
                }
            },
        )
    }

    #[inline(always)]
    fn get_one(&self, shape: &Shape, key: &[u8]) -> Option<Option<Bytes>> {
        let (route, (key, tally)) = self.cache.route_on(
            shape.cpu,
            key,
            #[inline(always)]
            || (shape.key(key), self.cluster.tallies.mine()),
        )?;
        let direct = self.cluster.direct(route.addr.region(), tally)?;
        self.read_home(shape, Aimed { key, route, direct }, tally)
    }

    /// As [`get_directly`](Self::get_directly) for up to a [`WINDOW`] of keys, whose cache misses
    /// overlap. Returns a bit for each key that is left for [`get`](Self::get).
    pub(super) fn get_window_directly(&self, keys: &[&[u8]], values: &mut [Option<Bytes>]) -> u64 {
        self.shape.specialised(
            #[inline(always)]
            |shape| {
                let (tally, mut aimed) = (self.cluster.tallies.mine(), [None; WINDOW]);
                self.cache.routes(
                    shape.cpu,
                    keys,
                    #[inline(always)]
                    |position, route| {
                        if let Some(route) = route
                            && let Some(direct) = self.cluster.direct(route.addr.region(), tally)
                        {
                            let get = Aimed { key: shape.key(keys[position]), route, direct };
                            direct.prefetch(get.offset(shape), shape.bucket_bytes());
                            aimed[position] = Some(get);
                        }
                    },
                );
                let mut left = 0;
                for (position, (get, value)) in aimed.iter().zip(values).enumerate() {
                    if let Some(get) = *get
                        && let Some(found) = self.read_home(shape, get, tally)
                    {
                        *value = found;
                    } else {
                        left |= 1 << position;
                    }
                }
                left
            },
        )
    }

    #[inline(always)]
    fn read_home(&self, shape: &Shape, get: Aimed<'_>, tally: &Tally) -> Option<Option<Bytes>> {
        let (mut scratch, mut page);
        let image = if shape.is_narrow() {
            // The slack lets a fixed-length copy start anywhere in the bucket.
            scratch = Scratch([0; NARROW_BUCKET_BYTES + 64]);
            &mut scratch.0[..]
        } else {
            page = Page::new();
            &mut page[..]
        };
        let Aimed { key, route, direct } = get;
        direct.read(get.offset(shape), &mut image[..shape.bucket_bytes()]).ok()?;
        match Bucket::alone(shape, image, key.home).answer(route.seal, key.bytes) {
            Some(value) => {
                tally.cache_hits.add(1);
                Some(value)
            }
            None => self.look_further_directly(route, key, &image[..shape.bucket_bytes()]),
        }
    }

    #[inline(never)]
    fn look_further_directly(
        &self,
        route: Route,
        key: Key<'_>,
        home: &[u8],
    ) -> Option<Option<Bytes>> {
        // The key has most likely spilled.
        self.cluster.prefetch(route.addr, self.shape.leaf_bytes());
        let mut page = Page::new();
        page[self.shape.bucket_span(key.home)].copy_from_slice(home);
        pin!(self.look_further(route, key, &mut page)).now_or_never()?
    }

    /// Puts an entry that fits in a slot, in a leaf that has room and that nobody else is after.
    /// Returns `None`, having written nothing, if it takes [`write`](Self::write).
    #[inline(always)]
    pub fn put_directly(&self, key: &[u8], value: &[u8]) -> Option<Result<()>> {
        match self.send_directly(key, value) {
            Ok(true) => Some(Ok(())),
            Ok(false) => None,
            Err(failure) => match failure.of_commit() {
                Fault::Fatal(error) => Some(Err(*error)),
                _ => None,
            },
        }
    }

    fn send_directly(&self, key: &[u8], value: &[u8]) -> Result<bool, Failure> {
        if !self.may_go_direct(key) || !self.shape.is_inline(key, value) {
            return Ok(false);
        }
        self.shape.specialised(
            #[inline(always)]
            move |shape| match (key.len(), value.len()) {
                (WORD, WORD) => self.put_one(shape, &key[..WORD], &value[..WORD]),
                _ => self.put_one(shape, key, value),
            },
        )
    }

    #[inline(always)]
    fn put_one(&self, shape: &Shape, key: &[u8], value: &[u8]) -> Result<bool, Failure> {
        let routed = self.cache.route_on(
            shape.cpu,
            key,
            #[inline(always)]
            || (shape.key(key), self.cluster.tallies.mine()),
        );
        let Some((route, (key, tally))) = routed else { return Ok(false) };
        let (mut scratch, mut page);
        let image = if shape.is_narrow() {
            scratch = Scratch([0; NARROW_LEAF_BYTES]);
            &mut scratch.0[..]
        } else {
            page = Page::new();
            &mut page[..shape.leaf_bytes()]
        };
        if let Some(direct) = self.cluster.direct(route.addr.region(), tally)
            && let Some(guard) =
                DirectGuard::lock(direct, route.addr, shape.bucket_span(key.home), image)
            && Bucket::of(shape, image, key.home).is_valid(route.seal)
        {
            match (Leaf { shape, image }).berth(key, false) {
                Some(berth) => commit(shape, guard, route, (key, value), berth, image),
                None => self.put_in_whole_leaf(guard, route, (key, value), image),
            }
        } else {
            Ok(false)
        }
    }

    /// Goes on from a home bucket that is full, or has spilled.
    #[inline(never)]
    fn put_in_whole_leaf(
        &self,
        guard: DirectGuard<'_>,
        route: Route,
        (key, value): (Key<'_>, &[u8]),
        image: &mut [u8],
    ) -> Result<bool, Failure> {
        self.shape.specialised(
            #[inline(always)]
            move |shape| {
                let image = &mut image[..shape.leaf_bytes()];
                if guard.read(image).is_ok()
                    && let leaf = (Leaf { shape, image })
                    && leaf.agrees_inlined(route.seal)
                    && let Some(berth) = leaf.berth(key, true)
                {
                    commit(shape, guard, route, (key, value), berth, image)
                } else {
                    Ok(false)
                }
            },
        )
    }
}

#[inline(always)]
fn commit(
    shape: &Shape,
    guard: DirectGuard<'_>,
    route: Route,
    (key, value): (Key<'_>, &[u8]),
    berth: Berth,
    image: &mut [u8],
) -> Result<bool, Failure> {
    guard.direct.tally.cache_hits.add(1);
    guard.commit(
        #[inline(always)]
        |writes| {
            let mut editor = Editor { shape, seal: route.seal, image, writes };
            editor.put(key.home, berth, &Entry::Inline { key: key.bytes, value })
        },
    )
}
