"""Rewrites the updates whose positions are constants, as in `x.at[1:-1].set(y)`, which JAX gives as scatters."""

from collections.abc import Sequence

from emitters.hlo.builder import HloArray, constant, elementwise, iota, operands_of, operation, pack, where
from emitters.hlo.module import Computation, Instruction, post_order
from emitters.hlo.shapes import PRED, S32, S64
from emitters.passes.constants import integer_of, integers_of
from emitters.passes.rewrite import Replacement, Rules

_TINY_WINDOW = 16
"""An update of at most this many elements becomes straight code, in which its position should be a constant."""
_FURTHEST_SEARCH = 200


def _static_scatter(scatter: Instruction) -> Replacement:
    """Turn a scatter of one window at a known place into a `dynamic-update-slice`, if the window is tiny or large.

    Any other stays a scatter, which reads its place from memory, so that updates of different rows share a kernel.
    """
    count, numbers = len(scatter.operands) // 2, scatter.attributes
    targets, updates = operands_of(scatter)[:count], operands_of(scatter)[count + 1 :]
    starts, dims, size = integers_of(scatter.operands[count]), targets[0].dims, scatter.operands[-1].array.size
    is_one_window = starts is not None and len(starts) == len(numbers["scatter_dims_to_operand_dims"]) > 0
    if starts is None or not is_one_window or numbers["input_batching_dims"] or not size:
        return None
    if _TINY_WINDOW < size < scatter.operands[0].array.size // 2 or not _is_elementwise(scatter.calls[0]):
        return None
    extents = (updates[0].dims[axis] for axis in numbers["update_window_dims"])
    window = [1 if axis in numbers["inserted_window_dims"] else next(extents) for axis in range(len(dims))]
    placed = dict(zip(numbers["scatter_dims_to_operand_dims"], starts))
    corner = [placed.get(axis, 0) for axis in range(len(dims))]
    if not all(0 <= start <= extent - length for start, length, extent in zip(corner, window, dims)):
        return pack(targets)  # A scatter skips a window that does not fit.
    old = [target[tuple(slice(start, start + length) for start, length in zip(corner, window))] for target in targets]
    new = _mapped(scatter.calls[0], [*old, *(update.reshape(window) for update in updates)])
    at = [constant(S64, start) for start in corner]
    return pack([operation("dynamic-update-slice", x.element, dims, x, y, *at) for x, y in zip(targets, new)])


def _is_elementwise(combiner: Computation) -> bool:
    """Return whether a scatter's combiner is plain arithmetic, as those of `set`, `add`, `mul`, `min` and `max` are."""
    plain = ("add", "and", "maximum", "minimum", "multiply", "or", "parameter", "subtract", "tuple", "xor")
    return all(instruction.opcode in plain for instruction in combiner.instructions())


def _mapped(combiner: Computation, arguments: Sequence[HloArray]) -> list[HloArray]:
    new = dict(zip(combiner.parameters, arguments))
    for scalar in combiner.instructions()[len(arguments) : -1]:
        operands = [new[operand] for operand in scalar.operands]
        new[scalar] = operation(scalar.opcode, operands[0].element, operands[0].dims, *operands)
    return [new[result] for result in combiner.root.operands]


def _update_out_of_place(instruction: Instruction) -> Replacement:
    """Turn an update that covers most of its target, and is computed from that target, into a choice for each element.

    In place, the update would first be stored whole and then copied. This way, a stencil's interior and its border are
    written in one pass.
    """
    target, update, *starts = operands_of(instruction)
    size, corner = instruction.operands[1].array.size, [integer_of(start.instruction) for start in starts]
    if None in corner or size <= _TINY_WINDOW or size < instruction.array.size // 2:
        return None
    if not _reads(update.instruction, target.instruction):
        return None
    padding, inside = [], constant(S32, 0).eq(0)
    for axis, (start, length, extent) in enumerate(zip(corner, update.dims, target.dims)):
        low = min(max(start or 0, 0), extent - length)
        padding.append((low, extent - length - low, 0))
        position = iota(S32 if extent < 1 << 31 else S64, target.dims, axis)
        inside = inside & (position >= low) if low else inside
        inside = inside & (position < low + length) if low + length < extent else inside
    padded = operation("pad", target.element, target.dims, update, constant(target.element, 0), padding=tuple(padding))
    return where(inside, padded, target)


def _reads(value: Instruction, array: Instruction) -> bool:
    """Return whether `value` is computed from `array` with nothing stored in between, as far as a short search sees."""
    visits = iter(range(_FURTHEST_SEARCH))

    def operands(node: Instruction) -> Sequence[Instruction]:
        is_stored = node is array or node.opcode in ("dynamic-update-slice", "get-tuple-element", "matmul")
        return () if is_stored or next(visits, None) is None else node.operands

    return array in post_order([value], operands)


def _one_element_among_constants(instruction: Instruction) -> Replacement:
    """Turn an array that is constant but for one element into a choice, which fuses into its users."""
    target, update, *starts = operands_of(instruction)
    is_constant = target.instruction.opcode == "broadcast" and not target.instruction.operands[0].array.dims
    if not is_constant or update.instruction.array.size != 1 or max(target.dims) >= 1 << 31:
        return None
    is_there = constant(PRED, True)
    for axis, (start, extent) in enumerate(zip(starts, target.dims)):
        if start.element not in (S32, S64):
            return None
        if extent > 1:
            is_there &= iota(S32, target.dims, axis).eq(elementwise("clamp", 0, start, extent - 1).convert(S32))
    return where(is_there, update.reshape(()), target)


UPDATES: Rules = {"dynamic-update-slice": [_update_out_of_place], "scatter": [_static_scatter]}
LATE_UPDATES: Rules = {"dynamic-update-slice": [_one_element_among_constants]}
"""This waits for the pass in `sparse/sums.py`, which does better where it applies."""
