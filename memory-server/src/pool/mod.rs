//! A pool and its sessions: all of the server that has no clock and no sockets.
//!
//! The daemon and the simulator both drive this. It is not part of the stable API.

mod accounts;
mod allocator;
mod bitmap;
mod compaction;
mod copy;
mod follower;
mod holes;
mod layout;
mod notices;
mod primary;
mod rebuild;
mod rounds;
mod sessions;
mod store;
mod sweep;
mod upgrade;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use farleaf_common::block::{Lent, MAX_BLOCK_BYTES, Returned, Tag, block_size};
use farleaf_common::control::{
    MAX_BLOCKS_PER_MESSAGE, MAX_LENT_BYTES, MAX_ORDERS, Order, Reply, Request, ServerInfo,
};
use farleaf_common::ids::{Incarnation, SessionId};
use farleaf_common::probe::{Rule, follows};
use farleaf_fabric::memory::{LockTable, Memory};

use accounts::Accounts;
use allocator::Allocator;
pub use copy::Lineage;
use follower::Follower;
pub(crate) use layout::BOOT_AT;
use layout::{
    FEATURES_AT, Format, Layout, NEXT_INCARNATION_AT, NEXT_SESSION_AT, REBUILDING, REPLICATED,
};
pub use layout::{Geometry, Header, Identity, MAX_SESSIONS, POOL_VERSION, SUPERBLOCK_BYTES};
use notices::Notices;
use rounds::Round;
pub use sessions::NotAdmitted;
use store::Store;
use sweep::Sweep;
use upgrade::Upgrade;

/// Why a pool cannot be made or opened.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum PoolError {
    /// The memory holds something else.
    #[error("it is not a Farleaf pool")]
    Foreign,
    /// A later version made it.
    #[error(
        "it has the newer format {0}, and this server reads {POOL_VERSION}; upgrade the server"
    )]
    Newer(u64),
    /// A later version has put something in it that this one would spoil.
    #[error("it needs features that this server lacks ({0:#x}), or is damaged; upgrade the server")]
    Features(u64),
    /// Its end is missing.
    #[error("it is truncated: it has {actual_bytes} bytes and needs {pool_bytes}")]
    Truncated {
        /// How long it is.
        actual_bytes: u64,
        /// How long it should be.
        pool_bytes: u64,
    },
    /// Its tables make no sense.
    #[error("it is damaged: {0}")]
    Damaged(String),
    /// No pool can be made as asked.
    #[error("{0}")]
    Settings(String),
}

impl PoolError {
    fn no_room(error: std::io::Error) -> Self {
        Self::Settings(format!("no memory or file space is left for the pool: {error}"))
    }
}

/// One server's memory, with the blocks and sessions that it has handed out.
pub struct Pool {
    store: Store,
    header: Header,
    layout: Layout,
    allocator: Allocator,
    /// Each unfinished session's place in the session table.
    sessions: BTreeMap<SessionId, u32>,
    vacant: BTreeSet<u32>,
    sweep: Option<Sweep>,
    round: Option<Round>,
    /// How many barriers this server has raised.
    barriers: u64,
    accounts: Accounts,
    notices: Notices,
    /// What is still to be done to a pool of the earlier format.
    upgrade: Option<Upgrade>,
    follower: Follower,
}

impl Pool {
    /// Makes an empty pool of `memory`, which must be all zeroes.
    pub fn format(
        memory: Arc<Memory>,
        geometry: Geometry,
        identity: Identity,
    ) -> Result<Self, PoolError> {
        let header = Header { pool_bytes: memory.len(), geometry, identity };
        let layout = Layout::new(header.pool_bytes, geometry)?;
        let mut store = Store::new(memory);
        store.back(0, layout.page_table).map_err(PoolError::no_room)?;
        store.set(NEXT_SESSION_AT, 1);
        store.set(NEXT_INCARNATION_AT, 1);
        let allocator = Allocator::format(&store, layout);
        store.write(0, &header.encode(Format::Present)?);
        Ok(Self {
            allocator,
            sessions: BTreeMap::new(),
            vacant: (0..geometry.max_sessions).collect(),
            sweep: None,
            round: None,
            barriers: 0,
            accounts: Accounts::default(),
            notices: Notices::default(),
            upgrade: None,
            follower: Follower::default(),
            store,
            header,
            layout,
        })
    }

    /// Opens the pool that an earlier server left in `memory`, and changes nothing in it.
    ///
    /// The earlier server's sessions are still [`unfinished`](Self::unfinished). The caller must
    /// [`inherit`](Self::inherit) them before it opens any, or asks for anything else.
    pub fn reopen(memory: Arc<Memory>) -> Result<Self, PoolError> {
        let mut superblock = vec![0; memory.len().min(SUPERBLOCK_BYTES as u64) as usize];
        let mut store = Store::new(memory);
        store.read(0, &mut superblock);
        let (header, format) = Header::decode_with_format(&superblock, store.memory().len())?;
        let layout = Layout::new(header.pool_bytes, header.geometry)?;
        let features = store.get(FEATURES_AT) & !(REPLICATED | REBUILDING);
        if features != 0 && format != Format::Old {
            return Err(PoolError::Features(features));
        }
        let marks = [NEXT_SESSION_AT, NEXT_INCARNATION_AT];
        if marks.iter().any(|&at| !(1..1 << 63).contains(&store.get(at))) {
            return Err(PoolError::Damaged("a high-water mark is impossible".into()));
        }
        let (sessions, vacant) = sessions::recover(&store, layout, header.geometry.max_sessions)?;
        let (upgrade, allocator) =
            if format == Format::Present && store.get(FEATURES_AT) == REBUILDING {
                (None, Allocator::to_rebuild(layout))
            } else if format == Format::Present {
                (None, Allocator::recover(&store, layout)?)
            } else {
                let (upgrade, allocator) = Upgrade::plan(&mut store, &header, layout, format)?;
                (Some(upgrade), allocator)
            };
        if !follows(Rule::HighWaterMarks) {
            marks.into_iter().for_each(|at| store.set(at, 1));
        }
        let notices = Notices::default();
        Ok(Self {
            store,
            header,
            layout,
            allocator,
            sessions,
            vacant,
            sweep: None,
            round: None,
            barriers: 0,
            accounts: Accounts::default(),
            notices,
            upgrade,
            follower: Follower::default(),
        })
    }

    /// The memory that clients' verbs act on.
    pub fn memory(&self) -> &Arc<Memory> {
        self.store.memory()
    }

    /// The pool's size, geometry and identity.
    pub fn header(&self) -> &Header {
        &self.header
    }

    /// Where the lock table is, unless a NIC holds it.
    pub fn locks(&self) -> LockTable {
        LockTable { offset: self.layout.locks, count: self.header.geometry.lock_count }
    }

    /// How the pool stands. The caller fills in the address and the fabrics.
    pub fn info(&self) -> ServerInfo {
        let Identity { pool, node, cluster } = self.header.identity.clone();
        ServerInfo {
            node,
            cluster,
            pool,
            address: String::new(),
            fabrics: Vec::new(),
            pages: self.memory().pages().to_string(),
            locks_on_chip: false,
            pool_bytes: self.header.pool_bytes,
            used_bytes: self.allocator.used_bytes(),
            free_bytes: self.allocator.free_bytes(),
            sessions: (self.sessions.len() + self.follower.guests.len()) as u32,
            group: None,
        }
    }

    /// Every block that is handed out, with its size, in order of offset.
    pub fn blocks(&self) -> impl Iterator<Item = (Lent, u32)> {
        self.allocator.blocks(&self.store).map(|block| {
            let incarnation = Incarnation(self.store.get(block.offset));
            (Lent { offset: block.offset, incarnation }, block.bytes() as u32)
        })
    }

    /// Carries out one request of `session`.
    pub fn handle(&mut self, session: SessionId, request: Request) -> Reply {
        if !self.sessions.contains_key(&session) {
            return Reply::Refused(format!("{session} has ended"));
        }
        let used_bytes = self.allocator.used_bytes();
        let reply = match request {
            Request::Allocate { size, count } => {
                self.allocate(session, &[Order { size, count }]).map(|lots| Reply::Blocks {
                    blocks: lots.concat(),
                    free_bytes: self.allocator.offered_bytes(),
                })
            }
            Request::AllocateMany(orders) => (self.allocate(session, &orders))
                .map(|lots| Reply::Lots { lots, free_bytes: self.allocator.offered_bytes() }),
            Request::Free(blocks) => {
                blocks.into_iter().for_each(|block| self.free(block));
                Ok(Reply::Done)
            }
            Request::Recall => Ok(self.notices.recall(session)),
            Request::CheckRecall { recall, give_up } => {
                Ok(self.notices.check_recall(session, recall, give_up))
            }
            Request::AnswerRecall => Ok(self.notices.answer_recall(session)),
            Request::Inquire(holder) => Ok(Reply::Session(self.state_of(holder))),
            Request::BeginSweep => self.begin_sweep(session),
            Request::Keep(offsets) => self.keep(session, &offsets),
            Request::FinishSweep => self.finish_sweep(session),
            Request::AbortSweep => {
                self.abort_sweep(session);
                Ok(Reply::Done)
            }
            Request::ClaimRoot { index, value } => self.claim_root(index, value),
            Request::Chore(chore) => self.do_chore(session, chore),
            Request::Followers
            | Request::Renew
            | Request::Surrender
            | Request::SwitchOver
            | Request::DropView { .. } => {
                Err("this server has no part in replication that the request is for".into())
            }
        };
        self.accounts.charge(session, used_bytes, self.allocator.used_bytes());
        self.update_notices();
        reply.unwrap_or_else(Reply::Refused)
    }

    /// Serves `orders` one after another, within what one request may be given.
    fn allocate(&mut self, session: SessionId, orders: &[Order]) -> Result<Vec<Vec<Lent>>, String> {
        if let Some(Order { size, .. }) = orders.iter().find(|order| order.size > MAX_BLOCK_BYTES) {
            return Err(format!("a block holds at most {MAX_BLOCK_BYTES} bytes, not {size}"));
        } else if orders.len() > MAX_ORDERS {
            return Err(format!("a request has at most {MAX_ORDERS} orders, not {}", orders.len()));
        }
        let (mut bytes_left, mut blocks_left) = (MAX_LENT_BYTES, MAX_BLOCKS_PER_MESSAGE);
        let mut lots = Vec::with_capacity(orders.len());
        for order in orders {
            let size = block_size(order.size);
            let count = (order.count.min(bytes_left / size) as usize).min(blocks_left);
            let mut blocks = self.allocator.allocate(&mut self.store, size, count);
            // Such a client cannot ask for what a compaction withholds.
            while blocks.len() < count.min(1)
                && self.accounts.is_old(session)
                && self.allocator.withheld_bytes() > 0
            {
                self.allocator.reopen_half();
                blocks = self.allocator.allocate(&mut self.store, size, count);
            }
            bytes_left -= blocks.len() as u32 * size;
            blocks_left -= blocks.len();
            lots.push(blocks);
        }
        let sweep = self.sweep.as_mut().map(|sweep| &mut sweep.kept);
        if let Some(kept) = sweep.or(self.round.as_mut().map(|round| &mut round.kept)) {
            // Whoever asked for these holds them, although no tree names them yet.
            let offsets = lots.iter().flatten().map(|lent| lent.offset);
            let lent = offsets.filter_map(|offset| self.allocator.find(&self.store, offset));
            lent.for_each(|block| kept.add(&block));
        }
        Ok(lots)
    }

    fn free(&mut self, Returned { offset, tag }: Returned) {
        if let Some(block) = self.allocator.find(&self.store, offset)
            && block.offset == offset
            && (Tag::from_bits(self.store.get(offset)) == tag
                || !follows(Rule::FreeNamesIncarnation))
        {
            self.allocator.free(&self.store, block);
        }
    }
}

#[cfg(test)]
mod tests;
