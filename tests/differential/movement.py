"""Random operations that move elements. Each function that takes only a scope adds one operation to it."""

import math

from emitters.hlo import builder as b
from emitters.hlo.module import Instruction
from emitters.hlo.shapes import PRED, S32, array_shape
from tests.differential.scope import LARGEST_ARRAY, is_numeric


def regrouped(s, dims):
    """Return other dimensions with the same product as `dims`."""
    dims = list(dims) or [1]
    for _ in range(s.random.randint(1, 3)):
        axis = s.random.randrange(len(dims))
        if s.chance(0.5):
            dims[axis : axis + 2] = [math.prod(dims[axis : axis + 2])]
        else:
            factor = s.divisor(dims[axis])
            dims[axis : axis + 1] = s.shuffled([factor, dims[axis] // factor])
    return dims


def viewed(s, element, dims, bound):
    """Return a value of the given type that is a chain of views, perhaps none, of a value within `bound`.

    Dots and convolutions read their operands through such chains, without copying them.
    """
    if not dims or 0 in dims or s.chance(0.4):
        return s.within(s.like(element, dims), bound)
    source_dims, view = s.random.choice(_VIEWS)(s, list(dims))
    source = viewed(s, element, source_dims if math.prod(source_dims) <= LARGEST_ARRAY else dims, bound)
    return s.note(view(source), s.bound(source)) if list(source.dims) == source_dims else source


# Each of these is given the dimensions that a view must have. It returns the source's dimensions, and a function that
# makes the view from the source.


def _as_reshape(s, dims):
    return regrouped(s, dims), lambda x: x.reshape(dims)


def _as_transpose(s, dims):
    order = s.shuffled(range(len(dims)))
    return [dims[order.index(axis)] for axis in range(len(dims))], lambda x: x.transpose(order)


def _as_reverse(s, dims):
    return dims, lambda x: x.reverse(*s.subset(range(len(dims))))


def _as_broadcast(s, dims):
    axes = s.subset(range(len(dims)), 0.7)
    return [dims[axis] for axis in axes], lambda x: x.broadcast(dims, axes)


def _as_slice(s, dims):
    starts, steps, extra = (
        [s.random.choice(options) for _ in dims] for options in ([0, 0, 1, 3], [1, 1, 1, 2], [0, 0, 2])
    )
    key = tuple(slice(start, start + (n - 1) * step + 1, step) for n, start, step in zip(dims, starts, steps))
    return [part.stop + more for part, more in zip(key, extra)], lambda x: x[key]


def _as_pad(s, dims):
    lows, gaps = [s.random.randint(0, min(2, n - 1)) for n in dims], [s.random.choice([0, 0, 1]) for _ in dims]
    sizes = [max(1, (n - low) // (gap + 1)) for n, low, gap in zip(dims, lows, gaps)]
    padding = tuple((low, n - low - size - (size - 1) * gap, gap) for n, low, gap, size in zip(dims, lows, gaps, sizes))
    return sizes, lambda x: b.operation("pad", x.element, dims, x, b.constant(x.element, 0), padding=padding)


_VIEWS = [_as_reshape, _as_reshape, _as_transpose, _as_transpose, _as_reverse, _as_broadcast, _as_slice, _as_pad]


def reshape(s):
    x = s.pick()
    s.add(x.reshape(regrouped(s, x.dims)), s.bound(x))


def bitcast(s):
    if s.portable:
        return
    x = s.pick()
    dims = regrouped(s, x.dims)
    value = x.instruction
    for opcode, sizes in (("copy", x.dims), ("bitcast", dims)):
        value = Instruction(opcode, array_shape(x.element, sizes, s.shuffled(range(len(sizes)))), (value,))
    s.add(b.operation("copy", x.element, dims, b.HloArray(value)), s.bound(x))


def transpose(s):
    x = s.pick(min_rank=2)
    s.add(x.transpose(s.shuffled(range(x.rank))), s.bound(x))


def reverse(s):
    x = s.pick(min_rank=1)
    s.add(x.reverse(*s.subset(range(x.rank), 0.7)), s.bound(x))


def broadcast(s):
    x = s.pick()
    rank = x.rank + s.random.randint(1, 2)
    sizes = dict(zip(sorted(s.random.sample(range(rank), x.rank)), x.dims))
    if math.prod(dims := [sizes.get(axis, s.size()) for axis in range(rank)]) < (LARGEST_ARRAY if s.large else 20_000):
        s.add(x.broadcast(dims, sizes), s.bound(x))


def slice_(s):
    x = s.pick(min_rank=1)
    key = [
        slice(s.random.randint(0, n // 2), n - s.random.randint(0, n // 3), s.random.choice([1, 1, 1, 2, 3]))
        for n in x.dims
    ]
    s.add(x[tuple(part if s.chance(0.7) else slice(None) for part in key)], s.bound(x))


def stencil(s):
    """Add the differences of neighbours, which read one producer at two indices."""
    x = s.pick(is_numeric, min_rank=1)
    before = (slice(None),) * s.random.randrange(x.rank)
    s.add(x[(*before, slice(1, None))] - x[(*before, slice(None, -1))], 2 * s.bound(x))


def pad(s):
    x = s.pick(min_rank=1)
    value = s.like(x.element, ())
    padding = tuple(
        (*(s.random.randint(-min(2, n // 2), 4) for _ in range(2)), s.random.choice([0, 0, 0, 1, 2]))
        if s.chance(0.7)
        else (0, 0, 0)
        for n in x.dims
    )
    dims = [low + high + n + max(n - 1, 0) * interior for n, (low, high, interior) in zip(x.dims, padding)]
    s.add(b.operation("pad", x.element, dims, x, value, padding=padding), s.bound(x, value))


def concatenate(s):
    x = s.pick(min_rank=1)
    axis = s.random.randrange(x.rank)
    sizes = [s.random.choice([x.dims[axis], min(s.size(), x.dims[axis] + 1)]) for _ in range(s.random.randint(1, 3))]
    parts = s.shuffled([x, *(s.like(x.element, (*x.dims[:axis], n, *x.dims[axis + 1 :])) for n in sizes)])
    s.add(b.concatenate(parts, axis), s.bound(*parts))


def _window_at(s, x):
    """Return the sizes and starts of a random dynamic slice of `x`."""
    sizes = tuple(s.random.choice([n, n, min(n, 1), s.random.randint(min(n, 1), n)]) for n in x.dims)
    element = s.element(lambda element: element.is_integer and element.bits >= 32) if s.chance(0.3) else S32
    return sizes, [s.indices((), n - size, element) for n, size in zip(x.dims, sizes)]


def dynamic_slice(s):
    x = s.pick(min_rank=1)
    sizes, starts = _window_at(s, x)
    s.add(b.operation("dynamic-slice", x.element, sizes, x, *starts, dynamic_slice_sizes=sizes), s.bound(x))


def updated(s, x):
    """Return a dynamic-update-slice of `x`. The update may be read from `x`, which is a hazard for in-place code."""
    sizes, starts = _window_at(s, x)
    update = s.like(x.element, sizes)
    if s.chance(0.4):
        source = starts if s.chance(0.5) else [s.indices((), n, starts[0].element) for n in x.dims]
        old = b.operation("dynamic-slice", x.element, sizes, x, *source, dynamic_slice_sizes=sizes)
        old = old.reverse(0) if s.chance(0.2) else old
        update = s.note(old ^ update if x.element is PRED else old + update, s.bound(x) + s.bound(update))
    return s.note(b.operation("dynamic-update-slice", x.element, x.dims, x, update, *starts), s.bound(x, update))


def dynamic_update_slice(s):
    x = updated(s, s.pick(min_rank=1))
    s.add(x, s.bound(x))


def random_indexing(s, x):
    """Return a random way to gather from `x` or scatter into it, or None if every try was too large.

    The result has the dimension numbers, the slice's sizes, the indices, and the dimensions of the gathered array or of
    the updates.
    """
    batching = s.subset(range(x.rank - 1), 0.15)
    others = [axis for axis in range(x.rank) if axis not in batching]
    indexed = s.shuffled(s.subset(others) or others[:1])
    dropped = [axis for axis in others if s.chance(0.7 if axis in indexed else 0.1)]
    sizes = [
        1 if axis in dropped + batching else s.random.choice([n, s.random.randint(1, n)])
        for axis, n in enumerate(x.dims)
    ]
    # Each item is the size of a batch dimension of the indices, and the operand's axis that it is paired with, if any.
    batch = s.shuffled([*((x.dims[axis], axis) for axis in batching), *((s.size(), None) for _ in s.subset("ab", 0.6))])
    index_dims = [n for n, _ in batch]
    vector_axis = s.random.randint(0, len(batch))
    if len(indexed) > 1 or vector_axis < len(batch) or s.chance(0.5):
        index_dims.insert(vector_axis, len(indexed))
    paired = [[axis for _, axis in batch].index(axis) for axis in batching]
    window = [sizes[axis] for axis in others if axis not in dropped]
    window_axes = sorted(s.random.sample(range(len(batch) + len(window)), len(window)))
    dims = [n for n, _ in batch]
    for axis, n in zip(window_axes, window):
        dims.insert(axis, n)
    if math.prod(dims) > (LARGEST_ARRAY if s.large else 20_000) or math.prod(n for n, _ in batch) > 5000:
        return random_indexing(s, x) if s.chance(0.9) else None
    indices = s.indices(index_dims, max(x.dims[axis] - sizes[axis] for axis in indexed))
    numbers = window_axes, dropped, indexed, batching, [axis + (axis >= vector_axis) for axis in paired]
    return [*map(tuple, numbers), vector_axis], tuple(sizes), indices, dims


def gather(s):
    x = s.pick(min_rank=1)
    if 0 not in x.dims and (indexing := random_indexing(s, x)):
        numbers, sizes, indices, dims = indexing
        names = "offset_dims collapsed_slice_dims start_index_map operand_batching_dims start_indices_batching_dims"
        attributes = dict(zip([*names.split(), "index_vector_dim"], numbers))
        s.add(b.operation("gather", x.element, dims, x, indices, slice_sizes=sizes, **attributes), s.bound(x))
