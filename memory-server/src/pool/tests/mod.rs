mod copies;
mod heap;
mod notices;
mod rounds;
mod upgrade;

use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};

use farleaf_common::block::TAG_BITS;
use farleaf_common::control::{Grant, SessionState};
use farleaf_common::ids::{NodeId, PoolId};
use farleaf_common::redo::{Redo, SLOT_BYTES};

use super::*;

const TINY: Geometry = Geometry { page_bytes: 1024, lock_count: 4, log_slots: 2, max_sessions: 3 };

fn start(bytes: u64, geometry: Geometry) -> (Pool, Grant) {
    let identity = Identity { pool: PoolId(9), node: NodeId(2), cluster: "test".into() };
    let mut pool = Pool::format(Memory::heap(bytes).into(), geometry, identity).unwrap();
    let grant = pool.open_session(None).unwrap();
    (pool, grant)
}

fn allocate(pool: &mut Pool, session: SessionId, size: u32, count: u32) -> Vec<Lent> {
    match pool.handle(session, Request::Allocate { size, count }) {
        Reply::Blocks { blocks, .. } => blocks,
        other => panic!("{other:?}"),
    }
}

fn free(pool: &mut Pool, session: SessionId, blocks: &[Lent]) {
    let blocks = blocks.iter().map(|b| Returned { offset: b.offset, tag: b.incarnation.into() });
    assert_eq!(pool.handle(session, Request::Free(blocks.collect())), Reply::Done);
}

fn bytes(pool: &Pool, offset: u64, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    pool.memory().read(offset, &mut bytes).unwrap();
    bytes
}

fn image(block: Lent, fill: u8) -> Vec<u8> {
    [&block.incarnation.0.to_le_bytes()[..], &[fill; 56]].concat()
}

fn log(pool: &Pool, grant: Grant, slot: u64, target: u64, image: &[u8]) {
    let record = Redo { target, image }.encode(grant.session, slot);
    pool.memory().write(grant.log_offset + slot * SLOT_BYTES as u64, &record).unwrap();
}

#[test]
fn the_orders_of_one_request_are_served_in_turn_and_share_its_limits() {
    let (mut pool, Grant { session, .. }) = start(64 << 20, TINY);
    let mut counts = |orders: &[(u32, u32)]| {
        let orders = orders.iter().map(|&(size, count)| Order { size, count }).collect();
        match pool.handle(session, Request::AllocateMany(orders)) {
            Reply::Lots { lots, .. } => Some(Vec::from_iter(lots.iter().map(Vec::len))),
            _ => None,
        }
    };
    assert_eq!(counts(&[(64, 2), (0, 0), (32, u32::MAX), (64, 1)]).unwrap(), [2, 0, 8190, 0]);
    assert_eq!(counts(&[(1 << 20, 15), (512 << 10, 3), (32, 1)]).unwrap(), [15, 2, 0]);
    assert_eq!(counts(&[(64, 1), (u32::MAX, 1)]), None);
    assert_eq!(counts(&[(64, 1); MAX_ORDERS + 1]), None);
    assert_eq!(pool.blocks().count(), 8192 + 17);
}

#[test]
fn a_late_double_or_wild_free_does_nothing() {
    let (mut pool, Grant { session, .. }) = start(128 << 10, TINY);
    let old = allocate(&mut pool, session, 64, 1)[0];
    free(&mut pool, session, &[old, old]);
    let new = allocate(&mut pool, session, 64, 1)[0];
    assert_eq!(new.offset, old.offset);
    pool.memory().write(new.offset + 16, &new.incarnation.0.to_le_bytes()).unwrap();
    let wild = [0, new.offset + 16, new.offset + 64, 128 << 10, u64::MAX];
    free(&mut pool, session, &wild.map(|offset| Lent { offset, ..new }));
    free(&mut pool, session, &[old]);
    assert_eq!(pool.blocks().collect::<Vec<_>>(), [(new, 64)]);
}

#[test]
fn a_block_that_its_client_has_given_a_new_first_word_goes_by_that_word() {
    let (mut pool, Grant { session, .. }) = start(128 << 10, TINY);
    let lent = allocate(&mut pool, session, 64, 3);
    let [freed, kept, leaked] = [0, 1, 2].map(|at| {
        let reused = Lent { incarnation: Incarnation(1 << 63 | 77 << at), ..lent[at] };
        pool.memory().write(reused.offset, &image(reused, 1)).unwrap();
        reused
    });
    free(&mut pool, session, &lent);
    let mut pool = Pool::reopen(pool.memory().clone()).unwrap();
    assert_eq!(Vec::from_iter(pool.blocks()), [(freed, 64), (kept, 64), (leaked, 64)]);
    free(&mut pool, session, &[freed]);
    pool.handle(session, Request::BeginSweep);
    pool.handle(session, Request::Keep(vec![kept.offset]));
    assert_eq!(pool.handle(session, Request::FinishSweep), Reply::Swept { blocks: 1, bytes: 64 });
    assert_eq!(Vec::from_iter(pool.blocks()), [(kept, 64)]);
    assert_eq!(allocate(&mut pool, session, 64, 1)[0].incarnation.0, lent[2].incarnation.0 + 1);
}

#[test]
fn a_redo_record_may_aim_at_any_part_of_one_block() {
    let (mut pool, Grant { session, .. }) = start(128 << 10, TINY);
    let leaf = allocate(&mut pool, session, 2432, 2)[0];
    let cases = [(8, 64, 1), (1088, 576, 1), (2424, 8, 1), (2424, 16, 0), (2432 * 2, 8, 0)];
    for (fill, (within, len, replayed)) in (1..).zip(cases) {
        let (grant, target) = (pool.open_session(None).unwrap(), leaf.offset + within);
        let (before, image) = (bytes(&pool, target, len), vec![fill; len]);
        log(&pool, grant, 0, target, &image);
        assert_eq!(pool.finish(grant.session), replayed, "{len} bytes at {within}");
        assert_eq!(bytes(&pool, target, len), if replayed == 1 { image } else { before });
    }
    assert_eq!(pool.blocks().next(), Some((leaf, 2432)));
}

#[test]
fn no_incarnation_is_small_or_has_the_tag_zero() {
    let (mut pool, Grant { session, .. }) = start(128 << 10, TINY);
    assert_eq!(allocate(&mut pool, session, 16, 1)[0].incarnation.0, 0x4d3a_c1e7_9000_0001);
    let wrap = allocator::FIRST_INCARNATION + (1 << TAG_BITS);
    pool.store.set(NEXT_INCARNATION_AT, wrap - 1);
    let blocks = allocate(&mut pool, session, 16, 2);
    assert_eq!([blocks[0].incarnation.0, blocks[1].incarnation.0], [wrap - 1, wrap + 1]);
}

#[test]
fn a_session_is_finished_only_after_its_records_are_replayed() {
    let (mut pool, Grant { session: other, .. }) = start(128 << 10, TINY);
    let grant = pool.open_session(Some(42)).unwrap();
    let [node, dropped] = allocate(&mut pool, grant.session, 64, 2)[..] else { panic!() };
    log(&pool, grant, 0, node.offset, &image(node, 1));
    log(&pool, grant, 1, dropped.offset, &image(dropped, 2));
    free(&mut pool, other, &[dropped]);
    let reused = allocate(&mut pool, other, 64, 1)[0];

    let inquire = Request::Inquire(grant.session);
    let unfinished = Reply::Session(SessionState::Unfinished { pid: Some(42) });
    assert_eq!(pool.handle(other, inquire.clone()), unfinished);
    assert_eq!(pool.finish(grant.session), 1);
    assert_eq!(pool.handle(other, inquire), Reply::Session(SessionState::Finished));
    assert_eq!(bytes(&pool, node.offset, 64), image(node, 1));
    assert_eq!(bytes(&pool, dropped.offset, 64), image(reused, 0));
    assert!(matches!(pool.handle(grant.session, Request::BeginSweep), Reply::Refused(_)));

    let next = pool.open_session(None).unwrap();
    assert!(next.session > grant.session);
    log(&pool, next, 0, 0, &[3; 64]);
    log(&pool, next, 1, node.offset + 8, &[3; 64]);
    assert_eq!(pool.finish(next.session), 0, "a record may not reach outside one block");
}

#[test]
fn a_sweep_runs_alone_and_frees_only_what_is_not_kept() {
    let (mut pool, Grant { session, .. }) = start(128 << 10, TINY);
    let crashed = pool.open_session(None).unwrap().session;
    let third = pool.open_session(None).unwrap().session;
    assert_eq!(pool.open_session(None), Err(NotAdmitted::Full(3)));
    let [kept, leaked] = allocate(&mut pool, crashed, 64, 2)[..] else { panic!() };
    pool.memory().write(leaked.offset, &image(leaked, 5)).unwrap();
    for request in [Request::BeginSweep, Request::Keep(vec![]), Request::FinishSweep] {
        assert!(matches!(pool.handle(session, request), Reply::Refused(_)));
    }
    pool.finish(crashed);
    pool.finish(third);

    assert_eq!(pool.handle(session, Request::BeginSweep), Reply::Done);
    assert_eq!(pool.open_session(None), Err(NotAdmitted::Sweeping));
    assert_eq!(pool.handle(session, Request::Keep(vec![kept.offset, u64::MAX])), Reply::Done);
    let fresh = allocate(&mut pool, session, 64, 1)[0];
    assert_eq!(pool.handle(session, Request::FinishSweep), Reply::Swept { blocks: 1, bytes: 64 });
    assert_eq!(pool.blocks().collect::<Vec<_>>(), [(kept, 64), (fresh, 64)]);
    assert_eq!(bytes(&pool, leaked.offset, 64), [0; 64]);

    assert_eq!(pool.handle(session, Request::BeginSweep), Reply::Done);
    pool.finish(session);
    assert!(pool.open_session(None).is_ok());
    assert_eq!(pool.info().used_bytes, 128);
}

#[test]
fn a_server_killed_between_any_two_stores_loses_nothing() {
    for fuel in 0.. {
        let (mut pool, grant) = start(64 << 10, TINY);
        let node = allocate(&mut pool, grant.session, 64, 1)[0];
        log(&pool, grant, 1, node.offset, &image(node, 7));
        let (mut held, mut last_block, mut last_session) = (vec![node], node, grant.session);
        pool.store.fuel.set(fuel);
        let survived = catch_unwind(AssertUnwindSafe(|| {
            last_session = pool.open_session(Some(1)).unwrap().session;
            for size in [64, 1088, 16, 3000] {
                let blocks = allocate(&mut pool, last_session, size, 3);
                last_block = blocks[2];
                let keep = usize::from(size < 100);
                held.extend(&blocks[..keep]);
                free(&mut pool, last_session, &blocks[keep..]);
            }
            pool.finish(grant.session);
        }));

        let mut pool = Pool::reopen(pool.memory().clone()).unwrap();
        pool.unfinished().into_iter().for_each(|session| _ = pool.finish(session));
        assert_eq!(bytes(&pool, node.offset, 64), image(node, 7), "after {fuel} stores");
        let session = pool.open_session(None).unwrap().session;
        let fresh = allocate(&mut pool, session, 64, 1)[0];
        assert!(session > last_session && fresh.incarnation > last_block.incarnation);
        pool.handle(session, Request::BeginSweep);
        pool.handle(session, Request::Keep(held.iter().map(|block| block.offset).collect()));
        pool.handle(session, Request::FinishSweep);
        held.sort_by_key(|block| block.offset);
        assert_eq!(pool.blocks().map(|(block, _)| block).collect::<Vec<_>>(), held);
        free(&mut pool, session, &held);
        assert_eq!(pool.info().free_bytes, start(64 << 10, TINY).0.info().free_bytes);
        if survived.is_ok() {
            assert!(fuel > 60);
            break;
        }
    }
}

#[test]
fn a_pool_with_any_word_of_its_tables_damaged_is_refused_untouched_or_still_usable() {
    let mut random = fastrand::Rng::with_seed(2);
    for _ in 0..3000 {
        let (mut pool, Grant { session, .. }) = start(64 << 10, TINY);
        for size in [16, 1088, 64] {
            allocate(&mut pool, session, size, 5);
        }
        let at = random.u64(..pool.layout.logs / 8) * 8;
        let noise = [1 << random.u32(..64), random.u64(..)][random.usize(..2)];
        pool.store.set(at, pool.store.get(at) ^ noise);
        let before = bytes(&pool, 0, 64 << 10);
        match Pool::reopen(pool.memory().clone()) {
            Err(_) => assert_eq!(bytes(&pool, 0, 64 << 10), before),
            Ok(mut pool) => {
                let session = pool.open_session(None).unwrap().session;
                pool.unfinished()
                    .into_iter()
                    .filter(|s| *s != session)
                    .for_each(|s| _ = pool.finish(s));
                allocate(&mut pool, session, 48, 1000);
                pool.handle(session, Request::BeginSweep);
                pool.handle(session, Request::FinishSweep);
                assert_eq!(pool.info().used_bytes, 0);
            }
        }
    }
}
