"""HLO's gather and scatter in the few forms that PyTorch's indexing needs, and the checks on their indices."""

import math
from collections.abc import Sequence

from emitters.aten.table import Call, along, replaced
from emitters.hlo.builder import HloArray, computation, elementwise, full, operation, stack, where
from emitters.hlo.module import Instruction
from emitters.hlo.shapes import S64

_REARRANGEMENTS = ("broadcast", "reshape", "reverse", "slice", "transpose")


def in_range(
    call: Call, index: HloArray, size: int, wraps: bool = False, error: type[Exception] = IndexError
) -> HloArray:
    """Have the run check an index into `size` positions. If it `wraps`, a negative one counts from the end."""
    least, greatest = _bounds(index.instruction)
    index = index.convert(S64)
    if least < 0 and wraps:
        index = where(index < 0, index + size, index)
    if least < 0 or greatest >= size:
        call.check((index < 0) | (index >= size), error, f"index out of range in {call.node.target}")
    return index


def _bounds(index: Instruction) -> tuple[float, float]:
    """Return bounds on an index that counts up or is constant. Positions are like that, and so need no check."""
    while index.opcode in _REARRANGEMENTS:
        index = index.operands[0]
    if index.opcode == "iota":
        return 0, index.array.dims[index.attributes["iota_dimension"]] - 1
    if index.opcode == "constant" and index.array.size:
        return int(index.attributes["literal"].min()), int(index.attributes["literal"].max())
    if index.opcode == "add" and index.array.element is S64:
        (low, high), (other_low, other_high) = map(_bounds, index.operands)
        return low + other_low, high + other_high
    return -math.inf, math.inf


def _is_count(index: HloArray) -> bool:
    """Return whether an index lists 0, 1, 2 and so on."""
    source = index.instruction
    while source.opcode == "reshape":
        source = source.operands[0]
    return source.opcode == "iota" and source.array.rank == 1


def take(x: HloArray, axis: int, index: HloArray) -> HloArray:
    """Return `x` with the dimensions of `index` in place of `axis`."""
    dims, count = replaced(x.dims, axis, *index.dims), math.prod(index.dims)
    if 0 in x.dims:
        return full(x.element, dims, 0)
    if _is_count(index) and count <= x.dims[axis]:
        return along(x, axis, slice(count)).reshape(dims)
    return gather(x, [axis], [index], axis)


def gather(x: HloArray, axes: Sequence[int], indices: Sequence[HloArray], at: int) -> HloArray:
    """Index some axes by arrays of one shape, whose dimensions go in the result from position `at`."""
    batch, kept = indices[0].dims, [size for axis, size in enumerate(x.dims) if axis not in axes]
    dims = (*kept[:at], *batch, *kept[at:])
    if 0 in x.dims:
        return full(x.element, dims, 0)
    return operation(
        "gather",
        x.element,
        dims,
        x,
        _vectors(indices),
        offset_dims=(*range(at), *range(at + len(batch), len(dims))),
        collapsed_slice_dims=tuple(axes),
        start_index_map=tuple(axes),
        operand_batching_dims=(),
        start_indices_batching_dims=(),
        index_vector_dim=len(batch),
        slice_sizes=tuple(1 if axis in axes else size for axis, size in enumerate(x.dims)),
    )


def gather_along(x: HloArray, axis: int, index: HloArray) -> HloArray:
    """Pick one position along `axis` for each element of `index`, whose other dimensions are those of `x`."""
    if 0 in x.dims:
        return full(x.element, index.dims, 0)
    others = replaced(range(x.rank), axis)
    return operation(
        "gather",
        x.element,
        index.dims,
        x,
        _vectors([index]),
        offset_dims=(),
        collapsed_slice_dims=(axis,),
        start_index_map=(axis,),
        operand_batching_dims=others,
        start_indices_batching_dims=others,
        index_vector_dim=x.rank,
        slice_sizes=(1,) * x.rank,
    )


def scatter(
    x: HloArray, axes: Sequence[int], indices: Sequence[HloArray], at: int, updates: HloArray, opcode: str | None
) -> HloArray:
    """Write `updates` where `gather` would read them. They replace what is there, or combine with it by `opcode`."""
    window = (*range(at), *range(at + indices[0].rank, updates.rank))
    return _scatter(x, axes, indices, updates, opcode, window, ())


def scatter_along(x: HloArray, axis: int, index: HloArray, updates: HloArray, opcode: str | None) -> HloArray:
    """Write `updates` where `gather_along` would read them."""
    return _scatter(x, [axis], [index], updates, opcode, (), replaced(range(x.rank), axis))


def _scatter(
    x: HloArray,
    axes: Sequence[int],
    indices: Sequence[HloArray],
    updates: HloArray,
    opcode: str | None,
    window: tuple[int, ...],
    batching: tuple[int, ...],
) -> HloArray:
    if 0 in x.dims or 0 in updates.dims:
        return x
    combiner = computation(lambda old, new: elementwise(opcode, old, new) if opcode else new, [x.element] * 2)
    return operation(
        "scatter",
        x.element,
        x.dims,
        x,
        _vectors(indices),
        updates,
        calls=(combiner,),
        update_window_dims=window,
        inserted_window_dims=tuple(axes),
        scatter_dims_to_operand_dims=tuple(axes),
        input_batching_dims=batching,
        scatter_indices_batching_dims=batching,
        index_vector_dim=indices[0].rank,
    )


def _vectors(indices: Sequence[HloArray]) -> HloArray:
    first = indices[0]
    return stack(indices, first.rank) if len(indices) > 1 else first.reshape((*first.dims, 1))
