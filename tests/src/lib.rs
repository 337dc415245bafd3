//! What the whole-system tests share. They are in `system/` and `simulation/`, beside this folder.

pub mod history;
