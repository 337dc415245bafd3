//! The text exports of PostgreSQL and MySQL, in which a backslash escapes what follows it.

use super::Problem;
use super::options::Quoting;
use super::rows::{Dialect, MAX_COLUMNS, Row, Rows, after_quote, too_wide, unfinished};

/// A field that is only this is a null.
const NULL: &[u8] = br"\N";

/// A line that is only this ends PostgreSQL's data.
pub const END_OF_DATA: &[u8] = br"\.";

/// What a note advises where [`looks_escaped`].
pub const ADVICE: &str = "if a database exported this, pass --quoting postgres or --quoting mysql";

impl Rows<'_> {
    /// Splits a row from a database, reading more lines while a line end is part of a field.
    pub(super) fn split_export(
        &mut self,
        row: &mut Row,
        mut end: &'static [u8],
    ) -> Result<(), Problem> {
        let Dialect { delimiter, quoting, trim, .. } = self.dialect;
        let (mut field, mut start, mut at, mut is_quoted) = (Vec::new(), 0, 0, false);
        loop {
            let rest = &row.text[at..];
            let is_open = is_quoted && rest.is_empty() || rest == b"\\";
            if is_open || rest.is_empty() && self.only_end == Some(b"\r\n") && end == b"\n" {
                match self.extend(row, &mut end)? {
                    true => continue,
                    false if is_open => return Err(unfinished(row, "before the end of the file")),
                    false => {}
                }
            }
            let (byte, len) = match row.text[at..] {
                [b'\\', ref rest @ ..] => {
                    unescape(rest, quoting).map_or((None, 1), |(byte, len)| (Some(byte), len + 1))
                }
                [b'"', b'"', ..] if is_quoted => (Some(b'"'), 2),
                [b'"', next, ..] if is_quoted && next != delimiter => return Err(after_quote(row)),
                [b'"', ..] if is_quoted || at == start && quoting == Quoting::MysqlCsv => {
                    is_quoted = !is_quoted;
                    (None, 1)
                }
                [byte, ..] if is_quoted || byte != delimiter => (Some(byte), 1),
                _ if row.fields.len() == MAX_COLUMNS => return Err(too_wide(row.line)),
                _ => {
                    if row.text[start..at] == *NULL {
                        row.nulls.push(row.fields.len());
                        field = NULL.into();
                    }
                    row.fields.push_field(if trim { field.trim_ascii() } else { &field });
                    if at == row.text.len() {
                        return Ok(());
                    }
                    field.clear();
                    start = at + 1;
                    (None, 1)
                }
            };
            field.extend(byte);
            at += len;
        }
    }
}

/// The byte that a backslash before `text` stands for, and how much of `text` spells it.
fn unescape(text: &[u8], quoting: Quoting) -> Option<(u8, usize)> {
    let number = |skip: usize, most: usize, radix: u32| {
        let digits = text[skip..].iter().take(most).map_while(|b| char::from(*b).to_digit(radix));
        let (value, len) =
            digits.fold((0, skip), |(sum, len), digit| (sum * radix + digit, len + 1));
        // PostgreSQL keeps the low eight bits too.
        (value as u8, len)
    };
    let byte = match (text, quoting == Quoting::Postgres) {
        ([], _) => return None,
        ([b'0'..=b'7', ..], true) => return Some(number(0, 3, 8)),
        ([b'x', digit, ..], true) if digit.is_ascii_hexdigit() => return Some(number(1, 2, 16)),
        ([b'f', ..], true) => 0x0c,
        ([b'v', ..], true) => 0x0b,
        ([b'0', ..], false) => 0,
        ([b'Z', ..], false) => 0x1a,
        ([b'b', ..], _) => 0x08,
        ([b'n', ..], _) => b'\n',
        ([b'r', ..], _) => b'\r',
        ([b't', ..], _) => b'\t',
        ([byte, ..], _) => *byte,
    };
    Some((byte, 1))
}

/// A line that is one field, such as a JSON document, without its escapes.
pub fn unescape_line(mut line: &[u8], quoting: Quoting) -> Vec<u8> {
    let mut bytes = Vec::with_capacity(line.len());
    while let Some((&byte, rest)) = line.split_first() {
        let escaped = if byte == b'\\' { unescape(rest, quoting) } else { None };
        let (byte, len) = escaped.unwrap_or((byte, 0));
        bytes.push(byte);
        line = &rest[len..];
    }
    bytes
}

/// Whether `line` has a backslash as one of the databases would have written it.
pub fn looks_escaped(line: &[u8], delimiter: u8) -> bool {
    let is_escaped = |byte: u8| byte == delimiter || b"\\\"\rN0bfnrtv".contains(&byte);
    line.contains(&b'\\')
        && (line.ends_with(b"\\")
            || line.windows(2).any(|two| two[0] == b'\\' && is_escaped(two[1])))
}
