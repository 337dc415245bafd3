//! Works out from a sample whether input is JSON or a table, and how the table is written.
//!
//! | question | the first of these that applies |
//! | --- | --- |
//! | JSON? | the name says so; a first line opens as JSON does, and not every line has a tab |
//! | delimiter | `sep=`; an unquoted tab in most lines; the one that splits rows best, or alone splits a header |
//! | quotes in TSV | data if no spreadsheet would write them; dropped if they do a job; else in doubt |
//! | spaces in CSV | in doubt if most rows have one after each delimiter; else data |

use std::path::Path;

use super::header::is_name;
use super::lines::{Lines, Sample};
use super::options::{Format, Options, Quoting, delimiter_name};
use super::quotes::{Quotes, looks_quoted};
use super::rows::{Dialect, Row};
use super::{LEADING_ROWS, Notes, Problem};

/// How the table at the start of `lines` is written, or `None` if they are JSON. It consumes only a
/// line that tells Excel the delimiter.
pub fn detect(
    lines: &mut Lines<'_>,
    path: &Path,
    options: &Options,
    notes: &mut Notes,
) -> Result<Option<Dialect>, Problem> {
    let declared = if options.is_key_list() { None } else { lines.skip_sep()? };
    let sample = lines.sample();
    let format = options.format.or_else(|| Format::of(path));
    let delimiter = match (options.delimiter.or(declared), options.format, format) {
        (_, Some(Format::Jsonl), _) | (None, _, Some(Format::Jsonl)) => return Ok(None),
        (Some(delimiter), ..) => delimiter,
        (_, Some(Format::Tsv), _) => b'\t',
        (.., Some(Format::Csv)) if options.is_key_list() => b',',
        _ if options.is_key_list() => b'\t',
        (_, None, _) if is_json(&sample) => return Ok(None),
        _ => find_delimiter(&sample, format, options.export().unwrap_or(Quoting::Double))?,
    };
    let is_tsv = delimiter == b'\t' && options.format != Some(Format::Csv);
    let dialect = match options.quoting {
        None if is_tsv => find_tsv_quoting(&sample, notes),
        quoting => Dialect::new(delimiter, quoting.unwrap_or(Quoting::Double)),
    };
    if !is_tsv && !options.trim && !options.no_trim && options.export().is_none() {
        refuse_padding(&sample, delimiter)?;
    }
    Ok(Some(dialect.with(options)))
}

fn is_json(sample: &Sample) -> bool {
    let is_valid = |line: &[u8]| serde_json::from_slice::<serde::de::IgnoredAny>(line).is_ok();
    let opens = |line: &[u8]| match line.trim_ascii().split_first() {
        Some((b'{', rest)) => matches!(rest.trim_ascii(), [] | [b'"', ..]),
        Some((b'[', rest)) => {
            matches!(rest.trim_ascii(), [] | [b'"' | b'{' | b'[', ..]) || is_valid(line)
        }
        _ => false,
    };
    // A tab may be the space between JSON members, where it leaves neither side a whole value.
    let is_spaced = |line: &[u8]| line.trim_ascii().contains(&b'\t') && is_valid(line);
    let is_tsv = sample.texts().all(|line| line.contains(&b'\t'))
        && !sample.texts().next().is_some_and(is_spaced);
    // The second line counts too, so that a title above JSON is reported as such.
    !is_tsv && sample.texts().take(2).any(opens)
}

/// Whether, after any that have one field, all `rows` have the same number.
fn is_even(rows: &[Row]) -> bool {
    let mut widths = rows.iter().map(|row| row.fields.len()).skip_while(|width| *width == 1);
    widths.next().is_some_and(|first| widths.all(|width| width == first))
}

fn find_delimiter(
    sample: &Sample,
    format: Option<Format>,
    quoting: Quoting,
) -> Result<u8, Problem> {
    let lines = sample.texts().count();
    let opens_quote = |two: &[u8]| matches!(two, [b',' | b';' | b'|', b'"']);
    let is_tabbed = |line: &&[u8]| {
        let before = line.iter().position(|byte| *byte == b'\t').map(|tab| &line[..tab]);
        let quotes = |text: &[u8]| text.iter().filter(|byte| **byte == b'"').count();
        before.is_some_and(|text| quotes(text) % 2 == 0 || !text.windows(2).any(opens_quote))
    };
    let tabbed = sample.texts().filter(is_tabbed).count();
    // Commas are common in data and tabs are not, so tabs win unless the file claims to be CSV.
    let enough = if format == Some(Format::Tsv) { 1 } else { lines / 2 + 1 };
    if lines == 0 || tabbed >= enough && format != Some(Format::Csv) {
        return Ok(b'\t');
    }
    let is_split = |row: &Row| row.fields.len() > 1;
    let fit = |&delimiter: &u8| {
        let rows = match (Dialect { trim: true, ..Dialect::new(delimiter, quoting) }).read(sample) {
            (rows, false) if !rows.iter().any(is_split) => {
                Dialect::new(delimiter, Quoting::None).read(sample).0
            }
            (rows, _) => rows,
        };
        let top = rows.iter().position(is_split)?;
        let splits_most = rows.iter().filter(|row| is_split(row)).count() * 2 > rows.len();
        let score = (splits_most, splits_most && is_even(&rows) && top < LEADING_ROWS);
        Some((score, delimiter, rows[top].clone()))
    };
    let mut fits = Vec::from_iter(b",;\t|".iter().filter_map(fit));
    let best = fits.iter().map(|fit| fit.0).max();
    fits.retain(|fit| Some(fit.0) == best);
    fits.sort_by_key(|(.., top)| top.line);
    // Prose with a comma in it is no list of names.
    let is_header =
        |row: &Row, delimiter| row.fields.iter().all(is_name) && !is_spaced(row, delimiter);
    match &fits[..] {
        [(_, only, _)] => Ok(*only),
        [(_, one, top), (.., lower), ..] if top.line < lower.line && is_header(top, *one) => {
            Ok(*one)
        }
        [(_, one, _), (_, other, row), ..] => {
            let [a, b] = [*one, *other].map(delimiter_name);
            let advice = format!("pass --delimiter {a} or --delimiter {b}");
            Err(row.problem(format!("could be split at a {a} or at a {b}; {advice}")))
        }
        [] => Err(Dialect::new(b'\t', Quoting::None).read(sample).0.first().map_or_else(
            || Problem::new("the first line cannot be read as a row; pass --delimiter"),
            |row| {
                row.problem(
                    "has no tab, comma, semicolon or pipe between a key and a value; pass \
                     --delimiter, or --keys-only if each line is a key",
                )
            },
        )),
    }
}

/// Most programs write TSV with no quoting, but spreadsheets quote it as they do CSV.
fn find_tsv_quoting(sample: &Sample, notes: &mut Notes) -> Dialect {
    let plain = Dialect { doubts_needless_escapes: true, ..Dialect::new(b'\t', Quoting::Scan) };
    let undecided = Dialect { doubts_double_quotes: true, ..plain };
    let double = Dialect::new(b'\t', Quoting::Double);
    let fields = || sample.texts().flat_map(|line| line.split(|byte| *byte == b'\t'));
    let has_stray = fields().any(|field| Quotes::of(field) == Quotes::Stray);
    if !fields().any(looks_quoted) {
        return if has_stray { plain } else { undecided };
    }
    let (raw, (rows, is_read)) =
        (Dialect::new(b'\t', Quoting::None).read(sample).0, double.read(sample));
    let is_closed = |field: &[u8]| Quotes::of(field) == Quotes::Closed;
    let is_all_quoted =
        |row: &Row| row.fields.iter().all(|field| field.is_empty() || is_closed(field));
    let is_raw_even = is_even(&raw) && (raw.len() == rows.len() || raw[0].fields.len() > 1);
    let is_needed = is_even(&rows) && !is_raw_even
        || fields().any(|field| is_closed(field) && field[1..field.len() - 1].contains(&b'"'));
    // A sample may end inside quotes that the file goes on to close.
    let is_malformed = !is_read && (sample.is_whole || has_stray);
    let (dialect, outcome) = match raw.iter().find(|row| row.fields.len() > 1) {
        _ if rows.iter().any(|row| row.has_stray_quote) => (plain, "kept; --quoting double drops"),
        top if top.is_some_and(is_all_quoted) || is_needed && !is_malformed => {
            (double, "dropped; --quoting none keeps")
        }
        _ if is_malformed && (is_raw_even || raw.len() == 1) => {
            (plain, "kept; --quoting double drops")
        }
        _ => return undecided,
    };
    let line = raw.iter().find(|row| row.fields.iter().any(looks_quoted)).map_or(1, |row| row.line);
    notes.add("quotes", || {
        format!("from line {line}, double quotes around fields were {outcome} them")
    });
    dialect
}

fn is_spaced(row: &Row, delimiter: u8) -> bool {
    row.text.windows(2).any(|pair| pair == [delimiter, b' '])
}

/// In CSV a space after the comma is data, but people who type `a, b` do not mean it so.
fn refuse_padding(sample: &Sample, delimiter: u8) -> Result<(), Problem> {
    let (mut rows, _) = Dialect::new(delimiter, Quoting::Double).read(sample);
    rows.retain(|row| row.fields.len() > 1);
    let count = rows.len();
    rows.retain(|row| {
        is_spaced(row, delimiter) && row.fields.iter().skip(1).all(|f| matches!(f, [] | [b' ', ..]))
    });
    if rows.len() * 2 <= count {
        return Ok(());
    }
    Err(rows[0].problem(format!(
        "has a space after each {}; pass --trim to drop such spaces, or --no-trim to store them",
        delimiter_name(delimiter)
    )))
}
