//! Messages, reports and progress bars. Nothing that passes through here can drive a terminal.

use std::fmt::Display;
use std::io::{self, Write};

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

use crate::escape;
use crate::failure::{Failure, Outcome};

/// Writes a line to standard error, under the program's name.
pub fn say(message: impl Display) {
    say_plainly(&format!("farleaf: {message}"));
}

/// Writes `text` to standard error. If that fails there is nowhere left to say so.
pub fn say_plainly(text: &str) {
    let _ = writeln!(io::stderr(), "{}", escape::defuse(text));
}

/// Writes `bytes`, which the caller has made safe, to standard output.
pub fn write(bytes: &[u8]) -> Outcome {
    let mut out = io::stdout().lock();
    out.write_all(bytes).and_then(|()| out.flush()).map_err(Failure::output)
}

/// Writes `text` and a line end to standard output.
pub fn print(text: impl Display) -> Outcome {
    write(escape::defuse(&format!("{text}\n")).as_bytes())
}

/// Writes `value` to standard output as one line.
pub fn print_json(value: &serde_json::Value) -> Outcome {
    let mut line = Vec::new();
    escape::defuse_json(&value.to_string(), &mut line);
    line.push(b'\n');
    write(&line)
}

/// Writes `rows` to standard output with their columns lined up.
pub fn print_table(rows: &[Vec<String>]) -> Outcome {
    // A row's last cell may be a long message, which should not push the other rows apart.
    let width = |column: usize| {
        let padded = rows.iter().filter(|row| column + 1 < row.len());
        padded.map(|row| row[column].chars().count()).max().unwrap_or(0)
    };
    rows.iter().try_for_each(|row| {
        let cells = row.iter().enumerate().map(|(at, cell)| format!("{cell:0$}  ", width(at)));
        print(cells.collect::<String>().trim_end())
    })
}

/// A bar that counts bytes towards `total`. It shows only if standard error is a terminal.
pub fn progress(total: Option<u64>) -> ProgressBar {
    let (bar, template) = match total {
        Some(total) => {
            (ProgressBar::new(total), "{bar:30} {bytes} of {total_bytes}, {msg}, {eta} left")
        }
        None => (ProgressBar::no_length(), "{spinner} {bytes}, {msg}, {elapsed}"),
    };
    let style = ProgressStyle::with_template(template).expect("the templates are constant");
    bar.with_style(style).with_finish(ProgressFinish::AndClear)
}

/// `count` with the noun in the right number.
pub fn counted(count: u64, one: &str, many: &str) -> String {
    format!("{count} {}", if count == 1 { one } else { many })
}
