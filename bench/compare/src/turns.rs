//! Contenders' turns at a workload. Every result of every contender is checked.

use std::cell::Cell;
use std::fmt::Debug;
use std::pin::pin;
use std::time::{Duration, Instant};

use farleaf::AsyncTree;
use farleaf_bench::workload::{Store, Workload};
use farleaf_bench::{Halt, Task};
use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, TryStreamExt};

use crate::Result;

/// A turn begins untimed, to win back the CPU's caches from the contender before.
pub const WARM_UP: Duration = Duration::from_millis(100);
pub const TURN: Duration = Duration::from_millis(200);

/// The operations between two readings of the clock.
const STRIDE: u64 = 256;

/// Gives each of `count` contenders a turn in each round, starting with another each time. `turn`
/// is given the contender and the round. Returns each contender's rates, by round.
pub fn take_turns(
    rounds: u64,
    count: usize,
    mut turn: impl FnMut(usize, u64) -> Result<f64>,
) -> Result<Vec<Vec<f64>>> {
    let mut rates = vec![Vec::new(); count];
    for round in 0..rounds {
        for contender in (0..count).map(|place| (place + round as usize) % count) {
            rates[contender].push(turn(contender, round)?);
        }
    }
    Ok(rates)
}

/// Takes turns at one workload. Within a round, all contenders have the same seed.
pub fn race<'a>(
    rounds: u64,
    contenders: &[&dyn Contender],
    workload: impl Fn() -> Workload<'a>,
) -> Result<Vec<Vec<f64>>> {
    take_turns(rounds, contenders.len(), |n, round| contenders[n].turn(workload(), round))
}

/// Takes up to `steps` steps of a task that blocks, and returns the operations done.
pub fn run(task: &mut impl Task, steps: u64) -> Result<u64> {
    let mut ops = 0;
    for _ in 0..steps {
        match pin!(task.step()).now_or_never() {
            Some(Ok(done)) if done.wrong == 0 => ops += done.ops,
            Some(Err(Halt::Finished)) => break,
            other => return went_wrong(other),
        }
    }
    Ok(ops)
}

#[cold]
fn went_wrong<T>(step: impl Debug) -> Result<T> {
    Err(format!("an operation went wrong: {step:?}").into())
}

pub trait Contender {
    /// Takes one turn at `workload`, and returns the rate.
    fn turn(&self, workload: Workload<'_>, seed: u64) -> Result<f64>;
}

impl<S: Store> Contender for S {
    fn turn(&self, workload: Workload<'_>, seed: u64) -> Result<f64> {
        let mut worker = workload.worker(self, 0, 1, seed);
        let steps = STRIDE.div_ceil(workload.batch as u64);
        let mut run_for = |length| {
            let (start, mut ops) = (Instant::now(), 0);
            while start.elapsed() < length {
                ops += run(&mut worker, steps)?;
            }
            Ok(ops as f64 / start.elapsed().as_secs_f64())
        };
        run_for(WARM_UP).and_then(|_: f64| run_for(TURN))
    }
}

/// A store that is given this many keys at a time.
pub struct Batched<'a, S>(pub &'a S, pub usize);

impl<S: Store> Contender for Batched<'_, S> {
    fn turn(&self, mut workload: Workload<'_>, seed: u64) -> Result<f64> {
        workload.batch = self.1;
        self.0.turn(workload, seed)
    }
}

/// A tree with this many operations in flight, on one thread.
pub struct InFlight(pub AsyncTree, pub usize);

impl InFlight {
    /// Runs `workload` until `is_enough` says so of the operations done, and returns their number.
    pub fn run(
        &self,
        workload: &Workload<'_>,
        seed: u64,
        is_enough: impl Fn(u64) -> bool,
    ) -> Result<u64> {
        let (depth, ops, is_over) = (self.1 as u64, Cell::new(0), Cell::new(false));
        let work = async |number| {
            let mut worker = workload.worker(&self.0, number, depth, seed);
            while !is_over.get() {
                match worker.step().await {
                    Ok(done) if done.wrong == 0 => ops.set(ops.get() + done.ops),
                    other => return went_wrong(other),
                }
                if ops.get().is_multiple_of(STRIDE) {
                    is_over.set(is_enough(ops.get()));
                }
            }
            Ok(())
        };
        farleaf::block_on(FuturesUnordered::from_iter((0..depth).map(work)).try_collect::<()>())?;
        Ok(ops.get())
    }
}

impl Contender for InFlight {
    fn turn(&self, workload: Workload<'_>, seed: u64) -> Result<f64> {
        let run_for = |length, seed| {
            let start = Instant::now();
            let ops = self.run(&workload, seed, |_| start.elapsed() >= length)?;
            Ok(ops as f64 / start.elapsed().as_secs_f64())
        };
        // With one seed, the timed part would find the warm-up's keys in the caches.
        run_for(WARM_UP, !seed).and_then(|_: f64| run_for(TURN, seed))
    }
}

#[cfg(test)]
mod tests {
    use farleaf_bench::workload::Op;
    use memory_server::FabricKind;

    use super::*;
    use crate::data::Entries;
    use crate::loaded::Loaded;

    #[test]
    fn each_round_starts_with_another_contender() {
        let mut clock = 0.0;
        let times = take_turns(2, 3, |_, _| {
            clock += 1.0;
            Ok(clock)
        });
        assert_eq!(times.unwrap(), [[1.0, 6.0], [2.0, 4.0], [3.0, 5.0]]);
    }

    #[test]
    fn a_missing_key_fails_any_kind_of_turn() {
        let loaded = Loaded::empty(Entries::WORDS.data(100).unwrap()).unwrap();
        loaded.data.load_part(&loaded.tree, 0..50).unwrap();
        let in_flight = InFlight(loaded.connect(FabricKind::Tcp).unwrap().1.as_async(), 4);
        for contender in [&loaded.tree as &dyn Contender, &Batched(&loaded.tree, 4), &in_flight] {
            let error = contender.turn(loaded.data.uniform(Op::Read), 0).unwrap_err();
            assert!(error.to_string().contains("went wrong"), "{error}");
        }
    }
}
