//! memcached.conf: memcached's address on one line and its port on the next, or both on one.

use std::fs::File;
use std::io::Read;
use std::net::Ipv6Addr;
use std::path::{Path, PathBuf};

use crate::text;
use crate::url::{DEFAULT_MEMCACHED_PORT, parse_address};

/// The largest file that is taken for a memcached.conf.
const MAX_CONF_BYTES: u64 = 64 << 10;

/// The memcached.conf in the current directory or its parent.
pub fn find() -> Option<PathBuf> {
    ["memcached.conf", "../memcached.conf"].into_iter().map(PathBuf::from).find(|p| p.is_file())
}

/// The `host:port` that the file names, or `None` if it holds only comments.
pub fn read(path: &Path) -> Result<Option<String>, String> {
    let mut bytes = Vec::new();
    File::open(path)
        .and_then(|file| text::decode(file, None).take(MAX_CONF_BYTES + 1).read_to_end(&mut bytes))
        .map_err(|error| format!("cannot read {path:?}: {error}"))?;
    if bytes.len() as u64 > MAX_CONF_BYTES {
        return Err(format!("{path:?} is too large to be a memcached.conf"));
    }
    parse(&String::from_utf8_lossy(&bytes)).map_err(|why| format!("{path:?}, {why}"))
}

/// The `host:port` that `text` names, or `None` if it holds only comments.
pub fn parse(text: &str) -> Result<Option<String>, String> {
    let text = text.trim_start_matches('\u{feff}').replace("\r\n", "\n");
    let lines = (1..).zip(text.split(['\n', '\r']));
    let mut words = lines.flat_map(|(number, line)| {
        let line = line.split_once('#').map_or(line, |(before, _)| before);
        line.split_whitespace().map(move |word| (number, word))
    });
    let Some((mut line, host)) = words.next() else { return Ok(None) };
    if host.bytes().all(|byte| byte.is_ascii_digit()) {
        return Err(format!("line {line}: the address must come before the port {host}"));
    }
    let mut address =
        if host.parse::<Ipv6Addr>().is_ok() { format!("[{host}]") } else { host.into() };
    let at = |line| move |why| format!("line {line}: {why}");
    parse_address(&address, DEFAULT_MEMCACHED_PORT).map_err(at(line))?;
    if (address.ends_with(']') || !address.contains(':'))
        && let Some((number, port)) = words.next()
    {
        (line, address) = (number, format!("{address}:{port}"));
    }
    let address = parse_address(&address, DEFAULT_MEMCACHED_PORT).map_err(at(line))?;
    match words.next() {
        Some((line, word)) => Err(format!("line {line}: unexpected {word:?} after {address}")),
        None => Ok(Some(address)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_file_is_read_however_it_was_saved() {
        for text in ["mc\n5", "\u{feff}mc\r\n5\r\n", "# a\n\n  mc  # b\n\t5 \n\n", "mc:5\n", "mc 5"]
        {
            assert_eq!(parse(text), Ok(Some("mc:5".into())), "{text:?}");
        }
        let utf16: Vec<u8> = "\u{feff}mc\r\n5".encode_utf16().flat_map(u16::to_le_bytes).collect();
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, utf16).unwrap();
        assert_eq!(read(file.path()), Ok(Some("mc:5".into())));
        assert_eq!(parse("# where\rmc\r5\r"), Ok(Some("mc:5".into())));
        assert_eq!(parse("::1\n5"), Ok(Some("[::1]:5".into())));
        assert_eq!(parse("10.0.0.1"), Ok(Some("10.0.0.1:11211".into())));
        assert_eq!(parse("# nothing\n"), Ok(None));
    }

    #[test]
    fn a_mistake_is_reported_with_its_line() {
        for (text, line) in [("mc\nport", 2), ("mc:5\n\n6", 3), ("11211\nmc", 1), ("a/b\n5", 1)] {
            assert!(parse(text).unwrap_err().starts_with(&format!("line {line}:")), "{text:?}");
        }
    }
}
