"""Executes the PTX of random products, one for each seed on the command line, and checks results and bank conflicts.

Each has a random type, sizes, order of axes and alignment, and is compiled for a random number of multiprocessors.
"""

import dataclasses
import random
import sys
from unittest import mock

import jax.numpy as jnp
import numpy as np

from emitters.machine import MACHINES
from tests.emitters.gpu.support import counted
from tests.emitters.support import whole

_KINDS = [
    *((dtype, dtype, None) for dtype in (jnp.bfloat16, np.float16, np.float32, np.float64, np.int32, np.int64)),
    (jnp.bfloat16, np.float32, None),
    (np.int8, np.int32, None),
    (np.uint8, np.int32, None),
    (np.float32, np.float32, "TF32_TF32_F32"),
]


def check(seed):
    rng = random.Random(seed)
    dtype, result, precision = rng.choice(_KINDS)
    units = {axis: rng.choice([1, 2, 8, 16]) for axis in "mnk"}
    sizes = {"b": 2, "j": 3, "p": 2} | {axis: unit * rng.randint(1, 160 // unit) for axis, unit in units.items()}
    # b is a batch, j is summed as k is, and p is a second axis of the rows.
    axes = {"m", "n", "k", *rng.choice(["", "", "b", "j", "p", "bj"])}
    left, right, out = (
        "".join(rng.sample(own, len(own))) for own in (sorted(axes - set(x)) for x in ("n", "mp", "kj"))
    )
    starts, ends = ([rng.choice([0, 0, 0, 1, 8]) for _ in range(2)] for _ in range(2))
    operands = [
        whole(*map(sizes.get, own[:-1]), start + sizes[own[-1]] + end, dtype=dtype)
        for own, start, end in zip((left, right), starts, ends)
    ]
    is_computed = rng.random() < 0.3

    def function(*arrays):
        x, y = (array[..., start : array.shape[-1] - end] for array, start, end in zip(arrays, starts, ends))
        y = y * 2 if is_computed else y
        return jnp.einsum(f"{left},{right}->{out}", x, y, precision=precision, preferred_element_type=result) + 1

    machine = dataclasses.replace(MACHINES["sm_90"], multiprocessors=rng.choice([1, 1, 4, 132]))
    with mock.patch.dict(MACHINES, sm_90=machine):
        assert counted(function, *operands).bank_conflicts == 0


if __name__ == "__main__":
    for seed in sys.argv[1:]:
        print(seed, end=" ", flush=True)
        check(int(seed))
    print("\nAll are right.")
