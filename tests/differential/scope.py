"""The values of a computation that is being generated, and a bound on the magnitude of each.

Results are compared exactly, although a compiler may reorder sums and contract multiply-adds. That works because such
operations are given only whole numbers, which are so small that every partial result is exact. To ensure this, each
value has a *bound* on its magnitude. The bound is infinite if the value may not be a whole number.
"""

import math

import ml_dtypes
import numpy as np

from emitters.hlo import builder as b
from emitters.hlo.shapes import ELEMENT_TYPES, PRED, S8, S32, ArrayShape, Kind
from tests.reference.elementwise import convert, element_of

SMALL = 4
LARGEST_ARRAY = 400_000
_COMMON_TYPES = ["f32"] * 8 + ["s32"] * 3 + ["f64", "f64", "pred", "s8", "s16", "s64", "u8", "u16", "u32", "u64", "c64"]
_RARE_TYPES = ["bf16", "f16"] * 3 + ["c128", "s2", "s4", "u2", "u4", "f8e4m3fn", "f8e5m2", "f8e4m3fnuz", "f8e3m4"]
_SIZES = [1, 1, 2, 2, 3, 3, 4, 5, 7, 8, 9, 15, 16, 17, 31, 32, 33, 63, 64, 65]
_LONG_SIZES = [100, 127, 128, 129, 255, 256, 257, 500, 1000, 1025]


def is_ordered(element):
    return not element.is_complex


def is_numeric(element):
    return element is not PRED


def is_inexact(element):
    return element.is_float or element.is_complex


def exact_range(element):
    """Return the magnitude up to which `element` holds every whole number."""
    if not is_inexact(element):
        return math.inf
    info = ml_dtypes.finfo(element.dtype)
    return min(2 ** (info.nmant + 1), float(info.max))


class Scope:
    """The source of randomness for one computation, and the values that its next operation may use.

    The other files call a scope `s`. A `portable` scope avoids what XLA:CPU computes differently: narrow floats,
    special values and extreme integers. A `large` scope makes arrays that are big enough for threads to share. `depth`
    counts the computations around this one.
    """

    def __init__(self, random, portable, large, depth=0):
        self.random, self.portable, self.large, self.depth = random, portable, large, depth
        self.values, self.bounds = [], {}
        self.parameters, self.arguments = [], []
        # The results of elementary functions. They are inexact, so no other operation may use them.
        self.approximate = []

    def nested(self):
        return Scope(self.random, self.portable, self.large, self.depth + 1)

    def chance(self, probability):
        return self.random.random() < probability

    def shuffled(self, items):
        items = list(items)
        return self.random.sample(items, len(items))

    def subset(self, items, probability=0.5):
        return [item for item in items if self.chance(probability)]

    def element(self, accept=lambda element: True):
        """Return a random element type that `accept` allows."""
        names = _COMMON_TYPES if self.portable else _COMMON_TYPES + _RARE_TYPES
        return self.random.choice([ELEMENT_TYPES[name] for name in names if accept(ELEMENT_TYPES[name])])

    def size(self):
        """Return a random size for one dimension, often next to a multiple of a vector's width."""
        if not self.portable and self.chance(0.01):
            return 0
        return self.random.choice(_LONG_SIZES if self.chance(0.3 if self.large else 0.03) else _SIZES)

    def divisor(self, number):
        """Return a random small divisor of `number`."""
        return self.random.choice([n for n in range(1, 70) if number % n == 0])

    def dims(self):
        while True:
            dims = [self.size() for _ in range(self.random.choice([0, 1, 1, 2, 2, 2, 2, 3, 3, 4, 5]))]
            if self.large and len(dims) == 1:
                dims = [self.random.randint(50_000, 140_000)]
            if 50_000 <= math.prod(dims) <= 200_000 if self.large else math.prod(dims) <= 5000:
                return tuple(dims)

    def bound(self, *values):
        """Return the largest of the values' bounds."""
        return max(self.bounds.get(x.instruction, math.inf) for x in values)

    def note(self, x, bound):
        """Record the bound of `x`, and return `x`."""
        self.bounds[x.instruction] = bound if bound <= exact_range(x.element) else math.inf
        return x

    def add(self, x, bound=math.inf):
        """Record the bound of `x`, and offer `x` to later operations unless it is too large."""
        if math.prod(x.dims) <= LARGEST_ARRAY:
            self.values.append(self.note(x, bound))

    def pick(self, accept=lambda element: True, min_rank=0):
        """Return an earlier value, or occasionally a new one.

        The latest value is the likeliest, so that a module has both long chains and producers with several users.
        """
        candidates = [x for x in self.values if accept(x.element) and x.rank >= min_rank]
        if candidates and self.chance(0.93):
            return candidates[-1] if self.chance(0.5) else self.random.choice(candidates)
        while len(dims := self.dims()) < min_rank:
            pass
        return self.like(self.element(accept), dims)

    def like(self, element, dims):
        """Return a value of the given type and dimensions, which is reused, derived from another value, or new."""
        dims = tuple(dims)
        same_dims = [x for x in self.values if x.dims == dims]
        same_type = [x for x in same_dims if x.element is element]
        if same_type and self.chance(0.6):
            return self.random.choice(same_type)
        if same_dims and self.chance(0.3):
            return self.convert(self.random.choice(same_dims), element)
        if dims and self.chance(0.2):
            axes = self.subset(range(len(dims)), 0.4)
            x = self.like(element, [dims[axis] for axis in axes])
            return self.note(x.broadcast(dims, axes), self.bound(x))
        if dims and element is not PRED and self.chance(0.05):
            axis = self.random.randrange(len(dims))
            return self.convert(self.note(b.iota(S32, dims, axis), dims[axis]), element)
        sources = [x for x in self.values if 0 not in x.dims]
        if sources and self.chance(0.8 if self.depth else 0.15):
            return self.convert(self._resized(self.random.choice(sources), dims), element)
        return self.given(*self._data(element, dims))

    def _resized(self, x, dims):
        """Return the elements of `x`, repeated or cut to fill `dims`."""
        have, need = math.prod(x.dims), math.prod(dims)
        repeats = max(1, -(-need // have))
        flat = x.broadcast_to((repeats, *x.dims) if repeats > 1 else x.dims).reshape([repeats * have])
        start = self.random.randint(0, repeats * have - need)
        return self.note(flat[start : start + need].reshape(dims), self.bound(x))

    def numpy_random(self):
        return np.random.default_rng(self.random.getrandbits(32))

    def _data(self, element, dims):
        """Return a random NumPy array and its bound."""
        random = self.numpy_random()
        if not self.portable and element.is_integer and self.chance(0.4):
            return convert(random.integers(-(2**63), 2**63, dims) >> random.integers(0, 64, dims), element), math.inf
        if not self.portable and element.is_float and self.chance(0.25):
            special = random.choice([np.nan, np.inf, -np.inf, -0.0, 1e-40, 3e9], dims)
            rate = self.random.choice([0, 0.02])
            return convert(np.where(random.random(dims) < rate, special, random.normal(0, 4, dims)), element), math.inf
        if element is PRED:
            return np.asarray(random.random(dims) < 0.5), 1
        real, imag = random.integers(0 if element.kind is Kind.UNSIGNED else -SMALL, SMALL + 1, (2, *dims))
        return convert(real + 1j * imag, element), SMALL

    def given(self, data, bound=math.inf):
        """Return `data` as a parameter or a constant of the computation."""
        element = element_of(data)
        if self.depth or (data.size < 100 and self.chance(0.6 if data.ndim == 0 else 0.15)):
            return self.note(b.operation("constant", element, data.shape, literal=data), bound)
        self.parameters.append(b.parameter(len(self.parameters), ArrayShape(element, data.shape)))
        self.arguments.append(data)
        self.add(x := b.HloArray(self.parameters[-1]), bound)
        return self.note(x, bound)

    def indices(self, dims, limit, element=None):
        """Return indices that are mostly in [0, limit], with some just outside that range."""
        element = element or self.element(
            lambda element: element.is_integer and element.bits >= (32 if self.portable else 8)
        )
        if self.chance(0.7 if self.depth else 0.2):
            x = self.like(S32, dims)
            return (x % (limit + 2)).convert(element)
        values = convert(self.numpy_random().integers(-1, limit + 2, dims), element)
        if math.prod(dims) <= 4 and self.chance(0.4):
            return self.note(b.operation("constant", element, dims, literal=np.asarray(values)), math.inf)
        return self.given(values)

    def convert(self, x, element):
        """Return `x` converted to `element`, with a bound that allows for wrapping."""
        bound = 1 if PRED in (x.element, element) else self.bound(x)
        if x.element.is_complex and not element.is_complex:
            x = x.real
        if element.is_integer and (element.kind is Kind.UNSIGNED or bound >= 2 ** (element.bits - 1)):
            bound = 2**element.bits
        if x.element.is_integer and x.element.bits >= 32 and element.is_float and element.bits < 32:
            # The evaluator goes through f64, which would round a 64-bit integer twice.
            x = x.convert(S32)
        return self.note(x.convert(element), bound)

    def whole(self, x):
        """Return small whole numbers that are computed from `x`.

        None of them is NaN or -0, because a compiler may choose the sign bits of those.
        """
        if x.element.is_complex:
            return self.note(b.make_complex(self.whole(x.real), self.whole(x.imag)), SMALL)
        return self.note((x.convert(S8) % (SMALL + 1)).convert(x.element), SMALL)

    def within(self, x, bound):
        """Return `x` if its bound is at most `bound`, and otherwise small whole numbers computed from it."""
        return self.whole(x) if is_inexact(x.element) and self.bound(x) > bound else x

    def canonical(self, x):
        """Return `x`, or small whole numbers computed from it if the signs of its zeros and NaNs are unspecified."""
        return self.whole(x) if is_inexact(x.element) and x.instruction.opcode != "parameter" else x

    def summable(self, x, terms):
        """Return `x` or a value computed from it, such that the sum of any `terms` of its elements is exact."""
        if SMALL * terms > exact_range(x.element):
            x = self.convert(x, ELEMENT_TYPES["f32"])
        return self.within(x, exact_range(x.element) / max(terms, 1))
