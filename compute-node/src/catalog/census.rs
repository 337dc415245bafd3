//! Who is connected, and how large each tree is.

use std::collections::BTreeMap;
use std::time::Duration;

use farleaf_common::control::FabricKind;
use farleaf_common::control::upkeep::{Chore, Finding};
use farleaf_common::ids::SessionId;

use super::Catalog;
use super::job::Job;
use crate::cluster::Directory;
use crate::cluster::op::Fault;
use crate::cluster::op::{Cancel, Op, retry};
use crate::cluster::port::{Port, Queued};
use crate::{Error, Result};

/// One client's session with one server, as [`Client::sessions`](crate::Client::sessions) found it.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct SessionStatus {
    /// The server's id.
    pub node: u16,
    /// The session's number there, by which errors and logs name it.
    pub session: u64,
    /// The client's host: its name, or else its address. It is unknown for an shm client that is
    /// older than this run of the server, as are the fabric and the age.
    pub host: Option<String>,
    /// The client's process on that host. A tcp or rdma client of release 0.1 does not say.
    pub pid: Option<u32>,
    /// How its verbs travel.
    pub fabric: Option<FabricKind>,
    /// How long ago it was opened, by the server's wall clock and then this host's.
    pub age: Option<Duration>,
    /// The bytes of blocks that it held idle, when it last said.
    pub leased_bytes: u64,
    /// Whether the client is of release 0.1, and so keeps sweeps and drains from running.
    pub is_outdated: bool,
    /// Whether it is the asking client's own.
    pub is_own: bool,
}

/// What a tree holds. While it is being changed, the figures are approximate.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct TreeSize {
    /// Its name.
    pub name: String,
    /// Its entries, which include any that have expired and are yet to be removed.
    pub keys: u64,
    /// The pool bytes that it holds.
    pub bytes_used: u64,
    /// The same, by the id of each memory server.
    pub bytes_by_node: BTreeMap<u16, u64>,
}

impl Catalog {
    pub async fn sessions(&self, cancel: &Cancel) -> Result<Vec<SessionStatus>> {
        self.learn_regions().await?;
        let (cluster, mut found) = (&self.cluster, Vec::new());
        for region in self.current_regions() {
            let mut after = SessionId(0);
            loop {
                let mut op = Op::unless(cluster, cancel);
                let ask = async || {
                    let session = Queued(cluster).session(region.id)?;
                    let read = |it| if let Finding::Visitors(it) = it { Some(it) } else { None };
                    let visitors = session.ask(Chore::Visitors(after), read).await;
                    Ok::<_, Fault>((session.id(), visitors.map_err(Fault::retrying)?))
                };
                let (own, visitors) = retry!(cluster, op, ask().await)?;
                let Some(last) = visitors.last().filter(|last| last.session > after) else { break };
                after = last.session;
                found.extend(visitors.into_iter().map(|visitor| {
                    let opened = Duration::from_millis(visitor.opened_millis);
                    SessionStatus {
                        node: region.node.0,
                        session: visitor.session.0,
                        host: Some(visitor.host).filter(|host| !host.is_empty()),
                        pid: visitor.pid,
                        fabric: visitor.fabric,
                        age: (!opened.is_zero())
                            .then(|| cluster.host.wall_clock().saturating_sub(opened)),
                        leased_bytes: visitor.idle_bytes,
                        is_outdated: visitor.is_old,
                        is_own: visitor.session == own,
                    }
                }));
            }
        }
        found.sort_by_key(|status| (status.node, status.session));
        Ok(found)
    }

    pub async fn tree_sizes(&self, job: &Job) -> Result<Vec<TreeSize>> {
        let mut sizes = Vec::new();
        for name in self.list_trees(job.cancel.clone()).await? {
            let Some(tree) = self.find_listed(&name, &job.cancel).await? else { continue };
            let (mut size, mut walk) =
                (TreeSize { name, ..TreeSize::default() }, tree.walk(&job.cancel));
            loop {
                let stops = match walk.next().await {
                    Ok(Some(stops)) => stops,
                    Ok(None) => break sizes.push(size),
                    Err(Error::TreeDropped { .. }) => break,
                    Err(error) => return Err(error),
                };
                size.keys += stops.iter().map(|stop| stop.keys as u64).sum::<u64>();
                for (addr, bytes) in stops.iter().flat_map(|stop| stop.blocks()) {
                    size.bytes_used += u64::from(bytes);
                    if let Some(region) = self.cluster.region(addr.region()) {
                        *size.bytes_by_node.entry(region.node.0).or_default() += u64::from(bytes);
                    }
                }
                job.rest(0).await?;
            }
        }
        Ok(sizes)
    }
}
