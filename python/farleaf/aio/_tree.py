"""The asyncio tree."""

from __future__ import annotations

from typing import TYPE_CHECKING, Generic, overload

from farleaf._handles import BaseTree
from farleaf._tree import NO_DEFAULT
from farleaf._types import Swap, T, pairs
from farleaf.aio._loop import finish

if TYPE_CHECKING:
    from collections.abc import AsyncIterator, Iterable

    from typing_extensions import Unpack

    from farleaf._native import Scan
    from farleaf._types import Data, Entries, ScanOptions, Seconds


class Tree(BaseTree):
    """As `farleaf.Tree`. Operators cannot be awaited, so it is no mapping.

    Use `get`, `put`, `delete`, `contains` and `count` in their place. `async for` gives the keys.
    """

    def __aiter__(self) -> AsyncIterator[bytes]:
        return self.keys()

    @overload
    async def get(self, key: Data) -> bytes | None: ...
    @overload
    async def get(self, key: Data, default: T) -> bytes | T: ...
    async def get(self, key: Data, default: object = None) -> object:
        """The value of `key`, or `default` if it has none."""
        value = await finish(self._native.get(key))
        return default if value is None else value

    async def contains(self, key: Data) -> bool:
        """Whether `key` is there. It fetches no long value."""
        return await finish(self._native.contains(key))

    async def put(self, key: Data, value: Data, *, ttl: Seconds | None = None) -> None:
        """Sets the value of `key`. It expires after `ttl` seconds, or else never."""
        await finish(self._native.put(key, value, ttl))

    async def delete(self, key: Data) -> bool:
        """Removes `key`, and says whether it was there."""
        return await finish(self._native.delete(key))

    @overload
    async def pop(self, key: Data) -> bytes: ...
    @overload
    async def pop(self, key: Data, default: T) -> bytes | T: ...
    async def pop(self, key: Data, default: object = NO_DEFAULT) -> object:
        """Removes `key` and gives its value, atomically. Else `default`, or a `KeyError`."""
        value = await finish(self._native.take(key))
        if value is None and default is NO_DEFAULT:
            raise KeyError(key)
        return default if value is None else value

    async def popitem(self) -> tuple[bytes, bytes]:
        """Removes the entry with the least key, and gives it to this caller alone."""
        while (key := await anext(self.keys(limit=1), None)) is not None:
            if (value := await self.pop(key, None)) is not None:
                return key, value
        raise KeyError("the tree is empty")

    async def setdefault(self, key: Data, default: Data) -> bytes:
        """Puts `default` unless the key is there, atomically, and gives the key's value."""
        return await finish(self._native.setdefault(key, default))

    async def compare_and_swap(
        self, key: Data, expected: Data | None, new: Data | None, *, ttl: Seconds | None = None
    ) -> Swap:
        """Sets `key` to `new` if its value is `expected`. None means absent, on either side.

        With a `ttl`, this takes or renews a lease.
        """
        return Swap(*await finish(self._native.compare_and_swap(key, expected, new, ttl)))

    async def increment(self, key: Data, amount: int = 1) -> int:
        """Adds to a 64-bit counter, and gives the sum. A missing key counts as 0."""
        return await finish(self._native.increment(key, amount))

    async def expire(self, key: Data, ttl: Seconds) -> bool:
        """Makes `key` expire after `ttl` seconds, and says whether it was there."""
        return await finish(self._native.expire(key, ttl))

    async def persist(self, key: Data) -> bool:
        """Makes `key` last for ever, and says whether it was there."""
        return await finish(self._native.persist(key))

    async def time_to_live(self, key: Data) -> float | None:
        """The seconds that `key` has left: `math.inf` if it never expires, None if it is absent."""
        return await finish(self._native.time_to_live(key))

    async def get_many(self, keys: Iterable[Data]) -> list[bytes | None]:
        """The value of each key or None, in the keys' order. They share their round trips."""
        return await finish(self._native.get_many(keys))

    async def put_many(self, entries: Entries) -> None:
        """Puts pairs, or a mapping's items. Of several with one key, the last wins.

        If any of them is unfit, none is written.
        """
        await finish(self._native.put_many(pairs(entries)))

    async def delete_many(self, keys: Iterable[Data]) -> int:
        """Deletes each key, and says how many were there."""
        return await finish(self._native.delete_many(keys))

    async def delete_range(self, start: Data | None, stop: Data | None) -> int:
        """Deletes the keys from `start` to below `stop`, and says how many. None is an open end."""
        return await finish(self._native.delete_range(start, stop))

    async def delete_prefix(self, prefix: Data) -> int:
        """Deletes the keys that start with `prefix`, and says how many."""
        return await finish(self._native.delete_prefix(prefix))

    async def clear(self) -> None:
        """Deletes every key."""
        await self.delete_range(None, None)

    async def count(
        self, *, prefix: Data | None = None, start: Data | None = None, stop: Data | None = None
    ) -> int:
        """How many keys a scan finds. It fetches no long values."""
        return await finish(self._native.count(prefix, start, stop))

    async def first(self) -> tuple[bytes, bytes] | None:
        """The entry with the least key."""
        return await finish(self._native.first())

    async def last(self) -> tuple[bytes, bytes] | None:
        """The entry with the greatest key."""
        return await finish(self._native.last())

    async def floor(self, key: Data) -> tuple[bytes, bytes] | None:
        """The entry with the greatest key that is at most `key`."""
        return await finish(self._native.floor(key))

    async def ceiling(self, key: Data) -> tuple[bytes, bytes] | None:
        """The entry with the least key that is at least `key`."""
        return await finish(self._native.ceiling(key))

    async def longest_prefix(self, key: Data) -> tuple[bytes, bytes] | None:
        """The entry with the longest key that `key` starts with."""
        return await finish(self._native.longest_prefix(key))

    def keys(self, **options: Unpack[ScanOptions]) -> AsyncIterator[bytes]:
        """As `items`, for the keys alone. It fetches no long values."""
        return _Reader(self._native.keys(**options))

    def values(self, **options: Unpack[ScanOptions]) -> AsyncIterator[bytes]:
        """As `items`, for the values alone."""
        return _Reader(self._native.values(**options))

    def items(self, **options: Unpack[ScanOptions]) -> AsyncIterator[tuple[bytes, bytes]]:
        """The entries in order of key, for `async for`.

        The `ScanOptions` are prefix, start, stop, reverse and limit. A scan streams in bounded
        memory. It gives each key at most once, and every key that is there throughout.
        """
        return _Reader(self._native.items(**options))


class _Reader(Generic[T]):
    """Not an async generator, which would need closing, and would seem to end if cancelled."""

    def __init__(self, scan: Scan[T]) -> None:
        self._scan: Scan[T] | None = scan
        self._reversed_chunk: list[T] = []

    def __aiter__(self) -> AsyncIterator[T]:
        return self

    async def __anext__(self) -> T:
        while not self._reversed_chunk:
            if self._scan is None:
                raise StopAsyncIteration
            self._reversed_chunk, self._scan = await finish(self._scan.read())
            self._reversed_chunk.reverse()
        return self._reversed_chunk.pop()
