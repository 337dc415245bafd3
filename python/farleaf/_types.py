"""The types of arguments and results that the blocking and the asyncio classes share."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from itertools import islice
from typing import TYPE_CHECKING, NamedTuple, TypeAlias, TypedDict, TypeVar

if TYPE_CHECKING:
    from datetime import timedelta
    from os import PathLike
    from typing import Any

    from typing_extensions import Buffer

    Data: TypeAlias = Buffer | str
    Seconds: TypeAlias = float | timedelta
    # A mapping's type is invariant in its keys.
    Entries: TypeAlias = Mapping[Any, Data] | Iterable[tuple[Data, Data]]
else:
    Data = bytes | bytearray | memoryview | str

T = TypeVar("T")

CHUNK_ENTRIES = 256
"""How many entries are taken at a time from an iterable that may not fit in memory."""


class Settings(TypedDict, total=False):
    """The keyword arguments of `connect` and `local`. None stands for the default."""

    timeout: Seconds | None
    """How long a call goes on trying: 5 seconds. Keep it above the servers' lease."""
    cache_bytes: int | None
    """The most memory for the index cache: 256 MiB."""
    secret: Data | None
    """The cluster's secret. A pickle of the client, or of one of its trees, holds it."""
    secret_file: str | PathLike[str] | None
    """The file that holds the secret. A pickle holds only the path."""
    connections: int | None
    """How many sockets or queue pairs go to each server, from 1 to 64."""
    device: str | None
    """The RDMA device."""
    port: int | None
    """Its port."""
    gid_index: int | None
    """The entry of that port's GID table."""


class ScanOptions(TypedDict, total=False):
    """The keyword arguments of `keys`, `values` and `items`. They can be combined."""

    prefix: Data | None
    """Only the keys that start with this."""
    start: Data | None
    """Only the keys at or above this."""
    stop: Data | None
    """Only the keys below this."""
    reverse: bool
    """From the greatest of those keys down."""
    limit: int | None
    """At most so many, which also stops the scan reading ahead."""


class Swap(NamedTuple):
    """What `compare_and_swap` did. It is true if the key had the expected value."""

    swapped: bool
    found: bytes | None
    """The value that the key had, or None if it was absent."""

    def __bool__(self) -> bool:
        return self.swapped


def pairs(entries: Entries) -> Iterable[tuple[Data, Data]]:
    """The entries of a mapping, or else those given."""
    return entries.items() if isinstance(entries, Mapping) else entries


def chunks(items: Iterable[T]) -> Iterator[list[T]]:
    """The items, some at a time."""
    rest = iter(items)
    while chunk := list(islice(rest, CHUNK_ENTRIES)):
        yield chunk
