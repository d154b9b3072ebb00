"""Cuts a kernel out of its module, so that its code can be cached and serve any module that has an equal kernel.

A back end emits the isolated copy, whose inputs are parameters. The digest covers all that the copy holds, so a
schedule has nothing to look at that the digest leaves out. Both follow the fields of `Kernel` and `Stage`, whatever
those are.
"""

import dataclasses
import hashlib
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from emitters.hlo.module import Computation, Instruction
from emitters.planning.kernels import Kernel, Stage

_STAGE_FIELDS = [field.name for field in dataclasses.fields(Stage)]
# The refusals explain the kernel's place in its module, and no schedule reads them.
_KERNEL_FIELDS = [field.name for field in dataclasses.fields(Kernel) if field.init and field.name != "refusals"]


class IsolatedKernel(NamedTuple):
    """A kernel that refers to no other part of its module."""

    kernel: Kernel
    digest: str
    """A SHA-256, in hexadecimal, that is the same for an equal kernel in any module and in any process."""


def isolate(kernel: Kernel) -> IsolatedKernel:
    given, body = list(dict.fromkeys(kernel.given())), kernel.body()
    return IsolatedKernel(_copy(kernel, given, body), _digest(kernel, given, body))


def _copy(kernel: Kernel, given: Sequence[Instruction], body: Sequence[Instruction]) -> Kernel:
    copies: dict[Any, Any] = {
        value: Instruction("parameter", value.shape, (), {"number": number}) for number, value in enumerate(given)
    }
    for node in body:
        operands = tuple([copies[operand] for operand in node.operands])
        copies[node] = Instruction(node.opcode, node.shape, operands, node.attributes, node.calls)
    for stage in kernel.stages:
        copies[stage] = Stage(**_fields(stage, _STAGE_FIELDS, copies))
    return Kernel(**_fields(kernel, _KERNEL_FIELDS, copies))


def _digest(kernel: Kernel, given: Sequence[Instruction], body: Sequence[Instruction]) -> str:
    numbers = {part: number for number, part in enumerate([*given, *body, *kernel.stages])}
    stages = [_fields(stage, _STAGE_FIELDS, numbers) for stage in kernel.stages]
    return _hash([_describe(given, body, {}), stages, _fields(kernel, _KERNEL_FIELDS, numbers)])


def _describe(given: Sequence[Instruction], body: Sequence[Instruction], callees: dict[Computation, str]) -> list[Any]:
    """Return a graph as plain data. `callees` remembers the digest of each computation that has been described."""
    numbers = {value: number for number, value in enumerate(given)}
    rows: list[Any] = [str(value.shape) for value in given]
    for node in body:
        for callee in node.calls:
            if callee not in callees:
                count = len(callee.parameters)
                callees[callee] = _hash(_describe(callee.parameters, callee.instructions()[count:], callees))
        attributes = [(name, x.tobytes() if name == "literal" else x) for name, x in node.attributes.items()]
        operands, calls = [numbers[operand] for operand in node.operands], [callees[callee] for callee in node.calls]
        numbers[node] = len(rows)
        rows.append((node.opcode, str(node.shape), operands, attributes, calls))
    return rows


def _hash(description: list[Any]) -> str:
    return hashlib.sha256(repr(description).encode()).hexdigest()


def _fields(record: Kernel | Stage, names: Sequence[str], stand_ins: Mapping[Any, Any]) -> dict[str, Any]:
    return {name: _replaced(getattr(record, name), stand_ins) for name in names}


def _replaced(value: Any, stand_ins: Mapping[Any, Any]) -> Any:
    """Return `value` with each instruction and stage in it, at any depth, replaced by its stand-in."""
    kind = type(value)
    if kind is Instruction or kind is Stage:
        return stand_ins[value]
    if kind is list or kind is tuple:
        return kind([_replaced(item, stand_ins) for item in value])
    if kind is dict:
        return {_replaced(key, stand_ins): _replaced(item, stand_ins) for key, item in value.items()}
    return value
