"""HLO's gather and scatter in the few forms that PyTorch's indexing needs, and the checks on their indices."""

from collections.abc import Sequence

import numpy as np

from emitters.aten.known import as_progression, known_values
from emitters.aten.table import Call, along, replaced
from emitters.hlo.builder import HloArray, computation, elementwise, full, operation, stack, where
from emitters.hlo.shapes import S64


def in_range(
    call: Call, index: HloArray, size: int, wraps: bool = False, error: type[Exception] = IndexError
) -> HloArray:
    """Have the run check an index into `size` positions. If it `wraps`, a negative one counts from the end."""
    values, index = known_values(index), index.convert(S64)
    if values is not None and np.all((values >= 0) & (values < size)):
        return index
    index = where(index < 0, index + size, index) if wraps else index
    if "_unsafe_" not in str(call.node.target):  # PyTorch's decompositions vouch for the indices that they give those.
        call.check((index < 0) | (index >= size), error, f"index out of range in {call.node.target}")
    return index


def take(x: HloArray, axis: int, index: HloArray) -> HloArray:
    """Return `x` with the dimensions of `index` in place of `axis`."""
    if (progression := as_progression(index, x.dims[axis])) is None:
        return gather(x, [axis], [index], axis)
    places, repeats = progression
    part = along(x, axis, slice(places.start, places.stop, places.step))
    if repeats > 1:
        part = part.broadcast(replaced(x.dims, axis, len(places), repeats), replaced(range(x.rank + 1), axis + 1))
    return part.reshape(replaced(x.dims, axis, *index.dims))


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
