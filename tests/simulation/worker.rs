//! One task of one client, drawing action after action.
//!
//! All workers follow one focus, which sweeps across the keys once in each phase. Phases take turns
//! to grow and to shrink the tree, so that nodes split and merge where everyone is working.

use std::ops::Bound;
use std::sync::Arc;
use std::time::Duration;

use farleaf::{AsyncClient, AsyncTree};
use fastrand::Rng;

use crate::cancel::Cancel;
use crate::cells::{self, Cells};
use crate::departure::Departure;
use crate::faults::{Call, Fault};
use crate::host::SimHost;
use crate::journal::ScanPlan;
use crate::run::Run;
use crate::scenario::{Action, Scenario, pick};
use crate::trees;

pub struct Worker {
    run: Arc<Run>,
    number: u32,
    host: Arc<SimHost>,
    client: AsyncClient,
    rng: Rng,
    tree: Option<AsyncTree>,
    other: Option<AsyncTree>,
    cells: Option<[AsyncTree; 2]>,
}

impl Worker {
    pub fn start(
        run: &Arc<Run>,
        number: u32,
        host: &Arc<SimHost>,
        client: &AsyncClient,
        rng: Rng,
    ) -> Self {
        Self {
            run: run.clone(),
            number,
            host: host.clone(),
            client: client.clone(),
            rng,
            tree: None,
            other: None,
            cells: None,
        }
    }

    pub async fn work(mut self, departure: Arc<Departure>) {
        let run = self.run.clone();
        let Scenario { ref faults, fault_per_mille, cancel_percent, .. } = run.scenario;
        // A task begins one more action once its client is closing.
        let mut is_last = false;
        while !is_last && let Some(turn) = run.next_action() {
            is_last = departure.has_begun();
            departure.note(turn);
            if !faults.is_empty() && self.rng.u32(..1000) < fault_per_mille {
                match pick(&mut self.rng, faults) {
                    Fault::OwnSweep if run.is_first_sweep() => run.sweep(&self.client).await,
                    Fault::Maintenance => run.maintain(&self.client, &mut self.rng).await,
                    fault => fault.strike(&mut self.rng, &run, &self.host),
                }
            }
            if run.scenario.collector && turn == run.scenario.actions / 3 && run.is_first_sweep() {
                run.send_collector(Duration::ZERO);
            }
            let is_slow = run.scenario.replication.is_some() || run.scenario.upkeep.is_some();
            if is_slow && self.rng.u8(..8) == 0 {
                // Copies and upkeep take far longer than a run would otherwise last.
                let dawdles = run.scenario.upkeep.as_ref().is_some_and(|it| it.dawdles);
                let micros = self.rng.u64(..if dawdles { 1400 } else { 200 });
                run.cluster.sim.sleep(Duration::from_micros(micros)).await;
            }
            let action = self.draw_action();
            let cancel_percent = if matches!(action, Action::Survey) { 50 } else { cancel_percent };
            if self.rng.u8(..100) < cancel_percent {
                Cancel::draw(&mut self.rng).run(&run.cluster.sim, self.act(action, turn)).await;
            } else {
                self.act(action, turn).await;
            }
        }
    }

    fn draw_action(&mut self) -> Action {
        let has_readers = self.run.scenario.replication.as_ref().is_some_and(|it| it.has_readers);
        if has_readers && self.number.is_multiple_of(2) {
            return Action::Get;
        }
        let weights = &self.run.scenario.weights;
        let mut roll = self.rng.u32(..weights.iter().map(|(_, weight)| weight).sum::<u32>());
        for &(action, weight) in weights {
            if roll < weight {
                return action;
            }
            roll -= weight;
        }
        unreachable!("the roll is below the sum of the weights")
    }

    async fn act(&mut self, action: Action, turn: u32) {
        let Self { run, number, client, rng, host, .. } = self;
        if let (Action::Cells, Some(mix)) = (action, run.scenario.mix) {
            match &self.cells {
                Some(trees) => Cells { run, client, host, trees }.act(rng, mix).await,
                None => {
                    self.cells = run.judge(Call::Allocates, cells::open(run, client, *number).await)
                }
            }
            return;
        }
        let (Some(handle), false) = (&self.tree, matches!(action, Action::Reopen)) else {
            let opened = trees::open_main(run, client, *number).await;
            self.tree = run.judge(Call::Allocates, opened);
            return;
        };
        let tree = run.main.witness(handle, *number);
        let focus = Focus::at(run, turn);
        let (key, inserting) = (focus.key(rng), focus.is_inserting(rng));
        match action {
            Action::Get => drop(run.judge(Call::Reads, tree.get(key).await)),
            Action::Write if inserting => {
                run.judge(Call::Allocates, tree.put(key, &run.fresh_value(rng)).await);
            }
            Action::Write => drop(run.judge(Call::Removes, tree.delete(key).await)),
            Action::Swap => {
                let seen = if rng.u8(..4) == 0 { Ok(None) } else { tree.get(key).await };
                let old = run.judge(Call::Reads, seen).flatten();
                let new = inserting.then(|| run.fresh_value(rng));
                let call = if inserting { Call::Allocates } else { Call::Removes };
                run.judge(call, tree.swap(key, old.as_deref(), new.as_deref()).await);
            }
            Action::GetMany => {
                run.judge(Call::Reads, tree.get_many(&focus.keys(rng)).await);
            }
            Action::PutMany => {
                let keys = focus.keys(rng).into_iter();
                let entries: Vec<_> = keys.map(|key| (key, run.fresh_value(rng))).collect();
                run.judge(Call::Allocates, tree.put_many(&entries).await);
            }
            Action::WriteStretch if inserting => {
                let keys = focus.stretch(rng).into_iter();
                let entries: Vec<_> = keys.map(|key| (key, run.fresh_value(rng))).collect();
                run.judge(Call::Allocates, tree.put_many(&entries).await);
            }
            Action::WriteStretch => {
                run.judge(Call::Removes, tree.delete_many(&focus.stretch(rng)).await);
            }
            Action::Scan => drop(run.judge(Call::Reads, tree.scan(focus.scan(rng)).await)),
            Action::Survey if rng.bool() => {
                let count = run.judge(Call::Reads, handle.count().await).unwrap_or(0);
                assert!(count <= run.keys.len() as u64, "it counted {count} keys");
            }
            Action::Survey => {
                if let Some(report) = run.judge(Call::Reads, handle.check_copies().await) {
                    assert!(report.ok(), "check of a tree in use: {:?}", report.problems);
                }
            }
            Action::Manage => trees::manage(run, client, *number, rng).await,
            Action::Linger => trees::linger(run, client, *number, &mut self.other, rng).await,
            Action::OpenOrDrop => trees::open_or_drop(run, client, *number, rng).await,
            Action::Reopen | Action::Cells => unreachable!("handled above"),
        }
    }
}

/// Where the work is at one moment.
struct Focus<'a> {
    run: &'a Run,
    position: usize,
    growing: bool,
}

impl<'a> Focus<'a> {
    fn at(run: &'a Run, turn: u32) -> Self {
        let length = run.scenario.phase_actions;
        let phase = turn / length + u32::from(run.scenario.preloaded);
        let passed = (turn % length) as usize * run.keys.len() / length as usize;
        // Each of growing and shrinking goes both ways, and follows each way of the other.
        let ascending = [true, true, true, false, false, true, false, false][phase as usize % 8];
        let position = if ascending { passed } else { run.keys.len() - 1 - passed };
        Self { run, position, growing: phase.is_multiple_of(2) }
    }

    fn key(&self, rng: &mut Rng) -> &'a [u8] {
        let (keys, spread) = (&self.run.keys, self.run.scenario.spread);
        &keys[rng.usize(
            self.position.saturating_sub(spread)..keys.len().min(self.position + spread + 1),
        )]
    }

    /// A few keys from near the focus. Or now and then, more than are under way together, from
    /// anywhere, and either sorted or not.
    fn keys(&self, rng: &mut Rng) -> Vec<&'a [u8]> {
        if rng.u8(..10) > 0 {
            return (0..rng.usize(..7)).map(|_| self.key(rng)).collect();
        }
        let all = &self.run.keys;
        let mut keys: Vec<_> =
            (0..rng.usize(60..200)).map(|_| &*all[rng.usize(..all.len())]).collect();
        if rng.bool() {
            keys.sort_unstable();
        }
        keys
    }

    /// Adjacent keys, at least half of all that there are.
    fn stretch(&self, rng: &mut Rng) -> Vec<&'a [u8]> {
        let all = &self.run.keys;
        let [front, back] = [(); 2].map(|()| rng.usize(..=all.len() / 4));
        all[front..all.len() - back].iter().map(|key| &**key).collect()
    }

    fn is_inserting(&self, rng: &mut Rng) -> bool {
        self.growing != (rng.u8(..100) < self.run.scenario.contrary_percent)
    }

    fn scan(&self, rng: &mut Rng) -> ScanPlan {
        let mut ends = [self.key(rng), self.key(rng)];
        if rng.u8(..16) > 0 {
            ends.sort();
        }
        let [low, high] = ends.map(|key| match rng.u8(..3) {
            0 => Bound::Unbounded,
            1 => Bound::Included(key.to_vec()),
            _ => Bound::Excluded(key.to_vec()),
        });
        ScanPlan {
            range: (low, high),
            reverse: rng.bool(),
            keys_only: rng.u8(..4) == 0,
            limit: pick(rng, &[None, None, Some(1), Some(5), Some(12)]),
        }
    }
}
