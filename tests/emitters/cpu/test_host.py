"""The pool's workers leave the cores to a library or a callback that may have threads of its own."""

import pytest

import emitters
from tests.hlokiln.support import in_new_process

MODULE = """
ENTRY main {{
  x = f32[{size}] parameter(0)
  large = f32[262144] iota(), iota_dimension=0
  parallel = f32[262144] sine(large)
  held = (f32[262144], f32[{size}]) tuple(parallel, x)
  ordered = (f32[262144], f32[{size}]) opt-barrier(held)
  kept = f32[262144] get-tuple-element(ordered), index=0
  operand = f32[{size}] get-tuple-element(ordered), index=1
  called = f32[{size}] custom-call(operand), custom_call_target="{target}", api_version=API_VERSION_TYPED_FFI
  ROOT results = (f32[262144], f32[{size}]) tuple(kept, called)
}}"""

# The import that this binds waits a few seconds at most for the pool's one worker to sleep, and prints its state.
SCRIPT = """
import ctypes, os, pathlib, sys, time
import hlokiln, numpy as np
from hlokiln.runtime import program

Function = ctypes.CFUNCTYPE(*[ctypes.c_void_p] * 4)
class Entry(ctypes.Structure):
    _fields_ = [("call", Function)]

def print_state(*_):
    (worker,) = set(os.listdir("/proc/self/task")) - other_threads
    for _ in range(patience):
        time.sleep(0.01)
        state = pathlib.Path(f"/proc/self/task/{worker}/stat").read_text().rpartition(")")[2].split()[0]
        if state == "S":
            break
    print(state)

program._bind_library_call = lambda call: Entry(Function(print_state))
other_threads = set(os.listdir("/proc/self/task"))
for path, size, patience in zip(sys.argv[1::3], map(int, sys.argv[2::3]), map(int, sys.argv[3::3])):
    hlokiln.load(path)(np.zeros(size, "f"))
"""


@pytest.fixture
def endless_spin(monkeypatch):
    """Compile a runtime whose workers sleep only when they are dismissed, so that the test depends on no timing."""
    monkeypatch.setattr("emitters.cpu.runtime._SPINS_BEFORE_SLEEP", 1 << 60)
    monkeypatch.setattr("emitters.cpu.units._remembered", {})


def test_workers_sleep_during_a_large_call_or_a_callback_and_spin_through_a_small_call(endless_spin, tmp_path):
    calls = [("library", 4096, "S"), ("library", 16, "R"), ("xla_ffi_python_cpu_callback", 1, "S")]
    arguments = []
    for number, (target, size, state) in enumerate(calls):
        path = tmp_path / str(number)
        path.write_bytes(bytes(emitters.compile(MODULE.format(target=target, size=size))))
        arguments += [path, str(size), "500" if state == "S" else "10"]
    assert in_new_process(SCRIPT, *arguments, HLOKILN_THREADS="2").split() == [state for _, _, state in calls]
