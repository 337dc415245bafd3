"""What clients and trees of both kinds share: how they are made, and reach other processes."""

from __future__ import annotations

import functools
import os
import threading
import weakref
from collections import deque
from typing import TYPE_CHECKING, Any

from farleaf import _native

if TYPE_CHECKING:
    from collections.abc import Callable

    from typing_extensions import Self

    from farleaf._types import Settings

LOCAL_POOL_BYTES = 1 << 30

# A pickle names its handle by a token. So a worker that is sent a tree with each task connects
# once, and handles that had one client still have one.
_by_token: weakref.WeakValueDictionary[bytes, Any] = weakref.WeakValueDictionary()
# These stay open between one task and the next.
_lately_unpickled: deque[object] = deque(maxlen=64)


class BaseClient:
    """The part of a client that never waits."""

    def __init__(self, native: _native.Client, settings: Settings, token: bytes = b"") -> None:
        self._native = native
        self._settings = _portable(settings)
        self._token = token or os.urandom(16)
        _by_token[self._token] = self
        _close_when_workers_end()

    @property
    def url(self) -> str:
        """The cluster's URL, with which other processes and the `farleaf` command can connect."""
        return self._native.url()

    @property
    def closed(self) -> bool:
        """Whether `close` has been called."""
        return self._native.is_closed()

    def fabrics(self) -> list[str]:
        """Which of "rdma", "shm" and "tcp" the open sessions use."""
        return self._native.fabrics()

    def counters(self) -> dict[str, int]:
        """Totals of round trips, bytes, cache hits and more, since this process connected."""
        return dict(self._native.counters())

    def __repr__(self) -> str:
        return f"<{_public_name(self)} {self.url!r}{', closed' if self.closed else ''}>"

    def __reduce__(self) -> tuple[Callable[..., Self], tuple[object, ...]]:
        return self._unpickle, (self._token, self.url, self._settings)

    @classmethod
    def _unpickle(cls, token: bytes, url: str, settings: Settings) -> Self:
        # It connects on first use. A pool whose worker fails to unpickle a task waits for ever.
        client: Self | None = _by_token.get(token)
        if client is None or client.closed:
            client = cls(_native.Client(url, dict(settings)), settings, token)
            _lately_unpickled.append(client)
        return client


class BaseTree:
    """The part of a tree that never waits."""

    def __init__(self, client: BaseClient, native: _native.Tree, token: bytes = b"") -> None:
        self._client = client
        self._native = native
        self._token = token or os.urandom(16)
        _by_token[self._token] = self

    @property
    def name(self) -> str:
        """The tree's name."""
        return self._native.name()

    def __repr__(self) -> str:
        return f"<{_public_name(self)} {self.name!r} at {self._client.url!r}>"

    def __reduce__(self) -> tuple[Callable[..., Self], tuple[object, ...]]:
        return self._unpickle, (self._token, self._client, self.name)

    @classmethod
    def _unpickle(cls, token: bytes, client: BaseClient, name: str) -> Self:
        tree: Self | None = _by_token.get(token)
        if tree is None or tree._client is not client:
            tree = cls(client, client._native.tree(name), token)
            _lately_unpickled.append(tree)
        return tree


def native_tree(tree: BaseTree) -> _native.Tree:
    """What a transaction needs of its argument."""
    if not isinstance(tree, BaseTree):
        raise TypeError(f"the first argument must be a tree, not {type(tree).__name__}")
    return tree._native


def _public_name(handle: object) -> str:
    return f"{type(handle).__module__.partition('._')[0]}.{type(handle).__name__}"


def _portable(settings: Settings) -> Settings:
    """The settings in forms that can be pickled, and that mean the same in another directory."""
    settings = settings.copy()
    if (secret := settings.get("secret")) is not None and not isinstance(secret, str):
        settings["secret"] = memoryview(secret).tobytes()
    if (path := settings.get("secret_file")) is not None:
        settings["secret_file"] = os.path.abspath(path)
    return settings


@functools.cache
def _close_when_workers_end() -> None:
    """A forked worker of `multiprocessing` leaves by `os._exit`, which would leak leased blocks."""
    # Imported here, so that the commands start sooner.
    import multiprocessing
    from multiprocessing import util

    def close() -> None:
        # The worker has yet to wait for its other threads, which may still use their trees.
        this = threading.current_thread()
        if all(thread.daemon or thread is this for thread in threading.enumerate()):
            _native.close_all()

    def arrange(_: object) -> None:
        util.Finalize(None, close, exitpriority=-100)

    util.register_after_fork(_native, arrange)
    if multiprocessing.parent_process() is not None:
        arrange(None)
