//! The checks of this host: its NICs, its limit on pinned memory, and its hugepages.

use std::fs;
use std::net::Ipv4Addr;

use farleaf_common::units::format_size;
use farleaf_fabric::rdma::choose::{self, Selection};
use farleaf_fabric::rdma::device::{Device, Endpoint, Port, Protocol, Traffic};
use farleaf_fabric::rdma::{self, MEMLOCK_CURE, Nic, Problem, ProblemKind};

use super::{Finding, Level};

/// Under this limit a server can lend next to nothing, and a client reaches only a few servers.
const LOW_MEMLOCK_BYTES: u64 = 64 << 20;

pub fn check(selection: &Selection, traffic: Traffic) -> Vec<Finding> {
    let mut findings = Vec::new();
    match rdma::survey() {
        Err(absent) if absent.kind == ProblemKind::Absent && *selection == Selection::default() => {
            let text = format!("{}; shm and tcp need none", absent.cause);
            findings.push(Finding::note("rdma", text, absent.cure));
        }
        Err(problem) => findings.push(failed(Level::Problem, "rdma", problem)),
        Ok(devices) => {
            for (device, granted_bytes) in &devices {
                findings.extend(check_device(device, *granted_bytes));
            }
            findings.push(match Nic::open(selection, Ipv4Addr::UNSPECIFIED.into(), traffic) {
                Ok(nic) => {
                    Finding::ok("rdma", format!("READ, WRITE and CAS work on {}", nic.describe()))
                }
                Err(problem) => failed(Level::Problem, "rdma", problem),
            });
            findings.push(check_memlock(rdma::memlock_bytes()));
        }
    }
    let transparent = fs::read_to_string("/sys/kernel/mm/transparent_hugepage/enabled");
    findings.push(check_hugepages(
        &reserves(),
        transparent.is_ok_and(|modes| !modes.contains("[never]")),
    ));
    findings
}

fn failed(level: Level, check: &'static str, Problem { cause, cure, .. }: Problem) -> Finding {
    Finding { level, ..Finding::note(check, cause, cure) }
}

/// A port that is out of use gets only a note. If all are, the self-test reports the problem.
fn check_device(device: &Device, granted_bytes: u64) -> Vec<Finding> {
    let mut findings = Vec::new();
    for port in &device.ports {
        let only = Selection { port: Some(port.number), ..Selection::default() };
        match choose::endpoints(device, &only) {
            Ok(endpoints) => findings.extend(check_port(&device.name, port, &endpoints[0])),
            Err(problem) => findings.push(failed(Level::Note, "port", problem)),
        }
    }
    let (name, reported) = (&device.name, format_size(device.on_chip_bytes));
    findings.push(match (device.on_chip_bytes, granted_bytes) {
        (0, _) => Finding::ok("on-chip", format!("{name} has no memory: locks go in host memory")),
        (_, 0) => Finding::note(
            "on-chip",
            format!("{name} reports {reported} and grants too little for a lock table"),
            "if no memory-server here is using it, stop the program that is",
        ),
        (_, granted) => Finding::ok(
            "on-chip",
            format!("{name} reports {reported} and grants {}", format_size(granted)),
        ),
    });
    findings
}

fn check_port(device: &str, port: &Port, best: &Endpoint) -> [Finding; 3] {
    let name = format!("{device} port {}", port.number);
    let speed = f64::from(port.megabits_per_second) / 1000.0;
    let gid = format!("{device} {best} is the best of {}", port.gids.len());
    let mtu = format!("{name} has an MTU of {}", port.mtu_bytes);
    [
        Finding::ok("port", format!("{name} is active at {speed} Gb/s")),
        if best.gid.is_link_local() {
            Finding::note("gid", gid, "give the port's network interface an IP address")
        } else if best.gid.protocol == Protocol::RoceV1 {
            Finding::note("gid", gid, "enable RoCE v2, or keep all hosts on one Ethernet segment")
        } else {
            Finding::ok("gid", gid)
        },
        if port.mtu_bytes >= port.max_mtu_bytes {
            Finding::ok("mtu", mtu)
        } else {
            let fix = match best.gid.protocol {
                Protocol::InfiniBand => "raise it in the subnet manager",
                _ => "`ip link set INTERFACE mtu 4200` on every host, once the switches allow it",
            };
            Finding::note("mtu", format!("{mtu}, and could have {}", port.max_mtu_bytes), fix)
        },
    ]
}

fn check_memlock(limit_bytes: Option<u64>) -> Finding {
    let Some(limit) = limit_bytes else { return Finding::ok("memlock", "there is no limit") };
    let text = format!("the limit is {}, and a whole pool must fit in it", format_size(limit));
    let level = if limit < LOW_MEMLOCK_BYTES { Level::Problem } else { Level::Note };
    Finding { level, ..Finding::note("memlock", text, MEMLOCK_CURE) }
}

/// The reserved hugepages of one size.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Reserve {
    page_bytes: u64,
    total: u64,
    free: u64,
}

fn reserves() -> Vec<Reserve> {
    let read = |folder: fs::DirEntry| {
        let name = folder.file_name().into_string().ok()?;
        let kib: u64 = name.strip_prefix("hugepages-")?.strip_suffix("kB")?.parse().ok()?;
        let count = |file| fs::read_to_string(folder.path().join(file)).ok()?.trim().parse().ok();
        let (total, unused, promised): (u64, u64, u64) =
            (count("nr_hugepages")?, count("free_hugepages")?, count("resv_hugepages")?);
        let free = unused.saturating_sub(promised);
        (total > 0).then_some(Reserve { page_bytes: kib << 10, total, free })
    };
    let folders = fs::read_dir("/sys/kernel/mm/hugepages").into_iter().flatten().flatten();
    let mut reserves = Vec::from_iter(folders.filter_map(read));
    reserves.sort();
    reserves
}

fn check_hugepages(reserves: &[Reserve], transparent: bool) -> Finding {
    let counts = reserves.iter().map(|Reserve { page_bytes, total, free }| {
        format!("{free} of {total} pages of {} are free", format_size(*page_bytes))
    });
    let text = match Vec::from_iter(counts).join(", and ") {
        counts if counts.is_empty() => "none are reserved".into(),
        counts => counts,
    };
    if reserves.iter().any(|reserve| reserve.free > 0) {
        return Finding::ok("hugepages", text);
    }
    let instead = if transparent { "transparent ones" } else { "plain pages, which are slower" };
    Finding::note(
        "hugepages",
        format!("{text}, so a new pool gets {instead}"),
        "on a server's host, `sysctl vm.nr_hugepages=N`: 512 pages of 2 MiB for each GiB of pool",
    )
}

#[cfg(test)]
mod tests {
    use farleaf_fabric::rdma::device::{Gid, PortState};

    use super::*;

    fn levels(findings: &[Finding]) -> Vec<(&str, Level)> {
        findings.iter().map(|finding| (finding.check, finding.level)).collect()
    }

    #[test]
    fn a_card_gets_a_note_for_each_thing_that_holds_it_back() {
        let gid =
            |ip: &str| Gid { index: 1, protocol: Protocol::RoceV2, address: ip.parse().unwrap() };
        let good = Port {
            number: 1,
            state: PortState::Active,
            lid: 0,
            needs_grh: false,
            mtu_bytes: 4096,
            max_mtu_bytes: 4096,
            megabits_per_second: 100_000,
            gids: vec![gid("fe80::1"), gid("::ffff:10.0.3.1")],
            foreign_gids: Vec::new(),
            ipoib: Vec::new(),
        };
        let poor = Port { mtu_bytes: 1024, gids: vec![gid("fe80::1")], ..good.clone() };
        let down = Port { number: 2, state: PortState::Down, ..good.clone() };
        let card = |ports| Device {
            name: "mlx5_0".into(),
            capable: true,
            is_soft_roce: false,
            max_send_depth: 32768,
            max_reads_sent: 16,
            max_reads_served: 16,
            on_chip_bytes: 128 << 10,
            ports,
        };
        use Level::{Note, Ok};
        assert_eq!(
            levels(&check_device(&card(vec![good]), 64 << 10)),
            [("port", Ok), ("gid", Ok), ("mtu", Ok), ("on-chip", Ok)]
        );
        assert_eq!(
            levels(&check_device(&card(vec![poor, down]), 0)),
            [("port", Ok), ("gid", Note), ("mtu", Note), ("port", Note), ("on-chip", Note)]
        );
    }

    #[test]
    fn the_usual_memlock_limit_is_a_problem() {
        let levels = [Some(8 << 20), Some(1 << 30), None].map(|limit| check_memlock(limit).level);
        assert_eq!(levels, [Level::Problem, Level::Note, Level::Ok]);
    }

    #[test]
    fn hugepages_that_are_all_taken_count_as_none() {
        let reserve = |free| [Reserve { page_bytes: 1 << 30, total: 4, free }];
        assert_eq!(check_hugepages(&reserve(1), false).level, Level::Ok);
        let taken = check_hugepages(&reserve(0), false);
        assert!(taken.level == Level::Note && taken.text.contains("plain pages"), "{taken:?}");
    }
}
