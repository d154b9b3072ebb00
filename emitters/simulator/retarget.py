"""Rewrites a GPU module's kernel IR into code that runs on a CPU, under the runtime in `fibres.py`.

Each function is copied operation by operation, so nothing that a kernel computes is changed. On the way, the GPU's
intrinsics become calls of their stand-ins, shared memory becomes a buffer that the runtime provides, and a check goes
before each access to memory. The checks and the stand-ins are given the operation's line in the artifact's LLVM
listing, so that a fault can point to it.
"""

from collections.abc import Mapping
from typing import NamedTuple

from emitters.gpu.device import VECTOR_BYTES
from emitters.kernel import codegen
from emitters.kernel.ir.alignment import Alignments
from emitters.kernel.ir.builder import Builder, Unit, Value
from emitters.kernel.ir.llvm_text import Line, print_unit, printed_lines
from emitters.kernel.ir.operations import Function, Operation, Region
from emitters.kernel.ir.types import I64, POINTER
from emitters.simulator import fibres

LIST_ADDRESSES = "simulator.list_addresses"
"""The object's one visible function. It fills an array with the addresses of the runtime's `RUN`, then of each kernel's
entry, and then of each constant table."""

_ACCESSES = frozenset({"load", "store", "atomicrmw", "cmpxchg"})
_LITERALS = frozenset({"constant", "vector", "global"})


class HostKernels(NamedTuple):
    """A module's GPU kernels, compiled for the CPU."""

    object_file: bytes
    shared_bytes: dict[str, int]
    """The shared memory that each kernel uses, by the kernel's name, in the order of `LIST_ADDRESSES`."""
    table_bytes: list[int]
    """The size of each constant table, in the order of `LIST_ADDRESSES`."""
    listing: dict[int, str]
    """The instructions of the artifact's LLVM listing, by line number, for error messages to quote."""


def retarget(gpu: Unit) -> HostKernels:
    """Compile a checked copy of the functions in `gpu` for the CPU."""
    host, lines = Unit(fibres.HOST), printed_lines(gpu)
    host.tables = dict(gpu.tables)
    copies = {function: _FunctionCopier(host, function, lines).copy() for function in gpu.functions}
    kernels = [function for function in gpu.functions if function.block_threads]
    entries = [_emit_entry(host, copies[kernel]) for kernel in kernels]

    b = host.define(LIST_ADDRESSES, [POINTER])
    b.function.exported = True
    for number, symbol in enumerate([fibres.RUN, *(entry.name for entry in entries), *gpu.tables.values()]):
        b.store(b.offset(b.parameters[0], number, POINTER), b.address_of(symbol))

    return HostKernels(
        codegen.object_code(print_unit(host), fibres.HOST),
        {kernel.name: kernel.shared_bytes for kernel in kernels},
        [type.size * len(contents) for type, contents in gpu.tables],
        {line.number: line.text for line in lines.values()},
    )


def _emit_entry(host: Unit, kernel: Function) -> Function:
    """Emit a function that calls `kernel` with its arguments taken from an array of 64-bit words."""
    b = host.define(f"{kernel.name}.entry", [POINTER])
    (words,) = b.parameters
    b.call(kernel, *(b.load(b.offset(words, n, I64), parameter.type) for n, parameter in enumerate(kernel.parameters)))
    return b.function


class _FunctionCopier:
    """Copies one GPU function into the CPU's unit. Every copy is an `effect`, so the builder moves and merges none."""

    def __init__(self, host: Unit, function: Function, lines: Mapping[Operation, Line]) -> None:
        self._function, self._lines = function, lines
        self._alignments = Alignments(function, VECTOR_BYTES)
        parameters = [(parameter.type, parameter.lanes) for parameter in function.parameters]
        self._b: Builder = host.define(function.name, parameters, function.result)
        self._copies: dict[Operation, Value] = dict(zip(function.parameters, self._b.parameters))
        self._shared_memory = self._b.call(fibres.SHARED_MEMORY, result=POINTER) if function.shared_bytes else None

    def copy(self) -> Function:
        self._copy_region(self._function.body)
        return self._b.function

    def _copy_region(self, region: Region) -> None:
        b = self._b
        for operation in region.values:
            data = operation.data
            match operation.op:
                case "loop":
                    start, end = self._operands(operation)
                    with b.loop(start, end, data.step) as self._copies[data.counter]:
                        self._copy_region(data.body)
                case "forever":
                    with b.forever():
                        self._copy_region(data)
                case "leave":
                    b.leave_if(*self._operands(operation))
                case "block":
                    self._copy_region(data)
                case "when":
                    with b.when(*self._operands(operation), rarely=data.is_rare):
                        self._copy_region(data.then)
                    if data.otherwise:
                        with b.otherwise():
                            self._copy_region(data.otherwise)
                case "alloca":
                    self._copies[operation] = b.stack(data)
                # Dead code has no line. It never reaches the PTX, so a dead load must not be checked either.
                case _ if operation in self._lines:
                    self._copies[operation] = self._copy_instruction(operation)

    def _copy_instruction(self, operation: Operation) -> Value:
        b, operands = self._b, self._operands(operation)
        if operation.op == "call" and operation.data in fibres.STAND_INS:
            return b.call(fibres.STAND_INS[operation.data], self._line(operation), *operands, result=operation.type)
        if operation.op == "cmpxchg":
            # Other threads get to run between a load and its compare-and-swap, so that the swap sometimes fails.
            b.call(fibres.GIVE_WAY)
        # A variable's stack slot is always accessed whole. A check would take its address and keep it out of registers.
        if operation.op in _ACCESSES and operation.args[0].op != "alloca":
            self._check_access(operation, operands[0])
        return b.effect(operation.op, operation.type, *operands, lanes=operation.lanes, data=operation.data)

    def _check_access(self, access: Operation, address: Value) -> None:
        """Emit a check that `access` is in bounds, and as well aligned as the GPU's code promises."""
        assert address.lanes == 1, "the GPU's builder splits a gather or a scatter into scalar accesses"
        data = access if access.op == "load" else access.args[1]
        size = -(-data.type.bits * data.lanes // 8)
        alignment = self._alignments.of_access(access.args[0], data.type)
        b = self._b
        b.call(fibres.CHECK, address, b.constant(I64, size), b.constant(I64, alignment), self._line(access))

    def _line(self, operation: Operation) -> Value:
        return self._b.constant(I64, self._lines[operation].number)

    def _operands(self, operation: Operation) -> list[Value]:
        return [self._operand(arg) for arg in operation.args]

    def _operand(self, value: Operation) -> Value:
        if value.op == "shared":
            assert self._shared_memory is not None
            return self._shared_memory
        if value.op in _LITERALS:
            # A literal belongs to no region and is printed where it is used, so the two units can share it.
            assert isinstance(value, Value)
            return value
        return self._copies[value]
