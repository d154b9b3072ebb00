"""Turns a function's instructions into Python functions, once, so that running them involves no text."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, TypeAlias

from emitters.simulator import flow, instructions
from emitters.simulator.memory import Memory
from emitters.simulator.operands import Registers, parameter_reader, reader, register_of, writer
from emitters.simulator.syntax import Address, Instruction, Module, Register, Variable
from emitters.simulator.threads import Array

_CARRY = Register("CC.CF", 1)
"""The carry flag. The simulator keeps it only within a basic block, which is where LLVM uses it."""

Call: TypeAlias = Callable[[str, Sequence[Array], Memory, Array], list[Array]]
"""Runs the function of a name on its arguments, for the threads with the given ids, and returns its results."""
_Step: TypeAlias = Callable[[Registers, Memory, Array], None]
"""Executes one instruction for the threads with the given ids."""


class Code(NamedTuple):
    """A basic block that is ready to run."""

    steps: list[tuple[int, _Step]]
    """Each instruction, with its line."""
    outputs: set[Register]
    """The registers that it writes and that a basic block may read later."""
    condition: Register | None
    successors: list[int]


class Routine(NamedTuple):
    """A function that is ready to run."""

    blocks: list[Code]
    variables: dict[int, Variable]
    """The shared and local variables that it or its callees use, by their addresses."""
    has_swap: bool
    """Whether it or a callee has a compare-and-swap."""


class Decoder:
    """Decodes each function of a module when it is first needed. `symbols` holds the address of each variable."""

    def __init__(self, module: Module, symbols: Mapping[str, int], call: Call) -> None:
        self._module, self._symbols, self._call = module, symbols, call
        self._routines: dict[str, Routine] = {}

    def routine(self, name: str) -> Routine:
        if name not in self._routines:
            self._routines[name] = self._decode(name)
        return self._routines[name]

    def _decode(self, name: str) -> Routine:
        function = self._module.functions[name]
        blocks = flow.basic_blocks(function)
        numbers = {block: number for number, block in enumerate(blocks)}
        codes, inputs = [], set(function.results)  # The inputs are read by some basic block before it writes them.
        for block in blocks:
            steps, written = [], set[Register]()
            for instruction in block.instructions:
                try:
                    step, result_count = self._step(instruction)
                except ValueError as error:
                    raise self._module.refusal(instruction.line) from error
                steps.append((instruction.line, step))
                named = [register_of(member) for operand in instruction.operands for member in operand]
                inputs.update(each for each in named[result_count:] if each and each not in written)
                written.update(filter(None, named[:result_count]))
            inputs.update({block.condition} - written if block.condition else ())
            codes.append(Code(steps, written, block.condition, [numbers[each] for each in block.successors]))
        for code in codes:
            code.outputs.intersection_update(inputs)

        members = (member for each in function.instructions for operand in each.operands for member in operand)
        symbols = {member.base if isinstance(member, Address) else member for member in members}
        callees = [self.routine(each) for each in self._module.functions if each in symbols]
        variables = {
            self._symbols[symbol]: variable
            for symbol, variable in self._module.variables.items()
            if symbol in symbols and variable.space in ("shared", "local")
        }
        for callee in callees:
            variables.update(callee.variables)
        has_swap = any(".cas." in each.mnemonic for each in function.instructions) or any(c.has_swap for c in callees)
        return Routine(codes, variables, has_swap)

    def _step(self, instruction: Instruction) -> tuple[_Step, int]:
        """Return the function that executes an instruction, and how many of its first operands are results."""
        members = [member for operand in instruction.operands for member in operand]
        if instruction.mnemonic in ("call", "call.uni"):
            return self._call_step([member if isinstance(member, Register) else str(member) for member in members])
        form = instructions.form(instruction.mnemonic, tuple(map(len, instruction.operands)))
        count, function = len(form.results), form.function
        writers = [writer(member, type) for member, type in zip(members, form.results)]
        readers = [
            parameter_reader(member, type) if form.reads_parameter else reader(member, type, self._symbols)
            for member, type in zip(members[count:], form.operands, strict=True)
        ]
        if form.carry_in:
            readers.append(reader(_CARRY, "pred", self._symbols))
        if form.carry_out:
            writers.append(writer(_CARRY, "pred"))

        def pure(registers: Registers, memory: Memory, ids: Array) -> None:
            write(registers, function(*[read(registers) for read in readers]))

        def general(registers: Registers, memory: Memory, ids: Array) -> None:
            values = [read(registers) for read in readers]
            if form.has_context:
                results = function(memory, ids, *[v if len(v) == len(ids) else v.repeat(len(ids)) for v in values])
            else:
                results = function(*values)
            for write, value in zip(writers, results if writers else ()):
                write(registers, value)

        if len(writers) == 1 and not form.has_context:
            (write,) = writers
            return pure, count
        return general, count

    def _call_step(self, members: list[Register | str]) -> tuple[_Step, int]:
        (name,) = (member for member in members if isinstance(member, str))
        if name not in self._module.functions:
            raise ValueError(f"{name} is not defined")
        count, named = members.index(name), [member for member in members if isinstance(member, Register)]

        def call(registers: Registers, memory: Memory, ids: Array) -> None:
            registers.update(zip(named[:count], self._call(name, [registers[r] for r in named[count:]], memory, ids)))

        return call, count
