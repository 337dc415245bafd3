//! Real verbs. Soft-RoCE has no on-chip memory, so a second region stands in for the chip.

use std::net::Ipv4Addr;

use farleaf_common::control::{FabricKind, Grant, ServerInfo};
use farleaf_common::ids::{NodeId, PoolId, SessionId};

use super::*;
use crate::drive::block_on;
use crate::net::NetOptions;
use crate::rdma::ProblemKind;
use crate::rdma::choose::ControlPath;
use crate::{CasTarget, Fabric, FabricError, Verb, run};

const POOL_BYTES: u64 = 4 << 20;
const LOCKS: LockTable = LockTable { offset: 8192, count: 1024 };
const HERE: IpAddr = IpAddr::V4(Ipv4Addr::LOCALHOST);

struct Rig {
    server: Server,
    pool: Arc<Memory>,
    info: ServerInfo,
}

impl Rig {
    fn new() -> Self {
        Self::marking(Traffic::default())
    }

    fn marking(traffic: Traffic) -> Self {
        let pool = private_memory(POOL_BYTES).unwrap();
        let nic = Nic::open(&Selection::default(), HERE, traffic).unwrap();
        let info = ServerInfo {
            group: None,
            node: NodeId(0),
            cluster: String::new(),
            pool: PoolId(fastrand::u64(1..)),
            address: String::new(),
            fabrics: vec![FabricKind::Rdma],
            pages: String::new(),
            locks_on_chip: false,
            pool_bytes: POOL_BYTES,
            used_bytes: 0,
            free_bytes: 0,
            sessions: 0,
        };
        Self { server: nic.serve(pool.clone(), LOCKS, false).unwrap(), pool, info }
    }

    fn chip(&self, register: fn(&Arc<Context>, Arc<Memory>) -> Result<Region, Problem>) -> Table {
        let memory = private_memory(u64::from(LOCKS.count) * 8).unwrap();
        let region = register(&self.server.nic.context, memory).unwrap();
        Table { window: region.window(), _memory: Box::new(region) }
    }

    fn connect(&self, session: u64) -> Result<(Box<dyn Fabric>, Attachment), Problem> {
        let path = ControlPath { local: HERE, remote: HERE };
        let advert = self.server.advert();
        let (dialing, offer) = Dialing::start(&self.info, &advert, path, &NetOptions::default())?;
        let (attachment, answer) = self.server.attach(&offer)?;
        let grant = Grant {
            session: SessionId(session),
            lock_count: LOCKS.count,
            log_offset: 0,
            log_slots: 1,
            roots_offset: 0,
        };
        Ok((Box::new(dialing.finish(&self.info, &grant, &answer)?), attachment))
    }

    /// Takes a lock, and says what the pool's own copy of it then holds.
    fn lock_in_pool(&self, fabric: &dyn Fabric, session: u64) -> u64 {
        let mut found = 1;
        let lock =
            Verb::Cas { target: CasTarget::Lock(5), expect: 0, swap: session, found: &mut found };
        block_on(run(fabric, &mut [lock])).unwrap();
        assert_eq!(found, 0);
        self.pool.cas(LOCKS.offset + 5 * 8, 0, 0).unwrap()
    }
}

#[test]
#[ignore = "needs the Soft-RoCE guest"]
fn guest_a_fenced_client_writes_nothing() {
    let rig = Rig::new();
    let (fabric, attachment) = rig.connect(1).unwrap();
    let write = |byte| {
        let write = Verb::Write { offset: 1 << 20, from: &[byte; 8] };
        block_on(run(&*fabric, &mut [write, Verb::Read { offset: 0, into: &mut [0; 8] }]))
    };
    write(1).unwrap();
    attachment.fence();
    assert!(matches!(write(2), Err(FabricError::Failed(_))));
    let from_another_queue_pair = std::thread::scope(|scope| scope.spawn(|| write(3)).join());
    assert_eq!(from_another_queue_pair.unwrap(), Err(FabricError::Closed));
    assert_eq!(rig.pool.cas(1 << 20, 0, 0), Ok(u64::from_le_bytes([1; 8])));
}

#[test]
#[ignore = "needs the Soft-RoCE guest"]
fn guest_a_chip_is_used_only_if_it_passes_the_test_at_start() {
    let rig = Rig::new();
    assert!(rig.server.nic.tested(Ok(rig.chip(Region::local))).is_none());
    *rig.server.chip.lock() = rig.server.nic.tested(Ok(rig.chip(Region::shared)));
    assert!(rig.server.locks_on_chip());
    let (fabric, _attachment) = rig.connect(7).unwrap();
    assert_eq!(rig.lock_in_pool(&*fabric, 7), 0);
}

#[test]
#[ignore = "needs the Soft-RoCE guest"]
fn guest_a_chip_that_fails_a_client_is_given_up_once_nobody_uses_it() {
    let rig = Rig::new();
    let chip = Arc::new(rig.chip(Region::local));
    *rig.server.chip.lock() = Some(chip.clone());
    let other_session = chip;

    for _ in 0..2 {
        let problem = rig.connect(7).err().unwrap();
        assert!(problem.to_string().contains("--host-locks"), "{problem}");
        assert!(problem.kind == ProblemKind::Passing && rig.server.locks_on_chip());
    }
    drop(other_session);
    let (fabric, _attachment) = rig.connect(8).unwrap();
    assert!(!rig.server.locks_on_chip());
    assert_eq!(rig.lock_in_pool(&*fabric, 8), 8);
}

#[test]
#[ignore = "needs the Soft-RoCE guest"]
fn guest_an_offer_for_an_endpoint_that_was_not_advertised_is_refused() {
    let rig = Rig::new();
    let path = ControlPath { local: HERE, remote: HERE };
    let (_, offer) =
        Dialing::start(&rig.info, &rig.server.advert(), path, &NetOptions::default()).unwrap();
    let mut offer = Offer::decode(&offer).unwrap();
    offer.calls[0].to.port += 1;
    let problem = rig.server.attach(&offer.encode()).err().unwrap();
    assert!(problem.kind == ProblemKind::Passing && problem.cause.contains("port 2"), "{problem}");
}

#[test]
#[ignore = "needs the Soft-RoCE guest"]
fn guest_both_ends_mark_their_packets_as_the_server_was_told() {
    let traffic = Traffic { class: 106, service_level: 3, partition: 0xffff };
    let rig = Rig::marking(traffic);
    let (fabric, attachment) = rig.connect(7).unwrap();
    assert_eq!(rig.lock_in_pool(&*fabric, 7), 7);
    assert_eq!(attachment.pairs.lock()[0].traffic_class(), 106);

    let path = ControlPath { local: HERE, remote: HERE };
    let (dialing, _) =
        Dialing::start(&rig.info, &rig.server.advert(), path, &NetOptions::default()).unwrap();
    let (own, route) = &dialing.pairs[0];
    own.pair.connect(Side::Client, *route, own.pair.id(), dialing.terms).unwrap();
    assert_eq!(own.pair.traffic_class(), 106);

    let outside = Nic::open(&Selection::default(), HERE, Traffic { partition: 0x8001, ..traffic });
    let problem = outside.err().unwrap().to_string();
    assert!(problem.contains("partition 0x8001") && problem.ends_with("0xffff"), "{problem}");
}
