"""Writes docs/operations.md from the opcode table."""

import itertools
from collections.abc import Iterable
from pathlib import Path

from emitters.hlo.opcodes import ANY, GROUPS, INTERNAL_OPCODES, OPCODES, REFUSED, Opcode
from emitters.hlo.readers.from_text import HARMLESS_ATTRIBUTES
from emitters.hlo.shapes import ELEMENT_TYPES, Kind

INTRODUCTION = """\
# Operations

<!-- Generated from emitters/hlo/opcodes.py by scripts/operations_table.py. -->

hlokiln compiles these operations at any rank and layout, with the meaning that XLA's operation semantics give them.
Any other opcode or attribute is refused, naming the instruction.

The element types are {types}.

*Types* are those of the first operand, where the operation limits them. *Ignored* attributes are accepted but change
neither the result nor the key. So are these, on any instruction: {harmless}.
"""
INTERNAL = "The compiler's passes make these, so they appear in listings and dumps. A module cannot contain them.\n"
# Each of these attributes changes what is accepted or computed, so it is not listed as ignored.
FOLDED = ("type", "order", "has_dynamic_root", "replica_groups")


def code(names: Iterable[str]) -> str:
    return ", ".join(f"`{name}`" for name in names)


def row(*cells: str) -> str:
    return "| " + " | ".join(cells) + " |"


def types(opcode: Opcode) -> str:
    if opcode.kinds in (None, ANY):
        return ""
    listed = ", ".join(kind.value for kind in Kind if kind in (opcode.kinds or ()))
    return listed.replace("signed integer, unsigned integer", "integer")


def cells(opcode: Opcode) -> tuple[str, ...]:
    ignored = [name for name in (*opcode.checked, *opcode.ignored) if name not in FOLDED]
    operands = f"{opcode.operands}{' or more' * opcode.variadic}"
    return operands, types(opcode), code([*opcode.attributes, *opcode.calls]), code(ignored), opcode.note


def page() -> str:
    lines = [INTRODUCTION.format(types=code(ELEMENT_TYPES), harmless=code(HARMLESS_ATTRIBUTES))]
    for title, group in GROUPS.items():
        lines += [f"## {title}\n", row("opcode", "operands", "types", "attributes", "ignored", "notes")]
        lines.append(row(*["---"] * 6))
        for shared, names in itertools.groupby(group, lambda name: cells(OPCODES[name])):
            lines.append(row(code(names), *shared))
        lines.append("")
    lines += ["## Refused\n", row("opcode", "reason"), row("---", "---")]
    lines += [row(code(names), reason) for reason, names in itertools.groupby(REFUSED, REFUSED.__getitem__)]
    lines += ["\n## Internal\n", INTERNAL, row("opcode", "attributes", "meaning"), row(*["---"] * 3)]
    lines += [row(code([name]), code(opcode.attributes), opcode.note) for name, opcode in INTERNAL_OPCODES.items()]
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    (Path(__file__).parents[1] / "docs/operations.md").write_text(page())
