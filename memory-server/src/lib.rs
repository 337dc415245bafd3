//! Lends this host's memory to Farleaf clients.
//!
//! Most deployments run the `memory-server` binary. This library runs the same server inside
//! another program: a [`LocalCluster`] for examples and tests, or one configured [`Server`].
//!
//! ```
//! let cluster = memory_server::LocalCluster::start(2)?;
//! assert!(cluster.url().starts_with("farleaf://127.0.0.1:"));
//! # Ok::<(), memory_server::Error>(())
//! ```

mod builder;
mod daemon;
mod error;
mod local;
#[doc(hidden)]
pub mod pool;
#[doc(hidden)]
pub mod replica;
mod server;

pub use builder::ServerBuilder;
pub use error::Error;
pub use farleaf_common::control::FabricKind;
pub use farleaf_common::control::group::Role;
pub use local::LocalCluster;
pub use server::Server;
