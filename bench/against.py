#!/usr/bin/env python3
"""Measures two builds of `benchmark` in turns, and gives the new one's rates over the old one's."""

import argparse
import json
import statistics
import subprocess
from pathlib import Path

TURNS = 15
SETTINGS = ["--keys", "2000000", "--seconds", "1", "--warm-up", "0.3", "--json"]
READ_PERCENT = {"get": 100, "update": 0}


def rate(benchmark: Path, read_percent: int) -> float:
    command = [str(benchmark.absolute()), "1", str(read_percent), "1", *SETTINGS]
    output = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
    return float(json.loads(output.splitlines()[-1])["ops"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("old", type=Path)
    parser.add_argument("new", type=Path)
    builds = parser.parse_args()
    for work, read_percent in READ_PERCENT.items():
        ratios = []
        for turn in range(TURNS):
            order = [builds.old, builds.new][:: 1 if turn % 2 else -1]
            rates = {build: rate(build, read_percent) for build in order}
            ratios.append(rates[builds.new] / rates[builds.old])
        print(f"{work}: {statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})")


if __name__ == "__main__":
    main()
