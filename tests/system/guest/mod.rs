//! Tests that need the Soft-RoCE guest, which `scripts/test guest` boots. They run one at a time,
//! because some count the device's queue pairs.

mod changes;
mod ending;
mod linked;
mod ordering;
mod setup;
mod workloads;

use std::process::Command;

use serde_json::Value;

/// Which guest this is: 1, or 2 for the second of a linked pair.
fn side() -> u16 {
    let side = std::env::var("SOFTROCE_VM").expect("this test runs under scripts/softroce-vm");
    side.parse().unwrap()
}

/// The kernel's count of the device's queue pairs, completion queues, regions and open handles.
fn resources() -> [u64; 4] {
    side();
    let output = Command::new("rdma").args(["--json", "resource"]).output().unwrap();
    let devices: Value = serde_json::from_slice(&output.stdout).unwrap();
    ["qp", "cq", "mr", "ctx"].map(|kind| devices[0][kind].as_u64().unwrap())
}
