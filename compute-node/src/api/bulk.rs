//! Bulk loads that take their entries one at a time.

use super::async_client::with_catalog;
use super::detached::Detached;
use super::{AsyncClient, AsyncTree, Tree, block_on};
use crate::index::build::Builder;
use crate::{Bytes, Error, Result};

/// Builds a tree with full leaves from entries in ascending key order.
///
/// No other client sees anything until the load is finished. Dropping the loader frees what it has
/// built.
///
/// ```
/// # let cluster = memory_server::LocalCluster::start(1)?;
/// # let client = farleaf::Client::connect(cluster.url())?;
/// let mut loader = client.bulk_loader("fruit", farleaf::TreeOptions::new())?;
/// loader.push("apple", "red")?;
/// loader.push("pear", "green")?;
/// assert_eq!(loader.finish()?.count()?, 2);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[must_use = "nothing is visible until the load is finished"]
pub struct BulkLoader(pub(super) AsyncBulkLoader);

impl BulkLoader {
    /// Adds an entry. One that is out of order or too long is refused, and the load may go on. Any
    /// other error ends the load.
    pub fn push(&mut self, key: impl AsRef<[u8]>, value: impl AsRef<[u8]>) -> Result<()> {
        block_on(self.0.push(key, value))
    }

    /// Makes the tree visible, unless one of that name exists.
    pub fn finish(self) -> Result<Tree> {
        block_on(self.0.finish()).map(|tree| tree.as_blocking())
    }

    /// Makes the tree visible, and in the same step drops any tree of that name.
    pub fn replace(self) -> Result<Tree> {
        block_on(self.0.replace()).map(|tree| tree.as_blocking())
    }
}

/// A [`BulkLoader`] with async methods. Dropping an unfinished `push` ends the load.
#[must_use = "nothing is visible until the load is finished"]
pub struct AsyncBulkLoader {
    pub(super) builder: Option<Box<Builder>>,
    pub(super) name: String,
    pub(super) client: AsyncClient,
}

fn load_is_over() -> Error {
    Error::invalid("the bulk load has already failed or been cancelled")
}

impl AsyncBulkLoader {
    /// See [`BulkLoader::push`].
    pub async fn push(&mut self, key: impl AsRef<[u8]>, value: impl AsRef<[u8]>) -> Result<()> {
        let (key, value) = (key.as_ref(), value.as_ref());
        if !self.builder.as_mut().ok_or_else(load_is_over)?.try_push(key, value)? {
            self.push_slowly(key.into(), value.into()).await?;
        }
        Ok(())
    }

    async fn push_slowly(&mut self, key: Bytes, value: Bytes) -> Result<()> {
        let builder = self.builder.take().ok_or_else(load_is_over)?;
        let push = async move { builder.push(&key, &value).await };
        self.builder = Some(Detached::new(&self.client.0.catalog.cluster, push).await?);
        Ok(())
    }

    /// See [`BulkLoader::finish`].
    pub async fn finish(self) -> Result<AsyncTree> {
        self.publish(false).await
    }

    /// See [`BulkLoader::replace`].
    pub async fn replace(self) -> Result<AsyncTree> {
        self.publish(true).await
    }

    async fn publish(self, replace: bool) -> Result<AsyncTree> {
        let Self { builder, name, client } = self;
        let builder = builder.ok_or_else(load_is_over)?;
        let index = with_catalog!(client, |catalog| catalog.publish(&name, builder, replace))?;
        Ok(AsyncTree(client.0.tree(index)))
    }
}
