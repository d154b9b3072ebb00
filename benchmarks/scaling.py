"""Measures compile time and peak memory for several shapes of graph at two sizes, each in a new process."""

import argparse
import gc
import resource
import subprocess
import sys
import time

import numpy as np

import emitters
from emitters.pipeline import warm_up

OPCODES = ("add", "multiply", "subtract", "maximum")


def chain(size):
    """Return a module of `size` instructions, each of which uses the one before."""
    lines = [f"v{n + 1} = f32[256] {OPCODES[n * n // 7 % 4]}(v{n}, v0)" for n in range(size)]
    return "ENTRY e {\nv0 = f32[256] parameter(0)\n" + "\n".join(lines) + "\n}"


def wide(size):
    """Return a module of about `size` instructions: a tree of sums over distinct leaves."""
    leaves, lines = size // 4, ["x = f32[256] parameter(0)"]
    for n in range(leaves):
        lines += [f"c{n} = f32[] constant({n}.5)", f"b{n} = f32[256] broadcast(c{n}), dimensions={{}}"]
        lines += [f"v{n} = f32[256] minimum(x, b{n})"]
    lines += [f"v{leaves + n} = f32[256] add(v{2 * n}, v{2 * n + 1})" for n in range(leaves - 1)]
    return "ENTRY e {\n" + "\n".join(lines) + "\n}"


def calls(size):
    """Return a module of about `size` instructions: a stack of computations, each of which calls the next."""
    depth, head = size // 3, "x = f32[256] parameter(0)"
    frames = [
        f"f{n + 1} {{ {head} y = f32[256] {OPCODES[n % 2 * 3]}(x, x) ROOT z = f32[256] call(y), to_apply=f{n} }}"
        for n in range(depth)
    ]
    return "\n".join(
        [f"f0 {{ ROOT {head} }}", *frames, f"ENTRY e {{ {head} ROOT y = f32[256] call(x), to_apply=f{depth} }}"]
    )


def constants(size):
    """Return a binary proto, as JAX would send it, with a constant of `size` kilobytes."""
    from jaxlib import _jax

    table = np.random.default_rng(0).standard_normal((size, 250), np.float32)
    text = f"""module {{ func.func @main(%x: tensor<{size}x250xf32>) -> tensor<{size}x250xf32> {{
      %c = stablehlo.constant dense<"0x{table.tobytes().hex()}"> : tensor<{size}x250xf32>
      %y = stablehlo.add %x, %c : tensor<{size}x250xf32>
      return %y : tensor<{size}x250xf32> }} }}"""
    return _jax.mlir.mlir_module_to_xla_computation(text).as_serialized_hlo_module_proto()


SHAPES = {shape.__name__: shape for shape in (chain, wide, calls, constants)}


def measure(shape, size):
    module = SHAPES[shape](size)
    warm_up()
    gc.freeze()
    start = time.perf_counter()
    emitters.compile(module)
    seconds, peak = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    print(f"{shape:10}{size:8}{seconds:8.2f} s{peak:8.0f} MiB")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--one", nargs=2, metavar=("SHAPE", "SIZE"), help="measure one module, in this process")
    if one := parser.parse_args().one:
        measure(one[0], int(one[1]))
    else:
        for shape in SHAPES:
            for size in (10_000, 100_000):
                subprocess.run([sys.executable, __file__, "--one", shape, str(size)], check=True)
