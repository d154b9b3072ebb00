"""Reads PTX text into functions, variables and instructions. It knows the grammar, but not what an instruction does."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

from emitters.simulator.faults import SimulationError


class Register(NamedTuple):
    """A register, or a function's parameter, which the simulator also keeps in a register."""

    name: str
    bits: int


class Address(NamedTuple):
    """An operand in square brackets."""

    base: Register | str
    offset: int


Operand: TypeAlias = Register | Address | str
"""A string is a number, a symbol, a label or a special register, as it was written."""


class Instruction(NamedTuple):
    line: int
    guard: Register | None
    """The predicate of an instruction that starts with `@`."""
    is_guard_negated: bool
    mnemonic: str
    """The opcode with all its modifiers, such as `add.rn.f32`."""
    operands: list[list[Operand]]
    """A vector in braces, or a list in parentheses, has several members. Any other operand has one."""


class Variable(NamedTuple):
    """An array of bytes in the `global`, `const`, `shared` or `local` state space."""

    space: str
    size: int
    alignment: int
    initial: bytes


@dataclass
class Function:
    is_kernel: bool
    parameters: list[Register]
    results: list[Register]
    most_threads: int | None
    instructions: list[Instruction] = field(default_factory=list)
    labels: dict[str, int] = field(default_factory=dict)
    """The number of the instruction that follows each label."""


_NAME = r"[%\w$]+"
_STATEMENT = re.compile(
    rf"""\s*(?P<statement>
        (?P<label>{_NAME}):(?!:)
      | (?P<brace>[{{}}])
      | \.(?:version|target|address_size)\b.*
      | (?:\.(?:visible|weak)\s+)?\.(?P<kind>entry|func)\s*(?:\((?P<results>[^)]*)\))?\s*(?P<name>{_NAME})\s*
        \((?P<parameters>[^)]*)\)(?P<directives>[^{{;]*);?
      | (?P<declaration>\.[^;]*);
      | (?:@(?P<negated>!?)(?P<guard>{_NAME})\s+)?(?P<mnemonic>[\w.:]+)(?P<operands>[^;]*);
      | \S.*
    )""",
    re.VERBOSE,
)
_REGISTERS = re.compile(r"\.(?:reg|param)\s+\.(?:pred|[bsuf](\d+))(?:\s+\.(?:ptr|global|align \d+))*\s+([%\w$<>,\s]+)")
_BYTES_PARAMETER = re.compile(rf"\.param\s+\.align \d+\s+\.b8\s+({_NAME})\[([1248])\]")
_VARIABLE = re.compile(
    rf"\.(global|const|shared|local)\s+\.align (\d+)\s+\.b8\s+({_NAME})(?:\[(\d+)\])?(?:\s*=\s*\{{([\d,\s]*)\}})?"
)
_OPERAND = re.compile(r"[{(][^})]*[})]|[^,\s][^,]*")


class Module:
    """The functions and the variables of a PTX text. Anything that is not understood raises `SimulationError`."""

    def __init__(self, text: str) -> None:
        self.functions: dict[str, Function] = {}
        self.variables: dict[str, Variable] = {}
        self._lines = text.splitlines()
        self._bits: dict[str, int] = {}  # The width of each register in scope. `%r<9>` is listed as `%r<`.
        self._operands: dict[str, list[Operand]] = {}  # The operands that have been read since the last declaration.
        function = None
        for line, match in _statements(text):
            if match["mnemonic"] and function:
                guard = self._register(match["guard"]) if match["guard"] else None
                operands = [self._operand(each) for each in _OPERAND.findall(match["operands"])]
                function.instructions.append(
                    Instruction(line, guard, bool(match["negated"]), match["mnemonic"], operands)
                )
            elif match["label"] and function:
                function.labels[match["label"]] = len(function.instructions)
            elif match["kind"]:
                function = self.functions[match["name"]] = self._function(match, line)
            elif match["declaration"]:
                self._declare(match["declaration"], line)
            elif not match["brace"] and not match["statement"].startswith((".version", ".target", ".address_size 64")):
                raise self.refusal(line)

    def quote(self, line: int) -> str:
        return f"line {line} of the PTX: {' '.join(self._lines[line - 1].split())}"

    def refusal(self, line: int) -> SimulationError:
        return SimulationError(f"the simulator does not know {self.quote(line)}")

    def _function(self, header: re.Match[str], line: int) -> Function:
        self._bits.clear()
        parameters, results = (
            [register for each in (text or "").split(",") if each.strip() for register in self._declare(each, line)]
            for text in header.group("parameters", "results")
        )
        bound = re.search(r"\.(?:max|req)ntid (\d+)", header["directives"])
        return Function(header["kind"] == "entry", parameters, results, int(bound[1]) if bound else None)

    def _declare(self, text: str, line: int) -> list[Register]:
        """Record a declaration, and return the registers that it introduces."""
        text, registers = text.strip(), []
        if match := _REGISTERS.fullmatch(text):
            registers = [Register(name, int(match[1] or 1)) for name in re.findall(rf"({_NAME}<?)(?:\d+>)?", match[2])]
        elif match := _BYTES_PARAMETER.fullmatch(text):
            registers = [Register(match[1], 8 * int(match[2]))]
        elif match := _VARIABLE.fullmatch(text):
            space, alignment, name, size, initial = match.groups()
            contents = bytes(map(int, initial.split(","))) if initial else b""
            self.variables[name] = Variable(space, int(size or 1), int(alignment), contents)
        elif not text.startswith(".pragma"):
            raise self.refusal(line)
        self._bits.update(registers)
        self._operands.clear()
        return registers

    def _operand(self, text: str) -> list[Operand]:
        if text not in self._operands:
            self._operands[text] = [self._member(each) for each in re.findall(r"[^{}(),|\s]+", text)]
        return self._operands[text]

    def _member(self, text: str) -> Operand:
        if text[0] == "[":
            base, _, offset = text[1:-1].partition("+")
            return Address(self._register(base) or base, int(offset or "0", 0))
        return self._register(text) or text

    def _register(self, name: str) -> Register | None:
        bits = self._bits.get(name) or self._bits.get(name.rstrip("0123456789") + "<")
        return Register(name, bits) if bits else None


def _statements(text: str) -> Iterator[tuple[int, re.Match[str]]]:
    """Yield each statement with the number of its first line."""
    text, line, position = re.sub(r"//.*", "", text), 1, 0
    for match in _STATEMENT.finditer(text):
        start = match.start("statement")
        line, position = line + text.count("\n", position, start), start
        yield line, match
