//! Reads keys and values from TSV, CSV and JSON Lines, as people really save them.
//!
//! What the options leave open is worked out from the start of the input. Where the evidence is
//! strong the reader goes on and leaves a note; where it is not, it stops and names the flag that
//! settles the matter.

mod dialect;
mod export;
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

use farleaf_common::text;

use self::json::JsonLines;
use self::lines::Lines;
pub use self::lines::SAMPLE_BYTES;
#[cfg(test)]
pub use self::options::Format;
use self::options::OnNull;
pub use self::options::Options;
pub use self::quotes::needs_escaping;
pub use self::table::LEADING_ROWS;
use self::table::Table;
#[cfg(test)]
pub use self::tests::all;
use crate::dump;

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

/// A key or a value as a file has it.
#[derive(Clone, Copy)]
struct Field<'a> {
    text: &'a [u8],
    is_null: bool,
}

impl Entry {
    /// Takes a row, or returns false if it is to be left out. `usual` is its format's way with nulls.
    fn fill(
        &mut self,
        line: u64,
        key: Field<'_>,
        value: Field<'_>,
        usual: OnNull,
        options: &Options,
        notes: &mut Notes,
    ) -> Result<bool, Problem> {
        const SKIP: &str = "--on-null skip leaves such rows out";
        let problem = |why| Problem::at(line, why);
        let action = options.on_null.unwrap_or(usual);
        let (text, stored) = match action {
            OnNull::Skip if key.is_null || value.is_null => {
                notes.add("null", || {
                    format!("from line {line}, rows with a null were left out, by --on-null skip")
                });
                return Ok(false);
            }
            _ if key.is_null => return Err(problem(format!("the key is null; {SKIP}"))),
            OnNull::Stop if value.is_null => {
                return Err(problem(format!("the value is null; {SKIP}")));
            }
            OnNull::Empty if value.is_null => (&[][..], "empty values"),
            _ => (value.text, "text"),
        };
        let explain =
            |why| if value.is_null { format!("the value is null: {why}; {SKIP}") } else { why };
        self.line = line;
        self.key.clear();
        self.key.extend_from_slice(&options.forms.parse_key(key.text).map_err(problem)?);
        self.value.clear();
        self.value
            .extend_from_slice(&options.forms.parse_value(text).map_err(explain).map_err(problem)?);
        if value.is_null && options.on_null.is_none() {
            notes.add("null", || format!("from line {line}, nulls were stored as {stored}; --on-null chooses what becomes of them"));
        }
        Ok(true)
    }
}

/// What the reader decided or noticed that its user should hear of: one note of each kind.
#[derive(Default)]
pub struct Notes(Vec<(&'static str, String)>);

impl Notes {
    /// The notes, oldest first.
    pub fn iter(&self) -> impl Iterator<Item = &str> {
        self.0.iter().map(|(_, text)| text.as_str())
    }

    fn add(&mut self, kind: &'static str, text: impl FnOnce() -> String) {
        if !self.0.iter().any(|(seen, _)| *seen == kind) {
            self.0.push((kind, text()));
        }
    }

    /// Notes a row whose encoding may not be the one that it was read in.
    fn check_text(&mut self, line: u64, row: &[u8], options: &Options) {
        match str::from_utf8(row) {
            _ if options.encoding == Some(text::Encoding::Bytes) => {}
            Err(_) => self.add("encoding", || {
                format!("line {line} is not UTF-8, and was stored as it is; --encoding converts it")
            }),
            Ok(row) if row.contains(char::REPLACEMENT_CHARACTER) => self.add("replaced", || {
                format!("line {line} has U+FFFD, which stands for bytes that could not be decoded; check --encoding")
            }),
            Ok(_) => {}
        }
    }
}

/// Streams the entries of one input.
pub enum Reader<'a> {
    /// TSV or CSV.
    Table(Box<Table<'a>>),
    /// JSON Lines.
    Json(Box<JsonLines<'a>>),
}

impl<'a> Reader<'a> {
    /// Works out what `input` holds. The extension of `path` counts as evidence.
    pub fn open(
        input: impl Read + 'a,
        path: &Path,
        options: &'a Options,
        notes: &mut Notes,
    ) -> Result<Self, Problem> {
        let mut lines = Lines::open(Box::new(text::decode(input, options.encoding)))?;
        if options.encoding.is_none() {
            refuse_binary(lines.sample().start())?;
        }
        lines.skip(options.skip)?;
        if !options.is_key_list() {
            lines.skip_fence()?;
        }
        Ok(match dialect::detect(&mut lines, path, options, notes)? {
            Some(dialect) => Self::Table(Table::open(lines, dialect, options, notes)?.into()),
            None => Self::Json(JsonLines::new(lines, options).into()),
        })
    }

    /// Reads the next entry into `entry`, or returns false at the end.
    pub fn next(&mut self, entry: &mut Entry, notes: &mut Notes) -> Result<bool, Problem> {
        match self {
            Self::Table(table) => table.next(entry, notes),
            Self::Json(json) => json.next(entry, notes),
        }
    }
}

fn refuse_binary(start: &[u8]) -> Result<(), Problem> {
    let count = |byte: u8| start.iter().filter(|other| **other == byte).count();
    let what = match text::not_text(start) {
        Some(what) => what,
        None if start.starts_with(&dump::MAGIC) => "a Farleaf dump; use `farleaf restore`",
        None if count(0) >= count(b'\n').max(2) => {
            "full of NUL bytes; if it is UTF-16, pass --encoding utf-16le or utf-16be, and if it is \
             UTF-32, convert it with iconv"
        }
        None => return Ok(()),
    };
    Err(Problem::at(1, format!("this is {what} (--encoding bytes reads it as it is)")))
}
