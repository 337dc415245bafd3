//! Real servers are killed and stopped under a recorded history.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use farleaf::{Client, Role};
use farleaf_common::control::upkeep::Chore;
use farleaf_common::control::{Notice, Request};
use farleaf_fabric::drive::block_on;
use memory_server::FabricKind;

use super::witness::{Witness, print_stalls, witnesses};
use super::{Node, copy, replicated_fabric};
use crate::support::{Etcd, RawSession, children, eventually, farleaf, patient_client, url_of};

/// The number in the environment variable `FARLEAF_TEST_<name>`.
pub fn asked(name: &str) -> Option<usize> {
    std::env::var(format!("FARLEAF_TEST_{name}")).ok().map(|number| number.parse().unwrap())
}

const VIEW_KEY: &str = "farleaf/farleaf/views/0";

fn stored_view(etcd: &Etcd) -> String {
    etcd.control(&["get", "--print-value-only", VIEW_KEY]).concat()
}

/// The default, except where a machine is emulated.
fn failover_after() -> &'static str {
    if replicated_fabric() == FabricKind::Rdma { "5s" } else { "500ms" }
}

fn lose_servers(copies: usize, rounds: usize) {
    let (witnesses, etcd) = (witnesses(), Etcd::start());
    let flags =
        ["--copies", &copies.to_string(), "--failover-after", failover_after(), "--size", "256MiB"];
    let mut node = Node::start(&etcd, copies, &flags);
    let mut witness = Witness(witnesses.spawn(&[&node.url()]));
    let mut stalls = BTreeMap::<_, Vec<_>>::new();
    for round in 0..rounds {
        let (role, is_killed) =
            ([Role::Primary, Role::Primary, Role::Mirror][round % 3], round % 2 == 0);
        let victim = node.find(role);
        let (other, epoch) = ((victim + 1) % copies, node.0[victim].metric("view_epoch"));
        let seen = witness.watch(|witness| {
            let process = &mut node.0[victim].process;
            if is_killed {
                process.kill()
            } else {
                process.freeze()
            }
            // A NIC serves a stopped server's memory, so writes alone show no failover.
            eventually("the view changes", || node.0[other].metric("view_epoch") > epoch);
            witness.await_writes();
            if is_killed {
                node.0[victim].restart()
            } else {
                node.0[victim].process.thaw()
            }
            node.await_protection();
        });
        stalls
            .entry(format!("{role} {}", if is_killed { "killed" } else { "stopped" }))
            .or_default()
            .push(seen.stall);
    }
    node.await_protection();
    witness.conclude();
    farleaf(&node.url(), &["--tree", "ledger", "check", "--copies"])
        .expect(0, &["is ok", "compared"]);
    stalls.iter_mut().for_each(|(fault, stalls)| print_stalls(fault, stalls));
}

#[test]
#[ignore = "needs etcd"]
fn with_etcd_two_copies_lose_nothing_to_killed_and_stopped_servers() {
    lose_servers(2, asked("FAILOVERS").unwrap_or(12));
}

#[test]
#[ignore = "needs etcd"]
fn with_etcd_three_copies_lose_nothing_to_killed_and_stopped_servers() {
    lose_servers(3, asked("FAILOVERS").unwrap_or(6));
}

#[test]
#[ignore = "needs etcd"]
fn with_etcd_a_client_that_slept_through_a_join_finds_the_new_copy_through_another_node() {
    let sleepers = children(|arguments| {
        let tree = patient_client(arguments[0]).open_tree("t").unwrap();
        for _ in std::io::stdin().lines() {
            println!("{}", tree.count().unwrap());
        }
    });
    for is_killed in [true, false] {
        let (etcd, flags) = (Etcd::start(), ["--failover-after", failover_after()]);
        let mut zero = Node(vec![copy(&etcd, &flags)]);
        let one = copy(&etcd, &["--id", "1"]);
        let mut sleeper = sleepers.spawn(&[&url_of([&zero.0[0], &one])]);
        sleeper.tell("count");
        assert_eq!(sleeper.line(), "0");
        sleeper.freeze();
        zero.0.push(copy(&etcd, &flags));
        zero.await_protection();
        if is_killed {
            zero.0[0].process.kill()
        } else {
            zero.0[0].process.freeze()
        }
        patient_client(&zero.0[1].url()).open_tree("t").unwrap().put("k", "v").unwrap();
        sleeper.thaw();
        sleeper.tell("count");
        assert_eq!(sleeper.line(), "1");
    }
}

/// It makes a notice due to every session.
const BEGIN_A_ROUND: Request =
    Request::Chore(Chore::Begin { number: 0, is_strict: true, is_asked: true });

/// Gives the mirror's place, and two sessions with its primary.
fn stop_the_mirror(node: &mut Node) -> (usize, [RawSession; 2]) {
    let (primary, mirror) = (node.find(Role::Primary), node.find(Role::Mirror));
    let sessions = [(); 2].map(|()| RawSession::open(&node.0[primary].url()));
    node.0[mirror].process.freeze();
    (mirror, sessions)
}

#[test]
#[ignore = "needs etcd"]
fn with_etcd_a_notice_that_waits_for_a_mirror_costs_its_client_no_lease() {
    let etcd = Etcd::start();
    let mut node = Node::start(&etcd, 2, &["--lease", "2s"]);
    let (mirror, [owner, listener]) = stop_the_mirror(&mut node);
    let begun = owner.connection.control.call(BEGIN_A_ROUND);
    std::thread::sleep(Duration::from_millis(2500));
    node.0[mirror].process.thaw();
    block_on(begun).unwrap();
    let mut last = Notice::default();
    while last.season.number == 0 {
        last = block_on(listener.connection.control.next_notice(last)).expect("it was fenced");
    }
}

#[test]
#[ignore = "needs etcd"]
fn with_etcd_a_spare_does_not_take_copies_at_each_others_addresses_for_lost() {
    let (etcd, other) = (Etcd::start(), Etcd::start());
    let _node = Node::start(&etcd, 2, &[]);
    let view = stored_view(&etcd);
    let [_, first, second] = Vec::from_iter(view.split("\"address\":\""))[..] else { panic!() };
    let [first, second] = [first, second].map(|rest| rest.split('"').next().unwrap());
    let swapped = view.replace(first, "\0").replace(second, first).replace('\0', second);
    // Only the spare hears of this view.
    other.control(&["put", VIEW_KEY, &swapped]);
    let spare = copy(&other, &[]);
    let has_tried = || spare.metric("replication_problem") + spare.metric("primary") > 0;
    eventually("the spare has looked for a primary", has_tried);
    assert_eq!(stored_view(&other), swapped);
}

#[test]
#[ignore = "needs etcd"]
fn with_etcd_no_client_hears_of_a_change_that_a_mirror_lacks() {
    let etcd = Etcd::start();
    let mut node = Node::start(&etcd, 2, &["--failover-after", "2s"]);
    let (_, [owner, listener]) = stop_the_mirror(&mut node);
    assert!(block_on(owner.connection.control.call(BEGIN_A_ROUND)).is_err());
    let mut last = Notice::default();
    while let Some(notice) = block_on(listener.connection.control.next_notice(last)) {
        assert_eq!(notice.season.number, 0, "{notice:?}");
        last = notice;
    }
}

/// The hazard that leases are for is real: a session that keeps none reads the past.
#[test]
#[ignore = "needs etcd"]
fn with_etcd_a_deposed_primary_that_still_answers_reads_misleads_no_client() {
    let (witnesses, etcd) = (witnesses(), Etcd::start());
    let mut node = Node::start(&etcd, 2, &["--failover-after", failover_after()]);
    let mut witness = Witness(witnesses.spawn(&[&node.url()]));
    let primary = node.find(Role::Primary);
    let unleased = RawSession::open(&node.0[primary].url());
    let epoch = node.0[1 - primary].metric("view_epoch");
    witness.watch(|witness| {
        // Its threads that run verbs go on, as a NIC would.
        let stopped = node.0[primary].process.stop_thread("farleaf-server");
        eventually("it is deposed", || node.0[1 - primary].metric("view_epoch") > epoch);
        witness.await_writes();
        assert_eq!(unleased.read(0, 8), b"FARLEAFP");
        drop(stopped);
        node.await_protection();
    });
    assert_eq!(node.find(Role::Mirror), primary);
    node.0[primary].process.assert_running();
    witness.conclude();
}

#[test]
#[ignore = "needs etcd"]
fn with_etcd_down_reads_and_writes_go_on_and_a_failover_waits_for_it() {
    let (witnesses, mut etcd) = (witnesses(), Etcd::start());
    let mut node = Node::start(&etcd, 2, &[]);
    let mut witness = Witness(witnesses.spawn(&[&node.url()]));
    let seen = witness.watch(|witness| {
        etcd.process.kill();
        eventually("etcd is missed", || {
            node.0.iter().all(|it| it.metric("replication_problem") == 1)
        });
        witness.await_writes();
        assert!(node.0[0].http_get("/health").contains("degraded\ncannot use etcd"));
        farleaf(&node.url(), &["put", "new", "client"]).expect(0, &[]);
        etcd.restart();
        node.await_protection();

        // It comes back with nothing.
        etcd.process.kill();
        std::fs::remove_dir_all(etcd.data.path().join("data")).unwrap();
        etcd.restart();
        eventually("the view is put back", || !stored_view(&etcd).is_empty());

        // It is restored from an old snapshot.
        let (view, epoch) = (stored_view(&etcd), node.0[0].metric("view_epoch"));
        let old = view.replace(&format!("\"epoch\":{epoch},"), "\"epoch\":1,");
        assert_ne!(old, view);
        etcd.control(&["put", VIEW_KEY, &old]);
        eventually("the view is brought up to date", || stored_view(&etcd) == view);
        node.await_protection();
    });
    assert_eq!(seen.unknown_outcomes, 0);
    witness.watch(|witness| {
        let primary = node.find(Role::Primary);
        etcd.process.kill();
        node.0[primary].process.kill();
        eventually("etcd is missed", || node.0[1 - primary].metric("replication_problem") == 1);
        assert_eq!(node.0[1 - primary].metric("primary"), 0);
        etcd.restart();
        witness.await_writes();
        node.0[primary].restart();
    });
    node.await_protection();
    witness.conclude();
}

/// Run by `scripts/test busy-host`, which keeps every core loaded meanwhile.
#[test]
#[ignore = "takes an hour"]
fn a_busy_host_has_no_failover() {
    let (witnesses, etcd) = (witnesses(), Etcd::start());
    let node =
        Node::start(&etcd, 2, &["--failover-after", "500ms", "--lease", "2s", "--size", "2GiB"]);
    let mut witness = Witness(witnesses.spawn(&[&node.url()]));
    let (epoch, began) = (node.0[0].metric("view_epoch"), Instant::now());
    let mut stalls = Vec::new();
    while began.elapsed().as_secs() < 60 * asked("MINUTES").unwrap_or(60) as u64 {
        stalls.push(witness.watch(|_| std::thread::sleep(Duration::from_secs(5))).stall);
        assert_eq!(node.0[0].metric("view_epoch"), epoch, "after {:?}", began.elapsed());
    }
    witness.conclude();
    print_stalls("five busy seconds", &mut stalls);
}

#[test]
#[ignore = "needs etcd"]
fn with_etcd_a_request_that_a_stopped_primary_never_answers_holds_nobody_up() {
    let etcd = Etcd::start();
    let mut node = Node::start(&etcd, 2, &["--failover-after", "2s"]);
    // It would wait for the answer for far longer than the test does.
    let client = Client::builder().timeout(Duration::from_secs(3600)).connect(node.url()).unwrap();
    let (tree, primary) = (client.open_tree("t").unwrap(), node.find(Role::Primary));
    tree.put("small", "v").unwrap();
    let _stopped = node.0[primary].process.stop_thread("farleaf-server");
    let put = std::thread::spawn(move || tree.put("needs a new block", vec![7; 100_000]));
    eventually("the put returns", || put.is_finished());
    put.join().unwrap().unwrap();
}
