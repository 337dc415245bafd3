//! Keys from a file: lines of text, or the binary format of the SOSD benchmark.

use std::fs;
use std::io::Read;
use std::path::Path;

use farleaf::MAX_KEY_BYTES;
use farleaf_common::text;

use super::Keys;

/// The largest key file. Each process holds all of its keys in memory.
const MAX_FILE_BYTES: u64 = 16 << 30;

/// How a key file is laid out.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum KeyFormat {
    /// SOSD if the file's size fits the count at its start, and otherwise lines
    Auto,
    /// One key a line
    Lines,
    /// A 64-bit count, then that many 32-bit or 64-bit numbers, all little-endian
    Sosd,
}

/// Distinct keys, stored end to end in a fixed, shuffled order.
pub struct KeyList {
    bytes: Vec<u8>,
    /// Where each key starts, and where the last ends. Empty if all have `max_bytes`.
    starts: Vec<usize>,
    max_bytes: usize,
}

impl Keys {
    /// The distinct keys of the file at `path`. Their order there makes no difference.
    pub fn read(path: &Path, format: KeyFormat) -> Result<Self, String> {
        let cannot = |error| format!("cannot read {path:?}: {error}");
        let about = fs::metadata(path).map_err(cannot)?;
        if !about.is_file() {
            return Err(format!("{path:?} is not a regular file, which every process could read"));
        }
        if about.len() > MAX_FILE_BYTES {
            return Err(format!("{path:?} is over the limit of {} GiB", MAX_FILE_BYTES >> 30));
        }
        let list = KeyList::parse(&fs::read(path).map_err(cannot)?, format);
        list.map(Self::Listed).map_err(|why| format!("{path:?}: {why}"))
    }
}

impl KeyList {
    pub(super) fn len(&self) -> usize {
        self.starts.len().checked_sub(1).unwrap_or_else(|| self.bytes.len() / self.max_bytes)
    }

    pub(super) fn max_bytes(&self) -> usize {
        self.max_bytes
    }

    #[inline]
    pub(super) fn get(&self, index: usize) -> &[u8] {
        match self.starts.get(index..index + 2) {
            Some(&[start, end]) => &self.bytes[start..end],
            _ => &self.bytes[index * self.max_bytes..][..self.max_bytes],
        }
    }

    fn parse(file: &[u8], format: KeyFormat) -> Result<Self, String> {
        let list = match (format, sosd_width(file), text::not_text(file)) {
            (KeyFormat::Auto | KeyFormat::Sosd, Some(width), _) => {
                Self::of_numbers(&file[8..], width)
            }
            (KeyFormat::Auto | KeyFormat::Sosd, _, Some(what)) => {
                return Err(format!("it is {what}"));
            }
            (KeyFormat::Sosd, ..) => return Err(NOT_SOSD.into()),
            _ => {
                let mut text = Vec::new();
                text::decode(file, None)
                    .read_to_end(&mut text)
                    .map_err(|error| error.to_string())?;
                if format == KeyFormat::Auto && text.contains(&0) {
                    return Err(format!(
                        "it holds zero bytes, so it is not UTF-8 text or marked UTF-16, and \
                         {NOT_SOSD}; to take its lines as they are, pass --key-format lines"
                    ));
                }
                Self::of_lines(&text, format)?
            }
        };
        if list.bytes.is_empty() { Err("it holds no keys".into()) } else { Ok(list) }
    }

    /// Numbers become big-endian, so that they sort as numbers.
    fn of_numbers(numbers: &[u8], width: usize) -> Self {
        let value = |bytes: &[u8]| bytes.iter().rfold(0, |word, &b| word << 8 | u64::from(b));
        let numbers = shuffled(numbers.chunks_exact(width).map(value).collect());
        let mut bytes = Vec::with_capacity(numbers.len() * width);
        numbers.iter().for_each(|n| bytes.extend_from_slice(&n.to_be_bytes()[8 - width..]));
        Self { bytes, starts: Vec::new(), max_bytes: width }
    }

    fn of_lines(text: &[u8], format: KeyFormat) -> Result<Self, String> {
        let end = if text.contains(&b'\n') { b'\n' } else { b'\r' };
        let mut keys = Vec::new();
        for (line, number) in text.split(|&byte| byte == end).zip(1u64..) {
            // Files that were joined together have a byte-order mark at each seam.
            let mut key = line.strip_prefix("\u{feff}".as_bytes()).unwrap_or(line);
            while let [before @ .., b'\r'] = key {
                key = before;
            }
            if key.len() > MAX_KEY_BYTES {
                let bytes = key.len();
                return Err(format!(
                    "line {number} has {bytes} bytes; the limit is {MAX_KEY_BYTES}"
                ));
            }
            if format == KeyFormat::Auto
                && key.utf8_chunks().any(|it| it.valid().contains('\u{fffd}'))
            {
                return Err(format!(
                    "line {number} has U+FFFD, which stands for bytes that could not be decoded; to \
                     take it as it is, pass --key-format lines"
                ));
            }
            keys.extend((!key.trim_ascii().is_empty()).then_some(key));
        }
        let keys = shuffled(keys);
        let ends = keys.iter().scan(0, |end, key| {
            *end += key.len();
            Some(*end)
        });
        Ok(Self {
            bytes: keys.concat(),
            starts: std::iter::once(0).chain(ends).collect(),
            max_bytes: keys.iter().map(|key| key.len()).max().unwrap_or(0),
        })
    }
}

const NOT_SOSD: &str =
    "its size does not fit the count that starts an SOSD file (is it cut short?)";

fn sosd_width(file: &[u8]) -> Option<usize> {
    let (count, numbers) = file.split_first_chunk()?;
    let count = u128::from(u64::from_le_bytes(*count));
    [8, 4].into_iter().find(|&width| count * width as u128 == numbers.len() as u128)
}

fn shuffled<T: Ord>(mut keys: Vec<T>) -> Vec<T> {
    keys.sort_unstable();
    keys.dedup();
    fastrand::Rng::with_seed(0).shuffle(&mut keys);
    keys
}

#[cfg(test)]
mod tests {
    use super::*;

    fn sorted_keys(file: &[u8], format: KeyFormat) -> Result<Vec<Vec<u8>>, String> {
        let list = KeyList::parse(file, format)?;
        let mut keys: Vec<_> = (0..list.len()).map(|index| list.get(index).to_vec()).collect();
        keys.sort();
        Ok(keys)
    }

    #[test]
    fn text_gives_the_same_keys_however_it_was_saved() {
        let utf16 = |unit: fn(u16) -> [u8; 2]| -> Vec<u8> {
            "\u{feff}a b\r\né\r\nc\r\n".encode_utf16().flat_map(unit).collect()
        };
        let texts =
            ["a b\nc\né\n", "é\nc\na b", "\u{feff}a b\r\n\r\nc\r\r\né\r\nc\n \n", "a b\rc\ré"];
        let files = texts.map(Vec::from).into_iter();
        for file in files.chain([utf16(u16::to_le_bytes), utf16(u16::to_be_bytes)]) {
            let keys = sorted_keys(&file, KeyFormat::Auto);
            assert_eq!(keys, Ok(["a b", "c", "é"].map(Vec::from).into()), "{file:?}");
        }
    }

    #[test]
    fn sosd_numbers_of_either_width_sort_as_numbers() {
        let wide = [3, 256, 1, 256].map(u64::to_le_bytes).concat();
        let expected = [1u64, 256].map(|n| n.to_be_bytes().to_vec());
        assert_eq!(sorted_keys(&wide, KeyFormat::Auto), Ok(expected.into()));
        let narrow = [2, 0, 256, 1].map(u32::to_le_bytes).concat();
        let expected = [1u32, 256].map(|n| n.to_be_bytes().to_vec());
        assert_eq!(sorted_keys(&narrow, KeyFormat::Sosd), Ok(expected.into()));
    }

    #[test]
    fn a_file_that_cannot_be_keys_is_refused_with_the_cause() {
        let cut = [3, 256, 1].map(u64::to_le_bytes).concat();
        let long = [&b"short\n"[..], &[b'x'; 513]].concat();
        for (file, format, cause) in [
            (&b""[..], KeyFormat::Auto, "no keys"),
            (&[0; 8], KeyFormat::Auto, "no keys"),
            (&cut, KeyFormat::Auto, "cut short"),
            (b"some text\n", KeyFormat::Sosd, "SOSD"),
            (&long, KeyFormat::Auto, "line 2 has 513 bytes"),
            (b"\x28\xb5\x2f\xfd\x01", KeyFormat::Auto, "zstd"),
            (b"\xff\xfea\0b", KeyFormat::Auto, "line 1 has U+FFFD"),
        ] {
            let error = sorted_keys(file, format).unwrap_err();
            assert!(error.contains(cause), "{error}");
        }
        assert_eq!(sorted_keys(b"a\0b", KeyFormat::Lines), Ok(vec![b"a\0b".into()]));
    }
}
