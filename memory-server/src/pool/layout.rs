//! Where everything is in a pool. docs/pool-format.md draws it.

use std::ops::Range;

use farleaf_common::control::group::PoolSpec;
use farleaf_common::ids::{MAX_POOL_BYTES, NodeId, PoolId};
use farleaf_common::redo::SLOT_BYTES;
use farleaf_common::url::{MAX_CLUSTER_NAME_BYTES, parse_cluster};
use xxhash_rust::xxh3::xxh3_64;

use super::PoolError;
use super::bitmap::GRANULE_BYTES;

const MAGIC: &[u8; 8] = b"FARLEAFP";

/// The version of the pool format that this build writes. It upgrades pools of the one before.
pub const POOL_VERSION: u64 = 2;
/// The most sessions that a pool can be made for.
pub const MAX_SESSIONS: u32 = 1 << 16;
/// The size of the superblock, which starts the pool.
pub const SUPERBLOCK_BYTES: usize = 512;

pub(super) const VERSION_AT: u64 = 8;
const NAME_AT: usize = 80;
pub(super) const CHECKSUM_AT: usize = NAME_AT + MAX_CLUSTER_NAME_BYTES;
/// The part of the superblock that never changes.
const FIXED_BYTES: usize = CHECKSUM_AT + 8;

/// One bit for each later addition that a server must know of to use the pool.
pub(super) const FEATURES_AT: u64 = FIXED_BYTES as u64;
/// The feature of a pool that is one copy of several.
pub(super) const REPLICATED: u64 = 1;
/// Which copy a replicated pool is. Zero while it lacks anything.
pub(super) const COPY_AT: u64 = FEATURES_AT + 8;
/// The feature of a pool whose bitmap means nothing until a sweep has made it anew.
pub(super) const REBUILDING: u64 = 1 << 8;
/// The checksum of a closed pool's tables. Zero while it is open.
pub(super) const TABLES_SUM_AT: u64 = COPY_AT + 8;
pub(super) const NEXT_SESSION_AT: u64 = 256;
pub(super) const NEXT_INCARNATION_AT: u64 = 264;
/// Names the boot of the host under which the pool is open. Zero once it is safely in its file.
pub(crate) const BOOT_AT: u64 = 272;
/// How much of the bitmap counts.
pub(super) const HIGH_WATER_AT: u64 = 280;
/// The number of the last strict round of upkeep.
pub(super) const ROUNDS_AT: u64 = 312;
/// An estimate of the bytes that have been leaked since the last sweep.
pub(super) const LEAKED_AT: u64 = 320;
/// Not zero once the pool has been drained.
pub(super) const RETIRED_AT: u64 = 328;
pub(super) const ROOTS_AT: u64 = 384;
/// The parts of the superblock to which format 1 gives no meaning.
pub(super) const UNUSED_BY_1: [Range<u64>; 3] =
    [FEATURES_AT..NEXT_SESSION_AT, HIGH_WATER_AT..ROOTS_AT, ROOTS_AT + 64..SUPERBLOCK_BYTES as u64];

/// What a superblock says of the tables behind it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Format {
    /// Format 1.
    Old,
    /// The version is the present one, and the checksum is still that of format 1.
    Upgrading,
    Present,
}

/// The sizes of a pool's parts, fixed when it is made.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Geometry {
    /// The heap starts and ends at a multiple of this: a power of two from 256 bytes to 1 MiB.
    pub page_bytes: u32,
    /// The words in the lock table: a power of two.
    pub lock_count: u32,
    /// The log slots of each session, from 1 to 64.
    pub log_slots: u32,
    /// How many sessions may be unfinished at once.
    pub max_sessions: u32,
}

impl Geometry {
    /// What suits a pool of this size: about 2.5% of a large one goes to logs and tables.
    pub fn for_pool(pool_bytes: u64) -> Self {
        Self {
            page_bytes: 16 << 10,
            lock_count: 1 << (pool_bytes >> 12).clamp(1 << 10, 1 << 14).ilog2(),
            log_slots: 4,
            max_sessions: (pool_bytes >> 20).clamp(32, 4096) as u32,
        }
    }
}

impl From<PoolSpec> for Geometry {
    fn from(PoolSpec { page_bytes, lock_count, log_slots, max_sessions, .. }: PoolSpec) -> Self {
        Self { page_bytes, lock_count, log_slots, max_sessions }
    }
}

/// Whose pool this is.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Identity {
    /// Drawn when the pool is made.
    pub pool: PoolId,
    /// The server that lends it.
    pub node: NodeId,
    /// That server's cluster.
    pub cluster: String,
}

/// The part of the superblock that never changes.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Header {
    /// The size of the whole pool.
    pub pool_bytes: u64,
    /// The sizes of its parts.
    pub geometry: Geometry,
    /// Whose it is.
    pub identity: Identity,
}

impl Header {
    /// What any copy of this pool must have too.
    pub fn spec(&self) -> PoolSpec {
        let Geometry { page_bytes, lock_count, log_slots, max_sessions } = self.geometry;
        let (id, bytes) = (self.identity.pool, self.pool_bytes);
        PoolSpec { id, bytes, page_bytes, lock_count, log_slots, max_sessions }
    }

    pub(super) fn encode(&self, format: Format) -> Result<[u8; FIXED_BYTES], PoolError> {
        let Self { pool_bytes, geometry, identity } = self;
        let name = parse_cluster(&identity.cluster).map_err(PoolError::Settings)?;
        let words = [
            u64::from_le_bytes(*MAGIC),
            if format == Format::Present { POOL_VERSION } else { 1 },
            *pool_bytes,
            geometry.page_bytes.into(),
            geometry.lock_count.into(),
            geometry.log_slots.into(),
            geometry.max_sessions.into(),
            identity.pool.0,
            identity.node.0.into(),
            name.len() as u64,
        ];
        let mut bytes = [0; FIXED_BYTES];
        bytes[..NAME_AT].copy_from_slice(words.map(u64::to_le_bytes).as_flattened());
        bytes[NAME_AT..][..name.len()].copy_from_slice(name.as_bytes());
        let checksum = xxh3_64(&bytes[..CHECKSUM_AT]);
        bytes[CHECKSUM_AT..].copy_from_slice(&checksum.to_le_bytes());
        if format == Format::Upgrading {
            bytes[VERSION_AT as usize..][..8].copy_from_slice(&POOL_VERSION.to_le_bytes());
        }
        Ok(bytes)
    }

    /// The checksum that it has in the present format.
    pub(super) fn checksum(&self) -> Result<u64, PoolError> {
        Ok(xxh3_64(&self.encode(Format::Present)?[..CHECKSUM_AT]))
    }

    /// Reads the first bytes of a pool that is `actual_bytes` long.
    pub fn decode(bytes: &[u8], actual_bytes: u64) -> Result<Self, PoolError> {
        Ok(Self::decode_with_format(bytes, actual_bytes)?.0)
    }

    pub(super) fn decode_with_format(
        bytes: &[u8],
        actual_bytes: u64,
    ) -> Result<(Self, Format), PoolError> {
        if !bytes.starts_with(&MAGIC[..bytes.len().min(8)]) {
            return Err(PoolError::Foreign);
        }
        let Some(bytes) = bytes.first_chunk::<FIXED_BYTES>() else {
            return Err(PoolError::Truncated { actual_bytes, pool_bytes: SUPERBLOCK_BYTES as u64 });
        };
        let word = |index: usize| u64::from_le_bytes(bytes.as_chunks().0[index]);
        if word(1) > POOL_VERSION {
            return Err(PoolError::Newer(word(1)));
        }
        let name = bytes[NAME_AT..CHECKSUM_AT].get(..word(9) as usize).unwrap_or_default();
        let header = Self {
            pool_bytes: word(2),
            geometry: Geometry {
                page_bytes: word(3) as u32,
                lock_count: word(4) as u32,
                log_slots: word(5) as u32,
                max_sessions: word(6) as u32,
            },
            identity: Identity {
                pool: PoolId(word(7)),
                node: NodeId(word(8) as u16),
                cluster: String::from_utf8_lossy(name).into_owned(),
            },
        };
        let format = [Format::Present, Format::Upgrading, Format::Old]
            .into_iter()
            .find(|&format| header.encode(format).as_ref() == Ok(bytes))
            .ok_or_else(|| PoolError::Damaged("its superblock fails its checksum".into()))?;
        if actual_bytes < header.pool_bytes {
            return Err(PoolError::Truncated { actual_bytes, pool_bytes: header.pool_bytes });
        }
        Ok((header, format))
    }
}

/// The offsets that follow from a pool's size and geometry.
#[derive(Clone, Copy, Debug)]
pub(super) struct Layout {
    pub locks: u64,
    pub sessions: u64,
    /// Holds format 1's slabs, and is all zeroes in the present format.
    pub page_table: u64,
    pub bitmap: u64,
    pub logs: u64,
    pub heap: u64,
    pub log_bytes: u64,
    pub page_bytes: u64,
    /// The size of the heap.
    pub granules: u64,
}

impl Layout {
    pub fn new(pool_bytes: u64, geometry: Geometry) -> Result<Self, PoolError> {
        let Geometry { page_bytes, lock_count, log_slots, max_sessions } = geometry;
        let page_bytes = u64::from(page_bytes);
        let valid = pool_bytes <= MAX_POOL_BYTES
            && page_bytes.is_power_of_two()
            && (256..=1 << 20).contains(&page_bytes)
            && pool_bytes / page_bytes <= u32::MAX.into()
            && lock_count.is_power_of_two()
            && (1..=64).contains(&log_slots)
            && (1..=MAX_SESSIONS).contains(&max_sessions);
        if !valid {
            let why = format!("no pool of {pool_bytes} bytes can have {geometry:?}");
            return Err(PoolError::Settings(why));
        }
        let bitmap_words = (page_bytes / GRANULE_BYTES).div_ceil(64);
        let log_bytes = u64::from(log_slots) * SLOT_BYTES as u64;
        let after = |start: u64, len: u64| (start + len).next_multiple_of(64);
        let locks = SUPERBLOCK_BYTES as u64;
        let sessions = after(locks, u64::from(lock_count) * 8);
        let page_table = after(sessions, u64::from(max_sessions) * 16);
        let bitmap = after(page_table, pool_bytes / page_bytes * 8);
        let logs = after(bitmap, pool_bytes / page_bytes * bitmap_words * 8);
        let heap = (logs + u64::from(max_sessions) * log_bytes).next_multiple_of(page_bytes);
        let pages = pool_bytes.saturating_sub(heap) / page_bytes;
        if pages == 0 {
            return Err(PoolError::Settings(format!(
                "a pool of {pool_bytes} bytes has no room for data: its tables and the logs of \
                 {max_sessions} sessions take {heap}; raise --size or lower --max-sessions"
            )));
        }
        Ok(Self {
            locks,
            sessions,
            page_table,
            bitmap,
            logs,
            heap,
            log_bytes,
            page_bytes,
            granules: pages * page_bytes / GRANULE_BYTES,
        })
    }
}
