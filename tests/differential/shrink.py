"""Makes a failing case smaller while it keeps failing."""

import dataclasses

from emitters.hlo import builder as b
from emitters.hlo.module import Computation, Instruction, Module, post_order
from emitters.hlo.shapes import ArrayShape, TupleShape
from tests.differential.generator import Case
from tests.reference import evaluate


def shrink(case, fails):
    """Return the smallest case that the simplifications reach while `fails` stays true."""
    progress = True
    while progress:
        progress = False
        for simplifications in (_plain_conventions, _single_results, _fewer_results, _cuts):
            while smaller := next(filter(fails, simplifications(case)), None):
                case, progress = smaller, True
    return case


def _plain_conventions(case):
    """Yield the case without its donations, and then without its layouts too."""
    module = case.module
    if module.aliases or module.donors:
        yield case._replace(module=dataclasses.replace(module, aliases=(), donors=()))
    plain = _plain_module(module.entry)
    if (plain.parameter_shapes, plain.result_shape) != (module.parameter_shapes, module.result_shape):
        yield case._replace(module=plain)


def _plain_module(entry):
    return Module(entry, tuple(parameter.shape for parameter in entry.parameters), entry.root.shape)


def _intermediates(case):
    """Return the arrays that the entry computes, operands first.

    An array with a layout is left out, because it cannot be separated from the bitcast that reads it.
    """
    return [
        instruction
        for instruction in case.module.entry.instructions()
        if isinstance(instruction.shape, ArrayShape) and instruction.operands and not instruction.shape.layout
    ]


def _single_results(case):
    """Yield the case cut down to each one of its intermediate arrays."""
    for instruction in _intermediates(case):
        if case.module.entry.root.operands != (instruction,):
            yield _rebuilt(case, {None: instruction}, {})


def _fewer_results(case):
    """Yield the case without each one of its results."""
    results = dict(enumerate(case.module.entry.root.operands))
    for dropped in results if len(results) > 1 else ():
        yield _rebuilt(case, {index: x for index, x in results.items() if index != dropped}, {})


def _cuts(case):
    """Yield the case with each one of its instructions replaced by a parameter that has the same value."""
    entry, instructions = case.module.entry, _intermediates(case)
    everything = Computation(entry.parameters, b.pack([*map(b.HloArray, instructions)]))
    for instruction, value in reversed([*zip(instructions, evaluate(_plain_module(everything), *case.arguments))]):
        yield _rebuilt(case, dict(enumerate(entry.root.operands)), {instruction: value.copy()})


def _rebuilt(case, results, cut):
    """Return the case with other results, and with some instructions turned into parameters.

    `results` maps each result's old position, or None for a new result, to its instruction. `cut` maps each instruction
    that becomes a parameter to its value.
    """
    module = case.module
    values = dict(zip(module.entry.parameters, case.arguments)) | cut
    shapes = dict(zip(module.entry.parameters, module.parameter_shapes))
    new, inputs = {}, []
    for old in post_order(results.values(), lambda node: () if node in values else node.operands):
        if old in values:
            new[old] = b.parameter(len(inputs), old.shape)
            inputs.append(old)
        else:
            new[old] = Instruction(old.opcode, old.shape, tuple(map(new.get, old.operands)), old.attributes, old.calls)
    numbers = {old.attributes["number"]: number for number, old in enumerate(inputs) if old in shapes}
    positions = {(index,): (position,) for position, index in enumerate(results)}
    smaller = Module(
        Computation(tuple(map(new.get, inputs)), b.pack([b.HloArray(new[x]) for x in results.values()]), "main"),
        tuple(shapes.get(old, old.shape) for old in inputs),
        TupleShape(
            tuple(x.shape if index is None else module.result_shape.elements[index] for index, x in results.items())
        ),
        tuple(
            alias._replace(result_path=positions[alias.result_path], parameter=numbers[alias.parameter])
            for alias in module.aliases
            if alias.result_path in positions and alias.parameter in numbers
        ),
        tuple(
            donor._replace(parameter=numbers[donor.parameter]) for donor in module.donors if donor.parameter in numbers
        ),
    )
    return Case(smaller, [values[old] for old in inputs])
