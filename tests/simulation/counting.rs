//! What `gc` says is in use, when the trees that it reads are in need of repair.

use std::time::Duration;

use farleaf::sim::Tuning;
use farleaf_fabric::sim::{Pace, Simulation};
use futures_util::future::join_all;
use memory_server::pool::Geometry;

use crate::host::SimCluster;
use crate::model::NIC;
use crate::scenario::Sizes;
use crate::server::{QUEUED, Server};

const POOL_BYTES: u64 = 4 << 20;

#[test]
fn gc_adds_nothing_to_a_tree_after_counting_it() {
    for transactions in 1..40_u8 {
        let simulation = Simulation::new(transactions.into(), Pace::Nic(NIC));
        let sim = simulation.handle();
        let server = Server::start(&sim, 0, POOL_BYTES, Geometry::for_pool(POOL_BYTES), QUEUED);
        let cluster = SimCluster::new(sim, vec![server.clone()]);
        let tuning = Tuning { upkeep_period: Duration::from_secs(3600), ..Sizes::Tiny.tuning() };
        let ended = simulation.run(u64::MAX, async {
            // Transactions at once split the tree of decisions, and this client tells no parent.
            let careless = Tuning { repairs: false, ..tuning };
            let client = farleaf::sim::connect(cluster.host(), careless).await.unwrap();
            let tree = &client.open_tree("t").await.unwrap();
            let commit = |n| {
                client.transact(move |tx| async move {
                    tx.put(tree, [n, 0], "a").and_then(|()| tx.put(tree, [n, 1], "b"))
                })
            };
            join_all((0..transactions).map(commit)).await.into_iter().for_each(Result::unwrap);
            client.close().await;

            let client = farleaf::sim::connect(cluster.host(), tuning).await.unwrap();
            let report = client.gc().await.unwrap();
            client.close().await;
            let lent: u64 = server.block_sizes().into_iter().map(u64::from).sum();
            assert_eq!(
                (report.bytes_used, report.blocks_freed),
                (lent, 0),
                "{transactions} at once"
            );
        });
        ended.unwrap();
    }
}
