//! What the servers of one group say to each other. Each call gets one answer, in order.

use std::ops::Range;

use borsh::{BorshDeserialize, BorshSerialize};

use super::codec::{put_text, take_text};
use super::group::{Member, Post, View};
use super::wire::Message;
use crate::ids::{CopyId, SessionId};

/// The most bytes of a pool that one message carries, give or take one change.
pub const CHUNK_BYTES: usize = 1 << 20;
/// The longest message between servers.
const MAX_PEER_FRAME_BYTES: usize = 2 * CHUNK_BYTES;

/// Bytes of a pool: whole words.
#[derive(Clone, Debug, Default, PartialEq, Eq, BorshSerialize)]
pub struct Words(pub Vec<u8>);

/// One step of the primary's journal. Any prefix of the journal leaves a pool that can be served.
#[derive(Clone, Debug, PartialEq, Eq, BorshSerialize, BorshDeserialize)]
pub enum Change {
    /// The primary stored these words, in order.
    Stored {
        /// Where the first went.
        offset: u64,
        /// The words.
        words: Words,
    },
    /// These granules are about to be lent.
    Taken(Range<u64>),
    /// These granules are free.
    Freed(Range<u64>),
    /// A session has been opened, and its client may now connect.
    Opened {
        /// Its number.
        session: SessionId,
        /// Its place in the session table.
        place: u32,
    },
    /// A node as the primary has it, in place of whatever an unfinished write left.
    Image {
        /// A fenced session, whose log makes the write whole.
        session: SessionId,
        /// That session's place.
        place: u32,
        /// Where the node is.
        offset: u64,
        /// The node.
        words: Words,
    },
    /// For a joiner: to poison these granules. Their bits and their holes follow.
    Surveyed(Range<u64>),
    /// For a joiner: clients write to it from here on.
    Mirrored,
}

/// What a server asks of another.
#[derive(Clone, Debug, PartialEq, Eq, BorshSerialize, BorshDeserialize)]
pub enum Call {
    /// Has a mirror fence all its sessions and follow the caller. Answered by [`Answer::Following`].
    Begin(View),
    /// Has a spare erase its pool and follow the caller. Answered by [`Answer::Copy`].
    Join {
        /// The caller's view.
        view: View,
        /// The sequence of the caller's last batch.
        sequence: u64,
    },
    /// Says that the primary is alive, and how the group stands.
    Ping {
        /// Its view.
        view: View,
        /// Its group's servers.
        posts: Vec<Post>,
    },
    /// The next batch of the journal.
    Apply {
        /// One more than that of the last.
        sequence: u64,
        /// What to do.
        changes: Vec<Change>,
    },
    /// Has sessions fenced and their logs replayed. Answered by [`Answer::Notes`].
    Settle {
        /// The sessions.
        sessions: Vec<SessionId>,
        /// The locks whose notes are wanted.
        locks: Vec<u32>,
    },
    /// Part of the heap, for a joiner to put wherever it still has poison.
    Fill {
        /// Where it starts.
        offset: u64,
        /// What the primary has there.
        words: Words,
    },
    /// Tells a joiner that it holds everything.
    Seal,
    /// A spare tells the primary that it is ready to join.
    Offer(Member),
    /// A follower that is stopping asks to be let go.
    Leave(CopyId),
    /// Asks who a server is. Answered by [`Answer::Copy`].
    Who,
}

/// A server's answer to a [`Call`].
#[derive(Clone, Debug, PartialEq, Eq, BorshSerialize, BorshDeserialize)]
pub enum Answer {
    /// It was carried out.
    Done,
    /// How far a mirror has got in the journal.
    Following {
        /// The sequence of its last batch.
        sequence: u64,
        /// That batch.
        last: Vec<Change>,
    },
    /// The offsets that the notes hold.
    Notes(Vec<u64>),
    /// Which copy the server holds.
    Copy {
        /// Its id.
        copy: CopyId,
        /// Whether it is at work as a primary or a mirror.
        is_working: bool,
    },
    /// It was not carried out.
    Refused {
        /// The cause.
        #[borsh(serialize_with = "put_text", deserialize_with = "take_text")]
        why: String,
        /// The latest view that the server knows.
        view: View,
    },
}

impl Message for Call {
    const MAX_BYTES: usize = MAX_PEER_FRAME_BYTES;
}

impl Message for Answer {
    const MAX_BYTES: usize = MAX_PEER_FRAME_BYTES;
}
