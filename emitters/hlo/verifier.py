"""Refuses every user's module that is ill-formed, unsupported or too large, so that no pass has to check."""

from collections.abc import Mapping, Sequence

from emitters import limits
from emitters.hlo import opcodes
from emitters.hlo.external_calls import is_external
from emitters.hlo.limit_checks import ShapeChecker
from emitters.hlo.module import Computation, Instruction, Module
from emitters.hlo.refusals import blaming, counted, in_instruction, located, quoted
from emitters.hlo.rules.checks import as_array, expect, require, signature
from emitters.hlo.shapes import ArrayShape, Shape, TupleShape
from hlokiln.errors import GraphPlace, InvalidModule, ModuleError, ModuleTooLarge, UnsupportedModule

_INLINED = ("call", "fusion")
_CONTROL_FLOW = (*_INLINED, "conditional", "scan", "while")
# The operations whose computations may contain `rng`. The others call theirs in an order that is not defined.
_MAY_DRAW = (*_CONTROL_FLOW, "map")


def verify(module: Module) -> None:
    """Raise a `ModuleError` that names the first instruction at fault, if there is one."""
    listing = module.listing
    if listing is None or module.entry not in listing:
        listing = {computation: computation.instructions() for computation in module.computations()}
    shapes = ShapeChecker()
    _check_instructions(listing, shapes)
    try:
        _check_calling_convention(module, shapes)
    except ModuleError as error:
        raise located(error, f"the entry computation {quoted(module.entry.name)}", GraphPlace()) from None


def infer(instruction: Instruction) -> Shape:
    """Return the shape that an instruction in a user's module must have. Its operands must have been verified."""
    opcodes.lookup(instruction.opcode)
    return apply_rule(instruction)


def apply_rule(instruction: Instruction) -> Shape:
    """Check an instruction against its row of the opcode table, and return the shape that it must have."""
    opcode, count = opcodes.ALL_OPCODES[instruction.opcode], len(instruction.operands)
    if count != opcode.operands and not (opcode.variadic and count > opcode.operands):
        raise InvalidModule(
            f"it takes {'at least ' * opcode.variadic}{counted(opcode.operands, 'operand')}, not {count}"
        )
    if len(instruction.calls) != len(opcode.calls) and instruction.opcode != "conditional":
        raise InvalidModule(f"it must call {counted(len(opcode.calls), 'computation')}, not {len(instruction.calls)}")
    if opcode.kinds is not None:
        element = as_array(instruction.operands[0].shape, "each operand").element
        require(element.kind in opcode.kinds, "it is not defined on {}", element)
    return opcode.rule(instruction)


def _check_instructions(listing: Mapping[Computation, Sequence[Instruction]], shapes: ShapeChecker) -> None:
    # The readers make one object of equal shapes and of equal attributes. Most of a model's layers therefore repeat a
    # combination of objects that has already passed, and need no second check.
    passed: set[tuple[object, ...]] = set()
    inlined_size: dict[Computation, int] = {}
    nesting: dict[Computation, int] = {}
    random: set[Computation] = set()
    calling_out: set[Computation] = set()
    for computation, instructions in listing.items():
        size = depth = 0
        for instruction in instructions:
            opcode, calls = instruction.opcode, instruction.calls
            case = (opcode, id(instruction.shape), id(instruction.attributes), calls)
            operands = tuple([id(operand.shape) for operand in instruction.operands])
            try:
                # The rules of these two opcodes read more than their operands' shapes, so they always run.
                if (case, operands) not in passed or opcode in ("set-dimension-size", "copy-done"):
                    _check_shape(instruction, computation, shapes)
                    passed.add((case, operands))
                if opcode == "rng" or not random.isdisjoint(calls):
                    if calls and opcode not in _MAY_DRAW:
                        raise UnsupportedModule(
                            "the computation that it calls contains rng, which is not supported there"
                        )
                    random.add(computation)
                if is_external(instruction) or not calling_out.isdisjoint(calls):
                    if calls and opcode not in _CONTROL_FLOW:
                        raise UnsupportedModule("the computation that it calls cannot make a call through the FFI")
                    calling_out.add(computation)
                size += 1
                for callee in calls:
                    size += inlined_size[callee]
                    depth = max(depth, nesting[callee] + (opcode not in _INLINED))
                if size > limits.INSTRUCTIONS:
                    raise ModuleTooLarge(f"inlining its calls exceeds the limit of {limits.INSTRUCTIONS} instructions")
                if depth > limits.NESTING:
                    raise ModuleTooLarge(f"computations nest deeper than the limit of {limits.NESTING}")
            except ModuleError as error:
                raise in_instruction(error, instruction.name, opcode, computation.name) from None
        inlined_size[computation], nesting[computation] = size, depth


def _check_shape(instruction: Instruction, computation: Computation, shapes: ShapeChecker) -> None:
    shapes.check(instruction.shape)
    inferred = infer(instruction)
    try:
        expect(instruction.shape, inferred, "its shape")
    except ModuleError as error:
        raise blaming(error, GraphPlace(computation.name, instruction.name, is_shape=True)) from None


def _check_calling_convention(module: Module, shapes: ShapeChecker) -> None:
    for shape in (*module.parameter_shapes, module.result_shape):
        shapes.check(shape)
    try:
        signature(module.entry, module.parameter_shapes, module.result_shape)
    except InvalidModule as error:
        place = GraphPlace(word="entry_computation_layout")
        raise located(error, "it does not match the module's entry_computation_layout", place) from None

    parameters = TupleShape(module.parameter_shapes)
    for alias in module.aliases:
        result = _leaf(module.result_shape, alias.result_path, "an alias's result")
        parameter = _leaf(parameters, (alias.parameter, *alias.parameter_path), "an alias's parameter")
        require(result.nbytes == parameter.nbytes, "a result {} cannot alias a parameter {}", result, parameter)
    for donor in module.donors:
        _leaf(parameters, (donor.parameter, *donor.parameter_path), "a donor")
    given = [(source.parameter, source.parameter_path) for source in module.aliases] + list(module.donors)
    require(len(set(given)) == len(given), "a parameter is aliased or donated twice")
    require(len({alias.result_path for alias in module.aliases}) == len(module.aliases), "a result is aliased twice")


def _leaf(shape: Shape, path: Sequence[int], what: str) -> ArrayShape:
    for index in path:
        if not isinstance(shape, TupleShape) or not 0 <= index < len(shape.elements):
            raise InvalidModule(f"{what} does not exist: {quoted(list(path))}")
        shape = shape.elements[index]
    if isinstance(shape, TupleShape):
        raise InvalidModule(f"{what} must be an array, not a tuple")
    return shape
