"""The rewrite rules that put a `scatter` in the forms which the CPU's schedule runs best."""

import math

from emitters.hlo.builder import instructions, operands_of
from emitters.hlo.module import Instruction
from emitters.kernel.updates import ScatterBatches
from emitters.passes.rewrite import Replacement

_FILLED_SLICES = range(64, (1 << 19) + 1)
"""The numbers of elements that fill several vectors, and yet stay in cache."""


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
