//! The forms of one number or string. Each is stored as the library's typed view stores it.

use std::borrow::Cow;
use std::str::FromStr;

use crate::escape::show;

/// How text stands for the bytes of one field. A number has its width in bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Field {
    Text,
    Hex,
    Bool,
    Unsigned(usize),
    Signed(usize),
    Float(usize),
}

impl FromStr for Field {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        let width = |bits| ["8", "16", "32", "64", "128"].iter().position(|it| *it == bits);
        let number = name.split_at_checked(1).and_then(|(kind, bits)| Some((kind, width(bits)?)));
        Ok(match (name, number) {
            ("text", _) => Self::Text,
            ("hex", _) => Self::Hex,
            ("bool", _) => Self::Bool,
            (_, Some(("u", power))) => Self::Unsigned(1 << power),
            (_, Some(("i", power))) => Self::Signed(1 << power),
            (_, Some(("f", power @ (2 | 3)))) => Self::Float(1 << power),
            _ => {
                return Err(format!(
                    "{} is not one of text, hex, u8 to u128, i8 to i128, f32, f64 and bool",
                    show(name)
                ));
            }
        })
    }
}

impl Field {
    /// How many bytes it takes, unless it is a string.
    pub fn width(self) -> Option<usize> {
        match self {
            Self::Text | Self::Hex => None,
            Self::Bool => Some(1),
            Self::Unsigned(width) | Self::Signed(width) | Self::Float(width) => Some(width),
        }
    }

    /// The bytes that `text` stands for.
    pub fn parse(self, text: &[u8]) -> Result<Cow<'_, [u8]>, String> {
        let width = self.width().unwrap_or(1);
        let (all, sign) = masks(width);
        let word = || str::from_utf8(text.trim_ascii()).unwrap_or_default();
        let misfit = |what: &str| format!("{} is not {what}", show(text));
        let whole = |least: i128, most: u128| {
            misfit(&format!("a whole number from {least} to {most} in plain digits"))
        };
        let stored = match self {
            Self::Text => return Ok(text.into()),
            Self::Hex => {
                let digits = text.trim_ascii();
                let digits = digits.strip_prefix(b"0x").unwrap_or(digits);
                return hex::decode(digits)
                    .map(Cow::from)
                    .map_err(|_| misfit("pairs of hex digits"));
            }
            Self::Bool => word().parse::<bool>().map_err(|_| misfit("true or false"))?.into(),
            Self::Unsigned(_) => {
                word().parse().ok().filter(|&n: &u128| n <= all).ok_or_else(|| whole(0, all))?
            }
            Self::Signed(_) => {
                let (least, most) = (!(sign - 1) as i128, sign - 1);
                let number = word().parse().ok().filter(|n| (least..=most as i128).contains(n));
                number.ok_or_else(|| whole(least, most))?.abs_diff(least)
            }
            Self::Float(_) => {
                let parsed = match width {
                    4 => word().parse().map(|n: f32| (u128::from(n.to_bits()), n.is_infinite())),
                    _ => word().parse().map(|n: f64| (u128::from(n.to_bits()), n.is_infinite())),
                };
                // Digits that overflow are read as infinity.
                let has_digits = text.iter().any(u8::is_ascii_digit);
                let parsed = parsed.ok().filter(|&(_, is_infinite)| !(is_infinite && has_digits));
                let (bits, _) =
                    parsed.ok_or_else(|| misfit("a number in range, like -1.5 or 2e9"))?;
                bits ^ if bits & sign == 0 { sign } else { all }
            }
        };
        Ok(stored.to_be_bytes()[16 - width..].to_vec().into())
    }

    /// The text that stands for `bytes`, before any escaping.
    pub fn spell(self, bytes: &[u8]) -> Result<Cow<'_, [u8]>, String> {
        if let Some(width) = self.width().filter(|&width| width != bytes.len()) {
            return Err(format!("has a length of {}, not {width} bytes", bytes.len()));
        }
        let stored = || bytes.iter().fold(0_u128, |number, &byte| number << 8 | u128::from(byte));
        let text = match self {
            Self::Text => return Ok(bytes.into()),
            Self::Hex => hex::encode(bytes),
            Self::Bool if stored() > 1 => return Err(format!("has {} for a bool", stored())),
            Self::Bool => (stored() == 1).to_string(),
            Self::Unsigned(_) => stored().to_string(),
            Self::Signed(width) => (stored().wrapping_sub(masks(width).1) as i128).to_string(),
            Self::Float(width) => {
                let (all, sign) = masks(width);
                let bits = stored() ^ if stored() & sign == 0 { all } else { sign };
                let text = match width {
                    4 => format!("{:?}", f32::from_bits(bits as u32)),
                    _ => format!("{:?}", f64::from_bits(bits as u64)),
                };
                if *self.parse(text.as_bytes())? != *bytes {
                    return Err("is a NaN that text cannot tell from others".into());
                }
                text
            }
        };
        Ok(text.into_bytes().into())
    }
}

/// Every bit of a number of `width` bytes, and its top bit.
fn masks(width: usize) -> (u128, u128) {
    (u128::MAX >> (128 - 8 * width), 1 << (8 * width - 1))
}
