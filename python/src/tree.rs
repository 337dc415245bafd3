//! A tree's calls.

use std::sync::{Arc, OnceLock};

use farleaf::{AsyncTree, Bytes, TimeToLive};
use pyo3::prelude::*;
use pyo3::types::PyDict;

use crate::arguments::{self, Object, Range, bound, integer};
use crate::call::{Call, Found, Pace};
use crate::failure::Failure;
use crate::link::{Link, fill};
use crate::scan::{Part, Scan};

#[pyclass(frozen, module = "farleaf._native")]
pub struct Tree(pub Arc<Handle>);

/// A tree that, if it was unpickled, is looked up on first use.
pub struct Handle {
    name: String,
    tree: OnceLock<AsyncTree>,
    pub link: Arc<Link>,
}

impl Handle {
    pub async fn open(&self) -> Result<&AsyncTree, Failure> {
        match self.tree.get() {
            Some(tree) => Ok(tree),
            None => Box::pin(self.find()).await,
        }
    }

    async fn find(&self) -> Result<&AsyncTree, Failure> {
        let found = self.link.client().await?.find_tree(&self.name).await?;
        let why = || format!("the tree {:?} has been dropped; open it again", self.name);
        Ok(fill(&self.tree, found.ok_or_else(|| Failure::Own("TreeDroppedError", why()))?))
    }
}

impl Tree {
    pub fn new(link: &Arc<Link>, tree: AsyncTree) -> Self {
        let name = tree.name().to_owned();
        Self(Arc::new(Handle { name, tree: tree.into(), link: link.clone() }))
    }

    pub fn named(link: &Arc<Link>, name: String) -> Self {
        Self(Arc::new(Handle { name, tree: OnceLock::new(), link: link.clone() }))
    }
}

/// A call that gives what `$body` makes of the open tree.
macro_rules! call {
    ($this:expr, $pace:expr, |$tree:ident| $body:expr) => {{
        let (handle, pace) = ($this.0.clone(), $pace);
        Call::new(&$this.0.link, pace, async move {
            let $tree = handle.open().await?;
            Ok($body)
        })
    }};
}
pub(crate) use call;

pub fn found_each(values: Vec<Option<Bytes>>) -> Vec<Option<Found>> {
    values.into_iter().map(|value| value.map(Found)).collect()
}

fn found_entry(entry: Option<(Bytes, Bytes)>) -> Option<(Found, Found)> {
    entry.map(|(key, value)| (Found(key), Found(value)))
}

#[pymethods]
impl Tree {
    fn name(&self) -> &str {
        &self.0.name
    }

    fn get(&self, key: &Object<'_>) -> PyResult<Call> {
        let key = arguments::key(key)?;
        Ok(call!(self, Pace::Brief, |tree| tree.get(key).await?.map(Found)))
    }

    fn contains(&self, key: &Object<'_>) -> PyResult<Call> {
        let key = arguments::key(key)?;
        Ok(call!(self, Pace::Brief, |tree| tree.contains_key(key).await?))
    }

    fn put(
        &self,
        key: &Object<'_>,
        value: &Object<'_>,
        ttl: Option<&Object<'_>>,
    ) -> PyResult<Call> {
        let (key, value) = (arguments::key(key)?, arguments::value(value)?);
        Ok(match ttl.map(arguments::ttl).transpose()? {
            None => call!(self, Pace::Brief, |tree| tree.put(key, value).await?),
            Some(ttl) => {
                call!(self, Pace::Brief, |tree| tree.put_expiring(key, value, ttl).await?)
            }
        })
    }

    fn delete(&self, key: &Object<'_>) -> PyResult<Call> {
        let key = arguments::key(key)?;
        Ok(call!(self, Pace::Brief, |tree| tree.delete(key).await?))
    }

    /// Deletes a key, and gives the value that it had at that instant.
    fn take(&self, key: &Object<'_>) -> PyResult<Call> {
        let key = arguments::key(key)?;
        Ok(call!(self, Pace::Brief, |tree| {
            let mut taken = None;
            let take = |old: Option<&[u8]>| {
                taken = old.map(Bytes::from);
                None::<Bytes>
            };
            tree.update(key, take).await?;
            taken.map(Found)
        }))
    }

    /// Gives the key's value, which is `default` if it had none.
    fn setdefault(&self, key: &Object<'_>, default: &Object<'_>) -> PyResult<Call> {
        let (key, default) = (arguments::key(key)?, arguments::value(default)?);
        Ok(call!(self, Pace::Brief, |tree| {
            let swapped = tree.compare_and_swap(key, None, Some(&default)).await?;
            Found(swapped.err().and_then(|mismatch| mismatch.found).unwrap_or(default))
        }))
    }

    /// Gives whether it swapped, and the value that it found.
    fn compare_and_swap(
        &self,
        key: &Object<'_>,
        expected: Option<&Object<'_>>,
        new: Option<&Object<'_>>,
        ttl: Option<&Object<'_>>,
    ) -> PyResult<Call> {
        let (key, ttl) = (arguments::key(key)?, ttl.map(arguments::ttl).transpose()?);
        let expected = expected.map(arguments::value).transpose()?;
        let new = new.map(arguments::value).transpose()?;
        Ok(call!(self, Pace::Brief, |tree| {
            let old = expected.as_deref();
            let swapped = match (new.as_deref(), ttl) {
                (new, None) => tree.compare_and_swap(key, old, new).await?,
                (Some(new), Some(ttl)) => {
                    tree.compare_and_swap_expiring(key, old, new, ttl).await?
                }
                (None, Some(_)) => Err(Failure::invalid("a swap to None takes no time to live"))?,
            };
            let has_swapped = swapped.is_ok();
            (has_swapped, swapped.map_or_else(|mismatch| mismatch.found, |()| expected).map(Found))
        }))
    }

    fn increment(&self, key: &Object<'_>, amount: &Object<'_>) -> PyResult<Call> {
        let (key, amount) = (arguments::key(key)?, integer(amount, "amount, an i64,")?);
        Ok(call!(self, Pace::Brief, |tree| tree.increment(key, amount).await?))
    }

    fn expire(&self, key: &Object<'_>, ttl: &Object<'_>) -> PyResult<Call> {
        let (key, ttl) = (arguments::key(key)?, arguments::ttl(ttl)?);
        Ok(call!(self, Pace::Brief, |tree| tree.expire(key, ttl).await?))
    }

    fn persist(&self, key: &Object<'_>) -> PyResult<Call> {
        let key = arguments::key(key)?;
        Ok(call!(self, Pace::Brief, |tree| tree.persist(key).await?))
    }

    /// Gives seconds, which are infinite for a key that does not expire.
    fn time_to_live(&self, key: &Object<'_>) -> PyResult<Call> {
        let key = arguments::key(key)?;
        Ok(call!(self, Pace::Brief, |tree| match tree.time_to_live(key).await? {
            TimeToLive::Absent => None,
            TimeToLive::Forever => Some(f64::INFINITY),
            TimeToLive::For(left) => Some(left.as_secs_f64()),
        }))
    }

    fn get_many(&self, keys: &Object<'_>) -> PyResult<Call> {
        let keys = arguments::keys(keys)?;
        Ok(call!(self, Pace::of_batch(keys.len()), |tree| found_each(tree.get_many(&keys).await?)))
    }

    fn put_many(&self, entries: &Object<'_>) -> PyResult<Call> {
        let entries = arguments::entries(entries)?;
        Ok(call!(self, Pace::of_batch(entries.len()), |tree| tree.put_many(&entries).await?))
    }

    fn delete_many(&self, keys: &Object<'_>) -> PyResult<Call> {
        let keys = arguments::keys(keys)?;
        Ok(call!(self, Pace::of_batch(keys.len()), |tree| tree.delete_many(&keys).await?))
    }

    fn delete_range(
        &self,
        start: Option<&Object<'_>>,
        stop: Option<&Object<'_>>,
    ) -> PyResult<Call> {
        let range = Range::new(None, start, stop)?.into_bounds();
        Ok(call!(self, Pace::Long, |tree| tree.delete_range(range).await?))
    }

    fn delete_prefix(&self, prefix: &Object<'_>) -> PyResult<Call> {
        let prefix = bound(prefix)?;
        Ok(call!(self, Pace::Long, |tree| tree.delete_prefix(prefix).await?))
    }

    fn count(
        &self,
        prefix: Option<&Object<'_>>,
        start: Option<&Object<'_>>,
        stop: Option<&Object<'_>>,
    ) -> PyResult<Call> {
        let range = Range::new(prefix, start, stop)?.into_bounds();
        Ok(call!(self, Pace::Long, |tree| tree.count_range(range).await?))
    }

    fn first(&self) -> Call {
        call!(self, Pace::Brief, |tree| found_entry(tree.first().await?))
    }

    fn last(&self) -> Call {
        call!(self, Pace::Brief, |tree| found_entry(tree.last().await?))
    }

    fn floor(&self, key: &Object<'_>) -> PyResult<Call> {
        let key = bound(key)?;
        Ok(call!(self, Pace::Brief, |tree| found_entry(tree.floor(key).await?)))
    }

    fn ceiling(&self, key: &Object<'_>) -> PyResult<Call> {
        let key = bound(key)?;
        Ok(call!(self, Pace::Brief, |tree| found_entry(tree.ceiling(key).await?)))
    }

    fn longest_prefix(&self, key: &Object<'_>) -> PyResult<Call> {
        let key = bound(key)?;
        Ok(call!(self, Pace::Brief, |tree| found_entry(tree.longest_prefix(key).await?)))
    }

    #[pyo3(signature = (**options))]
    fn keys(&self, options: Option<&Bound<'_, PyDict>>) -> PyResult<Scan> {
        Scan::new(&self.0, Part::Keys, options)
    }

    #[pyo3(signature = (**options))]
    fn values(&self, options: Option<&Bound<'_, PyDict>>) -> PyResult<Scan> {
        Scan::new(&self.0, Part::Values, options)
    }

    #[pyo3(signature = (**options))]
    fn items(&self, options: Option<&Bound<'_, PyDict>>) -> PyResult<Scan> {
        Scan::new(&self.0, Part::Items, options)
    }
}
