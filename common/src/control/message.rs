//! The control messages, apart from how they are encoded.

use std::fmt;

use borsh::{BorshDeserialize, BorshSerialize};

use super::codec::{put_text, take_text};
use super::group::Group;
use super::upkeep::{Chore, Finding, Season};
use crate::block::{Lent, Returned};
use crate::ids::{NodeId, PoolId, SessionId};

/// The most blocks that one request or reply may list.
pub const MAX_BLOCKS_PER_MESSAGE: usize = 8192;

/// The most bytes that one request is given, so that it holds up other sessions only briefly.
pub const MAX_LENT_BYTES: u32 = 16 << 20;
/// The most orders in one request.
pub const MAX_ORDERS: usize = 256;

/// A version of the control protocol and of the fabrics' own.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Version {
    /// What release 0.1 speaks.
    First = 1,
    /// Adds [`Notice`], recalls, [`Request::AllocateMany`], replication and upkeep.
    Second = 2,
}

impl Version {
    /// What this build speaks unless the other end cannot.
    pub const LATEST: Self = Self::Second;

    /// The version with this number, if this build speaks it.
    pub fn numbered(number: u32) -> Option<Self> {
        [Self::First, Self::Second].into_iter().find(|&version| version as u32 == number)
    }
}

/// How verbs reach a server's memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum FabricKind {
    /// InfiniBand or RoCE: the NIC runs the verbs.
    Rdma,
    /// One host: the client runs the verbs on a shared mapping.
    Shm,
    /// Any network: a server thread runs the verbs.
    Tcp,
    /// The simulator.
    #[doc(hidden)]
    Sim,
}

impl fmt::Display for FabricKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Rdma => "rdma",
            Self::Shm => "shm",
            Self::Tcp => "tcp",
            Self::Sim => "sim",
        })
    }
}

/// Who a server is and how it stands. Asking for this needs no session.
#[derive(Clone, Debug, PartialEq, Eq, BorshSerialize, BorshDeserialize)]
pub struct ServerInfo {
    /// Its number in the cluster.
    pub node: NodeId,
    /// The cluster's name.
    #[borsh(serialize_with = "put_text", deserialize_with = "take_text")]
    pub cluster: String,
    /// The pool it lends.
    pub pool: PoolId,
    /// The `host:port` at which it expects other hosts to reach it.
    #[borsh(serialize_with = "put_text", deserialize_with = "take_text")]
    pub address: String,
    /// The fabrics it offers.
    pub fabrics: Vec<FabricKind>,
    /// What backs the pool, such as "2 MiB hugepages".
    #[borsh(serialize_with = "put_text", deserialize_with = "take_text")]
    pub pages: String,
    /// Whether the lock table is in the NIC's own memory.
    pub locks_on_chip: bool,
    /// The size of the whole pool.
    pub pool_bytes: u64,
    /// The sum of the sizes of the blocks that are handed out.
    pub used_bytes: u64,
    /// What is left for blocks.
    pub free_bytes: u64,
    /// Sessions that are open, or ended but not yet finished.
    pub sessions: u32,
    /// The servers that hold copies of its node, if that is replicated.
    #[borsh(skip)]
    pub group: Option<Group>,
}

/// What a new session may use.
#[derive(Clone, Copy, Debug, PartialEq, Eq, BorshSerialize, BorshDeserialize)]
pub struct Grant {
    /// The session's number.
    pub session: SessionId,
    /// How many words the lock table has: a power of two, the same for a pool's whole life.
    pub lock_count: u32,
    /// The offset of this session's log slots, each [`SLOT_BYTES`](crate::redo::SLOT_BYTES) long.
    pub log_offset: u64,
    /// How many log slots there are, from 1 to 64.
    pub log_slots: u32,
    /// The offset of eight words that start as zero and that only clients change, by CAS.
    pub roots_offset: u64,
}

/// What a session asks of its server. A server answers requests in the order it gets them.
#[derive(Clone, Debug, PartialEq, Eq, BorshSerialize, BorshDeserialize)]
#[borsh(use_discriminant = true)]
#[repr(u8)]
pub enum Request {
    /// Asks for up to `count` blocks that hold `size` bytes each. Answered by [`Reply::Blocks`].
    Allocate {
        /// The bytes that each block must hold.
        size: u32,
        /// The most blocks wanted.
        count: u32,
    } = 1,
    /// Gives blocks back. Answered by [`Reply::Done`].
    Free(Vec<Returned>),
    /// Asks what became of the holder of a lock. Answered by [`Reply::Session`].
    Inquire(SessionId),
    /// Starts a sweep, if this is the server's only unfinished session. No session is admitted
    /// until the sweep or this session ends. Answered by [`Reply::Done`].
    BeginSweep,
    /// Names, by offset, blocks that the sweep must keep. Answered by [`Reply::Done`].
    Keep(Vec<u64>),
    /// Frees every block that was not kept, after zeroing as much of it as a node could fill.
    /// Answered by [`Reply::Swept`].
    FinishSweep,
    /// Ends a sweep and frees nothing. Answered by [`Reply::Done`].
    AbortSweep,
    /// Asks for blocks of several sizes, which are served in order. Answered by [`Reply::Lots`].
    AllocateMany(Vec<Order>),
    /// Has every other session told to give back the blocks that it holds idle. Answered at once,
    /// by [`Reply::Recalling`].
    Recall,
    /// Asks how a recall stands. Answered by [`Reply::Recalling`].
    CheckRecall {
        /// Its number.
        recall: u64,
        /// Whether to have no recall wait for those that are still awaited, until they answer.
        give_up: bool,
    },
    /// Says that the blocks which a [`Notice`] recalled are back. Answered by [`Reply::Done`].
    AnswerRecall,
    /// Asks a primary where else this session must write. Answered by [`Reply::Followers`].
    Followers,
    /// Sets a root word of a replicated pool unless it is set. Answered by [`Reply::Root`].
    ClaimRoot {
        /// Which of the eight.
        index: u8,
        /// What to put there.
        value: u64,
    },
    /// Asks a follower to promise that it will not serve clients for a while. Answered by
    /// [`Reply::Promised`].
    Renew,
    /// Releases a follower from its promises to this session. Answered by [`Reply::Done`].
    Surrender,
    /// Has a primary hand its place to a mirror. Answered at once, by [`Reply::Done`].
    SwitchOver,
    /// A request of upkeep.
    Chore(Chore),
    /// Has a primary delete the view of another node, which has been retired. Answered by
    /// [`Reply::Done`].
    DropView {
        /// That node.
        node: NodeId,
        /// Its pool. The view of any other is left alone.
        pool: PoolId,
    },
}

/// A request for blocks of one size.
#[derive(Clone, Copy, Debug, PartialEq, Eq, BorshSerialize, BorshDeserialize)]
pub struct Order {
    /// The bytes that each block must hold.
    pub size: u32,
    /// The most blocks wanted.
    pub count: u32,
}

/// What a server tells a session unasked. Each notice replaces the one before.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, BorshSerialize, BorshDeserialize)]
pub struct Notice {
    /// How many sessions share the pool, to within a quarter.
    pub sessions: u32,
    /// Roughly what the pool has left.
    pub free_bytes: u64,
    /// The last recall that was aimed at this session, or zero. When it changes, the session gives
    /// back what it holds idle and sends [`Request::AnswerRecall`].
    pub recall: u64,
    /// Whether the session should finish its writes and end, because its group is about to change.
    pub leave: bool,
    /// What upkeep is under way, or due.
    pub season: Season,
}

/// A server's answer to a [`Request`].
#[derive(Clone, Debug, PartialEq, Eq, BorshSerialize, BorshDeserialize)]
#[borsh(use_discriminant = true)]
#[repr(u8)]
pub enum Reply {
    /// The request was carried out.
    Done = 1,
    /// The blocks handed out: fewer than asked as the pool runs low, and none when it is full.
    Blocks {
        /// The blocks.
        blocks: Vec<Lent>,
        /// What the pool has left.
        free_bytes: u64,
    },
    /// The state of the session that was asked about.
    Session(SessionState),
    /// What a sweep freed.
    Swept {
        /// How many blocks.
        blocks: u64,
        /// The sum of their sizes.
        bytes: u64,
    },
    /// The request was not carried out, for this reason.
    Refused(#[borsh(serialize_with = "put_text", deserialize_with = "take_text")] String),
    /// As [`Blocks`](Self::Blocks), for several orders.
    Lots {
        /// The blocks for each order.
        lots: Vec<Vec<Lent>>,
        /// What the pool has left.
        free_bytes: u64,
    },
    /// How a recall stands.
    Recalling {
        /// Its number.
        recall: u64,
        /// How many sessions have yet to answer.
        awaited: u32,
    },
    /// The servers that each write must reach before the primary, for as long as the session lasts.
    Followers {
        /// Their addresses.
        #[borsh(serialize_with = "put_text", deserialize_with = "take_text")]
        addresses: Vec<String>,
        /// How many of them, from the first, hold everything by now.
        whole: u8,
        /// The offset of the table in which a write leaves its note.
        notes_offset: u64,
        /// How many more whole copies the node needs before entries may be written.
        copies_short: u8,
    },
    /// What a root word now holds.
    Root(u64),
    /// A follower's promise, which counts from when it was asked for.
    Promised {
        /// How long it lasts. Zero is no promise.
        nanos: u64,
    },
    /// The answer to a [`Chore`].
    Found(Finding),
}

/// Whether a session can still write.
#[derive(Clone, Copy, Debug, PartialEq, Eq, BorshSerialize, BorshDeserialize)]
#[borsh(use_discriminant = true)]
#[repr(u8)]
pub enum SessionState {
    /// It may still write, so its locks stand.
    Unfinished {
        /// The client's process, if it is on the server's host.
        pid: Option<u32>,
    } = 1,
    /// It is fenced and its redo records are replayed: anyone may take its locks.
    Finished,
}
