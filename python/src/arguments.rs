//! Python's objects as the library's arguments. Each is copied, so it may change during the call.

use std::ops;
use std::time::Duration;

use farleaf::{Bytes, MAX_KEY_BYTES, MAX_VALUE_BYTES};
use pyo3::exceptions::{PyOverflowError, PyTypeError};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyMemoryView, PyString, PyTuple};

use crate::failure::Failure;

pub type Object<'py> = Bound<'py, PyAny>;

/// How many items are taken from an iterator between two looks for Ctrl-C.
const ITEMS_PER_LOOK: usize = 4096;

pub fn key(object: &Object<'_>) -> PyResult<Bytes> {
    bytes(object, "key", MAX_KEY_BYTES)
}

pub fn value(object: &Object<'_>) -> PyResult<Bytes> {
    bytes(object, "value", MAX_VALUE_BYTES)
}

/// What keys are compared with, which may be longer than any key.
pub fn bound(object: &Object<'_>) -> PyResult<Bytes> {
    bytes(object, "bound", MAX_VALUE_BYTES)
}

/// A `str` as UTF-8, or the bytes of any buffer. One that is too long is refused before it is copied.
pub fn bytes(object: &Object<'_>, what: &str, limit: usize) -> PyResult<Bytes> {
    let admit = |len: usize| -> PyResult<()> {
        let why = || format!("the {what} is {len} bytes long, and the limit is {limit}");
        if len > limit { Err(Failure::invalid(why()).into()) } else { Ok(()) }
    };
    let copy = |bytes: &[u8]| admit(bytes.len()).map(|()| Bytes::from(bytes));
    if let Ok(bytes) = object.cast::<PyBytes>() {
        return copy(bytes.as_bytes());
    } else if let Ok(text) = object.cast::<PyString>() {
        return copy(text.to_str()?.as_bytes());
    }
    let py = object.py();
    let view = PyMemoryView::from(object)
        .map_err(|error| retyped(error, object, what, "bytes, a buffer or a str"))?;
    admit(view.getattr(intern!(py, "nbytes"))?.extract()?)?;
    copy(view.call_method0(intern!(py, "tobytes"))?.cast::<PyBytes>()?.as_bytes())
}

/// Has a `TypeError` name the argument.
fn retyped(error: PyErr, object: &Object<'_>, what: &str, wanted: &str) -> PyErr {
    if error.is_instance_of::<PyTypeError>(object.py()) {
        wrong_type(object, what, wanted)
    } else {
        error
    }
}

fn wrong_type(object: &Object<'_>, what: &str, wanted: &str) -> PyErr {
    object.get_type().name().map_or_else(
        |error| error,
        |found| PyTypeError::new_err(format!("the {what} must be {wanted}, not {found}")),
    )
}

pub fn text(object: &Object<'_>, what: &str) -> PyResult<String> {
    let text = object.cast::<PyString>().map_err(|_| wrong_type(object, what, "a str"))?;
    text.to_str().map(str::to_owned)
}

pub fn integer<T: TryFrom<i128>>(object: &Object<'_>, what: &str) -> PyResult<T> {
    let out_of_range = |shown: String| Failure::invalid(format!("the {what} cannot be {shown}"));
    match object.extract::<i128>() {
        Ok(wide) => Ok(T::try_from(wide).map_err(|_| out_of_range(wide.to_string()))?),
        Err(error) if error.is_instance_of::<PyOverflowError>(object.py()) => {
            Err(out_of_range("so far from zero".into()).into())
        }
        Err(error) => Err(retyped(error, object, what, "an int")),
    }
}

/// A number of seconds, or a `timedelta`.
pub fn duration(object: &Object<'_>, what: &str) -> PyResult<Duration> {
    let seconds = object.extract::<f64>().or_else(|error| {
        match object.getattr_opt(intern!(object.py(), "total_seconds"))? {
            Some(total_seconds) => total_seconds.call0()?.extract(),
            None => Err(retyped(error, object, what, "a number of seconds or a timedelta")),
        }
    })?;
    let unfit = |_| Failure::invalid(format!("the {what} cannot be {seconds:?} seconds"));
    Ok(Duration::try_from_secs_f64(seconds).map_err(unfit)?)
}

pub fn ttl(object: &Object<'_>) -> PyResult<Duration> {
    duration(object, "time to live")
}

pub fn keys(object: &Object<'_>) -> PyResult<Vec<Bytes>> {
    each(object, "keys", key)
}

pub fn entries(object: &Object<'_>) -> PyResult<Vec<(Bytes, Bytes)>> {
    each(object, "entries", entry)
}

fn each<T>(
    object: &Object<'_>,
    what: &str,
    convert: fn(&Object<'_>) -> PyResult<T>,
) -> PyResult<Vec<T>> {
    // A string can be iterated over, but that is never what was meant.
    if object.is_instance_of::<PyString>() || object.is_instance_of::<PyBytes>() {
        return Err(wrong_type(object, what, "in a list or another iterable"));
    }
    let mut all = Vec::new();
    for item in object.try_iter()? {
        all.push(convert(&item?)?);
        if all.len().is_multiple_of(ITEMS_PER_LOOK) {
            object.py().check_signals()?;
        }
    }
    Ok(all)
}

fn entry(object: &Object<'_>) -> PyResult<(Bytes, Bytes)> {
    if let Ok(pair) = object.cast::<PyTuple>()
        && pair.len() == 2
    {
        return Ok((key(&*pair.get_borrowed_item(0)?)?, value(&*pair.get_borrowed_item(1)?)?));
    }
    let parts = object.try_iter().map_err(|error| retyped(error, object, "entry", "a pair"))?;
    match &parts.take(3).collect::<PyResult<Vec<_>>>()?[..] {
        [first, second] => Ok((key(first)?, value(second)?)),
        _ => Err(Failure::invalid("each entry must be a pair of a key and a value").into()),
    }
}

/// The keys from `start` up to but not including `stop`.
pub struct Range {
    start: Bytes,
    stop: Option<Bytes>,
}

impl Range {
    /// The keys that meet each of the conditions given.
    pub fn new(
        prefix: Option<&Object<'_>>,
        start: Option<&Object<'_>>,
        stop: Option<&Object<'_>>,
    ) -> PyResult<Self> {
        let [prefix, start, stop] = [prefix, start, stop].map(|end| end.map(bound).transpose());
        let prefix = prefix?.unwrap_or_default();
        let past_prefix = prefix.iter().rposition(|&byte| byte != u8::MAX).map(|last| {
            let mut past = prefix[..=last].to_vec();
            past[last] += 1;
            Bytes::from(past)
        });
        let stop = stop?.into_iter().chain(past_prefix).min();
        Ok(Self { start: start?.unwrap_or_default().max(prefix), stop })
    }

    pub fn into_bounds(self) -> (ops::Bound<Bytes>, ops::Bound<Bytes>) {
        let stop = self.stop.map_or(ops::Bound::Unbounded, ops::Bound::Excluded);
        (ops::Bound::Included(self.start), stop)
    }
}
