//! Node locks: a local queue, then a word in the server's lock table that names the session.
//!
//! A [`Guard`], or on shared memory a [`DirectGuard`], is the only way to write to a reachable
//! node. A thread waits for a lock only while it holds none, and no client breaks a lock by its own
//! clock: it takes one over only when the server says that the holder's session is finished.

mod acquire;
mod direct;
mod guard;
mod local;
#[cfg(all(test, feature = "shuttle"))]
mod schedules;
mod swift;

use farleaf_common::ids::FarAddr;

use crate::Bytes;
use crate::cluster::op::Cancel;
use crate::cluster::session::Session;
use crate::format::node::Route;
pub(crate) use acquire::{Acquired, IfHeld};
pub(crate) use direct::DirectGuard;
pub(crate) use guard::{Guard, Then};
pub(crate) use local::{LocalLocks, Turn, Waiter};
pub(crate) use swift::Swift;

/// A put, of an entry that fits in a slot, that waits for its leaf's lock.
pub(crate) struct Offer {
    /// Above the client's count of offers at any moment before the put began.
    pub number: u64,
    pub route: Route,
    pub key: Bytes,
    pub value: Bytes,
    pub cancel: Cancel,
}

/// Answers the queued puts that `is_done` picks, among those that wait for the node at `addr`.
/// Says how many there were.
pub(crate) fn serve_offers(
    session: &Session,
    addr: FarAddr,
    is_done: impl FnMut(&Offer) -> bool,
) -> usize {
    let lock = lock_of(session, addr);
    if !session.locks.has_waiters(lock) {
        return 0;
    }
    let done = session.locks.take_offers(lock, is_done);
    done.iter().for_each(|waiter| waiter.answer(Turn::Served));
    done.len()
}

/// The entry of the lock table that guards the node at `addr`. All clients must agree on this.
#[inline(always)]
fn lock_of(session: &Session, addr: FarAddr) -> u32 {
    let hash = (addr.offset() >> 6).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    (hash >> 40) as u32 & (session.grant.lock_count - 1)
}
