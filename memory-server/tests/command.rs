//! The `memory-server` command as an operator meets it.

use std::io::{BufRead, BufReader};
use std::net::TcpListener;
use std::process::{Command, Stdio};

fn command(flags: &[&str]) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_memory-server"));
    command.env_remove("FARLEAF_SECRET_FILE").env_remove("RUST_LOG").args(flags);
    if !flags.contains(&"--listen") {
        command.args(["--listen", "127.0.0.1:0"]);
    }
    command.stdout(Stdio::piped()).stderr(Stdio::piped());
    command
}

/// The first line of standard output, the exit code if it ended by itself, and standard error.
fn run(flags: &[&str]) -> (String, Option<i32>, String) {
    let mut child = command(flags).spawn().unwrap();
    let mut line = String::new();
    BufReader::new(child.stdout.take().unwrap()).read_line(&mut line).unwrap();
    if !line.is_empty() {
        child.kill().unwrap();
    }
    let output = child.wait_with_output().unwrap();
    (line, output.status.code(), String::from_utf8(output.stderr).unwrap())
}

#[test]
fn it_says_where_it_is_and_what_it_lends() {
    let (ready, _, log) = run(&["--size", "64m", "--id", "3", "--log-format", "json"]);
    assert!(ready.starts_with("ready farleaf://127.0.0.1:") && !ready.ends_with(":0\n"), "{ready}");
    assert!(log.lines().all(|line| line.starts_with('{') && line.ends_with('}')), "{log}");
    assert!(log.contains("lending 64 MiB on") && log.contains(r#""node":3"#), "{log}");
    let (ready, ..) = run(&["--size", "1M", "--advertise", "localhost:9"]);
    assert_eq!(ready, "ready farleaf://localhost:9\n");
}

#[test]
fn bad_settings_are_refused_with_the_cause_and_the_cure() {
    let cases: &[(&[&str], &str)] = &[
        (&["--listen", "0.0.0.0:0"], "--secret-file"),
        (&["--listen", "7600"], "names no host"),
        (&["--size", "4"], "write it like 4GiB"),
        (&["--size", "lots"], "not a size"),
        (&["--size", "256K"], "--max-sessions"),
        (&["--fabric", "rdma,tcp"], "together"),
        (&["--fabric", "udp"], "unknown fabric"),
        (&["--lease", "0"], "--lease must be"),
        (&["--cluster", "a b"], "not a cluster name"),
        (&["--memcached", "a:b"], "not a port"),
        (&["--config", "/no/such.conf"], "/no/such.conf"),
        (&["--secret-file", "/dev/null"], "a secret has 1 to"),
        (&["--pool", "/no/such/pool"], "/no/such/pool"),
        (&["--pool", "/"], "not a regular file"),
    ];
    for (flags, cause) in cases {
        let (ready, code, log) = run(flags);
        assert_eq!((ready.as_str(), code), ("", Some(2)), "{flags:?}: {log}");
        assert!(log.contains(cause), "{flags:?}: {log}");
    }
}

#[test]
fn a_port_in_use_is_named() {
    let taken = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = taken.local_addr().unwrap().to_string();
    let (_, code, log) = run(&["--listen", &address]);
    assert_eq!(code, Some(3));
    assert!(log.contains(&format!("cannot listen on {address}")), "{log}");
}
