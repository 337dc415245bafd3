//! Reading and changing any keys under their leaves' locks, as they are stored. Each leaf takes
//! its share in one commit, and different leaves go side by side.

use futures_util::future::join_all;

use super::put_many::Planned;
use super::read::Node;
use super::write::Sequel;
use super::{Index, SIDE_BY_SIDE};
use crate::cluster::blocks::Block;
use crate::cluster::close::Busy;
use crate::cluster::op::{Attempt, Fault, Op};
use crate::cluster::port::Queued;
use crate::format::edit::Editor;
use crate::format::entry::{Entry, Form};
use crate::format::keys::Seek;
use crate::format::leaf::{Place, Sight};
use crate::format::note::Note;
use crate::format::page::Page;
use crate::format::record::{Part, RecordRef};
use crate::format::shape::Key;
use crate::lock::{Guard, Then};
use crate::{Bytes, Result};

/// An entry's value as it is stored.
#[derive(Clone, Debug, Default)]
pub(crate) struct Stored {
    pub value: Bytes,
    pub note: Note,
}

/// What becomes of a key.
pub(crate) enum Revision {
    Keep,
    Put(Bytes, Note),
    Delete,
}

/// Which values that lie in records are read. The others are given as empty.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Need {
    Values,
    Envelopes,
}

/// Is given a key's position and its entry, under the lock. Only its last answer for a key counts.
pub(super) type Decide<'a> = &'a (dyn Fn(usize, Option<&Stored>) -> Revision + Sync);

/// A key of a locked leaf.
struct Case<'a> {
    key: Key<'a>,
    old: Option<(Place, Option<RecordRef>)>,
    stored: Option<Stored>,
    revision: Revision,
}

impl Index {
    /// Revises each of `keys`, which ascend, and gives what it held.
    pub(super) async fn revise(
        &self,
        op: &Op,
        keys: &[&[u8]],
        need: Need,
        decide: Decide<'_>,
    ) -> Vec<Result<Option<Stored>>> {
        let _busy = match Busy::unless_closing(&*self.cluster) {
            Ok(busy) => busy,
            Err(error) => return vec![Err(error); keys.len()],
        };
        let (mut found, mut sequels) = (Vec::with_capacity(keys.len()), Vec::new());
        while found.len() < keys.len() {
            if self.cache.route(keys[found.len()]).is_none() {
                // What this brings into the cache often serves all the keys.
                drop(Box::pin(self.find_parent(op, Seek::At(keys[found.len()]), 0)).await);
            }
            let (mut runs, mut start) = (Vec::new(), found.len());
            while start < keys.len() && runs.len() < SIDE_BY_SIDE {
                let has_more = start + 1 < keys.len();
                let leaf = has_more.then(|| self.cache.lead(Seek::At(keys[start]), 0)).flatten();
                let is_inside =
                    |key: &&[u8]| leaf.as_ref().is_some_and(|it| !it.1.ends_before(Seek::At(key)));
                let end = start + keys[start..].partition_point(is_inside).max(1);
                runs.push((&keys[..end], start));
                start = end;
            }
            let revise = |run| self.revise_run(op.again(), run, need, decide);
            for (more, after) in join_all(runs.into_iter().map(revise)).await {
                found.extend(more);
                sequels.extend(after);
            }
        }
        if !sequels.is_empty() {
            Box::pin(self.follow_up(Sequel::together(sequels))).await;
        }
        found
    }

    /// Revises the `keys` from `start` on, which are thought to share a leaf.
    async fn revise_run(
        &self,
        mut op: Op,
        (keys, start): (&[&[u8]], usize),
        need: Need,
        decide: Decide<'_>,
    ) -> (Vec<Result<Option<Stored>>>, Vec<Sequel>) {
        let (mut found, mut sequels, mut most) = (Vec::new(), Vec::new(), keys.len());
        while let first = start + found.len()
            && first < keys.len()
        {
            let run = &keys[first..keys.len().min(first + most)];
            let decide = |at: usize, stored: Option<&Stored>| decide(first + at, stored);
            match self.try_revise(&op, run, need, &decide, &mut sequels).await {
                Ok(more) => {
                    found.extend(more.into_iter().map(Ok));
                    op = op.again();
                }
                Err(fault) => {
                    if matches!(fault, Fault::Stock(..)) && op.has_struggled() {
                        most = run.len().div_ceil(2);
                    }
                    if let Err(error) = op.recover(&self.cluster, fault).await {
                        found.resize(keys.len() - start, Err(error));
                    }
                }
            }
        }
        (found, sequels)
    }

    /// Revises those of `run` that lie in its first key's leaf.
    async fn try_revise(
        &self,
        op: &Op,
        run: &[&[u8]],
        need: Need,
        decide: Decide<'_>,
        sequels: &mut Vec<Sequel>,
    ) -> Attempt<Vec<Option<Stored>>> {
        let (mut guard, node) = self.lock_covering(op, Seek::At(run[0]), 0).await?;
        let run = &run[..run.partition_point(|key| node.range.contains(Seek::At(key)))];
        let mut cases = self.open_cases(&guard, &node, run, need).await?;
        op.check_wanted(&self.cluster)?;
        for (at, case) in cases.iter_mut().enumerate() {
            case.revision = match decide(at, case.stored.as_ref()) {
                Revision::Delete if case.old.is_none() => Revision::Keep,
                revision => revision,
            };
        }
        let changes = || cases.iter().filter(|case| !matches!(case.revision, Revision::Keep));
        if changes().next().is_none() {
            guard.unlock().await;
            return Ok(cases.into_iter().map(|case| case.stored).collect());
        }
        guard.session().check_copies()?;
        if let Some((planned, mut blocks, is_sparse)) = self.plan(&guard, &node, &cases)? {
            if guard.must_write_ahead(&blocks) {
                Box::pin(guard.write_ahead(&mut blocks)).await?;
            }
            let sent = guard.commit(&mut blocks, Then::Unlock, |guard, writes| {
                planned.iter().for_each(|(at, bytes)| writes.push(guard.offset(*at), bytes));
            });
            sent.await.map_err(|failure| failure.of_commit())?;
            sequels.extend(is_sparse.then(|| Sequel::shrink(node.at.addr, run[0])));
        } else {
            sequels.extend(Box::pin(self.lay_out_revised(op, &mut guard, &node, &cases)).await?);
        }
        for record in changes().filter_map(|case| case.old?.1) {
            self.recycle(guard.session(), record);
        }
        Ok(cases.into_iter().map(|case| case.stored).collect())
    }

    /// Finds each key in a locked leaf, and reads what is needed of its record.
    async fn open_cases<'a>(
        &self,
        guard: &Guard<Queued<'_>>,
        node: &Node,
        run: &[&'a [u8]],
        need: Need,
    ) -> Attempt<Vec<Case<'a>>> {
        let (leaf, mut cases) = (self.leaf_of(node), Vec::with_capacity(run.len()));
        let (mut suspects, mut wanted) = (Vec::new(), Vec::new());
        for (at, key) in run.iter().map(|key| leaf.shape.key(key)).enumerate() {
            let mut case = Case { key, old: None, stored: None, revision: Revision::Keep };
            let is_needed = |record: &RecordRef| need == Need::Values || record.note.is_wrapped();
            match leaf.search(key, true) {
                Sight::Here(place) => {
                    let entry = leaf.bucket(place.0).stored(place.1);
                    let value = if let Entry::Inline { value, .. } = entry { value } else { &[] };
                    case.old = Some((place, entry.record()));
                    case.stored = Some(Stored { value: value.into(), note: entry.note() });
                    suspects.extend(entry.record().filter(is_needed).map(|_| (at, place)));
                    wanted.extend(entry.record().filter(is_needed).map(|it| (it, Part::Whole)));
                }
                Sight::InRecords { .. } => {
                    for (place, record) in leaf.likely_records(key, true) {
                        suspects.push((at, place));
                        wanted.push((
                            record,
                            if is_needed(&record) { Part::Whole } else { Part::Key },
                        ));
                    }
                }
                Sight::Absent | Sight::Invalid => {}
            }
            cases.push(case);
        }
        if wanted.is_empty() {
            return Ok(cases);
        }
        let fetched = self.fetch(self.port(), wanted.clone()).await?;
        for (index, ((at, place), (record, part))) in suspects.into_iter().zip(wanted).enumerate() {
            let case = &mut cases[at];
            match record.has_key.then(|| fetched.key(index)) {
                Some(Some(key)) if key != case.key.bytes => continue,
                Some(None) => return Box::pin(self.damaged(guard)).await,
                _ => {}
            }
            let value = if part == Part::Key {
                Some(&[][..])
            } else {
                fetched.value(index, case.key.bytes)
            };
            let stored = match value {
                Some(value) => Stored { value: value.into(), note: record.note },
                // A damaged envelope can be overwritten or deleted, as any damaged value can.
                None if need == Need::Envelopes => {
                    guard.confirm().await.map(|()| Stored::default())?
                }
                None => return Box::pin(self.damaged(guard)).await,
            };
            (case.old, case.stored) = (Some((place, Some(record))), Some(stored));
        }
        Ok(cases)
    }

    /// The WRITEs and the records for the revisions, if no entry has to move, and whether deletes
    /// leave the leaf sparse.
    fn plan(
        &self,
        guard: &Guard<Queued<'_>>,
        node: &Node,
        cases: &[Case<'_>],
    ) -> Attempt<Option<(Planned, Vec<Block>, bool)>> {
        let (shape, seal) = (self.shape_at(node.at.addr), self.route_to(node).seal);
        let (mut blocks, mut copy) = (Vec::new(), Page::new());
        let image = &mut copy[..shape.leaf_bytes()];
        image.copy_from_slice(&node.page[..shape.leaf_bytes()]);
        let mut editor = Editor { shape, seal, image, writes: Planned::new() };
        let (prefix, mut has_deleted) = (editor.leaf().bucket(0).prefix(), false);
        for &Case { key, old, ref revision, .. } in cases {
            let old = old.map(|(place, _)| place);
            match (revision, old) {
                (Revision::Put(value, note), _) => {
                    let form = Form::of(shape, prefix, key.bytes, value, *note);
                    let outgrows_slots = form != Form::Inline
                        && !shape.is_packed()
                        && shape.may_pack()
                        && !note.is_wrapped();
                    let size = form.size(prefix, key.bytes, value, *note);
                    let berth = editor.leaf().room(key.home, size, old, true).berth();
                    let Some(berth) = berth.filter(|_| !outgrows_slots) else { return Ok(None) };
                    let mut entry = Entry::Inline { key: key.bytes, value, note: *note };
                    if form != Form::Inline {
                        let (session, new) = (Some(guard.session()), (key, &**value, *note));
                        let new = self.new_record(form, node.at.addr, session, new)?;
                        entry = new.0;
                        blocks.push(new.1);
                    }
                    editor.clear_plain(berth.bucket);
                    editor.put(key.fingerprint, berth, &entry);
                }
                (Revision::Delete, Some(place)) => {
                    editor.remove(place, key.fingerprint, key.bytes);
                    has_deleted = true;
                }
                _ => {}
            }
        }
        let is_sparse = has_deleted && editor.leaf().load() <= 0.25;
        Ok(Some((editor.writes, blocks, is_sparse)))
    }

    async fn lay_out_revised(
        &self,
        op: &Op,
        guard: &mut Guard<Queued<'_>>,
        node: &Node,
        cases: &[Case<'_>],
    ) -> Attempt<Vec<Sequel>> {
        let keys = self.keys_of(guard, node).await?;
        let mut contents = self.contents(node, &keys)?;
        for case in cases.iter().filter(|case| matches!(case.revision, Revision::Delete)) {
            contents.items.retain(|(key, _)| *key != case.key.bytes);
        }
        for case in cases {
            if let Revision::Put(value, note) = &case.revision {
                contents.put(case.key.bytes, value, *note);
            }
        }
        self.split(op, guard, node, &contents).await
    }
}
