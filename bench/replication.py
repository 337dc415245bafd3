#!/usr/bin/env python3
"""Measures what two copies cost on loopback, on a host that is otherwise idle.

    cargo build --release && bench/replication.py [rates] [redis] [copy]

It needs redis-server and etcd on PATH. Contenders take turns, and each figure is a median.
"""

import contextlib
import json
import mmap
import os
import socket
import statistics
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any, TypeVar

PROGRAMS = Path(os.environ.get("FARLEAF_PROGRAMS", Path(__file__).parent.parent / "target/release"))
ROUNDS, SECONDS, DEPTH, KEYS = 9, 1, 64, 200_000
GIB = 1 << 30
T = TypeVar("T")


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])


def start(stack: contextlib.ExitStack, *command: object) -> IO[bytes]:
    """Starts a server, and gives its output."""
    words = list(map(str, command))
    process = subprocess.Popen(words, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)
    stack.callback(process.wait)
    stack.callback(process.kill)
    assert process.stdout
    return process.stdout


def wait_until(condition: Callable[[], T]) -> T:
    deadline = time.monotonic() + 60
    while time.monotonic() < deadline:
        with contextlib.suppress(OSError):
            if result := condition():
                return result
        time.sleep(0.005)
    sys.exit("gave up waiting for a server")


def benchmark(*flags: object) -> dict[str, Any]:
    command = [PROGRAMS / "benchmark", *flags, "--fabric", "tcp", "--json"]
    ended = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=False)
    if ended.returncode:
        sys.exit(ended.stderr)
    return dict(json.loads(ended.stdout.splitlines()[-1]))


def rates() -> None:
    kinds = [("get", 100, DEPTH), ("put", 0, DEPTH), ("get", 100, 1), ("put", 0, 1)]
    for name, reads, depth in kinds:
        flags = [1, reads, 1, "--keys", KEYS, "--bulk", "--depth", depth]
        flags += ["--seconds", SECONDS, "--warm-up", 0.2]
        turns = [
            [benchmark(*flags, "--copies", n)["ops"] / SECONDS for n in (1, 2)]
            for _ in range(ROUNDS)
        ]
        one, two = (statistics.median(column) for column in zip(*turns, strict=True))
        ratios = sorted(b / a for a, b in turns)
        print(
            f"{name}, depth {depth}: {one:,.0f}/s with one copy, {two:,.0f}/s with two; ratio "
            f"{statistics.median(ratios):.2f} ({ratios[0]:.2f} to {ratios[-1]:.2f})"
        )


def redis() -> None:
    def command(*words: bytes) -> bytes:
        return b"*%d\r\n" % len(words) + b"".join(b"$%d\r\n%s\r\n" % (len(w), w) for w in words)

    def rate(line: socket.socket, batches: list[bytes], reply: bytes) -> float:
        began, done = time.monotonic(), 0
        while time.monotonic() < began + SECONDS:
            line.sendall(batches[done % len(batches)])
            assert line.recv(len(reply), socket.MSG_WAITALL) == reply
            done += 1
        return done * DEPTH / (time.monotonic() - began)

    with contextlib.ExitStack() as stack:
        folder, ports = (
            stack.enter_context(tempfile.TemporaryDirectory()),
            [free_port(), free_port()],
        )
        common = ["--bind", "127.0.0.1", "--save", "", "--dir", folder]
        common += ["--repl-diskless-sync-delay", "0"]
        start(stack, "redis-server", "--port", ports[0], *common)
        following = ["--replicaof", "127.0.0.1", ports[0]]
        start(stack, "redis-server", "--port", ports[1], *common, *following)
        line = wait_until(lambda: socket.create_connection(("127.0.0.1", ports[0])))
        line.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        wait = command(b"WAIT", b"1", b"0")
        sets = [command(b"SET", os.urandom(8), os.urandom(8)) for _ in range(KEYS)]
        groups = [sets[at : at + DEPTH] for at in range(0, KEYS, DEPTH)]
        ways = {
            "a WAIT after each SET": (
                [wait.join(g) + wait for g in groups],
                b"+OK\r\n:1\r\n" * DEPTH,
            ),
            "one WAIT after 64 SETs": (
                [b"".join(g) + wait for g in groups],
                b"+OK\r\n" * DEPTH + b":1\r\n",
            ),
        }
        for name, way in ways.items():
            rate(line, *way)
            median = statistics.median(rate(line, *way) for _ in range(ROUNDS))
            print(f"Redis, {name}: {median:,.0f}/s")


def bare_transfer() -> float:
    """The seconds that 1 GiB takes from one process's memory into fresh memory of another."""
    listener = socket.create_server(("127.0.0.1", 0))
    if (child := os.fork()) == 0:
        data = bytes([1]) * GIB
        with socket.create_connection(listener.getsockname()) as line:
            line.sendall(data)
        os._exit(0)
    memory = mmap.mmap(-1, GIB, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    memory.madvise(mmap.MADV_HUGEPAGE)
    line, began, done = listener.accept()[0], time.monotonic(), 0
    while done < GIB:
        done += line.recv_into(memoryview(memory)[done:])
    took = time.monotonic() - began
    os.waitpid(child, 0)
    return took


def copy() -> None:
    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        etcd, peer = (f"http://127.0.0.1:{free_port()}" for _ in range(2))
        urls = ["--listen-client-urls", etcd, "--advertise-client-urls", etcd]
        urls += ["--listen-peer-urls", peer, "--initial-advertise-peer-urls", peer]
        start(stack, "etcd", "--data-dir", folder, *urls, "--initial-cluster", f"default={peer}")
        server = [PROGRAMS / "memory-server", "--etcd", etcd, "--listen", "127.0.0.1:0"]
        server += ["--fabric", "tcp", "--size", "2GiB", "--copy-rate", "64GiB"]
        metrics = f"127.0.0.1:{free_port()}"
        url = start(stack, *server, "--metrics", metrics).readline().split()[1].decode()
        entries = ["--keys", 15_000, "--value-bytes", "64KiB"]
        benchmark(1, 100, 1, "--url", url, "--tree", "t", *entries, "--seconds", 0.1)
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

        def metric(name: str) -> int:
            lines = opener.open(f"http://{metrics}/metrics").read().decode().splitlines()
            return next(
                int(line.split()[1]) for line in lines if line.startswith(f"farleaf_{name} ")
            )

        copied, bare = [], []
        for _ in range(3):
            with contextlib.ExitStack() as joiner:
                before = metric("copied_bytes_total")
                start(joiner, *server).readline()
                began = time.monotonic()
                wait_until(lambda: metric("copies") == 2)
                copied.append(
                    (metric("copied_bytes_total") - before) / GIB / (time.monotonic() - began)
                )
            wait_until(lambda: metric("copies") == 1)
            bare.append(1 / bare_transfer())
        ours, floor = statistics.median(copied), statistics.median(bare)
        print(
            f"a copy is made at {ours:.2f} GiB/s, and a bare transfer runs at {floor:.2f}: "
            f"{ours / floor:.2f}"
        )


parts = {part.__name__: part for part in (rates, redis, copy)}
if unknown := set(sys.argv[1:]) - set(parts):
    sys.exit(f"there is no part called {unknown.pop()}\n\n{__doc__}")
for name in sys.argv[1:] or parts:
    parts[name]()
