//! Lends this host's memory to Farleaf clients.

#[doc(hidden)]
pub mod pool;
