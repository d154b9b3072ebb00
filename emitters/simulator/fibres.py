"""The simulator's runtime: it runs a block's threads as fibres, and stands in for the GPU's own instructions.

A scheduler runs a warp's threads one by one until each has to wait. If all wait at the same shuffle, they exchange
their values and go on; otherwise the next warp starts. So a warp gets as far ahead of the others as the barriers allow,
and a missing barrier shows. Threads that wait in different places are a fault, since on a GPU that is undefined.
"""

import enum
import functools
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import resources

import llvmlite.binding as llvm

from emitters.gpu import device
from emitters.gpu.device import WARP
from emitters.kernel import codegen
from emitters.kernel.ir.builder import Builder, Operand, Unit, Value
from emitters.kernel.ir.llvm_text import print_unit
from emitters.kernel.ir.types import BOOL, I32, I64, POINTER, U8, U64, VOID, Type
from emitters.machine import MACHINES

HOST = MACHINES["x86-64-v3"]
"""The CPU that the simulator compiles for. It is the lowest level that has the GPU's FMA and half conversions."""
STACK_BYTES = 256 << 10
POISON = 0xFF
"""The byte that fills fresh memory. It makes a NaN in most float types, and an index that is out of range."""

RUN = "simulator.run"
"""`void run(State *)` runs one launch, and leaves any fault in the state."""
CHECK = "simulator.check"
"""`void check(address, size, alignment, line)` ends the launch with a fault if an access is not allowed."""
GIVE_WAY = "simulator.give_way"
"""`void give_way()` lets the other threads of the warp run."""
SHARED_MEMORY = "simulator.shared_memory"
"""`void *shared_memory()` returns the address of the block's shared memory."""
STAND_INS = {
    device.THREAD: "simulator.thread",
    device.BLOCK: "simulator.block",
    device.BLOCKS: "simulator.blocks",
    device.BARRIER: "simulator.barrier",
    device.SHUFFLE: "simulator.shuffle",
}
"""The function that replaces each of the GPU's intrinsics. It takes the call's line, then the intrinsic's operands."""

# These are defined in fibres.s.
_SWITCH_STACKS, _PREPARE_STACK, _CURRENT_STATE = "switch_stacks", "prepare_stack", "current_state"


class State(enum.IntEnum):
    """The 64-bit words that describe a launch. The caller fills in those before BLOCK, and the runtime the rest."""

    KERNEL = 0  # The kernel's entry, which takes the address of the ARGUMENTS.
    ARGUMENTS = enum.auto()
    BLOCKS = enum.auto()
    THREADS = enum.auto()  # The number of threads in each block.
    IS_REVERSED = enum.auto()
    RANGES = enum.auto()  # Pairs of an address and a size: the memory that the kernel may touch, beside its stack.
    RANGE_COUNT = enum.auto()
    SHARED = enum.auto()
    SHARED_BYTES = enum.auto()
    STACKS = enum.auto()  # STACK_BYTES for each thread.
    FIBRES = enum.auto()  # A `Fibre` for each thread.
    BLOCK = enum.auto()  # The block that is running.
    THREAD = enum.auto()  # The thread that is running, or after a fault, the thread to blame.
    SCHEDULER = enum.auto()  # The scheduler's stack pointer while a fibre runs.
    FAULT = enum.auto()
    LINE = enum.auto()  # The line of the LLVM listing at which the fault happened.


class Fibre(enum.IntEnum):
    """The 64-bit words that the runtime keeps for each thread of the running block."""

    STACK_POINTER = 0
    STATUS = enum.auto()
    LINE = enum.auto()  # The line of the shuffle or barrier at which the thread waits, or 0 if it has finished.
    SENT = enum.auto()  # The value that the thread offers to a shuffle.
    SOURCE = enum.auto()  # The thread of its warp whose value it asks for.
    RECEIVED = enum.auto()


class Fault(enum.IntEnum):
    """The reason that a launch stopped early."""

    NONE = 0
    OUT_OF_BOUNDS = enum.auto()
    MISALIGNED = enum.auto()
    DIVERGENT_WARP = enum.auto()
    DIVERGENT_BLOCK = enum.auto()


class _Status(enum.IntEnum):
    READY = 0
    AT_SHUFFLE = enum.auto()
    AT_BARRIER = enum.auto()
    DONE = enum.auto()


@functools.cache
def runtime() -> bytes:
    """Return the runtime as an object file."""
    unit = Unit(HOST)
    _emit_run(unit)
    _emit_check(unit)
    _emit_stand_ins(unit)
    # llvmlite assembles only what a module holds as inline assembly, whose string needs its bytes escaped.
    llvm.initialize_native_asmparser()
    escaped = "".join(f"\\{byte:02X}" for byte in resources.files(__package__).joinpath("fibres.s").read_bytes())
    return codegen.object_code(f'{print_unit(unit)}module asm "{escaped}"\n', HOST)


class _RuntimeFunction:
    """Emits one of the runtime's functions, and its accesses to the words of the `State` and of each `Fibre`."""

    def __init__(self, unit: Unit, name: str, *parameters: Type, result: Type = VOID) -> None:
        self.b: Builder = unit.define(name, parameters, result)
        self.b.function.exported = True

    def address(self, word: State | Fibre, thread: Value | None = None) -> Value:
        """Return the address of a word. A `Fibre`'s word belongs to `thread`, by default the running thread."""
        b = self.b
        if isinstance(word, State):
            return b.offset(b.load(b.address_of(_CURRENT_STATE), POINTER), int(word), I64)
        number = self.get(State.THREAD) if thread is None else thread
        return b.offset(self.pointer(State.FIBRES), number * len(Fibre) + int(word), I64)

    def get(self, word: State | Fibre, thread: Value | None = None) -> Value:
        return self.b.load(self.address(word, thread), I64)

    def pointer(self, word: State | Fibre) -> Value:
        return self.b.load(self.address(word), POINTER)

    def set(self, word: State | Fibre, value: Operand, thread: Value | None = None) -> None:
        self.b.store(self.address(word, thread), self.b.as_value(value, I64))

    def wait(self, status: _Status, line: Operand) -> None:
        """Suspend the running thread with `status`, and return to the scheduler."""
        self.set(Fibre.STATUS, int(status))
        self.set(Fibre.LINE, line)
        self.b.call(_SWITCH_STACKS, self.address(Fibre.STACK_POINTER), self.pointer(State.SCHEDULER))

    def report(self, fault: Fault, line: Value) -> None:
        """Record a fault, which makes the scheduler stop."""
        self.set(State.FAULT, int(fault))
        self.set(State.LINE, line)

    @contextmanager
    def in_order(self, count: Value) -> Iterator[Value]:
        """Loop over [0, count), backward if the launch is reversed, and stop at a fault."""
        with self.b.loop(0, count) as step:
            self.b.leave_if(self.get(State.FAULT).ne(0))
            yield self.b.select(self.get(State.IS_REVERSED).ne(0), count - 1 - step, step)

    def require_together(self, first: Value, count: Value, fault: Fault) -> None:
        """Report `fault` unless the `count` threads that start at `first` all wait at the same line."""
        with self.b.loop(first, first + count) as thread:
            line, other = self.get(Fibre.LINE, first), self.get(Fibre.LINE, thread)
            with self.b.when(line.ne(other) & self.get(State.FAULT).eq(0)):
                self.set(State.THREAD, thread)
                self.report(fault, self.b.maximum(line, other))  # A thread that has finished has line 0.


def _emit_run(unit: Unit) -> None:
    """Emit the scheduler, which runs one block at a time, and the function in which each fibre begins."""
    start = _RuntimeFunction(unit, "simulator.start")
    start.b.call(start.pointer(State.KERNEL), start.pointer(State.ARGUMENTS))
    start.wait(_Status.DONE, 0)

    f = _RuntimeFunction(unit, RUN, POINTER)
    b = f.b
    b.store(b.address_of(_CURRENT_STATE), b.parameters[0])
    threads, first = f.get(State.THREADS), b.constant(I64, 0)
    with f.in_order(f.get(State.BLOCKS)) as block:
        f.set(State.BLOCK, block)
        poison, is_volatile = b.constant(U8, POISON), b.constant(BOOL, 0)
        b.call("llvm.memset", f.pointer(State.SHARED), poison, f.get(State.SHARED_BYTES), is_volatile)
        with b.loop(0, threads) as thread:
            top = b.offset(f.pointer(State.STACKS), (thread + 1) * STACK_BYTES)
            stack_pointer = b.call(_PREPARE_STACK, top, b.address_of(start.b.function), result=POINTER)
            f.set(Fibre.STACK_POINTER, stack_pointer, thread)
        with b.forever():  # Each turn takes the whole block to its next barrier, or to the end of the kernel.
            with f.in_order((threads + (WARP - 1)) / WARP) as warp:
                _run_warp(f, warp * WARP, b.minimum(threads - warp * WARP, WARP))
            f.require_together(first, threads, Fault.DIVERGENT_BLOCK)
            b.leave_if(f.get(State.FAULT).ne(0) | f.get(Fibre.STATUS, first).eq(int(_Status.DONE)))


def _run_warp(f: _RuntimeFunction, first: Value, count: Value) -> None:
    """Emit the loop that runs a warp until each of its threads has reached a barrier or finished."""
    b = f.b
    with b.loop(first, first + count) as thread:
        f.set(Fibre.STATUS, int(_Status.READY), thread)
    with b.forever():
        statuses = b.variable(b.constant(I64, 0))  # It has a bit for each status that some thread has.
        with f.in_order(count) as lane:
            with b.when(f.get(Fibre.STATUS, first + lane).eq(int(_Status.READY))):
                f.set(State.THREAD, first + lane)
                b.call(_SWITCH_STACKS, f.address(State.SCHEDULER), f.pointer(Fibre.STACK_POINTER))
            statuses.set(statuses.get() | b.constant(I64, 1) << f.get(Fibre.STATUS, first + lane))
        is_ready, is_at_shuffle = ((statuses.get() & 1 << each).ne(0) for each in (_Status.READY, _Status.AT_SHUFFLE))
        b.leave_if(f.get(State.FAULT).ne(0) | ~(is_ready | is_at_shuffle))
        with b.when(~is_ready):  # No thread can go on until the shuffle is done.
            f.require_together(first, count, Fault.DIVERGENT_WARP)
            with b.when(count.ne(WARP) & f.get(State.FAULT).eq(0)):
                f.report(Fault.DIVERGENT_WARP, f.get(Fibre.LINE, first))
            with b.loop(first, first + count) as thread:
                f.set(Fibre.RECEIVED, f.get(Fibre.SENT, first + (f.get(Fibre.SOURCE, thread) & WARP - 1)), thread)
                f.set(Fibre.STATUS, int(_Status.READY), thread)


def _emit_check(unit: Unit) -> None:
    """Emit `CHECK`. It takes the address as an integer, which a call passes in the same register as a pointer."""
    f = _RuntimeFunction(unit, CHECK, U64, U64, U64, I64)
    b, (address, size, alignment, line) = f.b, f.b.parameters

    def is_within(start: Value, length: Value) -> Value:
        return (address - start < length) & (address - start + size <= length)

    stack = f.get(State.STACKS) + f.get(State.THREAD) * STACK_BYTES
    is_inside = b.variable(is_within(stack.to(U64), b.constant(U64, STACK_BYTES)))
    with b.loop(0, f.get(State.RANGE_COUNT)) as number:
        b.leave_if(is_inside.get())
        is_inside.set(is_within(*(b.load(b.offset(f.pointer(State.RANGES), number * 2 + n, U64), U64) for n in (0, 1))))
    for fault, is_wrong in (Fault.OUT_OF_BOUNDS, ~is_inside.get()), (Fault.MISALIGNED, (address & alignment - 1).ne(0)):
        with b.when(is_wrong, rarely=True):
            f.report(fault, line)
            f.wait(_Status.DONE, line)


def _emit_stand_ins(unit: Unit) -> None:
    """Emit the `STAND_INS`, `SHARED_MEMORY` and `GIVE_WAY`."""
    for register, word in (device.THREAD, State.THREAD), (device.BLOCK, State.BLOCK), (device.BLOCKS, State.BLOCKS):
        f = _RuntimeFunction(unit, STAND_INS[register], I64, result=I32)
        f.b.ret(f.get(word).to(I32))

    f = _RuntimeFunction(unit, STAND_INS[device.BARRIER], I64, I32)
    f.wait(_Status.AT_BARRIER, f.b.parameters[0])

    f = _RuntimeFunction(unit, STAND_INS[device.SHUFFLE], I64, I32, I32, I32, I32, result=I32)
    line, _, value, source, _ = f.b.parameters
    f.set(Fibre.SENT, value.to(I64))
    f.set(Fibre.SOURCE, source.to(I64))
    f.wait(_Status.AT_SHUFFLE, line)
    f.b.ret(f.get(Fibre.RECEIVED).to(I32))

    f = _RuntimeFunction(unit, SHARED_MEMORY, result=POINTER)
    f.b.ret(f.pointer(State.SHARED))

    _RuntimeFunction(unit, GIVE_WAY).wait(_Status.READY, 0)
