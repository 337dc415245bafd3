//! Both round trips of an uncontended put, in a straight line.

use std::ops::Range;
use std::sync::Arc;

use farleaf_common::ids::FarAddr;
use farleaf_fabric::Verb;

use super::acquire::Foremost;
use super::guard::Hold;
use super::{Guard, lock_of};
use crate::cluster::Cluster;
use crate::cluster::session::Failure;
use crate::format::edit::OnePut;
use crate::format::page::Page;

/// How far [`Guard::swiftly`] got.
pub(crate) enum Swift<'a> {
    Sent(Result<(), Failure>),
    /// The lock is held and the bytes have been read, but nothing has been written.
    Locked(Guard<'a>),
    /// Another client has the lock. The bytes have been read all the same.
    Held(Foremost<'a>),
    /// The lock could not be tried for at once.
    Busy,
}

impl<'a> Guard<'a> {
    /// Locks the node at `addr` and reads `span` of it into `page`. Then, if no other thread is
    /// queued and `plan` edits the page, writes the edit and unlocks.
    pub async fn swiftly(
        cluster: &'a Arc<Cluster>,
        addr: FarAddr,
        span: Range<usize>,
        page: &mut Page,
        plan: impl FnOnce(&mut Page) -> Option<OnePut>,
    ) -> Swift<'a> {
        let Ok(session) = cluster.session(addr.region()) else { return Swift::Busy };
        let (offset, mut found) = (addr.offset() + span.start as u64, 0);
        let mut guard = Self::new(cluster, session, lock_of(session, addr));
        if !guard.try_local() {
            return Swift::Busy;
        }
        let read = Verb::Read { offset, into: &mut page[span] };
        if session.run(&mut [guard.lock_verb(0, &mut found), read]).await.is_err() {
            return Swift::Busy;
        }
        if found != 0 {
            cluster.tallies.mine().lock_retries.add(1);
            return Swift::Held(Foremost { _local: guard });
        }
        guard.hold = Hold::Both;

        let Some(put) = (if guard.has_waiters() { None } else { plan(page) }) else {
            return Swift::Locked(guard);
        };
        let write = |(at, len): (usize, usize)| Verb::Write {
            offset: addr.offset() + at as u64,
            from: &page[at..at + len],
        };
        let [meta, slot, commit] = put.spans;
        let mut verbs = [write(meta), write(slot), write(commit), guard.unlock_verb(&mut found)];
        let sent = session.run(&mut verbs[put.spans.len() - put.count..]).await;
        if sent.is_ok() {
            guard.release_local();
        }
        Swift::Sent(sent)
    }
}
