//! What upkeep costs. These print figures and hold them to their targets, on an idle host.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use farleaf::{Client, UpkeepOptions};

use super::{load, scatter, under_load, unpaced};
use crate::support::{ServerProcess, patient_client, url_of};

fn servers(count: usize) -> Vec<ServerProcess> {
    let start = |id: usize| ServerProcess::start(&["--id", &id.to_string(), "--size", "1GiB"]);
    (0..count).map(start).collect()
}

/// The anonymous memory of a process, in KiB. A pool on shared memory is not part of it.
pub fn private_kib(pid: u32) -> u64 {
    let status = std::fs::read_to_string(format!("/proc/{pid}/status")).unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix("RssAnon:")).unwrap();
    line.split_whitespace().next().unwrap().parse().unwrap()
}

#[test]
#[ignore = "it measures"]
fn a_clients_rate_during_each_kind_of_upkeep() {
    type Chore = fn(&Client, UpkeepOptions) -> farleaf::Result<()>;
    let chores: [(&str, Chore); 4] = [
        ("gc", |client, options| client.sweep(options).map(drop)),
        ("compact", |client, options| client.compact(options).map(drop)),
        ("rebalance", |client, options| client.rebalance(options).map(drop)),
        ("drain", |client, options| client.drain(1, options).map(drop)),
    ];
    let (servers, keys) = (servers(4), 300_000);
    scatter(&patient_client(&url_of(&servers[..3])), "t", keys);
    let (url, client) = (url_of(&servers), patient_client(&url_of(&servers)));
    let ratios = under_load(&url, "t", keys, |done| {
        let rate = |work: &dyn Fn()| {
            let (began, before) = (Instant::now(), done.load(Relaxed));
            work();
            ((done.load(Relaxed) - before) as f64 / began.elapsed().as_secs_f64(), began.elapsed())
        };
        let rest = || std::thread::sleep(Duration::from_secs(2));
        rest();
        chores.map(|(name, chore)| {
            let (usual, _) = rate(&rest);
            let (during, took) = rate(&|| chore(&client, UpkeepOptions::new()).unwrap());
            println!(
                "{name}: {took:.2?}; {during:.0} a second against {usual:.0}: {:.2}",
                during / usual
            );
            during / usual
        })
    });
    assert!(ratios.iter().all(|&ratio| ratio >= 0.7), "{ratios:?}");
}

#[test]
#[ignore = "it measures"]
fn a_sweep_and_a_drain_at_ten_times_the_data() {
    let [small, large] = [200_000, 2_000_000].map(|keys| {
        let servers = servers(3);
        load(&patient_client(&url_of(&servers)), "t", keys);
        let client = Client::builder().cache_bytes(4 << 20).connect(url_of(&servers)).unwrap();
        let (before, peak) = (private_kib(std::process::id()), Arc::new(AtomicU64::new(0)));
        let seen = peak.clone();
        let options = unpaced().on_progress(move |_| {
            if fastrand::u8(..16) == 0 {
                seen.fetch_max(private_kib(std::process::id()), Relaxed);
            }
        });
        let began = Instant::now();
        client.sweep(options.clone()).unwrap();
        let swept = began.elapsed();
        client.drain(1, options).unwrap();
        let (drained, grown) = (began.elapsed() - swept, peak.load(Relaxed).saturating_sub(before));
        println!("{keys} keys: a sweep {swept:.2?}, a drain {drained:.2?}; the client grew by {grown} KiB");
        assert!(grown < 32 << 10);
        [swept, drained]
    });
    let ratios = [0, 1].map(|chore| large[chore].as_secs_f64() / small[chore].as_secs_f64());
    println!("ten times the data takes {ratios:.1?} times as long");
    // Work in proportion gives ten, give or take the host's noise. Work that is squared gives 100.
    assert!(ratios.iter().all(|&ratio| ratio < 13.0), "{ratios:?}");
}
