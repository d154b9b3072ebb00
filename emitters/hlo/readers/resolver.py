"""Joins the computations that a reader found into a module.

A source may refer to an instruction or a computation before defining it. The resolver replaces each name or id by the
object that it refers to, sorts definitions before their uses, and refuses cycles and recursion. It then fills in what
depends on an instruction's operands, such as a shape that the text left out.
"""

import graphlib
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

from emitters.hlo import limit_checks, verifier
from emitters.hlo.builder import tuple_element, tuple_of
from emitters.hlo.external_calls import has_side_effect
from emitters.hlo.module import Alias, Computation, Donor, Instruction, Module
from emitters.hlo.readers.attributes import resolve_comparison
from emitters.hlo.refusals import in_instruction, quoted
from emitters.hlo.rules.checks import as_array
from emitters.hlo.shapes import TOKEN, ArrayShape, Shape, TupleShape
from hlokiln.errors import InvalidModule, MalformedModule, ModuleError

Node = TypeVar("Node", bound=Hashable)
Reference = str | int
"""How a source refers to an instruction or a computation: by name in text, by id in a proto."""


@dataclass(eq=False, slots=True)
class ComputationDraft:
    """A computation as it was read. Its instructions lack their operands and calls, and perhaps their shapes.

    `operands` and `calls` hold the references from which `resolve` fills those in.
    """

    name: str
    root: Reference = ""
    instructions: dict[Reference, Instruction] = field(default_factory=dict)
    operands: dict[Instruction, Sequence[Reference]] = field(default_factory=dict)
    calls: dict[Instruction, Sequence[Reference]] = field(default_factory=dict)

    def add(
        self, key: Reference, instruction: Instruction, operands: Sequence[Reference], calls: Sequence[Reference]
    ) -> None:
        if key in self.instructions:
            raise InvalidModule(f"another instruction of this computation has the same name or id, {quoted(key)}")
        self.instructions[key] = instruction
        self.operands[instruction] = operands
        if calls:
            self.calls[instruction] = calls

    def refusal(self, error: ModuleError, instruction: Instruction, word: Reference = "") -> ModuleError:
        """Return `error` prefixed with the names of `instruction` and of this computation. It blames `word`."""
        return in_instruction(error, instruction.name, instruction.opcode, self.name, str(word))


@dataclass(slots=True)
class ModuleHeader:
    """What a source says about the module as a whole."""

    name: str = ""
    signature: tuple[tuple[Shape, ...], Shape] | None = None
    """The entry's parameter shapes and result shape, with their layouts, if the source declares them."""
    aliases: Sequence[Alias] = ()
    donors: Sequence[Donor] = ()


def resolve(header: ModuleHeader, drafts: Mapping[Reference, ComputationDraft], entry: Reference) -> Module:
    """Return the module that `drafts` describe. Their instructions are completed in place."""
    if entry not in drafts:
        raise MalformedModule("the module has no entry computation")
    computations: dict[Reference, Computation] = {}
    listing: dict[Computation, Sequence[Instruction]] = {}
    effectful: set[Computation] = set()
    shapes = limit_checks.ShapeChecker()
    for key in _callees_first(drafts):
        draft = drafts[key]
        for instruction, callees in draft.calls.items():
            instruction.calls = tuple(computations[callee] for callee in callees)
        instructions = _complete_instructions(draft, _operands_first(draft), shapes)
        if draft.root not in draft.instructions:
            raise InvalidModule(f"computation {quoted(draft.name)} has no root")
        effects = [each for each in instructions if has_side_effect(each) or not effectful.isdisjoint(each.calls)]
        root = _root_after(effects, draft.instructions[draft.root], instructions)
        computations[key] = Computation(_parameters(draft, instructions), root, draft.name)
        if effects:
            effectful.add(computations[key])
        listing[computations[key]] = instructions
    main = computations[entry]
    own_signature = tuple(parameter.shape for parameter in main.parameters), main.root.shape
    parameters, result = header.signature or own_signature
    aliases, donors = tuple(sorted(header.aliases)), tuple(sorted(header.donors))
    return Module(main, parameters, result, aliases, donors, header.name, listing)


def _root_after(effects: list[Instruction], root: Instruction, listing: list[Instruction]) -> Instruction:
    """Return a root with the value of `root` that also reaches the `effects`, and add what is new to `listing`.

    A computation is only what its root reaches, yet an effect such as a print must happen even if nothing uses it. A
    walk from the new root meets the effects first, in the order of the source, and that is the order in which they run.
    """
    source = root.operands[0] if root.opcode == "get-tuple-element" and root.operands else root
    first = source.operands[0] if source.opcode == "tuple" and source.operands else source
    if not effects or (source is not root and first.opcode == "after-all" and set(effects) <= set(first.operands)):
        return root  # The second case is a module that has been printed and is now read again.
    token = Instruction("after-all", ArrayShape(TOKEN), tuple(effects))
    pair = tuple_of([token, root])
    listing += [token, pair, tuple_element(pair, 1)]
    return listing[-1]


def _topological_order(graph: Mapping[Node, Sequence[Node]]) -> list[Node]:
    return list(graphlib.TopologicalSorter(graph).static_order())


def _callees_first(drafts: Mapping[Reference, ComputationDraft]) -> list[Reference]:
    """Return the computations with each before its callers. A source that is already in order keeps its order."""
    graph: dict[Reference, list[Reference]] = {}
    in_order = True
    for key, draft in drafts.items():
        called: list[Reference] = []
        for instruction, callees in draft.calls.items():
            for callee in callees:
                if callee not in drafts:
                    raise draft.refusal(InvalidModule(f"there is no computation {quoted(callee)}"), instruction, callee)
                in_order &= callee in graph
            called += callees
        graph[key] = called
    try:
        return list(graph) if in_order else _topological_order(graph)
    except graphlib.CycleError as cycle:
        callee, caller = cycle.args[1][:2]
        instruction = next(instruction for instruction, keys in drafts[caller].calls.items() if callee in keys)
        error = InvalidModule(f"the call to {quoted(drafts[callee].name)} is recursive")
        raise drafts[caller].refusal(error, instruction, callee) from None


def _operands_first(draft: ComputationDraft) -> list[Instruction]:
    """Set each instruction's operands, and return the instructions with each before its users."""
    linked: set[Instruction] = set()
    in_order = True
    find = draft.instructions.__getitem__
    for instruction, keys in draft.operands.items():
        try:
            instruction.operands = operands = tuple(map(find, keys))
        except KeyError as missing:
            error = InvalidModule(f"its operand {quoted(missing.args[0])} does not exist")
            raise draft.refusal(error, instruction, missing.args[0]) from None
        in_order &= linked.issuperset(operands)
        linked.add(instruction)
    try:
        return (
            list(draft.operands) if in_order else _topological_order({user: user.operands for user in draft.operands})
        )
    except graphlib.CycleError as cycle:
        raise draft.refusal(
            InvalidModule("it depends on its own result, so the graph has a cycle"), cycle.args[1][0]
        ) from None


def _complete_instructions(
    draft: ComputationDraft, instructions: list[Instruction], shapes: limit_checks.ShapeChecker
) -> list[Instruction]:
    """Infer omitted shapes, resolve comparisons and split tuple constants. Return all the instructions in order."""
    completed: list[Instruction] = []
    for instruction in instructions:
        try:
            if instruction.shape is None:
                _infer_shape(instruction, shapes)
            if instruction.opcode == "compare" and instruction.operands:
                element = as_array(instruction.operands[0].shape, "each operand").element
                instruction.attributes = resolve_comparison(instruction.attributes, element)
            elif instruction.opcode == "constant":
                _split_constant(instruction, completed)
        except ModuleError as error:
            raise draft.refusal(error, instruction) from None
        completed.append(instruction)
    return completed


def _infer_shape(instruction: Instruction, shapes: limit_checks.ShapeChecker) -> None:
    """Set an omitted shape. Repeated `tuple`s can double a shape's size each time, so the limits are checked."""
    for operand in instruction.operands:
        shapes.check(operand.shape)
    instruction.shape = verifier.infer(instruction)
    shapes.check(instruction.shape)


def _split_constant(constant: Instruction, listing: list[Instruction]) -> None:
    """Turn a constant of tuple shape into a `tuple` of constants, and append the new constants to `listing`."""
    if isinstance(constant.shape, TupleShape):
        literals: Sequence[Any] = constant.attributes["literal"]
        constant.opcode, constant.attributes = "tuple", {}
        constant.operands = tuple(
            Instruction("constant", shape, (), {"literal": literal}, (), constant.name)
            for shape, literal in zip(constant.shape.elements, literals)
        )
        for element in constant.operands:
            _split_constant(element, listing)
            listing.append(element)


def _parameters(draft: ComputationDraft, instructions: Sequence[Instruction]) -> tuple[Instruction, ...]:
    """Return the parameters by number, refusing a gap or a repeat."""
    parameters = [instruction for instruction in instructions if instruction.opcode == "parameter"]
    parameters.sort(key=lambda parameter: parameter.attributes["number"])
    for expected, parameter in enumerate(parameters):
        number = parameter.attributes["number"]
        if number != expected:
            error = InvalidModule(f"parameters must be numbered 0, 1, 2 and so on, so {number} should be {expected}")
            raise draft.refusal(error, parameter)
    return tuple(parameters)
