"""A child that is forked while another thread is inside hlokiln can go on using it.

Each test runs in a process of its own, since pytest's has JAX's threads, which a fork must not meet.
"""

from tests.hlokiln.support import MODULES_OF_NUMPY_TYPES, in_new_process

PRELUDE = """
import os, signal, sys, threading, time
import numpy as np
import emitters, hlokiln

DOUBLE = "ENTRY e { x = f32[300,400] parameter(0)  ROOT y = f32[300,400] add(x, x) }"

def doubles(run):
    return (run(np.ones((300, 400), "f"))[0] == 2).all()

def child_passes(check):
    if not (child := os.fork()):
        signal.alarm(30)  # A child that hangs is killed, and so fails.
        os._exit(0 if check() else 1)
    return os.waitpid(child, 0)[1] == 0

def in_background(work):
    threading.Thread(target=work, daemon=True).start()
"""


def test_forks_while_other_threads_compile_load_and_run():
    program = """
artifact, stop = emitters.compile(DOUBLE), threading.Event()
run, turns = artifact.load(), set()

def repeat(work):
    while not stop.is_set():
        work()
        turns.add(work)

works = [lambda: emitters.compile(DOUBLE), artifact.load, lambda: doubles(run)]
threads = [threading.Thread(target=repeat, args=[work]) for work in works]
for thread in threads:
    thread.start()
while len(turns) < 3:
    time.sleep(0.01)
print(all(child_passes(lambda: doubles(emitters.compile(DOUBLE).load()) and doubles(run)) for _ in range(10)))
stop.set()
"""
    assert in_new_process(PRELUDE + program, HLOKILN_THREADS="2") == "True\n"


def test_a_fork_during_the_first_load_waits_for_its_imports():
    program = """
artifact, is_importing = emitters.compile(DOUBLE), threading.Event()

class SlowImports:
    def find_spec(self, name, *_):
        if name.endswith(".linker"):
            is_importing.set()
            time.sleep(0.3)

sys.meta_path.insert(0, SlowImports())
in_background(artifact.load)
is_importing.wait()
print(child_passes(lambda: doubles(artifact.load())))
"""
    assert in_new_process(PRELUDE + program) == "True\n"


def test_every_late_import_postpones_forks(server):
    program = """
from hlokiln.format.dtypes import DTYPES

class Watch:
    def find_spec(self, name, *_):
        if not hlokiln.forks._postponing_threads:
            print(name)

sys.meta_path.insert(0, Watch())
for text in [*sys.argv[1:], "ENTRY e { x = f8e5m2[2] parameter(0)  ROOT y = bf16[2] convert(x) }"]:
    for artifact in (emitters.compile(text), hlokiln.Client().compile(text)):
        artifact.load()(*(np.ones(each["shape"], DTYPES[each["dtype"]]) for each in artifact.signature["parameters"]))
    emitters.compile(text, "sm_90")
del sys.meta_path[0]
"""
    assert in_new_process(PRELUDE + program, *MODULES_OF_NUMPY_TYPES, HLOKILN_URL=server.url) == ""


def test_a_child_inherits_no_held_lock_and_no_pool_of_dead_threads(server):
    program = """
import asyncio, contextlib, types
from hlokiln.adapters.base import Call
from hlokiln.adapters.jitted import Jitted
from hlokiln.format.container import unpack
from hlokiln.runtime.gpu.executable import GpuExecutable

parent, arrivals = os.getpid(), threading.Semaphore(0)

def stall(*_):
    '''Keep a thread of the parent inside the lock for good. In the child, report that the lock was taken.'''
    if os.getpid() != parent:
        os._exit(0)
    arrivals.release()
    threading.Event().wait()

adapter = types.SimpleNamespace(is_tracing=bool, bind=lambda *_: Call((), [], None), lower=stall)
function = Jitted(abs, adapter, None, None)
allocation = types.SimpleNamespace(address=0)
device = types.SimpleNamespace(current=contextlib.nullcontext, allocate=lambda _: allocation, copy=lambda *_: None)
on_gpu = GpuExecutable(*unpack(bytes(emitters.compile(DOUBLE, "sm_90"))), device)
device.current = stall
for work in (function, lambda: on_gpu(None)):
    in_background(work)
    arrivals.acquire()
    print(child_passes(work))

client = hlokiln.AsyncClient()
asyncio.run(client.compile(DOUBLE))
print(child_passes(lambda: asyncio.run(client.compile(DOUBLE)).cache == "hit"))
"""
    assert in_new_process(PRELUDE + program, HLOKILN_URL=server.url).split() == ["True"] * 3
