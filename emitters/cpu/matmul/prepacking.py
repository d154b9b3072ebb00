"""Packs a `matmul`'s right operand once, ahead of a loop that never changes it, as a recurrent network's weights.

The packed operand is an ordinary array, [batch..., vector of columns, k..., lane], of which the `matmul` is given a
view in the original shape. The schedule finds each vector of columns contiguous along k there, and reads it in place.
The layout depends only on the machine's lanes, so it suits every register tile.
"""

import math
from collections.abc import Container

from emitters.hlo.builder import HloArray
from emitters.hlo.module import Instruction
from emitters.indexing.sizes import ceil_div
from emitters.machine import Machine
from emitters.passes.dots import contiguous_axis, materialized, viewed_array
from emitters.passes.loops.counters import trip_count
from emitters.passes.loops.state import with_prepared_inputs
from emitters.passes.rewrite import Replacement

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

    def pack(matmul: Instruction, given: Container[Instruction]) -> tuple[Instruction, Instruction] | None:
        if matmul.opcode != "matmul" or not _gains(matmul, machine):
            return None
        lhs, rhs = matmul.operands
        if (source := _source(rhs)) not in given and source.opcode != "constant":
            return None
        lanes = machine.vector_bytes // matmul.array.element.size
        operand = packed(HloArray(rhs), matmul.attributes["batch"], matmul.attributes["depth"], lanes)
        return with_packed_operand(matmul, lhs, operand), operand.instruction

    turns = trip_count(loop)
    return with_prepared_inputs(loop, pack) if turns is None or turns >= _FEWEST_TURNS else None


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
