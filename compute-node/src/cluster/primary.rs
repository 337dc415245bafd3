//! Finding a replicated node's primary, and opening one session with it and all its followers.
//!
//! Any of the node's servers may be dead, stopped or deposed. So all are asked again and again, and
//! an attempt on one is dropped as soon as another knows a later view. All that a client knows of
//! may even have been replaced, and then the servers of other nodes say by which.

use std::collections::BTreeMap;
use std::future::pending;
use std::time::Duration;

use farleaf_common::control::group::{Group, MAX_COPIES, Role};
use farleaf_common::control::{Reply, Request, ServerInfo};
use farleaf_fabric::{BoxFuture, ConnectError, Connection};
use futures_util::StreamExt;
use futures_util::future::{Either, select, select_ok, try_join_all};
use futures_util::stream::FuturesUnordered;

use super::Cluster;
use super::mirrors::Mirrors;
use super::region::{Region, connect_error};
use super::session::unavailable;
use crate::{Error, Result};

const FIRST_PAUSE: Duration = Duration::from_micros(250);
const LONGEST_PAUSE: Duration = Duration::from_millis(32);
/// The most addresses that are asked for one node.
const MAX_ADDRESSES: usize = 64;
/// How long all of a node's servers may be silent before others are asked, and how long those have.
const SILENCE: Duration = Duration::from_millis(200);
/// How many of those are asked at once.
const SCOUTS: usize = 3;

/// What is known of a node's servers, and the questions that are on their way to them.
struct Search<'a> {
    cluster: &'a Cluster,
    region: &'a Region,
    asking: FuturesUnordered<BoxFuture<(String, Result<ServerInfo, ConnectError>)>>,
    /// For each address, how often it has been asked, and why its last answer was of no use.
    heard: BTreeMap<String, (u32, Option<Error>)>,
    epoch: u64,
    /// What the server with the latest view said.
    latest: Option<(String, ServerInfo)>,
    /// Ends when it is time to ask other nodes. There is none once a server of this one has answered.
    silence: Option<BoxFuture<()>>,
}

impl<'a> Search<'a> {
    fn new(cluster: &'a Cluster, region: &'a Region) -> Self {
        let (asking, heard) = Default::default();
        let silence = Some(cluster.host.sleep(SILENCE));
        let mut search = Self { cluster, region, asking, heard, epoch: 0, latest: None, silence };
        let known = region.copies.lock().clone();
        search.add(known.iter().chain([&region.address()]));
        search
    }

    fn add<'s>(&mut self, addresses: impl Iterator<Item = &'s String>) {
        for address in addresses {
            if !self.heard.contains_key(address) && self.heard.len() < MAX_ADDRESSES {
                self.ask(address.clone());
            }
        }
    }

    fn ask(&mut self, address: String) {
        let (times, _) = self.heard.entry(address.clone()).or_default();
        let pause =
            times.checked_sub(1).map(|it| LONGEST_PAUSE.min(FIRST_PAUSE * (1 << it.min(16))));
        *times += 1;
        let host = self.cluster.host.clone();
        self.asking.push(Box::pin(async move {
            if let Some(pause) = pause {
                host.sleep(pause).await;
            }
            let answer = host.describe(&address).await;
            (address, answer)
        }));
    }

    /// Asks a few servers of other nodes, and adds the servers that only they know of.
    async fn scout(&mut self) {
        let host = &self.cluster.host;
        let others = self.cluster.all_regions().filter(|it| it.id != self.region.id);
        let others = others.filter(|region| !region.is_retired());
        let known = Vec::from_iter(others.flat_map(|region| region.copies.lock().clone()));
        if known.is_empty() {
            return;
        }
        let scouts = known.iter().cycle().skip(host.random() as usize % known.len());
        let asking = select_ok(scouts.take(SCOUTS.min(known.len())).map(|it| host.describe(it)));
        if let Either::Left((Ok((server, _)), _)) = select(asking, host.sleep(SILENCE)).await {
            let neighbours = server.group.iter().flat_map(|group| &group.neighbours);
            self.add(neighbours.filter(|address| !known.contains(address)));
        }
    }

    async fn answer(&mut self) -> Option<(String, Result<ServerInfo, ConnectError>)> {
        while let Some(silence) = &mut self.silence {
            if let Either::Left((answer, _)) = select(self.asking.next(), silence).await {
                return answer;
            }
            self.silence = Some(self.cluster.host.sleep(2 * SILENCE));
            self.scout().await;
        }
        self.asking.next().await
    }

    /// Takes in the next answer. Gives its address if that is the primary of the latest view, and
    /// fails if no address leads to a server of the region.
    async fn next(&mut self) -> Result<Option<String>> {
        let Some((address, answer)) = self.answer().await else { return pending().await };
        self.ask(address.clone());
        let node = self.region.node;
        // Its view may be gone, and then no primary will come.
        if self.region.is_retired() {
            return Err(unavailable(node, "it has been retired"));
        }
        let answer = answer.map_err(|error| connect_error(node, error));
        let server =
            answer.and_then(|server| self.region.expect(&server, &address).map(|()| server));
        self.heard.entry(address.clone()).or_default().1 = server.as_ref().err().cloned();
        let Ok(server) = server else {
            if let Some(Error::Unavailable { .. }) = self.verdict() {
                self.scout().await;
            }
            // An address that the scouts have added has not failed yet, so it puts the verdict off.
            return self.verdict().map_or(Ok(None), Err);
        };
        self.silence = None;
        let Some(group) = &server.group else { return Ok(Some(address)) };
        self.add(group.addresses());
        if group.epoch < self.epoch {
            return Ok(None);
        }
        let is_primary = group.role == Role::Primary;
        self.region.note_copies(group);
        (self.epoch, self.latest) = (group.epoch, Some((address.clone(), server)));
        Ok(is_primary.then_some(address))
    }

    /// The error to give, if every address has failed.
    fn verdict(&self) -> Option<Error> {
        let errors =
            self.heard.values().map(|(_, error)| error.as_ref()).collect::<Option<Vec<_>>>()?;
        let mut reasons = Vec::new();
        for error in errors {
            let Error::Unavailable { reason, .. } = error else { return Some(error.clone()) };
            reasons.push(&**reason);
        }
        Some(unavailable(self.region.node, reasons.join("; ")))
    }

    fn no_primary(&self) -> Error {
        let group = self.latest.as_ref().and_then(|(_, server)| server.group.as_ref());
        let cause = group.and_then(|group| group.problem.as_ref()).map(|why| format!(": {why}"));
        let asked = Vec::from_iter(self.heard.keys().map(String::as_str)).join(", ");
        unavailable(
            self.region.node,
            format!("no primary answered among {asked}{}", cause.unwrap_or_default()),
        )
    }
}

impl Region {
    pub fn is_replicated(&self) -> bool {
        !self.copies.lock().is_empty()
    }

    pub fn note_copies(&self, group: &Group) {
        *self.copies.lock() = group.addresses().cloned().collect();
    }
}

impl Cluster {
    /// What a replicated region's primary says of itself, and its address. If none answers within
    /// `patience`, it is what another of its servers says.
    pub async fn describe_group(
        &self,
        region: &Region,
        patience: Duration,
    ) -> Result<(String, ServerInfo)> {
        let (mut search, mut late) = (Search::new(self, region), self.host.sleep(patience));
        loop {
            let next = match select(Box::pin(search.next()), &mut late).await {
                Either::Left((next, _)) => Some(next?),
                Either::Right(_) => None,
            };
            if next.is_none_or(|primary| primary.is_some()) {
                return search.latest.clone().ok_or_else(|| search.no_primary());
            }
        }
    }

    /// Opens a session with the server of `region`, or with all its servers.
    pub async fn dial(&self, region: &Region) -> Result<(Connection, Option<Mirrors>)> {
        if !region.is_replicated() {
            let opened = self.open_with(region, region.address()).await;
            // The catalog does not say which nodes are replicated, so that may only just be known.
            let Err(Error::Unavailable { .. }) = &opened else { return opened };
            if !region.is_replicated() {
                return opened;
            }
        }
        Box::pin(self.open_group(region)).await
    }

    /// Tries for as long as an operation would.
    async fn open_group(&self, region: &Region) -> Result<(Connection, Option<Mirrors>)> {
        let (mut search, mut late) =
            (Search::new(self, region), self.host.sleep(self.tuning.timeout));
        let (mut attempt, mut failure) = (None, None);
        loop {
            let hindrance = failure.clone().unwrap_or_else(|| match attempt {
                Some(_) => unavailable(region.node, "its servers did not open a session in time"),
                None => search.no_primary(),
            });
            *region.hindrance.lock() = Some(hindrance.clone());
            let attempted = async {
                match &mut attempt {
                    Some((_, attempt)) => IntoFuture::into_future(attempt).await,
                    None => pending().await,
                }
            };
            let event =
                match select(Box::pin(attempted), select(Box::pin(search.next()), &mut late)).await
                {
                    Either::Left((opened, _)) => Some(Either::Left(opened)),
                    Either::Right((Either::Left((next, _)), _)) => Some(Either::Right(next)),
                    Either::Right(_) => None,
                };
            match event {
                None => return Err(hindrance),
                Some(Either::Left(Err(error @ Error::Unavailable { .. })))
                    if !self.is_closing() =>
                {
                    (attempt, failure) = (None, Some(error));
                }
                Some(Either::Left(opened)) => return opened,
                Some(Either::Right(next)) => {
                    attempt.take_if(|(epoch, _)| *epoch < search.epoch);
                    if let (Some(primary), None) = (next?, &attempt) {
                        attempt = Some((search.epoch, Box::pin(self.open_with(region, primary))));
                    }
                }
            }
        }
    }

    /// Opens a session with the server at `address`, and with any followers that it has.
    async fn open_with(
        &self,
        region: &Region,
        address: String,
    ) -> Result<(Connection, Option<Mirrors>)> {
        let unreached = |error| connect_error(region.node, error);
        let primary = self.host.connect(&address).await.map_err(unreached)?;
        if let Err(error) = region.expect(&primary.server, &address) {
            primary.control.close().await;
            return Err(error);
        }
        let Some(group) = &primary.server.group else { return Ok((primary, None)) };
        region.note_copies(group);
        let reply = primary.control.call(Request::Followers).await;
        let reply = reply.map_err(|ended| unavailable(region.node, ended))?;
        let nonsense = || Error::protocol(format!("{} names its mirrors wrongly", region.node));
        let Reply::Followers { addresses, notes_offset, copies_short, .. } = reply else {
            return Err(nonsense());
        };
        if addresses.len() >= MAX_COPIES.into() || notes_offset >= primary.server.pool_bytes {
            return Err(nonsense());
        }
        let following =
            addresses.iter().map(|address| self.host.follow(address, primary.grant.session));
        let followers = try_join_all(Vec::from_iter(following)).await.map_err(unreached)?;
        if followers.iter().any(|it| (it.server.pool, it.grant) != (region.pool, primary.grant)) {
            return Err(unavailable(region.node, "a mirror's address leads to another server"));
        }
        Ok((primary, Some(Mirrors::new(self, followers, notes_offset, copies_short))))
    }
}
