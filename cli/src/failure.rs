//! How a command can fail, and the exit status of each way.

use std::fmt::Display;
use std::io;
use std::process::ExitCode;

use crate::terminal;

/// The answer is no: there is no such key or tree, or a check found damage.
pub const NEGATIVE: u8 = 1;
/// The arguments, or a file, cannot be used.
pub const BAD_INPUT: u8 = 2;
/// The cluster failed.
pub const CLUSTER_FAILED: u8 = 3;

/// The result of a command.
pub type Outcome<T = ()> = Result<T, Failure>;

/// Why a command stopped early.
#[derive(Debug)]
pub struct Failure {
    status: u8,
    message: Option<String>,
}

impl Failure {
    /// Exits with `status`, saying `message`.
    pub fn new(status: u8, message: impl Display) -> Self {
        Self { status, message: Some(message.to_string()) }
    }

    /// Blames the arguments or a file.
    pub fn input(message: impl Display) -> Self {
        Self::new(BAD_INPUT, message)
    }

    /// A write to standard output failed. A reader that has seen enough is not an error.
    pub fn output(error: io::Error) -> Self {
        match error.kind() {
            io::ErrorKind::BrokenPipe => Self { status: 0, message: None },
            _ => Self::input(format!("cannot write to standard output: {error}")),
        }
    }

    /// Adds a line that says what state the command left things in.
    pub fn and(self, state: impl Display) -> Self {
        Self { message: self.message.map(|message| format!("{message}\n{state}")), ..self }
    }

    /// Says what went wrong, and gives the exit status.
    pub fn report(self) -> ExitCode {
        self.message.iter().flat_map(|message| message.lines()).for_each(terminal::say);
        ExitCode::from(self.status)
    }
}

impl From<farleaf::Error> for Failure {
    fn from(error: farleaf::Error) -> Self {
        Self::new(if error.is_invalid_input() { BAD_INPUT } else { CLUSTER_FAILED }, error)
    }
}
