//! Splits input into numbered lines of bounded length, and can look ahead.

use std::io::{self, BufRead, BufReader, Cursor, Read};

use super::Problem;

/// The longest row: room for the largest value with every byte escaped in JSON.
pub const MAX_ROW_BYTES: usize = 8 << 20;

/// How much of the input is examined to work out its format.
pub const SAMPLE_BYTES: usize = 256 << 10;

const FENCE: &[u8] = b"```";
const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();

/// The lines of one input.
pub struct Lines<'a> {
    /// Bytes that were looked at but not yet handed out.
    ahead: Cursor<Vec<u8>>,
    rest: BufReader<Box<dyn Read + 'a>>,
    /// What stopped a look ahead. It is reported when reading gets that far.
    failure: Option<io::Error>,
    /// A line feed, or a carriage return in a file that has no line feeds.
    terminator: u8,
    number: u64,
    /// Whether the input opened with a Markdown code fence, so that a closing one reads as blank.
    is_fenced: bool,
}

/// The lines that come next, to try things out on.
pub struct Sample {
    text: Vec<u8>,
    terminator: u8,
    number: u64,
    is_fenced: bool,
    /// Whether the input ends where the sample does.
    pub is_whole: bool,
}

impl Sample {
    /// Reads the sample from its start, with the input's own line numbers.
    pub fn lines(&self) -> Lines<'_> {
        let lines = Lines::new(Box::new(&self.text[..]), self.terminator, self.number);
        Lines { is_fenced: self.is_fenced, ..lines }
    }

    /// Its first bytes.
    pub fn start(&self) -> &[u8] {
        &self.text[..self.text.len().min(512)]
    }

    /// Whether most of its lines end in a carriage return and a line feed.
    pub fn is_crlf(&self) -> bool {
        let line_feeds = self.text.iter().filter(|byte| **byte == b'\n').count();
        self.text.windows(2).filter(|pair| pair == b"\r\n").count() * 2 > line_feeds
    }

    /// The lines that are not blank, without their ends.
    pub fn texts(&self) -> impl Iterator<Item = &[u8]> {
        let lines = self.text.split(|byte| *byte == self.terminator);
        let lines = lines.map(|line| without_mark(line.strip_suffix(b"\r").unwrap_or(line)));
        lines.filter(|line| !(line.trim_ascii().is_empty() || self.is_fenced && *line == FENCE))
    }
}

impl<'a> Lines<'a> {
    fn new(input: Box<dyn Read + 'a>, terminator: u8, number: u64) -> Self {
        let rest = BufReader::with_capacity(64 << 10, input);
        Self { ahead: Cursor::default(), rest, failure: None, terminator, number, is_fenced: false }
    }

    /// Starts on `input`, and works out how its lines end.
    pub fn open(input: Box<dyn Read + 'a>) -> Result<Self, Problem> {
        let mut lines = Self::new(input, b'\n', 0);
        lines.look_ahead();
        let start = lines.ahead.get_ref();
        if start.is_empty()
            && let Some(error) = lines.failure.take()
        {
            return Err(error.into());
        }
        if !start.contains(&b'\n') && start.contains(&b'\r') {
            lines.terminator = b'\r';
        }
        Ok(lines)
    }

    /// Holds at least [`SAMPLE_BYTES`] and on to a line's end, if the input has that much.
    fn look_ahead(&mut self) {
        let handed_out = self.ahead.position() as usize;
        self.ahead.set_position(0);
        let ahead = self.ahead.get_mut();
        ahead.drain(..handed_out);
        if self.failure.is_some() || ahead.len() >= SAMPLE_BYTES {
            return;
        }
        let wanted = (SAMPLE_BYTES - ahead.len()) as u64;
        let mut result = self.rest.by_ref().take(wanted).read_to_end(ahead);
        if result.is_ok() && ahead.last() != Some(&self.terminator) {
            result =
                self.rest.by_ref().take(MAX_ROW_BYTES as u64).read_until(self.terminator, ahead);
        }
        self.failure = result.err();
    }

    /// The lines that come next. They are still there to be read.
    pub fn sample(&mut self) -> Sample {
        self.look_ahead();
        let ahead = self.ahead.get_ref();
        let tail = ahead.iter().skip(SAMPLE_BYTES).position(|byte| *byte == self.terminator);
        Sample {
            text: ahead[..tail.map_or(ahead.len(), |tail| SAMPLE_BYTES + tail + 1)].to_vec(),
            terminator: self.terminator,
            number: self.number,
            is_fenced: self.is_fenced,
            is_whole: ahead.len() < SAMPLE_BYTES,
        }
    }

    /// Passes over `count` lines, or as many as there are.
    pub fn skip(&mut self, count: u64) -> Result<(), Problem> {
        let mut line = Vec::new();
        for _ in 0..count {
            if self.next(&mut line)?.is_none() {
                break;
            }
        }
        Ok(())
    }

    /// Passes over the code fence around text that was copied from a README or a chat.
    pub fn skip_fence(&mut self) -> Result<(), Problem> {
        let mut line = Vec::new();
        self.sample().lines().next(&mut line)?;
        let language = without_mark(&line).strip_prefix(FENCE);
        self.is_fenced = language.is_some_and(|name| name.iter().all(u8::is_ascii_alphanumeric));
        self.skip(self.is_fenced.into())
    }

    /// Passes over a line such as `sep=;`, which tells Excel the delimiter, and gives that.
    pub fn skip_sep(&mut self) -> Result<Option<u8>, Problem> {
        let mut line = Vec::new();
        self.sample().lines().next(&mut line)?;
        match *without_mark(&line) {
            // A tab here would make the line a row: the key `sep=` with an empty value.
            [b's', b'e', b'p', b'=', byte] if byte.is_ascii_punctuation() && byte != b'"' => {
                self.skip(1).map(|()| Some(byte))
            }
            _ => Ok(None),
        }
    }

    /// Leaves the rest of the input unused. It is still read, so that its writer gets no error.
    pub fn finish(&mut self) -> Result<(), Problem> {
        self.ahead = Cursor::default();
        self.failure.take().map_or(Ok(()), Err)?;
        Ok(io::copy(&mut self.rest, &mut io::sink()).map(drop)?)
    }

    /// The number of the last line read, counting from 1.
    pub fn number(&self) -> u64 {
        self.number
    }

    /// Reads the next line into `line` and returns the bytes that ended it, or `None` at the end.
    pub fn next(&mut self, line: &mut Vec<u8>) -> Result<Option<&'static [u8]>, Problem> {
        line.clear();
        self.ahead.read_until(self.terminator, line)?;
        if line.last() != Some(&self.terminator) {
            let room = (MAX_ROW_BYTES + 1).saturating_sub(line.len()) as u64;
            let result = match self.failure.take() {
                Some(error) => Err(error),
                None => self.rest.by_ref().take(room).read_until(self.terminator, line),
            };
            result.map_err(|error| Problem::at(self.number + 1, error.to_string()))?;
        }
        if line.is_empty() {
            return Ok(None);
        }
        self.number += 1;
        if line.len() > MAX_ROW_BYTES {
            let text = format!("this line is longer than the limit of {} MiB", MAX_ROW_BYTES >> 20);
            return Err(Problem::at(self.number, text));
        }
        let ends: [&'static [u8]; 3] = [b"\r\n", b"\n", b"\r"];
        let end = ends.into_iter().find(|end| line.ends_with(end)).unwrap_or_default();
        line.truncate(line.len() - end.len());
        if self.is_fenced && line == FENCE {
            line.clear();
        }
        Ok(Some(end))
    }
}

/// `line` without a byte-order mark. Files that were joined with `cat` have one at each seam.
pub fn without_mark(line: &[u8]) -> &[u8] {
    line.strip_prefix(BYTE_ORDER_MARK).unwrap_or(line)
}
