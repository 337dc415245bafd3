//! Looking a key up: as a rule, one READ of one bucket.
//!
//! A value that needs the heap takes the memory of a `spare` vector, whatever that holds.

use std::borrow::Borrow;
use std::sync::atomic::Ordering::Relaxed;

use farleaf_common::ids::FarAddr;
use farleaf_common::probe::{Mark, Rule, follows, mark};
use farleaf_fabric::Verb;
use farleaf_macros::also_now;

use super::lookup::{Lookup, PREFETCHED_BYTES};
use super::read::{Node, UNLOCKED_READS};
use super::revise::Stored;
use super::{Index, specialised};
use crate::cluster::op::{Attempt, Cancel, Op, retry};
use crate::cluster::port::{self, Now, Port, Ready};
use crate::counters::latencies::Call;
use crate::format::bits;
use crate::format::bucket::{Bucket, Glance};
use crate::format::keys::Seek;
use crate::format::leaf::Leaf;
use crate::format::node::{self, Route, Seal};
use crate::format::page::Page;
use crate::format::shape::{Key, Shape, WORD};
use crate::format::sizes::{NARROW_BUCKET_BYTES, PACKED_BUCKET_BYTES};
use crate::sync::epoch;
use crate::{Bytes, Result};

/// A key's value or its absence, unless the cache led to the wrong leaf or something was in the way.
pub(crate) type Answer = Option<Option<Bytes>>;

/// Lets a fixed-length copy start anywhere in a bucket.
const SLACK: usize = 32;

/// Room for a bucket.
#[repr(align(64))]
struct Scratch<const BYTES: usize>([u8; BYTES]);

impl Index {
    /// Answers a get on the ready port, or calls `otherwise`. The result is built in place.
    #[inline(always)]
    pub fn get_now<T>(
        &self,
        key: &[u8],
        spare: &mut Vec<u8>,
        found: impl FnOnce(Option<Bytes>) -> T,
        otherwise: impl FnOnce(&mut Vec<u8>) -> T,
    ) -> T {
        if key.len() > self.shape.max_key_bytes || !self.cluster.has_ready.load(Relaxed) {
            return otherwise(spare);
        }
        self.shape.specialised(
            #[inline(always)]
            move |shape| {
                let answer = match key.len() {
                    WORD => self.route_and_get(shape, &key[..WORD], spare),
                    _ => self.route_and_get(shape, key, spare),
                };
                match answer {
                    Some(value) => found(value),
                    None => otherwise(spare),
                }
            },
        )
    }

    #[inline(always)]
    fn route_and_get(&self, shape: &Shape, key: &[u8], spare: &mut Vec<u8>) -> Answer {
        let pin = &epoch::pin();
        let (port, route, key) = self.route_ready(shape, key, pin)?;
        self.get_ready(port, shape, route, key, spare)
    }

    /// The ready port, and the route that the cache gives for `key`, whose bucket is prefetched.
    #[inline(always)]
    pub(super) fn route_ready<'a>(
        &'a self,
        shape: &Shape,
        key: &'a [u8],
        pin: &'a epoch::Guard,
    ) -> Option<(Ready<'a>, Route, Key<'a>)> {
        let (route, (key, tally)) = self.cache.route_on(
            shape.cpu,
            key,
            pin,
            #[inline(always)]
            || {
                let key = shape.key(key);
                if key.bytes.len() != WORD {
                    self.cluster.caches.records.prefetch(key.hash);
                }
                (key, self.cluster.tallies.mine())
            },
        )?;
        self.prefetch_home(shape, route, key);
        Some((Ready { cluster: &self.cluster, pin, tally }, route, key))
    }

    /// `shape` is that of this tree's leaves with slots.
    #[inline(always)]
    pub(super) fn prefetch_home(&self, shape: &Shape, route: Route, key: Key<'_>) {
        if node::is_packed(route.addr) {
            let home = self.packed.bucket_span(self.packed.home(key.fingerprint));
            self.cluster.prefetch(route.addr.plus(home.start), PACKED_BUCKET_BYTES);
        } else {
            let home = shape.bucket_span(key.home);
            self.cluster.prefetch(route.addr.plus(home.start), shape.bucket_bytes());
        }
    }

    /// `shape` is that of this tree's leaves with slots.
    #[inline(always)]
    pub(super) fn get_ready(
        &self,
        port: Ready<'_>,
        shape: &Shape,
        route: Route,
        key: Key<'_>,
        spare: &mut Vec<u8>,
    ) -> Answer {
        if node::is_packed(route.addr) {
            return self.get_packed(port, route, key, spare);
        }
        let (mut scratch, mut page);
        let home = if shape.is_narrow() {
            scratch = Scratch([0; NARROW_BUCKET_BYTES + SLACK]);
            &mut scratch.0[..]
        } else {
            page = Page::new();
            &mut page[..]
        };
        self.get_from_now(port, shape, (route, key), home, spare)
    }

    #[inline(never)]
    fn get_packed(
        &self,
        port: Ready<'_>,
        route: Route,
        key: Key<'_>,
        spare: &mut Vec<u8>,
    ) -> Answer {
        self.packed.specialised_packed(
            #[inline(always)]
            |shape| {
                let home = &mut Scratch([0; PACKED_BUCKET_BYTES + SLACK]).0;
                self.get_from_now(port, shape, (route, key.in_leaf_of(shape)), home, spare)
            },
        )
    }

    /// Answers a get on the queued port. This only reads, so its future may be dropped.
    pub async fn try_get(&self, key: &[u8], spare: &mut Vec<u8>) -> Answer {
        let hash = self.shape.key(key);
        self.cluster.caches.records.prefetch(hash.hash);
        let (route, mut page) = (self.cache.route(key)?, Page::new());
        let shape = self.shape_at(route.addr);
        self.get_from(self.port(), shape, (route, hash.in_leaf_of(shape)), &mut *page, spare).await
    }

    /// The get. `shape` is the leaf's, and on the ready port it is a constant.
    #[also_now]
    #[inline(always)]
    async fn get_from<P: Port>(
        &self,
        port: P,
        shape: &Shape,
        (route, key): (Route, Key<'_>),
        home: &mut [u8],
        spare: &mut Vec<u8>,
    ) -> Answer {
        let (records, addr) =
            (&self.cluster.caches.records, route.addr.plus(shape.bucket_span(key.home).start));
        let session = port.session(addr.region()).ok()?;
        let (session, offset) = (session.borrow(), addr.offset());
        let into = &mut home[..shape.bucket_bytes()];
        let guess = if shape.is_packed() { records.guess(key.hash) } else { None };
        if let Some(guess) = guess {
            self.cluster.prefetch(guess.addr, guess.bytes.min(PREFETCHED_BYTES));
            spare.resize(guess.bytes, 0);
            port::read_with(port, session, (offset, into), (guess.addr, spare)).await.ok()?;
        } else if P::WAITS && session.ready.is_none() && self.cluster.tuning.shared_reads {
            let shared = session.read_shared(&self.cluster, offset, into);
            shared.await.ok()?;
        } else {
            port.run(session, &mut [Verb::Read { offset, into }]).await.ok()?;
        }
        match glance(port, shape, route.seal, key, home, spare) {
            Glance::Answer(value) => {
                if guess.is_some() {
                    records.forget(key.hash);
                }
                port.tally().cache_hits.add(1);
                Some(value)
            }
            glance => {
                let guessed = guess.map(|guess| guess.addr);
                self.go_on(port, (route, key), (glance, home), guessed, spare).await
            }
        }
    }

    /// Goes on from a `glance` at the key's `home` bucket. `spare` holds what was at `guessed`.
    #[also_now]
    #[inline(never)]
    pub(super) async fn go_on<P: Port>(
        &self,
        port: P,
        (route, key): (Route, Key<'_>),
        (mut glance, home): (Glance, &[u8]),
        guessed: Option<FarAddr>,
        spare: &mut Vec<u8>,
    ) -> Answer {
        if matches!(glance, Glance::Spilled) && node::is_packed(route.addr) {
            glance = self.follow_pointers(port, (route, key), home, spare).await?;
        }
        let value = match glance {
            Glance::Answer(value) => value,
            Glance::Noted(value, note) => Some(note.is_current(|| self.clock()).then_some(value)?),
            Glance::Outside(record) if !record.note.is_current(|| self.clock()) => return None,
            Glance::Outside(record) => {
                let is_read = guessed == Some(record.addr);
                match self.read_value(port, key, (record, is_read), spare).await.ok()? {
                    None if follows(Rule::RereadAfterStaleRecord) => {
                        return self.look_further(port, route, key, None).await;
                    }
                    value => value,
                }
            }
            Glance::Spilled | Glance::Nothing => {
                return self.look_further(port, route, key, Some(home)).await;
            }
        };
        port.tally().cache_hits.add(1);
        Some(value)
    }

    /// Looks in the buckets that a valid `home` points to for the key. A miss there settles nothing.
    #[also_now]
    async fn follow_pointers<P: Port>(
        &self,
        port: P,
        (route, key): (Route, Key<'_>),
        home: &[u8],
        spare: &mut Vec<u8>,
    ) -> Option<Glance> {
        let (shape, mut page) = (&self.packed, Page::new());
        let home = Bucket::alone(shape, home, key.home);
        for index in bits(home.pointers(key.fingerprint)) {
            let span = shape.bucket_span(index);
            port::read(port, route.addr.plus(span.start), &mut page[..span.len()]).await.ok()?;
            // A leaf that is laid out afresh changes for this key when its home does.
            let stamp = Bucket::alone(shape, &*page, index).stamp();
            if (stamp == home.stamp() || !follows(Rule::EqualStamps))
                && let found @ (Glance::Answer(Some(_)) | Glance::Noted(..) | Glance::Outside(_)) =
                    glance_elsewhere(shape, route.seal, (&*page, index), key.bytes, spare)
            {
                mark(Mark::PointerFollowed);
                return Some(found);
            }
        }
        Some(Glance::Spilled)
    }

    /// Reads as much of the leaf and its records as it takes. `home` is the key's bucket, if that
    /// has been read and is still worth a look.
    #[also_now]
    #[inline(never)]
    async fn look_further<P: Port>(
        &self,
        port: P,
        route: Route,
        key: Key<'_>,
        home: Option<&[u8]>,
    ) -> Answer {
        let (shape, mut page) = (self.shape_at(route.addr), Page::new());
        let span = shape.bucket_span(key.home);
        match home {
            Some(home) => page[span.clone()].copy_from_slice(&home[..span.len()]),
            None => {
                port::read(port, route.addr.plus(span.start), &mut page[span.clone()]).await.ok()?
            }
        }
        let (mut is_whole, mut failures) = (false, 0);
        loop {
            let leaf = Leaf { shape, image: &*page };
            let home = leaf.bucket(key.home);
            if !home.has_seal(route.seal) {
                return None;
            }
            let sight = shape.specialised_either(
                #[inline(always)]
                |shape| Leaf { shape, ..leaf }.sight(route.seal, key, is_whole),
            );
            let mut value = Bytes::default();
            let lookup = self.lookup(port, sight, leaf, key, Some(&mut value)).await.ok()?;
            if !lookup.note(leaf).is_current(|| self.clock()) {
                return None;
            }
            let is_torn = matches!(lookup, Lookup::Invalid);
            is_whole =
                !is_whole && !is_torn && home.has_spilled() && !matches!(lookup, Lookup::Found(_));
            if is_whole {
                mark(Mark::SpillFollowed);
            } else if let Some(value) = lookup.answer(value) {
                port.tally().cache_hits.add(1);
                return Some(value);
            } else {
                failures = Some(failures + 1).filter(|&failures| failures < UNLOCKED_READS)?;
                is_torn.then(|| mark(Mark::TornBucket));
            }
            let span = if is_whole { 0..shape.leaf_bytes() } else { span.clone() };
            port::read(port, route.addr.plus(span.start), &mut page[span]).await.ok()?;
        }
    }

    pub async fn get(&self, key: &[u8]) -> Result<Option<Bytes>> {
        self.get_unless(key, &Cancel::default()).await
    }

    pub async fn get_unless(&self, key: &[u8], cancel: &Cancel) -> Result<Option<Bytes>> {
        self.get_reusing(key, cancel, &mut Vec::new()).await
    }

    pub async fn get_reusing(
        &self,
        key: &[u8],
        cancel: &Cancel,
        spare: &mut Vec<u8>,
    ) -> Result<Option<Bytes>> {
        self.shape.admit(key, &[])?;
        let (mut op, _timer) = (Op::unless(&self.cluster, cancel), self.time(Call::Get));
        match op.while_wanted(&self.cluster, self.try_get(key, spare)).await? {
            Some(value) => Ok(value),
            None => Box::pin(self.get_surely(&mut op, key)).await,
        }
    }

    /// Answers a get whatever the cache holds.
    pub async fn get_surely(&self, op: &mut Op, key: &[u8]) -> Result<Option<Bytes>> {
        Ok(self.get_held(op, key).await?.map(|held| held.value))
    }

    /// A key's entry as it is stored, whatever the cache holds.
    pub(super) async fn get_stored(&self, op: &mut Op, key: &[u8]) -> Result<Option<Stored>> {
        self.count_lookup(false);
        retry!(&self.cluster, op, self.get_from_found_leaf(op, self.shape.key(key)).await)
    }

    async fn get_from_found_leaf(&self, op: &Op, key: Key<'_>) -> Attempt<Option<Stored>> {
        let (seek, look_in) = (Seek::At(key.bytes), |node: Node| async move {
            let (leaf, mut value) = (self.leaf_of(&node), Bytes::default());
            let sight = leaf.search(key, true);
            let lookup = self.lookup(self.port(), sight, leaf, key, Some(&mut value)).await;
            lookup.map(|lookup| {
                let note = lookup.note(leaf);
                Some(lookup.answer(value)?.map(|value| Stored { value, note }))
            })
        });
        let leaf = self.find(op, seek, 0).await?;
        if let Some(value) = op.while_wanted(&self.cluster, look_in(leaf)).await?? {
            return Ok(value);
        }
        // Writers replace the record faster than it can be read. Under the lock it stays put.
        let (mut guard, leaf) = self.lock_covering(op, seek, 0).await?;
        let Some(value) = look_in(leaf).await? else { return self.damaged(&guard).await };
        guard.unlock().await;
        Ok(value)
    }
}

/// What a packed bucket that is not the key's home shows of it.
#[inline(never)]
fn glance_elsewhere(
    shape: &Shape,
    seal: Seal,
    (image, index): (&[u8], usize),
    key: &[u8],
    spare: &mut Vec<u8>,
) -> Glance {
    shape.specialised_packed(
        #[inline(always)]
        |shape| Bucket::alone(shape, image, index).glance(seal, key, spare),
    )
}

/// What the key's `home` bucket settles by itself.
#[inline(always)]
pub(super) fn glance<P: Port>(
    port: P,
    shape: &Shape,
    seal: Seal,
    key: Key<'_>,
    home: &[u8],
    spare: &mut Vec<u8>,
) -> Glance {
    specialised(
        port,
        shape,
        #[inline(always)]
        |shape| Bucket::alone(shape, home, key.home).glance(seal, key.bytes, spare),
    )
}
