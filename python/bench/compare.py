"""Measures the Python package and the C library beside their peers, and prints a table."""

from __future__ import annotations

import argparse
import os
import platform
import random
import re
from contextlib import ExitStack
from importlib.metadata import version
from pathlib import Path
from statistics import median
from typing import NamedTuple

import contenders as c

PAGE = Path(__file__).parents[2] / "docs/performance.md"
MARKS = "<!-- compare-bindings -->\n", "<!-- end bindings -->"
KEYS = 2_000_000


class Row(NamedTuple):
    name: str
    ours: c.Turn
    peer_name: str
    peer: c.Turn
    target: float
    operations: int
    """In each turn, unless there are fewer keys."""


def load(stack: ExitStack, options: argparse.Namespace) -> tuple[list[Row], str]:
    """Starts and fills every store, and gives the rows and what they were measured with."""
    # Imported here, so that --help works before the wheel is built.
    import farleaf

    url, redis = c.start_farleaf(stack, options.keys), c.start_redis(stack)
    near, far = (
        stack.enter_context(farleaf.connect(f"{url}?fabric={fabric}")).open_tree("t")
        for fabric in ("shm", "tcp")
    )
    for entries in c.all_entries(options.keys):
        near.put_many(entries)
        redis.mset(dict(entries))
    env, pages = c.load_lmdb(stack, options.keys)
    in_c, in_rust = (
        c.start(stack, program, f"{url}?fabric=shm", "t", options.keys)
        for program in (options.c, options.rust)
    )
    warming = [c.batched_gets(near.get_many), c.batched_gets(far.get_many), c.lmdb_gets(env)]
    warming += [c.native_gets(in_c, "get"), c.native_gets(in_rust, "get")]
    for entries in c.all_entries(options.keys):
        for turn in warming:
            turn(entries)

    get_many, put_many = c.batched_gets(far.get_many), c.batched_puts(far.put_many)
    piped_gets, piped_sets = c.pipelines(redis)
    mget, mset = c.batched_gets(redis.mget), c.batched_puts(redis.mset)
    rows = [
        Row("Python get, shm", c.gets(near.get), "py-lmdb", c.lmdb_gets(env), 1, 100_000),
        Row("Python get, tcp", c.gets(far.get), "redis-py `GET`", c.gets(redis.get), 3, 4000),
        Row("Python put, tcp", c.puts(far.put), "redis-py `SET`", c.puts(redis.set), 3, 4000),
        Row("Python get, tcp, 64 a batch", get_many, "a pipeline of `GET`", piped_gets, 3, 64_000),
        Row("Python put, tcp, 64 a batch", put_many, "a pipeline of `SET`", piped_sets, 3, 64_000),
        Row("Python get, tcp, 64 a batch", get_many, "`MGET`", mget, 3, 64_000),
        Row("Python put, tcp, 64 a batch", put_many, "`MSET`", mset, 3, 64_000),
    ]
    for call, name in (("get", "get"), ("into", "get_into")):
        ours, peer = c.native_gets(in_c, call), c.native_gets(in_rust, call)
        rows.append(Row(f"C `farleaf_{name}`, shm", ours, f"Rust's `{name}`", peer, 0.95, 300_000))
    peers = ", ".join(f"{name} {version(name)}" for name in ("lmdb", "redis", "hiredis"))
    server = f"Redis {redis.info()['redis_version']}"
    return rows, f"Python {platform.python_version()}, {peers} and {server}. {pages}"


def measure(row: Row, keys: int, rounds: int) -> tuple[str, bool]:
    """The row's line of the table, and whether it meets its target."""
    count = min(keys, row.operations)

    def rate(turn: c.Turn) -> float:
        return count / turn([c.entry(random.randrange(keys)) for _ in range(count)])

    ours: list[float] = []
    peers: list[float] = []
    for number in range(rounds):
        turns = [(ours, row.ours), (peers, row.peer)]
        for rates, turn in reversed(turns) if number % 2 else turns:
            rates.append(rate(turn))
    ratios = sorted(mine / theirs for mine, theirs in zip(ours, peers, strict=True))
    cells = [
        row.name,
        shown(median(ours)),
        row.peer_name,
        shown(median(peers)),
        f"{median(ratios):.2f}× ({ratios[0]:.2f} to {ratios[-1]:.2f})",
    ]
    return f"| {' | '.join(cells)} |", median(ratios) >= row.target


def shown(rate: float) -> str:
    return f"{rate / 1e6:.3g} M" if rate >= 999_500 else f"{rate / 1e3:.3g} k"


def machine() -> str:
    info = Path("/proc/cpuinfo").read_text()
    model = re.search(r"^model name\s*: (.*)", info, re.M)
    name = model[1] if model else "an unnamed CPU"
    guest = ", in a virtual machine" if " hypervisor" in info else ""
    return f"{len(os.sched_getaffinity(0))} cores of {name}{guest}"


def main() -> None:
    parser = argparse.ArgumentParser("scripts/compare-bindings", description=__doc__)
    parser.add_argument("--keys", type=int, default=KEYS, help="any other leaves the page alone")
    parser.add_argument("--rounds", type=int, default=10, help="the turns that each side takes")
    parser.add_argument("--c", required=True, help=argparse.SUPPRESS)
    parser.add_argument("--rust", required=True, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if min(options.keys, options.rounds) < 1:
        parser.error("--keys and --rounds must be at least 1")

    lines, misses = [], []

    def add(line: str) -> None:
        lines.append(line + "\n")
        print(line, flush=True)

    with ExitStack() as stack:
        rows, setting = load(stack, options)
        add("| keys a second | Farleaf | peer | its rate | ratio (range) |")
        add("| --- | --- | --- | --- | --- |")
        for row in rows:
            line, is_met = measure(row, options.keys, options.rounds)
            add(line)
            if not is_met:
                misses.append(f"{row.name}: wanted {row.target:.2f}× {row.peer_name}")
    add(f"\n{options.keys:,} keys, one thread, {options.rounds} rounds. {setting}.")
    add(f"Measured on {machine()}.")
    print(*misses or ["Every row meets its target."], sep="\n")
    if options.keys == KEYS:
        before, rest = PAGE.read_text().split(MARKS[0])
        PAGE.write_text("".join([before, MARKS[0], *lines, rest[rest.index(MARKS[1]) :]]))


if __name__ == "__main__":
    main()
