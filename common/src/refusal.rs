//! The causes for which a client is turned away.

/// Why a call was refused. Only [`Busy`](Self::Busy), and a lack of copies while one is being made,
/// may pass without anything being changed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Refusal {
    /// The two sides have different secrets, only one has any, or the client's cannot be used.
    Secret,
    /// The server speaks another version of the protocol.
    Version,
    /// What answers at the address is not a Farleaf server.
    NotFarleaf,
    /// No fabric can be used: the server does not offer the one asked for, its pool cannot be
    /// mapped from here, or an RDMA device is missing or set up wrongly.
    Fabric,
    /// The tree has a format that only a newer client reads.
    NewerFormat,
    /// A server belongs to another cluster than the URL names, or than the other servers do.
    OtherCluster,
    /// Two running servers claim one node id.
    DuplicateNode,
    /// The catalog lists as many pools as it can.
    TooManyPools,
    /// Other clients are in the way of upkeep: they are running some, or hold it up.
    Busy,
    /// A sweep freed nothing, because damage hides which blocks a tree holds.
    DamagedTree,
    /// A server sent something that the protocol does not allow, or turned down a request that it
    /// should have carried out.
    Protocol,
    /// A write was refused because its node has fewer whole copies than its servers' `--min-copies`.
    TooFewCopies,
    /// A switchover was refused because the node has no mirror.
    NoMirror,
    /// The tree has format 1, which has no transactions or expiry times.
    OlderFormat,
    /// A node cannot be retired: it is node 0, or holds what cannot be moved, or is not gone.
    NodeNeeded,
}
