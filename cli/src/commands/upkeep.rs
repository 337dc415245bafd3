//! `gc`, `compact`, `rebalance`, `drain` and `forget`: upkeep while clients work.

use clap::Args;
use farleaf::{Client, MoveReport, Refusal, UpkeepOptions};
use farleaf_common::units::{format_size, parse_size};
use serde_json::json;

use crate::args::Report;
use crate::connection::Connection;
use crate::escape::show;
use crate::failure::Outcome;
use crate::terminal::{self, counted};

/// The flags that these commands share.
#[derive(Args, Clone, Copy, Debug)]
pub struct Upkeep {
    /// Say what it would do, and change nothing
    #[arg(long)]
    dry_run: bool,
    /// The most that it reads or moves each second, such as 200MiB [default: 64MiB]
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    rate: Option<u64>,
    #[command(flatten)]
    report: Report,
}

impl Upkeep {
    /// Runs `work`, with a progress bar for as long as it has its options.
    fn run<T>(self, work: impl FnOnce(UpkeepOptions) -> farleaf::Result<T>) -> farleaf::Result<T> {
        let bar = terminal::progress(Some(0));
        let shown = bar.clone();
        let options = UpkeepOptions::new().dry_run(self.dry_run).on_progress(move |progress| {
            shown.set_length(progress.bytes_lent.max(progress.bytes_seen));
            shown.set_position(progress.bytes_seen);
            shown.set_message(match progress.bytes_moved {
                0 => format!("pass {}", progress.pass),
                moved => format!("pass {}, {} moved", progress.pass, format_size(moved)),
            });
        });
        let done = work(self.rate.into_iter().fold(options, UpkeepOptions::rate));
        bar.finish_and_clear();
        done
    }

    fn verb(self, done: &'static str, planned: &'static str) -> &'static str {
        if self.dry_run { planned } else { done }
    }

    /// Frees leaked blocks.
    pub fn gc(self, connection: &Connection) -> Outcome {
        let client = connection.client()?;
        let swept = match self.run(|options| client.sweep(options)) {
            Err(error) if error.refusal() == Some(Refusal::Version) && !self.dry_run => {
                terminal::say(
                    "note: a server is of release 0.1, so no other client may be connected",
                );
                client.gc()?
            }
            swept => swept?,
        };
        for (node, why) in &swept.unreached {
            terminal::say(format!("note: node {node} was not swept, and no tree uses it: {why}"));
        }
        if self.report.json {
            let unreached =
                swept.unreached.iter().map(|(node, why)| json!({ "node": node, "error": why }));
            return terminal::print_json(&json!({
                "blocks_freed": swept.blocks_freed,
                "bytes_freed": swept.bytes_freed,
                "bytes_used": swept.bytes_used,
                "unreached": Vec::from_iter(unreached),
                "dry_run": self.dry_run,
            }));
        }
        terminal::print(format!(
            "{} {} ({}); the trees hold {}",
            self.verb("freed", "would free"),
            counted(swept.blocks_freed, "block", "blocks"),
            format_size(swept.bytes_freed),
            format_size(swept.bytes_used)
        ))
    }

    /// Compacts or rebalances.
    pub fn make_moves(
        self,
        connection: &Connection,
        moves: impl FnOnce(&Client, UpkeepOptions) -> farleaf::Result<MoveReport>,
    ) -> Outcome {
        let client = connection.client()?;
        let moved = self.run(|options| moves(&client, options))?;
        if self.report.json {
            return terminal::print_json(&json!({
                "blocks_moved": moved.blocks_moved,
                "bytes_moved": moved.bytes_moved,
                "dry_run": self.dry_run,
            }));
        }
        terminal::print(format!(
            "{} {} ({})",
            self.verb("moved", "would move"),
            counted(moved.blocks_moved, "block", "blocks"),
            format_size(moved.bytes_moved)
        ))
    }

    /// Empties a node and retires it.
    pub fn drain(self, connection: &Connection, node: u16) -> Outcome {
        self.make_moves(connection, |client, options| client.drain(node, options))?;
        if !self.dry_run {
            terminal::say(format!("node {node} is retired, and its servers can be stopped"));
        }
        Ok(())
    }

    /// Retires a node that is gone.
    pub fn forget(self, connection: &Connection, node: u16) -> Outcome {
        let client = connection.client()?;
        let mut broken = self.run(|options| client.forget(node, options.dry_run(true)))?;
        for name in &broken {
            terminal::say(format!("the tree {} has a part on node {node}", show(name)));
        }
        if !self.dry_run {
            broken = self.run(|options| client.forget(node, options))?;
        }
        if self.report.json {
            let report = json!({ "node": node, "broken_trees": broken, "dry_run": self.dry_run });
            return terminal::print_json(&report);
        }
        let cure = if broken.is_empty() { "" } else { "; restore with --replace, or drop" };
        terminal::print(format!(
            "{} node {node}, which breaks {}{cure}",
            self.verb("forgot", "would forget"),
            counted(broken.len() as u64, "tree", "trees")
        ))
    }
}
