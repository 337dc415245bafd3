//! What a NIC says of itself, as plain data.

use std::fmt;
use std::net::{IpAddr, Ipv6Addr};

/// One RDMA device.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Device {
    /// Its name, such as `mlx5_0`.
    pub name: String,
    /// Whether it is InfiniBand or RoCE, and has atomics. iWARP and EFA devices are not.
    pub capable: bool,
    /// Whether it is the kernel's software device, `rxe`.
    pub is_soft_roce: bool,
    /// The most work requests that a send queue can hold.
    pub max_send_depth: u32,
    /// How many READs and atomics one queue pair can have outstanding.
    pub max_reads_sent: u32,
    /// How many READs and atomics one queue pair can serve at once.
    pub max_reads_served: u32,
    /// The on-chip memory that it reports. It may grant less.
    pub on_chip_bytes: u64,
    /// Its ports, whatever their state.
    pub ports: Vec<Port>,
}

/// One port of a [`Device`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Port {
    /// Its number, from 1.
    pub number: u8,
    /// Whether it carries traffic.
    pub state: PortState,
    /// Its address on InfiniBand.
    pub lid: u16,
    /// Whether packets need a global route header even on InfiniBand, as on a virtual function.
    pub needs_grh: bool,
    /// The largest payload of one packet, as the port is set up now.
    pub mtu_bytes: u16,
    /// The largest that it could be.
    pub max_mtu_bytes: u16,
    /// The link's speed.
    pub megabits_per_second: u32,
    /// The entries of its GID table that are in use.
    pub gids: Vec<Gid>,
    /// The indexes of those whose addresses are not this network namespace's.
    pub foreign_gids: Vec<u8>,
    /// The addresses of its IPoIB interfaces.
    pub ipoib: Vec<IpAddr>,
}

/// How far a [`Port`] has come up.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PortState {
    /// It has no link.
    Down,
    /// It has a link, and no subnet manager has set it up.
    Unmanaged,
    /// It carries traffic.
    Active,
}

/// One address of a [`Port`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Gid {
    /// Its place in the port's table.
    pub index: u8,
    /// The protocol that it speaks.
    pub protocol: Protocol,
    /// The GID itself. On RoCE it is an IP address, mapped if that is IPv4.
    pub address: Ipv6Addr,
}

/// What goes on the wire. Both ends must use the same.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Protocol {
    /// Native InfiniBand.
    InfiniBand,
    /// Ethernet frames, which cross no router.
    RoceV1,
    /// UDP.
    RoceV2,
}

impl Gid {
    /// Whether this is the RoCE address `ip`.
    pub fn is(&self, ip: IpAddr) -> bool {
        self.protocol != Protocol::InfiniBand && self.address.to_canonical() == ip.to_canonical()
    }

    /// Whether this is a RoCE address that the interface gave itself, having been given none.
    pub fn is_link_local(&self) -> bool {
        self.protocol != Protocol::InfiniBand
            && match self.address.to_canonical() {
                IpAddr::V4(address) => address.is_link_local(),
                IpAddr::V6(address) => address.is_unicast_link_local(),
            }
    }
}

impl fmt::Display for Gid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} ({}, {})", self.index, self.protocol, self.address.to_canonical())
    }
}

impl fmt::Display for Protocol {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::InfiniBand => "InfiniBand",
            Self::RoceV1 => "RoCE v1",
            Self::RoceV2 => "RoCE v2",
        })
    }
}

/// A port with one of its GIDs: where a queue pair begins or ends.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Endpoint {
    /// The port's number.
    pub port: u8,
    /// The GID.
    pub gid: Gid,
    /// As in [`Port`].
    pub lid: u16,
    /// As in [`Port`].
    pub needs_grh: bool,
    /// As in [`Port`].
    pub mtu_bytes: u16,
}

impl fmt::Display for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.gid.protocol {
            Protocol::InfiniBand => write!(f, "port {} (InfiniBand, LID {})", self.port, self.lid),
            _ => write!(f, "port {} GID index {}", self.port, self.gid),
        }
    }
}

/// How a server and its clients mark their packets. The default leaves it all to the fabric.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Traffic {
    /// The traffic class. On RoCE v2 it is the IP header's byte for DSCP and ECN.
    pub class: u8,
    /// The service level, up to [`MAX_SERVICE_LEVEL`].
    pub service_level: u8,
    /// The partition key, or zero for the first that a port has.
    pub partition: u16,
}

/// The highest service level.
pub const MAX_SERVICE_LEVEL: u8 = 15;

/// The bit of a partition key that marks a full member. Two limited members cannot talk.
pub const FULL_MEMBER: u16 = 0x8000;

/// Whether an interface with this hardware address is IPoIB on the port that has `gid`. Such an
/// address has 20 bytes, and ends with the port's GUID, as the GID does.
pub(super) fn is_ipoib_on(hardware_address: &str, gid: &Gid) -> bool {
    let bytes = hardware_address.trim().split(':').map(|byte| u8::from_str_radix(byte, 16).ok());
    let bytes = Option::<Vec<u8>>::from_iter(bytes).unwrap_or_default();
    gid.protocol == Protocol::InfiniBand
        && bytes.len() == 20
        && bytes[12..] == gid.address.octets()[8..]
}

/// A link's speed, from the `active_width` and `active_speed` codes of `ibv_port_attr`.
pub(super) fn megabits_per_second(width: u8, speed: u32) -> u32 {
    let lanes = match width {
        2 => 4,
        4 => 8,
        8 => 12,
        16 => 2,
        _ => 1,
    };
    let each = match speed {
        2 => 5_000,
        4 | 8 => 10_000,
        16 => 14_000,
        32 => 25_000,
        64 => 50_000,
        128 => 100_000,
        256 => 200_000,
        _ => 2_500,
    };
    lanes * each
}
