"""The asyncio client, and its transactions."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterable, Coroutine
from typing import TYPE_CHECKING, Any, Literal

from farleaf import _native
from farleaf._handles import LOCAL_POOL_BYTES, BaseClient, native_tree
from farleaf._types import CHUNK_ENTRIES, T, chunks, pairs
from farleaf.aio._loop import finish
from farleaf.aio._tree import Tree

if TYPE_CHECKING:
    from collections.abc import AsyncIterator, Awaitable, Callable, Generator, Iterable

    from typing_extensions import Self, Unpack

    from farleaf._types import Data, Entries, Seconds, Settings


def connect(url: str, **settings: Unpack[Settings]) -> Connecting:
    """As `farleaf.connect`. Await the result, or use it in `async with`."""

    async def opening() -> Client:
        native = _native.Client(url, dict(settings))
        await finish(native.connect())
        return Client(native, settings)

    return Connecting(opening())


def local(
    servers: int = 1,
    *,
    size: int = LOCAL_POOL_BYTES,
    fabric: Literal["shm", "tcp"] = "shm",
    **settings: Unpack[Settings],
) -> Connecting:
    """As `farleaf.local`. Await the result, or use it in `async with`."""

    async def opening() -> Client:
        start = _native.Client.local
        native = await asyncio.to_thread(start, servers, size, fabric, dict(settings))
        await finish(native.connect())
        return Client(native, settings)

    return Connecting(opening())


class Client(BaseClient):
    """As `farleaf.Client`, from `farleaf.aio.connect` or `farleaf.aio.local`."""

    async def open_tree(self, name: str) -> Tree:
        """Opens a tree, and creates it if there is none of that name."""
        return Tree(self, await finish(self._native.open_tree(name)))

    async def find_tree(self, name: str) -> Tree | None:
        """Opens a tree if there is one of that name."""
        found = await finish(self._native.find_tree(name))
        return None if found is None else Tree(self, found)

    async def list_trees(self) -> list[str]:
        """The names of all the trees, in order."""
        return await finish(self._native.list_trees())

    async def drop_tree(self, name: str) -> bool:
        """Removes a tree and frees its memory, and says whether there was one."""
        return await finish(self._native.drop_tree(name))

    async def bulk_load(
        self,
        name: str,
        entries: Entries | AsyncIterable[tuple[Data, Data]],
        *,
        replace: bool = False,
    ) -> Tree:
        """As `farleaf.Client.bulk_load`. The entries may come from an async iterable."""
        loader = await finish(self._native.bulk_loader(name, replace))
        try:
            async for chunk in _chunks(entries):
                loader = await finish(loader.push(chunk))
            return Tree(self, await finish(loader.finish()))
        finally:
            loader.abandon()

    async def transact(self, body: Callable[[Transaction], Awaitable[T]]) -> T:
        """As `farleaf.Client.transact`, for an async function.

        If this is cancelled it may still commit, but not after any write that begins later.
        """
        run = await finish(self._native.transact())
        try:
            while True:
                try:
                    result = await body(Transaction(run))
                except Exception:
                    if (again := await finish(run.end(False))) is None:
                        raise
                else:
                    if (again := await finish(run.end(True))) is None:
                        return result
                run = again
        finally:
            run.abandon()

    async def close(self) -> None:
        """Leaves the cluster, and stops the servers of `local`. Its trees fail from then on."""
        await finish(self._native.close())

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()


async def _chunks(
    entries: Entries | AsyncIterable[tuple[Data, Data]],
) -> AsyncIterator[list[tuple[Data, Data]]]:
    if not isinstance(entries, AsyncIterable):
        for chunk in chunks(pairs(entries)):
            yield chunk
        return
    chunk = []
    async for entry in entries:
        chunk.append(entry)
        if len(chunk) == CHUNK_ENTRIES:
            yield chunk
            chunk = []
    yield chunk


class Connecting(Coroutine[Any, Any, Client]):
    """A coroutine that gives a client, and that `async with` also takes."""

    def __init__(self, opening: Coroutine[Any, Any, Client]) -> None:
        self._opening = opening

    def send(self, value: object) -> object:
        """As a coroutine's."""
        return self._opening.send(value)

    def throw(self, *exception: Any) -> object:  # noqa: ANN401
        """As a coroutine's."""
        return self._opening.throw(*exception)

    def close(self) -> None:
        """As a coroutine's."""
        self._opening.close()

    def __await__(self) -> Generator[Any, None, Client]:
        return self._opening.__await__()

    async def __aenter__(self) -> Client:
        self._client = await self._opening
        return self._client

    async def __aexit__(self, *_: object) -> None:
        await self._client.close()


class Transaction:
    """As `farleaf.Transaction`. Each call must be awaited, and gets may run side by side."""

    def __init__(self, run: _native.Run) -> None:
        self._run = run

    async def get(self, tree: Tree, key: Data) -> bytes | None:
        """A key's value, or None. The transaction commits only if that is still its value then."""
        return await finish(self._run.get(native_tree(tree), key))

    async def get_many(self, tree: Tree, keys: Iterable[Data]) -> list[bytes | None]:
        """As `get`, for keys whose reads share their round trips."""
        return await finish(self._run.get_many(native_tree(tree), keys))

    async def put(self, tree: Tree, key: Data, value: Data, *, ttl: Seconds | None = None) -> None:
        """Sets a key's value when the transaction commits. A `ttl` counts from this call."""
        await finish(self._run.put(native_tree(tree), key, value, ttl))

    async def delete(self, tree: Tree, key: Data) -> None:
        """Deletes a key when the transaction commits."""
        await finish(self._run.delete(native_tree(tree), key))
