"""The simulator's runtime: a block's threads as fibres, and stand-ins for the GPU's own instructions.

A warp's threads run one by one until each has to wait. If all wait at the same shuffle, they exchange their values
and go on; otherwise the next warp starts. So a warp gets as far ahead of the others as the barriers allow, and a
missing barrier shows. Threads that wait in different places are a fault, as they would be undefined on a GPU.
"""

import enum
import functools
from collections.abc import Iterator
from contextlib import contextmanager

import llvmlite.binding as llvm

from emitters.gpu import device
from emitters.gpu.device import WARP
from emitters.kernel import codegen
from emitters.kernel.ir.builder import Builder, Operand, Unit, Value
from emitters.kernel.ir.llvm_text import print_unit
from emitters.kernel.ir.types import BOOL, I32, I64, POINTER, U8, U64, VOID, Type
from emitters.machine import MACHINES

HOST = MACHINES["x86-64-v3"]
STACK_BYTES = 256 << 10
POISON = 0xFF
"""Fresh memory is filled with it: a NaN in most float types, and as an index, out of range."""

RUN = "simulator.run"
"""Takes the address of the `State`, and runs one launch."""
CHECK = "simulator.check"
"""Takes an access's address, size and alignment, and its line."""
GIVE_WAY = "simulator.give_way"
"""Lets the rest of the warp run."""


class State(enum.IntEnum):
    """The 64-bit words that describe a launch, and how far it has got."""

    KERNEL = 0  # A function of the address of the ARGUMENTS.
    ARGUMENTS = enum.auto()
    BLOCKS = enum.auto()
    THREADS = enum.auto()
    IS_REVERSED = enum.auto()
    RANGES = enum.auto()  # The address and the size of all that the kernel may touch, apart from its stacks.
    RANGE_COUNT = enum.auto()
    SHARED = enum.auto()
    SHARED_BYTES = enum.auto()
    STACKS = enum.auto()
    FIBRES = enum.auto()  # A `Fibre` for each thread.
    BLOCK = enum.auto()
    THREAD = enum.auto()
    SCHEDULER = enum.auto()  # Its stack pointer, while a fibre runs.
    FAULT = enum.auto()
    LINE = enum.auto()


class Fibre(enum.IntEnum):
    STACK_POINTER = 0
    STATUS = enum.auto()
    LINE = enum.auto()
    SENT = enum.auto()
    SOURCE = enum.auto()
    RECEIVED = enum.auto()


class Fault(enum.IntEnum):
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


# switch_stacks(save, next) keeps the registers that a call must preserve on the stack that it leaves.
_SAVED = ("rbp", "rbx", "r12", "r13", "r14", "r15")
_SWITCH = [
    ".text",
    "switch_stacks:",
    *(f"pushq %{register}" for register in _SAVED),
    "movq %rsp, (%rdi)",
    "movq %rsi, %rsp",
    *(f"popq %{register}" for register in reversed(_SAVED)),
    "retq",
]


def stand_in(intrinsic: str) -> str:
    """The function that takes the place of one of the GPU's intrinsics. It takes the caller's line as well."""
    return intrinsic.replace("llvm.", "simulator.")


@functools.cache
def runtime() -> bytes:
    unit = Unit(HOST)
    _emit_run(unit)
    _emit_check(unit)
    _emit_intrinsics(unit)
    llvm.initialize_native_asmparser()
    preamble = [*(f'module asm "{line}"' for line in _SWITCH), "@state = internal global ptr null"]
    triple, functions = print_unit(unit).split("\n", 1)
    return codegen.object_code("\n".join([triple, *preamble, functions]), HOST)


class _Function:
    """One of the runtime's functions, with the state at hand."""

    def __init__(self, unit: Unit, name: str, *parameters: Type, result: Type = VOID) -> None:
        self.b: Builder = unit.define(name, parameters, result)
        self.b.function.exported = True

    def address(self, word: State | Fibre, thread: Value | None = None) -> Value:
        """A `Fibre`'s word is the running thread's, unless another is named."""
        b = self.b
        if isinstance(word, State):
            return b.offset(b.load(b.address_of("state"), POINTER), int(word), I64)
        number = self.get(State.THREAD) if thread is None else thread
        return b.offset(self.pointer(State.FIBRES), number * len(Fibre) + int(word), I64)

    def get(self, word: State | Fibre, thread: Value | None = None) -> Value:
        return self.b.load(self.address(word, thread), I64)

    def pointer(self, word: State | Fibre) -> Value:
        return self.b.load(self.address(word), POINTER)

    def set(self, word: State | Fibre, value: Operand, thread: Value | None = None) -> None:
        self.b.store(self.address(word, thread), self.b.as_value(value, I64))

    def wait(self, status: _Status, line: Operand) -> None:
        """Back to the scheduler."""
        self.set(Fibre.STATUS, int(status))
        self.set(Fibre.LINE, line)
        self.b.call("switch_stacks", self.address(Fibre.STACK_POINTER), self.pointer(State.SCHEDULER))

    def report(self, fault: Fault, line: Value) -> None:
        self.set(State.FAULT, int(fault))
        self.set(State.LINE, line)

    @contextmanager
    def in_order(self, count: Value) -> Iterator[Value]:
        """Counts through [0, count) one way or the other, until there is a fault."""
        with self.b.loop(0, count) as step:
            self.b.leave_if(self.get(State.FAULT).ne(0))
            yield self.b.select(self.get(State.IS_REVERSED).ne(0), count - 1 - step, step)

    def require_together(self, first: Value, count: Value, fault: Fault) -> None:
        with self.b.loop(first, first + count) as thread:
            line, other = self.get(Fibre.LINE, first), self.get(Fibre.LINE, thread)
            with self.b.when(line.ne(other) & self.get(State.FAULT).eq(0)):
                self.set(State.THREAD, thread)
                self.report(fault, self.b.maximum(line, other))


def _emit_run(unit: Unit) -> None:
    start = _Function(unit, "simulator.start")
    start.b.call(start.pointer(State.KERNEL), start.pointer(State.ARGUMENTS))
    start.wait(_Status.DONE, 0)

    f = _Function(unit, RUN, POINTER)
    b = f.b
    b.store(b.address_of("state"), b.parameters[0])
    threads, first = f.get(State.THREADS), b.constant(I64, 0)
    with f.in_order(f.get(State.BLOCKS)) as block:
        f.set(State.BLOCK, block)
        poison, is_volatile = b.constant(U8, POISON), b.constant(BOOL, 0)
        b.call("llvm.memset", f.pointer(State.SHARED), poison, f.get(State.SHARED_BYTES), is_volatile)
        with b.loop(0, threads) as thread:
            # As if the fibre had been switched away from just as `start` was called.
            top = b.offset(f.pointer(State.STACKS), (thread + 1) * STACK_BYTES - 16)
            b.store(top, b.address_of(start.b.function))
            f.set(Fibre.STACK_POINTER, b.offset(top, -8 * len(_SAVED)), thread)
        with b.forever():
            with f.in_order((threads + (WARP - 1)) / WARP) as warp:
                _run_warp(f, warp * WARP, b.minimum(threads - warp * WARP, WARP))
            f.require_together(first, threads, Fault.DIVERGENT_BLOCK)
            b.leave_if(f.get(State.FAULT).ne(0) | f.get(Fibre.STATUS, first).eq(int(_Status.DONE)))


def _run_warp(f: _Function, first: Value, count: Value) -> None:
    """Until each of its threads is at a barrier or done."""
    b = f.b
    with b.loop(first, first + count) as thread:
        f.set(Fibre.STATUS, int(_Status.READY), thread)
    with b.forever():
        statuses = b.variable(b.constant(I64, 0))
        with f.in_order(count) as lane:
            with b.when(f.get(Fibre.STATUS, first + lane).eq(int(_Status.READY))):
                f.set(State.THREAD, first + lane)
                b.call("switch_stacks", f.address(State.SCHEDULER), f.pointer(Fibre.STACK_POINTER))
            statuses.set(statuses.get() | b.constant(I64, 1) << f.get(Fibre.STATUS, first + lane))
        is_ready, is_at_shuffle = ((statuses.get() & 1 << each).ne(0) for each in (_Status.READY, _Status.AT_SHUFFLE))
        b.leave_if(f.get(State.FAULT).ne(0) | ~(is_ready | is_at_shuffle))
        with b.when(~is_ready):
            f.require_together(first, count, Fault.DIVERGENT_WARP)
            with b.when(count.ne(WARP)):
                f.report(Fault.DIVERGENT_WARP, f.get(Fibre.LINE, first))
            with b.loop(first, first + count) as thread:
                f.set(Fibre.RECEIVED, f.get(Fibre.SENT, first + (f.get(Fibre.SOURCE, thread) & WARP - 1)), thread)
                f.set(Fibre.STATUS, int(_Status.READY), thread)


def _emit_check(unit: Unit) -> None:
    f = _Function(unit, CHECK, U64, U64, U64, I64)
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


def _emit_intrinsics(unit: Unit) -> None:
    for register, word in (device.THREAD, State.THREAD), (device.BLOCK, State.BLOCK), (device.BLOCKS, State.BLOCKS):
        f = _Function(unit, stand_in(register), I64, result=I32)
        f.b.ret(f.get(word).to(I32))

    _Function(unit, GIVE_WAY).wait(_Status.READY, 0)

    f = _Function(unit, stand_in(device.BARRIER), I64, I32)
    f.wait(_Status.AT_BARRIER, f.b.parameters[0])

    f = _Function(unit, stand_in(device.SHUFFLE), I64, I32, I32, I32, I32, result=I32)
    line, _, value, source, _ = f.b.parameters
    f.set(Fibre.SENT, value.to(I64))
    f.set(Fibre.SOURCE, source.to(I64))
    f.wait(_Status.AT_SHUFFLE, line)
    f.b.ret(f.get(Fibre.RECEIVED).to(I32))
