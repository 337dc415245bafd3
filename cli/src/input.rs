//! A file or standard input, read ahead on a thread so that a silent pipe cannot block Ctrl-C.

use std::fs::File;
use std::io::{self, BufRead, Cursor, IsTerminal, Read};
use std::path::Path;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::thread;
use std::time::Duration;

use indicatif::ProgressBar;

use crate::failure::{Failure, Outcome};
use crate::{interrupt, terminal};

const CHUNK_BYTES: usize = 128 << 10;
const CHUNKS_AHEAD: usize = 4;
const INTERRUPT_POLL: Duration = Duration::from_millis(50);

/// Whether `path` is `-`, which stands for standard input or output.
pub fn is_standard(path: &Path) -> bool {
    path.as_os_str() == "-"
}

/// An open input.
pub struct Input {
    /// What messages call it.
    pub name: String,
    /// Follows how much has been read.
    pub progress: ProgressBar,
    chunks: Receiver<io::Result<Vec<u8>>>,
    chunk: Cursor<Vec<u8>>,
}

impl Input {
    /// Opens `path`, or standard input for `-`.
    pub fn open(path: &Path) -> Outcome<Self> {
        let name =
            if is_standard(path) { "standard input".into() } else { path.display().to_string() };
        let failure = |error| Failure::input(format!("cannot read {name}: {error}"));
        let (mut source, progress): (Box<dyn Read + Send>, _) = if !is_standard(path) {
            let file = File::open(path).map_err(failure)?;
            let size = file.metadata().ok().filter(|data| data.is_file()).map(|data| data.len());
            (Box::new(file), terminal::progress(size))
        } else if io::stdin().is_terminal() {
            terminal::say("reading from the keyboard; Ctrl-D ends the input");
            (Box::new(io::stdin()), ProgressBar::hidden())
        } else {
            (Box::new(io::stdin()), terminal::progress(None))
        };
        let (sender, chunks) = mpsc::sync_channel(CHUNKS_AHEAD);
        let pump = move || {
            let mut buffer = vec![0; CHUNK_BYTES];
            loop {
                let chunk = match source.read(&mut buffer) {
                    Ok(0) => return,
                    Err(error) if error.kind() == io::ErrorKind::Interrupted => continue,
                    result => result.map(|count| buffer[..count].to_vec()),
                };
                let is_last = chunk.is_err();
                if sender.send(chunk).is_err() || is_last {
                    return;
                }
            }
        };
        thread::Builder::new().name("input".into()).spawn(pump).map_err(failure)?;
        Ok(Self { name, progress, chunks, chunk: Cursor::default() })
    }
}

impl Read for Input {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.chunk.fill_buf()?.is_empty() {
            let received = self.chunks.recv_timeout(INTERRUPT_POLL);
            // Ctrl-C also ends the pipe's writer, and that end must not pass for the end of the data.
            interrupt::check()?;
            match received {
                Ok(chunk) => self.chunk = Cursor::new(chunk?),
                Err(RecvTimeoutError::Timeout) => {}
                Err(RecvTimeoutError::Disconnected) => return Ok(0),
            }
        }
        let count = self.chunk.read(buffer)?;
        self.progress.inc(count as u64);
        Ok(count)
    }
}
