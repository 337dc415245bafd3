//! The RDMA fabric: one-sided verbs on reliable connections, over InfiniBand or RoCE.
//!
//! A server opens a [`Nic`] and turns it into a [`Server`]. A client makes queue pairs with
//! [`Dialing`], and the two swap the messages of [`wire`] over their control connection.
//!
//! Only `verbs` calls libibverbs. The choices, the messages, the send queue and the self-tests do
//! not, so they are tested on any host, with or without the `rdma` feature.
#![cfg_attr(not(feature = "rdma"), allow(dead_code))]

pub mod choose;
pub mod device;
#[cfg(test)]
mod model;
mod problem;
mod queue;
mod selftest;
pub mod wire;

#[cfg(not(feature = "rdma"))]
#[allow(missing_docs)]
mod absent;
#[cfg(feature = "rdma")]
mod client;
#[cfg(feature = "rdma")]
mod lane;
#[cfg(feature = "rdma")]
mod server;
#[cfg(feature = "rdma")]
mod verbs;

#[cfg(not(feature = "rdma"))]
pub use absent::{Attachment, Dialing, Nic, Server, survey};
#[cfg(feature = "rdma")]
pub use client::Dialing;
pub use problem::{MEMLOCK_CURE, Problem, ProblemKind, Standing, memlock_bytes};
#[cfg(feature = "rdma")]
pub use server::{Attachment, Nic, Server, survey};
