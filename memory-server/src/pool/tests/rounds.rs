//! A round of upkeep: who may run one, what it frees, and what a compaction withholds.

use std::sync::Arc;

use farleaf_common::block::{Lent, Returned};
use farleaf_common::control::upkeep::{Chore, Extent, Finding};
use farleaf_common::control::{Reply, Request};
use farleaf_common::ids::{NodeId, PoolId, SessionId};
use farleaf_fabric::memory::Memory;

use crate::pool::{Geometry, Identity, Pool};

const POOL_BYTES: u64 = 2 << 20;
const BEGIN: Chore = Chore::Begin { number: 0, is_strict: true, is_asked: true };

fn pool() -> (Pool, [SessionId; 2]) {
    let identity = Identity { pool: PoolId(1), node: NodeId(0), cluster: "c".into() };
    let memory = Arc::new(Memory::heap(POOL_BYTES));
    let mut pool = Pool::format(memory, Geometry::for_pool(POOL_BYTES), identity).unwrap();
    let sessions = [(); 2].map(|()| pool.open_session(None).unwrap().session);
    (pool, sessions)
}

fn lend(pool: &mut Pool, session: SessionId, size: u32, count: u32) -> Vec<Lent> {
    let Reply::Blocks { blocks, .. } = pool.handle(session, Request::Allocate { size, count })
    else {
        panic!()
    };
    blocks
}

fn free<'a>(pool: &mut Pool, session: SessionId, blocks: impl IntoIterator<Item = &'a Lent>) {
    let returned = |lent: &Lent| Returned { offset: lent.offset, tag: lent.incarnation.into() };
    pool.handle(session, Request::Free(blocks.into_iter().map(returned).collect()));
}

fn ask(pool: &mut Pool, session: SessionId, chore: Chore) -> Reply {
    pool.handle(session, Request::Chore(chore))
}

fn extents(reply: Reply) -> Vec<Extent> {
    let Reply::Found(Finding::Extents { extents, next: None }) = reply else { panic!("{reply:?}") };
    extents
}

fn starts_in(block: &Lent, stretches: &[Extent]) -> bool {
    stretches.iter().any(|it| block.offset.wrapping_sub(it.offset) < it.bytes.into())
}

#[test]
fn a_round_frees_only_older_blocks_and_only_once_everyone_has_passed_its_last_barrier() {
    let (mut pool, [owner, other]) = pool();
    let old = lend(&mut pool, other, 64, 4);
    let extent = |at: usize| Extent { offset: old[at].offset, bytes: 64 };
    assert_eq!(ask(&mut pool, owner, BEGIN), Reply::Found(Finding::Begun(1)));
    assert!(matches!(ask(&mut pool, other, BEGIN), Reply::Found(Finding::Busy(_))));
    ask(&mut pool, owner, Chore::Keep(vec![extent(0)]));
    ask(&mut pool, other, Chore::Spare(vec![extent(1)]));
    assert_eq!(extents(ask(&mut pool, owner, Chore::Leaks(0))), [extent(2), extent(3)]);
    free(&mut pool, other, &old[2..3]);
    assert_eq!(lend(&mut pool, other, 64, 1)[0].offset, old[2].offset);

    let reap = Chore::Reap(old.iter().map(|lent| lent.offset).collect());
    ask(&mut pool, owner, Chore::Barrier { is_last: true });
    for (session, barrier) in [(owner, 1), (other, 7), (other, 1)] {
        assert!(matches!(ask(&mut pool, owner, reap.clone()), Reply::Refused(_)));
        ask(&mut pool, session, Chore::Pass(barrier));
    }
    assert!(matches!(ask(&mut pool, other, reap.clone()), Reply::Found(Finding::Busy(_))));
    assert_eq!(ask(&mut pool, owner, reap), Reply::Swept { blocks: 1, bytes: 64 });
}

#[test]
fn a_round_ends_with_its_session_and_leaves_every_hole_as_it_was() {
    let (mut pool, [owner, other]) = pool();
    let blocks = lend(&mut pool, other, 256, 4000);
    free(&mut pool, other, blocks.iter().enumerate().filter(|(at, _)| at % 4 > 0).map(|it| it.1));
    let before = pool.figures();
    assert!(before.unusable > 700_000, "{before:?}");

    ask(&mut pool, owner, BEGIN);
    let closed = extents(ask(&mut pool, owner, Chore::Withhold { from: 0, wanted_bytes: 4096 }));
    let is_closed = |lent: &Lent| {
        closed.iter().any(|it| (it.offset..it.offset + u64::from(it.bytes)).contains(&lent.offset))
    };
    assert!(pool.figures().withheld > 0 && pool.figures().free == before.free);
    let rest = lend(&mut pool, other, 256, 8000);
    assert!(!rest.is_empty() && !rest.iter().any(is_closed));
    free(&mut pool, other, &rest);
    ask(&mut pool, owner, Chore::Shut);
    assert_eq!(lend(&mut pool, other, 256, 1), []);

    pool.finish(owner);
    let after = pool.figures();
    assert_eq!((after.free, after.unusable, after.withheld), (before.free, before.unusable, 0));
    assert_eq!(lend(&mut pool, other, 256, 1).len(), 1);
}

#[test]
fn a_compaction_may_follow_one_that_made_holes_or_was_overtaken_but_not_for_ever() {
    let (mut pool, [owner, other]) = pool();
    let blocks = lend(&mut pool, other, 256, 4000);
    free(&mut pool, other, blocks.iter().enumerate().filter(|(at, _)| at % 4 > 0).map(|it| it.1));
    let mut held = Vec::from_iter(blocks.into_iter().step_by(4));
    let mut compact = |pool: &mut Pool, moves: usize, written: u32| {
        ask(pool, owner, BEGIN);
        let closed = extents(ask(pool, owner, Chore::Withhold { from: 0, wanted_bytes: 4096 }));
        for block in held.iter_mut().filter(|block| starts_in(block, &closed)).take(moves) {
            let new = lend(pool, other, 256, 1)[0];
            free(pool, other, [&std::mem::replace(block, new)]);
        }
        (0..written).for_each(|_| drop(lend(pool, other, 256, 1)));
        ask(pool, owner, Chore::End { leaked_bytes: None });
        pool.figures().may_compact
    };
    assert!(compact(&mut pool, 0, 40), "a writer took holes meanwhile");
    let offered = [(); 6].map(|()| compact(&mut pool, 40, 0));
    assert_eq!(offered, [true, true, true, true, true, false]);
    lend(&mut pool, other, 256, 40);
    assert!(pool.figures().may_compact && !compact(&mut pool, 0, 0));
}

#[test]
fn a_compaction_spares_holes_for_its_blocks_after_one_that_withheld_them_all() {
    let (mut pool, [owner, other]) = pool();
    let (mut held, mut gaps, heap) = (Vec::new(), Vec::new(), pool.figures().free);
    while let [block] = lend(&mut pool, other, 1024, 1)[..] {
        // Only the first four stretches, which are the sparsest, have holes that these blocks fit.
        let is_early = (held.len() as u64 + 1) * 2048 < heap / 4;
        gaps.extend(lend(&mut pool, other, if is_early { 1024 } else { 768 }, 1));
        held.push(block);
    }
    free(&mut pool, other, &gaps);
    let mut compact = |pool: &mut Pool| {
        ask(pool, owner, BEGIN);
        let closed = extents(ask(pool, owner, Chore::Withhold { from: 0, wanted_bytes: 4096 }));
        for block in held.iter_mut().filter(|block| starts_in(block, &closed)) {
            if let [new] = lend(pool, other, 1024, 1)[..] {
                free(pool, other, [&std::mem::replace(block, new)]);
            }
        }
        ask(pool, owner, Chore::End { leaked_bytes: None });
        lend(pool, other, 32 << 10, 1).len()
    };
    assert_eq!(compact(&mut pool), 0);
    assert!(pool.figures().may_compact);
    assert_eq!(compact(&mut pool), 1);
}

#[test]
fn no_number_in_a_chore_makes_a_server_panic() {
    let numbers = [0, 1, 17, POOL_BYTES / 2, POOL_BYTES, u64::MAX - 15, u64::MAX];
    for (is_rebuilding, offset) in [false, true].into_iter().flat_map(|it| numbers.map(|n| (it, n)))
    {
        for bytes in [0, 16, 64, u32::MAX] {
            let (mut pool, [owner, _]) = pool();
            lend(&mut pool, owner, 64, 100);
            if is_rebuilding {
                pool = Pool::reopen_to_rebuild(pool.memory().clone(), offset).unwrap();
            }
            let (used, some) = (pool.figures().used, vec![Extent { offset, bytes }]);
            for chore in [
                Chore::Begin { number: offset, is_strict: true, is_asked: true },
                Chore::Idle(offset),
                Chore::Visitors(SessionId(offset)),
                Chore::Audit(some.clone()),
                Chore::Spare(some.clone()),
                Chore::Keep(some),
                Chore::Leaks(offset),
                Chore::Withhold { from: offset, wanted_bytes: bytes },
                Chore::Reopen,
                Chore::End { leaked_bytes: Some(offset) },
            ] {
                ask(&mut pool, owner, chore);
            }
            assert_eq!(pool.figures().used, used);
        }
    }
}
