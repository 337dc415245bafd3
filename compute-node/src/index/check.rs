//! Walking a whole tree, verifying every invariant and accounting for every block.

use std::collections::{BTreeMap, VecDeque};

use farleaf_common::block::block_size;
use farleaf_common::ids::FarAddr;
use futures_util::future::join_all;

use super::loss::Loss;
use super::read::{Node, Seen, Target};
use super::walk::Stop;
use super::{Index, SIDE_BY_SIDE};
use crate::cluster::op::{Attempt, Cancel, Op, retry, yield_once};
use crate::format::contents::prefix_between;
use crate::format::keys::{KeyRange, Seek};
use crate::format::node::NodeRef;
use crate::format::record::{Part, RecordRef};
use crate::{Bytes, Error, Result};

/// A check stops once it has found this many problems, not counting damaged records.
const MAX_PROBLEMS: usize = 100;
/// How many nodes wait, so that their servers are asked about all their blocks in one round trip.
const NODES_PER_AUDIT: usize = 1024;
/// Leaves are checked side by side until their records come to this much.
const RECORD_BYTES: usize = 8 << 20;

/// What [`Tree::check`](crate::Tree::check) found. While the tree is being changed the counts are
/// approximate, but a problem is always real.
///
/// ```
/// # let cluster = memory_server::LocalCluster::start(1)?;
/// # let tree = farleaf::Client::connect(cluster.url())?.open_tree("t")?;
/// tree.put("k", "v")?;
/// let report = tree.check()?;
/// assert!(report.ok());
/// assert_eq!(report.keys, 1);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct CheckReport {
    /// How many keys the tree holds.
    pub keys: u64,
    /// How many levels it has, leaves included.
    pub depth: u32,
    /// How many leaves it has.
    pub leaves: u64,
    /// How many inner nodes it has.
    pub inner_nodes: u64,
    /// The share of the leaves' capacity that is in use, from 0 to 1.
    pub fill: f64,
    /// The pool bytes that it holds.
    pub bytes_used: u64,
    /// The same, by the id of each memory server.
    pub bytes_by_node: BTreeMap<u16, u64>,
    /// Each broken invariant or lost part, up to 100.
    pub problems: Vec<String>,
    /// Every entry whose record is damaged. These are among the problems too.
    pub damaged: Vec<Loss>,
    /// How many bytes of mirrors [`Tree::check_copies`](crate::Tree::check_copies) compared.
    pub bytes_compared: u64,
    /// Whether the first problem may have kept the walk from some of the tree's blocks.
    pub(crate) may_hide_blocks: bool,
}

impl CheckReport {
    /// Whether the tree is whole.
    pub fn ok(&self) -> bool {
        self.problems.is_empty()
    }
}

#[derive(Default, PartialEq)]
struct LeafFaults {
    /// An invariant that does not hold.
    broken: Option<&'static str>,
    losses: Vec<(RecordRef, Loss)>,
    is_fence_damaged: bool,
}

struct Checker<'a, V> {
    index: &'a Index,
    report: CheckReport,
    visit: V,
    cancel: &'a Cancel,
    compares_copies: bool,
    /// The hints for the next level down, in key order.
    hinted_below: VecDeque<(NodeRef, Bytes)>,
    /// Damaged records name no other block, so these two are kept apart from the problems.
    losses: Vec<(RecordRef, Loss)>,
    damaged_fences: Vec<Bytes>,
    /// The nodes that have been met since the last audit.
    unaudited: Vec<Stop>,
    unlent: Vec<FarAddr>,
}

impl Index {
    /// Checks the tree, and calls `visit` with the address of each of its blocks.
    pub async fn check(
        &self,
        cancel: &Cancel,
        visit: impl FnMut(FarAddr) + Send,
    ) -> Result<CheckReport> {
        self.check_with(cancel, false, visit).await
    }

    /// As [`check`](Self::check), and if it `compares_copies` it also does that.
    pub async fn check_with(
        &self,
        cancel: &Cancel,
        compares_copies: bool,
        visit: impl FnMut(FarAddr) + Send,
    ) -> Result<CheckReport> {
        let (report, hinted_below, losses, damaged_fences, unaudited, unlent) = Default::default();
        let mut checker = Checker {
            index: self,
            report,
            visit,
            cancel,
            compares_copies,
            hinted_below,
            losses,
            damaged_fences,
            unaudited,
            unlent,
        };
        let mut walked = checker.check_levels().await;
        if matches!(walked, Ok(()) | Err(Error::Corrupt { .. })) {
            walked = walked.and(checker.audit().await);
        }
        match walked {
            Err(error @ (Error::Corrupt { .. } | Error::DataLost { .. })) => {
                checker.report.problems.push(error.to_string())
            }
            other => other?,
        }
        let mut report = checker.report;
        report.may_hide_blocks = !report.ok();
        report.damaged.extend(checker.losses.into_iter().map(|(_, loss)| loss));
        let fences = checker.damaged_fences.iter().map(|key| {
            format!("the fence {key:?} between two leaves is damaged; it is no entry, and a dump and a restore mend it")
        });
        let unlent = checker.unlent.iter().map(|addr| {
            format!("the block at {addr:?} is in the tree but is not lent, and may be overwritten; stop its server, and start it with --rebuild")
        });
        let damage = unlent.chain(report.damaged.iter().map(Loss::to_string)).chain(fences);
        report.problems.extend(damage.take(MAX_PROBLEMS));
        // The links of a tree that is being dropped dangle.
        if !report.ok()
            && let Err(fault) = self.read_anchor(&Op::unless(&self.cluster, cancel)).await
            && let dropped @ Error::TreeDropped { .. } = fault.into_error()
        {
            return Err(dropped);
        }
        report.problems.truncate(MAX_PROBLEMS);
        report.fill /= report.leaves.max(1) as f64;
        Ok(report)
    }

    /// The node after `node`, which ends at `high`.
    async fn next_node(&self, op: &Op, node: &Node, high: &[u8]) -> Attempt<Node> {
        let broken =
            |how| Error::corrupt(format!("the link of the node at {:?} {how}", node.at.addr));
        let link = node.link().ok_or_else(|| broken("is missing"))?;
        let likely = KeyRange { low: high.into(), high: None };
        match self.read(op, Target::likely(link, node.level, &likely)).await? {
            Seen::Live(next) if next.range.low == high && !next.range.is_empty() => {
                return Ok(next);
            }
            Seen::Live(_) => return Err(broken("leads to a node with the wrong range").into()),
            Seen::Frozen(_) => {}
            // A link is changed before the node that it named dies.
            Seen::Gone => match self.read(op, Target::new(node.at, node.level)).await? {
                Seen::Live(now) if now.link() == Some(link) => return Err(broken("dangles").into()),
                _ => {}
            },
        }
        self.find(op, Seek::At(high), node.level).await
    }

    /// What is wrong with a leaf's entries and its low fence.
    async fn leaf_faults(&self, node: &Node) -> Attempt<LeafFaults> {
        let (leaf, mut faults) = (self.leaf_of(node), LeafFaults::default());
        if !leaf.has_spare_slots() {
            return Ok(LeafFaults { broken: Some("has a bucket with no spare slot"), ..faults });
        }
        let prefix = prefix_between(&node.range.low, node.range.high.as_deref());
        if leaf.shape.is_packed() && leaf.bucket(0).prefix() != prefix {
            return Ok(LeafFaults {
                broken: Some("has a prefix that its fences do not"),
                ..faults
            });
        }
        let fence = leaf.low().record();
        let wanted = fence.into_iter().chain(leaf.records()).map(|record| (record, Part::Whole));
        let fetched = self.fetch(self.port(), wanted.collect()).await?;
        faults.is_fence_damaged = fence.is_some() && fetched.key(0).is_none();
        let (mut keys, mut next_record) = (Vec::with_capacity(leaf.len()), fence.iter().len());
        let whole_keys = leaf.whole_keys(&node.range.low);
        for ((bucket, _), entry) in leaf.entries(&whole_keys) {
            let home = entry.home(leaf.shape);
            if bucket != home && !leaf.bucket(home).has_spilled() {
                faults.broken = Some("holds a spilled key with no flag at its home");
            }
            keys.extend(entry.key());
            let Some(record) = entry.record() else { continue };
            match fetched.entry(next_record, entry.key(), &node.range) {
                Ok(_) if !record.has_key => {}
                Ok((key, _)) if self.shape.fingerprint(key) == record.fingerprint => keys.push(key),
                Ok(_) => faults.broken = Some("names a record by another key's fingerprint"),
                Err(loss) => faults.losses.push((record, loss)),
            }
            next_record += 1;
        }
        keys.sort_unstable();
        if !keys.iter().all(|key| node.range.contains(Seek::At(key))) {
            faults.broken = Some("holds a key outside its range");
        } else if keys.windows(2).any(|pair| pair[0] == pair[1]) {
            faults.broken = Some("holds a key twice");
        }
        Ok(faults)
    }

    /// As [`leaf_faults`](Self::leaf_faults), but never fooled by a writer.
    async fn sure_leaf_faults(&self, op: &Op, node: &Node) -> Attempt<LeafFaults> {
        let mut faults = LeafFaults::default();
        if op.while_wanted(&self.cluster, self.leaf_faults(node)).await?? == faults {
            return Ok(faults);
        }
        let (mut guard, seen) =
            self.read_locked(op, Target::cached(node.at, 0, &node.range)).await?;
        if let Seen::Live(node) = seen {
            faults = self.leaf_faults(&node).await?;
        }
        guard.confirm().await?;
        guard.unlock().await;
        Ok(faults)
    }
}

impl<V: FnMut(FarAddr) + Send> Checker<'_, V> {
    async fn check_levels(&mut self) -> Result<()> {
        let (index, cluster) = (self.index, &self.index.cluster);
        let mut op = Op::unless(cluster, self.cancel);
        let anchor = retry!(cluster, op, index.read_anchor(&op).await)?;
        self.report.depth = anchor.level.into();
        self.check_inner(&anchor);
        self.compare_copies(std::slice::from_ref(&anchor)).await?;
        self.unaudited.push(index.stop(anchor.clone()));
        for level in (0..anchor.level).rev() {
            let mut hinted = std::mem::take(&mut self.hinted_below);
            let mut op = Op::unless(cluster, self.cancel);
            let mut next = Some(retry!(cluster, op, index.find(&op, Seek::At(&[]), level).await)?);
            let mut ahead = BTreeMap::new();
            while next.is_some() && self.report.problems.len() < MAX_PROBLEMS {
                let (mut run, mut bytes, mut walked) = (Vec::new(), 0, Ok(()));
                while let Some(node) =
                    next.take_if(|_| run.len() < SIDE_BY_SIDE && bytes < RECORD_BYTES)
                {
                    match self.next_of(&node, &mut hinted, &mut ahead).await {
                        Ok(after) => next = after,
                        Err(error) => walked = Err(error),
                    }
                    if level == 0 {
                        let records = index.leaf_of(&node).records();
                        bytes += records.map(|record| record.bytes(Part::Whole)).sum::<usize>();
                    }
                    run.push(node);
                }
                self.check_run(&run).await?;
                walked?;
                yield_once().await;
                self.cancel.check()?;
            }
        }
        Ok(())
    }

    /// The node that `node` links to. Links are the truth, but the `hinted` nodes that they are
    /// likely to lead to are read `ahead`, side by side.
    async fn next_of(
        &mut self,
        node: &Node,
        hinted: &mut VecDeque<(NodeRef, Bytes)>,
        ahead: &mut BTreeMap<NodeRef, Node>,
    ) -> Result<Option<Node>> {
        let (index, mut op) = (self.index, Op::unless(&self.index.cluster, self.cancel));
        let Some(high) = &node.range.high else { return Ok(None) };
        if hinted.front().is_some_and(|(_, separator)| separator <= high) {
            let mut hints = Vec::new();
            while hints.len() < SIDE_BY_SIDE
                && let Some((at, low)) = hinted.pop_front()
            {
                hints.push((
                    at,
                    KeyRange { low, high: hinted.front().map(|(_, next)| next.clone()) },
                ));
            }
            let targets = hints.iter().map(|(at, range)| Target::likely(*at, node.level, range));
            let reads: Vec<_> = targets.map(|target| index.read(&op, target)).collect();
            ahead.clear();
            for ((at, range), seen) in hints.iter().zip(join_all(reads).await) {
                if let Ok(Seen::Live(read)) = seen {
                    if read.range.low != range.low {
                        self.problem(&read, "does not start where its hint says");
                    }
                    ahead.insert(*at, read);
                }
            }
        }
        match node.link().and_then(|link| ahead.remove(&link)) {
            Some(next) if next.range.low == *high && !next.range.is_empty() => Ok(Some(next)),
            _ => retry!(&index.cluster, op, index.next_node(&op, node, high).await).map(Some),
        }
    }

    async fn check_run(&mut self, run: &[Node]) -> Result<()> {
        let (index, cancel, mut checks) = (self.index, self.cancel, Vec::new());
        for leaf in run.iter().filter(|node| node.level == 0) {
            checks.push(async move {
                let mut op = Op::unless(&index.cluster, cancel);
                retry!(&index.cluster, op, index.sure_leaf_faults(&op, leaf).await)
            });
        }
        let mut faults = join_all(checks).await.into_iter();
        for node in run {
            self.check_node(node, faults.next().transpose()?.unwrap_or_default());
        }
        self.unaudited.extend(run.iter().map(|node| self.index.stop(node.clone())));
        if self.unaudited.len() >= NODES_PER_AUDIT {
            self.audit().await?;
        }
        self.compare_copies(run).await
    }

    /// Looks for blocks that are not lent, in the nodes that have been met since it last did.
    async fn audit(&mut self) -> Result<()> {
        let (index, stops) = (self.index, std::mem::take(&mut self.unaudited));
        let mut op = Op::unless(&index.cluster, self.cancel);
        let suspects = retry!(&index.cluster, op, index.unlent(&stops).await)?;
        let is_suspect = |stop: &&Stop| stop.blocks().any(|(addr, _)| suspects.contains(&addr));
        for Stop { node, .. } in stops.iter().filter(is_suspect) {
            let mut op = Op::unless(&index.cluster, self.cancel);
            if self.unlent.len() < MAX_PROBLEMS {
                self.unlent.extend(retry!(
                    &index.cluster,
                    op,
                    index.surely_unlent(&op, node).await
                )?);
            }
        }
        Ok(())
    }

    async fn compare_copies(&mut self, run: &[Node]) -> Result<()> {
        let (index, cancel) = (self.index, self.cancel);
        let compare = async |node| {
            let mut op = Op::unless(&index.cluster, cancel);
            retry!(&index.cluster, op, index.compare_copies(&op, node).await)
        };
        let run = if self.compares_copies { run } else { &[] };
        for (node, compared) in
            run.iter().zip(join_all(Vec::from_iter(run.iter().map(compare))).await)
        {
            let compared = compared?;
            self.report.bytes_compared += compared.bytes;
            if let Some((block, mirror)) = compared.difference {
                self.problem(node, &format!("differs on the mirror {mirror}, at {block:?}"));
            }
        }
        Ok(())
    }

    fn check_node(&mut self, node: &Node, faults: LeafFaults) {
        if let Some(what) = faults.broken {
            self.problem(node, what);
        }
        if node.range.high.is_none() && node.link().is_some() {
            self.problem(node, "is the last of its level but has a link");
        }
        if node.level > 0 {
            self.report.inner_nodes += 1;
            return self.check_inner(node);
        }
        let index = self.index;
        let leaf = index.leaf_of(node);
        self.report.leaves += 1;
        self.report.fill += leaf.load().min(1.0);
        self.damaged_fences.extend(faults.is_fence_damaged.then(|| node.range.low.clone()));
        let mut counted = Vec::new();
        for (record, loss) in faults.losses {
            counted.extend((!loss.add_to(record, &mut self.losses)).then_some(record));
        }
        self.report.keys += leaf.len().saturating_sub(counted.len()) as u64;
        self.account(node.at.addr, block_size(leaf.shape.leaf_bytes() as u32));
        for record in leaf.records().filter(|it| !counted.contains(it)).chain(leaf.low().record()) {
            self.account(record.addr, record.block_bytes());
        }
    }

    fn check_inner(&mut self, node: &Node) {
        let hints = node.hints();
        if !hints.is_sorted_by(|a, b| a.separator < b.separator) {
            self.problem(node, "has hints out of order");
        }
        if !hints.iter().all(|hint| node.range.contains(Seek::At(hint.separator))) {
            self.problem(node, "has a hint outside its range");
        }
        self.hinted_below.extend(hints.iter().map(|hint| (hint.child, hint.separator.into())));
        self.account(node.at.addr, block_size(self.index.shape.inner_bytes as u32));
    }

    fn problem(&mut self, node: &Node, what: &str) {
        self.report
            .problems
            .push(format!("the level {} node at {:?} {what}", node.level, node.at.addr));
    }

    fn account(&mut self, addr: FarAddr, bytes: u32) {
        (self.visit)(addr);
        self.report.bytes_used += u64::from(bytes);
        if let Some(region) = self.index.cluster.region(addr.region()) {
            *self.report.bytes_by_node.entry(region.node.0).or_default() += u64::from(bytes);
        }
    }
}
