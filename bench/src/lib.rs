//! The `benchmark` command, and the workloads that it shares with the comparison in `compare/`.
//!
//! This crate is internal to Farleaf, and its API may change in any release.

/// Calls each method of a builder whose option was given.
macro_rules! pass_on {
    ($builder:ident, $($method:ident($option:expr)),*) => {
        $(if let Some(value) = $option {
            $builder = $builder.$method(value);
        })*
    };
}

mod args;
mod command;
mod console;
mod failure;
pub mod keys;
mod measure;
mod meeting;
mod node;
mod os;
mod plan;
mod raw;
mod report;
mod servers;
pub mod sizing;
mod tree;
pub mod workload;

pub use command::main;
pub use measure::{Done, Halt, Task};
