"""Shows that the simulator catches faults, in small kernels and in real ones that are broken in one way."""

import re

import numpy as np
import pytest

import emitters
from emitters.gpu import SimulationError, simulate
from emitters.pipeline import assembly
from emitters.simulator.device import SimulatedDevice
from hlokiln.errors import InvalidRequest
from hlokiln.runtime.artifact import contents_of
from hlokiln.runtime.gpu.executable import GpuExecutable
from tests.emitters.gpu.programs import PROGRAMS, artifact_of, assert_right
from tests.emitters.simulator.kernels import element, run

MINE, MY_TILE = element("%d0", "%a0", 4), element("%d1", "%s", 4)
ODD = "and.b32 %r0, %t, 1; setp.eq.b32 %p0, %r0, 1;"
BLOCK = "mov.u32 %r1, %ctaid.x; setp.eq.b32 %p1, %r1, 1;"


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (f"{MINE} ld.global.b32 %r0, [%d0+4];", r"thread 63 of block \d of k touches memory outside.*ld.global"),
        (f"{MINE} ld.global.b32 %r0, [%d0+-4];", "thread 0 .* touches memory outside"),
        (f"{MY_TILE} st.shared.b32 [%d1+3844], %t;", "thread 63 .* touches memory outside"),
        ("ld.b32 %r0, [%s];", "touches memory outside"),  # A shared address is not a generic one.
        (f"{MINE} ld.global.v2.b32 {{%r0, %r1}}, [%d0];", "thread 1 .* misaligned"),
        (f"{MY_TILE} st.shared.b32 [%d1], %t; ld.shared.b8 %r0, [%s+23];", "races with the write by thread 5 "),
        (f"{MY_TILE} ld.shared.b32 %r0, [%d1+4]; st.shared.b32 [%d1], %t; bar.sync 0;", "races"),
        ("st.shared.b32 [%s], 0;", "races"),
        (f"{MINE} ld.global.nc.b32 %r0, [%d0]; st.global.b32 [%d0], %r0;", "non-coherent cache"),
        (f"{MINE} st.global.b32 [%d0], %t;", "races with the write by thread 0 of block"),
        (
            f"{MINE} {BLOCK} @%p1 st.global.b32 [%d0], %t; bar.sync 0; @!%p1 ld.global.b32 %r0, [%d0];",
            "block 0 .* races",
        ),
        (f"{MY_TILE} {BLOCK} st.shared.b32 [%d1], %t; @%p1 bar.sync 0; ld.shared.b32 %r0, [%s];", "block 0 .* races"),
        ("setp.lt.u32 %p0, %t, 32; @%p0 bar.sync 0;", "does not reach a barrier together"),
        (f"{ODD} @%p0 bra ODD; bar.sync 0; ret; ODD: bar.sync 0;", "does not reach a barrier together"),
        (f"{ODD} @%p0 shfl.sync.idx.b32 %r1, %t, 0, 31, -1;", "together with a whole warp"),
        ("shfl.sync.idx.b32 %r1, %t, 0, 31, 255;", "only a part of its warp"),
        ("sin.approx.f32 %r0, %t;", r"does not know line \d+ of the PTX: sin.approx"),
        ("add.f32 %r0, %t, %t;", "does not know"),  # ptxas may fuse this with a multiplication.
        ("add.rn.ftz.f32 %r0, %t, %t;", "does not know"),
        ("add.s64 %r0, %t, %t;", "does not know"),
        ("mov.u32 %r0, %clock;", "does not know"),
        (".extern .shared .b8 more[];", "does not know"),
        (".shared .align 4 .b8 more[45057]; mov.b64 %d0, more;", "49153 bytes of shared memory"),
    ],
)
def test_a_fault_names_its_thread_and_its_cause(body, message):
    with pytest.raises(SimulationError, match=message):
        run(body, np.zeros(64, np.int32), threads=64, blocks=2)


def test_a_barrier_orders_a_block_and_threads_meet_again_after_a_loop():
    """Each thread counts up to its own number, on one of two paths through the loop. Then the block reverses those."""
    y = np.zeros(96, np.int32)
    body = f"""{MINE} {MY_TILE} {ODD} mov.b32 %r1, 0; bra TEST;
    DONE: st.shared.b32 [%d1], %r1; bar.sync 0; mad.lo.s64 %d1, %t64, -4, %s; ld.shared.b32 %r1, [%d1+380];
    st.global.b32 [%d0], %r1; ret;
    TEST: setp.ge.u32 %p1, %r1, %t; @%p1 bra DONE; @%p0 bra OTHER; add.s32 %r1, %r1, 1; bra TEST;
    OTHER: sub.s32 %r1, %r1, -1; bra TEST;"""
    run(body, y, threads=96)
    np.testing.assert_array_equal(y, np.arange(96)[::-1])


def _edited(name, pattern, replacement):
    """Load a program whose PTX has had every match of `pattern` replaced."""
    artifact = artifact_of(name, "sm_90")
    ptx, count = re.subn(pattern, replacement, assembly(artifact))
    assert count
    return GpuExecutable(*contents_of(artifact), SimulatedDevice(ptx))


@pytest.mark.parametrize("name", ["transpose", "matmul"])
def test_a_real_kernel_without_its_barriers_races(name):
    with pytest.raises(SimulationError, match="races"):
        assert_right(name, _edited(name, r"bar\.sync.*", ""))


def test_a_real_kernel_without_its_bounds_check_faults_at_the_line_that_is_quoted():
    with pytest.raises(SimulationError, match="outside its buffers") as caught:
        assert_right("odd_length", _edited("odd_length", r"@%p\d+ bra.*", ""))
    number, text = re.search(r"at line (\d+) of the PTX: (.*)", str(caught.value)).groups()
    assert assembly(artifact_of("odd_length", "sm_90")).splitlines()[int(number) - 1].split() == text.split()


def test_memory_that_is_never_written_is_poison():
    assert np.isnan(_edited("odd_length", r"st\.global.*", "")(*PROGRAMS["odd_length"][1:])[0]).all()


def test_a_cpu_target_is_refused():
    module = "ENTRY e { ROOT x = f32[] parameter(0) }"
    with pytest.raises(InvalidRequest, match=r"sm_80.*sm_90.*not 'host'"):
        simulate(module, "host")
    with pytest.raises(InvalidRequest, match="not 'aarch64'"):
        simulate(emitters.compile(module, "aarch64"))
