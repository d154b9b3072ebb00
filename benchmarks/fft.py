"""Races Fourier transforms against XLA's and SciPy's: python -m benchmarks.fft [PATTERN]

A ratio is the peer's time over ours, and SciPy may use every core. The error is the root mean square, relative to the
result's and in units of the type's epsilon, against SciPy in a wider type. The second table has whole programs.
"""

import os
import re
import statistics
import sys
import tempfile

import jax
import jax.numpy as jnp
import numpy as np
import scipy.fft
from jax import lax

import hlokiln
from benchmarks.timing import median_time, once

STEPS = 200
WIDER = {"f4": np.float64, "f8": np.longdouble, "c8": np.complex128, "c16": np.clongdouble}
TRANSFORMS = [
    ("fft", "c8", [(64,), (1024,), (16384,), (1 << 20,), (1000,), (44100,), (127,), (1009,), (100_003,)]),
    ("fft", "c8", [(16384, 8), (4096, 64), (256, 1024), (16, 16384), (512, 360), (512, 143), (512, 61), (256, 521)]),
    ("fft", "c16", [(256,), (65536,), (100_000,), (10_007,), (256, 512)]),
    ("rfft", "f4", [(512,), (1 << 18,), (48_000,), (6561,), (1000, 400), (512, 1024), (256, 625)]),
    ("rfft", "f8", [(4096,), (10**6,), (128, 1000)]),
    ("irfft", "c8", [(4097,), (512, 513)]),
    ("fft2", "c8", [(32, 32), (256, 256), (1024, 1024), (300, 500), (211, 199), (1024, 8, 8)]),
    ("rfft2", "f8", [(64, 64), (512, 512)]),
    ("irfft2", "c8", [(480, 321)]),
    ("fftn", "c8", [(64, 64, 64), (30, 50, 70)]),
    ("rfftn", "f8", [(32, 32, 32), (96, 96, 96)]),
]


def split_step(wave):
    """Advance a nonlinear Schrödinger equation, by turns in space and in frequency."""
    drift = jnp.exp(-0.01j * sum(k**2 for k in jnp.ix_(*map(jnp.fft.fftfreq, wave.shape)))).astype(wave.dtype)

    def step(_, wave):
        return jnp.fft.ifftn(jnp.fft.fftn(wave * jnp.exp(0.001j * abs(wave) ** 2)) * drift)

    return lax.fori_loop(0, STEPS, step, wave)


def burgers(velocity):
    """Advance Burgers' equation by a pseudo-spectral method."""
    k = jnp.arange(len(velocity) // 2 + 1, dtype=velocity.dtype)

    def step(_, spectrum):
        return (spectrum - 1e-4j * k * jnp.fft.rfft(jnp.fft.irfft(spectrum) ** 2)) / (1 + 1e-3 * k**2)

    return jnp.fft.irfft(lax.fori_loop(0, STEPS, step, jnp.fft.rfft(velocity)))


def vortices(vorticity):
    """Advance the Navier-Stokes equations in a periodic square."""
    n = len(vorticity)
    kx, ky = (k.astype(vorticity.dtype) for k in jnp.ix_(jnp.fft.fftfreq(n, 1 / n), jnp.fft.rfftfreq(n, 1 / n)))
    squared = kx**2 + ky**2

    def step(_, spectrum):
        stream = spectrum / jnp.maximum(squared, 1)
        u, v, dx, dy = (jnp.fft.irfft2(1j * each) for each in (ky * stream, -kx * stream, kx * spectrum, ky * spectrum))
        return (spectrum - 1e-3 * jnp.fft.rfft2(u * dx + v * dy) * (squared < n**2 / 9)) / (1 + 1e-5 * squared)

    return jnp.fft.irfft2(lax.fori_loop(0, STEPS // 10, step, jnp.fft.rfft2(vorticity)))


PROGRAMS = [
    ("vortices", vortices, "f4", [(32, 32), (256, 256)]),
    ("split step", split_step, "c8", [(64,), (1024,), (64, 64)]),
    ("Burgers", burgers, "f8", [(32,), (256,), (4096,)]),
    ("stft", lambda x: abs(jax.scipy.signal.stft(x, nperseg=512)[2]), "f4", [(160_000,)]),
    ("fftconvolve", lambda x: jax.scipy.signal.fftconvolve(x, x[:31, :31], "same"), "f4", [(256, 256)]),
    ("fftconvolve", lambda x: jax.scipy.signal.fftconvolve(x, x[:1000]), "f4", [(50_000,)]),
    ("dct", jax.scipy.fft.dct, "f4", [(512, 256)]),
    ("dctn", jax.scipy.fft.dctn, "f4", [(256, 256)]),
    ("first axis", lambda x: jnp.fft.fft(x, axis=0), "c8", [(512, 512)]),
    ("first axis, real", lambda x: jnp.fft.rfft(x, axis=0), "f4", [(512, 512)]),
]


def normal(shape, dtype):
    real, imag = np.random.default_rng(0).standard_normal((2, *shape))
    return (real + 1j * imag if dtype[0] == "c" else real).astype(dtype)


def measure(function, argument):
    """Return the seconds of the first call, those of a later call, and the result."""
    jitted = jax.jit(lambda x: function(x))  # A new function, so that JAX compiles it again.
    first, result = once(lambda: jitted(argument).block_until_ready())
    return first, median_time(lambda: jitted(argument).block_until_ready()), np.asarray(result)


def race(label, function, x):
    """Print the start of a table's row, and return our time, its ratio to XLA's, and our result."""
    with jax.enable_x64(np.finfo(x.dtype).bits == 64):
        argument = jnp.asarray(x)
        jax.jit(function).lower(argument)  # Neither side pays for the tracing of JAX's own functions.
        their_first, theirs, expected = measure(function, argument)
        hlokiln.enable(fallback=False)
        our_first, ours, result = measure(function, argument)
        hlokiln.disable()
    np.testing.assert_allclose(result, expected, rtol=0, atol=1e-3 * abs(expected).max())
    print(f"{label:34}{their_first * 1e3:7.0f}{our_first * 1e3:6.0f}", end="")
    print(f"{theirs * 1e6:11.1f}{ours * 1e6:10.1f}{theirs / ours:7.2f}x", end="")
    return ours, theirs / ours, result


def cases(rows, pattern):
    for name, *function, dtype, shapes in rows:
        for shape in shapes:
            label = f"{name} {np.dtype(dtype)} {'x'.join(map(str, shape))}"
            if re.search(pattern, label):
                yield label, name, *function, dtype, normal(shape, dtype)


def against_scipy(function, x, wider, ours, result):
    """Print the end of a transform's row, and return SciPy's time over ours."""
    theirs = median_time(lambda: function(x, workers=-1))
    exact = function(x.astype(wider))
    error = np.sqrt((abs(result - exact) ** 2).sum() / (abs(exact) ** 2).sum()) / np.finfo(x.dtype).eps
    print(f"{theirs * 1e6:11.1f}{theirs / ours:7.2f}x{error:7.2f}", flush=True)
    return theirs / ours


def summarise(peer, ratios):
    if ratios:
        print(f"against {peer}: geometric mean {statistics.geometric_mean(ratios):.2f}x, lowest {min(ratios):.2f}x")


def main(pattern=""):
    heading = f"{'first ms: XLA, ours':>47}{'XLA us':>11}{'ours':>10}{'ratio':>8}"
    with tempfile.TemporaryDirectory() as cache:
        os.environ["XDG_CACHE_HOME"] = cache  # An empty cache makes every compile a real one.
        print(f"{heading}{'SciPy us':>11}{'ratio':>8}{'error':>7}")
        xla_ratios, scipy_ratios = [], []
        for label, name, dtype, x in cases(TRANSFORMS, pattern):
            ours, ratio, result = race(label, getattr(jnp.fft, name), x)
            xla_ratios.append(ratio)
            scipy_ratios.append(against_scipy(getattr(scipy.fft, name), x, WIDER[dtype], ours, result))
        summarise("XLA", xla_ratios)
        summarise("SciPy", scipy_ratios)
        print(f"\n{heading}")
        xla_ratios = []
        for label, _, function, _, x in cases(PROGRAMS, pattern):
            xla_ratios.append(race(label, function, x)[1])
            print(flush=True)
        summarise("XLA", xla_ratios)


if __name__ == "__main__":
    main(*sys.argv[1:])
