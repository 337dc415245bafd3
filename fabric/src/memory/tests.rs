use std::sync::atomic::AtomicBool;

use super::*;

#[test]
fn copies_of_every_length_and_alignment_move_exactly_their_bytes() {
    Mover::all().for_each(copy_every_length_and_alignment);
}

fn moved_by(mover: Mover) -> Memory {
    let mut memory = if cfg!(miri) { Memory::heap(4096) } else { Memory::private(4096).unwrap() };
    memory.mover = mover;
    memory
}

fn copy_every_length_and_alignment(mover: Mover) {
    let memory = moved_by(mover);
    let (offset_step, len_step) = if cfg!(miri) { (24, 56) } else { (8, 8) };
    for (offset, len) in
        (0..80).step_by(offset_step).flat_map(|at| (0..300).step_by(len_step).map(move |n| (at, n)))
    {
        let bytes: Vec<u8> = (0..len + 1).map(|n| (n % 255 + 1) as u8).collect();
        memory.write(0, &[0; 512]).unwrap();
        memory.write(offset as u64, &bytes[1..]).unwrap();
        let mut expected = [0; 512];
        expected[offset..offset + len].copy_from_slice(&bytes[1..]);
        let mut all = [9; 512];
        memory.read(0, &mut all).unwrap();
        assert_eq!(all, expected);
        let mut back = vec![0; len + 2];
        memory.read(offset as u64, &mut back[1..=len]).unwrap();
        assert_eq!(back, [&[0], &bytes[1..], &[0]].concat());
    }
}

#[test]
fn a_batch_with_one_bad_verb_runs_none() {
    let memory = Memory::heap(256);
    let locks = LockTable { offset: 128, count: 4 };
    let (mut a, mut b, mut short, mut word) = (0, 0, [0; 4], [0; 8]);
    let bad = [
        Verb::Write { offset: 256, from: &[1; 8] },
        Verb::Write { offset: u64::MAX - 7, from: &[1; 16] },
        Verb::Read { offset: 4, into: &mut word },
        Verb::Read { offset: 0, into: &mut short },
        Verb::Cas { target: CasTarget::Lock(4), expect: 0, swap: 1, found: &mut a },
        Verb::Cas { target: CasTarget::Pool(256), expect: 0, swap: 1, found: &mut b },
    ];
    for verb in bad {
        let verbs = &mut [Verb::Write { offset: 0, from: &[1; 8] }, verb];
        assert_eq!(memory.run(locks, verbs), Err(OutOfBounds));
        assert_eq!(memory.cas(0, 0, 0), Ok(0));
    }
    let lock = Verb::Cas { target: CasTarget::Lock(3), expect: 0, swap: 7, found: &mut a };
    memory.run(locks, &mut [lock, Verb::Read { offset: 152, into: &mut word }]).unwrap();
    assert_eq!(word, 7u64.to_le_bytes());
}

#[test]
fn a_racing_read_tears_no_word() {
    Mover::all().for_each(race_a_read_with_writes);
}

fn race_a_read_with_writes(mover: Mover) {
    let memory = moved_by(mover);
    let done = AtomicBool::new(false);
    std::thread::scope(|scope| {
        scope.spawn(|| {
            for byte in (0..=255).cycle().take_while(|_| !done.load(Ordering::Relaxed)) {
                memory.write(8, &[byte; 264]).unwrap();
            }
        });
        let mut bytes = [0; 264];
        let reads = if cfg!(miri) { 100 } else { 100_000 };
        let whole = (0..reads).all(|_| {
            memory.read(8, &mut bytes).unwrap();
            bytes.chunks(8).all(|word| word == [word[0]; 8])
        });
        done.store(true, Ordering::Relaxed);
        assert!(whole);
    });
}

#[test]
#[cfg_attr(miri, ignore = "maps a file")]
fn a_revoked_mapping_no_longer_reaches_the_file() {
    let (server, file) = Memory::shared(HUGE_PAGE_BYTES).unwrap();
    let client = Memory::map(&file, server.len()).unwrap();
    client.cas(64, 0, 1).unwrap();
    client.revoke().unwrap();
    client.write(64, &[2; 8]).unwrap();
    assert_eq!(server.cas(64, 0, 0), Ok(1));
}

/// The pages that a first mapping reports, and whether a second one gets them.
fn pages_of_a_second_mapping() -> (Pages, bool) {
    let (server, file) = Memory::shared(4 * HUGE_PAGE_BYTES).unwrap();
    let client = Memory::map(&file, server.len()).unwrap();
    server.back(0, 2 * HUGE_PAGE_BYTES).unwrap();
    client.read(4096, &mut [0; 8]).unwrap();
    client.write(HUGE_PAGE_BYTES + 4096, &[1; 8]).unwrap();

    let maps = std::fs::read_to_string("/proc/self/smaps").unwrap();
    let ours = maps.split_once(&format!("\n{:x}-", client.as_ptr().addr())).unwrap().1;
    let kib = |name| {
        let line = ours.lines().find_map(|line| line.strip_prefix(name)).unwrap();
        line.trim_end_matches("kB").trim().parse::<u64>().unwrap()
    };
    let has_them = match server.pages() {
        Pages::Huge(page) => kib("KernelPageSize:") == page >> 10,
        Pages::Transparent => kib("ShmemPmdMapped:") == 4096,
        Pages::Plain | Pages::Mixed(_) => kib("Rss:") > 0,
    };
    (server.pages(), has_them)
}

#[test]
#[cfg_attr(miri, ignore = "maps a file")]
fn a_second_mapping_gets_the_pages_that_the_first_reports() {
    // The kernel may have no transparent hugepage to give just now.
    let tries = [(); 5].map(|()| pages_of_a_second_mapping());
    assert!(tries.iter().any(|&(_, has_them)| has_them), "{tries:?}");
}

/// Each thread writes its own word and then reads the other's. If both miss, a READ passed a WRITE.
/// Miri gives any result that the language allows, so it stands in for a weakly ordered CPU.
#[test]
fn no_read_passes_a_write_of_its_batch_even_across_a_cas_that_fails() {
    let rounds: u64 = if cfg!(miri) { 40 } else { 20_000 };
    let locks = LockTable { offset: 0, count: 0 };
    for with_cas in [false, true] {
        let memory = Memory::heap(16 * (rounds + 1));
        let side = |own: u64| {
            let round = |at: u64| {
                let (mut seen, mut found) = ([0; 8], 0);
                let write = Verb::Write { offset: at + 8 * own, from: &[1; 8] };
                let target = CasTarget::Pool(16 * rounds + 8 * own);
                let cas = Verb::Cas { target, expect: 1, swap: 2, found: &mut found };
                let read = Verb::Read { offset: at + 8 * (1 - own), into: &mut seen };
                let verbs = [Some(write), with_cas.then_some(cas), Some(read)];
                memory.run(locks, &mut Vec::from_iter(verbs.into_iter().flatten())).unwrap();
                seen != [0; 8]
            };
            Vec::from_iter((0..rounds).map(|n| round(16 * n)))
        };
        let (first, second) = std::thread::scope(|scope| {
            let other = scope.spawn(|| side(1));
            (side(0), other.join().unwrap())
        });
        let both_missed = first.iter().zip(&second).position(|(a, b)| !a && !b);
        assert_eq!(both_missed, None, "with a CAS: {with_cas}");
    }
}
