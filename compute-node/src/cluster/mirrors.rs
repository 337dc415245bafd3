//! A session's part on the followers of a replicated node: writing to them, and their leases.
//!
//! It is one session across the group, which ends everywhere when it ends anywhere. Whatever a
//! reader can see at the primary is already on every follower. The primary may have been deposed
//! and still answer, so what it shows counts only while every follower's promise holds.

use std::future::{Pending, pending};
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::time::Duration;

use farleaf_common::control::{Notice, Reply, Request};
use farleaf_common::probe::{Mark, Rule, follows, mark};
use farleaf_fabric::{
    BoxFuture, Connection, Control, Fabric, FabricError, Host, SessionEnded, Shared, Verb,
};
use futures_util::FutureExt;
use futures_util::future::{AbortHandle, Abortable, Either, OptionFuture, abortable, join, select};
use smallvec::SmallVec;

use super::Cluster;
use super::batch::{Batch, Failure, count};
use super::op::Attempt;
use super::region::Region;
use super::session::Session;
use crate::counters::Tally;
use crate::{Error, Refusal};

/// A lease ends one part in this many before its promise, so clocks' rates may differ by as much.
const DRIFT_ONE_IN: u64 = 8;
const RENEWALS_PER_LEASE: u32 = 4;
/// The longest promise that is believed.
const MAX_LEASE: Duration = Duration::from_secs(10);
const FIRST_PAUSE: Duration = Duration::from_micros(20);
const LONGEST_PAUSE: Duration = Duration::from_millis(5);
/// How many pauses a session that is asked to leave gives to the attempts that are using it.
const GRACE_PAUSES: u32 = 12;

pub(crate) struct Mirrors {
    /// At most two.
    followers: Vec<Follower>,
    /// How many of them are known to hold everything.
    pub(super) whole: AtomicUsize,
    notes_offset: u64,
    copies_short: u8,
    host: Arc<dyn Host>,
    patience: Duration,
    /// How many commits are between their first WRITE and their last.
    committing: AtomicUsize,
    /// Set when no further commit may begin.
    is_shut: AtomicBool,
    /// Completes when the session ends, and what makes it do so.
    ended: (Shared<Abortable<Pending<()>>>, AbortHandle),
}

struct Follower {
    address: String,
    fabric: Arc<dyn Fabric>,
    control: Box<dyn Control>,
    /// When its lease ends, in nanoseconds of the host's clock.
    lease_end: AtomicU64,
}

/// A commit that a planned change must wait for.
pub(crate) struct Committing<'a>(&'a AtomicUsize);

impl Drop for Committing<'_> {
    fn drop(&mut self) {
        self.0.fetch_sub(1, SeqCst);
    }
}

fn writes_of<'a>(verbs: &'a [Verb<'_>]) -> impl Iterator<Item = Verb<'a>> {
    verbs.iter().filter_map(|verb| match *verb {
        Verb::Write { offset, from } => Some(Verb::Write { offset, from }),
        _ => None,
    })
}

fn pauses() -> impl Iterator<Item = Duration> {
    std::iter::successors(Some(FIRST_PAUSE), |pause| Some(LONGEST_PAUSE.min(*pause * 2)))
}

impl Mirrors {
    pub(super) fn new(
        cluster: &Cluster,
        followers: Vec<Connection>,
        notes_offset: u64,
        copies_short: u8,
    ) -> Self {
        let follower = |Connection { server, fabric, control, .. }| Follower {
            address: server.address,
            fabric,
            control,
            lease_end: 0.into(),
        };
        let (ended, end) = abortable(pending());
        Self {
            ended: (Shared::new(ended), end),
            followers: followers.into_iter().map(follower).collect(),
            whole: 0.into(),
            notes_offset,
            copies_short,
            host: cluster.host.clone(),
            patience: cluster.tuning.timeout,
            committing: 0.into(),
            is_shut: false.into(),
        }
    }

    /// Each follower's address, and the path to its memory. A joiner comes last.
    pub(super) fn paths(&self) -> impl Iterator<Item = (&str, &dyn Fabric)> {
        self.followers.iter().map(|follower| (&*follower.address, &*follower.fabric))
    }

    /// Whether a new block must be on every follower before a commit names it. Either of two might
    /// be promoted with the commit, and would then pass on the node and not the block.
    pub fn needs_blocks_ahead(&self) -> bool {
        self.followers.len() > 1 && follows(Rule::BlockEverywhereFirst)
    }

    /// Whether no follower can have taken the primary's place yet.
    #[inline]
    pub(super) fn lease_holds(&self) -> bool {
        let end = self.followers.iter().map(|follower| follower.lease_end.load(SeqCst)).min();
        end.is_none_or(|end| (self.host.now().as_nanos() as u64) < end)
            || !follows(Rule::LeaseAfterBatch)
    }

    /// Waits until the leases are renewed, which shows that the primary was still that before.
    pub(super) async fn await_lease(&self, session: &Session) -> Result<(), FabricError> {
        mark(Mark::LeaseLapsed);
        let deadline = self.host.now().saturating_add(self.patience);
        for pause in pauses() {
            if self.lease_holds() {
                return Ok(());
            } else if !session.is_open() || self.host.now() > deadline {
                break;
            }
            self.host.sleep(pause).await;
        }
        Err(FabricError::Failed("its mirrors no longer vouch for the primary".into()))
    }

    /// Lets a commit begin, unless the session is about to end.
    pub fn begin_commit(&self) -> Option<Committing<'_>> {
        self.committing.fetch_add(1, SeqCst);
        Some(Committing(&self.committing)).filter(|_| !self.is_shut.load(SeqCst))
    }

    /// Sends a batch of WRITEs to every follower, after any `note` of a lock and the node under it,
    /// and sees that they have arrived.
    pub async fn write(
        &self,
        tally: &Tally,
        note: Option<(u32, u64)>,
        verbs: &[Verb<'_>],
    ) -> Result<(), FabricError> {
        let note = note.filter(|_| follows(Rule::NoteBeforeWrite));
        let note =
            note.map(|(lock, node)| (self.notes_offset + 8 * u64::from(lock), node.to_le_bytes()));
        let write_to = async |follower: &Follower| {
            let mut echo = [0; 8];
            let mut batch = SmallVec::<[Verb<'_>; 6]>::new();
            batch.extend(note.as_ref().map(|(offset, from)| Verb::Write { offset: *offset, from }));
            batch.extend(writes_of(verbs));
            batch.push(Verb::Read { offset: self.notes_offset, into: &mut echo });
            batch.iter().for_each(|verb| count(tally, verb));
            farleaf_fabric::run(&*follower.fabric, &mut batch).await
        };
        let Some((first, rest)) = self.followers.split_first() else { return Ok(()) };
        tally.round_trips.add(1);
        match join(
            write_to(first),
            OptionFuture::from(rest.first().map(|it| Box::pin(write_to(it)))),
        )
        .await
        {
            (first, None) => first,
            (first, Some(second)) if first == second => first,
            (first, Some(second)) => {
                first.and(second).map_err(|why| FabricError::Failed(why.to_string().into()))
            }
        }
    }

    /// Runs the batch of a commit under the lock in `note`: on the followers, and then on the primary.
    ///
    /// The future is boxed, so that commits to other nodes do not carry its size.
    pub(super) fn commit<'a>(
        &'a self,
        through: (&'a Session, &'a Tally),
        note: (u32, u64),
        verbs: &'a mut [Verb<'_>],
    ) -> Batch<'a, 'a> {
        Batch::Waiting(Box::pin(self.commit_in_turn(through, note, verbs)))
    }

    /// Stands in for [`commit`](Self::commit) on the ready port, which no replicated node has.
    pub(super) fn commit_now(
        &self,
        (session, _): (&Session, &Tally),
        _: (u32, u64),
        _: &mut [Verb<'_>],
    ) -> Result<(), Failure> {
        Err(Failure::unsent(session))
    }

    async fn commit_in_turn(
        &self,
        (session, tally): (&Session, &Tally),
        note: (u32, u64),
        verbs: &mut [Verb<'_>],
    ) -> Result<(), Failure> {
        let is_midway = !self.followers.is_empty();
        let failed = |is_midway| move |error| Failure::new(session, error, is_midway);
        if !follows(Rule::MirrorsFirst) {
            let mut echo = [0; 8];
            let mut early =
                Vec::from_iter(writes_of(verbs).chain([Verb::Read { offset: 0, into: &mut echo }]));
            Batch::post_bare(session, tally, &mut early).await.map_err(failed(false))?;
        }
        let is_begun = !follows(Rule::MirrorsFirst);
        self.write(tally, Some(note), verbs).await.map_err(failed(is_begun))?;
        // Every later primary has it now, so this needs no lease.
        Batch::post_bare(session, tally, verbs).await.map_err(failed(is_midway))
    }

    /// Gives up on the primary's `reply` when the session ends. A primary that has been replaced
    /// because it is stopped would hold up the caller, and any lock queue behind it.
    pub(super) fn unless_ended(
        &self,
        reply: BoxFuture<Result<Reply, SessionEnded>>,
    ) -> BoxFuture<Result<Reply, SessionEnded>> {
        Box::pin(select(reply, self.ended.0.clone()).map(|first| match first {
            Either::Left((reply, _)) => reply,
            Either::Right(_) => Err(SessionEnded("the session has ended".into())),
        }))
    }

    /// Ends the session on every follower, and frees them of their promises.
    pub(super) fn close(&self) {
        self.ended.1.abort();
        for follower in &self.followers {
            follower.lease_end.store(0, SeqCst);
        }
        for follower in &self.followers {
            drop(follower.control.call(Request::Surrender));
            drop(follower.control.close());
        }
    }

    /// Asks a follower for a promise. The future gives when the lease on it ends, and its length.
    fn renew(&self, index: usize) -> BoxFuture<Option<(u64, Duration)>> {
        let (host, asked) = (self.host.clone(), self.host.now());
        let reply = self.followers[index].control.call(Request::Renew);
        Box::pin(async move {
            let Ok(Reply::Promised { nanos }) = reply.await else { return None };
            let start = if follows(Rule::LeaseFromRequest) { asked } else { host.now() };
            let nanos = nanos.min(MAX_LEASE.as_nanos() as u64);
            Some((
                start.as_nanos() as u64 + nanos - nanos / DRIFT_ONE_IN,
                Duration::from_nanos(nanos),
            ))
        })
    }
}

impl Session {
    /// Fails if the node has too few copies for an entry to be written.
    #[inline]
    pub fn check_copies(&self) -> Attempt<()> {
        match &self.mirrors {
            Some(mirrors) if mirrors.copies_short > 0 => Err(self.too_few_copies(mirrors).into()),
            _ => Ok(()),
        }
    }

    #[cold]
    fn too_few_copies(&self, mirrors: &Mirrors) -> Error {
        let reason = format!(
            "{} refuses writes until it has {} more whole {}, as its --min-copies demands; start another \
             server for it, or wait for the one that is joining",
            self.node,
            mirrors.copies_short,
            if mirrors.copies_short == 1 { "copy" } else { "copies" },
        );
        Error::refused(Refusal::TooFewCopies, reason)
    }
}

impl Cluster {
    /// Keeps a session's leases, and ends it as soon as any follower does.
    pub(super) fn keep_leases(&self, session: &Arc<Session>) {
        for (index, follower) in session.mirrors.iter().flat_map(|it| &it.followers).enumerate() {
            let (weak, gone) =
                (Arc::downgrade(session), follower.control.next_notice(Notice::default()));
            self.host.spawn(Box::pin(async move {
                gone.await;
                weak.upgrade()
                    .inspect(|session| session.lose(&"a mirror has ended the session, or is gone"));
            }));
            let (weak, mut pause) = (Arc::downgrade(session), LONGEST_PAUSE);
            let mut renew_once = async move || {
                let renewal =
                    weak.upgrade().filter(|it| it.is_open())?.mirrors.as_ref()?.renew(index);
                let (renewal, session) = (renewal.await, weak.upgrade()?);
                let Some((end, lease)) = renewal else {
                    session.lose(&"a mirror did not renew its lease");
                    return None;
                };
                let mirrors = session.mirrors.as_ref()?;
                let lease_end = &mirrors.followers[index].lease_end;
                if !lease.is_zero() {
                    pause = FIRST_PAUSE.max(lease / RENEWALS_PER_LEASE);
                    lease_end.store(end, SeqCst);
                }
                // A lease that has been surrendered must stay so.
                if !session.is_open() {
                    lease_end.store(0, SeqCst);
                }
                let sleep = mirrors.host.sleep(pause);
                drop(session);
                sleep.await;
                Some(())
            };
            self.host.spawn(Box::pin(async move { while renew_once().await.is_some() {} }));
        }
    }

    /// Ends a session whose group is about to change, with no write cut short and no block lost.
    pub(super) async fn retire(self: &Arc<Self>, region: &Arc<Region>, session: Arc<Session>) {
        let Some(mirrors) = &session.mirrors else { return };
        mark(Mark::SessionDrained);
        session.is_offered.store(false, Relaxed);
        // The region holds it, and so does this task. Any other holder is at work.
        for pause in
            pauses().take(GRACE_PAUSES as usize).take_while(|_| Arc::strong_count(&session) > 2)
        {
            self.host.sleep(pause).await;
        }
        mirrors.is_shut.store(true, SeqCst);
        for pause in pauses().take_while(|_| mirrors.committing.load(SeqCst) > 0) {
            self.host.sleep(pause).await;
        }
        self.give_back_through(region, &session).await;
        drop(session.chore(farleaf_common::control::upkeep::Chore::Leave));
        drop(session.close());
    }
}
