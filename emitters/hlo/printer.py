"""Prints a module as HLO text. A verified module reads back the same, in hlokiln and in XLA."""

import re
from collections.abc import Iterator, Mapping

from emitters.hlo.attribute_text import format_plain, format_value
from emitters.hlo.literal_text import format_literal
from emitters.hlo.module import Computation, Instruction, Module
from emitters.hlo.opcodes import OPCODES, REQUIRED
from emitters.hlo.shapes import PRED, ArrayShape, Shape, TupleShape

_NOT_IN_NAMES = re.compile(r"[^\w.\-]", re.ASCII)


def print_module(module: Module, *, max_literal: int | None = None) -> str:
    """The module's text. Constants of more than `max_literal` elements become `{...}`, which cannot be read back.

    The opcodes and attributes that only the passes use are printed too.
    """
    names = _Names()
    callees: dict[Computation, str] = {}
    sections = [_header(module)]
    for computation in module.computations():
        is_entry = computation is module.entry
        callees[computation] = names.unique(computation.name, "main" if is_entry else "computation")
        operands: dict[Instruction, str] = {}
        lines = [f"{'ENTRY ' * is_entry}{callees[computation]} {{"]
        numbers = {parameter: number for number, parameter in enumerate(computation.parameters)}
        for instruction in computation.instructions():
            operands[instruction] = names.unique(instruction.name, instruction.opcode)
            if instruction in numbers:
                inside = str(numbers[instruction])
            elif instruction.opcode == "constant":
                literal = instruction.attributes["literal"]
                elided = max_literal is not None and literal.size > max_literal
                inside = "{...}" if elided else format_literal(literal, instruction.array.element)
            else:
                inside = ", ".join(operands[operand] for operand in instruction.operands)
            attributes = "".join(f", {name}={text}" for name, text in _attributes(instruction))
            calls = "".join(f", {name}={text}" for name, text in _calls(instruction, callees))
            result = f"{'ROOT ' * (instruction is computation.root)}{operands[instruction]} = {instruction.shape}"
            lines.append(f"  {result} {instruction.opcode}({inside}){attributes}{calls}")
        sections.append("\n".join([*lines, "}"]))
    return "\n\n".join(sections) + "\n"


def _sanitised(name: str) -> str:
    name = _NOT_IN_NAMES.sub("_", name)
    return name if name[0].isalpha() or name[0] == "_" else f"_{name}"


class _Names:
    def __init__(self) -> None:
        self._taken: set[str] = set()

    def unique(self, name: str, stem: str) -> str:
        """`name` if it is free; otherwise it, or `stem` for an empty one, with a number."""
        stem = _sanitised(name or stem)
        candidate = stem if name else f"{stem}.{len(self._taken)}"
        while candidate in self._taken:
            candidate = f"{candidate}.{len(self._taken)}"
        self._taken.add(candidate)
        return f"%{candidate}"


def _laid_out(shape: Shape) -> str:
    if isinstance(shape, TupleShape):
        return "(" + ", ".join(map(_laid_out, shape.elements)) + ")"
    return str(shape._replace(layout=shape.major_to_minor[::-1] or None))


def _header(module: Module) -> str:
    fields = [f"HloModule %{_sanitised(module.name)}" if module.name else "HloModule module"]
    if module.aliases:
        entries = [
            f"{format_plain(result)}: ({number}, {format_plain(path)}, may-alias)"
            for result, number, path in module.aliases
        ]
        fields.append(f"input_output_alias={{ {', '.join(entries)} }}")
    if module.donors:
        entries = [f"({number}, {format_plain(path)})" for number, path in module.donors]
        fields.append(f"buffer_donor={{ {', '.join(entries)} }}")
    parameters = _laid_out(TupleShape(module.parameter_shapes))
    return ", ".join([*fields, f"entry_computation_layout={{{parameters}->{_laid_out(module.result_shape)}}}"])


def _attributes(instruction: Instruction) -> Iterator[tuple[str, str]]:
    opcode = instruction.opcode
    defaults = OPCODES[opcode].attributes if opcode in OPCODES else {}
    for name, value in instruction.attributes.items():
        if name == "total_order":
            if value:
                yield "type", "TOTALORDER"  # Older parsers do not know `order`.
        elif (opcode, name) not in (("parameter", "number"), ("constant", "literal")):
            default = defaults.get(name, REQUIRED)
            if default is REQUIRED or value != default or opcode in ("broadcast", "triangular-solve"):
                yield name, format_value(name, value)
    # What the readers drop, but XLA needs.
    if opcode == "fusion" and "kind" not in instruction.attributes:
        yield "kind", "kLoop"
    elif opcode == "sort":
        yield "is_stable", "true"
    elif opcode == "map" and isinstance(instruction.operands[0].shape, ArrayShape):
        yield "dimensions", format_plain(tuple(range(instruction.operands[0].array.rank)))
    elif opcode in OPCODES and "replica_groups" in OPCODES[opcode].checked:
        yield "replica_groups", "{}"


def _calls(instruction: Instruction, names: Mapping[Computation, str]) -> list[tuple[str, str]]:
    callees = [names[callee] for callee in instruction.calls]
    roles = OPCODES[instruction.opcode].calls if instruction.opcode in OPCODES else ()
    listed = "{" + ", ".join(callees) + "}"
    if instruction.opcode == "conditional":
        if instruction.operands[0].shape != ArrayShape(PRED):
            return [("branch_computations", listed)]
    elif callees and len(roles) != len(callees):
        return [("calls", listed)]
    return list(zip(roles, callees))
