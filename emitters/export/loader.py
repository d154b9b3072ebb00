"""Emits the one function of an exported model, which does in native code what `Executable` does in Python.

On its first call the function checks the CPU and sets up the thread pool. On every call it finds working memory, fills
in a frame as `hlokiln.format.abi` describes, and calls the artifact's entry function.
"""

import dataclasses
import enum
import math
from collections.abc import Mapping
from typing import Any

from emitters.cpu.elf import Symbol
from emitters.export import cpu_check, linking
from emitters.indexing.sizes import aligned
from emitters.kernel import codegen
from emitters.kernel.ir.builder import Builder, Unit, Value
from emitters.kernel.ir.llvm_text import print_unit
from emitters.kernel.ir.operations import Function
from emitters.kernel.ir.types import BOOL, I32, I64, POINTER, U8, U64
from emitters.machine import MACHINES
from hlokiln.format import abi, targets
from hlokiln.format.abi import Frame
from hlokiln.format.dtypes import DTYPES

RUN = "loader.run"
"""The function that the C header declares, before it is given the model's name."""
POOL, POOL_ONCE = "pool", "pool_once"
"""The thread pool, and the `pthread_once_t` that guards its setup. Models with the same runtime share both."""
_ONCE = "loader.once"  # The `pthread_once_t` that guards this model's own setup.
_IS_SUPPORTED = "loader.is_supported"  # One byte: whether the CPU can run this model.
_IDLE_MEMORY = "loader.idle_memory"  # The working memory that the last call left for the next, or null.
_CONSTANTS = "loader.constants"

_MOST_THREADS = 1024
POOL_BYTES = abi.pool_size(_MOST_THREADS)
_AFFINITY_WORDS = 16  # The 64-bit words of a `cpu_set_t`.
_LONGEST_QUOTA_LINE = 64


class Status(enum.IntEnum):
    """What an exported function returns. The C header defines each as a macro."""

    OK = 0
    OUT_OF_MEMORY = 1
    UNSUPPORTED_CPU = 2


def array_bytes(array: Mapping[str, Any]) -> int:
    """Return the size of one of a manifest's parameters or results."""
    return int(math.prod(array["shape"]) * DTYPES[array["dtype"]].itemsize)


def objects(manifest: Mapping[str, Any]) -> list[bytes]:
    """Return the object files of the loader for the artifact that has this manifest."""
    machine = MACHINES[manifest["target"]]
    if machine.is_x86:
        # The loader must run on any x86-64 CPU to report that the model cannot. It needs "xsave" only to read XCR0.
        machine = dataclasses.replace(machine.baseline, cpu="x86-64", features="+xsave")
    unit = Unit(machine)
    _emit_run(unit, manifest, _emit_setup(unit, manifest["target"]))
    return [codegen.object_code(print_unit(unit), machine), *cpu_check.support_objects(machine)]


def data(constants: memoryview) -> list[Symbol]:
    """Return the definitions of the loader's global variables, and of the artifact's `constants`."""
    sizes = {POOL: POOL_BYTES, POOL_ONCE: 4, _ONCE: 4, _IS_SUPPORTED: 1, _IDLE_MEMORY: 8}
    return [*(linking.variable(name, size) for name, size in sizes.items()), linking.constant(_CONSTANTS, constants)]


def _emit_run(unit: Unit, manifest: Mapping[str, Any], setup: Function) -> None:
    b = unit.define(RUN, [POINTER, POINTER, U64] if manifest["takes_seed"] else [POINTER, POINTER], I32)
    b.function.exported = True
    arena_bytes, scratch_stride = aligned(manifest["arena_bytes"]), aligned(manifest["scratch_bytes_per_thread"])

    def swap_idle_memory(memory: Value) -> Value:
        # An atomic exchange, unlike a lock, cannot be left held in a forked child.
        return b.effect("atomicrmw", POINTER, b.address_of(_IDLE_MEMORY), memory, data="xchg")

    _call_once(b, _ONCE, setup)
    status = b.variable(b.constant(I32, Status.UNSUPPORTED_CPU))
    with b.when(b.load(b.address_of(_IS_SUPPORTED), U8).to(BOOL)):
        # A call's working memory is one block: the arena, and then each thread's scratch.
        memory = b.variable(swap_idle_memory(b.constant(POINTER, 0)))
        with b.when(memory.get().eq(0)):
            size = b.load(b.address_of(POOL), I64) * scratch_stride + arena_bytes
            memory.set(b.call("aligned_alloc", b.constant(I64, aligned(1)), size, result=POINTER))
        status.set(Status.OUT_OF_MEMORY)
        with b.when(memory.get().ne(0)):
            words = {
                Frame.LAUNCH: b.address_of(abi.LAUNCH),
                Frame.POOL: b.address_of(POOL),
                Frame.SCRATCH: b.offset(memory.get(), arena_bytes),
                Frame.SCRATCH_STRIDE: b.constant(I64, scratch_stride),
                Frame.ARENA: memory.get(),
                Frame.CONSTANTS: b.address_of(_CONSTANTS),
            }
            _copy_aliased_parameters(b, manifest)
            b.call(abi.ENTRY, _frame(b, manifest, words))
            b.call("free", swap_idle_memory(memory.get()))
            status.set(Status.OK)
    b.ret(status.get())


def _frame(b: Builder, manifest: Mapping[str, Any], fixed: Mapping[Frame, Value]) -> Value:
    """Emit a call's frame: its `fixed` words, then the addresses of the parameters, any seed, and the results."""
    parameters, results, *seed = b.parameters
    words = [fixed[word] for word in Frame]
    words += [_element(b, parameters, number) for number in range(len(manifest["parameters"]))]
    if seed:
        words.append(b.stack(U64.size))
        b.store(words[-1], seed[0])
    words += [_element(b, results, number) for number in range(len(manifest["results"]))]
    frame = b.stack(POINTER.size * len(words))
    for number, word in enumerate(words):
        b.store(b.offset(frame, number, POINTER), word)
    return frame


def _copy_aliased_parameters(b: Builder, manifest: Mapping[str, Any]) -> None:
    """Emit a copy of each aliased parameter into its result's memory, which is where the model's code looks for it."""
    parameters, results, *_ = b.parameters
    for alias in manifest["aliases"]:
        source, target = _element(b, parameters, alias["parameter"]), _element(b, results, alias["result"])
        size = array_bytes(manifest["results"][alias["result"]])
        with b.when(source.ne(target)):
            b.call("memmove", target, source, b.constant(I64, size), result=POINTER)


def _emit_setup(unit: Unit, target: str) -> Function:
    """Emit the function that runs once, before the model's first call."""
    b = unit.define("loader.setup", [])
    b.store(b.address_of(_IS_SUPPORTED), cpu_check.has_features(b, targets.CPU_FEATURES[target]).to(U8))
    _call_once(b, POOL_ONCE, _emit_pool_setup(unit))
    return b.function


def _emit_pool_setup(unit: Unit) -> Function:
    """Emit the function that sizes the pool. The runtime starts the threads when a kernel first needs them."""
    # A forked child has none of the pool's threads. Clearing all but their number makes the runtime start new ones.
    b = unit.define("loader.after_fork", [])
    after_fork = b.function
    _clear(b, b.offset(b.address_of(POOL), I64.size), POOL_BYTES - I64.size)

    b = unit.define("loader.set_up_pool", [])
    b.store(b.address_of(POOL), _pool_threads(b))
    null = b.constant(POINTER, 0)
    b.call("pthread_atfork", null, null, b.address_of(after_fork), result=I32)
    return b.function


def _pool_threads(b: Builder) -> Value:
    """Emit the pool's size: HLOKILN_THREADS if it is valid, or else the cores that the process may use."""
    threads = b.variable(b.constant(I64, 0))
    setting = b.call("getenv", _string(b, "HLOKILN_THREADS"), result=POINTER)
    with b.when(setting.ne(0)):
        threads.set(b.call("atol", setting, result=I64))
    with b.when((threads.get() < 1) | (threads.get() > _MOST_THREADS)):
        threads.set(b.minimum(_cores_in_affinity_mask(b), _cores_in_quota(b)))
    return threads.get()


def _cores_in_affinity_mask(b: Builder) -> Value:
    """Emit the number of cores that the process may run on, or 1 if the system will not say."""
    size = I64.size * _AFFINITY_WORDS
    mask, cores = b.stack(size), b.variable(b.constant(I64, 0))
    _clear(b, mask, size)
    b.call("sched_getaffinity", b.constant(I32, 0), b.constant(I64, size), mask, result=I32)
    with b.loop(0, _AFFINITY_WORDS) as word:
        cores.set(cores.get() + b.intrinsic("ctpop", b.load(b.offset(mask, word, I64), I64)))
    return b.maximum(cores.get(), 1)


def _cores_in_quota(b: Builder) -> Value:
    """Emit the container's CPU quota, rounded up to whole cores, or the pool's largest size if there is no quota."""
    cores = b.variable(b.constant(I64, _MOST_THREADS))
    file = b.call("fopen", _string(b, "/sys/fs/cgroup/cpu.max"), _string(b, "re"), result=POINTER)
    with b.when(file.ne(0)):
        line = b.call("fgets", b.stack(_LONGEST_QUOTA_LINE), b.constant(I32, _LONGEST_QUOTA_LINE), file, result=POINTER)
        with b.when(line.ne(0)):
            # The line is "QUOTA PERIOD" in microseconds. No limit is written as "max", which `strtol` reads as 0.
            rest = b.stack(POINTER.size)
            quota = b.call("strtol", line, rest, b.constant(I32, 10), result=I64)
            period = b.call("atol", b.load(rest, POINTER), result=I64)
            with b.when((quota > 0) & (period > 0)):
                cores.set((quota - 1) / period + 1)
        b.call("fclose", file, result=I32)
    return cores.get()


def _call_once(b: Builder, guard: str, function: Function) -> None:
    b.call("pthread_once", b.address_of(guard), b.address_of(function), result=I32)


def _clear(b: Builder, address: Value, size: int) -> None:
    b.call("memset", address, b.constant(I32, 0), b.constant(I64, size), result=POINTER)


def _element(b: Builder, pointers: Value, number: int) -> Value:
    return b.load(b.offset(pointers, number, POINTER), POINTER)


def _string(b: Builder, text: str) -> Value:
    return b.table(U8, text.encode() + b"\0")
