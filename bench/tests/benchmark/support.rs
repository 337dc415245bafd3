//! Starting `benchmark`, and reading what it says.

use std::fs::{self, File};
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::thread;
use std::time::{Duration, Instant};

use serde_json::Value;
use tempfile::TempDir;

const PATIENCE: Duration = Duration::from_secs(120);

/// Enough to make a tree of several levels, and no more.
pub const SHORT: &str = "--keys 20k --seconds 0.2 --warm-up 0.1 --json";

pub fn eventually<T>(what: &str, mut found: impl FnMut() -> Option<T>) -> T {
    let start = Instant::now();
    loop {
        if let Some(found) = found() {
            return found;
        }
        assert!(start.elapsed() < PATIENCE, "gave up waiting for {what}");
        thread::sleep(Duration::from_millis(10));
    }
}

/// A process that is killed if the test fails.
pub struct Owned(pub Child);

impl Drop for Owned {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

pub struct Running {
    process: Owned,
    folder: TempDir,
}

#[derive(Debug)]
pub struct Ended {
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

/// Starts `benchmark` in a folder of its own, below one whose memcached.conf holds `conf`.
pub fn start_with(conf: &str, args: &str) -> Running {
    let folder = tempfile::tempdir().unwrap();
    let inner = folder.path().join("build");
    fs::create_dir(&inner).unwrap();
    fs::write(folder.path().join("memcached.conf"), conf).unwrap();
    let output = |name| File::create(folder.path().join(name)).unwrap();
    let child = Command::new(env!("CARGO_BIN_EXE_benchmark"))
        .args(args.split_whitespace())
        .current_dir(inner)
        .env_remove("FARLEAF_URL")
        .env_remove("FARLEAF_SECRET_FILE")
        .stdin(Stdio::null())
        .stdout(output("stdout"))
        .stderr(output("stderr"))
        .spawn();
    Running { process: Owned(child.unwrap()), folder }
}

pub fn start(args: &str) -> Running {
    start_with("# no address\n", args)
}

/// The report of a short run that must go well.
pub fn report(args: &str) -> Value {
    start(&format!("{args} {SHORT}")).wait().report()
}

impl Running {
    pub fn id(&self) -> u32 {
        self.process.0.id()
    }

    fn read(&self, name: &str) -> String {
        fs::read_to_string(self.folder.path().join(name)).unwrap()
    }

    pub fn until_it_says(&mut self, text: &str) {
        eventually(text, || {
            let ended = self.process.0.try_wait().unwrap();
            let said = self.read("stdout") + &self.read("stderr");
            assert!(said.contains(text) || ended.is_none(), "it ended, saying: {said}");
            said.contains(text).then_some(())
        });
    }

    /// The ids of the processes that it started.
    pub fn children(&self) -> Vec<u32> {
        let ids = fs::read_dir("/proc")
            .unwrap()
            .filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok());
        ids.filter(|&id| status(id, "PPid:") == Some(self.id().to_string())).collect()
    }

    pub fn wait(mut self) -> Ended {
        let status = eventually("benchmark to end", || self.process.0.try_wait().unwrap());
        Ended { code: status.code(), stdout: self.read("stdout"), stderr: self.read("stderr") }
    }
}

impl Ended {
    #[track_caller]
    pub fn report(&self) -> Value {
        assert_eq!(self.code, Some(0), "{}", self.stderr);
        let report: Value = serde_json::from_str(&self.stdout).unwrap();
        assert!(report["errors"] == 0 && report["wrong_reads"] == 0, "{report}");
        assert!(number(&report, "ops") > 0.0, "{report}");
        report
    }

    #[track_caller]
    pub fn failed(&self, code: i32, cause: &str) {
        assert!(
            self.code == Some(code) && self.stderr.contains(cause),
            "wanted {cause:?}: {self:?}"
        );
    }
}

#[track_caller]
pub fn number(report: &Value, field: &str) -> f64 {
    report[field].as_f64().unwrap_or_else(|| panic!("no {field} in {report}"))
}

fn status(id: u32, field: &str) -> Option<String> {
    let status = fs::read_to_string(Path::new("/proc").join(id.to_string()).join("status")).ok()?;
    status.lines().find_map(|line| Some(line.strip_prefix(field)?.trim().to_owned()))
}

pub fn is_running(id: u32) -> bool {
    status(id, "State:").is_some_and(|state| !state.starts_with('Z'))
}

pub fn signal(name: &str, id: u32) {
    let sent = Command::new("sh").arg("-c").arg(format!("kill -{name} {id}")).status();
    assert!(sent.unwrap().success());
}
