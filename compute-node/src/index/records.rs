//! Reading and making the records that hold long entries and long fences.

use std::sync::Arc;

use farleaf_common::ids::FarAddr;
use farleaf_common::probe::{Mark, mark};

use super::Index;
use super::lookup::PREFETCHED_BYTES;
use super::loss::Loss;
use super::read::Node;
use crate::Bytes;
use crate::cluster::CATALOG_REGION;
use crate::cluster::blocks::{Block, Placement};
use crate::cluster::op::Attempt;
use crate::cluster::port::{Batches, Port};
use crate::cluster::session::Session;
use crate::format::entry::{Entry, Form};
use crate::format::keys::{KeyRange, Seek};
use crate::format::leaf::Fence;
use crate::format::node;
use crate::format::note::{Envelope, Held, Note};
use crate::format::page::used_vec;
use crate::format::record::{self, Part, RecordRef, record_bytes, value_record_bytes};
use crate::format::shape::{Key, Shape};
use crate::lock::Guard;

/// Records as they were read. Any of them may have been freed or reused by then.
pub(super) struct Fetched {
    shape: Shape,
    records: Vec<(RecordRef, usize)>,
    bytes: Vec<u8>,
}

impl Fetched {
    pub fn key(&self, index: usize) -> Option<&[u8]> {
        let (record, at) = self.records[index];
        record.key(&self.shape, &self.bytes[at..]).or_else(stale)
    }

    /// The value of `key` in a record that was fetched whole. If the record has the key too, that
    /// must be intact.
    pub fn value(&self, index: usize, key: &[u8]) -> Option<&[u8]> {
        let (record, at) = self.records[index];
        let image = &self.bytes[at..];
        if record.has_key {
            record.value(&self.shape, image).or_else(stale)
        } else {
            record.value_span(self.shape.hash(key), image).map(|span| &image[span]).or_else(stale)
        }
    }

    /// The entry of a record that was fetched whole, with the `key` that its leaf has for it; or
    /// else what its loss would be to a leaf of this `range`. It is lost only if it cannot have
    /// been freed meanwhile.
    pub fn entry<'a>(
        &'a self,
        index: usize,
        key: Option<&'a [u8]>,
        range: &KeyRange,
    ) -> Result<(&'a [u8], &'a [u8]), Loss> {
        let entry =
            key.or_else(|| self.key(index)).and_then(|key| Some((key, self.value(index, key)?)));
        entry.ok_or_else(|| {
            let (record, mut image) = self.key_image(index);
            let key = key.or_else(|| {
                record.mend_key(&self.shape, &mut image);
                record.key(&self.shape, &image).filter(|key| range.contains(Seek::At(key)))
            });
            Loss::of(record, key.map(Bytes::from), range)
        })
    }

    /// See [`RecordRef::likeliest_key`].
    pub fn likeliest_key(&self, index: usize) -> Bytes {
        let (record, mut image) = self.key_image(index);
        record.likeliest_key(&self.shape, &mut image).into()
    }

    fn key_image(&self, index: usize) -> (RecordRef, Vec<u8>) {
        let (record, at) = self.records[index];
        (record, self.bytes[at..][..record.bytes(Part::Key)].to_vec())
    }
}

fn stale<T>() -> Option<T> {
    mark(Mark::StaleRecord);
    None
}

impl Index {
    /// Reads records, in one batch to each server.
    pub(super) async fn fetch(
        &self,
        port: impl Port,
        wanted: Vec<(RecordRef, Part)>,
    ) -> Attempt<Fetched> {
        let mut bytes = vec![0; wanted.iter().map(|(record, part)| record.bytes(*part)).sum()];
        let (mut records, mut reads) = (Vec::new(), Vec::new());
        let (mut rest, mut at) = (&mut bytes[..], 0);
        for (record, part) in wanted {
            let into;
            (into, rest) = rest.split_at_mut(record.bytes(part));
            records.push((record, at));
            at += into.len();
            reads.push((record.addr, into));
        }
        Batches::of_reads(port, reads)?.run().await?;
        Ok(Fetched { shape: self.shape, records, bytes })
    }

    /// Reads the keys of records that a locked leaf names, and recovers those that are damaged if
    /// it can.
    pub(super) async fn fetch_keys(
        &self,
        guard: &Guard<impl Port>,
        records: Vec<RecordRef>,
    ) -> Attempt<Fetched> {
        let wanted = records.into_iter().map(|record| (record, Part::Key)).collect();
        let mut fetched = self.fetch(guard.port, wanted).await?;
        if (0..fetched.records.len()).any(|index| fetched.key(index).is_none()) {
            guard.confirm().await?;
            for &(record, at) in &fetched.records {
                record.mend_key(&self.shape, &mut fetched.bytes[at..]);
            }
        }
        Ok(fetched)
    }

    /// The records that hold a leaf's keys.
    pub(super) fn keyed_records_of(&self, leaf: &Node) -> Vec<RecordRef> {
        let leaf = self.leaf_of(leaf);
        if leaf.has_records() {
            leaf.records().filter(|it| it.has_key).collect()
        } else {
            Vec::new()
        }
    }

    /// Makes the record for an entry of this `form`, on the server of `near` if it has room. If
    /// the session that will commit it is known, one of its spare blocks may serve.
    #[inline]
    pub(super) fn new_record<'e>(
        &self,
        form: Form,
        near: FarAddr,
        committer: Option<&Arc<Session>>,
        (key, value, note): (Key<'e>, &[u8], Note),
    ) -> Attempt<(Entry<'e>, Block)> {
        if form == Form::Record {
            // A slot has no room for an expiry time, which then goes in an envelope.
            let held = || Held { value: value.into(), expiry: note.expiry() };
            let envelope = (note.expiry().is_some() && !node::is_packed(near))
                .then(|| Envelope::encode(None, None, Some(&held())));
            let (value, note) = envelope.as_deref().map_or((value, note), |it| (it, Note::WRAPPED));
            let (record, block) = self.new_whole_record(near, (key.bytes, value))?;
            return Ok((Entry::Record(RecordRef { note, ..record }), block));
        }
        let bytes = value_record_bytes(value.len());
        let mut block = match committer.and_then(|session| Block::spare(session, bytes)) {
            Some(block) => block,
            None => self.new_record_block(near, bytes)?,
        };
        let (addr, incarnation) = block.identity();
        self.cluster.prefetch(addr, bytes.min(PREFETCHED_BYTES));
        block.image = used_vec();
        let record =
            record::encode_value((addr, incarnation.into()), key.hash, value, &mut block.image);
        if !note.is_wrapped() {
            self.cluster.caches.remember(key.hash, record);
        }
        Ok((Entry::Outside { key: key.bytes, value: RecordRef { note, ..record } }, block))
    }

    fn new_whole_record(
        &self,
        near: FarAddr,
        entry: (&[u8], &[u8]),
    ) -> Attempt<(RecordRef, Block)> {
        let mut block = self.new_record_block(near, record_bytes(entry.0.len(), entry.1.len()))?;
        block.image = used_vec();
        Ok((record::encode(&self.shape, block.identity(), entry, &mut block.image), block))
    }

    fn new_record_block(&self, near: FarAddr, bytes: usize) -> Attempt<Block> {
        self.take_block(bytes, Placement::Near(near.region()))
    }

    fn take_block(&self, bytes: usize, wish: Placement) -> Attempt<Block> {
        match &self.load {
            Some(load) => load.take(&self.cluster, bytes, self.placement(wish)),
            None => self.cluster.take_block(bytes, self.placement(wish)),
        }
    }

    /// The fence for a new boundary between two leaves.
    pub(super) fn new_fence(
        &self,
        near: FarAddr,
        separator: &[u8],
        blocks: &mut Vec<Block>,
    ) -> Attempt<Fence> {
        if separator.len() <= Fence::MAX_SHORT_BYTES {
            return Ok(Fence::Short(separator.into()));
        }
        let (record, block) = self.new_whole_record(near, (separator, &[]))?;
        blocks.push(block);
        Ok(Fence::Long(record))
    }

    pub(super) fn new_inner_block(&self) -> Attempt<Block> {
        self.take_block(self.shape.inner_bytes, Placement::Anywhere)
    }

    /// For the anchor, or the first node of a level. Those never move, so they lie on the one node
    /// that never leaves.
    pub(super) fn first_inner_block(&self) -> Attempt<Block> {
        self.take_block(self.shape.inner_bytes, Placement::Only(CATALOG_REGION))
    }

    /// As [`first_inner_block`](Self::first_inner_block), for the first leaf.
    pub(super) fn first_leaf_block(&self, is_packed: bool) -> Attempt<Block> {
        self.leaf_block(is_packed, Placement::Only(CATALOG_REGION))
    }

    pub(super) fn new_leaf_block(&self, is_packed: bool) -> Attempt<Block> {
        self.leaf_block(is_packed, Placement::Anywhere)
    }

    fn leaf_block(&self, is_packed: bool, wish: Placement) -> Attempt<Block> {
        let shape = if is_packed { &self.packed } else { &self.shape };
        Ok(self.take_block(shape.leaf_bytes(), wish)?.for_leaf(shape))
    }
}
