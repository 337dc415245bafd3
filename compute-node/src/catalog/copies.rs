//! What a client can see and ask of a replicated node's copies.

use std::time::Duration;

use farleaf_common::control::Request;
use farleaf_common::control::group::{Group, Role};

use super::Catalog;
use crate::cluster::op::{Cancel, Op, retry};
use crate::cluster::port::{Port, Queued};
use crate::cluster::region::Region;
use crate::cluster::session::unavailable;
use crate::{Error, Refusal, Result};

/// How long a node's servers are asked for a primary before a lesser answer will do.
pub(super) const PRIMARY_PATIENCE: Duration = Duration::from_secs(1);
const SWITCH_PAUSE: Duration = Duration::from_millis(2);

/// One server of a replicated node, in a [`NodeStatus`](crate::NodeStatus).
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct CopyStatus {
    /// Its `host:port`.
    pub address: String,
    /// The name of its host.
    pub host: String,
    /// What it does.
    pub role: Role,
    /// How much of the node it holds, from 0 to 100.
    pub percent: u8,
}

/// How a replicated node stands, in a [`NodeStatus`](crate::NodeStatus).
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ReplicationStatus {
    /// Its servers, the primary first.
    pub copies: Vec<CopyStatus>,
    /// How many whole copies it should have.
    pub wanted: u8,
    /// Whether a primary answered, and has that many.
    pub protected: bool,
    /// The name of a host that holds more than one of them.
    pub shared_host: Option<String>,
    /// What keeps it from failing over or from making a copy, if anything does.
    pub problem: Option<String>,
}

impl ReplicationStatus {
    pub(super) fn new(group: &Group) -> Self {
        let copies = group.posts.iter().map(|post| CopyStatus {
            address: post.member.address.clone(),
            host: post.member.host.clone(),
            role: post.role,
            percent: post.percent,
        });
        Self {
            copies: copies.collect(),
            wanted: group.wanted,
            protected: group.role == Role::Primary && group.is_complete(),
            shared_host: group.shared_host().map(Into::into),
            problem: group.problem.clone(),
        }
    }
}

impl Catalog {
    /// Has a mirror of `node` made its primary, and returns that one's address once it is.
    pub async fn switch_over(&self, node: u16, cancel: &Cancel) -> Result<String> {
        let (cluster, mut op) = (&self.cluster, Op::unless(&self.cluster, cancel));
        let region = self.find_node(node, || self.current_regions()).await?;
        let no_mirror = |why| Error::refused(Refusal::NoMirror, why);
        let mut old = None;
        // The request may be lost with its session, so it is made until the primary is another.
        loop {
            let session = retry!(cluster, op, Queued(cluster).session(region.id))?;
            if session.mirrors.is_none() {
                return Err(no_mirror(format!("{} is not replicated", region.node)));
            }
            if let Some(primary) = self.primary_of(region).await {
                if *old.get_or_insert_with(|| primary.clone()) != primary {
                    return Ok(primary);
                } else if let Err(Error::Refused { reason, .. }) =
                    session.call(Request::SwitchOver).await
                {
                    return Err(no_mirror(reason));
                }
            }
            drop(session);
            if op.is_late(cluster) {
                let why = "its primary has not handed over yet; see whether that can reach etcd";
                return Err(unavailable(region.node, why));
            }
            op.while_wanted(cluster, cluster.host.sleep(SWITCH_PAUSE)).await?;
        }
    }

    async fn primary_of(&self, region: &Region) -> Option<String> {
        let (_, server) = self.cluster.describe_group(region, PRIMARY_PATIENCE).await.ok()?;
        let group = server.group.filter(|group| group.role == Role::Primary)?;
        group.addresses().next().cloned()
    }
}
