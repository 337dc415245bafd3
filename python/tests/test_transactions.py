"""Transactions, in their blocking and their asyncio form."""

import pytest

import farleaf


def test_one_transaction_spans_trees_and_sees_its_own_writes(any_client, any_tree):
    other = any_client.open_tree("other")
    any_tree.put("old", "inode")

    def move(tx):
        tx.put(other, "new", tx.get(any_tree, "old"), ttl=3600)
        tx.delete(any_tree, "old")
        assert other.get("new") is None
        return tx.get(any_tree, "old"), tx.get_many(other, ["new", "none"])

    assert any_client.transact(move) == (None, [b"inode", None])
    assert (any_tree.get("old"), other.get("new")) == (None, b"inode")
    assert other.time_to_live("new") < 3601


@pytest.mark.parametrize("raises", [False, True])
def test_a_run_that_read_a_stale_value_ends_nothing(any_client, any_tree, raises):
    seen = []

    def copy(tx):
        seen.append(tx.get(any_tree, "a"))
        tx.get(any_tree, "b")
        if len(seen) == 1:
            any_tree.put("a", "new")
            if raises:
                raise LookupError
        tx.put(any_tree, "b", seen[-1])
        return len(seen)

    any_tree.put("a", "old")
    assert any_client.transact(copy) == 2
    assert seen == [b"old", b"new"]
    assert any_tree.get("b") == b"new"


def test_an_exception_writes_nothing_and_is_passed_on(any_client, any_tree):
    error = LookupError("mine")

    def fail(tx):
        tx.put(any_tree, "k", "v")
        raise error

    with pytest.raises(LookupError) as caught:
        any_client.transact(fail)
    assert caught.value is error
    assert any_tree.get("k") is None


def test_ctrl_c_in_the_body_is_never_retried(client, tree):
    kept = []

    def interrupted(tx):
        kept.append(tx)
        tx.put(tree, "b", tx.get(tree, "a") or "")
        tree["a"] = "changed"
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        client.transact(interrupted)
    (tx,) = kept
    assert "b" not in tree
    with pytest.raises(ValueError, match="after its function has returned"):
        tx.put(tree, "b", "late")


def test_misuse_is_an_error(any_client, any_tree):
    kept = any_client.transact(lambda tx: tx)
    with pytest.raises(ValueError, match="after its function has returned"):
        kept.get(any_tree, "k")
    with pytest.raises(TypeError, match="must be a tree, not str"):
        any_client.transact(lambda tx: tx.get("t", "k"))
    with pytest.raises(ValueError, match="1024"):
        any_client.transact(lambda tx: tx.get_many(any_tree, map(str, range(1025))))
    with farleaf.connect(any_client.url) as stranger, pytest.raises(ValueError, match="own client"):
        any_client.transact(lambda tx: tx.put(stranger.open_tree("t"), "k", "v"))


def test_a_blocking_client_refuses_an_async_body(client, tree):
    async def body(tx):
        tx.put(tree, "k", "v")

    with pytest.raises(TypeError, match=r"farleaf\.aio"):
        client.transact(body)


def test_one_that_always_loses_gives_up():
    with farleaf.local(size=16 << 20, timeout=1) as client:
        tree = client.open_tree("t")

        def lose(tx):
            tx.get(tree, "n")
            tree.increment("n")
            tx.put(tree, "k", "v")

        with pytest.raises(farleaf.ConflictError):
            client.transact(lose)
        assert "k" not in tree
