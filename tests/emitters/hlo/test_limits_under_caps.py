"""A module that would be huge is refused by a process whose memory and CPU time are capped far below its needs."""

import subprocess
import sys

import pytest

CAPPED = """
import resource, sys
from emitters import compile  # This loads the compiler, before the caps are set.
from hlokiln.errors import ModuleError
source = sys.stdin.read()
size = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (size + (256 << 20),) * 2)
resource.setrlimit(resource.RLIMIT_CPU, (20, 20))
try:
    compile(source)
except ModuleError as refusal:
    print(refusal)
"""
DOUBLING_CALLS = "f0 { x = f32[] parameter(0)  ROOT y = f32[] negate(x) }\n" + "".join(
    f"f{n + 1} {{ x = f32[] parameter(0)  y = f32[] call(x), to_apply=f{n}  ROOT z = f32[] call(y), to_apply=f{n} }}\n"
    for n in range(60)
)
BOMBS = {
    "calls that double": DOUBLING_CALLS,
    "an array": "ENTRY e { ROOT x = f32[1000000,1000000,1000000] iota(), iota_dimension=0 }",
    "nested tuples": f"ENTRY e {{ ROOT x = {'(' * 100000}f32[]{')' * 100000} parameter(0) }}",
    "the arena": """ENTRY e { x = f32[900000,16] parameter(0)  w = f32[200000,16] parameter(1)
      y = f32[900000,200000] dot(x, w), lhs_contracting_dims={1}, rhs_contracting_dims={1}
      ROOT z = f32[900000,16] dot(y, w), lhs_contracting_dims={1}, rhs_contracting_dims={0} }""",
}


@pytest.mark.parametrize("name", BOMBS)
def test_refused_under_caps(name):
    done = subprocess.run([sys.executable, "-c", CAPPED], input=BOMBS[name], capture_output=True, text=True)
    assert "limit" in done.stdout, done.stderr
