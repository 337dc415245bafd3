//! The numbers that name things, each with a type of its own.

use std::fmt;

macro_rules! id {
    ($(#[$doc:meta])* $name:ident($repr:ty), $format:literal) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
        #[derive(borsh::BorshSerialize, borsh::BorshDeserialize)]
        pub struct $name(pub $repr);

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                write!(f, $format, self.0)
            }
        }
    };
}

id! {
    /// A memory server, as its operator numbered it. Node 0 holds the catalog.
    NodeId(u16), "node {}"
}
id! {
    /// One pool's place in a cluster. The catalog hands these out and never reuses one.
    RegionId(u16), "region {}"
}
id! {
    /// A random, non-zero number drawn when a pool is made. It tells a server that kept its data
    /// from one that came back empty.
    PoolId(u64), "pool {:016x}"
}
id! {
    /// Names one copy of a replicated pool. It is drawn anew whenever the copy's bytes are lost.
    CopyId(u64), "copy {:016x}"
}
id! {
    /// A session with one server, and the value of each lock it holds. Never zero, and never used
    /// twice by one pool.
    SessionId(u64), "session {}"
}
id! {
    /// Tells one allocation of a block from every other in its pool. Never zero.
    Incarnation(u64), "incarnation {}"
}

/// The largest pool that a [`FarAddr`] can cover: 4 TiB.
pub const MAX_POOL_BYTES: u64 = 1 << 42;

/// A byte in the cluster's memory: a region in the top 16 bits, and an offset in its pool below.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct FarAddr(u64);

impl FarAddr {
    /// The address of `offset` in `region`.
    #[inline]
    pub const fn new(region: RegionId, offset: u64) -> Self {
        Self((region.0 as u64) << 48 | offset & (MAX_POOL_BYTES - 1))
    }

    /// The address that [`to_bits`](Self::to_bits) gave.
    #[inline]
    pub const fn from_bits(bits: u64) -> Self {
        Self(bits)
    }

    /// The address as the pool stores it.
    #[inline]
    pub const fn to_bits(self) -> u64 {
        self.0
    }

    /// The address `bytes` further on.
    #[inline]
    pub const fn plus(self, bytes: usize) -> Self {
        Self::new(self.region(), self.offset() + bytes as u64)
    }

    /// The region that holds this byte.
    #[inline]
    pub const fn region(self) -> RegionId {
        RegionId((self.0 >> 48) as u16)
    }

    /// The byte's offset in its pool.
    #[inline]
    pub const fn offset(self) -> u64 {
        self.0 & (MAX_POOL_BYTES - 1)
    }
}

impl fmt::Debug for FarAddr {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{:#x}", self.region().0, self.offset())
    }
}
