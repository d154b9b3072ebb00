"""Tests the corners of the ISA that compiled modules seldom reach, with results worked out from its text."""

import numpy as np
import pytest

from tests.emitters.gpu.assemble import assemble_text
from tests.emitters.simulator.kernels import element, kernel, run

# Each leaves its result in %r0.
SCALARS = {
    "shl.b32 %r0, 1, 32;": 0,
    "shr.s32 %r0, -8, 99;": 0xFFFFFFFF,
    "shf.l.wrap.b32 %r0, 0x80000000, 1, 33;": 3,
    "shf.r.clamp.b32 %r0, 5, 7, 33;": 7,
    "prmt.b32 %r0, 0x83020100, 0x07060504, 0xB751;": 0xFF070501,
    "bfe.s32 %r0, 0x00000F00, 8, 4;": 0xFFFFFFFF,
    "bfe.s32 %r0, 0x80000000, 30, 8;": 0xFFFFFFFE,
    "bfe.u32 %r0, -1, 4, 0;": 0,
    "bfi.b32 %r0, 0xFF, 0x12345678, 28, 8;": 0xF2345678,
    "brev.b32 %r0, 0x00000013;": 0xC8000000,
    "clz.b64 %r0, 0x100000000;": 31,
    "max.relu.s32 %r0, -7, -2;": 0,
    "mov.b32 %r1, 0xFFFE0003; mov.b32 %r2, 0x00010005; min.relu.s16x2 %r0, %r1, %r2;": 3,
    "rem.s32 %r0, -7, 2;": 0xFFFFFFFF,
    "div.s32 %r0, -7, 2;": 0xFFFFFFFD,
    "mul.hi.s64 %d0, -3, 0x7FFFFFFFFFFFFFFF; cvt.u32.u64 %r0, %d0;": 0xFFFFFFFE,
    "add.cc.u32 %r1, -1, 1; addc.cc.u32 %r1, -1, 0; addc.u32 %r0, 4, 0;": 5,
    "sub.cc.u32 %r1, 0, 1; subc.u32 %r0, 4, 0;": 3,
    "fma.rn.f32 %r0, 0f3F800001, 0f3F800001, 0fBF800002;": 0x28800000,  # The product's last bit, 2^-46, survives.
    "add.rn.f32 %r0, 0f7F800000, 0fFF800000;": 0x7FFFFFFF,
    "min.f32 %r0, 0f00000000, 0f80000000;": 0x80000000,
    "max.f32 %r0, 0f7FC00000, 0f3F800000;": 0x3F800000,
    "max.NaN.f32 %r0, 0f7FC00000, 0f3F800000;": 0x7FFFFFFF,
    "setp.ne.f32 %p0, 0f7FC00000, 0f00000000; selp.b32 %r0, 1, 0, %p0;": 0,
    "setp.geu.f32 %p0, 0f7FC00000, 0f00000000; selp.b32 %r0, 1, 0, %p0;": 1,
    "cvt.rzi.s32.f32 %r0, 0f4F800000;": 0x7FFFFFFF,
    "cvt.rzi.s32.f32 %r0, 0f7FC00000;": 0,
    "cvt.rn.bf16x2.f32 %r0, 0f3F808000, 0f3F818000;": 0x3F803F82,
    "cvt.rn.bf16.f64 %h0, 0d3FF0100000000001; cvt.u32.u16 %r0, %h0;": 0x3F81,  # Through f32 this would be a tie.
    "cvt.rna.tf32.f32 %r0, 0f3F801000;": 0x3F802000,
    "st.shared.b8 [%s], 0x80; ld.shared.s8 %r0, [%s];": 0xFFFFFF80,
    "st.global.b32 [%a0], 3; red.global.add.f32 [%a0], 0f00000001; ld.global.b32 %r0, [%a0];": 0,
    "st.shared.b32 [%s], 3; red.shared.add.f32 [%s], 0f00000001; ld.shared.b32 %r0, [%s];": 4,
}
LANES = np.arange(32)
WARPS = {
    "shfl.sync.bfly.b32 %r0, %t, 5, 31, -1;": LANES ^ 5,
    "shfl.sync.up.b32 %r0, %t, 3, 0, -1;": np.where(LANES < 3, LANES, LANES - 3),
    "shfl.sync.down.b32 %r0, %t, 3, 0x181F, -1;": np.where(LANES % 8 > 4, LANES, LANES + 3),
    "shfl.sync.idx.b32 %r0, %t, 34, 0x101F, -1;": LANES // 16 * 16 + 2,
    "setp.lt.u32 %p0, %t, 9; vote.sync.ballot.b32 %r0, %p0, -1;": 0x1FF,
    "setp.lt.u32 %p0, %t, 9; vote.sync.all.pred %p1, %p0, -1; selp.b32 %r0, 1, 0, %p1;": 0,
    "and.b64 %d0, %t64, 3; match.any.sync.b64 %r0, %d0, -1;": 0x11111111 << LANES % 4,
    "sub.s32 %r1, 5, %t; redux.sync.min.s32 %r0, %r1, -1;": (1 << 32) - 26,
    "red.shared.and.b32 [%s], 0; atom.shared.add.u32 %r0, [%s], 2;": 2 * LANES,
    "add.s32 %r1, %t, 7; atom.shared.cas.b32 %r0, [%s], -1, %r1;": np.where(LANES, 7, 0xFFFFFFFF),
}


@pytest.mark.parametrize("code", [*SCALARS, *WARPS])
def test_an_instruction_gives_the_result_that_the_isa_defines(code):
    y = np.zeros(32 if code in WARPS else 1, np.uint32)
    run(f"{code} {element('%d8', '%a0', 4)} st.global.b32 [%d8], %r0;", y, threads=len(y))
    np.testing.assert_array_equal(y, (SCALARS | WARPS)[code])


def test_the_instructions_above_are_valid_ptx():
    assemble_text(kernel("\n".join([*SCALARS, *WARPS]), 1), "sm_90")


def test_reverse_turns_the_order_of_atomic_updates():
    y = np.zeros(1, np.uint32)
    run("atom.global.exch.b32 %r0, [%a0], %t;", y)
    assert y[0] == 31
    run("atom.global.exch.b32 %r0, [%a0], %t;", y, reverse=True)
    assert y[0] == 0
