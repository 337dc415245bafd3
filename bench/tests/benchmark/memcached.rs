//! With an address in memcached.conf, separately started processes meet there.

use std::fs;
use std::net::TcpListener;
use std::process::Command;

use memory_server::Server;
use serde_json::Value;

use crate::support::{Owned, Running, SHORT, eventually, number, signal, start_with};

struct Memcached {
    port: u16,
    _process: Owned,
}

impl Memcached {
    fn start() -> Self {
        let folder = tempfile::tempdir().unwrap();
        let ports = folder.path().join("ports");
        // With port -1 it takes a free one, and names it in this file. It reads `-u` only as root.
        let child = Command::new("memcached")
            .args(["-l", "127.0.0.1", "-p", "-1", "-U", "0", "-t", "1", "-u", "root"])
            .env("MEMCACHED_PORT_FILENAME", &ports)
            .spawn();
        let process = Owned(child.expect("memcached must be installed"));
        let port = eventually("memcached to listen", || {
            fs::read_to_string(&ports).ok()?.strip_prefix("TCP INET:")?.trim().parse().ok()
        });
        Self { port, _process: process }
    }

    fn run(&self, args: &str) -> Running {
        start_with(&format!("127.0.0.1\n{}\n", self.port), args)
    }

    /// The reports of `nodes` processes, in node order.
    fn reports(&self, nodes: usize, args: &str) -> Vec<Value> {
        let running: Vec<_> =
            (0..nodes).map(|_| self.run(&format!("{nodes} {args} {SHORT}"))).collect();
        let mut reports: Vec<_> = running.into_iter().map(|one| one.wait().report()).collect();
        reports.sort_by_key(|report| report["node"].as_u64());
        reports
    }
}

#[test]
#[ignore = "needs memcached"]
fn three_processes_report_a_cluster_total_twice_in_a_row() {
    let memcached = Memcached::start();
    for _ in 0..2 {
        let reports = memcached.reports(3, "100 10");
        assert_eq!(Vec::from_iter(reports.iter().map(|report| &report["node"])), [0, 1, 2]);
        let by_node = reports[0]["ops_by_node"].as_array().unwrap();
        assert_eq!(reports[0]["scope"], "cluster");
        assert_eq!([&reports[1]["ops"], &reports[2]["ops"]], [&by_node[1], &by_node[2]]);
        let sum: f64 = by_node.iter().map(|ops| ops.as_f64().unwrap()).sum();
        assert_eq!(number(&reports[0], "ops"), sum);
    }
}

#[test]
#[ignore = "needs memcached"]
fn a_killed_process_ends_its_run_and_spoils_no_later_one() {
    let memcached = Memcached::start();
    let long = "2 100 1 --keys 20k --seconds 1h";
    let mut first = memcached.run(long);
    let mut second = memcached.run(long);
    second.until_it_says("this is node");
    first.until_it_says("this is node");
    signal("KILL", second.id());
    // Started while the dead process still holds its seat, and the survivor its own.
    let reports = memcached.reports(2, "50 2 --fabric tcp");
    assert_eq!(reports[0]["fabric"], "tcp");
    first.wait().failed(3, "node");
}

#[test]
#[ignore = "needs memcached"]
fn registered_servers_are_used() {
    let memcached = Memcached::start();
    let address = format!("127.0.0.1:{}", memcached.port);
    let server = |id| Server::builder().id(id).size(64 << 20).memcached(&address).start().unwrap();
    let _servers = [0, 1].map(server);
    let url = format!("memcached://{address}/farleaf");
    let client = eventually("the servers to register", || farleaf::Client::connect(&url).ok());
    memcached.reports(2, "50 1 --tree kept");
    assert_eq!(client.open_tree("kept").unwrap().count().unwrap(), 20_000);
}

#[test]
#[ignore = "needs memcached"]
fn processes_that_differ_or_never_come_are_named() {
    let memcached = Memcached::start();
    let differing = ["2 50 1", "2 50 3"].map(|args| memcached.run(args));
    differing.into_iter().for_each(|one| one.wait().failed(2, "\"threads\" is"));
    memcached.run("3 50 1 --wait 0.3").wait().failed(3, "only 1 of 3");
}

#[test]
fn a_silent_board_ends_the_run() {
    let silent = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = silent.local_addr().unwrap().to_string();
    start_with(&address, "2 50 1").wait().failed(3, &format!("memcached at {address}"));
}
