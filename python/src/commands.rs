//! The two commands that the wheel carries. Each takes over the process, and gives its exit status.

use std::ffi::OsString;
use std::io::{self, Write};
use std::process::ExitCode;

use pyo3::prelude::*;

// This cannot be part of the server's library. Its logs bring in serde_json, whose `PartialEq`s
// would break type inference in programs that use that library.
#[path = "../../memory-server/src/main.rs"]
#[expect(dead_code, reason = "its `main` is not called")]
mod server;

#[pyfunction]
pub fn run_farleaf(py: Python<'_>, arguments: Vec<OsString>) -> u8 {
    py.detach(|| finish(farleaf_cli::main(arguments)))
}

#[pyfunction]
pub fn run_memory_server(py: Python<'_>, arguments: Vec<OsString>) -> u8 {
    py.detach(|| finish(server::run(arguments)))
}

/// Does what Rust's runtime does after `main`.
fn finish(code: ExitCode) -> u8 {
    let _ = io::stdout().flush();
    // An `ExitCode` can be compared, but does not tell its number.
    (0..=u8::MAX).find(|&number| code == ExitCode::from(number)).unwrap_or(u8::MAX)
}
