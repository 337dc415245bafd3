//! The text exports of PostgreSQL and MySQL, in which a backslash escapes what follows it.

use super::options::Quoting;

/// A field that is only this is a null.
pub const NULL: &[u8] = br"\N";

/// A line that is only this ends PostgreSQL's data.
pub const END_OF_DATA: &[u8] = br"\.";

/// What a note advises where [`looks_escaped`].
pub const ADVICE: &str = "if a database exported this, pass --quoting postgres or --quoting mysql";

/// The byte that a backslash before `text` stands for, and how much of `text` spells it.
pub fn unescape(text: &[u8], quoting: Quoting) -> Option<(u8, usize)> {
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
