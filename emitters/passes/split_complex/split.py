"""The pass that splits each complex instruction into instructions on its real and imaginary parts.

An operation that only moves elements, or is linear, is applied to each part. A dot or a convolution becomes up to four
real ones. Loops, branches, reductions, sorts and scatters take both parts as separate operands, and their computations
are split to match. The other elementwise operations come from `functions.py`. An `fft` is first rebuilt from
other operations, in the way that suits the target.

The pass takes and returns flat HLO, in which the only tuples are roots and multi-result instructions.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from emitters.hlo.builder import HloArray, full, operation, parameter, stack, tuple_element, tuple_of
from emitters.hlo.module import Computation, Instruction, post_order
from emitters.hlo.shapes import PRED, ArrayShape, Shape, TupleShape, component_type, leaves
from emitters.passes.expand import Expansion
from emitters.passes.split_complex import arithmetic, functions
from emitters.passes.split_complex.arithmetic import Complex

Parts = tuple[Instruction, ...]
"""What an instruction becomes: its real and imaginary parts if it is a complex array, and otherwise one instruction."""


class _Callee(NamedTuple):
    """A computation, and whether a sort calls it. A comparator's parameters are split in a different order."""

    computation: Computation
    is_comparator: bool = False


def split_complex(entry: Computation, expand_fft: Expansion) -> Computation:
    """Return `entry` without complex types.

    A complex parameter or result becomes a real one with a last dimension of size 2, which has the same bytes.
    """
    bodies: dict[_Callee, list[Instruction]] = {}

    def callees(caller: _Callee) -> list[_Callee]:
        bodies[caller] = caller.computation.instructions()
        return [callee for instruction in bodies[caller] if instruction.calls for callee in _callees_of(instruction)]

    order = post_order([_Callee(entry)], callees)
    if not any(_is_complex(instruction.shape) for body in bodies.values() for instruction in body):
        return entry
    rewritten: dict[_Callee, Computation] = {}
    for callee in order[:-1]:
        parameters, values = _split_parameters(callee)
        _rewrite(bodies[callee], values, rewritten, expand_fft)
        rewritten[callee] = Computation(parameters, values[callee.computation.root][0], callee.computation.name)

    parameters, values = _interleaved_parameters(entry)
    _rewrite(bodies[order[-1]], values, rewritten, expand_fft)
    joined = [_interleaved(values[result]) for result in entry.root.operands]
    return Computation(parameters, tuple_of(joined), entry.name)


def _interleaved(parts: Parts) -> Instruction:
    return parts[0] if len(parts) == 1 else stack([*map(HloArray, parts)], parts[0].array.rank).instruction


def _callees_of(instruction: Instruction) -> list[_Callee]:
    return [_Callee(callee, instruction.opcode == "sort") for callee in instruction.calls]


def _is_complex(shape: Shape) -> bool:
    return isinstance(shape, ArrayShape) and shape.element.is_complex


def _part_shapes(shape: Shape) -> list[Shape]:
    """Return the shapes of a value's parts. A tuple stays one value, with two elements for each complex one."""
    if isinstance(shape, TupleShape):
        return [TupleShape(tuple(part for leaf in leaves(shape) for part in _part_shapes(leaf)))]
    return [ArrayShape(component_type(shape.element), shape.dims)] * 2 if shape.element.is_complex else [shape]


def _split_parameters(callee: _Callee) -> tuple[Parts, dict[Instruction, Parts]]:
    """Return a called computation's new parameters, and the parts of each old one.

    A complex parameter becomes its real part followed by its imaginary part. A comparator takes two elements of each
    operand side by side, so there the order is both real parts and then both imaginary parts.
    """
    old = callee.computation.parameters
    group = 2 if callee.is_comparator else 1
    new: list[Instruction] = []
    values: dict[Instruction, Parts] = dict.fromkeys(old, ())
    for first in range(0, len(old), group):
        for shape in _part_shapes(old[first].shape):
            for original in old[first : first + group]:
                new.append(parameter(len(new), shape))
                values[original] += (new[-1],)
    return tuple(new), values


def _interleaved_parameters(entry: Computation) -> tuple[Parts, dict[Instruction, Parts]]:
    """Return the entry's new parameters, and the parts of each old one as slices of a last dimension of size 2."""
    new = list(entry.parameters)
    values: dict[Instruction, Parts] = {}
    for number, old in enumerate(entry.parameters):
        values[old] = (old,)
        if _is_complex(old.shape):
            new[number] = parameter(number, ArrayShape(component_type(old.array.element), (*old.array.dims, 2)))
            values[old] = tuple(HloArray(new[number])[..., part].instruction for part in (0, 1))
    return tuple(new), values


def _rewrite(
    body: list[Instruction],
    values: dict[Instruction, Parts],
    callees: Mapping[_Callee, Computation],
    expand_fft: Expansion,
) -> None:
    """Add the parts of each instruction of `body` to `values`, which starts with those of the parameters."""
    # For each tuple, the positions that the parts of each element take in the new tuple.
    positions: dict[Instruction, list[range]] = {}
    for old in body:
        if old in values:
            continue
        operands = [values[operand] for operand in old.operands]
        involves_complex = _is_complex(old.shape) or any(len(parts) == 2 for parts in operands)
        if old.opcode == "get-tuple-element":
            chosen = positions[old.operands[0]][old.attributes["index"]]
            values[old] = tuple(tuple_element(operands[0][0], position) for position in chosen)
        elif old.opcode == "fft":
            expansion = expand_fft(old)
            added = post_order([expansion], lambda node: () if node in values else node.operands)
            _rewrite(added, values, callees, expand_fft)
            values[old] = values[expansion]
        elif isinstance(old.shape, TupleShape) or not involves_complex:
            # A real instruction is copied. Control flow, reductions, sorts and scatters just carry more arrays.
            flat = tuple(part for parts in operands for part in parts)
            calls = tuple(callees[callee] for callee in _callees_of(old))
            values[old] = (Instruction(old.opcode, _part_shapes(old.shape)[0], flat, old.attributes, calls, old.name),)
            if isinstance(old.shape, TupleShape):
                positions[old] = _positions(old.shape)
        else:
            rule = _RULES.get(old.opcode, _elementwise)
            arrays = [[HloArray(part) for part in parts] for parts in operands]
            values[old] = tuple(part.instruction for part in rule(old, arrays))


def _positions(shape: TupleShape) -> list[range]:
    ranges = [range(0)]
    for element in shape.elements:
        ranges.append(range(ranges[-1].stop, ranges[-1].stop + len(_part_shapes(element))))
    return ranges[1:]


def _on_reals(old: Instruction, *operands: HloArray) -> HloArray:
    """Return the operation of `old` applied to real `operands`."""
    return operation(old.opcode, component_type(old.array.element), old.array.dims, *operands, **old.attributes)


def _zeros(old: Instruction) -> HloArray:
    return full(component_type(old.array.element), old.array.dims, 0)


def _each_part(old: Instruction, operands: list[list[HloArray]]) -> list[HloArray]:
    """Apply the operation to the real parts and to the imaginary parts. Both share any indices and predicates."""
    return [_on_reals(old, *(parts[side] for parts in operands)) for side in (0, -1)]


def _constant(old: Instruction, _: list[list[HloArray]]) -> list[HloArray]:
    literal, element = old.attributes["literal"], component_type(old.array.element)
    parts = (np.array(part, order="C") for part in (literal.real, literal.imag))
    return [operation("constant", element, old.array.dims, literal=part) for part in parts]


def _convert(old: Instruction, operands: list[list[HloArray]]) -> list[HloArray]:
    """Convert each part. A real target drops the imaginary part, except that `pred` tests both."""
    target = old.array.element
    if target is PRED:
        real, imag = operands[0]
        return [real.ne(0) | imag.ne(0)]
    parts = [part.convert(component_type(target)) for part in operands[0]]
    return [*parts, _zeros(old)][: 2 if target.is_complex else 1]


def _bilinear(old: Instruction, operands: list[list[HloArray]]) -> list[HloArray]:
    """Multiply out a dot or a convolution into real ones. Either operand may be real."""
    lhs, rhs = operands
    terms = {(i, j): _on_reals(old, a, b) for i, a in enumerate(lhs) for j, b in enumerate(rhs)}
    real = terms[0, 0] - terms[1, 1] if (1, 1) in terms else terms[0, 0]
    cross = [term for (i, j), term in terms.items() if i != j] or [_zeros(old)]
    return [real, sum(cross[1:], cross[0])][: 2 if old.array.element.is_complex else 1]


def _compare(old: Instruction, operands: list[list[HloArray]]) -> list[HloArray]:
    lhs, rhs = operands
    return [arithmetic.compare_lexically(Complex(*lhs), Complex(*rhs), old.attributes["direction"])]


def _elementwise(old: Instruction, operands: list[list[HloArray]]) -> Sequence[HloArray]:
    result = functions.evaluate(old.opcode, [Complex(*parts) for parts in operands])
    return [result.real, result.imag]


_MOVES = ("broadcast", "concatenate", "dynamic-slice", "dynamic-update-slice", "gather", "pad", "reshape", "reverse")

_RULES: Mapping[str, Callable[[Instruction, list[list[HloArray]]], Sequence[HloArray]]] = {
    **dict.fromkeys((*_MOVES, "select", "slice", "transpose", "add", "negate", "subtract"), _each_part),
    "abs": lambda _, operands: [arithmetic.magnitude(Complex(*operands[0]))],
    "compare": _compare,
    "complex": lambda _, operands: [operands[0][0], operands[1][0]],
    "constant": _constant,
    "convert": _convert,
    "convolution": _bilinear,
    "dot": _bilinear,
    "imag": lambda _, operands: operands[0][1:],
    "iota": lambda old, _: [_on_reals(old), _zeros(old)],
    "real": lambda _, operands: operands[0][:1],
}
"""The rule for each opcode that is not in `functions.FUNCTIONS`. It maps the operands' parts to the result's."""
