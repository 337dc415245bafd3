//! Scans, which Python reads a chunk at a time.

use std::sync::Arc;

use farleaf::Bytes;
use farleaf_fabric::sync::Mutex;
use futures_util::stream::{self, BoxStream};
use futures_util::{StreamExt, TryFutureExt, TryStreamExt};
use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::PyDict;

use crate::arguments::{Range, integer, text};
use crate::call::{Call, Found, Pace};
use crate::failure::Failure;
use crate::link::Link;
use crate::tree::Handle;

/// Chunks start small, for a caller who wants only the first few entries, and then double.
const FIRST_CHUNK_ENTRIES: usize = 8;
const MAX_CHUNK_ENTRIES: usize = 512;
/// A chunk ends with the entry that takes it past this.
const CHUNK_BYTES: usize = 256 << 10;

/// What a scan gives of each entry.
#[derive(Clone, Copy, PartialEq)]
pub enum Part {
    Keys,
    Values,
    Items,
}

#[derive(IntoPyObject)]
enum Item {
    One(Found),
    Pair(Found, Found),
}

type Entries = BoxStream<'static, Result<(Bytes, Bytes), Failure>>;

/// The rest of a scan, which can be read once.
#[pyclass(module = "farleaf._native")]
pub struct Scan {
    /// The mutex is never locked. It only makes the class `Sync`.
    entries: Mutex<Option<Entries>>,
    part: Part,
    chunk_entries: usize,
    link: Arc<Link>,
}

impl Scan {
    pub fn new(
        handle: &Arc<Handle>,
        part: Part,
        options: Option<&Bound<'_, PyDict>>,
    ) -> PyResult<Self> {
        let (mut prefix, mut start, mut stop) = (None, None, None);
        let (mut is_reversed, mut limit) = (false, usize::MAX);
        for (name, value) in options.into_iter().flatten() {
            let value = Some(value).filter(|value| !value.is_none());
            match &*text(&name, "name of an option")? {
                "prefix" => prefix = value,
                "start" => start = value,
                "stop" => stop = value,
                "reverse" => is_reversed = value.map_or(Ok(false), |value| value.is_truthy())?,
                "limit" => limit = value.map_or(Ok(limit), |value| integer(&value, "limit"))?,
                name => Err(PyTypeError::new_err(format!("a scan has no option called {name:?}")))?,
            }
        }
        let range = Range::new(prefix.as_ref(), start.as_ref(), stop.as_ref())?;
        let (link, handle) = (handle.link.clone(), handle.clone());
        let opening = async move {
            let scan = handle.open().await?.range(range.into_bounds()).limit(limit);
            let scan = if is_reversed { scan.rev() } else { scan };
            Ok(match part {
                Part::Keys => scan.keys().map_ok(|key| (key, Bytes::default())).err_into().boxed(),
                Part::Values | Part::Items => scan.err_into().boxed(),
            })
        };
        let entries = Mutex::new(Some(opening.try_flatten_stream().boxed()));
        Ok(Self { entries, part, chunk_entries: FIRST_CHUNK_ENTRIES, link })
    }
}

#[pymethods]
impl Scan {
    /// Gives the next chunk, and the rest of the scan if there may be more. No read is left in
    /// flight between two chunks, so a scan that is set aside holds nothing up.
    fn read(&mut self) -> PyResult<Call> {
        let why = "the scan has failed or been cancelled, or another task is reading it";
        let mut entries = self.entries.get_mut().take().ok_or_else(|| Failure::invalid(why))?;
        let (part, wanted, link) = (self.part, self.chunk_entries, self.link.clone());
        Ok(Call::new(&self.link, Pace::Brief, async move {
            let (mut chunk, mut bytes) = (Vec::with_capacity(wanted), 0);
            while chunk.len() < wanted && bytes < CHUNK_BYTES {
                let (key, value) = match entries.next().await {
                    None => return Ok((chunk, None)),
                    Some(Ok(entry)) => entry,
                    Some(Err(failure)) if chunk.is_empty() => return Err(failure),
                    Some(Err(failure)) => {
                        // The entries that came before it are given first.
                        entries = stream::iter([Err(failure)]).boxed();
                        break;
                    }
                };
                bytes += key.len() + value.len();
                chunk.push(match part {
                    Part::Keys => Item::One(Found(key)),
                    Part::Values => Item::One(Found(value)),
                    Part::Items => Item::Pair(Found(key), Found(value)),
                });
            }
            let chunk_entries = MAX_CHUNK_ENTRIES.min(2 * wanted);
            Ok((chunk, Some(Self { entries: Some(entries).into(), part, chunk_entries, link })))
        }))
    }
}
