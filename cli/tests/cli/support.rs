//! A cluster and a scratch folder for one test.

use std::ffi::OsStr;
use std::io::Write;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::thread;

use farleaf::Client;
use memory_server::LocalCluster;
use tempfile::TempDir;

pub struct Site {
    cluster: LocalCluster,
    folder: TempDir,
}

/// What one run of the binary did.
#[derive(Debug)]
pub struct Run {
    pub status: Option<i32>,
    pub stdout: Vec<u8>,
    pub stderr: String,
}

impl Site {
    pub fn new() -> Self {
        Self { cluster: LocalCluster::start(2).unwrap(), folder: TempDir::new().unwrap() }
    }

    pub fn client(&self) -> Client {
        Client::connect(self.cluster.url()).unwrap()
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    /// The names in the scratch folder, which is where the binary runs.
    pub fn files(&self) -> Vec<String> {
        let entries = self.folder.path().read_dir().unwrap();
        entries.map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect()
    }

    pub fn command(&self, args: impl IntoIterator<Item = impl AsRef<OsStr>>) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_farleaf"));
        command.args(args).current_dir(self.folder.path()).env("FARLEAF_URL", self.cluster.url());
        command.env_remove("FARLEAF_SECRET_FILE").env_remove("RUST_LOG");
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        command
    }

    /// Starts the binary with `args`, which are split at spaces.
    pub fn spawn(&self, args: &str) -> Child {
        self.command(args.split(' ')).spawn().unwrap()
    }

    pub fn run(&self, args: &str) -> Run {
        self.feed(args, "")
    }

    pub fn feed(&self, args: &str, input: impl AsRef<[u8]>) -> Run {
        let (mut child, input) = (self.spawn(args), input.as_ref());
        let mut stdin = child.stdin.take().unwrap();
        thread::scope(|scope| {
            // A command that refuses its input need not read all of it.
            scope.spawn(move || stdin.write_all(input));
            Run::of(child)
        })
    }

    pub fn json(&self, args: &str) -> serde_json::Value {
        serde_json::from_str(&self.run(args).ok()).unwrap()
    }
}

impl Run {
    pub fn of(child: Child) -> Self {
        let output = child.wait_with_output().unwrap();
        let stderr = String::from_utf8(output.stderr).unwrap();
        Self { status: output.status.code(), stdout: output.stdout, stderr }
    }

    /// The output of a run that must have succeeded.
    #[track_caller]
    pub fn bytes(self) -> Vec<u8> {
        assert_eq!(self.status, Some(0), "{}", self.stderr);
        self.stdout
    }

    #[track_caller]
    pub fn ok(self) -> String {
        String::from_utf8(self.bytes()).unwrap()
    }

    #[track_caller]
    pub fn fails(self, status: i32, message: &str) -> Self {
        assert!(self.status == Some(status) && self.stderr.contains(message), "{self:?}");
        self
    }
}

pub type Entries = Vec<(Vec<u8>, Vec<u8>)>;

pub fn entries_of(client: &Client, tree: &str) -> Entries {
    let entries = client.find_tree(tree).unwrap().unwrap().iter().map(Result::unwrap);
    entries.map(|(key, value)| (key.into_vec(), value.into_vec())).collect()
}

/// Every byte alone, the empty key, both limits, and text that means something to `load`.
pub fn awkward_entries() -> Entries {
    let texts = ["", " ", "key", "\"q\"", "\"open", "$'x'", r"a\tb", "\u{feff}x", "\u{9b}2J", "é"];
    let mut entries: Entries = (0..=255).map(|byte| (vec![byte], vec![byte, b'\r'])).collect();
    entries.extend(texts.map(|text| (text.into(), text.into())));
    entries.push((vec![0xff; farleaf::MAX_KEY_BYTES], vec![0; farleaf::MAX_VALUE_BYTES]));
    entries.into_iter().collect::<std::collections::BTreeMap<_, _>>().into_iter().collect()
}
