//! Measures Farleaf beside its peers, and writes the results into docs/performance.md.
//!
//! Speeds on a shared machine drift, so contenders take short turns, round after round, and each
//! result is the median of the ratios within a round.

mod benchmark;
mod in_process;
mod page;
mod peers;
mod plot;
mod rdma;
mod redis;
mod row;
mod tcp;

use std::path::PathBuf;
use std::process::ExitCode;
use std::time::{Duration, Instant};

use clap::{Parser, ValueEnum};

use in_process::Loaded;
use row::Table;

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

const FULL_KEYS: u64 = 10_000_000;

/// Measures Farleaf beside its peers. With no flags it rewrites the tables of docs/performance.md.
#[derive(Parser)]
#[command(name = "compare", bin_name = "scripts/compare")]
struct Settings {
    /// The tables to measure [default: all]
    #[arg(value_name = "TABLE")]
    tables: Vec<Group>,
    /// Only the rows whose names contain one of these, such as get,scan
    #[arg(long, value_name = "TEXT", value_delimiter = ',')]
    rows: Vec<String>,
    /// How many keys. The `large` table has ten times as many
    #[arg(long, value_name = "N", default_value_t = FULL_KEYS, value_parser = clap::value_parser!(u64).range(10_000..=1_000_000_000))]
    keys: u64,
    /// How many turns each contender gets
    #[arg(long, value_name = "N", default_value_t = 5, value_parser = clap::value_parser!(u64).range(1..=1000))]
    rounds: u64,
    /// Rewrite the page even though --keys was given
    #[arg(long, conflicts_with = "rows")]
    write: bool,
    /// The page to rewrite
    #[arg(long, value_name = "FILE", default_value = "docs/performance.md")]
    page: PathBuf,
    /// Set when this program runs itself in the guest.
    #[arg(long, hide = true)]
    in_guest: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
enum Group {
    /// One thread on shm, against BTreeMap, congee and bplustree
    Shm,
    /// Two threads, and two processes, against one thread
    Scaling,
    /// TCP against a Redis sorted set
    Tcp,
    /// The size of the cache, and a tree with ten times the keys
    Large,
    /// Soft-RoCE against perftest
    Rdma,
}

impl Settings {
    fn wants(&self, row: &str) -> bool {
        self.rows.is_empty() || self.rows.iter().any(|text| row.contains(text.as_str()))
    }
}

/// Gives each of `count` contenders a turn in each round, starting with another each time.
/// Returns each contender's rates, by round.
fn take_turns(
    rounds: u64,
    count: usize,
    mut turn: impl FnMut(usize) -> Result<f64>,
) -> Result<Vec<Vec<f64>>> {
    let mut rates = vec![Vec::new(); count];
    for round in 0..rounds as usize {
        for contender in (0..count).map(|place| (place + round) % count) {
            rates[contender].push(turn(contender)?);
        }
    }
    Ok(rates)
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
    let (start, mut loaded) = (Instant::now(), None);
    for &group in Group::value_variants().iter().filter(wanted) {
        let name = format!("{group:?}").to_lowercase();
        eprintln!("[{:3} s] measuring {name}", start.elapsed().as_secs());
        let table = measure(group, settings, &mut loaded)?;
        if !table.rows.is_empty() {
            println!("{}", table.markdown());
        }
        if writes {
            page::rewrite(&settings.page, &name, &table)?;
        }
    }
    let fate = if writes { "rewrote" } else { "left alone" };
    eprintln!("[{:3} s] {fate} {}", start.elapsed().as_secs(), settings.page.display());
    Ok(())
}

/// The tables share one tree, which the first of them loads.
fn measure(group: Group, settings: &Settings, shared: &mut Option<Loaded>) -> Result<Table> {
    let mut tree = || shared.take().map_or_else(|| Loaded::with_keys(settings.keys), Ok);
    let (table, loaded) = match group {
        Group::Rdma => return rdma::table(settings),
        Group::Shm => in_process::against_peers(settings)?,
        Group::Scaling => {
            tree().and_then(|tree| Ok((benchmark::scaling(settings, &tree)?, tree)))?
        }
        Group::Tcp => tree().and_then(|tree| Ok((tcp::table(settings, &tree)?, tree)))?,
        Group::Large => tree().and_then(|tree| Ok((in_process::large(settings, &tree)?, tree)))?,
    };
    *shared = Some(loaded);
    Ok(table)
}
