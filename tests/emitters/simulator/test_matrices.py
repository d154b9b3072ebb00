"""Tests the tensor cores' instructions and the asynchronous copies that feed them."""

import ml_dtypes
import numpy as np
import pytest

from emitters.gpu import SimulationError
from tests.emitters.gpu.assemble import assemble_text
from tests.emitters.simulator.kernels import element, kernel, run
from tests.emitters.support import whole

# A is 16 rows of 32 bytes, and B is 8 columns of 32 bytes. Whatever the type, `ldmatrix` reads both as 8 x 8 matrices
# of 16 bits, so this kernel states no fragment's layout except the result's.
PRODUCT = f"""
{element("%d0", "%s", 16)} {element("%d1", "%a0", 16)} {element("%d2", "%a1", 8)} {element("%d3", "%s", 8)}
cp.async.cg.shared.global [%d0], [%d1], 16;
cp.async.ca.shared.global [%d3+512], [%d2], 8;
cp.async.commit_group; cp.async.wait_group 0; bar.sync 0;
rem.u64 %d0, %t64, 16; div.u64 %d1, %t64, 16; mad.lo.u64 %d0, %d0, 32, %s; mad.lo.u64 %d0, %d1, 16, %d0;
ldmatrix.sync.aligned.m8n8.x4.shared.b16 {{%r0, %r1, %r2, %r3}}, [%d0];
LOAD_B
mov.b32 %r6, 0;
mma.sync.aligned.SHAPE {{%r6, %r7, %r8, %r9}}, {{%r0, %r1, %r2, %r3}}, {{%r4, %r5}}, {{%r6, %r6, %r6, %r6}};
mma.sync.aligned.SHAPE {{%r6, %r7, %r8, %r9}}, {{%r0, %r1, %r2, %r3}}, {{%r4, %r5}}, {{%r6, %r7, %r8, %r9}};
{element("%d0", "%a2", 8)} st.global.v2.b32 [%d0], {{%r6, %r7}}; st.global.v2.b32 [%d0+256], {{%r8, %r9}};
"""
BY_COLUMNS = """rem.u64 %d0, %t64, 8; div.u64 %d1, %t64, 8; mad.lo.u64 %d0, %d0, 32, %s; mad.lo.u64 %d0, %d1, 16, %d0;
ldmatrix.sync.aligned.m8n8.x2.shared.b16 {%r4, %r5}, [%d0+512];"""
BY_ROWS = element("%d0", "%s", 16) + "ldmatrix.sync.aligned.m8n8.x2.trans.shared.b16 {%r4, %r5}, [%d0+512];"


@pytest.mark.parametrize(
    ("shape", "a_type", "b_type", "load_b"),
    [
        ("m16n8k16.row.col.f32.f16.f16.f32", np.float16, np.float16, BY_COLUMNS),
        ("m16n8k16.row.col.f32.bf16.bf16.f32", ml_dtypes.bfloat16, ml_dtypes.bfloat16, BY_ROWS),
        ("m16n8k8.row.col.f32.tf32.tf32.f32", np.float32, np.float32, BY_COLUMNS),
        ("m16n8k32.row.col.s32.s8.u8.s32", np.int8, np.uint8, BY_COLUMNS),
    ],
    ids=["f16", "bf16", "tf32", "int8"],
)
def test_a_warp_multiplies_matrices(shape, a_type, b_type, load_b):
    depth = 32 // np.dtype(a_type).itemsize
    a, b = whole(16, depth).astype(a_type), whole(depth, 8).astype(int).astype(b_type)
    d, body = np.zeros((16, 8), "i4" if "s32" in shape else "f4"), PRODUCT.replace("SHAPE", shape)
    expected = 2 * a.astype(float) @ b.astype(float)
    if a_type is np.float32:
        a.view(np.uint32)[a != 0] |= 0x1FFF  # TF32 has no such bits.
    counts = run(body.replace("LOAD_B", load_b), a, b if load_b is BY_ROWS else b.T.copy(), d)
    np.testing.assert_array_equal(d, expected)
    assert counts.matrix_instructions == 2
    assemble_text(kernel(body.replace("LOAD_B", load_b), 3), "sm_90")


TWO_GROUPS = f"""{element("%d0", "%s", 4)} {element("%d1", "%a0", 4)} {element("%d2", "%a1", 8)}
cp.async.ca.shared.global [%d0], [%d1], 4; cp.async.commit_group;
cp.async.ca.shared.global [%d0+128], [%d1], 4; cp.async.commit_group;
WAIT ld.shared.b32 %r0, [%d0]; ld.shared.b32 %r1, [%d0+128]; st.global.v2.b32 [%d2], {{%r0, %r1}};"""


@pytest.mark.parametrize(
    ("wait", "arrived"),
    [("", 0), ("cp.async.wait_group 2;", 0), ("cp.async.wait_group 1;", 1), ("cp.async.wait_all;", 2)],
)
def test_a_copy_arrives_only_when_its_group_is_waited_for(wait, arrived):
    x, y = np.arange(32, dtype=np.int32), np.zeros((32, 2), np.int32)
    run(TWO_GROUPS.replace("WAIT", wait), x, y)
    np.testing.assert_array_equal(y.T, [x] * arrived + [np.full(32, -1)] * (2 - arrived))


def test_another_threads_copy_needs_a_barrier_after_the_wait():
    body = TWO_GROUPS.replace("WAIT", "bar.sync 0; cp.async.wait_all; mov.b64 %d0, %s;")
    with pytest.raises(SimulationError, match=r"races with the write by thread 0.*ld\.shared"):
        run(body, np.zeros(32, np.int32), np.zeros(64, np.int32))


def test_a_short_copy_is_filled_with_zeros_and_reads_no_further():
    x, y = np.arange(1, 22, dtype=np.uint8), np.ones(64, np.uint8)
    body = f"""{element("%d0", "%s", 16)} {element("%d1", "%a0", 16)} {element("%d2", "%a1", 16)}
    mad.lo.s32 %r0, %t, -16, 21; max.s32 %r0, %r0, 0; min.s32 %r0, %r0, 16;
    cp.async.cg.shared.global [%d0], [%d1], 16, %r0; cp.async.wait_all;
    ld.shared.v2.b64 {{%d3, %d4}}, [%d0]; st.global.v2.b64 [%d2], {{%d3, %d4}};"""
    run(body, x, y, threads=4)
    np.testing.assert_array_equal(y, np.pad(x, (0, 43)))
