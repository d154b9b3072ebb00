"""Nested computations: reducers, comparators, combiners and the bodies of `map`."""

from collections.abc import Callable, Sequence
from typing import TypeAlias

from emitters.hlo.module import Computation, Instruction, post_order
from emitters.kernel.elements import formats
from emitters.kernel.elements.elementwise import emit_elementwise
from emitters.kernel.ir.builder import Builder, Value
from emitters.kernel.ir.operations import Function
from emitters.kernel.ir.types import BOOL
from emitters.kernel.memory import Scratch
from emitters.planning.costs import COSTS

AsFunction: TypeAlias = Callable[[Computation], tuple[Function, int]]
"""A target's way to emit any computation as `f(parameters, results, scratch)`, with the scratch bytes that it needs.
The first two point to scalars that lie SLOT bytes apart."""

SLOT = 8
_MOST_INLINED = 256
_PLUMBING = frozenset({"constant", "get-tuple-element"})  # The only tuple that can be inlined is a barrier's.


def is_inlined(computation: Computation) -> bool:
    """Whether a computation is a short run of scalar arithmetic, which can be emitted in place for all lanes."""
    body = computation.instructions()[len(computation.parameters) : -1]
    return len(body) <= _MOST_INLINED and all(
        instruction.opcode == "opt-barrier"
        or ((instruction.opcode in COSTS or instruction.opcode in _PLUMBING) and not instruction.array.dims)
        for instruction in body
    )


class NestedEmitter:
    def __init__(self, builder: Builder, scratch: Scratch, as_function: AsFunction) -> None:
        self._builder, self._scratch, self._as_function = builder, scratch, as_function

    def call(self, computation: Computation, arguments: Sequence[Value], mask: Value | None = None) -> list[Value]:
        """The results of `computation` in each lane. It may loop, so it never sees a lane that `mask` turns off."""
        if is_inlined(computation):
            return evaluate(self._builder, computation.root.operands, dict(zip(computation.parameters, arguments)))
        return self._call_by_lane(computation, arguments, mask)

    def _call_by_lane(self, computation: Computation, arguments: Sequence[Value], mask: Value | None) -> list[Value]:
        b = self._builder
        function, scratch_size = self._as_function(computation)
        elements = [result.array.element for result in computation.root.operands]
        active = b.constant(BOOL, 1) if mask is None else mask
        count = max(value.lanes for value in (*arguments, active))
        inputs, outputs = b.stack(SLOT * len(arguments)), b.stack(SLOT * len(elements))
        results = [b.variable(b.constant(formats.register_type(element), 0, count)) for element in elements]
        with b.loop(0, count) as lane, b.when(b.extract(active, lane)):
            for slot, (parameter, argument) in enumerate(zip(computation.parameters, arguments)):
                stored = formats.to_memory(b.extract(argument, lane), parameter.array.element)
                b.store(b.offset(inputs, SLOT * slot), stored)
            b.call(function, inputs, outputs, self._scratch.take(scratch_size))
            for slot, (element, result) in enumerate(zip(elements, results)):
                loaded = b.load(b.offset(outputs, SLOT * slot), formats.memory_type(element))
                result.set(b.insert(result.get(), lane, formats.from_memory(loaded, element)))
        return [result.get() for result in results]


def evaluate(b: Builder, wanted: Sequence[Instruction], known: dict[Instruction, Value]) -> list[Value]:
    """Scalar arithmetic on the `known` values."""
    for instruction in post_order(wanted, lambda instruction: () if instruction in known else instruction.operands):
        if instruction.opcode == "constant":
            known[instruction] = formats.constant(b, instruction.attributes["literal"], instruction.array.element)
        elif instruction.opcode == "get-tuple-element":
            known[instruction] = b.opaque(known[instruction.operands[0].operands[instruction.attributes["index"]]])
        elif instruction not in known and instruction.opcode != "opt-barrier":
            known[instruction] = emit_elementwise(instruction, [known[operand] for operand in instruction.operands])
    return [known[instruction] for instruction in wanted]
