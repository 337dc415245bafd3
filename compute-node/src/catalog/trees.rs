//! Named trees: opening, creating, replacing and dropping them, each by one compare-and-swap.

use std::sync::{Arc, Weak};

use farleaf_common::control::upkeep::Chore;
use farleaf_common::probe::{Mark, Rule, follows, mark};
use farleaf_fabric::log;

use super::Catalog;
use super::decisions::DECISIONS;
use crate::cluster::CATALOG_REGION;
use crate::cluster::close::Busy;
use crate::cluster::op::{Cancel, Op};
use crate::format::keys::KeyRange;
use crate::format::node::NodeRef;
use crate::format::shape::{Shape, TreeFormat, slot_width};
use crate::format::word;
use crate::index::build::Builder;
use crate::index::scan::Cursor;
use crate::index::write::{Change, Outcome};
use crate::index::{Descriptor, Index, shrug};
use crate::{Error, Refusal, Result, TreeOptions};

/// The longest name that a tree may have, in bytes of UTF-8.
pub const MAX_TREE_NAME_BYTES: usize = 255;

const TREE_PREFIX: u8 = b't';
const DESCRIPTOR_BYTES: usize = 26;

fn tree_key(name: &str) -> Vec<u8> {
    [&[TREE_PREFIX], name.as_bytes()].concat()
}

/// Refuses a name that a user's tree cannot have.
fn admit(name: &str) -> Result<()> {
    if !(1..=MAX_TREE_NAME_BYTES).contains(&name.len()) {
        let len = name.len();
        return Err(Error::invalid(format!(
            "a tree's name must be 1 to {MAX_TREE_NAME_BYTES} bytes long, not {len}"
        )));
    }
    Ok(())
}

fn encode(Descriptor { shape, slot_bytes, anchor }: Descriptor) -> Vec<u8> {
    [&[shape.format as u8, slot_bytes as u8][..], &shape.salt.to_le_bytes(), &anchor.to_bytes()]
        .concat()
}

impl Catalog {
    /// The tree that the catalog entry `listed` stands for. Handles to one tree share a cache.
    fn tree(&self, name: &str, listed: &[u8]) -> Result<Arc<Index>> {
        let newest = TreeFormat::Mixed as u8;
        if let Some(format) = listed.first().filter(|&&format| format > newest) {
            let reason = format!(
                "the tree {name:?} has format {format}, and this client reads only formats up to {newest}; upgrade it"
            );
            return Err(Error::refused(Refusal::NewerFormat, reason));
        }
        let damaged = || Error::corrupt(format!("the catalog's entry for {name:?} makes no sense"));
        let listed: &[u8; DESCRIPTOR_BYTES] = listed.try_into().map_err(|_| damaged())?;
        let format = if listed[0] == newest { TreeFormat::Mixed } else { TreeFormat::Slotted };
        let slot_bytes = listed[1].into();
        let shape = Shape::new(format, word(listed, 2), slot_bytes, self.cluster.tuning.tiny)
            .map_err(|_| damaged())?;
        let descriptor =
            Descriptor { shape, slot_bytes, anchor: NodeRef::from_bytes(&listed[10..]) };

        let mut open = self.open.lock();
        open.retain(|tree| tree.strong_count() > 0);
        let known =
            open.iter().filter_map(Weak::upgrade).find(|tree| tree.descriptor() == descriptor);
        Ok(known.unwrap_or_else(|| {
            let mut tree = Index::new(self.cluster.clone(), Some(name.to_owned()), descriptor);
            tree.ledger = Arc::downgrade(&self.ledger);
            let tree = Arc::new(tree);
            open.push(Arc::downgrade(&tree));
            tree
        }))
    }

    pub async fn find_tree(&self, name: &str, cancel: &Cancel) -> Result<Option<Arc<Index>>> {
        admit(name)?;
        self.find_listed(name, cancel).await
    }

    pub(super) async fn find_listed(
        &self,
        name: &str,
        cancel: &Cancel,
    ) -> Result<Option<Arc<Index>>> {
        let era = self.cluster.seasons.era();
        let listed = self.index.get_unless(&tree_key(name), cancel).await?;
        let tree = listed.map(|listed| self.tree(name, &listed)).transpose()?;
        Ok(tree.inspect(|tree| tree.note_listed(era)))
    }

    /// Whether `tree` still has its name.
    pub(super) async fn is_listed(&self, tree: &Index) -> Result<bool> {
        let Some(key) = tree.name.as_deref().map(tree_key) else { return Ok(true) };
        let era = self.cluster.seasons.era();
        let listed = self.index.get(&key).await?;
        let is_listed = listed.is_some_and(|listed| listed == encode(tree.descriptor()));
        tree.note_listed(if is_listed { era } else { 0 });
        Ok(is_listed)
    }

    pub async fn list_trees(&self, cancel: Cancel) -> Result<Vec<String>> {
        let mut names = Vec::new();
        let add =
            |key: crate::Bytes, _| names.push(String::from_utf8_lossy(&key[1..]).into_owned());
        let mut cursor = Cursor::new(KeyRange::with_prefix(&[TREE_PREFIX])).keys_only();
        cursor.cancel = cancel;
        self.index.for_each(cursor, add).await?;
        names.retain(|name| name != DECISIONS);
        Ok(names)
    }

    /// Opens a tree, creating it if need be. Many clients doing so at once all get the same one.
    pub async fn open_tree(
        &self,
        name: &str,
        options: TreeOptions,
        cancel: &Cancel,
    ) -> Result<Arc<Index>> {
        admit(name)?;
        self.open_listed(name, options, cancel).await
    }

    pub(super) async fn open_listed(
        &self,
        name: &str,
        options: TreeOptions,
        cancel: &Cancel,
    ) -> Result<Arc<Index>> {
        self.shape(options)?;
        let mut op = Op::new(&self.cluster);
        loop {
            if let Some(tree) = self.find_listed(name, cancel).await? {
                return Ok(tree);
            }
            let created =
                async { self.publish(name, self.new_builder(name, options).await?, false).await };
            match created.await {
                // If the tree is not there, it may have been made and dropped since. Making it again
                // would send one write twice.
                Err(Error::OutcomeUnknown { .. }) if !follows(Rule::TreeCreatedOnce) => {}
                Err(unknown @ Error::OutcomeUnknown { .. }) => {
                    return self.find_listed(name, cancel).await.ok().flatten().ok_or(unknown);
                }
                Err(Error::TreeExists { .. }) if !op.is_late(&self.cluster) => {}
                Err(Error::TreeExists { .. }) => {
                    let reason = format!("while other clients were creating the tree {name:?}");
                    return self.find_listed(name, cancel).await?.ok_or(Error::Timeout { reason });
                }
                Err(error) => op.outwait(&self.cluster, error).await?,
                created => return created,
            }
        }
    }

    fn shape(&self, options: TreeOptions) -> Result<(Shape, usize)> {
        let (tuning, width) = (&self.cluster.tuning, slot_width(options.slot_bytes)?);
        Ok((Shape::new(tuning.tree_format, self.cluster.host.random(), width, tuning.tiny)?, width))
    }

    pub async fn builder(&self, name: &str, options: TreeOptions) -> Result<Box<Builder>> {
        admit(name)?;
        self.new_builder(name, options).await
    }

    async fn new_builder(&self, name: &str, options: TreeOptions) -> Result<Box<Builder>> {
        Builder::new(&self.cluster, Some(name.to_owned()), self.shape(options)?).await.map(Box::new)
    }

    /// Finishes a tree and gives it its name. With `replace`, any tree of that name is dropped.
    pub async fn publish(
        &self,
        name: &str,
        mut builder: Box<Builder>,
        replace: bool,
    ) -> Result<Arc<Index>> {
        let (key, new) = (tree_key(name), encode(builder.finish().await?));
        let mut op = Op::new(&self.cluster);
        op.pinned = Some(builder.session).filter(|_| follows(Rule::PublishInBuildingSession));
        let (mut old, era) = (None, self.cluster.seasons.era());
        loop {
            match self.index.write(&mut op, &key, Change::swap(old.as_deref(), Some(&new))).await {
                Ok(Outcome::Mismatch(found)) if replace && !op.is_late(&self.cluster) => {
                    old = *found
                }
                Ok(Outcome::Mismatch(_)) if replace => {
                    let reason = format!("while other clients kept replacing the tree {name:?}");
                    return Err(Error::Timeout { reason });
                }
                Ok(Outcome::Mismatch(_)) => {
                    mark(Mark::CreationLost);
                    return Err(Error::TreeExists { name: name.to_owned() });
                }
                Ok(_) => break,
                Err(error) => {
                    if error.is_outcome_unknown() {
                        builder.keep();
                    }
                    return Err(error);
                }
            }
        }
        builder.keep();
        if let Some(old) = old {
            self.destroy(name, &old).await;
        }
        self.tree(name, &new).inspect(|tree| tree.note_listed(era))
    }

    /// Only the client that removes the name frees the tree.
    pub async fn drop_tree(&self, name: &str, cancel: &Cancel) -> Result<bool> {
        admit(name)?;
        let (key, mut op) = (tree_key(name), Op::new(&self.cluster));
        let _busy = Busy::unless_closing(&*self.cluster)?;
        let mut listed = self.index.get_unless(&key, cancel).await?;
        while let Some(expected) = listed {
            match self.index.write(&mut op, &key, Change::swap(Some(&expected), None)).await? {
                Outcome::Mismatch(found) => listed = *found,
                _ => {
                    self.destroy(name, &expected).await;
                    return Ok(true);
                }
            }
        }
        Ok(false)
    }

    /// The name is gone whatever happens here, and a sweep frees whatever this cannot.
    async fn destroy(&self, name: &str, listed: &[u8]) {
        mark(Mark::NameRemoved);
        if let Err(error) = async { self.tree(name, listed)?.destroy().await }.await {
            log!(warn, %error, "part of the dropped tree {name:?} is left for a sweep");
            let zero = self.cluster.region(CATALOG_REGION).and_then(|region| region.session());
            drop(zero.map(|session| session.chore(Chore::Abandon)));
        }
        for region in self.cluster.all_regions() {
            self.cluster.give_back(region).await;
        }
    }

    /// Stops handles from using a tree whose dropper died, or could not reach all of it.
    pub(super) async fn notice_dropped_trees(&self) {
        let open: Vec<_> = self.open.lock().iter().filter_map(Weak::upgrade).collect();
        for tree in open {
            let Some(is_listed) = shrug(self.is_listed(&tree).await) else { return };
            if !is_listed {
                tree.mark_dropped();
            }
        }
    }
}
