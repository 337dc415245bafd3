//! Checks that operations on several keys at once are strictly serializable, with expiry.
//!
//! It searches for one order of the events that keeps to real time and explains every read. A value
//! that expires may vanish once the fastest clock has passed its time, and never comes back. No
//! client sees it after its own clock has.

use std::collections::{HashMap, VecDeque};
use std::ops::RangeInclusive;

/// How many keys a history may have. They are called cells, and are numbered from 0.
pub const CELLS: usize = 8;

/// A search that takes this many steps fails, so that a campaign names its seed and does not hang.
const MAX_STEPS: u64 = 50_000_000;
/// The steps that go first to orders with few unsure events, which explain most histories.
const FRUGAL_STEPS: u64 = 500_000;

/// Between which readings of its writer's clock a value expires, if it does.
pub type Lifetime = Option<RangeInclusive<u64>>;

/// What an event found in a cell.
#[derive(Clone, Copy, Debug, Hash, PartialEq, Eq)]
pub enum Read {
    /// This value.
    Exactly(i64),
    /// Some value.
    Present,
    /// None.
    Absent,
}

/// What an event did to a cell.
#[derive(Clone, Debug, Hash)]
pub enum Write {
    /// It put this value.
    Put(i64, Lifetime),
    /// It deleted any value.
    Delete,
    /// It added to a value that never expires, or to 0.
    Add(i64),
    /// It gave any value another lifetime.
    Relive(Lifetime),
}

/// One operation, which reads and then writes at one instant.
#[derive(Clone, Debug, Default, Hash)]
pub struct Event {
    /// The tick at which it began.
    pub start: u64,
    /// The tick at which it returned. Without one, it may take effect at any later time, or never.
    pub end: Option<u64>,
    /// Its client's clock when it began, and the fastest clock when it returned.
    pub clocks: (u64, u64),
    /// By cell.
    pub reads: Vec<(usize, Read)>,
    /// By cell.
    pub writes: Vec<(usize, Write)>,
}

type State = [Option<(i64, Lifetime)>; CELLS];

impl Event {
    fn apply(&self, before: &State) -> Option<State> {
        let (mut state, (own_clock, fastest_clock)) = (before.clone(), self.clocks);
        for &(cell, read) in &self.reads {
            let is_explained = match (&state[cell], read) {
                (None, read) => read == Read::Absent,
                (Some((_, life)), Read::Absent) => {
                    life.as_ref().is_some_and(|life| *life.start() <= fastest_clock)
                }
                (Some((value, life)), read) => {
                    (read == Read::Present || read == Read::Exactly(*value))
                        && life.as_ref().is_none_or(|life| own_clock < *life.end())
                }
            };
            if !is_explained {
                return None;
            }
            state[cell].take_if(|_| read == Read::Absent);
        }
        for (cell, write) in &self.writes {
            let old = state[*cell].take();
            state[*cell] = match write {
                Write::Put(value, life) => Some((*value, life.clone())),
                Write::Delete => None,
                Write::Add(amount) => Some((old.map_or(0, |old| old.0) + amount, None)),
                Write::Relive(life) => old.map(|old| (old.0, life.clone())),
            };
        }
        Some(state)
    }

    /// Whether `reader` found something that only this can have written.
    fn is_seen_by(&self, reader: &Self) -> bool {
        let is_seen = |(cell, write): &(usize, Write)| {
            reader.reads.iter().any(|(read_cell, read)| match (write, *read) {
                (Write::Put(value, _), Read::Exactly(found)) => {
                    cell == read_cell && *value == found
                }
                (Write::Add(bit), Read::Exactly(found)) => cell == read_cell && found & bit != 0,
                _ => false,
            })
        };
        self.writes.iter().any(is_seen)
    }
}

struct Search {
    /// Those that certainly took effect, by their start, and those that may have.
    sure: Vec<Event>,
    unsure: Vec<Event>,
    is_placed: Vec<bool>,
    /// For each cell and value, the sure events that found it there.
    readers: HashMap<(usize, i64), Vec<usize>>,
    /// For each point that has been reached, the sets of unsure events with which it was.
    tried: HashMap<(Vec<u8>, State), Vec<u128>>,
    /// The first event that the best order so far leaves out.
    furthest: usize,
    /// How many unsure events an order may have.
    most_used: u32,
    steps_left: u64,
}

impl Search {
    /// Whether a value of the cell has yet to be found by some event.
    fn is_awaited(&self, cell: usize, value: i64) -> bool {
        self.readers.get(&(cell, value)).into_iter().flatten().any(|&at| !self.is_placed[at])
    }

    /// What `event` leaves, unless it takes away a value that is still to be read: none comes twice.
    fn after(&self, event: &Event, state: &State) -> Option<State> {
        let next = event.apply(state)?;
        for (cell, (old, new)) in state.iter().zip(&next).enumerate() {
            if let Some((old, _)) = *old
                && new.as_ref().is_none_or(|new| new.0 != old)
                && self.is_awaited(cell, old)
            {
                return None;
            }
        }
        Some(next)
    }

    /// Whether this point is new, or has now been reached with other events left to use.
    fn is_new(&mut self, state: &State, used: u128) -> bool {
        if self.steps_left == 0 || used.count_ones() > self.most_used {
            return false;
        }
        self.steps_left -= 1;
        // Bytes are hashed all at once, and booleans one by one.
        let placed = self.is_placed.iter().copied().map(u8::from).collect();
        let tried = self.tried.entry((placed, state.clone())).or_default();
        let is_new = tried.iter().all(|&earlier| earlier & !used != 0);
        tried.extend(is_new.then_some(used));
        is_new
    }

    /// Whether it finds an order with at most so many unsure events.
    fn succeeds_with(&mut self, most_used: u32) -> bool {
        self.tried.clear();
        self.most_used = most_used;
        self.extends(State::default(), 0)
    }

    fn extends(&mut self, state: State, used: u128) -> bool {
        let Some(first) = self.is_placed.iter().position(|is_placed| !is_placed) else {
            return true;
        };
        self.furthest = self.furthest.max(first);
        let open = Vec::from_iter((first..self.sure.len()).filter(|&at| !self.is_placed[at]));
        let horizon = open.iter().filter_map(|&at| self.sure[at].end).min().unwrap_or(u64::MAX);
        let open =
            Vec::from_iter(open.into_iter().take_while(|&at| self.sure[at].start <= horizon));
        // Orders with fewer unsure events come first, and so make most of the others needless.
        let mut points = VecDeque::from_iter(self.is_new(&state, used).then_some((state, used)));
        while let Some((state, used)) = points.pop_front() {
            let mut is_forced = false;
            for &at in &open {
                self.is_placed[at] = true;
                let next = self.after(&self.sure[at], &state);
                // An event that changes nothing loses nothing by going first.
                is_forced = self.sure[at].writes.is_empty() && next.as_ref() == Some(&state);
                let is_found = next.is_some_and(|next| self.extends(next, used));
                self.is_placed[at] = false;
                if is_found {
                    return true;
                } else if is_forced {
                    break;
                }
            }
            for at in (0..self.unsure.len()).filter(|at| used >> at & 1 == 0 && !is_forced) {
                let next = (self.unsure[at].start <= horizon)
                    .then(|| self.after(&self.unsure[at], &state));
                let next = next.flatten().filter(|next| self.is_new(next, used | 1 << at));
                points.extend(next.map(|next| (next, used | 1 << at)));
            }
        }
        false
    }
}

/// Fails unless some order explains the `events`, on cells that start out empty. No two may put the
/// same value, and each addition must be of another power of two.
pub fn check(events: &[Event]) -> Result<(), String> {
    let (mut sure, mut unsure): (Vec<_>, Vec<_>) =
        events.iter().cloned().partition(|it| it.end.is_some());
    // A write that was seen took effect, and did so before its reader returned.
    let seen_by = |event: &Event, sure: &[Event]| {
        sure.iter().filter(|reader| event.is_seen_by(reader)).filter_map(|reader| reader.end).min()
    };
    while let Some((at, end)) =
        (0..unsure.len()).find_map(|at| Some((at, seen_by(&unsure[at], &sure)?)))
    {
        sure.push(Event { end: Some(end), ..unsure.swap_remove(at) });
    }
    unsure.retain(|event| event.writes.iter().any(|(_, write)| !matches!(write, Write::Add(_))));
    sure.sort_by_key(|event| event.start);
    assert!(unsure.len() <= 128, "too many outcomes are unknown to check them");
    let is_placed = vec![false; sure.len()];
    let mut readers = HashMap::<_, Vec<_>>::new();
    for (at, event) in sure.iter().enumerate() {
        for &(cell, read) in &event.reads {
            if let Read::Exactly(value) = read {
                readers.entry((cell, value)).or_default().push(at);
            }
        }
    }
    let (all, tried, furthest, steps_left) = (unsure.len() as u32, HashMap::new(), 0, FRUGAL_STEPS);
    let mut search =
        Search { sure, unsure, is_placed, readers, tried, furthest, most_used: 0, steps_left };
    if (0..all).any(|most_used| search.succeeds_with(most_used)) {
        return Ok(());
    }
    search.steps_left = MAX_STEPS;
    if search.succeeds_with(all) {
        return Ok(());
    }
    assert!(search.steps_left > 0, "there are too many orders of the transactions to try");
    let Search { sure, unsure, furthest, .. } = search;
    let near = &sure[furthest.saturating_sub(12)..sure.len().min(furthest + 8)];
    let lines = near.iter().chain(&unsure).map(|event| format!("\n  {event:?}"));
    Err(format!(
        "the transactions are not strictly serializable. No order gets past {:?}. Near it, and unknown:{}",
        sure[furthest],
        String::from_iter(lines)
    ))
}

#[cfg(test)]
mod tests {
    use super::Read::{Absent, Exactly};
    use super::*;

    fn event(ticks: RangeInclusive<u64>, reads: &[(usize, Read)], puts: &[(usize, i64)]) -> Event {
        let writes = puts.iter().map(|&(cell, value)| (cell, Write::Put(value, None))).collect();
        Event {
            start: *ticks.start(),
            end: Some(*ticks.end()),
            reads: reads.into(),
            writes,
            clocks: (0, 0),
        }
    }

    #[test]
    fn half_a_transaction_and_write_skew_are_caught() {
        let both = event(0..=9, &[], &[(0, 1), (1, 1)]);
        let sees = |second| {
            [both.clone(), event(1..=2, &[(0, Exactly(1))], &[]), event(3..=4, &[(1, second)], &[])]
        };
        assert!(check(&sees(Exactly(1))).is_ok() && check(&sees(Absent)).is_err());
        let skew =
            [event(0..=2, &[(0, Absent)], &[(1, 1)]), event(1..=3, &[(1, Absent)], &[(0, 1)])];
        assert!(check(&skew[..1]).is_ok() && check(&skew).is_err());
    }

    #[test]
    fn an_unknown_outcome_is_all_or_nothing_at_any_later_time() {
        let unknown = Event { end: None, ..event(0..=0, &[], &[(0, 1), (1, 1)]) };
        let sees = |a, b| {
            check(&[unknown.clone(), event(5..=6, &[(0, a)], &[]), event(7..=8, &[(1, b)], &[])])
        };
        assert!(sees(Absent, Absent).is_ok() && sees(Absent, Exactly(1)).is_ok());
        assert!(sees(Exactly(1), Absent).is_err());
    }

    /// Puts to other cells than the first, too many to try in every order, and then a `read` of it.
    fn many_unknown_outcomes_and(read: Read) -> impl Iterator<Item = Event> {
        let unknown =
            |n: usize| Event { end: None, ..event(4..=4, &[], &[(1 + n % 7, 10 + n as i64)]) };
        (0..120).map(unknown).chain([event(5..=6, &[(0, read)], &[])])
    }

    #[test]
    fn a_wrong_order_is_given_up_before_unknown_outcomes_are_tried_on_it() {
        let mut events = vec![event(0..=2, &[], &[(0, 1)]), event(1..=3, &[], &[(0, 2)])];
        events.extend(many_unknown_outcomes_and(Exactly(1)));
        assert_eq!(check(&events), Ok(()));
    }

    #[test]
    fn a_stale_read_is_caught_before_unknown_outcomes_are_tried() {
        let mut events = vec![event(0..=1, &[], &[(0, 1)]), event(2..=3, &[], &[(0, 2)])];
        events.extend(many_unknown_outcomes_and(Exactly(1)));
        assert!(check(&events).is_err());
    }

    #[test]
    fn a_history_that_needs_no_unknown_outcome_passes_however_many_there_are() {
        let delete = Event { writes: vec![(0, Write::Delete)], ..event(0..=2, &[], &[]) };
        let mut events = vec![delete, event(1..=3, &[], &[(0, 1)])];
        events.extend(many_unknown_outcomes_and(Absent));
        assert_eq!(check(&events), Ok(()));
    }

    #[test]
    fn an_expired_value_goes_neither_early_nor_late_and_never_comes_back() {
        let put =
            Event { writes: vec![(0, Write::Put(1, Some(50..=50)))], ..event(0..=1, &[], &[]) };
        let read =
            |tick, read, clocks| Event { clocks, ..event(tick..=tick + 1, &[(0, read)], &[]) };
        let (gone, there) = (read(4, Absent, (0, 60)), |tick| read(tick, Exactly(1), (40, 60)));
        assert!(check(&[put.clone(), there(2), gone.clone()]).is_ok());
        assert!(check(&[put.clone(), gone, there(6)]).is_err());
        assert!(check(&[put.clone(), read(2, Absent, (0, 49))]).is_err());
        assert!(check(&[put, read(2, Exactly(1), (50, 60))]).is_err());
    }
}
