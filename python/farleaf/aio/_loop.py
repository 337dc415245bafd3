"""Awaiting native calls.

One that cannot end at once runs on a native thread, so a busy loop never keeps a leaf locked.
"""

from __future__ import annotations

import asyncio
import itertools
import os
import weakref
from typing import TYPE_CHECKING

from farleaf import _native

if TYPE_CHECKING:
    from farleaf._types import T


class _Listener:
    """Wakes one loop's tasks. The loop keeps it, until the loop is closed."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.loop = loop
        self.bell = _native.Bell()
        self.tickets = itertools.count()
        self.waiting: dict[int, asyncio.Future[None]] = {}
        loop.add_reader(self.bell.fileno(), self.wake)

    def wake(self) -> None:
        for ticket in self.bell.collect():
            ended = self.waiting.get(ticket)
            if ended is not None and not ended.done():
                ended.set_result(None)


_listeners: weakref.WeakValueDictionary[int, _Listener] = weakref.WeakValueDictionary()
os.register_at_fork(after_in_child=_listeners.clear)


async def finish(call: _native.Call[T]) -> T:
    """Runs a call, and cancels it if this task is cancelled."""
    loop = asyncio.get_running_loop()
    listener = _listeners.get(id(loop))
    if listener is None:
        listener = _listeners[id(loop)] = _Listener(loop)
    ticket = next(listener.tickets)
    if not call.start(listener.bell, ticket):
        ended = listener.waiting[ticket] = loop.create_future()
        try:
            await ended
        except BaseException:
            call.cancel()
            raise
        finally:
            del listener.waiting[ticket]
    return call.result()
