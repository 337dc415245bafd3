//! The `benchmark` command, run as its users run it.

mod memcached;
mod one_host;
mod support;
