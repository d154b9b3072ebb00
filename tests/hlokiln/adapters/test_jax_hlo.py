import jax
import numpy as np

import emitters
from hlokiln.adapters import jax_hlo
from tests.emitters.support import whole


def test_a_transposed_result_is_row_major_as_jax_s_arrays_are():
    x = whole(3, 5, 7)
    for function in (lambda x: x.T, lambda x: (x.T, x.swapaxes(0, 1), x.sum())):
        artifact = emitters.compile(jax_hlo.to_hlo(jax.jit(function).lower(x).as_text()))
        results = artifact.load()(x)
        assert all(result.flags.c_contiguous for result in results)
        np.testing.assert_equal(list(results), jax.tree.leaves(function(x)))
