//! Prints entries so that they cannot drive a terminal, and so that `load` reads them back.

use std::io::{self, Write};
use std::path::Path;

use crate::escape;
use crate::form::Forms;
use crate::read::{self, Entry, LEADING_ROWS, Notes, Reader, SAMPLE_BYTES, needs_escaping};

const FLUSH_BYTES: usize = 64 << 10;

/// Scripts rely on this output, although `load` takes it for the header of an empty table.
const RELEASED_ROW: &[u8] = b"key\tvalue\n";

/// A key, and its value if that is printed.
type Row = (Vec<u8>, Option<Vec<u8>>);

/// Writes one entry a line. Keys and values come already spelled in their forms.
pub struct Printer<W> {
    out: W,
    is_json: bool,
    text: Vec<u8>,
    /// The first rows, until it is known whether `load` could take them for a title or a header.
    held: Option<Vec<Row>>,
    forms: Forms,
}

impl<W: Write> Printer<W> {
    /// Prints JSON Lines or TSV to `out`.
    pub fn new(out: W, is_json: bool, forms: Forms) -> Self {
        Self { out, is_json, text: Vec::new(), held: (!is_json).then(Vec::new), forms }
    }

    /// Prints a key, with its value if one is given.
    pub fn push(&mut self, key: &[u8], value: Option<&[u8]>) -> io::Result<()> {
        if self.is_json {
            json_line(key, value, &mut self.text);
        } else {
            tsv_line(key, value, false, &mut self.text);
        }
        if let Some(held) = &mut self.held {
            held.push((key.to_vec(), value.map(<[u8]>::to_vec)));
            if held.len() < LEADING_ROWS && self.text.len() < SAMPLE_BYTES {
                return Ok(());
            }
        }
        if self.held.is_some() || self.text.len() >= FLUSH_BYTES { self.flush() } else { Ok(()) }
    }

    /// Writes all that is waiting.
    pub fn flush(&mut self) -> io::Result<()> {
        let held = self.held.take();
        // Rows of which the first has an escape are all data, whatever they look like.
        let needs_mark = |held: &Vec<Row>| self.text != RELEASED_ROW && !self.loads_back(held);
        if let Some(held) = held.filter(needs_mark) {
            self.text.clear();
            for (at, (key, value)) in held.iter().enumerate() {
                tsv_line(key, value.as_deref(), at == 0, &mut self.text);
            }
        }
        let result = self.out.write_all(&self.text).and_then(|()| self.out.flush());
        self.text.clear();
        result
    }

    /// Whether `load` finds every one of `held` in the text.
    fn loads_back(&self, held: &[Row]) -> bool {
        let keys_only = held.first().is_some_and(|(_, value)| value.is_none());
        let options = read::Options { forms: self.forms, keys_only, ..Default::default() };
        let notes = &mut Notes::default();
        Reader::open(&self.text[..], Path::new("-"), &options, notes).is_ok_and(|mut reader| {
            let mut entry = Entry::default();
            held.iter().all(|(key, _)| {
                reader.next(&mut entry, notes).is_ok_and(|found| found)
                    && self.forms.parse_key(key).is_ok_and(|key| *key == *entry.key)
            })
        })
    }
}

fn tsv_line(key: &[u8], value: Option<&[u8]>, marks_data: bool, out: &mut Vec<u8>) {
    let field = |bytes: &[u8], is_forced: bool, out: &mut Vec<u8>| {
        if is_forced || needs_escaping(bytes) {
            escape::quote(bytes, out);
        } else {
            out.extend_from_slice(bytes);
        }
    };
    let is_blank = |bytes: &[u8]| bytes.iter().all(|byte| *byte == b' ');
    field(key, marks_data || is_blank(key) && value.is_none_or(is_blank), out);
    if let Some(value) = value {
        out.push(b'\t');
        field(value, false, out);
    }
    out.push(b'\n');
}

fn json_line(key: &[u8], value: Option<&[u8]>, out: &mut Vec<u8>) {
    out.push(b'{');
    json_member("key", key, out);
    if let Some(value) = value {
        out.push(b',');
        json_member("value", value, out);
    }
    out.extend_from_slice(b"}\n");
}

/// Numbers are strings too, since many JSON readers round those above 2^53.
fn json_member(name: &str, bytes: &[u8], out: &mut Vec<u8>) {
    out.push(b'"');
    out.extend_from_slice(name.as_bytes());
    if let Ok(text) = str::from_utf8(bytes) {
        out.extend_from_slice(b"\":");
        escape::defuse_json(&serde_json::Value::from(text).to_string(), out);
    } else {
        out.extend_from_slice(b"_hex\":\"");
        out.extend(hex::encode(bytes).bytes());
        out.push(b'"');
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use super::*;

    type Pair = (Vec<u8>, Vec<u8>);

    fn printed(entries: &[Pair], is_json: bool, keys_only: bool) -> Vec<u8> {
        let mut printer = Printer::new(Vec::new(), is_json, Forms::default());
        for (key, value) in entries {
            printer.push(key, (!keys_only).then_some(value)).unwrap();
        }
        printer.flush().unwrap();
        printer.out
    }

    fn tsv(entries: &[(&str, &str)]) -> String {
        let entries: Vec<Pair> = entries.iter().map(|&(k, v)| (k.into(), v.into())).collect();
        String::from_utf8(printed(&entries, false, false)).unwrap()
    }

    #[test]
    fn ordinary_entries_are_printed_as_they_are() {
        assert_eq!(tsv(&[("key", "value")]), "key\tvalue\n");
        assert_eq!(tsv(&[("", "v"), (r"a\x2d", "")]), "\tv\na\\x2d\t\n");
        assert_eq!(tsv(&[("a", "x"), ("b", "1"), ("c", "2")]), "a\tx\nb\t1\nc\t2\n");
        assert_eq!(tsv(&[("\"Al\" Y", "5\" disk")]), "\"Al\" Y\t5\" disk\n");
    }

    #[test]
    fn rows_that_load_would_pass_over_are_marked() {
        assert_eq!(tsv(&[("key", "value"), ("pear", "1")]), "$'key'\tvalue\npear\t1\n");
        assert_eq!(tsv(&[("name", "size")]), "$'name'\tsize\n");
        assert_eq!(tsv(&[("", "0"), ("fig", "7")]), "$''\t0\nfig\t7\n");
        assert_eq!(tsv(&[("[1,", "2]")]), "$'[1,'\t2]\n");
        assert_eq!(tsv(&[("", "")]), "$''\t\n");
        assert_eq!(tsv(&[("a", "\"b\"")]), "a\t$'\"b\"'\n");
    }

    #[test]
    fn load_reads_back_whatever_is_printed() {
        let pieces: [&[u8]; 32] = [
            b"",
            b"",
            b" ",
            b"\t",
            b"\n",
            b"\r",
            b"\"",
            b"\"",
            b"'",
            b"$'",
            b"\\",
            b"\\t",
            b",",
            b";",
            b"key",
            b"value",
            b"name",
            b"id",
            b"pear",
            b"Total",
            b"1",
            b"22",
            b"{\"a\":1}",
            b"[",
            b"]",
            b"sep=",
            b"#",
            b"\0",
            b"\xff\xfe",
            b"\xef\xbb\xbf",
            b"\x1f\x8b",
            b"\x1b[2J",
        ];
        for seed in 0..3000 {
            let mut rng = fastrand::Rng::with_seed(seed);
            // A few pieces at a time make headers, titles and columns of numbers common.
            let few = rng.choose_multiple(pieces, 2 + seed as usize % 12);
            let (count, keys_only) = (rng.usize(..45), seed % 5 == 0);
            let mut field = || -> Vec<u8> {
                (0..rng.usize(1..=1 + seed as usize % 3))
                    .flat_map(|_| few[rng.usize(..few.len())])
                    .copied()
                    .collect()
            };
            let tree: BTreeMap<_, _> = (0..count)
                .map(|_| (field(), if keys_only { Vec::new() } else { field() }))
                .collect();
            let mut entries: Vec<Pair> = tree.into_iter().collect();
            if seed % 2 == 0 {
                entries.reverse();
            }
            for is_json in [false, true] {
                let text = printed(&entries, is_json, keys_only);
                let shown = String::from_utf8(text.clone()).unwrap();
                assert!(!shown.replace(['\t', '\n'], "").chars().any(escape::is_hazard));
                let format = (is_json && keys_only).then_some(read::Format::Jsonl);
                let options = read::Options { keys_only, format, ..Default::default() };
                let loaded = read::all(&text, "-", &options).map(|(entries, _)| entries);
                let entries = if text == RELEASED_ROW { &Vec::new() } else { &entries };
                assert_eq!(loaded.as_ref(), Ok(entries), "seed {seed}:\n{shown}");
            }
        }
    }
}
