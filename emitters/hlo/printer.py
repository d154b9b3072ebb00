"""Prints a module as HLO text. A verified module reads back the same, in hlokiln and in XLA."""

import re
from collections.abc import Iterator

from emitters.hlo.attribute_text import format_plain, format_value
from emitters.hlo.external_calls import is_external, operand_shapes
from emitters.hlo.literal_text import format_literal
from emitters.hlo.module import Computation, Instruction, Module, callees, post_order
from emitters.hlo.opcodes import ALL_OPCODES, REQUIRED
from emitters.hlo.shapes import PRED, ArrayShape, Shape, TupleShape

_NOT_IN_NAMES = re.compile(r"[^\w.\-]", re.ASCII)


class Names:
    """A distinct name in HLO's syntax for every computation and instruction that an entry computation reaches."""

    def __init__(self, entry: Computation) -> None:
        self._names: dict[Computation | Instruction, str] = {}
        self._taken: set[str] = set()
        self.bodies = {computation: computation.instructions() for computation in post_order([entry], callees)}
        """The instructions of each computation. Callees come before their callers."""
        for computation, instructions in self.bodies.items():
            self._add(computation, "main" if computation is entry else "computation")
            for instruction in instructions:
                self._add(instruction, instruction.opcode)

    def __getitem__(self, item: Computation | Instruction) -> str:
        return self._names[item]

    def describe(self, instruction: Instruction) -> str:
        """Return an instruction's name for a message. An element of a tuple goes by the instruction that makes it."""
        if instruction.opcode == "get-tuple-element":
            return f"{self[instruction.operands[0]]}#{instruction.attributes['index']}"
        return self[instruction]

    def _add(self, item: Computation | Instruction, stem: str) -> None:
        """Keep the item's own name if it is free. Otherwise add a number to it, or to `stem` if it has no name."""
        if item in self._names:  # Two computations may share instructions after a pass.
            return
        stem = _sanitised(item.name or stem)
        candidate = stem if item.name else f"{stem}.{len(self._taken)}"
        while candidate in self._taken:
            candidate = f"{candidate}.{len(self._taken)}"
        self._taken.add(candidate)
        self._names[item] = f"%{candidate}"


def print_module(module: Module, *, max_literal: int | None = None) -> str:
    """Return the module's text. A constant of over `max_literal` elements is left out, and cannot be read back."""
    return f"{_header(module)}\n\n{print_entry(module.entry, max_literal=max_literal)}"


def print_entry(entry: Computation, *, max_literal: int | None = None) -> str:
    """Return the text of `entry` and of all that it calls. Internal opcodes and attributes are printed too."""
    names, sections = Names(entry), []
    for computation, instructions in names.bodies.items():
        lines = [f"{'ENTRY ' * (computation is entry)}{names[computation]} {{"]
        numbers = {parameter: number for number, parameter in enumerate(computation.parameters)}
        for instruction in instructions:
            inside = numbers[instruction] if instruction in numbers else _inside(instruction, names, max_literal)
            details = [*_attributes(instruction), *_calls(instruction, names)]
            result = f"{'ROOT ' * (instruction is computation.root)}{names[instruction]} = {instruction.shape}"
            lines.append(f"  {result} {instruction.opcode}({inside})" + "".join(f", {k}={v}" for k, v in details))
        sections.append("\n".join([*lines, "}"]))
    return "\n\n".join(sections) + "\n"


def _inside(instruction: Instruction, names: Names, max_literal: int | None) -> str:
    """Return what goes between an instruction's parentheses: its operands, or a constant's values."""
    if instruction.opcode != "constant":
        return ", ".join(names[operand] for operand in instruction.operands)
    literal = instruction.attributes["literal"]
    is_elided = max_literal is not None and literal.size > max_literal
    return "{...}" if is_elided else format_literal(literal, instruction.array.element)


def _sanitised(name: str) -> str:
    name = _NOT_IN_NAMES.sub("_", name)
    return name if name[0].isalpha() or name[0] == "_" else f"_{name}"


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
    row = ALL_OPCODES.get(opcode)  # A dump must also be able to show an opcode that a faulty pass has invented.
    defaults = row.attributes if row else {}
    for name, value in instruction.attributes.items():
        if name == "total_order":
            if value:
                yield "type", "TOTALORDER"  # Older parsers do not know `order`.
        elif name == "operand_layout_constraints":
            if is_external(instruction):
                yield name, "{" + ", ".join(map(_laid_out, operand_shapes(instruction))) + "}"
        elif (opcode, name) not in (("parameter", "number"), ("constant", "literal")):
            default = defaults.get(name, REQUIRED)
            # XLA's parser wants every attribute of these two opcodes, even at its default.
            if value is not None and (value != default or opcode in ("broadcast", "triangular-solve")):
                yield name, format_value(name, value)
    # Our readers drop the following attributes, but XLA's parser needs them.
    if opcode == "fusion" and "kind" not in instruction.attributes:
        yield "kind", "kLoop"
    elif opcode == "sort":
        yield "is_stable", "true"
    elif opcode == "map" and isinstance(instruction.operands[0].shape, ArrayShape):
        yield "dimensions", format_plain(tuple(range(instruction.operands[0].array.rank)))
    elif row and "replica_groups" in row.checked:
        yield "replica_groups", "{}"


def _calls(instruction: Instruction, names: Names) -> list[tuple[str, str]]:
    called = [names[callee] for callee in instruction.calls]
    listed = "{" + ", ".join(called) + "}"
    if instruction.opcode == "conditional" and instruction.operands[0].shape != ArrayShape(PRED):
        return [("branch_computations", listed)]
    if instruction.opcode not in ALL_OPCODES:
        return [("calls", listed)] if called else []
    return list(zip(ALL_OPCODES[instruction.opcode].calls, called))
