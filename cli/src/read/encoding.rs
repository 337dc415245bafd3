//! Turns UTF-16 into UTF-8, and turns away files that are not text at all.

use std::io::{self, BufRead, BufReader, Cursor, Read};

use super::Problem;
use super::options::Encoding;
use crate::dump;

/// How much of the input decides its encoding.
const PROBE_BYTES: u64 = 512;

/// How files that are not text begin. Each has a byte that `scan` would have escaped.
const NOT_TEXT: [(&[u8], &str); 9] = [
    (&dump::MAGIC, "a Farleaf dump; use `farleaf restore`"),
    (b"\x1f\x8b", "compressed with gzip; pipe it through zcat to `farleaf load -`"),
    (b"\x28\xb5\x2f\xfd", "compressed with zstd; pipe it through zstdcat to `farleaf load -`"),
    (b"\xfd7zXZ\0", "compressed with xz; pipe it through xzcat to `farleaf load -`"),
    (b"PK\x03\x04", "a zip archive or a workbook; unpack it, or save the sheet as CSV"),
    (b"\xd0\xcf\x11\xe0", "an Excel workbook; save the sheet as CSV"),
    (b"PAR1\x15", "Parquet; export it as CSV"),
    (b"\xff\xfe\0\0", "UTF-32; convert it with `iconv -f UTF-32 -t UTF-8`"),
    (b"\0\0\xfe\xff", "UTF-32; convert it with `iconv -f UTF-32 -t UTF-8`"),
];

/// The text of `input`: UTF-8 if it was UTF-16, and otherwise its own bytes.
pub fn decode<'a>(
    mut input: impl Read + 'a,
    encoding: Option<Encoding>,
) -> Result<Box<dyn Read + 'a>, Problem> {
    let mut start = Vec::new();
    input.by_ref().take(PROBE_BYTES).read_to_end(&mut start)?;
    let encoding = encoding.map_or_else(|| detect(&start), Ok)?;
    let input = Cursor::new(start).chain(input);
    Ok(match encoding {
        Encoding::Bytes => Box::new(input),
        Encoding::Utf16Le => Box::new(Utf16::new(input, u16::from_le_bytes)),
        Encoding::Utf16Be => Box::new(Utf16::new(input, u16::from_be_bytes)),
    })
}

fn detect(start: &[u8]) -> Result<Encoding, Problem> {
    if let Some((_, what)) = NOT_TEXT.iter().find(|(magic, _)| start.starts_with(magic)) {
        return Err(Problem::new(format!("this is {what} (--encoding bytes reads it as it is)")));
    }
    // With no byte-order mark, UTF-16 shows in its delimiters and line ends: none lacks its NUL.
    let units = || start.as_chunks::<2>().0.iter();
    let is_mark = |byte: &u8| b"\t\n\r,;".contains(byte);
    let is_paired = |low: usize| {
        let marks = units().filter(|unit| is_mark(&unit[low]) && unit[1 - low] == 0).count();
        let narrow = units().filter(|unit| unit[low] != 0 && unit[1 - low] == 0).count();
        let line_feeds = start.iter().filter(|byte| **byte == b'\n').count();
        let paired_line_feeds = units().filter(|unit| (unit[low], unit[1 - low]) == (b'\n', 0));
        marks > 0
            && (narrow * 2 > units().len() || paired_line_feeds.count() * 2 > line_feeds.max(2))
    };
    Ok(match start {
        [0xff, 0xfe, ..] => Encoding::Utf16Le,
        [0xfe, 0xff, ..] => Encoding::Utf16Be,
        _ if is_paired(0) => Encoding::Utf16Le,
        _ if is_paired(1) => Encoding::Utf16Be,
        _ => Encoding::Bytes,
    })
}

/// Reads UTF-16 as UTF-8.
struct Utf16<R> {
    input: BufReader<R>,
    unit_from: fn([u8; 2]) -> u16,
    /// The rest of a character that did not fit the caller's buffer.
    pending: Cursor<Vec<u8>>,
    /// Held back until the text before it has been read, so that it is blamed on the right line.
    failure: Option<io::Error>,
}

impl<R: Read> Utf16<R> {
    fn new(input: R, unit_from: fn([u8; 2]) -> u16) -> Self {
        Self { input: BufReader::new(input), unit_from, pending: Cursor::default(), failure: None }
    }

    fn unit(&mut self) -> io::Result<u16> {
        let mut bytes = [0; 2];
        self.input.read_exact(&mut bytes).map_err(|error| match error.kind() {
            io::ErrorKind::UnexpectedEof => invalid("ends in the middle of a character"),
            _ => error,
        })?;
        Ok((self.unit_from)(bytes))
    }

    /// Decodes up to about `wanted` bytes onto `text`.
    fn decode(&mut self, wanted: usize, text: &mut Vec<u8>) -> io::Result<()> {
        while text.len() < wanted && !self.input.fill_buf()?.is_empty() {
            let first = self.unit()?;
            let second = if (0xd800..0xdc00).contains(&first) { Some(self.unit()?) } else { None };
            let Some(Ok(c)) = char::decode_utf16([first].into_iter().chain(second)).next() else {
                return Err(invalid("has half a surrogate pair"));
            };
            text.extend_from_slice(c.encode_utf8(&mut [0; 4]).as_bytes());
        }
        Ok(())
    }
}

impl<R: Read> Read for Utf16<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.pending.fill_buf()?.is_empty() && self.failure.is_none() {
            let mut text = Vec::new();
            self.failure = self.decode(buffer.len(), &mut text).err();
            self.pending = Cursor::new(text);
        }
        match self.pending.read(buffer)? {
            0 => self.failure.take().map_or(Ok(0), Err),
            count => Ok(count),
        }
    }
}

fn invalid(what: &str) -> io::Error {
    let text = format!("the UTF-16 text {what}; if it is not UTF-16, pass --encoding bytes");
    io::Error::new(io::ErrorKind::InvalidData, text)
}
