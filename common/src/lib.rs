//! What Farleaf's clients and servers agree on: addresses, block sizes, the redo record, control
//! messages and rendezvous.
//!
//! This crate is internal to Farleaf, and its API may change in any release. The one exception is
//! [`FabricKind`](control::FabricKind), which `farleaf` and `memory-server` export: its variants and
//! its trait implementations are part of their stable API.

pub mod block;
pub mod conf;
pub mod control;
pub mod ids;
pub mod probe;
pub mod redo;
pub mod rendezvous;
pub mod units;
pub mod url;
