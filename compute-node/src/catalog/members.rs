//! The catalog's list of regions: reading it, and enrolling new servers in it.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use farleaf_common::control::ServerInfo;
use farleaf_common::ids::{NodeId, PoolId, RegionId};
use farleaf_fabric::log;
use futures_util::future::{BoxFuture, join_all};

use super::Catalog;
use super::copies::PRIMARY_PATIENCE;
use super::discover::{Answer, ask, two_claims, two_clusters};
use crate::cluster::blocks::Placement;
use crate::cluster::close::Busy;
use crate::cluster::op::Op;
use crate::cluster::region::{Fate, Member, Region, connect_error};
use crate::cluster::session::{Root, Session, unavailable};
use crate::cluster::{CATALOG_REGION, Directory};
use crate::format::keys::KeyRange;
use crate::index::ledger::surely;
use crate::index::scan::Cursor;
use crate::index::write::{Change, Outcome};
use crate::{Error, Refusal, Result};

const REGION_PREFIX: u8 = b'r';
/// What a retired region has for an address. A client of release 0.1 takes its server to be down.
const FATES: [(Fate, &str); 2] = [(Fate::Drained, "drained"), (Fate::Forgotten, "forgotten")];

fn fate_of(member: &Member) -> Option<Fate> {
    FATES.into_iter().find(|(_, word)| *word == member.address).map(|(fate, _)| fate)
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

impl Directory for Catalog {
    /// Reads the list of regions, which only grows.
    fn learn_regions(&self) -> BoxFuture<'_, Result<()>> {
        Box::pin(async move {
            let mut listed = Vec::new();
            let range = KeyRange::with_prefix(&[REGION_PREFIX]);
            self.index
                .for_each(Cursor::new(range), |key, value| listed.push(decode(&key, &value)))
                .await?;
            let answered = self.answered.lock();
            for entry in listed {
                let (id, mut member) =
                    entry.ok_or_else(|| Error::corrupt("the catalog lists a region wrongly"))?;
                let fate = fate_of(&member);
                member.address = answered.get(&member.pool).cloned().unwrap_or(member.address);
                match self.cluster.region(id) {
                    Some(region) => *region.address.lock() = member.address,
                    None if usize::from(id.0) == self.cluster.regions.count() => {
                        log!(
                            debug,
                            node = member.node.0,
                            address = member.address,
                            "found a server"
                        );
                        self.cluster.regions.push(Region::new(id, member));
                    }
                    // The one before it was added during the scan. The next scan finds both.
                    None => break,
                }
                self.cluster.region(id).zip(fate).inspect(|(region, fate)| region.retire(*fate));
            }
            Ok(())
        })
    }

    fn make_room<'a>(
        &'a self,
        op: &'a Op,
        wanted: (u32, Placement),
        may_wait: bool,
    ) -> BoxFuture<'a, Result<(), String>> {
        Box::pin(self.relieve(op, wanted, may_wait))
    }
}

impl Catalog {
    /// Tells every client, now and later, that a region has left.
    pub(super) async fn list_as_retired(&self, region: &Region, fate: Fate) -> Result<()> {
        let word = FATES.into_iter().find(|(it, _)| *it == fate).map_or("", |(_, word)| word);
        let value =
            [&region.node.0.to_le_bytes()[..], &region.pool.0.to_le_bytes(), word.as_bytes()];
        let (key, value) = (region_key(region.id), value.concat());
        let put = || async {
            self.index.write(&mut Op::new(&self.cluster), &key, Change::put(&value)).await
        };
        surely(&self.cluster, put).await.map(|_| region.retire(fate))
    }

    /// The latest region of `node` among those that `regions` gives, after a search if need be.
    pub(super) async fn find_node<'a, I: Iterator<Item = &'a Arc<Region>>>(
        &self,
        node: u16,
        regions: impl Fn() -> I,
    ) -> Result<&'a Arc<Region>> {
        let known = || regions().filter(|region| region.node.0 == node).last();
        if known().is_none() {
            self.refresh().await?;
        }
        known().ok_or_else(|| Error::invalid(format!("the cluster has no node {node}")))
    }

    /// Asks the servers that are new or were down who they are, and takes them in.
    pub(super) async fn refresh(&self) -> Result<()> {
        let mut addresses = self.cluster.host.discover().await.unwrap_or_default();
        for region in self.cluster.all_regions().filter(|region| region.is_down.load(Relaxed)) {
            self.answered.lock().remove(&region.pool);
            addresses.extend((!self.cluster.is_superseded(region)).then(|| region.address()));
        }
        // A replicated node's servers come and go, and tell of those of the other nodes.
        let replicated =
            Vec::from_iter(self.current_regions().filter(|region| region.is_replicated()));
        let is_asked =
            |region: &&&Arc<Region>| region.id == CATALOG_REGION || region.is_down.load(Relaxed);
        let describe = |region| self.cluster.describe_group(region, PRIMARY_PATIENCE);
        let describing =
            Vec::from_iter(replicated.iter().filter(is_asked).map(|region| describe(region)));
        let mut answers = Vec::new();
        for (address, server) in join_all(describing).await.into_iter().flatten() {
            let answer = Answer::new(address, server);
            addresses.extend_from_slice(answer.neighbours());
            answers.push(answer);
        }
        addresses.retain(|address| {
            !replicated.iter().any(|region| {
                !region.is_down.load(Relaxed) && region.copies.lock().contains(address)
            })
        });
        addresses.sort();
        addresses.dedup();
        addresses.retain(|address| !self.answered.lock().values().any(|known| known == address));
        let asking: Vec<_> =
            addresses.into_iter().map(|address| ask(&self.cluster, address)).collect();
        answers.extend(join_all(asking).await.into_iter().flatten());
        self.admit_all(answers).await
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
                    | Error::PoolFull { .. }
                    | Error::Refused { kind: Refusal::TooFewCopies, .. }),
                ) => {
                    log!(warn, %error, "cannot take in {} yet", answer.server.node);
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
        match &server.group {
            None => region.set_free_bytes(server.free_bytes),
            Some(group) => region.note_copies(group),
        }
        region.is_down.store(false, Relaxed);
        true
    }

    async fn admit(&self, answer: &Answer) -> Result<()> {
        let server = &answer.server;
        let _busy = Busy::unless_closing(&*self.cluster)?;
        let mut op = Op::new(&self.cluster);
        if self.region_of(server).is_none() {
            self.vet(answer).await?;
        }
        // Region numbers are dense, so clients that enrol one pool together collide on one key.
        while !self.recognise(answer) {
            let full = || {
                let reason = format!("the catalog cannot list more than {} pools", u16::MAX);
                Error::refused(Refusal::TooManyPools, reason)
            };
            let key = region_key(RegionId(
                u16::try_from(self.cluster.regions.count()).map_err(|_| full())?,
            ));
            match self.index.write(&mut op, &key, Change::swap(None, Some(&encode(server)))).await {
                Ok(Outcome::Done) => {
                    log!(info, address = answer.address, "enrolled {}", server.node)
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
        let (listed, new) = (self.index.get(&key).await?, encode(server));
        let member = listed.as_ref().and_then(|listed| decode(&key, listed));
        if listed.as_deref() != Some(&new) && member.is_none_or(|it| fate_of(&it.1).is_none()) {
            let change = Change::swap(listed.as_deref(), Some(&new));
            crate::index::shrug(self.index.write(&mut op, &key, change).await);
        }
        Ok(())
    }

    /// Refuses a new pool that belongs to another cluster, or whose node id is in use.
    async fn vet(&self, answer: &Answer) -> Result<()> {
        let (cluster, Answer { address, server }) = (&self.cluster, answer);
        let Some(zero) = cluster.region(CATALOG_REGION) else { return Ok(()) };
        let ours = if zero.is_replicated() {
            let (address, server) = cluster.describe_group(zero, PRIMARY_PATIENCE).await?;
            Answer::new(address, server)
        } else {
            ask(cluster, zero.address()).await.map_err(|error| connect_error(zero.node, error))?
        };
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

        let region = answer.region(RegionId(u16::MAX));
        let connection = cluster.dial(&region).await.map_err(|error| match error {
            Error::DataLost { .. } => unavailable(server.node, "it restarted while being enrolled"),
            error => error,
        })?;
        let session = Arc::new(Session::new(region.id, connection, cluster.tallies.clone())?);
        let owner = session.claim_root(Root::EnrolledIn, zero.pool.0).await;
        session.close().await;
        match owner {
            Err(fault) => Err(fault.into_error()),
            Ok(owner) if owner == zero.pool.0 => Ok(()),
            Ok(_) => Err(Error::DataLost {
                node: 0,
                reason: format!(
                    "{} at {address} holds trees from a catalog that node 0 does not have; start node 0 \
                     with its own pool file, or restart every server empty and restore from dumps",
                    server.node
                ),
            }),
        }
    }
}
