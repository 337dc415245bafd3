//! The simulator's campaigns: the shipped client and server core, on a fabric that takes every
//! liberty it may. `cargo test` runs short ones, and `scripts/simulate` runs this as a command.
//!
//! `docs/simulator.md` says what a run does and checks.

mod audit;
mod campaign;
mod cancel;
mod cells;
#[cfg(test)]
mod closing;
#[cfg(test)]
#[path = "../conformance/mod.rs"]
mod conformance;
#[cfg(test)]
mod costs;
#[cfg(test)]
mod counting;
mod departure;
#[cfg(test)]
mod fabric;
mod faults;
mod group;
mod host;
mod janitor;
mod journal;
mod keys;
#[cfg(test)]
mod leases;
mod model;
mod prologue;
mod rules;
mod run;
mod scenario;
mod server;
mod trees;
mod worker;

use std::process::ExitCode;

use clap::Parser;
use farleaf_common::probe::{Mark, Rule};

use scenario::Subject;

/// Runs Farleaf's clients and servers in a deterministic simulator.
#[derive(Parser)]
#[command(name = "simulate", bin_name = "scripts/simulate")]
enum Command {
    /// Plays seeds without faults and then with them, and counts the rare paths taken.
    Campaign {
        /// How many seeds, each way.
        #[arg(default_value_t = 200_000)]
        seeds: u32,
        /// The first seed.
        #[arg(long, default_value_t = 0)]
        from: u32,
        /// Which seeds to play.
        #[arg(long, value_name = "SUBJECT", default_value = "all")]
        only: Subject,
        /// Plays them only with faults.
        #[arg(long)]
        faults: bool,
    },
    /// Replays one seed, showing its settings.
    Seed {
        seed: u64,
        /// Injects faults.
        #[arg(long)]
        faults: bool,
        /// Takes a safety rule out.
        #[arg(long, value_name = "RULE", value_parser = rules::parse)]
        without: Option<Rule>,
    },
    /// Takes each safety rule out in turn, and looks for a seed that then fails.
    Rules {
        /// Only these rules.
        #[arg(value_name = "RULE", value_parser = rules::parse)]
        rules: Vec<Rule>,
        /// The most seeds to try for each.
        #[arg(long, default_value_t = 50_000)]
        seeds: u64,
        /// Rewrites tests/simulation/hints.txt, where the next search looks first.
        #[arg(long)]
        save: bool,
    },
    /// Runs the cost model, and rewrites the tables in docs/model.md.
    Model,
}

fn main() -> ExitCode {
    let result = match Command::parse() {
        Command::Campaign { seeds, from, only, faults } => {
            long_campaign(from.into(), seeds.into(), only, faults)
        }
        Command::Seed { seed, faults, without } => {
            farleaf_common::probe::take_out(without);
            println!("passed; trace {:016x}", run::play(seed, faults, true));
            Ok(())
        }
        Command::Rules { rules, seeds, save } => {
            rules::search_all(if rules.is_empty() { Rule::ALL } else { &rules }, seeds, save)
        }
        Command::Model => model::rewrite_page(),
    };
    result.map_or_else(
        |message| {
            eprintln!("{message}");
            ExitCode::FAILURE
        },
        |()| ExitCode::SUCCESS,
    )
}

fn long_campaign(from: u64, seeds: u64, subject: Subject, only_faults: bool) -> Result<(), String> {
    let [calm, faulty] = campaign::both_ways(from..from + seeds, subject, only_faults, |passed| {
        eprintln!("{passed} of {seeds} have passed")
    })?;
    println!("{:<28} {:>14} {:>14}", "seeds that took the path", "without faults", "with faults");
    for &mark in Mark::ALL {
        let name = format!("{mark:?}");
        println!("{name:<28} {:>14} {:>14}", calm.marks.seeds(mark), faulty.marks.seeds(mark));
    }
    println!("passed: {} seeds without faults and {} with", calm.seeds, faulty.seeds);
    Ok(())
}

#[test]
fn two_thousand_seeds_pass_without_faults_and_with_them_and_take_every_rare_path() {
    if let Err(message) = campaign::both_ways(0..2000, Subject::All, false, |_| {}) {
        panic!("{message}");
    }
}

#[test]
fn trees_of_the_shipped_sizes_split_and_merge_at_both_levels() {
    let seeds = (0..48).map(|round| round * scenario::THEMES + scenario::SHIPPED_THEME);
    let outcome = campaign::Setting { faults: false, without: None }.campaign(seeds, 1);
    assert!(outcome.failures.is_empty(), "{}", outcome.failures[0]);
    let taken = [Mark::LeafSplit, Mark::LeafMerged, Mark::InnerSplit, Mark::InnerMerged];
    let [split, merged, inner_split, inner_merged] = taken.map(|mark| outcome.marks.seeds(mark));
    assert!(split.min(merged) > outcome.seeds / 2, "{split} split and {merged} merged");
    assert!(inner_split.min(inner_merged) > 0, "{inner_split} split and {inner_merged} merged");
}

#[test]
fn a_seed_plays_the_same_whatever_ran_before_it_and_on_any_thread() {
    let play = |seed: u64| {
        let played = campaign::Setting { faults: seed % 2 == 1, without: None }.play(seed);
        played.unwrap_or_else(|failure| panic!("{failure}"))
    };
    let first: Vec<_> = (0..100).map(play).collect();
    let backwards = std::thread::spawn(move || (0..100).rev().map(play).collect::<Vec<_>>());
    for (seed, again) in backwards.join().unwrap().into_iter().rev().enumerate() {
        assert_eq!(first[seed], again, "seed {seed}");
    }
    assert_eq!(first.iter().collect::<std::collections::BTreeSet<_>>().len(), first.len());
}
