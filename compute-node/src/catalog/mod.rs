//! The catalog: a tree of its own, wholly on node 0, that lists the regions and the named trees.
//!
//! ```text
//! "r" region (2, big-endian)  ->  node id (2) | pool id (8) | host:port, or how it was retired
//! "t" name                    ->  format (1) | slot width (1) | salt (8) | anchor (16)
//! ```

mod census;
mod collect;
mod copies;
mod decisions;
mod discover;
mod job;
mod members;
mod moves;
mod retire;
mod round;
mod routine;
mod status;
mod sweep;
mod trees;
mod upkeep;

use std::collections::BTreeMap;
use std::sync::atomic::AtomicUsize;
use std::sync::{Arc, Weak};

use farleaf_common::ids::{FarAddr, Incarnation, PoolId};
use farleaf_common::probe::{Mark, mark};
use farleaf_fabric::sync::Mutex;

use crate::Result;
use crate::cluster::op::{Attempt, Fault, Op, retry};
use crate::cluster::port::{self, Port, Queued};
use crate::cluster::session::Root;
use crate::cluster::{CATALOG_REGION, Cluster};
use crate::format::node::NodeRef;
use crate::format::shape::{Shape, TreeFormat};
use crate::index::build::Builder;
use crate::index::ledger::Ledger;
use crate::index::{Descriptor, Index};
pub use census::{SessionStatus, TreeSize};
pub use copies::{CopyStatus, ReplicationStatus};
pub(crate) use job::Job;
pub use job::{MIN_UPKEEP_RATE, Progress, UpkeepOptions};
pub use moves::MoveReport;
use routine::Routine;
pub use status::{NodeStatus, ServerStatus};
pub use sweep::GcReport;
pub use trees::MAX_TREE_NAME_BYTES;

/// Wide enough that most of the catalog's entries sit in their slots.
const SLOT_BYTES: usize = 64;

pub(crate) struct Catalog {
    pub cluster: Arc<Cluster>,
    pub ledger: Arc<Ledger>,
    index: Index,
    /// The address at which each pool's server has answered this client.
    answered: Mutex<BTreeMap<PoolId, String>>,
    /// The trees that this client has open.
    open: Mutex<Vec<Weak<Index>>>,
    /// How many sweeps this client is running alone. Upkeep opens no session meanwhile.
    sweeps: AtomicUsize,
    /// The job whose round it is running.
    job: Mutex<Option<Arc<Job>>>,
    routine: Mutex<Routine>,
    this: Weak<Self>,
}

impl Catalog {
    /// Finds node 0, makes the catalog if there is none yet, and enrols any new servers.
    pub async fn connect(cluster: Arc<Cluster>) -> Result<Arc<Self>> {
        let servers = discover::find_node_zero(&cluster).await?;
        let catalog = Self::open(&cluster).await?;
        catalog.admit_all(servers).await?;
        upkeep::start(&catalog);
        Ok(catalog)
    }

    /// Opens the catalog of a cluster that knows region 0.
    async fn open(cluster: &Arc<Cluster>) -> Result<Arc<Self>> {
        let salt = cluster.region(CATALOG_REGION).map_or(0, |region| region.pool.0);
        // Clients of every release share the catalog.
        let shape = Shape::new(TreeFormat::Slotted, salt, SLOT_BYTES, cluster.tuning.tiny)?;
        let mut op = Op::new(cluster);
        let anchor = retry!(cluster, op, Self::find_or_make_anchor(cluster, shape).await)?;
        let catalog = Arc::new_cyclic(|this| Self {
            cluster: cluster.clone(),
            ledger: Ledger::new(cluster.clone()),
            index: Index::new(
                cluster.clone(),
                None,
                Descriptor { shape, slot_bytes: SLOT_BYTES, anchor },
            ),
            answered: Mutex::default(),
            open: Mutex::default(),
            sweeps: AtomicUsize::new(0),
            job: Mutex::default(),
            routine: Mutex::new(Routine::new(cluster.host.now())),
            this: this.clone(),
        });
        cluster.directory.get_or_init(|| Arc::downgrade(&catalog) as Weak<Self>);
        catalog.ledger.registrar.get_or_init(|| Arc::downgrade(&catalog) as Weak<Self>);
        Ok(catalog)
    }

    async fn find_or_make_anchor(cluster: &Arc<Cluster>, shape: Shape) -> Attempt<NodeRef> {
        let session = Queued(cluster).session(CATALOG_REGION)?;
        let mut offset = session.claim_root(Root::Catalog, 0).await?;
        if offset == 0 {
            let mut builder =
                Builder::new(cluster, None, (shape, SLOT_BYTES)).await.map_err(Fault::retrying)?;
            let mine = builder.finish().await.map_err(Fault::retrying)?.anchor.addr.offset();
            let claimed = session.claim_root(Root::Catalog, mine).await;
            match claimed {
                Ok(other) if other != mine => mark(Mark::CreationLost),
                _ => builder.keep(),
            }
            offset = claimed?;
        }
        // The anchor is never freed, so its first word is its incarnation for good.
        let (addr, mut word) = (FarAddr::new(CATALOG_REGION, offset), [0; 8]);
        port::read(Queued(cluster), addr, &mut word).await?;
        Ok(NodeRef { addr, incarnation: Incarnation(u64::from_le_bytes(word)) })
    }
}
