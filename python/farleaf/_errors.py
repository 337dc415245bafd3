"""The exceptions. The native module raises them by name."""


class Error(Exception):
    """The base of Farleaf's exceptions.

    A write that raises one was certainly not applied, unless it is an `OutcomeUnknownError`.
    """

    def __init_subclass__(cls) -> None:
        # Tracebacks then show the name by which it is caught.
        if cls.__module__ == __name__:
            cls.__module__ = "farleaf"


Error.__module__ = "farleaf"


class InvalidArgumentError(Error, ValueError):
    """An argument is wrong or passes a limit, or the client has been closed."""


class TreeExistsError(InvalidArgumentError):
    """A bulk load would replace a tree, and was not told to."""


class TreeDroppedError(Error):
    """The tree has been dropped or replaced. Open it again."""


class RefusedError(Error):
    """A server turned the client or the call away. The message has the cure."""

    kind: str
    """The cause, such as "Secret", "Version", "Fabric" or "TooFewCopies"."""


class UnavailableError(Error, ConnectionError):
    """A server could not be reached within the client's timeout. Try again."""


class TimedOutError(Error, TimeoutError):
    """Other clients were in the way for the whole of the client's timeout. Try again."""


class ConflictError(Error):
    """Other writes kept getting in the way of a transaction, which changed nothing. Try again."""


class PoolFullError(Error, MemoryError):
    """No server has room. Reads and deletes still work."""


class OutcomeUnknownError(Error):
    """A write was sent and not acknowledged, or a call on many keys stopped part-way.

    It is no `ConnectionError`, so that a loop which retries those does not write twice.
    """

    done: int | None = None
    """For a call on many keys, how many it certainly wrote or deleted. `__cause__` stopped it."""


class DataLostError(Error):
    """The call needs memory that a server no longer has."""


class CorruptError(Error):
    """The pool is damaged."""
