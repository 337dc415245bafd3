//! Measures Farleaf beside its peers, and writes the results into docs/performance.md.
//!
//! Speeds on a shared machine drift, so contenders take short turns, round after round, and each
//! result is the median of the ratios within a round.

mod benchmark;
mod costs;
mod data;
mod large;
mod lmdb;
mod loaded;
mod maps;
mod page;
mod pages;
mod pipeline;
mod plot;
mod rdma;
mod redis;
mod row;
mod shm;
mod tcp;
mod transactions;
mod turns;
mod values;

use std::path::PathBuf;
use std::process::ExitCode;
use std::time::{Duration, Instant};

use clap::{Parser, ValueEnum};

use row::Table;

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

const FULL_KEYS: u64 = 2_000_000;

/// Measures Farleaf beside its peers. With no flags it rewrites the tables of docs/performance.md.
#[derive(Parser)]
#[command(name = "compare", bin_name = "scripts/compare")]
struct Settings {
    /// The tables to measure [default: all]
    #[arg(value_name = "TABLE")]
    tables: Vec<Group>,
    /// Only the rows whose names contain one of these, such as get,scan. In `costs`, such as 24+100
    #[arg(long, value_name = "TEXT", value_delimiter = ',')]
    rows: Vec<String>,
    /// How many keys. The `large` table has 5 and 50 times as many
    #[arg(long, value_name = "N", default_value_t = FULL_KEYS, value_parser = clap::value_parser!(u64).range(10_000..=200_000_000))]
    keys: u64,
    /// How many turns each contender gets, or twice as many where turns are short
    #[arg(long, value_name = "N", default_value_t = 5, value_parser = clap::value_parser!(u64).range(1..=1000))]
    rounds: u64,
    /// Rewrite the page even though --keys was given
    #[arg(long, conflicts_with = "rows")]
    write: bool,
    /// The page to rewrite
    #[arg(long, value_name = "FILE", default_value = "docs/performance.md")]
    page: PathBuf,
    /// Print the names of the tables that would be measured, and stop
    #[arg(long, overrides_with = "list")]
    list: bool,
    /// Set when this program runs itself in the guest.
    #[arg(long, hide = true)]
    in_guest: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
enum Group {
    /// Round trips, bytes read and pool bytes, by size of entry
    Costs,
    /// One thread on shm, against BTreeMap, congee and bplustree
    Shm,
    /// Longer entries on shm, against LMDB
    Lmdb,
    /// Two threads, and two processes, against one thread
    Scaling,
    /// TCP against a Redis sorted set
    Tcp,
    /// Longer entries on TCP, against GET and SET on Redis and Valkey
    TcpValues,
    /// Transactions on TCP, against Redis's WATCH, MULTI and EXEC
    Transfers,
    /// Gets and updates in a tree that has had transactions and expiry, against one that has not
    Noted,
    /// The size of the cache, and a tree with ten times the keys
    Large,
    /// Soft-RoCE against perftest
    Rdma,
}

impl Group {
    /// As on the command line, and in the page's marks.
    fn name(self) -> String {
        self.to_possible_value().expect("no table is hidden").get_name().into()
    }

    /// Each table loads its own data, so its figures do not depend on which ran before it.
    fn measure(self, settings: &Settings) -> Result<Table> {
        match self {
            Self::Costs => costs::table(settings),
            Self::Shm => shm::table(settings),
            Self::Lmdb => values::against_lmdb(settings),
            Self::Scaling => benchmark::scaling(settings),
            Self::Tcp => tcp::table(settings),
            Self::TcpValues => values::against_redis(settings),
            Self::Transfers => transactions::transfers(settings),
            Self::Noted => transactions::beside_notes(settings),
            Self::Large => large::table(settings),
            Self::Rdma => rdma::table(settings),
        }
    }
}

impl Settings {
    /// The rounds of a table that is timed in this process, where turns are short.
    fn short_rounds(&self) -> u64 {
        2 * self.rounds
    }

    fn wants(&self, row: &str) -> bool {
        self.rows.is_empty() || self.rows.iter().any(|text| row.contains(text.as_str()))
    }
}

/// Calls `found` until it gives something.
fn wait_for<T>(
    what: &str,
    patience: Duration,
    mut found: impl FnMut() -> Result<Option<T>>,
) -> Result<T> {
    let start = Instant::now();
    while start.elapsed() < patience {
        if let Some(found) = found()? {
            return Ok(found);
        }
        std::thread::sleep(Duration::from_millis(20));
    }
    Err(format!("gave up waiting for {what} after {patience:?}").into())
}

fn main() -> ExitCode {
    let settings = Settings::parse();
    let outcome = if settings.in_guest { rdma::in_guest(&settings) } else { run(&settings) };
    outcome.map_or_else(
        |error| {
            eprintln!("error: {error}");
            ExitCode::FAILURE
        },
        |()| ExitCode::SUCCESS,
    )
}

fn run(settings: &Settings) -> Result<()> {
    let writes = settings.write || settings.rows.is_empty() && settings.keys == FULL_KEYS;
    let wanted = |group: &&Group| settings.tables.is_empty() || settings.tables.contains(group);
    let groups = Group::value_variants().iter().filter(wanted);
    if settings.list {
        groups.for_each(|group| println!("{}", group.name()));
        return Ok(());
    }
    let start = Instant::now();
    for group in groups {
        eprintln!("[{:3} s] measuring {}", start.elapsed().as_secs(), group.name());
        let table = group.measure(settings)?;
        if !table.is_empty() {
            println!("{}", table.markdown());
        }
        table.misses().for_each(|miss| eprintln!("short of its target: {miss}"));
        if writes {
            page::rewrite(&settings.page, &group.name(), &table)?;
        }
    }
    let fate = if writes { "rewrote" } else { "left alone" };
    eprintln!("[{:3} s] {fate} {}", start.elapsed().as_secs(), settings.page.display());
    Ok(())
}
