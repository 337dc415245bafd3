//! Building a whole tree from sorted entries, out of sight of every other client.

use std::sync::Arc;

use farleaf_common::ids::SessionId;

use super::{Descriptor, Index, SIDE_BY_SIDE};
use crate::cluster::blocks::Block;
use crate::cluster::close::Busy;
use crate::cluster::op::{Op, retry};
use crate::cluster::port::{Batches, Port};
use crate::cluster::{CATALOG_REGION, Cluster};
use crate::format::contents::{Body, Item, Packing, is_small, prefix_between};
use crate::format::entry::{Entry, Form};
use crate::format::inner::{Draft, Hint};
use crate::format::keys::{KeyRange, separator_before};
use crate::format::lay_out::{self, Frame};
use crate::format::leaf::Fence;
use crate::format::node::{NodeRef, State};
use crate::format::note::Note;
use crate::format::record::RecordRef;
use crate::format::shape::Shape;
use crate::{Bytes, Error, Result};

/// Finished nodes are written when this many bytes of them are waiting.
const FLUSH_BYTES: usize = 256 << 10;

/// A value up to this long is kept until its leaf's fences, which decide its form, are known.
const MAX_KEPT_VALUE_BYTES: usize = 4096;

/// The rightmost node of a level, which is still being filled.
struct Open {
    block: Block,
    low: Bytes,
    hints: Vec<(Bytes, NodeRef)>,
}

enum Value {
    Kept(Bytes, Note),
    Record(Box<(RecordRef, Block)>),
}

impl Value {
    #[inline]
    fn item<'a>(&'a self, key: &'a [u8]) -> Item<'a> {
        match *self {
            Self::Kept(ref value, note) => (key, Body::New(value, note)),
            Self::Record(ref it) if it.0.has_key => (key, Body::Kept(Entry::Record(it.0))),
            Self::Record(ref it) => (key, Body::Kept(Entry::Outside { key, value: it.0 })),
        }
    }
}

/// A tree in the making. Dropping it frees what it has built.
pub(crate) struct Builder {
    /// Makes records and takes blocks. It has no anchor yet.
    index: Arc<Index>,
    /// While this session with node 0 lasts, a sweep hears of its blocks or does not run. So the tree
    /// is published through it.
    pub session: SessionId,
    /// By level.
    open: Vec<Open>,
    low_fence: Fence,
    /// Enough for the open leaf and the next, whose kind must be known before the first can name it.
    entries: Vec<(Bytes, Value)>,
    /// The open leaf's records.
    records: Vec<Block>,
    /// Finished nodes by level, and their records, still to be written.
    waiting: Vec<(Option<u8>, Block)>,
    waiting_bytes: usize,
    /// Nodes that have been written, by level.
    written: Vec<(u8, NodeRef)>,
    has_records: bool,
    count: u64,
    /// Last, so that it outlasts the blocks.
    _busy: Busy<Arc<Cluster>>,
}

/// Runs a step that may need blocks leased.
macro_rules! stocked {
    ($index:expr, $step:expr) => {{
        let mut op = Op::new(&$index.cluster);
        op.check_wanted(&$index.cluster)?;
        retry!(&$index.cluster, op, $step)
    }};
}

impl Builder {
    pub async fn new(
        cluster: &Arc<Cluster>,
        name: Option<String>,
        (shape, slot_bytes): (Shape, usize),
    ) -> Result<Self> {
        let busy = Busy::unless_closing(cluster.clone())?;
        let descriptor = Descriptor { shape, slot_bytes, anchor: NodeRef::default() };
        let mut index = Index::new(cluster.clone(), name, descriptor);
        index.load = Some(cluster.begin_load());
        let index = Arc::new(index);
        let session = stocked!(index, index.port().session(CATALOG_REGION))?.id();
        let block = stocked!(index, index.first_leaf_block(false))?;
        Ok(Self {
            index,
            session,
            open: vec![Open { block, low: Bytes::default(), hints: Vec::new() }],
            low_fence: Fence::Short(Bytes::default()),
            entries: Vec::new(),
            records: Vec::new(),
            waiting: Vec::new(),
            waiting_bytes: 0,
            written: Vec::new(),
            has_records: false,
            count: 0,
            _busy: busy,
        })
    }

    /// Adds an entry if that takes no waiting, and says whether it did. An entry that is refused
    /// changes nothing.
    #[inline]
    pub fn try_push(&mut self, key: &[u8], value: &[u8], note: Note) -> Result<bool> {
        let shape = &self.index.shape;
        shape.admit(key, value)?;
        if !note.is_plain() {
            self.index.require_notes("expiry times")?;
        }
        if self.entries.last().is_some_and(|(last, _)| **last >= *key) {
            return Err(Error::Unsorted { position: self.count });
        }
        let simple = value.len() <= MAX_KEPT_VALUE_BYTES && !self.has_enough();
        if simple {
            self.entries.push((key.into(), Value::Kept(value.into(), note)));
            self.count += 1;
        }
        Ok(simple)
    }

    /// Adds an entry that [`try_push`](Self::try_push) left.
    pub async fn push(
        mut self: Box<Self>,
        key: &[u8],
        value: &[u8],
        note: Note,
    ) -> Result<Box<Self>> {
        let index = self.index.clone();
        self.suit_first_leaf().await?;
        if self.has_enough() {
            self.close_leaf(self.leaf_len()).await?;
        }
        if !self.try_push(key, value, note)? {
            let widest = if index.shape.may_pack() { &index.packed } else { &index.shape };
            let (form, near) =
                (Form::of(widest, 0, key, value, note), self.open[0].block.node().addr);
            let new = (index.shape.key(key), value, note);
            let (entry, block) = stocked!(index, index.new_record(form, near, None, new))?;
            let record = entry.record().map(|record| Value::Record(Box::new((record, block))));
            self.entries.extend(record.map(|record| (key.into(), record)));
            self.count += 1;
        }
        Ok(self)
    }

    #[inline]
    fn leaf_shape(&self) -> &Shape {
        self.index.shape_at(self.open[0].block.node().addr)
    }

    #[inline]
    fn has_enough(&self) -> bool {
        self.entries.len() >= self.leaf_shape().leaf_capacity() + self.index.shape.leaf_capacity()
    }

    fn items(&self) -> impl Iterator<Item = Item<'_>> {
        self.entries.iter().map(|(key, value)| value.item(key))
    }

    /// Whether the leaf that starts with the entry at `position` should be packed.
    fn wants_packing(&self, position: usize) -> bool {
        let slots = &self.index.shape;
        let mut ahead = self.items().skip(position).take(slots.leaf_capacity());
        slots.may_pack() && !ahead.all(|it| is_small(slots, &it))
    }

    /// Nothing names the first leaf until it is closed, so its kind can wait for its entries.
    async fn suit_first_leaf(&mut self) -> Result<()> {
        if self.open.len() == 1 && !self.leaf_shape().is_packed() && self.wants_packing(0) {
            self.open[0].block = stocked!(self.index, self.index.first_leaf_block(true))?;
        }
        Ok(())
    }

    /// How many of the entries the open leaf takes.
    fn leaf_len(&self) -> usize {
        let shape = *self.leaf_shape();
        if !shape.is_packed() {
            return shape.leaf_capacity().min(self.entries.len());
        }
        let items: Vec<_> = self.items().take(shape.leaf_capacity() + 1).collect();
        Packing::new(shape, &items, &[]).run(0, &self.open[0].low, None).unwrap_or(1)
    }

    /// Finishes the open leaf with the first `len` entries. If any are left, it opens the next.
    async fn close_leaf(&mut self, len: usize) -> Result<()> {
        let (index, mut fence_record) = (self.index.clone(), Vec::new());
        let (mut next, mut high) = (None, Fence::Infinite);
        if len < self.entries.len() {
            let separator = separator_before(&self.entries[len - 1].0, &self.entries[len].0);
            let is_packed = self.wants_packing(len);
            let block = stocked!(index, index.new_leaf_block(is_packed))?;
            let near = block.node().addr;
            high = stocked!(index, index.new_fence(near, &separator, &mut fence_record))?;
            next = Some(Open { block, low: separator, hints: Vec::new() });
        }
        let (node, low) = (self.open[0].block.node(), self.open[0].low.clone());
        let range = KeyRange { low, high: next.as_ref().map(|next| next.low.clone()) };
        let (shape, prefix) =
            (index.shape_at(node.addr), prefix_between(&range.low, range.high.as_deref()));
        let mut entries = Vec::with_capacity(len);
        for (key, value) in &self.entries[..len] {
            entries.push(match value.item(key).1 {
                Body::Kept(entry) => entry,
                Body::New(value, note) => match Form::of(shape, prefix, key, value, note) {
                    Form::Inline => Entry::Inline { key, value, note },
                    form => {
                        let new = (shape.key(key), value, note);
                        let new = stocked!(index, index.new_record(form, node.addr, None, new))?;
                        self.records.push(new.1);
                        new.0
                    }
                },
            });
        }
        let (link, low) = (next.as_ref().map(|it| it.block.node()), self.low_fence.clone());
        let frame = Frame { node, range: &range, stamp: 0, link, low, high: high.clone() };
        let misfit =
            || Error::corrupt("a new leaf does not hold the entries that were chosen for it");
        self.open[0].block.image = lay_out::build(shape, &frame, &entries).ok_or_else(misfit)?;

        let early = self.entries.drain(..len).filter_map(|(_, value)| match value {
            Value::Kept(..) => None,
            Value::Record(record) => Some(record.1),
        });
        for record in early.chain(std::mem::replace(&mut self.records, fence_record)) {
            (self.has_records, self.waiting_bytes) =
                (true, self.waiting_bytes + record.image.len());
            self.waiting.push((None, record));
        }
        self.low_fence = high;
        match next {
            Some(next) => self.open_leaf(next).await,
            None => Ok(()),
        }
    }

    async fn open_leaf(&mut self, leaf: Open) -> Result<()> {
        let (index, separator) = (self.index.clone(), leaf.low.clone());
        let (mut child, mut level) = (leaf.block.node(), 0);
        let mut left = self.close(0, Some(leaf));
        // Each level takes the new node's hint, or closes in its turn.
        loop {
            level += 1;
            let new_block = async || stocked!(index, index.new_inner_block());
            if self.open.len() == usize::from(level) {
                let hints = vec![(Bytes::default(), left)];
                let block = stocked!(index, index.first_inner_block())?;
                self.open.push(Open { block, low: Bytes::default(), hints });
            }
            let parent = &mut self.open[usize::from(level)];
            if parent.has_room(&index.shape, &separator) {
                parent.hints.push((separator, child));
                break;
            }
            let next = Open {
                block: new_block().await?,
                low: separator.clone(),
                hints: vec![(separator.clone(), child)],
            };
            child = next.block.node();
            left = self.close(level, Some(next));
        }
        if self.waiting_bytes >= FLUSH_BYTES {
            self.flush().await?;
        }
        Ok(())
    }

    /// Queues the open node of `level`, before `next` or else as the last of the lowest open level.
    fn close(&mut self, level: u8, next: Option<Open>) -> NodeRef {
        let high = next.as_ref().map(|next| next.low.clone());
        let link = next.as_ref().map(|next| next.block.node());
        let Open { mut block, low, hints } = match next {
            Some(next) => std::mem::replace(&mut self.open[usize::from(level)], next),
            None => self.open.remove(0),
        };
        let node = block.node();
        if level > 0 {
            let draft =
                Draft { level, low: &low, high: high.as_deref(), link, hints: &borrow(&hints) };
            block.image = draft.build(&self.index.shape, node);
        }
        self.waiting_bytes += block.image.len();
        self.waiting.push((Some(level), block));
        node
    }

    async fn flush(&mut self) -> Result<()> {
        let mut blocks: Vec<_> = self.waiting.iter_mut().map(|(_, block)| block).collect();
        Block::write_all(self.index.port(), &mut blocks)
            .await
            .map_err(|fault| fault.into_error())?;
        for (level, mut block) in self.waiting.drain(..) {
            block.publish();
            self.written.extend(level.map(|level| (level, block.node())));
        }
        self.waiting_bytes = 0;
        Ok(())
    }

    /// Writes the rest of the tree. It is still freed on drop, unless it is [kept](Self::keep).
    pub async fn finish(&mut self) -> Result<Descriptor> {
        self.suit_first_leaf().await?;
        loop {
            self.close_leaf(self.leaf_len()).await?;
            if self.entries.is_empty() {
                break;
            }
        }
        let (index, height) = (self.index.clone(), self.open.len() as u8);
        let block = stocked!(index, index.first_inner_block())?;
        let hints = vec![(Bytes::default(), self.open[self.open.len() - 1].block.node())];
        let anchor = block.node();
        self.open.push(Open { block, low: Bytes::default(), hints });
        for level in 0..=height {
            self.close(level, None);
        }
        self.flush().await?;
        Ok(Descriptor { anchor, ..index.descriptor() })
    }

    /// Lets go of a tree that has been, or may have been, published.
    pub fn keep(&mut self) {
        self.written.clear();
    }
}

impl Open {
    /// Whether one more hint fits, leaving room for the longest high fence.
    fn has_room(&self, shape: &Shape, separator: &[u8]) -> bool {
        let mut hints = borrow(&self.hints);
        hints.push(Hint { separator, child: NodeRef::default() });
        let high = &[0; crate::MAX_KEY_BYTES][..shape.max_key_bytes];
        Draft { level: 1, low: &self.low, high: Some(high), link: None, hints: &hints }.fits(shape)
    }
}

fn borrow(hints: &[(Bytes, NodeRef)]) -> Vec<Hint<'_>> {
    hints.iter().map(|(separator, child)| Hint { separator, child: *child }).collect()
}

impl Drop for Builder {
    fn drop(&mut self) {
        if !self.written.is_empty() {
            let (index, written) = (self.index.clone(), std::mem::take(&mut self.written));
            self.index.cluster.spawn(discard(index, written, self.has_records));
        }
    }
}

/// Frees the nodes of a tree that was never published, and the records that they name.
async fn discard(index: Arc<Index>, nodes: Vec<(u8, NodeRef)>, has_records: bool) {
    for nodes in nodes.chunks(SIDE_BY_SIDE) {
        let leaves = nodes.iter().filter(|(level, _)| *level == 0 && has_records);
        let mut leaves: Vec<_> =
            leaves.map(|&(_, node)| (node, vec![0; index.node_bytes(node.addr, 0)])).collect();
        let reads = leaves.iter_mut().map(|(node, image)| (node.addr, &mut image[..]));
        // What lies on a server whose session has ended is left for a sweep, which may have run.
        let reads: Vec<_> =
            reads.filter(|(addr, _)| index.port().session(addr.region()).is_ok()).collect();
        drop(async { Batches::of_reads(index.port(), reads)?.run().await }.await);
        for (node, image) in &leaves {
            let leaf = index.leaf(node.addr, image);
            if leaf.state(*node) == State::Live {
                leaf.records()
                    .chain(leaf.low().record())
                    .for_each(|it| index.cluster.free_record(it));
            }
        }
        for &(level, node) in nodes {
            index.cluster.free_node(node, index.node_bytes(node.addr, level));
        }
    }
}
