//! Tells the quotes that a spreadsheet put around a field from quotes that are data.

use crate::escape;

/// What the double quotes in a field suggest, taking the field as it stands between two delimiters.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Quotes {
    /// It has none.
    Absent,
    /// No CSV writer would have put them so.
    Stray,
    /// It could be a whole quoted field.
    Closed,
    /// It could be the start of a quoted field that goes on past a delimiter or a line end.
    Open,
}

impl Quotes {
    /// Examines `field`.
    pub fn of(field: &[u8]) -> Self {
        let Some(mut rest) = field.strip_prefix(b"\"") else {
            return if field.contains(&b'"') { Self::Stray } else { Self::Absent };
        };
        loop {
            rest = match rest {
                [] => return Self::Open,
                [b'"'] => return Self::Closed,
                [b'"', b'"', after @ ..] => after,
                [b'"', ..] => return Self::Stray,
                [_, after @ ..] => after,
            };
        }
    }
}

/// Whether `field` reads one way if double quotes are special, and another way if they are not.
pub fn looks_quoted(field: &[u8]) -> bool {
    field.starts_with(b"\"") && Quotes::of(field) != Quotes::Stray
}

/// Whether `field` must take the `$'...'` form to be printed safely and read back from TSV.
pub fn needs_escaping(field: &[u8]) -> bool {
    !escape::is_literal(field) || looks_quoted(field)
}
