"""Products with weights that are packed once, or narrow, or both."""

import numpy as np
import pytest

import emitters
from tests.emitters.cpu.weights import FORMATS, integers, layer


@pytest.mark.parametrize("name", FORMATS)
def test_steady_weights_are_stored_narrow_and_give_the_same_product(name):
    make, bits = FORMATS[name]
    weights, x = make(75, 96), integers(-4, 5, (3, 96), "f32")
    module, arguments, packed = layer(x, weights, is_steady=True)
    assert 8 * packed.nbytes == 80 * 96 * bits
    np.testing.assert_array_equal(emitters.compile(module).load()(*arguments)[0], x @ weights.matrix.T + 1)
