"""Generated code stays inside its buffers."""

import signal
import subprocess
import sys

import pytest


@pytest.mark.parametrize(
    "arguments",
    [range(1000, 1045), ["--networks", 0, 7, 17, 19, 23, 26, 41], ["--short-rows", *range(120)]],
    ids=["modules", "networks", "short rows"],
)
def test_random_modules_between_guard_pages(arguments):
    command = [sys.executable, "-m", "tests.emitters.cpu.guarded", *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, f"seed {done.stdout.split()[-1:]}: {done.stderr}"


def test_the_guards_catch_a_read_past_the_end():
    code = """
import ctypes, numpy as np
from tests.emitters.cpu.guarded import guard, guarded_copy
x = guarded_copy(np.ones(5, np.uint8), guard(at_end=True))
ctypes.string_at(x.ctypes.data, 6)
"""
    assert subprocess.run([sys.executable, "-c", code]).returncode == -signal.SIGSEGV
