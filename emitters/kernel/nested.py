"""Nested computations: calls to reducers, comparators, a scatter's combiner and the body of a `map`.

A nested computation takes and returns scalars. Nearly all are a few arithmetic operations, and those are inlined, so
that they run in every lane at once. Any other, such as one with a loop or an array inside, is emitted as a plain
function (see `steps.py`) and called for one lane at a time.
"""

from collections.abc import Callable, Mapping, Sequence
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
"""Emits a computation as `f(parameters, results, scratch)`. Returns that function and its bytes of scratch."""

SLOT_BYTES = 8
"""The distance between the scalars that a nested function's `parameters` and `results` point to."""
_MOST_INLINED = 256
"""The most instructions in a nested computation of one or two parameters that is inlined."""
_MOST_INLINED_PER_PARAMETER = 128
"""A computation with more parameters may be longer, because a call would pass each of them one lane at a time."""
_ALSO_INLINED = frozenset({"constant", "get-tuple-element"})
"""The opcodes that may be inlined besides arithmetic. The only tuple to take an element of is an `opt-barrier`."""


def is_inlined(computation: Computation) -> bool:
    """Return whether a computation is a short run of scalar arithmetic, which can be emitted for all lanes at once."""
    body = computation.instructions()[len(computation.parameters) : -1]
    return len(body) <= max(_MOST_INLINED, _MOST_INLINED_PER_PARAMETER * len(computation.parameters)) and all(
        instruction.opcode == "opt-barrier"
        or ((instruction.opcode in COSTS or instruction.opcode in _ALSO_INLINED) and not instruction.array.dims)
        for instruction in body
    )


class NestedEmitter:
    """Emits the calls to nested computations in one kernel."""

    def __init__(self, builder: Builder, scratch: Scratch, as_function: AsFunction) -> None:
        self._builder, self._scratch, self._as_function = builder, scratch, as_function

    def call(
        self,
        computation: Computation,
        arguments: Sequence[Value],
        mask: Value | None = None,
        known: Mapping[Instruction, Value] | None = None,
    ) -> list[Value]:
        """Return the results of `computation` in each lane. The caller may have `known` values for its instructions.

        A computation that is not inlined never runs for a lane that `mask` turns off, because it might loop forever on
        that lane's arbitrary arguments.
        """
        if is_inlined(computation):
            values = {**dict(zip(computation.parameters, arguments)), **(known or {})}
            return evaluate(self._builder, computation.root.operands, values)
        return self._call_by_lane(computation, arguments, mask)

    def _call_by_lane(self, computation: Computation, arguments: Sequence[Value], mask: Value | None) -> list[Value]:
        """Call the computation's function for each lane that is on, passing the scalars through the stack."""
        b = self._builder
        function, scratch_size = self._as_function(computation)
        elements = [result.array.element for result in computation.root.operands]
        active = b.constant(BOOL, 1) if mask is None else mask
        count = max(value.lanes for value in (*arguments, active))
        inputs, outputs = b.stack(SLOT_BYTES * len(arguments)), b.stack(SLOT_BYTES * len(elements))
        results = [b.variable(b.constant(formats.register_type(element), 0, count)) for element in elements]
        with b.loop(0, count) as lane, b.when(b.extract(active, lane)):
            for slot, (parameter, argument) in enumerate(zip(computation.parameters, arguments)):
                stored = formats.to_memory(b.extract(argument, lane), parameter.array.element)
                b.store(b.offset(inputs, SLOT_BYTES * slot), stored)
            b.call(function, inputs, outputs, self._scratch.take(scratch_size))
            for slot, (element, result) in enumerate(zip(elements, results)):
                loaded = b.load(b.offset(outputs, SLOT_BYTES * slot), formats.memory_type(element))
                result.set(b.insert(result.get(), lane, formats.from_memory(loaded, element)))
        return [result.get() for result in results]


def evaluate(b: Builder, wanted: Sequence[Instruction], known: dict[Instruction, Value]) -> list[Value]:
    """Emit the elementwise instructions `wanted` from the values in `known`, and add every new value to `known`."""
    for instruction in post_order(wanted, lambda instruction: () if instruction in known else instruction.operands):
        if instruction.opcode == "constant":
            known[instruction] = formats.constant(b, instruction.attributes["literal"], instruction.array.element)
        elif instruction.opcode == "get-tuple-element":
            known[instruction] = b.opaque(known[instruction.operands[0].operands[instruction.attributes["index"]]])
        elif instruction not in known and instruction.opcode != "opt-barrier":
            known[instruction] = emit_elementwise(instruction, [known[operand] for operand in instruction.operands])
    return [known[instruction] for instruction in wanted]
