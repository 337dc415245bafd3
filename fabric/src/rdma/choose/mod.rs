//! Every choice that setting up RDMA involves, as pure functions of what the devices report.
//!
//! This file chooses devices, routes and the order of verbs, and `sizes` how much to ask of them.

mod sizes;
#[cfg(test)]
mod tests;

use std::cmp::Reverse;
use std::fmt::Display;
use std::net::IpAddr;

pub use sizes::{MAX_QUEUE_PAIRS, most_on_chip, queue_pair_count, read_depth, with_most_inline};

use super::device::{Device, Endpoint, FULL_MEMBER, Gid, Port, PortState, Protocol};
use super::problem::{Problem, ProblemKind};
use crate::VerbOrder;

/// The most endpoints that a server tells its clients of.
pub const MAX_ENDPOINTS: usize = 32;

/// What the user asked for. Whatever is left out is chosen.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Selection {
    /// The device's name.
    pub device: Option<String>,
    /// The port's number.
    pub port: Option<u8>,
    /// The index in the port's GID table.
    pub gid_index: Option<u32>,
}

/// A device, and its endpoints that may be used, best first.
#[derive(Debug, PartialEq, Eq)]
pub struct Candidate<'a> {
    /// The device.
    pub device: &'a Device,
    /// Never empty.
    pub endpoints: Vec<Endpoint>,
}

/// The two ends of a queue pair.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Route {
    /// This side.
    pub local: Endpoint,
    /// The other side.
    pub remote: Endpoint,
}

impl Route {
    /// The path MTU.
    pub fn mtu_bytes(&self) -> u16 {
        self.local.mtu_bytes.min(self.remote.mtu_bytes)
    }

    /// Whether packets are addressed by GID, and not by LID alone.
    pub fn is_global(&self) -> bool {
        self.local.gid.protocol != Protocol::InfiniBand
            || self.local.needs_grh
            || self.remote.needs_grh
    }

    /// Explains that this route from `device` does not work.
    pub fn fails(&self, device: &str, why: &dyn Display) -> Problem {
        Problem::passing(
            format!("{device} {} does not reach {}: {why}", self.local, self.remote),
            "check the network between them (RoCE v2 needs UDP port 4791), \
             or choose another path with --device, --port and --gid-index",
        )
    }

    /// Whether the two ends speak alike.
    pub fn is_possible(&self) -> bool {
        let (local, remote) = (self.local.gid, self.remote.gid);
        local.protocol == remote.protocol
            && match local.protocol {
                Protocol::InfiniBand => self.is_within_subnet(),
                _ => family(&local) == family(&remote),
            }
    }

    /// How many leading bits the two addresses share. The low half of an InfiniBand GID is only a
    /// serial number.
    fn closeness(&self) -> u32 {
        let differing = self.local.gid.address.to_bits() ^ self.remote.gid.address.to_bits();
        let network_bits = if self.local.gid.protocol == Protocol::InfiniBand { 64 } else { 128 };
        differing.leading_zeros().min(network_bits)
    }

    /// Whether both ends are in one IPv4 /24, IPv6 /64 or InfiniBand subnet.
    fn is_within_subnet(&self) -> bool {
        self.closeness() >= if family(&self.local.gid) == Family::V4 { 120 } else { 64 }
    }
}

/// The addresses of a control connection. They are known to reach each other.
#[derive(Clone, Copy, Debug)]
pub struct ControlPath {
    /// The client's.
    pub local: IpAddr,
    /// The server's.
    pub remote: IpAddr,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Family {
    LinkLocal,
    V6,
    V4,
}

fn family(gid: &Gid) -> Family {
    match gid.address.to_canonical() {
        _ if gid.is_link_local() => Family::LinkLocal,
        IpAddr::V6(_) => Family::V6,
        IpAddr::V4(_) => Family::V4,
    }
}

/// Greater is better: an address that somebody set up, and then anything but RoCE v1.
fn merit(gid: &Gid) -> (bool, bool) {
    (!gid.is_link_local(), gid.protocol != Protocol::RoceV1)
}

/// The device that a server lends its pool through: the one that has the address it listens on,
/// or else the fastest. It uses only one, because CAS is atomic only within a device.
pub fn for_server<'a>(
    devices: &'a [Device],
    selection: &Selection,
    listen: IpAddr,
) -> Result<Candidate<'a>, Problem> {
    let mut all = candidates(devices, selection)?;
    for Candidate { device, endpoints } in &mut all {
        endpoints.sort_by_key(|end| Reverse((merit(&end.gid), has(device, end, listen))));
        endpoints.truncate(MAX_ENDPOINTS);
    }
    all.sort_by_key(|Candidate { device, endpoints }| {
        let best = &endpoints[0];
        let power = (speed(device, best), device.on_chip_bytes);
        Reverse((is_own(device, best), has(device, best, listen), merit(&best.gid), power))
    });
    Ok(all.swap_remove(0))
}

/// The device by which a client reaches a server with the endpoints `remote`, and the routes to
/// spread its queue pairs over, best first. No two routes share a port.
pub fn for_client<'a>(
    devices: &'a [Device],
    selection: &Selection,
    remote: &[Endpoint],
    control: ControlPath,
) -> Result<(&'a Device, Vec<Route>), Problem> {
    let all = candidates(devices, selection)?;
    let mut routes = Vec::new();
    for Candidate { device, endpoints } in &all {
        for &local in endpoints {
            routes.extend(remote.iter().map(|&remote| (*device, Route { local, remote })));
        }
    }
    routes.retain(|(_, route)| route.is_possible());
    routes.sort_by_key(|(device, route)| {
        let Route { local, remote } = route;
        // An advert does not give a server's IPoIB addresses.
        let proven = has(device, local, control.local)
            && (remote.gid.is(control.remote) || remote.gid.protocol == Protocol::InfiniBand);
        let near = (route.is_within_subnet(), family(&local.gid), speed(device, local));
        Reverse((
            is_own(device, local),
            merit(&local.gid),
            proven,
            near,
            route.closeness(),
            local.port == remote.port,
        ))
    });
    let Some(&(device, best)) = routes.first() else {
        let here = all.iter().map(|one| format!("{} {}", one.device.name, one.endpoints[0]));
        return Err(Problem::setup(
            format!("the server is on {}, and this host on {}", list(remote), list(here)),
            "put both on one network, or choose with --device and --gid-index on either side",
        ));
    };
    let mut chosen = vec![best];
    for (_, route) in routes.iter().filter(|(other, _)| other.name == device.name) {
        let apart = |other: &Route| {
            other.local.port != route.local.port && other.remote.port != route.remote.port
        };
        let alike = merit(&route.local.gid) == merit(&best.local.gid);
        if alike && route.is_within_subnet() && chosen.iter().all(apart) {
            chosen.push(*route);
        }
    }
    Ok((device, chosen))
}

/// Never empty.
fn candidates<'a>(
    devices: &'a [Device],
    selection: &Selection,
) -> Result<Vec<Candidate<'a>>, Problem> {
    let named = |device: &&Device| selection.device.as_ref().is_none_or(|n| *n == device.name);
    let tried = devices.iter().filter(named).map(|device| {
        endpoints(device, selection).map(|endpoints| Candidate { device, endpoints })
    });
    any_that_work(tried, || {
        Problem::setup(
            format!("there is no RDMA device {:?}", selection.device.as_deref().unwrap_or("")),
            format!(
                "leave out --device, or give one of: {}",
                list(devices.iter().map(|d| &d.name))
            ),
        )
    })
}

/// The endpoints of `device` that work and that `selection` allows, best first. Never empty.
pub fn endpoints(device: &Device, selection: &Selection) -> Result<Vec<Endpoint>, Problem> {
    let name = &device.name;
    if !device.capable {
        return Err(Problem::setup(
            format!("{name} is not an InfiniBand or RoCE device with atomics"),
            "use another device, or the tcp fabric",
        ));
    }
    let named = |port: &&Port| selection.port.is_none_or(|number| number == port.number);
    let tried = device.ports.iter().filter(named).map(|port| on_port(name, port, selection));
    let mut all = any_that_work(tried, || {
        Problem::setup(
            format!("{name} has no port {}", selection.port.unwrap_or(1)),
            format!(
                "--port is the NIC's port, not a TCP port: leave it out, or give one of: {}",
                list(device.ports.iter().map(|port| port.number))
            ),
        )
    })?
    .concat();
    // A container that was given the device and none of its interfaces has only the host's GIDs.
    if all.iter().any(|end| is_own(device, end)) {
        all.retain(|end| is_own(device, end));
    }
    all.sort_by_key(|end| Reverse((merit(&end.gid), family(&end.gid))));
    Ok(all)
}

fn on_port(device: &str, port: &Port, selection: &Selection) -> Result<Vec<Endpoint>, Problem> {
    let name = format!("{device} port {}", port.number);
    let problem = |cause: &str, cure: &str| Err(Problem::passing(format!("{name} {cause}"), cure));
    match port.state {
        PortState::Down => return problem("is down", "check the cable, and bring the link up"),
        PortState::Unmanaged => {
            return problem("has no subnet manager", "start opensm on one host of the fabric");
        }
        PortState::Active if port.gids.is_empty() => {
            return problem("has no GID", "give its network interface an IP address");
        }
        PortState::Active => {}
    }
    let Port { number, lid, needs_grh, mtu_bytes, .. } = *port;
    let named = |gid: &&Gid| selection.gid_index.is_none_or(|index| index == gid.index.into());
    let endpoint = |&gid| Endpoint { port: number, gid, lid, needs_grh, mtu_bytes };
    let all: Vec<_> = port.gids.iter().filter(named).map(endpoint).collect();
    match selection.gid_index {
        Some(index) if all.is_empty() => Err(Problem::setup(
            format!("{name} has no GID at index {index}"),
            format!("leave out --gid-index, or give one of: {}", list(&port.gids)),
        )),
        _ => Ok(all),
    }
}

/// The successes if there are any, or else every cause with its cure.
fn any_that_work<T>(
    tried: impl Iterator<Item = Result<T, Problem>>,
    nothing_tried: impl FnOnce() -> Problem,
) -> Result<Vec<T>, Problem> {
    let (mut working, mut causes, mut cures) = (Vec::new(), Vec::new(), Vec::new());
    let mut may_pass = false;
    for outcome in tried {
        match outcome {
            Ok(one) => working.push(one),
            Err(Problem { kind, cause, cure }) => {
                may_pass |= kind == ProblemKind::Passing;
                causes.push(cause);
                cures.extend((!cures.contains(&cure)).then_some(cure));
            }
        }
    }
    match (working.is_empty(), causes.is_empty()) {
        (false, _) => Ok(working),
        (true, true) => Err(nothing_tried()),
        (true, false) if may_pass => {
            Err(Problem::passing(causes.join(", and "), cures.join("; or ")))
        }
        (true, false) => Err(Problem::setup(causes.join(", and "), cures.join("; or "))),
    }
}

fn port_of<'a>(device: &'a Device, endpoint: &Endpoint) -> Option<&'a Port> {
    device.ports.iter().find(|port| port.number == endpoint.port)
}

fn speed(device: &Device, endpoint: &Endpoint) -> u32 {
    port_of(device, endpoint).map_or(0, |port| port.megabits_per_second)
}

/// Whether `ip` is the endpoint's RoCE address, or an IPoIB address of its port.
fn has(device: &Device, endpoint: &Endpoint, ip: IpAddr) -> bool {
    let is_ipoib = |port: &Port| port.ipoib.contains(&ip.to_canonical());
    endpoint.gid.is(ip) || port_of(device, endpoint).is_some_and(is_ipoib)
}

/// Whether the endpoint's GID belongs to this network namespace.
fn is_own(device: &Device, endpoint: &Endpoint) -> bool {
    port_of(device, endpoint).is_some_and(|port| !port.foreign_gids.contains(&endpoint.gid.index))
}

/// Where the partition `key` is in the `table` of `port`, with full membership if it has that.
pub fn partition_index(port: &str, table: &[u16], key: u16) -> Result<u16, Problem> {
    let find = |wanted| table.iter().position(|entry| *entry == wanted);
    let found = find(key | FULL_MEMBER).or_else(|| find(key & !FULL_MEMBER));
    found.map(|index| index as u16).ok_or_else(|| {
        let used = table.iter().filter(|entry| *entry & !FULL_MEMBER != 0);
        let used = list(used.map(|entry| format!("{entry:#06x}")));
        Problem::setup(
            format!("{port} is not in the partition {key:#06x}"),
            format!("add it in the subnet manager, or give the server a --pkey from: {used}"),
        )
    })
}

fn list(items: impl IntoIterator<Item = impl Display>) -> String {
    items.into_iter().map(|item| item.to_string()).collect::<Vec<_>>().join(", ")
}

/// How a client on `device` keeps its batches in order, unless it was `asked` for one way.
///
/// The server's NIC is what places verbs. Soft-RoCE alone is known to do that in order: its
/// responder is one task that takes packets only in sequence. No query says it of hardware, where
/// it turns on firmware and on the network. A server does not say what its device is, so a client
/// knows only when the device is its own.
pub fn verb_order(asked: Option<VerbOrder>, device: &Device, routes: &[Route]) -> VerbOrder {
    let own = |gid: Gid| device.ports.iter().any(|port| port.gids.contains(&gid));
    let known = device.is_soft_roce && routes.iter().all(|route| own(route.remote.gid));
    asked.unwrap_or(if known { VerbOrder::Native } else { VerbOrder::Strict })
}
