//! Farleaf's C library. cbindgen makes `include/farleaf.h` of these modules and their comments.
//!
//! The functions take pointers as Rust's own types, such as `Option<&Tree>`, so a null one must be
//! handled and the rest is what the header asks of the caller. Raw pointers are read and written
//! only in `memory` and `arrays`. The other modules need `unsafe` just to name their symbols, all
//! of which start with `farleaf_`.
#![allow(unsafe_code)]

// The header has them in this order, which the blank lines keep rustfmt from changing.
mod status;

mod memory;

mod options;

mod client;
mod tree;

mod arrays;
mod expiry;
mod scan;
mod transaction;

mod load;
