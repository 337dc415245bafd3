//! What Farleaf's clients and servers agree on: addresses, block sizes, the redo record, control
//! messages and rendezvous.
//!
//! This crate is internal to Farleaf, and its API may change in any release. The exceptions are
//! [`FabricKind`](control::FabricKind), [`Role`](control::group::Role) and
//! [`Refusal`](refusal::Refusal), which `farleaf` exports:
//! their variants and their trait implementations are part of its stable API.

pub mod block;
#[cfg(feature = "text")]
pub mod conf;
pub mod control;
pub mod ids;
pub mod probe;
pub mod redo;
pub mod refusal;
pub mod rendezvous;
#[cfg(feature = "text")]
pub mod text;
pub mod units;
pub mod url;
