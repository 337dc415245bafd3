"""Farleaf for asyncio. Each call that may wait is a coroutine, and scans are async iterators.

>>> import asyncio, farleaf.aio
>>> async def main():
...     async with farleaf.aio.local() as client:
...         tree = await client.open_tree("orders")
...         await tree.put("1001", "two pears")
...         return [key async for key in tree]
>>> asyncio.run(main())
[b'1001']

A call may be cancelled at any time. A write that is cancelled either never takes effect, or does
so before any write to its key that begins later. A client is tied to no event loop.
"""

from farleaf.aio._client import Client, Transaction, connect, local
from farleaf.aio._tree import Tree

__all__ = ["Client", "Transaction", "Tree", "connect", "local"]
