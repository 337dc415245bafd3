//! The B-link tree, written once as async code over a [port](crate::cluster::port).
//!
//! Leaves, linked left to right, are the truth. Everything above them is a hint, checked on
//! arrival. A node's low fence never changes, the root only grows, and the leftmost node of a level
//! lives as long as its tree. The *anchor* is an inner node whose one hint is the root.
//!
//! Apart from [`Index::try_get`], these futures must be run to their end.

mod absorb;
mod audit;
pub(crate) mod build;
pub(crate) mod check;
mod convoy;
mod copies;
mod damage;
mod destroy;
mod edits;
mod find;
pub mod get;
mod get_many;
mod hints;
pub(crate) mod ledger;
mod locked;
mod lookup;
pub(crate) mod loss;
mod merge;
mod overreach;
mod put_many;
mod read;
mod reap;
mod records;
pub(crate) mod relocate;
mod revise;
pub(crate) mod salvage;
pub(crate) mod scan;
mod scan_values;
pub(crate) mod settle;
mod shrink;
mod split;
pub(crate) mod transaction;
pub(crate) mod walk;
pub(crate) mod write;

use std::collections::BTreeMap;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU64};
use std::sync::{Arc, Weak};

use farleaf_common::ids::FarAddr;
use farleaf_common::probe::{Rule, follows};
use farleaf_fabric::sync::Mutex;

use crate::cache::Cache;
use crate::cluster::blocks::Placement;
use crate::cluster::op::{Attempt, Fault};
use crate::cluster::port::{Port, Queued};
use crate::cluster::seasons::Load;
use crate::cluster::session::Session;
use crate::cluster::{CATALOG_REGION, Cluster};
use crate::counters::latencies::Call;
use crate::format::leaf::Leaf;
use crate::format::node::{self, NodeRef};
use crate::format::record::RecordRef;
use crate::format::shape::Shape;
use crate::{Bytes, Error, Result};
use convoy::Convoys;
pub(crate) use hints::shrug;
use ledger::Ledger;
use read::Node;

/// How many nodes one call works on at a time.
const SIDE_BY_SIDE: usize = 128;

/// All that is needed to use a tree. It never changes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Descriptor {
    pub shape: Shape,
    /// The width of slot that was asked for, which only a tree of format 1 goes by.
    pub slot_bytes: usize,
    pub anchor: NodeRef,
}

pub(crate) struct Index {
    pub cluster: Arc<Cluster>,
    /// `None` for the catalog, which lies wholly on node 0.
    pub name: Option<String>,
    /// The shapes of its leaves with slots, and of its packed leaves.
    pub shape: Shape,
    packed: Shape,
    slot_bytes: usize,
    anchor: NodeRef,
    cache: Cache,
    /// The anchor's level when last seen, which is one more than the root's; or 0.
    height: AtomicU8,
    is_dropped: AtomicBool,
    /// The latest [era](crate::cluster::seasons::Seasons::era) in which the catalog has listed it.
    listed_in: AtomicU64,
    /// The blocks that it has taken, if it is being built.
    load: Option<Arc<Load>>,
    /// The leaves that a delete is trying to merge, and whether another has shrunk each since.
    shrinking: Mutex<BTreeMap<FarAddr, bool>>,
    /// Where its intents are decided. A tree that is being built has none.
    pub ledger: Weak<Ledger>,
    additions: Convoys<Bytes, edits::Addition, Result<i64>>,
    /// Where this client goes on looking for expired entries.
    reaped_up_to: Mutex<Option<Bytes>>,
}

impl Index {
    pub fn new(cluster: Arc<Cluster>, name: Option<String>, descriptor: Descriptor) -> Self {
        let Descriptor { shape, slot_bytes, anchor } = descriptor;
        let cache = Cache::new(cluster.caches.clone(), shape);
        let (height, is_dropped) = (AtomicU8::new(0), AtomicBool::new(false));
        Self {
            listed_in: AtomicU64::new(if name.is_some() { 0 } else { u64::MAX }),
            load: None,
            cluster,
            name,
            shape,
            packed: shape.packed(),
            slot_bytes,
            anchor,
            cache,
            height,
            is_dropped,
            shrinking: Mutex::default(),
            ledger: Weak::new(),
            additions: Convoys::default(),
            reaped_up_to: Mutex::default(),
        }
    }

    pub fn descriptor(&self) -> Descriptor {
        Descriptor { shape: self.shape, slot_bytes: self.slot_bytes, anchor: self.anchor }
    }

    /// Makes every later operation fail, and returns the error that they give.
    pub fn mark_dropped(&self) -> Error {
        self.is_dropped.store(true, SeqCst);
        self.cache.clear();
        match &self.name {
            Some(name) => Error::TreeDropped { name: name.clone() },
            None => Error::corrupt("the catalog's nodes are gone"),
        }
    }

    #[inline(always)]
    fn port(&self) -> Queued<'_> {
        Queued(&self.cluster)
    }

    /// Whether it is the catalog or the decisions, which serve all trees and lie on node 0.
    pub fn is_hidden(&self) -> bool {
        self.name.as_ref().is_none_or(String::is_empty)
    }

    fn placement(&self, wish: Placement) -> Placement {
        if self.is_hidden() { Placement::Only(CATALOG_REGION) } else { wish }
    }

    /// Notes that a read of the catalog which began in `era` has found it.
    pub fn note_listed(&self, era: u64) {
        self.listed_in.fetch_max(era, Relaxed);
    }

    /// Whether no sweep can have taken it for dropped. If one has, some of its leaves may be left,
    /// and name records that are now someone else's.
    #[inline]
    fn is_unswept(&self) -> bool {
        self.listed_in.load(Relaxed) >= self.cluster.seasons.era()
            || !follows(Rule::ReuseOnlyInListedTree)
    }

    /// Comes before damage is reported. A client looks its trees up again every second.
    fn check_unswept(&self) -> Attempt<()> {
        if self.is_unswept() { Ok(()) } else { self.check_not_dropped().and(Err(Fault::Again)) }
    }

    /// Frees a record that `session` has just replaced, or keeps its block for that session's puts.
    #[inline]
    fn recycle(&self, session: &Session, record: RecordRef) {
        if self.is_unswept() {
            self.cluster.recycle(session, record);
        } else {
            self.cluster.free_record(record);
        }
    }

    /// Counts the time until what it gives is dropped.
    pub fn time(&self, call: Call) -> Timer<'_> {
        Timer(self, call, self.cluster.host.now())
    }

    /// Whether the nodes of `level` are known to have parents other than the anchor.
    fn is_below_root(&self, level: u8) -> bool {
        self.height.load(Relaxed) > level.saturating_add(1)
    }

    #[inline(always)]
    fn shape_at(&self, leaf: FarAddr) -> &Shape {
        if node::is_packed(leaf) { &self.packed } else { &self.shape }
    }

    fn node_bytes(&self, at: FarAddr, level: u8) -> usize {
        self.shape_at(at).node_bytes(level)
    }

    #[inline(always)]
    fn leaf<'a>(&'a self, at: FarAddr, image: &'a [u8]) -> Leaf<'a> {
        Leaf { shape: self.shape_at(at), image }
    }

    #[inline(always)]
    fn leaf_of<'a>(&'a self, node: &'a Node) -> Leaf<'a> {
        self.leaf(node.at.addr, &*node.page)
    }

    #[inline(always)]
    fn count_lookup(&self, hit: bool) {
        let tally = self.cluster.tallies.mine();
        if hit { &tally.cache_hits } else { &tally.cache_misses }.add(1);
    }
}

/// Times one call.
pub(crate) struct Timer<'a>(&'a Index, Call, std::time::Duration);

impl Drop for Timer<'_> {
    fn drop(&mut self) {
        let Self(index @ Index { cluster, .. }, call, began) = *self;
        if !index.is_hidden() {
            let time = cluster.host.now().saturating_sub(began);
            cluster.tallies.mine().latencies[call as usize].add(time);
        }
    }
}

/// Gives `body` a tree's shape as a constant. On the ready port it is one already, and stays so
/// only while its address goes to no function that is not inlined. So `body` gets a copy.
#[inline(always)]
fn specialised<P: Port, T>(_: P, shape: &Shape, body: impl FnOnce(&Shape) -> T) -> T {
    if P::WAITS { shape.specialised_either(body) } else { body(&{ *shape }) }
}
