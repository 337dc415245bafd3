//! Bulk loads, which Python feeds a chunk at a time.

use std::sync::Arc;

use farleaf::AsyncBulkLoader;
use pyo3::prelude::*;

use crate::arguments::{self, Object};
use crate::call::{Call, Pace, misused};
use crate::link::Link;
use crate::tree::Tree;

/// The rest of a load, which can be used once. Dropping it frees what has been built.
#[pyclass(module = "farleaf._native")]
pub struct Loader {
    loader: Option<AsyncBulkLoader>,
    replace: bool,
    link: Arc<Link>,
}

impl Loader {
    pub fn new(link: &Arc<Link>, loader: AsyncBulkLoader, replace: bool) -> Self {
        Self { loader: Some(loader), replace, link: link.clone() }
    }
}

#[pymethods]
impl Loader {
    /// Gives the rest of the load.
    fn push(&mut self, entries: &Object<'_>) -> PyResult<Call> {
        let entries = arguments::entries(entries)?;
        let mut loader = self.loader.take().ok_or_else(misused)?;
        let (link, replace) = (self.link.clone(), self.replace);
        Ok(Call::new(&self.link, Pace::Brief, async move {
            for (key, value) in entries {
                loader.push(key, value).await?;
            }
            Ok(Self::new(&link, loader, replace))
        }))
    }

    fn finish(&mut self) -> PyResult<Call> {
        let loader = self.loader.take().ok_or_else(misused)?;
        let (link, replace) = (self.link.clone(), self.replace);
        Ok(Call::new(&self.link, Pace::Long, async move {
            let tree = if replace { loader.replace().await } else { loader.finish().await };
            Ok(Tree::new(&link, tree?))
        }))
    }

    /// Frees what has been built now, since a traceback may keep this object for long.
    fn abandon(&mut self) {
        self.loader = None;
    }
}
