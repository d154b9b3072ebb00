"""Evaluates computations, control flow, and the operations that call a computation on scalars."""

import functools
import math

import numpy as np

from emitters.hlo.module import post_order
from emitters.hlo.shapes import TOKEN, TupleShape, leaves
from emitters.passes.expand import EXPANSIONS
from emitters.passes.expand.fft import fft
from tests.reference.arrays import ARRAY_OPERATIONS, indexed_positions, windows
from tests.reference.elementwise import ELEMENTWISE


def evaluate(module, *arguments):
    """Return the results of `module`. As for a loaded artifact, arguments and results are flat and have no tokens."""
    remaining = iter(arguments)
    with np.errstate(all="ignore"):
        result = call(module.entry, *(_nest(p.shape, remaining) for p in module.entry.parameters))
    return tuple(_flatten(result))


def _nest(shape, arrays):
    """Return the next `arrays` nested as `shape` is, with None for each token."""
    if isinstance(shape, TupleShape):
        return tuple(_nest(element, arrays) for element in shape.elements)
    return None if shape.element is TOKEN else np.asarray(next(arrays))


def _flatten(value):
    if isinstance(value, tuple):
        return [array for element in value for array in _flatten(element)]
    return [] if value is None else [value]


def call(computation, *arguments):
    """Return the result of `computation`. Its arguments and its result may be nested tuples."""
    return _run(computation.root, dict(zip(computation.parameters, arguments)))


def _run(root, values):
    """Return the value of `root`, and add each value computed on the way to `values`."""
    for instruction in post_order([root], lambda node: () if node in values else node.operands):
        if instruction not in values:
            rule = _RULES.get(instruction.opcode, _by_expansion)
            value = rule(instruction, *(values[operand] for operand in instruction.operands))
            values[instruction] = np.asarray(value) if isinstance(value, np.generic) else value
    return values[root]


def _by_expansion(instruction, *operands):
    """Evaluate a compound operation through the compiler's own expansion of it.

    That cannot find a fault in the expansion, so the expansions' own tests compare them with SciPy and XLA.
    """
    expand = fft if instruction.opcode == "fft" else EXPANSIONS[instruction.opcode]
    return _run(expand(instruction), dict(zip(instruction.operands, operands)))


@functools.lru_cache(256)
def _works_on_arrays(computation):
    """Return whether a computation on scalars is all elementwise, so that it can be applied to whole arrays."""
    return all(
        (instruction.opcode in ELEMENTWISE or instruction.opcode in _PLUMBING)
        and not any(shape.dims for shape in leaves(instruction.shape))
        and all(map(_works_on_arrays, instruction.calls))
        for instruction in computation.instructions()
    )


def _apply(computation, *arrays):
    """Apply a computation on scalars to each element of the arrays, and return a list of arrays."""
    dims = np.broadcast_shapes(*(x.shape for x in arrays))
    if _works_on_arrays(computation):
        return [np.broadcast_to(x, dims) for x in _flatten(call(computation, *arrays))]
    arrays = [np.broadcast_to(x, dims) for x in arrays]
    results = [np.empty(dims, shape.element.dtype) for shape in leaves(computation.root.shape)]
    for index in np.ndindex(dims):
        for result, value in zip(results, _flatten(call(computation, *(x[(*index, ...)] for x in arrays)))):
            result[index] = value
    return results


def _results(instruction, arrays):
    return _nest(instruction.shape, iter(arrays))


def _reduce(instruction, *operands):
    """Combine neighbours in a tree, and then apply the initial values once."""
    count, (reducer,) = len(operands) // 2, instruction.calls
    axes = sorted(instruction.attributes["dimensions"])
    dims = next(leaves(instruction.shape)).dims
    length = math.prod(operands[0].shape[axis] for axis in axes)
    initial = [np.broadcast_to(x, dims) for x in operands[count:]]
    if length == 0:
        return _results(instruction, initial)
    rows = [np.moveaxis(x, axes, range(len(axes))).reshape(length, *dims) for x in operands[:count]]
    while (length := len(rows[0])) > 1:
        pairs = _apply(reducer, *(x[: length - 1 : 2] for x in rows), *(x[1::2] for x in rows))
        rows = [np.concatenate([paired, x[length - length % 2 :]]) for paired, x in zip(pairs, rows)]
    return _results(instruction, _apply(reducer, *initial, *(x[0, ...] for x in rows)))


def _reduce_window(instruction, *operands):
    """Fold each window in row-major order from the initial values, skipping padding and the holes of a dilation."""
    count, window = len(operands) // 2, instruction.attributes["window"]
    dims = next(leaves(instruction.shape)).dims
    totals = [np.broadcast_to(x, dims) for x in operands[count:]]
    sources = [np.ones(operands[0].shape, bool), *operands[:count]]
    for (_, present), *seen in zip(*(windows(x, 0, window, dims) for x in sources)):
        combined = _apply(instruction.calls[0], *totals, *(x for _, x in seen))
        totals = [np.where(present, new, old) for new, old in zip(combined, totals)]
    return _results(instruction, totals)


def _scatter(instruction, *operands):
    a, count = instruction.attributes, len(operands) // 2
    targets, indices, updates = operands[:count], operands[count], operands[count + 1 :]
    dims, dropped = targets[0].shape, (*a["inserted_window_dims"], *a["input_batching_dims"])
    sizes = iter(updates[0].shape[axis] for axis in a["update_window_dims"])
    position, inside = indexed_positions(
        dims,
        indices,
        updates[0].shape,
        a["update_window_dims"],
        a["inserted_window_dims"],
        a["scatter_dims_to_operand_dims"],
        dict(zip(a["input_batching_dims"], a["scatter_indices_batching_dims"])),
        a["index_vector_dim"],
        [n - (1 if axis in dropped else next(sizes)) for axis, n in enumerate(dims)],
    )
    places = sum((p * math.prod(dims[axis + 1 :]) for axis, p in enumerate(position)), np.zeros(inside.shape, int))
    order = np.flatnonzero(inside)[np.argsort(places[inside], kind="stable")]
    places, updates = places.ravel()[order], [x.ravel()[order] for x in updates]
    # Turn n applies the n-th update of every place. No two updates of a turn collide, so it is one array operation.
    turns = np.arange(len(places)) - np.searchsorted(places, places)
    results = [x.flatten() for x in targets]
    for turn in range(turns.max(initial=-1) + 1):
        chosen = np.flatnonzero(turns == turn)
        at = places[chosen]
        combined = _apply(instruction.calls[0], *(x[at] for x in results), *(x[chosen] for x in updates))
        for result, values in zip(results, combined):
            result[at] = values
    return _results(instruction, [x.reshape(dims) for x in results])


def _sort(instruction, *operands):
    """Sort a permutation with Batcher's merge exchange (Knuth's algorithm 5.2.2M). Ties keep their order."""
    (axis,), (comparator,) = instruction.attributes["dimensions"], instruction.calls
    rows = [np.moveaxis(x, axis, -1) for x in operands]
    n = rows[0].shape[-1]
    order = np.broadcast_to(np.arange(n), rows[0].shape).copy()

    def precedes(a, b):
        return _apply(comparator, *(np.take_along_axis(x, side, -1) for x in rows for side in (a, b)))[0]

    powers = [1 << bit for bit in reversed(range((n - 1).bit_length()))]
    for p in powers:
        for distance, residue in [(p, 0), *((q - p, p) for q in powers if q > p)]:
            low = np.flatnonzero(np.arange(n - distance) & p == residue)
            a, b = order[..., low], order[..., low + distance]
            swap = precedes(b, a) | (~precedes(a, b) & (b < a))
            order[..., low], order[..., low + distance] = np.where(swap, b, a), np.where(swap, a, b)
    return _results(instruction, [np.moveaxis(np.take_along_axis(x, order, -1), -1, axis) for x in rows])


def _while(instruction, state):
    condition, body = instruction.calls
    while call(condition, state):
        state = call(body, state)
    return state


def _conditional(instruction, selector, *operands):
    branch = int(~selector if selector.dtype == bool else selector)
    if not 0 <= branch < len(operands):
        branch = -1
    return call(instruction.calls[branch], operands[branch])


_PLUMBING = {
    "call": lambda i, *operands: call(i.calls[0], *operands),
    "constant": lambda i: i.attributes["literal"],
    "copy": lambda _, x: x,
    "fusion": lambda i, *operands: call(i.calls[0], *operands),
    "get-tuple-element": lambda i, elements: elements[i.attributes["index"]],
    "opt-barrier": lambda _, x: x,
    "parameter": None,
    "tuple": lambda _, *elements: elements,
}

_RULES = {
    **ELEMENTWISE,
    **ARRAY_OPERATIONS,
    **_PLUMBING,
    "add-dependency": lambda _, x, token: x,
    "after-all": lambda *_: None,
    "conditional": _conditional,
    "map": lambda i, *operands: _results(i, _apply(i.calls[0], *operands)),
    "reduce": _reduce,
    "reduce-window": _reduce_window,
    "scatter": _scatter,
    "sort": _sort,
    "while": _while,
}
