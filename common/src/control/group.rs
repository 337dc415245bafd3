//! The servers that hold copies of one node: who they are, and what they tell clients of that.

use std::fmt;

use borsh::{BorshDeserialize, BorshSerialize};

use super::codec::{put_text, take_text};
use crate::ids::{CopyId, PoolId};

/// The most copies that a node may have.
pub const MAX_COPIES: u8 = 3;

/// What a server is to its node.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, BorshSerialize, BorshDeserialize,
)]
#[non_exhaustive]
pub enum Role {
    /// It serves reads and locks, and lends blocks.
    Primary,
    /// It holds all that the primary does, and may take its place.
    Mirror,
    /// It is being filled, and then becomes a mirror.
    Joining,
    /// It waits until a copy is needed.
    Spare,
}

impl fmt::Display for Role {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Primary => "primary",
            Self::Mirror => "mirror",
            Self::Joining => "joining",
            Self::Spare => "spare",
        })
    }
}

/// One server of a group.
#[derive(Clone, Debug, PartialEq, Eq, BorshSerialize, BorshDeserialize)]
pub struct Member {
    /// Names the bytes that it holds.
    pub copy: CopyId,
    /// Its `host:port`.
    #[borsh(serialize_with = "put_text", deserialize_with = "take_text")]
    pub address: String,
    /// Its host's name.
    #[borsh(serialize_with = "put_text", deserialize_with = "take_text")]
    pub host: String,
    /// Equal for servers that run under one kernel, and so fail together.
    pub machine: u64,
}

/// What the pools of a group have in common, so that an offset means the same in each.
#[derive(Clone, Copy, Debug, PartialEq, Eq, BorshSerialize, BorshDeserialize)]
pub struct PoolSpec {
    /// The id that clients know them all by.
    pub id: PoolId,
    /// The size of each.
    pub bytes: u64,
    /// The size of a page of the heap.
    pub page_bytes: u32,
    /// The words in the lock table.
    pub lock_count: u32,
    /// The log slots of each session.
    pub log_slots: u32,
    /// The places in the session table.
    pub max_sessions: u32,
}

/// The copies that hold everything. It changes only by compare-and-swap in the store of views.
#[derive(Clone, Debug, PartialEq, Eq, BorshSerialize, BorshDeserialize)]
pub struct View {
    /// Goes up by one with each change.
    pub epoch: u64,
    /// What they are copies of.
    pub pool: PoolSpec,
    /// The one that leads.
    pub primary: Member,
    /// The others.
    pub mirrors: Vec<Member>,
}

impl View {
    /// The primary, and then the mirrors.
    pub fn members(&self) -> impl Iterator<Item = &Member> {
        std::iter::once(&self.primary).chain(&self.mirrors)
    }

    /// Whether `copy` is one of its members.
    pub fn names(&self, copy: CopyId) -> bool {
        self.members().any(|member| member.copy == copy)
    }
}

/// A server and its part in a group.
#[derive(Clone, Debug, PartialEq, Eq, BorshSerialize, BorshDeserialize)]
pub struct Post {
    /// Who it is.
    pub member: Member,
    /// What it does.
    pub role: Role,
    /// How much of the node it holds, from 0 to 100.
    pub percent: u8,
}

/// A group, as one of its servers last heard of it.
#[derive(Clone, Debug, PartialEq, Eq, BorshSerialize, BorshDeserialize)]
pub struct Group {
    /// The epoch of the latest view that the server knows.
    pub epoch: u64,
    /// The server's own role.
    pub role: Role,
    /// How many whole copies the node should have.
    pub wanted: u8,
    /// Its servers, the primary first.
    pub posts: Vec<Post>,
    /// The addresses of the servers of the cluster's other replicated nodes.
    #[borsh(serialize_with = "put_text", deserialize_with = "take_text")]
    pub neighbours: Vec<String>,
    /// What keeps the server from changing the view or from joining, if anything does.
    #[borsh(serialize_with = "put_text", deserialize_with = "take_text")]
    pub problem: Option<String>,
}

impl Group {
    fn whole(&self) -> impl Iterator<Item = &Member> + Clone {
        self.posts.iter().filter(|post| post.role <= Role::Mirror).map(|post| &post.member)
    }

    /// How many copies hold everything.
    pub fn whole_copies(&self) -> usize {
        self.whole().count()
    }

    /// Whether the node has all its copies.
    pub fn is_complete(&self) -> bool {
        self.whole_copies() >= self.wanted.into()
    }

    /// The name of a host that holds more than one whole copy.
    pub fn shared_host(&self) -> Option<&str> {
        let copies_on = |machine| self.whole().filter(|other| other.machine == machine).count();
        self.whole().find(|member| copies_on(member.machine) > 1).map(|member| &*member.host)
    }

    /// The address of each of its servers.
    pub fn addresses(&self) -> impl Iterator<Item = &String> {
        self.posts.iter().map(|post| &post.member.address)
    }
}
