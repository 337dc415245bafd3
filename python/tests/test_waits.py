"""Waits release the GIL, signals interrupt them, and threads share handles."""

import contextlib
import itertools
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import PATIENCE, wait_until

import farleaf

WAITS = {
    "get": lambda client, tree: tree.get("k"),
    "get_many": lambda client, tree: tree.get_many(["k"] * 100)[0],
    "scan": lambda client, tree: next(iter(tree.values())),
    "transact": lambda client, tree: client.transact(lambda tx: tx.get(tree, "k")),
}


@pytest.fixture
def far(server):
    with farleaf.connect(server.tcp_url, timeout=PATIENCE) as client:
        tree = client.open_tree("t")
        tree["k"] = "v"
        yield server, client, tree


@contextlib.contextmanager
def once_waiting(client, action):
    """Has another thread act once the client has sent something."""
    before = client.counters()["round_trips"]

    def watch():
        wait_until(lambda: client.counters()["round_trips"] > before)
        action()

    with ThreadPoolExecutor() as pool:
        watching = pool.submit(watch)
        yield
        watching.result()


@contextlib.contextmanager
def handling(number, handler):
    """Gives a function that sends the signal."""
    old = signal.signal(number, handler)
    try:
        yield lambda: os.kill(os.getpid(), number)
    finally:
        signal.signal(number, old)


@pytest.mark.parametrize("wait", WAITS.values(), ids=WAITS)
def test_a_wait_lets_other_threads_run_and_ends_on_ctrl_c(far, wait):
    server, client, tree = far
    with server.stopped(), once_waiting(client, server.resume):
        assert wait(client, tree) == b"v"
    with (
        handling(signal.SIGINT, signal.default_int_handler) as ctrl_c,
        server.stopped(),
        once_waiting(client, ctrl_c),
        pytest.raises(KeyboardInterrupt) as caught,
    ):
        wait(client, tree)
    assert caught.value.__context__ is None
    assert wait(client, tree) == b"v"


def test_an_interrupted_write_holds_no_lock_and_overtakes_no_later_one(far):
    server, client, tree = far
    with (
        handling(signal.SIGINT, signal.default_int_handler) as ctrl_c,
        server.stopped(),
        once_waiting(client, ctrl_c),
        pytest.raises(KeyboardInterrupt),
    ):
        tree["k"] = "interrupted"
    tree["k"] = "later"
    client.close()
    with farleaf.connect(server.url) as other:
        assert other.open_tree("t").compare_and_swap("k", "later", "last")
        assert other.counters()["locks_recovered"] == 0


def test_a_signal_handler_may_write_the_leaf_that_the_waiting_call_has_locked(far):
    server, client, tree = far

    def handler(*_):
        server.resume()
        tree["handler"] = "ran"

    with handling(signal.SIGUSR1, handler) as send, server.stopped(), once_waiting(client, send):
        tree["k"] = "waited"
    assert tree == {b"handler": b"ran", b"k": b"waited"}


@pytest.mark.parametrize(
    "endless",
    [
        lambda server, tree: farleaf.connect(server.url, timeout=PATIENCE),
        lambda server, tree: tree.get_many(itertools.repeat("k", 20_000_000)),
    ],
    ids=["connect", "arguments"],
)
def test_a_signal_also_ends_what_comes_before_any_round_trip(far, endless):
    server, _, tree = far

    def handler(*_):
        raise InterruptedError

    with handling(signal.SIGALRM, handler), server.stopped(), pytest.raises(InterruptedError):
        signal.setitimer(signal.ITIMER_REAL, 0.05)
        endless(server, tree)


def test_threads_share_a_tree_and_pop_each_entry_once(client, tree):
    queue = client.bulk_load("queue", ((b"%03d" % number, b"") for number in range(200)))
    together = threading.Barrier(4)

    def add_one(tx):
        tx.put(tree, "sum", str(int(tx.get(tree, "sum") or 0) + 1))

    def work(name):
        together.wait()
        winner, popped = tree.setdefault("winner", name), []
        with contextlib.suppress(KeyError):
            while True:
                popped.append(queue.popitem()[0])
                tree.increment("n")
                client.transact(add_one)
        return winner, popped

    with ThreadPoolExecutor(4) as pool:
        winners, popped = zip(*pool.map(work, "abcd"), strict=True)
    assert set(winners) == {tree["winner"]}
    assert sorted(itertools.chain(*popped)) == [b"%03d" % number for number in range(200)]
    assert (tree.increment("n", 0), tree["sum"]) == (200, b"200")


def test_closing_a_local_client_ends_other_threads_calls_with_an_error():
    client = farleaf.local(size=16 << 20)
    tree = client.open_tree("t")

    def work():
        while True:
            tree.increment("n")

    with ThreadPoolExecutor(2) as pool:
        workers = [pool.submit(work) for _ in range(2)]
        wait_until(lambda: tree.increment("n", 0) > 100)
        client.close()
    assert ["closed" in str(worker.exception()) for worker in workers] == [True, True]
