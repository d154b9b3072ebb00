"""One-instruction modules, compiled and run."""

import numpy as np

import emitters
from tests.reference.elementwise import element_of


def shape_of(x, dims=None):
    """The HLO shape of an array, or of one like it with other `dims`."""
    x = np.asarray(x)
    return f"{element_of(x)}[{','.join(map(str, x.shape if dims is None else dims))}]"


def module_text(root, *arguments, computations=""):
    """A module whose root is `root`, in which the arguments are called p0, p1 and so on."""
    parameters = "".join(f"  p{n} = {shape_of(x)} parameter({n})\n" for n, x in enumerate(arguments))
    return f"HloModule test\n{computations}\nENTRY main {{\n{parameters}  ROOT result = {root}\n}}\n"


def run(root, *arguments, computations=""):
    return emitters.compile(module_text(root, *arguments, computations=computations)).load()(*arguments)


def normal(dims, dtype, seed=0):
    real, imag = np.random.default_rng(seed).standard_normal((2, *dims))
    return np.asarray(real + 1j * imag if np.dtype(dtype).kind == "c" else real).astype(dtype)


def assert_close(got, want, ulps):
    """The error is within `ulps` roundings, in `got`'s type, of the largest element."""
    assert got.shape == want.shape
    bound = ulps * np.finfo(got.dtype).eps * abs(want).max(initial=0)
    np.testing.assert_allclose(got, want, rtol=0, atol=bound, equal_nan=False)
