"""The time to compile a large model again after one layer has changed, beside a cold compile of the same module.

Each time covers the request, the compile, the download and the load, through a service on this machine. The cold
compile and the recompile each have a new service, and the second has compiled the model once before the edit.
Run it as `python -m benchmarks.recompile`.
"""

import itertools
import statistics
import tempfile
import time
from pathlib import Path

import click
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from benchmarks.timing import once
from benchmarks.workloads import block, block_weights, layer_norm, normal
from hlokiln.runtime.cores import available_cores
from tests.service.harness import Server


def transformer(activation):
    """Build the gradient of 12 equal blocks, with `activation` after the seventh. The blocks share their kernels."""

    def loss(blocks, x):
        for number, p in enumerate(blocks):
            x = block(p, x, heads=4)
            x = activation(x) if number == 6 else x
        return (x**2).mean()

    rng = np.random.default_rng(0)
    return jax.grad(loss), ([block_weights(rng, 256)] * 12, normal(rng, 128, 256))


def convolutional(activation):
    """Build the gradient of 16 layers of different widths, with `activation` in the ninth. Few kernels are equal."""

    def loss(layers, x):
        for number, (w, gain, bias) in enumerate(layers):
            stride = 2 if number % 4 == 3 else 1
            x = lax.conv_general_dilated(x, w, (stride, stride), "SAME", None, None, ("NHWC", "HWIO", "NHWC"))
            x = (activation if number == 8 else jax.nn.gelu)(layer_norm(x, gain, bias))
        return (x**2).mean()

    rng, widths = np.random.default_rng(0), range(16, 152, 8)
    layers = [(normal(rng, 3, 3, a, b), normal(rng, b), normal(rng, b)) for a, b in itertools.pairwise(widths)]
    return jax.grad(loss), (layers, normal(rng, 4, 64, 64, 16))


def module_of(function, arguments):
    return jax.jit(function).lower(*arguments).compiler_ir("hlo").as_serialized_hlo_module_proto()


def last_compile(modules, workers):
    """Compile the modules in turn on a new service, and return the seconds and the artifact of the last."""
    with tempfile.TemporaryDirectory() as folder, Server(Path(folder), f"--workers={workers}") as server:
        for module in modules:
            time.sleep(0.2)  # The service stores the kernels of a job after it has answered.
            requested, artifact = once(lambda module=module: server.client.compile(module))
            loaded, _ = once(artifact.load)
    return requested + loaded, artifact


@click.command()
@click.option("--rounds", default=3)
@click.option("-k", "name", default="", help="Only the models whose names contain this.")
def main(rounds, name):
    cores = available_cores()
    print(f"milliseconds, medians of {rounds} rounds; the service has {cores} workers unless it says 1")
    print(f"{'':16}{'kernels':>8}{'cold, 1':>10}{'cold':>10}{'recompile':>11}{'share':>7}")
    for model in (each for each in (transformer, convolutional) if name in each.__name__):
        before, after = module_of(*model(jax.nn.gelu)), module_of(*model(jnp.tanh))
        cases = [([after], 1), ([after], cores), ([before, after], cores)]
        laps = [[last_compile(*case) for case in cases] for _ in range(rounds)]
        assert len({bytes(artifact) for lap in laps for _, artifact in lap}) == 1, "one key gave different artifacts"
        alone, cold, again = (1e3 * statistics.median(seconds for seconds, _ in case) for case in zip(*laps))
        kernels = laps[0][0][1].manifest["kernels"]
        print(f"{model.__name__:16}{kernels:8}{alone:10.0f}{cold:10.0f}{again:11.0f}{again / cold:7.2f}", flush=True)


if __name__ == "__main__":
    main()
