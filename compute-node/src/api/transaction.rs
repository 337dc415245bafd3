//! Transactions: several reads and writes that take effect at one instant, or not at all.

use std::sync::Arc;
use std::time::Duration;

use farleaf_common::probe::{Rule, follows};
use farleaf_fabric::fork::Bound;
use farleaf_fabric::sync::Mutex;
use futures_util::FutureExt;
use futures_util::future::join_all;

use super::detached::{Detached, unless_forked};
use super::edits::expiry_in;
use super::{AsyncClient, AsyncTree, Client, Tree, block_on};
use crate::cluster::op::{Op, pause};
use crate::format::note::{Birth, Held};
use crate::index::Index;
use crate::index::ledger::Ledger;
use crate::index::transaction::Footprint;
use crate::{Bytes, Error, Result};

/// The most times that a transaction's closure is run.
pub const MAX_TRANSACTION_RUNS: u32 = 1000;

const FIRST_PAUSE: Duration = Duration::from_micros(20);
const LONGEST_PAUSE: Duration = Duration::from_millis(10);

/// The reads and writes of one run of the closure that [`Client::transact`] was given.
///
/// A get sees the transaction's own writes, and gives the same value each time.
pub struct Transaction(AsyncTransaction);

/// As [`Transaction`], for [`AsyncClient::transact`]. Its gets may run side by side.
#[derive(Clone)]
pub struct AsyncTransaction(Arc<Bound<Run>>);

struct Run {
    ledger: Arc<Ledger>,
    /// Taken when the closure returns.
    footprint: Mutex<Option<Footprint>>,
}

impl Transaction {
    /// A key's value. The transaction commits only if that is still its value then.
    pub fn get(&mut self, tree: &Tree, key: impl AsRef<[u8]>) -> Result<Option<Bytes>> {
        block_on(self.0.get(&tree.as_async(), key))
    }

    /// As [`get`](Self::get), for keys whose reads share their round trips.
    pub fn get_many<K: AsRef<[u8]>>(
        &mut self,
        tree: &Tree,
        keys: &[K],
    ) -> Result<Vec<Option<Bytes>>> {
        block_on(self.0.get_many(&tree.as_async(), keys))
    }

    /// Sets a key's value when the transaction commits.
    pub fn put(
        &mut self,
        tree: &Tree,
        key: impl AsRef<[u8]>,
        value: impl AsRef<[u8]>,
    ) -> Result<()> {
        self.0.put(&tree.as_async(), key, value)
    }

    /// As [`put`](Self::put), for a value that expires `ttl` after this call.
    pub fn put_expiring(
        &mut self,
        tree: &Tree,
        key: impl AsRef<[u8]>,
        value: impl AsRef<[u8]>,
        ttl: Duration,
    ) -> Result<()> {
        self.0.put_expiring(&tree.as_async(), key, value, ttl)
    }

    /// Deletes a key when the transaction commits.
    pub fn delete(&mut self, tree: &Tree, key: impl AsRef<[u8]>) -> Result<()> {
        self.0.delete(&tree.as_async(), key)
    }
}

impl AsyncTransaction {
    /// See [`Transaction::get`].
    pub async fn get(&self, tree: &AsyncTree, key: impl AsRef<[u8]>) -> Result<Option<Bytes>> {
        let (index, key) = (self.own(tree.0.index().await?)?, key.as_ref());
        if let Some(known) = self.with(|footprint| Ok(footprint.value_of(index, key)))? {
            return Ok(known);
        }
        let value = tree.get(key).await?;
        self.with(|footprint| footprint.note_read(index, key, value))
    }

    /// See [`Transaction::get_many`].
    pub async fn get_many<K: AsRef<[u8]>>(
        &self,
        tree: &AsyncTree,
        keys: &[K],
    ) -> Result<Vec<Option<Bytes>>> {
        let (index, values) = (self.own(tree.0.index().await?)?, tree.get_many(keys).await?);
        self.with(|footprint| {
            let read = keys.iter().zip(values);
            read.map(|(key, value)| footprint.note_read(index, key.as_ref(), value)).collect()
        })
    }

    /// See [`Transaction::put`].
    pub fn put(
        &self,
        tree: &AsyncTree,
        key: impl AsRef<[u8]>,
        value: impl AsRef<[u8]>,
    ) -> Result<()> {
        self.write(tree, key.as_ref(), Some(value.as_ref()), None)
    }

    /// See [`Transaction::put_expiring`].
    pub fn put_expiring(
        &self,
        tree: &AsyncTree,
        key: impl AsRef<[u8]>,
        value: impl AsRef<[u8]>,
        ttl: Duration,
    ) -> Result<()> {
        self.write(tree, key.as_ref(), Some(value.as_ref()), Some(ttl))
    }

    /// See [`Transaction::delete`].
    pub fn delete(&self, tree: &AsyncTree, key: impl AsRef<[u8]>) -> Result<()> {
        self.write(tree, key.as_ref(), None, None)
    }

    fn write(
        &self,
        tree: &AsyncTree,
        key: &[u8],
        value: Option<&[u8]>,
        ttl: Option<Duration>,
    ) -> Result<()> {
        // This waits only for a handle's first use after a fork.
        let index = self.own(tree.0.index_now()?)?;
        index.shape.admit(key, value.unwrap_or_default())?;
        let expiry = ttl.map(|ttl| expiry_in(index, ttl)).transpose()?;
        let new = value.map(|value| Held { value: value.into(), expiry });
        self.with(|footprint| footprint.note(index, key, |touch| touch.written = Some(new)))
    }

    fn run(&self) -> Result<&Run> {
        self.0.get().ok_or(Error::Forked)
    }

    fn with<T>(&self, change: impl FnOnce(&mut Footprint) -> Result<T>) -> Result<T> {
        let is_over =
            || Error::invalid("a transaction cannot be used after its closure has returned");
        change(self.run()?.footprint.lock().as_mut().ok_or_else(is_over)?)
    }

    fn own<'a>(&self, index: &'a Arc<Index>) -> Result<&'a Arc<Index>> {
        if Arc::ptr_eq(&index.cluster, &self.run()?.ledger.cluster) {
            return Ok(index);
        }
        Err(Error::invalid("a transaction can use only trees that its own client opened"))
    }
}

/// What lasts from one run of a closure to the next.
struct Runs {
    ledger: Bound<Arc<Ledger>>,
    op: Op,
    birth: Birth,
    count: u32,
    has_reaped: bool,
}

impl Runs {
    async fn new(client: &AsyncClient) -> Result<Self> {
        let ledger = client.0.catalog().await?.ledger.clone();
        let (op, clock) = (Op::new(&ledger.cluster), ledger.cluster.host.wall_clock());
        let (ledger, birth) = (Bound::new(ledger), Birth(clock.as_micros() as u64));
        Ok(Self { ledger, op, birth, count: 0, has_reaped: false })
    }

    fn begin(&self) -> AsyncTransaction {
        let (ledger, footprint) = (self.ledger.peek().clone(), Some(Footprint::default()).into());
        AsyncTransaction(Arc::new(Bound::new(Run { ledger, footprint })))
    }

    /// Commits a run, or only its reads unless it `succeeded`. Says whether that ends the transaction.
    async fn end(&mut self, run: AsyncTransaction, succeeded: bool) -> Result<bool> {
        if !succeeded && !follows(Rule::ErrorCommitsItsReads) {
            return Ok(true);
        }
        let Run { ledger, footprint } = run.run()?;
        let (cluster, birth) = (&ledger.cluster, self.birth);
        let footprint = footprint.lock().take().unwrap_or_default();
        let footprint = if succeeded { footprint } else { footprint.reads_only() };
        let to_reap = if self.has_reaped { Vec::new() } else { footprint.expiring_trees() };
        // A child that inherits this future must not drop them.
        let to_reap = Bound::new(to_reap);
        let commit = |ledger, cancel| footprint.commit(ledger, birth, cancel);
        match Detached::on(cluster, ledger, commit).await {
            Ok(true) => return Ok(true),
            Ok(false) => {}
            Err(Error::PoolFull { .. }) if !to_reap.peek().is_empty() => {
                self.has_reaped = true;
                let reap = async |tree: Arc<Index>| tree.reap_for_room().await;
                let reaping = join_all(Vec::from_iter(to_reap.peek().iter().cloned().map(reap)));
                return Detached::new(cluster, reaping.map(|_| Ok(false))).await;
            }
            Err(error) => return Err(error),
        }
        self.count += 1;
        if self.count == MAX_TRANSACTION_RUNS || self.op.is_late(cluster) {
            return Err(Error::Conflict { runs: self.count });
        }
        let longest = LONGEST_PAUSE.min(FIRST_PAUSE * (1 << self.count.min(16)));
        unless_forked(pause(cluster, longest).map(|()| Ok(false))).await
    }
}

impl Client {
    /// Runs `body`, and makes all its reads and writes take effect at one instant.
    ///
    /// If another write gets in between, `body` is run again, so it should have no other effects.
    /// If it fails nothing is written, and its error is returned once the values that it read are
    /// known to have held together.
    ///
    /// ```
    /// # let cluster = memory_server::LocalCluster::start(1)?;
    /// # let client = farleaf::Client::connect(cluster.url())?;
    /// let names = client.open_tree("names")?;
    /// names.put("old", "inode 7")?;
    /// let moved = client.transact(|tx| {
    ///     let Some(inode) = tx.get(&names, "old")? else { return Ok(false) };
    ///     tx.delete(&names, "old")?;
    ///     tx.put(&names, "new", &inode)?;
    ///     Ok::<_, farleaf::Error>(true)
    /// })?;
    /// assert!(moved && names.get("new")?.unwrap() == "inode 7");
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn transact<T, E: From<Error>>(
        &self,
        mut body: impl FnMut(&mut Transaction) -> Result<T, E>,
    ) -> Result<T, E> {
        let mut runs = block_on(Runs::new(&self.0))?;
        loop {
            let mut run = Transaction(runs.begin());
            let result = body(&mut run);
            if block_on(runs.end(run.0, result.is_ok()))? {
                return result;
            }
        }
    }
}

impl AsyncClient {
    /// See [`Client::transact`]. If the future is dropped, the transaction may still commit, but
    /// not after any write to its keys that begins later.
    ///
    /// ```
    /// # let cluster = memory_server::LocalCluster::start(1)?;
    /// # farleaf::block_on(async {
    /// # let client = farleaf::AsyncClient::connect(cluster.url()).await?;
    /// let tree = &client.open_tree("t").await?;
    /// client.transact(|tx| async move {
    ///     let a = tx.get(tree, "a").await?;
    ///     tx.put(tree, "b", a.unwrap_or_default())
    /// }).await
    /// # })?;
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub async fn transact<T, E: From<Error>, F: Future<Output = Result<T, E>>>(
        &self,
        mut body: impl FnMut(AsyncTransaction) -> F,
    ) -> Result<T, E> {
        let mut runs = Runs::new(self).await?;
        loop {
            let run = runs.begin();
            let result = body(run.clone()).await;
            if runs.end(run, result.is_ok()).await? {
                return result;
            }
        }
    }
}
