//! A client's settings, apart from how it reaches servers.

use std::time::Duration;

use crate::format::shape::TreeFormat;

/// A client's settings. Only the simulator changes any but the first three.
#[derive(Clone, Copy, Debug)]
pub struct Tuning {
    /// The most bytes that the index cache may hold.
    pub cache_bytes: usize,
    /// How long an operation goes on trying.
    pub timeout: Duration,
    /// Whether it sweeps and compacts when that is due.
    pub tends: bool,
    /// How long a writer waits for a transaction that is in its way, before it aborts it.
    pub patience: Duration,
    /// Whether nodes are tiny, with keys of at most 64 bytes. A cluster's clients must agree.
    pub tiny: bool,
    /// The format of the trees that this client creates.
    pub tree_format: TreeFormat,
    /// Whether threads queue locally for a lock before one of them goes to the server.
    pub local_queues: bool,
    /// Whether a lock's holder carries out the puts that are queued behind it.
    pub combining: bool,
    /// Whether a put that finds its leaf locked watches for another to overwrite its key.
    pub absorbing: bool,
    /// Whether a lock passes along its local queue without going back to the server.
    pub hand_over: bool,
    /// Whether gets of one hot bucket share a READ.
    pub shared_reads: bool,
    /// Whether operations add, drop and merge hints on their way. A sweep's walk does not.
    pub repairs: bool,
    /// How long a freed block waits, at most, to be sent back. Other upkeep is a tenth as frequent.
    pub upkeep_period: Duration,
    /// How many frees for one server are sent at once, without waiting for upkeep.
    pub free_batch_blocks: usize,
    /// The most blocks of one size that are leased at a time.
    pub max_lease_blocks: u32,
}

impl Default for Tuning {
    fn default() -> Self {
        Self {
            cache_bytes: 256 << 20,
            timeout: Duration::from_secs(5),
            tends: true,
            patience: Duration::from_millis(30),
            tiny: false,
            tree_format: TreeFormat::Mixed,
            local_queues: true,
            combining: true,
            absorbing: true,
            hand_over: true,
            shared_reads: true,
            repairs: true,
            upkeep_period: Duration::from_millis(100),
            free_batch_blocks: 1024,
            max_lease_blocks: 4096,
        }
    }
}
