//! Blocks: the unit in which a server lends its pool.
//!
//! The first word of a block is its incarnation. The server writes it when it hands the block out
//! and zeroes it when it takes the block back. A client that reuses a block of its own puts another
//! word there, so the server goes by what the word holds now, and never by what it wrote.

use borsh::{BorshDeserialize, BorshSerialize};

use crate::ids::Incarnation;

/// The largest block: room for the longest key and value, and a record's header.
pub const MAX_BLOCK_BYTES: u32 = (1 << 20) + (1 << 17);

/// The largest tree node, and so the largest image in a redo record.
pub const MAX_NODE_BYTES: usize = 4096;

/// How many low bits of an incarnation make its [`Tag`].
pub const TAG_BITS: u32 = 28;

/// The size of the block that holds `bytes`, which must not exceed [`MAX_BLOCK_BYTES`].
///
/// Sizes step by 16 from 32 to 256, by 64 up to 4096, and by an eighth of a doubling from there. A
/// block is aligned to 16 bytes, and to 64 if its size is a multiple of 64.
pub const fn block_size(bytes: u32) -> u32 {
    match bytes {
        0..=32 => 32,
        33..=256 => bytes.next_multiple_of(16),
        257..=4096 => bytes.next_multiple_of(64),
        _ => bytes.next_multiple_of(1 << ((bytes - 1).ilog2() - 3)),
    }
}

/// The entry that guards the node at `offset`, in a table of `lock_count` locks.
#[inline(always)]
pub const fn lock_of(offset: u64, lock_count: u32) -> u32 {
    ((offset >> 6).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 40) as u32 & (lock_count - 1)
}

/// The low [`TAG_BITS`] of an incarnation: as much of it as a slot has room for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, BorshSerialize)]
pub struct Tag(u32);

impl Tag {
    /// The tag in the low bits of `word`.
    #[inline]
    pub const fn from_bits(word: u64) -> Self {
        Self(word as u32 & ((1 << TAG_BITS) - 1))
    }

    /// The tag as a number below 2 to the power of [`TAG_BITS`].
    #[inline]
    pub const fn to_bits(self) -> u32 {
        self.0
    }
}

impl From<Incarnation> for Tag {
    #[inline]
    fn from(incarnation: Incarnation) -> Self {
        Self::from_bits(incarnation.0)
    }
}

/// A block that a server has handed out.
#[derive(Clone, Copy, Debug, PartialEq, Eq, BorshSerialize, BorshDeserialize)]
pub struct Lent {
    /// Where it starts in the pool.
    pub offset: u64,
    /// What its first word holds.
    pub incarnation: Incarnation,
}

/// A block to take back. The server ignores it unless that allocation is still there, so a free
/// that comes twice or late does no harm.
#[derive(Clone, Copy, Debug, PartialEq, Eq, BorshSerialize, BorshDeserialize)]
pub struct Returned {
    /// Where it starts in the pool.
    pub offset: u64,
    /// The tag of the incarnation that is being freed.
    pub tag: Tag,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_block_fits_its_contents_and_wastes_at_most_a_quarter() {
        for bytes in 64..=MAX_BLOCK_BYTES {
            let size = block_size(bytes);
            assert!(size >= bytes && size - bytes <= bytes / 4, "{bytes} got {size}");
            assert_eq!(block_size(size), size);
        }
        assert_eq!(block_size(1088), 1088);
    }
}
