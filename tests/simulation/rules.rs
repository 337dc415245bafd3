//! Shows that the simulator has teeth: with any one safety rule taken out, some seed fails.

use std::collections::BTreeMap;
use std::fmt::Write;
use std::iter;

use farleaf_common::probe::Rule;

use crate::campaign::{Failure, Setting};
use crate::scenario::THEMES;

/// The switches that guard no safety by themselves, each with the reason why no seed can fail.
const REDUNDANT: &[(Rule, &str)] = &[
    (
        Rule::DropOnlyMatchingHint,
        "a node that loses its hint is reached by its link, and the next search puts the hint back",
    ),
    (
        Rule::RedoNamesSession,
        "a log is voided before it passes to another session, and nothing lands after a fence",
    ),
];

/// Where each rule was last caught: a line of its name, a seed, and perhaps `--faults`.
const HINTS_PATH: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/simulation/hints.txt");

#[derive(Clone, Copy)]
struct Hint {
    seed: u64,
    faults: bool,
}

pub fn parse(name: &str) -> Result<Rule, String> {
    let rule = Rule::ALL.iter().find(|rule| format!("{rule:?}").eq_ignore_ascii_case(name));
    rule.copied().ok_or_else(|| format!("the rules are {:?}", Rule::ALL))
}

fn hints() -> BTreeMap<Rule, Hint> {
    let hint = |line: &str| {
        let mut words = line.split(' ');
        let (rule, seed) = (parse(words.next()?).ok()?, words.next()?.parse().ok()?);
        Some((rule, Hint { seed, faults: words.next().is_some() }))
    };
    std::fs::read_to_string(HINTS_PATH).expect(HINTS_PATH).lines().filter_map(hint).collect()
}

fn flag(faults: bool) -> &'static str {
    if faults { " --faults" } else { "" }
}

/// A seed that fails without `rule`, of `seeds` without faults and as many with.
///
/// A change to the source changes what each seed does, but not its theme. So if the hint no longer
/// fails, the seeds of its theme come next.
fn search(rule: Rule, hint: Option<Hint>, seeds: u64) -> Option<Failure> {
    const STRIDE: u64 = 2 * THEMES;
    let first = |faults, seeds: &mut (dyn Iterator<Item = u64> + Send)| {
        Setting { faults, without: Some(rule) }.campaign(seeds, 1).failures.pop()
    };
    let hinted = hint.and_then(|Hint { seed, faults }| {
        first(faults, &mut iter::once(seed))
            .or_else(|| first(faults, &mut (seed % THEMES..seeds).step_by(THEMES as usize)))
    });
    hinted.or_else(|| {
        (0..seeds).step_by(STRIDE as usize).find_map(|from| {
            let stride = || from..seeds.min(from + STRIDE);
            first(false, &mut stride()).or_else(|| first(true, &mut stride()))
        })
    })
}

/// Prints what caught each of `rules`, and fails if nothing caught one. With `save`, it rewrites
/// the hints.
pub fn search_all(rules: &[Rule], seeds: u64, save: bool) -> Result<(), String> {
    let (mut hints, mut missed) = (hints(), Vec::new());
    for &rule in rules {
        let redundant = REDUNDANT.iter().find(|(redundant, _)| *redundant == rule);
        if let Some((_, why)) = redundant.filter(|_| rules.len() > 1) {
            println!("{rule:?}: guards no safety by itself: {why}");
            continue;
        }
        let Some(failure) = search(rule, hints.get(&rule).copied(), seeds) else {
            println!("{rule:?}: NOT CAUGHT in {seeds} seeds");
            missed.push(rule);
            continue;
        };
        let Failure { seed, setting: Setting { faults, .. }, message } = failure;
        // It counts only if the rule is what makes the difference.
        Setting { faults, without: None }.play(seed).map_err(|failure| failure.to_string())?;
        let gist: String = message.lines().nth(1).unwrap_or(&message).chars().take(110).collect();
        println!("{rule:?}: seed {seed}{}: {gist}", flag(faults));
        hints.insert(rule, Hint { seed, faults });
        if save {
            write_hints(&hints)?;
        }
    }
    if missed.is_empty() { Ok(()) } else { Err(format!("no seed failed without {missed:?}")) }
}

fn write_hints(hints: &BTreeMap<Rule, Hint>) -> Result<(), String> {
    let mut text = String::new();
    for (rule, &Hint { seed, faults }) in hints {
        let _ = writeln!(text, "{rule:?} {seed}{}", flag(faults));
    }
    std::fs::write(HINTS_PATH, text).map_err(|error| format!("cannot write {HINTS_PATH}: {error}"))
}

#[test]
fn taking_out_a_rule_fails_some_seed() {
    if let Err(message) = search_all(Rule::ALL, 50_000, false) {
        panic!("{message}");
    }
}
