"""The stores that are compared, each loaded with the same entries, and the loops that use them."""

from __future__ import annotations

import ctypes
import re
import socket
import subprocess
import sys
import sysconfig
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import lmdb
import redis

KEY_BYTES, VALUE_BYTES, BATCH = 24, 100, 64
HUGE_PAGE_BYTES = 2 << 20
MADV_COLLAPSE = 25

Entries = list[tuple[bytes, bytes]]
Turn = Callable[[Entries], float]
"""Does one operation for each entry, checks the results, and gives the seconds taken."""


def entry(number: int) -> tuple[bytes, bytes]:
    """The key is SplitMix64's finalizer of the number, as in c/bench/get.rs."""
    number = (number ^ number >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    number = (number ^ number >> 27) * 0x94D049BB133111EB % 2**64
    word = (number ^ number >> 31).to_bytes(8, "little")
    return word * (KEY_BYTES // 8), word.ljust(VALUE_BYTES, b".")


def all_entries(keys: int) -> Iterator[Entries]:
    for start in range(0, keys, 10_000):
        yield [entry(number) for number in range(start, min(keys, start + 10_000))]


def start(stack: ExitStack, *command: object) -> subprocess.Popen[str]:
    words = list(map(str, command))
    process = subprocess.Popen(words, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
    stack.enter_context(process)
    stack.callback(process.terminate)
    return process


def answer(process: subprocess.Popen[str]) -> str:
    if not (process.stdout and (line := process.stdout.readline())):
        sys.exit(f"{process.args!r} has ended")
    return line


def start_farleaf(stack: ExitStack, keys: int) -> str:
    program = Path(sysconfig.get_path("scripts"), "memory-server")
    flags = ["--listen", "127.0.0.1:0", "--fabric", "shm,tcp", "--size", (64 << 20) + 400 * keys]
    return answer(start(stack, program, *flags)).split()[1]


def start_redis(stack: ExitStack) -> redis.Redis:
    if not redis.utils.HIREDIS_AVAILABLE:
        sys.exit("redis-py is not using hiredis")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    folder = stack.enter_context(tempfile.TemporaryDirectory())
    flags = ["--bind", "127.0.0.1", "--port", port, "--save", "", "--dir", folder]
    server = start(stack, "redis-server", *flags)
    while "Ready to accept connections" not in answer(server):
        pass
    # With no pool of connections to go through, it is faster.
    return redis.Redis("127.0.0.1", port, single_connection_client=True)


def mapping_of(file: Path) -> tuple[int, int]:
    """The address of this process's mapping of a file on tmpfs, and its MiB on hugepages."""
    pattern = rf"^(\w+)-[^\n]* {re.escape(str(file))}\n.*?ShmemPmdMapped: +(\d+)"
    found = re.search(pattern, Path("/proc/self/smaps").read_text(), re.M | re.S)
    if not found:
        sys.exit(f"{file} is not mapped")
    return int(found[1], 16), int(found[2]) >> 10


def load_lmdb(stack: ExitStack, keys: int) -> tuple[lmdb.Environment, str]:
    """LMDB at its fastest, on tmpfs and hugepages. It also says how much is on those."""
    folder = stack.enter_context(tempfile.TemporaryDirectory(dir="/dev/shm"))
    file, map_bytes = Path(folder, "data.mdb"), (32 + keys // 2000) * HUGE_PAGE_BYTES
    env = stack.enter_context(lmdb.open(folder, map_size=map_bytes, sync=False, writemap=True))
    # Linux places a mapping by its end, so a longer one starts lower, where hugepages fit.
    env.set_mapsize(map_bytes + mapping_of(file)[0] % HUGE_PAGE_BYTES)
    for entries in all_entries(keys):
        with env.begin(write=True) as txn:
            txn.cursor().putmulti(entries)
    used = (env.info()["last_pgno"] + 1) * env.stat()["psize"]
    used += -used % HUGE_PAGE_BYTES
    # A page that is busy for a moment fails the first try.
    for _ in range(2):
        address = ctypes.c_void_p(mapping_of(file)[0])
        ctypes.CDLL(None).madvise(address, ctypes.c_size_t(used), MADV_COLLAPSE)
    return env, f"{mapping_of(file)[1]} of LMDB's {used >> 20} MiB were on transparent hugepages"


def wrong() -> None:
    sys.exit("a get gave the wrong value")


def gets(get: Callable[[bytes], object]) -> Turn:
    def turn(entries: Entries) -> float:
        began = time.perf_counter()
        for key, value in entries:
            if get(key) != value:
                wrong()
        return time.perf_counter() - began

    return turn


def lmdb_gets(env: lmdb.Environment) -> Turn:
    def turn(entries: Entries) -> float:
        begin, began = env.begin, time.perf_counter()
        for key, value in entries:
            with begin() as txn:
                if txn.get(key) != value:
                    wrong()
        return time.perf_counter() - began

    return turn


def puts(put: Callable[[bytes, bytes], object]) -> Turn:
    def turn(entries: Entries) -> float:
        began = time.perf_counter()
        for key, value in entries:
            put(key, value)
        return time.perf_counter() - began

    return turn


def batches(entries: Entries) -> list[Entries]:
    return [entries[at : at + BATCH] for at in range(0, len(entries), BATCH)]


def batched_gets(get_many: Callable[[list[bytes]], object]) -> Turn:
    def turn(entries: Entries) -> float:
        parts = [([key for key, _ in it], [value for _, value in it]) for it in batches(entries)]
        began = time.perf_counter()
        for keys, values in parts:
            if get_many(keys) != values:
                wrong()
        return time.perf_counter() - began

    return turn


def batched_puts(put_many: Callable[[Any], object]) -> Turn:
    def turn(entries: Entries) -> float:
        parts = [dict(batch) for batch in batches(entries)]
        began = time.perf_counter()
        for part in parts:
            put_many(part)
        return time.perf_counter() - began

    return turn


def pipelines(client: redis.Redis) -> tuple[Turn, Turn]:
    """Batches of GETs, and of SETs."""
    pipeline = client.pipeline(transaction=False)

    def get_many(keys: Sequence[bytes]) -> object:
        for key in keys:
            pipeline.get(key)
        return pipeline.execute()

    def put_many(entries: dict[bytes, bytes]) -> None:
        for key, value in entries.items():
            pipeline.set(key, value)
        pipeline.execute()

    return batched_gets(get_many), batched_puts(put_many)


def native_gets(process: subprocess.Popen[str], call: str) -> Turn:
    """The program draws as many keys as there are entries, and times itself."""

    def turn(entries: Entries) -> float:
        print(call, len(entries), file=process.stdin, flush=True)
        return int(answer(process)) / 1e9

    return turn
