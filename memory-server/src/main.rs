//! The `memory-server` command.

use std::ffi::OsString;
use std::io::{self, IsTerminal, Write};
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use clap::builder::BoolishValueParser;
use clap::{Args, Parser, ValueEnum};
use farleaf_common::conf;
use farleaf_common::units::{parse_duration, parse_pkey, parse_size};
use farleaf_common::url::{DEFAULT_CLUSTER, DEFAULT_PORT};
use memory_server::{Error, FabricKind, Server, ServerBuilder};
use tokio::signal::unix::{SignalKind, signal};
use tracing_subscriber::EnvFilter;
use tracing_subscriber::filter::LevelFilter;

const EXAMPLES: &str = "\
Examples:
  memory-server
  memory-server --id 1 --listen 0.0.0.0:7600 --size 32GiB --secret-file /etc/farleaf/secret
  memory-server --memcached 192.0.2.10:11211 --pool /dev/shm/farleaf.pool
  memory-server --id 0 --etcd http://192.0.2.10:2379 --listen 192.0.2.11:7600 --secret-file secret

Once it serves, it prints `ready URL` to standard output. Logs go to standard error and follow
RUST_LOG. SIGTERM or Ctrl-C stops it cleanly; a primary first hands over to a mirror.
Exit status: 0 stopped cleanly; 2 bad settings or a refused pool file; 3 any other failure.";

/// Lends this host's memory to Farleaf clients.
#[derive(Parser)]
#[command(name = "memory-server", version, after_help = EXAMPLES)]
struct Flags {
    /// This server's number in its cluster. Node 0 holds the catalog
    #[arg(long, value_name = "N", default_value_t = 0)]
    id: u16,
    /// Where to listen. Port 0 picks a free one. Beyond loopback, needs --secret-file or --insecure
    #[arg(long, value_name = "ADDR", default_value_t = format!("127.0.0.1:{DEFAULT_PORT}"))]
    listen: String,
    /// The HOST or HOST:PORT by which clients reach this server, if not the one it listens on
    #[arg(long, value_name = "ADDR")]
    advertise: Option<String>,
    /// The size of the pool [default: the pool file's, else 4GiB or half of this host's memory]
    #[arg(long, value_parser = parse_size)]
    size: Option<u64>,
    /// What to serve: rdma alone, or shm, tcp or both [default: the best available]
    #[arg(long, value_name = "rdma|shm|tcp", value_delimiter = ',')]
    fabric: Vec<FabricKind>,
    /// Publish this server in that memcached
    #[arg(long, value_name = "HOST:PORT", conflicts_with = "config")]
    memcached: Option<String>,
    /// Read memcached's address from a memcached.conf
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// The cluster's name
    #[arg(long, value_name = "NAME", default_value = DEFAULT_CLUSTER)]
    cluster: String,
    /// Keep the pool in this file, so that it outlives the server. It is made if it is missing
    #[arg(long, value_name = "FILE")]
    pool: Option<PathBuf>,
    /// Open a pool file whose tables are damaged, and lend nothing until `farleaf gc` has rebuilt them
    #[arg(long, requires = "pool")]
    rebuild: bool,
    /// Admit only clients that know the secret in this file
    #[arg(long, value_name = "FILE", env = "FARLEAF_SECRET_FILE")]
    secret_file: Option<PathBuf>,
    /// Listen beyond loopback with no secret: anyone who can connect can read and write the pool
    #[arg(long)]
    insecure: bool,
    /// Fence a tcp or rdma client that has been silent for this long
    #[arg(long, value_name = "TIME", default_value = "2s", value_parser = parse_duration)]
    lease: Duration,
    /// How many clients a new pool has log space for [default: one a MiB, from 32 to 4096]
    #[arg(long, value_name = "N")]
    max_sessions: Option<u32>,
    /// Serve Prometheus metrics at /metrics and a health check at /health, on this HOST:PORT
    #[arg(long, value_name = "ADDR")]
    metrics: Option<String>,
    /// How to write logs
    #[arg(long, value_name = "FORMAT", value_enum, default_value_t = LogFormat::Text)]
    log_format: LogFormat,
    /// The RDMA device [default: the best that has an active port]
    #[arg(long, value_name = "NAME")]
    device: Option<String>,
    /// The port of the RDMA device [default: the active ones]
    #[arg(long, value_name = "N")]
    port: Option<u8>,
    /// The RDMA GID [default: RoCE v2 where there is one]
    #[arg(long, value_name = "N")]
    gid_index: Option<u32>,
    /// The traffic class of this server's and its clients' packets: on RoCE v2, DSCP x 4, plus 2 for ECN
    #[arg(long, value_name = "N", default_value_t = 0)]
    traffic_class: u8,
    /// Their service level, from 0 to 15
    #[arg(long, value_name = "N", default_value_t = 0)]
    service_level: u8,
    /// Their InfiniBand partition, such as 0x8001 [default: each port's first]
    #[arg(long, value_name = "KEY", value_parser = parse_pkey)]
    pkey: Option<u16>,
    /// If RDMA is needed and its device is missing, exit with status 3 and not 2: it may be late
    #[arg(long, env = "FARLEAF_EXPECT_NIC", value_parser = BoolishValueParser::new())]
    expect_nic: bool,
    /// Keep the lock table in host memory, even if the NIC has memory of its own
    #[arg(long)]
    host_locks: bool,
    #[command(flatten, next_help_heading = "Replication")]
    replication: ReplicationFlags,
}

#[derive(Args)]
struct ReplicationFlags {
    /// Be one copy of a node, with the servers that have the same --etcd, --cluster and --id
    #[arg(long, value_name = "URL", value_delimiter = ',')]
    etcd: Option<Vec<String>>,
    /// How many copies the node should have, from 1 to 3; further servers are spares [default: 2]
    #[arg(long, value_name = "N")]
    copies: Option<u8>,
    /// Refuse writes while the node has fewer whole copies than this [default: 1]
    #[arg(long, value_name = "N")]
    min_copies: Option<u8>,
    /// Give up on another copy that has been silent for this long [default: 500ms]
    #[arg(long, value_name = "TIME", value_parser = parse_duration)]
    failover_after: Option<Duration>,
    /// Send a new copy at most this much each second [default: 1GiB]
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    copy_rate: Option<u64>,
    /// Make this pool file the only copy although it may be out of date, when all others are lost
    #[arg(long)]
    force_primary: bool,
    /// The authority that signed etcd's certificate, as PEM [default: the public ones]
    #[arg(long, value_name = "FILE")]
    etcd_ca: Option<PathBuf>,
    /// The certificate by which etcd knows this server, as PEM
    #[arg(long, value_name = "FILE", requires = "etcd_key")]
    etcd_cert: Option<PathBuf>,
    /// That certificate's key, as PEM
    #[arg(long, value_name = "FILE", requires = "etcd_cert")]
    etcd_key: Option<PathBuf>,
    /// Log in to etcd with the USER:PASSWORD in this file
    #[arg(long, value_name = "FILE")]
    etcd_user_file: Option<PathBuf>,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum LogFormat {
    Text,
    Json,
}

impl Flags {
    fn settings(self) -> Result<ServerBuilder, Error> {
        fn set<T>(
            to: ServerBuilder,
            setter: fn(ServerBuilder, T) -> ServerBuilder,
            value: Option<T>,
        ) -> ServerBuilder {
            value.into_iter().fold(to, setter)
        }
        let configured =
            self.config.map(|path| conf::read(&path)).transpose().map_err(Error::Settings)?;
        if configured == Some(None) {
            tracing::warn!("the --config file names no memcached, so this server is not published");
        }
        let mut to = Server::builder()
            .id(self.id)
            .listen(self.listen)
            .fabrics(self.fabric)
            .cluster(self.cluster)
            .insecure(self.insecure)
            .traffic_class(self.traffic_class)
            .service_level(self.service_level)
            .expect_nic(self.expect_nic)
            .host_locks(self.host_locks)
            .lease(self.lease);
        to = set(to, ServerBuilder::advertise, self.advertise);
        to = set(to, ServerBuilder::size, self.size);
        to = set(to, ServerBuilder::memcached, self.memcached.or(configured.flatten()));
        to = set(to, ServerBuilder::pool_file, self.pool);
        to = set(to, ServerBuilder::secret_file, self.secret_file);
        to = set(to, ServerBuilder::max_sessions, self.max_sessions);
        to = set(to, ServerBuilder::metrics, self.metrics);
        to = set(to, ServerBuilder::device, self.device);
        to = set(to, ServerBuilder::port, self.port);
        to = set(to, ServerBuilder::pkey, self.pkey);
        to = to.rebuild(self.rebuild);
        let copy = self.replication;
        to = set(to.force_primary(copy.force_primary), ServerBuilder::etcd, copy.etcd);
        to = set(to, ServerBuilder::copies, copy.copies);
        to = set(to, ServerBuilder::min_copies, copy.min_copies);
        to = set(to, ServerBuilder::failover_after, copy.failover_after);
        to = set(to, ServerBuilder::copy_rate, copy.copy_rate);
        to = set(to, ServerBuilder::etcd_ca, copy.etcd_ca);
        to = set(
            to,
            |to, (cert, key)| to.etcd_identity(cert, key),
            copy.etcd_cert.zip(copy.etcd_key),
        );
        to = set(to, ServerBuilder::etcd_user_file, copy.etcd_user_file);
        Ok(set(to, ServerBuilder::gid_index, self.gid_index))
    }
}

fn main() -> ExitCode {
    run(std::env::args_os().collect())
}

/// The Python package compiles this file too, and calls this.
pub(crate) fn run(arguments: Vec<OsString>) -> ExitCode {
    let flags = Flags::parse_from(arguments);
    let format = flags.log_format;
    start_logging(format);
    let Err(error) = serve(flags) else { return ExitCode::SUCCESS };
    match format {
        LogFormat::Text => _ = writeln!(io::stderr(), "memory-server: {error}"),
        LogFormat::Json => tracing::error!("{error}"),
    }
    ExitCode::from(if matches!(error, Error::Settings(_) | Error::PoolFile(_)) { 2 } else { 3 })
}

fn start_logging(format: LogFormat) {
    let filter =
        EnvFilter::builder().with_default_directive(LevelFilter::INFO.into()).from_env_lossy();
    // Memcached's connection pool repeats at error level what the server reports once.
    let filter = "r2d2=off".parse().into_iter().fold(filter, EnvFilter::add_directive);
    let logs = tracing_subscriber::fmt()
        .with_env_filter(filter)
        .with_target(false)
        .log_internal_errors(false)
        .with_writer(io::stderr);
    match format {
        LogFormat::Text => logs.with_ansi(io::stderr().is_terminal()).init(),
        LogFormat::Json => logs.json().flatten_event(true).init(),
    }
}

fn serve(flags: Flags) -> Result<(), Error> {
    let failed = |error| Error::Host(format!("cannot listen for signals: {error}"));
    let runtime =
        tokio::runtime::Builder::new_current_thread().enable_io().build().map_err(failed)?;
    runtime.block_on(async {
        // Caught from before the pool file is opened, so that it is always closed cleanly.
        let mut terminate = signal(SignalKind::terminate()).map_err(failed)?;
        let mut interrupt = signal(SignalKind::interrupt()).map_err(failed)?;
        let server = flags.settings()?.start()?;
        // A closed standard output is no reason to stop serving.
        let _ = writeln!(io::stdout(), "ready {}", server.url());
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
        server.stop()
    })
}
