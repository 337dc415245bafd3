//! Copies on hosts of their own, which are cut off with no connection being closed.

use std::collections::BTreeMap;
use std::fs;
use std::path::PathBuf;
use std::process::Command;

use serde_json::Value;
use tempfile::NamedTempFile;

use super::failover::asked;
use super::witness::{Witness, print_stalls, witnesses};
use crate::namespaces::network::{Host, Network};
use crate::support::{Etcd, Process, binary, eventually, under};

#[test]
#[ignore = "needs etcd, iproute2 and namespaces"]
fn in_namespaces_a_copy_that_is_cut_off_is_replaced_and_then_joins_again() {
    let (witnesses, mut network) = (witnesses(), Network::new());
    let (office, hosts) = (network.add_host(), [(); 2].map(|()| network.add_host()));
    let etcd = Etcd::start_with("http", &office.ip, &[], |command| office.enter(command));
    let secret = NamedTempFile::new().unwrap();
    fs::write(&secret, "known to every host of the test").unwrap();
    let secret = secret.path().to_str().unwrap();
    let _servers = hosts.each_ref().map(|host| {
        let mut server = binary("memory-server");
        server.args(["--listen", &host.ip, "--size", "256MiB", "--fabric", "tcp"]);
        server.args(["--etcd", &etcd.url, "--secret-file", secret]);
        let server = Process::spawn(host.enter(server));
        server.line();
        server
    });
    let url = format!("farleaf://{},{}", hosts[0].ip, hosts[1].ip);
    let await_primary = || {
        let status = await_protection(&office, &url, secret, 1);
        usize::from(status["nodes"][0]["copies"][0]["address"] == format!("{}:7600", hosts[1].ip))
    };
    await_primary();
    let mut witness =
        Witness(witnesses.spawn_with(&[&url, secret], |command| office.enter(command)));
    let mut stalls = BTreeMap::<_, Vec<_>>::new();
    for round in 0..asked("FAILOVERS").unwrap_or(4) {
        let victim = &hosts[(await_primary() + round) % 2];
        let seen = witness.watch(|witness| {
            network.set_reachable(victim, false);
            witness.await_writes();
            network.set_reachable(victim, true);
            await_primary();
        });
        stalls
            .entry(["primary cut off", "mirror cut off"][round % 2])
            .or_default()
            .push(seen.stall);
    }
    await_primary();
    witness.conclude();
    stalls.iter_mut().for_each(|(fault, stalls)| print_stalls(fault, stalls));
}

#[test]
#[ignore = "needs etcd, iproute2 and namespaces"]
fn in_namespaces_the_packaged_cluster_of_three_hosts_outlives_the_loss_of_each() {
    let (witnesses, mut network) = (witnesses(), Network::new());
    let (office, hosts) = (network.add_host(), [(); 3].map(|()| network.add_host()));
    let state = tempfile::tempdir_in("/dev/shm").unwrap();
    let secret = format!("{}/secret", state.path().display());
    fs::write(&secret, "known to every host of the test").unwrap();
    let list = hosts.each_ref().map(|host| &*host.ip).join(",");
    let server = PathBuf::from(binary("memory-server").get_program());
    let path = format!("{}:{}", server.parent().unwrap().display(), std::env::var("PATH").unwrap());
    let _scripts = hosts.each_ref().map(|host| {
        let mut script =
            Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/../packaging/three-hosts"));
        script.args([&host.ip, &list, "--size", "128MiB", "--fabric", "tcp"]);
        script
            .env("PATH", &path)
            .env("FARLEAF_STATE", state.path())
            .env("FARLEAF_SECRET_FILE", &secret);
        // All that it starts ends with it.
        Process::spawn(host.enter(under(&["unshare", "--pid", "--fork", "--kill-child"], script)))
    });
    let url = format!("farleaf://{}:7600,{}:7601,{}:7602", hosts[0].ip, hosts[1].ip, hosts[2].ip);
    await_protection(&office, &url, &secret, 3);
    let mut witness =
        Witness(witnesses.spawn_with(&[&url, &secret], |command| office.enter(command)));
    let mut stalls = Vec::new();
    for victim in hosts.iter().cycle().take(asked("FAILOVERS").unwrap_or(3)) {
        let seen = witness.watch(|witness| {
            network.set_reachable(victim, false);
            witness.await_writes();
            await_status(&office, &url, &secret, |status| {
                status["ok"] == true && !status["nodes"].to_string().contains(&victim.ip)
            });
            network.set_reachable(victim, true);
            await_protection(&office, &url, &secret, 3);
            // Until its member of etcd is back too, the next cut would be the loss of a second host.
            eventually("etcd is whole", || {
                let mut health = Command::new("etcdctl");
                health.args(["--endpoints", &format!("{}:2379", victim.ip), "endpoint", "health"]);
                office.enter(health).output().unwrap().status.success()
            });
        });
        stalls.push(seen.stall);
    }
    witness.conclude();
    print_stalls("one of three hosts cut off", &mut stalls);
}

/// The first report of `farleaf status` that `is_awaited`.
fn await_status(
    office: &Host,
    url: &str,
    secret: &str,
    is_awaited: impl Fn(&Value) -> bool,
) -> Value {
    let mut status = Value::Null;
    eventually("the cluster's status is as it should be", || {
        let mut farleaf = binary("farleaf");
        farleaf.args([
            "status",
            "--json",
            "--url",
            url,
            "--secret-file",
            secret,
            "--timeout",
            "2s",
        ]);
        let report = Process::spawn(office.enter(farleaf)).next_line();
        status = report.map_or(Value::Null, |report| serde_json::from_str(&report).unwrap());
        is_awaited(&status)
    });
    status
}

fn await_protection(office: &Host, url: &str, secret: &str, nodes: usize) -> Value {
    await_status(office, url, secret, |status| {
        status["protected"] == true && status["nodes"].get(nodes - 1).is_some()
    })
}
