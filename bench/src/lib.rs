//! The `benchmark` command.
