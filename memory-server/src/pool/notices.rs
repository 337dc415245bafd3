//! What sessions are told unasked: how crowded the pool is, and when to give back what is idle.
//!
//! A recall holds up nothing here. The client that began it asks how it stands, and decides when
//! it has waited long enough.

use std::collections::BTreeMap;
use std::task::{Context, Poll, Waker};

use farleaf_common::control::upkeep::Season;
use farleaf_common::control::{Notice, Reply};
use farleaf_common::ids::SessionId;

use super::Pool;

/// A change in free space is news only if it is more than this for each session.
const QUIET_BYTES: u64 = 64 << 10;

#[derive(Default)]
pub(super) struct Notices {
    listeners: BTreeMap<SessionId, Listener>,
    /// The figures that listeners are given. They lag, so that not every change is sent to all.
    sessions: u32,
    free_bytes: u64,
    recalls: u64,
    leave: bool,
    season: Season,
}

#[derive(Default)]
struct Listener {
    /// The last recall that was sent to it. Those that begin before it answers share that one.
    recall: u64,
    debt: Debt,
    told: Notice,
    waker: Option<Waker>,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Debt {
    #[default]
    None,
    Awaited,
    /// A client has given up on it, so no other waits for it until it has answered.
    Overdue,
}

impl Listener {
    fn wake(&mut self) {
        self.waker.take().into_iter().for_each(Waker::wake);
    }
}

impl Notices {
    pub fn forget(&mut self, session: SessionId) {
        self.listeners.remove(&session);
    }

    pub fn recall(&mut self, caller: SessionId) -> Reply {
        self.recalls += 1;
        for (&session, listener) in &mut self.listeners {
            if session != caller && listener.debt == Debt::None {
                (listener.recall, listener.debt) = (self.recalls, Debt::Awaited);
                listener.wake();
            }
        }
        self.check_recall(caller, self.recalls, false)
    }

    pub fn check_recall(&mut self, caller: SessionId, recall: u64, give_up: bool) -> Reply {
        let mut awaited = 0;
        for (&session, listener) in &mut self.listeners {
            if session != caller && listener.debt == Debt::Awaited && listener.recall <= recall {
                listener.debt = if give_up { Debt::Overdue } else { Debt::Awaited };
                awaited += u32::from(!give_up);
            }
        }
        Reply::Recalling { recall, awaited }
    }

    pub fn answer_recall(&mut self, session: SessionId) -> Reply {
        self.listeners.entry(session).and_modify(|listener| listener.debt = Debt::None);
        Reply::Done
    }
}

impl Pool {
    /// Has every listener told how the pool stands, if that has changed much.
    pub(super) fn update_notices(&mut self) {
        let (sessions, free_bytes) = (self.sessions.len() as u32, self.allocator.offered_bytes());
        let (season, told) = (self.season(), &mut self.notices);
        let quiet_bytes = (told.free_bytes / 4).max(u64::from(sessions) * QUIET_BYTES);
        if told.sessions.abs_diff(sessions) > told.sessions / 4
            || told.free_bytes.abs_diff(free_bytes) > quiet_bytes
            || told.season != season
        {
            (told.sessions, told.free_bytes, told.season) = (sessions, free_bytes, season);
            told.listeners.values_mut().for_each(Listener::wake);
        }
    }

    /// Sets whether every session is asked to finish its writes and end.
    pub fn ask_to_leave(&mut self, leave: bool) {
        self.notices.leave = leave;
        self.notices.listeners.values_mut().for_each(Listener::wake);
    }

    /// The notice for `session`, once that differs from the last one given. A session takes part
    /// in recalls from the first such call, so none is made for a client that knows of no notices.
    pub fn poll_notice(&mut self, session: SessionId, cx: &mut Context<'_>) -> Poll<Notice> {
        if !self.sessions.contains_key(&session) {
            return Poll::Pending;
        }
        let Notices { ref mut listeners, sessions, free_bytes, leave, season, .. } = self.notices;
        let listener = listeners.entry(session).or_default();
        let notice = Notice { sessions, free_bytes, recall: listener.recall, leave, season };
        if std::mem::replace(&mut listener.told, notice) != notice {
            return Poll::Ready(notice);
        }
        listener.waker = Some(cx.waker().clone());
        Poll::Pending
    }
}
