//! What the handles of one client share, and how they find it again after a fork.
//!
//! A forked child never uses or drops its parent's client. The first call that needs one connects
//! with the same settings, and each tree is then looked up again.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock, Weak};

use farleaf_common::ids::NodeId;
use farleaf_fabric::drive::off_runtime;
use farleaf_fabric::fork::{Bound, PerProcess};
use farleaf_fabric::net::NetHost;
use farleaf_fabric::sync::Mutex;
use farleaf_fabric::{BoxFuture, Host, Shared, WeakShared};

use super::block_on;
use super::detached::{Detached, unless_forked};
use crate::catalog::Catalog;
use crate::cluster::Cluster;
use crate::cluster::close::client_closed;
use crate::cluster::op::yield_once;
use crate::cluster::region::connect_error;
use crate::index::Index;
use crate::index::build::Builder;
use crate::tuning::Tuning;
use crate::{Error, Result};

type Connecting = BoxFuture<Result<Arc<Presence>>>;

/// One process's presence in the cluster. Dropping it leaves.
struct Presence {
    catalog: Arc<Catalog>,
    /// `None` in the simulator, where no thread waits and nothing forks.
    net: Option<Arc<NetHost>>,
}

impl Presence {
    async fn new(host: Arc<dyn Host>, net: Option<Arc<NetHost>>, tuning: Tuning) -> Result<Self> {
        let cluster = Cluster::new(host, tuning);
        // If this future is dropped or fails, the cluster is left as soon as the attempt is over.
        let mut leaving = Leaving { cluster: cluster.clone(), armed: true };
        let connected = Detached::new(&cluster, Catalog::connect(cluster.clone())).await;
        if connected.is_err() {
            cluster.close().await;
        }
        leaving.armed = false;
        Ok(Self { catalog: connected?, net })
    }

    /// Connects with the same settings. It reads only what never changes.
    fn anew(&self) -> Connecting {
        let (net, tuning) = (self.net.clone(), self.catalog.cluster.tuning);
        Box::pin(async move {
            let net = net.ok_or(Error::Forked)?.anew();
            let net = Arc::new(net.map_err(|error| connect_error(NodeId(0), error))?);
            Self::new(net.clone(), Some(net), tuning).await.map(Arc::new)
        })
    }
}

impl Drop for Presence {
    fn drop(&mut self) {
        if self.net.is_some() {
            let catalog = self.catalog.clone();
            off_runtime(move || block_on(catalog.close()));
        } else {
            let catalog = self.catalog.clone();
            self.catalog.cluster.host.spawn(Box::pin(async move { catalog.close().await }));
        }
    }
}

/// Leaves the cluster if it is dropped while armed.
struct Leaving {
    cluster: Arc<Cluster>,
    armed: bool,
}

impl Drop for Leaving {
    fn drop(&mut self) {
        if self.armed {
            self.cluster.close_in_background();
        }
    }
}

/// What every handle of one client shares. When the last goes, the client leaves the cluster.
pub(super) struct Attachment {
    first: Bound<Presence>,
    heir: PerProcess<Heir>,
    /// Children inherit this.
    is_closed: AtomicBool,
    loads: PerProcess<Mutex<Vec<Weak<ParkedLoad>>>>,
}

/// Where a bulk load waits between two calls, so that a close can free what it has built.
pub(super) type ParkedLoad = Mutex<Option<Box<Builder>>>;

/// A forked child's own presence.
#[derive(Default)]
struct Heir {
    presence: OnceLock<Arc<Presence>>,
    /// The attempt that callers share. Its lock also orders its end against a close.
    connecting: Mutex<Option<WeakShared<Connecting>>>,
}

impl Attachment {
    /// `net` is `host` again, if that is the real world.
    pub async fn new(
        host: Arc<dyn Host>,
        net: Option<Arc<NetHost>>,
        tuning: Tuning,
    ) -> Result<Arc<Self>> {
        let first = Bound::new(unless_forked(Presence::new(host, net, tuning)).await?);
        let (heir, loads, is_closed) = Default::default();
        Ok(Arc::new(Self { first, heir, is_closed, loads }))
    }

    /// This process's catalog, if it has connected.
    pub fn here(&self) -> Option<&Arc<Catalog>> {
        let presence = self.first.get().or_else(|| Some(self.heir.get()?.presence.get()?));
        presence.map(|presence| &presence.catalog)
    }

    /// This process's catalog.
    pub async fn catalog(&self) -> Result<&Arc<Catalog>> {
        match self.here() {
            Some(catalog) => Ok(catalog),
            None => Box::pin(unless_forked(self.reconnect())).await,
        }
    }

    async fn reconnect(&self) -> Result<&Arc<Catalog>> {
        let heir = self.heir.get_or_init(Heir::default);
        let attempt = {
            let mut connecting = heir.connecting.lock();
            if self.is_closed() {
                return Err(client_closed());
            } else if let Some(presence) = heir.presence.get() {
                return Ok(&presence.catalog);
            }
            let known = connecting.as_ref().and_then(WeakShared::upgrade);
            let known = known.filter(|attempt| !matches!(attempt.peek(), Some(Err(_))));
            let attempt = known.unwrap_or_else(|| Shared::new(self.first.peek().anew()));
            *connecting = attempt.downgrade();
            attempt
        };
        // The clone keeps the attempt known to other callers until its result is in place.
        let presence = attempt.clone().await?;
        let _no_close = heir.connecting.lock();
        if self.is_closed() {
            return Err(client_closed());
        }
        Ok(&heir.presence.get_or_init(|| presence).catalog)
    }

    /// Closes the client in this process, and in any that it forks later.
    pub async fn close(&self) {
        {
            let _no_reconnect = self.heir.get_or_init(Heir::default).connecting.lock();
            self.is_closed.store(true, Relaxed);
        }
        for load in self.loads.get_or_init(Mutex::default).lock().iter().filter_map(Weak::upgrade) {
            *load.lock() = None;
        }
        if let Some(catalog) = self.here() {
            Bound::new(catalog.close()).await;
        }
    }

    pub fn is_closed(&self) -> bool {
        self.is_closed.load(Relaxed)
    }

    /// An empty place for a load. Whoever fills it must find, under its lock, that the client is
    /// not closed.
    pub fn place_for_load(&self) -> Arc<ParkedLoad> {
        let (place, mut loads) = (Arc::default(), self.loads.get_or_init(Mutex::default).lock());
        loads.retain(|load| load.strong_count() > 0);
        loads.push(Arc::downgrade(&place));
        place
    }

    pub fn tree(self: &Arc<Self>, index: Arc<Index>) -> Arc<OpenTree> {
        let (first, heir) = (Bound::new(index), PerProcess::new());
        Arc::new(OpenTree { first, heir, client: self.clone() })
    }
}

/// An open tree, and the client that it keeps attached.
pub(super) struct OpenTree {
    first: Bound<Arc<Index>>,
    heir: PerProcess<Arc<Index>>,
    client: Arc<Attachment>,
}

impl OpenTree {
    pub fn name(&self) -> &str {
        self.first.peek().name.as_deref().unwrap_or_default()
    }

    pub fn slot_bytes(&self) -> usize {
        self.first.peek().descriptor().slot_bytes
    }

    /// This process's index, if it has opened the tree.
    #[inline(always)]
    pub fn here(&self) -> Option<&Arc<Index>> {
        self.first.get().or_else(|| self.heir.get())
    }

    /// This process's index, for a blocking call.
    #[inline(always)]
    pub fn index_now(&self) -> Result<&Arc<Index>> {
        self.here().map_or_else(|| block_on(self.reopen()), Ok)
    }

    /// This process's index, for an async call. Now and then it lets the thread's other futures run.
    #[inline(always)]
    pub async fn index(&self) -> Result<&Arc<Index>> {
        if self.here().is_some_and(|index| index.cluster.has_hogged_thread()) {
            yield_once().await;
        }
        match self.here() {
            Some(index) => Ok(index),
            None => self.reopen().await,
        }
    }

    #[cold]
    fn reopen(&self) -> futures_core::future::BoxFuture<'_, Result<&Arc<Index>>> {
        Box::pin(unless_forked(async {
            let (catalog, name) = (self.client.catalog().await?, self.name().to_owned());
            let found = Detached::on(&catalog.cluster, catalog, |catalog, cancel| async move {
                catalog.find_tree(&name, &cancel).await
            });
            let found = found.await?;
            let same = found.filter(|index| index.descriptor() == self.first.peek().descriptor());
            let same = same.ok_or_else(|| Error::TreeDropped { name: self.name().to_owned() })?;
            Ok(self.heir.get_or_init(|| same))
        }))
    }
}
