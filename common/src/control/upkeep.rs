//! The messages of upkeep: sweeps and moves beside working clients, and seeing who holds what.
//!
//! One session at a time runs a *round* on a server. The round ends with that session.

use borsh::{BorshDeserialize, BorshSerialize};

use super::FabricKind;
use super::codec::{put_text, take_text};
use crate::ids::SessionId;

/// The most sessions in one reply.
pub const MAX_VISITORS_PER_MESSAGE: usize = 128;

/// Some bytes of a pool.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, BorshSerialize, BorshDeserialize)]
pub struct Extent {
    /// Where they start.
    pub offset: u64,
    /// How many there are.
    pub bytes: u32,
}

/// A request of upkeep. Unless it says otherwise, it is answered by [`Done`](super::Reply::Done).
#[derive(Clone, Debug, PartialEq, Eq, BorshSerialize, BorshDeserialize)]
pub enum Chore {
    /// Says whose session this is.
    Introduce {
        /// Its host's name.
        #[borsh(serialize_with = "put_text", deserialize_with = "take_text")]
        host: String,
        /// Its process there.
        pid: u32,
    },
    /// Says how many bytes of blocks the session holds idle.
    Idle(u64),
    /// Says that the session has given back all that it held.
    Leave,
    /// Says that the session has let go of blocks which it could not free.
    Abandon,
    /// Answered by [`Finding::Figures`].
    Figures,
    /// Asks for the sessions that follow this one. Answered by [`Finding::Visitors`].
    Visitors(SessionId),
    /// Asks which of these are not just one lent block. Answered by [`Finding::Extents`].
    Audit(Vec<Extent>),
    /// Says that the session has passed the barrier with this number.
    Pass(u64),
    /// Names the blocks of a bulk load, which any round must keep. A server that is being drained
    /// answers [`Finding::Busy`].
    Spare(Vec<Extent>),
    /// Has the server lend again from half of what a round has had it withhold.
    Reopen,
    /// Begins a round. Answered by [`Finding::Begun`] or [`Finding::Busy`].
    Begin {
        /// The number that node 0 gave it, or zero to node 0.
        number: u64,
        /// Whether sessions must stop using the blocks that they hold now.
        is_strict: bool,
        /// Whether an operator asked for it. Such a round ends one that nobody asked for.
        is_asked: bool,
    },
    /// Raises a barrier for every unfinished session. Answered as [`Awaited`](Self::Awaited) is.
    Barrier {
        /// Whether the trees have been walked, so that no bulk load need be waited for.
        is_last: bool,
    },
    /// Asks who has yet to pass the barrier. Answered by [`Finding::Visitors`], with at most one.
    Awaited,
    /// Names blocks that a tree holds.
    Keep(Vec<Extent>),
    /// Asks for the blocks from this offset on that are older than the round, and not kept.
    /// Answered by [`Finding::Extents`].
    Leaks(u64),
    /// Erases and frees those of these blocks that are still leaks. Answered by
    /// [`Swept`](super::Reply::Swept).
    Reap(Vec<u64>),
    /// Has the server lend nothing until the round ends.
    Shut,
    /// Has it pick sparse stretches of its heap, and lend nothing there until the round ends.
    /// Answered by [`Finding::Extents`].
    Withhold {
        /// The offset from which to look.
        from: u64,
        /// A hole that is shorter than this counts as useless.
        wanted_bytes: u32,
    },
    /// Has a server that is shut lend nothing ever again.
    Retire,
    /// Ends the round.
    End {
        /// If it was a whole sweep, how many bytes of leaks it found and did not free.
        leaked_bytes: Option<u64>,
    },
}

/// What a server answers to a [`Chore`].
#[derive(Clone, Debug, PartialEq, Eq, BorshSerialize, BorshDeserialize)]
pub enum Finding {
    /// The round has begun, and has this number.
    Begun(u64),
    /// The round cannot begin or go on, for this reason.
    Busy(#[borsh(serialize_with = "put_text", deserialize_with = "take_text")] String),
    /// How the pool stands.
    Figures(Figures),
    /// Some sessions, in order.
    Visitors(Vec<Visitor>),
    /// Some parts of the pool, in order.
    Extents {
        /// The parts.
        extents: Vec<Extent>,
        /// The offset from which to ask again, if there may be more.
        next: Option<u64>,
    },
}

/// What holds a pool's heap, in bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, BorshSerialize, BorshDeserialize)]
pub struct Figures {
    /// The blocks that are lent.
    pub used: u64,
    /// The rest.
    pub free: u64,
    /// Of those lent, what sessions last said that they hold idle.
    pub leased: u64,
    /// Of those lent, an estimate of what sessions have left behind since the last sweep.
    pub leaked: u64,
    /// Of the free bytes, those in holes too short for a node.
    pub unusable: u64,
    /// Of the free bytes, those that a compaction is keeping from use.
    pub withheld: u64,
    /// Whether enough has changed since the last compaction for another to be worth trying.
    pub may_compact: bool,
    /// Whether it lends nothing, because it is being drained or has been.
    pub is_shut: bool,
    /// Whether it lends nothing until a sweep has rebuilt its tables.
    pub is_rebuilding: bool,
}

/// An unfinished session.
#[derive(Clone, Debug, Default, PartialEq, Eq, BorshSerialize, BorshDeserialize)]
pub struct Visitor {
    /// Its number.
    pub session: SessionId,
    /// How its verbs travel, unless it is older than this run of the server.
    pub fabric: Option<FabricKind>,
    /// Its host's name or address, or nothing.
    #[borsh(serialize_with = "put_text", deserialize_with = "take_text")]
    pub host: String,
    /// Its process, if that is known.
    pub pid: Option<u32>,
    /// When it was opened, in milliseconds since 1970 by the server's clock, or zero.
    pub opened_millis: u64,
    /// What it last said that it holds idle.
    pub idle_bytes: u64,
    /// Whether it speaks only the first version, and so passes no barrier.
    pub is_old: bool,
}

/// The part of a [`Notice`](super::Notice) that is about upkeep.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, BorshSerialize, BorshDeserialize)]
pub struct Season {
    /// The number of the last strict round to begin here.
    pub number: u64,
    /// Whether a round is under way.
    pub is_running: bool,
    /// While a strict one is, the least incarnation that has been lent since it began; or zero.
    pub floor: u64,
    /// The barrier that is up, or zero.
    pub barrier: u64,
    /// Whether that is the round's last.
    pub is_last: bool,
    /// Whether any blocks may have been leaked.
    pub has_leaks: bool,
    /// Whether so many may have been that a sweep is due.
    pub needs_sweep: bool,
    /// Whether so much of the free memory is in pieces that a compaction is due.
    pub needs_compaction: bool,
    /// Whether the pool has been drained, and no tree names any of it.
    pub is_retired: bool,
}

impl std::fmt::Display for Visitor {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match (self.pid, &*self.host) {
            (None, "") => write!(f, "{}", self.session),
            (Some(pid), "") => write!(f, "{} (process {pid})", self.session),
            (None, host) => write!(f, "{} (from {host})", self.session),
            (Some(pid), host) => write!(f, "{} (process {pid} on {host})", self.session),
        }
    }
}
