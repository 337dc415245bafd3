//! The command line.

use std::net::IpAddr;
use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::time::Duration;

use clap::Parser;
use clap::builder::RangedU64ValueParser;
use farleaf::{MAX_KEY_BYTES, MAX_VALUE_BYTES};
use farleaf_common::control::FabricKind;
use farleaf_common::units::{parse_duration, parse_pkey, parse_size};
use farleaf_common::url::{ClusterUrl, DEFAULT_CLUSTER, parse_cluster};

use crate::keys::{KeyFormat, MIN_KEY_BYTES};
use crate::workload::{Mix, Op, Skew, YCSB_THETA};

const MAX_NODES: u64 = 1024;
const MAX_THREADS: u64 = 1024;
const MAX_DEPTH: u64 = 4096;
const MAX_BATCH: u64 = 65_536;
const MAX_KEYS: u64 = 1 << 40;
const MAX_THETA: f64 = 10.0;
const MAX_RAW_BYTES: u64 = 1 << 20;

const EXAMPLES: &str = "\
Examples:
  benchmark 2 50 2                          two nodes on this host, half reads, two threads each
  benchmark 1 B 4 --keys 10M                YCSB B on ten million keys
  benchmark 1 100 1 --fabric tcp --depth 64
  benchmark 1 100 1 --raw 256               the floor: bare READs, with no tree

Exit status: 0 done; 1 errors or wrong reads; 2 bad usage; 3 the cluster failed; 130 interrupted.";

/// Measures Farleaf, checking every result.
///
/// Each of NODES processes is one memory node and one compute node. With no address in
/// memcached.conf they all start on this host. With one, run the same command on each host.
#[derive(Debug, Parser)]
#[command(name = "benchmark", version, after_help = EXAMPLES, allow_negative_numbers = true)]
pub(crate) struct Args {
    /// How many processes take part
    #[arg(value_parser = within(1..=MAX_NODES))]
    pub nodes: usize,
    /// The percentage of reads, the rest being updates; or a YCSB workload, A to F
    #[arg(value_name = "READ%", value_parser = reads)]
    pub reads: Reads,
    /// Client threads in each process
    #[arg(value_parser = within(1..=MAX_THREADS))]
    pub threads: usize,

    /// How long to measure for
    #[arg(long, value_name = "S", default_value = "5", value_parser = some_time)]
    pub seconds: Duration,
    /// How long to warm the caches for, with reads
    #[arg(long, value_name = "S", default_value = "0.5", value_parser = parse_duration)]
    pub warm_up: Duration,
    /// Operations in flight for each thread
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = within(1..=MAX_DEPTH))]
    pub depth: usize,
    /// Pin each client thread to one of the cores that the process may use
    #[arg(long)]
    pub pin: bool,
    /// Time one operation in N [default: 64 on shm, otherwise 1, or 8 with --depth]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    pub sample: Option<u32>,
    /// Print one JSON object, and all else to standard error
    #[arg(long)]
    pub json: bool,

    /// Skew of key popularity; 0 is uniform [default: 0, or YCSB's own for its workloads]
    #[arg(long, value_name = "THETA", value_parser = theta, help_heading = "Workload")]
    pub zipf: Option<f64>,
    /// The percentage of inserts of new keys, in place of updates
    #[arg(long, value_name = "P", default_value_t = 0, value_parser = percent, help_heading = "Workload")]
    pub inserts: u8,
    /// The percentage of deletes, in place of updates
    #[arg(long, value_name = "P", default_value_t = 0, value_parser = percent, help_heading = "Workload")]
    pub deletes: u8,
    /// The percentage of scans, in place of updates
    #[arg(long, value_name = "P", default_value_t = 0, value_parser = percent, help_heading = "Workload")]
    pub scans: u8,
    /// The entries in a scan; for YCSB E, the most
    #[arg(long, value_name = "N", default_value_t = 100, value_parser = within(1..=1 << 32), help_heading = "Workload")]
    pub scan_length: usize,
    /// Read and write N keys at a time, with get_many and put_many
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = within(1..=MAX_BATCH), help_heading = "Workload")]
    pub batch: usize,
    /// Use no tree: run bare READs and WRITEs of this size [default: 256]
    #[arg(
        long, value_name = "BYTES", num_args = 0..=1, default_missing_value = "256",
        value_parser = raw_bytes, help_heading = "Workload",
        conflicts_with_all = ["zipf", "inserts", "deletes", "scans", "batch", "key_file", "tree", "bulk"],
    )]
    pub raw: Option<usize>,
    /// Seeds the choice of operations and keys
    #[arg(long, value_name = "N", default_value_t = 0, help_heading = "Workload")]
    pub seed: u64,

    /// How many keys to load, such as 50000 or 10M [default: 1M, or those of --key-file]
    #[arg(long, value_name = "N", value_parser = key_count, help_heading = "Data")]
    pub keys: Option<u64>,
    /// The size of a key
    #[arg(long, value_name = "BYTES", default_value_t = 8, value_parser = within(MIN_KEY_BYTES as u64..=MAX_KEY_BYTES as u64), help_heading = "Data")]
    pub key_bytes: usize,
    /// The size of a value
    #[arg(long, value_name = "BYTES", default_value = "8", value_parser = value_bytes, help_heading = "Data")]
    pub value_bytes: usize,
    /// Take the keys from a file: lines of text, or SOSD's binary format
    #[arg(long, value_name = "FILE", conflicts_with = "key_bytes", help_heading = "Data")]
    pub key_file: Option<PathBuf>,
    /// The format of that file
    #[arg(
        long,
        value_name = "FORMAT",
        default_value = "auto",
        requires = "key_file",
        help_heading = "Data"
    )]
    pub key_format: KeyFormat,
    /// The slot width to ask the library for [default: the library's]
    #[arg(long, value_name = "BYTES", value_parser = within(16..=128), help_heading = "Data")]
    pub slot_bytes: Option<usize>,
    /// Bulk load the keys, giving full leaves, instead of inserting them in random order
    #[arg(long, help_heading = "Data")]
    pub bulk: bool,
    /// Keep the tree under this name, and skip the load if it is there already
    #[arg(long, value_name = "NAME", conflicts_with_all = ["inserts", "deletes"], help_heading = "Data")]
    pub tree: Option<String>,
    /// The size of each process's index cache, such as 64MiB
    #[arg(long, value_name = "SIZE", value_parser = parse_size, help_heading = "Data")]
    pub cache: Option<u64>,

    /// auto, rdma, shm or tcp [default: auto]
    #[arg(long, value_name = "F", value_parser = fabric, help_heading = "Cluster")]
    pub fabric: Option<FabricChoice>,
    /// Use these memory servers, and lend no memory
    #[arg(long, env = "FARLEAF_URL", help_heading = "Cluster")]
    pub url: Option<ClusterUrl>,
    /// The file that names memcached [default: memcached.conf in . or ..]
    #[arg(long, value_name = "FILE", help_heading = "Cluster")]
    pub config: Option<PathBuf>,
    /// The name under which processes meet, and servers are looked for, in memcached
    #[arg(long, value_name = "NAME", default_value = DEFAULT_CLUSTER, value_parser = parse_cluster, help_heading = "Cluster")]
    pub cluster: String,
    /// How long to wait for the other processes
    #[arg(long, value_name = "S", default_value = "5m", value_parser = some_time, help_heading = "Cluster")]
    pub wait: Duration,
    /// The memory that each process lends [default: enough for the keys]
    #[arg(long, value_name = "SIZE", value_parser = parse_size, help_heading = "Cluster")]
    pub size: Option<u64>,
    /// Keep this many copies of what each process lends, all in that process; needs tcp or rdma
    #[arg(long, value_name = "N", value_parser = within(1..=3), conflicts_with_all = ["url", "raw"], help_heading = "Cluster")]
    pub copies: Option<usize>,
    /// The address at which to lend it [default: the one that faces memcached, or loopback]
    #[arg(long, value_name = "IP", help_heading = "Cluster")]
    pub listen: Option<IpAddr>,
    /// The file that holds the cluster's secret
    #[arg(long, value_name = "FILE", env = "FARLEAF_SECRET_FILE", help_heading = "Cluster")]
    pub secret_file: Option<PathBuf>,
    /// Lend memory to the network with no secret
    #[arg(long, help_heading = "Cluster")]
    pub insecure: bool,
    /// Queue pairs or sockets from each process to each server
    #[arg(long, value_name = "N", value_parser = within(1..=64), help_heading = "Cluster")]
    pub connections: Option<usize>,
    /// The RDMA device
    #[arg(long, value_name = "NAME", help_heading = "Cluster")]
    pub device: Option<String>,
    /// The RDMA port
    #[arg(long, value_name = "N", help_heading = "Cluster")]
    pub port: Option<u8>,
    /// The RDMA GID
    #[arg(long, value_name = "N", help_heading = "Cluster")]
    pub gid_index: Option<u32>,
    /// The RDMA traffic class for the memory that it lends
    #[arg(long, value_name = "N", help_heading = "Cluster")]
    pub traffic_class: Option<u8>,
    /// The service level for that
    #[arg(long, value_name = "N", help_heading = "Cluster")]
    pub service_level: Option<u8>,
    /// The InfiniBand partition for that, such as 0x8001
    #[arg(long, value_name = "KEY", value_parser = parse_pkey, help_heading = "Cluster")]
    pub pkey: Option<u16>,

    /// Set for the processes that node 0 starts on its own host.
    #[arg(long, hide = true)]
    pub child: Option<usize>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Reads {
    Percent(u8),
    Ycsb(char),
}

/// `None` is `auto`.
#[derive(Clone, Copy, Debug)]
pub(crate) struct FabricChoice(pub Option<FabricKind>);

impl Args {
    pub fn mix(&self) -> Result<Mix, String> {
        let others =
            [(Op::Insert, self.inserts), (Op::Delete, self.deletes), (Op::Scan, self.scans)];
        match self.reads {
            Reads::Percent(reads) => Mix::new(&[&[(Op::Read, reads)], &others[..]].concat())
                .ok_or("reads, --inserts, --deletes and --scans add up to over 100%"),
            Reads::Ycsb(letter) => Mix::ycsb(letter)
                .filter(|_| others.iter().all(|other| other.1 == 0) && self.raw.is_none())
                .ok_or("a YCSB workload cannot go with --inserts, --deletes, --scans or --raw"),
        }
        .map_err(String::from)
    }

    pub fn skew(&self) -> Skew {
        match (self.zipf, self.reads) {
            (Some(theta), _) => Skew::Zipf(theta),
            (None, Reads::Percent(_)) => Skew::UNIFORM,
            // YCSB's "latest" ranks the keys themselves by age, and hashes nothing.
            (None, Reads::Ycsb('D')) => Skew::Zipf(YCSB_THETA),
            (None, Reads::Ycsb(_)) => Skew::Scrambled,
        }
    }

    /// The fabric that `--fabric` names, or else the URL.
    pub fn fabric(&self) -> Option<FabricKind> {
        self.fabric.map_or_else(|| self.url.as_ref()?.fabric, |choice| choice.0)
    }
}

fn within(range: RangeInclusive<u64>) -> RangedU64ValueParser<usize> {
    RangedU64ValueParser::new().range(range)
}

fn percent(text: &str) -> Result<u8, &'static str> {
    let number = text.strip_suffix('%').unwrap_or(text).parse().ok();
    number.filter(|number| *number <= 100).ok_or("write a whole number from 0 to 100")
}

fn reads(text: &str) -> Result<Reads, &'static str> {
    let upper = text.to_ascii_uppercase();
    match upper.trim_start_matches("YCSB").trim_start_matches('-').as_bytes() {
        &[letter @ b'A'..=b'F'] => Ok(Reads::Ycsb(letter.into())),
        _ => percent(text)
            .map(Reads::Percent)
            .map_err(|_| "write a whole number from 0 to 100, or a YCSB letter from A to F"),
    }
}

fn theta(text: &str) -> Result<f64, String> {
    let theta = text.parse().ok().filter(|theta| (0.0..=MAX_THETA).contains(theta));
    theta.ok_or_else(|| format!("write a number from 0 to {MAX_THETA}, such as 0.99"))
}

fn some_time(text: &str) -> Result<Duration, String> {
    Some(parse_duration(text)?).filter(|time| !time.is_zero()).ok_or("it must be over 0".into())
}

/// Counts go by thousands, unlike sizes.
fn key_count(text: &str) -> Result<u64, String> {
    let text = text.replace('_', "").to_ascii_uppercase();
    let units = [("K", 1e3), ("M", 1e6), ("G", 1e9), ("B", 1e9), ("", 1.0)];
    let scaled =
        |(unit, scale): (&str, f64)| Some(text.strip_suffix(unit)?.parse::<f64>().ok()? * scale);
    let whole = |count: &f64| (count - count.round()).abs() < 1e-3;
    let count = units.into_iter().find_map(scaled).filter(whole).map(|count| count.round() as u64);
    count
        .filter(|count| (1..=MAX_KEYS).contains(count))
        .ok_or_else(|| format!("write a count from 1 to {MAX_KEYS}, such as 50000 or 10M"))
}

fn value_bytes(text: &str) -> Result<usize, String> {
    let bytes = Some(parse_size(text)? as usize).filter(|bytes| *bytes <= MAX_VALUE_BYTES);
    bytes.ok_or_else(|| format!("a value has at most {MAX_VALUE_BYTES} bytes"))
}

fn raw_bytes(text: &str) -> Result<usize, String> {
    match parse_size(text)? {
        bytes @ 8..=MAX_RAW_BYTES if bytes.is_multiple_of(8) => Ok(bytes as usize),
        _ => Err(format!("write a multiple of 8, from 8 to {MAX_RAW_BYTES}")),
    }
}

fn fabric(text: &str) -> Result<FabricChoice, String> {
    (!text.eq_ignore_ascii_case("auto")).then(|| text.parse()).transpose().map(FabricChoice)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn numbers_are_read_as_people_write_them() {
        for text in ["1500000", "1_500_000", "1.5M", "1500k", "1.5e6"] {
            assert_eq!(key_count(text), Ok(1_500_000), "{text}");
        }
        for text in ["", "0", "-1", "1.5", "1,500", "M", "nan", "inf", "1e30"] {
            assert!(key_count(text).is_err(), "{text}");
        }
        assert_eq!(["50", "50%"].map(reads), [Ok(Reads::Percent(50)); 2]);
        assert_eq!(["e", "ycsb-e", "YCSBE"].map(reads), [Ok(Reads::Ycsb('E')); 3]);
    }

    #[test]
    fn only_a_letter_with_no_zipf_flag_is_scrambled() {
        let skew = |line: &str| Args::parse_from(format!("benchmark {line}").split(' ')).skew();
        assert_eq!(["1 A 1", "1 B 1", "1 C 1", "1 E 1", "1 F 1"].map(skew), [Skew::Scrambled; 5]);
        assert_eq!(["1 D 1", "1 A 1 --zipf 0.99"].map(skew), [Skew::Zipf(0.99); 2]);
        assert_eq!(["1 50 1", "1 A 1 --zipf 0"].map(skew), [Skew::UNIFORM; 2]);
    }
}
