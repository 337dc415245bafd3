//! The flags that say how to read a file.

use std::path::Path;

use clap::{Args, ValueEnum};
use farleaf_common::text::Encoding;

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
    /// Load rows that have only spaces and delimiters
    #[arg(long)]
    pub keep_blank: bool,
    /// Which quotes and escapes are not part of the data [default: worked out from the contents]
    #[arg(long, value_enum)]
    pub quoting: Option<Quoting>,
    /// What to do with a row whose value is null [default: text in JSON, and otherwise empty]
    #[arg(long, value_enum, value_name = "ACTION")]
    pub on_null: Option<OnNull>,
    /// Take a field that is this text for a null, such as NULL or NA
    #[arg(long, value_name = "TEXT")]
    pub null_text: Option<String>,
    /// Drop the spaces around each field
    #[arg(long)]
    pub trim: bool,
    /// Keep the spaces around each field, even if every row has them
    #[arg(long, conflicts_with = "trim")]
    pub no_trim: bool,
    /// How the file's text is encoded, such as windows-1252 or utf-16le, to be stored as UTF-8
    /// [default: as a byte-order mark says, or else bytes, which are stored as they are]
    #[arg(long, value_name = "NAME")]
    pub encoding: Option<Encoding>,
    #[command(flatten)]
    pub forms: Forms,
}

impl Options {
    /// Whether the input is a bare list of keys.
    pub(super) fn is_key_list(&self) -> bool {
        self.keys_only && self.key.is_none()
    }

    /// Whether `field` is what the user calls a null.
    pub(super) fn is_null(&self, field: &[u8]) -> bool {
        self.null_text.as_ref().is_some_and(|null| null.as_bytes() == field)
    }

    /// The quoting, if it is that of a database's export.
    pub(super) fn export(&self) -> Option<Quoting> {
        self.quoting.filter(|quoting| quoting.is_export())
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

impl Format {
    /// What the extension of `path` suggests.
    pub(super) fn of(path: &Path) -> Option<Self> {
        match path.extension()?.to_ascii_lowercase().to_str()? {
            "tsv" | "tab" => Some(Self::Tsv),
            "csv" => Some(Self::Csv),
            "jsonl" | "ndjson" | "json" => Some(Self::Jsonl),
            _ => None,
        }
    }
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
    /// Backslashes, as in PostgreSQL's COPY and pg_dump, with \N for a null
    #[value(alias = "postgresql")]
    Postgres,
    /// Backslashes, as in MySQL's and MariaDB's INTO OUTFILE and --batch, with \N for a null
    #[value(alias = "mariadb")]
    Mysql,
    /// The same, with ENCLOSED BY '"'
    #[value(alias = "mariadb-csv")]
    MysqlCsv,
}

impl Quoting {
    pub(super) fn is_export(self) -> bool {
        matches!(self, Self::Postgres | Self::Mysql | Self::MysqlCsv)
    }
}

/// What becomes of a row whose value is null.
#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum OnNull {
    /// Store an empty value
    Empty,
    /// Store the null as the file spells it
    Text,
    /// Leave the row out, as also one whose key is null
    Skip,
    /// Stop at it
    Stop,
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
