//! Transactions, expiry and plain operations, all on the same few keys of two trees.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use farleaf::{AsyncClient, AsyncTransaction, AsyncTree, Bytes, Error, TimeToLive};
use farleaf_tests::history::serial::{self, CELLS, Event, Lifetime, Read, Write};
use fastrand::Rng;
use futures_util::TryStreamExt;
use futures_util::future::join_all;
use parking_lot::Mutex;

use crate::faults::Call;
use crate::host::SimHost;
use crate::run::Run;
use crate::scenario::pick;
use crate::trees;

const TREES: [&str; 2] = ["x", "y"];
/// Each cell's tree and key. Some keys are too long for a bucket, and one is a leaf's low fence.
const KEYS: [(usize, &str); CELLS] = [
    (0, "a"),
    (1, "a"),
    (0, "b"),
    (0, "c, and then so much more that it lies in a record"),
    (1, ""),
    (0, "d"),
    (0, "e"),
    (1, "counter"),
];
const COUNTER: usize = CELLS - 1;

/// What a run does with the cells.
#[derive(Clone, Copy, Debug)]
pub struct Mix {
    /// How many of them it uses, besides the counter.
    pub cells: usize,
    pub transaction_percent: u8,
    /// Of the other actions, how many only read.
    pub reading_percent: u8,
    pub expiring_percent: u8,
    /// The most by which one client's wall clock is ahead of another's.
    pub skew: Duration,
}

#[derive(Default)]
pub struct Log {
    ticks: AtomicU64,
    additions: AtomicU64,
    events: Mutex<Vec<Event>>,
}

impl Log {
    /// Fails unless the history is strictly serializable.
    pub fn check(&self) -> Result<Vec<Event>, String> {
        let events = std::mem::take(&mut *self.events.lock());
        serial::check(&events).map(|()| events)
    }
}

/// An operation in flight. If it is dropped, its outcome is unknown.
struct Pending<'a> {
    cells: &'a Cells<'a>,
    event: Event,
}

impl Pending<'_> {
    /// Records the event, once `fill` has put in what it returned. A failure may leave none.
    fn settle<T>(mut self, call: Call, result: Result<T, Error>, fill: impl FnOnce(&mut Event, T)) {
        let Cells { run, .. } = *self.cells;
        if result.as_ref().is_err_and(|error| !error.is_outcome_unknown()) {
            self.event.writes.clear();
        }
        let Some(returned) = run.judge(call, result) else { return };
        fill(&mut self.event, returned);
        let (now, skew) =
            (self.cells.clock(), run.scenario.mix.map_or(0, |it| it.skew.as_millis() as u64));
        (self.event.end, self.event.clocks.1) =
            (Some(run.cells.ticks.fetch_add(1, Relaxed)), now + skew);
        for (_, write) in &mut self.event.writes {
            if let Write::Put(_, Some(life)) | Write::Relive(Some(life)) = write {
                let late = now - self.event.clocks.0;
                *life = *life.start()..=life.start() + late + 2;
            }
        }
    }
}

impl Drop for Pending<'_> {
    fn drop(&mut self) {
        self.cells.run.cells.events.lock().push(std::mem::take(&mut self.event));
    }
}

/// One client's way to the cells.
pub struct Cells<'a> {
    pub run: &'a Run,
    pub client: &'a AsyncClient,
    pub host: &'a SimHost,
    pub trees: &'a [AsyncTree; 2],
}

pub async fn open(run: &Run, client: &AsyncClient, number: u32) -> Result<[AsyncTree; 2], Error> {
    let open = |name| trees::open(run, client, number, name);
    Ok([open(TREES[0]).await?, open(TREES[1]).await?])
}

/// The number in a value's first word, which is stored as a counter is.
fn seen(value: Option<&Bytes>) -> Read {
    let number = |value: &Bytes| i64::from_be_bytes(*value.first_chunk().unwrap()) ^ i64::MIN;
    value.map_or(Read::Absent, |value| Read::Exactly(number(value)))
}

fn presence(is_there: bool) -> Read {
    if is_there { Read::Present } else { Read::Absent }
}

/// A value that nothing else writes.
struct Fresh {
    number: i64,
    bytes: Vec<u8>,
    ttl: Option<Duration>,
}

impl Cells<'_> {
    /// The client's wall clock, in milliseconds.
    fn clock(&self) -> u64 {
        farleaf_fabric::Host::wall_clock(self.host).as_millis() as u64
    }

    fn at(&self, cell: usize) -> (&AsyncTree, &'static str) {
        (&self.trees[KEYS[cell].0], KEYS[cell].1)
    }

    fn begin(&self, reads: &[(usize, Read)], writes: &[(usize, Write)]) -> Pending<'_> {
        let (start, clocks) =
            (self.run.cells.ticks.fetch_add(1, Relaxed), (self.clock(), u64::MAX));
        Pending {
            cells: self,
            event: Event { start, end: None, clocks, reads: reads.into(), writes: writes.into() },
        }
    }

    fn lifetime(&self, ttl: Option<Duration>) -> Lifetime {
        ttl.map(|ttl| self.clock() + ttl.as_millis() as u64..=u64::MAX)
    }

    fn fresh(&self, rng: &mut Rng, mix: Mix) -> Fresh {
        let number = i64::from(self.run.serial());
        let mut bytes = (number ^ i64::MIN).to_be_bytes().to_vec();
        if rng.u8(..100) < self.run.scenario.long_value_percent {
            bytes.resize(rng.usize(8..120), 7);
        }
        let ttl = Duration::from_millis(rng.u64(..2 << rng.clone().u32(..7)));
        Fresh { number, bytes, ttl: (rng.u8(..100) < mix.expiring_percent).then_some(ttl) }
    }

    pub async fn act(&self, rng: &mut Rng, mix: Mix) {
        let cell = rng.usize(..mix.cells);
        if rng.u8(..100) < mix.transaction_percent {
            self.transact(rng, mix).await;
        } else if rng.u8(..100) >= mix.reading_percent {
            self.write(rng, mix, cell).await;
        } else if rng.u8(..8) > 0 {
            self.get(cell).await;
        } else if rng.bool() {
            let ((tree, key), pending) = (self.at(cell), self.begin(&[], &[]));
            pending.settle(Call::Reads, tree.time_to_live(key).await, |event, ttl| {
                event.reads.push((cell, presence(ttl != TimeToLive::Absent)));
            });
        } else {
            self.scan(KEYS[cell].0).await;
        }
    }

    async fn get(&self, cell: usize) {
        let ((tree, key), pending) = (self.at(cell), self.begin(&[], &[]));
        pending.settle(Call::Reads, tree.get(key).await, |event, value| {
            event.reads.push((cell, seen(value.as_ref())));
        });
    }

    /// A scan reads each key at some moment of its own.
    async fn scan(&self, tree: usize) {
        let cells = (0..CELLS).filter(|&cell| KEYS[cell].0 == tree);
        let pending = Vec::from_iter(cells.map(|cell| (cell, self.begin(&[], &[]))));
        let entries: Result<Vec<_>, _> = self.trees[tree].iter().try_collect().await;
        for (cell, pending) in pending {
            pending.settle(Call::Reads, entries.clone(), |event, entries| {
                let entry = entries.iter().find(|(key, _)| *key == KEYS[cell].1);
                event.reads.push((cell, seen(entry.map(|entry| &entry.1))));
            });
        }
    }

    async fn write(&self, rng: &mut Rng, mix: Mix, cell: usize) {
        let ((tree, key), Fresh { number, bytes, ttl }) = (self.at(cell), self.fresh(rng, mix));
        let put = [(cell, Write::Put(number, self.lifetime(ttl)))];
        match rng.u8(..10) {
            0 => {
                let pending = self.begin(&[], &[(cell, Write::Delete)]);
                let deleted = match rng.bool() {
                    true => tree.delete(key).await,
                    false => tree.delete_many(&[key]).await.map(|count| count == 1),
                };
                pending.settle(Call::Removes, deleted, |event, was| {
                    event.reads.push((cell, presence(was)))
                });
            }
            1 | 2 if self.run.cells.additions.load(Relaxed) < 58 => {
                join_all((0..pick(rng, &[1, 1, 1, 3])).map(|_| self.add())).await;
            }
            3 => {
                let pending = self
                    .begin(&[(cell, Read::Present)], &[(cell, Write::Relive(self.lifetime(ttl)))]);
                let was = match ttl {
                    Some(ttl) => tree.expire(key, ttl).await,
                    None => tree.persist(key).await,
                };
                pending.settle(Call::Allocates, was, |event, was| event.reads[0].1 = presence(was));
            }
            4 | 5 => {
                let old = if rng.bool() {
                    self.run.judge(Call::Reads, tree.get(key).await)
                } else {
                    None
                };
                let (old, put) = (old.flatten(), [(cell, Write::Put(number, self.lifetime(ttl)))]);
                let pending = self.begin(&[(cell, seen(old.as_ref()))], &put);
                let swapped = match ttl {
                    Some(ttl) => {
                        tree.compare_and_swap_expiring(key, old.as_deref(), &bytes, ttl).await
                    }
                    None => tree.compare_and_swap(key, old.as_deref(), Some(&bytes)).await,
                };
                pending.settle(Call::Allocates, swapped, |event, swapped| {
                    if let Err(mismatch) = swapped {
                        (event.reads[0].1, event.writes) =
                            (seen(mismatch.found.as_ref()), Vec::new());
                    }
                });
            }
            _ => {
                let pending = self.begin(&[], &put);
                let done = match ttl {
                    Some(ttl) => tree.put_expiring(key, bytes, ttl).await,
                    None if rng.u8(..4) == 0 => tree.put_many(&[(key, bytes)]).await,
                    None => tree.put(key, bytes).await,
                };
                pending.settle(Call::Allocates, done, |_, ()| {});
            }
        }
    }

    async fn add(&self) {
        let (tree, key) = self.at(COUNTER);
        let amount = 1 << self.run.cells.additions.fetch_add(1, Relaxed);
        let pending = self.begin(&[], &[(COUNTER, Write::Add(amount))]);
        pending.settle(Call::Allocates, tree.increment(key, amount).await, |event, sum| {
            let old = if sum == amount { Read::Absent } else { Read::Exactly(sum - amount) };
            event.reads.push((COUNTER, old));
        });
    }

    async fn transact(&self, rng: &mut Rng, mix: Mix) {
        let (reads, writes) =
            pick(rng, &[(1, 1), (1, 1), (2, 2), (2, 1), (0, 2), (2, 0), (3, 0), (3, 3)]);
        let [reads, writes] = [reads, writes].map(|count| rng.choose_multiple(0..mix.cells, count));
        let gives_up = rng.u8(..6) == 0;
        let (recorded, seed) = (Mutex::new(self.begin(&[], &[])), rng.u64(..));
        let (pending, reads, writes) = (&recorded, &reads, &writes);
        let body = |tx: AsyncTransaction| async move {
            let mut rng = Rng::with_seed(seed);
            // No earlier run can commit any more.
            pending.lock().event.writes.clear();
            let (mut read, mut written) = (Vec::new(), Vec::new());
            for &cell in reads {
                let (tree, key) = self.at(cell);
                read.push((cell, seen(tx.get(tree, key).await.map_err(Some)?.as_ref())));
            }
            for &cell in writes {
                let ((tree, key), Fresh { number, bytes, ttl }) =
                    (self.at(cell), self.fresh(&mut rng, mix));
                let (mut write, is_delete) =
                    (Write::Put(number, self.lifetime(ttl)), rng.u8(..8) == 0);
                let done = match ttl {
                    _ if is_delete => tx.delete(tree, key).map(|()| write = Write::Delete),
                    Some(ttl) => tx.put_expiring(tree, key, bytes, ttl),
                    None => tx.put(tree, key, bytes),
                };
                written.push((cell, done.map(|()| write).map_err(Some)?));
            }
            let event = &mut pending.lock().event;
            (event.reads, event.writes) = (read, if gives_up { Vec::new() } else { written });
            if gives_up { Err(None) } else { Ok(()) }
        };
        let result = self.client.transact(body).await.or_else(|error| error.map_or(Ok(()), Err));
        recorded.into_inner().settle(Call::Allocates, result, |_, ()| {});
    }

    /// Reads every cell, and checks the trees.
    pub async fn inspect(&self) {
        for cell in 0..CELLS {
            self.get(cell).await;
        }
        for (index, tree) in self.trees.iter().enumerate() {
            self.scan(index).await;
            let report = tree.check().await.expect("checking the cells");
            assert!(report.ok(), "check of the cells: {:?}", report.problems);
        }
    }
}
