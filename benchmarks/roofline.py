"""Measures how near workloads come to the machine's limits.

A workload that is bound by memory is compared with a plain copy of as many bytes, and one that is bound by arithmetic
with a loop of nothing but multiply-adds. The peers' plain products are compared with that loop too.
"""

import argparse
import ctypes
import re
import statistics
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np

import emitters
from benchmarks.instruction_sets import hold_peers_to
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
STEPS = 1 << 23  # The number of iterations in one call of the peak loop.
ROUNDS = 5  # Each rate is the median of this many measurements.


def peak_loop(target):
    """Return a function that runs independent multiply-adds on every core, and the operations in one call of it."""
    machine, cores = MACHINES[targets.resolve(target)], pool_threads()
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


def prepare(name, target):
    """Return a function that runs the workload, the bytes of its arguments and results, and its count of operations."""
    function, arguments = WORKLOADS[name]()
    flat = [np.asarray(x) for x in jax.tree.leaves(jax.device_put(arguments))]
    lowered = jax.jit(function, keep_unused=True).lower(*arguments)
    run = emitters.compile(hlo_proto(lowered), target).load()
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
    print(f"| {name} | {achieved:.0f} {unit} | {possible:.0f} {unit} | {achieved / possible:.0%} |")


def peer_products():
    """Return XLA's and NumPy's calls of the workload `matmul`, by name, and the operations in one call."""
    function, (a, b) = WORKLOADS["matmul"]()
    jitted, given = jax.jit(function), jax.device_put((a, b))
    calls = {"XLA": lambda: jitted(*given).block_until_ready(), "NumPy": lambda: a @ b}
    return calls, 2 * a.size * b.shape[1]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("-k", default="", help="only workloads whose name matches this pattern")
    parser.add_argument("--target", default="host", help="the CPU to compile for; the peers are held to it too")
    options = parser.parse_args()
    hold_peers_to(options.target)
    is_chosen, peak = re.compile(options.k).search, peak_loop(options.target)
    print("| workload | achieved | limit | share |\n|---|--:|--:|--:|")
    for name in filter(is_chosen, MEMORY_BOUND):
        call, size, _ = prepare(name, options.target)
        print_row(f"`{name}`", "GB/s", call, size, copy_of(size), size)
    for name in filter(is_chosen, COMPUTE_BOUND):
        call, _, operations = prepare(name, options.target)
        print_row(f"`{name}`", "GFLOP/s", call, operations, *peak)
    if is_chosen("matmul"):
        calls, operations = peer_products()
        for peer, call in calls.items():
            print_row(f"`matmul` in {peer}", "GFLOP/s", call, operations, *peak)


if __name__ == "__main__":
    main()
