//! Splits lines into rows of fields.
//!
//! The csv crate never rejects its input: it reads a stray quote as data, and an unclosed one
//! swallows the rest of the file. So each quoted row is first checked and bounded here.

use std::collections::VecDeque;

use csv::ByteRecord;

use super::Problem;
use super::lines::{Lines, MAX_ROW_BYTES, without_mark};
use super::options::Quoting;
use super::quotes::{looks_quoted, needs_escaping};
use crate::escape::{self, show};

/// The most fields in a row: as many as a spreadsheet has columns.
pub const MAX_COLUMNS: usize = 16_384;

/// How the fields of a table are written.
#[derive(Clone, Copy, Debug)]
pub struct Dialect {
    /// What separates them.
    pub delimiter: u8,
    /// Which quotes are special.
    pub quoting: Quoting,
    /// Whether a field that looks double-quoted stops the load, since nothing has shown whether
    /// its quotes are data.
    pub doubts_double_quotes: bool,
    /// Whether a `$'...'` field that `scan` had no reason to write stops the load.
    pub doubts_needless_escapes: bool,
    /// Whether spaces around a field are dropped.
    pub trim: bool,
}

impl Dialect {
    /// A dialect with nothing in doubt, that keeps spaces.
    pub fn new(delimiter: u8, quoting: Quoting) -> Self {
        Self {
            delimiter,
            quoting,
            doubts_double_quotes: false,
            doubts_needless_escapes: false,
            trim: false,
        }
    }
}

/// One row that is not blank.
#[derive(Clone, Debug, Default)]
pub struct Row {
    /// The line on which it starts.
    pub line: u64,
    /// The row as the file has it, without its line end.
    pub text: Vec<u8>,
    /// Its fields, unquoted.
    pub fields: ByteRecord,
    /// Whether a blank line comes just before it.
    pub follows_gap: bool,
    /// Whether a field was in the `$'...'` form.
    pub has_escapes: bool,
}

/// Where in a double-quoted row a byte falls.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Place {
    FieldStart,
    Unquoted,
    Quoted,
    AfterQuote,
    AfterPadding,
}

/// The rows of one table.
pub struct Rows<'a> {
    lines: Lines<'a>,
    dialect: Dialect,
    /// Is fed one checked row at a time.
    csv: csv::Reader<VecDeque<u8>>,
    line: Vec<u8>,
    is_first: bool,
}

impl<'a> Rows<'a> {
    /// Reads `lines` as a table in `dialect`.
    pub fn new(lines: Lines<'a>, dialect: Dialect) -> Self {
        let csv = csv::ReaderBuilder::new()
            .has_headers(false)
            .flexible(true)
            .delimiter(dialect.delimiter)
            .terminator(csv::Terminator::Any(b'\n'))
            .from_reader(VecDeque::new());
        Self { lines, dialect, csv, line: Vec::new(), is_first: true }
    }

    /// Reads the next row into `row`, or returns false at the end.
    pub fn next(&mut self, row: &mut Row) -> Result<bool, Problem> {
        let delimiter = self.dialect.delimiter;
        row.follows_gap = false;
        let end = loop {
            let Some(end) = self.lines.next(&mut self.line)? else { return Ok(false) };
            let is_filler = |byte: &u8| byte.is_ascii_whitespace() || *byte == delimiter;
            if !without_mark(&self.line).iter().all(is_filler) {
                break end;
            }
            row.follows_gap = true;
        };
        row.line = self.lines.number();
        row.text.clear();
        row.text.extend_from_slice(without_mark(&self.line));
        row.fields.clear();
        row.has_escapes = false;
        if self.dialect.quoting == Quoting::Double && row.text.contains(&b'"') {
            self.split_quoted(row, end)?;
        } else {
            self.split_plain(row)?;
        }
        self.is_first = false;
        Ok(true)
    }

    fn split_plain(&self, row: &mut Row) -> Result<(), Problem> {
        let dialect = self.dialect;
        for field in row.text.split(|byte| *byte == dialect.delimiter) {
            let field = if dialect.trim { field.trim_ascii() } else { field };
            if row.fields.len() == MAX_COLUMNS {
                return Err(too_wide(row.line));
            }
            if dialect.doubts_double_quotes && looks_quoted(field) {
                let text = format!(
                    "the quotes in {} may be data, or a spreadsheet's; pass --quoting none to \
                     keep them, or --quoting double to drop them",
                    show(field)
                );
                return Err(Problem::at(row.line, text));
            }
            let escaped =
                if dialect.quoting == Quoting::Scan { escape::unquote(field) } else { None };
            let Some(bytes) = escaped else {
                row.fields.push_field(field);
                continue;
            };
            // `scan` also escapes a key to show that its row is neither a header nor blank.
            let is_marker =
                row.fields.is_empty() && (self.is_first || bytes.trim_ascii().is_empty());
            if dialect.doubts_needless_escapes && !is_marker && !needs_escaping(&bytes) {
                let text = format!(
                    "{} may be data, or an escape from `farleaf scan`; pass --quoting none to \
                     keep it, or --quoting scan to decode it",
                    String::from_utf8_lossy(&field[..field.len().min(60)])
                );
                return Err(Problem::at(row.line, text));
            }
            row.has_escapes = true;
            row.fields.push_field(&bytes);
        }
        Ok(())
    }

    /// Splits a row that has quotes, reading more lines while one of them is open.
    fn split_quoted(&mut self, row: &mut Row, mut end: &[u8]) -> Result<(), Problem> {
        let (mut place, mut checked, mut columns) = (Place::FieldStart, 0, 1);
        loop {
            for &byte in &row.text[checked..] {
                place = self.feed(place, byte).ok_or_else(|| {
                    let text = format!(
                        "text follows a closing quote in {}; write a quote inside quotes as \"\", \
                         or pass --quoting none if quotes are data",
                        show(&row.text)
                    );
                    Problem::at(row.line, text)
                })?;
                columns +=
                    usize::from(place == Place::FieldStart && byte == self.dialect.delimiter);
            }
            if columns > MAX_COLUMNS {
                return Err(too_wide(row.line));
            }
            if place != Place::Quoted {
                break;
            }
            checked = row.text.len();
            row.text.extend_from_slice(end);
            match self.lines.next(&mut self.line)? {
                Some(next) if checked + self.line.len() <= MAX_ROW_BYTES => end = next,
                more => {
                    let limit = format!("within {} MiB", MAX_ROW_BYTES >> 20);
                    let text = format!(
                        "a quote opens here and does not close {}; if quotes are data, pass \
                         --quoting none",
                        more.map_or("before the end of the file", |_| &limit)
                    );
                    return Err(Problem::at(row.line, text));
                }
            }
            row.text.extend_from_slice(&self.line);
        }
        self.end_field(place);
        self.csv.get_mut().push_back(b'\n');
        let result = self.csv.read_byte_record(&mut row.fields);
        result.map(drop).map_err(|error| Problem::at(row.line, error.to_string()))
    }

    /// Passes `byte` on to the csv reader unless it is padding. Returns `None` if it cannot be there.
    fn feed(&mut self, place: Place, byte: u8) -> Option<Place> {
        let is_padding = self.dialect.trim && byte.is_ascii_whitespace();
        let next = match (place, byte) {
            (Place::Quoted, b'"') => Place::AfterQuote,
            (Place::Quoted, _) | (Place::FieldStart | Place::AfterQuote, b'"') => Place::Quoted,
            _ if byte == self.dialect.delimiter => {
                self.end_field(place);
                Place::FieldStart
            }
            (Place::FieldStart, _) if is_padding => return Some(place),
            (Place::FieldStart | Place::Unquoted, _) => Place::Unquoted,
            _ if is_padding => return Some(Place::AfterPadding),
            _ => return None,
        };
        self.csv.get_mut().push_back(byte);
        Some(next)
    }

    fn end_field(&mut self, place: Place) {
        let fed = self.csv.get_mut();
        let trim = self.dialect.trim && place == Place::Unquoted;
        while trim && fed.back().is_some_and(u8::is_ascii_whitespace) {
            fed.pop_back();
        }
    }
}

fn too_wide(line: u64) -> Problem {
    Problem::at(line, format!("this row has more than the limit of {MAX_COLUMNS} columns"))
}
