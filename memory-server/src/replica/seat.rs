//! A client's session with a primary or with a follower.

use std::future::poll_fn;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;

use farleaf_common::control::{Grant, Notice, Reply, Request};
use farleaf_common::ids::SessionId;
use farleaf_common::probe::{Rule, follows};
use tokio::sync::Notify;

use super::{Errand, Replica, State, Term};

/// Says that a session must end.
#[derive(Default)]
pub(super) struct Eviction(AtomicBool, Notify);

impl Eviction {
    pub fn begin(&self) {
        self.0.store(true, SeqCst);
        self.1.notify_waiters();
    }
}

/// One session. Whoever has it must end the session once it is [`evicted`](Self::evicted), and
/// [`vacate`](Self::vacate) it once the session is fenced.
pub struct Seat {
    /// What the session may use.
    pub grant: Grant,
    replica: Arc<Replica>,
    eviction: Arc<Eviction>,
    /// The term of a session with the primary.
    term: Option<Arc<Term>>,
    reign: u64,
}

impl Replica {
    /// Opens a session as the primary, or says why not. It waits a little if the view is changing.
    pub async fn open(self: &Arc<Self>) -> Result<Seat, String> {
        let opened = self.until(&self.flushed, |state| match state.lead.term.clone() {
            Some(term) => {
                let grant = self.pool.lock().open_session(None).map_err(|why| why.to_string());
                Some(grant.map(|grant| self.seat(state, grant, Some(term))))
            }
            None if state.is_primary() => None,
            None => {
                let (role, primary) = (state.role(), &state.view().primary.address);
                Some(Err(format!("its role is {role}, and the primary was last at {primary}")))
            }
        });
        let late = || {
            let problem = self.state.lock().store_problem.clone();
            Err(format!(
                "its group is changing{}",
                problem.map_or(String::new(), |why| format!(": {why}"))
            ))
        };
        let seat = self.within(self.settings.timing.patience, opened).await.unwrap_or_else(late)?;
        if seat.flush().await.is_none() {
            seat.vacate().await;
            return Err("its group changed while the session was being opened".into());
        }
        Ok(seat)
    }

    /// Lets in, as a follower, a session that the primary has opened.
    pub fn admit(self: &Arc<Self>, session: SessionId) -> Result<Seat, String> {
        let state = &mut *self.state.lock();
        let grant = state.leader.and_then(|_| self.pool.lock().admit_guest(session));
        Ok(self.seat(state, grant.ok_or("the session has ended")?, None))
    }

    fn seat(self: &Arc<Self>, state: &mut State, grant: Grant, term: Option<Arc<Term>>) -> Seat {
        let eviction = Arc::<Eviction>::default();
        state.seats.insert(grant.session, eviction.clone());
        Seat { grant, replica: self.clone(), eviction, term, reign: state.reign }
    }
}

impl Seat {
    fn is_evicted(&self) -> bool {
        self.eviction.0.load(SeqCst)
    }

    /// Completes when the session must end.
    pub async fn evicted(&self) {
        let begun = self.eviction.1.notified();
        if !self.is_evicted() {
            begun.await;
        }
    }

    /// Carries out one request. Gives nothing if the session has been evicted.
    pub async fn handle(&self, request: Request) -> Option<Reply> {
        let (replica, session) = (&self.replica, self.grant.session);
        if request == Request::Surrender {
            replica.update(|state| state.membership.release(session));
            return Some(Reply::Done);
        } else if self.is_evicted() {
            return None;
        }
        Some(match (request, &self.term) {
            (Request::Renew, None) => {
                let promise = replica.state.lock().membership.promise(session, replica.world.now());
                Reply::Promised { nanos: promise.as_nanos() as u64 }
            }
            (_, None) => Reply::Refused("it is not the primary".into()),
            (Request::Followers, Some(term)) => {
                let whole = replica.state.lock().view().mirrors.len() as u8;
                let (addresses, notes_offset) =
                    (term.followers.clone(), replica.pool.lock().locks().offset);
                Reply::Followers { addresses, whole, notes_offset, copies_short: term.copies_short }
            }
            (Request::SwitchOver, _) => replica.update(|state| {
                if state.view().mirrors.is_empty() {
                    return Reply::Refused("it has no mirror to hand over to".into());
                }
                state.lead.errand.get_or_insert(Errand::HandOver { stay: true });
                Reply::Done
            }),
            (Request::DropView { node, pool }, _) => {
                replica.drop_view(node, pool).await.map_or_else(Reply::Refused, |()| Reply::Done)
            }
            (request, _) => {
                let reply = replica.pool.lock().handle(session, request);
                self.flush().await?;
                reply
            }
        })
    }

    /// The next notice for the client, which is lost if this is dropped.
    ///
    /// It waits for the followers as a reply does. A client that has heard that a node is drained
    /// says so to all, and a mirror that took over without knowing it would lend blocks again.
    pub async fn next_notice(&self) -> Notice {
        loop {
            let (pool, session) = (&self.replica.pool, self.grant.session);
            let notice = poll_fn(|cx| pool.lock().poll_notice(session, cx)).await;
            if self.flush().await.is_some() {
                return notice;
            }
        }
    }

    /// Waits until every follower has all that the pool has done so far, unless the term ends first.
    async fn flush(&self) -> Option<()> {
        let replica = &self.replica;
        let has_changes = replica.pool.lock().has_changes();
        let needed = replica.state.lock().lead.flushes_begun + u64::from(has_changes);
        if has_changes {
            replica.changed.notify_waiters();
        }
        let is_done = |state: &mut State| match self.is_evicted() {
            true => Some(None),
            false => {
                let is_done =
                    state.lead.flushes_done >= needed || !follows(Rule::ReplyAfterMirrors);
                is_done.then_some(Some(()))
            }
        };
        replica.until(&replica.flushed, is_done).await
    }

    /// Says that no verb of the session can land here any more. On a primary it completes when the
    /// session is finished.
    pub async fn vacate(&self) {
        let (replica, session) = (&self.replica, self.grant.session);
        let is_ours = |state: &State| self.term.is_some() && state.reign == self.reign;
        replica.update(|state| {
            state.seats.remove(&session);
            if is_ours(state) {
                state.lead.ended.push(session);
            }
        });
        let is_over =
            |state: &mut State| !is_ours(state) || !replica.pool.lock().is_unfinished(session);
        replica.until(&replica.flushed, |state| is_over(state).then_some(())).await;
    }
}
