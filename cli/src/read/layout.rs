//! Chooses the columns that hold keys and values.

use std::cmp::Reverse;

use super::options::Options;
use super::rows::Row;
use super::{Notes, Problem};
use crate::escape::show;

/// Where in a row its entry is.
#[derive(Debug, Default)]
pub struct Layout {
    /// The line of the row that the others must match.
    pub line: u64,
    /// How many fields each row has.
    pub width: usize,
    /// The columns from here on were passed over only because they seemed to be empty.
    pub empty_from: usize,
    /// The key's column.
    pub key: usize,
    /// The value's column, unless values are empty or whole rows.
    pub value: Option<usize>,
}

impl Layout {
    /// Lays out a table that starts with `rows`, of which the first may be a header.
    pub fn choose(
        rows: &[Row],
        has_header: bool,
        options: &Options,
        notes: &mut Notes,
    ) -> Result<Self, Problem> {
        let Some(first) = rows.first() else { return Ok(Self::default()) };
        let wants_value = !options.keys_only && !options.whole_row;
        let needed = 1 + usize::from(wants_value);
        let width = first.fields.len();
        if width < needed {
            return Err(first.problem(format!(
                "has no value; if it is a title, pass --skip {}, and if not, check --delimiter",
                first.line
            )));
        }
        let is_used = |column: &usize| {
            rows.iter().any(|row| row.fields.get(*column).is_some_and(|field| !field.is_empty()))
        };
        let used = (needed..width).rfind(is_used).map_or(needed, |last| last + 1);

        let pick = |choice: &Option<String>, usual: &str| match choice {
            Some(choice) => locate(first, has_header, choice).map(Some),
            None if has_header => Ok(locate(first, true, usual).ok()),
            None => Ok(None),
        };
        let key = pick(&options.key, "key")?;
        let value = if wants_value { pick(&options.value, "value")? } else { None };
        // A column that the user chose for one part is not the other part by default.
        let key = key.filter(|_| options.key.is_some() || key != value);
        let value = value.filter(|_| options.value.is_some() || key != value);
        let is_explicit = key.is_some() && (value.is_some() || !wants_value);
        let (key, value) = match (key, value) {
            (Some(key), _) if is_explicit => (key, value),
            (None, _) if options.whole_row || options.keys_only && used == 1 => (0, None),
            (None, None) if wants_value && used == 2 => (0, Some(1)),
            (Some(key @ 0..2), None) if used == 2 => (key, Some(1 - key)),
            (None, Some(value @ 0..2)) if used == 2 => (1 - value, Some(value)),
            _ => {
                let flags =
                    if wants_value { "--key and --value (or --whole-row)" } else { "--key" };
                let text =
                    format!("there are {used} columns ({}); choose with {flags}", list(first));
                return Err(Problem::at(first.line, text));
            }
        };
        if has_header {
            notes.add("header", || {
                let values =
                    value.map(|at| format!(" and values from {}", show(&first.fields[at])));
                format!(
                    "line {} names the columns: keys come from {}{}",
                    first.line,
                    show(&first.fields[key]),
                    values.unwrap_or_default()
                ) + if options.header || named(options).next().is_some() {
                    ""
                } else {
                    "; if it is data, pass --no-header"
                }
            });
        }
        let empty_from = if is_explicit || options.whole_row { width } else { used };
        Ok(Self { line: first.line, width, empty_from, key, value })
    }
}

/// The column that `choice` names or numbers.
fn locate(first: &Row, is_header: bool, choice: &str) -> Result<usize, Problem> {
    let columns = |test: &dyn Fn(&[u8]) -> bool| -> Vec<usize> {
        (0..first.fields.len()).filter(|&at| is_header && test(&first.fields[at])).collect()
    };
    let mut named = columns(&|field| field == choice.as_bytes());
    if named.is_empty() {
        named = columns(&|field| is_called(field, choice));
    }
    let width = first.fields.len();
    let numbered = choice.parse().ok().filter(|n| is_position(choice) && (1..=width).contains(n));
    let text = match (numbered, &named[..]) {
        (Some(number), _) => return Ok(number - 1),
        (None, &[column]) => return Ok(column),
        (None, []) => format!("there is no column {}: they go from 1 to {width}", show(choice)),
        (None, [one, other, ..]) => format!(
            "columns {} and {} are both named {}; give --key and --value as numbers",
            one + 1,
            other + 1,
            show(choice)
        ),
    };
    Err(Problem::at(first.line, text))
}

/// The names, and not numbers, by which the user chose columns.
fn named(options: &Options) -> impl Iterator<Item = &String> {
    options.key.iter().chain(&options.value).filter(|name| !is_position(name))
}

/// Which of `rows` is the header, if the user chose a column by name. There must be some.
pub fn find_named(rows: &[Row], options: &Options) -> Result<Option<usize>, Problem> {
    if named(options).next().is_none() {
        return Ok(None);
    }
    if options.no_header {
        return Err(Problem::new("with --no-header, give --key and --value as numbers from 1"));
    }
    let lacks = |row: &Row, name: &str| !row.fields.iter().any(|field| is_called(field, name));
    let missing = |row: &Row| Vec::from_iter(named(options).filter(|name| lacks(row, name)));
    rows.iter().position(|row| missing(row).is_empty()).map(Some).ok_or_else(|| {
        let likeliest =
            rows.iter().min_by_key(|row| (missing(row).len(), Reverse(row.fields.len())));
        let row = likeliest.unwrap_or(&rows[0]);
        let text =
            format!("no column is named {}; this row has {}", show(missing(row)[0]), list(row));
        Problem::at(row.line, text)
    })
}

/// Whether `field` is `name`, give or take letter case and the spaces around it.
pub fn is_called(field: &[u8], name: &str) -> bool {
    let field = field.trim_ascii();
    field.eq_ignore_ascii_case(name.trim().as_bytes())
        || !field.is_ascii() && String::from_utf8_lossy(field).to_lowercase() == name.to_lowercase()
}

/// Whether a column was chosen by its number.
pub fn is_position(choice: &str) -> bool {
    !choice.is_empty() && choice.bytes().all(|byte| byte.is_ascii_digit())
}

/// The first fields of `row`, for a message.
fn list(row: &Row) -> String {
    const SHOWN_FIELDS: usize = 12;
    let shown: Vec<String> = row.fields.iter().take(SHOWN_FIELDS).map(show).collect();
    shown.join(", ") + if row.fields.len() > SHOWN_FIELDS { ", ..." } else { "" }
}
