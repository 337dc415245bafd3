//! Who each session is, and what it would leave behind if it died.

use std::collections::BTreeMap;
use std::ops::Bound::{Excluded, Unbounded};

use farleaf_common::control::SessionState;
use farleaf_common::control::upkeep::{Figures, MAX_VISITORS_PER_MESSAGE, Visitor};
use farleaf_common::ids::SessionId;

use super::Pool;
use super::layout::LEAKED_AT;

/// A sweep is due when one part in this many of the heap may have leaked.
const SWEEP_AT_ONE_IN: u64 = 256;
const MAX_HOST_CHARS: usize = 64;

#[derive(Default)]
pub(super) struct Accounts(BTreeMap<SessionId, Account>);

#[derive(Default)]
struct Account {
    visitor: Visitor,
    /// What it has been lent, less what it has freed. Most of that is in trees by now.
    borrowed_bytes: u64,
    has_left: bool,
}

impl Accounts {
    pub fn open(&mut self, session: SessionId) {
        self.0.insert(session, Account::default());
    }

    fn change(&mut self, session: SessionId, change: impl FnOnce(&mut Account)) {
        self.0.get_mut(&session).map(change);
    }

    pub fn introduce(&mut self, session: SessionId, host: String, pid: u32) {
        self.change(session, |Account { visitor, .. }| {
            if !host.is_empty() {
                visitor.host = host.chars().take(MAX_HOST_CHARS).collect();
            }
            visitor.pid = Some(pid);
        });
    }

    pub fn set_idle(&mut self, session: SessionId, bytes: u64) {
        self.change(session, |account| account.visitor.idle_bytes = bytes);
    }

    /// Notes that a request of `session` took the pool's use from `before` to `after`.
    pub fn charge(&mut self, session: SessionId, before: u64, after: u64) {
        self.change(session, |account| {
            account.borrowed_bytes = (account.borrowed_bytes + after).saturating_sub(before);
            account.has_left &= after <= before;
        });
    }

    pub fn is_old(&self, session: SessionId) -> bool {
        self.0.get(&session).is_some_and(|account| account.visitor.is_old)
    }
}

impl Pool {
    /// Records what the server knows of a session's client.
    pub fn note_visitor(&mut self, visitor: Visitor) {
        self.accounts.change(visitor.session, |account| account.visitor = visitor);
    }

    /// Notes that a session has given back all that it held.
    pub fn note_goodbye(&mut self, session: SessionId) {
        self.accounts.change(session, |account| account.has_left = true);
    }

    /// Adds to the estimate of leaks whatever a finished session may have left.
    pub(super) fn close_account(&mut self, session: SessionId) {
        match self.accounts.0.remove(&session) {
            Some(account) if account.has_left => {}
            Some(it) => self.suspect_leak(it.borrowed_bytes.max(it.visitor.idle_bytes).max(1)),
            None => self.suspect_leak(self.bytes_worth_a_sweep()),
        }
    }

    pub(super) fn suspect_leak(&mut self, bytes: u64) {
        let leaked = self.store.get(LEAKED_AT).saturating_add(bytes);
        self.store.set(LEAKED_AT, leaked.min(self.allocator.used_bytes()));
    }

    pub(super) fn bytes_worth_a_sweep(&self) -> u64 {
        self.allocator.heap_bytes() / SWEEP_AT_ONE_IN
    }

    /// What holds the heap.
    pub fn figures(&self) -> Figures {
        let (allocator, used) = (&self.allocator, self.allocator.used_bytes());
        let idle = self.accounts.0.values().map(|account| account.visitor.idle_bytes);
        Figures {
            used,
            free: allocator.free_bytes(),
            leased: idle.fold(0, u64::saturating_add).min(used),
            leaked: self.store.get(LEAKED_AT).min(used),
            unusable: allocator.unusable_bytes(),
            withheld: allocator.withheld_bytes(),
            may_compact: allocator.may_compact(),
            is_shut: allocator.is_shut,
            is_rebuilding: self.is_rebuilding(),
        }
    }

    pub(super) fn visitor(&self, session: SessionId) -> Visitor {
        let known = self.accounts.0.get(&session).map(|account| account.visitor.clone());
        let mut visitor = Visitor { session, ..known.unwrap_or_default() };
        if let SessionState::Unfinished { pid } = self.state_of(session) {
            visitor.pid = visitor.pid.or(pid);
        }
        visitor
    }

    pub(super) fn visitors(&self, after: SessionId) -> Vec<Visitor> {
        let later = self.sessions.range((Excluded(after), Unbounded));
        later.take(MAX_VISITORS_PER_MESSAGE).map(|(&session, _)| self.visitor(session)).collect()
    }

    pub(super) fn describe(&self, session: SessionId) -> String {
        self.visitor(session).to_string()
    }
}
