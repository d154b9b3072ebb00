"""Random elementwise operations. Each public function adds one to a scope."""

import math

from emitters.hlo import builder as b
from emitters.hlo.shapes import BF16, ELEMENT_TYPES, F16, F32, F64, PRED, Kind
from tests.differential.scope import is_numeric, is_ordered

ELEMENTARY = ["cbrt", "cosine", "erf", "exponential", "exponential-minus-one", "log", "log-plus-one", "logistic"]
ELEMENTARY += ["rsqrt", "sine", "tan", "tanh"]
_SHIFTS = ["shift-left", "shift-right-logical", "shift-right-arithmetic"]


def unary(s):
    x = s.pick()
    if x.element.is_complex:
        return s.add(s.random.choice([x.real, x.imag, -x, x.conj()]), s.bound(x))
    if x.element.is_float:
        opcodes = ["abs", "negate", "sign", "floor", "ceil", "round-nearest-afz", "round-nearest-even"]
        return s.add(b.elementwise(s.random.choice(opcodes), x), s.bound(x))
    opcodes = ["not"] if x.element is PRED else ["not", "negate", "popcnt", "count-leading-zeros"]
    s.add(b.elementwise(s.random.choice(opcodes + ["abs", "sign"] * (x.element.kind is Kind.SIGNED)), x))


def binary(s):
    x = s.pick()
    y = s.like(x.element, x.dims)
    if s.chance(0.5):
        x, y = y, x
    if x.element is PRED:
        return s.add(b.elementwise(s.random.choice(["and", "or", "xor"]), x, y), 1)
    opcodes = ["add", "subtract", "multiply"] * 2
    if x.element.is_integer:
        opcodes += ["maximum", "minimum", "and", "or", "xor", *_SHIFTS] + ["divide", "remainder"] * (not s.portable)
        return s.add(b.elementwise(s.random.choice(opcodes), x, y))
    opcode = s.random.choice(opcodes + ["maximum", "minimum"] * x.element.is_float)
    if opcode == "multiply":
        if x.element.bits >= 32:
            x, y = s.within(x, 2000), s.within(y, 2000)
        return s.add(x * y, (1 + x.element.is_complex) * s.bound(x) * s.bound(y))
    s.add(b.elementwise(opcode, x, y), s.bound(x) + s.bound(y))


def unportable(s):
    """Add an operation that has one right result, but that XLA rounds differently or has only in recent releases."""
    if s.portable:
        return
    if s.chance(0.3):
        x = s.pick(lambda element: element.is_integer)
        return s.add(b.elementwise(s.random.choice(["mulhi", "power"]), x, s.like(x.element, x.dims)))
    x = s.pick(lambda element: element in (F16, BF16, F32, F64))
    if math.prod(x.dims) < 2000 and s.chance(0.15):
        return s.add(b.elementwise("fma", x, s.like(x.element, x.dims), s.like(x.element, x.dims)))
    y = s.canonical(s.like(x.element, x.dims))
    formats = {"exponent_bits": s.random.randint(2, 11), "mantissa_bits": s.random.randint(1, 12)}
    reduced = b.operation("reduce-precision", x.element, x.dims, x, **formats)
    s.add(s.random.choice([x / y, x % y, b.elementwise("sqrt", x), reduced, b.operation("is-finite", PRED, x.dims, x)]))


def elementary(s):
    """Add an elementary function or a softmax. Its result is inexact, so it can only be a result of the module."""
    x = s.within(s.pick(lambda element: element in (F16, BF16, F32, F64)), 60)
    if x.rank and x.element.bits >= 32 and s.chance(0.4):
        axis = s.random.randrange(x.rank)
        weights = b.elementwise("exponential", (x - x.reduce("maximum", -math.inf, [axis])) * 0.125)
        s.approximate.append(weights / weights.sum(axis) if x.dims[axis] < 100 else weights)
    else:
        s.approximate.append(b.elementwise(s.random.choice(ELEMENTARY), abs(x) * 0.375))


def compare_and_select(s):
    x = s.pick()
    y = s.like(x.element, x.dims)
    total_order = x.element in (F16, BF16, F32, F64) and s.chance(0.15)
    directions = ["EQ", "NE"] + ["LT", "LE", "GT", "GE"] * is_ordered(x.element)
    keys = map(s.canonical, (x, y)) if total_order else (x, y)
    condition = b.compare(*keys, s.random.choice(directions), total_order)
    s.add(condition, 1)
    if s.chance(0.8):
        z = s.like(x.element if s.chance(0.7) else s.element(), x.dims)
        other = y if z.element is y.element else s.like(z.element, x.dims)
        s.add(b.where(condition, z, other), s.bound(z, other))


def clamp(s):
    x = s.pick(lambda element: is_ordered(element) and is_numeric(element))
    low, high = (s.like(x.element, s.random.choice([(), x.dims])) for _ in range(2))
    s.add(b.operation("clamp", x.element, x.dims, low, x, high), s.bound(low, x, high))


def convert(s):
    x = s.convert(s.pick(), s.element())
    s.add(x, s.bound(x))


def bitcast_convert(s):
    x = s.canonical(s.pick(lambda element: is_numeric(element) and is_ordered(element) and element.bits >= 8))
    target = ELEMENT_TYPES[s.random.choice("su") + str(s.random.choice([8, 16, 32, 64]))]
    if target.bits < x.element.bits:
        s.add(b.operation("bitcast-convert", target, (*x.dims, x.element.bits // target.bits), x))
    elif x.dims[-1:] == (target.bits // x.element.bits,) and target.bits > x.element.bits:
        s.add(b.operation("bitcast-convert", target, x.dims[:-1], x))
    else:
        s.add(x.bitcast(b.unsigned_type(x.element.bits)))


def map_(s):
    """Add a `map`, whose computation sometimes has a loop inside."""
    x = s.pick(lambda element: element.is_integer and element.bits >= 8)
    looping = not s.portable and math.prod(x.dims) < 100 and s.chance(0.5)

    def function(a, other):
        if looping:
            a, _ = b.while_loop(lambda _, n: n > 0, lambda a, n: [a * 3 + n, n - 1], [a, other & 3])
        return b.where(a < other, a * other, a - other)

    callee = b.computation(function, [x.element] * 2)
    s.add(b.operation("map", x.element, x.dims, x, s.like(x.element, x.dims), calls=(callee,)))
