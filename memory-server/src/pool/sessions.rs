//! Opening sessions, and finishing them by replaying their logs.
//!
//! A session is unfinished for exactly as long as its number is in the pool's session table.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::atomic::{Ordering, fence};

use farleaf_common::control::peer::Change;
use farleaf_common::control::{Grant, SessionState};
use farleaf_common::ids::SessionId;
use farleaf_common::probe::{Mark, Rule, follows, mark};
use farleaf_common::redo::{Redo, SLOT_BYTES, VOID};

use super::layout::{Layout, NEXT_SESSION_AT, ROOTS_AT};
use super::store::Store;
use super::{Geometry, POOL_VERSION, Pool, PoolError};

/// Why no session can be opened just now.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum NotAdmitted {
    /// A sweep is running.
    #[error("it is collecting garbage, and admits nobody until that ends")]
    Sweeping,
    /// Every log area is taken.
    #[error("all of its {0} sessions are in use; make its pool with a higher --max-sessions")]
    Full(u32),
    /// The host could not supply pages for the session's log.
    #[error("its host has no memory or file space left for the pool")]
    NoMemory,
}

fn entry_at(layout: Layout, place: u32) -> u64 {
    layout.sessions + u64::from(place) * 16
}

/// The unfinished sessions with their places in the table, and the vacant places.
pub(super) fn recover(
    store: &Store,
    layout: Layout,
    max_sessions: u32,
) -> Result<(BTreeMap<SessionId, u32>, BTreeSet<u32>), PoolError> {
    let (mut sessions, mut vacant) = (BTreeMap::new(), BTreeSet::new());
    for place in 0..max_sessions {
        let session = SessionId(store.get(entry_at(layout, place)));
        if session.0 == 0 {
            vacant.insert(place);
        } else if session.0 >= store.get(NEXT_SESSION_AT)
            || sessions.insert(session, place).is_some()
        {
            return Err(PoolError::Damaged(format!("its session table lists {session} wrongly")));
        }
    }
    Ok((sessions, vacant))
}

impl Pool {
    /// Opens a session, for the process `pid` if that is on this host.
    pub fn open_session(&mut self, pid: Option<u32>) -> Result<Grant, NotAdmitted> {
        if self.sweep.is_some() && follows(Rule::SweepAlone) {
            return Err(NotAdmitted::Sweeping);
        }
        let geometry = self.header.geometry;
        let &place = self.vacant.first().ok_or(NotAdmitted::Full(geometry.max_sessions))?;
        let log_offset = self.log_at(place);
        self.store.back(log_offset, self.layout.log_bytes).map_err(|_| NotAdmitted::NoMemory)?;

        let session = SessionId(self.store.get(NEXT_SESSION_AT));
        self.store.set(NEXT_SESSION_AT, session.0 + 1);
        self.store.set(entry_at(self.layout, place) + 8, pid.unwrap_or(0).into());
        self.store.set(entry_at(self.layout, place), session.0);
        self.vacant.remove(&place);
        self.sessions.insert(session, place);
        self.accounts.open(session);
        // A pool may have been retired under an earlier server, or another primary.
        self.allocator.is_shut |= self.is_retired();
        self.update_notices();
        self.store.record(Change::Opened { session, place });
        Ok(self.grant(session, place))
    }

    pub(super) fn grant(&self, session: SessionId, place: u32) -> Grant {
        let Geometry { lock_count, log_slots, .. } = self.header.geometry;
        let (log_offset, roots_offset) = (self.log_at(place), ROOTS_AT);
        Grant { session, lock_count, log_offset, log_slots, roots_offset }
    }

    /// The sessions that are not finished, in order.
    pub fn unfinished(&self) -> Vec<SessionId> {
        self.sessions.keys().copied().collect()
    }

    /// Whether `session` is one of those.
    pub fn is_unfinished(&self, session: SessionId) -> bool {
        self.sessions.contains_key(&session)
    }

    /// Finishes the sessions that an earlier server left, and says of each how many records were
    /// replayed. Those whose clients still map the pool are adopted instead, and get `None`: their
    /// locks and logs stand until [`finish_if_unmapped`](Self::finish_if_unmapped) succeeds.
    ///
    /// A pool of the earlier format is upgraded first. That waits until now so that a server which
    /// fails to start leaves a pool that the earlier release can still open.
    pub fn inherit(
        &mut self,
        is_mapped: impl Fn(SessionId) -> bool,
    ) -> Vec<(SessionId, Option<u32>)> {
        if let Some(upgrade) = self.upgrade.take() {
            upgrade.run(&self.store);
            tracing::info!("upgraded the pool to format {POOL_VERSION}");
        }
        let is_adopted = |session| is_mapped(session) && follows(Rule::AdoptMappedSessions);
        let sessions = self.unfinished().into_iter();
        sessions
            .map(|session| (session, (!is_adopted(session)).then(|| self.finish(session))))
            .collect()
    }

    /// Finishes a session unless its client maps the pool: no server can stop that one's stores.
    pub fn finish_if_unmapped(&mut self, session: SessionId, is_mapped: bool) -> Option<u32> {
        (!is_mapped || !follows(Rule::FinishOnlyUnmapped)).then(|| self.finish(session))
    }

    /// Replays and voids the redo records of `session`, and only then lets others take its locks.
    /// The caller must have fenced it. Returns how many records were replayed.
    pub fn finish(&mut self, session: SessionId) -> u32 {
        let Some(&place) = self.sessions.get(&session) else { return 0 };
        let replayed = self.replay(session, place);
        self.store.set(entry_at(self.layout, place), 0);
        fence(Ordering::SeqCst);
        self.sessions.remove(&session);
        self.vacant.insert(place);
        self.notices.forget(session);
        self.close_account(session);
        self.leave_round(session);
        self.update_notices();
        self.abort_sweep(session);
        replayed
    }

    /// Replays and voids the redo records that `session` left at `place`.
    pub(super) fn replay(&self, session: SessionId, place: u32) -> u32 {
        let mut replayed = 0;
        let mut record = [0; SLOT_BYTES];
        for slot in 0..self.header.geometry.log_slots {
            let at = self.log_at(place) + u64::from(slot) * SLOT_BYTES as u64;
            if self.store.get(at).to_le_bytes() == VOID {
                continue;
            }
            self.store.read(at, &mut record);
            if let Some(redo) = Redo::decode(session, &record)
                && self.is_still_wanted(&redo)
                && follows(Rule::ReplayBeforeFinish)
            {
                self.store.write(redo.target, redo.image);
                mark(Mark::RedoReplayed);
                replayed += 1;
            }
            self.store.write(at, &VOID);
        }
        replayed
    }

    /// Whether a record's target lies in one block that is handed out and, if the image covers the
    /// block's incarnation, whether that is still the same. Only a faulty client logs any other.
    fn is_still_wanted(&self, &Redo { target, image }: &Redo<'_>) -> bool {
        if self.is_rebuilding() {
            let end = target.saturating_add(image.len() as u64);
            return target >= self.layout.heap
                && end <= self.header.pool_bytes
                && target.is_multiple_of(8);
        }
        self.allocator.find(&self.store, target).is_some_and(|block| {
            let incarnation = self.store.get(block.offset).to_le_bytes();
            target.is_multiple_of(8)
                && target + image.len() as u64 <= block.offset + block.bytes()
                && (target != block.offset || image.starts_with(&incarnation))
        })
    }

    pub(super) fn state_of(&self, session: SessionId) -> SessionState {
        self.sessions.get(&session).map_or(SessionState::Finished, |&place| {
            let pid = self.store.get(entry_at(self.layout, place) + 8) as u32;
            SessionState::Unfinished { pid: (pid != 0).then_some(pid) }
        })
    }

    pub(super) fn log_at(&self, place: u32) -> u64 {
        self.layout.logs + u64::from(place) * self.layout.log_bytes
    }
}
