"""Combines the coordinates at which a `gather` reads into one offset, as `scatter_rules.py` does for a `scatter`."""

import functools
import math
import operator

from emitters.hlo.builder import elementwise, operands_of, operation
from emitters.hlo.module import Instruction
from emitters.hlo.shapes import S32, S64
from emitters.passes.rewrite import Replacement

_FEWEST_STARTS = 16


def flatten_gather_starts(gather: Instruction) -> Replacement:
    """Merge neighbouring axes of the operand that the start indices address and that the windows do not extend along.

    Each coordinate is then computed where it is needed, rather than stored beside the others. The offsets of windows
    that are read one at a time are computed beforehand, in vectors.
    """
    (array, starts), numbers = operands_of(gather), gather.attributes
    indexed, sizes = numbers["start_index_map"], numbers["slice_sizes"]
    is_plain = numbers["index_vector_dim"] == starts.rank - 1 and starts.element in (S32, S64)
    if len(indexed) < 2 or not is_plain or math.prod(starts.dims[:-1]) < _FEWEST_STARTS:
        return None
    first, end = min(indexed), max(indexed) + 1
    merged = math.prod(array.dims[first:end])
    if end - first != len(indexed) or not set(indexed) <= set(numbers["collapsed_slice_dims"]) or merged >= 1 << 31:
        return None
    terms = (
        elementwise("clamp", 0, starts[..., number : number + 1], array.dims[axis] - 1).convert(S32)
        * math.prod(array.dims[axis + 1 : end])
        for number, axis in enumerate(indexed)
    )

    def renumbered(axes: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(axis if axis <= first else axis - len(indexed) + 1 for axis in axes if not first < axis < end)

    attributes = {
        **numbers,
        **{name: renumbered(numbers[name]) for name in ("collapsed_slice_dims", "operand_batching_dims")},
        "start_index_map": (first,),
        "slice_sizes": (*sizes[:first], 1, *sizes[end:]),
    }
    flat = array.reshape((*array.dims[:first], merged, *array.dims[end:]))
    return operation(
        "gather", array.element, gather.array.dims, flat, functools.reduce(operator.add, terms), **attributes
    )
