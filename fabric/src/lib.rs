//! How Farleaf's clients reach a server's memory: the [`Fabric`] trait and its implementations.
//!
//! This crate is internal to Farleaf, and its API may change in any release.

pub mod drive;
pub mod fork;
mod host;
pub mod memory;
pub mod net;
mod ordering;
pub mod os;
pub mod rdma;
mod ready;
mod shared;
pub mod shm;
#[cfg(feature = "sim")]
pub mod sim;
pub mod sync;
pub mod tcp;
mod verb;

pub use host::{BoxFuture, ConnectError, Connection, Control, Host, SessionEnded};
pub use ordering::VerbOrder;
pub use ready::ReadyFabric;
pub use shared::{Shared, WeakShared};
pub use verb::{CasTarget, Fabric, FabricError, Posted, Run, Ticket, Verb, run};
