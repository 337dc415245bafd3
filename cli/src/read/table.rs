//! Turns the rows of a TSV or CSV table into entries.

use std::vec;

use csv::ByteRecord;

use super::layout::{Layout, is_called};
use super::lines::Lines;
use super::options::{OnNull, Options, Quoting, delimiter_name};
use super::quotes::Quotes;
use super::rows::{Dialect, Row, Rows};
use super::{Entry, Field, Notes, Problem, SAMPLE_BYTES, header};
use crate::escape::show;

/// How many rows are searched for a header, unless they exceed [`SAMPLE_BYTES`] first.
pub const LEADING_ROWS: usize = 32;

/// A table being read.
pub struct Table<'a> {
    /// The rows that were read to find the header, and then what cut that reading short.
    leading: vec::IntoIter<Row>,
    failure: Option<Problem>,
    rows: Rows<'a>,
    row: Row,
    delimiter: u8,
    header: Option<ByteRecord>,
    layout: Layout,
    options: &'a Options,
    /// The line of the latest row, if it looks like a spreadsheet's totals.
    totals: Option<u64>,
}

impl<'a> Table<'a> {
    /// Reads far enough to know the header and the columns.
    pub fn open(
        lines: Lines<'a>,
        dialect: Dialect,
        options: &'a Options,
        notes: &mut Notes,
    ) -> Result<Self, Problem> {
        let mut rows = Rows::new(lines, dialect);
        let (mut leading, mut bytes, mut failure) = (Vec::new(), 0, None);
        while leading.len() < LEADING_ROWS && bytes < SAMPLE_BYTES {
            let mut row = Row::default();
            match rows.next(&mut row, notes) {
                Ok(true) => {
                    row.mark_nulls(options);
                    bytes += row.text.len() + 1;
                    leading.push(row);
                }
                Ok(false) => break,
                // One row is too little to tell a header from data.
                Err(problem) if leading.len() < 2 => return Err(problem),
                Err(problem) => {
                    failure = Some(problem);
                    break;
                }
            }
        }

        let (title_rows, has_header) = header::find(&leading, options, notes)?;
        if title_rows > 0 {
            let line = leading[title_rows].line;
            notes.add("title", || {
                format!("what comes before line {line} was skipped as a title; if it is data, pass --no-header")
            });
            leading.drain(..title_rows);
        }
        let layout = Layout::choose(&leading, has_header, options, notes)?;
        let header = has_header.then(|| leading.remove(0).fields);
        if header.is_some() && header::is_above_numbers(&leading) {
            let line = leading[0].line;
            notes.add("units", || {
                format!(
                    "line {line} has words where later rows have numbers, and was read as data; \
                     if it gives units, pass --skip {line} --no-header"
                )
            });
        }
        Ok(Self {
            leading: leading.into_iter(),
            failure,
            rows,
            row: Row::default(),
            delimiter: dialect.delimiter,
            header,
            layout,
            options,
            totals: None,
        })
    }

    /// Reads the next entry into `entry`, or returns false at the end.
    pub fn next(&mut self, entry: &mut Entry, notes: &mut Notes) -> Result<bool, Problem> {
        while self.advance(notes)? {
            self.row.mark_nulls(self.options);
            let (row, line) = (&self.row, self.row.line);
            if self.header.as_ref() == Some(&row.fields) && !row.has_escapes {
                notes.add("repeat", || {
                    let top = self.layout.line;
                    format!("line {line} repeats the header, and was skipped; --skip {top} --no-header keeps it")
                });
                continue;
            }
            self.check_width()?;
            let field =
                |column: usize| Field { text: &row.fields[column], is_null: row.is_null(column) };
            let key = field(self.layout.key);
            let whole = if self.options.whole_row { &row.text[..] } else { &[] };
            let value = self.layout.value.map_or(Field { text: whole, is_null: false }, field);
            if !entry.fill(line, key, value, OnNull::Empty, self.options, notes)? {
                continue;
            }

            if key.text.is_empty() && !row.has_escapes {
                notes.add("empty", || format!("line {line} has an empty key, and was loaded"));
            }
            if let Some(quoting @ (Quoting::Postgres | Quoting::Mysql)) = self.options.quoting
                && [key, value].iter().any(|field| Quotes::of(field.text) == Quotes::Closed)
            {
                let other = if quoting == Quoting::Mysql { "mysql-csv" } else { "double" };
                notes.add("quotes", || {
                    format!(
                        "from line {line}, double quotes were kept; --quoting {other} drops them"
                    )
                });
            }
            if value.text == b"NULL"
                && self.options.null_text.is_none()
                && self.options.quoting != Some(Quoting::Postgres)
            {
                notes.add("NULL", || {
                    format!("line {line} has NULL, which was stored as text; if it is a null, pass --null-text NULL")
                });
            }
            if row.has_escapes && self.options.quoting.is_none() {
                notes.add("escapes", || {
                    format!(
                        "$'...' fields were decoded, from line {line}; --quoting none keeps them"
                    )
                });
            }
            notes.check_text(line, &row.text, self.options);
            let is_totals = |word| is_called(&row.fields[0], word);
            let is_totals =
                row.fields[0].len() < 16 && ["total", "totals", "sum"].into_iter().any(is_totals);
            self.totals = is_totals.then_some(line);
            return Ok(true);
        }
        if let Some(line) = self.totals {
            notes
                .add("totals", || format!("line {line} looks like totals, and was loaded as data"));
        }
        Ok(false)
    }

    fn advance(&mut self, notes: &mut Notes) -> Result<bool, Problem> {
        if let Some(row) = self.leading.next() {
            self.row = row;
            return Ok(true);
        }
        self.failure.take().map_or_else(|| self.rows.next(&mut self.row, notes), Err)
    }

    /// A row of another width has a delimiter too many or too few, so its fields are not to be
    /// trusted, whichever of them are wanted.
    fn check_width(&self) -> Result<(), Problem> {
        let Self { row, layout, .. } = self;
        let width = row.fields.len();
        let text = if width != layout.width {
            let delimiter = delimiter_name(self.delimiter);
            format!(
                "{} has {width} {}, but line {} has {}; {}",
                show(&row.text),
                if width == 1 { "column" } else { "columns" },
                layout.line,
                layout.width,
                if width < layout.width {
                    format!("is a {delimiter} missing, or does a field hold a line break?")
                } else {
                    format!("a field that holds a {delimiter} must be quoted")
                }
            )
        } else if let Some(at) = (layout.empty_from..width).find(|&at| !row.fields[at].is_empty()) {
            format!(
                "column {} holds {}, and was empty until here; choose with --key and --value",
                at + 1,
                show(&row.fields[at])
            )
        } else {
            return Ok(());
        };
        Err(Problem::at(row.line, text))
    }
}
