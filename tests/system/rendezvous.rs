//! Memcached is a notice board: whatever happens to it, or is written on it, does no lasting harm.

use farleaf_fabric::drive::block_on;
use farleaf_fabric::{ConnectError, Host};

use crate::support::{self, Memcached, RawSession, ServerProcess, eventually};

fn start(memcached: &Memcached, id: &str) -> ServerProcess {
    ServerProcess::start(&["--memcached", &memcached.address, "--id", id])
}

fn listed(url: &str) -> Result<Vec<String>, ConnectError> {
    block_on(support::host(url).discover())
}

#[test]
#[ignore = "needs memcached"]
fn servers_that_start_together_are_all_listed_in_memcached_until_they_stop() {
    let memcached = Memcached::start();
    let mut servers = std::thread::scope(|scope| {
        let starting =
            ["0", "1", "2", "7", "65535"].map(|id| scope.spawn(|| start(&memcached, id)));
        Vec::from(starting.map(|thread| thread.join().unwrap()))
    });
    let addresses =
        |servers: &[ServerProcess]| Vec::from_iter(servers.iter().map(|s| s.address.clone()));
    assert_eq!(listed(&memcached.url()), Ok(addresses(&servers)));
    assert_eq!(listed(&format!("{}/other", memcached.url())), Ok(vec![]));
    let lifetime = memcached.command("mg farleaf/node/7 t");
    assert!((1..=10).contains(&lifetime.strip_prefix("HD t").unwrap().parse().unwrap()));
    servers.remove(1).terminate();
    assert_eq!(listed(&memcached.url()), Ok(addresses(&servers)));
}

#[test]
#[ignore = "needs memcached"]
fn a_live_servers_id_is_refused_and_a_dead_ones_is_taken_over_in_memcached() {
    let memcached = Memcached::start();
    let mut first = start(&memcached, "0");
    let (code, log) = ServerProcess::refusal(&["--memcached", &memcached.address]);
    assert!(code == 3 && log.contains(&format!("already running at {}", first.address)), "{log}");
    assert_eq!(listed(&memcached.url()), Ok(vec![first.address.clone()]));
    let other = ServerProcess::start(&["--memcached", &memcached.address, "--cluster", "other"]);

    first.process.kill();
    let second = start(&memcached, "0");
    assert_eq!(listed(&memcached.url()), Ok(vec![second.address.clone()]));

    // Old entries, whose addresses now belong to another cluster and to another program.
    memcached.set("farleaf/node/1", &other.address);
    memcached.set("farleaf/node/2", "not an address");
    memcached.set("farleaf/node/3", &memcached.address);
    memcached.set("farleaf/nodes", "\u{1b} 1 2 3 4 -5");
    let refusal = block_on(support::host(&memcached.url()).connect(&other.address)).err().unwrap();
    assert!(refusal.to_string().contains("cluster \"other\", not \"farleaf\""), "{refusal}");
    let servers = [second, start(&memcached, "1"), start(&memcached, "2"), start(&memcached, "3")];
    let addresses = Vec::from_iter(servers.iter().map(|server| server.address.clone()));
    eventually("all are listed", || listed(&memcached.url()).as_ref() == Ok(&addresses));
}

#[test]
#[ignore = "needs memcached"]
fn servers_are_listed_again_after_memcached_is_flushed_frozen_or_restarted() {
    let mut memcached = Memcached::start();
    let first = start(&memcached, "0");
    let (url, session) = (memcached.url(), RawSession::open(&memcached.url()));
    let host = support::host(&url);
    let await_listing = |count| {
        eventually("all are listed", || {
            block_on(host.discover()).is_ok_and(|all| all.len() == count)
        });
        session.allocate(64);
    };
    let assert_named = |address: &str| {
        let error = block_on(host.discover()).unwrap_err();
        assert!(
            matches!(&error, ConnectError::Unreachable(why) if why.contains(address)),
            "{error}"
        );
    };
    assert_eq!(memcached.command("flush_all"), "OK");
    await_listing(1);

    memcached.process.freeze();
    assert_named(&memcached.address);
    let _second = start(&memcached, "1");
    memcached.process.thaw();
    await_listing(2);

    memcached.process.kill();
    assert_named(&memcached.address);
    let third = start(&memcached, "2");
    assert!(third.process.stderr().contains("not listed in memcached"));
    memcached.restart();
    await_listing(3);
    assert_eq!(first.metric("fencings_total"), 0);
}
