"""The `farleaf` and `memory-server` commands, which are compiled into the native module."""

import signal
import sys
from collections.abc import Callable

from farleaf import _native


def farleaf() -> int:
    """Runs the `farleaf` command."""
    return _run(_native.run_farleaf)


def memory_server() -> int:
    """Runs the `memory-server` command."""
    return _run(_native.run_memory_server)


def _run(command: Callable[[list[str]], int]) -> int:
    # The command handles Ctrl-C itself. If the process was started to ignore it, that stays so.
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    return command(sys.argv)
