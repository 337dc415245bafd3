//! The simulator: many clients and servers in one thread, from one seed, in virtual time.
//!
//! A [`Simulation`] runs the tasks of its [`Process`]es in a seeded order. A [`Link`] joins a
//! process to a server's memory. Under [`Pace::Chaos`] its batches do everything that the
//! [`Fabric`](crate::Fabric) contract allows, and under [`Pace::Nic`] they take the time that a
//! modelled NIC would.

mod batch;
mod executor;
mod handle;
mod link;
mod network;
mod pace;
mod slab;
#[cfg(test)]
mod tests;
mod world;

pub use batch::Target;
pub use executor::{Simulation, Stuck};
pub use handle::{Process, Sim};
pub use link::Link;
pub use network::{Fuse, Mishap, ServerId};
pub use pace::{Chaos, Nic, Pace};
