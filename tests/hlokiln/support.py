import os
import subprocess
import sys

# Modules that need no `ml_dtypes`. Between them they use library routines, literals, f16 and complex numbers.
MODULES_OF_NUMPY_TYPES = [
    """less { a = f32[] parameter(0)  b = f32[] parameter(1)  ROOT c = pred[] compare(a, b), direction=LT }
    ENTRY e { x = f32[64,64] parameter(0)  y = f32[64,64] dot(x, x), lhs_contracting_dims={1}, rhs_contracting_dims={0}
      z = f32[64,64] tanh(y)  ROOT s = f32[64,64] sort(z), dimensions={1}, to_apply=less }""",
    """ENTRY e { x = f16[3] parameter(0)  c = f16[3] constant({1, 2.5, -3})  y = f16[3] multiply(x, c)
      z = f16[3] reduce-precision(y), exponent_bits=4, mantissa_bits=3  ROOT n = s8[3] convert(z) }""",
    "ENTRY e { x = c64[8] parameter(0)  ROOT f = c64[8] fft(x), fft_type=FFT, fft_length={8} }",
]


def in_new_process(program, *arguments, **variables):
    """Run Python source in a fresh interpreter with these environment variables, and return what it prints."""
    command = [sys.executable, "-c", program, *map(str, arguments)]
    ended = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True, timeout=300)
    assert ended.returncode == 0, ended.stderr
    return ended.stdout


def with_format_version(artifact_bytes, version):
    return artifact_bytes[:8] + version.to_bytes(4, "little") + artifact_bytes[12:]
