//! Committing a transaction: an intent on each of its keys, and then one change to its decision.

use std::collections::BTreeMap;
use std::sync::Arc;

use farleaf_common::probe::{Mark, Rule, follows, mark};
use futures_util::future::join_all;

use super::ledger::{Lease, Ledger, Standing, Step, surely};
use super::revise::{Need, Revision};
use super::scan::Cursor;
use super::settle::{Verdicts, Writer};
use super::{Index, shrug};
use crate::cluster::op::{Cancel, Effort, Op};
use crate::format::keys::KeyRange;
use crate::format::note::{Birth, Envelope, Held, MAX_STORED_BYTES, Note, Ticket};
use crate::{Bytes, Error, Result};

/// The most keys that one transaction may read or write.
pub const MAX_TRANSACTION_KEYS: usize = 1024;
/// The most bytes of values that one transaction may read and write.
pub const MAX_TRANSACTION_BYTES: usize = 16 << 20;

/// With more transactions than this under way, each clears up after itself before it returns. The
/// client is busy then, and handing the work to another thread would halve its rate.
const MAX_BACKLOG: usize = 16;

/// What a transaction has done with a key.
#[derive(Clone, Default)]
pub(crate) struct Touch {
    /// The value that it was found to have, if it was read before it was written.
    pub read: Option<Option<Bytes>>,
    pub written: Option<Option<Held>>,
}

impl Touch {
    fn bytes(&self) -> usize {
        let read = self.read.iter().flatten().map(|value| value.len());
        read.chain(self.written.iter().flatten().map(|held| held.value.len())).sum()
    }

    /// The key's value within the transaction, if that is known.
    fn value(&self) -> Option<Option<Bytes>> {
        let written = self.written.as_ref().map(|new| Some(new.as_ref()?.value.clone()));
        written.or_else(|| self.read.clone())
    }

    fn agrees_with(&self, now: Option<&Held>) -> bool {
        self.read.as_ref().is_none_or(|read| read.as_ref() == now.map(|held| &held.value))
    }

    fn intent(&self, claim: (Ticket, Birth), old: Option<&Held>) -> Result<Bytes> {
        let new = self.written.as_ref().map_or(old, Option::as_ref);
        let intent = Envelope::encode(Some(claim), old, new);
        if intent.len() <= MAX_STORED_BYTES {
            return Ok(intent);
        }
        let bytes: usize = [old, new].iter().flatten().map(|held| held.value.len()).sum();
        Err(Error::invalid(format!(
            "in a transaction, a key's old and new values may together have about 1 MiB, not {bytes} bytes"
        )))
    }
}

type Touches = BTreeMap<Bytes, Touch>;

/// All that a transaction has read and written, by tree.
#[derive(Default)]
pub(crate) struct Footprint {
    trees: Vec<(Arc<Index>, Touches)>,
    keys: usize,
    bytes: usize,
}

impl Footprint {
    fn touch_of(&self, tree: &Arc<Index>, key: &[u8]) -> Option<&Touch> {
        self.trees.iter().find(|(known, _)| Arc::ptr_eq(known, tree))?.1.get(key)
    }

    pub fn value_of(&self, tree: &Arc<Index>, key: &[u8]) -> Option<Option<Bytes>> {
        self.touch_of(tree, key)?.value()
    }

    /// Gives the key's value within the transaction, which is `found` unless it has one already.
    pub fn note_read(
        &mut self,
        tree: &Arc<Index>,
        key: &[u8],
        found: Option<Bytes>,
    ) -> Result<Option<Bytes>> {
        match self.value_of(tree, key) {
            Some(known) => Ok(known),
            None => self.note(tree, key, |touch| touch.read = Some(found.clone())).map(|()| found),
        }
    }

    /// Notes a read or a write, unless that would pass a limit.
    pub fn note(
        &mut self,
        tree: &Arc<Index>,
        key: &[u8],
        change: impl FnOnce(&mut Touch),
    ) -> Result<()> {
        tree.require_notes("transactions")?;
        let old = self.touch_of(tree, key);
        let (mut touch, keys) =
            (old.cloned().unwrap_or_default(), self.keys + usize::from(old.is_none()));
        let others = self.bytes - touch.bytes();
        change(&mut touch);
        let bytes = others + touch.bytes();
        if keys > MAX_TRANSACTION_KEYS {
            return Err(Error::invalid(format!(
                "a transaction may use at most {MAX_TRANSACTION_KEYS} keys"
            )));
        } else if bytes > MAX_TRANSACTION_BYTES {
            return Err(Error::invalid(format!(
                "a transaction may read and write at most {MAX_TRANSACTION_BYTES} bytes of values"
            )));
        }
        let known = self.trees.iter().position(|(known, _)| Arc::ptr_eq(known, tree));
        let at = known.unwrap_or_else(|| {
            self.trees.push((tree.clone(), Touches::new()));
            self.trees.len() - 1
        });
        self.trees[at].1.insert(key.into(), touch);
        (self.keys, self.bytes) = (keys, bytes);
        Ok(())
    }

    /// The same reads, and none of the writes.
    pub fn reads_only(mut self) -> Self {
        for (_, touches) in &mut self.trees {
            touches.retain(|_, touch| {
                touch.written = None;
                touch.read.is_some()
            });
        }
        self.keys = self.trees.iter().map(|(_, touches)| touches.len()).sum();
        self
    }

    /// The trees to which it writes a value that expires.
    pub fn expiring_trees(&self) -> Vec<Arc<Index>> {
        let expires = |touch: &Touch| touch.written.iter().flatten().any(|it| it.expiry.is_some());
        let trees = self.trees.iter().filter(|(_, touches)| touches.values().any(expires));
        trees.map(|(tree, _)| tree.clone()).collect()
    }

    fn touches(&self) -> impl Iterator<Item = (&Arc<Index>, &Bytes, &Touch)> {
        let each = self.trees.iter();
        each.flat_map(|(tree, touches)| touches.iter().map(move |(key, touch)| (tree, key, touch)))
    }

    /// Makes it all take effect at one instant, or says `false` if another write came in between.
    pub async fn commit(self, ledger: Arc<Ledger>, birth: Birth, cancel: Cancel) -> Result<bool> {
        let (cluster, op) = (&ledger.cluster, Op::unless(&ledger.cluster, &cancel));
        if self.keys <= 1 {
            return Box::pin(self.commit_one(&op, birth)).await;
        }
        let lease = ledger.lease().await?;
        let claim = (lease.ticket, birth);
        let placing =
            self.trees.iter().map(|(tree, touches)| tree.place_intents(&op, touches, claim));
        let placed = join_all(Vec::from_iter(placing)).await;
        // What a stale run did may be the cause of another tree's error.
        let placed = match placed.iter().any(|placed| matches!(placed, Ok(false))) {
            true => Ok(false),
            false => placed.into_iter().try_for_each(|placed| placed.map(drop)).map(|()| true),
        };
        // A commit that is dropped from here on has claimed its keys, so later writes come after it.
        let placed = placed.and_then(|placed| op.check_wanted(cluster).map(|()| placed));
        let committed = match placed {
            Ok(true) => {
                mark(Mark::IntentsPlaced);
                decide(&ledger, lease.ticket).await
            }
            // An intent that may or may not be there is no reason not to try again.
            Err(error) if error.is_outcome_unknown() => Ok(false),
            other => other,
        };
        match committed {
            Ok(true) => {
                lease.note_committed();
                if cluster.has_ready.load(std::sync::atomic::Ordering::Relaxed)
                    || ledger.in_use() > MAX_BACKLOG
                {
                    self.clear_up(lease, true).await;
                } else {
                    cluster.spawn(self.clear_up(lease, true));
                }
            }
            Err(ref error) if error.is_outcome_unknown() => {}
            _ => {
                mark(Mark::TransactionUndone);
                self.clear_up(lease, false).await;
            }
        }
        committed
    }

    /// One key needs no intent.
    async fn commit_one(&self, op: &Op, birth: Birth) -> Result<bool> {
        let Some((tree, key, touch @ Touch { written: Some(new), .. })) = self.touches().next()
        else {
            return Ok(true);
        };
        let choose = |now: Option<&Held>| match touch.agrees_with(now) {
            true => Revision::to(new.clone()),
            false => Revision::Keep,
        };
        let found =
            tree.modify_one(op, key, (Need::Values, Writer::Transaction(birth)), choose).await?;
        tree.pay_for(new.iter()).await;
        Ok(touch.agrees_with(found.as_ref()))
    }

    /// Resolves the intents, and readies the decision for another transaction.
    async fn clear_up(self, lease: Lease, is_committed: bool) {
        if !follows(Rule::DecisionOutlastsIntents) {
            return lease.hand_back().await;
        }
        let verdicts = Verdicts::from([(lease.ticket, is_committed)]);
        let resolve = async |(tree, touches): &(Arc<Index>, Touches)| {
            let keys = Vec::from_iter(touches.keys().map(|key| &**key));
            let op = Op::new(&tree.cluster).aside(Effort::Best);
            shrug(tree.resolve_intents(&op, &keys, &verdicts).await).is_some()
        };
        let resolved = join_all(Vec::from_iter(self.trees.iter().map(resolve))).await;
        if !is_committed || !resolved.contains(&false) {
            lease.hand_back().await;
        }
        for (tree, touches) in self.trees.iter().filter(|_| is_committed) {
            tree.pay_for(touches.values().filter_map(|touch| touch.written.as_ref()?.as_ref()))
                .await;
        }
    }
}

/// Commits a ticket whose intents are all in place, unless it has been aborted.
async fn decide(ledger: &Arc<Ledger>, ticket: Ticket) -> Result<bool> {
    if !follows(Rule::PendingBeforeIntents) {
        surely(&ledger.cluster, || ledger.step(ticket, Step::Open)).await?;
    }
    let unknown = match ledger.step(ticket, Step::Commit).await {
        Err(error) if error.is_outcome_unknown() => error,
        found => return Ok(found? == Standing::Pending),
    };
    mark(Mark::CommitInDoubt);
    // The commit may still be on its way. Only a step under the same lock comes after it for sure.
    let found = match follows(Rule::DoubtSettledByAbort) {
        true => surely(&ledger.cluster, || ledger.step(ticket, Step::Abort)).await,
        false => Box::pin(ledger.standing(&Op::new(&ledger.cluster), ticket)).await,
    };
    match found {
        Ok(Standing::MovedOn) | Err(_) => Err(unknown),
        Ok(standing) => Ok(standing == Standing::Committed),
    }
}

impl Index {
    /// Puts an intent on each key. Says whether all those that were read still have those values.
    async fn place_intents(
        &self,
        op: &Op,
        touches: &Touches,
        claim: (Ticket, Birth),
    ) -> Result<bool> {
        let (keys, touches): (Vec<_>, Vec<_>) =
            touches.iter().map(|(key, it)| (&**key, it)).unzip();
        let choose = |at: usize, now: Option<&Held>| {
            let touch: &Touch = touches[at];
            let is_claimed = touch.written.is_some() || follows(Rule::ReadsGetIntents);
            let intent =
                (is_claimed && touch.agrees_with(now)).then(|| touch.intent(claim, now).ok());
            intent.flatten().map_or(Revision::Keep, |intent| Revision::Put(intent, Note::WRAPPED))
        };
        let found =
            self.modify(op, &keys, (Need::Values, Writer::Transaction(claim.1)), &choose).await;
        let found = found.into_iter().collect::<Result<Vec<_>>>()?;
        if !touches.iter().zip(&found).all(|(touch, found)| touch.agrees_with(found.as_ref())) {
            return Ok(false);
        }
        for (touch, found) in touches.iter().zip(found) {
            if touch.bytes() + found.as_ref().map_or(0, |it| it.value.len()) > MAX_STORED_BYTES / 2
            {
                touch.intent(claim, found.as_ref())?;
            }
        }
        Ok(true)
    }

    /// Resolves every intent in the tree that has one of these `verdicts`.
    pub async fn resolve_all(&self, verdicts: &Verdicts, cancel: &Cancel) -> Result<()> {
        let (mut cursor, mut keys) =
            (Cursor::new(KeyRange::default()).envelopes_only(), Vec::new());
        cursor.cancel = cancel.clone();
        self.for_each(cursor, |key, _| keys.push(key)).await?;
        let keys = Vec::from_iter(keys.iter().map(|key| &**key));
        self.resolve_intents(&Op::of_upkeep(&self.cluster, cancel), &keys, verdicts).await
    }
}
