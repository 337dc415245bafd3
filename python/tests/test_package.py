"""The commands that the package carries, and the examples in the source and the manual."""

import doctest
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from support import COMMANDS, PATIENCE, run, run_python, wait_until

import farleaf
import farleaf.aio

CHECKOUT = Path(__file__).parents[2]


@pytest.mark.parametrize("name", ["farleaf", "memory-server"])
def test_a_command_has_its_own_version_and_exit_statuses(name):
    assert run(COMMANDS / name, "--version", text=True).stdout == f"{name} {farleaf.__version__}\n"
    refused = run(COMMANDS / name, "--no-such-flag", text=True)
    assert refused.returncode == 2
    assert f"Usage: {name}" in refused.stderr


def test_the_command_and_the_package_share_data(server):
    assert (
        server.command("--tree", "t", "load", "-", input=b"key,value\npear,green\n").returncode == 0
    )
    assert server.command("--tree", "t", "put", os.fsdecode(b"\xff"), "not UTF-8").returncode == 0
    with farleaf.connect(server.url) as client:
        tree = client.open_tree("t")
        assert tree == {b"pear": b"green", b"\xff": b"not UTF-8"}
        tree.increment("n", 41)
    assert server.command("--tree", "t", "incr", "n").stdout == b"42\n"
    assert server.command("--tree", "t", "get", "pear").stdout.strip() == b"green"
    assert server.command("--tree", "t", "get", "plum").returncode == 1


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_stops_the_server_cleanly(server, number):
    server.process.send_signal(number)
    assert server.process.wait(PATIENCE) == 0


def test_ctrl_c_ends_the_command_with_no_traceback(server):
    with subprocess.Popen(
        [COMMANDS / "farleaf", "--url", server.url, "load", "-"],
        stdin=subprocess.PIPE,
        stderr=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as loading:
        threads = Path(f"/proc/{loading.pid}/task")
        wait_until(lambda: len(list(threads.iterdir())) > 1)
        loading.send_signal(signal.SIGINT)
        assert loading.wait(PATIENCE) == -signal.SIGINT
        assert b"Traceback" not in loading.stderr.read()


@pytest.mark.parametrize("module", [farleaf, farleaf.aio])
def test_the_examples_in_docstrings(module):
    failed, tried = doctest.testmod(module)
    assert (failed, tried > 0) == (0, True)


@pytest.mark.parametrize(
    ("name", "output"),
    [
        (
            "workers.py",
            "100 squares, of which the greatest are:\nsquare/099 9801\nsquare/098 9604\n",
        ),
        ("transfers.py", "ada 95\nbo 100\ncy 105\n"),
    ],
)
def test_the_example_programs(name, output):
    ended = run(sys.executable, CHECKOUT / "python/examples" / name, text=True)
    assert (ended.returncode, ended.stderr, ended.stdout) == (0, "", output)


@pytest.mark.parametrize("page", ["README.md", "docs/python.md"])
def test_the_examples_in_the_manual(page):
    blocks = re.findall(r"^```python\n(.*?)^```", (CHECKOUT / page).read_text(), re.S | re.M)
    assert "two pears" in run_python("\n".join(blocks))


def test_aio_is_imported_only_when_it_is_used():
    program = """
        import sys, farleaf
        print("asyncio" in sys.modules, farleaf.aio.Tree.__name__, hasattr(farleaf, "io"))
    """
    assert run_python(program) == "False Tree False\n"
