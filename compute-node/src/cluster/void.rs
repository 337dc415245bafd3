//! What stands in for the server of a node that has been drained.
//!
//! Caches and hints may name its blocks long after it has stopped. They read as freed memory does,
//! so whoever follows such a pointer asks the parent, as after any merge.

use std::future::ready;
use std::sync::Arc;
use std::task::{Context, Poll};

use farleaf_common::control::{
    FabricKind, Grant, Notice, Reply, Request, ServerInfo, SessionState, Version,
};
use farleaf_common::ids::SessionId;
use farleaf_fabric::{
    BoxFuture, Connection, Control, Fabric, FabricError, Posted, SessionEnded, Ticket, Verb,
};

use super::region::Region;

struct Void;

pub(super) fn connection(region: &Region) -> Connection {
    let server = ServerInfo {
        node: region.node,
        cluster: String::new(),
        pool: region.pool,
        address: String::new(),
        fabrics: Vec::new(),
        pages: String::new(),
        locks_on_chip: false,
        pool_bytes: 0,
        used_bytes: 0,
        free_bytes: 0,
        sessions: 1,
        group: None,
    };
    let session = SessionId(1);
    let grant = Grant { session, lock_count: 64, log_offset: 0, log_slots: 1, roots_offset: 0 };
    let (fabric, control) = (Arc::new(Void), Box::new(Void));
    Connection { server, version: Version::First, grant, fabric, control }
}

impl Fabric for Void {
    fn kind(&self) -> FabricKind {
        FabricKind::Tcp
    }

    fn post(&self, verbs: &mut [Verb<'_>]) -> Result<Posted, FabricError> {
        for verb in verbs {
            match verb {
                Verb::Read { into, .. } => into.fill(0),
                Verb::Cas { expect, found, .. } => **found = *expect,
                Verb::Write { .. } => {}
            }
        }
        Ok(Posted::Done)
    }

    fn poll(
        &self,
        _: Ticket,
        _: &mut [Verb<'_>],
        _: &mut Context<'_>,
    ) -> Poll<Result<(), FabricError>> {
        Poll::Ready(Err(FabricError::Closed))
    }

    fn abandon(&self, _: Ticket) {}

    fn close(&self) {}
}

impl Control for Void {
    fn call(&self, request: Request) -> BoxFuture<Result<Reply, SessionEnded>> {
        Box::pin(ready(Ok(match request {
            // These may have been meant for the server, just before the news came.
            Request::Allocate { .. } => Reply::Blocks { blocks: Vec::new(), free_bytes: 0 },
            Request::Inquire(_) => Reply::Session(SessionState::Finished),
            Request::Free(_) => Reply::Done,
            _ => Reply::Refused("it has been drained".into()),
        })))
    }

    fn next_notice(&self, _: Notice) -> BoxFuture<Option<Notice>> {
        Box::pin(ready(None))
    }

    fn is_open(&self) -> bool {
        true
    }

    fn close(&self) -> BoxFuture<()> {
        Box::pin(ready(()))
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    #[test]
    fn a_request_for_blocks_finds_none_and_is_no_error() {
        let reply = Void.call(Request::Allocate { size: 64, count: 1 }).now_or_never();
        assert!(matches!(reply, Some(Ok(Reply::Blocks { blocks, .. })) if blocks.is_empty()));
    }
}
