"""Tests the GPU's products as executed PTX. The operands are small integers, so every sum is exact in any order."""

import itertools
from functools import partial
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import emitters
from emitters.gpu import slabs
from emitters.gpu.matmul import convolutions, lowering, product
from tests.emitters.gpu.assemble import assemble
from tests.emitters.gpu.support import counted, lower_for_gpu, one_multiprocessor, waste  # noqa: F401
from tests.emitters.support import normal, whole

BF16 = jnp.bfloat16
tf32 = partial(jnp.matmul, precision="TF32_TF32_F32")
in_f32 = partial(jnp.matmul, preferred_element_type=np.float32)
in_s32 = partial(jnp.matmul, preferred_element_type=np.int32)
KINDS = {
    "bf16": (jnp.matmul, BF16),
    "f16": (in_f32, np.float16),
    "s8": (in_s32, np.int8),
    "tf32": (tf32, np.float32),
    "f32": (jnp.matmul, np.float32),
    "f64": (jnp.matmul, np.float64),
}
LAYOUTS = list(itertools.product([False, True], repeat=2))


def _counted_product(kind, m, n, k, transposed=(False, False)):
    multiply, dtype = KINDS[kind]
    shapes = [shape[::-1] if flip else shape for shape, flip in zip([(m, k), (k, n)], transposed)]
    operands = [whole(*shape, seed=seed, dtype=dtype) for seed, shape in enumerate(shapes)]
    counts = counted(lambda *both: multiply(*(x.T if flip else x for x, flip in zip(both, transposed))), *operands)
    assert bool(counts.matrix_instructions) == (kind not in ("f32", "f64"))
    return counts


@pytest.mark.parametrize("transposed", LAYOUTS)
@pytest.mark.parametrize("kind", KINDS)
def test_every_type_and_layout_in_small_tiles(kind, transposed):
    counts = _counted_product(kind, 48, 80, 144 * 4 // np.dtype(KINDS[kind][1]).itemsize, transposed)
    assert counts.bank_conflicts == 0
    assert counts.wide_bytes == counts.requested_bytes


@pytest.mark.usefixtures("one_multiprocessor")
@pytest.mark.parametrize(("kind", "transposed"), list(zip([*KINDS, "s8", "f32"], itertools.cycle(LAYOUTS))))
def test_the_largest_tiles(kind, transposed):
    assert _counted_product(kind, 112, 240, 272 // np.dtype(KINDS[kind][1]).itemsize, transposed).bank_conflicts == 0


@pytest.mark.usefixtures("one_multiprocessor")
@pytest.mark.parametrize("kind", ["bf16", "s8", "f32"])
@pytest.mark.parametrize("sizes", [(61, 35, 77), (18, 126, 22), (20, 20, 3)])
def test_rows_that_are_not_aligned(kind, sizes):
    _counted_product(kind, *sizes)


@pytest.mark.parametrize("subscripts", ["mk,kn->mn", "km,nk->mn"])
def test_the_ragged_rows_of_a_large_product_are_padded(subscripts):
    sizes = {"m": 131, "n": 133, "k": 67}
    operands = [whole(*map(sizes.get, axes), dtype=BF16) for axes in subscripts[:5].split(",")]
    counts = counted(partial(jnp.einsum, subscripts), *operands)
    assert counts.launches == 3
    assert counts.wide_bytes > sum(operand.nbytes for operand in operands)


def test_what_lies_past_the_end_of_a_slice_is_not_summed():
    x, y = whole(24, 48, dtype=BF16), whole(48, 32, dtype=BF16)
    x[:, 43:], y[43:] = np.nan, np.nan
    counted(lambda x, y: x[:, :43] @ y[:43, :27], x, y)


@pytest.mark.parametrize("types", [(np.uint8, np.int8), (np.int8, np.uint8), (np.uint8, np.uint8)])
def test_bytes_of_either_sign(types):
    x, y = (np.random.default_rng(seed).integers(0, 256, (32, 32)).astype(each) for seed, each in enumerate(types))
    assert counted(lambda x, y: x.astype(np.int32) @ y.astype(np.int32), x, y).matrix_instructions


@pytest.mark.parametrize("narrow", [np.int8, jnp.float8_e4m3fn])
def test_weights_are_converted_and_scaled_as_they_are_fetched(narrow):
    x, weights, scales = whole(9, 352, dtype=BF16), whole(352, 64, dtype=narrow), whole(64, dtype=BF16)
    counts = counted(lambda x, w, scales: x @ (w.astype(BF16) * scales), x, weights, scales)
    assert (counts.launches, counts.bank_conflicts, bool(counts.matrix_instructions)) == (1, 0, True)


@pytest.mark.parametrize(("subscripts", "has_tiles"), [("k,kn->n", True), ("bkn,bk->bn", True), ("bk,bnk->bn", False)])
def test_a_vector_by_a_large_matrix(monkeypatch, subscripts, has_tiles):
    monkeypatch.setattr(lowering, "_LARGE_MATRIX", 1 << 12)
    sizes = {"b": 2, "n": 72, "k": 136}
    operands = [whole(*map(sizes.get, axes), dtype=BF16) for axes in subscripts.split("->")[0].split(",")]
    assert bool(counted(partial(jnp.einsum, subscripts), *operands).matrix_instructions) == has_tiles


def test_a_right_operand_that_many_tiles_read_is_computed_once():
    assert counted(lambda x, y: x @ (y * y), whole(130, 16, dtype=BF16), whole(16, 32, dtype=BF16)).launches == 2


@pytest.mark.usefixtures("one_multiprocessor")
def test_one_tile_reads_and_writes_each_byte_once_with_its_epilogue():
    arguments = [whole(*shape, seed=seed, dtype=BF16) for seed, shape in enumerate([(128, 96), (96, 128), (128, 128)])]
    counts = counted(lambda x, y, z: jnp.maximum(x @ y, 0) + z, *arguments)
    assert (counts.launches, counts.matrix_instructions) == (1, 128 * 128 * 96 // (16 * 8 * 16))
    assert waste(counts) == 1


@pytest.mark.parametrize(
    ("layout", "filter_layout", "features", "is_large"),
    [("NHWC", "HWIO", 16, True), ("NCHW", "OIHW", 16, True), ("NCHW", "OIHW", 3, True), ("NHWC", "HWIO", 3, False)],
)
def test_convolutions_and_their_gradients_use_the_same_tiles(monkeypatch, layout, filter_layout, features, is_large):
    monkeypatch.setattr(convolutions, "_FEWEST_PRODUCTS", 0 if is_large else 1 << 30)
    sizes = {"N": 3, "H": 5, "W": 7, "C": features}, {"H": 3, "W": 2, "I": features, "O": 24}
    operands = [whole(*map(own.get, axes), dtype=BF16) for own, axes in zip(sizes, (layout, filter_layout))]

    def convolve(*both):
        return lax.conv_general_dilated(*both, (1, 1), "SAME", dimension_numbers=(layout, filter_layout, layout))

    def with_gradients(image, filters, cotangent):
        result, pull_back = jax.vjp(convolve, image, filters)
        return result, *pull_back(cotangent)

    operands.append(whole(*jax.eval_shape(convolve, *operands).shape, dtype=BF16))
    with mock.patch.object(slabs.Slab, "fetch", autospec=True, side_effect=slabs.Slab.fetch) as fetch:
        assert counted(with_gradients, *operands).matrix_instructions
    assert ({call.args[0].operand.copy_width for call in fetch.call_args_list} == {8}) == is_large


@pytest.mark.parametrize("kind", ["bf16", "tf32"])
def test_transposed_results_and_split_sums_stay_on_tensor_cores(kind):
    multiply, dtype = KINDS[kind]
    counts = counted(lambda x, y: multiply(x, y).T, whole(24, 32, dtype=dtype), whole(32, 40, dtype=dtype))
    assert counts.matrix_instructions
    counts = counted(multiply, whole(8, 2304, dtype=dtype), whole(2304, 8, dtype=dtype))
    assert counts.launches > 1
    assert counts.matrix_instructions


def test_a_loop_reads_its_narrow_weights_in_place():
    def layers(x, stack, shared):
        return lax.scan(lambda x, w: (jnp.sign(x @ w) @ shared, None), x, stack)[0]

    arguments = whole(16, 32, dtype=BF16), whole(2, 32, 32, dtype=BF16), whole(32, 32, dtype=BF16)
    assert counted(layers, *arguments).matrix_instructions == 4 * 16 * 32 * 32 // (16 * 8 * 16)


@pytest.mark.parametrize(("kind", "sizes"), [("f16", (20, 40, 330)), ("f32", (20, 40, 330)), ("f32", (6, 6, 127))])
def test_a_long_sum_is_added_up_in_parts(monkeypatch, kind, sizes):
    monkeypatch.setattr(product, "MAX_SUM_STEPS", 40)
    monkeypatch.setattr(product, "_MAX_TENSOR_STEPS", 100)
    _counted_product(kind, *sizes)


@pytest.mark.parametrize("subscripts", ["bmk,bkn->bmn", "bkm,bnk->bmn"])
@pytest.mark.parametrize(("dtype", "m", "n", "k"), [(np.float32, 8, 8, 16), (BF16, 7, 9, 10), (np.int32, 4, 12, 12)])
def test_a_batch_of_small_products_keeps_every_thread_busy(subscripts, dtype, m, n, k):
    sizes = {"b": 32, "m": m, "n": n, "k": k}
    operands = [whole(*map(sizes.get, axes), dtype=dtype) for axes in subscripts[:7].split(",")]
    counts = counted(partial(jnp.einsum, subscripts), *operands)
    assert counts.shared_passes == 0
    assert counts.instructions * 32 < 25 * 32 * m * n * k


def test_tf32_rounds_to_nearest_and_keeps_nans():
    x = normal(16, 32)
    x[3, 5] = np.uint32(0x7F800001).view(np.float32)  # Without its low bits, this NaN would be an infinity.
    rounded = np.array(lax.reduce_precision(x, 8, 10))
    rounded[3] = np.nan
    counted(tf32, x, np.eye(32, dtype=np.float32), expected=[rounded])


def test_floats_stay_off_tensor_cores_without_contraction():
    x = whole(32, 32, dtype=BF16)
    assert not counted(jnp.matmul, x, x, options={"allow_contraction": False}).matrix_instructions


@pytest.mark.parametrize(("kind", "target"), list(zip(KINDS, itertools.cycle(["sm_80", "sm_90"]))))
def test_large_products_do_not_spill(kind, target):
    multiply, dtype = KINDS[kind]
    shapes = [jax.ShapeDtypeStruct(shape, dtype) for shape in [(4000, 2000), (4000, 2000), (4000,)]]
    module = lower_for_gpu(lambda x, y, bias: jnp.tanh(multiply(x, y.T) + bias), *shapes)
    assert assemble(emitters.compile(module, target)) == 0
