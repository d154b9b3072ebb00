"""Splits off the parts of a module that depend on its weights alone, so that a caller can run those once.

A parameter is *steady* if the caller expects it to be the same in most calls, and so is any value that is computed from
steady parameters alone. A *preparation* is a small module that computes one steady value, such as a packed matrix or
the scale of a batch norm. The main module takes each prepared value as a further parameter. All are plain HLO.

Each value has a preparation of its own, which does not depend on the size of the input. So equal layers share one
compile, and all the shapes that a model is called with can share one copy of its packed weights.
"""

from collections.abc import Callable, Collection
from typing import NamedTuple

from emitters.cpu.matmul.packed_filters import packed_filter
from emitters.cpu.matmul.prepacking import packed_weights
from emitters.hlo.builder import HloArray, parameter
from emitters.hlo.module import Computation, Instruction, Module, post_order
from emitters.hlo.shapes import ArrayShape
from emitters.indexing.index_maps import VIEWS
from emitters.machine import Machine
from emitters.passes.substitution import substitute, with_operands


class Preparation(NamedTuple):
    module: Module
    sources: tuple[int, ...]
    """The parameters of the main module that it takes, by number."""


def split(module: Module, steady: Collection[int], machine: Machine) -> tuple[Module, list[Preparation]]:
    """Return the main module, and the preparation for each parameter that it has gained."""
    parameters = module.entry.parameters
    weights = _Weights([parameters[number] for number in steady])
    packed: set[Instruction] = set()
    new: dict[Instruction, Instruction] = {}
    for old in module.entry.instructions():
        new[old] = with_operands(old, new)
        if weights.read_by(new[old]) is None and (found := _packing(new[old], weights, machine)):
            position, stored, view = found
            operand = view(stored).instruction
            # The view reads a quantised weight's scales from copies in the packed layout, which are kept too.
            copies = (each for each in post_order([operand], lambda user: user.operands) if each.opcode == "copy")
            packed.update([stored.instruction, *copies])
            new[old] = with_operands(new[old], {new[old].operands[position]: operand})

    def is_prepared(value: Instruction) -> bool:
        return value.opcode != "parameter" and (value in packed or _is_worth_keeping(value, weights.read_by(value)))

    root = new[module.entry.root]
    values = list(filter(is_prepared, post_order([root], lambda value: () if is_prepared(value) else value.operands)))
    added = {value: parameter(number, value.shape) for number, value in enumerate(values, len(parameters))}
    (root,) = substitute([root], added | dict(zip(parameters, parameters)))
    shapes = (*module.parameter_shapes, *(value.shape for value in values))
    entry = Computation((*parameters, *added.values()), root)
    main = Module(entry, shapes, module.result_shape, module.aliases, module.donors, module.name)
    return main, [_preparation(value, module) for value in values]


class _Weights:
    """Knows which steady parameters each value is computed from."""

    def __init__(self, steady: list[Instruction]) -> None:
        self._read: dict[Instruction, frozenset[Instruction] | None] = {each: frozenset([each]) for each in steady}

    def read_by(self, value: Instruction) -> frozenset[Instruction] | None:
        """Return the parameters that a steady value reads, or None for a value that is not steady."""
        read = self._read
        if value not in read:
            for each in post_order([value], lambda user: () if user in read else user.operands):
                if each not in read:
                    parts = [part for operand in each.operands if (part := read[operand]) is not None]
                    varies = len(parts) < len(each.operands) or each.opcode in ("parameter", "rng", "opt-barrier")
                    read[each] = None if varies else frozenset().union(*parts)
        return read[value]


def _packing(
    product: Instruction, weights: _Weights, machine: Machine
) -> tuple[int, HloArray, Callable[[HloArray], HloArray]] | None:
    """Return the position of an operand that is better packed, the array to store, and what reads that array back."""
    if product.opcode == "convolution" and weights.read_by(product.operands[1]):
        found = packed_filter(product, machine)
        return found and (1, *found)
    for position in (1, 0) if product.opcode == "dot" else ():
        if weights.read_by(product.operands[position]) and (found := packed_weights(product, position, machine)):
            return position, *found
    return None


def _is_worth_keeping(value: Instruction, sources: frozenset[Instruction] | None) -> bool:
    """Return whether a value is quicker to read than to compute, because it takes fewer bytes than its `sources`.

    A part of a weight, such as the positions' embeddings for one length, would have to be kept for each length.
    """
    if not sources or value.opcode in VIEWS or not isinstance(value.shape, ArrayShape):
        return False
    is_whole = value.shape.size >= max(source.array.size for source in sources)
    return is_whole and value.shape.nbytes < sum(source.array.nbytes for source in sources)


def _preparation(value: Instruction, module: Module) -> Preparation:
    sources = [each for each in post_order([value], lambda user: user.operands) if each.opcode == "parameter"]
    numbers = tuple(source.attributes["number"] for source in sources)
    own = {source: parameter(number, source.shape) for number, source in enumerate(sources)}
    entry = Computation(tuple(own.values()), substitute([value], own)[0])
    shapes = tuple(module.parameter_shapes[number] for number in numbers)
    return Preparation(Module(entry, shapes, value.shape, name="prepare_weights"), numbers)
