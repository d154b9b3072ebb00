"""Random reductions, scatters, sorts, dots and convolutions. Each public function adds one to a scope."""

import math

from emitters.hlo import builder as b
from emitters.hlo.module import ConvolutionDimensions, Instruction, WindowDimension
from emitters.hlo.shapes import BF16, F16, F32, F64, PRED, S32, ArrayShape, TupleShape
from tests.differential.movement import random_indexing, viewed
from tests.differential.scope import LARGEST_ARRAY, exact_range, is_inexact, is_numeric, is_ordered
from tests.reference.elementwise import convert as cast

_MOST_PRODUCTS = 20_000_000


def _exact_reducer(s, arrays, terms):
    """Return an associative and commutative reducer for `arrays`, its opcodes, and operands on which it is exact."""
    opcodes = []
    for x in arrays:
        if x.element is PRED:
            opcodes.append(s.random.choice(["and", "or", "xor"]))
        else:
            on_integers = ["multiply", "and", "or", "xor"] * x.element.is_integer
            opcodes.append(s.random.choice(["add"] * 4 + ["maximum", "minimum"] * is_ordered(x.element) + on_integers))
    arrays = [s.summable(x, terms + 1) if opcode == "add" else x for x, opcode in zip(arrays, opcodes)]

    def combine(*values):
        if s.chance(0.05):
            values = b.unpack(Instruction("opt-barrier", b.tuple_shape(values), (b.pack(values),)))
        results = [b.elementwise(opcode, *s.shuffled(values[n :: len(arrays)])) for n, opcode in enumerate(opcodes)]
        return results if len(results) > 1 else results[0]

    return b.computation(combine, [x.element for x in arrays] * 2), opcodes, arrays


def _variadic_operands(s, x):
    """Return `x`, and sometimes more arrays of its dimensions, as the operands of a variadic operation."""
    return [x, *(s.like(S32 if s.portable else s.element(), x.dims) for _ in s.subset("ab", 0.15))]


def _add_results(s, opcode, arrays, dims, operands, attributes, callee, bounds):
    """Add an operation that calls `callee` and has one result for each of `arrays`, and return its results."""
    shapes = tuple(ArrayShape(x.element, tuple(dims)) for x in arrays)
    shape = TupleShape(shapes) if len(shapes) > 1 else shapes[0]
    instruction = Instruction(opcode, shape, b.instructions(operands), attributes, (callee,))
    results = b.unpack(instruction) if len(shapes) > 1 else [b.HloArray(instruction)]
    for result, bound in zip(results, bounds):
        s.add(result, bound)
    return results


def scatter(s):
    x = s.pick(min_rank=1)
    if 0 in x.dims or not (indexing := random_indexing(s, x)):
        return
    numbers, _, indices, dims = indexing
    terms = math.prod(indices.dims) + 1
    # XLA's variadic scatter gives wrong results when the same array is two of its operands.
    combiner, _, targets = _exact_reducer(s, [x] if s.portable else _variadic_operands(s, x), terms)
    updates = [s.summable(s.like(target.element, dims), terms) for target in targets]
    if any(update.element is not target.element for update, target in zip(updates, targets)):
        return
    names = "update_window_dims inserted_window_dims scatter_dims_to_operand_dims input_batching_dims"
    attributes = dict(zip([*names.split(), "scatter_indices_batching_dims", "index_vector_dim"], numbers))
    bounds = [terms * s.bound(*pair) for pair in zip(targets, updates)]
    _add_results(s, "scatter", targets, x.dims, [*targets, indices, *updates], attributes, combiner, bounds)


def _identity(s, opcode, element):
    """Return the identity of the operation `opcode` as a constant."""
    value = {"and": -1, "multiply": 1, "maximum": -math.inf, "minimum": math.inf}.get(opcode, 0)
    literal = cast(value > 0 if element is PRED and math.isinf(value) else value, element)
    return s.note(b.operation("constant", element, (), literal=literal), abs(value))


def _reduction(s, opcode, x, dims, terms, attributes):
    """Add a `reduce` or a `reduce-window` that combines `terms` elements for each result, and return its results."""
    reducer, opcodes, arrays = _exact_reducer(s, _variadic_operands(s, x), terms)
    initial, bounds = [], []
    for array, combiner in zip(arrays, opcodes):
        # XLA may apply the initial value any number of times.
        if s.portable or s.chance(0.6):
            initial.append(_identity(s, combiner, array.element))
        else:
            initial.append(s.within(s.like(array.element, ()), exact_range(array.element) / (terms + 1)))
        bounds.append(s.bound(array, initial[-1]) * (terms + 1 if combiner == "add" else 1))
    return _add_results(s, opcode, arrays, dims, [*arrays, *initial], attributes, reducer, bounds)


def reduce(s):
    """Add a `reduce`. Its result is often combined with its operand again, as in a normalisation."""
    x = s.pick(min_rank=1)
    axes = s.subset(range(x.rank), 0.4) or [x.rank - 1]
    kept = [axis for axis in range(x.rank) if axis not in axes]
    terms = math.prod(x.dims[axis] for axis in axes)
    result, *_ = _reduction(s, "reduce", x, [x.dims[axis] for axis in kept], terms, {"dimensions": tuple(axes)})
    if result.element is x.element and is_numeric(x.element) and s.chance(0.5):
        s.add(x - result.broadcast(x.dims, kept), s.bound(x) + s.bound(result))


def argmax(s):
    x = s.within(s.pick(lambda element: is_ordered(element) and not element.name.startswith("f8"), min_rank=1), 2**24)
    axis = s.random.randrange(x.rank)

    def better(a, a_index, other, other_index):
        first = (a > other) | (a.eq(other) & (a_index < other_index))
        return [b.where(first, a, other), b.where(first, a_index, other_index)]

    arrays = [x, b.iota(S32, x.dims, axis)]
    operands = [*arrays, _identity(s, "maximum", x.element), b.constant(S32, 0)]
    reducer = b.computation(better, [x.element, S32] * 2)
    dims = x.dims[:axis] + x.dims[axis + 1 :]
    _add_results(s, "reduce", arrays, dims, operands, {"dimensions": (axis,)}, reducer, [math.inf, x.dims[axis]])


def _window(s, n, plain=False):
    """Return one dimension of a window over `n` elements, and the number of positions that the window takes.

    A `plain` window has no dilation and no negative padding.
    """
    size, stride = s.random.choice([1, 2, 2, 3, 3, 5]), s.random.choice([1, 1, 2, 3])
    low, high = (s.random.choice([0, 0, 1, size - 1, -1 if n > 2 and not plain else 0]) for _ in range(2))
    dilations = (1, 1) if plain else [s.random.choice([1, 1, 1, 1, 2, 3]) for _ in range(2)]
    window = WindowDimension(size, stride, low, high, *dilations)
    extent = low + high + (n and (n - 1) * window.base_dilation + 1)
    return window, max(0, (extent - (size - 1) * window.window_dilation - 1) // stride + 1)


def _windows(s, x, plain=False):
    """Return a window over one or two axes of `x`, and the dimensions of the result."""
    axes = s.shuffled(range(x.rank))[: s.random.randint(1, 2)]
    return zip(*(_window(s, n, plain) if axis in axes else (WindowDimension(1), n) for axis, n in enumerate(x.dims)))


def reduce_window(s):
    x = s.pick(min_rank=1)
    window, dims = _windows(s, x)
    axis = s.random.randrange(x.rank)
    if 0 < (n := x.dims[axis]) < 300 and s.chance(0.25):
        cumulative = WindowDimension(n, 1, *s.shuffled([n - 1, 0]))
        window, dims = tuple(cumulative if other == axis else WindowDimension(1) for other in range(x.rank)), x.dims
    _reduction(s, "reduce-window", x, dims, math.prod(w.size for w in window), {"window": window})


def select_and_scatter(s):
    x = s.within(s.pick(lambda element: element in (F32, F64, S32), min_rank=1), 2**24)
    window, dims = _windows(s, x, plain=True)
    source = s.summable(s.like(x.element, dims), 25)
    calls = tuple(b.computation(function, [x.element] * 2) for function in (b.HloArray.__ge__, b.HloArray.__add__))
    operands = x, source, b.constant(x.element, 0)
    s.add(
        b.operation("select-and-scatter", x.element, x.dims, *operands, calls=calls, window=window),
        25 * s.bound(source),
    )


def sort(s):
    x = s.pick(is_ordered, min_rank=1)
    total_order = x.element in (F16, BF16, F32, F64) and s.chance(0.5)
    arrays = _variadic_operands(s, s.canonical(x) if total_order else s.within(x, 2**24))
    direction, two_keys = s.random.choice(["LT", "GT"]), len(arrays) > 1 and arrays[1].element.is_integer

    def precedes(left, right, *rest):
        first = b.compare(left, right, direction, total_order)
        return first | (b.compare(left, right, "EQ", total_order) & (rest[0] < rest[1])) if two_keys else first

    comparator = b.computation(precedes, [array.element for array in arrays for _ in range(2)])
    attributes = {"dimensions": (s.random.randrange(x.rank),)}
    _add_results(s, "sort", arrays, x.dims, arrays, attributes, comparator, map(s.bound, arrays))


def top_k(s):
    x = s.canonical(s.pick(lambda element: element in (F32, BF16, S32), min_rank=1))
    k = min(s.size(), x.dims[-1])
    shape = TupleShape(tuple(ArrayShape(element, (*x.dims[:-1], k)) for element in (x.element, S32)))
    attributes = {"k": k, "largest": s.portable or s.chance(0.7)}
    for result, bound in zip(
        b.unpack(Instruction("topk", shape, (x.instruction,), attributes)), (s.bound(x), x.dims[-1])
    ):
        s.add(result, bound)


def _factors(s, x, other_dims, terms):
    """Return two operands whose sums of `terms` products are exact, the result's element type, and its bound.

    The first operand is shaped like `x`, and the second has `other_dims`. Either may be a chain of views.
    """
    terms *= 1 + x.element.is_complex
    limit = math.sqrt(2**24 / max(terms, 1))
    x = viewed(s, x.element, x.dims, limit) if s.chance(0.3) else s.within(x, limit)
    y = viewed(s, x.element, other_dims, limit)
    bound = terms * s.bound(x) * s.bound(y) if is_inexact(x.element) else math.inf
    if x.element.bits < 32 and (bound > exact_range(x.element) or s.chance(0.5)):
        return x, y, F32 if x.element.is_float else S32, bound
    return x, y, x.element, bound


def dot(s):
    x = s.pick(lambda element: is_numeric(element) and element.bits >= 8, min_rank=1)
    axes = s.shuffled(range(x.rank))
    contracting = axes[: s.random.choice([1, 1, 1, 1, 1, 2, 0])]
    batch = s.subset(axes[len(contracting) :], 0.25)
    # Each item is the size of a dimension of the other operand, and the axis of `x` that it is paired with, if any.
    paired = s.shuffled(
        [*((x.dims[a], a) for a in contracting + batch), *((s.size(), None) for _ in s.subset("ab", 0.6))]
    )
    other_dims, partners = [n for n, _ in paired], [axis for _, axis in paired]
    free = [[n for axis, n in enumerate(x.dims) if axis not in partners], [n for n, axis in paired if axis is None]]
    if math.prod([*x.dims, *free[1]]) > _MOST_PRODUCTS or math.prod(other_dims) > LARGEST_ARRAY:
        return
    x, y, element, bound = _factors(s, x, other_dims, math.prod(x.dims[axis] for axis in contracting))
    sides = [
        (x, batch, contracting, free[0]),
        (y, map(partners.index, batch), map(partners.index, contracting), free[1]),
    ]
    attributes, dims, operands = {"algorithm": "unset"}, [x.dims[axis] for axis in batch], []
    for name, (operand, batch_axes, contracting_axes, free_dims) in zip(("lhs", "rhs"), s.shuffled(sides)):
        attributes |= {f"{name}_batch_dims": (*batch_axes,), f"{name}_contracting_dims": (*contracting_axes,)}
        dims += free_dims
        operands.append(operand)
    s.add(b.operation("dot", element, dims, *operands, **attributes), bound)


def convolution(s):
    x = s.pick(lambda element: is_numeric(element) and element.bits >= 8, min_rank=2)
    orders = [s.shuffled(range(x.rank)) for _ in range(3)]
    batch, features, *spatial = (x.dims[axis] for axis in orders[0])
    if 0 in x.dims or x.rank > 5:
        return
    feature_groups = s.random.choice([1, 1, features, s.divisor(features), s.divisor(features)])
    batch_groups = s.divisor(batch) if feature_groups == 1 and s.chance(0.3) else 1
    outputs = feature_groups * batch_groups * (max(s.size(), 1) if s.chance(0.7) else s.random.randint(1, 3))
    windows = [_window(s, n) for n in spatial]
    window = tuple(w._replace(reversed=not s.portable and s.chance(0.1)) for w, _ in windows)
    kernel = [features // feature_groups, outputs, *(w.size for w in window)]
    result = [batch // batch_groups, outputs, *(count for _, count in windows)]
    terms = math.prod(kernel) // outputs
    if math.prod(result) * terms > _MOST_PRODUCTS or math.prod(kernel) > LARGEST_ARRAY:
        return
    kernel, result = ([n for _, n in sorted(zip(order, dims))] for order, dims in zip(orders[1:], (kernel, result)))
    x, y, element, bound = _factors(s, x, kernel, terms)
    labels = ConvolutionDimensions(*(part for first, second, *rest in orders for part in (first, second, tuple(rest))))
    groups = {"feature_group_count": feature_groups, "batch_group_count": batch_groups}
    s.add(b.operation("convolution", element, result, x, y, window=window, dim_labels=labels, **groups), bound)
