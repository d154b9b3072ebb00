"""Turns a choice between updated versions of one array into updates that are made or not.

Programs write `where(accepted, x.at[i].set(y), x)`, and `vmap` does that to all the state of a `while`.
"""

from emitters.hlo.builder import HloArray, operands_of
from emitters.hlo.module import Instruction
from emitters.passes.rewrite import Replacement, Rules
from emitters.passes.sparse.windows import ScatterWindows, SliceWindow, update_of

_LONGEST_CHAIN = 8
_SMALLEST_ARRAY = 64
_LEAST_SPARSITY = 4
"""The array must have this many elements for each one that is updated."""


def _select_updates(select: Instruction) -> Replacement:
    mask, on_true, on_false = operands_of(select)
    if select.array.size < _SMALLEST_ARRAY or mask.instruction.opcode != "broadcast":
        return None
    if_true, if_false = _history(on_true.instruction), _history(on_false.instruction)
    base = next((version for version in if_true if version in if_false), None)
    if base is None:
        return None
    condition = HloArray(mask.instruction.operands[0])
    opposite = (~condition).broadcast(mask.dims, mask.instruction.attributes["dimensions"])
    updates = [*((each, mask) for each in if_true[base]), *((each, opposite) for each in if_false[base])]
    if _LEAST_SPARSITY * sum(update.values.instruction.array.size for update, _ in updates) > select.array.size:
        return None
    result: HloArray | None = HloArray(base)
    for update, is_made in updates:
        result = result and update.apply_where(result, is_made)
    return result


def _history(value: Instruction) -> dict[Instruction, list[SliceWindow | ScatterWindows]]:
    """Return the versions of an array from `value` backward, each with the updates that turn it into `value`."""
    versions: dict[Instruction, list[SliceWindow | ScatterWindows]] = {value: []}
    while len(versions) <= _LONGEST_CHAIN and value.opcode != "pad" and (update := update_of(value)):
        versions[update.target.instruction] = [update, *versions[value]]
        value = update.target.instruction
    return versions


SELECTED_UPDATES: Rules = {"select": [_select_updates]}
