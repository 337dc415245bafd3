//! The `farleaf` command.
