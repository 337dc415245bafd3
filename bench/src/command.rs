//! A run from start to end: meet, find servers, measure, report, and leave in order.

use std::io::{self, Write};
use std::process::ExitCode;

use clap::Parser;
use farleaf_common::conf;
use tracing_subscriber::EnvFilter;

use crate::args::Args;
use crate::console::Console;
use crate::failure::Failure;
use crate::meeting::{Child, Meeting, Memcached, Parent};
use crate::node::Node;
use crate::plan::Plan;
use crate::servers::{self, Servers};
use crate::{os, raw, tree};

/// Runs `benchmark` with this process's arguments.
pub fn main() -> ExitCode {
    let args = Args::parse();
    let filter = EnvFilter::try_from_default_env().unwrap_or_else(|_| EnvFilter::new("warn"));
    tracing_subscriber::fmt().with_env_filter(filter).with_writer(io::stderr).init();
    let console = match (args.child, args.json) {
        (Some(_), _) => Console::Silent,
        (None, true) => Console::Json,
        (None, false) => Console::Text,
    };
    match run(args, console) {
        Ok(all_right) => ExitCode::from(u8::from(!all_right)),
        Err(failure) => {
            if console != Console::Silent {
                let _ = writeln!(io::stderr(), "error: {failure}");
            }
            ExitCode::from(failure.exit_code())
        }
    }
}

fn run(args: Args, console: Console) -> Result<bool, Failure> {
    let memcached = match args.config.clone().or_else(conf::find) {
        Some(path) if args.child.is_none() => conf::read(&path).map_err(Failure::Usage)?,
        _ => None,
    };
    let plan = Plan::new(args).map_err(Failure::Usage)?;
    os::catch_interrupts().map_err(Failure::cluster)?;
    let mut meeting = meet(&plan.args, memcached.as_deref(), console)?;
    let mut node =
        Node { plan: &plan, meeting: &mut *meeting, console, memcached: memcached.as_deref() };

    // Lent memory outlives the word that this process is leaving, so that others can stop first.
    let mut servers = None;
    let outcome = node.agree().and_then(|()| {
        let found = servers.insert(Servers::find_or_lend(&mut node)?);
        let all_right = take_part(&mut node, found)?;
        // No process takes its memory away until all have disconnected.
        node.barrier().map(|()| all_right)
    });
    outcome.map_err(|failure| {
        let others = meeting.give_up(&failure);
        failure.beside(&others)
    })
}

fn meet(
    args: &Args,
    memcached: Option<&str>,
    console: Console,
) -> Result<Box<dyn Meeting>, Failure> {
    let (nodes, threads) = (args.nodes, args.threads);
    let plural = |count, one, many| format!("{count} {}", if count == 1 { one } else { many });
    let crew = format!(
        "{} of {}",
        plural(nodes, "process", "processes"),
        plural(threads, "thread", "threads")
    );
    Ok(match (args.child, memcached) {
        (Some(node), _) => Box::new(Child::join(node, args.wait)?),
        (None, None) => {
            console.say(format_args!(
                "starting {crew}, all on this host: memcached.conf gives no address"
            ));
            Box::new(Parent::start(nodes, args.wait)?)
        }
        (None, Some(address)) => {
            console.say(format_args!("waiting for {crew} to meet through memcached at {address}"));
            let meeting = Memcached::join(address, &args.cluster, nodes, args.wait)?;
            console.say(format_args!("this is node {}", meeting.node()));
            Box::new(meeting)
        }
    })
}

fn take_part(node: &mut Node<'_>, servers: &Servers) -> Result<bool, Failure> {
    match node.plan.args.raw {
        Some(bytes) => {
            let mut bench = raw::RawBench::connect(servers::host(&node.plan.args, &servers.url)?)?;
            let measured = bench.run(node, bytes)?;
            node.report(&measured)
        }
        None => {
            let mut bench = tree::TreeBench::connect(node.plan, &servers.url)?;
            let measured = bench.run(node, servers.are_lent())?;
            node.report(&measured)
        }
    }
}
