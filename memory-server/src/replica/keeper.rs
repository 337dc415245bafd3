//! A replica's standing tasks: its clock, its dealings with the store of views, and its leaving.

use std::convert::Infallible;
use std::pin::pin;
use std::sync::Arc;

use farleaf_common::control::group::{Member, Role, View};
use farleaf_common::control::peer::{Answer, Call};
use farleaf_common::control::wire::MAX_FRAME_BYTES;
use farleaf_common::ids::{CopyId, NodeId, PoolId};
use futures_util::future::{join_all, join5, select};

use super::enlist::new_copy_id;
use super::lead::Leader;
use super::membership::Standing;
use super::{Errand, Replica, State, report};
use crate::pool::Lineage;

/// How many ticks pass between two looks at the store, and between two offers of a spare.
const POLL_TICKS: u32 = 20;
const OFFER_TICKS: u32 = 2;
/// The most addresses of other nodes that clients are told.
const MAX_NEIGHBOURS: usize = 768;

/// Whether a store that holds `stored` has lost `known`, which it held before it was asked. One
/// that is restored from a snapshot does.
fn is_set_back(stored: &View, known: &View) -> bool {
    stored.pool.id == known.pool.id && stored.epoch <= known.epoch && stored != known
}

impl Replica {
    /// Plays its part for as long as it is polled.
    pub async fn run(self: Arc<Self>) -> Infallible {
        join5(self.tick(), self.propose(), self.poll_store(), self.offer(), self.reign()).await.0
    }

    async fn pause(&self, ticks: u32) {
        self.world.sleep(self.settings.timing.tick * ticks).await;
    }

    async fn tick(&self) -> Infallible {
        loop {
            self.pause(1).await;
            self.update(|state| {
                state.membership.tick(self.world.now());
                if state.role() == Role::Joining && state.membership.misses_primary() {
                    state.leader = None;
                    state.evict_all();
                }
            });
        }
    }

    async fn reign(self: &Arc<Self>) -> Infallible {
        loop {
            let reign =
                self.until(&self.changed, |state| state.is_primary().then_some(state.reign)).await;
            tracing::info!("now the primary");
            // This is polled first, so a leader takes no step once it has been deposed.
            let deposed = self.until_true(|state| state.reign != reign);
            select(pin!(deposed), pin!(Leader::lead(self.clone()))).await;
        }
    }

    /// Writes each view that the membership proposes, and obeys whichever view is then stored.
    async fn propose(&self) -> Infallible {
        let next = |state: &mut State| Some((state.view().clone(), state.membership.proposal()?));
        loop {
            let (old, new) = self.until(&self.changed, next).await;
            let is_stranded = self.state.lock().membership.standing() == Standing::Stranded;
            let said = if is_stranded { self.roll_call(&old).await } else { Vec::new() };
            if said.iter().any(|said| matches!(said, Some((_, true)))) {
                self.update(|state| {
                    let own = old.members().position(|it| it.copy == state.membership.me.copy);
                    state.membership.heard();
                    if own.is_some_and(|at| said[at] == Some((state.membership.me.copy, true))) {
                        tracing::warn!(
                            "the pool file is a duplicate of one that another server has"
                        );
                        let copy = new_copy_id(&*self.world);
                        self.pool.lock().set_lineage(Lineage::Whole(copy));
                        state.membership.start_over(copy);
                    }
                });
            } else if self.heed(self.store.swap(self.node, Some(old), Some(new))).await {
                continue;
            }
            self.pause(1).await;
        }
    }

    /// Asks the server at each address of `view` which copy it holds, and whether it is at work.
    async fn roll_call(&self, view: &View) -> Vec<Option<(CopyId, bool)>> {
        let me = self.state.lock().membership.me.clone();
        let ask = async |member: &Member| {
            if (&member.address, &member.host) == (&me.address, &me.host) {
                return Some((me.copy, false));
            } else if member.address == me.address {
                return None;
            }
            match self.ask_once(&member.address, Call::Who).await {
                Ok(Answer::Copy { copy, is_working }) => Some((copy, is_working)),
                _ => None,
            }
        };
        join_all(Vec::from_iter(view.members().map(ask))).await
    }

    /// Takes in the store's answer to a `request` that is made now, and says whether that was a
    /// view of this group.
    async fn heed(&self, request: impl Future<Output = Result<Option<View>, String>>) -> bool {
        let known = self.state.lock().view().clone();
        let said = request.await;
        let gone = || match self.pool.lock().is_retired() {
            true => format!("{} has been drained, so this server can be stopped", self.node),
            false => {
                format!("the store has no view of {}, so the node cannot fail over", self.node)
            }
        };
        let view = said.and_then(|view| match view.ok_or_else(gone)? {
            view if is_set_back(&view, &known) => Err(format!(
                "the store has an old view of {}, so the node cannot fail over",
                self.node
            )),
            view => Ok(view),
        });
        self.update(|state| report(&mut state.store_problem, view.as_ref().err().cloned()));
        view.is_ok_and(|view| {
            let pool = view.pool;
            self.learn(view);
            self.state.lock().view().pool == pool
        })
    }

    async fn poll_store(&self) -> Infallible {
        loop {
            self.pause(POLL_TICKS).await;
            if self.heed(self.read_or_put_back()).await {
                self.learn_neighbours().await;
            }
        }
    }

    async fn read_or_put_back(&self) -> Result<Option<View>, String> {
        let known = self.state.lock().view().clone();
        let stored = self.store.read(self.node).await?;
        let is_lost = stored.as_ref().is_none_or(|stored| is_set_back(stored, &known));
        // While every mirror follows it, no later view can have been acted on.
        let serving = |state: &State| state.lead.term.as_ref().map(|_| state.view().clone());
        let current = serving(&self.state.lock());
        if !is_lost || current.is_none() || self.pool.lock().is_retired() {
            return Ok(stored);
        }
        tracing::warn!("the store had lost the view, which is now put back");
        self.store.swap(self.node, stored, current).await
    }

    pub(super) async fn learn_neighbours(&self) {
        if let Ok(views) = self.store.others(self.node).await {
            let mut bytes = 0;
            let fits = |address: &String| {
                bytes += address.len();
                bytes < MAX_FRAME_BYTES / 2
            };
            let addresses = views.iter().flat_map(View::members).map(|it| it.address.clone());
            self.state.lock().neighbours =
                addresses.take(MAX_NEIGHBOURS).take_while(fits).collect();
        }
    }

    /// Deletes the view of a retired node, so that clients are told of its servers no more and its
    /// id is free.
    pub(super) async fn drop_view(&self, node: NodeId, pool: PoolId) -> Result<(), String> {
        if node == self.node {
            return Err("that is its own view".into());
        }
        let mut stored = self.store.read(node).await?;
        while let Some(view) = stored.filter(|view| view.pool.id == pool) {
            stored = self.store.swap(node, Some(view), None).await?;
        }
        self.learn_neighbours().await;
        Ok(())
    }

    /// As a spare, keeps telling the primary that it is there.
    async fn offer(&self) -> Infallible {
        let as_spare = |state: &mut State| {
            let is_spare =
                state.membership.standing() == Standing::Outside && state.leader.is_none();
            (is_spare && !state.membership.is_leaving)
                .then(|| (state.membership.me.clone(), state.view().clone()))
        };
        let mut line = None;
        loop {
            let (me, view) = self.until(&self.changed, as_spare).await;
            let offered = async {
                let primary = &view.primary.address;
                let mut open = match line.take().filter(|(to, _)| to == primary) {
                    Some((_, open)) => open,
                    None => self.dial(primary).await?,
                };
                self.ask(&mut *open, Call::Offer(me.clone()).into()).await?;
                Ok((primary.clone(), open))
            };
            let offered: Result<_, String> = offered.await;
            let problem = offered.as_ref().err().map(|why| {
                format!(
                    "it waits for a primary; that at {} cannot be used: {why}",
                    view.primary.address
                )
            });
            line = offered.ok();
            if line.is_none() && self.heed(self.store.read(self.node)).await {
                self.start_afresh_if_lost(me, &view).await;
            }
            let is_news = self.update(|state| {
                let is_news = *state.view() != view;
                report(&mut state.join_problem, problem.filter(|_| !is_news));
                is_news
            });
            if !is_news {
                self.pause(if line.is_some() { OFFER_TICKS } else { 2 * OFFER_TICKS }).await;
            }
        }
    }

    /// If another copy has taken the place of every member, the node's data is gone. A blank
    /// server then starts it again as another pool, as an unreplicated one would.
    async fn start_afresh_if_lost(&self, me: Member, view: &View) {
        let spec = self.pool.lock().header().spec();
        let may_found = |state: &State| {
            state.view() == view && state.leader.is_none() && state.membership.me == me
        };
        if spec.id == view.pool.id || !may_found(&self.state.lock()) {
            return;
        }
        // Members may have come back at each other's addresses.
        let is_stranger = |said: Option<(CopyId, _)>| said.is_some_and(|it| !view.names(it.0));
        let is_lost = self.roll_call(view).await.into_iter().all(is_stranger);
        if is_lost && may_found(&self.state.lock()) {
            tracing::warn!("every copy of {} has been lost, so it starts again empty", self.node);
            let (epoch, copy) = (view.epoch.saturating_add(1), me.copy);
            let new = View { epoch, pool: spec, primary: me, mirrors: Vec::new() };
            self.pool.lock().set_lineage(Lineage::Whole(copy));
            self.heed(self.store.swap(self.node, Some(view.clone()), Some(new))).await;
        }
    }

    /// Gives up its part so that no client sees an error, or gives up trying after a few seconds.
    /// Unless its pool `outlives` it, the last copy of a node takes the view with it.
    pub async fn leave(&self, outlives: bool) {
        self.update(|state| state.membership.is_leaving = true);
        let is_gone =
            |state: &State| state.lead.has_stopped || !state.is_primary() && state.leader.is_none();
        let leaving = async {
            loop {
                let is_adrift =
                    |state: &State| state.role() == Role::Mirror && state.leader.is_none();
                // Its primary may have just handed over to it.
                if is_adrift(&self.state.lock()) {
                    self.heed(self.store.read(self.node)).await;
                }
                if is_gone(&self.state.lock()) {
                    break;
                }
                let (primary, copy) = self.update(|state| {
                    if state.is_primary() {
                        state.lead.errand = Some(Errand::HandOver { stay: false });
                    }
                    let primary = state.leader.map(|_| state.view().primary.address.clone());
                    (primary, state.membership.me.copy)
                });
                if let Some(primary) = primary {
                    drop(self.ask_once(&primary, Call::Leave(copy)).await);
                }
                self.within(OFFER_TICKS, self.until_true(is_gone)).await;
            }
        };
        self.within(6 * self.settings.timing.patience, leaving).await;
        let is_last = |state: &State| state.is_primary() && state.view().mirrors.is_empty();
        let last =
            Some(&*self.state.lock()).filter(|state| is_last(state)).map(|it| it.view().clone());
        if last.is_some() && !outlives {
            drop(self.store.swap(self.node, last, None).await);
        }
    }
}
