//! The `farleaf` binary, run as a user runs it, against real memory servers.

mod backup;
mod commands;
mod edits;
mod forms;
mod loading;
mod support;
mod upkeep;
