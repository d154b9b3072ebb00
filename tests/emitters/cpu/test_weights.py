"""Products with weights that are packed once, or narrow, or both."""

import subprocess
import sys

import numpy as np
import pytest

import emitters
from hlokiln.format.container import unpack
from tests.emitters.cpu.weights import FORMATS, integers, layer


@pytest.mark.parametrize("name", FORMATS)
def test_steady_weights_are_stored_narrow_and_give_the_same_product(name):
    make, bits = FORMATS[name]
    weights, x = make(75, 96), integers(-4, 5, (3, 96), "f32")
    module, arguments, packed = layer(x, weights, is_steady=True)
    assert 8 * packed.nbytes == 80 * 96 * bits
    artifact = emitters.compile(module)
    np.testing.assert_array_equal(artifact.load()(*arguments)[0], x @ weights.matrix.T + 1)
    # One kernel reads the packed array where it lies, and needs no room for a wide copy.
    manifest, _ = unpack(bytes(artifact))
    assert (manifest["launches"], manifest["arena_bytes"]) == (1, 0)
    assert manifest["scratch_bytes_per_thread"] < 96 * 8 * 4
    assert "gather" not in artifact.text("llvm")


def test_a_deep_product_of_steady_weights_keeps_its_epilogue():
    module, _, _ = layer(integers(-4, 5, (1, 4096), "f32"), FORMATS["f32"][0](256, 4096), is_steady=True)
    assert unpack(bytes(emitters.compile(module)))[0]["launches"] == 1


def test_many_rows_in_bands_of_which_the_last_is_short():
    weights, x = FORMATS["f32"][0](300, 1100), integers(-4, 5, (769, 1100), "f32")
    module, arguments, _ = layer(x, weights, is_steady=True)
    np.testing.assert_array_equal(emitters.compile(module).load()(*arguments)[0], x @ weights.matrix.T + 1)


def test_random_layers_between_guard_pages():
    seeds = map(str, range(len(FORMATS)))
    done = subprocess.run([sys.executable, "-m", "tests.emitters.cpu.weights", *seeds], capture_output=True, text=True)
    assert done.returncode == 0, f"{done.stdout.splitlines()[-1:]}: {done.stderr}"
