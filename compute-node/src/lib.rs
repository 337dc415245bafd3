//! An ordered key-value index that lives in other machines' memory.
//!
//! Memory servers lend RAM and know nothing of trees. This library runs a B+tree over that RAM
//! with one-sided READ, WRITE and CAS: on RDMA, on one host's shared memory, or over TCP. A get of
//! a small entry takes one round trip, and a put two.
//!
//! ```
//! # fn main() -> Result<(), Box<dyn std::error::Error>> {
//! let cluster = memory_server::LocalCluster::start(2)?;
//! let client = farleaf::Client::connect(cluster.url())?;
//! let tree = client.open_tree("orders")?;
//!
//! tree.put("order/1001", "two pears")?;
//! assert_eq!(tree.get("order/1001")?.unwrap(), "two pears");
//! for entry in tree.prefix("order/") {
//!     let (key, value) = entry?;
//!     println!("{key:?} = {value:?}");
//! }
//! # Ok(())
//! # }
//! ```
//!
//! Start with [`Client`] and [`Tree`], or [`AsyncClient`] under tokio. The cargo feature `rdma`
//! adds the RDMA fabric, and `serde` adds `typed::Json`. Other features, and items hidden from
//! these pages, serve Farleaf's own tests and may change in any release.

mod api;
mod bytes;
mod cache;
mod catalog;
mod cluster;
mod counters;
mod error;
mod format;
mod index;
mod lock;
mod options;
mod sync;
mod tuning;
pub mod typed;

pub use api::{
    AsyncBulkLoader, AsyncClient, AsyncKeys, AsyncScan, AsyncTree, BulkLoader, Client,
    ClientBuilder, FAILED_COUNT, KeyBounds, Keys, Mismatch, ReversedScan, Salvage, Scan, Tree,
    block_on,
};
pub use api::{AsyncTransaction, MAX_TIME_TO_LIVE, MAX_TRANSACTION_RUNS, TimeToLive, Transaction};
pub use bytes::Bytes;
pub use catalog::{
    CopyStatus, GcReport, MAX_TREE_NAME_BYTES, NodeStatus, ReplicationStatus, ServerStatus,
};
pub use catalog::{MIN_UPKEEP_RATE, MoveReport, Progress, SessionStatus, TreeSize, UpkeepOptions};
pub use counters::Counters;
pub use error::{Error, Result};
pub use farleaf_common::control::FabricKind;
pub use farleaf_common::control::group::Role;
pub use farleaf_common::refusal::Refusal;
pub use index::check::CheckReport;
pub use index::loss::Loss;
pub use index::salvage::Salvaged;
pub use index::transaction::{MAX_TRANSACTION_BYTES, MAX_TRANSACTION_KEYS};
pub use options::TreeOptions;

/// The longest key, in bytes.
pub const MAX_KEY_BYTES: usize = 512;

/// The longest value, in bytes: 1 MiB.
pub const MAX_VALUE_BYTES: usize = 1 << 20;

/// Hooks for the simulator. They are not part of the stable API.
#[cfg(feature = "sim")]
#[doc(hidden)]
pub mod sim {
    use std::sync::Arc;

    pub use crate::format::shape::TreeFormat;
    pub use crate::tuning::Tuning;
    use crate::{AsyncClient, Result};

    /// Keeps earlier runs and other threads from having any effect on this thread's next run. The
    /// thread must share no client with another from then on.
    pub fn isolate_run() {
        crate::sync::collector::isolate_thread();
        crate::format::page::forget_all();
    }

    /// Connects a client that sees the world only through `host`.
    pub async fn connect(
        host: Arc<dyn farleaf_fabric::Host>,
        tuning: Tuning,
    ) -> Result<AsyncClient> {
        AsyncClient::attach(host, None, tuning).await
    }
}
