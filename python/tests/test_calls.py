"""What each call does, in its blocking and its asyncio form."""

import array
import ctypes
import datetime
import itertools
import math
import time

import pytest

import farleaf

HOUR = 3600


def numbered(count):
    return [(b"%06d" % number, b"v%d" % number) for number in range(count)]


def test_one_key(any_tree):
    assert any_tree.get(b"pear") is None
    assert any_tree.get(b"pear", 7) == 7
    assert any_tree.put(b"pear", b"green") is None
    assert any_tree.get(b"pear") == b"green"
    assert any_tree.delete(b"pear") is True
    assert any_tree.delete(b"pear") is False

    any_tree.put(b"", b"")
    assert any_tree.get(b"", 7) == b""
    key, value = b"k" * farleaf.MAX_KEY_BYTES, bytes(range(256)) * (farleaf.MAX_VALUE_BYTES // 256)
    any_tree.put(key, value)
    assert any_tree.get(key) == value


@pytest.mark.parametrize(
    "given",
    [
        "é€",
        bytearray("é€".encode()),
        memoryview(b"\xc3.\xa9.\xe2.\x82.\xac.")[::2],
        array.array("b", [-61, -87, -30, -126, -84]),
        ctypes.create_string_buffer("é€".encode(), 5),
    ],
    ids=lambda given: type(given).__name__,
)
def test_any_buffer_or_str_goes_in_and_bytes_come_out(tree, given):
    tree[given] = given
    ((key, value),) = tree.items()
    assert (type(key), type(value)) == (bytes, bytes)
    assert key == value == "é€".encode()


def test_a_buffer_of_wide_items_is_stored_whole_and_released(tree):
    numbers = array.array("d", [1.5, -2.0])
    tree["k"] = numbers
    numbers.append(3)
    assert array.array("d", tree["k"]).tolist() == [1.5, -2.0]


def test_pop_and_setdefault(any_tree):
    assert any_tree.setdefault("b", "") == b""
    assert any_tree.setdefault("b", "2") == b""
    any_tree.put_many({"a": "1", "c": "3"})
    assert any_tree.popitem() == (b"a", b"1")
    assert any_tree.pop("b") == b""
    assert any_tree.pop("b", None) is None
    with pytest.raises(KeyError, match="b"):
        any_tree.pop("b")
    any_tree.clear()
    with pytest.raises(KeyError, match="empty"):
        any_tree.popitem()


def test_compare_and_swap(any_tree):
    assert any_tree.compare_and_swap("k", "", "a") == (False, None)
    assert any_tree.compare_and_swap("k", None, "a")
    lost = any_tree.compare_and_swap("k", None, "b")
    assert not lost
    assert lost.found == b"a"
    assert any_tree.compare_and_swap("k", "a", None) == (True, b"a")
    assert any_tree.get("k") is None


def test_counters(any_tree):
    assert any_tree.increment("n") == 1
    assert any_tree.increment("n", -(2**63)) == 1 - 2**63
    with pytest.raises(farleaf.InvalidArgumentError):
        any_tree.increment("n", -2)
    assert any_tree.increment("n", 0) == 1 - 2**63


def test_expiry(any_tree):
    assert any_tree.time_to_live("k") is None
    assert not any_tree.expire("k", 1)
    assert not any_tree.persist("k")
    any_tree.put("k", "v", ttl=2 * HOUR)
    assert HOUR < any_tree.time_to_live("k") < 2 * HOUR + 1
    assert any_tree.expire("k", datetime.timedelta(hours=5))
    assert 4 * HOUR < any_tree.time_to_live("k") < 5 * HOUR + 1
    assert any_tree.persist("k")
    assert any_tree.time_to_live("k") == math.inf
    any_tree.put("k", "v", ttl=0.001)
    time.sleep(0.005)
    assert any_tree.get("k") is None


def test_a_lease(any_tree):
    assert any_tree.compare_and_swap("lease", None, "me", ttl=HOUR)
    assert any_tree.compare_and_swap("lease", None, "you", ttl=HOUR).found == b"me"
    assert any_tree.compare_and_swap("lease", "me", "me", ttl=3 * HOUR)
    assert 2 * HOUR < any_tree.time_to_live("lease") < 3 * HOUR + 1
    with pytest.raises(ValueError, match="no time to live"):
        any_tree.compare_and_swap("lease", "me", None, ttl=HOUR)


@pytest.mark.parametrize("count", [0, 3, 300])
def test_batches(any_tree, count):
    entries = dict(numbered(count))
    any_tree.put_many(iter(entries.items()))
    assert any_tree.get_many([b"none", *entries]) == [None, *entries.values()]
    any_tree.put_many([["k", "first"], ("k", "last")])
    assert any_tree.delete_many(key for key in [b"none", *entries]) == count
    assert list(any_tree.items()) == [(b"k", b"last")]


def test_every_mix_of_scan_options_agrees_with_a_sorted_list(any_tree):
    keys = [b"", b"a", b"a\xff", b"a\xff\xff", b"b", b"b0", b"b1", b"c", b"\xff", b"\xff\xff"]
    any_tree.put_many((key, key + b"!") for key in keys)
    mixes = itertools.product(
        [None, b"a\xff", b"b", b"\xff"], [None, b"a", b"b1"], [None, b"", b"b1", b"d"]
    )
    for prefix, start, stop in mixes:
        inside = [
            key
            for key in keys
            if key.startswith(prefix or b"")
            and key >= (start or b"")
            and (stop is None or key < stop)
        ]
        where = {"prefix": prefix, "start": start, "stop": stop}
        assert any_tree.count(**where) == len(inside), where
        assert list(any_tree.keys(**where)) == inside, where
        assert list(any_tree.values(**where, limit=1)) == [key + b"!" for key in inside[:1]], where
        last_two = [(key, key + b"!") for key in inside[::-1][:2]]
        assert list(any_tree.items(**where, reverse=True, limit=2)) == last_two, where
    assert list(any_tree.keys(limit=0)) == []


def test_a_long_scan_goes_on_while_its_keys_are_deleted(any_client):
    entries = numbered(700)
    tree, seen = any_client.bulk_load("t", entries), []
    for entry in tree.items():
        seen.append(entry)
        if len(seen) % 100 == 0:
            tree.delete_range(None, entry[0])
    assert seen == entries
    assert list(tree.keys()) == [entries[-1][0]]


def test_a_scan_of_long_values_reads_only_a_little_ahead(client, tree):
    value = bytes(200_000)
    tree.put_many((b"%03d" % number, value) for number in range(60))
    before = client.counters()["bytes_read"]
    assert next(iter(tree.values())) == value
    assert client.counters()["bytes_read"] - before < 30 * len(value)


def test_searches_and_wide_deletes(any_tree):
    assert any_tree.first() is None
    any_tree.put_many({"/": "1", "/home/": "2", "/home/ada/": "3", "/usr/": "4"})
    assert any_tree.first() == (b"/", b"1")
    assert any_tree.last() == (b"/usr/", b"4")
    assert any_tree.floor("/i") == (b"/home/ada/", b"3")
    assert any_tree.ceiling("/i") == (b"/usr/", b"4")
    assert any_tree.longest_prefix("/home/" + "b" * 1000) == (b"/home/", b"2")
    assert any_tree.delete_prefix("/home") == 2
    assert any_tree.delete_range("/a", None) == 1
    assert any_tree.count() == 1


def test_the_catalog(any_client):
    assert any_client.find_tree("é") is None
    doomed = any_client.open_tree("é")
    any_client.open_tree("a")
    assert any_client.find_tree("é").name == "é"
    assert any_client.list_trees() == ["a", "é"]
    assert any_client.drop_tree("é") is True
    assert any_client.drop_tree("é") is False
    with pytest.raises(farleaf.TreeDroppedError):
        doomed.get("k")
    with pytest.raises(farleaf.TreeDroppedError):
        list(doomed.items())


def test_bulk_load(any_client):
    assert any_client.bulk_load("t", iter(numbered(1000))).count() == 1000
    unread = iter(numbered(1))
    with pytest.raises(farleaf.TreeExistsError):
        any_client.bulk_load("t", unread)
    assert list(unread) == numbered(1)
    assert list(any_client.bulk_load("t", {"k": "v"}, replace=True).keys()) == [b"k"]


def test_a_bulk_load_that_fails_leaves_the_old_tree(any_client):
    def failing():
        yield from numbered(600)
        raise OSError("the disk went away")

    old = any_client.bulk_load("t", {"k": "v"})
    with pytest.raises(OSError, match="the disk"):
        any_client.bulk_load("t", failing(), replace=True)
    with pytest.raises(ValueError, match="position 600"):
        any_client.bulk_load("t", [*numbered(600), ("0", "")], replace=True)
    assert old.get("k") == b"v"


def test_a_closed_client_refuses_every_call(any_client, any_tree):
    any_tree.put("k", "v")
    scan = any_tree.keys(limit=1)
    assert not any_client.closed
    any_client.close()
    any_client.close()
    assert any_client.closed
    calls = [lambda: any_tree.get("k"), lambda: any_tree.put("k", "v"), lambda: next(scan)]
    for call in [*calls, any_client.list_trees, lambda: any_client.transact(print)]:
        with pytest.raises(ValueError, match="closed"):
            call()
