//! Races with a sweep that workers at random seldom bring about. One may be played in order, with
//! its timing drawn from the seed, before the workers start.

mod orphan;
mod straggler;

use std::time::Duration;

use farleaf_common::probe::{self, Mark};
use fastrand::Rng;

use crate::run::Run;

/// The number in histories of a prologue's clients.
const PLAYER: u32 = 98;

#[derive(Clone, Copy, Debug)]
pub enum Prologue {
    Orphan,
    Straggler,
}

impl Prologue {
    pub async fn play(self, run: &Run, rng: &mut Rng) {
        match self {
            Self::Orphan => orphan::play(run, rng).await,
            Self::Straggler => straggler::play(run, rng).await,
        }
    }
}

/// Completes just after any client next takes a rare path.
async fn next(run: &Run, mark: Mark) {
    let before = probe::count(mark);
    while probe::count(mark) == before {
        run.cluster.sim.sleep(Duration::from_nanos(200)).await;
    }
}
