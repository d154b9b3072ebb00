"""Joins the instructions that a reader found into a module: resolves references, and refuses cycles."""

import graphlib
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

from emitters.hlo import limit_checks, verifier
from emitters.hlo.module import Alias, Computation, Donor, Instruction, Module
from emitters.hlo.readers.attributes import settle_comparison
from emitters.hlo.refusals import instruction_place, located, quoted
from emitters.hlo.rules.checks import as_array
from emitters.hlo.shapes import Shape, TupleShape
from hlokiln.errors import InvalidModule, MalformedModule, ModuleError

Node = TypeVar("Node", bound=Hashable)
Reference = str | int
"""How a source refers to an instruction or a computation: by name in text, by id in a proto."""


@dataclass(eq=False, slots=True)
class ComputationDraft:
    """A computation as read. Its instructions lack their operands and calls, and in text perhaps their shapes."""

    name: str
    root: Reference = ""
    instructions: dict[Reference, Instruction] = field(default_factory=dict)
    operands: dict[Instruction, Sequence[Reference]] = field(default_factory=dict)
    calls: dict[Instruction, Sequence[Reference]] = field(default_factory=dict)

    def add(
        self, key: Reference, instruction: Instruction, operands: Sequence[Reference], calls: Sequence[Reference]
    ) -> None:
        if key in self.instructions:
            raise InvalidModule(f"another instruction is also {quoted(key)}")
        self.instructions[key] = instruction
        self.operands[instruction] = operands
        if calls:
            self.calls[instruction] = calls

    def refusal(self, error: ModuleError, instruction: Instruction) -> ModuleError:
        return located(error, instruction_place(instruction.name, instruction.opcode, self.name))


@dataclass(slots=True)
class ModuleHeader:
    """What a source says about the module as a whole."""

    name: str = ""
    signature: tuple[tuple[Shape, ...], Shape] | None = None
    aliases: Sequence[Alias] = ()
    donors: Sequence[Donor] = ()


def resolve(header: ModuleHeader, drafts: Mapping[Reference, ComputationDraft], entry: Reference) -> Module:
    if entry not in drafts:
        raise MalformedModule("the module has no entry computation")
    computations: dict[Reference, Computation] = {}
    listing: dict[Computation, Sequence[Instruction]] = {}
    shapes = limit_checks.ShapeChecker()
    for key in _callees_first(drafts):
        draft = drafts[key]
        for instruction, callees in draft.calls.items():
            instruction.calls = tuple(computations[callee] for callee in callees)
        instructions = _settle(draft, _operands_first(draft), shapes)
        if draft.root not in draft.instructions:
            raise InvalidModule(f"computation {quoted(draft.name)} has no root")
        computations[key] = Computation(_parameters(draft, instructions), draft.instructions[draft.root], draft.name)
        listing[computations[key]] = instructions
    main = computations[entry]
    parameters, result = header.signature or (tuple(parameter.shape for parameter in main.parameters), main.root.shape)
    aliases, donors = tuple(sorted(header.aliases)), tuple(sorted(header.donors))
    return Module(main, parameters, result, aliases, donors, header.name, listing)


def _sorted(graph: Mapping[Node, Sequence[Node]]) -> list[Node]:
    return list(graphlib.TopologicalSorter(graph).static_order())


def _callees_first(drafts: Mapping[Reference, ComputationDraft]) -> list[Reference]:
    graph: dict[Reference, list[Reference]] = {}
    in_order = True
    for key, draft in drafts.items():
        called: list[Reference] = []
        for instruction, callees in draft.calls.items():
            for callee in callees:
                if callee not in drafts:
                    raise draft.refusal(InvalidModule(f"there is no computation {quoted(callee)}"), instruction)
                in_order &= callee in graph
            called += callees
        graph[key] = called
    try:
        return list(graph) if in_order else _sorted(graph)
    except graphlib.CycleError as cycle:
        callee, caller = cycle.args[1][:2]
        instruction = next(instruction for instruction, keys in drafts[caller].calls.items() if callee in keys)
        error = InvalidModule(f"the call to {quoted(drafts[callee].name)} is recursive")
        raise drafts[caller].refusal(error, instruction) from None


def _operands_first(draft: ComputationDraft) -> list[Instruction]:
    linked: set[Instruction] = set()
    in_order = True
    find = draft.instructions.__getitem__
    for instruction, keys in draft.operands.items():
        try:
            instruction.operands = operands = tuple(map(find, keys))
        except KeyError as missing:
            error = InvalidModule(f"its operand {quoted(missing.args[0])} does not exist")
            raise draft.refusal(error, instruction) from None
        in_order &= linked.issuperset(operands)
        linked.add(instruction)
    try:
        return list(draft.operands) if in_order else _sorted({user: user.operands for user in draft.operands})
    except graphlib.CycleError as cycle:
        raise draft.refusal(InvalidModule("it depends on itself, through a cycle"), cycle.args[1][0]) from None


def _settle(
    draft: ComputationDraft, instructions: list[Instruction], shapes: limit_checks.ShapeChecker
) -> list[Instruction]:
    """Fills in what depends on an instruction's operands."""
    settled: list[Instruction] = []
    for instruction in instructions:
        try:
            if instruction.shape is None:
                _infer_shape(instruction, shapes)
            if instruction.opcode == "compare" and instruction.operands:
                element = as_array(instruction.operands[0].shape, "each operand").element
                instruction.attributes = settle_comparison(instruction.attributes, element)
            elif instruction.opcode == "constant":
                _split_constant(instruction, settled)
        except ModuleError as error:
            raise draft.refusal(error, instruction) from None
        settled.append(instruction)
    return settled


def _infer_shape(instruction: Instruction, shapes: limit_checks.ShapeChecker) -> None:
    for operand in instruction.operands:
        shapes.check(operand.shape)
    instruction.shape = verifier.infer(instruction)
    shapes.check(instruction.shape)


def _split_constant(constant: Instruction, listing: list[Instruction]) -> None:
    """Makes a constant of tuple shape a `tuple` of constants, and lists those."""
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
    parameters = [instruction for instruction in instructions if instruction.opcode == "parameter"]
    parameters.sort(key=lambda parameter: parameter.attributes["number"])
    for expected, parameter in enumerate(parameters):
        number = parameter.attributes["number"]
        if number != expected:
            error = InvalidModule(f"parameters are numbered from 0 with no gaps, so {number} should be {expected}")
            raise draft.refusal(error, parameter)
    return tuple(parameters)
