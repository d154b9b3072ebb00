"""What a case of the sweep is, and the inputs and transformations that the families build their cases from."""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

TYPES = {
    "pred": np.bool_, "u8": np.uint8, "s16": np.int16, "s32": np.int32, "s64": np.int64, "bf16": jnp.bfloat16,
    "f32": np.float32, "f64": np.float64, "c64": np.complex64, "c128": np.complex128,
}  # fmt: skip
_WIDE_TYPES = ("s64", "f64", "c128")


class Input(NamedTuple):
    """An argument of a case. It is made only when the case runs, by calling `make` with a NumPy generator."""

    type: str
    shape: tuple[int, ...]
    make: Callable

    def __str__(self):
        return f"{self.type}[{','.join(map(str, self.shape))}]"


class Case:
    """A function and its inputs.

    Floats must agree with XLA's to within `tolerance` of the largest result; the default follows from their type.
    `outliers` is the share of results that may differ by more, as when a last bit makes a sampler reject a draw.
    """

    def __init__(self, title, function, *inputs, tolerance=None, outliers=0.0, x64=False):
        self.name = " ".join([title, *map(str, inputs)])
        self.function, self.inputs, self.tolerance, self.outliers = function, inputs, tolerance, outliers
        self.x64 = x64 or any(each.type in _WIDE_TYPES for each in inputs)

    def arguments(self):
        rng = np.random.default_rng(0)
        return [jax.device_put(each.make(rng)) for each in self.inputs]


def drawn(type, shape, draw):
    """Return an input whose elements come from `draw(rng, shape)`."""
    return Input(type, shape, lambda rng: np.asarray(draw(rng, shape)).astype(TYPES[type]))


def array(type, *shape):
    """Return an input of normal floats, of integers from a wide range, or of booleans that are true half the time."""
    if type == "pred":
        return indices(2, *shape, type=type)
    if type[0] in "su":
        return indices(min(np.iinfo(TYPES[type]).max, 1 << 30), *shape, type=type)
    if type[0] == "c":
        return drawn(type, shape, lambda rng, shape: rng.standard_normal(shape) + 1j * rng.standard_normal(shape))
    return drawn(type, shape, lambda rng, shape: rng.standard_normal(shape, np.float64 if type == "f64" else "f"))


def uniform(type, low, high, *shape):
    return drawn(type, shape, lambda rng, shape: rng.uniform(low, high, shape))


def increasing(type, length):
    """Return an input that rises from 0 to 1 in uneven steps."""
    return drawn(type, (length,), lambda rng, _: np.cumsum(rng.uniform(0.5, 1.5, length)) / length)


def indices(limit, *shape, type="s32"):
    return drawn(type, shape, lambda rng, shape: rng.integers(limit, size=shape))


def sorted_indices(limit, length):
    return drawn("s32", (length,), lambda rng, shape: np.sort(rng.integers(limit, size=shape)))


def permutation(*shape):
    return drawn("s32", shape, lambda rng, shape: rng.permutation(math.prod(shape)).reshape(shape))


KEY = Input("key", (), lambda _: jax.random.key(0))


def grad(function, argnums=0):
    """Return the gradient of the sum of the squares of the results of `function`."""
    return jax.grad(lambda *arguments: jnp.sum(abs(function(*arguments)) ** 2), argnums)
