"""The rewrite rules that put a `scatter` in the forms which the CPU's schedule runs best."""

import functools
import math
import operator

from emitters.hlo.builder import instructions, operands_of, pack, tuple_shape, unpack, where
from emitters.hlo.module import Instruction
from emitters.hlo.shapes import S32, S64
from emitters.kernel.updates import ScatterBatches, scatter_window_dims
from emitters.passes.rewrite import Replacement

_FEWEST_USES_OF_A_START = 8
_FILLED_SLICES = range(64, (1 << 19) + 1)
"""The numbers of elements that fill several vectors, and yet stay in cache."""


def flatten_starts(scatter: Instruction) -> Replacement:
    """Merge the last axes of a target that the start indices address, if each start serves many far-apart elements.

    The coordinates are then checked and combined into an offset once, and not again for each of those elements.
    """
    numbers, count = scatter.attributes, len(scatter.operands) // 2
    targets, starts, updates = (
        operands_of(scatter)[:count],
        operands_of(scatter)[count],
        operands_of(scatter)[count + 1 :],
    )
    dims, indexed = targets[0].dims, numbers["scatter_dims_to_operand_dims"]
    first = len(dims) - len(indexed)
    are_last = sorted(indexed) == list(range(first, len(dims))) and set(indexed) <= set(numbers["inserted_window_dims"])
    is_plain = numbers["index_vector_dim"] == starts.rank - 1 and starts.element in (S32, S64)
    if len(indexed) < 2 or not are_last or not is_plain or not 0 < math.prod(dims[first:]) < 1 << 31:
        return None
    if (
        math.prod(ScatterBatches.of(scatter).dims) < 2
        or math.prod(scatter_window_dims(scatter)) < _FEWEST_USES_OF_A_START
    ):
        return None
    coordinates = [(starts[..., number : number + 1], axis) for number, axis in enumerate(indexed)]
    offset = functools.reduce(operator.add, (at * math.prod(dims[axis + 1 :]) for at, axis in coordinates))
    fits = functools.reduce(operator.and_, ((at >= 0) & (at < dims[axis]) for at, axis in coordinates))
    merged = [target.reshape((*dims[:first], math.prod(dims[first:]))) for target in targets]
    inserted = tuple(axis for axis in numbers["inserted_window_dims"] if axis <= first)
    attributes = {**numbers, "inserted_window_dims": inserted, "scatter_dims_to_operand_dims": (first,)}
    operands = instructions([*merged, where(fits, offset, -1), *updates])
    results = unpack(Instruction("scatter", tuple_shape(merged), operands, attributes, scatter.calls))
    return pack([result.reshape(dims) for result in results])


def leading_windows_as_batches(instruction: Instruction) -> Replacement:
    """Turn the whole axes that a scatter's windows span before the last indexed axis into batch dimensions.

    The elements of such a window lie far apart. As batches they are walked in the order of memory, and by several
    threads. `vmap` makes these windows when only the updates are mapped.
    """
    *targets, starts = operands_of(instruction)[: len(instruction.calls[0].root.operands) + 1]
    updates, numbers = operands_of(instruction)[len(targets) + 1 :], instruction.attributes
    indexed, dims = numbers["scatter_dims_to_operand_dims"], targets[0].dims
    dropped = (*numbers["inserted_window_dims"], *numbers["input_batching_dims"])
    spanned = dict(zip(numbers["update_window_dims"], (axis for axis in range(len(dims)) if axis not in dropped)))
    moved = [
        at
        for at, axis in spanned.items()
        if axis not in indexed and axis < max(indexed, default=0) and updates[0].dims[at] == dims[axis] > 1
    ]
    batches = math.prod(size for at, size in enumerate(updates[0].dims) if at not in spanned)
    if not moved or batches < 2:
        return None
    order = [*moved, *(at for at in range(updates[0].rank) if at not in moved)]
    repeated = starts.broadcast_to([*(updates[0].dims[at] for at in moved), *starts.dims])
    attributes = {
        **numbers,
        "update_window_dims": tuple(order.index(at) for at in spanned if at not in moved),
        "input_batching_dims": (*map(spanned.get, moved), *numbers["input_batching_dims"]),
        "scatter_indices_batching_dims": (
            *range(len(moved)),
            *(axis + len(moved) for axis in numbers["scatter_indices_batching_dims"]),
        ),
        "index_vector_dim": numbers["index_vector_dim"] + len(moved),
    }
    operands = instructions([*targets, repeated, *(update.transpose(order) for update in updates)])
    return Instruction("scatter", instruction.shape, operands, attributes, instruction.calls)


def fill_in_kernel(scatter: Instruction) -> Replacement:
    """Have a scatter into a constant fill its own result, a batch at a time, so that each batch is still in cache.

    With the attribute `fills`, a scatter reads its target like any other operand, and does not update it in place.
    """
    target, batches = scatter.operands[0], ScatterBatches.of(scatter)
    is_constant = target.opcode == "broadcast" and not target.operands[0].array.dims
    if not is_constant or len(scatter.operands) != 3 or "fills" in scatter.attributes or math.prod(batches.dims) < 2:
        return None
    if target.array.size // math.prod(batches.independent_dims) not in _FILLED_SLICES:
        return None
    return Instruction("scatter", scatter.shape, scatter.operands, {**scatter.attributes, "fills": True}, scatter.calls)
