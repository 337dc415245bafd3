//! Which memory servers a run uses: ones that are there already, or one in each process.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, ToSocketAddrs, UdpSocket};

use farleaf::block_on;
use farleaf_common::units::format_size;
use farleaf_common::url::{self, ClusterUrl};
use farleaf_fabric::net::{NetHost, NetOptions};
use farleaf_fabric::{ConnectError, Host};
use memory_server::{LocalCluster, Server};

use crate::args::Args;
use crate::failure::Failure;
use crate::node::Node;

pub(crate) struct Servers {
    pub url: ClusterUrl,
    /// This process's own, which stops when this is dropped.
    lent: Option<Lent>,
}

enum Lent {
    Single(Box<Server>),
    Replicated(LocalCluster),
}

impl Lent {
    fn primary(&self) -> &Server {
        match self {
            Self::Single(server) => server,
            Self::Replicated(cluster) => &cluster.servers()[0],
        }
    }
}

impl Servers {
    pub fn find_or_lend(node: &mut Node<'_>) -> Result<Self, Failure> {
        let args = &node.plan.args;
        let ordering = args.url.as_ref().and_then(|url| url.ordering);
        let url = |servers| ClusterUrl { servers, fabric: args.fabric(), ordering };
        let listed = node.memcached.map(|address| {
            url(url::Servers::Memcached { address: address.into(), cluster: args.cluster.clone() })
        });
        // Node 0 decides, so that all use the same servers.
        let existing = match (&args.url, &listed) {
            (Some(given), _) => Some(url(given.servers.clone())),
            (None, Some(listed))
                if node.id() == 0 && args.copies.is_none() && any_answers(args, listed)? =>
            {
                Some(listed.clone())
            }
            _ => None,
        };
        if node.meeting.broadcast(existing.is_some().into())? == true {
            let url =
                existing.or(listed).ok_or_else(|| Failure::cluster("node 0 was given a --url"))?;
            node.announce(format_args!("using the memory servers at {url}"));
            return Ok(Self { url, lent: None });
        }

        let lent = lend(node)?;
        let server = lent.primary();
        let size = format_size(node.plan.pool_bytes());
        node.announce(format_args!("each process lends up to {size}, on {}", server.pages()));
        let addresses = node.meeting.exchange(server.address().into())?;
        let address = |said: &serde_json::Value| {
            url::parse_address(said.as_str().unwrap_or_default(), url::DEFAULT_PORT)
        };
        let addresses = addresses.iter().map(address).collect::<Result<_, _>>();
        let servers = url::Servers::Direct(addresses.map_err(Failure::Cluster)?);
        Ok(Self { url: url(servers), lent: Some(lent) })
    }

    pub fn are_lent(&self) -> bool {
        self.lent.is_some()
    }
}

pub(crate) fn host(args: &Args, url: &ClusterUrl) -> Result<NetHost, Failure> {
    let options = NetOptions {
        secret_file: args.secret_file.clone(),
        device: args.device.clone(),
        port: args.port,
        gid_index: args.gid_index,
        connections: args.connections,
        ..NetOptions::default()
    };
    NetHost::new(url, options).map_err(Failure::cluster)
}

/// Whether memcached lists a server that is still there.
fn any_answers(args: &Args, url: &ClusterUrl) -> Result<bool, Failure> {
    let host = host(args, url)?;
    for address in block_on(host.discover()).unwrap_or_default() {
        match block_on(host.describe(&address)) {
            Ok(_) => return Ok(true),
            Err(ConnectError::Unreachable(_)) => {}
            Err(refused) => return Err(Failure::cluster(refused)),
        }
    }
    Ok(false)
}

fn lend(node: &Node<'_>) -> Result<Lent, Failure> {
    let args = &node.plan.args;
    let ip = match (args.listen, node.memcached) {
        (Some(ip), _) => ip,
        (None, None) => Ipv4Addr::LOCALHOST.into(),
        (None, Some(memcached)) => facing(memcached).ok_or_else(|| {
            Failure::Usage(
                "cannot tell which address other hosts reach this one by; pass --listen".into(),
            )
        })?,
    };
    let mut builder = Server::builder()
        .id(node.id() as u16)
        .cluster(&args.cluster)
        .listen(SocketAddr::new(ip, 0).to_string())
        .size(node.plan.pool_bytes())
        .max_sessions(2 * args.nodes as u32 + 8)
        .fabrics(args.fabric())
        .insecure(args.insecure);
    pass_on!(
        builder,
        secret_file(&args.secret_file),
        device(&args.device),
        port(args.port),
        gid_index(args.gid_index),
        traffic_class(args.traffic_class),
        service_level(args.service_level),
        pkey(args.pkey)
    );
    let lent = match args.copies.filter(|&copies| copies > 1) {
        None => builder.start().map(|server| Lent::Single(server.into())),
        Some(copies) => LocalCluster::replicated_with(1, copies, builder).map(Lent::Replicated),
    };
    lent.map_err(|error| match error {
        memory_server::Error::Settings(why) => Failure::Usage(why),
        other => Failure::cluster(other),
    })
}

/// This host's address on the route to `peer`. Connecting a UDP socket sends nothing.
fn facing(peer: &str) -> Option<IpAddr> {
    peer.to_socket_addrs().ok()?.find_map(|peer| {
        let any: IpAddr = if peer.is_ipv4() {
            Ipv4Addr::UNSPECIFIED.into()
        } else {
            Ipv6Addr::UNSPECIFIED.into()
        };
        let socket = UdpSocket::bind((any, 0)).ok()?;
        socket.connect(peer).and_then(|()| socket.local_addr()).ok().map(|own| own.ip())
    })
}
