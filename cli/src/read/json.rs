//! Turns JSON Lines into entries.
//!
//! A member that is not a string is stored as the file spells it, so that `1.10` or a 30-digit
//! number is not changed by a trip through floating point.

use std::borrow::Cow;

use serde::de::IgnoredAny;

use super::layout::is_position;
use super::lines::{Lines, without_mark};
use super::options::{OnNull, Options};
use super::rows::MAX_COLUMNS;
use super::{Entry, Field, Notes, Problem, export};
use crate::escape::show;
use crate::form::Form;

/// A JSON Lines file being read.
pub struct JsonLines<'a> {
    lines: Lines<'a>,
    line: Vec<u8>,
    options: &'a Options,
}

impl<'a> JsonLines<'a> {
    /// Reads `lines` as JSON.
    pub fn new(lines: Lines<'a>, options: &'a Options) -> Self {
        Self { lines, line: Vec::new(), options }
    }

    /// Reads the next entry into `entry`, or returns false at the end.
    pub fn next(&mut self, entry: &mut Entry, notes: &mut Notes) -> Result<bool, Problem> {
        while self.lines.next(&mut self.line)?.is_some() {
            let (options, line) = (self.options, self.lines.number());
            if let Some(quoting) = options.export() {
                self.line = export::unescape_line(&self.line, quoting);
            }
            let text = without_mark(&self.line).trim_ascii();
            if text.is_empty() {
                continue;
            }
            // A database doubles the backslash of each of JSON's own escapes.
            let is_doubled = |three: &[u8]| {
                matches!(three, [b'\\', b'\\', b'\\' | b'"' | b'n' | b'r' | b't' | b'u'])
            };
            if options.quoting.is_none() && text.contains(&b'\\') && text.windows(3).any(is_doubled)
            {
                notes.add("backslashes", || {
                    format!("from line {line}, \\\\ was read as one backslash; {}", export::ADVICE)
                });
            }
            let problem = |why| Problem::at(line, why);
            let record = Record::parse(text, line).map_err(problem)?;
            let key = record.key(options).map_err(problem)?;
            let value = record.value(options).map_err(problem)?;
            let [key, value] =
                [&key, &value].map(|(text, is_null)| Field { text, is_null: *is_null });
            if !entry.fill(line, key, value, OnNull::Text, options, notes)? {
                continue;
            }
            notes.check_text(line, text, options);
            if record.members.len() > 2 && options.key.is_none() && !options.whole_row {
                notes.add("members", || {
                    format!("line {line} has other members, which were left out; see --whole-row")
                });
            }
            return Ok(true);
        }
        Ok(false)
    }
}

/// A member's text, and whether it is a null.
type Member<'a> = (Cow<'a, [u8]>, bool);

/// One line: an object, or an array whose members are named by their places, from 1.
struct Record<'a> {
    text: &'a [u8],
    is_array: bool,
    /// Each member's name, and its JSON text.
    members: Vec<(String, &'a [u8])>,
}

impl<'a> Record<'a> {
    fn parse(text: &'a [u8], line: u64) -> Result<Self, String> {
        let checked = str::from_utf8(text)
            .map_err(|_| "this line is not UTF-8; name its encoding with --encoding")?;
        if let Err(error) = serde_json::from_str::<IgnoredAny>(checked) {
            return Err(explain(text, &error, line));
        }
        let is_array = text[0] == b'[';
        if !is_array && text[0] != b'{' {
            return Err(format!("{} is not a JSON object or array", show(text)));
        }
        // The line is valid JSON, so one byte of punctuation comes before each name and value.
        let mut members = Vec::new();
        let mut rest = text;
        while let Some(first) = take_value(&mut rest) {
            if members.len() == MAX_COLUMNS {
                return Err(format!("this line has more than the limit of {MAX_COLUMNS} members"));
            }
            members.push(if is_array {
                ((members.len() + 1).to_string(), first)
            } else {
                (string(first)?, take_value(&mut rest).unwrap_or_default())
            });
        }
        Ok(Self { text, is_array, members })
    }

    fn key(&self, options: &Options) -> Result<Member<'a>, String> {
        let (json, is_hex) = self.find(options.key.as_deref(), "key", "1")?;
        match json[0] {
            b'{' | b'[' if self.is_array => Err(ONE_DOCUMENT.into()),
            b'{' | b'[' => Err(format!("the key {} is not a string or a number", show(json))),
            _ => contents(json, is_hex, options),
        }
    }

    fn value(&self, options: &Options) -> Result<Member<'a>, String> {
        if options.keys_only || options.whole_row {
            return Ok((if options.whole_row { self.text } else { &[] }.into(), false));
        }
        let count = self.members.len();
        if self.is_array && count != 2 && options.value.is_none() {
            return Err(format!(
                "this array has {count} items, not 2; choose with --key and --value"
            ));
        }
        let other = if options.key.as_deref() == Some("2") { "1" } else { "2" };
        let (json, is_hex) = self.find(options.value.as_deref(), "value", other)?;
        contents(json, is_hex, options)
    }

    /// The member chosen for `part`, and whether it is in the hex form that `scan` falls back to.
    fn find(
        &self,
        choice: Option<&str>,
        part: &str,
        place: &str,
    ) -> Result<(&'a [u8], bool), String> {
        if self.is_array && choice.is_some_and(|choice| !is_position(choice)) {
            let is_document = self.members.first().is_some_and(|(_, json)| json[0] == b'{');
            let advice = format!("this line is an array; give --{part} as a number from 1");
            return Err(if is_document { ONE_DOCUMENT.into() } else { advice });
        }
        let name = choice.unwrap_or(if self.is_array { place } else { part });
        let is_hex = |found: &str| choice.is_none() && found.strip_suffix("_hex") == Some(name);
        let is_exact = self.members.iter().any(|(found, _)| found == name);
        let is_named = |found: &str| found == name || !is_exact && found.eq_ignore_ascii_case(name);
        let mut matches = self.members.iter().filter(|(found, _)| is_named(found) || is_hex(found));
        match (matches.next(), matches.next()) {
            (Some((found, json)), None) => Ok((json, is_hex(found))),
            (Some(_), Some(_)) => Err(format!("the member {} is given twice", show(name))),
            (None, _) => {
                let names: Vec<String> = self.members.iter().take(12).map(|m| show(&m.0)).collect();
                let names = if names.is_empty() { "none".into() } else { names.join(", ") };
                Err(format!(
                    "there is no member {}, only {names}; choose with --{part}",
                    show(name)
                ))
            }
        }
    }
}

const ONE_DOCUMENT: &str = "this is one JSON document, not one record a line; pipe it through \
    `jq -c '.[]'` if it is an array, or `jq -c .` if not";

/// Steps over one byte of punctuation and the JSON value after it, if there is one.
fn take_value<'a>(rest: &mut &'a [u8]) -> Option<&'a [u8]> {
    let start = rest.trim_ascii_start().get(1..)?.trim_ascii_start();
    let mut values = serde_json::Deserializer::from_slice(start).into_iter::<IgnoredAny>();
    values.next()?.ok()?;
    let (value, after) = start.split_at(values.byte_offset());
    *rest = after;
    Some(value)
}

fn string(json: &[u8]) -> Result<String, String> {
    serde_json::from_slice(json).map_err(|_| format!("{} has half a surrogate pair", show(json)))
}

fn contents<'a>(json: &'a [u8], is_hex: bool, options: &Options) -> Result<Member<'a>, String> {
    let text: Cow<[u8]> =
        if json[0] == b'"' { string(json)?.into_bytes().into() } else { json.into() };
    let is_null = json == b"null" || options.is_null(&text);
    Ok((if is_hex { Form::HEX.parse(&text)?.into_owned().into() } else { text }, is_null))
}

fn explain(text: &[u8], error: &serde_json::Error, line: u64) -> String {
    if matches!(text, b"[" | b"{") || text[0] == b'[' && error.is_eof() && text.ends_with(b",") {
        return ONE_DOCUMENT.into();
    }
    // The parser saw one line, so its own line number is always 1.
    let why = error.to_string().replace(" at line 1 column ", " at column ");
    let is_prose = !matches!(text[0], b'{' | b'[');
    let advice = format!("; if this is a title or a comment at the top, pass --skip {line}");
    format!("{} is not JSON: {why}{}", show(text), if is_prose { &advice } else { "" })
}
