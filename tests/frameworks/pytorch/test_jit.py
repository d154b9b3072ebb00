import copy

import pytest
import torch
from torch import nn

from hlokiln.errors import UnsupportedModule


class FunctionModule(nn.Module):
    def __init__(self, forward):
        super().__init__()
        self.function = forward

    def forward(self, *args):
        return self.function(*args)


MODELS = {
    "group norm": (lambda: nn.Sequential(nn.Conv2d(3, 8, 3), nn.GroupNorm(2, 8), nn.GELU()), (2, 3, 8, 8)),
    "transformer": (lambda: nn.TransformerEncoderLayer(16, 2, 32, batch_first=True), (2, 5, 16)),
    "lstm": (lambda: nn.LSTM(4, 6, batch_first=True), (2, 3, 4)),
}


@pytest.mark.parametrize("name", MODELS)
def test_models(jit, client, name):
    make, shape = MODELS[name]
    model, x = make().eval(), torch.randn(shape)
    torch.testing.assert_close(jit(model)(x), model(x))


def test_new_weights_need_no_compile(jit, client):
    model, other, x = nn.Linear(8, 4), nn.Linear(8, 4), torch.randn(8, 3).T
    fast = jit(model)
    torch.testing.assert_close(fast(x), model(x))
    model.load_state_dict(other.state_dict())
    torch.testing.assert_close(fast(x), other(x))
    model.weight = nn.Parameter(torch.randn(4, 8))
    torch.testing.assert_close(fast(x), model(x))
    assert len(client.modules) == 1

    lowered = jit(other).lower(x)
    assert lowered.module == client.modules[0]
    addresses = [each.ctypes.data for each in lowered.compile("aarch64").parameters(x)]
    assert addresses == [other.weight.data_ptr(), other.bias.data_ptr(), x.data_ptr()]


def test_structures_python_values_tied_weights_and_constants(jit, client):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.embedding, self.head = nn.Embedding(10, 4), nn.Linear(4, 10)
            self.head.weight, self.plain = self.embedding.weight, torch.randn(10)
            self.register_buffer("offset", torch.randn(4), persistent=False)

        def forward(self, inputs, unused, *, scale, mask=None):
            hidden = self.embedding(inputs["ids"]) + self.offset + torch.tensor([1.0, 2, 3, 4])
            logits = self.head(hidden) * scale + self.plain
            return {"logits": logits, "rest": (None, 3, logits.argmax(-1), logits > 0)}

    model, inputs = Model(), {"ids": torch.tensor([[1, 9, 4]])}
    fast = jit(model)
    for scale in (2, 0.5, 2):
        ours, theirs = (each(inputs, torch.ones(2), scale=scale, mask=None) for each in (fast, model))
        torch.testing.assert_close(ours, theirs)
    assert len(client.modules) == 2


def test_buffers_are_written_back_and_the_mode_is_part_of_the_signature(jit):
    ours = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))
    theirs, fast = copy.deepcopy(ours), jit(ours)
    for training in (True, True, False):
        ours.train(training), theirs.train(training)
        x = torch.randn(8, 4)
        torch.testing.assert_close(fast(x), theirs(x))
        torch.testing.assert_close(ours.state_dict(), theirs.state_dict())


def test_an_argument_that_is_changed_in_place(jit):
    x = torch.ones(3)
    assert jit(FunctionModule(lambda x: x.add_(1).sum()))(x) == 6
    assert x.tolist() == [2, 2, 2]


def test_dropout_draws_new_numbers_on_each_call(jit):
    fast, x = jit(nn.Dropout(0.5)), torch.ones(10_000)
    first, second = fast(x), fast(x)
    assert set(first.tolist()) == {0, 2} and 0.9 < first.mean() < 1.1 and (first != second).any()
    torch.manual_seed(0)
    assert torch.equal(fast(x), first)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64, torch.uint8, torch.int64])
def test_element_types(jit, dtype):
    model, x = FunctionModule(lambda x: (x + x, x[0])), torch.arange(100, 105).to(dtype)
    torch.testing.assert_close(jit(model)(x), model(x))


def test_a_refusal_names_the_operation(jit):
    with pytest.raises(UnsupportedModule, match="linalg_eig"):
        jit(FunctionModule(lambda x: torch.linalg.eig(x)[0].real))(torch.eye(3))


def test_a_method_reads_its_models_weights(jit, client):
    model, x = nn.Linear(8, 4), torch.randn(3, 8)
    fast = jit(model.forward)
    torch.testing.assert_close(fast(x), model(x))
    model.weight = nn.Parameter(torch.randn(4, 8))
    torch.testing.assert_close(fast(x), model(x))
    assert len(client.modules) == 1


def test_a_plain_function_follows_the_tensors_that_it_closes_over(jit):
    model, x = nn.Linear(8, 4), torch.randn(3, 8)
    fast = jit(lambda inputs, scale: model(inputs["x"]).relu() * scale)
    for _ in range(2):
        torch.testing.assert_close(fast({"x": x}, scale=2), model(x).relu() * 2)
        model.weight.data.neg_()


def test_a_plain_function_of_jax_arrays_is_still_jaxs(jit):
    jnp = pytest.importorskip("jax.numpy")
    assert jit(lambda x: jnp.cumsum(x))(jnp.ones(3)).tolist() == [1, 2, 3]
