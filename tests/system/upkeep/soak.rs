//! The soak: all kinds of work on a replicated cluster, under kills, failovers and drains. Nobody
//! runs `gc` or `compact`. `scripts/soak` runs it.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};
use std::{env, fs, process, thread};

use farleaf::{Client, Error, Tree};
use farleaf_common::units::parse_duration;
use fastrand::Rng;

use super::figures::private_kib;
use super::{key, used_bytes};
use crate::pool_file::pool_path;
use crate::support::{
    Etcd, ServerProcess, Workload, children, eventually, farleaf, patient_client, url_of,
};

const BANKER: &str = "FARLEAF_TEST_BANKER";
const ACCOUNTS: u8 = 16;
const DRIFTING_KEYS: usize = 5000;
/// Value sizes go up and down this often in a soak, so each third of it sees all of them twice.
const DRIFTS: u32 = 6;

/// Passes over the errors that a failover may cause, and says whether there was none.
#[track_caller]
fn succeeded<T>(result: Result<T, Error>) -> Option<T> {
    match result {
        Err(Error::OutcomeUnknown { .. }) => None,
        result => Some(result.unwrap()),
    }
}

fn balance(value: Option<farleaf::Bytes>) -> i64 {
    value.map_or(0, |value| i64::from_le_bytes((*value).try_into().unwrap()))
}

/// Moves money between accounts, whose sum stays zero.
fn transfer(client: &Client, bank: &Tree, rng: &mut Rng) {
    let from = rng.u8(..ACCOUNTS);
    let to = (from + rng.u8(1..ACCOUNTS)) % ACCOUNTS;
    succeeded(client.transact(|tx| {
        for (account, amount) in [(from, -1), (to, 1)] {
            let new = balance(tx.get(bank, [account])?) + amount;
            tx.put(bank, [account], new.to_le_bytes())?;
        }
        Ok(())
    }));
}

fn assert_balanced(client: &Client, bank: &Tree) {
    let sum = client.transact(|tx| {
        (0..ACCOUNTS)
            .map(|account| Ok(balance(tx.get(bank, [account])?)))
            .sum::<Result<i64, Error>>()
    });
    assert_eq!(succeeded(sum).unwrap_or(0), 0, "money was made or lost");
}

/// The work of the one client that lives throughout. Gives how many rounds it made.
fn work(client: &Client, length: Duration, stop: &AtomicBool) -> u64 {
    let [drifting, expiring, bank] =
        ["drifting", "expiring", "bank"].map(|it| client.open_tree(it).unwrap());
    // For each key, the values that it may hold: one, or more after unknown outcomes.
    let (mut held, mut rng) = (vec![vec![None::<Vec<u8>>]; DRIFTING_KEYS], Rng::new());
    let (began, mut rounds) = (Instant::now(), 0_u64);
    while !stop.load(Relaxed) {
        let n = rng.usize(..DRIFTING_KEYS);
        let found = drifting.get(key(n)).unwrap().map(|value| value.to_vec());
        assert!(held[n].contains(&found), "a write of {} was lost", key(n));
        let phase = began.elapsed().div_duration_f64(length / DRIFTS).fract();
        let size = 100.0 * 40_f64.powf(1.0 - (2.0 * phase - 1.0).abs());
        let value = rounds.to_le_bytes().repeat(rng.usize(size as usize / 16..size as usize / 8));
        let is_known = succeeded(drifting.put(key(n), &value)).is_some();
        held[n] = [Some(value)].into_iter().chain((!is_known).then_some(found)).collect();

        let ttl = Duration::from_millis(rng.u64(100..3000));
        succeeded(expiring.put_expiring(rng.u64(..).to_be_bytes(), vec![0; rng.usize(..400)], ttl));
        transfer(client, &bank, &mut rng);
        rounds += 1;
        if rounds % 256 == 0 {
            assert_balanced(client, &bank);
        }
    }
    assert_balanced(client, &bank);
    for (n, values) in held.iter().enumerate() {
        assert!(values.contains(&drifting.get(key(n)).unwrap().map(|value| value.to_vec())));
    }
    rounds
}

fn descriptors(pid: u32) -> u64 {
    fs::read_dir(format!("/proc/{pid}/fd")).unwrap().count() as u64
}

fn await_protected(client: &Client, nodes: usize) {
    eventually("every node has its copies", || {
        let status = client.status().unwrap();
        status.len() == nodes
            && status.iter().all(|it| it.replication.as_ref().is_some_and(|it| it.protected))
    });
}

#[test]
#[ignore = "it takes an hour, and needs etcd"]
fn soak() {
    if env::var(BANKER).is_ok() {
        children(|arguments| {
            let client = patient_client(arguments[0]);
            let (bank, mut rng) = (client.open_tree("bank").unwrap(), Rng::new());
            loop {
                transfer(&client, &bank, &mut rng);
            }
        });
    }
    let (writers, bankers) = (Workload::children(), children(|_| ()));
    let length = env::var("FARLEAF_TEST_SOAK")
        .map_or(Ok(Duration::from_secs(3600)), |it| parse_duration(&it));
    let (length, etcd) = (length.unwrap(), Etcd::start());
    let start = |id: &str, more: &[&str]| {
        let flags = ["--id", id, "--etcd", &etcd.url, "--fabric", "tcp", "--failover-after", "2s"];
        ServerProcess::start(&[&flags[..], &["--lease", "30s"], more].concat())
    };
    // Node 1's servers live throughout, and their pools do not count as their own memory.
    let files = [(); 2].map(|()| pool_path());
    let mut servers = vec![start("0", &[]), start("0", &[])];
    servers.extend(files.iter().map(|(_, path)| start("1", &["--pool", path])));
    let (url, client) = (url_of(&servers), patient_client(&url_of(&servers)));
    await_protected(&client, 2);
    let mut workload = Workload::start(writers, &url, 2, true);
    let new_banker = || {
        bankers.spawn_with(&[&url], |mut command| {
            command.env(BANKER, "1");
            command
        })
    };

    let (began, stop, mut samples) = (Instant::now(), AtomicBool::new(false), Vec::new());
    let (mut kills, mut cycles) = (0, 0);
    let rounds = thread::scope(|scope| {
        let worker = scope.spawn(|| work(&client, length, &stop));
        let faults = scope.spawn(|| {
            while began.elapsed() < length && !worker.is_finished() {
                for _ in 0..8 {
                    let mut banker = new_banker();
                    thread::sleep(Duration::from_millis(fastrand::u64(100..2000)));
                    banker.assert_running();
                    banker.kill();
                    workload.kill_and_replace(fastrand::usize(..2));
                    workload.await_all(1);
                    kills += 2;
                    let pids = [process::id(), servers[2].process.pid(), servers[3].process.pid()];
                    let [memory, files] = [private_kib, descriptors].map(|of| pids.map(of));
                    let figures = [
                        used_bytes(&client).iter().sum::<u64>() >> 10,
                        memory[0],
                        files[0],
                        memory[1] + memory[2],
                        files[1] + files[2],
                    ];
                    samples.push((began.elapsed(), figures));
                }
                let primary = (0..2).find(|&at| servers[at].metric("primary") == 1).unwrap();
                servers[primary].process.kill();
                servers[primary].restart();
                workload.await_all(1);
                await_protected(&client, 2);

                cycles += 1;
                let id = (1 + cycles).to_string();
                let mut guests = [(); 2].map(|()| start(&id, &[]));
                await_protected(&client, 3);
                farleaf(&url, &["--timeout", "60s", "rebalance"]).expect(0, &["moved"]);
                farleaf(&url, &["--timeout", "60s", "drain", &id]).expect(0, &["retired"]);
                guests.iter_mut().for_each(|guest| guest.process.kill());
                println!("{:.0?}: {:?}", began.elapsed(), samples.last().unwrap().1);
            }
            worker
        });
        let worker = faults.join();
        stop.store(true, Relaxed);
        worker.unwrap().join().unwrap()
    });

    for name in client.list_trees().unwrap() {
        assert_eq!(client.open_tree(&name).unwrap().check_copies().unwrap().problems, [""; 0]);
        assert!(name == "lanes" || client.drop_tree(&name).unwrap());
    }
    drop(client);
    let (primaries, _mirrors): (Vec<_>, Vec<_>) =
        servers.into_iter().partition(|it| it.metric("primary") == 1);
    println!(
        "{kills} kills, {cycles} failovers and as many drains; {rounds} rounds of the client's work"
    );
    println!("{}", workload.finish(&primaries));

    let names =
        ["pool KiB", "client KiB", "client descriptors", "server KiB", "server descriptors"];
    // Each may pass its earlier peak by a quarter, and by as much as one session or batch takes.
    for (at, (name, slack)) in names.into_iter().zip([4096, 4096, 16, 2048, 16]).enumerate() {
        let peak = |third: u32| {
            let is_in =
                |time: &Duration| (time.div_duration_f64(length / 3) as u32).min(2) == third;
            let within = samples.iter().filter(|(time, _)| is_in(time));
            within.map(|(_, figures)| figures[at]).max().expect("a soak lasts some minutes")
        };
        let peaks = [0, 1, 2].map(peak);
        println!("{name}, at most in each third: {peaks:?}");
        assert!(peaks[2] <= peaks[0] + peaks[0] / 4 + slack, "{name} grew");
    }
}
