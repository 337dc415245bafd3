//! An ordered key-value index in other machines' memory.
