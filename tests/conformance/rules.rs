//! The rules, each named for what it promises.

use std::future::poll_fn;
use std::pin::pin;
use std::task::Poll;
use std::time::Duration;

use farleaf_common::block::MAX_BLOCK_BYTES;
use farleaf_common::control::{Reply, Request, SessionState};
use farleaf_fabric::CasTarget::{Lock, Pool};
use farleaf_fabric::{FabricError, Posted, Verb};
use futures_util::future::{join, join_all};

use super::Rig;

fn pattern(seed: u64, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fastrand::Rng::with_seed(seed).fill(&mut bytes);
    bytes
}

pub async fn reads_give_back_what_was_written_at_any_size_and_place(rig: &Rig) {
    const AREA: usize = 72 << 10;
    let session = rig.connect().await;
    let base = session.allocate(AREA).await;
    let mut expected = vec![0; AREA];
    let sizes = [8, 16, 56, 64, 72, 256, 1088, 4096, 4104, 32 << 10, (64 << 10) + 8, 264, 24];
    for (len, at) in sizes.into_iter().zip((8..).step_by(24)) {
        let bytes = pattern(len as u64, len);
        session.write(base + at as u64, &bytes).await;
        expected[at..at + len].copy_from_slice(&bytes);
        assert!(session.read(base + at as u64, len).await == bytes, "{len} bytes");
        let around = session.read(base + at as u64 - 8, len + 16).await;
        assert!(around == expected[at - 8..at + len + 8], "{len} bytes spilled over");
    }
    assert!(session.read(base, AREA).await == expected);
}

pub async fn a_verb_may_be_as_long_as_the_largest_block(rig: &Rig) {
    let (session, len) = (rig.connect().await, MAX_BLOCK_BYTES as usize - 8);
    let offsets = join_all((0..4).map(|_| session.allocate(len))).await;
    // Together these overflow any socket's buffers in both directions at once.
    join_all(offsets.iter().map(async |&offset| {
        let (from, mut first, mut second) = (pattern(offset, len), vec![0; len], vec![0; len]);
        let reads = [&mut first, &mut second].map(|into| Verb::Read { offset, into });
        let mut verbs =
            Vec::from_iter([Verb::Write { offset, from: &from }].into_iter().chain(reads));
        session.run(&mut verbs).await.unwrap();
        assert!(first == from && second == from);
    }))
    .await;
}

pub async fn a_batch_may_have_any_number_of_verbs(rig: &Rig) {
    let session = rig.connect().await;
    session.run(&mut []).await.unwrap();
    for count in [1, 33, 1500] {
        let (base, bytes) = (session.allocate(count * 8).await, pattern(count as u64, count * 8));
        let offsets = || (base..).step_by(8);
        let mut back = vec![0; count * 8];
        let writes =
            offsets().zip(bytes.chunks(8)).map(|(offset, from)| Verb::Write { offset, from });
        let reads =
            offsets().zip(back.chunks_mut(8)).map(|(offset, into)| Verb::Read { offset, into });
        session.run(&mut Vec::from_iter(writes.chain(reads))).await.unwrap();
        assert!(back == bytes, "a batch of {count} writes and as many reads");
    }
}

pub async fn any_number_of_batches_may_be_in_flight(rig: &Rig) {
    let (session, bytes) = (rig.connect().await, pattern(0, 32 << 10));
    let base = session.allocate(bytes.len()).await;
    session.write(base, &bytes).await;
    join_all((0..2000).map(async |n| {
        let (at, len) = (n * 8, 8 + n % 40 * 8);
        assert!(session.read(base + at as u64, len).await == bytes[at..at + len], "batch {n}");
    }))
    .await;
}

pub async fn cas_swaps_only_what_it_expects_and_says_what_it_found(rig: &Rig) {
    const UNEVEN: u64 = 0x0102_0304_0506_0708;
    let session = rig.connect().await;
    let (offset, last_lock) = (session.allocate(8).await, session.0.grant.lock_count - 1);
    for target in [Pool(offset), Lock(0), Lock(last_lock)] {
        assert_eq!(session.cas(target, 0, u64::MAX).await, 0, "{target:?}");
        assert_eq!(session.cas(target, u64::MAX >> 1, 5).await, u64::MAX);
        assert_eq!(session.cas(target, u64::MAX, UNEVEN).await, u64::MAX);
        assert_eq!(session.cas(target, UNEVEN.swap_bytes(), 5).await, UNEVEN);
    }
    assert_eq!(session.read(offset, 8).await, [8, 7, 6, 5, 4, 3, 2, 1]);
}

pub async fn a_write_is_seen_whole_by_what_follows_it_and_a_cas_by_a_read(rig: &Rig) {
    let session = rig.connect().await;
    let (offset, word) = (session.allocate(1024).await, session.allocate(8).await);
    for round in 0..rig.rounds {
        let (mut back, mut seen, mut found) = ([0; 1024], [0; 8], u64::MAX);
        let (under, over) = (pattern(round, 1024), pattern(!round, 512));
        let verbs = &mut [
            Verb::Write { offset, from: &under },
            Verb::Write { offset, from: &over },
            Verb::Read { offset, into: &mut back },
            Verb::Cas { target: Pool(word), expect: round, swap: round + 1, found: &mut found },
            Verb::Read { offset: word, into: &mut seen },
        ];
        session.run(verbs).await.unwrap();
        assert!(back[..512] == over && back[512..] == under[512..], "round {round}");
        assert_eq!((found, u64::from_le_bytes(seen)), (round, round + 1));
    }
}

pub async fn a_write_is_in_memory_once_a_later_verb_has_answered(rig: &Rig) {
    let (writer, reader) = (rig.connect().await, rig.connect().await);
    let offset = writer.allocate(512).await;
    for round in 0..rig.rounds {
        let (from, mut word, mut found) = (pattern(round, 512), [0; 8], 0);
        let last = match round % 2 {
            0 => Verb::Read { offset: offset - 8, into: &mut word },
            _ => Verb::Cas { target: Lock(0), expect: 0, swap: 0, found: &mut found },
        };
        writer.run(&mut [Verb::Write { offset, from: &from }, last]).await.unwrap();
        assert!(reader.read(offset, 512).await == from, "round {round}");
    }
}

pub async fn no_word_is_ever_torn(rig: &Rig) {
    let (sessions, rounds) = ([rig.connect().await, rig.connect().await], rig.rounds);
    let offset = sessions[0].allocate(2048).await;
    rig.in_parallel(4, |number| {
        let session = sessions[number as usize % 2].clone();
        async move {
            for round in 0..rounds {
                if number % 3 == 0 {
                    session.write(offset, &[(round + number * 40) as u8; 2048]).await;
                } else {
                    let bytes = session.read(offset, 2048).await;
                    assert!(bytes.chunks(8).all(|word| word == [word[0]; 8]));
                }
            }
        }
    })
    .await;
}

pub async fn cas_is_atomic_across_threads_and_sessions(rig: &Rig) {
    const THREADS: u64 = 64;
    let (sessions, each) = ([rig.connect().await, rig.connect().await], rig.rounds.div_ceil(32));
    let targets = [Pool(sessions[0].allocate(8).await), Lock(0)];
    rig.in_parallel(THREADS, |number| {
        let (session, target) =
            (sessions[number as usize % 2].clone(), targets[number as usize / 32]);
        async move {
            let (mut guess, mut added) = (0, 0);
            while added < each {
                let found = session.cas(target, guess, guess + 1).await;
                added += u64::from(found == guess);
                guess = found + u64::from(found == guess);
            }
        }
    })
    .await;
    for target in targets {
        assert_eq!(sessions[0].cas(target, 0, 0).await, THREADS / 2 * each, "{target:?}");
    }
}

/// The two batches of a put: lock and read, then write and unlock.
pub async fn a_lock_guards_what_is_written_under_it(rig: &Rig) {
    let (sessions, each) = ([rig.connect().await, rig.connect().await], rig.rounds.div_ceil(4));
    let offset = sessions[0].allocate(256).await;
    rig.in_parallel(4, |number| {
        let (session, host, me) =
            (sessions[number as usize % 2].clone(), rig.host.clone(), number + 1);
        async move {
            let mut done = 0;
            while done < each {
                let (mut bytes, mut found) = ([0; 256], 0);
                let lock = Verb::Cas { target: Lock(0), expect: 0, swap: me, found: &mut found };
                session.run(&mut [lock, Verb::Read { offset, into: &mut bytes }]).await.unwrap();
                if found != 0 {
                    host.sleep(Duration::from_micros(host.random() % 200)).await;
                    continue;
                }
                assert!(bytes.chunks(8).all(|word| word == &bytes[..8]), "a half-done write");
                let next = (u64::from_le_bytes(*bytes.first_chunk().unwrap()) + 1)
                    .to_le_bytes()
                    .repeat(32);
                let unlock = Verb::Cas { target: Lock(0), expect: me, swap: 0, found: &mut found };
                session.run(&mut [Verb::Write { offset, from: &next }, unlock]).await.unwrap();
                assert_eq!(found, me);
                done += 1;
            }
        }
    })
    .await;
    assert_eq!(sessions[0].word(offset).await, 4 * each);
}

pub async fn background_tasks_need_no_one_to_wait_for_them(rig: &Rig) {
    let session = rig.connect().await;
    let (offset, (sender, done)) = (session.allocate(8).await, tokio::sync::oneshot::channel());
    let (in_task, rounds) = (session.clone(), rig.rounds);
    rig.host.spawn(Box::pin(async move {
        for round in 0..rounds {
            in_task.cas(Pool(offset), round, round + 1).await;
        }
        sender.send(()).unwrap();
    }));
    done.await.unwrap();
    assert_eq!(session.word(offset).await, rounds);
}

pub async fn a_batch_with_a_verb_out_of_bounds_is_refused_whole_and_harms_nothing(rig: &Rig) {
    let session = rig.connect().await;
    let (offset, end) = (session.allocate(16).await, session.0.server.pool_bytes);
    let mut buffers = [[0; 16]; 4];
    let [a, b, c, d] = buffers.each_mut();
    let mut words = [0; 4];
    let targets = [Pool(end), Pool(offset + 4), Lock(session.0.grant.lock_count), Lock(u32::MAX)];
    let bad_cas = targets.into_iter().zip(&mut words);
    let bad = [
        Verb::Read { offset: end - 8, into: a },
        Verb::Read { offset: u64::MAX - 7, into: b },
        Verb::Read { offset: offset + 4, into: c },
        Verb::Read { offset, into: &mut d[..12] },
        Verb::Write { offset: end, from: &[1; 8] },
        Verb::Write { offset: (1 << 43) + offset, from: &[1; 8] },
        Verb::Write { offset: offset + 1, from: &[1; 8] },
        Verb::Write { offset, from: &[1; 7] },
    ];
    let bad_cas = bad_cas.map(|(target, found)| Verb::Cas { target, expect: 0, swap: 1, found });
    for verb in bad.into_iter().chain(bad_cas) {
        let verbs = &mut [Verb::Write { offset, from: &[1; 16] }, verb];
        assert_eq!(session.run(verbs).await, Err(FabricError::OutOfBounds), "{:?}", verbs[1]);
    }
    assert_eq!(session.read(offset, 16).await, [0; 16]);
    assert_eq!(session.read(end - 8, 8).await, [0; 8]);
}

pub async fn an_abandoned_batch_runs_and_its_results_go_nowhere(rig: &Rig) {
    const BATCHES: u64 = 300;
    let (session, watcher) = (rig.connect().await, rig.connect().await);
    let (flags, sevens) =
        (session.allocate(BATCHES as usize * 8).await, session.allocate(64).await);
    session.write(sevens, &[7; 64]).await;
    for offset in (0..BATCHES).map(|n| flags + n * 8) {
        let mut back = [0; 8];
        let verbs =
            &mut [Verb::Write { offset, from: &[1; 8] }, Verb::Read { offset, into: &mut back }];
        let mut running = pin!(session.run(verbs));
        let _ = poll_fn(|cx| Poll::Ready(running.as_mut().poll(cx))).await;
        if offset % 160 == 0 {
            assert_eq!(session.read(sevens, 64).await, [7; 64]);
        }
    }
    // Through another session, so that nothing but the fabric itself drives the first.
    let all_ran = async || watcher.read(flags, BATCHES as usize * 8).await.iter().all(|&b| b == 1);
    rig.eventually("every abandoned batch has run", all_ran).await;
    assert_eq!(session.read(sevens, 64).await, [7; 64]);
}

pub async fn closing_ends_the_batches_in_flight_and_refuses_later_ones(rig: &Rig) {
    let (session, other) = (rig.connect().await, rig.connect().await);
    let offset = session.allocate(64).await;
    session.write(offset, &[7; 64]).await;
    let read = async || {
        let mut bytes = [0; 64];
        session.run(&mut [Verb::Read { offset, into: &mut bytes }]).await.map(|()| bytes)
    };
    let (results, ()) =
        join(join_all((0..20).map(|_| read())), async { session.0.fabric.close() }).await;
    for result in results {
        assert!(
            result == Ok([7; 64]) || matches!(result, Err(FabricError::Failed(_))),
            "{result:?}"
        );
    }
    session.0.fabric.close();
    assert_eq!(read().await, Err(FabricError::Closed));
    let write = &mut [Verb::Write { offset, from: &[9; 64] }];
    assert_eq!(session.run(write).await, Err(FabricError::Closed));
    assert_eq!(other.read(offset, 64).await, [7; 64]);
}

pub async fn nothing_lands_once_a_session_is_finished(rig: &Rig) {
    const BYTES: usize = 4096;
    let survivor = rig.connect().await;
    for _ in 0..3 {
        let (doomed, offset) = (rig.connect().await, survivor.allocate(BYTES).await);
        doomed.write(offset, &[1; BYTES]).await;
        for _ in 0..50 {
            let posted = doomed.0.fabric.post(&mut [Verb::Write { offset, from: &[2; BYTES] }]);
            if let Posted::InFlight(ticket) = posted.unwrap() {
                doomed.0.fabric.abandon(ticket);
            }
        }
        rig.host.sleep(Duration::from_micros(rig.host.random() % 20)).await;
        drop(doomed.0.control.close());
        let finished = Reply::Session(SessionState::Finished);
        let is_finished =
            async || survivor.call(Request::Inquire(doomed.0.grant.session)).await == finished;
        rig.eventually("the session is finished", is_finished).await;

        survivor.write(offset, &[3; BYTES]).await;
        let late = doomed.run(&mut [Verb::Write { offset, from: &[2; BYTES] }]).await;
        assert_eq!((late, doomed.0.control.is_open()), (Err(FabricError::Closed), false));
        rig.host.sleep(Duration::from_millis(30)).await;
        assert!(survivor.read(offset, BYTES).await == [3; BYTES]);
    }
}
