//! Finds the row that names a table's columns, if it has one, and any title above it.

use super::layout::{find_named, is_called};
use super::options::Options;
use super::rows::Row;
use super::{Notes, Problem};

/// Words that people name columns with.
const COLUMN_WORDS: &str = "account address age amount author body bytes category city class code \
    col color colour column comment content count country created customer data date definition \
    description email field file filename first frequency hash host id identifier index ip item \
    key keys label language last length location message name notes number offset order owner \
    path payload phone price product qty quantity rank region score size sku state status string \
    tag term text time timestamp title token total type updated url user username uuid val value \
    values version weight word year";

/// Fewer sorted rows of TSV than this may be from `scan`, whatever the first looks like.
const CONVINCING_ROWS: usize = 9;

/// What a field looks like, from least to most like the name of a column.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Kind {
    Empty,
    Other,
    Number,
    /// A name with a digit in it.
    Code,
    Name,
    /// A name with one of [`COLUMN_WORDS`] in it.
    Label,
    /// A name that has only those.
    Usual,
}

/// What a row seems to be.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Verdict {
    Header,
    Unclear,
    LikelyData,
    Data,
}

/// Judges `rows[0]` by the first rule that applies.
fn judge(rows: &[Row], options: &Options) -> Verdict {
    let (top, is_alone) = (Top::of(rows, options), rows.len() == 1);
    let has = |name| rows[0].fields.iter().any(|field| is_called(field, name));
    let is_one_word = is_alone && top.own.len() == 1;
    let has_label =
        top.any(|at| top.own[at] >= Kind::Label && top.next.get(at) < Some(&Kind::Label));
    let is_odd = top.is_named() && top.is_above_numbers(Kind::Code)
        || top.has_period() && !is_alone && (has_label || top.is_above_numbers(Kind::Code));
    let rules = [
        (rows[0].has_escapes, Verdict::Data),
        (has("key") && has("value"), Verdict::Header),
        (top.alone_is_all(Kind::Usual) && !is_one_word, Verdict::Header),
        (top.is_named() && top.is_above_numbers(Kind::Label), Verdict::Header),
        (top.is_above_index(), Verdict::Unclear),
        (top.alone_is_all(Kind::Label) && !is_alone, Verdict::Unclear),
        (is_odd && !top.is_like_scan(), Verdict::Unclear),
        (is_odd || has_label || top.is_numbered(), Verdict::LikelyData),
        (all(&top.own, Kind::Name) || !is_alone && top.own != top.next, Verdict::LikelyData),
        (top.has_period() && top.any(|at| top.own[at] >= Kind::Code), Verdict::LikelyData),
    ];
    rules.into_iter().find(|rule| rule.0).map_or(Verdict::Data, |rule| rule.1)
}

/// The first of some rows, with the kinds of its fields and of the next row's.
struct Top<'a> {
    rows: &'a [Row],
    own: Vec<Kind>,
    next: Vec<Kind>,
}

impl<'a> Top<'a> {
    fn of(rows: &'a [Row], options: &Options) -> Self {
        let kinds = |row: &Row| Vec::from_iter(row.fields.iter().map(|field| kind(field, options)));
        Self { rows, own: kinds(&rows[0]), next: rows.get(1).map(kinds).unwrap_or_default() }
    }

    fn any(&self, column: impl Fn(usize) -> bool) -> bool {
        (0..self.own.len()).any(column)
    }

    fn is_named(&self) -> bool {
        self.own.iter().all(|kind| *kind == Kind::Empty || *kind >= Kind::Code)
    }

    fn alone_is_all(&self, least: Kind) -> bool {
        all(&self.own, least) && !all(&self.next, Kind::Label)
    }

    fn is_above_numbers(&self, least: Kind) -> bool {
        self.any(|at| self.own[at] >= least && has_numbers(&self.rows[1..], at))
    }

    /// Whether it has a year in a column where the next row has none.
    fn has_period(&self) -> bool {
        let dated = |row: usize, at| {
            self.rows.get(row).and_then(|row| row.fields.get(at)).is_some_and(has_year)
        };
        self.any(|at| dated(0, at) && !dated(1, at))
    }

    /// pandas numbers the columns that have no name.
    fn is_numbered(&self) -> bool {
        let counts = |skip| {
            self.rows[0]
                .fields
                .iter()
                .skip(skip)
                .zip(0..)
                .all(|(f, n)| f == n.to_string().as_bytes())
        };
        self.own.len() > 1 && (counts(0) || counts(1))
    }

    /// pandas names no column of row labels. In TSV, that is also how `scan` prints an empty key.
    fn is_above_index(&self) -> bool {
        let has_names = self.is_named() && self.any(|at| self.own[at] != Kind::Empty);
        self.own[0] == Kind::Empty && (self.is_numbered() || has_names && !self.is_tsv())
    }

    fn is_tsv(&self) -> bool {
        self.rows[0].text.contains(&b'\t') || self.own.len() == 1
    }

    fn is_like_scan(&self) -> bool {
        let keys = || self.rows.iter().map(|row| row.fields.get(0));
        let is_sorted = keys().is_sorted() || keys().rev().is_sorted();
        self.is_tsv() && self.rows.len() < CONVINCING_ROWS && is_sorted
    }
}

/// Whether the fields that are not empty, of which a wide row needs two, are all of `least` or more.
fn all(kinds: &[Kind], least: Kind) -> bool {
    let filled = || kinds.iter().filter(|kind| **kind != Kind::Empty);
    filled().count() >= kinds.len().clamp(1, 2) && filled().all(|kind| *kind >= least)
}

/// How many of a file's first `rows` are a title, and whether the next names the columns.
pub fn find(rows: &[Row], options: &Options, notes: &mut Notes) -> Result<(usize, bool), Problem> {
    let Some(first) = rows.first() else { return Ok((0, false)) };
    if let Some(at) = find_named(rows, options)? {
        return Ok((at, true));
    }
    if options.no_header || first.has_escapes && !options.header {
        return Ok((0, false));
    }
    let verdict = |at: usize| judge(&rows[at..], options);

    // Rows with only a first field may be a title, or keys with empty values.
    let is_wide = rows.iter().any(|row| row.fields.len() > 1);
    let is_lone = |row: &&Row| is_wide && row.fields.iter().skip(1).all(<[u8]>::is_empty);
    let lone = rows.iter().take_while(is_lone).count().min(rows.len() - 1);
    let is_title = |at: &usize| rows[*at].fields.len() == 1 || rows[at + 1].follows_gap;
    let title = (0..lone).rfind(is_title).map_or(0, |last| last + 1);
    let top = if verdict(lone) == Verdict::Header { lone } else { title };
    if options.header {
        return Ok((top, true));
    }

    for (at, row) in rows.iter().enumerate().skip(top + 1) {
        let is_usual = row.fields.iter().all(|field| kind(field, options) == Kind::Usual);
        let is_apart = row.follows_gap || row.fields.len() != rows[at - 1].fields.len();
        let is_new = !is_lone(&row) && row.fields != rows[top].fields;
        if (is_usual || is_apart) && is_new && verdict(at) == Verdict::Header {
            let (line, skip) = (row.line, format!("pass --skip {}", row.line - 1));
            if is_apart || is_above_numbers(&rows[at..]) {
                return Err(row.problem(format!(
                    "looks like a header, but rows come before it; {skip} to start there, or \
                     --no-header if every row is data"
                )));
            }
            notes.add("late", || {
                format!("line {line} was read as data; if it is the header, {skip}")
            });
        }
    }

    let line = rows[top].line;
    match verdict(top) {
        Verdict::Header => return Ok((top, true)),
        // With neither a header nor a blank line below it, a title is much like a broken row.
        _ if top > 0 && !rows[top].follows_gap => {
            let or = if first.fields.len() == 1 { "check --delimiter" } else { "pass --no-header" };
            let skip = line - 1;
            return Err(first.problem(format!(
                "has no value; if it is a title, pass --skip {skip}, and if not, {or}"
            )));
        }
        Verdict::Unclear => {
            return Err(
                rows[top].problem("may name the columns, or be data; pass --header or --no-header")
            );
        }
        Verdict::LikelyData => notes.add("header", || {
            format!("line {line} was read as data; if it names the columns, pass --header")
        }),
        Verdict::Data => {}
    }
    Ok((top, false))
}

/// Whether `rows[0]` has a name in a column that is numbers from there down.
pub fn is_above_numbers(rows: &[Row]) -> bool {
    let mut fields = rows.iter().take(1).flat_map(|row| row.fields.iter().enumerate());
    fields.any(|(column, field)| is_name(field) && has_numbers(&rows[1..], column))
}

/// Whether `column` holds numbers, dates or times in several rows, and in nearly all.
fn has_numbers(rows: &[Row], column: usize) -> bool {
    let rows = || rows.iter().filter(|row| !row.is_null(column));
    let fields = || rows().filter_map(|row| row.fields.get(column)).filter(|f| !f.is_empty());
    let numbers = fields().filter(|field| is_number(field)).count();
    numbers >= 2 && numbers * 5 >= fields().count() * 4
}

fn is_number(field: &[u8]) -> bool {
    field.iter().any(u8::is_ascii_digit)
        && field.iter().all(|byte| byte.is_ascii_digit() || b" +-.,:/%$eETZ".contains(byte))
}

/// Whether `field` could name a period, as `2023`, `FY2023` and `31/12/2023` do.
fn has_year(field: &[u8]) -> bool {
    let is_year = |digits: &[u8]| matches!(digits, [b'1', b'9', _, _] | [b'2', b'0', _, _]);
    field.len() <= 24 && field.split(|byte| !byte.is_ascii_digit()).any(is_year)
}

/// Whether a column could be called `field`.
pub fn is_name(field: &[u8]) -> bool {
    let text = String::from_utf8_lossy(field);
    let text = text.trim().trim_start_matches(['#', '_', ' ']);
    // A name in a legacy encoding has bytes that are not UTF-8.
    let is_letter = |c: char| c.is_alphabetic() || c == char::REPLACEMENT_CHARACTER;
    text.len() <= 64
        && !["nan", "inf", "na", "n/a", "null"].iter().any(|word| text.eq_ignore_ascii_case(word))
        && text.starts_with(is_letter)
        && text.chars().all(|c| is_letter(c) || c.is_numeric() || " _-./()[]%#$€£?".contains(c))
}

fn kind(field: &[u8], options: &Options) -> Kind {
    let forms = [options.forms.key(), options.forms.value()];
    let is_typed = forms.iter().any(|form| form.is_strict() && form.parse(field).is_ok());
    // The words of a name such as `user_id` or `fileSize`.
    let is_gap = |byte: &u8| *byte == b' ' || byte.is_ascii_punctuation();
    let words = field
        .split(is_gap)
        .flat_map(|part| part.chunk_by(|a, b| !(a.is_ascii_lowercase() && b.is_ascii_uppercase())));
    let is_known = |word: &[u8]| COLUMN_WORDS.split(' ').any(|known| is_called(word, known));
    match field.trim_ascii() {
        [] => Kind::Empty,
        _ if is_typed || !is_name(field) && is_number(field) => Kind::Number,
        _ if !is_name(field) => Kind::Other,
        _ if field.iter().any(u8::is_ascii_digit) => Kind::Code,
        _ if !words.clone().any(is_known) => Kind::Name,
        _ if words.clone().all(is_known) && !field.iter().any(|b| b"/.".contains(b)) => Kind::Usual,
        _ => Kind::Label,
    }
}
