//! The flags that say how to read a file.

use clap::{Args, ValueEnum};

use crate::form::Forms;

/// What the user has settled. The rest is worked out from the input.
#[derive(Args, Clone, Debug, Default)]
pub struct Options {
    /// What the file holds [default: worked out from its name and contents]
    #[arg(long, value_enum)]
    pub format: Option<Format>,
    /// The column or JSON member that holds keys: a name, or a number from 1
    #[arg(long, value_name = "COLUMN", visible_alias = "key-column")]
    pub key: Option<String>,
    /// The column or JSON member that holds values
    #[arg(long, value_name = "COLUMN", visible_alias = "value-column", group = "values")]
    pub value: Option<String>,
    /// Store each whole row as its key's value
    #[arg(long, group = "values")]
    pub whole_row: bool,
    /// Store empty values; with no --key, each line is a key
    #[arg(long, group = "values", conflicts_with = "value_format")]
    pub keys_only: bool,
    /// The first row names the columns
    #[arg(long)]
    pub header: bool,
    /// The first row is data
    #[arg(long, conflicts_with = "header")]
    pub no_header: bool,
    /// Ignore the first N lines
    #[arg(long, value_name = "N", default_value_t)]
    pub skip: u64,
    /// What separates columns: one character, or tab, comma, semicolon, pipe or space
    #[arg(long, short, value_name = "CHAR", value_parser = parse_delimiter)]
    pub delimiter: Option<u8>,
    /// Which quotes are not part of the data [default: worked out from the contents]
    #[arg(long, value_enum)]
    pub quoting: Option<Quoting>,
    /// Drop the spaces around each field
    #[arg(long)]
    pub trim: bool,
    /// Keep the spaces around each field, even if every row has them
    #[arg(long, conflicts_with = "trim")]
    pub no_trim: bool,
    /// How the file's text is encoded [default: UTF-16 if it looks so, else bytes]
    #[arg(long, value_enum)]
    pub encoding: Option<Encoding>,
    #[command(flatten)]
    pub forms: Forms,
}

impl Options {
    /// Whether the input is a bare list of keys.
    pub(super) fn is_key_list(&self) -> bool {
        self.keys_only && self.key.is_none()
    }
}

/// A kind of file.
#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Format {
    /// Columns separated by tabs
    Tsv,
    /// Columns separated by commas, semicolons or pipes
    Csv,
    /// One JSON object or array a line
    #[value(alias = "json", alias = "ndjson")]
    Jsonl,
}

/// A way of quoting fields.
#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Quoting {
    /// Every byte between two delimiters is data
    None,
    /// "..." as in CSV, with "" for a quote
    Double,
    /// $'...' as `farleaf scan` writes it
    Scan,
}

/// A way of storing text.
#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Encoding {
    /// UTF-8 or anything else, stored as it is
    #[value(alias = "utf-8", alias = "utf8")]
    Bytes,
    /// Little-endian UTF-16, stored as UTF-8
    #[value(name = "utf-16le")]
    Utf16Le,
    /// Big-endian UTF-16, stored as UTF-8
    #[value(name = "utf-16be")]
    Utf16Be,
}

const DELIMITER_NAMES: [(&str, u8); 5] =
    [("tab", b'\t'), ("comma", b','), ("semicolon", b';'), ("pipe", b'|'), ("space", b' ')];

fn parse_delimiter(text: &str) -> Result<u8, String> {
    let named = DELIMITER_NAMES.iter().find(|(name, _)| name.eq_ignore_ascii_case(text));
    match (named, text.as_bytes()) {
        (Some(&(_, byte)), _) => Ok(byte),
        (_, br"\t") => Ok(b'\t'),
        (_, &[byte]) if !b"\"\r\n".contains(&byte) => Ok(byte),
        _ => Err("give one ASCII character other than a quote or a line end, or a name".into()),
    }
}

/// `delimiter` as `--delimiter` takes it.
pub(super) fn delimiter_name(delimiter: u8) -> String {
    match DELIMITER_NAMES.iter().find(|(_, byte)| *byte == delimiter) {
        Some((name, _)) => (*name).into(),
        None => format!("'{}'", delimiter.escape_ascii()),
    }
}
