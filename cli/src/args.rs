//! The command line: each command, and its help.

use clap::{Args, Parser, Subcommand};

use crate::commands::upkeep::Upkeep;
use crate::commands::{backup, doctor, entry, load, scan};
use crate::connection::Connection;

/// Reads, writes, loads, backs up and inspects Farleaf trees.
#[derive(Debug, Parser)]
#[command(
    name = "farleaf",
    version,
    after_help = "\
Example:
  memory-server &
  farleaf put pear green
  farleaf scan

Exit status:
  0  done
  1  no such key or tree, a condition did not hold, or a check or a salvage found damage
  2  bad usage or input
  3  the cluster failed"
)]
pub struct Cli {
    #[command(subcommand)]
    pub command: Command,
    #[command(flatten)]
    pub connection: Connection,
}

/// What to do.
#[derive(Debug, Subcommand)]
pub enum Command {
    /// Store a value under a key, creating the tree if it is missing
    #[command(after_help = "\
Examples:
  farleaf put pear green
  farleaf put logo --file logo.png
  farleaf put leader host-a --if-absent
  farleaf put session/42 ada --ttl 30s
  farleaf put --key-format u64 42 answer")]
    Put(entry::Put),

    /// Print a key's value
    #[command(after_help = "\
Examples:
  farleaf get pear
  farleaf get logo --raw > logo.png")]
    Get(entry::Get),

    /// Print how many seconds a key has left, or `forever`
    #[command(after_help = "Example:\n  farleaf ttl session/42")]
    Ttl(entry::Ttl),

    /// Add to a counter and print the sum, creating the tree if it is missing
    ///
    /// A missing key counts as 0. The counter is stored as --value-format i64 stores a number.
    #[command(after_help = "\
Examples:
  farleaf incr visits
  farleaf incr stock/pear -3")]
    Incr(entry::Incr),

    /// Delete a key, or delete a range of keys and print how many there were
    #[command(
        alias = "delete",
        after_help = "\
Examples:
  farleaf del pear
  farleaf del leader --if-value host-a
  farleaf del --prefix session/
  farleaf del --from 2024 --to 2026"
    )]
    Del(entry::Del),

    /// Print how many keys there are
    #[command(after_help = "\
Examples:
  farleaf count
  farleaf --tree files count --prefix /usr/bin/")]
    Count(scan::Count),

    /// Print entries in key order, as KEY<tab>VALUE
    ///
    /// A key or value that is not plain text is printed in the shell's $'...' form, which `farleaf
    /// load` reads back. Everything else, backslashes included, is printed as it is.
    #[command(after_help = "\
Examples:
  farleaf scan --prefix user: --limit 10
  farleaf scan --key-format u64 --from 100 --to 200 --reverse
  farleaf scan --key-format text,i64 --prefix oslo
  farleaf scan --json | jq .value
  farleaf scan | farleaf --tree copy load -")]
    Scan(scan::Scan),

    /// Put the rows of a TSV, CSV or JSON Lines file, creating the tree if it is missing
    ///
    /// A later row wins over an earlier one with the same key. The format, encoding, delimiter,
    /// quoting and header are worked out from the file; where it could be read in two ways, the
    /// load stops and names the flag that settles it.
    #[command(after_help = "\
Examples:
  find /usr -printf '%p\\t%s\\n' | farleaf --tree files load -
  farleaf load customers.csv --key email --value name
  farleaf load events.jsonl --key id --key-format u64 --whole-row")]
    Load(load::Load),

    /// Back a tree or all of them up to a file, while they stay in use
    #[command(after_help = "\
Examples:
  farleaf --tree orders dump orders.dump
  farleaf dump --all cluster.dump
  farleaf --tree orders dump - | zstd > orders.dump.zst
  farleaf --tree sessions dump --format 2 sessions.dump
  farleaf --tree orders dump --salvage rest.dump")]
    Dump(backup::Dump),

    /// Make a tree or all of them from a backup: all of it, or none
    #[command(after_help = "\
Examples:
  farleaf --tree orders restore orders.dump
  farleaf restore --all cluster.dump
  farleaf restore --all --only orders --replace cluster.dump
  zstdcat orders.dump.zst | farleaf --tree orders restore --replace -")]
    Restore(backup::Restore),

    /// List the trees
    #[command(after_help = "Examples:\n  farleaf trees\n  farleaf trees --sizes")]
    Trees {
        /// Also count each tree's keys, and its memory on each node
        #[arg(long)]
        sizes: bool,
        #[command(flatten)]
        report: Report,
    },

    /// List each client's host, process, fabric and age, for each server that it uses
    #[command(after_help = "Example:\n  farleaf sessions")]
    Sessions(Report),

    /// Delete a tree and free its memory
    #[command(after_help = "Example:\n  farleaf drop orders")]
    Drop {
        /// The tree
        name: String,
    },

    /// Show each server's fabrics, memory, lock placement and sessions, and each node's copies
    #[command(after_help = "Example:\n  farleaf --url memcached://10.0.0.1:11211 status --json")]
    Status(Report),

    /// Walk a tree and verify its structure
    #[command(after_help = "\
Examples:
  farleaf --tree orders check --json
  farleaf --tree orders check --copies")]
    Check {
        /// Also compare every mirror's copy of the tree with the primary's
        #[arg(long)]
        copies: bool,
        #[command(flatten)]
        report: Report,
    },

    /// Make a mirror of a replicated node its primary, while clients go on
    #[command(after_help = "Example:\n  farleaf switchover 0")]
    Switchover {
        /// The node's id
        node: u16,
        #[command(flatten)]
        report: Report,
    },

    /// Free the blocks that crashed clients leaked, while clients go on
    #[command(after_help = "Examples:\n  farleaf gc\n  farleaf gc --dry-run")]
    Gc(Upkeep),

    /// Empty the sparse parts of each pool, so that their memory can hold blocks of any size
    #[command(after_help = "Example:\n  farleaf compact")]
    Compact(Upkeep),

    /// Move blocks until every server uses the same share of its pool
    #[command(after_help = "Example:\n  farleaf rebalance --rate 200MiB")]
    Rebalance(Upkeep),

    /// Move everything off a node and retire it, while clients go on
    #[command(after_help = "Example:\n  farleaf drain 2")]
    Drain {
        /// The node's id, which may not be 0
        node: u16,
        #[command(flatten)]
        upkeep: Upkeep,
    },

    /// Retire a node that is gone for good, and say which trees that breaks. It cannot be undone
    #[command(after_help = "Examples:\n  farleaf forget 2 --dry-run\n  farleaf forget 2")]
    Forget {
        /// The node's id, which may not be 0
        node: u16,
        #[command(flatten)]
        upkeep: Upkeep,
    },

    /// Check this host's NICs, memlock limit and hugepages, and each server, and say what to fix
    #[command(after_help = "\
Examples:
  farleaf doctor --host-only
  farleaf --url memcached://10.0.0.1:11211 doctor --json")]
    Doctor(doctor::Doctor),

    /// Print a script that completes farleaf's commands and flags in a shell
    #[command(after_help = "Example:\n  source <(farleaf completions bash)")]
    Completions {
        /// The shell
        shell: clap_complete::Shell,
    },
}

/// The flags of a command that prints a report.
#[derive(Args, Clone, Copy, Debug)]
pub struct Report {
    /// Print the report as one line of JSON
    #[arg(long)]
    pub json: bool,
}

#[cfg(test)]
mod tests {
    use clap::CommandFactory;

    use super::*;

    #[test]
    fn every_command_has_an_example_that_parses() {
        Cli::command().debug_assert();
        for command in Cli::command().get_subcommands() {
            let help = command.get_after_help().map(ToString::to_string).unwrap_or_default();
            let calls = help.split(['\n', '|', '(', ')', '>']).map(str::trim);
            let calls: Vec<&str> = calls.filter(|call| call.starts_with("farleaf ")).collect();
            assert!(calls.iter().any(|call| call.contains(command.get_name())), "{help}");
            for call in calls {
                Cli::try_parse_from(call.split(' '))
                    .unwrap_or_else(|error| panic!("{call}: {error}"));
            }
        }
    }
}
