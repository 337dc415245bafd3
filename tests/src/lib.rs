//! Whole-system tests. They are in `system/` and `simulation/`, beside this folder.
