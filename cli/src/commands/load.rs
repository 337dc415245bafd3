//! `load`: puts a file's rows, a batch at a time.

use std::ops::Range;
use std::path::PathBuf;

use clap::Args;
use farleaf::Tree;

use crate::connection::{Connection, NewTree};
use crate::escape::show;
use crate::failure::{Failure, Outcome};
use crate::input::Input;
use crate::read::{self, Entry, Notes, Reader};
use crate::terminal::{self, counted};

/// A batch is sent when it has this many rows or bytes.
const BATCH_ROWS: usize = 4096;
const BATCH_BYTES: usize = 4 << 20;

/// The arguments of `load`.
#[derive(Args, Debug)]
pub struct Load {
    /// The file, or - for standard input
    file: PathBuf,
    #[command(flatten)]
    options: read::Options,
    #[command(flatten)]
    new_tree: NewTree,
}

impl Load {
    /// Loads the rows up to the end of the file, or up to the first bad one.
    pub fn run(self, connection: &Connection) -> Outcome {
        let input = Input::open(&self.file)?;
        let (name, progress) = (input.name.clone(), input.progress.clone());
        let blame = |problem| Failure::input(format!("{name}: {problem}"));
        let (mut entry, mut notes) = (Entry::default(), Notes::default());
        let tell = |notes: &Notes| {
            progress.finish_and_clear();
            notes.iter().for_each(|note| terminal::say(format!("note: {note}")));
        };
        // A file that is wrong from its first row creates no tree.
        let (mut next, mut reader) = Reader::open(input, &self.file, &self.options, &mut notes)
            .and_then(|mut reader| Ok((Ok(reader.next(&mut entry, &mut notes)?), reader)))
            .inspect_err(|_| tell(&notes))
            .map_err(|problem| blame(problem).and("0 rows were loaded"))?;
        let mut batch = Batch::new(connection.open_tree(self.new_tree)?);

        let mut sent = Ok(());
        while matches!(next, Ok(true)) && sent.is_ok() {
            if batch.push(&entry) {
                sent = batch.send();
                progress.set_message(counted(batch.loaded, "row", "rows"));
            }
            next = reader.next(&mut entry, &mut notes);
        }
        let sent = sent.and_then(|()| batch.send());
        tell(&notes);
        sent?;
        let rows = counted(batch.loaded, "row", "rows");
        let summary = format!("loaded {rows} into {}", show(&connection.tree));
        next.map_err(|problem| blame(problem).and(format!("{summary}, and stopped there")))?;
        terminal::say(summary);
        Ok(())
    }
}

/// Rows on their way to a tree.
struct Batch {
    tree: Tree,
    bytes: Vec<u8>,
    /// Each row's line, and where its key and value are among the bytes.
    rows: Vec<(u64, Range<usize>, Range<usize>)>,
    loaded: u64,
}

impl Batch {
    fn new(tree: Tree) -> Self {
        Self { tree, bytes: Vec::new(), rows: Vec::new(), loaded: 0 }
    }

    /// Adds a row, and says whether it is time to send.
    fn push(&mut self, entry: &Entry) -> bool {
        let mut keep = |field: &[u8]| {
            self.bytes.extend_from_slice(field);
            self.bytes.len() - field.len()..self.bytes.len()
        };
        self.rows.push((entry.line, keep(&entry.key), keep(&entry.value)));
        self.rows.len() >= BATCH_ROWS || self.bytes.len() >= BATCH_BYTES
    }

    fn send(&mut self) -> Outcome {
        let field = |range: &Range<usize>| &self.bytes[range.clone()];
        let entries: Vec<_> = self.rows.iter().map(|(_, k, v)| (field(k), field(v))).collect();
        if let Err(error) = self.tree.put_many(&entries) {
            let (written, cause) = match error {
                farleaf::Error::Partial { written, cause, .. } => (written, *cause),
                error => (0, error),
            };
            let line = self.rows.get(written).or(self.rows.last()).map_or(1, |row| row.0);
            return Err(Failure::from(cause).and(format!(
                "loaded the {} before line {line}, and perhaps some later ones; it is safe to \
                 load the file again",
                counted(self.loaded + written as u64, "row", "rows")
            )));
        }
        self.loaded += self.rows.len() as u64;
        self.rows.clear();
        self.bytes.clear();
        Ok(())
    }
}
