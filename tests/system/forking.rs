//! Nothing that a forked child does with an inherited handle harms its parent or the tree, or hangs.

use std::future::poll_fn;
use std::io::{Read, stdin};
use std::net::TcpStream;
use std::ops::Range;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::task::Poll;
use std::thread;

use farleaf::{Client, Error, Tree, TreeOptions, block_on};
use farleaf_common::control::SessionState;
use farleaf_common::ids::SessionId;
use futures_util::{FutureExt, StreamExt};
use memory_server::Server;

use crate::pool_file::pool_path;
use crate::support::{
    Memcached, RawSession, ServerProcess, children, eventually, fabric, fork, patient_client,
    scaled, url_of,
};

/// Long enough to need a record, and so a leased block.
fn value(key: &str) -> String {
    format!("{key:.<100}")
}

fn keys(who: &str, numbers: Range<usize>) -> impl Iterator<Item = String> {
    numbers.map(move |n| format!("{n:04} {who}"))
}

fn write(tree: &Tree, who: &str, numbers: Range<usize>) {
    keys(who, numbers).for_each(|key| tree.put(&key, value(&key)).unwrap());
}

fn verify(tree: &Tree, who: &str, numbers: Range<usize>) {
    keys(who, numbers).for_each(|key| assert_eq!(tree.get(&key).unwrap().unwrap(), *value(&key)));
}

#[track_caller]
fn assert_inherited<T: std::fmt::Debug>(outcome: farleaf::Result<T>) {
    assert!(matches!(outcome, Err(Error::Forked)), "{outcome:?}");
}

/// Runs `body` in a process of its own against two servers, and then finds nothing leaked.
fn alone_with_servers(body: impl FnOnce(&str)) {
    let children = children(|arguments| body(arguments[0]));
    let servers = ["0", "1"].map(|id| ServerProcess::start(&["--id", id]));
    children.spawn(&[&url_of(&servers)]).succeed();
    assert_eq!(servers.each_ref().map(|server| server.metric("fencings_total")), [0, 0]);
    assert_eq!(patient_client(&url_of(&servers)).gc().unwrap().blocks_freed, 0);
}

#[test]
fn a_parent_a_child_and_a_grandchild_write_through_one_handle() {
    alone_with_servers(|url| {
        let (client, count) = (patient_client(url), scaled(1000));
        let tree = client.open_tree("t").unwrap();
        write(&tree, "parent", 0..1);
        let child = fork(|| {
            write(&tree, "child", 0..1);
            let grandchild = fork(|| {
                write(&tree, "grandchild", 0..count);
                verify(&tree, "child", 0..1);
                block_on(client.as_async().close());
            });
            write(&tree, "child", 1..count);
            grandchild.succeed();
            block_on(client.as_async().close());
        });
        write(&tree, "parent", 1..count);
        child.succeed();
        write(&tree, "parent, later", 0..count);
        for who in ["parent", "child", "grandchild", "parent, later"] {
            verify(&tree, who, 0..count);
        }
        let report = tree.check().unwrap();
        assert!(report.ok() && report.keys == 4 * count as u64, "{report:?}");
        assert_eq!(client.counters().sessions_lost, 0);
    });
}

#[test]
fn each_kind_of_handle_goes_on_in_a_child_or_says_why_not() {
    alone_with_servers(|url| {
        let (client, closed) = (patient_client(url), patient_client(url));
        let (tree, doomed) = (client.open_tree("t").unwrap(), client.open_tree("doomed").unwrap());
        block_on(closed.as_async().close());
        write(&tree, "", 0..300);
        let (handle, typed) = (tree.as_async(), client.open_tree("n").unwrap().typed::<u8, u8>());
        let (mut scan, mut stream) = (tree.iter(), handle.iter());
        assert!(scan.next().is_some() && block_on(stream.next()).is_some());
        let mut loader = client.bulk_loader("loaded", TreeOptions::new()).unwrap();
        keys("", 0..300).for_each(|key| loader.push(&key, value(&key)).unwrap());
        let owner = client.as_async();
        let (mut begun, unbegun) = (Box::pin(owner.status()), Box::pin(handle.get("0000 ")));
        assert!(begun.as_mut().now_or_never().is_none());
        let mut held = Some((scan, stream, loader, begun, unbegun));

        let child = fork(|| {
            let (scan, stream, mut loader, begun, unbegun) = held.take().unwrap();
            assert_eq!((client.counters().round_trips, client.fabrics()), (0, vec![]));
            assert_eq!((tree.name(), handle.slot_bytes()), ("t", 16));
            assert_inherited(block_on(begun));
            assert_inherited(loader.push("z", ""));
            assert_inherited(loader.finish());
            assert!(block_on(unbegun).unwrap().is_some());
            assert!(
                scan.map(|entry| entry.unwrap().0.to_vec()).eq(keys("", 1..300).map(Vec::from))
            );
            assert_eq!(block_on(stream.map(Result::unwrap).count()), 299);

            typed.put(1, 2).unwrap();
            block_on(handle.put("async", "1")).unwrap();
            assert!(tree.compare_and_swap("async", Some(b"1"), Some(b"2")).unwrap().is_ok());
            tree.put_many(&[("many", "3")]).unwrap();
            assert_eq!(tree.get_many(&["async"]).unwrap(), [Some("2".as_bytes().into())]);
            assert!(tree.delete("async").unwrap() && block_on(handle.delete("many")).unwrap());
            assert_eq!((tree.count().unwrap(), tree.check().unwrap().keys), (300, 300));
            assert_eq!(client.fabrics(), [fabric()]);

            // A handle names one tree, and not whichever has its name now.
            assert!(client.drop_tree("doomed").unwrap());
            client.open_tree("doomed").unwrap();
            assert!(matches!(doomed.put("k", "v"), Err(Error::TreeDropped { .. })));
            assert!(closed.list_trees().unwrap_err().to_string().contains("closed"));
            block_on(owner.close());
            assert!(tree.put("k", "v").unwrap_err().to_string().contains("closed"));
        });
        child.succeed();
        fork(|| {
            block_on(owner.close());
            assert!(tree.get("k").unwrap_err().to_string().contains("closed"));
            drop(held.take());
        })
        .succeed();

        let (scan, _, loader, begun, _) = held.unwrap();
        assert_eq!((scan.map(Result::unwrap).count(), block_on(begun).unwrap().len()), (299, 2));
        assert!(loader.finish().unwrap().check().unwrap().ok());
        assert_eq!(typed.get(1).unwrap(), Some(2));
        assert_eq!(client.counters().sessions_lost, 0);
    });
}

#[test]
fn only_the_parent_commits_a_transaction_whose_closure_spans_a_fork() {
    alone_with_servers(|url| {
        let client = patient_client(url);
        let tree = &client.open_tree("t").unwrap().as_async();
        let owner = client.as_async();
        let mut begun = Box::pin(owner.transact(|tx| async move {
            ["a", "b"].into_iter().try_for_each(|key| tx.put(tree, key, value(key)))?;
            let mut polls = [Poll::Pending, Poll::Ready(Ok(()))].into_iter();
            poll_fn(|_| polls.next().unwrap()).await
        }));
        assert!(begun.as_mut().now_or_never().is_none());
        fork(|| assert_inherited(block_on(begun.as_mut()))).succeed();
        assert_eq!(block_on(tree.count()).unwrap(), 0);
        block_on(begun).unwrap();
        assert_eq!(block_on(tree.count()).unwrap(), 2);
    });
}

/// Forks again and again while other threads read, write, cancel, connect and log.
fn fork_while_busy(url: &str) {
    const FORKS: usize = 15;
    tracing_subscriber::fmt().with_writer(std::io::stderr).init();
    let (mut tree, stop) =
        (Some(patient_client(url).open_tree("t").unwrap()), AtomicBool::new(false));
    let shared = tree.clone().unwrap();
    let work: [&(dyn Fn() + Sync); 5] = [
        &|| write(&shared, "busy", 0..50),
        &|| keys("busy", 0..50).for_each(|key| _ = shared.delete(key).unwrap()),
        &|| shared.iter().for_each(|entry| _ = entry.unwrap()),
        &|| _ = block_on(async { shared.as_async().get_many(&["a"; 40]).now_or_never() }),
        &|| _ = patient_client(url).open_tree("t").unwrap().get("a").unwrap(),
    ];
    thread::scope(|scope| {
        for work in work {
            scope.spawn(|| {
                while !stop.load(Relaxed) {
                    work();
                    let _logging = std::io::stderr().lock();
                    thread::yield_now();
                }
            });
        }
        for n in 0..FORKS {
            let child = fork(|| {
                let (tree, own) = (tree.take().unwrap(), patient_client(url));
                write(&tree, "child", n..n + 1);
                verify(&own.open_tree("t").unwrap(), "child", 0..n + 1);
                assert!(tree.delete(format!("{n:04} child")).unwrap());
                write(&own.open_tree("t").unwrap(), "child", n..n + 1);
            });
            child.succeed();
        }
        stop.store(true, Relaxed);
    });
    verify(&shared, "child", 0..FORKS);
    assert!(shared.check().unwrap().ok());
}

#[test]
fn a_fork_may_come_at_any_moment_of_other_threads_work() {
    let children = children(|arguments| fork_while_busy(arguments[0]));
    let servers = ["0", "1"].map(|id| ServerProcess::start(&["--id", id]));
    children.spawn(&[&url_of(&servers)]).succeed();
    // No child has kept a session of its parent's alive.
    eventually("all sessions end", || servers.iter().all(|s| s.metric("sessions") == 0));
}

#[test]
#[ignore = "needs memcached"]
fn a_child_finds_its_servers_in_memcached() {
    let children = children(|arguments| fork_while_busy(arguments[0]));
    let memcached = Memcached::start();
    let _servers =
        ["0", "1"].map(|id| ServerProcess::start(&["--memcached", &memcached.address, "--id", id]));
    children.spawn(&[&memcached.url()]).succeed();
}

#[test]
fn a_child_that_outlives_its_killed_parent_keeps_none_of_its_sessions_alive() {
    let children = children(|arguments| {
        let (raw, client) = (RawSession::open(arguments[0]), patient_client(arguments[0]));
        let tree = client.open_tree("t").unwrap();
        write(&tree, "parent", 0..50);
        let child = fork(|| {
            println!("{}", raw.id().0);
            stdin().lines().next();
            write(&tree, "child", 0..50);
            verify(&tree, "parent", 0..50);
            println!("done");
        });
        child.succeed();
    });
    // The end of the connection must tell the server, since the lease will not.
    let server = ServerProcess::start(&["--lease", "10m"]);
    let watcher = RawSession::open(&server.url());
    let mut parent = children.spawn(&[&server.url()]);
    let session = SessionId(parent.line().parse().unwrap());
    assert_ne!(watcher.state_of(session), SessionState::Finished);
    parent.signal(libc::SIGKILL);
    eventually("it is finished", || watcher.state_of(session) == SessionState::Finished);
    eventually("its client's is too", || server.metric("sessions") == 1);
    parent.tell("go on");
    assert_eq!(parent.line(), "done");
}

#[test]
fn a_server_stays_its_parents_and_a_child_holds_neither_its_port_nor_its_file() {
    let children = children(|arguments| {
        let settings = Server::builder().size(16 << 20).fabrics([fabric()]).pool_file(arguments[0]);
        let mut server = Some(settings.clone().start().unwrap());
        let (url, address) = server.as_ref().map(|s| (s.url(), s.address().to_owned())).unwrap();
        let mut tree = Some(patient_client(&url).open_tree("t").unwrap());
        fork(|| assert!(server.take().unwrap().stop().unwrap_err().to_string().contains("fork")))
            .succeed();
        fork(|| {
            drop(server.take());
            write(&tree.take().unwrap(), "child", 0..10);
        })
        .succeed();

        let (mut told, tell) = std::io::pipe().unwrap();
        let mut tell = Some(tell);
        let idler = fork(|| {
            drop(tell.take());
            assert_eq!(told.read(&mut [0]).unwrap(), 0);
        });
        drop(tree);
        server.unwrap().stop().unwrap();
        eventually("the port is closed", || TcpStream::connect(&address).is_err());
        let server = settings.start().unwrap();
        let client = patient_client(&server.url());
        verify(&client.open_tree("t").unwrap(), "child", 0..10);
        assert_eq!(client.gc().unwrap().blocks_freed, 0);
        drop(tell);
        idler.succeed();
    });
    let (_directory, path) = pool_path();
    children.spawn(&[&path]).succeed();
}

#[test]
fn a_child_needs_no_secret_file_and_tries_again_after_failing_to_connect() {
    let children = children(|arguments| {
        let builder = Client::builder().secret_file(arguments[1]);
        let client = builder.timeout(std::time::Duration::from_secs(timeout_secs()));
        let tree = client.connect(arguments[0]).unwrap().open_tree("t").unwrap();
        let mut lines = stdin().lines();
        println!("connected");
        lines.next();
        fork(|| {
            let error = tree.put("k", "v").unwrap_err();
            assert!(matches!(error, Error::Unavailable { node: 0, .. }), "{error}");
            println!("failed");
            lines.next();
            eventually("it connects", || tree.put("k", "v").is_ok());
        })
        .succeed();
    });
    let (directory, path) = pool_path();
    let secret = directory.path().join("secret").to_str().unwrap().to_owned();
    let hidden = format!("{secret}.hidden");
    std::fs::write(&secret, "a secret that is long enough").unwrap();
    std::fs::copy(&secret, &hidden).unwrap();
    let mut server = ServerProcess::start(&["--pool", &path, "--secret-file", &hidden]);
    let mut parent = children.spawn(&[&server.url(), &secret]);
    assert_eq!(parent.line(), "connected");
    std::fs::remove_file(&secret).unwrap();
    server.process.kill();
    parent.tell("fork");
    assert_eq!(parent.line(), "failed");
    server.restart();
    parent.succeed();
}

/// On rdma the tests run on an emulated CPU.
fn timeout_secs() -> u64 {
    if fabric() == farleaf::FabricKind::Rdma { 15 } else { 2 }
}
