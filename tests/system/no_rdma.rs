//! Whatever it was built with, a server starts on a host that cannot load libibverbs.

use std::fs;

use farleaf_fabric::Host;
use farleaf_fabric::drive::block_on;
use memory_server::FabricKind;

use crate::support::{Process, binary, host};

#[test]
fn without_libibverbs_a_server_serves_shm_and_tcp_unless_told_to_serve_rdma() {
    // The loader stops at the first file with the right name, and cannot load an empty one.
    let libraries = tempfile::tempdir().unwrap();
    fs::write(libraries.path().join("libibverbs.so.1"), "").unwrap();
    let start = |flags: &[&str]| {
        let mut command = binary("memory-server");
        command.args(["--listen", "127.0.0.1:0", "--size", "8MiB"]).args(flags);
        command.env("LD_LIBRARY_PATH", libraries.path());
        Process::spawn(command)
    };

    let server = start(&[]);
    let ready = server.line();
    let (url, address) = (&ready["ready ".len()..], &ready["ready farleaf://".len()..]);
    let host = host(url);
    let fabrics = block_on(host.describe(address)).unwrap().fabrics;
    assert_eq!(fabrics, [FabricKind::Shm, FabricKind::Tcp]);

    for flags in [["--fabric", "rdma"], ["--device", "mlx5_0"]] {
        let mut server = start(&flags);
        assert_eq!(server.wait().code(), Some(2));
        let said = server.stderr();
        assert!(said.contains("install libibverbs1") || said.contains("--features rdma"), "{said}");
    }
    assert_eq!(start(&["--fabric", "rdma", "--expect-nic"]).wait().code(), Some(3));
    assert!(start(&["--expect-nic"]).line().starts_with("ready "));
}
