//! The ways to spell a key or a value as text.

use std::borrow::Cow;

use clap::{Args, ValueEnum};
use farleaf::{MAX_KEY_BYTES, MAX_VALUE_BYTES};

use crate::escape::{self, show};

/// How text stands for stored bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, ValueEnum)]
pub enum Form {
    /// The bytes themselves
    #[default]
    Text,
    /// Two hex digits a byte
    Hex,
    /// A decimal number, stored as 4 big-endian bytes
    U32,
    /// A decimal number, stored as 8 big-endian bytes
    U64,
}

impl Form {
    /// The bytes that `text` stands for.
    pub fn parse(self, text: &[u8]) -> Result<Cow<'_, [u8]>, String> {
        let number = |most: u64| {
            let digits = str::from_utf8(text.trim_ascii()).ok();
            digits.and_then(|digits| digits.parse().ok()).filter(|&n: &u64| n <= most).ok_or_else(
                || format!("{} is not a whole number from 0 to {most} in plain digits", show(text)),
            )
        };
        Ok(match self {
            Self::Text => text.into(),
            Self::U32 => number(u32::MAX.into())?.to_be_bytes()[4..].to_vec().into(),
            Self::U64 => number(u64::MAX)?.to_be_bytes().to_vec().into(),
            Self::Hex => {
                let digits = text.trim_ascii();
                let digits = digits.strip_prefix(b"0x").unwrap_or(digits);
                let bytes = digits.chunks(2).map(|pair| escape::read_hex(pair[0], *pair.get(1)?));
                let bytes: Option<Vec<u8>> = bytes.collect();
                bytes.ok_or_else(|| format!("{} is not pairs of hex digits", show(text)))?.into()
            }
        })
    }

    /// The text that stands for `bytes`, before any escaping.
    pub fn spell(self, bytes: &[u8]) -> Result<Cow<'_, [u8]>, String> {
        let misfit = |width| format!("has a length of {}, not {width} bytes", bytes.len());
        Ok(match self {
            Self::Text => bytes.into(),
            Self::Hex => {
                let mut digits = Vec::with_capacity(bytes.len() * 2);
                escape::write_hex(bytes, &mut digits);
                digits.into()
            }
            Self::U32 => {
                let number = u32::from_be_bytes(bytes.try_into().map_err(|_| misfit(4))?);
                number.to_string().into_bytes().into()
            }
            Self::U64 => {
                let number = u64::from_be_bytes(bytes.try_into().map_err(|_| misfit(8))?);
                number.to_string().into_bytes().into()
            }
        })
    }
}

/// The forms of keys and of values.
#[derive(Args, Clone, Copy, Debug, Default)]
pub struct Forms {
    /// How keys are written
    #[arg(long, value_name = "FORM", value_enum, default_value_t)]
    pub key_format: Form,
    /// How values are written
    #[arg(long, value_name = "FORM", value_enum, default_value_t)]
    pub value_format: Form,
    /// Short for --key-format hex --value-format hex
    #[arg(long, conflicts_with_all = ["key_format", "value_format"])]
    pub hex: bool,
}

impl Forms {
    /// The form of keys.
    pub fn key(self) -> Form {
        if self.hex { Form::Hex } else { self.key_format }
    }

    /// The form of values.
    pub fn value(self) -> Form {
        if self.hex { Form::Hex } else { self.value_format }
    }

    /// The key that `text` stands for.
    pub fn parse_key(self, text: &[u8]) -> Result<Cow<'_, [u8]>, String> {
        parse_within(self.key(), text, "key", MAX_KEY_BYTES)
    }

    /// The value that `text` stands for.
    pub fn parse_value(self, text: &[u8]) -> Result<Cow<'_, [u8]>, String> {
        parse_within(self.value(), text, "value", MAX_VALUE_BYTES)
    }

    /// The text for `key`.
    pub fn spell_key(self, key: &[u8]) -> Result<Cow<'_, [u8]>, String> {
        let explain = |why| format!("the key {} {why}; try --key-format hex", show(key));
        self.key().spell(key).map_err(explain)
    }

    /// The text for the value of the key that is written `key`.
    pub fn spell_value<'a>(self, key: &[u8], value: &'a [u8]) -> Result<Cow<'a, [u8]>, String> {
        let explain = |why| format!("the value of {} {why}; try --value-format hex", show(key));
        self.value().spell(value).map_err(explain)
    }
}

fn parse_within<'a>(
    form: Form,
    text: &'a [u8],
    what: &str,
    limit: usize,
) -> Result<Cow<'a, [u8]>, String> {
    let bytes = form.parse(text).map_err(|why| format!("the {what} {why}"))?;
    if bytes.len() > limit {
        let length = bytes.len();
        return Err(format!("the {what} {} is {length} bytes; the limit is {limit}", show(text)));
    }
    Ok(bytes)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn numbers_are_stored_so_that_they_sort() {
        assert_eq!(*Form::U64.parse(b"258").unwrap(), [0, 0, 0, 0, 0, 0, 1, 2]);
        assert_eq!(*Form::U32.parse(b" 258 ").unwrap(), [0, 0, 1, 2]);
        assert_eq!(*Form::U64.spell(&[0xff; 8]).unwrap(), *b"18446744073709551615");
        assert!(Form::U64.spell(b"short").is_err());
    }

    #[test]
    fn numbers_that_could_be_read_two_ways_are_refused() {
        for text in
            ["", "-1", "1.0", "1,234", "1.234", "1e3", "0x10", "１２", "18446744073709551616"]
        {
            assert!(Form::U64.parse(text.as_bytes()).is_err(), "{text}");
        }
        assert!(Form::U32.parse(b"4294967296").is_err());
    }

    #[test]
    fn hex_takes_either_case_and_whole_bytes_only() {
        assert_eq!(*Form::Hex.parse(b"0x00fF").unwrap(), [0, 255]);
        assert_eq!(*Form::Hex.parse(b"").unwrap(), [0u8; 0]);
        assert!(Form::Hex.parse(b"abc").is_err());
        assert!(Form::Hex.parse(b"+1").is_err());
    }
}
