"""Packs a product's weights once: ahead of a loop that never changes them, or for all the calls that share them.

The packed operand is an ordinary array, [batch..., vector of columns, k, lane], of which the product is given a view in
the original shape. The schedule finds each vector of columns contiguous along k there, and reads it in place. The
layout depends only on the machine's lanes, so it suits every register tile and every number of rows.
"""

import math
from collections.abc import Container, Sequence

from emitters.cpu.matmul.narrow_weights import NIBBLES, View, from_words, in_words, is_repeated, narrow_form
from emitters.hlo.builder import HloArray, operation
from emitters.hlo.module import Instruction
from emitters.hlo.shapes import Kind
from emitters.indexing.algebra import variables_for
from emitters.indexing.footprint import Footprint
from emitters.indexing.sizes import ceil_div
from emitters.machine import Machine
from emitters.passes.dots import contiguous_axis, in_arithmetic_type, materialized, right_order, viewed_array
from emitters.passes.loops.counters import trip_count
from emitters.passes.loops.state import with_prepared_inputs
from emitters.passes.rewrite import Replacement

_LEAST_DEPTH, _FEWEST_COLUMNS = 8, 16
"""Weights with fewer steps of k, or fewer columns, are as fast where they lie."""
_FEWEST_TURNS = 4
_MOST_BYTES = 1 << 24
"""A larger operand comes from DRAM in any layout, so a second copy of it is not worth its memory."""
_MOST_CONVERTED_BYTES = 1 << 20
"""The same for an operand that is widened as it is packed, which then takes longer to load."""
_MOST_ROWS = 512
"""A product with more rows spends little of its time packing."""
_TILE_VECTORS = 4
"""The vectors of columns that it takes to keep the multipliers busy with one row."""


def packed_weights(dot: Instruction, operand: int, machine: Machine) -> tuple[HloArray, View] | None:
    """Return the array to store for a `dot`'s steady operand, and the function that makes the operand again from it.

    Both are plain HLO. Weights that are widened or dequantised are stored narrow, and the function then also reads
    their scales and zero points. It packs those that change along k, each under a `copy`, and a caller gains by storing
    those copies too. The result is None if packing would not pay.
    """
    weights, order = HloArray(dot.operands[operand]), right_order(dot, operand)
    batch, depth = len(dot.attributes["lhs_batch_dims"]), len(dot.attributes["lhs_contracting_dims"])
    dims = [weights.dims[axis] for axis in order]
    k, n = math.prod(dims[batch : batch + depth]), math.prod(dims[batch + depth :])
    if k < _LEAST_DEPTH or n < _FEWEST_COLUMNS or not dot.array.size or is_repeated(weights.instruction):
        return None
    if machine.is_gpu or dot.array.element.is_complex or weights.element.is_complex:
        return None
    form, lanes = narrow_form(weights), machine.vector_bytes // in_arithmetic_type(dot)[0].element.size
    has_nibbles = form.element.is_integer and form.element.bits == 4 and k % NIBBLES == 0
    stored = packed(form.array.convert(form.element).transpose(order), batch, depth, lanes)

    restored = [order.index(axis) for axis in range(len(order))]

    def packed_scales(scales: HloArray) -> HloArray:
        matrices = scales.transpose(order).reshape((*dims[:batch], k, n))
        if not (group := _group_length(matrices)):
            return scales
        firsts = matrices[..., ::group, :]
        kept = packed(firsts, batch, 1, lanes)
        kept = operation("copy", kept.element, kept.dims, kept)
        repeated = unpacked(kept, firsts.dims, batch, 1)[..., None, :].broadcast_to((*firsts.dims[:-1], group, n))
        return repeated.reshape(dims).transpose(restored)

    def view(array: HloArray) -> HloArray:
        array = from_words(array, batch + 1, form.element.kind is Kind.SIGNED) if has_nibbles else array
        return form.widen(unpacked(array, dims, batch, depth).transpose(restored), packed_scales)

    return in_words(stored, batch + 1) if has_nibbles else stored, view


def _group_length(scales: HloArray) -> int | None:
    """Return how many steps of k share each of the `scales` [batch..., k, n], if their columns would be gathered."""
    *batches, k, n = scales.dims
    source = viewed_array(scales.instruction)
    groups = source.array.size // (math.prod(batches) * n)
    if not 1 < groups < k or k % groups:
        return None
    *batch, group, step, column = variables_for((*batches, groups, k // groups, n))
    (position,) = Footprint.of([(scales.instruction, (*batch, group * (k // groups) + step, column))], [source]).loads
    return k // groups if position.stride(step.as_atom()) == 0 and position.stride(column.as_atom()) != 1 else None


def packed(rhs: HloArray, batch: int, depth: int, lanes: int) -> HloArray:
    """Return the right operand of a `matmul` in the packed layout."""
    leading, n = (*rhs.dims[:batch], math.prod(rhs.dims[batch : batch + depth])), math.prod(rhs.dims[batch + depth :])
    whole_vectors = rhs.reshape((*leading, n)).pad_to((*leading, ceil_div(n, lanes) * lanes))
    return whole_vectors.reshape((*leading, ceil_div(n, lanes), lanes)).move_axis(-2, batch)


def unpacked(array: HloArray, dims: Sequence[int], batch: int, depth: int) -> HloArray:
    """Return the view of a packed array that undoes `packed`, for an operand of `dims`."""
    vectors = array.move_axis(batch, -2)
    columns = vectors.reshape((*vectors.dims[:-2], math.prod(vectors.dims[-2:])))
    return columns[..., : math.prod(dims[batch + depth :])].reshape(dims)


def prepacked_loop(loop: Instruction, machine: Machine) -> Replacement:
    """Return `loop` with the invariant right operands in its body packed before it, or None if there are none."""

    def pack(matmul: Instruction, given: Container[Instruction]) -> tuple[Instruction, Instruction] | None:
        if matmul.opcode != "matmul" or not _gains(matmul, machine):
            return None
        lhs, rhs = matmul.operands
        if (source := _source(rhs)) not in given and source.opcode != "constant":
            return None
        lanes = machine.vector_bytes // matmul.array.element.size
        batch, depth = matmul.attributes["batch"], matmul.attributes["depth"]
        operand = materialized(packed(HloArray(rhs), batch, depth, lanes))
        operands = lhs, unpacked(operand, rhs.array.dims, batch, depth).instruction
        attributes = {**matmul.attributes, "is_prepacked": True}
        return Instruction("matmul", matmul.shape, operands, attributes), operand.instruction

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
