"""Handles work after a fork and when pickled, and processes end cleanly with them open."""

import asyncio
import gc
import json
import multiprocessing
import os
import pickle
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import PATIENCE, run_python, wait_until
from tasks import double

import farleaf
import farleaf.aio

# Python 3.12 warns of any fork in a process that has threads.
pytestmark = pytest.mark.filterwarnings("ignore:.*multi-threaded.*:DeprecationWarning")


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_a_pool_reads_and_writes_one_tree(client, tree, method):
    tree.update({f"given/{number:02}": str(number) for number in range(40)}, sum="0")
    with multiprocessing.get_context(method).Pool(2) as pool:
        tasks = [(client, tree, number) for number in range(40)]
        handles = pool.starmap_async(double, tasks, chunksize=1).get(PATIENCE)
        pool.close()
        pool.join()
    assert list(map(int, tree.values(prefix="double/"))) == list(range(0, 80, 2))
    assert int(tree["sum"]) == sum(range(40))
    # Each worker had one client and one tree for all its tasks.
    assert len(set(handles)) <= 2


def test_a_worker_that_cannot_open_its_tree_fails_the_task_and_not_the_pool(client, tree):
    client.drop_tree(tree.name)
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        with pytest.raises(farleaf.TreeDroppedError):
            pool.apply_async(len, [tree]).get(PATIENCE)
        assert pool.apply_async(len, [client.open_tree(tree.name)]).get(PATIENCE) == 0


def in_child(work):
    if (child := os.fork()) == 0:
        status = 1
        try:
            work()
            status = 0
        finally:
            os._exit(status)
    assert os.waitpid(child, 0)[1] == 0


@pytest.mark.parametrize("fabric", ["shm", "tcp"])
def test_a_forked_child_goes_on_with_a_scan_and_its_close_leaves_the_servers_running(fabric):
    keys = [b"%04d" % number for number in range(2000)]
    with farleaf.local(size=16 << 20, fabric=fabric, timeout=PATIENCE) as client:
        tree = client.bulk_load("t", dict.fromkeys(keys, b""))
        scan = tree.keys(stop="a")
        first = next(scan)

        def child():
            assert [first, *scan] == keys
            tree["child"] = "was here"
            client.close()

        in_child(child)
        assert [first, *scan] == keys
        assert tree["child"] == b"was here"


def test_a_fork_may_come_while_other_threads_are_in_calls(client, tree):
    stop = threading.Event()

    def work():
        while not stop.is_set():
            tree.put_many(dict.fromkeys("abc", "v"))
            tree.increment("n", 0)

    def child():
        tree.increment("n")
        client.close()

    with ThreadPoolExecutor(2) as pool:
        workers = [pool.submit(work) for _ in range(2)]
        try:
            wait_until(lambda: "n" in tree)
            for _ in range(5):
                in_child(child)
        finally:
            stop.set()
    assert [worker.exception() for worker in workers] == [None, None]
    assert tree.increment("n", 0) == 5


def test_a_transaction_that_forks_commits_only_in_the_parent(client, tree):
    parent = os.getpid()

    def body(tx):
        tx.put(tree, "k", "v")
        return os.fork()

    try:
        child = client.transact(body)
    except farleaf.OutcomeUnknownError:
        assert os.getpid() != parent
        os._exit(0)
    finally:
        if os.getpid() != parent:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0
    assert tree["k"] == b"v"


def test_a_forked_child_runs_a_loop_of_its_own(client):
    shared = asyncio.run(farleaf.aio.connect(client.url, timeout=PATIENCE))
    tree = asyncio.run(shared.open_tree("t"))
    in_child(lambda: asyncio.run(tree.increment("n")))
    assert asyncio.run(tree.increment("n")) == 2
    asyncio.run(shared.close())


def test_a_tree_keeps_its_local_servers_running_until_it_is_gone():
    client = farleaf.local(size=16 << 20)
    tree, url, alive = client.open_tree("t"), client.url, weakref.ref(client)
    assert pickle.loads(pickle.dumps(tree)) is tree
    scan = iter(tree)
    tree["k"] = "v"
    del client, tree
    gc.collect()
    assert alive() is None
    assert list(scan) == [b"k"]
    with pytest.raises(farleaf.UnavailableError):
        farleaf.connect(url, timeout=0.05)


def leaked_bytes(server):
    """What a sweep frees, once the server has seen the last client go."""
    sweeps = []

    def sweep():
        sweeps.append(server.command("gc", "--json"))
        return sweeps[-1].returncode == 0

    wait_until(sweep)
    return json.loads(sweeps[-1].stdout)["bytes_freed"]


OPENING = """
import asyncio, atexit, multiprocessing, os, shelve, sys, threading
atexit.register(lambda: at_exit())
at_exit = lambda: None
import farleaf, farleaf.aio
tree = farleaf.connect(sys.argv[1]).open_tree("t")
def write():
    tree["k"] = bytes(1000)
"""

ENDINGS = {
    "handles are open": "write(); scan = iter(tree); next(scan)",
    "a handle is never freed": """
import ctypes
ctypes.pythonapi.Py_IncRef(ctypes.py_object(tree))
write()
""",
    "an early atexit handler writes": "at_exit = write",
    "daemon threads are in calls": """
def work():
    while True:
        tree.get_many(["k"] * 100)
write()
for _ in range(3):
    threading.Thread(target=work, daemon=True).start()
""",
    "a loop is abandoned": """
async def begin():
    tree = await (await farleaf.aio.connect(sys.argv[1])).open_tree("t")
    await tree.put("k", bytes(1000))
    return tree
loop = asyncio.new_event_loop()
kept = loop.run_until_complete(begin())
""",
    "a forked worker ends": """
import warnings; warnings.simplefilter("ignore", DeprecationWarning)
worker = multiprocessing.get_context("fork").Process(target=write)
worker.start()
worker.join()
""",
}


@pytest.mark.parametrize("ending", ENDINGS.values(), ids=ENDINGS)
def test_the_interpreter_exits_in_silence_and_leaks_nothing(server, ending):
    run_python(OPENING + ending, server.tcp_url)
    assert leaked_bytes(server) == 0
    assert server.command("--tree", "t", "get", "k").returncode == 0


def test_an_abrupt_exit_does_leak(server):
    run_python(OPENING + "write(); os._exit(0)", server.tcp_url)
    assert leaked_bytes(server) > 0


def test_the_interpreter_exits_with_local_servers_running():
    program = """
        import threading, farleaf
        tree = farleaf.local(2, size=16 << 20).open_tree("t")
        def work():
            while True:
                tree.increment("n")
        threading.Thread(target=work, daemon=True).start()
        print(tree.setdefault("k", "v"))
    """
    assert run_python(program) == "b'v'\n"
