"""Applies a large filter with one output feature to two rows of the output at a time.

With one feature the register tile has a single row, so every multiply-add needs a load of its own, and most of those
straddle two cache lines. But neighbouring rows of the output read nearly the same rows of the image. For a filter whose
rows are p, q and r, and an image whose rows are a, b, c and d:

    first output     a p   +   b q + c r
    second output              b p + c q   +   d r

The middle terms are a product with two rows, which share their loads. Those at the ends are a second, short product.
"""

import copy

from emitters.hlo.builder import HloArray
from emitters.hlo.module import WindowDimension
from emitters.indexing.sizes import ceil_div
from emitters.passes.convolutions import Convolution, padded, walked
from emitters.passes.dots import materialized, matmul


def in_row_pairs(conv: Convolution, down: int) -> HloArray:
    """Return the product [group, batch, position..., 1]. The rows are counted by the spatial dimension `down`."""
    rank, taps, weights = len(conv.window), conv.window[down].size, conv.weights()[..., 0]
    windows = _windows_of_pairs(conv, down)
    leading = list(range(3 + down))  # The batch, the group, and the positions up to the pair of rows.
    trailing, summed, tap = list(range(3 + down, 2 + rank)), list(range(2 + rank, 3 + 2 * rank)), 2 + rank + down
    others = [axis for axis in summed if axis != tap]

    def repeated(rows: HloArray) -> HloArray:
        """Broadcast [group, row of the pair, k...] along the other leading dimensions."""
        dims = (*windows.dims[: len(leading)], *rows.dims[1:])
        return rows.broadcast(dims, [1, *range(len(leading), len(dims))])

    walks = [(size - (axis == 1 + down), axis, 1) for axis, size in enumerate(weights.dims)]
    shifted = walked(weights, [walks[0], (2, 1 + down, 1), *walks[1:]]).reverse(1)
    shared = _along(windows, tap, slice(1, taps)).transpose([*leading, *summed, *trailing])
    middle = matmul(repeated(shifted), shared, len(leading), rank + 1)

    outermost = _along(weights, 1 + down, slice(0, taps, taps - 1)).move_axis(1 + down, 1)
    unshared = _along(windows, tap, slice(0, taps + 1, taps)).transpose([*leading, tap, *others, *trailing])
    total = middle + matmul(repeated(outermost), unshared, len(leading) + 1, rank)

    dims = (*total.dims[: 2 + down], 2 * total.dims[2 + down], *total.dims[4 + down :], 1)
    return _along(total.reshape(dims), 2 + down, slice(conv.positions[down])).move_axis(0, 1)


def _windows_of_pairs(conv: Convolution, down: int) -> HloArray:
    """Return [batch, group, position..., tap..., feature] for windows that each cover a pair of output rows."""
    labels, rows, pairs = conv.labels, conv.positions[down], copy.copy(conv)
    order = [labels.input_batch, labels.input_feature, *labels.input_spatial]
    image = padded(conv.padded_image(order), [(0, rows % 2 * (axis == 2 + down), 0) for axis in range(len(order))])
    pairs.window = [WindowDimension(w.size + 1, 2) if at == down else w for at, w in enumerate(conv.window)]
    pairs.positions = [ceil_div(size, 2) if at == down else size for at, size in enumerate(conv.positions)]
    return pairs.windows(materialized(image), order).move_axis(0, 1)


def _along(array: HloArray, axis: int, part: slice) -> HloArray:
    return array[(*(slice(None),) * axis, part)]
