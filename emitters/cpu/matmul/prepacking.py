"""Packs a `matmul`'s right operand once, ahead of a loop that never changes it, as a recurrent network's weights.

The packed operand is an ordinary array, [batch..., vector of columns, k..., lane], of which the `matmul` is given a
view in the original shape. The schedule finds each vector of columns contiguous along k there, and reads it in place.
The layout depends only on the machine's lanes, so it suits every register tile.
"""

import math

from emitters.hlo.builder import HloArray, tuple_of
from emitters.hlo.module import Computation, Instruction
from emitters.indexing.sizes import ceil_div
from emitters.machine import Machine
from emitters.passes.dots import contiguous_axis, materialized, viewed_array
from emitters.passes.loops.counters import is_unchanged, trip_count
from emitters.passes.loops.state import with_state
from emitters.passes.rewrite import Replacement
from emitters.passes.substitution import substitute, with_operands

_FEWEST_TURNS = 4
_MOST_BYTES = 1 << 24
"""A larger operand comes from DRAM in any layout, so a second copy of it is not worth its memory."""
_MOST_CONVERTED_BYTES = 1 << 20
"""The same for an operand that is widened as it is packed, which then takes longer to load."""
_MOST_ROWS = 512
"""A product with more rows spends little of its time packing."""
_TILE_VECTORS = 4
"""The vectors of columns that it takes to keep the multipliers busy with one row."""


def packed(rhs: HloArray, batch: int, depth: int, lanes: int) -> HloArray:
    """Return the right operand of a `matmul` in the packed layout."""
    leading, n = rhs.dims[: batch + depth], math.prod(rhs.dims[batch + depth :])
    whole_vectors = rhs.reshape((*leading, n)).pad_to((*leading, ceil_div(n, lanes) * lanes))
    return materialized(whole_vectors.reshape((*leading, ceil_div(n, lanes), lanes)).move_axis(-2, batch))


def with_packed_operand(matmul: Instruction, lhs: Instruction, operand: HloArray) -> Instruction:
    """Return `matmul` with the left operand `lhs`, and with a right operand that `packed` has made."""
    batch, depth, dims = matmul.attributes["batch"], matmul.attributes["depth"], matmul.operands[1].array.dims
    vectors = operand.move_axis(batch, -2)
    columns = vectors.reshape((*dims[: batch + depth], math.prod(vectors.dims[-2:])))
    rhs = columns[..., : math.prod(dims[batch + depth :])].reshape(dims)
    return Instruction("matmul", matmul.shape, (lhs, rhs.instruction), {**matmul.attributes, "is_prepacked": True})


def prepacked_loop(loop: Instruction, machine: Machine) -> Replacement:
    """Return `loop` with the invariant right operands in its body packed before it, or None if there are none."""
    condition, body = loop.calls
    matmuls = [value for value in body.instructions() if value.opcode == "matmul" and _gains(value, machine)]
    if not matmuls or ((turns := trip_count(loop)) is not None and turns < _FEWEST_TURNS):
        return None
    given = {body.parameters[n]: value for n, value in enumerate(loop.operands) if is_unchanged(loop, n)}
    new: dict[Instruction, Instruction] = {}
    outside: dict[Instruction, Instruction] = {}
    for old in body.instructions():
        new[old] = with_operands(old, new)
        if old in matmuls and ((source := _source(old.operands[1])) in given or source.opcode == "constant"):
            lanes = machine.vector_bytes // old.array.element.size
            operand = packed(HloArray(old.operands[1]), old.attributes["batch"], old.attributes["depth"], lanes)
            (outside[operand.instruction],) = substitute([operand.instruction], given)
            new[old] = with_packed_operand(old, new[old.operands[0]], operand)
    if not outside:
        return None
    rebuilt = with_operands(loop, {}, (condition, Computation(body.parameters, new[body.root])))
    return tuple_of(with_state(rebuilt, range(len(loop.operands)), outside))


def _source(rhs: Instruction) -> Instruction:
    """Return the array that `rhs` is made from by rearranging it and changing its type."""
    source = viewed_array(rhs)
    return _source(source.operands[0]) if source.opcode == "convert" else source


def _gains(matmul: Instruction, machine: Machine) -> bool:
    """Return whether a `matmul` would be faster with its right operand packed."""
    rhs, batch, depth = matmul.operands[1], matmul.attributes["batch"], matmul.attributes["depth"]
    n, lanes = math.prod(rhs.array.dims[batch + depth :]), machine.vector_bytes // rhs.array.element.size
    m, source = math.prod(matmul.array.dims[batch:]) // n, _source(rhs)
    is_converted = source.array.element is not rhs.array.element
    if "is_prepacked" in matmul.attributes or m > _MOST_ROWS or rhs.array.size > source.array.size:
        return False
    if rhs.array.nbytes > (_MOST_CONVERTED_BYTES if is_converted else _MOST_BYTES):
        return False
    if contiguous_axis(rhs) < batch + depth:  # With few results, the lanes are better left to run along k.
        return n > 4 and m * n >= _TILE_VECTORS * lanes
    return n > 4 and (is_converted or n % lanes > 0 or n > _TILE_VECTORS * lanes)
