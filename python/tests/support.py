"""Servers in processes of their own, and the asyncio classes behind a blocking face."""

import asyncio
import contextlib
import inspect
import signal
import subprocess
import sys
import sysconfig
import textwrap
import time
from pathlib import Path

import farleaf.aio

COMMANDS = Path(sysconfig.get_path("scripts"))
# Long enough that a busy machine fails nothing. No test waits this long unless it fails.
PATIENCE = 120


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.005)


def run(*command, **options):
    return subprocess.run(command, capture_output=True, timeout=PATIENCE, check=False, **options)


def run_python(program, *arguments):
    """Runs a program that must end well and in silence, and gives what it printed."""
    ended = run(sys.executable, "-c", textwrap.dedent(program), *arguments, text=True)
    assert (ended.returncode, ended.stderr) == (0, "")
    return ended.stdout


class Server:
    def __init__(self, *flags):
        flags = ["--listen", "127.0.0.1:0", "--size", "64MiB", "--fabric", "shm,tcp", *flags]
        flags += ["--lease", "10m"]
        self.process = subprocess.Popen(
            [COMMANDS / "memory-server", *flags], stdout=subprocess.PIPE, text=True
        )
        with self.process.stdout as output:
            ready, self.url = output.readline().split()
        assert ready == "ready"
        self.tcp_url = self.url + "?fabric=tcp"

    def command(self, *arguments, **options):
        return run(COMMANDS / "farleaf", "--url", self.url, *arguments, **options)

    @contextlib.contextmanager
    def stopped(self):
        self.process.send_signal(signal.SIGSTOP)
        try:
            threads = Path(f"/proc/{self.process.pid}/task")
            wait_until(lambda: all(") T " in it.read_text() for it in threads.glob("*/stat")))
            yield
        finally:
            self.resume()

    def resume(self):
        self.process.send_signal(signal.SIGCONT)

    def kill(self):
        self.process.kill()
        self.process.wait()


class Blocking:
    """An object of `farleaf.aio` whose calls block, so that one test serves both kinds."""

    def __init__(self, inner, loop):
        self.inner, self.loop = inner, loop

    def __getattr__(self, name):
        member = getattr(self.inner, name)
        if not callable(member):
            return member

        def call(*arguments, **options):
            arguments = [it.inner if isinstance(it, Blocking) else it for it in arguments]
            result = member(*arguments, **options)
            if inspect.iscoroutine(result):
                result = self.wait(result)
            elif hasattr(result, "__anext__"):
                return self.iterate(result)
            return Blocking(result, self.loop) if isinstance(result, farleaf.aio.Tree) else result

        return call

    def wait(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self.loop).result(PATIENCE)

    def iterate(self, scan):
        async def step():
            return await anext(scan, None)

        return iter(lambda: self.wait(step()), None)

    def transact(self, body):
        def in_thread(tx):
            return asyncio.to_thread(body, Blocking(tx, self.loop))

        return self.wait(self.inner.transact(in_thread))
