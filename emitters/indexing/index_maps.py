"""Index maps: which elements of its operands one element of an instruction reads.

A map takes a position in the instruction's result to a position in an operand. Fusion uses the maps to see how a
producer would be read, and the elemental emitter uses the same maps to generate code, so the two cannot disagree.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import TypeAlias

from emitters.hlo.module import Instruction
from emitters.indexing.algebra import (
    ZERO,
    Index,
    IndexVariable,
    Indices,
    add_indices,
    delinearize,
    linearize,
    of_atom,
    variables_for,
)
from emitters.indexing.sizes import keep_axes

Read: TypeAlias = tuple[Instruction, Indices]
"""An instruction, and the position of the element that is read from it."""
ClampedRead: TypeAlias = Callable[[Instruction, Indices, int], Index]
"""Reads the integer element of an instruction at a position, and returns it as an index clamped to [0, limit]."""


def _broadcast(instruction: Instruction, index: Indices) -> Indices:
    sizes = instruction.operands[0].array.dims
    return tuple(ZERO if size == 1 else index[axis] for axis, size in zip(instruction.attributes["dimensions"], sizes))


def _reshape(instruction: Instruction, index: Indices) -> Indices:
    return reshape_index(index, instruction.array.dims, instruction.operands[0].array.dims)


def _transpose(instruction: Instruction, index: Indices) -> Indices:
    placed = dict(zip(instruction.attributes["dimensions"], index))
    return tuple(placed[axis] for axis in range(len(index)))


def _reverse(instruction: Instruction, index: Indices) -> Indices:
    flipped, dims = instruction.attributes["dimensions"], instruction.array.dims
    return tuple(at * -1 + (dims[axis] - 1) if axis in flipped else at for axis, at in enumerate(index))


def _slice(instruction: Instruction, index: Indices) -> Indices:
    return tuple(at * stride + start for at, (start, _, stride) in zip(index, instruction.attributes["slice"]))


def _windows(instruction: Instruction, index: Indices) -> Indices:
    """Map the internal `windows` view, in which each dimension of the result walks an operand's `axis` by a `step`."""
    source = [ZERO] * instruction.operands[0].array.rank
    for at, (axis, step) in zip(index, instruction.attributes["walks"]):
        source[axis] += at * step
    return tuple(source)


VIEWS: dict[str, Callable[[Instruction, Indices], Indices]] = {
    "broadcast": _broadcast,
    "reshape": _reshape,
    "transpose": _transpose,
    "reverse": _reverse,
    "slice": _slice,
    "windows": _windows,
}
"""The index map of each opcode that only rearranges the elements of its one operand."""


def reshape_index(index: Indices, dims: Sequence[int], new_dims: Sequence[int]) -> Indices:
    """Return the position in `new_dims` that has the same row-major offset as `index` has in `dims`.

    The two shapes are cut into the shortest groups of dimensions that have equal sizes, and each group is mapped on its
    own. A dimension that both shapes share therefore keeps its index, with no division.
    """
    if dims == new_dims:
        return index
    result: list[Index] = []
    first = last = 0
    size = new_size = 1
    group: list[int] = []
    for extent in new_dims:
        if extent == 1 and not group:
            result.append(ZERO)
            continue
        group.append(extent)
        new_size *= extent
        while size < new_size:
            size, last = size * dims[last], last + 1
        if size == new_size:
            position = index[first] if last == first + 1 else linearize(index[first:last], dims[first:last])
            result += delinearize(position, group)
            first, group = last, []
    return tuple(result)


def slice_starts(
    operand: Instruction, sizes: Sequence[int], starts: Sequence[Instruction], read: ClampedRead
) -> Indices:
    """Return the first position of a dynamic slice of `sizes`, clamped so that the slice lies inside `operand`."""
    limits = [extent - size for extent, size in zip(operand.array.dims, sizes)]
    return tuple(read(start, (), limit) if limit else ZERO for start, limit in zip(starts, limits))


def _dynamic_slice(instruction: Instruction, index: Indices, read: ClampedRead) -> Indices:
    operand, *starts = instruction.operands
    return add_indices(index, slice_starts(operand, instruction.array.dims, starts, read))


def _gather(instruction: Instruction, index: Indices, read: ClampedRead) -> Indices:
    """Map a `gather`: the offset within the window, plus the window's start, which is clamped so that it fits."""
    operand, starts = instruction.operands
    numbers = instruction.attributes
    batch = [at for axis, at in enumerate(index) if axis not in numbers["offset_dims"]]
    source = window_offsets(
        [index[axis] for axis in numbers["offset_dims"]],
        batch,
        numbers["collapsed_slice_dims"],
        dict(zip(numbers["operand_batching_dims"], numbers["start_indices_batching_dims"])),
        numbers["index_vector_dim"],
    )
    for component, axis in enumerate(numbers["start_index_map"]):
        if limit := operand.array.dims[axis] - max(1, numbers["slice_sizes"][axis]):
            source[axis] += read(starts, start_position(starts, batch, numbers["index_vector_dim"], component), limit)
    return tuple(source)


DYNAMIC_VIEWS: dict[str, Callable[[Instruction, Indices, ClampedRead], Indices]] = {
    "dynamic-slice": _dynamic_slice,
    "gather": _gather,
}
"""The index map of each opcode that reads its first operand at positions which its other operands give."""


def window_offsets(
    window: Sequence[Index], batch: Sequence[Index], dropped: Sequence[int], batching: dict[int, int], vector_dim: int
) -> list[Index]:
    """Return the position in a gather's or a scatter's operand, before the start indices are added.

    `window` is the position inside one window, and `batch` says which window. A window does not extend along the
    `dropped` axes. `batching` pairs axes of the operand with the axes of the start indices that they follow.
    """
    fixed = dict.fromkeys(dropped, ZERO)
    # `batch` has no entry for `vector_dim`, so the later axes of the start indices come one place earlier in it.
    fixed |= {axis: batch[paired - (paired > vector_dim)] for axis, paired in batching.items()}
    offsets = iter(window)
    return [fixed[axis] if axis in fixed else next(offsets) for axis in range(len(window) + len(fixed))]


def start_position(starts: Instruction, batch: Sequence[Index], vector_dim: int, component: int) -> Indices:
    """Return the position in `starts` of one `component` of the start index of the window `batch`."""
    if vector_dim == starts.array.rank:
        return tuple(batch)
    return (*batch[:vector_dim], ZERO + component, *batch[vector_dim:])


def pad_position(instruction: Instruction, index: Indices) -> tuple[Indices, list[int]]:
    """Return where an element of a `pad` lies in the dilated operand, and the dilation of each axis.

    The dilated operand is the operand with its interior padding, but without the padding at its edges.
    """
    padding = instruction.attributes["padding"]
    return tuple(at - low for at, (low, _, _) in zip(index, padding)), [interior + 1 for _, _, interior in padding]


def concatenated_operands(instruction: Instruction) -> list[tuple[Instruction, int]]:
    """Return each operand of a `concatenate`, with the offset at which it starts in the result."""
    (axis,), start, result = instruction.attributes["dimensions"], 0, []
    for operand in instruction.operands:
        result.append((operand, start))
        start += operand.array.dims[axis]
    return result


def replace_position(index: Indices, axis: int, position: Index) -> Indices:
    """Return `index` with `position` in place of its entry for `axis`."""
    return (*index[:axis], position, *index[axis + 1 :])


def window_extents(instruction: Instruction) -> list[int]:
    """Return how many elements a `reduce` or a `reduce-window` combines along each dimension of its operand."""
    if instruction.opcode == "reduce-window":
        return [dimension.size for dimension in instruction.attributes["window"]]
    return keep_axes(instruction.operands[0].array.dims, instruction.attributes["dimensions"])


def window_position(instruction: Instruction, index: Indices, within: Indices) -> tuple[Indices, list[int]]:
    """Return where an element of a reduction's window lies in the dilated operand, and the dilation of each axis.

    `index` is the position of the result, and `within` is the position inside that result's window.
    """
    if instruction.opcode == "reduce":
        kept, reduced = iter(index), instruction.attributes["dimensions"]
        return tuple(at if axis in reduced else next(kept) for axis, at in enumerate(within)), [1] * len(within)
    window = instruction.attributes["window"]
    position = tuple(at * w.stride + step * w.window_dilation - w.low for at, step, w in zip(index, within, window))
    return position, [w.base_dilation for w in window]


def undilate(position: Indices, dilation: Sequence[int]) -> Indices:
    """Return the position in an operand for a `position` in the operand dilated by `dilation`."""
    return tuple(at if factor == 1 else at // factor for at, factor in zip(position, dilation))


def reads(instruction: Instruction, index: Indices) -> Iterator[Read]:
    """Yield every element that the element of `instruction` at `index` reads.

    A new variable stands for each index that comes from data, and for each axis of a reduction's window.
    """
    opcode, operands = instruction.opcode, instruction.operands
    if opcode in VIEWS:
        yield operands[0], VIEWS[opcode](instruction, index)
    elif opcode in DYNAMIC_VIEWS:
        starts: list[Read] = []

        def unknown(source: Instruction, at: Indices, limit: int) -> Index:
            starts.append((source, at))
            return of_atom(
                IndexVariable(0, limit, inputs=frozenset().union(*(position.variables() for position in at)))
            )

        yield operands[0], DYNAMIC_VIEWS[opcode](instruction, index, unknown)
        yield from starts
    elif opcode == "pad":
        yield operands[0], undilate(*pad_position(instruction, index))
        yield operands[1], ()
    elif opcode == "concatenate":
        (axis,) = instruction.attributes["dimensions"]
        yield from (
            (operand, replace_position(index, axis, index[axis] - start))
            for operand, start in concatenated_operands(instruction)
        )
    else:
        if opcode in ("reduce", "reduce-window"):
            index = undilate(*window_position(instruction, index, variables_for(window_extents(instruction))))
        for operand in operands:
            is_scalar = opcode != "get-tuple-element" and not operand.array.dims
            yield operand, () if is_scalar else index
