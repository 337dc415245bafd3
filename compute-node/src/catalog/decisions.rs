//! The hidden tree of decisions: opening it, and clearing up after clients that died.

use std::sync::Arc;

use farleaf_common::probe::{Mark, mark};
use futures_util::future::BoxFuture;

use super::{Catalog, Job};
use crate::cluster::op::Cancel;
use crate::format::note::Ticket;
use crate::index::Index;
use crate::index::ledger::Registrar;
use crate::{Result, TreeOptions};

/// No user's tree can have this name.
pub(super) const DECISIONS: &str = "";

impl Registrar for Catalog {
    fn open_decisions(&self) -> BoxFuture<'_, Result<Arc<Index>>> {
        Box::pin(async {
            self.open_listed(DECISIONS, TreeOptions::new(), &Cancel::default()).await
        })
    }
}

impl Catalog {
    /// Finishes every other client's transactions, and removes their decisions. A client that is
    /// still at work would only have to run its transactions again.
    pub(super) async fn finish_transactions(&self, cancel: &Cancel) -> Result<()> {
        self.finish_tickets(&self.others_tickets(cancel).await?, true, cancel).await
    }

    pub(super) async fn others_tickets(&self, cancel: &Cancel) -> Result<Vec<Ticket>> {
        match self.find_listed(DECISIONS, cancel).await? {
            Some(decisions) => self.ledger.of_others(&decisions, cancel).await,
            None => Ok(Vec::new()),
        }
    }

    /// The same for those of the `earlier` tickets, which ascend, that have not moved on since.
    pub(super) async fn finish_stale(&self, earlier: Vec<Ticket>, job: &Job) -> Result<()> {
        let mut tickets = self.others_tickets(&job.cancel).await?;
        tickets.retain(|ticket| earlier.binary_search(ticket).is_ok());
        self.finish_tickets(&tickets, job.is_asked, &job.cancel).await
    }

    /// Unless it `is_thorough`, it leaves readers to undo the intents that did not commit.
    async fn finish_tickets(
        &self,
        tickets: &[Ticket],
        is_thorough: bool,
        cancel: &Cancel,
    ) -> Result<()> {
        if tickets.is_empty() {
            return Ok(());
        }
        // Each intent of a committed transaction was in place before this, so the scans meet it.
        let verdicts = self.ledger.decide_all(tickets).await?;
        let is_needed = is_thorough || verdicts.values().any(|&is_committed| is_committed);
        for name in self.list_trees(cancel.clone()).await?.into_iter().filter(|_| is_needed) {
            if let Some(tree) = self.find_tree(&name, cancel).await? {
                tree.resolve_all(&verdicts, cancel).await?;
            }
        }
        mark(Mark::DecisionsSwept);
        self.ledger.remove_all(tickets).await
    }

    /// Leaves the cluster for good.
    pub async fn close(&self) {
        self.ledger.leave().await;
        self.cluster.close().await;
    }
}
