//! Turns the bytes of a user's file into text.

use std::io::Read;
use std::str::FromStr;

use encoding_rs_io::DecodeReaderBytesBuilder;

/// How a user says that a file's text is stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Encoding {
    /// As it is to be used, whatever it starts with. UTF-8 needs no more than that.
    Bytes,
    /// In this one, unless a byte-order mark says otherwise.
    Named(&'static encoding_rs::Encoding),
}

impl FromStr for Encoding {
    type Err = &'static str;

    fn from_str(name: &str) -> Result<Self, Self::Err> {
        match encoding_rs::Encoding::for_label_no_replacement(name.as_bytes()) {
            Some(named) if named != encoding_rs::UTF_8 => Ok(Self::Named(named)),
            None if name != "bytes" => {
                Err("give bytes, or a name such as utf-16le, windows-1252 or shift_jis")
            }
            _ => Ok(Self::Bytes),
        }
    }
}

/// `input` as UTF-8 if `encoding` or a byte-order mark says how, and otherwise as it is. What cannot
/// be decoded becomes U+FFFD.
pub fn decode<R: Read>(input: R, encoding: Option<Encoding>) -> impl Read + use<R> {
    let named = if let Some(Encoding::Named(named)) = encoding { Some(named) } else { None };
    let heeds_mark = encoding != Some(Encoding::Bytes);
    DecodeReaderBytesBuilder::new()
        .encoding(named)
        .utf8_passthru(named.is_none())
        .bom_sniffing(heeds_mark)
        .bom_override(heeds_mark)
        .strip_bom(heeds_mark)
        .build(input)
}

/// What a file that begins with `start` is, and what to do about it, if it is known not to be text.
pub fn not_text(start: &[u8]) -> Option<&'static str> {
    const KINDS: [(&[u8], &str); 9] = [
        (b"\x1f\x8b", "compressed with gzip; unpack it with zcat"),
        (b"\x28\xb5\x2f\xfd", "compressed with zstd; unpack it with zstdcat"),
        (b"\xfd7zXZ\0", "compressed with xz; unpack it with xzcat"),
        (b"PK\x03\x04", "a zip archive or a workbook; unpack it, or save the sheet as CSV"),
        (b"\xd0\xcf\x11\xe0", "an Excel workbook; save the sheet as CSV"),
        (b"PAR1\x15", "Parquet; export it as CSV"),
        (b"SQLite format 3\0", "an SQLite database; export it with `sqlite3 -csv`"),
        (b"PGCOPY\n\xff", "PostgreSQL's binary COPY; export it as text or CSV"),
        (b"PGDMP\x01", "an archive from pg_dump; export the table with COPY"),
    ];
    KINDS.iter().find(|(magic, _)| start.starts_with(magic)).map(|(_, what)| *what)
}
