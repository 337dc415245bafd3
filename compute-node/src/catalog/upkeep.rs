//! What a client does in the background: gives memory back, and keeps up with the cluster.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Weak};

use farleaf_fabric::log;

use super::Catalog;
use crate::cluster::Cluster;

/// Every this many periods unused leases go back, and the servers and open trees are looked up.
const REFRESH_PERIODS: u32 = 10;

pub(super) fn start(catalog: &Arc<Catalog>) {
    let host = &catalog.cluster.host;
    host.spawn(Box::pin(give_back(Arc::downgrade(catalog))));
    host.spawn(Box::pin(keep_up(Arc::downgrade(catalog))));
}

/// Waits for the next round, holding nothing, and returns the catalog unless the client is gone.
async fn next_round(catalog: &Weak<Catalog>) -> Option<Arc<Catalog>> {
    let period =
        |cluster: &Cluster| cluster.host.sleep(cluster.tuning.upkeep_period * REFRESH_PERIODS);
    let sleep = period(&catalog.upgrade()?.cluster);
    sleep.await;
    catalog.upgrade().filter(|catalog| !catalog.cluster.is_closing())
}

async fn give_back(catalog: Weak<Catalog>) {
    while let Some(catalog) = next_round(&catalog).await {
        let cluster = &catalog.cluster;
        for region in cluster.all_regions().filter(|_| catalog.sweeps.load(SeqCst) == 0) {
            region.session().inspect(|session| cluster.free_spares(session, false));
            cluster.send_frees(region);
            if let Some(session) = region.session() {
                session.check_control();
                session.return_leases(&session.shelves.clear(false));
                session.report_idle();
            } else if !region.frees.is_empty() {
                drop(cluster.open_once(region));
            }
            region.free_lost_session();
        }
    }
}

async fn keep_up(catalog: Weak<Catalog>) {
    let mut last_problem = None;
    while let Some(catalog) = next_round(&catalog).await {
        if catalog.sweeps.load(SeqCst) > 0 {
            continue;
        }
        let problem = catalog.refresh().await.err().map(|error| error.to_string());
        catalog.notice_dropped_trees().await;
        match &problem {
            None => catalog.tend(),
            Some(_) if problem == last_problem || catalog.cluster.is_closing() => {}
            Some(error) => log!(warn, error, "cannot bring the list of servers up to date"),
        }
        last_problem = problem;
    }
}
