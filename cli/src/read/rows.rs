//! Splits lines into rows of fields.
//!
//! The csv crate never rejects its input: it reads a stray quote as data, and an unclosed one
//! swallows the rest of the file. So each quoted row is first checked and bounded here.

use std::collections::VecDeque;
use std::fmt::Display;

use csv::ByteRecord;

use super::lines::{Lines, MAX_ROW_BYTES, Sample, without_mark};
use super::options::{Options, Quoting};
use super::quotes::{looks_quoted, needs_escaping};
use super::{Notes, Problem, export};
use crate::escape::{self, show};

/// The most fields in a row: as many as a spreadsheet has columns.
pub const MAX_COLUMNS: usize = 16_384;

/// The most rows of a sample that are looked at.
const SAMPLE_ROWS: usize = 2000;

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
    /// Whether a backslash that may be a database's escape gets a note.
    pub doubts_backslashes: bool,
    /// Whether spaces around a field are dropped.
    pub trim: bool,
    /// Whether a line of only spaces and delimiters is a row.
    pub keeps_blank: bool,
}

impl Dialect {
    /// A dialect with nothing in doubt, that keeps spaces.
    pub fn new(delimiter: u8, quoting: Quoting) -> Self {
        Self {
            delimiter,
            quoting,
            doubts_double_quotes: false,
            doubts_needless_escapes: false,
            doubts_backslashes: false,
            trim: false,
            keeps_blank: quoting.is_export(),
        }
    }

    /// Adds what `options` settle.
    pub fn with(self, options: &Options) -> Self {
        Self {
            doubts_backslashes: options.quoting.is_none(),
            trim: options.trim,
            keeps_blank: self.keeps_blank || options.keep_blank,
            ..self
        }
    }

    /// The first rows of `sample`, and whether they all could be read.
    pub fn read(self, sample: &Sample) -> (Vec<Row>, bool) {
        let (mut rows, mut read) = (Rows::new(sample.lines(), self), Vec::new());
        while read.len() < SAMPLE_ROWS {
            let mut row = Row::default();
            match rows.next(&mut row, &mut Notes::default()) {
                Ok(true) => read.push(row),
                outcome => return (read, outcome.is_ok()),
            }
        }
        (read, true)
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
    /// Whether a field that is not in double quotes has one, which no spreadsheet would write.
    pub has_stray_quote: bool,
    /// The columns that hold a null, in order.
    pub nulls: Vec<usize>,
}

impl Row {
    /// Whether `column` holds a null.
    pub fn is_null(&self, column: usize) -> bool {
        self.nulls.binary_search(&column).is_ok()
    }

    /// Also takes for a null each field that the user calls one.
    pub fn mark_nulls(&mut self, options: &Options) {
        if options.null_text.is_some() {
            let is_null = |at: &usize| self.is_null(*at) || options.is_null(&self.fields[*at]);
            self.nulls = (0..self.fields.len()).filter(is_null).collect();
        }
    }

    /// A problem that shows the row, and goes on with `text`.
    pub fn problem(&self, text: impl Display) -> Problem {
        Problem::at(self.line, format!("{} {text}", show(&self.text)))
    }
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
    pub(super) dialect: Dialect,
    /// Is fed one checked row at a time.
    csv: csv::Reader<VecDeque<u8>>,
    line: Vec<u8>,
    is_first: bool,
    /// What ends a row from MySQL, which leaves any other line end in a field as it is.
    pub(super) only_end: Option<&'static [u8]>,
}

impl<'a> Rows<'a> {
    /// Reads `lines` as a table in `dialect`.
    pub fn new(mut lines: Lines<'a>, dialect: Dialect) -> Self {
        let csv = csv::ReaderBuilder::new()
            .has_headers(false)
            .flexible(true)
            .delimiter(dialect.delimiter)
            .terminator(csv::Terminator::Any(b'\n'))
            .from_reader(VecDeque::new());
        let only_end = matches!(dialect.quoting, Quoting::Mysql | Quoting::MysqlCsv)
            .then(|| if lines.sample().is_crlf() { &b"\r\n"[..] } else { b"\n" });
        Self { lines, dialect, csv, line: Vec::new(), is_first: true, only_end }
    }

    /// Reads the next row into `row`, or returns false at the end.
    pub fn next(&mut self, row: &mut Row, notes: &mut Notes) -> Result<bool, Problem> {
        let Dialect { delimiter, quoting, keeps_blank, .. } = self.dialect;
        row.follows_gap = false;
        let end = loop {
            let Some(end) = self.next_line()? else { return Ok(false) };
            let (text, line) = (without_mark(&self.line), self.lines.number());
            let is_filler = |byte: &u8| byte.is_ascii_whitespace() || *byte == delimiter;
            if !text.iter().all(is_filler) || keeps_blank && !text.is_empty() {
                break end;
            }
            if text.contains(&delimiter) {
                notes.add("blank", || {
                    format!("line {line} has only blank fields, and was skipped; --keep-blank loads such rows")
                });
            }
            row.follows_gap = true;
        };
        let line = self.lines.number();
        row.line = line;
        row.text.clear();
        row.text.extend_from_slice(without_mark(&self.line));
        row.fields.clear();
        row.nulls.clear();
        (row.has_escapes, row.has_stray_quote) = (false, false);
        if quoting == Quoting::Postgres && row.text == export::END_OF_DATA {
            if self.lines.sample().texts().next().is_some() {
                notes.add("end", || {
                    format!("line {line} ends the data; what follows needs --skip {line} or more")
                });
            }
            return self.lines.finish().map(|()| false);
        }
        let split = match quoting {
            _ if quoting.is_export() => self.split_export(row, end),
            Quoting::Double if row.text.contains(&b'"') => self.split_quoted(row, end),
            _ => self.split_plain(row),
        };
        if self.dialect.doubts_backslashes
            && !row.has_escapes
            && export::looks_escaped(&row.text, delimiter)
        {
            notes.add("backslashes", || {
                format!("from line {line}, backslashes were read as data; {}", export::ADVICE)
            });
        }
        self.is_first = false;
        split.map(|()| true)
    }

    /// Reads a line, and gives what ended it.
    fn next_line(&mut self) -> Result<Option<&'static [u8]>, Problem> {
        let end = self.lines.next(&mut self.line)?;
        if self.only_end == Some(b"\n") && end == Some(b"\r\n") {
            self.line.push(b'\r');
            return Ok(self.only_end);
        }
        Ok(end)
    }

    /// Adds the next line to a row that goes on past `end`. Returns false if there is none.
    pub(super) fn extend(
        &mut self,
        row: &mut Row,
        end: &mut &'static [u8],
    ) -> Result<bool, Problem> {
        let Some(next) = self.next_line()? else { return Ok(false) };
        if row.text.len() + self.line.len() > MAX_ROW_BYTES {
            return Err(unfinished(row, &format!("within {} MiB", MAX_ROW_BYTES >> 20)));
        }
        row.text.extend_from_slice(std::mem::replace(end, next));
        row.text.extend_from_slice(&self.line);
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
    fn split_quoted(&mut self, row: &mut Row, mut end: &'static [u8]) -> Result<(), Problem> {
        let (mut place, mut checked, mut columns) = (Place::FieldStart, 0, 1);
        loop {
            for &byte in &row.text[checked..] {
                place = self.feed(place, byte).ok_or_else(|| after_quote(row))?;
                row.has_stray_quote |= place == Place::Unquoted && byte == b'"';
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
            if !self.extend(row, &mut end)? {
                return Err(unfinished(row, "before the end of the file"));
            }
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

pub(super) fn too_wide(line: u64) -> Problem {
    Problem::at(line, format!("this row has more than the limit of {MAX_COLUMNS} columns"))
}

pub(super) fn after_quote(row: &Row) -> Problem {
    let text = format!(
        "text follows a closing quote in {}; write a quote inside quotes as \"\", or pass --quoting \
         none if quotes are data, or --quoting mysql-csv if a backslash escapes them",
        show(&row.text)
    );
    Problem::at(row.line, text)
}

pub(super) fn unfinished(row: &Row, when: &str) -> Problem {
    let text = format!(
        "a quote or an escape opens here and does not close {when}; if it is data, pass --quoting none"
    );
    Problem::at(row.line, text)
}
