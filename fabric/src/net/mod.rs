//! The real world as a [`Host`]: servers reached over the network, the system's clock and threads.

mod options;

use std::time::Duration;

use farleaf_common::control::ServerInfo;
use farleaf_common::url::ClusterUrl;

use crate::{BoxFuture, ConnectError, Connection, Host};
pub use options::NetOptions;

/// A [`Host`] with a small runtime of its own.
pub struct NetHost(std::convert::Infallible);

impl NetHost {
    /// Reads the secret and starts the runtime. It connects to nothing.
    pub fn new(url: &ClusterUrl, _options: NetOptions) -> Result<Self, ConnectError> {
        Err(ConnectError::Refused(format!("{url}: this build has no network transport")))
    }
}

impl Host for NetHost {
    fn discover(&self) -> BoxFuture<Result<Vec<String>, ConnectError>> {
        match self.0 {}
    }
    fn describe(&self, _: &str) -> BoxFuture<Result<ServerInfo, ConnectError>> {
        match self.0 {}
    }
    fn connect(&self, _: &str) -> BoxFuture<Result<Connection, ConnectError>> {
        match self.0 {}
    }
    fn now(&self) -> Duration {
        match self.0 {}
    }
    fn sleep(&self, _: Duration) -> BoxFuture<()> {
        match self.0 {}
    }
    fn spawn(&self, _: BoxFuture<()>) {
        match self.0 {}
    }
    fn random(&self) -> u64 {
        match self.0 {}
    }
}
