"""Linear layers with weights in each format that models use, and the two modules that steady weights split them into.

The numbers are small integers and the scales are powers of two, so every sum is exact in any order.

`python -m tests.emitters.cpu.weights SEED...` checks a random layer and a dot for each seed, between guard pages.
"""

import random
import sys
from typing import NamedTuple

import numpy as np

import emitters
from emitters.cpu.matmul.prepacking import packed_weights
from emitters.hlo.builder import HloArray, dot, elementwise, operation, parameter, stack
from emitters.hlo.module import Computation, Module, post_order
from emitters.hlo.printer import print_module
from emitters.hlo.shapes import ELEMENT_TYPES, F32, ArrayShape
from emitters.machine import MACHINES
from emitters.passes.substitution import substitute
from hlokiln.format.targets import resolve
from tests.emitters.cpu.emulation import emulated
from tests.emitters.cpu.guarded import guard, guarded_copy

GROUP = 32


class Weights(NamedTuple):
    """The arrays of a format, the function that makes an [n, k] matrix of them in HLO, and that matrix."""

    arrays: list
    make: object
    matrix: np.ndarray


def integers(low, high, shape, element):
    return np.random.default_rng([high, *shape]).integers(low, high, shape).astype(ELEMENT_TYPES[element].dtype)


def scales(*shape):
    return np.exp2(integers(-2, 2, shape, "f32"))


def plain(element):
    def weights(n, k):
        w = integers(-8, 8, (n, k), element)
        return Weights([w], lambda w: w.convert(F32), w.astype(np.float32))

    return weights


def scaled_int8(n, k):
    w, s = integers(-128, 128, (n, k), "s8"), scales(n, 1)
    return Weights([w, s], lambda w, s: w.convert(F32) * s, w * s)


def scaled_columns(n, k):
    """Weights that are stored as [k, n]."""
    w, s = integers(-128, 128, (k, n), "s8"), scales(n)
    return Weights([w, s], lambda w, s: (w.convert(F32) * s).transpose((1, 0)), (w * s).T)


def _in_groups(n, k, arrays, make, values):
    s, z = scales(n, k // GROUP, 1), integers(0, 16, (n, k // GROUP, 1), "u8")

    def dequantised(s, z, *arrays):
        grouped = make(*arrays).reshape((n, k // GROUP, GROUP))
        return ((grouped.convert(F32) - z.convert(F32)) * s).reshape((n, k))

    matrix = (values.astype(np.float32).reshape(n, -1, GROUP) - z) * s
    return Weights([s, z, *arrays], dequantised, matrix.reshape(n, k))


def grouped(element, low, high):
    def weights(n, k):
        w = integers(low, high, (n, k), element)
        return _in_groups(n, k, [w], lambda w: w, w)

    return weights


def offset_nibbles(n, k):
    """The scale and the offset contract into one operation."""
    w, s, z = integers(0, 16, (n, k // GROUP, GROUP), "u4"), scales(n, k // GROUP, 1), scales(n, k // GROUP, 1)
    return Weights([s, z, w], lambda s, z, w: (w.convert(F32) * s - z).reshape((n, k)), (w * s - z).reshape(n, k))


def masked_nibbles(n, k):
    w = integers(0, 256, (n, k // 2), "u8")
    return _in_groups(n, k, [w], lambda w: stack([w & 15, w >> 4], 2), np.stack([w & 15, w >> 4], 2))


def shifted_nibbles(n, k):
    def make(w):
        return stack([elementwise("shift-right-arithmetic", half, 4) for half in (w << 4, w)], 2)

    w = integers(-128, 128, (n, k // 2), "s8")
    return _in_groups(n, k, [w], make, np.stack([w << 4 >> 4, w >> 4], 2))


# Each format, and the bits that it should take for a weight.
FORMATS = {
    "f32": (plain("f32"), 32),
    "bf16": (plain("bf16"), 16),
    "f16": (plain("f16"), 16),
    "s8": (plain("s8"), 8),
    "s4": (plain("s4"), 4),
    "scaled s8": (scaled_int8, 8),
    "scaled columns": (scaled_columns, 8),
    "grouped u8": (grouped("u8", 0, 256), 8),
    "grouped u4": (grouped("u4", 0, 16), 4),
    "offset nibbles": (offset_nibbles, 4),
    "masked nibbles": (masked_nibbles, 4),
    "shifted nibbles": (shifted_nibbles, 4),
}


def parameters(arrays):
    elements = {element.dtype: element for element in ELEMENT_TYPES.values() if element.name != "token"}
    return [HloArray(parameter(at, ArrayShape(elements[x.dtype], x.shape))) for at, x in enumerate(arrays)]


def module_text(inputs, result):
    entry = Computation(tuple(x.instruction for x in inputs), result.instruction)
    return print_module(Module(entry, tuple(x.instruction.shape for x in inputs), result.instruction.shape))


def layer(x, weights, target="host", *, is_steady, on_left=False):
    """Return the module of `x @ weights.T + 1`, its arguments, and the packed array if the weights are steady."""
    arguments = [x, *weights.arrays]
    inputs = parameters(arguments)
    matrix = weights.make(*inputs[1:])
    product = dot(matrix, inputs[0], (1, 1)) if on_left else dot(inputs[0], matrix, (1, 1))
    result = (product.transpose((1, 0)) if on_left else product) + 1
    if not is_steady:
        return module_text(inputs, result), arguments, None
    return with_steady_operand(inputs, arguments, product, 1 - on_left, result, target)


def with_steady_operand(inputs, arguments, product, operand, result, target):
    """Pack an operand of `product`. Return the module of `result` that reads it, its arguments, and the array."""
    stored, view = packed_weights(product.instruction, operand, MACHINES[resolve(target)])
    viewed = view(stored).instruction
    copies = [value for value in post_order([viewed], lambda value: value.operands) if value.opcode == "copy"]
    kept = [*copies, stored.instruction]
    packed = [emitters.compile(module_text(inputs, HloArray(value)), target).load()(*arguments)[0] for value in kept]
    inputs = inputs + parameters([*arguments, *packed])[len(inputs) :]
    given = {each.instruction: each.instruction for each in inputs}
    (viewed,) = substitute([viewed], given | dict(zip(kept, list(given)[len(arguments) :])))
    (root,) = substitute([result.instruction], given | {product.instruction.operands[operand]: viewed})
    return module_text(inputs, HloArray(root)), [*arguments, *packed], packed[-1]


def check_random_dot(seed):
    """Check a dot with several axes of each kind, in any order, whose right operand may be steady and scaled."""
    rng = random.Random(seed)
    sizes = {"b": rng.choice([1, 1, 3]), "m": rng.choice([1, 1, 2, 7, 70]), "i": rng.choice([1, 1, 3])}
    sizes |= {"k": rng.choice([8, 16, 33, 64]), "l": rng.choice([1, 2, 5]), "n": rng.choice([16, 19, 48])}
    sizes["o"] = rng.choice([1, 1, 3, 8])
    left, right = "".join(rng.sample("bmikl", 5)), "".join(rng.sample("bklno", 5))
    wide, narrow = rng.choice(["f32", "f32", "f64", "s32"]), rng.choice(["s4", "u4", "s8", "u8", "bf16", "f32"])
    target, scaled = (
        rng.choice(["x86-64-v2", "x86-64-v3", "x86-64-zen4"]),
        sorted(rng.sample(range(5), rng.randrange(4))),
    )
    print(seed, left, right, sizes, wide, narrow, target, scaled, flush=True)
    x, w = (
        integers(-3, 4, [sizes[axis] for axis in left], wide),
        integers(0, 8, [sizes[axis] for axis in right], narrow),
    )
    s = integers(1, 4, [size if axis in scaled else 1 for axis, size in enumerate(w.shape)], wide)
    kept = "b" + "".join(axis for axis in left + right if axis in "mino")
    expected, inputs = np.einsum(f"{left},{right}->{kept}", x, w.astype(x.dtype) * s), parameters([x, w, s])
    numbers = {
        f"{side}_{kind}_dims": tuple(map(axes.index, names))
        for side, axes in (("lhs", left), ("rhs", right))
        for kind, names in (("batch", "b"), ("contracting", "kl"))
    }
    matrix = inputs[1].convert(inputs[0].element) * inputs[2]
    product = operation("dot", matrix.element, expected.shape, inputs[0], matrix, algorithm="unset", **numbers)
    buffer_type, module, arguments = guard(at_end=seed % 3 > 0), module_text(inputs, product), [x, w, s]
    with emulated(target) as target:
        if rng.random() < 0.6:
            module, arguments, _ = with_steady_operand(inputs, arguments, product, 1, product, target)
        (y,) = emitters.compile(module, target).load()(*(guarded_copy(each, buffer_type) for each in arguments))
    np.testing.assert_array_equal(y, expected)


def check_random_layer(seed):
    choose = random.Random(seed).choice
    name, is_steady = list(FORMATS)[seed % len(FORMATS)], choose([True, True, False])
    m, n = choose([1, 1, 2, 3, 5, 8, 9, 17, 33, 131, 395]), choose([16, 21, 40, 75, 128, 259, 1100])
    k = choose([32, 96, 416, 1600] if name.startswith("grouped") or "nibbles" in name else [17, 24, 96, 301, 1603])
    target, on_left = choose(["x86-64-v2", "x86-64-v3", "x86-64-v3", "x86-64-v4"]), choose([False, False, True])
    print(seed, name, m, k, n, target, is_steady, on_left, flush=True)
    buffer_type = guard(at_end=seed % 3 > 0)
    weights, x = FORMATS[name][0](n, k), integers(-2, 3, (m, k), "f32")
    with emulated(target) as target:
        module, arguments, _ = layer(x, weights, target, is_steady=is_steady, on_left=on_left)
        (y,) = emitters.compile(module, target).load()(*(guarded_copy(each, buffer_type) for each in arguments))
    np.testing.assert_array_equal(y, x @ weights.matrix.T + 1)


if __name__ == "__main__":
    for seed in sys.argv[1:]:
        check_random_layer(int(seed))
        check_random_dot(int(seed))
