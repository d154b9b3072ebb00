"""The routines that work on a block in scratch, in place.

The transform is by decimation in time. The block is loaded in digit-reversed order, and each pass joins `radix`
neighbouring transforms of `span` points into one:

    for each group of radix * span points:
        for j in range(span):
            multiply point j of transform q by the twiddle factor exp(-2πi j q / (radix * span))
            replace those `radix` points with their DFT, which is a butterfly

Every pass goes forward. `tables.of_round` says how that gives an inverse transform.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from emitters.cpu.fft.points import Format, Point, Points
from emitters.cpu.fft.rounds import LARGEST_RADIX
from emitters.cpu.fft.tables import roots_of_unity
from emitters.kernel.ir.builder import Unit, Value
from emitters.kernel.ir.operations import Function
from emitters.kernel.ir.types import I64, POINTER

_PASS_PARAMETERS = [POINTER, I64, I64, POINTER]
_SQUARE_ROOT_OF_HALF = 0.7071067811865476


def fft_pass(unit: Unit, name: str, format: Format, radix: int) -> Function:
    """Emit `pass(block, length, span, twiddles)` with a straight-line butterfly. Each j has radix - 1 twiddles."""
    b = unit.define(name, _PASS_PARAMETERS)
    points, (block, length, span, twiddles) = Points(b, format), b.parameters
    with _butterflies(points, block, length, span, b.constant(I64, radix)) as (first, j):
        legs = [b.offset(first, span * (q * format.point_bytes)) if q else first for q in range(radix)]
        inputs = [points.load(leg) for leg in legs]
        twiddled = [points.variable(point) for point in inputs[1:]]
        with b.when(j > 0):  # The factors for j = 0 are all 1, and the first pass has no other j.
            row = b.offset(twiddles, j * (2 * (radix - 1)), format.type)
            for q, variable in enumerate(twiddled):
                variable.set(points.product(inputs[q + 1], points.root(row, q)))
        inputs[1:] = [variable.get() for variable in twiddled]
        for leg, output in zip(legs, (_odd_butterfly if radix % 2 else _even_butterfly)(points, inputs)):
            points.store(leg, output)
    return b.function


@contextmanager
def _butterflies(
    points: Points, block: Value, length: Value, span: Value, radix: Value
) -> Iterator[tuple[Value, Value]]:
    """Emit the loops of a pass, and yield the address of each butterfly's first point, and its j."""
    b = points.b
    start, j = (b.variable(b.constant(I64, 0)) for _ in range(2))
    with b.forever():
        here, offset = start.get(), j.get()
        yield points.at(block, here), offset
        ends_group = (offset + 1).eq(span)
        following = here + b.select(ends_group, span * (radix - 1) + 1, 1)
        start.set(following)
        j.set(b.select(ends_group, 0, offset + 1))
        b.leave_if(following >= length)


def _even_butterfly(points: Points, inputs: list[Point]) -> list[Point]:
    """Return the DFT of 2, 4 or 8 points, from those of the even and the odd ones."""
    if len(inputs) == 1:
        return inputs
    pairs = []
    for k, (even, odd) in enumerate(zip(*(_even_butterfly(points, inputs[first::2]) for first in (0, 1)))):
        eighths = 8 * k // len(inputs)  # How far the twiddle factor turns, in eighths of a circle.
        if eighths % 2:
            turned = odd.minus_i_times(odd) if eighths == 1 else odd.plus_i_times(odd)
            factor = _SQUARE_ROOT_OF_HALF if eighths == 1 else -_SQUARE_ROOT_OF_HALF
            pairs.append((points.add_multiple(even, factor, turned), points.add_multiple(even, -factor, turned)))
        else:
            pairs.append((even.minus_i_times(odd), even.plus_i_times(odd)) if eighths else (even + odd, even - odd))
    return [pair[half] for half in (0, 1) for pair in pairs]


def _odd_butterfly(points: Points, inputs: list[Point]) -> list[Point]:
    """Return the DFT of an odd number of points.

    Points q and -q have conjugate factors, so only their sum meets the cosine and only their difference the sine.
    Outputs k and -k share both of those totals.
    """
    radix, firsts = len(inputs), range(1, len(inputs) // 2 + 1)
    cosines, sines = roots_of_unity(range(radix), radix).T.tolist()
    sums = {q: inputs[q] + inputs[-q] for q in firsts}
    differences = {q: inputs[q] - inputs[-q] for q in firsts}
    outputs = [sum(sums.values(), inputs[0])] * radix
    for k in firsts:
        even, odd = inputs[0], differences[1].scaled(sines[k])
        for q in firsts:
            even = points.add_multiple(even, cosines[k * q % radix], sums[q])
            odd = points.add_multiple(odd, sines[k * q % radix], differences[q]) if q > 1 else odd
        outputs[k], outputs[-k] = even.plus_i_times(odd), even.minus_i_times(odd)
    return outputs


def fft_prime_pass(unit: Unit, name: str, format: Format) -> Function:
    """Emit `pass(block, length, span, twiddles, radix, matrix)`, which is `_odd_butterfly` as loops, for any odd radix.

    `matrix` is what `tables.prime_matrix` makes. Two rows of it are summed at once, to hide the additions' latency.
    """
    b = unit.define(name, [*_PASS_PARAMETERS, I64, POINTER])
    points, (block, length, span, twiddles, radix, matrix) = Points(b, format), b.parameters
    half, folded = radix >> 1, b.stack(LARGEST_RADIX * format.point_bytes)
    zero = Point(*[b.constant(format.type, 0, format.lanes)] * 2)
    with _butterflies(points, block, length, span, radix) as (first, j):
        origin, row = points.load(first), b.offset(twiddles, j * ((radix - 1) * 2), format.type)
        with b.loop(1, half + 1) as q:
            low, high = (
                points.product(points.load(points.at(first, leg * span)), points.root(row, leg - 1))
                for leg in (q, radix - q)
            )
            points.store(points.at(folded, 2 * q - 2), [*(low + high), *(low - high)])
        with b.loop(0, half + 1, 2) as k:
            totals = [(points.variable(origin), points.variable(zero)) for _ in range(2)]
            with b.loop(0, half) as q:
                pair = points.at(folded, 2 * q)
                sum_, difference = points.load(pair), points.load(points.at(pair, 1))
                for step, (even, odd) in enumerate(totals):
                    root = points.root(b.offset(b.offset(matrix, k * half * 2, format.type), q * 4, format.type), step)
                    even.set(points.add_multiple(even.get(), root.real, sum_))
                    odd.set(points.add_multiple(odd.get(), root.imag, difference))
            for step, (even, odd) in enumerate(totals):
                # Output 0 is its own mirror image, and the matrix repeats its last row if it would have an odd number.
                output = b.minimum(k + step, half)
                mirror = b.select(output > 0, radix - output, 0)
                points.store(points.at(first, mirror * span), even.get().minus_i_times(odd.get()))
                points.store(points.at(first, output * span), even.get().plus_i_times(odd.get()))
    return b.function


def fft_multiply(unit: Unit, name: str, format: Format) -> Function:
    """Emit `multiply(source, length, factors, target, places)`, which moves each product to its place."""
    b = unit.define(name, [POINTER, I64, POINTER, POINTER, POINTER])
    points, (source, length, factors, target, places) = Points(b, format), b.parameters
    with b.loop(0, length) as j:
        product = points.product(points.load(points.at(source, j)), points.root(factors, j))
        points.store(points.place(target, places, j), product)
    return b.function


def fft_untangle(unit: Unit, name: str, format: Format) -> Function:
    """Emit `untangle(block, length, places, roots)`, which applies `Points.untangled` to points 0 to `length`."""
    b = unit.define(name, [POINTER, I64, POINTER, POINTER])
    points, (block, length, places, roots) = Points(b, format), b.parameters
    with b.loop(0, (length >> 1) + 1) as k:
        pair = [points.place(block, places, at) for at in (k, length - k)]
        low, high = map(points.load, pair)
        for address, point in zip(pair, points.untangled(low, high, points.root(roots, k))):
            points.store(address, point)
    return b.function
