//! The public handles: thin layers over the [`Catalog`](crate::catalog::Catalog) and the [`Index`](crate::index::Index).

mod async_client;
mod async_scan;
mod async_tree;
mod attachment;
mod bounds;
mod builder;
mod bulk;
mod client;
mod detached;
mod edits;
mod fairness;
mod queries;
mod reversed;
mod salvage;
mod scan;
mod transaction;
mod tree;
mod upkeep;

pub use async_client::AsyncClient;
pub use async_scan::{AsyncKeys, AsyncScan};
pub use async_tree::AsyncTree;
pub use bounds::KeyBounds;
pub use builder::ClientBuilder;
pub use bulk::{AsyncBulkLoader, BulkLoader};
pub use client::Client;
pub use edits::{MAX_TIME_TO_LIVE, TimeToLive};
pub(crate) use reversed::BlockingScan;
pub use reversed::ReversedScan;
pub use salvage::Salvage;
pub use scan::{FAILED_COUNT, Keys, Scan};
pub use transaction::{AsyncTransaction, MAX_TRANSACTION_RUNS, Transaction};
pub use tree::{Mismatch, Tree};

use attachment::{Attachment, OpenTree};

/// Runs a future on the calling thread, with no runtime.
///
/// The thread itself drives the network while the future waits, so the operations of one joined
/// future share doorbells and system calls.
///
/// ```
/// # let cluster = memory_server::LocalCluster::start(1)?;
/// # let tree = farleaf::Client::connect(cluster.url())?.open_tree("t")?;
/// let tree = tree.as_async();
/// let (a, b) = farleaf::block_on(futures_util::future::join(tree.put("a", "1"), tree.put("b", "2")));
/// a.and(b)?;
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[inline(always)]
pub fn block_on<F: Future>(future: F) -> F::Output {
    farleaf_fabric::drive::block_on(future)
}

macro_rules! opaque_debug {
    ($($name:ident),*) => {$(
        impl std::fmt::Debug for $name {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.debug_struct(stringify!($name)).finish_non_exhaustive()
            }
        }
    )*};
}

opaque_debug!(
    Client,
    AsyncClient,
    Salvage,
    Scan,
    Keys,
    AsyncScan,
    AsyncKeys,
    BulkLoader,
    AsyncBulkLoader,
    Transaction,
    AsyncTransaction
);
