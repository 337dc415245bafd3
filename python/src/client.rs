//! A client's calls.

use std::sync::Arc;

use farleaf::{ClientBuilder, FabricKind, TreeOptions};
use memory_server::{LocalCluster, Server};
use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::PyDict;

use crate::arguments::{Object, bytes, duration, integer, text};
use crate::call::{Call, Pace};
use crate::failure::Failure;
use crate::link::Link;
use crate::load::Loader;
use crate::transaction::Run;
use crate::tree::Tree;

#[pyclass(frozen, module = "farleaf._native")]
pub struct Client(Arc<Link>);

/// A call that gives what `$body` makes of the connected client, and of its link.
macro_rules! call {
    ($this:expr, |$client:pat_param, $link:pat_param| $body:expr) => {{
        let link = $this.0.clone();
        Call::new(&$this.0, Pace::Long, async move {
            let ($client, $link) = (link.client().await?, &link);
            Ok($body)
        })
    }};
}

fn builder(settings: &Bound<'_, PyDict>) -> PyResult<ClientBuilder> {
    let mut builder = farleaf::Client::builder();
    for (name, value) in settings {
        let name = &*text(&name, "name of a setting")?;
        builder = match name {
            "timeout" | "cache_bytes" | "secret" | "secret_file" | "connections" | "device"
            | "port" | "gid_index"
                if value.is_none() =>
            {
                builder
            }
            "timeout" => builder.timeout(duration(&value, name)?),
            "cache_bytes" => builder.cache_bytes(integer(&value, name)?),
            "secret" => builder.secret(bytes(&value, name, farleaf::MAX_VALUE_BYTES)?),
            "secret_file" => builder.secret_file(value.extract::<std::path::PathBuf>()?),
            "connections" => builder.connections(integer(&value, "number of connections")?),
            "device" => builder.device(text(&value, name)?),
            "port" => builder.port(integer(&value, name)?),
            "gid_index" => builder.gid_index(integer(&value, name)?),
            _ => return Err(PyTypeError::new_err(format!("there is no setting called {name:?}"))),
        };
    }
    Ok(builder)
}

fn tree_name(name: &Object<'_>) -> PyResult<String> {
    text(name, "name of a tree")
}

#[pymethods]
impl Client {
    /// A client that connects when it is first used.
    #[new]
    fn new(url: &Object<'_>, settings: &Bound<'_, PyDict>) -> PyResult<Self> {
        Ok(Self(Link::new(text(url, "URL")?, builder(settings)?, None)))
    }

    /// The same, of servers that it starts in this process.
    #[staticmethod]
    fn local(
        py: Python<'_>,
        servers: &Object<'_>,
        size: &Object<'_>,
        fabric: &Object<'_>,
        settings: &Bound<'_, PyDict>,
    ) -> PyResult<Self> {
        let (count, settings) = (integer(servers, "number of servers")?, builder(settings)?);
        let fabrics = match &*text(fabric, "fabric")? {
            "shm" => vec![FabricKind::Shm, FabricKind::Tcp],
            "tcp" => vec![FabricKind::Tcp],
            other => {
                Err(Failure::invalid(format!("the fabric must be shm or tcp, not {other:?}")))?
            }
        };
        let each = Server::builder().size(integer(size, "size")?).fabrics(fabrics);
        let cluster = py.detach(|| LocalCluster::start_with(count, each));
        let cluster = cluster.map_err(|error| match error {
            memory_server::Error::Settings(why) => Failure::invalid(why),
            other => Failure::other(other.to_string()),
        })?;
        Ok(Self(Link::new(cluster.url().to_owned(), settings, Some(cluster))))
    }

    fn url(&self) -> &str {
        self.0.url()
    }

    fn is_closed(&self) -> bool {
        self.0.is_closed()
    }

    fn connect(&self) -> Call {
        call!(self, |_, _| ())
    }

    fn close(&self) -> Call {
        let close = self.0.close();
        Call::new(&self.0, Pace::Long, async move {
            close.await;
            Ok(())
        })
    }

    /// A tree that is looked up when it is first used.
    fn tree(&self, name: String) -> Tree {
        Tree::named(&self.0, name)
    }

    fn open_tree(&self, name: &Object<'_>) -> PyResult<Call> {
        let name = tree_name(name)?;
        Ok(call!(self, |client, link| Tree::new(link, client.open_tree(&name).await?)))
    }

    fn find_tree(&self, name: &Object<'_>) -> PyResult<Call> {
        let name = tree_name(name)?;
        Ok(call!(self, |client, link| client.find_tree(&name).await?.map(|it| Tree::new(link, it))))
    }

    fn list_trees(&self) -> Call {
        call!(self, |client, _| client.list_trees().await?)
    }

    fn drop_tree(&self, name: &Object<'_>) -> PyResult<Call> {
        let name = tree_name(name)?;
        Ok(call!(self, |client, _| client.drop_tree(&name).await?))
    }

    fn bulk_loader(&self, name: &Object<'_>, replace: bool) -> PyResult<Call> {
        let name = tree_name(name)?;
        Ok(call!(self, |client, link| {
            // Finishing would find this out too, but only after the whole load.
            if !replace && client.find_tree(&name).await?.is_some() {
                let why = format!("the tree {name:?} already exists");
                return Err(Failure::Own("TreeExistsError", why));
            }
            Loader::new(link, client.bulk_loader(&name, TreeOptions::new()).await?, replace)
        }))
    }

    /// Gives a transaction's first run.
    fn transact(&self) -> Call {
        Run::first(&self.0)
    }

    fn fabrics(&self) -> Vec<String> {
        let fabrics = self.0.connected().map(|client| client.fabrics()).unwrap_or_default();
        fabrics.iter().map(ToString::to_string).collect()
    }

    fn counters(&self) -> Vec<(&'static str, u64)> {
        let counters = self.0.connected().map(|client| client.counters()).unwrap_or_default();
        macro_rules! named {
            ($($name:ident)*) => { vec![$((stringify!($name), counters.$name)),*] };
        }
        named! {
            round_trips verbs bytes_read bytes_written cache_hits cache_misses cache_bytes splits
            merges lock_retries locks_recovered hand_overs combined_writes absorbed_puts
            shared_reads sessions_lost
        }
    }
}
