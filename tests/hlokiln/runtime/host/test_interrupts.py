"""Ctrl-C stops an endless loop, and the process can go on. The time limits only keep a failure from hanging."""

import os
import signal
import subprocess
import sys

import pytest

ENDLESS = """
always { s = f32[SIZE] parameter(0)  ROOT t = pred[] constant(true) }
turn { s = f32[SIZE] parameter(0)  ROOT n = f32[SIZE] cosine(s) }
ENTRY e { x = f32[SIZE] parameter(0)  ROOT w = f32[SIZE] while(x), condition=always, body=turn }
"""
START = f"""
import os, signal, threading, time
import numpy as np
import emitters, hlokiln

def endless(size):
    run = emitters.compile({ENDLESS!r}.replace("SIZE", str(size))).load()
    return lambda: run(np.ones(size, np.float32))

def interrupted(work, presses=1):
    for press in range(presses):
        threading.Timer(0.3 + 0.6 * press, os.kill, (os.getpid(), signal.SIGINT)).start()
    try:
        work()
    except KeyboardInterrupt:
        print("stopped")
"""


def output_of(program, tmp_path):
    variables = os.environ | {"XDG_CACHE_HOME": str(tmp_path)}
    ended = subprocess.run(
        [sys.executable, "-c", START + program],
        env=variables,
        capture_output=True,
        text=True,
        timeout=120,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # A background job starts with it ignored.
    )
    assert (ended.returncode, ended.stderr) == (0, "")
    return ended.stdout.split()


@pytest.mark.filterwarnings("ignore:os.fork")
def test_through_a_loaded_artifact(tmp_path):
    program = """
tiny, large = endless(1), endless(1 << 20)
interrupted(tiny)
signal.signal(signal.SIGINT, signal.default_int_handler)  # A notebook does this before each cell.
interrupted(large)

presses = []
signal.signal(signal.SIGINT, lambda *_: presses.append(time.monotonic()))
start = time.monotonic()
interrupted(tiny, presses=2)
print("waited" if time.monotonic() - start > 0.9 else "did not leave the first press to the program's handler")
"""
    assert output_of(program, tmp_path) == ["stopped", "stopped", "stopped", "waited"]


@pytest.mark.filterwarnings("ignore:os.fork")
def test_under_jax(tmp_path):
    program = """
import jax
hlokiln.enable(fallback=False)
forever = jax.jit(lambda x: jax.lax.while_loop(lambda x: x[0] < 2, jax.numpy.cos, x))
forever = forever.lower(np.ones(5000, "f")).compile()
interrupted(lambda: forever(np.ones(5000, "f")).block_until_ready())
print(forever(np.full(5000, 3, "f"))[0])
"""
    assert output_of(program, tmp_path) == ["stopped", "3.0"]
