//! The backup format: entries in key order, with nothing of the tree's layout.
//!
//! ```text
//! header   magic 8 | version 4 | slot width 4, or in version 2 tree count 4 | checksum 8
//! tree     slot width 4 | name length 1 | name                              | checksum 8
//! chunk    length 4 | entries                                               | checksum 8
//! end      length 4 = 0 | entry count 8                                     | checksum 8
//!
//! entry    key length 2 | value length 4 | in version 2, expiry 8 | key | value
//! ```
//!
//! Version 1 is a header, chunks and an end. Version 2 is a header, and then for each tree a tree
//! part, chunks and an end.
//!
//! Numbers are little-endian. Each checksum is the XXH3-64 of its part, seeded with the checksum
//! before it, so a part that is lost, repeated or moved is noticed as well as one that is changed.

use std::io::{self, Read, Write};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use clap::ValueEnum;
use farleaf::{MAX_KEY_BYTES, MAX_VALUE_BYTES};
use xxhash_rust::xxh3::xxh3_64_with_seed;

/// How a dump begins. A transfer that takes it for text changes the first byte or the last two.
pub const MAGIC: [u8; 8] = *b"\x89FLEAF\r\n";

/// A version of the format.
#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Version {
    /// Every release restores it, and it has no expiry times
    #[value(name = "1")]
    One = 1,
    /// It keeps expiry times
    #[value(name = "2")]
    Two = 2,
}

/// A key, its value, and when it expires.
pub type Entry<'a> = (&'a [u8], &'a [u8], Option<SystemTime>);

/// A chunk is closed by the entry that takes it to this length.
const CHUNK_BYTES: usize = 64 << 10;
const ENTRY_HEADER_BYTES: usize = 6;
const EXPIRY_BYTES: usize = 8;
const MAX_CHUNK_BYTES: usize =
    CHUNK_BYTES + ENTRY_HEADER_BYTES + EXPIRY_BYTES + MAX_KEY_BYTES + MAX_VALUE_BYTES;
const LENGTH_BYTES: usize = 4;

/// Writes a dump.
pub struct Writer<W> {
    out: W,
    version: Version,
    /// The part being built.
    part: Vec<u8>,
    checksum: u64,
    entries: u64,
}

impl<W: Write> Writer<W> {
    /// Starts the dump of the tree `name`, whose slots are `slot_bytes` wide.
    pub fn new(out: W, version: Version, name: &str, slot_bytes: usize) -> io::Result<Self> {
        if version == Version::One {
            return Self::with_header(out, version, slot_bytes);
        }
        let mut writer = Self::of_trees(out, 1)?;
        writer.begin_tree(name, slot_bytes).map(|()| writer)
    }

    /// Starts a dump of so many `trees`, each of which must be begun and ended.
    pub fn of_trees(out: W, trees: usize) -> io::Result<Self> {
        Self::with_header(out, Version::Two, trees)
    }

    fn with_header(out: W, version: Version, number: usize) -> io::Result<Self> {
        let number = u32::try_from(number).map_err(io::Error::other)?;
        let part = [&MAGIC[..], &(version as u32).to_le_bytes(), &number.to_le_bytes()].concat();
        let mut writer = Self { out, version, part, checksum: 0, entries: 0 };
        writer.seal().and_then(|()| writer.out.flush()).map(|()| writer)
    }

    /// Starts on the next tree.
    pub fn begin_tree(&mut self, name: &str, slot_bytes: usize) -> io::Result<()> {
        let length = u8::try_from(name.len()).map_err(io::Error::other)?;
        self.part = [&(slot_bytes as u32).to_le_bytes()[..], &[length], name.as_bytes()].concat();
        self.seal()
    }

    /// Adds an entry from a tree, whose key must be above the last one. Version 1 leaves out its
    /// expiry time.
    pub fn push(&mut self, (key, value, expiry): Entry<'_>) -> io::Result<()> {
        self.part.extend_from_slice(&(key.len() as u16).to_le_bytes());
        self.part.extend_from_slice(&(value.len() as u32).to_le_bytes());
        if self.version == Version::Two {
            self.part.extend_from_slice(&expiry.map_or(0, to_millis).to_le_bytes());
        }
        self.part.extend_from_slice(key);
        self.part.extend_from_slice(value);
        self.entries += 1;
        if self.part.len() >= LENGTH_BYTES + CHUNK_BYTES { self.close_chunk() } else { Ok(()) }
    }

    /// Ends a tree, and returns how many entries it has.
    pub fn finish(&mut self) -> io::Result<u64> {
        if self.part.len() > LENGTH_BYTES {
            self.close_chunk()?;
        }
        self.part.extend_from_slice(&self.entries.to_le_bytes());
        self.seal()?;
        self.out.flush()?;
        Ok(std::mem::take(&mut self.entries))
    }

    fn close_chunk(&mut self) -> io::Result<()> {
        let length = (self.part.len() - LENGTH_BYTES) as u32;
        self.part[..LENGTH_BYTES].copy_from_slice(&length.to_le_bytes());
        self.seal()
    }

    /// Writes the part with its checksum, and begins the next with a length of zero.
    fn seal(&mut self) -> io::Result<()> {
        self.checksum = xxh3_64_with_seed(&self.part, self.checksum);
        self.part.extend_from_slice(&self.checksum.to_le_bytes());
        self.out.write_all(&self.part)?;
        self.part.clear();
        self.part.resize(LENGTH_BYTES, 0);
        Ok(())
    }
}

/// A time as it is stored. That is never 0, which stands for no expiry.
fn to_millis(time: SystemTime) -> u64 {
    let since = time.duration_since(UNIX_EPOCH).unwrap_or_default();
    u64::try_from(since.as_nanos().div_ceil(1_000_000)).unwrap_or(u64::MAX).max(1)
}

/// Splits the first entry off `bytes`.
fn split_entry(version: Version, bytes: &[u8]) -> Option<(Entry<'_>, &[u8])> {
    let (&[a, b, c, d, e, f], mut rest) = bytes.split_first_chunk()?;
    let mut expiry = None;
    if version == Version::Two {
        let millis;
        (millis, rest) = rest.split_first_chunk()?;
        if let millis @ 1.. = u64::from_le_bytes(*millis) {
            expiry = Some(UNIX_EPOCH.checked_add(Duration::from_millis(millis))?);
        }
    }
    let (key, rest) = rest.split_at_checked(u16::from_le_bytes([a, b]).into())?;
    let (value, rest) = rest.split_at_checked(u32::from_le_bytes([c, d, e, f]) as usize)?;
    Some(((key, value, expiry), rest))
}

/// Reads a dump. It gives out no entry before its chunk's checksum has passed.
pub struct Reader<R> {
    input: R,
    version: Version,
    part: Vec<u8>,
    /// Where the part starts in the file, and where the next entry starts in the part.
    offset: u64,
    position: usize,
    checksum: u64,
    entries: u64,
    slot_bytes: usize,
    trees_left: u32,
}

impl<R: Read> Reader<R> {
    /// Starts on a dump of one tree.
    pub fn new(input: R) -> io::Result<Self> {
        let mut reader = Self::with_header(input)?;
        match (reader.version, reader.trees_left) {
            (Version::One, _) => Ok(reader),
            (Version::Two, 1) => reader.next_tree().map(|_| reader),
            (Version::Two, trees) => {
                Err(io::Error::other(format!("it holds {trees} trees; restore it with --all")))
            }
        }
    }

    /// Starts on a dump of any number of named trees.
    pub fn of_trees(input: R) -> io::Result<Self> {
        let reader = Self::with_header(input)?;
        if reader.version == Version::One {
            return Err(io::Error::other("it holds one tree with no name; restore it with --tree"));
        }
        Ok(reader)
    }

    fn with_header(mut input: R) -> io::Result<Self> {
        let mut part = Vec::new();
        input.by_ref().take(MAGIC.len() as u64).read_to_end(&mut part)?;
        if part.is_empty() {
            return Err(io::Error::other("it is empty"));
        }
        if !MAGIC.starts_with(&part) {
            return Err(io::Error::other(
                "it is not a Farleaf dump; decompress it if it is compressed, and use `farleaf \
                 load` for TSV, CSV or JSON Lines",
            ));
        }
        let mut reader = Self {
            input,
            version: Version::One,
            part,
            offset: 0,
            position: 0,
            checksum: 0,
            entries: 0,
            slot_bytes: 0,
            trees_left: 0,
        };
        reader.version = match u32::from_le_bytes(reader.number()?) {
            1 => Version::One,
            2 => Version::Two,
            version => {
                return Err(io::Error::other(format!(
                    "it claims format version {version}, and this farleaf reads versions 1 and 2; \
                     either it is damaged or a newer farleaf wrote it"
                )));
            }
        };
        let number = u32::from_le_bytes(reader.number()?);
        reader.verify()?;
        match reader.version {
            Version::One => reader.slot_bytes = number as usize,
            Version::Two => reader.trees_left = number,
        }
        Ok(reader)
    }

    /// Starts on the next tree and gives its name, once the one before has been read to its end.
    pub fn next_tree(&mut self) -> io::Result<Option<String>> {
        let Some(left) = self.trees_left.checked_sub(1) else {
            return self.expect_end().map(|()| None);
        };
        self.begin_part();
        let (width, [name_bytes]) = (u32::from_le_bytes(self.number()?), self.number()?);
        self.extend(name_bytes.into())?;
        self.verify()?;
        (self.trees_left, self.slot_bytes, self.entries) = (left, width as usize, 0);
        let name = String::from_utf8(self.part[self.part.len() - usize::from(name_bytes)..].into());
        name.map(Some).map_err(|_| self.damaged("a tree's name is not text"))
    }

    fn expect_end(&mut self) -> io::Result<()> {
        if self.input.read(&mut [0])? > 0 {
            return Err(self.damaged("more bytes follow its end"));
        }
        Ok(())
    }

    /// The slot width of the tree that was dumped.
    pub fn slot_bytes(&self) -> usize {
        self.slot_bytes
    }

    /// The next entry, or `None` once the whole tree has proved sound.
    pub fn next(&mut self) -> io::Result<Option<Entry<'_>>> {
        if self.position == self.part.len() && !self.read_chunk()? {
            return Ok(None);
        }
        let split = split_entry(self.version, &self.part[self.position..]);
        let (entry, rest) = split.ok_or_else(|| self.damaged("an entry overruns its chunk"))?;
        self.position = self.part.len() - rest.len();
        self.entries += 1;
        Ok(Some(entry))
    }

    fn begin_part(&mut self) {
        self.offset += self.part.len() as u64 + 8;
        self.part.clear();
    }

    /// Reads a chunk, or the end.
    fn read_chunk(&mut self) -> io::Result<bool> {
        self.begin_part();
        let length = u32::from_le_bytes(self.number()?) as usize;
        if length > MAX_CHUNK_BYTES {
            return Err(self.damaged("a chunk's length is past the limit"));
        }
        if length > 0 {
            self.extend(length)?;
            self.verify()?;
            self.position = LENGTH_BYTES;
            return Ok(true);
        }
        let entries = u64::from_le_bytes(self.number()?);
        self.verify()?;
        if entries != self.entries {
            return Err(self.damaged("the count of entries is wrong"));
        }
        if self.trees_left == 0 {
            self.expect_end()?;
        }
        Ok(false)
    }

    fn extend(&mut self, length: usize) -> io::Result<()> {
        if self.input.by_ref().take(length as u64).read_to_end(&mut self.part)? < length {
            let size = self.offset + self.part.len() as u64;
            return Err(io::Error::other(format!("it is cut off after {size} bytes")));
        }
        Ok(())
    }

    fn number<const N: usize>(&mut self) -> io::Result<[u8; N]> {
        self.extend(N)?;
        Ok(std::array::from_fn(|at| self.part[self.part.len() - N + at]))
    }

    /// Reads the checksum that ends the part, and leaves the part without it.
    fn verify(&mut self) -> io::Result<()> {
        self.position = self.part.len();
        self.checksum = xxh3_64_with_seed(&self.part, self.checksum);
        if u64::from_le_bytes(self.number()?) != self.checksum {
            return Err(self.damaged("a checksum does not match"));
        }
        self.part.truncate(self.position);
        Ok(())
    }

    fn damaged(&self, what: &str) -> io::Error {
        io::Error::other(format!("it is damaged in the part at byte {}: {what}", self.offset))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    type Owned = (Vec<u8>, Vec<u8>, Option<SystemTime>);

    /// Each version, with an expiry time if it can keep one.
    fn versions() -> [(Version, Option<SystemTime>); 2] {
        [(Version::One, None), (Version::Two, Some(UNIX_EPOCH + Duration::from_millis(258)))]
    }

    fn write(version: Version, entries: &[Owned]) -> Vec<u8> {
        let mut file = Vec::new();
        let mut writer = Writer::new(&mut file, version, "t", 48).unwrap();
        entries.iter().for_each(|(key, value, expiry)| writer.push((key, value, *expiry)).unwrap());
        assert_eq!(writer.finish().unwrap(), entries.len() as u64);
        file
    }

    fn read(file: &[u8]) -> io::Result<Vec<Owned>> {
        let mut reader = Reader::new(file)?;
        assert_eq!(reader.slot_bytes(), 48);
        let mut entries = Vec::new();
        while let Some((key, value, expiry)) = reader.next()? {
            entries.push((key.to_vec(), value.to_vec(), expiry));
        }
        Ok(entries)
    }

    /// A file of these parts, each with its checksum.
    fn sealed(parts: &[&[u8]]) -> Vec<u8> {
        let mut checksum = 0;
        let seal = |part: &&[u8]| {
            checksum = xxh3_64_with_seed(part, checksum);
            [part, &checksum.to_le_bytes()[..]].concat()
        };
        parts.iter().flat_map(seal).collect()
    }

    #[test]
    fn entries_come_back_up_to_the_limits() {
        for (version, expiry) in versions() {
            let header_bytes = ENTRY_HEADER_BYTES + expiry.map_or(0, |_| EXPIRY_BYTES);
            let entries = [
                (vec![], vec![], expiry),
                (vec![1], vec![1; CHUNK_BYTES - 2 * header_bytes - 2], None),
                (vec![2; MAX_KEY_BYTES], vec![2; MAX_VALUE_BYTES], expiry),
                (vec![3], vec![], None),
            ];
            for count in 0..=entries.len() {
                assert_eq!(read(&write(version, &entries[..count])).unwrap(), entries[..count]);
            }
        }
    }

    #[test]
    fn version_2_has_fixed_bytes_and_several_trees_are_refused_by_name() {
        let [_, (version, expiry)] = versions();
        let parts: [&[u8]; 4] = [
            b"\x89FLEAF\r\n\x02\0\0\0\x01\0\0\0",
            b"\x30\0\0\0\x01t",
            b"\x10\0\0\0\x01\0\x01\0\0\0\x02\x01\0\0\0\0\0\0kv",
            b"\0\0\0\0\x01\0\0\0\0\0\0\0",
        ];
        assert_eq!(write(version, &[(b"k".into(), b"v".into(), expiry)]), sealed(&parts));
        let several = read(&sealed(&[b"\x89FLEAF\r\n\x02\0\0\0\x03\0\0\0"]));
        assert!(several.unwrap_err().to_string().contains("it holds 3 trees"));
    }

    #[test]
    fn every_cut_and_every_flipped_bit_is_refused() {
        for (version, expiry) in versions() {
            let entries =
                [(b"a".into(), b"one".into(), expiry), (b"b".into(), b"two".into(), None)];
            let file = write(version, &entries);
            for at in 0..file.len() {
                let why = read(&file[..at]).unwrap_err().to_string();
                assert!(at == 0 || why == format!("it is cut off after {at} bytes"), "{why}");
                for bit in 0..8 {
                    let mut damaged = file.clone();
                    damaged[at] ^= 1 << bit;
                    assert!(read(&damaged).is_err(), "byte {at}, bit {bit}");
                }
            }
            assert!(read(&[&file[..], b"\n"].concat()).is_err());
        }
    }

    #[test]
    fn a_lost_or_moved_chunk_is_refused() {
        for (version, expiry) in versions() {
            let file = write(version, &[1, 2].map(|n| (vec![n], vec![n; CHUNK_BYTES], expiry)));
            let (header, rest) = file.split_at(write(version, &[]).len() - 20);
            let (chunks, end) = rest.split_at(rest.len() - 20);
            let (first, second) = chunks.split_at(chunks.len() / 2);
            assert_eq!(read(&[header, first, second, end].concat()).unwrap().len(), 2);
            assert!(read(&[header, second, first, end].concat()).is_err());
            assert!(read(&[header, first, end].concat()).is_err());
        }
    }
}
