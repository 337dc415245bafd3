"""The blocking tree."""

from __future__ import annotations

from collections.abc import ItemsView, KeysView, Mapping, MutableMapping, ValuesView
from typing import TYPE_CHECKING, Any, overload

from farleaf._handles import BaseTree
from farleaf._types import Swap, T, chunks, pairs

if TYPE_CHECKING:
    from collections.abc import Iterable, Iterator

    from typing_extensions import Unpack

    from farleaf._native import Scan
    from farleaf._types import Data, Entries, ScanOptions, Seconds

NO_DEFAULT: Any = object()


class Tree(BaseTree, MutableMapping[bytes, bytes]):
    """An ordered mapping from bytes to bytes, shared with every client of the cluster.

    Keys and values go in as any buffer, or as `str`, which is stored as UTF-8. They come back as
    `bytes`. Each call on one key is linearizable. Calls on many keys are not snapshots or
    transactions, and the tree may be changed while it is iterated over.

    `len` reads every key, as `count` does.
    """

    def __getitem__(self, key: Data) -> bytes:
        value = self._native.get(key).wait()
        if value is None:
            raise KeyError(key)
        return value

    def __setitem__(self, key: Data, value: Data) -> None:
        self._native.put(key, value, None).wait()

    def __delitem__(self, key: Data) -> None:
        if not self._native.delete(key).wait():
            raise KeyError(key)

    def __contains__(self, key: object) -> bool:
        return self._native.contains(key).wait()

    def __iter__(self) -> Iterator[bytes]:
        return _read(self._native.keys())

    def __reversed__(self) -> Iterator[bytes]:
        return self.keys(reverse=True)

    def __len__(self) -> int:
        return self.count()

    def __bool__(self) -> bool:
        return next(self.keys(limit=1), None) is not None

    @overload
    def get(self, key: Data, default: None = None) -> bytes | None: ...
    @overload
    def get(self, key: Data, default: bytes) -> bytes: ...
    @overload
    def get(self, key: Data, default: T) -> bytes | T: ...
    def get(self, key: Data, default: object = None) -> object:
        """The value of `key`, or `default` if it has none."""
        value = self._native.get(key).wait()
        return default if value is None else value

    def put(self, key: Data, value: Data, *, ttl: Seconds | None = None) -> None:
        """Sets the value of `key`. It expires after `ttl` seconds, or else never."""
        self._native.put(key, value, ttl).wait()

    def delete(self, key: Data) -> bool:
        """Removes `key`, and says whether it was there."""
        return self._native.delete(key).wait()

    @overload
    def pop(self, key: Data) -> bytes: ...
    @overload
    def pop(self, key: Data, default: bytes) -> bytes: ...
    @overload
    def pop(self, key: Data, default: T) -> bytes | T: ...
    def pop(self, key: Data, default: object = NO_DEFAULT) -> object:
        """Removes `key` and gives its value, atomically. Else `default`, or a `KeyError`."""
        value = self._native.take(key).wait()
        if value is None and default is NO_DEFAULT:
            raise KeyError(key)
        return default if value is None else value

    def popitem(self) -> tuple[bytes, bytes]:
        """Removes the entry with the least key, and gives it to this caller alone."""
        while (key := next(self.keys(limit=1), None)) is not None:
            if (value := self.pop(key, None)) is not None:
                return key, value
        raise KeyError("the tree is empty")

    def setdefault(self, key: Data, default: Data) -> bytes:
        """Puts `default` unless the key is there, atomically, and gives the key's value."""
        return self._native.setdefault(key, default).wait()

    def compare_and_swap(
        self, key: Data, expected: Data | None, new: Data | None, *, ttl: Seconds | None = None
    ) -> Swap:
        """Sets `key` to `new` if its value is `expected`. None means absent, on either side.

        With a `ttl`, this takes or renews a lease.
        """
        return Swap(*self._native.compare_and_swap(key, expected, new, ttl).wait())

    def increment(self, key: Data, amount: int = 1) -> int:
        """Adds to a 64-bit counter, and gives the sum. A missing key counts as 0."""
        return self._native.increment(key, amount).wait()

    def expire(self, key: Data, ttl: Seconds) -> bool:
        """Makes `key` expire after `ttl` seconds, and says whether it was there."""
        return self._native.expire(key, ttl).wait()

    def persist(self, key: Data) -> bool:
        """Makes `key` last for ever, and says whether it was there."""
        return self._native.persist(key).wait()

    def time_to_live(self, key: Data) -> float | None:
        """The seconds that `key` has left: `math.inf` if it never expires, None if it is absent."""
        return self._native.time_to_live(key).wait()

    def get_many(self, keys: Iterable[Data]) -> list[bytes | None]:
        """The value of each key or None, in the keys' order. They share their round trips."""
        return self._native.get_many(keys).wait()

    def put_many(self, entries: Entries) -> None:
        """Puts pairs, or a mapping's items. Of several with one key, the last wins.

        If any of them is unfit, none is written.
        """
        self._native.put_many(pairs(entries)).wait()

    def update(self, other: Entries = (), /, **more: Data) -> None:  # type: ignore[override]
        """As `dict.update`. Unlike `put_many`, it reads and writes the entries some at a time."""
        source: Any = other
        if not isinstance(other, Mapping) and hasattr(other, "keys"):
            other = ((key, source[key]) for key in source.keys())  # noqa: SIM118
        for entries in (other, more):
            for chunk in chunks(pairs(entries)):
                self.put_many(chunk)

    def delete_many(self, keys: Iterable[Data]) -> int:
        """Deletes each key, and says how many were there."""
        return self._native.delete_many(keys).wait()

    def delete_range(self, start: Data | None, stop: Data | None) -> int:
        """Deletes the keys from `start` to below `stop`, and says how many. None is an open end."""
        return self._native.delete_range(start, stop).wait()

    def delete_prefix(self, prefix: Data) -> int:
        """Deletes the keys that start with `prefix`, and says how many."""
        return self._native.delete_prefix(prefix).wait()

    def clear(self) -> None:
        """Deletes every key."""
        self.delete_range(None, None)

    def count(
        self, *, prefix: Data | None = None, start: Data | None = None, stop: Data | None = None
    ) -> int:
        """How many keys a scan finds. It fetches no long values."""
        return self._native.count(prefix, start, stop).wait()

    def first(self) -> tuple[bytes, bytes] | None:
        """The entry with the least key."""
        return self._native.first().wait()

    def last(self) -> tuple[bytes, bytes] | None:
        """The entry with the greatest key."""
        return self._native.last().wait()

    def floor(self, key: Data) -> tuple[bytes, bytes] | None:
        """The entry with the greatest key that is at most `key`."""
        return self._native.floor(key).wait()

    def ceiling(self, key: Data) -> tuple[bytes, bytes] | None:
        """The entry with the least key that is at least `key`."""
        return self._native.ceiling(key).wait()

    def longest_prefix(self, key: Data) -> tuple[bytes, bytes] | None:
        """The entry with the longest key that `key` starts with."""
        return self._native.longest_prefix(key).wait()

    @overload
    def keys(self) -> KeysView[bytes]: ...
    @overload
    def keys(self, **options: Unpack[ScanOptions]) -> Iterator[bytes]: ...
    def keys(self, **options: Unpack[ScanOptions]) -> Iterable[bytes]:
        """As `items`, for the keys alone. It fetches no long values."""
        return _read(self._native.keys(**options)) if options else _Keys(self)

    @overload
    def values(self) -> ValuesView[bytes]: ...
    @overload
    def values(self, **options: Unpack[ScanOptions]) -> Iterator[bytes]: ...
    def values(self, **options: Unpack[ScanOptions]) -> Iterable[bytes]:
        """As `items`, for the values alone."""
        return _read(self._native.values(**options)) if options else _Values(self)

    @overload
    def items(self) -> ItemsView[bytes, bytes]: ...
    @overload
    def items(self, **options: Unpack[ScanOptions]) -> Iterator[tuple[bytes, bytes]]: ...
    def items(self, **options: Unpack[ScanOptions]) -> Iterable[tuple[bytes, bytes]]:
        """The entries in order of key: a view of them all, or with any option an iterator.

        The `ScanOptions` are prefix, start, stop, reverse and limit. A scan streams in bounded
        memory. It gives each key at most once, and every key that is there throughout.
        """
        return _read(self._native.items(**options)) if options else _Items(self)


def _read(scan: Scan[T] | None) -> Iterator[T]:
    while scan is not None:
        chunk, scan = scan.read().wait()
        yield from chunk


# The standard views would get each key's value by itself, and count the keys to test for truth.
class _View:
    _mapping: Tree

    def __bool__(self) -> bool:
        return bool(self._mapping)


class _Keys(_View, KeysView[bytes]):
    def __reversed__(self) -> Iterator[bytes]:
        return self._mapping.keys(reverse=True)


class _Values(_View, ValuesView[bytes]):
    def __iter__(self) -> Iterator[bytes]:
        return self._mapping.values(reverse=False)

    def __reversed__(self) -> Iterator[bytes]:
        return self._mapping.values(reverse=True)

    def __contains__(self, value: object) -> bool:
        return any(found == value for found in self)


class _Items(_View, ItemsView[bytes, bytes]):
    def __iter__(self) -> Iterator[tuple[bytes, bytes]]:
        return self._mapping.items(reverse=False)

    def __reversed__(self) -> Iterator[tuple[bytes, bytes]]:
        return self._mapping.items(reverse=True)
