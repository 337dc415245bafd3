//! One function for each command.

pub mod backup;
mod census;
mod copies;
pub mod doctor;
pub mod entry;
mod inspect;
pub mod load;
pub mod scan;
pub mod upkeep;

use clap::CommandFactory;
use farleaf::Client;

use crate::args::{Cli, Command};
use crate::failure::Outcome;
use crate::{interrupt, terminal};

/// Runs the command that `cli` names.
pub fn run(cli: Cli) -> Outcome {
    let connection = &cli.connection;
    if matches!(
        cli.command,
        Command::Put(_)
            | Command::Incr(_)
            | Command::Load(_)
            | Command::Restore(_)
            | Command::Drop { .. }
    ) || matches!(&cli.command, Command::Del(del) if del.is_of_one_key())
    {
        interrupt::defer();
    }
    match cli.command {
        Command::Put(put) => put.run(connection),
        Command::Get(get) => get.run(connection),
        Command::Ttl(ttl) => ttl.run(connection),
        Command::Incr(incr) => incr.run(connection),
        Command::Del(del) => del.run(connection),
        Command::Count(count) => count.run(connection),
        Command::Scan(scan) => scan.run(connection),
        Command::Load(load) => load.run(connection),
        Command::Dump(dump) => dump.run(connection),
        Command::Restore(restore) => restore.run(connection),
        Command::Trees { sizes: false, report } => inspect::trees(connection, report),
        Command::Trees { sizes: true, report } => census::tree_sizes(connection, report),
        Command::Sessions(report) => census::sessions(connection, report),
        Command::Drop { name } => inspect::drop_tree(connection, &name),
        Command::Status(report) => inspect::status(connection, report),
        Command::Check { copies, report } => inspect::check(connection, copies, report),
        Command::Switchover { node, report } => copies::switchover(connection, node, report),
        Command::Gc(upkeep) => upkeep.gc(connection),
        Command::Compact(upkeep) => upkeep.make_moves(connection, Client::compact),
        Command::Rebalance(upkeep) => upkeep.make_moves(connection, Client::rebalance),
        Command::Drain { node, upkeep } => upkeep.drain(connection, node),
        Command::Forget { node, upkeep } => upkeep.forget(connection, node),
        Command::Doctor(doctor) => doctor.run(connection),
        Command::Completions { shell } => {
            // The generator panics if its writer fails, so it is given one that cannot.
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "farleaf", &mut script);
            terminal::write(&script)
        }
    }
}
