//! What a client and a server say to each other over a control connection.

mod message;

pub use message::*;
