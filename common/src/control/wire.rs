//! The frames that follow the handshake: a 32-bit length, and then one message.

use borsh::{BorshDeserialize, BorshSerialize};

use super::codec::{put_text, take_text};
use super::group::Group;
use super::{FabricKind, Grant, Notice, Reply, Request, ServerInfo};
use crate::ids::{MAX_POOL_BYTES, SessionId};
use crate::redo::SLOT_BYTES;

/// The longest message, which has room for the longest list of blocks.
pub const MAX_FRAME_BYTES: usize = 132 << 10;
/// The longest text in a message. A longer one is cut.
pub const MAX_TEXT_BYTES: usize = 1024;

/// What is wrong with a peer's message.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("a control message is malformed: {0}")]
pub struct Malformed(pub &'static str);

/// What a client sends.
#[derive(Clone, Debug, PartialEq, Eq, BorshSerialize, BorshDeserialize)]
#[borsh(use_discriminant = true)]
#[repr(u8)]
pub enum ToServer {
    /// Makes this connection the control connection of a new session.
    Open {
        /// How its verbs will travel.
        fabric: FabricKind,
        /// What that fabric's server side needs to know.
        payload: Vec<u8>,
    } = 1,
    /// Makes this connection a data connection of an open tcp session.
    Join {
        /// The session.
        session: SessionId,
        /// The payload that it was opened with, which no other session or server has.
        ticket: Vec<u8>,
    },
    /// Asks for a [`ToClient::Reply`].
    Request(Request),
    /// Renews the lease, as any other message also does.
    Heartbeat,
    /// Ends the session. The server closes the connection once it has finished the session.
    Goodbye,
    /// As [`Open`](Self::Open), to a follower, for a session that its primary has opened.
    Follow {
        /// The session.
        session: SessionId,
        /// How its verbs will travel.
        fabric: FabricKind,
        /// What that fabric's server side needs to know.
        payload: Vec<u8>,
    },
    /// Makes this a connection between two servers of a group, on which [calls](super::peer) follow.
    Peer,
}

/// What a server sends.
#[derive(Clone, Debug, PartialEq, Eq, BorshSerialize, BorshDeserialize)]
#[borsh(use_discriminant = true)]
#[repr(u8)]
pub enum ToClient {
    /// The first message on every connection.
    Welcome(Welcome) = 1,
    /// Answers [`ToServer::Open`].
    Opened {
        /// What the session may use.
        grant: Grant,
        /// What the fabric's client side needs to know.
        payload: Vec<u8>,
    },
    /// Answers [`ToServer::Join`]. All that follows on this connection belongs to the tcp fabric.
    Joined,
    /// Answers [`ToServer::Request`].
    Reply(Reply),
    /// The server refuses a session, or has ended it, and closes the connection.
    Closing {
        /// The cause and the cure.
        #[borsh(serialize_with = "put_text", deserialize_with = "take_text")]
        why: String,
        /// Whether trying again unchanged may work.
        retry: bool,
    },
    /// May come at any time in a session, from [`Version::Second`](super::Version::Second) on.
    Notice(Notice),
    /// In place of [`Welcome`](Self::Welcome), from a server of a replicated node.
    GroupWelcome(Welcome, Group),
}

/// What a server tells each client that has passed the handshake.
#[derive(Clone, Debug, PartialEq, Eq, BorshSerialize, BorshDeserialize)]
pub struct Welcome {
    /// Who it is and how it stands.
    pub info: ServerInfo,
    /// How long a tcp or rdma session may stay silent.
    pub lease_millis: u32,
    /// The abstract Unix socket on which it opens shm sessions, if it does.
    #[borsh(serialize_with = "put_text", deserialize_with = "take_text")]
    pub shm_socket: String,
    /// What an rdma client needs to choose its own device, if it serves rdma.
    pub advert: Vec<u8>,
}

/// A message in either direction.
pub trait Message: BorshSerialize + BorshDeserialize {
    /// The length of the longest.
    const MAX_BYTES: usize;

    /// The length of the body that follows a frame's first four bytes.
    fn body_bytes(prefix: [u8; 4]) -> Result<usize, Malformed> {
        let length = u32::from_le_bytes(prefix) as usize;
        if length > Self::MAX_BYTES { Err(Malformed("it is too long")) } else { Ok(length) }
    }

    /// The message as a frame, with its length in front.
    fn encode(&self) -> Vec<u8> {
        let mut frame = vec![0; 4];
        self.serialize(&mut frame).expect("a vector takes every write");
        let length = frame.len() as u32 - 4;
        frame[..4].copy_from_slice(&length.to_le_bytes());
        frame
    }

    /// The message in a frame's `body`, which may be any bytes.
    fn decode(body: &[u8]) -> Result<Self, Malformed> {
        borsh::from_slice(body)
            .map_err(|_| Malformed("it has the wrong length or an impossible value"))
    }
}

impl Message for ToServer {
    const MAX_BYTES: usize = MAX_FRAME_BYTES;
}

impl Message for ToClient {
    const MAX_BYTES: usize = MAX_FRAME_BYTES;
}

impl Grant {
    /// Whether a server with a pool of `pool_bytes` could rightly have granted this.
    pub fn is_possible(&self, pool_bytes: u64) -> bool {
        let inside = |offset: u64, len: u64| {
            offset.is_multiple_of(8) && offset.checked_add(len).is_some_and(|end| end <= pool_bytes)
        };
        pool_bytes <= MAX_POOL_BYTES
            && self.session.0 != 0
            && self.lock_count.is_power_of_two()
            && inside(0, u64::from(self.lock_count) * 8)
            && (1..=64).contains(&self.log_slots)
            && inside(self.log_offset, u64::from(self.log_slots) * SLOT_BYTES as u64)
            && inside(self.roots_offset, 64)
    }
}

#[cfg(test)]
mod tests {
    use std::fmt::Debug;

    use super::*;
    use crate::block::{Lent, Returned, Tag};
    use crate::control::group::{Member, PoolSpec, Post, Role, View};
    use crate::control::peer::{Answer, CHUNK_BYTES, Call, Change, Words};
    use crate::control::upkeep::{
        Chore, Extent, Finding, MAX_VISITORS_PER_MESSAGE, Season, Visitor,
    };
    use crate::control::{MAX_BLOCKS_PER_MESSAGE, MAX_ORDERS, Order, SessionState};
    use crate::ids::{CopyId, Incarnation, NodeId, PoolId};

    /// Checks the round trip, and that whatever a cut or changed frame decodes to is encoded so.
    fn survives<M: Message + PartialEq + Debug>(message: M) {
        let frame = message.encode();
        let body = &frame[4..];
        assert_eq!(M::body_bytes(*frame.first_chunk().unwrap()), Ok(body.len()));
        assert_eq!(M::decode(body), Ok(message));
        for at in 0..body.len().min(128) {
            assert!(M::decode(&body[..at]).is_err());
            for flip in [1, 0x80] {
                let mut changed = body.to_vec();
                changed[at] ^= flip;
                if let Ok(other) = M::decode(&changed) {
                    assert_eq!(other.encode()[4..], changed);
                }
            }
        }
    }

    #[test]
    fn every_message_survives_the_wire() {
        let session = SessionId(7);
        let requests = [
            Request::Allocate { size: 1088, count: 3 },
            Request::Free(vec![Returned { offset: 64, tag: Tag::from_bits(9) }]),
            Request::Inquire(session),
            Request::BeginSweep,
            Request::Keep(vec![1, 2]),
            Request::FinishSweep,
            Request::AbortSweep,
            Request::AllocateMany(vec![Order { size: 32, count: 4 }; 2]),
            Request::Recall,
            Request::CheckRecall { recall: 3, give_up: true },
            Request::AnswerRecall,
            Request::Followers,
            Request::ClaimRoot { index: 1, value: 2 },
            Request::Renew,
            Request::Surrender,
            Request::SwitchOver,
            Request::DropView { node: NodeId(3), pool: PoolId(4) },
            Request::Chore(Chore::Begin { number: 1, is_strict: true, is_asked: false }),
            Request::Chore(Chore::Keep(vec![
                Extent { offset: 8, bytes: 32 };
                MAX_BLOCKS_PER_MESSAGE
            ])),
        ];
        requests.into_iter().map(ToServer::Request).for_each(survives);
        survives(ToServer::Open { fabric: FabricKind::Rdma, payload: vec![1, 2] });
        survives(ToServer::Join { session, ticket: vec![3] });
        survives(ToServer::Heartbeat);
        survives(ToServer::Goodbye);
        survives(ToServer::Follow { session, fabric: FabricKind::Tcp, payload: vec![] });
        survives(ToServer::Peer);

        let block = Lent { offset: 64, incarnation: Incarnation(5) };
        let replies = [
            Reply::Done,
            Reply::Blocks { blocks: vec![block; MAX_BLOCKS_PER_MESSAGE], free_bytes: 8 },
            Reply::Session(SessionState::Unfinished { pid: Some(4) }),
            Reply::Session(SessionState::Finished),
            Reply::Swept { blocks: 1, bytes: 2 },
            Reply::Refused("nö".into()),
            Reply::Lots {
                lots: vec![vec![block; MAX_BLOCKS_PER_MESSAGE / MAX_ORDERS]; MAX_ORDERS],
                free_bytes: 8,
            },
            Reply::Recalling { recall: 3, awaited: 2 },
            Reply::Followers {
                addresses: vec!["a:1".into()],
                whole: 1,
                notes_offset: 8,
                copies_short: 1,
            },
            Reply::Root(3),
            Reply::Promised { nanos: 4 },
            Reply::Found(Finding::Visitors(vec![
                Visitor {
                    host: "h".repeat(256),
                    pid: Some(1),
                    ..Visitor::default()
                };
                MAX_VISITORS_PER_MESSAGE
            ])),
        ];
        replies.into_iter().map(ToClient::Reply).for_each(survives);
        let grant = Grant { session, lock_count: 4, log_offset: 64, log_slots: 1, roots_offset: 0 };
        survives(ToClient::Opened { grant, payload: vec![] });
        survives(ToClient::Joined);
        let season = Season { number: 1, floor: 2, barrier: 3, is_last: true, ..Season::default() };
        let notice = Notice { sessions: 2, free_bytes: 8, recall: 3, leave: true, season };
        survives(ToClient::Notice(notice));
        let info = ServerInfo {
            node: NodeId(1),
            cluster: "c".into(),
            pool: PoolId(2),
            address: "a:1".into(),
            fabrics: vec![FabricKind::Shm, FabricKind::Tcp],
            pages: "plain pages".into(),
            locks_on_chip: true,
            pool_bytes: 3,
            used_bytes: 4,
            free_bytes: 5,
            sessions: 6,
            group: None,
        };
        survives(ToClient::Welcome(Welcome {
            info,
            lease_millis: 9,
            shm_socket: "s".into(),
            advert: vec![1],
        }));
    }

    #[test]
    fn every_message_between_servers_survives_the_wire() {
        let (copy, session, words) = (CopyId(1), SessionId(2), Words(vec![3; 16]));
        let primary = Member { copy, address: "a:1".into(), host: "a".into(), machine: 4 };
        let pool = PoolSpec {
            id: PoolId(5),
            bytes: 6,
            page_bytes: 7,
            lock_count: 8,
            log_slots: 9,
            max_sessions: 10,
        };
        let posts = vec![Post { member: primary.clone(), role: Role::Joining, percent: 50 }];
        let view = View { epoch: 11, pool, mirrors: vec![primary.clone()], primary };
        let changes = vec![
            Change::Stored { offset: 8, words: words.clone() },
            Change::Taken(1..2),
            Change::Freed(1..2),
            Change::Opened { session, place: 1 },
            Change::Image { session, place: 1, offset: 8, words },
            Change::Surveyed(1..2),
            Change::Mirrored,
        ];
        survives(Call::Begin(view.clone()));
        survives(Call::Join { view: view.clone(), sequence: 1 });
        survives(Call::Ping { view: view.clone(), posts });
        survives(Call::Apply { sequence: 1, changes: changes.clone() });
        survives(Call::Settle { sessions: vec![session], locks: vec![1] });
        survives(Call::Fill { offset: 8, words: Words(vec![1; CHUNK_BYTES]) });
        survives(Call::Offer(view.primary.clone()));
        [Call::Seal, Call::Leave(copy), Call::Who].into_iter().for_each(survives);
        survives(Answer::Done);
        survives(Answer::Following { sequence: 1, last: changes });
        survives(Answer::Notes(vec![8]));
        survives(Answer::Copy { copy, is_working: true });
        survives(Answer::Refused { why: "no".into(), view });
    }

    #[test]
    fn the_encoding_is_fixed() {
        let frame = ToServer::Request(Request::Allocate { size: 0x440, count: 2 }).encode();
        assert_eq!(frame, [10, 0, 0, 0, 3, 1, 0x40, 4, 0, 0, 2, 0, 0, 0]);
        let frame = ToServer::Open { fabric: FabricKind::Tcp, payload: vec![7] }.encode();
        assert_eq!(frame[4..], [1, 3, 1, 0, 0, 0, 7]);
        let frame = ToClient::Reply(Reply::Session(SessionState::Unfinished { pid: Some(9) }));
        assert_eq!(frame.encode()[4..], [4, 3, 1, 1, 9, 0, 0, 0]);
        let frame = ToClient::Closing { why: "é".into(), retry: true }.encode();
        assert_eq!(frame[4..], [5, 2, 0, 0, 0, 0xc3, 0xa9, 1]);
    }

    #[test]
    fn limits_hold_and_text_is_made_harmless() {
        assert!(ToServer::body_bytes([0xff; 4]).is_err());
        assert!(ToServer::decode(&[3, 5, 0xff, 0xff, 0xff, 0xff]).is_err());
        let frame = ToClient::Closing { why: "\x1b[2Jé".repeat(999), retry: true }.encode();
        let Ok(ToClient::Closing { why, .. }) = ToClient::decode(&frame[4..]) else { panic!() };
        assert!(why.starts_with(" [2Jé") && why.len() <= MAX_TEXT_BYTES);
    }
}
