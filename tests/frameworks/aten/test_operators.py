"""What PyTorch's own samples do not reach: errors, random numbers, control flow, optimisers and packed weights."""

import itertools
import math
import random

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn import functional
from torch.utils import _pytree as pytree

from emitters import aten
from emitters.hlo.builder import HloArray, parameter
from emitters.hlo.module import Computation
from emitters.hlo.shapes import F32, ArrayShape
from tests.frameworks.aten.lowering import Batch, backend, lowered, run

ops = torch.ops.aten


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def traced(function, *arguments, mode="fake"):
    return make_fx(function, aten.decompositions(), mode)(*arguments)


def assert_matches(function, *arguments, tolerance=1e-5):
    flat = traced(lambda *xs: pytree.tree_leaves(function(*xs)), *arguments)
    expected = pytree.tree_leaves(function(*arguments))
    torch.testing.assert_close(run(flat, arguments), expected, rtol=tolerance, atol=tolerance, equal_nan=True)


def assert_gradients_match(function, *arguments):
    def results(runner):
        leaves = [x.clone().requires_grad_() for x in arguments]
        outputs = pytree.tree_leaves(runner(*leaves))
        weights = [torch.arange(x.numel()).cos().view(x.shape) for x in outputs]
        return outputs, torch.autograd.grad(outputs, leaves, weights)

    torch.testing.assert_close(results(lowered(function)), results(function), rtol=1e-4, atol=1e-4)


def opcodes(function, *shapes):
    graph = traced(function, *map(torch.empty, shapes))
    given = [parameter(number, ArrayShape(F32, dims)) for number, dims in enumerate(shapes)]
    (result,), checks = aten.evaluate(graph, list(map(HloArray, given)), None)
    return {each.opcode for each in Computation(tuple(given), result.instruction).instructions()}, checks


def test_any_strides_read_what_pytorch_reads():
    rng, layouts = random.Random(0), []
    for _ in range(40):
        rank = rng.randrange(4)
        layouts.append(([rng.randrange(1, 4) for _ in range(rank)], rng.choices([0, 1, 2, 3, 7, 12], k=rank)))
    spans = [3 + sum((n - 1) * step for n, step in zip(*layout)) for layout in layouts]
    assert_matches(lambda *xs: [x.as_strided(*at, 2) for x, at in zip(xs, layouts)], *map(torch.randn, spans))


def test_regular_indices_need_no_gather_and_no_check():
    for function in (
        lambda x: x.as_strided((2, 3), (1, 5)),
        lambda x: functional.interpolate(x, scale_factor=2),
        lambda x: x[:, :, torch.arange(2) + 1],
    ):
        used, checks = opcodes(function, (1, 2, 3, 4))
        assert "gather" not in used and not checks


def test_one_symbolic_graph_serves_every_shape():
    def function(x):
        rows, columns = x.shape
        overlapping = x.as_strided((rows, columns - 1), x.stride())
        return [x.reshape(-1)[rows // 2 :] / math.sqrt(2) * columns, overlapping + torch.arange(columns - 1)]

    graph = traced(function, torch.empty(3, 5), mode="symbolic")
    for x in (torch.randn(4, 6), torch.randn(9, 2)):
        torch.testing.assert_close(run(graph, [x]), function(x))


@pytest.mark.parametrize(
    "function, good, bad",
    [
        (lambda x, i: functional.embedding(i, x), 2, -1),
        (lambda x, i: x[i], -3, 3),
        (lambda x, i: x.gather(0, i[:, None]), 2, 3),
        (lambda x, i: x.index_copy(0, i, x[:1]), 2, 3),
        (lambda x, i: i // i, 1, 0),
    ],
)
def test_bad_data_raises_as_in_eager(function, good, bad):
    x, good, bad = torch.randn(3, 4), torch.tensor([good]), torch.tensor([bad])
    assert_matches(function, x, good)
    with pytest.raises(Exception) as eager:
        function(x, bad)
    with pytest.raises(eager.type):
        run(traced(function, x, bad), [x, bad])


def test_core_operators_that_the_samples_do_not_reach():
    def function(x, whole):
        return [
            ops.adaptive_avg_pool1d(x[0, 0], [3]),
            ops.reflection_pad3d(x, [1, 2, 0, 1, 2, 1]),
            ops.upsample_bilinear2d(x, [5, 9], False),
            whole ^ 5,
        ]

    assert_matches(function, torch.randn(2, 3, 4, 5), torch.arange(9))


def test_sizes_and_strides_follow_the_shape():
    graph = torch.fx.Graph()
    fake = traced(lambda x: x, torch.empty(3, 5), mode="symbolic").graph.find_nodes(op="placeholder")[0].meta["val"]
    x = graph.placeholder("x")
    calls = [
        (ops.sym_size.int, 1),
        (ops.sym_numel.default,),
        (ops.sym_stride.int, 0),
        (ops.sym_storage_offset.default,),
    ]
    nodes = [graph.call_function(operator, (x, *rest)) for operator, *rest in calls]
    graph.output(nodes)
    for node, value in zip([x, *nodes], [fake, fake.shape[1], fake.numel(), fake.stride(0), fake.storage_offset()]):
        node.meta["val"] = value
    assert run(torch.fx.GraphModule({}, graph), [torch.empty(4, 7)]) == [7, 28, 7, 0]


def test_an_unchecked_index_still_counts_from_the_end():
    assert_matches(lambda x, index: ops._unsafe_index(x, [index]), torch.randn(5), torch.tensor([-2, 1]))


def test_a_refusal_names_the_operator():
    x = torch.randn(3)
    for function, words in [
        (torch.special.airy_ai, "aten.special_airy_ai.default is not supported"),
        (lambda x: x[x > 0], "aten.index.Tensor is not supported with a Boolean mask"),
        (lambda x: x.to("meta"), "on tensors of the device meta"),
        (lambda x: x.add_(1), "aten.add_.Tensor is not supported"),
    ]:
        reasons = map(aten.why_unsupported, traced(function, x, mode="real").graph.nodes)
        assert any(words in reason for reason in reasons if reason)


def test_narrow_floats_round_once_and_types_are_promoted():
    x, y, whole = torch.randn(64).bfloat16(), torch.randn(64).half(), torch.arange(64, dtype=torch.uint8)
    scalar = torch.tensor(0.1, dtype=torch.float64)
    assert_matches(
        lambda x, y, whole, scalar: [
            x * 0.1,
            x * scalar,
            x + y,
            y * whole,
            whole - 3,
            whole < 7.5,
            x == x[0],
            whole / 2,
        ],
        *(x, y, whole, scalar),
        tolerance=0,
    )


def test_random_numbers_are_seeded_independent_and_well_distributed():
    count = 1 << 16

    def draw(x):
        kept = [ops.native_dropout(x, 0.25, True)[1].float() for _ in range(2)]
        return [*kept, torch.rand(x.shape), torch.randn_like(x), torch.randint(3, 7, x.shape).float()]

    x = torch.ones(count)
    graph, batch = traced(draw, x), Batch()
    for seed in (1, 1, 2):
        torch.manual_seed(seed)
        batch.add(graph, [x])
    first, again, other = map(torch.stack, batch.run())
    assert first.equal(again)
    means, deviations = torch.tensor([[0.75, 0.75, 0.5, 0, 4.5], [3**0.5 / 4, 3**0.5 / 4, 12**-0.5, 1, 1.25**0.5]])
    noise = 4.5 / math.sqrt(count)
    assert ((first.mean(1) - means).abs() < noise * deviations).all()
    assert ((first.std(1) / deviations - 1).abs() < noise).all()
    streams = torch.cat([first, other, first.roll(1, 1), first.roll(256, 1)])
    assert (streams.corrcoef() - torch.eye(len(streams))).abs().max() < noise


def test_sampling_follows_the_weights():
    weights = torch.tensor([0.0, 1, 3, 0]).expand(4096, 4).contiguous()
    graph = traced(lambda w: [torch.multinomial(w, 1), torch.multinomial(w, 2, True), torch.randperm(99)], weights)
    *samples, order = run(graph, [weights])
    assert order.sort().values.equal(torch.arange(99)) and not order.equal(torch.arange(99))
    for sample in samples:
        assert sample.unique().tolist() == [1, 2] and abs((sample == 2).float().mean() - 0.75) < 0.03


@pytest.mark.parametrize("key_heads", [4, 2])
def test_attention_with_a_row_that_is_masked_entirely(key_heads):
    mask = torch.rand(2, 1, 5, 6) < 0.7
    mask[:, :, 2] = False
    bias = torch.where(mask, 0, -math.inf).tolist()

    def attend(query, key, value):
        attention = ops._scaled_dot_product_flash_attention_for_cpu
        return attention(query, key, value, attn_mask=torch.tensor(bias))[0], attention(query, key, value, 0, True)[0]

    assert_gradients_match(attend, torch.randn(2, 4, 5, 8), *torch.randn(2, 2, key_heads, 6, 8))


def test_the_gradients_of_pooling_and_upsampling():
    def function(x):
        pools = [(3, 2, 1), (2, 2, 0), (2, 3, 1), (5, 1, 2), (2, 2, 0, 2, True)]
        resized = functional.interpolate(x, (5, 13), mode="bicubic", antialias=True)
        return [functional.max_pool2d(x, *each) for each in pools], functional.interpolate(x, scale_factor=2), resized

    assert_gradients_match(function, torch.randn(2, 3, 9, 8).round())  # Rounding makes ties.


@pytest.mark.parametrize("is_reversed, has_biases", [(False, True), (True, False)])
def test_an_lstm_layer(is_reversed, has_biases):
    x, state = torch.randn(5, 2, 3), torch.randn(2, 2, 4)
    weights = [torch.randn(16, 3), torch.randn(16, 4), *(torch.randn(2, 16) * has_biases)]

    def layer(x, *rest):
        return ops.mkldnn_rnn_layer(x, *rest, is_reversed, [], 2, 4, 1, has_biases, False, False, True)[:3]

    assert_gradients_match(layer, x, *weights, *state)


@pytest.mark.parametrize("norm_first, activation", [(False, "relu"), (True, "gelu")])
def test_the_fused_encoder_layer(norm_first, activation):
    layer = torch.nn.TransformerEncoderLayer(16, 2, 32, 0, activation, batch_first=True, norm_first=norm_first).eval()
    x, padding = torch.randn(2, 5, 16), torch.arange(5) >= torch.tensor([[5], [3]])
    with torch.no_grad():
        actual = torch.compile(layer, backend=backend, fullgraph=True)(x, src_key_padding_mask=padding)
        torch.testing.assert_close(actual, layer(x, src_key_padding_mask=padding))


def test_control_flow_and_the_checks_inside_it():
    def function(x, index):
        picked = torch.cond(x.sum() > 0, lambda: x[index] * 2, lambda: x[:1] - 1)
        return torch.while_loop(lambda n, y: n < 3, lambda n, y: (n + 1, y + x[n[None]]), (index[0] * 0, picked))[1]

    compiled, x = torch.compile(function, backend=backend, fullgraph=True), torch.arange(4.0)
    assert compiled(x, torch.tensor([3])).tolist() == [9]
    assert compiled(-x, torch.tensor([9])).tolist() == [-4]
    with pytest.raises(IndexError):
        compiled(x, torch.tensor([9]))


def test_operators_on_lists():
    def function(*xs):
        a, b = list(xs[:2]), list(xs[2:])
        return [
            torch._foreach_add(a, b, alpha=2),
            torch._foreach_mul(a, [2, 0.5]),
            torch._foreach_div(a, xs[0][0]),
            torch._foreach_pow(0.9, a),
            torch._foreach_lerp(a, b, 0.9),
            torch._foreach_addcdiv(a, a, b, [1, -3]),
            torch._foreach_addcmul(a, a, b, 0.1),
            torch._foreach_norm(a),
            torch._foreach_sqrt(b),
        ]

    assert_matches(function, *(torch.rand(size) + 0.1 for size in (3, 5, 3, 5)))


def test_fused_optimisers():
    def function(weight, grad, mean, square, peak, step):
        results = []
        for flag, adam in itertools.product((False, True), (ops._fused_adam, ops._fused_adamw)):
            lists = [weight], [grad], [mean], [square], [peak] * flag, [step]
            rates = {"lr": 0.1, "beta1": 0.9, "beta2": 0.99, "weight_decay": 0.1, "eps": 1e-8}
            results.append(adam(*lists, **rates, amsgrad=flag, maximize=flag))
        for flag in (False, True):
            rates = {"weight_decay": 0.1, "momentum": 0.9, "lr": 0.1, "dampening": 0.2}
            results.append(
                ops._fused_sgd([weight], [grad], [mean], **rates, nesterov=flag, maximize=flag, is_first_step=flag)
            )
        return results

    assert_matches(function, *torch.rand(5, 19), torch.tensor(3.0))


def test_quantised_products():
    x, small = torch.randn(3, 64), torch.randint(-128, 128, (80, 64), dtype=torch.int8)
    packed = ops._convert_weight_to_int4pack_for_cpu(torch.randint(16, (80, 64), dtype=torch.int32), 1)

    def function(x, small, packed, scales):
        int4 = ops._weight_int4pack_mm_for_cpu(x, packed, 32, scales)
        return int4, ops._weight_int8pack_mm(x, small, scales[0, :, 0].contiguous()), ops._int_mm(small, small.t())

    assert_matches(function, x, small, packed, torch.rand(2, 80, 2) / 16, tolerance=1e-4)


def test_special_functions_in_their_tails():
    x = torch.cat([torch.linspace(-26.3, 26.3, 263).double(), torch.tensor([0, -1, 1, 2, 1e30, math.inf, math.nan])])
    near_one = 1 - torch.logspace(-15, 0, 50, dtype=torch.float64)

    def function(x, y):
        return [x.erfc(), x.lgamma(), x.digamma(), y.erfinv(), x.erfinv()]

    actual = run(traced(function, x, near_one), [x, near_one])
    torch.testing.assert_close(actual, function(x, near_one), rtol=1e-11, atol=0, equal_nan=True)
