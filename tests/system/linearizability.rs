//! The simulator's history checkers, over real processes on the fabric under test.
//!
//! Each child prints what it did, with times from the host's monotonic clock, which all share.

use std::ops::Bound;
use std::thread;

use farleaf::{Client, Tree};
use farleaf_tests::history::{Found, History, Left, Operation, Scan, Value};
use fastrand::Rng;

use crate::support::{PATIENCE, children, cluster, scaled};

const PROCESSES: u32 = 3;
const THREADS: u32 = 3;
/// Enough for several leaves, which split and merge as the phases turn.
const KEYS: u64 = 300;
const PHASES: u64 = 6;

#[test]
fn histories_of_racing_processes_are_linearizable_and_their_scans_miss_nothing() {
    let children = children(|arguments| {
        let process: u32 = arguments[1].parse().unwrap();
        // One process has no cache at all.
        let client = Client::builder().timeout(PATIENCE).cache_bytes(process as usize * (1 << 20));
        let tree = &client.connect(arguments[0]).unwrap().open_tree("history").unwrap();
        println!("ready");
        std::io::stdin().read_line(&mut String::new()).unwrap();
        thread::scope(|scope| {
            for thread in 0..THREADS {
                scope.spawn(move || print!("{}", work(tree, process * THREADS + thread)));
            }
        });
    });
    let cluster = cluster(2, 64 << 20);
    let spawn = |process: u32| children.spawn(&[cluster.url(), &process.to_string()]);
    let mut processes: Vec<_> = (0..PROCESSES).map(spawn).collect();
    processes.iter().for_each(|process| assert_eq!(process.line(), "ready"));
    processes.iter_mut().for_each(|process| process.tell("go"));

    let (mut history, mut lines) = (History::default(), 0);
    for line in processes.iter_mut().flat_map(|process| process.succeed()) {
        enter(&mut history, &line.split(' ').map(|n| n.parse().unwrap()).collect::<Vec<_>>());
        lines += 1;
    }
    assert_eq!(lines, u64::from(PROCESSES * THREADS) * steps());
    history.check().unwrap_or_else(|violation| panic!("{violation}"));
    let tree = Client::connect(cluster.url()).unwrap().open_tree("history").unwrap();
    assert_eq!(tree.check().unwrap().problems, [""; 0]);
}

fn steps() -> u64 {
    scaled(30_000) as u64
}

#[allow(unsafe_code)]
fn now_ns() -> u64 {
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: `time` outlives the call.
    assert_eq!(unsafe { libc::clock_gettime(libc::CLOCK_MONOTONIC, &mut time) }, 0);
    time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64
}

// A value is printed as its number, and these numbers stand for the other cases.
const UNSTATED: u64 = 0;
const NOTHING: u64 = 1;
const SOMETHING: u64 = 2;
// What kind of line it is.
const POINT: u64 = 0;
const SCAN: u64 = 1;
const REVERSE_SCAN: u64 = 2;

/// A number once, which fits in a slot, or five times, which needs a record.
fn bytes_of(value: u64) -> Vec<u8> {
    value.to_le_bytes().repeat(if value.is_multiple_of(4) { 5 } else { 1 })
}

fn number_of(bytes: Option<&[u8]>) -> u64 {
    bytes.map_or(NOTHING, |bytes| {
        let value = u64::from_le_bytes(*bytes.first_chunk().unwrap());
        assert_eq!(bytes, bytes_of(value), "a torn value");
        value
    })
}

/// Gives a line for each step: client, start, end, kind, key, and then what a point operation
/// found and left, or a scan's last key and each key and value that it yielded.
fn work(tree: &Tree, client: u32) -> String {
    let (mut rng, mut lines) = (Rng::with_seed(client.into()), String::new());
    for step in 0..steps() {
        let growing = (step * PHASES / steps()).is_multiple_of(2) == (rng.u8(..20) > 0);
        let number = if rng.bool() { rng.u64(..KEYS) } else { KEYS / 2 + rng.u64(..3) };
        let (key, value) = (number.to_be_bytes(), u64::from(client + 1) << 32 | step);
        let mut start = now_ns();
        let said = match rng.u8(..40) {
            0 => {
                let (last, reverse) = (number + rng.u64(..80), rng.bool());
                let last_key = last.to_be_bytes();
                let scan = tree.range(&key[..]..=&last_key[..]);
                let entries: Vec<_> = if reverse { scan.rev().collect() } else { scan.collect() };
                let mut said = vec![if reverse { REVERSE_SCAN } else { SCAN }, number, last];
                for (key, value) in entries.into_iter().map(Result::unwrap) {
                    said.push(u64::from_be_bytes(key[..].try_into().unwrap()));
                    said.push(number_of(Some(&value)));
                }
                said
            }
            1..5 => {
                let old = tree.get(key).unwrap();
                start = now_ns();
                match tree.compare_and_swap(key, old.as_deref(), Some(&bytes_of(value))).unwrap() {
                    Ok(()) => vec![POINT, number, number_of(old.as_deref()), value],
                    Err(other) => vec![POINT, number, number_of(other.found.as_deref()), UNSTATED],
                }
            }
            5..20 => vec![POINT, number, number_of(tree.get(key).unwrap().as_deref()), UNSTATED],
            _ if growing => {
                tree.put(key, bytes_of(value)).unwrap();
                vec![POINT, number, UNSTATED, value]
            }
            _ if tree.delete(key).unwrap() => vec![POINT, number, SOMETHING, NOTHING],
            _ => vec![POINT, number, NOTHING, UNSTATED],
        };
        let line = [client.into(), start, now_ns()].into_iter().chain(said);
        lines += &(line.map(|number| number.to_string()).collect::<Vec<_>>().join(" ") + "\n");
    }
    lines
}

fn enter(history: &mut History, line: &[u64]) {
    let key = |number: u64| number.to_be_bytes().to_vec();
    let found = |number| match number {
        UNSTATED => Found::Anything,
        NOTHING => Found::Nothing,
        SOMETHING => Found::Something,
        value => Found::Exactly(Value(value)),
    };
    match *line {
        [client, start, end, POINT, number, was, is] => {
            let left = match is {
                UNSTATED => Left::Unchanged,
                NOTHING => Left::Nothing,
                value => Left::Exactly(Value(value)),
            };
            let (client, end, found) = (client as u32, Some(end), found(was));
            history.record(&key(number), Operation { client, start, end, found, left });
        }
        [client, start, end, kind, first, last, ref entries @ ..] => history.record_scan(Scan {
            client: client as u32,
            start,
            end,
            range: (Bound::Included(key(first)), Bound::Included(key(last))),
            reverse: kind == REVERSE_SCAN,
            entries: entries.chunks(2).map(|entry| (key(entry[0]), found(entry[1]))).collect(),
            exhausted: true,
        }),
        _ => panic!("a child said {line:?}"),
    }
}
