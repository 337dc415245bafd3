//! What a stored entry means, when it may have expired or hold a transaction's intent.
//!
//! An expired entry is called absent only once it is gone, so no slower clock sees it again. An
//! intent stands for its old or its new value, as its [decision](super::ledger) says.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use farleaf_common::probe::{Mark, Rule, follows, mark};
use futures_util::future::{BoxFuture, join_all};

use super::Index;
use super::ledger::{Ledger, Standing, harmless};
use super::revise::{Need, Revision, Stored};
use super::write::{Change, Outcome};
use crate::cluster::close::client_closed;
use crate::cluster::op::{Effort, Fault, Op};
use crate::format::note::{Birth, Envelope, Held, Note, Ticket};
use crate::{Error, Refusal, Result};

/// After this many intents have come and gone under a get, it reads under the lock.
const MAX_LOOKS: usize = 4;
/// A reader resolves a committed intent of this age, whose own client has had time enough.
const STALE_AFTER: Duration = Duration::from_secs(2);

/// Whether each transaction committed. One that did not is known so only while its intent is seen.
pub(crate) type Verdicts = BTreeMap<Ticket, bool>;

/// Is given a key's position and its value, under the lock. Only its last answer for a key counts.
pub(crate) type Choose<'a> = &'a (dyn Fn(usize, Option<&Held>) -> Revision + Sync);

/// Who is writing, which decides how long it waits for a transaction in its way.
#[derive(Clone, Copy)]
pub(crate) enum Writer {
    Plain,
    Transaction(Birth),
    /// A reader that must remove an expired value, and waits for nobody.
    Reader,
}

enum Meaning {
    Known(Option<Held>),
    /// The value has expired, and must be removed before that is said.
    Expired,
    Undecided(Ticket, Birth),
}

impl Revision {
    /// Makes `held` the key's value, or deletes the key.
    pub fn to(held: Option<Held>) -> Self {
        held.map_or(Self::Delete, |held| Self::Put(held.value, Note::expiring(held.expiry)))
    }
}

impl Stored {
    /// Its envelope. If it is no intent, its value is on the new side.
    pub(super) fn open(&self) -> Result<Envelope> {
        if !self.note.is_wrapped() {
            let held = Held { value: self.value.clone(), expiry: self.note.expiry() };
            return Ok(Envelope { claim: None, old: None, new: Some(held) });
        }
        Envelope::decode(&self.value).ok_or_else(|| Error::corrupt("an intent makes no sense"))
    }
}

fn is_expired(held: &Option<Held>, now: Duration) -> bool {
    held.as_ref().and_then(|held| held.expiry).is_some_and(|expiry| expiry.clock() <= now)
}

fn meaning(stored: Option<&Stored>, verdicts: &Verdicts, now: Duration) -> Result<Meaning> {
    let Some(envelope) = stored.map(Stored::open).transpose()? else {
        return Ok(Meaning::Known(None));
    };
    let held = match envelope.claim {
        None => envelope.side(true),
        Some((ticket, birth)) => match verdicts.get(&ticket) {
            Some(&is_committed) => envelope.side(is_committed),
            None => return Ok(Meaning::Undecided(ticket, birth)),
        },
    };
    Ok(if is_expired(&held, now) { Meaning::Expired } else { Meaning::Known(held) })
}

impl Index {
    /// The wall clock.
    #[inline]
    pub fn clock(&self) -> Duration {
        self.cluster.host.wall_clock()
    }

    pub(super) fn ledger(&self) -> Result<Arc<Ledger>> {
        self.ledger.upgrade().ok_or_else(client_closed)
    }

    /// Refuses a tree whose format has no room for `what`.
    pub fn require_notes(&self, what: &str) -> Result<()> {
        if self.shape.may_pack() {
            return Ok(());
        }
        let name = self.name.as_deref().unwrap_or_default();
        let reason = format!(
            "the tree {name:?} has format 1, which has no {what}; dump it, and restore it with --replace"
        );
        Err(Error::refused(Refusal::OlderFormat, reason))
    }

    /// Changes each of `keys`, which ascend, by its value as users see it. Gives what it was.
    pub async fn modify(
        &self,
        op: &Op,
        keys: &[&[u8]],
        (need, writer): (Need, Writer),
        choose: Choose<'_>,
    ) -> Vec<Result<Option<Held>>> {
        let (mut answers, mut verdicts) = (vec![Ok(None); keys.len()], Verdicts::new());
        let mut open = Vec::from_iter(0..keys.len());
        while !open.is_empty() {
            let (now, known) = (self.clock(), &verdicts);
            let decide = |at: usize, stored: Option<&Stored>| match meaning(stored, known, now) {
                Ok(Meaning::Known(Some(held))) => choose(open[at], Some(&held)),
                Ok(Meaning::Known(None) | Meaning::Expired) => match choose(open[at], None) {
                    Revision::Keep if follows(Rule::ExpiredIsRemovedFirst) => Revision::Delete,
                    revision => revision,
                },
                Ok(Meaning::Undecided(..)) | Err(_) => Revision::Keep,
            };
            let round = Vec::from_iter(open.iter().map(|&at| keys[at]));
            let (found, mut blocked) =
                (self.revise(op, &round, need, &decide).await, BTreeMap::new());
            let mut again = Vec::new();
            for (&at, found) in open.iter().zip(found) {
                match found.and_then(|stored| meaning(stored.as_ref(), known, now)) {
                    Ok(Meaning::Known(held)) => answers[at] = Ok(held),
                    Ok(Meaning::Expired) => {
                        mark(Mark::ExpiredRemoved);
                        answers[at] = Ok(None);
                    }
                    Ok(Meaning::Undecided(ticket, birth)) => {
                        blocked.entry((ticket, birth)).or_insert_with(Vec::new).push(at);
                    }
                    // Removing what has expired can be repeated.
                    Err(error)
                        if error.is_outcome_unknown() && matches!(writer, Writer::Reader) =>
                    {
                        answers[at] = Err(harmless(error));
                        again.push(at);
                    }
                    Err(error) => answers[at] = Err(error),
                }
            }
            // No lock is held from here on.
            let outwait = async |&(ticket, birth): &(Ticket, Birth)| {
                if op.is_late(&self.cluster) {
                    return Err(Fault::Again.into_error());
                }
                self.ledger()?.outwait(op, (ticket, birth), writer).await
            };
            let learnt = join_all(Vec::from_iter(blocked.keys().map(outwait))).await;
            open = if again.is_empty() || op.is_late(&self.cluster) { Vec::new() } else { again };
            for (((ticket, _), positions), verdict) in blocked.into_iter().zip(learnt) {
                match verdict {
                    Ok(is_committed) => {
                        verdicts.insert(ticket, is_committed);
                        open.extend(positions);
                    }
                    Err(error) => positions.iter().for_each(|&at| answers[at] = Err(error.clone())),
                }
            }
            open.sort_unstable();
        }
        answers
    }

    /// [`modify`](Self::modify) for one key.
    pub async fn modify_one(
        &self,
        op: &Op,
        key: &[u8],
        how: (Need, Writer),
        choose: impl Fn(Option<&Held>) -> Revision + Sync,
    ) -> Result<Option<Held>> {
        self.shape.admit(key, &[])?;
        self.modify(op, &[key], how, &|_, held| choose(held)).await.remove(0)
    }

    /// A write that has met an intent, or that has to know whether the old value has expired.
    pub(super) async fn write_settled(
        &self,
        op: &Op,
        key: &[u8],
        change: Change<'_>,
    ) -> Result<Outcome> {
        let need = if change.expect.is_some() { Need::Values } else { Need::Envelopes };
        let matches = |held: Option<&Held>| {
            change.expect.is_none_or(|expect| expect == held.map(|held| &*held.value))
        };
        let choose = |held: Option<&Held>| match change.value {
            _ if !matches(held) => Revision::Keep,
            Some(value) => Revision::Put(value.into(), change.note),
            None => Revision::Delete,
        };
        let found = self.modify_one(op, key, (need, Writer::Plain), choose).await?;
        Ok(match found {
            found if !matches(found.as_ref()) => {
                Outcome::Mismatch(Box::new(found.map(|it| it.value)))
            }
            None if change.value.is_none() => Outcome::Absent,
            _ => Outcome::Done,
        })
    }

    /// A key's value and its expiry time, whatever the cache holds.
    pub fn get_held<'a>(
        &'a self,
        op: &'a mut Op,
        key: &'a [u8],
    ) -> BoxFuture<'a, Result<Option<Held>>> {
        Box::pin(async move {
            let mut moved_on = None;
            for _ in 0..MAX_LOOKS {
                let Some(stored) = self.get_stored(op, key).await? else { return Ok(None) };
                let envelope = stored.open()?;
                let is_committed = match envelope.claim {
                    None => true,
                    Some((ticket, _)) if moved_on == Some(ticket) => {
                        self.help(op, key, ticket, false).await;
                        false
                    }
                    Some((ticket, birth)) => match self.ledger()?.standing(op, ticket).await? {
                        Standing::MovedOn if follows(Rule::RereadAfterDecisionMovedOn) => {
                            mark(Mark::DecisionMovedOn);
                            moved_on = Some(ticket);
                            continue;
                        }
                        Standing::Committed => {
                            mark(Mark::ReadThroughIntent);
                            if Duration::from_micros(birth.0) + STALE_AFTER < self.clock() {
                                self.help(op, key, ticket, true).await;
                            }
                            true
                        }
                        Standing::Aborted => {
                            self.help(op, key, ticket, false).await;
                            false
                        }
                        Standing::Pending | Standing::MovedOn => false,
                    },
                };
                let is_intent = envelope.claim.is_some();
                let held = envelope.side(is_committed);
                if !is_expired(&held, self.clock()) {
                    return Ok(held);
                } else if is_intent && !is_committed && !follows(Rule::ExpiryAbortsPending) {
                    return Ok(None);
                }
                break;
            }
            let how = (Need::Values, Writer::Reader);
            self.modify_one(op, key, how, |_| Revision::Keep).await
        })
    }

    /// Resolves an intent that a reader has met, if that is easily done.
    async fn help(&self, op: &Op, key: &[u8], ticket: Ticket, is_committed: bool) {
        let verdicts = Verdicts::from([(ticket, is_committed)]);
        super::shrug(self.resolve_intents(&op.aside(Effort::Repair), &[key], &verdicts).await);
    }

    /// Swaps each intent on `keys` that has a verdict for the value that it stands for.
    pub(super) async fn resolve_intents(
        &self,
        op: &Op,
        keys: &[&[u8]],
        verdicts: &Verdicts,
    ) -> Result<()> {
        let decide = |_, stored: Option<&Stored>| {
            let envelope = stored.filter(|it| it.note.is_wrapped()).and_then(|it| it.open().ok());
            let decided = envelope.and_then(|it| Some((*verdicts.get(&it.claim?.0)?, it)));
            decided.map_or(Revision::Keep, |(verdict, it)| Revision::to(it.side(verdict)))
        };
        let found = self.revise(op, keys, Need::Envelopes, &decide).await;
        match found.into_iter().find_map(Result::err) {
            None | Some(Error::TreeDropped { .. }) => Ok(()),
            Some(error) => Err(error),
        }
    }

    /// What `stored` stands for, where its leaf is too damaged to be read again or written.
    pub(super) async fn meaning_in_ruins(&self, op: &Op, stored: &Stored) -> Result<Option<Held>> {
        let envelope = stored.open()?;
        let is_committed = match envelope.claim {
            Some((ticket, _)) => self.ledger()?.standing(op, ticket).await? == Standing::Committed,
            None => true,
        };
        let held = envelope.side(is_committed);
        Ok(if is_expired(&held, self.clock()) { None } else { held })
    }
}
