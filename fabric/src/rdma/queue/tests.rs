use std::pin::pin;
use std::task::Context;

use super::*;
use crate::CasTarget;
use crate::memory::LockTable;
use crate::rdma::model::{LOCK_COUNT, Model, POOL_BYTES, TARGET};

const TINY: Limits = Limits { depth: 4, inline_bytes: 28, staging_bytes: 1024 };

fn push(queue: &mut Queue, verbs: &[Verb]) -> usize {
    queue.push(&TARGET, verbs).unwrap().unwrap()
}

fn collect(queue: &mut Queue, slot: usize, verbs: &mut [Verb]) -> Poll<Result<(), FabricError>> {
    queue.collect(slot, CasOrder::default(), verbs)
}

#[test]
fn batches_share_a_chain_and_each_has_one_completion() {
    let mut queue = Queue::new(Limits { depth: 16, ..TINY });
    let staging = Memory::heap(TINY.staging_bytes);
    for _ in 0..2 {
        let slot = Verb::Write { offset: 0, from: &[1; 32] };
        let commit = Verb::Write { offset: 32, from: &[2; 8] };
        let unlock = Verb::Cas { target: CasTarget::Lock(1), expect: 1, swap: 0, found: &mut 0 };
        push(&mut queue, &[slot, commit, unlock]);
    }
    let shape = |request: Request| (matches!(request.local, Local::Inline(_)), request.signalled);
    let chain: Vec<_> = queue.launch(&staging).map(shape).collect();
    assert_eq!(chain, [(false, false), (true, false), (false, true)].repeat(2));
}

/// The model refuses more requests than its depth, and reads the ring as late as it may.
#[test]
fn batches_of_any_size_act_as_they_do_on_plain_memory() {
    for seed in 0..200 {
        let mut random = fastrand::Rng::with_seed(seed);
        let nic = Model::new(TINY);
        let plain = Memory::heap(POOL_BYTES + u64::from(LOCK_COUNT) * 8);
        let locks = LockTable { offset: POOL_BYTES, count: LOCK_COUNT };
        let shapes: Vec<Vec<(u8, u64, Vec<u8>)>> = (0..12)
            .map(|_| {
                let verb = |random: &mut fastrand::Rng| {
                    let most = [2, 8, 400][random.usize(..3)];
                    let bytes = (0..random.usize(..most) * 8).map(|_| random.u8(..2)).collect();
                    (random.u8(..4), random.u64(..64) * 8, bytes)
                };
                (0..random.usize(..12)).map(|_| verb(&mut random)).collect()
            })
            .collect();
        let outputs = || -> Vec<Vec<(Vec<u8>, u64)>> {
            shapes.iter().map(|batch| batch.iter().map(|v| (v.2.clone(), 9)).collect()).collect()
        };
        let (mut expected, mut got) = (outputs(), outputs());
        for (shape, output) in shapes.iter().zip(&mut expected) {
            plain.run(locks, &mut verbs(shape, output)).unwrap();
        }

        let fabric = nic.fabric(TARGET);
        let mut batches: Vec<_> = shapes.iter().zip(&mut got).map(|(s, o)| verbs(s, o)).collect();
        let all = batches.iter_mut().map(|verbs| crate::run(&fabric, verbs));
        crate::drive::block_on(futures_util::future::try_join_all(all)).unwrap();
        assert_eq!(got, expected, "seed {seed}");
    }

    fn verbs<'a>(shape: &'a [(u8, u64, Vec<u8>)], out: &'a mut [(Vec<u8>, u64)]) -> Vec<Verb<'a>> {
        let pairs = shape.iter().zip(out);
        pairs
            .map(|(&(kind, offset, ref from), (into, found))| {
                let lock = CasTarget::Lock(offset as u32 / 8 % LOCK_COUNT);
                match kind {
                    0 => Verb::Read { offset, into },
                    1 => Verb::Write { offset, from },
                    2 => Verb::Cas { target: CasTarget::Pool(offset), expect: 0, swap: 7, found },
                    _ => Verb::Cas { target: lock, expect: 0, swap: offset, found },
                }
            })
            .collect()
    }
}

#[test]
fn an_abandoned_batch_still_runs_and_gives_its_slot_back() {
    let nic = Model::new(TINY);
    let fabric = nic.fabric(TARGET);
    for round in 1..=20 {
        let verbs = &mut [Verb::Write { offset: 0, from: &[round; 4096] }];
        let polled = pin!(crate::run(&fabric, verbs)).poll(&mut Context::from_waker(Waker::noop()));
        assert!(polled.is_pending());
        let mut last = [0; 8];
        let read = &mut [Verb::Read { offset: 4088, into: &mut last }];
        crate::drive::block_on(crate::run(&fabric, read)).unwrap();
        assert_eq!(last, [round; 8]);
    }
    assert_eq!(nic.queue.lock().batches.len(), 2);
}

#[test]
fn a_batch_with_one_bad_verb_queues_nothing() {
    let mut queue = Queue::new(TINY);
    for bad in [
        Verb::Write { offset: POOL_BYTES, from: &[0; 8] },
        Verb::Write { offset: u64::MAX - 7, from: &[0; 16] },
        Verb::Write { offset: 4, from: &[0; 8] },
        Verb::Read { offset: 0, into: &mut [0; 12] },
        Verb::Cas { target: CasTarget::Lock(LOCK_COUNT), expect: 0, swap: 1, found: &mut 0 },
    ] {
        let verbs = [Verb::Write { offset: 0, from: &[1; 8] }, bad];
        assert_eq!(queue.push(&TARGET, &verbs), Err(FabricError::OutOfBounds));
        assert!(!queue.is_busy());
    }
}

#[test]
fn a_failure_spares_only_what_had_completed() {
    let (mut queue, staging) = (Queue::new(TINY), Memory::heap(TINY.staging_bytes));
    let verbs = &mut [Verb::Write { offset: 0, from: &[1; 8] }];
    let (first, second) = (push(&mut queue, verbs), push(&mut queue, verbs));
    assert_eq!(queue.launch(&staging).len(), 2);
    assert!(collect(&mut queue, second, verbs).is_pending());
    queue.wake_later(second, Waker::noop());
    let mut woken = Vec::new();
    queue.complete(0, &staging, &mut woken);
    queue.fail("gone", &mut woken);
    assert_eq!((woken.len(), queue.is_busy()), (1, false));
    assert_eq!(collect(&mut queue, first, verbs), Poll::Ready(Ok(())));
    assert_eq!(
        collect(&mut queue, second, verbs),
        Poll::Ready(Err(FabricError::Failed("gone".into())))
    );
    assert_eq!(queue.push(&TARGET, verbs), Err(FabricError::Closed));
}

#[test]
fn each_batch_has_a_deadline_of_its_own() {
    let (mut queue, staging) = (Queue::new(TINY), Memory::heap(TINY.staging_bytes));
    let (start, second) = (Instant::now(), Duration::from_secs(1));
    let verbs = &[Verb::Write { offset: 0, from: &[1; 8] }];
    push(&mut queue, verbs);
    assert!(!queue.is_overdue(start, 2 * second));
    push(&mut queue, verbs);
    assert!(!queue.is_overdue(start + second, 2 * second));
    assert_eq!(queue.launch(&staging).len(), 2);
    queue.complete(0, &staging, &mut Vec::new());
    assert!(!queue.is_overdue(start + 2 * second, 2 * second));
    assert!(queue.is_overdue(start + 3 * second, 2 * second));
}
