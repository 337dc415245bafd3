//! `doctor`: looks at this host and at the cluster, and says how to fix what is wrong.

mod cluster;
mod host;
mod logout;

use clap::Args;
use farleaf_common::units::parse_pkey;
use farleaf_fabric::rdma::choose::Selection;
use farleaf_fabric::rdma::device::Traffic;
use serde_json::json;

use crate::args::Report;
use crate::connection::Connection;
use crate::failure::{Failure, NEGATIVE, Outcome};
use crate::terminal::{self, counted};

/// The flags of `doctor`.
#[derive(Args, Debug)]
pub struct Doctor {
    /// Check this host alone, as before any server runs
    #[arg(long)]
    host_only: bool,
    /// Test this host's NIC in that InfiniBand partition [default: its port's first]
    #[arg(long, value_name = "KEY", value_parser = parse_pkey)]
    pkey: Option<u16>,
    #[command(flatten)]
    report: Report,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Level {
    Ok,
    /// It works, and could work better.
    Note,
    Problem,
}

impl Level {
    fn name(self) -> &'static str {
        match self {
            Self::Ok => "ok",
            Self::Note => "note",
            Self::Problem => "problem",
        }
    }
}

/// What one check found. All but an ok one has a fix.
#[derive(Debug)]
struct Finding {
    check: &'static str,
    level: Level,
    text: String,
    fix: Option<String>,
}

impl Finding {
    fn ok(check: &'static str, text: impl Into<String>) -> Self {
        Self { check, level: Level::Ok, text: text.into(), fix: None }
    }

    fn note(check: &'static str, text: impl Into<String>, fix: impl Into<String>) -> Self {
        Self { check, level: Level::Note, text: text.into(), fix: Some(fix.into()) }
    }

    fn problem(check: &'static str, text: impl Into<String>, fix: impl Into<String>) -> Self {
        Self { level: Level::Problem, ..Self::note(check, text, fix) }
    }
}

impl Doctor {
    /// Runs every check, and fails if one finds a problem.
    pub fn run(self, connection: &Connection) -> Outcome {
        let Connection { port, gid_index, .. } = *connection;
        let selection = Selection { device: connection.device.clone(), port, gid_index };
        let traffic = Traffic { partition: self.pkey.unwrap_or(0), ..Traffic::default() };
        let mut findings = host::check(&selection, traffic);
        findings.extend(logout::check());
        if !self.host_only {
            findings.extend(cluster::check(connection)?);
        }
        let problems = findings.iter().filter(|found| found.level == Level::Problem).count();
        let printed =
            if self.report.json { print_json(&findings, problems) } else { print(&findings) };
        if problems > 0 {
            let problems = counted(problems as u64, "problem", "problems");
            return Err(Failure::new(NEGATIVE, format!("found {problems}")));
        }
        printed
    }
}

fn print_json(findings: &[Finding], problems: usize) -> Outcome {
    let object = |found: &Finding| {
        let Finding { check, level, text, fix } = found;
        json!({ "check": check, "level": level.name(), "text": text, "fix": fix })
    };
    let findings = Vec::from_iter(findings.iter().map(object));
    terminal::print_json(&json!({ "ok": problems == 0, "findings": findings }))
}

fn print(findings: &[Finding]) -> Outcome {
    let mut rows = Vec::new();
    for Finding { check, level, text, fix } in findings {
        rows.push(vec![level.name().into(), (*check).into(), text.clone()]);
        rows.extend(
            fix.iter().map(|fix| vec![String::new(), String::new(), format!("fix: {fix}")]),
        );
    }
    terminal::print_table(&rows)
}
