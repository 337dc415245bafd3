//! The primitives of the cache and the local lock queues, in one place for a model checker to swap.

pub(crate) use std::sync::atomic::{AtomicBool, AtomicU8, AtomicUsize};

pub(crate) use parking_lot::Mutex;
