//! The one error type.

use crate::Refusal;

/// The result of a Farleaf call.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a call failed.
///
/// A write that fails was certainly not applied, unless
/// [`is_outcome_unknown`](Self::is_outcome_unknown) says otherwise.
///
/// ```
/// # let cluster = memory_server::LocalCluster::start(1)?;
/// # let tree = farleaf::Client::connect(cluster.url())?.open_tree("t")?;
/// let error = tree.put([0; 513], "v").unwrap_err();
/// assert!(matches!(error, farleaf::Error::KeyTooLong { len: 513, .. }));
/// assert!(!error.is_outcome_unknown());
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A key is longer than [`MAX_KEY_BYTES`](crate::MAX_KEY_BYTES).
    #[error("the key is {len} bytes long, and the limit is {limit}")]
    #[non_exhaustive]
    KeyTooLong {
        /// The key's length.
        len: usize,
        /// The most allowed.
        limit: usize,
    },
    /// A value is longer than [`MAX_VALUE_BYTES`](crate::MAX_VALUE_BYTES).
    #[error("the value is {len} bytes long, and the limit is {limit}")]
    #[non_exhaustive]
    ValueTooLong {
        /// The value's length.
        len: usize,
        /// The most allowed.
        limit: usize,
    },
    /// A URL, a tree name or a setting cannot be used.
    #[error("{reason}")]
    #[non_exhaustive]
    InvalidArgument {
        /// What is wrong with it.
        reason: String,
    },
    /// A bulk load was given a key that is not greater than the one before it.
    #[error("a bulk load needs ascending keys, and the key at position {position} is out of order")]
    #[non_exhaustive]
    Unsorted {
        /// How many entries came before it.
        position: u64,
    },
    /// A bulk load would replace a tree.
    #[error("the tree {name:?} already exists")]
    #[non_exhaustive]
    TreeExists {
        /// The tree's name.
        name: String,
    },
    /// The tree has been dropped or replaced since this handle was opened.
    #[error("the tree {name:?} has been dropped; open it again")]
    #[non_exhaustive]
    TreeDropped {
        /// The tree's name.
        name: String,
    },
    /// A server turned the client away, or cannot be used as it is set up.
    #[error("{reason}")]
    #[non_exhaustive]
    Refused {
        /// Which cause it was.
        kind: Refusal,
        /// The cause, and the cure.
        reason: String,
    },
    /// A server could not be reached before the deadline.
    #[error("node {node} is unavailable: {reason}")]
    #[non_exhaustive]
    Unavailable {
        /// The server's id.
        node: u16,
        /// How the last attempt failed.
        reason: String,
    },
    /// The deadline passed while waiting for other clients.
    #[error("timed out {reason}")]
    #[non_exhaustive]
    Timeout {
        /// What was being waited for.
        reason: String,
    },
    /// No server has room. The tree is whole, and reads and deletes still work, though not in a
    /// transaction of several keys.
    #[error(
        "the pool is full: no server has room for a block of {bytes} bytes ({holders}); \
         delete entries, or add a memory server"
    )]
    #[non_exhaustive]
    PoolFull {
        /// The size of the block that was needed.
        bytes: u32,
        /// What holds the memory.
        holders: String,
    },
    /// The call needs memory that a server no longer has.
    #[error("data lost on node {node}: {reason}")]
    #[non_exhaustive]
    DataLost {
        /// The server's id.
        node: u16,
        /// What happened, and what to do.
        reason: String,
    },
    /// The pool holds something that no correct client writes.
    #[error("the pool is damaged: {reason}")]
    #[non_exhaustive]
    Corrupt {
        /// What was found, and where.
        reason: String,
    },
    /// A stored key or value is not of the type that a [typed view](crate::typed) gives it.
    #[error("cannot read the entry {key:?}: {reason}")]
    #[non_exhaustive]
    Undecodable {
        /// The entry's key, as it is stored.
        key: crate::Bytes,
        /// Which part does not fit which type, and why.
        reason: String,
    },
    /// A write was sent and not acknowledged. It was applied whole or not at all, and is never
    /// sent again.
    #[error("the outcome of a write to node {node} is unknown: {reason}")]
    #[non_exhaustive]
    OutcomeUnknown {
        /// The server's id.
        node: u16,
        /// Why no acknowledgement came.
        reason: String,
    },
    /// The call or the bulk load had begun when the process forked, and this is the child. The
    /// parent goes on with it, so a write may yet be applied.
    #[error("this began before a fork and goes on only in the parent; start it again in the child")]
    Forked,
    /// [`put_many`](crate::Tree::put_many) failed after it had written some of its entries.
    #[error("{cause} (the first {written} entries were written, and later ones may have been)")]
    #[non_exhaustive]
    Partial {
        /// How many entries, from the start, were certainly written.
        written: usize,
        /// What stopped it.
        cause: Box<Error>,
    },
    /// A delete of many keys failed after it had deleted some. It can simply be run again.
    #[error("{cause} (at least {deleted} keys were deleted)")]
    #[non_exhaustive]
    PartlyDeleted {
        /// How many keys were certainly deleted.
        deleted: u64,
        /// What stopped it.
        cause: Box<Error>,
    },
    /// Other writes kept getting in the way of a transaction or an update, which changed nothing.
    #[error("gave up after {runs} runs, because other writes kept changing the same keys")]
    #[non_exhaustive]
    Conflict {
        /// How often its closure was run.
        runs: u32,
    },
}

impl Error {
    /// Whether the failed write may have been applied all the same.
    pub fn is_outcome_unknown(&self) -> bool {
        matches!(
            self,
            Self::OutcomeUnknown { .. }
                | Self::Partial { .. }
                | Self::PartlyDeleted { .. }
                | Self::Forked
        )
    }

    /// Whether the cause is in the caller's arguments, and not in the cluster.
    pub fn is_invalid_input(&self) -> bool {
        matches!(
            self,
            Self::KeyTooLong { .. }
                | Self::ValueTooLong { .. }
                | Self::InvalidArgument { .. }
                | Self::Unsorted { .. }
                | Self::TreeExists { .. }
        )
    }

    /// The cause of a refusal, whether this error is one or a [`Partial`](Self::Partial) that
    /// one stopped.
    ///
    /// ```
    /// # let cluster = memory_server::LocalCluster::start(1)?;
    /// let error = farleaf::Client::builder().secret("guess").connect(cluster.url()).unwrap_err();
    /// assert_eq!(error.refusal(), Some(farleaf::Refusal::Secret));
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn refusal(&self) -> Option<Refusal> {
        match self {
            Self::Refused { kind, .. } => Some(*kind),
            Self::Partial { cause, .. } | Self::PartlyDeleted { cause, .. } => cause.refusal(),
            _ => None,
        }
    }

    pub(crate) fn refused(kind: Refusal, reason: impl ToString) -> Self {
        Self::Refused { kind, reason: reason.to_string() }
    }

    /// A server has broken the protocol.
    pub(crate) fn protocol(reason: impl ToString) -> Self {
        Self::refused(Refusal::Protocol, reason)
    }

    pub(crate) fn invalid(reason: impl ToString) -> Self {
        Self::InvalidArgument { reason: reason.to_string() }
    }

    pub(crate) fn corrupt(reason: impl ToString) -> Self {
        Self::Corrupt { reason: reason.to_string() }
    }
}
