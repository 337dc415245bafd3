"""What is particular to asyncio. The other files run most of their tests on it too."""

import asyncio
import inspect
import os
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import PATIENCE, wait_until

import farleaf
import farleaf.aio


def in_loop(test):
    def run(**fixtures):
        asyncio.run(asyncio.wait_for(test(**fixtures), PATIENCE))

    run.__signature__ = inspect.signature(test)
    return run


def public(kind):
    return {name: getattr(kind, name) for name in dir(kind) if not name.startswith("_")}


@pytest.mark.parametrize("name", ["Client", "Tree", "Transaction"])
def test_it_mirrors_the_blocking_classes_and_both_are_documented(name):
    blocking, mirror = public(getattr(farleaf, name)), public(getattr(farleaf.aio, name))
    assert blocking.keys() ^ mirror.keys() == ({"contains", "update"} if name == "Tree" else set())
    assert all(member.__doc__ for member in [*blocking.values(), *mirror.values()])

    def shape(method):
        return [
            (it.name, it.kind, it.default) for it in inspect.signature(method).parameters.values()
        ]

    for method in filter(lambda it: callable(mirror[it]), blocking.keys() & mirror.keys()):
        assert shape(blocking[method]) == shape(mirror[method]), method


@in_loop
async def test_many_tasks_share_a_client(client):
    async with farleaf.aio.connect(client.url, timeout=PATIENCE) as shared:
        tree = await shared.open_tree("t")

        async def work(key):
            await tree.put(key, key)
            await tree.increment("n")
            return await tree.get(key)

        keys = [b"%03d" % number for number in range(300)]
        assert await asyncio.gather(*map(work, keys)) == keys
        assert await tree.increment("n", 0) == 300
        assert [key async for key in tree] == [*keys, b"n"]
        assert (await tree.contains("n"), await tree.contains("m")) == (True, False)
    assert shared.closed


@in_loop
async def test_a_bulk_load_takes_an_async_iterable():
    async def entries():
        for number in range(600):
            yield b"%03d" % number, b"v"

    async with await farleaf.aio.local(size=16 << 20) as client:
        assert await (await client.bulk_load("t", entries())).count() == 600


@in_loop
async def test_a_task_that_never_waits_still_lets_others_run():
    async with farleaf.aio.local(size=16 << 20) as client:
        tree, turns = await client.open_tree("t"), []
        await tree.put("k", "v")
        asyncio.get_running_loop().call_soon(turns.append, 1)
        for _ in range(2000):
            await tree.get("k")
        assert turns


@in_loop
async def test_the_loop_runs_while_calls_wait_and_they_can_be_cancelled(server):
    async with farleaf.aio.connect(server.tcp_url, timeout=PATIENCE) as client:
        tree = await client.open_tree("t")
        await tree.put("k", "v")
        scan = tree.keys()
        with server.stopped():
            patient = asyncio.create_task(tree.get("none", "waited"))
            for call in (tree.put("k", "cancelled"), tree.get("k"), anext(scan)):
                with pytest.raises(asyncio.TimeoutError):
                    await asyncio.wait_for(call, 0.02)
            assert not patient.done()
        assert await patient == "waited"
        await tree.put("k", "later")
        with pytest.raises(ValueError, match="cancelled"):
            await anext(scan)
    assert server.command("--tree", "t", "get", "k").stdout.strip() == b"later"


@in_loop
async def test_a_write_goes_on_while_the_loop_is_blocked(server):
    async with farleaf.aio.connect(server.tcp_url, timeout=PATIENCE) as client:
        tree = await client.open_tree("t")
        writing = asyncio.create_task(tree.put("k", "v"))
        await asyncio.sleep(0)
        with farleaf.connect(server.url) as other:
            seen = other.open_tree("t")
            wait_until(lambda: "k" in seen)
            seen["j"] = "the leaf is not locked"
        await writing


def test_a_client_serves_any_loop_and_closed_loops_leave_no_descriptors(url):
    client = asyncio.run(farleaf.aio.connect(url, timeout=PATIENCE, connections=1))
    tree = asyncio.run(client.open_tree("loops"))
    asyncio.run(tree.clear())
    with ThreadPoolExecutor(3) as pool:
        sums = pool.map(lambda _: asyncio.run(tree.increment("n")), range(30))
        assert sorted(sums) == list(range(1, 31))
    before = len(os.listdir("/proc/self/fd"))
    for _ in range(30):
        asyncio.run(tree.increment("n"))
    assert len(os.listdir("/proc/self/fd")) < before + 10
    asyncio.run(client.close())


@in_loop
async def test_tasks_that_use_an_unpickled_tree_connect_once(server):
    async with farleaf.aio.connect(server.url) as client:
        pickled = pickle.dumps((client, await client.open_tree("t")))
    client, tree = pickle.loads(pickled)
    async with client:
        sums = await asyncio.gather(*(tree.increment("n") for _ in range(200)))
    # The server has room for only 64 sessions.
    assert sorted(sums) == list(range(1, 201))
