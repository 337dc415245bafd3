//! The backup format: entries in key order, with nothing of the tree's layout.
//!
//! ```text
//! header   magic 8 | version 4 | slot width 4                | checksum 8
//! chunk    length 4 | entries: key length 2, value length 4, key, value | checksum 8
//! end      length 4 = 0 | entry count 8                      | checksum 8
//! ```
//!
//! Numbers are little-endian. Each checksum is the XXH3-64 of its part, seeded with the checksum
//! before it, so a part that is lost, repeated or moved is noticed as well as one that is changed.

use std::io::{self, Read, Write};

use farleaf::{MAX_KEY_BYTES, MAX_VALUE_BYTES};
use xxhash_rust::xxh3::xxh3_64_with_seed;

/// How a dump begins. A transfer that takes it for text changes the first byte or the last two.
pub const MAGIC: [u8; 8] = *b"\x89FLEAF\r\n";
const VERSION: u32 = 1;

/// A chunk is closed by the entry that takes it to this length.
const CHUNK_BYTES: usize = 64 << 10;
const ENTRY_HEADER_BYTES: usize = 6;
const MAX_CHUNK_BYTES: usize = CHUNK_BYTES + ENTRY_HEADER_BYTES + MAX_KEY_BYTES + MAX_VALUE_BYTES;
const LENGTH_BYTES: usize = 4;

/// Writes a dump.
pub struct Writer<W> {
    out: W,
    /// The part being built.
    part: Vec<u8>,
    checksum: u64,
    entries: u64,
}

impl<W: Write> Writer<W> {
    /// Starts the dump of a tree whose slots are `slot_bytes` wide.
    pub fn new(out: W, slot_bytes: usize) -> io::Result<Self> {
        let part =
            [&MAGIC[..], &VERSION.to_le_bytes(), &(slot_bytes as u32).to_le_bytes()].concat();
        let mut writer = Self { out, part, checksum: 0, entries: 0 };
        writer.seal()?;
        Ok(writer)
    }

    /// Adds an entry from a tree, whose key must be above the last one.
    pub fn push(&mut self, key: &[u8], value: &[u8]) -> io::Result<()> {
        self.part.extend_from_slice(&(key.len() as u16).to_le_bytes());
        self.part.extend_from_slice(&(value.len() as u32).to_le_bytes());
        self.part.extend_from_slice(key);
        self.part.extend_from_slice(value);
        self.entries += 1;
        if self.part.len() >= LENGTH_BYTES + CHUNK_BYTES { self.close_chunk() } else { Ok(()) }
    }

    /// Ends the dump, and returns how many entries it has.
    pub fn finish(mut self) -> io::Result<u64> {
        if self.part.len() > LENGTH_BYTES {
            self.close_chunk()?;
        }
        self.part.extend_from_slice(&self.entries.to_le_bytes());
        self.seal()?;
        self.out.flush()?;
        Ok(self.entries)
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

/// Reads a dump. It gives out no entry before its chunk's checksum has passed.
pub struct Reader<R> {
    input: R,
    part: Vec<u8>,
    /// Where the part starts in the file, and where the next entry starts in the part.
    offset: u64,
    position: usize,
    checksum: u64,
    entries: u64,
    slot_bytes: usize,
}

impl<R: Read> Reader<R> {
    /// Reads the header.
    pub fn new(mut input: R) -> io::Result<Self> {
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
        let mut reader =
            Self { input, part, offset: 0, position: 0, checksum: 0, entries: 0, slot_bytes: 0 };
        let version = u32::from_le_bytes(reader.number()?);
        if version != VERSION {
            return Err(io::Error::other(format!(
                "it claims format version {version}, and this farleaf reads version {VERSION}; \
                 either it is damaged or a newer farleaf wrote it"
            )));
        }
        reader.slot_bytes = u32::from_le_bytes(reader.number()?) as usize;
        reader.verify()?;
        Ok(reader)
    }

    /// The slot width of the tree that was dumped.
    pub fn slot_bytes(&self) -> usize {
        self.slot_bytes
    }

    /// The next key and value, or `None` once the whole dump has proved sound.
    pub fn next(&mut self) -> io::Result<Option<(&[u8], &[u8])>> {
        if self.position == self.part.len() && !self.read_chunk()? {
            return Ok(None);
        }
        let rest = &self.part[self.position..];
        let entry = rest.split_first_chunk().and_then(|(&[a, b, c, d, e, f], body)| {
            let (key, body) = body.split_at_checked(u16::from_le_bytes([a, b]).into())?;
            Some((key, body.get(..u32::from_le_bytes([c, d, e, f]) as usize)?))
        });
        let (key, value) = entry.ok_or_else(|| self.damaged("an entry overruns its chunk"))?;
        self.position += ENTRY_HEADER_BYTES + key.len() + value.len();
        self.entries += 1;
        Ok(Some((key, value)))
    }

    /// Reads a chunk, or the end.
    fn read_chunk(&mut self) -> io::Result<bool> {
        self.offset += self.part.len() as u64 + 8;
        self.part.clear();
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
        if self.input.read(&mut [0])? > 0 {
            return Err(self.damaged("more bytes follow its end"));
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

    type Pair = (Vec<u8>, Vec<u8>);

    fn write(entries: &[Pair]) -> Vec<u8> {
        let mut file = Vec::new();
        let mut writer = Writer::new(&mut file, 48).unwrap();
        entries.iter().for_each(|(key, value)| writer.push(key, value).unwrap());
        assert_eq!(writer.finish().unwrap(), entries.len() as u64);
        file
    }

    fn read(file: &[u8]) -> io::Result<Vec<Pair>> {
        let mut reader = Reader::new(file)?;
        assert_eq!(reader.slot_bytes(), 48);
        let mut entries = Vec::new();
        while let Some((key, value)) = reader.next()? {
            entries.push((key.to_vec(), value.to_vec()));
        }
        Ok(entries)
    }

    #[test]
    fn entries_come_back_up_to_the_limits() {
        let entries = [
            (vec![], vec![]),
            (vec![1], vec![1; CHUNK_BYTES - 2 * ENTRY_HEADER_BYTES - 2]),
            (vec![2; MAX_KEY_BYTES], vec![2; MAX_VALUE_BYTES]),
            (vec![3], vec![]),
        ];
        for count in 0..=entries.len() {
            assert_eq!(read(&write(&entries[..count])).unwrap(), entries[..count]);
        }
    }

    #[test]
    fn every_cut_and_every_flipped_bit_is_refused() {
        let file = write(&[(b"a".into(), b"one".into()), (b"b".into(), b"two".into())]);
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

    #[test]
    fn a_lost_or_moved_chunk_is_refused() {
        let file = write(&[1, 2].map(|n| (vec![n], vec![n; CHUNK_BYTES])));
        let (header, rest) = file.split_at(24);
        let (chunks, end) = rest.split_at(rest.len() - 20);
        let (first, second) = chunks.split_at(chunks.len() / 2);
        assert_eq!(read(&[header, first, second, end].concat()).unwrap().len(), 2);
        assert!(read(&[header, second, first, end].concat()).is_err());
        assert!(read(&[header, first, end].concat()).is_err());
    }
}
