//! Telling of entries that cannot be read, with their keys whole and fit to paste into a command.

use farleaf::{Bytes, Loss};
use serde_json::{Map, Value};

use crate::escape;

/// What was lost, to follow "left out" or "cannot read".
pub fn describe(loss: &Loss) -> String {
    let span = |low: &Bytes, high: &Option<Bytes>| match high {
        Some(high) => format!("from {} up to {}", quoted(low), quoted(high)),
        None => format!("from {} on", quoted(low)),
    };
    match loss {
        Loss::Entry { key, .. } => format!("the key {}", quoted(key)),
        Loss::Unnamed { key_len, low, high, .. } => {
            format!("an unreadable key of {key_len} bytes, among those {}", span(low, high))
        }
        Loss::Range { low, high, reason, .. } => {
            format!("some or all of the keys {}, because {reason}", span(low, high))
        }
        other => other.to_string(),
    }
}

fn quoted(key: &[u8]) -> String {
    let mut text = Vec::new();
    escape::quote(key, &mut text);
    String::from_utf8_lossy(&text).into_owned()
}

/// The same as JSON. As in a scan, bytes that are not UTF-8 are in hex, under a name that says so.
pub fn to_json(loss: &Loss) -> Value {
    let member = |name: &str, bytes: &Bytes| match str::from_utf8(bytes) {
        Ok(text) => (name.to_owned(), Value::from(text)),
        Err(_) => (format!("{name}_hex"), hex::encode(&**bytes).into()),
    };
    let mut object = Map::new();
    match loss {
        Loss::Entry { key, .. } => {
            object.extend([member("key", key), ("key_bytes".to_owned(), key.len().into())]);
        }
        Loss::Unnamed { key_len, low, high, .. } => {
            object.extend([("key_bytes".to_owned(), (*key_len).into()), member("from", low)]);
            object.extend(high.iter().map(|high| member("to", high)));
        }
        other => object.extend([("error".to_owned(), other.to_string().into())]),
    }
    object.into()
}
