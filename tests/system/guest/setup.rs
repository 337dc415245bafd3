//! Each way of setting RDMA up wrongly gets one message, with the cause and the cure.

use std::process::Command;

use farleaf::Client;
use farleaf_common::units::format_size;
use memory_server::{FabricKind, Server};

use crate::doctor::{assert_found, examine, findings};
use crate::support::{Process, binary, under};

const LOW_MEMLOCK_BYTES: u64 = 1 << 20;

fn server(flags: &[&str]) -> Command {
    super::side();
    let mut command = binary("memory-server");
    command.args(["--listen", "127.0.0.1:0", "--size", "16MiB"]).args(flags);
    command
}

/// As an ordinary user would run it: root may pin any amount.
fn with_memlock(bytes: u64, command: Command) -> Command {
    let limit = format!("--memlock={bytes}");
    under(
        &["setpriv", "--bounding-set=-ipc_lock", "--inh-caps=-ipc_lock", "prlimit", &limit],
        command,
    )
}

#[track_caller]
fn assert_says(text: &str, words: &[&str]) {
    assert!(words.iter().all(|word| text.contains(word)), "{words:?} are not all in: {text}");
}

#[track_caller]
fn assert_fails(command: Command, words: &[&str]) {
    let mut process = Process::spawn(command);
    assert!(matches!(process.wait().code(), Some(2 | 3)), "{}", process.stderr());
    assert_says(&process.stderr(), words);
}

#[test]
#[ignore = "needs the Soft-RoCE guest"]
fn with_no_flags_both_sides_find_the_device_and_doctor_agrees() {
    let server = Server::builder().size(16 << 20).start().unwrap();
    assert_eq!((server.fabrics(), server.pages()), (&[FabricKind::Rdma][..], "2 MiB hugepages"));
    let found = examine(&server.url());
    assert!(found.iter().all(|finding| finding["level"] == "ok"), "{found:#?}");
    assert_found(&found, "gid", "ok", &["rxe0 port 1 GID index 1 (RoCE v2, 192.0.2.1)"]);
    assert_found(&found, "mtu", "ok", &["4096"]);
    assert_found(&found, "server", "ok", &["over rdma"]);
}

#[test]
#[ignore = "needs the Soft-RoCE guest"]
fn a_wrong_device_port_or_gid_index_is_named_with_the_right_ones() {
    let wrong_device = ["no RDMA device \"mlx5_0\"", "one of: rxe0"];
    let wrong_gid = ["no GID at index 3", "1 (RoCE v2, 192.0.2.1)"];
    assert_fails(server(&["--device", "mlx5_0"]), &wrong_device);
    assert_fails(server(&["--gid-index", "3"]), &wrong_gid);
    assert_fails(server(&["--port", "2"]), &["rxe0 has no port 2", "one of: 1"]);

    let server = Server::builder().size(16 << 20).device("rxe0").port(1).gid_index(1);
    let server = server.start().unwrap();
    for (client, words) in [
        (Client::builder().device("mlx5_0"), wrong_device),
        (Client::builder().gid_index(3), wrong_gid),
        // This one exists, but it is a link-local address and the server's is not.
        (Client::builder().gid_index(0), ["(RoCE v2, fe80::", "--gid-index"]),
    ] {
        let error = client.connect(server.url()).and_then(|client| client.list_trees());
        assert_says(&error.unwrap_err().to_string(), &words);
    }
}

#[test]
#[ignore = "needs the Soft-RoCE guest"]
fn a_low_memlock_limit_is_named_on_both_sides() {
    let limit = format!("the memlock limit is {}", format_size(LOW_MEMLOCK_BYTES));
    let attempt = format!("cannot register {} with rxe0", format_size(16 << 20));
    let words = [&attempt, &limit, "ulimit -l"];
    assert_fails(with_memlock(LOW_MEMLOCK_BYTES, server(&["--fabric", "rdma"])), &words);

    let left_to_choose = Process::spawn(with_memlock(LOW_MEMLOCK_BYTES, server(&[])));
    let client = Client::connect(&left_to_choose.line()["ready ".len()..]).unwrap();
    client.open_tree("t").unwrap().put("k", "v").unwrap();
    assert_eq!(client.fabrics(), [FabricKind::Shm]);
    assert_says(&left_to_choose.stderr(), &words);

    let server = Server::builder().size(16 << 20).start().unwrap();
    let farleaf = || {
        let mut command = binary("farleaf");
        command.args(["--url", &server.url()]);
        with_memlock(64 << 10, command)
    };
    let mut get = farleaf();
    get.args(["get", "k"]);
    assert_fails(get, &["the memlock limit is", "ulimit -l"]);
    assert_found(&findings(farleaf()), "memlock", "problem", &["LimitMEMLOCK"]);
}

#[test]
#[ignore = "needs the Soft-RoCE guest"]
fn a_pool_file_that_is_not_in_memory_is_refused() {
    // The guest's /tmp is an overlay.
    let folder = tempfile::tempdir_in("/tmp").unwrap();
    let pool = folder.path().join("pool");
    assert_fails(server(&["--fabric", "rdma", "--pool", pool.to_str().unwrap()]), &["tmpfs"]);
    assert!(!pool.exists());
}

#[test]
#[ignore = "needs the Soft-RoCE guest"]
fn a_pool_file_is_reported_on_the_pages_that_it_was_pinned_on() {
    let huge_kib = || -> u64 {
        let info = std::fs::read_to_string("/proc/meminfo").unwrap();
        let line = info.lines().find_map(|line| line.strip_prefix("ShmemHugePages:")).unwrap();
        line.trim_end_matches("kB").trim().parse().unwrap()
    };
    let (folder, before) = (tempfile::tempdir_in("/dev/shm").unwrap(), huge_kib());
    let server = Server::builder().size(16 << 20).pool_file(folder.path().join("pool"));
    let server = server.fabrics([FabricKind::Rdma]).start().unwrap();
    assert_eq!((server.pages(), huge_kib() - before), ("transparent hugepages", 16 << 10));
}
