"""A tree is a MutableMapping, by CPython's own tests and as the standard library uses one."""

import collections
import itertools
import shelve
from collections.abc import MutableMapping

import pytest
from support import PATIENCE
from test import mapping_tests

import farleaf

names = map(str, itertools.count())


@pytest.fixture(scope="module")
def own_client():
    with farleaf.local(size=64 << 20, timeout=PATIENCE) as client:
        yield client


class OnTrees:
    @pytest.fixture(autouse=True)
    def use_client(self, own_client):
        self.client = own_client

    def _empty_mapping(self):
        return self.client.open_tree(next(names))

    def _reference(self):
        return {b"1": b"2", b"key1": b"value1", b"key2": b"\0\xff"}


class TestBasicProtocol(OnTrees, mapping_tests.BasicTestMappingProtocol):
    pass


class TestFullProtocol(OnTrees, mapping_tests.TestMappingProtocol):
    def _full_mapping(self, data):
        def fit(given):
            return str(given) if isinstance(given, int) else given

        return super()._full_mapping({fit(key): fit(value) for key, value in data.items()})

    # These expect to read back a str, an int or a list.
    test_values = test_items = test_getitem = test_update = test_get = None
    test_setdefault = test_popitem = test_pop = None
    # These are of dict, and not of MutableMapping.
    test_constructor = test_fromkeys = test_copy = None


class TestShelf(OnTrees, mapping_tests.BasicTestMappingProtocol):
    """As CPython tests a shelf on each of its own databases."""

    def _empty_mapping(self):
        return shelve.Shelf(super()._empty_mapping())

    def _reference(self):
        return {"key1": "value1", "key2": 2, "key3": (1, 2, 3)}


def test_a_shelf_writes_back_and_leaves_the_tree_open(tree):
    with shelve.Shelf(tree, writeback=True) as shelf:
        shelf["list"] = [1]
        shelf["list"].append(2)
    assert dict(shelve.Shelf(tree)) == {"list": [1, 2]}


def test_operators(tree):
    assert isinstance(tree, MutableMapping)
    tree.update({"b": "2"}, a="1")
    assert (len(tree), "a" in tree, b"c" in tree) == (2, True, False)
    assert tree == {b"a": b"1", b"b": b"2"} == {**tree}
    assert collections.ChainMap({b"c": b"3"}, tree)[b"a"] == b"1"
    del tree["a"]
    for missing in (tree.__getitem__, tree.__delitem__):
        with pytest.raises(KeyError) as caught:
            missing("a")
        assert caught.value.args == ("a",)


def test_views_are_live_sets_in_order_of_key(tree):
    keys, values, items = tree.keys(), tree.values(), tree.items()
    assert not keys
    tree.update(b="2", a="1")
    assert keys & {b"a", b"c"} == {b"a"}
    assert (b"2" in values, b"3" in values, (b"a", b"1") in items) == (True, False, True)
    assert list(reversed(tree)) == list(reversed(keys)) == [b"b", b"a"]
    assert list(reversed(values)) == [b"2", b"1"]
    assert list(reversed(items)) == [(b"b", b"2"), (b"a", b"1")]


def test_views_and_truth_cost_a_scan_and_not_a_get_for_each_key(client):
    tree = client.bulk_load("t", ((b"%05d" % number, b"v") for number in range(5000)))

    def round_trips(use):
        before = client.counters()["round_trips"]
        assert use()
        return client.counters()["round_trips"] - before

    assert 0 < round_trips(lambda: sum(1 for _ in tree.items())) < 500
    assert 0 < round_trips(lambda: b"w" not in tree.values()) < 500
    # The client also reads the catalog once a second.
    assert 0 < min(round_trips(lambda: bool(tree)) for _ in range(5)) <= 2
