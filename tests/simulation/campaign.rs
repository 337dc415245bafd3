//! Plays many seeds on all cores, and reports those that fail and the rare paths taken.

use std::cell::RefCell;
use std::fmt;
use std::ops::Range;
use std::panic::{self, catch_unwind};
use std::sync::Once;

use farleaf_common::probe::{self, Mark, Rule};
use parking_lot::Mutex;

use crate::run;
use crate::scenario::Subject;

/// How the seeds of a campaign are played.
#[derive(Clone, Copy, Debug)]
pub struct Setting {
    pub faults: bool,
    /// A safety rule to take out.
    pub without: Option<Rule>,
}

pub struct Failure {
    pub seed: u64,
    pub setting: Setting,
    pub message: String,
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { seed, setting, message } = self;
        write!(f, "seed {seed} failed: {message}\nreplay it with: scripts/simulate seed {seed}")?;
        if setting.faults {
            write!(f, " --faults")?;
        }
        setting.without.map_or(Ok(()), |rule| write!(f, " --without {rule:?}"))
    }
}

thread_local! {
    /// While a seed is being played on this thread, where its first panic is kept.
    static CAUGHT: RefCell<Option<String>> = const { RefCell::new(None) };
}

impl Setting {
    /// Plays one seed. Gives a hash of all that happened in it.
    pub fn play(self, seed: u64) -> Result<u64, Failure> {
        static HOOK: Once = Once::new();
        HOOK.call_once(|| {
            let usual = panic::take_hook();
            panic::set_hook(Box::new(move |panic| {
                CAUGHT.with_borrow_mut(|caught| match caught {
                    Some(message) if message.is_empty() => *message = panic.to_string(),
                    _ => usual(panic),
                });
            }));
        });
        CAUGHT.set(Some(String::new()));
        probe::take_out(self.without);
        let played = catch_unwind(|| run::play(seed, self.faults, false));
        probe::take_out(None);
        let message = CAUGHT.take().unwrap_or_default();
        played.map_err(|_| Failure { seed, setting: self, message })
    }

    /// Plays `seeds` until `max_failures` of them have failed.
    pub fn campaign(self, seeds: impl Iterator<Item = u64> + Send, max_failures: usize) -> Outcome {
        let (seeds, outcome) = (Mutex::new(seeds), Mutex::new(Outcome::default()));
        let next = || seeds.lock().next().filter(|_| outcome.lock().failures.len() < max_failures);
        let work = || {
            while let Some(seed) = next() {
                let before: Vec<_> = Mark::ALL.iter().copied().map(probe::count).collect();
                let played = self.play(seed);
                let outcome = &mut *outcome.lock();
                outcome.seeds += 1;
                outcome.failures.extend(played.err());
                for &mark in Mark::ALL {
                    let is_new = probe::count(mark) > before[mark as usize];
                    outcome.marks.0[mark as usize] += u64::from(is_new);
                }
            }
        };
        std::thread::scope(|scope| {
            for _ in 0..std::thread::available_parallelism().map_or(1, usize::from) {
                scope.spawn(work);
            }
        });
        let mut outcome = outcome.into_inner();
        outcome.failures.sort_by_key(|failure| failure.seed);
        outcome.failures.truncate(max_failures);
        outcome
    }
}

#[derive(Default)]
pub struct Outcome {
    pub seeds: u64,
    pub failures: Vec<Failure>,
    pub marks: Marks,
}

/// For each rare path, how many seeds took it.
pub struct Marks([u64; Mark::ALL.len()]);

impl Default for Marks {
    fn default() -> Self {
        Self([0; Mark::ALL.len()])
    }
}

impl Marks {
    pub fn seeds(&self, mark: Mark) -> u64 {
        self.0[mark as usize]
    }
}

/// Plays `seeds` with faults, and unless `only_faults` without them, telling `progress` how many have
/// passed. Fails if any seed does, or if some rare path was never taken. The numbers count only the
/// seeds of the `subject`.
pub fn both_ways(
    seeds: Range<u64>,
    subject: Subject,
    only_faults: bool,
    progress: impl Fn(u64),
) -> Result<[Outcome; 2], String> {
    const STRIDE: u64 = 5000;
    const MAX_REPORTED: usize = 8;
    let mut outcomes = [Outcome::default(), Outcome::default()];
    for from in seeds.clone().step_by(STRIDE as usize) {
        let mut reports = Vec::new();
        for (faults, total) in [false, true].into_iter().zip(&mut outcomes).skip(only_faults.into())
        {
            let part = from..seeds.end.min(from + STRIDE);
            let part = part.map(|seed| subject.seed(seed));
            let outcome = Setting { faults, without: None }.campaign(part, MAX_REPORTED);
            reports.extend(outcome.failures.iter().map(Failure::to_string));
            total.seeds += outcome.seeds;
            total.marks.0.iter_mut().zip(outcome.marks.0).for_each(|(sum, more)| *sum += more);
        }
        if !reports.is_empty() {
            return Err(reports.join("\n\n"));
        }
        progress(outcomes[1].seeds);
    }
    let is_missed = |mark: &&Mark| outcomes.iter().all(|outcome| outcome.marks.seeds(**mark) == 0);
    match Mark::ALL
        .iter()
        .filter(|mark| subject.requires(**mark))
        .filter(is_missed)
        .collect::<Vec<_>>()
    {
        missed if missed.is_empty() => Ok(outcomes),
        missed => Err(format!("no seed took these rare paths: {missed:?}")),
    }
}
