//! What a process prints as it goes.

use std::fmt::Display;
use std::io::{self, Write};

use indicatif::{ProgressBar, ProgressStyle};

/// A closed pipe is no reason to panic, so nothing here reports a failure to write.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Console {
    Text,
    /// Standard output is kept for the one object.
    Json,
    /// Standard output is the pipe to node 0.
    Silent,
}

impl Console {
    pub fn say(self, line: impl Display) {
        let _ = match self {
            Self::Text => writeln!(io::stdout(), "{line}"),
            Self::Json => writeln!(io::stderr(), "{line}"),
            Self::Silent => Ok(()),
        };
    }

    pub fn result(self, object: &serde_json::Value) {
        if self == Self::Json {
            let _ = writeln!(io::stdout(), "{object}");
        }
    }

    /// A bar for the load, which shows only on a terminal.
    pub fn bar(self, keys: u64) -> ProgressBar {
        let style = ProgressStyle::with_template(
            "loading {wide_bar} {human_pos}/{human_len} keys, {eta} left",
        );
        match (self, style) {
            (Self::Text | Self::Json, Ok(style)) => ProgressBar::new(keys)
                .with_style(style)
                .with_finish(indicatif::ProgressFinish::AndClear),
            _ => ProgressBar::hidden(),
        }
    }
}
