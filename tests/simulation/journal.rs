//! Runs operations on one tree, and records in its history what each of them returned.

use std::ops::Bound;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use farleaf::{AsyncTree, Bytes, Error};
use farleaf_tests::history::{Abandoned, Found, History, Left, Operation, Scan, Value};
use futures_util::{Stream, StreamExt, TryStreamExt};
use parking_lot::Mutex;

#[derive(Default)]
pub struct Journal {
    /// Ticks whenever it is read, which orders events more finely than virtual time does.
    clock: AtomicU64,
    history: Mutex<History>,
}

#[derive(Clone, Debug)]
pub struct ScanPlan {
    pub range: (Bound<Vec<u8>>, Bound<Vec<u8>>),
    pub reverse: bool,
    pub keys_only: bool,
    pub limit: Option<usize>,
}

impl ScanPlan {
    pub const EVERYTHING: Self = Self {
        range: (Bound::Unbounded, Bound::Unbounded),
        reverse: false,
        keys_only: false,
        limit: None,
    };
}

/// A write in flight. If it is dropped, with its future or its process, its outcome is unknown.
pub struct Pending<'a> {
    journal: &'a Journal,
    key: &'a [u8],
    operation: Option<Operation>,
}

impl Pending<'_> {
    /// Records the write as it was meant.
    pub fn applied(mut self) {
        if let Some(operation) = &mut self.operation {
            operation.end = Some(self.journal.tick());
        }
    }

    /// Records the write as it turned out.
    pub fn returned(mut self, found: Found, left: Left) {
        self.operation = self.operation.map(|operation| Operation { found, left, ..operation });
        self.applied();
    }

    pub fn failed(mut self, error: &Error) {
        self.operation.take_if(|_| !error.is_outcome_unknown());
    }
}

impl Drop for Pending<'_> {
    fn drop(&mut self) {
        if let Some(operation) = self.operation {
            let mut history = self.journal.history.lock();
            history.record(self.key, operation);
            if let (None, Left::Exactly(value)) = (operation.end, operation.left) {
                let (key, since) = (self.key.to_vec(), self.journal.tick());
                history.record_abandoned(Abandoned { key, value, since });
            }
        }
    }
}

/// A scan in flight. However it ends, what it has yielded is recorded.
struct Scanning<'a> {
    journal: &'a Journal,
    scan: Scan,
}

impl Drop for Scanning<'_> {
    fn drop(&mut self) {
        let entries = std::mem::take(&mut self.scan.entries);
        let scan = Scan { end: self.journal.tick(), entries, ..self.scan.clone() };
        self.journal.history.lock().record_scan(scan);
    }
}

fn value_of(bytes: Option<impl AsRef<[u8]>>) -> Option<Value> {
    bytes.map(|bytes| Value::of(bytes.as_ref()))
}

impl Journal {
    pub fn tick(&self) -> u64 {
        self.clock.fetch_add(1, Relaxed)
    }

    pub fn witness<'a>(&'a self, tree: &'a AsyncTree, client: u32) -> Witnessed<'a> {
        Witnessed { journal: self, tree, client }
    }

    /// Records a read that began at `start` and has just returned.
    pub fn saw(&self, client: u32, start: u64, key: &[u8], found: Found) {
        let end = Some(self.tick());
        self.history
            .lock()
            .record(key, Operation { client, start, end, found, left: Left::Unchanged });
    }

    pub fn take_history(&self) -> History {
        std::mem::take(&mut self.history.lock())
    }

    pub fn begin<'a>(
        &'a self,
        client: u32,
        key: &'a [u8],
        found: Found,
        left: Left,
    ) -> Pending<'a> {
        let operation = Operation { client, start: self.tick(), end: None, found, left };
        Pending { journal: self, key, operation: Some(operation) }
    }

    pub fn begin_put<'a>(&'a self, client: u32, key: &'a [u8], value: &[u8]) -> Pending<'a> {
        self.begin(client, key, Found::Anything, Left::Exactly(Value::of(value)))
    }
}

/// One client's handle on a tree, and the journal of that tree.
#[derive(Clone, Copy)]
pub struct Witnessed<'a> {
    journal: &'a Journal,
    tree: &'a AsyncTree,
    client: u32,
}

impl Witnessed<'_> {
    fn saw(self, start: u64, key: &[u8], value: Option<&Bytes>) {
        self.journal.saw(self.client, start, key, value_of(value).into());
    }

    pub async fn get(self, key: &[u8]) -> Result<Option<Bytes>, Error> {
        let start = self.journal.tick();
        self.tree.get(key).await.inspect(|value| self.saw(start, key, value.as_ref()))
    }

    pub async fn get_many(self, keys: &[&[u8]]) -> Result<(), Error> {
        let start = self.journal.tick();
        let values = self.tree.get_many(keys).await?;
        assert_eq!(values.len(), keys.len(), "get_many answers each key");
        keys.iter().zip(&values).for_each(|(key, value)| self.saw(start, key, value.as_ref()));
        Ok(())
    }

    pub async fn put(self, key: &[u8], value: &[u8]) -> Result<(), Error> {
        let pending = self.journal.begin_put(self.client, key, value);
        let result = self.tree.put(key, value).await;
        match &result {
            Ok(()) => pending.applied(),
            Err(error) => pending.failed(error),
        }
        result
    }

    pub async fn put_many(self, entries: &[(&[u8], Vec<u8>)]) -> Result<(), Error> {
        let begun =
            entries.iter().map(|(key, value)| self.journal.begin_put(self.client, key, value));
        let begun: Vec<_> = begun.collect();
        let result = self.tree.put_many(entries).await;
        for (position, pending) in begun.into_iter().enumerate() {
            match &result {
                Ok(()) => pending.applied(),
                Err(Error::Partial { written, .. }) if position < *written => pending.applied(),
                Err(error) => pending.failed(error),
            }
        }
        result
    }

    pub async fn delete(self, key: &[u8]) -> Result<(), Error> {
        let pending = self.journal.begin(self.client, key, Found::Anything, Left::Nothing);
        let result = self.tree.delete(key).await;
        match &result {
            Ok(true) => pending.returned(Found::Something, Left::Nothing),
            Ok(false) => pending.returned(Found::Nothing, Left::Unchanged),
            Err(error) => pending.failed(error),
        }
        result.map(drop)
    }

    /// Deletes distinct keys. If it stops part-way, nobody knows which of them have gone.
    pub async fn delete_many(self, keys: &[&[u8]]) -> Result<(), Error> {
        let begin = |key| self.journal.begin(self.client, key, Found::Anything, Left::Nothing);
        let begun = Vec::from_iter(keys.iter().copied().map(begin));
        match self.tree.delete_many(keys).await {
            Ok(_) => begun.into_iter().for_each(Pending::applied),
            Err(Error::PartlyDeleted { cause, .. }) => return Err(*cause),
            Err(error) => {
                begun.into_iter().for_each(|pending| pending.failed(&error));
                return Err(error);
            }
        }
        Ok(())
    }

    pub async fn swap(
        self,
        key: &[u8],
        old: Option<&[u8]>,
        new: Option<&[u8]>,
    ) -> Result<(), Error> {
        let pending =
            self.journal.begin(self.client, key, value_of(old).into(), value_of(new).into());
        let result = self.tree.compare_and_swap(key, old, new).await;
        match &result {
            Ok(Ok(())) => pending.applied(),
            Ok(Err(mismatch)) => {
                assert_ne!(
                    mismatch.found.as_deref(),
                    old,
                    "a swap found what it expected, and failed"
                );
                pending.returned(value_of(mismatch.found.as_ref()).into(), Left::Unchanged);
            }
            Err(error) => pending.failed(error),
        }
        result.map(drop)
    }

    /// Gives how many entries the scan yielded.
    pub async fn scan(self, plan: ScanPlan) -> Result<usize, Error> {
        let (low, high) = &plan.range;
        let mut scan =
            self.tree.range((low.as_ref().map(|k| &k[..]), high.as_ref().map(|k| &k[..])));
        if plan.reverse {
            scan = scan.rev();
        }
        if let Some(limit) = plan.limit {
            scan = scan.limit(limit);
        }
        if plan.keys_only {
            self.follow(plan, scan.keys().map_ok(|key| (key, Found::Something))).await
        } else {
            let found = |(key, value): (Bytes, Bytes)| (key, Found::Exactly(Value::of(&value)));
            self.follow(plan, scan.map_ok(found)).await
        }
    }

    async fn follow(
        self,
        ScanPlan { range, reverse, limit, .. }: ScanPlan,
        entries: impl Stream<Item = Result<(Bytes, Found), Error>>,
    ) -> Result<usize, Error> {
        let (client, start) = (self.client, self.journal.tick());
        let scan =
            Scan { client, start, end: start, range, reverse, entries: vec![], exhausted: false };
        let mut scanning = Scanning { journal: self.journal, scan };
        let mut entries = std::pin::pin!(entries);
        while let Some((key, found)) = entries.next().await.transpose()? {
            scanning.scan.entries.push((key.to_vec(), found));
        }
        let yielded = scanning.scan.entries.len();
        assert!(limit.is_none_or(|limit| yielded <= limit), "a scan went past its limit");
        scanning.scan.exhausted = limit != Some(yielded);
        Ok(yielded)
    }
}
