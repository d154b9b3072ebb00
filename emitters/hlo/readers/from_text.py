"""Reads HLO text: XLA's short and long forms, its dumps, and the looser text that people type.

This is a recursive-descent parser with no separate lexer. Its regular expressions match whole phrases, such as a shape
with the opcode after it, which keeps the number of Python calls for each instruction small. References are left as
names for the resolver, so instructions and computations may come in any order.
"""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from emitters import limits
from emitters.hlo import attribute_text, limit_checks, opcodes
from emitters.hlo.literal_text import parse_literal
from emitters.hlo.module import Instruction, Module
from emitters.hlo.readers import resolver
from emitters.hlo.readers.attributes import complete
from emitters.hlo.readers.scanner import ARRAY, NAME, STRING, Scanner, Span, pattern
from emitters.hlo.refusals import ELIDED_CONSTANT, SEVERAL_DEVICES, in_instruction, located, quoted
from emitters.hlo.rules.checks import as_array, expect, signature
from emitters.hlo.shapes import ArrayShape, Shape
from hlokiln.errors import GraphPlace, InvalidModule, MalformedModule, ModuleError, ModuleTooLarge, UnsupportedModule

HARMLESS_ATTRIBUTES = (
    "backend_config",
    "control-predecessors",
    "frontend_attributes",
    "metadata",
    "origin",
    "parameter_replication",
    "sharding",
    "statistics",
)
"""Attributes that cannot change a result. They are skipped on any instruction whose opcode does not read them."""
_HARMLESS_OF_COMPUTATION = ("backend_config", "execution_thread")
_HARMLESS_OF_MODULE = (
    "alias_passthrough_params",
    "allow_spmd_sharding_propagation_to_output",
    "allow_spmd_sharding_propagation_to_parameters",
    "backend_config",
    "debug_attributes",
    "frontend_attributes",
    "is_scheduled",
    "origin_recovery_table",
)

_MODULE = pattern(rf"HloModule\s++%?({NAME})")
_STACK_FRAME_TABLE = pattern(
    rf"(?:FileNames|FunctionNames|FileLocations|StackFrames)\b(?!\s*+[{{(])(?:\s*+\d++\s*+(?:{STRING}|\{{[^{{}}]*+\}}))*+"
)
_ENTRY = pattern(r"(ENTRY)(?=[\s%])")
# The start of an instruction, `ROOT %name =`.
_RESULT = pattern(rf"(?:(ROOT)(?=[\s%])\s*+)?%?({NAME})\s*+=")
_INSTRUCTION_LINE = re.compile(rf"\n *+%?{NAME} = [^\n(=]*+(\()")
# What follows the `=`: an optional array shape, the opcode and the opening parenthesis. `b(` starts a buffer's shape.
_OPERATION = pattern(rf"(?:({ARRAY})\s*+)?(?!b\()({NAME})\s*+\(")
# An operand's name. XLA's dumps write `x#1` in place of a get-tuple-element.
_REFERENCE = pattern(rf"%?({NAME})((?:\s*+#\d{{1,19}})*+)")
# The usual operand: an optional array shape, a name, and the comma or parenthesis that ends it.
_OPERAND = pattern(rf"(?:({ARRAY})\s*+)?%?({NAME})\s*+([,)])")
_SHAPE_AHEAD = pattern(r"(?=b?\(|\w++\s*+\[)")
_ELEMENT_SHAPE = pattern(r"[a-z]\w*+\[[\d,]*+\]")
_PARAMETER_NUMBER = pattern(r"(-?\d{1,19})\s*\)")
_SCALAR = pattern(r"([\w.+\-]++(?:\(\w*\))?)")
_ELIDED = pattern(r"(\{\.\.\.\})")
_ATTRIBUTE = pattern(rf",\s*+({NAME})\s*+=\s*+")
# An attribute's value that needs no matching of nested brackets: a string, a list in braces, one of the two compact
# forms of replica groups (`[1,1]<=[1]T(0)` and `mesh['x'=1] {'x'}`), or a bare word, unless that word begins
# the next instruction.
_FLAT_VALUE = re.compile(
    rf"""{STRING}|\{{(?:[^{{}}"']++|{STRING})*+\}}|\[[\d,]*+\]<=\[[\d,]*+\](?:T\([\d,]*+\))?"""
    r"|mesh\[[^\]]*+\][^{}]*+\{[^{}]*+\}|(?!ROOT\s)[%\w.+\->?]++(?! =)",
    re.DOTALL,
)
_INLINE_COMPUTATION = pattern(rf"(?=\{{\s*+(?:ROOT\s++)?%?{NAME}\s*+=)")
_OMITTED_SHAPE: Any = None
"""Stands for the shape of an instruction that has none written, until the resolver infers it."""

Definitions = dict[tuple[str, str], tuple[int, int, int]]
"""Where each instruction is written, by its computation's name and its own.

The offsets are those of its shape, of its opcode, and of the end of its operands and of the attributes that matter. A
computation's own head has an empty name for the instruction, and the module's header has two empty names.
"""


def read_text(text: str) -> Module:
    """Return the module in `text`. An error found while parsing gives its line and column."""
    scanner = Scanner(text)
    parser = _Parser(scanner)
    try:
        scanner.blank_comments()
        if not scanner.peek():
            raise MalformedModule("the module is empty")
        # Counting the lines that look like instructions refuses a huge module much sooner than parsing it would.
        if scanner.text.count(" = ") > limits.INSTRUCTIONS:
            limit_checks.check_instruction_count(len(_INSTRUCTION_LINE.findall(scanner.text)))
        header = parser.header()
        entry = parser.computations()
    except ModuleError as error:
        raise scanner.locate(error) from None
    module = resolver.resolve(header, parser.drafts, entry)
    parser.check_repeated_shapes(module)
    return module


def definitions(text: str) -> Definitions:
    """Return the definitions in a text that has no error of syntax."""
    scanner = Scanner(text)
    scanner.blank_comments()
    parser = _Parser(scanner, lists_instructions=True)
    parser.header()
    parser.computations()
    return parser.definitions


class _Parser:
    """Parses one module's text into a header and the `drafts` of its computations."""

    def __init__(self, scanner: Scanner, lists_instructions: bool = False) -> None:
        self._scanner = scanner
        self._lists_instructions = lists_instructions  # Their definitions take much memory, and few callers need them.
        self.drafts: dict[resolver.Reference, resolver.ComputationDraft] = {}
        self.definitions: Definitions = {}
        self._instruction_count = 0
        self._depth = 0
        self._attributes: dict[tuple[Any, ...], Mapping[str, Any]] = {}
        # The long form repeats shapes, before each operand and in each computation's signature. They are kept here for
        # `check_repeated_shapes`, which runs once the names have been resolved.
        self._operand_shapes: list[tuple[resolver.ComputationDraft, Instruction, list[tuple[str, Shape]]]] = []
        self._signatures: dict[str, tuple[list[Shape], Shape]] = {}

    def header(self) -> resolver.ModuleHeader:
        """Read the optional `HloModule` line, and skip the stack-frame tables that follow it in a dump."""
        scanner, header = self._scanner, resolver.ModuleHeader()
        if match := scanner.match(_MODULE):
            header.name = match[1]
            for attribute in self._attribute_names():
                try:
                    self._module_attribute(attribute, header)
                except ModuleError as error:
                    raise scanner.blame(error, (attribute.start(1), scanner.position)) from None
            self.definitions["", ""] = match.end(), match.start(1), scanner.position
        while scanner.match(_STACK_FRAME_TABLE):
            pass
        return header

    def _module_attribute(self, attribute: re.Match[str], header: resolver.ModuleHeader) -> None:
        scanner, name = self._scanner, attribute[1]
        if name == "entry_computation_layout":
            scanner.require("{")
            parameters = scanner.shapes()
            scanner.require("->")
            header.signature = (parameters, scanner.shape())
            scanner.require("}")
        elif name == "input_output_alias":
            header.aliases = attribute_text.aliases(self._value())
        elif name == "buffer_donor":
            header.donors = attribute_text.donors(self._value())
        elif name in ("replica_count", "num_partitions"):
            if attribute_text.integer(self._value()) != 1:
                raise UnsupportedModule(f"{SEVERAL_DEVICES}, so {name} must be 1")
        else:
            self._skip_harmless(attribute, _HARMLESS_OF_MODULE)

    def computations(self) -> str:
        """Read to the end of the text, and return the name of the computation marked ENTRY, or else of the last."""
        scanner, entry = self._scanner, None
        while True:
            marked = scanner.match(_ENTRY)
            if marked and entry:
                raise scanner.blame(InvalidModule("a second computation is marked ENTRY"), marked.span(1))
            name = scanner.name()
            start = scanner.position - len(name)
            if name in self.drafts:
                error = InvalidModule(f"two computations are named {quoted(name)}")
                raise scanner.blame(error, (start, scanner.position))
            if scanner.accept("("):
                self._signatures[name] = self._signature()
            self.definitions[name, ""] = start, start, scanner.position
            self._body(name)
            for attribute in self._attribute_names():
                self._skip_harmless(attribute, _HARMLESS_OF_COMPUTATION)
            entry = name if marked else entry
            if not scanner.peek():
                return entry or name

    def _signature(self) -> tuple[list[Shape], Shape]:
        """Read the rest of `(name: shape, ...) -> shape`, after its opening parenthesis."""
        scanner = self._scanner
        parameters: list[Shape] = []
        while not scanner.accept(")"):
            if parameters:
                scanner.require(",")
            scanner.name()
            scanner.require(":")
            parameters.append(scanner.shape())
        scanner.require("->")
        return parameters, scanner.shape()

    def _body(self, name: str) -> None:
        """Read a computation's instructions in braces. The root is the one marked ROOT, or else the last."""
        scanner = self._scanner
        draft = self.drafts[name] = resolver.ComputationDraft(name)
        scanner.require("{")
        scanner.statement = 0
        result = scanner.expect(_RESULT, "an instruction")
        while True:
            if result[1]:
                if draft.root:
                    error = InvalidModule(f"{quoted(result[2])} is marked ROOT, but its computation already has a root")
                    raise scanner.blame(error, result.span(1))
                draft.root = result[2]
            scanner.statement = scanner.position
            self._instruction(draft, result[2], result.span(2))
            following = scanner.match(_RESULT)
            if not following:
                break
            result = following
        if not scanner.accept("}"):
            raise scanner.unexpected("an instruction, an attribute or '}'")
        scanner.statement = scanner.position if self._depth else 0
        draft.root = draft.root or result[2]

    def _instruction(self, draft: resolver.ComputationDraft, name: str, name_span: Span | None) -> None:
        """Read what follows an instruction's `=`, and add the instruction to `draft`.

        An instruction that is written in place of an operand has no `name_span` and no attributes, and its errors are
        reported under the name of the instruction that holds it.
        """
        scanner, opcode, nested = self._scanner, "", name_span is None
        self._instruction_count += 1
        fault: Span | None = None  # What to blame, if the scanner has already moved past the cause.
        try:
            limit_checks.check_instruction_count(self._instruction_count)
            shape = _OMITTED_SHAPE
            match = scanner.match(_OPERATION)
            if match:
                start = match.start(1 if match[1] else 2)
            else:
                scanner.peek()
                start = scanner.position
                shape = scanner.shape()
                match = scanner.match(_OPERATION)
                if not match or match[1]:
                    raise scanner.unexpected("an opcode and its operands")
            opcode = match[2]
            if match[1]:
                shape = scanner.array(match, 1)
            fault = match.span(2)
            entry = opcodes.lookup(opcode)
            if shape is None and entry.needs_shape:
                raise MalformedModule("the result's shape cannot be inferred, so it must be written before the opcode")
            fault = None

            instruction = Instruction(opcode, shape, name=name)
            # A parameter's number and a constant's values stand where other instructions have their operands.
            in_parentheses: dict[str, Any] = {}
            operands: list[str] = []
            if opcode == "parameter":
                in_parentheses["number"] = int(scanner.expect(_PARAMETER_NUMBER, "the parameter's number")[1])
            elif opcode == "constant":
                in_parentheses["literal"] = self._literal(shape)
                scanner.require(")")
            else:
                operands = self._operands(draft, instruction)
            end = scanner.position
            written, callees, spans = ({}, {}, {}) if nested else self._instruction_attributes(entry)
            end = next(reversed(spans.values()))[1] if spans else end
            if self._lists_instructions:
                self.definitions[draft.name, name] = start, match.start(2), end
            fault = match.start(2), end
            calls = [] if nested else _calls_in_order(entry, callees)
            if in_parentheses and written:
                fault = spans[next(iter(written))]
                raise _unknown_attribute(next(iter(written)))
            instruction.attributes = in_parentheses or self._complete(opcode, written, spans)
            fault = name_span
            draft.add(name, instruction, operands, calls)
        except ModuleError as error:
            blamed = scanner.blame(error, fault) if fault else error
            raise blamed if nested else in_instruction(blamed, name, opcode, draft.name) from None

    def _operands(self, draft: resolver.ComputationDraft, instruction: Instruction) -> list[str]:
        """Read up to the closing parenthesis, and return the operands' names."""
        scanner = self._scanner
        names: list[str] = []
        shapes: list[tuple[str, Shape]] = []
        while True:
            if match := scanner.match(_OPERAND):
                names.append(match[2])
                if match[1]:
                    shapes.append((match[2], scanner.array(match, 1)))
                if match[3] == ")":
                    break
            elif not names and scanner.accept(")"):
                break
            else:
                names.append(self._compound_operand(draft, shapes))
                if scanner.accept(")"):
                    break
                scanner.require(",")
        if shapes:
            self._operand_shapes.append((draft, instruction, shapes))
        return names

    def _compound_operand(self, draft: resolver.ComputationDraft, shapes: list[tuple[str, Shape]]) -> str:
        """Read an operand that `_OPERAND` does not match, and return its name.

        The operand has a tuple's shape before it, selects a tuple's element with `#`, or is an instruction written in
        place. The last two add instructions to `draft`, under names that no text can spell.
        """
        scanner, start = self._scanner, self._scanner.position
        shape = scanner.shape() if scanner.match(_SHAPE_AHEAD) else None
        if scanner.match(_OPERATION):
            scanner.position, name = start, f"operand {self._instruction_count}"
            self._enter_nested()
            self._instruction(draft, name, None)
            self._depth -= 1
            return name
        name, path = scanner.expect(_REFERENCE, "an operand").groups()
        limit_checks.check_tuple_depth(path.count("#"))
        for index in map(int, path.split("#")[1:]):
            whole, name = name, f"{name}#{index}"
            if name not in draft.instructions:
                self._instruction_count += 1
                element = Instruction("get-tuple-element", _OMITTED_SHAPE, attributes={"index": index}, name=name)
                draft.add(name, element, [whole], [])
        if shape is not None:
            shapes.append((name, shape))
        return name

    def _enter_nested(self) -> None:
        self._depth += 1
        if self._depth > limits.NESTING:
            raise ModuleTooLarge(f"inline operands and computations nest deeper than the limit of {limits.NESTING}")

    def _literal(self, shape: Shape) -> Any:
        """Read a constant's values: an array, or a tuple of literals if `shape` is a tuple."""
        scanner = self._scanner
        if isinstance(shape, ArrayShape):
            text = scanner.bracketed() if scanner.peek() in ("{", "(") else scanner.expect(_SCALAR, "a value")[1]
            try:
                return parse_literal(text, as_array(shape, "a constant"))
            except ModuleError as error:
                raise scanner.blame(error, (scanner.position - len(text), scanner.position)) from None
        if elided := scanner.match(_ELIDED):
            raise scanner.blame(MalformedModule(ELIDED_CONSTANT), elided.span(1))
        scanner.require("(")
        literals: list[Any] = []
        for element in shape.elements:
            if literals:
                scanner.require(",")
            scanner.match(_ELEMENT_SHAPE)
            literals.append(self._literal(element))
        scanner.require(")")
        return tuple(literals)

    def _attribute_names(self) -> Iterator[re.Match[str]]:
        """Yield the match of each attribute's name. The caller must read its value before taking the next."""
        seen = set()
        while match := self._scanner.match(_ATTRIBUTE):
            if match[1] in seen:
                error = MalformedModule(f"the attribute {quoted(match[1])} is given twice")
                raise self._scanner.blame(error, match.span(1))
            seen.add(match[1])
            yield match

    def _value(self) -> str:
        """Read an attribute's value, and return its text unparsed."""
        scanner = self._scanner
        if match := scanner.match(_FLAT_VALUE):
            return match[0]
        if scanner.peek() != "{":
            raise scanner.unexpected("a value")
        return scanner.bracketed()

    def _skip_harmless(self, attribute: re.Match[str], harmless: tuple[str, ...]) -> None:
        if attribute[1] not in harmless:
            raise self._scanner.blame(_unknown_attribute(attribute[1]), attribute.span(1))
        self._value()

    def _instruction_attributes(
        self, entry: opcodes.Opcode
    ) -> tuple[dict[str, str], dict[str, list[str]], dict[str, Span]]:
        """Return the text of each attribute that matters, the computations that each call names, and their spans."""
        written: dict[str, str] = {}
        callees: dict[str, list[str]] = {}
        spans: dict[str, Span] = {}
        for attribute in self._attribute_names():
            name = attribute[1]
            if name in entry.calls:
                callees[name] = self._callees()
            elif name not in entry.attributes and (name in HARMLESS_ATTRIBUTES or name in entry.ignored):
                self._value()
                continue
            else:
                written[name] = self._value()
            spans[name] = attribute.start(1), self._scanner.position
        return written, callees, spans

    def _callees(self) -> list[str]:
        """Read one computation or a list of them in braces, and return their names."""
        scanner = self._scanner
        if scanner.match(_INLINE_COMPUTATION) or not scanner.accept("{"):
            return [self._callee()]
        names = [self._callee()]
        while scanner.accept(","):
            names.append(self._callee())
        scanner.require("}")
        return names

    def _callee(self) -> str:
        """Read a computation's name, or its body written in place, and return the name."""
        if self._scanner.peek() != "{":
            return self._scanner.name()
        name = f"inline {len(self.drafts)}"
        self._enter_nested()
        self._body(name)
        self._depth -= 1
        return name

    def _complete(self, opcode: str, written: Mapping[str, str], spans: Mapping[str, Span]) -> Mapping[str, Any]:
        """Return the parsed and completed attributes. Instructions that spell them alike share one mapping."""
        key = (opcode, *written.items())
        if key not in self._attributes:
            self._attributes[key] = complete(opcode, self._parse_attributes(opcode, written, spans))
        return self._attributes[key]

    def _parse_attributes(self, opcode: str, written: Mapping[str, str], spans: Mapping[str, Span]) -> dict[str, Any]:
        entry, given = opcodes.OPCODES[opcode], {}
        for name, text in written.items():
            if name not in attribute_text.PARSERS or (name not in entry.attributes and name not in entry.checked):
                raise self._scanner.blame(_unknown_attribute(name), spans[name])
            try:
                given[name] = attribute_text.PARSERS[name](text)
            except ModuleError as error:
                raise self._scanner.blame(located(error, name), spans[name]) from None
        return given

    def check_repeated_shapes(self, module: Module) -> None:
        """Refuse a shape written before an operand, or in a signature, that contradicts the instructions."""
        for draft, instruction, shapes in self._operand_shapes:
            for name, shape in shapes:
                if shape is not draft.instructions[name].shape:
                    try:
                        expect(shape, draft.instructions[name].shape, f"the shape written before {quoted(name)}")
                    except ModuleError as error:
                        raise draft.refusal(error, instruction, name) from None
        for computation in module.listing or ():
            if computation.name in self._signatures:
                try:
                    signature(computation, *self._signatures[computation.name])
                except ModuleError as error:
                    prefix = "a computation does not match the signature written before its body"
                    raise located(error, prefix, GraphPlace(computation.name)) from None


def _calls_in_order(entry: opcodes.Opcode, callees: Mapping[str, list[str]]) -> list[str]:
    """Return the names of the called computations in the order of `Instruction.calls`.

    Each call attribute must name exactly one computation. The exception is a conditional, which may give the list
    `branch_computations` instead of its other two.
    """
    if callees.keys() != {"branch_computations"}:
        for name in entry.calls:
            if name == "branch_computations":
                if name in callees:
                    raise InvalidModule(f"{name} cannot be combined with true_computation or false_computation")
            elif name not in callees:
                raise InvalidModule(f"the attribute {name} is missing")
            elif len(callees[name]) != 1:
                raise InvalidModule(f"the attribute {name} must name one computation, not {len(callees[name])}")
    return [callee for name in entry.calls for callee in callees.get(name, ())]


def _unknown_attribute(name: str) -> UnsupportedModule:
    return UnsupportedModule(f"the attribute {quoted(name)} is unknown or not supported")
