"""Which elements of its operands an element of an instruction reads. Fusion and the emitters share these maps."""

from collections.abc import Callable, Iterator, Sequence
from typing import TypeAlias

from emitters.hlo.module import Instruction
from emitters.indexing.algebra import (
    ZERO,
    Index,
    Indices,
    Symbol,
    add_indices,
    delinearize,
    linearize,
    of_atom,
    variables_for,
)
from emitters.indexing.sizes import keep_axes

Read: TypeAlias = tuple[Instruction, Indices]
ClampedRead: TypeAlias = Callable[[Instruction, Indices, int], Index]
"""Reads an integer element and clamps it to [0, limit]."""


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
    """An internal view: each dimension of the result walks one `axis` of the operand by its `step`."""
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
"""The instructions that only rearrange their one operand."""


def reshape_index(index: Indices, dims: Sequence[int], new_dims: Sequence[int]) -> Indices:
    """The same row-major position in another shape. Dimensions that both shapes keep do not mix with the rest."""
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
    """The corner of a dynamic slice, moved so that the slice fits."""
    limits = [extent - size for extent, size in zip(operand.array.dims, sizes)]
    return tuple(read(start, (), limit) if limit else ZERO for start, limit in zip(starts, limits))


def _dynamic_slice(instruction: Instruction, index: Indices, read: ClampedRead) -> Indices:
    operand, *starts = instruction.operands
    return add_indices(index, slice_starts(operand, instruction.array.dims, starts, read))


def _gather(instruction: Instruction, index: Indices, read: ClampedRead) -> Indices:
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
"""The instructions that rearrange their first operand as the others say."""


def window_offsets(
    window: Sequence[Index], batch: Sequence[Index], dropped: Sequence[int], batching: dict[int, int], vector_dim: int
) -> list[Index]:
    """A gather's or a scatter's index into its operand, before the start indices are added."""
    fixed = dict.fromkeys(dropped, ZERO)
    fixed |= {axis: batch[paired - (paired > vector_dim)] for axis, paired in batching.items()}
    offsets = iter(window)
    return [fixed[axis] if axis in fixed else next(offsets) for axis in range(len(window) + len(fixed))]


def start_position(starts: Instruction, batch: Sequence[Index], vector_dim: int, component: int) -> Indices:
    """Where one component of a start index is kept."""
    if vector_dim == starts.array.rank:
        return tuple(batch)
    return (*batch[:vector_dim], ZERO + component, *batch[vector_dim:])


def unpadded(instruction: Instruction, index: Indices) -> tuple[Indices, list[int]]:
    """For a `pad`, the position in its operand with the interior padding still in, and that dilation."""
    padding = instruction.attributes["padding"]
    return tuple(at - low for at, (low, _, _) in zip(index, padding)), [interior + 1 for _, _, interior in padding]


def pieces(instruction: Instruction) -> list[tuple[Instruction, int]]:
    """The operands of a `concatenate`, each with where it starts."""
    (axis,), start, result = instruction.attributes["dimensions"], 0, []
    for operand in instruction.operands:
        result.append((operand, start))
        start += operand.array.dims[axis]
    return result


def replace_position(index: Indices, axis: int, position: Index) -> Indices:
    return (*index[:axis], position, *index[axis + 1 :])


def window_extents(instruction: Instruction) -> list[int]:
    """How many elements a `reduce` or a `reduce-window` combines, by dimension of its operand."""
    if instruction.opcode == "reduce-window":
        return [dimension.size for dimension in instruction.attributes["window"]]
    return keep_axes(instruction.operands[0].array.dims, instruction.attributes["dimensions"])


def window_position(instruction: Instruction, index: Indices, within: Indices) -> tuple[Indices, list[int]]:
    """The position of one element of a window in the dilated operand, and that dilation."""
    if instruction.opcode == "reduce":
        kept, reduced = iter(index), instruction.attributes["dimensions"]
        return tuple(at if axis in reduced else next(kept) for axis, at in enumerate(within)), [1] * len(within)
    window = instruction.attributes["window"]
    position = tuple(at * w.stride + step * w.window_dilation - w.low for at, step, w in zip(index, within, window))
    return position, [w.base_dilation for w in window]


def undilated(position: Indices, dilation: Sequence[int]) -> Indices:
    return tuple(at if factor == 1 else at // factor for at, factor in zip(position, dilation))


def reads(instruction: Instruction, index: Indices) -> Iterator[Read]:
    """Everything that one element reads, with a new variable for each index that is not known until it runs."""
    opcode, operands = instruction.opcode, instruction.operands
    if opcode in VIEWS:
        yield operands[0], VIEWS[opcode](instruction, index)
    elif opcode in DYNAMIC_VIEWS:
        starts: list[Read] = []

        def unknown(source: Instruction, at: Indices, limit: int) -> Index:
            starts.append((source, at))
            return of_atom(Symbol(0, limit, inputs=frozenset().union(*(position.variables() for position in at))))

        yield operands[0], DYNAMIC_VIEWS[opcode](instruction, index, unknown)
        yield from starts
    elif opcode == "pad":
        yield operands[0], undilated(*unpadded(instruction, index))
        yield operands[1], ()
    elif opcode == "concatenate":
        (axis,) = instruction.attributes["dimensions"]
        yield from (
            (operand, replace_position(index, axis, index[axis] - start)) for operand, start in pieces(instruction)
        )
    else:
        if opcode in ("reduce", "reduce-window"):
            index = undilated(*window_position(instruction, index, variables_for(window_extents(instruction))))
        yield from (
            (operand, index if opcode == "get-tuple-element" or operand.array.dims else ()) for operand in operands
        )
