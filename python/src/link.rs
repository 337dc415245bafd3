//! What the objects of one client share: the client, which connects on first use, and its end.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::{Arc, OnceLock};

use farleaf::{AsyncClient, ClientBuilder, FabricKind};
use farleaf_fabric::fork::{self, PerProcess};
use farleaf_fabric::sync::Mutex;
use memory_server::LocalCluster;

use crate::exit;
use crate::failure::Failure;

/// A client that is closed when its last Python object goes.
pub struct Link {
    connection: Arc<Connection>,
    /// Those of `farleaf.local()`. Only a thread that holds the GIL locks this.
    servers: Mutex<Option<LocalCluster>>,
}

struct Connection {
    url: String,
    settings: ClientBuilder,
    client: OnceLock<AsyncClient>,
    /// Held to connect and to close.
    turn: PerProcess<futures_util::lock::Mutex<()>>,
    is_closed: AtomicBool,
    is_on_shared_memory: AtomicBool,
}

/// Fills `cell` unless it is full. A child never inherits it half filled, which would hang there.
pub fn fill<T>(cell: &OnceLock<T>, value: T) -> &T {
    let mut value = Some(value);
    let _no_forks = fork::postpone();
    cell.get_or_init(|| value.take().expect("the closure runs once"))
}

impl Link {
    pub fn new(url: String, settings: ClientBuilder, servers: Option<LocalCluster>) -> Arc<Self> {
        let (client, turn, is_closed, is_on_shared_memory) = Default::default();
        let connection = Connection { url, settings, client, turn, is_closed, is_on_shared_memory };
        let link = Arc::new(Self { connection: Arc::new(connection), servers: servers.into() });
        exit::enrol(&link);
        link
    }

    pub fn url(&self) -> &str {
        &self.connection.url
    }

    pub fn is_closed(&self) -> bool {
        self.connection.is_closed.load(SeqCst)
    }

    /// Whether it was, when it connected. A wrong answer costs only time.
    pub fn is_on_shared_memory(&self) -> bool {
        self.connection.is_on_shared_memory.load(Relaxed)
    }

    /// The client, if it has connected.
    pub fn connected(&self) -> Option<&AsyncClient> {
        self.connection.client.get()
    }

    pub async fn client(&self) -> Result<&AsyncClient, Failure> {
        match self.connected() {
            Some(client) if !self.is_closed() => Ok(client),
            _ => Box::pin(self.connect()).await,
        }
    }

    async fn connect(&self) -> Result<&AsyncClient, Failure> {
        let connection = &*self.connection;
        let _turn = connection.turn.get_or_init(Default::default).lock().await;
        if self.is_closed() {
            return Err(Failure::invalid("the client has been closed"));
        } else if let Some(client) = self.connected() {
            return Ok(client);
        }
        let client = connection.settings.clone().connect_async(&connection.url).await?;
        connection.is_on_shared_memory.store(client.fabrics() == [FabricKind::Shm], Relaxed);
        Ok(fill(&connection.client, client))
    }

    /// Leaves the cluster, and then stops the client's own servers. The caller holds the GIL.
    pub fn close(&self) -> impl Future<Output = ()> + Send + use<> {
        self.connection.is_closed.store(true, SeqCst);
        let (connection, servers) = (self.connection.clone(), self.servers.lock().take());
        async move {
            let _turn = connection.turn.get_or_init(Default::default).lock().await;
            if let Some(client) = connection.client.get() {
                client.close().await;
            }
            drop(servers);
        }
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        exit::close_patiently([self.close()]);
    }
}
