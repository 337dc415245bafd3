//! Asking servers for blocks, and making room when they have none.

use std::collections::BTreeMap;
use std::sync::Arc;

use farleaf_common::block::{Lent, block_size};
use farleaf_common::control::{MAX_ORDERS, Order, Reply, Request, Version};
use farleaf_common::ids::RegionId;
use farleaf_common::probe::{Mark, mark};
use farleaf_fabric::{Shared, log};
use futures_util::FutureExt;
use futures_util::future::join_all;

use super::blocks::Placement;
use super::op::Op;
use super::region::Region;
use super::session::Session;
use super::shelves::{Limits, Refill};
use super::{CATALOG_REGION, Cluster};
use crate::{Error, Result};

impl Session {
    /// Asks for `orders`, of which a server of the first version takes only one.
    async fn lease(self: &Arc<Self>, region: &Region, orders: &[Order]) -> Result<Vec<Vec<Lent>>> {
        let request = match *orders {
            [Order { size, count }] => Request::Allocate { size, count },
            _ => Request::AllocateMany(orders.to_vec()),
        };
        let (lots, free_bytes) = match self.call(request).await? {
            Reply::Blocks { blocks, free_bytes } => (vec![blocks], free_bytes),
            Reply::Lots { lots, free_bytes } => (lots, free_bytes),
            _ => return Err(self.bad_reply()),
        };
        if lots.len() != orders.len() {
            return Err(self.bad_reply());
        }
        region.set_free_bytes(free_bytes);
        self.share.set_free_bytes(free_bytes);
        Ok(lots)
    }
}

impl Cluster {
    /// Joins the request for blocks of `size` that is under way, or starts one. It outlasts its
    /// callers, so that the blocks in its reply are never lost.
    pub(super) fn refill(
        self: &Arc<Self>,
        region: &Arc<Region>,
        session: &Arc<Session>,
        size: u32,
    ) -> Shared<Refill> {
        let limits = Limits {
            allowance: session.allowance(),
            blocks_of_a_size: self.tuning.max_lease_blocks,
            sizes: if session.version() == Version::First { 1 } else { MAX_ORDERS },
        };
        let mut is_new = false;
        let refill = session.shelves.refill(size, limits, |orders, surplus| {
            let (region, session) = (region.clone(), session.clone());
            let refill: Refill = Box::pin(async move {
                session.return_leases(&surplus);
                match session.lease(&region, &orders).await {
                    Ok(lots) => {
                        let (dry, stale) = session.shelves.deliver(&orders, lots);
                        session.return_leases(&stale);
                        Ok(dry)
                    }
                    Err(error) => {
                        session.shelves.deliver(&orders, Vec::new());
                        Err(error)
                    }
                }
            });
            is_new = true;
            Shared::new(refill)
        });
        if is_new {
            self.spawn(refill.clone().map(drop));
        }
        refill
    }

    /// Tries to have a block at hand for each of `bytes`, in one round trip.
    pub async fn stock_up(self: &Arc<Self>, op: &Op, bytes: Vec<usize>) {
        let mut wanted = BTreeMap::<RegionId, BTreeMap<u32, u32>>::new();
        for size in bytes.into_iter().map(|bytes| block_size(bytes as u32)) {
            let Some(region) = self.choose(Placement::Anywhere) else { return };
            *wanted.entry(region.id).or_default().entry(size).or_default() += 1;
        }
        let stock = async |(region, counts): (RegionId, BTreeMap<u32, u32>)| {
            self.connect(op, region).await.ok()?;
            let region = self.region(region)?;
            let session = region.session()?;
            let shelves = &session.shelves;
            counts.iter().for_each(|(&size, &count)| shelves.expect(size, count));
            // The first may have been asked for already, with a lower count.
            for _ in 0..2 {
                let sizes = counts.keys().copied();
                let short =
                    sizes.filter(|&size| !shelves.has_enough(size) && !shelves.is_dry(size));
                let refills = Vec::from_iter(short.map(|size| self.refill(region, &session, size)));
                let refilled = op.while_wanted(self, join_all(refills)).await.ok()?;
                refilled.iter().all(Result::is_ok).then_some(())?;
            }
            Some(())
        };
        join_all(wanted.into_iter().map(stock)).await;
    }

    /// Leases blocks of `size` from the first server that has any.
    pub async fn restock(self: &Arc<Self>, op: &Op, size: u32, placement: Placement) -> Result<()> {
        let chosen = self.choose(placement).map(|region| region.id);
        let mut regions: Vec<_> = self.candidates(placement).cloned().collect();
        regions.sort_by_key(|region| (region.session().is_none(), Some(region.id) != chosen));
        let mut failure = None;
        for region in regions {
            let refilled = async {
                self.connect(op, region.id).await?;
                let session = region.new_session()?;
                if session.shelves.has_enough(size) {
                    return Ok(true);
                }
                self.send_frees(&region);
                let dry = op.while_wanted(self, self.refill(&region, &session, size)).await??;
                Ok(!dry.contains(&size))
            };
            match refilled.await {
                Ok(true) => return Ok(()),
                Ok(false) => {}
                Err(Error::DataLost { .. }) if region.id != CATALOG_REGION => {}
                Err(error) => failure = Some(error),
            }
        }
        Err(failure.unwrap_or_else(|| {
            mark(Mark::PoolFull);
            Error::PoolFull { bytes: size, holders: "no upkeep was tried".into() }
        }))
    }

    /// Makes what room this client can: gives back its spare blocks, has the other clients give
    /// back theirs, and looks for new servers.
    pub async fn scrape(self: &Arc<Self>, op: &Op) {
        let scrape = async |region| {
            self.give_back(region).await;
            self.recall(op, region).await;
        };
        join_all(self.all_regions().map(scrape)).await;
        if let Ok(directory) = self.directory()
            && let Err(error) = directory.learn_regions().await
        {
            log!(debug, %error, "cannot look for new servers");
        }
    }
}
