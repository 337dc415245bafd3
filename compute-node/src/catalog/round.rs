//! A round of upkeep: its place on every server, its barriers, and the trees that it goes through.
//!
//! It lasts as long as the sessions that began it. If one of them ends, as in a change of view, the
//! round frees and retires nothing more, and is run again from the start.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use farleaf_common::control::upkeep::{Chore, Figures, Finding};
use farleaf_common::ids::RegionId;
use farleaf_common::probe::{Mark, Rule, follows, mark};
use futures_util::future::{BoxFuture, join_all};

use super::Catalog;
use super::decisions::DECISIONS;
use super::job::Job;
use crate::cluster::session::{Session, unavailable};
use crate::cluster::{CATALOG_REGION, Directory};
use crate::index::Index;
use crate::{Error, Refusal, Result};

/// How often a round is begun again after losing a session.
const MAX_ROUNDS: u32 = 8;
const FIRST_PAUSE: Duration = Duration::from_micros(20);
const LONGEST_PAUSE: Duration = Duration::from_millis(20);

pub(super) struct Round {
    pub catalog: Arc<Catalog>,
    pub job: Arc<Job>,
    pub sessions: BTreeMap<RegionId, Arc<Session>>,
    /// The regions whose servers did not answer, with their nodes and why.
    pub unreached: BTreeMap<RegionId, (u16, String)>,
    /// How many regions there were when it began.
    regions: usize,
}

/// This client's one turn at upkeep.
struct Turn<'a>(&'a Catalog);

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        *self.0.job.lock() = None;
    }
}

impl Drop for Round {
    fn drop(&mut self) {
        for session in self.sessions.values() {
            drop(session.chore(Chore::End { leaked_bytes: None }));
        }
    }
}

fn busy(reason: impl ToString) -> Error {
    Error::refused(Refusal::Busy, reason)
}

pub(super) async fn figures(session: &Arc<Session>) -> Result<Figures> {
    let read = |finding| if let Finding::Figures(figures) = finding { Some(figures) } else { None };
    session.ask(Chore::Figures, read).await
}

impl Catalog {
    /// Does `work` in a round. It gives `None` if nobody asked for the job, and other upkeep is
    /// under way.
    pub(super) async fn in_round<T>(
        self: &Arc<Self>,
        job: &Arc<Job>,
        is_strict: bool,
        work: impl for<'r> Fn(&'r mut Round) -> BoxFuture<'r, Result<T>>,
    ) -> Result<Option<T>> {
        let period = self.cluster.tuning.upkeep_period;
        let (mut op, mut rounds, mut pause) = (job.op(), 0, period / 16);
        loop {
            job.check()?;
            let error = match self.take_turn(job) {
                Err(error) => error,
                Ok(_turn) => {
                    let (sessions, unreached) = Default::default();
                    let (catalog, job) = (self.clone(), job.clone());
                    let mut round = Round { catalog, job, sessions, unreached, regions: 0 };
                    let (has_begun, done) = match round.begin(is_strict).await {
                        Ok(()) => (true, work(&mut round).await),
                        Err(error) => (false, Err(error)),
                    };
                    match done {
                        Ok(done) => return Ok(Some(done)),
                        Err(_) if round.was_cut_short() && rounds < MAX_ROUNDS => {
                            mark(Mark::RoundCutShort);
                            (op, rounds) = (round.job.op(), rounds + 1);
                            continue;
                        }
                        Err(error) if has_begun => return Err(error),
                        Err(error) => error,
                    }
                }
            };
            if error.refusal() != Some(Refusal::Busy) || op.is_late(&self.cluster) {
                return Err(error);
            } else if !job.is_asked {
                return Ok(None);
            }
            self.cluster.host.sleep(pause).await;
            pause = (pause * 2).min(period * 2);
        }
    }

    /// As [`in_round`](Self::in_round), for a job that was asked for.
    pub(super) async fn in_asked_round<T>(
        self: &Arc<Self>,
        job: &Arc<Job>,
        is_strict: bool,
        work: impl for<'r> Fn(&'r mut Round) -> BoxFuture<'r, Result<T>>,
    ) -> Result<T> {
        self.in_round(job, is_strict, work).await?.ok_or_else(|| busy("other upkeep is under way"))
    }

    fn take_turn(&self, job: &Arc<Job>) -> Result<Turn<'_>> {
        let mut running = self.job.lock();
        if let Some(other) = &*running {
            other.must_yield.fetch_or(job.is_asked && !other.is_asked, Relaxed);
            return Err(busy("this client is running other upkeep"));
        }
        *running = Some(job.clone());
        Ok(Turn(self))
    }
}

/// A tree that upkeep goes through.
pub(super) enum Tree<'a> {
    Listed(Arc<Index>),
    Catalog(&'a Index),
}

impl std::ops::Deref for Tree<'_> {
    type Target = Index;

    fn deref(&self) -> &Index {
        match self {
            Self::Listed(index) => index,
            Self::Catalog(index) => index,
        }
    }
}

pub(super) fn describe(tree: &Index) -> String {
    match tree.name.as_deref() {
        None => "the catalog".into(),
        Some(DECISIONS) => "the tree of transactions' decisions".into(),
        Some(name) => format!("the tree {name:?}"),
    }
}

/// Every tree that is listed now, the hidden ones last. Each is opened only when its turn comes.
pub(super) struct Trees<'a>(&'a Catalog, &'a Job, Option<std::vec::IntoIter<String>>);

impl<'a> Trees<'a> {
    pub async fn list(catalog: &'a Catalog, job: &'a Job) -> Result<Self> {
        let mut names = catalog.list_trees(job.cancel.clone()).await?;
        names.push(DECISIONS.into());
        job.advance(|progress| (progress.pass, progress.bytes_seen) = (progress.pass + 1, 0));
        Ok(Self(catalog, job, Some(names.into_iter())))
    }

    pub async fn next(&mut self) -> Result<Option<Tree<'a>>> {
        while let Some(name) = self.2.as_mut().and_then(Iterator::next) {
            if let Some(tree) = self.0.find_listed(&name, &self.1.cancel).await? {
                return Ok(Some(Tree::Listed(tree)));
            }
        }
        Ok(self.2.take().map(|_| Tree::Catalog(&self.0.index)))
    }
}

impl Round {
    /// Node 0 comes first, so that two rounds never each hold a part of the cluster.
    async fn begin(&mut self, is_strict: bool) -> Result<()> {
        let (catalog, job) = (self.catalog.clone(), self.job.clone());
        let cluster = &catalog.cluster;
        job.op().connect(cluster, CATALOG_REGION).await?;
        catalog.learn_regions().await?;
        self.regions = cluster.regions.count();
        let regions = cluster.all_regions().take(self.regions).filter(|it| !it.is_retired());
        let regions = Vec::from_iter(regions);
        let op = job.op();
        let opened = Vec::from_iter(regions.iter().map(|region| cluster.connect(&op, region.id)));
        let (mut number, mut lent_bytes) = (0, 0);
        for (region, opened) in regions.iter().zip(join_all(opened).await) {
            let session = match opened.and_then(|()| region.new_session()) {
                _ if region.is_retired() => continue,
                Ok(session) => session,
                Err(error) if region.id == CATALOG_REGION => return Err(error),
                Err(Error::DataLost { .. }) => continue,
                Err(Error::Unavailable { node, reason }) => {
                    self.unreached.insert(region.id, (node, reason));
                    continue;
                }
                Err(error) => return Err(error),
            };
            self.sessions.insert(region.id, session.clone());
            let begin = Chore::Begin { number, is_strict, is_asked: job.is_asked };
            let read = |finding| if let Finding::Begun(it) = finding { Some(it) } else { None };
            number = session.ask(begin, read).await?;
            lent_bytes = figures(&session).await?.used.saturating_add(lent_bytes);
        }
        job.advance(|progress| progress.bytes_lent = lent_bytes);
        Ok(())
    }

    fn was_cut_short(&self) -> bool {
        let cluster = &self.catalog.cluster;
        let has_grown = self.regions != 0 && cluster.regions.count() > self.regions;
        !cluster.is_closing() && (has_grown || self.sessions.values().any(|it| !it.is_open()))
    }

    /// From here on, no block that was lent before the round comes into a tree, but for those of
    /// bulk loads, which the servers have been told of.
    ///
    /// A client may have written a block on one server and been fenced there, and commit it on
    /// another whose first barrier it has already passed. Hence the second.
    pub async fn shut_out_old_blocks(&self) -> Result<()> {
        self.barrier(false).await?;
        self.catalog.learn_regions().await?;
        if let Some(new) = self.catalog.cluster.all_regions().nth(self.regions) {
            return Err(unavailable(new.node, "it joined while upkeep was beginning"));
        }
        if follows(Rule::BarrierRunsTwice) { self.barrier(false).await } else { Ok(()) }
    }

    /// Waits until every session on every server has passed a barrier, or is finished.
    pub async fn barrier(&self, is_last: bool) -> Result<()> {
        let passing = self.sessions.values().map(|session| self.barrier_on(session, is_last));
        join_all(Vec::from_iter(passing)).await.into_iter().collect()
    }

    async fn barrier_on(&self, session: &Arc<Session>, is_last: bool) -> Result<()> {
        let (cluster, op, node) = (&self.catalog.cluster, self.job.op(), session.node);
        let (mut chore, mut pause) = (Chore::Barrier { is_last }, FIRST_PAUSE);
        let read = |finding| if let Finding::Visitors(it) = finding { Some(it) } else { None };
        while let Some(awaited) = session.ask(chore, read).await?.pop() {
            self.job.check()?;
            // One that nobody asked for would keep clients from reusing blocks while it waited.
            if op.is_late(cluster) || awaited.is_old && !self.job.is_asked {
                return Err(busy(match awaited.is_old {
                    true => format!(
                        "{awaited} of {node} is a client of release 0.1, which takes no part in upkeep; stop it or upgrade it"
                    ),
                    false => format!(
                        "{awaited} of {node} has held up upkeep for {:?}: it is stopped, or is in a bulk load that uses a node which is being drained",
                        cluster.tuning.timeout
                    ),
                }));
            }
            cluster.host.sleep(pause).await;
            self.job.has_rested();
            (chore, pause) = (Chore::Awaited, LONGEST_PAUSE.min(pause * 2));
        }
        Ok(())
    }
}
