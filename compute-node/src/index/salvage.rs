//! Reading all that can still be read of a damaged tree.
//!
//! An ordinary scan does the work. Where it fails, one leaf is picked through bucket by bucket and
//! record by record, and a new scan starts at that leaf's end.

use std::collections::{BTreeMap, VecDeque};

use futures_util::future::join_all;

use super::Index;
use super::loss::Loss;
use super::revise::Stored;
use super::scan::{Cursor, Step};
use crate::cluster::op::{Fault, Op, retry};
use crate::cluster::port;
use crate::format::bits;
use crate::format::entry::Entry;
use crate::format::keys::{KeyRange, Seek};
use crate::format::node::Route;
use crate::format::note::Expiry;
use crate::format::page::Page;
use crate::format::record::{Part, RecordRef};
use crate::{Bytes, Error, Result};

/// One step of a [`Salvage`](crate::Salvage).
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Salvaged {
    /// A key and its value, which have passed every check.
    Entry(Bytes, Bytes),
    /// Something that is left out.
    Lost(Loss),
}

/// A salvage in progress.
pub(crate) struct Salvager {
    cursor: Option<Cursor>,
    /// The least key that has not been dealt with.
    from: Bytes,
    found: VecDeque<(Salvaged, Option<Expiry>)>,
    /// When the entry that was last given expires.
    pub expiry: Option<Expiry>,
    /// Lost records that the next leaf may name too.
    open_losses: Vec<(RecordRef, Loss)>,
}

/// What can be read of a leaf.
#[derive(Default)]
struct Remains {
    range: KeyRange,
    inline: Vec<(Bytes, Stored)>,
    /// Each with its key, if the leaf has that.
    records: Vec<(RecordRef, Option<Bytes>)>,
    /// Why that is not all of it.
    error: Option<Error>,
}

/// Parts the errors that no later attempt will cure from those of a server that is only away.
fn unless_lost<T>(outcome: Result<T>) -> Result<Result<T>> {
    match outcome {
        Err(lost @ (Error::Corrupt { .. } | Error::DataLost { .. })) => Ok(Err(lost)),
        other => other.map(Ok),
    }
}

impl Salvager {
    pub fn new() -> Self {
        let (from, found, expiry, open_losses) = Default::default();
        Self { cursor: Some(Cursor::new(KeyRange::default())), from, found, expiry, open_losses }
    }

    pub async fn next(&mut self, index: &Index) -> Result<Option<Salvaged>> {
        while self.found.is_empty() {
            let Some(cursor) = &mut self.cursor else { break };
            match cursor.step(index) {
                Step::Entry(key, value) => {
                    self.from = Bytes::successor(&key);
                    self.found.push_back((Salvaged::Entry(key, value), cursor.expiry));
                }
                Step::Fill => {
                    if unless_lost(Box::pin(cursor.fill(index)).await)?.is_err() {
                        Box::pin(self.pick_through_leaf(index)).await?;
                    }
                }
                Step::End => self.go_on_from(None),
            }
        }
        let (item, expiry) = self.found.pop_front().unzip();
        self.expiry = expiry.flatten();
        Ok(item)
    }

    async fn pick_through_leaf(&mut self, index: &Index) -> Result<()> {
        let op = Op::new(&index.cluster);
        let (leaf, records) = loop {
            let leaf = index.remains(&self.from).await?;
            let reads: Vec<_> =
                leaf.records.iter().map(|it| index.read_record(it, &leaf.range)).collect();
            let records = join_all(reads).await.into_iter().collect::<Result<Vec<_>>>()?;
            // A record that is named both before and after it was read had not been freed.
            let named = index.remains(&self.from).await?.records;
            if leaf
                .records
                .iter()
                .zip(&records)
                .all(|(it, read)| read.is_ok() || named.contains(it))
            {
                break (leaf, records);
            } else if op.is_late(&index.cluster) {
                return Err(Fault::Again.into_error());
            }
        };

        let mut entries = BTreeMap::from_iter(leaf.inline);
        for ((record, _), read) in leaf.records.into_iter().zip(records) {
            match read {
                Ok((key, value)) => drop(entries.insert(key, Stored { value, note: record.note })),
                Err(Loss::Entry { key }) if key < self.from => {}
                Err(loss) => drop(loss.add_to(record, &mut self.open_losses)),
            }
        }
        for (key, stored) in entries.split_off(&self.from) {
            self.found.extend(match unless_lost(index.meaning_in_ruins(&op, &stored).await)? {
                Ok(held) => held.map(|held| (Salvaged::Entry(key, held.value), held.expiry)),
                Err(_) => Some((Salvaged::Lost(Loss::Entry { key }), None)),
            });
        }
        self.found.extend(leaf.error.map(|error| {
            let (low, high) = (self.from.clone().max(leaf.range.low), leaf.range.high.clone());
            (Salvaged::Lost(Loss::Range { low, high, reason: error.to_string() }), None)
        }));
        self.go_on_from(leaf.range.high);
        Ok(())
    }

    /// Starts a scan at `edge`, and yields the losses that cannot reach beyond it.
    fn go_on_from(&mut self, edge: Option<Bytes>) {
        let is_closed = |(_, loss): &mut (_, Loss)| !matches!(loss, Loss::Unnamed { high, .. } if high.is_some() && *high == edge);
        let closed = self.open_losses.extract_if(.., is_closed);
        self.found.extend(closed.map(|(_, loss)| (Salvaged::Lost(loss), None)));
        self.from = edge.clone().unwrap_or_default();
        self.cursor = edge.map(|low| Cursor::new(KeyRange { low, high: None }));
    }
}

impl Index {
    /// The leaf that covers `key`. If that cannot be read whole, its parent gives its range, and
    /// so the seal under which each sound bucket still validates.
    async fn remains(&self, key: &[u8]) -> Result<Remains> {
        let (cluster, seek, mut op) = (&self.cluster, Seek::At(key), Op::new(&self.cluster));
        let error = match unless_lost(retry!(cluster, op, self.find(&op, seek, 0).await))? {
            Ok(leaf) => {
                return Ok(self.sound_buckets(self.route_to(&leaf), leaf.range, &leaf.page));
            }
            Err(error) => Some(error),
        };
        let mut range = KeyRange { low: key.into(), high: None };
        let anchor = unless_lost(retry!(cluster, op, self.read_anchor(&op).await))?;
        for level in 0..anchor.map_or(0, |anchor| anchor.level) {
            let parent = retry!(cluster, op, self.find_parent(&op, seek, level).await);
            let Ok(parent) = unless_lost(parent)? else { continue };
            if let Some((at, range)) = parent.inner().hint_for(seek).filter(|_| level == 0) {
                let (mut page, bytes) = (Page::new(), self.node_bytes(at.addr, 0));
                let read =
                    retry!(cluster, op, port::read(self.port(), at.addr, &mut page[..bytes]).await);
                if unless_lost(read)?.is_ok() {
                    let route = Route::to(&self.shape, at, &range);
                    return Ok(Remains { error, ..self.sound_buckets(route, range, &page) });
                }
            }
            range.high = parent.inner().next_separator(seek);
            break;
        }
        Ok(Remains { range, error, ..Remains::default() })
    }

    fn sound_buckets(&self, route: Route, range: KeyRange, page: &Page) -> Remains {
        let mut remains = Remains { range, ..Remains::default() };
        for bucket in
            self.leaf(route.addr, &**page).buckets().filter(|bucket| bucket.is_valid(route.seal))
        {
            for slot in bits(bucket.live()) {
                let prefix = remains.range.low.get(..bucket.prefix()).unwrap_or_default();
                let whole = |suffix| Bytes::from([prefix, suffix].concat());
                match bucket.stored(slot) {
                    Entry::Inline { key, value, note } => {
                        remains.inline.push((whole(key), Stored { value: value.into(), note }))
                    }
                    Entry::Outside { key, value } => {
                        remains.records.push((value, Some(whole(key))))
                    }
                    Entry::Record(record) => remains.records.push((record, None)),
                }
            }
        }
        remains
    }

    async fn read_record(
        &self,
        &(record, ref key): &(RecordRef, Option<Bytes>),
        range: &KeyRange,
    ) -> Result<Result<(Bytes, Bytes), Loss>> {
        let (mut op, wanted) = (Op::new(&self.cluster), vec![(record, Part::Whole)]);
        let fetched = retry!(&self.cluster, op, self.fetch(self.port(), wanted.clone()).await);
        Ok(match unless_lost(fetched)? {
            Ok(fetched) => fetched
                .entry(0, key.as_deref(), range)
                .map(|(key, value)| (key.into(), value.into())),
            Err(_) => Err(Loss::of(record, key.clone(), range)),
        })
    }
}
