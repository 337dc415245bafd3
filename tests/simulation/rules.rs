//! Shows that the simulator has teeth: with any one safety rule taken out, some seed fails.

use farleaf_common::probe::Rule;

use crate::campaign::{Failure, Setting};

pub fn parse(name: &str) -> Result<Rule, String> {
    let rule = Rule::ALL.iter().find(|rule| format!("{rule:?}").eq_ignore_ascii_case(name));
    rule.copied().ok_or_else(|| format!("the rules are {:?}", Rule::ALL))
}

/// Rules that only save time, so that no seed is expected to fail without them. A live node whose
/// hint is dropped is still reached by its link, and the next search puts the hint back.
const ONLY_FOR_SPEED: [Rule; 1] = [Rule::DropOnlyMatchingHint];

/// Where to look first for the rules that take the most seeds. If the source has changed what
/// a seed does, the search only takes longer, and prints the seed to put here.
const CAUGHT_BEFORE: [(Rule, u64); 6] = [
    (Rule::PublishInBuildingSession, 704),
    (Rule::DamageOnlyUnderLiveLock, 859),
    (Rule::EqualStamps, 1042),
    (Rule::ResolveUnderBothLocks, 4230),
    (Rule::OneWriteOfKeyInBatch, 7977),
    (Rule::TreeCreatedOnce, 4118),
];

/// A seed that fails without `rule`, of `seeds` without faults and as many with.
fn search(rule: Rule, seeds: u64) -> Result<Option<Failure>, String> {
    const STRIDE: u64 = 100;
    let likely = CAUGHT_BEFORE.iter().filter(|(caught, _)| *caught == rule).map(|&(_, seed)| seed);
    for from in likely.filter(|&seed| seed < seeds).chain((0..seeds).step_by(STRIDE as usize)) {
        for faults in [false, true] {
            let setting = Setting { faults, without: Some(rule) };
            if let Some(failure) =
                setting.campaign(from..seeds.min(from + STRIDE), 1).failures.pop()
            {
                // It counts only if the rule is what makes the difference.
                let with_it = Setting { faults, without: None }.play(failure.seed);
                return with_it.map(|_| Some(failure)).map_err(|failure| failure.to_string());
            }
        }
    }
    Ok(None)
}

/// Prints what caught each of `rules`, and fails if nothing caught one.
pub fn search_all(rules: &[Rule], seeds: u64) -> Result<(), String> {
    let mut missed = Vec::new();
    for &rule in rules {
        if rules.len() > 1 && ONLY_FOR_SPEED.contains(&rule) {
            println!("{rule:?}: skipped, since it only saves time");
            continue;
        }
        let Some(Failure { seed, setting, message }) = search(rule, seeds)? else {
            println!("{rule:?}: NOT CAUGHT in {seeds} seeds");
            missed.push(rule);
            continue;
        };
        let faults = if setting.faults { " --faults" } else { "" };
        let gist: String = message.lines().nth(1).unwrap_or(&message).chars().take(110).collect();
        println!("{rule:?}: seed {seed}{faults}: {gist}");
    }
    if missed.is_empty() { Ok(()) } else { Err(format!("no seed failed without {missed:?}")) }
}

#[test]
fn taking_out_a_rule_fails_some_seed() {
    if let Err(message) = search_all(Rule::ALL, 20_000) {
        panic!("{message}");
    }
}
