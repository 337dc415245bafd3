//! Walking a whole tree, verifying every invariant and accounting for every block.

use std::collections::BTreeMap;

use farleaf_common::block::block_size;
use farleaf_common::ids::FarAddr;

use super::Index;
use super::load::{Node, Seen, Target};
use crate::cluster::op::{Attempt, Op, retry};
use crate::format::bucket::Entry;
use crate::format::keys::Seek;
use crate::format::node::NodeRef;
use crate::format::record::Part;
use crate::{Bytes, Error, Result};

/// A check stops once it has found this many problems.
const MAX_PROBLEMS: usize = 100;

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
}

impl CheckReport {
    /// Whether the tree is whole.
    pub fn ok(&self) -> bool {
        self.problems.is_empty()
    }
}

struct Checker<'a, V> {
    index: &'a Index,
    report: CheckReport,
    visit: V,
    /// The separators that the level above gives for the nodes of this one, and this for the next.
    hinted: BTreeMap<NodeRef, Bytes>,
    hinted_below: BTreeMap<NodeRef, Bytes>,
}

impl Index {
    /// Checks the tree, and calls `visit` with the address of each of its blocks.
    pub async fn check(&self, visit: impl FnMut(FarAddr) + Send) -> Result<CheckReport> {
        let (hinted, hinted_below) = Default::default();
        let mut checker =
            Checker { index: self, report: CheckReport::default(), visit, hinted, hinted_below };
        match checker.check_levels().await {
            Err(error @ (Error::Corrupt { .. } | Error::DataLost { .. })) => {
                checker.report.problems.push(error.to_string())
            }
            other => other?,
        }
        let mut report = checker.report;
        report.problems.truncate(MAX_PROBLEMS);
        report.fill =
            report.keys as f64 / (report.leaves.max(1) * self.shape.leaf_capacity() as u64) as f64;
        Ok(report)
    }

    /// The node after `node`, which ends at `high`.
    async fn next_node(&self, op: &mut Op, node: &Node, high: &[u8]) -> Attempt<Node> {
        let broken =
            |how| Error::corrupt(format!("the link of the node at {:?} {how}", node.at.addr));
        let link = node.link().ok_or_else(|| broken("is missing"))?;
        match self.load(op, Target::new(link, node.level)).await? {
            Seen::Live(next) if next.range.low == high && !next.range.is_empty() => {
                return Ok(next);
            }
            Seen::Live(_) => return Err(broken("leads to a node with the wrong range").into()),
            Seen::Frozen(_) => {}
            // A link is changed before the node that it named dies.
            Seen::Gone => match self.load(op, Target::new(node.at, node.level)).await? {
                Seen::Live(now) if now.link() == Some(link) => return Err(broken("dangles").into()),
                _ => {}
            },
        }
        self.find(op, Seek::At(high), node.level).await
    }

    /// What is wrong with a leaf's entries, if anything.
    async fn leaf_problem(&self, node: &Node) -> Attempt<Option<&'static str>> {
        let leaf = self.leaf(&*node.page);
        if leaf.buckets().any(|bucket| bucket.len() > self.shape.bucket_capacity()) {
            return Ok(Some("has a bucket with no spare slot"));
        }
        let fetched =
            self.fetch(leaf.records().map(|record| (record, Part::Whole)).collect()).await?;
        let (mut keys, mut records) = (Vec::with_capacity(leaf.len()), 0..);
        for ((bucket, _), entry) in leaf.entries() {
            let key = match entry {
                Entry::Inline { key, .. } => Some(key),
                Entry::Record(record) => records.next().and_then(|index| {
                    let key = fetched.key(index).filter(|_| fetched.value(index).is_some());
                    key.filter(|key| self.shape.fingerprint(key) == record.fingerprint)
                }),
            };
            let Some(key) = key else { return Ok(Some("names a damaged record")) };
            let home = entry.home(&self.shape);
            if !node.range.contains(Seek::At(key)) {
                return Ok(Some("holds a key outside its range"));
            } else if bucket != home && !leaf.bucket(home).has_spilled() {
                return Ok(Some("holds a spilled key with no flag at its home"));
            }
            keys.push(key);
        }
        keys.sort_unstable();
        Ok(keys.windows(2).any(|pair| pair[0] == pair[1]).then_some("holds a key twice"))
    }

    /// As [`leaf_problem`](Self::leaf_problem), but never fooled by a writer.
    async fn sure_leaf_problem(&self, op: &mut Op, node: &Node) -> Attempt<Option<&'static str>> {
        if self.leaf_problem(node).await?.is_none() {
            return Ok(None);
        }
        let (mut guard, seen) = self.load_locked(op, Target::new(node.at, 0)).await?;
        let problem =
            if let Seen::Live(node) = seen { self.leaf_problem(&node).await? } else { None };
        guard.confirm().await?;
        guard.unlock().await;
        Ok(problem)
    }
}

impl<V: FnMut(FarAddr) + Send> Checker<'_, V> {
    async fn check_levels(&mut self) -> Result<()> {
        let (index, cluster) = (self.index, &self.index.cluster);
        let mut op = Op::new(cluster);
        let anchor = retry!(cluster, op, index.load_anchor(&mut op).await)?;
        self.report.depth = anchor.level.into();
        self.check_inner(&anchor);
        for level in (0..anchor.level).rev() {
            self.hinted = std::mem::take(&mut self.hinted_below);
            let mut op = Op::new(cluster);
            let mut node = retry!(cluster, op, index.find(&mut op, Seek::At(&[]), level).await)?;
            while self.report.problems.len() < MAX_PROBLEMS {
                let mut op = Op::new(cluster);
                self.check_node(&mut op, &node).await?;
                let Some(high) = &node.range.high else { break };
                node = retry!(cluster, op, index.next_node(&mut op, &node, high).await)?;
            }
        }
        Ok(())
    }

    async fn check_node(&mut self, op: &mut Op, node: &Node) -> Result<()> {
        if self.hinted.remove(&node.at).is_some_and(|separator| separator != node.range.low) {
            self.problem(node, "does not start where its hint says");
        }
        if node.range.high.is_none() && node.link().is_some() {
            self.problem(node, "is the last of its level but has a link");
        }
        if node.level > 0 {
            self.report.inner_nodes += 1;
            self.check_inner(node);
            return Ok(());
        }
        let index = self.index;
        if let Some(problem) = retry!(&index.cluster, op, index.sure_leaf_problem(op, node).await)?
        {
            self.problem(node, problem);
        }
        let leaf = index.leaf(&*node.page);
        self.report.leaves += 1;
        self.report.keys += leaf.len() as u64;
        self.account(node.at.addr, block_size(index.shape.leaf_bytes() as u32));
        for record in leaf.records().chain(leaf.low().record()) {
            self.account(record.addr, record.block_bytes());
        }
        Ok(())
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
