//! Memcached as a notice board on which servers say where they are.
//!
//! `<cluster>/node/<id>` holds a server's `host:port`, and `<cluster>/nodes` the ids worth looking
//! up. Both expire, and servers keep putting them back. Nothing read here is trusted: a client
//! learns who a server is from the server.

use std::collections::{BTreeSet, HashMap};
use std::net::{SocketAddr, TcpStream, ToSocketAddrs};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Duration;

use memcache::exp::{MetaCommand, MetaConnection, MetaOp};
use memcache::{Client, CommandError, MemcacheError};

use crate::ids::NodeId;
use crate::url::{DEFAULT_PORT, parse_address};

/// How often a server publishes itself again.
pub const REPUBLISH_INTERVAL: Duration = Duration::from_secs(1);
/// How long an entry outlives its server.
pub const ENTRY_LIFETIME_SECS: u32 = 10;
/// How long memcached may take over each step.
pub const STEP_TIMEOUT: Duration = Duration::from_secs(1);
/// The most servers that one cluster may list.
pub const MAX_LISTED_NODES: usize = 4096;
/// How often to try an update that other servers keep getting ahead of.
const MAX_ATTEMPTS: usize = 32;

/// A value with its flags and its version.
type Versioned = (Vec<u8>, u32, Option<u64>);

/// Memcached could not be used. The text names it and the cause.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error(
    "cannot use memcached at {address}: {why}; check that it is running there, and not with `-B ascii`"
)]
pub struct BoardError {
    address: String,
    why: String,
}

/// One cluster's part of one memcached. Its calls block, each step for at most [`STEP_TIMEOUT`].
pub struct Board {
    address: String,
    cluster: String,
    client: Option<Client>,
}

impl Board {
    /// The board of `cluster` at `address`, both as [`url`](crate::url) checks them. It connects
    /// on first use, and again after any failure.
    pub fn new(address: &str, cluster: &str) -> Self {
        Self { address: address.into(), cluster: cluster.into(), client: None }
    }

    /// The servers that are listed now, in order of id.
    pub fn list(&mut self) -> Result<Vec<(NodeId, String)>, BoardError> {
        let cluster = self.cluster.clone();
        self.call(|client| {
            list(&cluster, |keys| client.gets(&Vec::from_iter(keys.iter().map(String::as_str))))
        })
    }

    /// As [`list`](Self::list), for a forked child. It needs memcached 1.6 or later.
    ///
    /// The usual client keeps threads asleep in a table of the whole process, which a child
    /// inherits with entries that point into stacks that it will reuse.
    pub fn list_without_threads(&self) -> Result<Vec<(NodeId, String)>, BoardError> {
        let attempt = || {
            let mut connection = MetaConnection::from_stream(reach(&self.address)?.1);
            connection.set_io_timeout(Some(STEP_TIMEOUT));
            let get = |key: &String| MetaCommand::new(MetaOp::Get, key.as_str()).flag("v");
            let listed = list(&self.cluster, |keys| {
                let replies = connection.execute_batch(&Vec::from_iter(keys.iter().map(get)))?;
                let found = keys.iter().cloned().zip(replies);
                Ok(found.filter_map(|(key, reply)| Some((key, reply.into_value()?))).collect())
            });
            listed.map_err(|error: memcache::exp::Error| error.to_string().escape_debug().collect())
        };
        attempt().map_err(|why| BoardError { address: self.address.clone(), why })
    }

    /// Lists `address` as `node`, unless another address than `replacing` is listed so. Then it
    /// changes nothing, and returns that address.
    pub fn publish(
        &mut self,
        node: NodeId,
        address: &str,
        replacing: Option<&str>,
    ) -> Result<Option<String>, BoardError> {
        let (entry, index) = (entry_key(&self.cluster, node), index_key(&self.cluster));
        self.call(|client| {
            let mut rival = None;
            update(client, &entry, |old| {
                rival = decode_entry(old).filter(|old| old != address && Some(&**old) != replacing);
                rival.is_none().then(|| address.to_owned())
            })?;
            update(client, &index, |old| {
                let mut nodes = decode_index(old);
                nodes.insert(node);
                Some(Vec::from_iter(nodes.iter().map(|node| node.0.to_string())).join(" "))
            })?;
            Ok(rival)
        })
    }

    /// Takes `address` off the board, if it is listed as `node`.
    pub fn withdraw(&mut self, node: NodeId, address: &str) -> Result<(), BoardError> {
        let key = entry_key(&self.cluster, node);
        self.call(|client| {
            if client.get::<Vec<u8>>(&key)?.is_some_and(|listed| listed == address.as_bytes()) {
                client.delete(&key)?;
            }
            Ok(())
        })
    }

    /// Runs `work` on a connection, which is given up if anything fails.
    pub fn call<T>(
        &mut self,
        work: impl FnOnce(&Client) -> Result<T, MemcacheError>,
    ) -> Result<T, BoardError> {
        let client = self.client.take();
        // The memcache crate can panic on a reply whose lengths do not add up.
        let outcome = catch_unwind(AssertUnwindSafe(|| {
            let client = client.map_or_else(|| connect(&self.address), Ok)?;
            Ok((work(&client).map_err(describe)?, client))
        }));
        let (value, client) = outcome
            .unwrap_or_else(|_| Err("its reply makes no sense".into()))
            .map_err(|why| BoardError { address: self.address.clone(), why })?;
        self.client = Some(client);
        Ok(value)
    }
}

/// Reads a cluster's list through `get`, which gives the values of those keys that have one.
fn list<E>(
    cluster: &str,
    mut get: impl FnMut(&[String]) -> Result<HashMap<String, Vec<u8>>, E>,
) -> Result<Vec<(NodeId, String)>, E> {
    let index = get(&[index_key(cluster)])?.remove(&index_key(cluster));
    let nodes = Vec::from_iter(decode_index(&index.unwrap_or_default()));
    let mut servers = Vec::new();
    for nodes in nodes.chunks(128) {
        let keys = Vec::from_iter(nodes.iter().map(|&node| entry_key(cluster, node)));
        let found = get(&keys)?;
        let address = |key| decode_entry(found.get(key)?);
        let listed = nodes.iter().zip(&keys);
        servers.extend(listed.filter_map(|(&node, key)| Some((node, address(key)?))));
    }
    Ok(servers)
}

fn reach(address: &str) -> Result<(SocketAddr, TcpStream), String> {
    let mut why = String::from("its name has no address");
    for socket in address.to_socket_addrs().map_err(|error| error.to_string())? {
        match TcpStream::connect_timeout(&socket, STEP_TIMEOUT) {
            Err(error) => why = error.to_string(),
            Ok(stream) => return Ok((socket, stream)),
        }
    }
    Err(why)
}

fn connect(address: &str) -> Result<Client, String> {
    // The crate's pool would retry a refused connection until its timeout, and hide the cause.
    let (socket, seconds) = (reach(address)?.0, STEP_TIMEOUT.as_secs_f64());
    let url = format!("memcache://{socket}?timeout={seconds}&connect_timeout={seconds}");
    Client::with_pool_size(url, 1).map_err(describe)
}

fn describe(error: MemcacheError) -> String {
    match error {
        MemcacheError::PoolError(_) => format!("it gave no proper answer within {STEP_TIMEOUT:?}"),
        other => other.to_string().escape_debug().to_string(),
    }
}

/// Stores what `change` makes of a key's value, unless someone else changes the key meanwhile.
fn update(
    client: &Client,
    key: &str,
    mut change: impl FnMut(&[u8]) -> Option<String>,
) -> Result<(), MemcacheError> {
    for _ in 0..MAX_ATTEMPTS {
        let old: Option<Versioned> = client.get(key)?;
        let Some(new) = change(old.as_ref().map_or(&[], |old| &old.0)) else { return Ok(()) };
        let stored = match old {
            Some((.., version)) => {
                client.cas(key, new, ENTRY_LIFETIME_SECS, version.unwrap_or(0))?
            }
            None => match client.add(key, new, ENTRY_LIFETIME_SECS) {
                Err(MemcacheError::CommandError(CommandError::KeyExists)) => false,
                added => added.map(|()| true)?,
            },
        };
        if stored {
            return Ok(());
        }
    }
    Err(CommandError::KeyExists.into())
}

fn entry_key(cluster: &str, node: NodeId) -> String {
    format!("{cluster}/node/{}", node.0)
}

fn index_key(cluster: &str) -> String {
    format!("{cluster}/nodes")
}

/// The `host:port` in a server's entry, which may hold any bytes.
pub fn decode_entry(value: &[u8]) -> Option<String> {
    let text = str::from_utf8(value).ok()?;
    parse_address(text, DEFAULT_PORT).ok().filter(|address| address == text)
}

/// The ids in a cluster's index, which may hold any bytes.
pub fn decode_index(value: &[u8]) -> BTreeSet<NodeId> {
    let ids =
        value.split(|&byte| byte == b' ').filter_map(|id| str::from_utf8(id).ok()?.parse().ok());
    ids.take(MAX_LISTED_NODES).map(NodeId).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rubbish_on_the_board_is_passed_over() {
        assert_eq!(decode_entry(b"[::1]:5").as_deref(), Some("[::1]:5"));
        for rubbish in [&b""[..], b"17", b"host", b"a:b", b"\xff:1", b"\x1b[2J:1", b"a:1 b:2"] {
            assert_eq!(decode_entry(rubbish), None);
        }
        let nodes = decode_index(b"3 x 0  70000 \xff 3");
        assert_eq!(Vec::from_iter(nodes), [NodeId(0), NodeId(3)]);
    }
}
