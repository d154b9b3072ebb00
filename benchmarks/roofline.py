"""Measures how near workloads come to the machine's limits.

A workload that is bound by memory is compared with a plain copy of as many bytes, and one that is bound by arithmetic
with a loop of nothing but multiply-adds.
"""

import ctypes
import statistics
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np

import emitters
from benchmarks.timing import median_time
from benchmarks.workloads import WORKLOADS, hlo_proto
from emitters.kernel.codegen import object_code
from emitters.kernel.ir.builder import Unit
from emitters.kernel.ir.llvm_text import print_unit
from emitters.kernel.ir.types import F32, I64, POINTER
from emitters.machine import MACHINES
from hlokiln.format import targets
from hlokiln.runtime.linker import Library
from hlokiln.runtime.threads import pool_threads

MEMORY_BOUND = ("gelu", "half_tanh", "adam", "transpose", "softmax", "layernorm", "column_moments", "argmax", "cumsum")
COMPUTE_BOUND = ("matmul", "resnet_block", "mlp_train_step", "transformer", "transformer_grad")
CHAINS = 12  # The peak loop has this many independent sums, which hides the latency of a multiply-add.
STEPS = 1 << 21  # The number of iterations in one call of the peak loop.
ROUNDS = 5  # Each rate is the median of this many measurements.


def peak_loop():
    """Return a function that runs independent multiply-adds on every core, and the operations in one call of it."""
    machine, cores = MACHINES[targets.resolve("host")], pool_threads()
    lanes = machine.vector_bytes // 4
    b = Unit(machine).define("peak", [POINTER, I64])
    b.function.exported = True
    slots = [b.offset(b.parameters[0], lanes * chain, F32) for chain in range(CHAINS)]
    sums = [b.variable(b.load(slot, F32, lanes)) for slot in slots]
    with b.loop(0, b.parameters[1]):
        for total in sums:
            total.set(b.muladd(total.get(), 0.7, 1.1))
    for slot, total in zip(slots, sums):
        b.store(slot, total.get())
    library, pool = Library(object_code(print_unit(b.unit), machine), "peak"), ThreadPoolExecutor(cores)

    def one_core(values):
        ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64)(library.address("peak"))(values.ctypes.data, STEPS)

    def all_cores():
        list(pool.map(one_core, np.ones((cores, CHAINS * lanes), np.float32)))

    return all_cores, 2 * cores * lanes * CHAINS * STEPS


def prepare(name):
    """Return a function that runs the workload, the bytes of its arguments and results, and its count of operations."""
    function, arguments = WORKLOADS[name]()
    flat = [np.asarray(x) for x in jax.tree.leaves(jax.device_put(arguments))]
    lowered = jax.jit(function, keep_unused=True).lower(*arguments)
    run = emitters.compile(hlo_proto(lowered)).load()
    return lambda: run(*flat), sum(x.nbytes for x in (*flat, *run(*flat))), lowered.cost_analysis()["flops"]


def copy_of(size):
    """Return a function that copies an array on all cores, reading and writing `size` bytes in all."""
    x = np.asarray(jax.device_put(np.ones(size // 8, np.float32)))
    run = emitters.compile(f"ENTRY e {{ ROOT x = f32[{x.size}] parameter(0) }}").load()
    return lambda: run(x)


def print_row(name, unit, ours, work, limit, limit_work):
    """Print a workload's rate beside its limit. They are timed in turns, so that a change in load affects both."""
    rates = [(work / median_time(ours), limit_work / median_time(limit)) for _ in range(ROUNDS)]
    achieved, possible = (statistics.median(side) / 1e9 for side in zip(*rates))
    print(f"| `{name}` | {achieved:.0f} {unit} | {possible:.0f} {unit} | {achieved / possible:.0%} |")


if __name__ == "__main__":
    print("| workload | achieved | limit | share |\n|---|--:|--:|--:|")
    for name in MEMORY_BOUND:
        call, size, _ = prepare(name)
        print_row(name, "GB/s", call, size, copy_of(size), size)
    for name in COMPUTE_BOUND:
        call, _, operations = prepare(name)
        print_row(name, "GFLOP/s", call, operations, *peak_loop())
