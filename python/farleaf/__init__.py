"""An ordered key-value index that lives in other machines' memory.

>>> import farleaf
>>> with farleaf.local() as client:  # or farleaf.connect("farleaf://host:7600")
...     orders = client.open_tree("orders")
...     orders["2026/1001"] = "two pears"
...     list(orders.items(prefix="2026/"))
[(b'2026/1001', b'two pears')]

`farleaf.aio` has the same for asyncio.
"""

import importlib as _importlib
import typing as _typing

from farleaf._client import Client, Transaction, connect, local
from farleaf._errors import (
    ConflictError,
    CorruptError,
    DataLostError,
    Error,
    InvalidArgumentError,
    OutcomeUnknownError,
    PoolFullError,
    RefusedError,
    TimedOutError,
    TreeDroppedError,
    TreeExistsError,
    UnavailableError,
)
from farleaf._native import MAX_KEY_BYTES, MAX_VALUE_BYTES
from farleaf._native import VERSION as _VERSION
from farleaf._tree import Tree
from farleaf._types import Data, ScanOptions, Settings, Swap

__version__ = _VERSION
__all__ = [
    "MAX_KEY_BYTES",
    "MAX_VALUE_BYTES",
    "Client",
    "ConflictError",
    "CorruptError",
    "Data",
    "DataLostError",
    "Error",
    "InvalidArgumentError",
    "OutcomeUnknownError",
    "PoolFullError",
    "RefusedError",
    "ScanOptions",
    "Settings",
    "Swap",
    "TimedOutError",
    "Transaction",
    "Tree",
    "TreeDroppedError",
    "TreeExistsError",
    "UnavailableError",
    "connect",
    "local",
]

# A type checker would take this to mean that the package has every attribute.
if not _typing.TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        # asyncio is slow to import, so only those who use it pay.
        if name == "aio":
            return _importlib.import_module("farleaf.aio")
        raise AttributeError(f"module 'farleaf' has no attribute {name!r}")
