//! What is peculiar to TCP. The rules that all fabrics share are in the conformance suite.

use std::io::{ErrorKind, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use futures_util::future::join_all;

use super::wire::{Frame, MAX_PIECE_BYTES, Violation};
use super::*;
use crate::drive::block_on;
use crate::memory::{LockTable, Memory};
use crate::{CasTarget, Fabric, FabricError, Verb, run};

const POOL_BYTES: u64 = 4 << 20;
const LOCKS: LockTable = LockTable { offset: 0, count: 8 };
const PATIENCE: Duration = Duration::from_secs(60);

fn pair() -> (TcpStream, TcpStream) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let near = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
    near.set_read_timeout(Some(PATIENCE)).unwrap();
    (near, listener.accept().unwrap().0)
}

fn engine() -> (Engine, Arc<Memory>) {
    let memory = Arc::new(Memory::heap(POOL_BYTES));
    (Engine::start(memory.clone(), LOCKS, 2).unwrap(), memory)
}

fn dial(session: &Connections) -> TcpStream {
    let (near, far) = pair();
    session.adopt(far).unwrap();
    near
}

fn fabric(streams: Vec<TcpStream>, timeout: Duration) -> TcpFabric {
    TcpFabric::new(streams, POOL_BYTES, LOCKS.count, timeout).unwrap()
}

async fn read_word(fabric: &TcpFabric, offset: u64) -> Result<u64, FabricError> {
    let mut word = [0; 8];
    run(fabric, &mut [Verb::Read { offset, into: &mut word }]).await?;
    Ok(u64::from_le_bytes(word))
}

fn encoded(frames: &[Frame<'_>]) -> Vec<u8> {
    let mut bytes = Vec::new();
    frames.iter().for_each(|frame| frame.encode(&mut bytes));
    bytes
}

#[test]
fn frames_have_the_documented_bytes_and_decode_only_when_whole() {
    let cas = |target| Frame::Cas { target, expect: 1, swap: 2 };
    let cases: [(Frame<'_>, &[u64]); 5] = [
        (Frame::Read { offset: 0x80, len: 256 }, &[0x1000_2001]),
        (Frame::Write { offset: (1 << 42) - 8, from: &[0; 8] }, &[0x7fff_ffff_ff00_0102, 0]),
        (cas(CasTarget::Pool(8)), &[0x100_0003, 1, 2]),
        (cas(CasTarget::Lock(u32::MAX)), &[0xff_ffff_ff00_0004, 1, 2]),
        (Frame::Acknowledge, &[5]),
    ];
    for (frame, words) in cases {
        let bytes = encoded(&[frame]);
        assert_eq!(bytes, words.iter().flat_map(|word| word.to_le_bytes()).collect::<Vec<_>>());
        assert_eq!(Frame::decode(&bytes), Ok(Some((frame, &[][..]))));
        assert!((0..bytes.len()).all(|cut| Frame::decode(&bytes[..cut]) == Ok(None)));
    }
    for header in [0, 1, 6, 0x10_0101, 0x10_0102, 0x103, 1 << 56 | 4, 0x100_0005u64] {
        assert_eq!(Frame::decode(&header.to_le_bytes()), Err(Violation::Malformed(header)));
    }
}

#[test]
fn damaged_streams_stay_inside_their_buffers() {
    let memory = Memory::heap(4096);
    let mut random = fastrand::Rng::with_seed(1);
    let good = encoded(&[
        Frame::Cas { target: CasTarget::Lock(7), expect: 0, swap: 0 },
        Frame::Write { offset: 4080, from: &[3; 16] },
        Frame::Read { offset: 4032, len: 64 },
        Frame::Acknowledge,
    ]);
    let mut refused = 0;
    for _ in 0..20_000 {
        let mut input = good[..random.usize(1..=good.len())].to_vec();
        let at = random.usize(..input.len());
        input[at] ^= 1 << random.u8(..8);
        let output = &mut [0; 128][..random.usize(..128)];
        match execute(&memory, LOCKS, &input, output) {
            Ok(done) => assert!(done.consumed <= input.len() && done.produced <= output.len()),
            Err(_) => refused += 1,
        }
    }
    assert!(refused > 1000);
}

#[test]
fn a_bad_frame_drops_its_connection_and_no_other() {
    let (engine, memory) = engine();
    let session = engine.session();
    let healthy = fabric(vec![dial(&session)], PATIENCE);
    let bad = [
        b"GET / HTTP/1.1\r\n".to_vec(),
        encoded(&[Frame::Read { offset: 0, len: MAX_PIECE_BYTES + 8 }]),
        encoded(&[Frame::Read { offset: POOL_BYTES, len: 8 }]),
        encoded(&[Frame::Write { offset: POOL_BYTES - 8, from: &[1; 16] }]),
        encoded(&[Frame::Cas { target: CasTarget::Lock(8), expect: 0, swap: 1 }]),
    ];
    for mut bytes in bad {
        let mut stream = dial(&session);
        Frame::Write { offset: 64, from: &[1; 8] }.encode(&mut bytes);
        stream.write_all(&bytes).unwrap();
        assert_eq!(stream.read(&mut [0; 8]).unwrap(), 0);
        assert_eq!(block_on(read_word(&healthy, 64)), Ok(0));
    }
    assert_eq!(memory.cas(POOL_BYTES - 8, 0, 0), Ok(0));
}

#[test]
fn frames_may_arrive_a_byte_at_a_time() {
    let (engine, _) = engine();
    let session = engine.session();
    let mut stream = dial(&session);
    stream.set_nodelay(true).unwrap();
    let write = Frame::Write { offset: 64, from: b"sixteen bytes..." };
    for byte in encoded(&[write, Frame::Read { offset: 72, len: 8 }]) {
        stream.write_all(&[byte]).unwrap();
        thread::sleep(Duration::from_micros(200));
    }
    let mut word = [0; 8];
    stream.read_exact(&mut word).unwrap();
    assert_eq!((&word, engine.verbs()), (b"bytes...", 2));
}

#[test]
fn a_client_that_reads_nothing_is_held_back_while_others_go_on() {
    const READS: usize = 8192;
    let memory = Arc::new(Memory::heap(POOL_BYTES));
    let engine = Engine::start(memory, LOCKS, 1).unwrap();
    let session = engine.session();
    let mut greedy = dial(&session);
    greedy.write_all(&encoded(&[Frame::Read { offset: 0, len: MAX_PIECE_BYTES }; READS])).unwrap();
    let other = fabric(vec![dial(&session)], PATIENCE);
    // Each of these gives the greedy connection a turn, enough for all its reads.
    (0..READS / 4).for_each(|_| assert_eq!(block_on(read_word(&other, 64)), Ok(0)));
    assert!(engine.verbs() < READS as u64 / 2);

    let all = (READS * MAX_PIECE_BYTES) as u64;
    assert_eq!(std::io::copy(&mut greedy.take(all), &mut std::io::sink()).unwrap(), all);
}

#[test]
fn futures_that_are_polled_together_share_system_calls() {
    let (engine, memory) = engine();
    let session = engine.session();
    (8..1008).for_each(|n| _ = memory.cas(n * 8, 0, n));
    // Another thread that gets to drive the connection meanwhile sends whatever is queued by then.
    let writes = [(); 5].map(|()| {
        let fabric = fabric(vec![dial(&session)], PATIENCE);
        let words = block_on(join_all((8..1008).map(|n| read_word(&fabric, n * 8))));
        assert_eq!(words, (8..1008).map(Ok).collect::<Vec<_>>());
        fabric.writes()
    });
    assert!(writes.iter().any(|&writes| writes <= 20), "{writes:?} writes for 1000 batches");
}

#[test]
fn a_silent_server_times_out_and_closes_every_connection() {
    let ((first, _first), (second, mut far)) = (pair(), pair());
    let fabric = fabric(vec![first, second], Duration::from_millis(50));
    let failure = block_on(read_word(&fabric, 0));
    assert_eq!(failure, Err(FabricError::Failed("a batch timed out after 50ms".into())));
    assert_eq!(block_on(read_word(&fabric, 0)), Err(FabricError::Closed));
    assert!(far.read_to_end(&mut Vec::new()).unwrap() <= 8);
}

#[test]
fn a_batch_that_is_never_polled_is_sent_and_times_out() {
    let (near, mut far) = pair();
    far.set_read_timeout(Some(PATIENCE)).unwrap();
    let fabric = fabric(vec![near], Duration::from_millis(50));
    block_on(async { fabric.post(&mut [Verb::Write { offset: 8, from: &[9; 8] }]) }).unwrap();
    let mut sent = Vec::new();
    far.read_to_end(&mut sent).unwrap();
    assert_eq!(sent, encoded(&[Frame::Write { offset: 8, from: &[9; 8] }, Frame::Acknowledge]));
}

#[test]
fn a_server_that_says_too_little_or_too_much_closes_the_fabric() {
    for reply in [&[7; 4][..], &[7; 12]] {
        let (near, mut far) = pair();
        let fabric = fabric(vec![near], PATIENCE);
        let server = thread::spawn(move || {
            far.read_exact(&mut [0; 8]).unwrap();
            far.write_all(reply).unwrap();
        });
        let first = block_on(read_word(&fabric, 0));
        server.join().unwrap();
        assert_eq!(first.is_ok(), reply.len() >= 8);
        assert!(block_on(read_word(&fabric, 0)).is_err());
        assert_eq!(block_on(read_word(&fabric, 0)), Err(FabricError::Closed));
    }
}

#[test]
fn nothing_lands_after_a_fence() {
    let (engine, memory) = engine();
    for round in 0..20 {
        let (session, offset) = (engine.session(), 64 + round * 8);
        let mut stream = dial(&session);
        let mut watcher = stream.try_clone().unwrap();
        let flood = thread::spawn(move || {
            let write = Frame::Write { offset, from: &[1; 8] };
            let writes = encoded(&[write; 4096]);
            while stream.write_all(&writes).is_ok() {}
        });
        while memory.cas(offset, 0, 0) == Ok(0) {
            thread::sleep(Duration::from_micros(100));
        }
        session.fence();
        memory.write(offset, &[0; 8]).unwrap();
        assert!(session.adopt(pair().1).is_err());
        let told = watcher.read(&mut [0; 8]).map_err(|error| error.kind());
        assert!(matches!(told, Ok(0) | Err(ErrorKind::ConnectionReset)), "{told:?}");
        // A writer that is facing a closed window would otherwise wait a minute for its reset.
        let _ = watcher.shutdown(Shutdown::Both);
        flood.join().unwrap();
    }
    drop(engine);
    assert!((0..20).all(|round| memory.cas(64 + round * 8, 0, 0) == Ok(0)));
}

#[test]
fn a_session_has_a_limit_on_connections() {
    let (engine, _) = engine();
    let session = engine.session();
    let _streams: Vec<_> = (0..MAX_CONNECTIONS).map(|_| dial(&session)).collect();
    let refusal = session.adopt(pair().1).unwrap_err();
    assert_eq!(refusal.to_string(), "a session may have at most 64 data connections");
}
