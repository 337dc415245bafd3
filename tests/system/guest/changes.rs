//! A server outlasts what happens to its NIC. Each test has a second Soft-RoCE device of its own.

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::process::Command;

use farleaf::Client;
use memory_server::{FabricKind, Server};

use crate::support::{Process, binary, eventually};

const ADD_DEVICE: &str = "rdma link add rxe1 type rxe netdev nic1";

#[track_caller]
fn run(script: &str) {
    super::side();
    assert!(Command::new("sh").args(["-ec", script]).status().unwrap().success(), "{script}");
}

/// The interface `nic1`, with no device on it yet.
struct Interface;

impl Interface {
    fn new() -> Self {
        run("ip link add nic1 up type dummy; ip address add 198.51.100.1/24 dev nic1");
        Self
    }
}

impl Drop for Interface {
    fn drop(&mut self) {
        let _ =
            Command::new("sh").args(["-c", "rdma link delete rxe1; ip link delete nic1"]).status();
    }
}

fn serve() -> Server {
    Server::builder().size(16 << 20).device("rxe1").metrics("127.0.0.1:0").start().unwrap()
}

fn health(address: SocketAddr) -> String {
    let (mut stream, mut response) = (TcpStream::connect(address).unwrap(), String::new());
    stream.write_all(b"GET /health HTTP/1.1\r\n\r\n").unwrap();
    stream.read_to_string(&mut response).unwrap();
    response.split_once("\r\n\r\n").unwrap().1.into()
}

#[track_caller]
fn becomes(server: &Server, words: &[&str]) {
    let address = server.metrics_address().unwrap();
    eventually(&format!("/health says {words:?}"), || {
        let text = health(address);
        text.starts_with(words[0]) && words.iter().all(|word| text.contains(word))
    });
}

#[test]
#[ignore = "needs the Soft-RoCE guest"]
fn a_server_follows_its_link_its_address_and_its_device() {
    let _interface = Interface::new();
    run(ADD_DEVICE);
    let server = serve();
    let client = Client::builder().device("rxe1").connect(server.url()).unwrap();
    let tree = client.open_tree("t").unwrap();
    tree.put("k", "v").unwrap();
    let still_serves = || {
        becomes(&server, &["ok"]);
        eventually("the same client reads", || tree.get("k").is_ok_and(|v| v.unwrap() == "v"));
        let another = Client::builder().device("rxe1").connect(server.url()).unwrap();
        another.open_tree("t").unwrap().put("k", "v").unwrap();
        another.close().unwrap();
    };

    run("ip link set nic1 down");
    becomes(&server, &["degraded", "rxe1 port 1 is down"]);
    run("ip link set nic1 up");
    still_serves();

    run("ip address del 198.51.100.1/24 dev nic1");
    becomes(&server, &["degraded", "has lost its IP address"]);
    run("ip address add 203.0.113.1/24 dev nic1");
    still_serves();

    // It returns only when the server, and the idle client, have let go of the device.
    run("timeout 60 rdma link delete rxe1");
    becomes(&server, &["degraded", "rxe1"]);
    run(ADD_DEVICE);
    still_serves();
    assert_eq!(client.fabrics(), [FabricKind::Rdma]);
}

#[test]
#[ignore = "needs the Soft-RoCE guest"]
fn a_nic_that_is_late_gives_the_status_that_is_restarted() {
    let status = |expects_nic: &str| {
        let mut command = binary("memory-server");
        command.args(["--listen", "127.0.0.1:0", "--size", "16MiB", "--device", "rxe1"]);
        command.env("FARLEAF_EXPECT_NIC", expects_nic);
        Process::spawn(command).wait().code()
    };
    let _interface = Interface::new();
    assert_eq!([status("false"), status("true")], [Some(2), Some(3)]);
    run(&format!("ip link set nic1 down; {ADD_DEVICE}"));
    assert_eq!(status("false"), Some(3));
}

#[test]
#[ignore = "needs the Soft-RoCE guest"]
fn the_gids_of_another_namespace_are_passed_over() {
    let _interface = Interface::new();
    // The container's address gets the lower index.
    run(&format!(
        "ip address flush nic1 scope global; {ADD_DEVICE}
         ip netns add other
         ip link add link nic1 name guest1 netns other type macvlan
         ip -n other link set guest1 up
         ip -n other address add 203.0.113.7/24 dev guest1"
    ));
    let has_gid = |ip: &str| {
        let ip: std::net::Ipv4Addr = ip.parse().unwrap();
        let devices = farleaf_fabric::rdma::survey().unwrap();
        devices.iter().any(|(device, _)| device.ports[0].gids.iter().any(|gid| gid.is(ip.into())))
    };
    eventually("the container has its GID", || has_gid("203.0.113.7"));
    run("ip address add 198.51.100.1/24 dev nic1");
    eventually("the host has its GID", || has_gid("198.51.100.1"));

    let mut command = binary("memory-server");
    command.args(["--listen", "127.0.0.1:0", "--size", "16MiB", "--device", "rxe1"]);
    let server = Process::spawn(command);
    server.line();
    eventually("the server names its GID", || server.stderr().contains("rdma goes through"));
    assert!(server.stderr().contains("(RoCE v2, 198.51.100.1)"), "{}", server.stderr());
    run("ip netns delete other");
}
