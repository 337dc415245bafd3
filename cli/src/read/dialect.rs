//! Works out from a sample whether input is JSON or a table, and how the table is written.

use std::path::Path;

use super::header::is_name;
use super::lines::{Lines, Sample};
use super::options::{Format, Options, Quoting, delimiter_name};
use super::quotes::Quotes;
use super::rows::{Dialect, Row, Rows};
use super::{LEADING_ROWS, Notes, Problem};
use crate::escape::show;

/// What the input holds.
pub enum Shape {
    /// JSON Lines.
    Json,
    /// Rows of fields.
    Table(Dialect),
}

/// Examines the start of `lines`, and consumes only a line that tells Excel the delimiter.
pub fn detect(
    lines: &mut Lines<'_>,
    path: &Path,
    options: &Options,
    notes: &mut Notes,
) -> Result<Shape, Problem> {
    let mut sample = lines.sample();
    let mut delimiter = options.delimiter;
    if let Some(declared) = declared_delimiter(&sample).filter(|_| !options.is_key_list()) {
        delimiter = delimiter.or(Some(declared));
        lines.skip(1)?;
        sample = lines.sample();
    }
    let named = format_of(path);
    let format = options.format.or(named);
    let delimiter = match (delimiter, options.format) {
        (_, Some(Format::Jsonl)) => return Ok(Shape::Json),
        (Some(delimiter), _) => delimiter,
        (_, Some(Format::Tsv)) => b'\t',
        (_, None) if is_json(&sample, named, options) => return Ok(Shape::Json),
        _ if options.is_key_list() => {
            if format == Some(Format::Csv) {
                b','
            } else {
                b'\t'
            }
        }
        _ => find_delimiter(&sample, format)?,
    };
    let is_tsv = delimiter == b'\t' && options.format != Some(Format::Csv);
    let mut dialect = match options.quoting {
        Some(quoting) => Dialect::new(delimiter, quoting),
        None if is_tsv => find_tsv_quoting(&sample, notes),
        None => Dialect::new(delimiter, Quoting::Double),
    };
    dialect.trim = options.trim;
    if !is_tsv && !options.trim && !options.no_trim {
        refuse_padding(&sample, delimiter)?;
    }
    Ok(Shape::Table(dialect))
}

fn format_of(path: &Path) -> Option<Format> {
    match path.extension()?.to_ascii_lowercase().to_str()? {
        "tsv" | "tab" => Some(Format::Tsv),
        "csv" => Some(Format::Csv),
        "jsonl" | "ndjson" | "json" => Some(Format::Jsonl),
        _ => None,
    }
}

fn declared_delimiter(sample: &Sample) -> Option<u8> {
    let mut line = Vec::new();
    sample.lines().next(&mut line).ok()??;
    match super::lines::without_mark(&line) {
        // A tab here would make the line a row: the key `sep=` with an empty value.
        [b's', b'e', b'p', b'=', byte] if byte.is_ascii_punctuation() && *byte != b'"' => {
            Some(*byte)
        }
        _ => None,
    }
}

fn is_json(sample: &Sample, named: Option<Format>, options: &Options) -> bool {
    if named == Some(Format::Jsonl) {
        return true;
    }
    let is_valid = |line: &[u8]| serde_json::from_slice::<serde::de::IgnoredAny>(line).is_ok();
    let opens = |line: &[u8]| {
        let (bracket, rest) = line.trim_ascii().split_first()?;
        Some(match (bracket, rest.trim_ascii().first()) {
            (b'{' | b'[', None | Some(b'"')) | (b'[', Some(b'{' | b'[')) => true,
            (b'[', _) => is_valid(line),
            _ => false,
        })
    };
    // A tab may be the space between JSON members, where it leaves neither side a whole value.
    let is_spaced_with_tabs = |line: &[u8]| {
        line.trim_ascii().contains(&b'\t') && opens(line) == Some(true) && is_valid(line)
    };
    let is_tsv = sample.texts().all(|line| line.contains(&b'\t'))
        && !sample.texts().next().is_some_and(is_spaced_with_tabs);
    // The second line counts too, so that a title above JSON is reported as such.
    !options.is_key_list()
        && !is_tsv
        && sample.texts().take(2).any(|line| opens(line) == Some(true))
}

/// The sample's rows, and whether they all could be read.
fn try_rows(sample: &Sample, dialect: Dialect) -> (Vec<Row>, bool) {
    const MOST_ROWS: usize = 2000;
    let mut rows = Rows::new(sample.lines(), dialect);
    let mut read = Vec::new();
    while read.len() < MOST_ROWS {
        let mut row = Row::default();
        match rows.next(&mut row) {
            Ok(true) => read.push(row),
            outcome => return (read, outcome.is_ok()),
        }
    }
    (read, true)
}

/// How well one delimiter explains the sample.
struct Fit {
    delimiter: u8,
    /// The first row that it splits.
    first: Row,
    /// How many rows it splits.
    split: usize,
    /// Whether it splits most rows.
    is_common: bool,
    /// Whether, a title aside, it splits every row into the same number of fields.
    is_regular: bool,
}

impl Fit {
    fn of(sample: &Sample, delimiter: u8) -> Option<Self> {
        let quoted = Dialect { trim: true, ..Dialect::new(delimiter, Quoting::Double) };
        let (mut rows, is_read) = try_rows(sample, quoted);
        if !is_read && !rows.iter().any(|row| row.fields.len() > 1) {
            rows = try_rows(sample, Dialect::new(delimiter, Quoting::None)).0;
        }
        let title = rows.iter().position(|row| row.fields.len() > 1)?;
        let body = &rows[title..];
        let split = body.iter().filter(|row| row.fields.len() > 1).count();
        let is_common = split * 2 > rows.len();
        let is_even = body.iter().all(|row| row.fields.len() == body[0].fields.len());
        let is_regular = is_common && is_even && title < LEADING_ROWS;
        Some(Self { delimiter, first: body[0].clone(), split, is_common, is_regular })
    }

    /// Whether its first row is a list of names, which prose with a comma in it is not.
    fn starts_with_names(&self) -> bool {
        self.first.fields.iter().all(is_name)
            && !self.first.text.windows(2).any(|pair| pair == [self.delimiter, b' '])
    }
}

fn find_delimiter(sample: &Sample, format: Option<Format>) -> Result<u8, Problem> {
    let lines = sample.texts().count();
    let with_tabs = sample.texts().filter(|line| line.contains(&b'\t')).count();
    // Commas are common in data and tabs are not, so tabs win unless the file claims to be CSV.
    let is_tabbed = match format {
        Some(Format::Csv) => false,
        Some(Format::Tsv) => with_tabs > 0,
        _ => with_tabs * 2 > lines,
    };
    if is_tabbed || lines == 0 {
        return Ok(b'\t');
    }
    let mut fits: Vec<Fit> = b",;\t|".iter().filter_map(|&byte| Fit::of(sample, byte)).collect();
    if fits.iter().any(|fit| fit.is_regular) {
        fits.retain(|fit| fit.is_regular);
    } else if fits.iter().any(|fit| fit.is_common) {
        fits.retain(|fit| fit.is_common);
    }
    fits.sort_by_key(|fit| (fit.first.line, usize::MAX - fit.split));
    match &fits[..] {
        [] => Err(Problem::at(
            try_rows(sample, Dialect::new(b'\t', Quoting::None))
                .0
                .first()
                .map_or(1, |row| row.line),
            format!(
                "no tab, comma, semicolon or pipe separates a key from a value in {}; pass \
                 --delimiter, or --keys-only if each line is a key",
                show(sample.texts().next().unwrap_or_default())
            ),
        )),
        [only] => Ok(only.delimiter),
        [one, other, ..] if one.first.line < other.first.line && one.starts_with_names() => {
            Ok(one.delimiter)
        }
        [one, other, ..] => {
            let [a, b] = [one, other].map(|fit| delimiter_name(fit.delimiter));
            let text = format!(
                "either a {a} or a {b} could separate the columns of {}; pass --delimiter {a} or \
                 --delimiter {b}",
                show(&other.first.text)
            );
            Err(Problem::at(other.first.line, text))
        }
    }
}

/// Most programs write TSV with no quoting, but spreadsheets quote it as they do CSV.
fn find_tsv_quoting(sample: &Sample, notes: &mut Notes) -> Dialect {
    let plain = Dialect { doubts_needless_escapes: true, ..Dialect::new(b'\t', Quoting::Scan) };
    let undecided = Dialect { doubts_double_quotes: true, ..plain };
    let fields = || sample.texts().flat_map(|line| line.split(|byte| *byte == b'\t'));
    let has = |quotes| fields().any(|field| Quotes::of(field) == quotes);
    if !has(Quotes::Closed) && !has(Quotes::Open) {
        return if has(Quotes::Stray) { plain } else { undecided };
    }

    let double = Dialect::new(b'\t', Quoting::Double);
    let (rows, is_read) = try_rows(sample, double);
    let is_all_quoted = |line: &[u8]| {
        let mut fields = line.split(|byte| *byte == b'\t').filter(|field| !field.is_empty());
        fields.all(|field| Quotes::of(field) == Quotes::Closed)
    };
    let first = sample.texts().find(|line| line.contains(&b'\t'));
    let spans_lines = |row: &&Row| row.text.contains(&b'\n') || row.text.contains(&b'\r');
    let has_strays = rows.iter().filter(|row| !spans_lines(row)).any(|row| {
        let raw = || row.text.split(|byte| *byte == b'\t');
        raw().count() == row.fields.len() && raw().any(|field| Quotes::of(field) == Quotes::Stray)
    });
    let is_even = |rows: &[Row]| {
        let mut widths = rows.iter().map(|row| row.fields.len()).skip_while(|width| *width == 1);
        widths.next().is_some_and(|first| widths.all(|width| width == first))
    };
    // Quotes that had a job to do: they hold the columns together, or they guard doubled quotes.
    let raw_rows = try_rows(sample, Dialect::new(b'\t', Quoting::None)).0;
    let raw_is_even =
        is_even(&raw_rows) && (raw_rows.len() == rows.len() || raw_rows[0].fields.len() > 1);
    let is_needed = is_even(&rows) && !raw_is_even
        || fields().any(|field| {
            Quotes::of(field) == Quotes::Closed && field[1..field.len() - 1].contains(&b'"')
        });

    let is_malformed = !is_read && (sample.is_whole || has(Quotes::Stray));
    if first.is_some_and(is_all_quoted) && !has_strays || is_needed && !has_strays && !is_malformed
    {
        notes.add("quotes", || {
            "the double quotes around fields were dropped; --quoting none keeps them".into()
        });
        double
    } else if has_strays || is_malformed && (raw_is_even || raw_rows.len() == 1) {
        notes.add("quotes", || {
            "the double quotes around fields were kept; --quoting double drops them".into()
        });
        plain
    } else {
        undecided
    }
}

/// In CSV a space after the comma is data, but people who type `a, b` do not mean it so.
fn refuse_padding(sample: &Sample, delimiter: u8) -> Result<(), Problem> {
    let (rows, _) = try_rows(sample, Dialect::new(delimiter, Quoting::Double));
    let rows: Vec<&Row> = rows.iter().filter(|row| row.fields.len() > 1).collect();
    let is_padded = |row: &&&Row| {
        row.text.windows(2).any(|pair| pair == [delimiter, b' '])
            && row.fields.iter().skip(1).all(|field| field.is_empty() || field.starts_with(b" "))
    };
    match rows.iter().find(is_padded) {
        Some(row) if rows.iter().filter(is_padded).count() * 2 > rows.len() => {
            let text = format!(
                "a space follows each {} in {}; pass --trim to drop such spaces, or --no-trim to \
                 store them",
                delimiter_name(delimiter),
                show(&row.text)
            );
            Err(Problem::at(row.line, text))
        }
        _ => Ok(()),
    }
}
