//! Writer processes whose every acknowledged write can be checked, however they end.
//!
//! Each writer thread runs one *lane*: a fixed, endless sequence of writes that inserts, updates and
//! deletes its own keys, in leaves that it shares with other lanes. So the count of its acknowledged
//! writes, kept in a shared file, says what each of its keys must hold. A lane checks each key just
//! before it overwrites it, so a lost write cannot hide behind a later one.

use std::collections::BTreeMap;
use std::fs::File;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::time::Duration;

use farleaf::{Client, Error, Tree};
use farleaf_fabric::memory::Memory;
use memory_server::FabricKind;
use tempfile::NamedTempFile;

use super::{Children, Process, ServerProcess, children, eventually, fabric};

const TREE: &str = "lanes";
const LANES_PER_PROCESS: u64 = 2;
/// A lane's keys come in runs of about two leaves, so that its deletes make leaves merge.
const RUN_KEYS: u64 = 96;
const JOURNAL_BYTES: u64 = 4096;

/// A client that outlasts any stall of a loaded test machine.
pub fn patient_client(url: &str) -> Client {
    Client::builder().timeout(Duration::from_secs(60)).connect(url).unwrap()
}

#[derive(Clone, Copy)]
struct Lane(u64);

impl Lane {
    fn keys() -> u64 {
        RUN_KEYS * if fabric() == FabricKind::Rdma { 2 } else { 16 }
    }

    fn key(self, write: u64) -> [u8; 8] {
        // The multiplier is prime, so each pass visits every key once.
        let index = write * 1031 % Self::keys();
        ((index / RUN_KEYS) << 32 | self.0 << 16 | (index % RUN_KEYS)).to_be_bytes()
    }

    /// What a write leaves. One value in eight is too long for a slot.
    fn value(self, write: u64) -> Option<Vec<u8>> {
        let mut random = fastrand::Rng::with_seed(write << 8 | self.0);
        let mut value = vec![0; if random.u8(..8) == 0 { random.usize(9..2000) } else { 8 }];
        random.fill(&mut value);
        (write / Self::keys() % 3 != 2).then_some(value)
    }

    /// What a write finds.
    fn old_value(self, write: u64) -> Option<Vec<u8>> {
        self.value(write.checked_sub(Self::keys())?)
    }

    fn run(self, tree: &Tree, journal: &Journal, errors_expected: bool) {
        // The lane's last process may have died in the middle of this write.
        let mut maybe_applied = true;
        while journal.stop().load(SeqCst) == 0 {
            let write = journal.acknowledged(self).load(SeqCst);
            match self.attempt(tree, write, &mut maybe_applied) {
                Ok(()) => {
                    journal.acknowledged(self).store(write + 1, SeqCst);
                    maybe_applied = false;
                }
                Err(Error::OutcomeUnknown { .. }) if errors_expected => {
                    journal.unknown_outcomes().fetch_add(1, SeqCst);
                }
                Err(Error::Unavailable { .. } | Error::Timeout { .. }) if errors_expected => {}
                Err(error) => panic!("write {write} of lane {} failed: {error}", self.0),
            }
        }
    }

    fn attempt(self, tree: &Tree, write: u64, maybe_applied: &mut bool) -> Result<(), Error> {
        let (key, old, new) = (self.key(write), self.old_value(write), self.value(write));
        let found = tree.get(key)?.map(|value| value.to_vec());
        let right = found == old || *maybe_applied && found == new;
        assert!(right, "before write {write} of lane {}: {found:?}, not {old:?}", self.0);
        let outcome = match &new {
            Some(value) => tree.put(key, value),
            None => tree.delete(key).map(|was_there| assert!(was_there || *maybe_applied)),
        };
        outcome.inspect_err(|error| *maybe_applied |= error.is_outcome_unknown())
    }
}

/// Words that all the processes share. Storing one takes no system call, so a kill at a random
/// moment nearly always lands inside an operation.
struct Journal(Memory);

impl Journal {
    fn open(file: &File) -> Self {
        Self(Memory::map(file, JOURNAL_BYTES).unwrap())
    }

    fn stop(&self) -> &AtomicU64 {
        self.0.word(0).unwrap()
    }

    fn unknown_outcomes(&self) -> &AtomicU64 {
        self.0.word(8).unwrap()
    }

    fn acknowledged(&self, lane: Lane) -> &AtomicU64 {
        self.0.word(64 + lane.0 * 64).unwrap()
    }
}

fn lanes(writer: usize) -> impl Iterator<Item = Lane> {
    (0..LANES_PER_PROCESS).map(move |lane| Lane(writer as u64 * LANES_PER_PROCESS + lane))
}

/// Writer processes on one tree.
pub struct Workload {
    pub writers: Vec<Process>,
    children: Children,
    url: String,
    errors_expected: bool,
    journal: Journal,
    journal_file: NamedTempFile,
}

impl Workload {
    /// Call this first in a test, as with [`children`].
    pub fn children() -> Children {
        children(|arguments| {
            let &[url, journal, writer, errors_expected] = arguments else { panic!() };
            let journal =
                Journal::open(&File::options().read(true).write(true).open(journal).unwrap());
            let tree = patient_client(url).open_tree(TREE).unwrap();
            std::thread::scope(|scope| {
                for lane in lanes(writer.parse().unwrap()) {
                    let (tree, journal) = (&tree, &journal);
                    scope.spawn(move || lane.run(tree, journal, errors_expected == "true"));
                }
            });
        })
    }

    /// Starts the writers. Unless `errors_expected`, any failed operation fails the test.
    pub fn start(children: Children, url: &str, writers: usize, errors_expected: bool) -> Self {
        let journal_file = NamedTempFile::new().unwrap();
        journal_file.as_file().set_len(JOURNAL_BYTES).unwrap();
        let journal = Journal::open(journal_file.as_file());
        let mut this = Self {
            writers: Vec::new(),
            children,
            url: url.into(),
            errors_expected,
            journal,
            journal_file,
        };
        this.writers = (0..writers).map(|writer| this.spawn(writer)).collect();
        this.await_all(1);
        this
    }

    fn spawn(&self, writer: usize) -> Process {
        let journal = self.journal_file.path().to_str().unwrap();
        self.children.spawn(&[
            &self.url,
            journal,
            &writer.to_string(),
            &self.errors_expected.to_string(),
        ])
    }

    /// Kills a writer with SIGKILL, and starts another process on its lanes.
    pub fn kill_and_replace(&mut self, writer: usize) {
        self.writers[writer].kill();
        self.writers[writer] = self.spawn(writer);
    }

    /// Waits until each lane of `writer` has had `writes` more acknowledged.
    #[track_caller]
    pub fn await_progress(&mut self, writer: usize, writes: u64) {
        let counts = Vec::from_iter(lanes(writer).map(|lane| self.journal.acknowledged(lane)));
        let goals = Vec::from_iter(counts.iter().map(|count| count.load(SeqCst) + writes));
        eventually("a writer makes progress", || {
            self.writers.iter_mut().for_each(Process::assert_running);
            counts.iter().zip(&goals).all(|(count, goal)| count.load(SeqCst) >= *goal)
        });
    }

    #[track_caller]
    pub fn await_all(&mut self, writes: u64) {
        (0..self.writers.len()).for_each(|writer| self.await_progress(writer, writes));
    }

    /// Stops the writers, checks every key and the tree's structure, and checks that `gc` leaves
    /// the servers lending exactly what the tree and the catalog hold. Returns a line of figures.
    pub fn finish(mut self, servers: &[ServerProcess]) -> String {
        // Each lane's last write must be an acknowledged one.
        self.await_all(2);
        self.journal.stop().store(1, SeqCst);
        self.writers.iter_mut().for_each(|writer| _ = writer.succeed());

        let (mut expected, mut writes) = (BTreeMap::new(), 0);
        for lane in (0..self.writers.len()).flat_map(lanes) {
            let next = self.journal.acknowledged(lane).load(SeqCst);
            let coming = next..next + Lane::keys();
            expected
                .extend(coming.filter_map(|at| Some((lane.key(at).to_vec(), lane.old_value(at)?))));
            writes += next;
        }
        let verify = |client: &Client| {
            let tree = client.open_tree(TREE).unwrap();
            let found =
                tree.iter().map(Result::unwrap).map(|(key, value)| (key.to_vec(), value.to_vec()));
            assert!(found.eq(expected.clone()), "the tree is not what was acknowledged");
            let report = tree.check().unwrap();
            assert_eq!(report.problems, [""; 0]);
            assert_eq!(report.keys, expected.len() as u64);
            report.bytes_used
        };
        let total = |name| servers.iter().map(|server| server.metric(name)).sum::<u64>();
        eventually("every session is finished", || total("sessions") == 0);
        let client = patient_client(&self.url);
        verify(&client);
        let gc = client.gc().unwrap();
        let tree_bytes = verify(&client);
        drop(client);
        eventually("every session is finished", || total("sessions") == 0);
        assert_eq!(total("pool_used_bytes"), gc.bytes_used);
        assert!(
            (tree_bytes..tree_bytes + (32 << 10)).contains(&gc.bytes_used),
            "{tree_bytes}, {gc:?}"
        );
        format!(
            "{writes} writes acknowledged and none lost, {} with an unknown outcome; gc freed {} \
             bytes and left {}, of which the tree holds {tree_bytes}",
            self.journal.unknown_outcomes().load(SeqCst),
            gc.bytes_freed,
            gc.bytes_used,
        )
    }
}
