//! What a client and a server say to each other over a control connection.
//!
//! A connection starts with the [`handshake`], and then carries the frames of [`wire`].

mod codec;
pub mod group;
pub mod handshake;
mod message;
pub mod peer;
pub mod upkeep;
pub mod wire;

pub use message::*;
