//! Reads keys and values from TSV, CSV and JSON Lines, as people really save them.
//!
//! What the options leave open is worked out from the start of the input. Where the evidence is
//! strong the reader goes on and leaves a note; where it is not, it stops and names the flag that
//! settles the matter.

mod dialect;
mod encoding;
mod header;
mod json;
mod layout;
mod lines;
mod options;
mod quotes;
mod rows;
mod table;
#[cfg(test)]
mod tests;

use std::fmt;
use std::io::{self, Read};
use std::path::Path;

use self::dialect::Shape;
use self::json::JsonLines;
use self::lines::Lines;
pub use self::lines::SAMPLE_BYTES;
#[cfg(test)]
pub use self::options::Format;
pub use self::options::Options;
pub use self::quotes::needs_escaping;
pub use self::table::LEADING_ROWS;
use self::table::Table;
#[cfg(test)]
pub use self::tests::all;
use crate::form::Forms;

/// Why the input cannot be read any further.
#[derive(Debug)]
pub struct Problem {
    line: Option<u64>,
    text: String,
}

impl Problem {
    fn new(text: impl Into<String>) -> Self {
        Self { line: None, text: text.into() }
    }

    fn at(line: u64, text: impl Into<String>) -> Self {
        Self { line: Some(line), text: text.into() }
    }
}

impl From<io::Error> for Problem {
    fn from(error: io::Error) -> Self {
        Self::new(error.to_string())
    }
}

impl fmt::Display for Problem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.line {
            Some(line) => write!(f, "line {line}: {}", self.text),
            None => f.write_str(&self.text),
        }
    }
}

/// A key and its value.
#[derive(Debug, Default)]
pub struct Entry {
    /// The line on which its row starts.
    pub line: u64,
    /// The key.
    pub key: Vec<u8>,
    /// The value.
    pub value: Vec<u8>,
}

impl Entry {
    fn fill(&mut self, line: u64, key: &[u8], value: &[u8], forms: Forms) -> Result<(), Problem> {
        let problem = |why| Problem::at(line, why);
        self.line = line;
        self.key.clear();
        self.key.extend_from_slice(&forms.parse_key(key).map_err(problem)?);
        self.value.clear();
        self.value.extend_from_slice(&forms.parse_value(value).map_err(problem)?);
        Ok(())
    }
}

/// What the reader decided or noticed that its user should hear of: one note of each kind.
#[derive(Default)]
struct Notes(Vec<(&'static str, String)>);

impl Notes {
    fn add(&mut self, kind: &'static str, text: impl FnOnce() -> String) {
        if !self.0.iter().any(|(seen, _)| *seen == kind) {
            self.0.push((kind, text()));
        }
    }
}

enum Source<'a> {
    Table(Box<Table<'a>>),
    Json(JsonLines<'a>),
}

/// Streams the entries of one input.
pub struct Reader<'a> {
    source: Source<'a>,
    notes: Notes,
}

impl<'a> Reader<'a> {
    /// Works out what `input` holds. The extension of `path` counts as evidence.
    pub fn open(input: impl Read + 'a, path: &Path, options: &'a Options) -> Result<Self, Problem> {
        let mut notes = Notes::default();
        let mut lines = Lines::open(encoding::decode(input, options.encoding)?)?;
        lines.skip(options.skip)?;
        if !options.is_key_list() {
            lines.skip_fence()?;
        }
        let source = match dialect::detect(&mut lines, path, options, &mut notes)? {
            Shape::Json => Source::Json(JsonLines::new(lines, options)),
            Shape::Table(dialect) => {
                Source::Table(Box::new(Table::open(lines, dialect, options, &mut notes)?))
            }
        };
        Ok(Self { source, notes })
    }

    /// Reads the next entry into `entry`, or returns false at the end.
    pub fn next(&mut self, entry: &mut Entry) -> Result<bool, Problem> {
        match &mut self.source {
            Source::Table(table) => table.next(entry, &mut self.notes),
            Source::Json(json) => json.next(entry, &mut self.notes),
        }
    }

    /// What was decided or noticed so far.
    pub fn notes(&self) -> impl Iterator<Item = &str> {
        self.notes.0.iter().map(|(_, text)| text.as_str())
    }
}
