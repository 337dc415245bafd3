//! The `farleaf` command: reads, writes, loads, backs up and inspects trees.

mod args;
mod commands;
mod connection;
mod dump;
mod escape;
mod failure;
mod form;
mod input;
mod interrupt;
mod loss;
mod print;
mod read;
mod terminal;

use std::ffi::OsString;
use std::io::{self, IsTerminal};
use std::process::ExitCode;

use clap::Parser;
use tracing_subscriber::EnvFilter;
use tracing_subscriber::filter::LevelFilter;

/// Runs the command as the whole of this process, for the binary and for the Python package. It is
/// not part of the stable API.
#[doc(hidden)]
pub fn main(arguments: Vec<OsString>) -> ExitCode {
    let cli = match args::Cli::try_parse_from(arguments) {
        Ok(cli) => cli,
        Err(error) if error.use_stderr() => {
            // The message repeats arguments, which may have come from stored bytes.
            terminal::say_plainly(error.render().to_string().trim_end());
            return ExitCode::from(failure::BAD_INPUT);
        }
        Err(help) => {
            let _ = help.print();
            return ExitCode::SUCCESS;
        }
    };
    let filter = EnvFilter::builder().with_default_directive(LevelFilter::WARN.into());
    tracing_subscriber::fmt()
        .with_env_filter(filter.from_env_lossy())
        .with_writer(io::stderr)
        .with_ansi(io::stderr().is_terminal())
        .log_internal_errors(false)
        .init();

    if let Err(error) = farleaf_fabric::os::with_signals_held(interrupt::watch) {
        terminal::say(format!("note: cannot catch signals, so one may leak blocks: {error}"));
    }
    let outcome = commands::run(cli);
    interrupt::detach();
    let status = outcome.map_or_else(failure::Failure::report, |()| ExitCode::SUCCESS);
    interrupt::resume();
    status
}
