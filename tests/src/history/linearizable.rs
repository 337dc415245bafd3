//! Decides whether the operations on one key could have happened one at a time, each at some
//! instant between its start and its end.
//!
//! It is a depth-first search over orders. Three things keep it near linear, and none loses an
//! order: a read that fits the present state is taken at once; of writes that do the same thing only
//! the one that ends first is tried; and a value is not overwritten for good while a read needs it.

use std::collections::{HashMap, HashSet};
use std::fmt::Write;

use super::{Found, Left, Operation, Value};

/// The search gives up, and says so, after this many states for each operation.
const MAX_STATES_PER_OPERATION: usize = 10_000;

/// Stands for every value that nothing ever looked for, since those are all alike.
const UNSEEN: Value = Value(0);

/// A point in the search: some of the operations are in order, and have left `value`.
#[derive(Clone, Default, PartialEq, Eq, Hash)]
struct State {
    value: Option<Value>,
    /// How many operations, by start, could be next or are already in order.
    admitted: usize,
    /// Those of the admitted that are not yet in order.
    open: Vec<usize>,
}

#[derive(Default)]
struct Uses {
    writers: usize,
    /// The last operation, by start, that certainly found this value.
    last_reader: Option<usize>,
}

struct Search {
    operations: Vec<Operation>,
    uses: HashMap<Value, Uses>,
}

pub(super) fn check(operations: &mut [Operation]) -> Result<(), String> {
    operations.sort_by_key(|operation| operation.start);
    let search = Search::new(operations);
    let (mut stack, mut seen) = (vec![State::default()], HashSet::new());
    let mut furthest = State::default();
    while let Some(mut state) = stack.pop() {
        search.take_reads(&mut state);
        if state.open.iter().all(|&index| operations[index].end.is_none()) {
            return Ok(());
        }
        let writes = search.writes_to_try(&state);
        if writes.len() > 1 && !seen.insert(state.clone()) {
            continue;
        }
        if seen.len() > MAX_STATES_PER_OPERATION * operations.len() {
            return Err(format!("too contended to check: gave up after {} states", seen.len()));
        }
        stack.extend(writes.iter().rev().map(|&index| search.after(&state, index)));
        if writes.is_empty() && state.admitted >= furthest.admitted {
            furthest = state;
        }
    }
    Err(report(operations, &furthest))
}

impl Search {
    fn new(operations: &[Operation]) -> Self {
        let mut uses = HashMap::<Value, Uses>::new();
        for (index, operation) in operations.iter().enumerate() {
            if let Found::Exactly(value) = operation.found {
                let uses = uses.entry(value).or_default();
                uses.last_reader = operation.end.map(|_| index).or(uses.last_reader);
            }
        }
        let mut operations = operations.to_vec();
        for operation in &mut operations {
            if let Left::Exactly(value) = &mut operation.left {
                match uses.get_mut(value) {
                    Some(uses) => uses.writers += 1,
                    None => *value = UNSEEN,
                }
            }
        }
        Self { operations, uses }
    }

    fn end(&self, index: usize) -> u64 {
        self.operations[index].end.unwrap_or(u64::MAX)
    }

    fn fits(&self, index: usize, value: Option<Value>) -> bool {
        match self.operations[index].found {
            Found::Anything => true,
            Found::Nothing => value.is_none(),
            Found::Something => value.is_some(),
            Found::Exactly(found) => value == Some(found),
        }
    }

    /// Admits all that starts before any open operation ends, putting in order each read that fits.
    fn take_reads(&self, state: &mut State) {
        let value = state.value;
        let is_taken = |index: usize| {
            self.operations[index].left == Left::Unchanged && self.fits(index, value)
        };
        state.open.retain(|&index| !is_taken(index));
        let mut horizon = state.open.iter().map(|&index| self.end(index)).min().unwrap_or(u64::MAX);
        while self.operations.get(state.admitted).is_some_and(|next| next.start <= horizon) {
            if !is_taken(state.admitted) {
                state.open.push(state.admitted);
                horizon = horizon.min(self.end(state.admitted));
            }
            state.admitted += 1;
        }
    }

    /// The writes that could be next, the most urgent first.
    fn writes_to_try(&self, state: &State) -> Vec<usize> {
        let uses = state.value.and_then(|value| self.uses.get(&value));
        if uses.is_some_and(|uses| uses.writers == 1 && uses.last_reader >= Some(state.admitted)) {
            return Vec::new();
        }
        let mut open = state.open.clone();
        open.sort_by_key(|&index| self.end(index));
        let effect = |index: usize| (self.operations[index].found, self.operations[index].left);
        let mut writes: Vec<usize> = Vec::new();
        for index in open {
            let is_new = !writes.iter().any(|&other| effect(other) == effect(index));
            if effect(index).1 != Left::Unchanged && self.fits(index, state.value) && is_new {
                writes.push(index);
            }
        }
        writes
    }

    fn after(&self, state: &State, write: usize) -> State {
        let value = match self.operations[write].left {
            Left::Exactly(value) => Some(value),
            Left::Nothing | Left::Unchanged => None,
        };
        let open = state.open.iter().copied().filter(|&index| index != write).collect();
        State { value, admitted: state.admitted, open }
    }
}

/// Lists the operations around the furthest point that any order reached.
fn report(operations: &[Operation], furthest: &State) -> String {
    const CONTEXT: usize = 12;
    let mut text = String::from("not linearizable. No order gets past those marked `>`:");
    for (index, operation) in operations.iter().enumerate() {
        let is_open = furthest.open.contains(&index);
        if is_open || index.abs_diff(furthest.admitted) <= CONTEXT {
            let Operation { client, start, end, found, left } = operation;
            let end = end.map_or("?".into(), |end| end.to_string());
            let mark = if is_open { '>' } else { ' ' };
            write!(text, "\n{mark} {start}..{end} client {client} found {found:?}, left {left:?}")
                .expect("a String takes any text");
        }
    }
    text
}

#[cfg(test)]
mod tests {
    use fastrand::Rng;

    use super::*;

    fn operation(start: u64, end: Option<u64>, found: Found, left: Left) -> Operation {
        Operation { client: 0, start, end, found, left }
    }

    fn put(start: u64, end: Option<u64>, value: u64) -> Operation {
        operation(start, end, Found::Anything, Left::Exactly(Value(value)))
    }

    fn get(start: u64, end: u64, value: Option<u64>) -> Operation {
        operation(start, Some(end), value.map(Value).into(), Left::Unchanged)
    }

    #[test]
    fn a_read_may_not_go_back_in_time() {
        let (first, second) = (put(0, Some(1), 1), put(2, Some(9), 2));
        assert_eq!(check(&mut [first, second, get(3, 4, Some(1)), get(5, 6, Some(2))]), Ok(()));
        assert!(check(&mut [first, second, get(3, 4, Some(2)), get(5, 6, Some(1))]).is_err());
        assert!(check(&mut [first, get(2, 3, None)]).is_err());
        assert!(check(&mut [first, get(2, 3, Some(7))]).is_err());
    }

    #[test]
    fn an_unknown_write_happens_late_or_never_but_not_twice() {
        let (unknown, known) = (put(0, None, 1), put(4, Some(5), 2));
        assert_eq!(check(&mut [unknown, get(2, 3, None)]), Ok(()));
        assert_eq!(check(&mut [unknown, known, get(6, 7, Some(1))]), Ok(()));
        assert!(check(&mut [unknown, get(2, 3, Some(1)), known, get(6, 7, Some(1))]).is_err());
    }

    /// Tries every order, with no short cuts.
    fn by_brute_force(rest: &[Operation], value: Option<Value>) -> bool {
        rest.iter().all(|operation| operation.end.is_none())
            || rest.iter().enumerate().any(|(index, next)| {
                let is_first =
                    rest.iter().all(|other| other.end.is_none_or(|end| end >= next.start));
                let fits = next.found == Found::Anything
                    || next.found == value.into()
                    || next.found == Found::Something && value.is_some();
                let value = match next.left {
                    Left::Unchanged => value,
                    Left::Nothing => None,
                    Left::Exactly(value) => Some(value),
                };
                let others = [&rest[..index], &rest[index + 1..]].concat();
                is_first && fits && by_brute_force(&others, value)
            })
    }

    #[test]
    fn the_short_cuts_never_change_the_verdict() {
        let mut rng = Rng::with_seed(1);
        let mut verdicts = [0; 2];
        for _ in 0..30_000 {
            let mut operations = Vec::new();
            for _ in 0..rng.usize(1..8) {
                let (a, b) = (Value(rng.u64(1..4)), Value(rng.u64(1..6)));
                let founds = [Found::Anything, Found::Nothing, Found::Something, Found::Exactly(a)];
                let lefts = [Left::Unchanged, Left::Nothing, Left::Exactly(b), Left::Exactly(b)];
                let start = rng.u64(..12);
                let end = (rng.u8(..5) > 0).then(|| start + rng.u64(..8));
                operations.push(operation(
                    start,
                    end,
                    founds[rng.usize(..4)],
                    lefts[rng.usize(..4)],
                ));
            }
            let expected = by_brute_force(&operations, None);
            assert_eq!(check(&mut operations).is_ok(), expected, "{operations:#?}");
            verdicts[usize::from(expected)] += 1;
        }
        assert!(verdicts.iter().all(|&count| count > 5_000), "lopsided sample: {verdicts:?}");
    }
}
