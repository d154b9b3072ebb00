"""Modules of one Fourier transform, with their exact results.

`python -m tests.emitters.cpu.transforms` runs those with ragged ends between guard pages.
"""

import math

import numpy as np
import scipy.fft

import emitters
from tests.emitters.cpu.guarded import guard, guarded_copy
from tests.emitters.passes.support import module_text, normal, shape_of

TRANSFORMS = {"FFT": scipy.fft.fftn, "IFFT": scipy.fft.ifftn, "RFFT": scipy.fft.rfftn, "IRFFT": scipy.fft.irfftn}
RAGGED = [
    ("FFT", (19,), (120,), 4),  # One round of rows.
    ("IFFT", (), (21 * 35,), 4),  # Two rounds.
    ("RFFT", (), (2 * 33 * 35,), 4),  # Two rounds, and a kernel that untangles.
    ("IRFFT", (2,), (2 * 18 * 27,), 4),
    ("RFFT", (2,), (18, 38), 4),  # A round that untangles, and a round of columns.
    ("IRFFT", (), (17, 9, 44), 4),
    ("IFFT", (), (263, 17), 4),  # Bluestein's algorithm within a round.
    ("IRFFT", (17,), (2 * 131,), 4),
    ("RFFT", (19,), (45,), 4),  # Odd real lengths.
    ("IRFFT", (19,), (131,), 4),
]


def module_of(kind, x, lengths):
    real = np.finfo(x.dtype).dtype
    dims = (*x.shape[:-1], lengths[-1] // 2 + 1 if kind == "RFFT" else lengths[-1])
    result = shape_of(np.zeros((), real if kind == "IRFFT" else np.result_type(real, 1j)), dims)
    return module_text(f"{result} fft(p0), fft_type={kind}, fft_length={{{','.join(map(str, lengths))}}}", x)


def case(kind, batch, lengths, precision):
    """Return a module, its argument and its exact result."""
    dims = (*batch, *lengths[:-1], lengths[-1] // 2 + 1 if kind == "IRFFT" else lengths[-1])
    x = normal(dims, f"f{precision}" if kind == "RFFT" else f"c{2 * precision}")
    wide = x.astype(np.result_type(x, np.float64 if precision == 4 else np.longdouble))
    return module_of(kind, x, lengths), x, TRANSFORMS[kind](wide, lengths, range(-len(lengths), 0))


def assert_accurate(got, want, lengths):
    """The bound that docs/numerics.md gives."""
    assert got.shape == want.shape
    error = np.sqrt((abs(got - want) ** 2).sum() / (abs(want) ** 2).sum())
    assert error <= (1 + math.log2(math.prod(lengths)) / 5) * np.finfo(got.dtype).eps


if __name__ == "__main__":
    for kind, batch, lengths, precision in RAGGED:
        print(kind, batch, lengths, flush=True)
        module, x, want = case(kind, batch, lengths, precision)
        artifact = emitters.compile(module)
        for at_end in (False, True):
            argument = guarded_copy(x, guard(at_end))
            assert_accurate(*artifact.load()(argument), want, lengths)
