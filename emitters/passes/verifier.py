"""Checks the HLO between passes, which has three forms, each stricter than the one before.

*Flat* HLO is what `inline` makes. *Real* HLO is flat and has no complex numbers. *Simple* HLO is real, and its
products and reductions have the forms that planning expects. Every instruction must also obey the shape rule of its
row in the opcode table.
"""

from collections.abc import Callable

from emitters.hlo import opcodes
from emitters.hlo.module import Computation, Instruction, callees, post_order
from emitters.hlo.printer import Names
from emitters.hlo.rules import checks, internal, structure
from emitters.hlo.shapes import PRED, S32, TOKEN, ArrayShape, Shape, TupleShape, leaves
from emitters.hlo.verifier import apply_rule
from emitters.invariants import BrokenInvariant, ensure
from emitters.passes.expand import EXPANSIONS
from emitters.passes.inline import MULTI_RESULT, REMOVED
from hlokiln.errors import ModuleError

_NOT_FLAT = (REMOVED | EXPANSIONS.keys()) - {"bitcast-convert"}  # A bitcast-convert is expanded only between widths.
_OTHER_TUPLES = frozenset({"attention", "attention-gradient", "external-call", "prefix-scan", "tuple"})


def verify_flat(entry: Computation) -> None:
    _verify(entry)


def verify_real(entry: Computation) -> None:
    _verify(entry, _check_real)


def verify_simple(entry: Computation) -> None:
    _verify(entry, _check_real, _check_simple)


def _verify(entry: Computation, *further_checks: Callable[[Instruction], None]) -> None:
    for computation in post_order([entry], callees):
        for instruction in computation.instructions():
            try:
                _check_flat(instruction, computation)
                _check_shape(instruction)
                for check in further_checks:
                    check(instruction)
            except (BrokenInvariant, ModuleError) as error:
                names = Names(entry)
                raise BrokenInvariant(f"{names[instruction]} in {names[computation]} is wrong: {error}") from None


def _check_flat(instruction: Instruction, computation: Computation) -> None:
    opcode, shape = instruction.opcode, instruction.shape
    ensure(opcode in opcodes.ALL_OPCODES, "the opcode table has no row for {}", opcode)
    ensure(opcode not in _NOT_FLAT, "flat HLO has no {}", opcode)
    ensure((opcode == "tuple") == (instruction is computation.root), "the root, and only the root, must be a tuple")
    if opcode == "parameter":
        number = instruction.attributes["number"]
        ensure(computation.parameters[number : number + 1] == (instruction,), "it is not this computation's parameter")

    has_tuple_shape = opcode in MULTI_RESULT or opcode in _OTHER_TUPLES
    ensure(
        isinstance(shape, TupleShape) == has_tuple_shape, "its shape must {}be a tuple", "not " * (not has_tuple_shape)
    )
    for array in shape.elements if isinstance(shape, TupleShape) else [shape]:
        is_plain = isinstance(array, ArrayShape) and array.layout is None and array.element is not TOKEN
        ensure(is_plain, "flat HLO has no nested tuples, layouts or tokens, but its shape is {}", shape)
    reads_tuple = any(isinstance(operand.shape, TupleShape) for operand in instruction.operands)
    ensure(reads_tuple == (opcode == "get-tuple-element"), "only get-tuple-element may read a tuple")

    row = opcodes.ALL_OPCODES[opcode]
    missing = row.attributes.keys() - instruction.attributes.keys()
    unknown = instruction.attributes.keys() - {*row.attributes, *row.internal_attributes}
    ensure(not missing, "it lacks the attributes {}", sorted(missing))
    ensure(not unknown, "the opcode table does not list its attributes {}", sorted(unknown))


def _check_real(instruction: Instruction) -> None:
    ensure(not any(array.element.is_complex for array in leaves(instruction.shape)), "it is still complex")


def _check_simple(instruction: Instruction) -> None:
    opcode = instruction.opcode
    ensure(opcode not in ("dot", "convolution"), "simple HLO has no {}", opcode)
    if opcode == "reduce":
        ensure({"inline", "repeatable"} <= instruction.attributes.keys(), "the reduction has not been classified")


def _check_shape(instruction: Instruction) -> None:
    """Apply the instruction's shape rule, allowing for the ways in which flat HLO packs results and loop state."""
    opcode = instruction.opcode
    if opcode in _FLAT_RULES:
        expected = _FLAT_RULES[opcode](instruction)
    elif opcode == "sort" and "parts" in instruction.attributes:  # Its last result is a workspace, of any size.
        *_, workspace = leaves(instruction.shape)
        expected = TupleShape((*leaves(apply_rule(_with_ordinary_callees(instruction))), workspace))
    else:
        ordinary = _with_ordinary_callees(instruction)
        is_unseeded = opcode == "reduce" and len(instruction.operands) == len(instruction.calls[0].root.operands)
        expected = internal.unseeded_reduce(ordinary) if is_unseeded else apply_rule(ordinary)
    ensure(list(leaves(instruction.shape)) == list(leaves(expected)), "its shape must be {}", expected)


def _with_ordinary_callees(instruction: Instruction) -> Instruction:
    """Return the instruction as HLO writes it, where a computation with one result does not wrap it in a tuple."""
    calls = tuple(
        Computation(callee.parameters, callee.root.operands[0]) if len(callee.root.operands) == 1 else callee
        for callee in instruction.calls
    )
    return Instruction(instruction.opcode, instruction.shape, instruction.operands, instruction.attributes, calls)


def _check_callee(callee: Computation, parameters: list[ArrayShape], results: Shape) -> None:
    takes, given = TupleShape(tuple(parameter.shape for parameter in callee.parameters)), TupleShape(tuple(parameters))
    ensure(takes == given, "its computation takes {}, and is given {}", takes, given)
    ensure(callee.root.shape == results, "its computation returns {}, not {}", callee.root.shape, results)


def _while(instruction: Instruction) -> Shape:
    (condition, body), state = instruction.calls, checks.arrays(instruction)
    returns_effects = len(condition.root.operands) == 2
    _check_callee(condition, state, TupleShape((ArrayShape(PRED),) * (1 + returns_effects)))
    _check_callee(body, state, TupleShape(tuple(state)))
    return body.root.shape


def _conditional(instruction: Instruction) -> Shape:
    selector, *arguments = checks.arrays(instruction)
    is_predicate = selector == ArrayShape(PRED) and len(instruction.calls) == 2
    ensure(is_predicate or selector == ArrayShape(S32), "a {} cannot choose among its branches", selector)
    for branch in instruction.calls:
        _check_callee(branch, arguments, instruction.shape)
    return instruction.shape


def _map(instruction: Instruction) -> Shape:
    """A flat `map` may have several results, such as the two parts of a complex number."""
    operands, results = checks.arrays(instruction), list(leaves(instruction.shape))
    _check_callee(instruction.calls[0], checks.scalars(operands), TupleShape(tuple(checks.scalars(results))))
    dims = checks.same_dims(operands, "the operands")
    return TupleShape(tuple(ArrayShape(result.element, dims) for result in results))


_FLAT_RULES: dict[str, opcodes.ShapeRule] = {
    "conditional": _conditional,
    "map": _map,
    "opt-barrier": structure.tuple_,
    "while": _while,
}
