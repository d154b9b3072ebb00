"""Prints a unit of kernel IR as LLVM text.

Each function takes two walks. A backward walk marks the operations that have an effect and the values that they use,
which eliminates dead code. A forward walk prints the marked operations, and turns loops and branches into basic blocks.
The text is written directly because building it through `llvmlite.ir` is many times slower.
"""

import struct
from collections.abc import Callable
from typing import Any, NamedTuple

from emitters.kernel.ir.alignment import Alignments
from emitters.kernel.ir.builder import Unit
from emitters.kernel.ir.operations import Branch, Function, Loop, Operation, Region
from emitters.kernel.ir.types import BOOL, POINTER, VOID, Type

_CASTS = frozenset(
    {"addrspacecast", "bitcast", "trunc", "sext", "zext", "fpext", "fptrunc", "fptosi", "fptoui", "sitofp", "uitofp"}
)
# The opcodes whose syntax gives every operand its type. A binary operator gives the type only once.
_TYPED_OPERANDS = frozenset({"select", "extractelement", "insertelement", "fneg", "freeze"})
# The opcodes that have a result, but must be printed even if nothing uses it.
_SIDE_EFFECTS = frozenset({"atomicrmw", "cmpxchg"})
_RARE_BRANCH_WEIGHTS = '!{!"branch_weights", i32 1, i32 2000}'
_HEAD_LINES = 3  # A function's text starts with a blank line, its `define` and its entry label.
_LONGEST_GLUE = 150
"""A function of more operations than this is optimised, even if it seems only to make calls."""


class Line(NamedTuple):
    """A line of a module's text. The first is number 1."""

    number: int
    text: str


def print_unit(unit: Unit) -> str:
    """Return the text of the LLVM module for `unit`."""
    module = _ModulePrinter(unit)
    bodies = [_FunctionPrinter(module, function).text() for function in unit.functions]
    # Without "min-legal-vector-width", LLVM splits each 512-bit vector in two.
    effort = "noinline optnone " if not unit.machine.is_gpu and all(map(_only_makes_calls, unit.functions)) else ""
    attributes = f'attributes #0 = {{ {effort}nounwind "min-legal-vector-width"="{8 * unit.machine.vector_bytes}" }}'
    return "\n".join([*_preamble(unit), *bodies, *module.declarations.values(), attributes, *module.metadata, ""])


def printed_lines(unit: Unit) -> dict[Operation, Line]:
    """Return the line at which `print_unit` starts each instruction. Dead code and control flow have no entry."""
    module, lines, printed = _ModulePrinter(unit), dict[Operation, Line](), len(_preamble(unit))
    for function in unit.functions:
        printer = _FunctionPrinter(module, function)
        text = printer.text()
        first = printed + 1 + _HEAD_LINES + len(printer.allocas)
        lines |= {value: Line(first + start, printer.lines[start].strip()) for value, start in printer.starts.items()}
        printed += text.count("\n") + 1
    return lines


def _preamble(unit: Unit) -> list[str]:
    """Return the lines that come before the functions: the target, the constant tables and the shared memory."""
    tables = [
        f"@{name} = private unnamed_addr constant [{len(entries)} x {type.llvm}] "
        f"[{', '.join(f'{type.llvm} {_number(type, entry)}' for entry in entries)}], align 64"
        for (type, entries), name in unit.tables.items()
    ]
    shared = [
        f"@{function.name}_shared = internal addrspace(3) global [{function.shared_bytes} x i8] undef, align 16"
        for function in unit.functions
        if function.shared_bytes
    ]
    return [f'target triple = "{unit.machine.triple}"', *tables, *shared]


class _ModulePrinter:
    """Holds what the functions of a module share, and collects the declarations and metadata that they need."""

    def __init__(self, unit: Unit) -> None:
        self.machine = unit.machine
        self.defined = {function.name for function in unit.functions} | set(unit.tables.values())
        self.declarations: dict[str, str] = {}
        self.metadata: list[str] = []
        # A GPU's atomics need no ordering: they only combine values, and the end of the kernel publishes the results.
        self.scope, self.ordering = ('syncscope("device") ', "monotonic") if unit.machine.is_gpu else ("", "seq_cst")

    def loop_metadata(self, loop: Loop) -> str:
        """Record a loop's hints, and return the suffix that attaches them to its back edge."""
        hints = [] if loop.unroll else ['!{!"llvm.loop.unroll.disable"}']
        hints += [] if loop.vectorize else ['!{!"llvm.loop.vectorize.enable", i1 false}']
        if not hints:
            return ""
        name = f"!{len(self.metadata)}"
        self.metadata.append(f"{name} = distinct !{{{name}, {', '.join(hints)}}}")
        return f", !llvm.loop {name}"


class _FunctionPrinter:
    """Prints one function.

    Each method in `_PRINTERS` returns the text of an operation's LLVM instruction, without the name of its result. The
    methods for control flow append their own lines and return None.
    """

    def __init__(self, module: _ModulePrinter, function: Function) -> None:
        self.module, self.function = module, function
        self.names = {parameter: f"%p{number}" for number, parameter in enumerate(function.parameters)}
        self.alignments = Alignments(function, module.machine.vector_bytes) if module.machine.is_gpu else None
        self.live: set[Operation] = set()
        self.lines: list[str] = []
        self.starts: dict[Operation, int] = {}  # The index in `lines` at which each instruction starts.
        self.allocas: list[str] = []
        self.block = "entry"  # The label of the basic block that is being printed.
        self.exits: list[str] = []  # For each enclosing loop, the label of the block that follows it.

    def text(self) -> str:
        function = self.function
        self.mark_live(function.body)
        self.region(function.body)
        plain_linkage = "" if function.exported else "internal "
        linkage = "ptx_kernel " if function.block_threads else plain_linkage
        parameters = ", ".join(map(self.typed, function.parameters))
        head = f"\ndefine {linkage}{function.result.llvm} @{function.name}({parameters}) #0 {{\nentry:"
        tail = ["  ret void"] if function.result is VOID else []
        return "\n".join([head, *self.allocas, *self.lines, *tail, "}"])

    def mark_live(self, region: Region) -> None:
        """Mark the operations of `region` that must be printed, walking backward from users to operands."""
        live = self.live
        for value in reversed(region.values):
            if value.type is VOID:
                for inner in _inner_regions(value):
                    self.mark_live(inner)
            elif value not in live and value.op not in _SIDE_EFFECTS and not _calls_function(value):
                continue
            live.add(value)
            live.update(value.args)

    def region(self, region: Region) -> None:
        for value in region.values:
            if value in self.live:
                start = len(self.lines)
                if text := _PRINTERS.get(value.op, _FunctionPrinter.plain)(self, value):
                    self.starts[value] = start
                    if value.type is VOID:
                        self.lines.append(f"  {text}")
                    else:
                        self.names[value] = self.temporary(text)

    # Operands.

    def name(self, value: Operation) -> str:
        """Return the text of `value` as an operand: its register, or a literal."""
        name = self.names.get(value)
        if name is None:
            name = self.names[value] = _literal(value)
            if value.op == "global" and value.data not in self.module.defined:
                self.module.declarations.setdefault(value.data, f"{name} = external global i8")
        return name

    def typed(self, value: Operation) -> str:
        return f"{_type(value.type, value.lanes)} {self.name(value)}"

    def alignment(self, address: Operation, type: Type) -> int:
        return self.alignments.of_access(address, type) if self.alignments else type.size

    def temporary(self, text: str) -> str:
        """Append the instruction `text`, and return the name of the register that holds its result."""
        name = f"%v{len(self.lines)}"
        self.lines.append(f"  {name} = {text}")
        return name

    # Values.

    def plain(self, value: Operation) -> str:
        """Print a cast, a binary operator, a comparison or another operation that needs no method of its own."""
        op, args = value.op, value.args
        if op in _CASTS:
            return f"{op} {self.typed(args[0])} to {_type(value.type, value.lanes)}"
        if op in _TYPED_OPERANDS:
            return f"{op} {', '.join(map(self.typed, args))}"
        return f"{op} {self.typed(args[0])}, {self.name(args[1])}"

    def splat(self, value: Operation) -> str:
        type = _type(value.type, value.lanes)
        first = self.temporary(f"insertelement {type} poison, {self.typed(value.args[0])}, i32 0")
        return f"shufflevector {type} {first}, {type} poison, <{value.lanes} x i32> zeroinitializer"

    def shuffle(self, value: Operation) -> str:
        picks = ", ".join(f"i32 {pick}" for pick in value.data)
        return f"shufflevector {', '.join(map(self.typed, value.args))}, <{value.lanes} x i32> <{picks}>"

    def offset(self, value: Operation) -> str:
        return f"getelementptr {value.data.llvm}, {', '.join(map(self.typed, value.args))}"

    def alloca(self, value: Operation) -> None:
        name = self.names[value] = f"%s{len(self.allocas)}"
        self.allocas.append(f"  {name} = alloca [{value.data} x i8], align {64 if value.data > 16 else 16}")

    def load(self, value: Operation) -> str:
        """Print a plain load, a masked load or a gather. A load with `data` is atomic, and `data` is its ordering."""
        address, *mask = value.args
        type, align = _type(value.type, value.lanes), self.alignment(address, value.type)
        if value.data:
            return f"load atomic {type}, {self.typed(address)} {self.module.scope}{value.data}, align {align}"
        if not mask and address.lanes == 1:
            return f"load {type}, {self.typed(address)}, align {align}"
        kind = "load" if address.lanes == 1 else "gather"
        return f"call {type} @llvm.masked.{kind}({self.masked(address, mask, value)}, {type} zeroinitializer)"

    def store(self, value: Operation) -> str:
        """Print a plain store, a masked store or a scatter. As with a load, `data` is an atomic ordering."""
        address, stored, *mask = value.args
        if value.data:
            return f"store atomic {self.typed(stored)}, {self.typed(address)} {value.data}, align {stored.type.size}"
        if not mask and address.lanes == 1:
            align = self.alignment(address, stored.type)
            return f"store {self.typed(stored)}, {self.typed(address)}, align {align}"
        kind = "store" if address.lanes == 1 else "scatter"
        return f"call void @llvm.masked.{kind}({self.typed(stored)}, {self.masked(address, mask, stored)})"

    def masked(self, address: Operation, mask: list[Operation], data: Operation) -> str:
        """Return the address and mask arguments of a masked intrinsic. Without a `mask`, every lane is on."""
        lanes = self.typed(mask[0]) if mask else f"{_type(BOOL, data.lanes)} splat (i1 1)"
        return f"{_type(POINTER, address.lanes)} align {data.type.size} {self.name(address)}, {lanes}"

    def atomic_update(self, value: Operation) -> str:
        operands = ", ".join(map(self.typed, value.args))
        return f"atomicrmw {value.data} {operands} {self.module.scope}{self.module.ordering}"

    def compare_and_swap(self, value: Operation) -> str:
        """Print a `cmpxchg`, whose result in the kernel IR is only whether it succeeded."""
        operands, ordering = ", ".join(map(self.typed, value.args)), self.module.ordering
        pair = self.temporary(f"cmpxchg {operands} {self.module.scope}{ordering} {ordering}")
        return f"extractvalue {{{value.args[1].type.llvm}, i1}} {pair}, 1"

    def call(self, value: Operation) -> str:
        """Print a call of the function that `data` names, or else of the pointer that is the last argument."""
        result, name = _type(value.type, value.lanes), value.data
        args, callee = (value.args, f"@{name}") if name else (value.args[:-1], self.name(value.args[-1]))
        # LLVM declares intrinsics itself, and works out their overloads.
        if name and not name.startswith("llvm.") and name not in self.module.defined:
            types = ", ".join(_type(arg.type, arg.lanes) for arg in args)
            self.module.declarations[name] = f"declare {result} {callee}({types})"
        return f"call {result} {callee}({', '.join(map(self.typed, args))})"

    # Control flow.

    def label(self, stem: str) -> str:
        """Return a label that the current line number makes unique."""
        return f"{stem}{len(self.lines)}"

    def start(self, block: str, after: str) -> None:
        """End the current basic block with the terminator `after`, and start the one labelled `block`."""
        self.lines += [f"  {after}", f"{block}:"]
        self.block = block

    def loop_body(self, body: Region, exit: str) -> None:
        self.exits.append(exit)
        self.region(body)
        self.exits.pop()

    def loop(self, value: Operation) -> None:
        """Print a counted loop with its test at the bottom, and a guard before it unless it is sure to run."""
        loop: Loop = value.data
        (start, end), before = map(self.name, value.args), self.block
        body, exit = self.label("loop"), self.label("done")
        counter = self.names[loop.counter] = f"%{self.label('i')}"
        if all(bound.op == "constant" for bound in value.args) and int(start) < int(end):
            self.start(body, f"br label %{body}")
        else:
            enters = self.temporary(f"icmp slt i64 {start}, {end}")
            self.start(body, f"br i1 {enters}, label %{body}, label %{exit}")
        phi = len(self.lines)  # The phi names the body's last block, so its line is filled in after the body.
        self.lines.append("")
        self.loop_body(loop.body, exit)
        self.lines[phi] = f"  {counter} = phi i64 [{start}, %{before}], [{counter}.next, %{self.block}]"
        self.lines.append(f"  {counter}.next = add nsw i64 {counter}, {loop.step}")
        again = self.temporary(f"icmp slt i64 {counter}.next, {end}")
        self.start(exit, f"br i1 {again}, label %{body}, label %{exit}{self.module.loop_metadata(loop)}")

    def forever(self, value: Operation) -> None:
        body, exit = self.label("loop"), self.label("done")
        self.start(body, f"br label %{body}")
        self.loop_body(value.data, exit)
        self.start(exit, f"br label %{body}")

    def leave(self, value: Operation) -> None:
        stay = self.label("stay")
        self.start(stay, f"br {self.typed(value.args[0])}, label %{self.exits[-1]}, label %{stay}")

    def ret(self, value: Operation) -> str | None:
        text = f"ret {self.typed(value.args[0])}"
        if value.region is self.function.body:
            return text
        self.start(self.label("unreachable"), text)  # The jump that ends the region needs a block to be in.
        return None

    def when(self, value: Operation) -> None:
        branch: Branch = value.data
        then, otherwise, join = self.label("then"), self.label("else"), self.label("join")
        jump = f"br {self.typed(value.args[0])}, label %{then}, label %{otherwise if branch.otherwise else join}"
        self.start(then, f"{jump}, !prof {_RARE_BRANCH_WEIGHTS}" if branch.is_rare else jump)
        self.region(branch.then)
        if branch.otherwise:
            self.start(otherwise, f"br label %{join}")
            self.region(branch.otherwise)
        self.start(join, f"br label %{join}")


_PRINTERS: dict[str, Callable[[_FunctionPrinter, Operation], str | None]] = {
    "splat": _FunctionPrinter.splat,
    "shufflevector": _FunctionPrinter.shuffle,
    "extractvalue": lambda printer, value: f"extractvalue {printer.typed(value.args[0])}, {value.data}",
    "getelementptr": _FunctionPrinter.offset,
    "alloca": _FunctionPrinter.alloca,
    "load": _FunctionPrinter.load,
    "store": _FunctionPrinter.store,
    "atomicrmw": _FunctionPrinter.atomic_update,
    "cmpxchg": _FunctionPrinter.compare_and_swap,
    "fence": lambda printer, value: 'fence syncscope("singlethread") seq_cst',
    "call": _FunctionPrinter.call,
    "loop": _FunctionPrinter.loop,
    "block": lambda printer, value: printer.region(value.data),
    "forever": _FunctionPrinter.forever,
    "leave": _FunctionPrinter.leave,
    "when": _FunctionPrinter.when,
    "ret": _FunctionPrinter.ret,
}


def _inner_regions(statement: Operation) -> list[Region]:
    """Return the regions inside a statement, last first."""
    if statement.op == "when":
        return [arm for arm in (statement.data.otherwise, statement.data.then) if arm]
    if statement.op == "loop":
        return [statement.data.body]
    return [statement.data] if statement.op in ("block", "forever") else []


def _only_makes_calls(function: Function) -> bool:
    """Return whether a function only computes the arguments of its calls, with a call in each of its innermost loops.

    Its time is all spent in those calls, so LLVM need not optimise it, and then compiles it twice as fast.
    """

    def is_glue(region: Region, is_loop: bool) -> bool:
        inner = [(each, value.op in ("loop", "forever")) for value in region.values for each in _inner_regions(value)]
        if any(value.lanes > 1 or (value.type.is_float and value.op != "load") for value in region.values):
            return False
        return (not is_loop or calls_each_time(region)) and all(is_glue(*each) for each in inner)

    def calls_each_time(region: Region) -> bool:
        unconditional = (each for value in region.values if value.op != "when" for each in _inner_regions(value))
        return any(map(_calls_function, region.values)) or any(map(calls_each_time, unconditional))

    def length(region: Region) -> int:
        return sum(1 + sum(map(length, _inner_regions(value))) for value in region.values)

    return calls_each_time(function.body) and is_glue(function.body, False) and length(function.body) <= _LONGEST_GLUE


def _calls_function(value: Operation) -> bool:
    """Return whether `value` calls anything but an intrinsic. Such a call may have side effects."""
    return value.op == "call" and not (value.data or "").startswith("llvm.")


def _type(type: Type, lanes: int) -> str:
    return type.llvm if lanes == 1 else f"<{lanes} x {type.llvm}>"


def _literal(value: Operation) -> str:
    """Return the text of a constant or of a global's address, which are printed in place as operands."""
    type = value.type
    if value.op == "global":
        return f"@{value.data}"
    if value.op == "shared":
        return f"addrspacecast (ptr addrspace(3) @{value.data}_shared to ptr)"
    if value.op == "vector":
        return "<" + ", ".join(f"{type.llvm} {_number(type, number)}" for number in value.data) + ">"
    assert value.op == "constant", f"{value} is used outside its region"
    return _number(type, value.data) if value.lanes == 1 else f"splat ({type.llvm} {_number(type, value.data)})"


def _number(type: Type, number: Any) -> str:
    """Return the text of a scalar constant. LLVM spells a float of any width as the bits of a double."""
    if type.is_float:
        return "0x" + struct.pack(">d", number).hex().upper()
    return "null" if type is POINTER else str(number)
