"""The blocking client, and its transactions."""

from __future__ import annotations

from collections.abc import Awaitable, Coroutine
from typing import TYPE_CHECKING, Literal

from farleaf import _native
from farleaf._handles import LOCAL_POOL_BYTES, BaseClient, native_tree
from farleaf._tree import Tree
from farleaf._types import T, chunks, pairs

if TYPE_CHECKING:
    from collections.abc import Callable, Iterable

    from typing_extensions import Self, Unpack

    from farleaf._types import Data, Entries, Seconds, Settings


def connect(url: str, **settings: Unpack[Settings]) -> Client:
    """Connects to `farleaf://host:port[,host:port...]` or `memcached://host:port[/cluster]`.

    The `Settings` are timeout, cache_bytes, secret, secret_file, connections, device, port and
    gid_index.
    """
    native = _native.Client(url, dict(settings))
    native.connect().wait()
    return Client(native, settings)


def local(
    servers: int = 1,
    *,
    size: int = LOCAL_POOL_BYTES,
    fabric: Literal["shm", "tcp"] = "shm",
    **settings: Unpack[Settings],
) -> Client:
    """Starts servers inside this process, and connects to them. Their data ends with the client.

    Each lends `size` bytes, which it takes as they are needed. They listen on loopback with no
    secret, and other processes of this host can connect to the client's `url`.
    """
    native = _native.Client.local(servers, size, fabric, dict(settings))
    native.connect().wait()
    return Client(native, settings)


class Client(BaseClient):
    """A connection to a cluster, from `connect` or `local`. A process needs only one.

    It and its trees can be shared among threads, used after a fork, and pickled. It is closed by
    `close`, by the end of a `with`, when it and its trees are gone, or as the interpreter exits.
    """

    def open_tree(self, name: str) -> Tree:
        """Opens a tree, and creates it if there is none of that name."""
        return Tree(self, self._native.open_tree(name).wait())

    def find_tree(self, name: str) -> Tree | None:
        """Opens a tree if there is one of that name."""
        found = self._native.find_tree(name).wait()
        return None if found is None else Tree(self, found)

    def list_trees(self) -> list[str]:
        """The names of all the trees, in order."""
        return self._native.list_trees().wait()

    def drop_tree(self, name: str) -> bool:
        """Removes a tree and frees its memory, and says whether there was one."""
        return self._native.drop_tree(name).wait()

    def bulk_load(self, name: str, entries: Entries, *, replace: bool = False) -> Tree:
        """Creates a tree with full leaves from entries in ascending order of key.

        They are read as they are needed, and the tree appears whole or not at all. A tree of that
        name is an error, unless `replace` has it dropped in the same step.
        """
        loader = self._native.bulk_loader(name, replace).wait()
        try:
            for chunk in chunks(pairs(entries)):
                loader = loader.push(chunk).wait()
            return Tree(self, loader.finish().wait())
        finally:
            loader.abandon()

    def transact(self, body: Callable[[Transaction], T]) -> T:
        """Calls `body`, makes all its reads and writes happen at one instant, and gives its result.

        If another write gets in between, `body` is called again, so it should have no other
        effects. If it raises, nothing is written, and the exception is passed on once the values
        that it read are known to have held together.
        """
        run = self._native.transact().wait()
        try:
            while True:
                try:
                    result = body(Transaction(run))
                    _refuse_awaitable(result)
                except Exception:
                    if (again := run.end(False).wait()) is None:
                        raise
                else:
                    if (again := run.end(True).wait()) is None:
                        return result
                run = again
        finally:
            run.abandon()

    def close(self) -> None:
        """Leaves the cluster, and stops the servers of `local`. Its trees fail from then on."""
        self._native.close().wait()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _refuse_awaitable(result: object) -> None:
    """The body of an `async def` has not run, so it would seem to commit and write nothing."""
    if isinstance(result, Awaitable):
        if isinstance(result, Coroutine):
            result.close()
        raise TypeError("an async transaction needs a client from farleaf.aio")


class Transaction:
    """The reads and writes of one call of the function that `Client.transact` was given.

    They may be in any trees of that client. A get sees the transaction's own writes.
    """

    def __init__(self, run: _native.Run) -> None:
        self._run = run

    def get(self, tree: Tree, key: Data) -> bytes | None:
        """A key's value, or None. The transaction commits only if that is still its value then."""
        return self._run.get(native_tree(tree), key).wait()

    def get_many(self, tree: Tree, keys: Iterable[Data]) -> list[bytes | None]:
        """As `get`, for keys whose reads share their round trips."""
        return self._run.get_many(native_tree(tree), keys).wait()

    def put(self, tree: Tree, key: Data, value: Data, *, ttl: Seconds | None = None) -> None:
        """Sets a key's value when the transaction commits. A `ttl` counts from this call."""
        self._run.put(native_tree(tree), key, value, ttl).wait()

    def delete(self, tree: Tree, key: Data) -> None:
        """Deletes a key when the transaction commits."""
        self._run.delete(native_tree(tree), key).wait()
