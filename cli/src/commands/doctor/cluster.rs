//! The checks of a cluster: memcached, each server, and whether they fit together.

use farleaf_common::control::{FabricKind, ServerInfo};
use farleaf_common::ids::NodeId;
use farleaf_common::units::format_size;
use farleaf_common::url::{ClusterUrl, Servers};
use farleaf_fabric::drive::block_on;
use farleaf_fabric::net::{NetHost, NetOptions};
use farleaf_fabric::{ConnectError, Host};
use futures_util::future::join_all;

use super::Finding;
use crate::connection::Connection;
use crate::failure::{Failure, Outcome};
use crate::terminal::counted;

/// How many servers are tried at once. Each try pins memory if it is over RDMA.
const SERVERS_AT_ONCE: usize = 16;

pub fn check(connection: &Connection) -> Outcome<Vec<Finding>> {
    let url: ClusterUrl = connection.url.parse().map_err(Failure::input)?;
    let defaults = NetOptions::default();
    let options = NetOptions {
        secret_file: connection.secret_file.clone(),
        timeout: connection.timeout.unwrap_or(defaults.timeout),
        device: connection.device.clone(),
        port: connection.port,
        gid_index: connection.gid_index,
        ..defaults
    };
    let host = match NetHost::new(&url, options) {
        Ok(host) => host,
        Err(error) => return Ok(vec![failed("secret", &error, "check --secret-file")]),
    };
    let addresses = match block_on(host.discover()) {
        Ok(addresses) => addresses,
        Err(error) => return Ok(vec![failed("memcached", &error, "check --url")]),
    };

    let mut findings = Vec::new();
    if let Servers::Memcached { address, cluster } = &url.servers {
        let listed = counted(addresses.len() as u64, "server", "servers");
        let text = format!("{address} lists {listed} of the cluster {cluster}");
        findings.push(if addresses.is_empty() {
            let fix = format!("run `memory-server --memcached {address} --cluster {cluster}`");
            Finding::problem("memcached", text, fix)
        } else {
            Finding::ok("memcached", text)
        });
    }
    let mut servers = Vec::new();
    for some in addresses.chunks(SERVERS_AT_ONCE) {
        let visits = block_on(join_all(some.iter().map(|address| visit(&host, address))));
        for (address, visit) in some.iter().zip(visits) {
            findings.push(match &visit {
                Ok((server, fabric)) => check_server(address, server, *fabric),
                Err(error) => failed(
                    "server",
                    error,
                    "check that it runs, and that no firewall is in the way",
                ),
            });
            servers.extend(visit.map(|(server, _)| server));
        }
    }
    let all_answered = servers.len() == addresses.len();
    findings.extend(check_membership(&servers, all_answered));
    Ok(findings)
}

/// Opens a session as any client would, which on RDMA includes the self-test.
async fn visit(host: &NetHost, address: &str) -> Result<(ServerInfo, FabricKind), ConnectError> {
    let session = host.connect(address).await?;
    session.control.close().await;
    Ok((session.server, session.fabric.kind()))
}

/// An error gives its cure after a semicolon, if it knows one.
fn failed(check: &'static str, error: &ConnectError, otherwise: &str) -> Finding {
    let error = error.to_string();
    let (text, fix) = error.split_once("; ").unwrap_or((&error, otherwise));
    Finding::problem(check, text, fix)
}

fn check_server(address: &str, server: &ServerInfo, fabric: FabricKind) -> Finding {
    let text = format!(
        "{} at {address} works over {fabric}: {} of {} free, on {}, locks {}",
        server.node,
        format_size(server.free_bytes),
        format_size(server.pool_bytes),
        server.pages,
        if server.locks_on_chip { "on chip" } else { "in host memory" },
    );
    if server.free_bytes < server.pool_bytes / 10 {
        return Finding::note("server", text, "it is nearly full: add a server, or delete data");
    }
    Finding::ok("server", text)
}

fn check_membership(servers: &[ServerInfo], all_answered: bool) -> Vec<Finding> {
    let mut findings = Vec::new();
    for (index, server) in servers.iter().enumerate() {
        let (first, ServerInfo { node, address, cluster, .. }) = (&servers[0], server);
        let twin = |other: &&ServerInfo| other.node == *node && other.pool != server.pool;
        if *cluster != first.cluster {
            let text = format!(
                "{address} is in the cluster {cluster}, and {} in {}",
                first.address, first.cluster
            );
            findings.push(Finding::problem("cluster", text, "give all servers the same --cluster"));
        } else if let Some(twin) = servers[..index].iter().find(twin) {
            let text = format!("{} and {address} are both {node}", twin.address);
            findings.push(Finding::problem("cluster", text, "give each server an --id of its own"));
        }
    }
    if all_answered && !servers.is_empty() && servers.iter().all(|server| server.node != NodeId(0))
    {
        findings.push(Finding::problem(
            "cluster",
            "none of these is node 0, which holds the catalog",
            "start a server with --id 0, or add its address to the URL",
        ));
    }
    findings
}
