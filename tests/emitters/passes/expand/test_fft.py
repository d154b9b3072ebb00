"""The expansion of Fourier transforms that a GPU uses agrees with NumPy, for smooth, prime and mixed lengths."""

import numpy as np
import pytest

from emitters import pipeline
from emitters.hlo.builder import parameter
from emitters.hlo.module import Instruction, post_order
from emitters.hlo.shapes import C64, ArrayShape
from emitters.passes.expand.fft import fft
from tests.emitters.passes.support import assert_close, normal, run, shape_of

TRANSFORMS = {"FFT": np.fft.fftn, "IFFT": np.fft.ifftn, "RFFT": np.fft.rfftn, "IRFFT": np.fft.irfftn}


@pytest.mark.parametrize(
    ("kind", "batch", "lengths", "precision"),
    [
        *((kind, (3,), (12,), 4) for kind in TRANSFORMS),
        *((kind, (), (3, 4, 5), 8) for kind in TRANSFORMS),
        *((kind, (2,), (1,), 4) for kind in TRANSFORMS),
        ("FFT", (), (4096,), 4),
        ("FFT", (2,), (127,), 4),
        ("IFFT", (2, 1), (2 * 3 * 5 * 7 * 11,), 8),
        ("RFFT", (2,), (131,), 4),
        ("IRFFT", (), (6 * 257,), 8),
        ("FFT", (), (131 * 137,), 8),
        ("IRFFT", (2,), (33, 40), 4),
        ("FFT", (0,), (8,), 4),
    ],
)
def test_a_transform_matches_numpy(kind, batch, lengths, precision, monkeypatch):
    monkeypatch.setattr(pipeline, "lower_fft", lambda instruction, machine: fft(instruction))  # No simulator is needed.
    real, complex_type = f"f{precision}", f"c{2 * precision}"
    dims = (*batch, *lengths[:-1], lengths[-1] // 2 + 1 if kind == "IRFFT" else lengths[-1])
    x = normal(dims, real if kind == "RFFT" else complex_type)
    want = TRANSFORMS[kind](x.astype(np.result_type(x, float)), lengths, range(-len(lengths), 0))
    result = shape_of(want.astype(real if kind == "IRFFT" else complex_type))
    (got,) = run(f"{result} fft(p0), fft_type={kind}, fft_length={{{','.join(map(str, lengths))}}}", x)
    assert_close(got, want, 8)


@pytest.mark.parametrize("n", [2**30, 2**31 - 1, 3**19])
def test_the_number_of_dots_grows_only_with_the_logarithm_of_the_length(n):
    shape = ArrayShape(C64, (n,))
    transform = Instruction("fft", shape, (parameter(0, shape),), {"fft_type": "FFT", "fft_length": (n,)})
    graph = post_order([fft(transform)], lambda instruction: instruction.operands)
    assert sum(instruction.opcode == "dot" for instruction in graph) <= n.bit_length()
