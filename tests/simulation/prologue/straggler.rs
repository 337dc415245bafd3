//! A client that passes a barrier on one server, and then commits there a block from another,
//! which has not told it of the round and which fences it.

use std::pin::pin;
use std::time::Duration;

use farleaf_common::probe::Mark;
use farleaf_fabric::sim::{Fuse, Mishap};
use fastrand::Rng;
use futures_util::future::{Either, join, select};

use super::{PLAYER, next};
use crate::faults::Call;
use crate::run::Run;
use crate::{audit, janitor, trees};

pub async fn play(run: &Run, rng: &mut Rng) {
    let (sim, host, deaf) = (&run.cluster.sim, run.cluster.host(), &run.cluster.servers[1]);
    let writer = farleaf::sim::connect(host.clone(), run.scenario.sizes.tuning()).await;
    let writer = writer.expect("connecting");
    let handle = trees::open_main(run, &writer, PLAYER).await.expect("opening");
    let (tree, mut own) = (run.main.witness(&handle, PLAYER), rng.fork());
    let mut put_every_other = async |first: usize| {
        for key in run.keys.iter().skip(first).step_by(2) {
            run.judge(Call::Allocates, tree.put(key, &run.fresh_value(&mut own)).await);
        }
    };
    put_every_other(0).await;
    let links = deaf.deafen();

    let sweeper = audit::connect(run).await;
    let meanwhile = async {
        sim.sleep(Duration::from_micros(300)).await;
        let stall = async {
            for _ in 0..rng.u8(1..4) {
                next(run, Mark::BlockOnOtherServer).await;
            }
            sim.sleep(Duration::from_nanos(rng.u64(..6000))).await;
            let mishap = Mishap::Stall(Duration::from_millis(2));
            host.process.set_fuse(Some(Fuse { pieces: 0, write_bytes: 1, mishap }));
            sim.sleep(Duration::from_micros(50)).await;
        };
        let (puts, stall) = (pin!(put_every_other(1)), pin!(stall));
        let first = select(puts, stall).await;
        links.iter().for_each(|link| link.fence());
        if let Either::Right(((), puts)) = first {
            puts.await;
        }
    };
    join(sweeper.sweep(janitor::options()), meanwhile).await.0.expect("a sweep with no fault");

    let report = handle.check().await.expect("a check with no fault");
    assert!(report.ok(), "check after a straggler's commit: {:?}", report.problems);
    join(writer.close(), sweeper.close()).await;
}
