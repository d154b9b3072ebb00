"""Tests the counts of sectors and bank conflicts on the patterns that NVIDIA's programming guide works through."""

import numpy as np
import pytest

from emitters.simulator import SimulatedModule
from tests.emitters.simulator.kernels import element, run

LOADS = {4: "b32 %r0", 8: "b64 %d1", 16: "v2.b64 {%d1, %d2}"}


@pytest.mark.parametrize(
    ("size", "stride", "start", "sectors", "requested", "needed"),
    [
        (4, 4, 0, 8, 256, 256),
        (4, 4, 4, 10, 256, 256),
        (4, 32, 0, 64, 256, 256),
        (4, 0, 0, 2, 8, 4),
        (16, 16, 0, 32, 1024, 1024),
    ],
)
def test_sectors(size, stride, start, sectors, requested, needed):
    body = f"{element('%d0', '%a0', stride)} ld.global.{LOADS[size]}, [%d0+{start}];"
    counts = run(body, np.zeros(512, np.int32), threads=64)
    assert (counts.sectors, counts.requested_bytes, counts.needed_bytes) == (sectors, requested, needed)
    assert counts.wide_bytes == requested * (size == 16)


@pytest.mark.parametrize(
    ("size", "stride", "passes", "conflicts"),
    [
        (4, 4, 1, 0),
        (4, 0, 1, 0),
        (4, 8, 2, 1),
        (4, 12, 1, 0),
        (4, 128, 32, 31),
        (8, 8, 2, 0),
        (16, 16, 4, 0),
        (16, 64, 16, 12),
    ],
)
def test_bank_conflicts(size, stride, passes, conflicts):
    counts = run(f"{element('%d0', '%s', stride)} ld.shared.{LOADS[size]}, [%d0];", blocks=3)
    assert (counts.shared_passes, counts.bank_conflicts) == (3 * passes, 3 * conflicts)


def test_a_module_counts_each_kernel():
    module = SimulatedModule("ENTRY e { x = f32[4096] parameter(0)  ROOT y = f32[4096] add(x, x) }")
    (counts,) = module.count(np.ones(4096, np.float32)).values()
    assert (counts.launches, counts.needed_bytes, 32 * counts.sectors) == (1, 2 * 4 * 4096, 2 * 4 * 4096)
