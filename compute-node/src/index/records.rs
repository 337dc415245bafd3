//! Reading and making the records that hold long entries and long fences.

use farleaf_common::ids::RegionId;
use farleaf_common::probe::{Mark, mark};

use super::Index;
use crate::Error;
use crate::cluster::blocks::{Block, Placement};
use crate::cluster::op::Attempt;
use crate::format::leaf::Fence;
use crate::format::record::{self, Part, RecordRef, record_bytes};
use crate::format::shape::Shape;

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

    /// The value of a record that was fetched whole, and whose key is intact.
    pub fn value(&self, index: usize) -> Option<&[u8]> {
        let (record, at) = self.records[index];
        record.value(&self.shape, &self.bytes[at..]).or_else(stale)
    }
}

fn stale<T>() -> Option<T> {
    mark(Mark::StaleRecord);
    None
}

/// The error for a record that fails its checks while its leaf is locked, when nobody can free it.
pub(super) fn damaged_record() -> Error {
    Error::corrupt("a record that a locked leaf names fails its checksum")
}

impl Index {
    /// Reads records, in one batch to each server.
    pub(super) async fn fetch(&self, wanted: Vec<(RecordRef, Part)>) -> Attempt<Fetched> {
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
        self.cluster.read_all(reads)?.await?;
        Ok(Fetched { shape: self.shape, records, bytes })
    }

    /// Makes a record, on the server of `near` if it has room, and adds its block to `blocks`.
    pub(super) fn new_record(
        &self,
        near: RegionId,
        (key, value): (&[u8], &[u8]),
        blocks: &mut Vec<Block>,
    ) -> Attempt<RecordRef> {
        let placement = self.placement(Placement::Near(near));
        let mut block = self.cluster.take_block(record_bytes(key.len(), value.len()), placement)?;
        let record;
        (record, block.image) = record::encode(&self.shape, block.identity(), key, value);
        blocks.push(block);
        Ok(record)
    }

    /// The fence for a new boundary between two leaves.
    pub(super) fn new_fence(
        &self,
        near: RegionId,
        separator: &[u8],
        blocks: &mut Vec<Block>,
    ) -> Attempt<Fence> {
        if separator.len() <= Fence::MAX_SHORT_BYTES {
            return Ok(Fence::Short(separator.into()));
        }
        self.new_record(near, (separator, &[]), blocks).map(Fence::Long)
    }

    pub(super) fn new_node_block(&self, level: u8) -> Attempt<Block> {
        self.cluster.take_block(self.shape.node_bytes(level), self.placement(Placement::Anywhere))
    }
}
