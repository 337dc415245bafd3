//! A client of Redis or Valkey that sends a batch of commands in one write, then reads the replies.

use std::cell::RefCell;
use std::io::{BufRead, BufReader, Write};
use std::net::TcpStream;
use std::time::Duration;

use farleaf_bench::workload::{Store, StoreResult};

use crate::Result;

const PATIENCE: Duration = Duration::from_secs(60);

const CLOSED: &str = "the server closed the connection";

/// More than the replies to a pipeline, so that one read can take them all.
const READ_BUFFER_BYTES: usize = 256 << 10;

/// As a [`Store`], it uses plain keys: one GET or SET for each entry.
pub struct Pipeline(RefCell<Connection>);

struct Connection {
    stream: BufReader<TcpStream>,
    request: Vec<u8>,
    reply: Vec<u8>,
}

impl Pipeline {
    pub fn connect(port: u16) -> Result<Self> {
        let stream = TcpStream::connect(("127.0.0.1", port))?;
        stream.set_read_timeout(Some(PATIENCE))?;
        stream.set_nodelay(true)?;
        let stream = BufReader::with_capacity(READ_BUFFER_BYTES, stream);
        Ok(Self(RefCell::new(Connection { stream, request: Vec::new(), reply: Vec::new() })))
    }

    /// Sends `commands`, and lends each one's number and reply to `take`. A nil reply is `None`.
    pub fn send<'a>(
        &self,
        commands: impl IntoIterator<Item = impl AsRef<[&'a [u8]]>>,
        take: impl FnMut(usize, Option<&[u8]>),
    ) -> Result<()> {
        self.receive(self.post(commands)?, take)
    }

    /// The first half of [`send`](Self::send). It says how many commands there were.
    pub fn post<'a>(
        &self,
        commands: impl IntoIterator<Item = impl AsRef<[&'a [u8]]>>,
    ) -> Result<usize> {
        let Connection { stream, request, .. } = &mut *self.0.borrow_mut();
        request.clear();
        let count = commands.into_iter().map(|words| encode(words.as_ref(), request)).count();
        stream.get_mut().write_all(request)?;
        Ok(count)
    }

    /// The second half. An array comes as its length, and then each element as another reply.
    pub fn receive(&self, count: usize, mut take: impl FnMut(usize, Option<&[u8]>)) -> Result<()> {
        let Connection { stream, reply, .. } = &mut *self.0.borrow_mut();
        (0..count).try_for_each(|number| decode(stream, reply).map(|reply| take(number, reply)))
    }
}

fn encode(words: &[&[u8]], request: &mut Vec<u8>) {
    encode_length(b'*', words.len(), request);
    for word in words {
        encode_length(b'$', word.len(), request);
        request.extend_from_slice(word);
        request.extend_from_slice(b"\r\n");
    }
}

/// Avoids `write!`, whose cost would be counted against the server.
fn encode_length(kind: u8, length: usize, request: &mut Vec<u8>) {
    request.push(kind);
    request.extend_from_slice(itoa::Buffer::new().format(length).as_bytes());
    request.extend_from_slice(b"\r\n");
}

/// Copies one reply to `reply`: a string's bytes, or the text of a status or a number.
fn decode<'a>(stream: &mut impl BufRead, reply: &'a mut Vec<u8>) -> Result<Option<&'a [u8]>> {
    reply.clear();
    stream.read_until(b'\n', reply)?;
    let body = match &reply[..] {
        b"$-1\r\n" | b"*-1\r\n" => return Ok(None),
        [b'+' | b':' | b'*', text @ .., b'\r', b'\n'] => 1..1 + text.len(),
        [b'$', length @ .., b'\r', b'\n'] => {
            let (start, length) = (reply.len(), str::from_utf8(length)?.parse::<usize>()?);
            append(stream, length + 2, reply)?;
            start..start + length
        }
        [] => return Err(CLOSED.into()),
        other => return Err(format!("the server answered \"{}\"", other.escape_ascii()).into()),
    };
    Ok(Some(&reply[body]))
}

/// Unlike `read_exact`, this needs no zeroes written first.
fn append(stream: &mut impl BufRead, mut bytes: usize, reply: &mut Vec<u8>) -> Result<()> {
    while bytes > 0 {
        let ready = stream.fill_buf()?;
        let taken = ready.len().min(bytes);
        if taken == 0 {
            return Err(CLOSED.into());
        }
        reply.extend_from_slice(&ready[..taken]);
        stream.consume(taken);
        bytes -= taken;
    }
    Ok(())
}

impl Store for Pipeline {
    async fn get(
        &self,
        key: &[u8],
        _: &mut Vec<u8>,
        check: impl Fn(&[u8]) -> bool,
    ) -> StoreResult<bool> {
        Ok(self.get_many(&[key.into()], |_, value| check(value)).await? == 1)
    }

    async fn put(&self, key: &[u8], value: &[u8]) -> StoreResult<()> {
        self.put_many(&[(key.into(), value.into())]).await
    }

    async fn delete(&self, key: &[u8]) -> StoreResult<bool> {
        let mut was_there = false;
        self.send([[b"DEL", key]], |_, count| was_there = count == Some(b"1"))?;
        Ok(was_there)
    }

    async fn scan(&self, _: &[u8], _: usize, _: impl FnMut(&[u8], &[u8])) -> StoreResult<()> {
        Err("plain keys have no order to scan in".into())
    }

    async fn get_many(
        &self,
        keys: &[Vec<u8>],
        check: impl Fn(&[u8], &[u8]) -> bool,
    ) -> StoreResult<usize> {
        let mut right = 0;
        self.send(keys.iter().map(|key| [b"GET", &key[..]]), |number, value| {
            right += usize::from(value.is_some_and(|value| check(&keys[number], value)));
        })?;
        Ok(right)
    }

    async fn put_many(&self, entries: &[(Vec<u8>, Vec<u8>)]) -> StoreResult<()> {
        self.send(entries.iter().map(|(key, value)| [b"SET", &key[..], value]), |_, _| {})
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn commands_and_replies_carry_any_bytes() {
        let mut bytes = Vec::new();
        encode(&[b"GET", b"a key\r\nwith a break"], &mut bytes);
        assert_eq!(bytes, b"*2\r\n$3\r\nGET\r\n$19\r\na key\r\nwith a break\r\n");

        let replies = b"+OK\r\n$4\r\na\r\nb\r\n$-1\r\n:12\r\n-OOM full\r\n$5\r\ncut";
        let mut replies = BufReader::with_capacity(3, &replies[..]);
        for expected in [Some(&b"OK"[..]), Some(b"a\r\nb"), None, Some(b"12")] {
            assert_eq!(decode(&mut replies, &mut bytes).unwrap(), expected);
        }
        for cause in ["OOM full", CLOSED, CLOSED] {
            assert!(decode(&mut replies, &mut bytes).unwrap_err().to_string().contains(cause));
        }
    }
}
