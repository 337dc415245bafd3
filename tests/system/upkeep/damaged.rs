//! Damage to a pool's tables does not spread, and nor does a full file system kill anyone.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::process::Command;

use farleaf::Error;
use farleaf_common::block::Returned;
use farleaf_common::control::Request;

use super::{assert_as_loaded, load};
use crate::pool_file::pool_path;
use crate::support::{Process, RawSession, ServerProcess, farleaf, patient_client, under};

const KEYS: usize = 1000;
/// Where the parts of a pool of 2 MiB start.
const SESSIONS_AT: u64 = 512 + 1024 * 8;
const BITMAP_AT: u64 = SESSIONS_AT + 32 * 16 + 128 * 8;

fn flip(path: &str, at: u64) {
    let (file, mut byte) = (File::options().read(true).write(true).open(path).unwrap(), [0]);
    file.read_exact_at(&mut byte, at).unwrap();
    file.write_all_at(&[byte[0] ^ 4], at).unwrap();
}

#[test]
fn a_closed_file_with_damaged_tables_is_refused_and_can_be_rebuilt() {
    let (_directory, path) = pool_path();
    let flags = ["--pool", &path, "--size", "2MiB"];
    let mut server = ServerProcess::start(&flags);
    load(&patient_client(&server.url()), "t", KEYS);
    server.terminate();
    let whole = fs::read(&path).unwrap();

    // The next session and incarnation, a lock, the session table, and the bitmap in two places.
    for at in [257, 264, 600, SESSIONS_AT + 24, BITMAP_AT, BITMAP_AT + 1500] {
        fs::write(&path, &whole).unwrap();
        flip(&path, at);
        let damaged = fs::read(&path).unwrap();
        let (status, said) = ServerProcess::refusal(&flags);
        assert!(
            status == 2 && said.contains("it is damaged") && said.contains("--rebuild"),
            "{said}"
        );
        assert!(fs::read(&path).unwrap() == damaged);
    }

    File::options().write(true).open(&path).unwrap().write_all_at(&[0; 512], BITMAP_AT).unwrap();
    ServerProcess::start(&[&flags[..], &["--rebuild"]].concat()).terminate();
    let mut server = ServerProcess::start(&flags);
    let client = patient_client(&server.url());
    let tree = client.open_tree("t").unwrap();
    assert_as_loaded(&tree, KEYS);
    let refused = tree.put("new", [0; 1000]).unwrap_err();
    assert!(matches!(refused, Error::PoolFull { .. }) && refused.to_string().contains("rebuilt"));
    assert_eq!(server.metric("pool_rebuilding"), 1);

    farleaf(&server.url(), &["gc"]).expect(0, &["freed 0 blocks"]);
    let other = load(&client, "other", KEYS);
    [&tree, &other].into_iter().for_each(|tree| assert_as_loaded(tree, KEYS));
    assert_eq!(client.gc().unwrap().blocks_freed, 0);
    drop((client, tree, other));
    server.terminate();
    server.restart();
    assert_as_loaded(&patient_client(&server.url()).open_tree("t").unwrap(), KEYS);
}

#[test]
fn check_finds_a_block_that_is_in_a_tree_and_is_not_lent() {
    let server = ServerProcess::start(&["--size", "2MiB"]);
    let tree = patient_client(&server.url()).open_tree("t").unwrap();
    let value = Vec::from_iter((0..500_u32).map(|n| (n / 2) as u8));
    tree.put("k", &value).unwrap();
    assert!(tree.check().unwrap().ok());

    let raw = RawSession::open(&server.url());
    let pool = raw.read(0, 1 << 20);
    let offset = pool.windows(500).position(|bytes| bytes == value).unwrap() - 12;
    let first_word = &pool[offset..][..8];
    let tag =
        farleaf_common::block::Tag::from_bits(u64::from_le_bytes(first_word.try_into().unwrap()));
    raw.call(Request::Free(vec![Returned { offset: offset as u64, tag }]));
    raw.write(offset as u64, first_word).unwrap();
    assert!(tree.get("k").unwrap().is_some());
    farleaf(&server.url(), &["--tree", "t", "check"]).expect(1, &["is not lent", "--rebuild"]);
}

/// The script's `$0` is the server, and it prints what each step gave.
const FILLING: &str = r#"
mount -t tmpfs -o size=24m tmpfs "$1" && cd "$1" || exit
serve() { rm -f "$2/out"; mkfifo "$2/out"; "$0" --pool pool --size 16MiB --listen 127.0.0.1:0 >"$2/out" 2>"$2/log" & read -r _ url <"$2/out"; }
serve "$@"
head -c 1000000 /dev/zero >"$2/value"
"$3" --url "$url" put first --file "$2/value"; echo "first $?"
cat /dev/zero >filler 2>/dev/null
for key in 1 2 3 4 5 6; do "$3" --url "$url" put $key --file "$2/value" 2>"$2/error"; status=$?; done
echo "last $status $(grep -c 'pool is full' "$2/error")"
"$3" --url "$url" check >/dev/null; echo "check $?"
kill $!; wait $!; echo "stop $?"
fallocate --dig-holes pool && cat /dev/zero >>filler 2>/dev/null
serve "$@"; [ -z "$url" ] || kill $!; wait $!; echo "start $? $(grep -c 'no room' "$2/log")"
"#;

#[test]
#[ignore = "it needs a mount namespace"]
fn in_namespaces_a_tmpfs_that_fills_up_later_gives_errors_and_no_sigbus() {
    let [mounted, scratch] = [(); 2].map(|()| tempfile::tempdir().unwrap());
    let [server, command] = ["memory-server", "farleaf"].map(crate::support::binary);
    let mut script = Command::new("bash");
    script.args(["-c", FILLING]).arg(server.get_program()).arg(mounted.path()).arg(scratch.path());
    script.arg(command.get_program());
    let wrapper = ["unshare", "--user", "--map-root-user", "--mount"];
    let lines = Process::spawn(under(&wrapper, script)).succeed();
    assert_eq!(lines, ["first 0", "last 3 1", "check 0", "stop 0", "start 2 1"]);
}
