"""Bad input and failing clusters raise exceptions that name the cause, of Python's own kinds."""

import datetime
import math
import mmap
import pickle

import pytest

import farleaf

BAD_CALLS = [
    (lambda t: t.get(5), TypeError, "the key must be bytes, a buffer or a str, not int"),
    (lambda t: t.put("k", None), TypeError, "the value must be .* not NoneType"),
    (lambda t: t.put("\ud800", "v"), UnicodeEncodeError, "surrogate"),
    (lambda t: t.get(bytes(513)), ValueError, "the key is 513 bytes long, and the limit is 512"),
    (lambda t: t.get("é" * 257), ValueError, "the key is 514 bytes long"),
    (lambda t: t.put("k", bytes(2**20 + 1)), ValueError, "the limit is 1048576"),
    (lambda t: t.put("k", mmap.mmap(-1, 2**30)), ValueError, "1073741824 bytes long"),
    (lambda t: t.put("k", "v", ttl=-1), ValueError, "the time to live cannot be -1"),
    (lambda t: t.put("k", "v", ttl=math.nan), ValueError, "cannot be NaN"),
    (lambda t: t.put("k", "v", ttl=math.inf), ValueError, "cannot be inf"),
    (lambda t: t.put("k", "v", ttl=datetime.timedelta.max), ValueError, "100 years"),
    (lambda t: t.put("k", "v", ttl="30s"), TypeError, "seconds or a timedelta, not str"),
    (lambda t: t.increment("k", 2**63), ValueError, "cannot be 9223372036854775808"),
    (lambda t: t.increment("k", 10**5000), ValueError, "cannot be so far from zero"),
    (lambda t: t.increment("k", 1.5), TypeError, "must be an int, not float"),
    (lambda t: t.get_many("abc"), TypeError, "in a list or another iterable, not str"),
    (lambda t: t.delete_many(5), TypeError, "not iterable"),
    (lambda t: t.put_many([("k", "v"), 5]), TypeError, "the entry must be a pair, not int"),
    (lambda t: t.put_many([("k", "v"), ("k",)]), ValueError, "must be a pair"),
    (lambda t: t.put_many([iter(bytes, None)]), ValueError, "must be a pair"),
    (lambda t: t.put_many([("k", "v"), (bytes(513), "v")]), ValueError, "513 bytes"),
    (lambda t: t.items(prefix=5), TypeError, "the bound must be"),
    (lambda t: t.items(limit=-1), ValueError, "the limit cannot be -1"),
    (lambda t: t.keys(end="z"), TypeError, 'no option called "end"'),
    (lambda t: t.delete_prefix(None), TypeError, "the bound must be"),
]


def test_bad_arguments_are_refused_and_write_nothing(any_tree):
    for call, kind, words in BAD_CALLS:
        with pytest.raises(kind, match=words) as caught:
            call(any_tree)
        assert isinstance(caught.value, farleaf.Error) == (kind is ValueError), words
    assert any_tree.count() == 0


@pytest.mark.parametrize(
    ("call", "kind", "words"),
    [
        (lambda: farleaf.connect("no URL"), ValueError, "no URL"),
        (lambda: farleaf.connect(None), TypeError, "the URL must be a str"),
        (lambda: farleaf.local(0), ValueError, "1 to 256 servers"),
        (lambda: farleaf.local(-1), ValueError, "the number of servers cannot be -1"),
        (lambda: farleaf.local(size=1), ValueError, "64 ?KiB"),
        (lambda: farleaf.local(fabric="rdma"), ValueError, "shm or tcp"),
        (lambda: farleaf.local(timeout=0), ValueError, "from 1 ms to a day"),
        (lambda: farleaf.local(connections=65), ValueError, "not 65"),
        (lambda: farleaf.local(port=256), ValueError, "the port cannot be 256"),
        (lambda: farleaf.local(cache_bytes="1GiB"), TypeError, "cache_bytes must be an int"),
        (lambda: farleaf.local(timeuot=1), TypeError, 'no setting called "timeuot"'),
        (lambda: farleaf.local(timeuot=None), TypeError, 'no setting called "timeuot"'),
        (lambda: farleaf.local().open_tree(""), ValueError, "name"),
        (lambda: farleaf.local().open_tree(b"t"), TypeError, "name of a tree must be a str"),
    ],
)
def test_bad_settings(call, kind, words):
    with pytest.raises(kind, match=words):
        call()


def test_secrets(start_server, tmp_path):
    path = tmp_path / "secret"
    path.write_text("open sesame")
    server = start_server("--secret-file", path)
    with pytest.raises(farleaf.RefusedError, match="secret") as caught:
        farleaf.connect(server.url, secret="guess")
    assert pickle.loads(pickle.dumps(caught.value)).kind == "Secret"
    for settings in ({"secret": memoryview(b"open sesame")}, {"secret_file": path}):
        with farleaf.connect(server.url, **settings) as client:
            assert "sesame" not in repr(client)
            pickled = pickle.dumps(client)
        # The client is closed, so this one connects for itself.
        with pickle.loads(pickled) as again:
            assert again.list_trees() == []


def test_a_full_pool_says_how_much_of_a_batch_was_written():
    value = bytes(100_000)
    with farleaf.local(size=4 << 20) as client:
        tree = client.open_tree("t")
        with pytest.raises(farleaf.OutcomeUnknownError) as caught:
            tree.put_many((b"%03d" % number, value) for number in range(100))
        assert isinstance(caught.value.__cause__, farleaf.PoolFullError)
        assert tree.count(stop=b"%03d" % caught.value.done) == caught.value.done
        with pytest.raises(MemoryError, match="the pool is full"):
            tree["more"] = value * 10


def test_a_lost_server_is_a_connection_error_after_the_entries_already_read(server):
    with farleaf.connect(server.tcp_url, timeout=1.5) as client:
        tree = client.bulk_load("t", ((b"%05d" % number, b"") for number in range(20_000)))
        scan = iter(tree)
        seen = [next(scan)]
        server.kill()
        with pytest.raises(ConnectionError, match="node 0 is unavailable"):
            seen.extend(scan)
    assert 8 < len(seen) < 20_000
    assert seen == [b"%05d" % number for number in range(len(seen))]


def test_every_exception_is_a_farleaf_error_that_can_cross_processes():
    kinds = [getattr(farleaf, name) for name in farleaf.__all__ if name.endswith("Error")]
    assert farleaf.TimedOutError in kinds
    for kind in kinds:
        error = pickle.loads(pickle.dumps(kind("why")))
        assert (type(error), str(error), kind.__module__) == (kind, "why", "farleaf")
        assert isinstance(error, farleaf.Error)
