//! Running part of a test in processes of its own, by running the test binary again.

use std::process::{self, Command};
use std::{env, thread};

use super::Process;

const ARGUMENTS: &str = "FARLEAF_TEST_CHILD";
const BEGIN: &str = "the child begins";

/// Starts child processes of one test.
pub struct Children {
    test: String,
}

/// Call this first in a test, on the test's own thread. In a child, it runs `body` and exits.
pub fn children(body: impl FnOnce(&[&str])) -> Children {
    if let Ok(arguments) = env::var(ARGUMENTS) {
        // A panic on any thread is the child's failure.
        let report = std::panic::take_hook();
        std::panic::set_hook(Box::new(move |panic| {
            report(panic);
            process::exit(101);
        }));
        println!("\n{BEGIN}");
        body(&Vec::from_iter(arguments.lines()));
        process::exit(0);
    }
    Children { test: thread::current().name().expect("a test's thread has its name").into() }
}

impl Children {
    /// Starts a child. Its standard output is just what `body` prints.
    pub fn spawn(&self, arguments: &[&str]) -> Process {
        self.spawn_with(arguments, |command| command)
    }

    /// Starts a child by the command that `wrap` makes of the usual one.
    pub fn spawn_with(&self, arguments: &[&str], wrap: impl FnOnce(Command) -> Command) -> Process {
        let mut command = Command::new(env::current_exe().unwrap());
        command.args([&self.test, "--exact", "--include-ignored", "--nocapture"]);
        // With more threads, the harness prints a line of its own once a test has run for a minute.
        command.arg("--test-threads=1");
        command.env(ARGUMENTS, arguments.join("\n"));
        let child = Process::spawn(wrap(command));
        while child.line() != BEGIN {}
        child
    }
}
