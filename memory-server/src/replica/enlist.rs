//! Starting: a server founds its group, or finds its place in one.

use std::collections::BTreeMap;
use std::sync::Arc;

use farleaf_common::control::group::{Member, PoolSpec, View};
use farleaf_common::ids::CopyId;
use farleaf_common::units::format_size;
use farleaf_fabric::sync::Mutex;
use tokio::sync::Notify;

use super::membership::Membership;
use super::{Lead, Replica, Settings, State, Tally, ViewStore, World};
use crate::pool::{Geometry, Lineage, Pool};

/// Why a server has no place in a group.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum NotEnlisted {
    /// Its pool does not suit the group, and is as it was.
    #[error("{0}")]
    Unfit(String),
    /// The store of views could not be used.
    #[error("{0}")]
    Store(String),
}

/// Refuses a pool that cannot be a copy under `view`, or that would lose data by becoming one.
pub fn vet(pool: &Pool, view: &View) -> Result<(), String> {
    let (own, node) = (pool.header().spec(), pool.header().identity.node);
    let primary = &view.primary.address;
    if !pool.is_blank() && (own.id != view.pool.id || pool.lineage() == Lineage::Single) {
        Err(format!(
            "its pool holds data that joining would erase, and {node} already has a primary, at \
             {primary}; give this server an empty pool, or another --id"
        ))
    } else if own.bytes != view.pool.bytes {
        let [own, theirs] = [own.bytes, view.pool.bytes].map(format_size);
        Err(format!(
            "its pool has {own}, and each copy of {node} must have {theirs}, as that at {primary} \
             does; start it with a new pool and no --size"
        ))
    } else if (PoolSpec { id: view.pool.id, ..own }) != view.pool {
        let [own, theirs] = [own, view.pool].map(Geometry::from);
        Err(format!(
            "its pool has {own:?}, and each copy of {node} must have {theirs:?}; start it with a new pool"
        ))
    } else {
        Ok(())
    }
}

pub(super) fn new_copy_id(world: &dyn World) -> CopyId {
    CopyId(world.random().max(1))
}

impl Replica {
    /// Takes a place in the group whose view was just `seen`. The pool must have no unfinished
    /// session. The caller then has it [`run`](Self::run).
    pub async fn enlist(
        (world, store): (Arc<dyn World>, Arc<dyn ViewStore>),
        pool: Arc<Mutex<Pool>>,
        settings: Settings,
        seen: Option<View>,
    ) -> Result<Arc<Self>, NotEnlisted> {
        let (header, lineage) = {
            let pool = pool.lock();
            (pool.header().clone(), pool.lineage())
        };
        let (node, fresh) = (header.identity.node, new_copy_id(&*world));
        let Settings { address, host, machine, force_primary, .. } = settings.clone();
        let copy = if let Lineage::Whole(copy) = lineage { copy } else { fresh };
        let me = Member { copy, address, host, machine };
        let view = match (seen, lineage) {
            (Some(view), _) if !force_primary || view.names(copy) => view,
            (None, _) if pool.lock().is_retired() => {
                let why = format!("its pool has been drained; start {node} with an empty one");
                return Err(NotEnlisted::Unfit(why));
            }
            (None, Lineage::Whole(_)) if !force_primary && !pool.lock().is_blank() => {
                return Err(NotEnlisted::Unfit(format!(
                    "its pool is a copy of {node}, but no view of that node is stored, so nothing says \
                     whether the copy is up to date; check --etcd, or if this is the latest copy that \
                     is left, stop the node's other servers and start it once with --force-primary"
                )));
            }
            (Some(_), Lineage::Partial | Lineage::Single) if pool.lock().is_blank() => {
                let why = "--force-primary needs a pool file that holds a whole copy of the node";
                return Err(NotEnlisted::Unfit(why.into()));
            }
            (old, _) => {
                let epoch = old.as_ref().map_or(1, |old| old.epoch.saturating_add(1));
                let new =
                    View { epoch, pool: header.spec(), primary: me.clone(), mirrors: Vec::new() };
                pool.lock().set_lineage(Lineage::Whole(copy));
                let written = store.swap(node, old, Some(new)).await.map_err(NotEnlisted::Store)?;
                let gone =
                    || NotEnlisted::Store(format!("the view of {node} was deleted meanwhile"));
                if written.as_ref().is_none_or(|view| !view.names(copy)) {
                    pool.lock().set_lineage(lineage);
                }
                written.ok_or_else(gone)?
            }
        };
        vet(&pool.lock(), &view).map_err(NotEnlisted::Unfit)?;
        let mut membership = Membership::new(me, view, settings.timing);
        if copy != fresh {
            membership.restarted(world.now());
        }
        let state = Mutex::new(State {
            membership,
            reign: 0,
            seats: BTreeMap::new(),
            sequence: 0,
            last: Vec::new(),
            has_notes: true,
            leader: None,
            callers: 0,
            posts: Vec::new(),
            lead: Lead::default(),
            neighbours: Vec::new(),
            store_problem: None,
            join_problem: None,
            tally: Tally::default(),
        });
        let (changed, flushed) = (Notify::new(), Notify::new());
        let replica = Self { world, store, node, settings, pool, state, changed, flushed };
        replica.learn_neighbours().await;
        Ok(Arc::new(replica))
    }
}
