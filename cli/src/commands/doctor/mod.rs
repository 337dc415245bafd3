//! `doctor`: looks at this host and at the cluster, and says how to fix what is wrong.

mod cluster;
mod host;

use clap::Args;
use farleaf_fabric::rdma::choose::Selection;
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
        let mut findings = host::check(&selection);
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
