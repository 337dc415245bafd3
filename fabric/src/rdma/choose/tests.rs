//! The ConnectX-5 and ConnectX-6 have the limits that `ibv_devinfo -v` prints for those cards.

use std::net::Ipv6Addr;

use super::super::device::{is_ipoib_on, megabits_per_second};
use super::*;

const ANY: &str = "0.0.0.0";

fn ip(text: &str) -> IpAddr {
    text.parse().unwrap()
}

/// A port as the kernel fills its table: each address once for RoCE v1 and once for v2.
fn ethernet(number: u8, addresses: &[&str]) -> Port {
    let addresses = ["fe80::8e2a:8eff:fe40:a37c"].iter().chain(addresses).map(|a| match ip(a) {
        IpAddr::V4(address) => address.to_ipv6_mapped(),
        IpAddr::V6(address) => address,
    });
    let both =
        addresses.flat_map(|address| [Protocol::RoceV1, Protocol::RoceV2].map(|p| (p, address)));
    let gids = both.zip(0..).map(|((protocol, address), index)| Gid { index, protocol, address });
    Port {
        number,
        state: PortState::Active,
        lid: 0,
        needs_grh: false,
        mtu_bytes: 1024,
        max_mtu_bytes: 4096,
        megabits_per_second: megabits_per_second(1, 4),
        gids: gids.collect(),
        foreign_gids: Vec::new(),
        ipoib: Vec::new(),
    }
}

fn infiniband(number: u8, lid: u16) -> Port {
    let address = Ipv6Addr::new(0xfe80, 0, 0, 0, 0x88e9, 0xa4ff, 0xff25, lid);
    Port {
        lid,
        mtu_bytes: 4096,
        megabits_per_second: megabits_per_second(2, 64),
        gids: vec![Gid { index: 0, protocol: Protocol::InfiniBand, address }],
        ..ethernet(number, &[])
    }
}

fn card(name: &str, ports: Vec<Port>) -> Device {
    Device {
        name: name.into(),
        capable: true,
        is_soft_roce: false,
        max_send_depth: 32768,
        max_reads_sent: 16,
        max_reads_served: 16,
        on_chip_bytes: 131_072,
        ports,
    }
}

fn connectx5(name: &str, addresses: &[&str]) -> Device {
    card(name, vec![ethernet(1, addresses)])
}

fn connectx6(name: &str, lid: u16, state: PortState) -> Device {
    card(name, vec![Port { state, ..infiniband(1, lid) }])
}

fn served(devices: &[Device], listen: &str) -> (String, Vec<Endpoint>) {
    let chosen = for_server(devices, &Selection::default(), ip(listen)).unwrap();
    (chosen.device.name.clone(), chosen.endpoints)
}

fn dial(devices: &[Device], remote: &[Endpoint]) -> Result<(String, Vec<Route>), Problem> {
    let control = ControlPath { local: ip("198.51.100.2"), remote: ip("198.51.100.1") };
    let (device, routes) = for_client(devices, &Selection::default(), remote, control)?;
    Ok((device.name.clone(), routes))
}

#[test]
fn order_is_strict_unless_the_server_is_known_to_keep_it_or_the_user_says_so() {
    use VerbOrder::{Native, Strict};
    let soft = |address| Device { is_soft_roce: true, ..connectx5("rxe0", &[address]) };
    let order = |asked, client: Device, server: Device| {
        let (client, endpoints) = ([client], served(&[server], ANY).1);
        verb_order(asked, &client[0], &dial(&client, &endpoints).unwrap().1)
    };
    let card = || connectx5("mlx5_0", &["10.0.3.1"]);
    assert_eq!(order(None, soft("10.0.3.1"), soft("10.0.3.1")), Native);
    assert_eq!(order(None, soft("10.0.3.2"), card()), Strict);
    assert_eq!(order(None, soft("10.0.3.2"), soft("10.0.3.1")), Strict);
    assert_eq!(order(None, card(), card()), Strict);
    assert_eq!(order(Some(Native), card(), card()), Native);
    assert_eq!(order(Some(Strict), soft("10.0.3.1"), soft("10.0.3.1")), Strict);
}

#[test]
fn roce_v2_on_ipv4_comes_first() {
    let devices = [connectx5("mlx5_0", &["fe80::5ee4:835c:fc12:336", "2001:db8::1", "10.0.3.1"])];
    assert_eq!(served(&devices, ANY).1[0].to_string(), "port 1 GID index 7 (RoCE v2, 10.0.3.1)");
    assert_eq!(served(&devices, "2001:db8::1").1[0].gid.index, 5);
}

#[test]
fn a_server_takes_the_device_that_it_listens_on_or_else_the_fastest_that_is_up() {
    let devices = [
        connectx6("mlx5_0", 65535, PortState::Down),
        connectx5("mlx5_1", &["10.0.3.1"]),
        connectx6("mlx5_2", 4, PortState::Active),
    ];
    assert_eq!(devices[2].ports[0].megabits_per_second, 200_000);
    assert_eq!(served(&devices, ANY).0, "mlx5_2");
    assert_eq!(served(&devices, "10.0.3.1").0, "mlx5_1");
    assert_eq!(served(&devices, "::ffff:10.0.3.1").0, "mlx5_1");
}

#[test]
fn a_fast_port_with_no_address_loses_to_a_slow_one_that_has_one() {
    let mut devices = [connectx5("mlx5_0", &[]), connectx5("mlx5_1", &["10.0.3.1"])];
    devices[0].ports[0].megabits_per_second = 100_000;
    assert_eq!(served(&devices, ANY).0, "mlx5_1");
}

#[test]
fn infiniband_goes_by_lid_unless_a_port_needs_more() {
    let (_, remote) = served(&[connectx6("mlx5_0", 4, PortState::Active)], ANY);
    let mut devices =
        [connectx5("mlx5_0", &["10.0.3.2"]), connectx6("mlx5_1", 9, PortState::Active)];
    let (name, routes) = dial(&devices, &remote).unwrap();
    assert_eq!((&*name, routes[0].remote.lid, routes[0].is_global()), ("mlx5_1", 4, false));
    devices[1].ports[0].needs_grh = true;
    assert!(dial(&devices, &remote).unwrap().1[0].is_global());
}

#[test]
fn a_client_takes_the_path_of_its_control_connection_or_else_the_servers_subnet() {
    let devices = [connectx5("mlx5_0", &["198.51.100.2"]), connectx5("mlx5_1", &["10.0.3.200"])];
    let (_, remote) = served(&[connectx5("mlx5_0", &["10.0.3.1"])], ANY);
    assert_eq!(dial(&devices, &remote).unwrap().0, "mlx5_1");
    let (_, remote) = served(&[connectx5("mlx5_0", &["10.0.3.201", "198.51.100.1"])], ANY);
    let (name, routes) = dial(&devices, &remote).unwrap();
    assert_eq!((&*name, routes.len()), ("mlx5_0", 1));
    assert!(routes[0].remote.gid.is(ip("198.51.100.1")));
    assert_eq!(routes[0].remote.gid.protocol, Protocol::RoceV2);
}

#[test]
fn a_client_follows_a_server_that_was_told_to_use_roce_v1() {
    let selection = Selection { gid_index: Some(2), ..Selection::default() };
    let remote = endpoints(&connectx5("mlx5_0", &["10.0.3.1"]), &selection).unwrap();
    let (_, routes) = dial(&[connectx5("mlx5_0", &["10.0.3.2"])], &remote).unwrap();
    assert_eq!(routes[0].local.gid.to_string(), "2 (RoCE v1, 10.0.3.2)");
}

#[test]
fn queue_pairs_spread_over_ports_that_share_a_subnet() {
    let dual =
        |first, second| [card("mlx4_0", vec![ethernet(1, &[first]), ethernet(2, &[second])])];
    let ports = |devices: &[Device], remote: &[Endpoint]| {
        let routes = dial(devices, remote).unwrap().1;
        let mut ports: Vec<_> = routes.iter().map(|r| (r.local.port, r.remote.port)).collect();
        ports.sort();
        ports
    };
    let (_, remote) = served(&dual("10.0.1.1", "10.0.2.1"), ANY);
    assert_eq!(ports(&dual("10.0.2.2", "10.0.1.2"), &remote), [(1, 2), (2, 1)]);
    assert_eq!(ports(&dual("10.0.1.2", "172.16.0.2"), &remote), [(1, 1)]);

    let dual = |lid| [card("mlx4_0", vec![infiniband(1, lid), infiniband(2, lid + 1)])];
    assert_eq!(ports(&dual(7), &served(&dual(4), ANY).1), [(1, 1), (2, 2)]);
    assert_eq!(queue_pair_count(None, 3, 2), 4);
}

#[test]
fn both_ends_bound_the_mtu_and_the_read_depth() {
    let mut jumbo = [connectx5("mlx5_0", &["10.0.3.1"])];
    jumbo[0].ports[0].mtu_bytes = 4096;
    let plain = [connectx5("mlx5_0", &["10.0.3.2"])];
    for (client, server, mtu) in
        [(&plain, &jumbo, 1024), (&jumbo, &plain, 1024), (&jumbo, &jumbo, 4096)]
    {
        assert_eq!(dial(client, &served(server, ANY).1).unwrap().1[0].mtu_bytes(), mtu);
    }
    let depths = [(16, 16), (128, 16), (16, 128), (128, 128), (24, 32), (0, 16), (999, 999)];
    assert_eq!(
        depths.map(|(sends, serves)| read_depth(sends, serves)),
        [16, 16, 16, 128, 16, 1, 128]
    );
}

#[test]
fn each_wrong_setting_is_named_with_what_would_work() {
    let devices = [
        connectx5("mlx5_0", &["10.0.3.1"]),
        connectx6("mlx5_1", 0, PortState::Unmanaged),
        connectx6("mlx5_2", 0, PortState::Down),
        Device { capable: false, ..connectx5("siw0", &[]) },
    ];
    for (device, port, gid_index, wanted) in [
        ("mlx4_0", None, None, ["\"mlx4_0\"", "mlx5_0, mlx5_1, mlx5_2"]),
        ("mlx5_0", Some(2), None, ["no port 2", "one of: 1"]),
        ("mlx5_0", None, Some(259), ["index 259", "3 (RoCE v2, 10.0.3.1)"]),
        ("mlx5_1", None, None, ["subnet manager", "opensm"]),
        ("mlx5_2", None, None, ["mlx5_2 port 1 is down", "cable"]),
        ("siw0", None, None, ["atomics", "tcp"]),
    ] {
        let selection = Selection { device: Some(device.into()), port, gid_index };
        let text = for_server(&devices, &selection, ip(ANY)).unwrap_err().to_string();
        assert!(wanted.iter().all(|part| text.contains(part)), "{text}");
    }
    let (_, remote) = served(&[connectx6("mlx5_0", 4, PortState::Active)], ANY);
    let text = dial(&devices, &remote).unwrap_err().to_string();
    assert!(text.contains("InfiniBand, LID 4") && text.contains("10.0.3.1"), "{text}");
}

#[test]
fn limits_that_no_device_reports_truly_are_found_by_trying() {
    let inline = |limit| with_most_inline(|bytes| if bytes <= limit { Ok(bytes) } else { Err(()) });
    assert_eq!([828, 64, 0].map(inline), [Ok(220), Ok(28), Ok(0)]);
    assert_eq!(with_most_inline(Err::<(), u32>), Err(0));

    let on_chip =
        |(reported, free)| most_on_chip(reported, |bytes| (bytes <= free).then_some(bytes));
    assert_eq!(
        [(262_144, 262_144), (131_072, 131_072), (131_072, 65_536), (131_072, 4096), (0, 1 << 20)]
            .map(on_chip),
        [Some(262_144), Some(131_072), Some(65_536), None, None]
    );
}

#[test]
fn an_ipoib_address_selects_its_device_on_both_sides() {
    let hardware = "00:00:10:49:fe:80:00:00:00:00:00:00:88:e9:a4:ff:ff:25:00:09\n";
    let is_on = |address, lid| is_ipoib_on(address, &infiniband(1, lid).gids[0]);
    assert!(is_on(hardware, 9) && !is_on(hardware, 4) && !is_on("a4:ff:ff:25:00:09", 9));

    let mut devices = [4, 9].map(|lid| connectx6(&format!("ib{lid}"), lid, PortState::Active));
    devices[1].ports[0].ipoib = vec![ip("198.51.100.2")];
    devices[1].ports[0].megabits_per_second /= 2;
    assert_eq!(served(&devices, "198.51.100.2").0, "ib9");
    let (name, remote) = served(&devices, ANY);
    assert_eq!((&*name, &*dial(&devices, &remote).unwrap().0), ("ib4", "ib9"));
}

#[test]
fn the_gids_of_another_namespace_are_used_only_where_there_are_no_others() {
    let mut devices = [connectx5("mlx5_0", &["10.9.0.1", "10.0.3.1"])];
    devices[0].ports[0].foreign_gids = vec![2, 3];
    let (_, own) = served(&devices, ANY);
    assert!(own[0].gid.is(ip("10.0.3.1")) && !own.iter().any(|end| end.gid.is(ip("10.9.0.1"))));
    let (_, remote) = served(&[connectx5("mlx5_0", &["10.9.0.2"])], ANY);
    assert!(dial(&devices, &remote).unwrap().1[0].local.gid.is(ip("10.0.3.1")));

    let mut moved = connectx5("mlx5_1", &["10.9.0.1"]);
    (moved.ports[0].foreign_gids, moved.ports[0].megabits_per_second) = (vec![0, 1, 2, 3], 100_000);
    let both = [moved.clone(), devices[0].clone()];
    assert_eq!([served(&both, ANY).0, dial(&both, &remote).unwrap().0], ["mlx5_0"; 2]);
    assert!(served(&[moved], ANY).1[0].gid.is(ip("10.9.0.1")));
}

#[test]
fn a_partition_is_found_by_its_key_whatever_the_membership() {
    let index = |key| partition_index("mlx5_0 port 1", &[0x7fff, 0x0001, 0, 0x8001, 0x0002], key);
    assert_eq!([0xffff, 0x0001, 0x8001, 0x8002].map(index), [Ok(0), Ok(3), Ok(3), Ok(4)]);
    assert!(index(0x8003).unwrap_err().cure.ends_with("0x7fff, 0x0001, 0x8001, 0x0002"));
}

#[test]
fn a_port_that_is_not_up_yet_is_worth_another_try() {
    let kind =
        |device: Device| for_server(&[device], &Selection::default(), ip(ANY)).unwrap_err().kind;
    for state in [PortState::Down, PortState::Unmanaged] {
        assert_eq!(kind(connectx6("mlx5_0", 0, state)), ProblemKind::Passing);
    }
    assert_eq!(kind(Device { capable: false, ..connectx5("siw0", &[]) }), ProblemKind::Setup);
}
