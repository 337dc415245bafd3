//! Which servers make up the cluster: finding them, enrolling new ones, and reporting on them.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use farleaf_common::control::{FabricKind, ServerInfo};
use farleaf_common::ids::{NodeId, PoolId, RegionId};
use farleaf_fabric::ConnectError;
use futures_util::StreamExt;
use futures_util::future::{BoxFuture, Either, join_all, select};
use futures_util::stream::FuturesUnordered;

use super::Catalog;
use crate::cluster::op::Op;
use crate::cluster::region::{Member, Region, connect_error};
use crate::cluster::session::{Root, Session, unavailable};
use crate::cluster::{CATALOG_REGION, Cluster};
use crate::format::keys::KeyRange;
use crate::index::write::{Change, Outcome};
use crate::{Error, Result};

const REGION_PREFIX: u8 = b'r';
/// How long a new client waits for the other servers to answer, once node 0 has.
const STRAGGLER_WAIT: Duration = Duration::from_secs(1);

/// One memory server, as [`Client::status`](crate::Client::status) found it.
///
/// ```
/// # let cluster = memory_server::LocalCluster::start(2)?;
/// # let client = farleaf::Client::connect(cluster.url())?;
/// for status in client.status()? {
///     let free = status.server.map(|server| server.free_bytes);
///     println!("node {} at {} has {free:?} bytes free", status.node, status.address);
/// }
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct NodeStatus {
    /// Its id.
    pub node: u16,
    /// The `host:port` at which it was asked.
    pub address: String,
    /// Why it did not answer, if it did not.
    pub error: Option<String>,
    /// What it said, if it did.
    pub server: Option<ServerStatus>,
}

/// What a memory server says of itself, in a [`NodeStatus`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ServerStatus {
    /// Its cluster's name.
    pub cluster: String,
    /// The fabrics it offers.
    pub fabrics: Vec<FabricKind>,
    /// What backs its pool, such as "2 MiB hugepages".
    pub pages: String,
    /// Whether its lock table is in the NIC's own memory.
    pub locks_on_chip: bool,
    /// The size of its pool.
    pub pool_bytes: u64,
    /// The bytes of blocks that trees hold or that clients have leased.
    pub used_bytes: u64,
    /// The bytes left for blocks.
    pub free_bytes: u64,
    /// How many sessions it has.
    pub sessions: u32,
}

/// A server that has answered at an address.
pub(super) struct Answer {
    address: String,
    server: ServerInfo,
}

async fn ask(cluster: &Cluster, address: String) -> Result<Answer, ConnectError> {
    cluster.host.describe(&address).await.map(|server| Answer { address, server })
}

fn two_claims(node: NodeId, first: &str, second: &str) -> Error {
    Error::Refused {
        reason: format!(
            "the servers at {first} and {second} both claim to be {node}; give each its own --id"
        ),
    }
}

/// Makes node 0 the cluster's region 0, and returns all the servers that answered.
pub(super) async fn find_node_zero(cluster: &Arc<Cluster>) -> Result<Vec<Answer>> {
    let mut op = Op::new(cluster);
    loop {
        let mut asked = "the list of servers".to_owned();
        let answers = op.within(cluster, ask_all(cluster, &mut asked)).await;
        let late = || Err(unavailable(NodeId(0), format!("no answer came in time from {asked}")));
        match answers.unwrap_or_else(late) {
            Ok(answers) => return Ok(answers),
            Err(error) => op.outwait(cluster, error).await?,
        }
    }
}

/// Sets `asked` to the addresses, for a caller that runs out of time.
async fn ask_all(cluster: &Arc<Cluster>, asked: &mut String) -> Result<Vec<Answer>> {
    let addresses =
        cluster.host.discover().await.map_err(|error| connect_error(NodeId(0), error))?;
    *asked = addresses.join(", ");
    let mut asking = FuturesUnordered::new();
    for address in addresses {
        asking.push(ask(cluster, address));
    }
    let (mut answers, mut silence) = (Vec::<Answer>::new(), Vec::new());
    let mut patience = Either::Left(std::future::pending());
    while let Either::Left((Some(answer), _)) = select(asking.next(), &mut patience).await {
        match answer {
            Ok(answer) => {
                if let Some(other) =
                    answers.iter().find(|other| other.server.node == answer.server.node)
                {
                    if other.server.pool == answer.server.pool {
                        continue;
                    }
                    return Err(two_claims(answer.server.node, &other.address, &answer.address));
                }
                if let Some(other) =
                    answers.iter().find(|other| other.server.cluster != answer.server.cluster)
                {
                    return Err(two_clusters(other, &answer));
                }
                if answer.server.node == NodeId(0) {
                    patience = Either::Right(cluster.host.sleep(STRAGGLER_WAIT));
                }
                answers.push(answer);
            }
            Err(ConnectError::Unreachable(reason)) => silence.push(reason),
            Err(ConnectError::Refused(reason)) => return Err(Error::Refused { reason }),
        }
    }
    let Some(Answer { address, server }) =
        answers.iter().find(|answer| answer.server.node == NodeId(0))
    else {
        if silence.is_empty() {
            silence.push(
                "it holds the catalog, and is not among the servers that the URL leads to"
                    .to_owned(),
            );
        }
        silence.sort();
        return Err(unavailable(NodeId(0), silence.join("; ")));
    };
    let member = Member { node: server.node, pool: server.pool, address: address.clone() };
    cluster.regions.push(Region::new(CATALOG_REGION, member));
    Ok(answers)
}

fn two_clusters(first: &Answer, second: &Answer) -> Error {
    let [first, second] = [first, second].map(|Answer { address, server }| {
        format!("{} at {address} belongs to the cluster {:?}", server.node, server.cluster)
    });
    Error::Refused { reason: format!("{first}, but {second}; give them the same --cluster") }
}

fn region_key(id: RegionId) -> [u8; 3] {
    let [high, low] = id.0.to_be_bytes();
    [REGION_PREFIX, high, low]
}

fn encode(server: &ServerInfo) -> Vec<u8> {
    [&server.node.0.to_le_bytes()[..], &server.pool.0.to_le_bytes(), server.address.as_bytes()]
        .concat()
}

fn decode(key: &[u8], value: &[u8]) -> Option<(RegionId, Member)> {
    let id = RegionId(u16::from_be_bytes(key.get(1..)?.try_into().ok()?));
    let (node, rest) = value.split_first_chunk()?;
    let (pool, address) = rest.split_first_chunk()?;
    let (node, pool) = (NodeId(u16::from_le_bytes(*node)), PoolId(u64::from_le_bytes(*pool)));
    Some((id, Member { node, pool, address: str::from_utf8(address).ok()?.to_owned() }))
}

impl Catalog {
    /// Reads the list of regions, which only grows.
    pub fn learn_regions(&self) -> BoxFuture<'_, Result<()>> {
        Box::pin(async move {
            let mut listed = Vec::new();
            let range = KeyRange::with_prefix(&[REGION_PREFIX]);
            self.index
                .for_each(range, false, |key, value| listed.push(decode(&key, &value)))
                .await?;
            let answered = self.answered.lock();
            for entry in listed {
                let (id, mut member) =
                    entry.ok_or_else(|| Error::corrupt("the catalog lists a region wrongly"))?;
                member.address = answered.get(&member.pool).cloned().unwrap_or(member.address);
                match self.cluster.region(id) {
                    Some(region) => *region.address.lock() = member.address,
                    None if usize::from(id.0) == self.cluster.regions.count() => {
                        tracing::debug!(
                            node = member.node.0,
                            address = member.address,
                            "found a server"
                        );
                        self.cluster.regions.push(Region::new(id, member));
                    }
                    // The one before it was added during the scan. The next scan finds both.
                    None => break,
                }
            }
            Ok(())
        })
    }

    /// Asks the servers that are new or were down who they are, and takes them in.
    pub(super) async fn refresh(&self) -> Result<()> {
        let mut addresses = self.cluster.host.discover().await.unwrap_or_default();
        for region in self.cluster.all_regions().filter(|region| region.is_down.load(Relaxed)) {
            self.answered.lock().remove(&region.pool);
            addresses.extend((!self.cluster.is_superseded(region)).then(|| region.address()));
        }
        addresses.sort();
        addresses.dedup();
        addresses.retain(|address| !self.answered.lock().values().any(|known| known == address));
        let asking: Vec<_> =
            addresses.into_iter().map(|address| ask(&self.cluster, address)).collect();
        self.admit_all(join_all(asking).await.into_iter().flatten().collect()).await
    }

    /// Takes in each server, and returns the first refusal. One that has gone quiet is left out.
    pub(super) async fn admit_all(&self, mut answers: Vec<Answer>) -> Result<()> {
        // Node 0 may have moved, and the catalog cannot be read until that is known.
        answers.retain(|answer| answer.server.node != NodeId(0) || !self.recognise(answer));
        self.learn_regions().await?;
        answers.sort_by_key(|answer| answer.server.node);
        let mut result = Ok(());
        for answer in answers.iter().filter(|answer| answer.server.node != NodeId(0)) {
            match self.admit(answer).await {
                Err(
                    error @ (Error::Unavailable { .. }
                    | Error::Timeout { .. }
                    | Error::PoolFull { .. }),
                ) => {
                    tracing::warn!(%error, "cannot take in {} yet", answer.server.node);
                }
                admitted => result = result.and(admitted),
            }
        }
        result
    }

    fn region_of(&self, server: &ServerInfo) -> Option<&Arc<Region>> {
        self.cluster
            .all_regions()
            .find(|region| (region.pool, region.node) == (server.pool, server.node))
    }

    /// Notes where a server is, if its pool is a known region.
    fn recognise(&self, Answer { address, server }: &Answer) -> bool {
        let Some(region) = self.region_of(server) else { return false };
        self.answered.lock().insert(server.pool, address.clone());
        region.address.lock().clone_from(address);
        region.set_free_bytes(server.free_bytes);
        region.is_down.store(false, Relaxed);
        true
    }

    async fn admit(&self, answer: &Answer) -> Result<()> {
        let server = &answer.server;
        let (mut op, _busy) = (Op::new(&self.cluster), self.cluster.busy());
        if self.region_of(server).is_none() {
            self.vet(answer).await?;
        }
        // Region numbers are dense, so clients that enrol one pool together collide on one key.
        while !self.recognise(answer) {
            let full = || Error::Refused {
                reason: format!("the catalog cannot list more than {} pools", u16::MAX),
            };
            let key = region_key(RegionId(
                u16::try_from(self.cluster.regions.count()).map_err(|_| full())?,
            ));
            match self.index.write(&mut op, &key, Change::swap(None, Some(&encode(server)))).await {
                Ok(Outcome::Done) => {
                    tracing::info!(address = answer.address, "enrolled {}", server.node)
                }
                Ok(_) | Err(Error::OutcomeUnknown { .. }) if !op.is_late(&self.cluster) => {}
                Ok(_) | Err(Error::OutcomeUnknown { .. }) => {
                    return Err(unavailable(NodeId(0), "it took too long"));
                }
                Err(error) => return Err(error),
            }
            self.learn_regions().await?;
        }
        // Clients that were not told of this server find it by the address in the catalog.
        let key = region_key(self.region_of(server).map_or(CATALOG_REGION, |region| region.id));
        if self.index.get(&key).await?.is_none_or(|listed| listed != encode(server)) {
            crate::index::shrug(
                self.index.write(&mut op, &key, Change::put(&encode(server))).await,
            );
        }
        Ok(())
    }

    /// Refuses a new pool that belongs to another cluster, or whose node id is in use.
    async fn vet(&self, answer: &Answer) -> Result<()> {
        let (cluster, Answer { address, server }) = (&self.cluster, answer);
        let Some(zero) = cluster.region(CATALOG_REGION) else { return Ok(()) };
        let ours =
            ask(cluster, zero.address()).await.map_err(|error| connect_error(zero.node, error))?;
        if ours.server.cluster != server.cluster {
            return Err(two_clusters(&ours, answer));
        }
        let rival = cluster
            .all_regions()
            .filter(|region| region.node == server.node && region.pool != server.pool)
            .last();
        if let Some(rival) = rival.cloned()
            && let Ok(other) = cluster.host.describe(&rival.address()).await
            && other.pool == rival.pool
        {
            return Err(two_claims(server.node, &rival.address(), address));
        }

        let connection = cluster
            .host
            .connect(address)
            .await
            .map_err(|error| connect_error(server.node, error))?;
        let is_same = connection.server.pool == server.pool;
        let session = Session::new(RegionId(u16::MAX), connection, cluster.tallies.clone())?;
        let owner = if is_same {
            Some(session.claim_root(Root::EnrolledIn, zero.pool.0).await)
        } else {
            None
        };
        session.close().await;
        match owner {
            None => Err(unavailable(server.node, "it restarted while being enrolled")),
            Some(Err(fault)) => Err(fault.into_error()),
            Some(Ok(owner)) if owner == zero.pool.0 => Ok(()),
            Some(Ok(_)) => Err(Error::DataLost {
                node: 0,
                reason: format!(
                    "{} at {address} holds trees from a catalog that node 0 does not have; start node 0 \
                     with its own pool file, or restart every server empty and restore from dumps",
                    server.node
                ),
            }),
        }
    }

    pub async fn status(&self) -> Result<Vec<NodeStatus>> {
        if let Err(error) = self.refresh().await {
            tracing::warn!(%error, "the list of servers may be out of date");
        }
        let current =
            self.cluster.all_regions().filter(|region| !self.cluster.is_superseded(region));
        let asking: Vec<_> = current.map(|region| self.status_of(region)).collect();
        let mut statuses = join_all(asking).await;
        statuses.sort_by_key(|status| status.node);
        Ok(statuses)
    }

    async fn status_of(&self, region: &Region) -> NodeStatus {
        let address = region.address();
        let (server, error) = match self.cluster.host.describe(&address).await {
            Err(error) => (None, Some(error.to_string())),
            Ok(server) => match region.expect(&server, &address) {
                Err(error) => (None, Some(error.to_string())),
                Ok(()) => {
                    let ServerInfo {
                        cluster,
                        fabrics,
                        pages,
                        locks_on_chip,
                        pool_bytes,
                        used_bytes,
                        free_bytes,
                        sessions,
                        ..
                    } = server;
                    (
                        Some(ServerStatus {
                            cluster,
                            fabrics,
                            pages,
                            locks_on_chip,
                            pool_bytes,
                            used_bytes,
                            free_bytes,
                            sessions,
                        }),
                        None,
                    )
                }
            },
        };
        NodeStatus { node: region.node.0, address, error, server }
    }
}
