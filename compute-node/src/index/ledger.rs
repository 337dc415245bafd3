//! Decisions: the entries of a hidden tree, each of which says whether one transaction committed.
//!
//! ```text
//! entry (8, big-endian)  ->  sequence * 4 + state (8)
//! ```
//!
//! Only an entry's own client makes it, commits it or moves it on. Anyone may abort it.

use std::sync::{Arc, OnceLock, Weak};
use std::time::Duration;

use farleaf_common::probe::{Mark, Rule, follows, mark};
use farleaf_fabric::sync::Mutex;
use futures_util::future::BoxFuture;

use super::convoy::Convoys;
use super::revise::{Need, Revision, Stored};
use super::scan::Cursor;
use super::settle::{Verdicts, Writer};
use super::{Index, shrug};
use crate::cluster::Cluster;
use crate::cluster::close::client_closed;
use crate::cluster::op::{Cancel, Op, back_off};
use crate::format::keys::KeyRange;
use crate::format::note::{Birth, Note, Ticket};
use crate::{Error, Result};

/// On a slow network, a writer waits for a transaction for as long as so many reads take.
const PATIENT_READS: u32 = 8;

/// What opens the hidden tree, and makes it if there is none.
pub(crate) trait Registrar: Send + Sync {
    fn open_decisions(&self) -> BoxFuture<'_, Result<Arc<Index>>>;
}

/// What a decision entry says of one ticket.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Standing {
    Pending = 0,
    Committed = 1,
    Aborted = 2,
    /// The entry has another sequence, or is gone. If the ticket committed, none of its intents is left.
    MovedOn = 3,
}

/// A change to a decision entry, which is made only from the standings named.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Step {
    /// From no entry to pending.
    Open,
    /// From pending.
    Commit,
    /// From pending.
    Abort,
    /// From any standing of this ticket, to the next ticket's pending.
    MoveOn,
    /// From any standing of this ticket, to no entry.
    Remove,
}

fn standing(word: Option<u64>, ticket: Ticket) -> Standing {
    match word.filter(|word| word >> 2 == ticket.sequence).map(|word| word & 3) {
        Some(0) => Standing::Pending,
        Some(1) => Standing::Committed,
        Some(2) => Standing::Aborted,
        _ => Standing::MovedOn,
    }
}

fn word(value: &[u8]) -> Option<u64> {
    value.try_into().ok().map(u64::from_le_bytes)
}

impl Ticket {
    fn next(self) -> Self {
        Self { sequence: self.sequence + u64::from(follows(Rule::TicketUsedOnce)), ..self }
    }
}

impl Step {
    fn apply(self, ticket: Ticket, word: Option<u64>) -> Option<u64> {
        let of = |ticket: Ticket, standing| Some(ticket.sequence << 2 | standing as u64);
        match (self, standing(word, ticket)) {
            (Self::Open, _) if word.is_none() => of(ticket, Standing::Pending),
            (Self::Commit, Standing::Pending) => of(ticket, Standing::Committed),
            (Self::Abort, Standing::Pending) => of(ticket, Standing::Aborted),
            (_, Standing::MovedOn) => word,
            (Self::MoveOn, _) => of(ticket.next(), Standing::Pending),
            (Self::Remove, _) => None,
            _ => word,
        }
    }
}

/// One client's view of the decisions, and those that are its own.
pub(crate) struct Ledger {
    pub cluster: Arc<Cluster>,
    pub registrar: OnceLock<Weak<dyn Registrar>>,
    tree: OnceLock<Arc<Index>>,
    own: Mutex<Own>,
    /// A client's entries are neighbours, so their changes share commits. New entries have a lane of
    /// their own: only they can need a block, and a reader's abort must not wait or fail with them.
    steps: Convoys<bool, (Ticket, Step), Result<Standing>>,
}

#[derive(Default)]
struct Own {
    /// Pending, and named by no intent.
    idle: Vec<Ticket>,
    in_use: usize,
    last_entry: Option<u64>,
    /// Those whose commits were acknowledged, and whose intents are being resolved.
    committed: Vec<Ticket>,
    is_leaving: bool,
}

/// A ticket that a transaction is using. Unless it is handed back, its entry is left for `gc`.
pub(super) struct Lease {
    ledger: Arc<Ledger>,
    pub ticket: Ticket,
}

impl Lease {
    pub fn note_committed(&self) {
        self.ledger.own.lock().committed.push(self.ticket);
    }

    /// Readies the entry for another transaction. If this one committed, no intent may be left.
    pub async fn hand_back(self) {
        let found = shrug(self.ledger.step(self.ticket, Step::MoveOn).await);
        let idle = &mut self.ledger.own.lock().idle;
        match found {
            // A `gc` has taken this client for dead, and has removed its other entries too.
            Some(Standing::MovedOn) => idle.clear(),
            Some(_) => idle.push(self.ticket.next()),
            None => {}
        }
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        let mut own = self.ledger.own.lock();
        own.in_use -= 1;
        own.committed.retain(|&ticket| ticket != self.ticket);
    }
}

impl Ledger {
    pub fn new(cluster: Arc<Cluster>) -> Arc<Self> {
        let (registrar, tree, own, steps) = Default::default();
        Arc::new(Self { cluster, registrar, tree, own, steps })
    }

    async fn tree(&self) -> Result<&Arc<Index>> {
        if let Some(tree) = self.tree.get() {
            return Ok(tree);
        }
        let registrar = self.registrar.get().and_then(Weak::upgrade).ok_or_else(client_closed)?;
        let tree = surely(&self.cluster, || registrar.open_decisions()).await?;
        Ok(self.tree.get_or_init(|| tree))
    }

    /// How many of this client's transactions are committing, or being cleared up after.
    pub(super) fn in_use(&self) -> usize {
        self.own.lock().in_use
    }

    /// A ticket that is pending, and has never been used.
    pub(super) async fn lease(self: &Arc<Self>) -> Result<Lease> {
        let (lease, is_new) = {
            let mut own = self.own.lock();
            if own.is_leaving {
                return Err(client_closed());
            }
            let (idle, host) = (own.idle.pop(), &self.cluster.host);
            let ticket = idle.unwrap_or_else(|| {
                let entry = own.last_entry.map_or_else(|| host.random(), |it| it.wrapping_add(1));
                Ticket { entry: *own.last_entry.insert(entry), sequence: host.random() >> 8 }
            });
            own.in_use += 1;
            (Lease { ledger: self.clone(), ticket }, idle.is_none())
        };
        if is_new && follows(Rule::PendingBeforeIntents) {
            surely(&self.cluster, || self.step(lease.ticket, Step::Open)).await?;
        }
        Ok(lease)
    }

    /// Takes a step, and gives the ticket's standing from before it.
    pub(super) async fn step(self: &Arc<Self>, ticket: Ticket, step: Step) -> Result<Standing> {
        let ledger = self.clone();
        let run = async move |steps: Vec<_>| ledger.take_steps(&steps).await;
        self.steps.ride(step == Step::Open, (ticket, step), run).await
    }

    async fn take_steps(&self, steps: &[(Ticket, Step)]) -> Vec<Result<Standing>> {
        let tree = match self.tree().await {
            Ok(tree) => tree,
            Err(error) => return vec![Err(error); steps.len()],
        };
        let mut order = Vec::from_iter(0..steps.len());
        order.sort_by_key(|&at| steps[at].0.entry);
        let groups = Vec::from_iter(order.chunk_by(|&a, &b| steps[a].0.entry == steps[b].0.entry));
        let keys = Vec::from_iter(groups.iter().map(|group| steps[group[0]].0.entry.to_be_bytes()));
        let word_of = |stored: Option<&Stored>| word(&stored?.value);
        let decide = |at: usize, stored: Option<&Stored>| {
            let old = word_of(stored);
            match groups[at].iter().fold(old, |word, &at| steps[at].1.apply(steps[at].0, word)) {
                new if new == old => Revision::Keep,
                Some(new) => Revision::Put(new.to_le_bytes()[..].into(), Note::PLAIN),
                None => Revision::Delete,
            }
        };
        let keys = Vec::from_iter(keys.iter().map(|key| &key[..]));
        let found = tree.revise(&Op::new(&self.cluster), &keys, Need::Values, &decide).await;
        let mut answers = vec![Ok(Standing::MovedOn); steps.len()];
        for (group, found) in groups.iter().zip(found) {
            let mut word = found.map(|stored| word_of(stored.as_ref()));
            for &at in *group {
                let (ticket, step) = steps[at];
                answers[at] = word.clone().map(|word| standing(word, ticket));
                word = word.map(|word| step.apply(ticket, word));
            }
        }
        answers
    }

    pub(super) async fn standing(&self, op: &Op, ticket: Ticket) -> Result<Standing> {
        if self.own.lock().committed.contains(&ticket) {
            return Ok(Standing::Committed);
        }
        let (tree, key) = (self.tree().await?, ticket.entry.to_be_bytes());
        let value = tree.get_unless(&key, &op.cancel).await?;
        Ok(standing(value.and_then(|value| word(&value)), ticket))
    }

    /// Whether a transaction whose intent is in a `writer`'s way committed. It gets a little time
    /// to, unless it is the younger of two, and is then aborted.
    pub(super) async fn outwait(
        self: &Arc<Self>,
        op: &Op,
        (ticket, birth): (Ticket, Birth),
        writer: Writer,
    ) -> Result<bool> {
        let is_patient = match writer {
            Writer::Plain => true,
            Writer::Transaction(own) => own >= birth,
            Writer::Reader => false,
        };
        let began = self.cluster.host.now();
        for reads in 1.. {
            match self.standing(op, ticket).await? {
                Standing::Pending => {}
                decided => return Ok(decided == Standing::Committed),
            }
            let has_waited = reads >= PATIENT_READS
                && self.cluster.host.now() >= began + self.cluster.tuning.patience;
            if !is_patient || has_waited || op.is_late(&self.cluster) {
                break;
            }
            back_off(&self.cluster, reads + 2).await;
        }
        if !follows(Rule::AbortByCompareAndSwap) {
            return Ok(false);
        }
        let found = surely(&self.cluster, || self.step(ticket, Step::Abort)).await?;
        if found == Standing::Pending {
            mark(Mark::TransactionAborted);
        }
        Ok(found == Standing::Committed)
    }

    /// Every decision that is not idle in this client.
    pub async fn of_others(&self, tree: &Index, cancel: &Cancel) -> Result<Vec<Ticket>> {
        let (mut cursor, mut found) = (Cursor::new(KeyRange::default()), Vec::new());
        cursor.cancel = cancel.clone();
        let own = Vec::from_iter(self.own.lock().idle.iter().map(|ticket| ticket.entry));
        let add = |key: crate::Bytes, value: crate::Bytes| {
            let entry = word(&key).map(u64::swap_bytes).filter(|entry| !own.contains(entry));
            if let (Some(entry), Some(word)) = (entry, word(&value)) {
                found.push(Ticket { entry, sequence: word >> 2 });
            }
        };
        tree.for_each(cursor, add).await?;
        Ok(found)
    }

    /// Aborts the `tickets` that are pending, and gives whether each of them committed.
    pub async fn decide_all(&self, tickets: &[Ticket]) -> Result<Verdicts> {
        let steps = Vec::from_iter(tickets.iter().map(|&ticket| (ticket, Step::Abort)));
        let found = tickets.iter().zip(self.take_steps(&steps).await);
        found.map(|(&ticket, found)| Ok((ticket, found? == Standing::Committed))).collect()
    }

    /// Removes decisions that no intent needs.
    pub async fn remove_all(&self, tickets: &[Ticket]) -> Result<()> {
        let steps = Vec::from_iter(tickets.iter().map(|&ticket| (ticket, Step::Remove)));
        self.take_steps(&steps).await.into_iter().try_for_each(|found| found.map(drop))
    }

    /// Refuses new commits, waits for the rest to be cleared up, and removes this client's entries.
    pub async fn leave(&self) {
        let op = Op::new(&self.cluster);
        self.own.lock().is_leaving = true;
        while self.in_use() > 0 && !op.is_late(&self.cluster) {
            self.cluster.host.sleep(Duration::from_micros(200)).await;
        }
        let idle = std::mem::take(&mut self.own.lock().idle);
        if !idle.is_empty() {
            shrug(self.remove_all(&idle).await);
        }
    }
}

/// Repeats something that it does no harm to do twice, until its outcome is known.
pub(crate) async fn surely<T, F: Future<Output = Result<T>>>(
    cluster: &Cluster,
    attempt: impl Fn() -> F,
) -> Result<T> {
    let op = Op::new(cluster);
    loop {
        match attempt().await {
            Err(error) if error.is_outcome_unknown() && !op.is_late(cluster) => {}
            known => return known.map_err(harmless),
        }
    }
}

/// The same failure, for a step whose outcome makes no difference to what its caller asked for.
pub(super) fn harmless(error: Error) -> Error {
    match error {
        Error::OutcomeUnknown { node, reason } => Error::Unavailable { node, reason },
        other => other,
    }
}
