"""What is prepared from a model's weights is kept while they are unchanged, and never after."""

import gc
import os

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn
from torch.testing import assert_close

from hlokiln.adapters.torch import weights


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


@pytest.fixture
def prepared(monkeypatch):
    """A list that gains an entry whenever an array is prepared."""
    made, make = [], weights._Prepared.__init__
    monkeypatch.setattr(weights._Prepared, "__init__", lambda *arguments: (made.append(1), make(*arguments))[1])
    return made


@pytest.fixture(params=["allocated", "mapped"])
def model(request, tmp_path):
    layer = nn.Linear(256, 256, bias=False)
    if request.param == "mapped":  # This is how Transformers loads a checkpoint.
        safetensors.torch.save_file(layer.state_dict(), tmp_path / "weights")
        with safetensors.safe_open(tmp_path / "weights", "pt") as file:
            layer.weight = nn.Parameter(file.get_slice("weight")[...])
    return layer


def test_weights_are_prepared_once_for_all_shapes_and_graphs(fast, model, prepared):
    for function in (fast(model), fast(lambda x: model(x).relu())):
        for rows in (8, 8, 1, 20, 33, 8):
            function(torch.ones(rows, 256))
    assert len(prepared) == 1


WRITES = {
    "in place": lambda w: w.mul_(2),
    "through data": lambda w: w.data.mul_(2),
    "one element through data": lambda w: w.data[200, 7].fill_(50),
    "through NumPy": lambda w: w.detach().numpy().__setitem__((200, 7), 50),
    "through DLPack": lambda w: torch.from_dlpack(w.detach()).neg_(),
    "through the storage": lambda w: w.untyped_storage().fill_(0),
    "by a system call": lambda w: open("/dev/zero", "rb", buffering=0).readinto(w.detach().numpy()[9]),  # noqa: SIM115
    "new data": lambda w: setattr(w, "data", w * 2),
    "shared and then written": lambda w: w.share_memory_().data.mul_(2),
    "by compiled code": torch.compile(lambda w: w.mul_(2), backend="hlokiln"),
}


@pytest.mark.parametrize("name", WRITES)
def test_a_write_is_seen(fast, model, prepared, name):
    compiled, x = fast(model), torch.randn(8, 256)
    before = compiled(x)
    WRITES[name](model.weight)
    after = compiled(x)
    assert len(prepared) == 2 and not torch.equal(before, after)
    assert_close(after, model(x))


ALIASES = {
    "NumPy": lambda w: w.detach().numpy(),
    "DLPack": lambda w: np.from_dlpack(w.detach()),
    "tensor": lambda w: w.data,
}


@pytest.mark.parametrize("name", ALIASES)
def test_a_write_through_an_earlier_alias_is_seen(fast, model, name):
    compiled, x, alias = fast(model), torch.randn(8, 256), ALIASES[name](model.weight)
    for value in range(3):
        assert_close(compiled(x), model(x))
        alias[200, 7] = value


def test_a_write_to_the_mapped_file_is_seen(fast, model, tmp_path):
    compiled, x = fast(model), torch.randn(8, 256)
    compiled(x)
    with open(tmp_path / "weights", "r+b" if (tmp_path / "weights").exists() else "wb") as file:
        os.pwrite(file.fileno(), bytes(8192), 8192)
    assert_close(compiled(x), model(x))


def test_new_weights_need_no_compile_and_each_model_keeps_its_own(fast, counted, prepared):
    models, x = [nn.Linear(256, 256) for _ in range(3)], torch.randn(8, 256)
    fast(models[0])(x)
    counted()
    for model in models * 2:
        assert_close(fast(model)(x), model(x))
    assert len(prepared) == 3
    models[0].load_state_dict(models[1].state_dict())
    assert_close(fast(models[0])(x), models[1](x))
    assert not counted()


def test_weights_that_keep_changing_are_read_as_they_are(fast, model, prepared):
    compiled, x = fast(model), torch.randn(8, 256)
    for _ in range(60):
        model.weight.data.add_(0.001)
        assert_close(compiled(x), model(x))
    assert len(prepared) < 30


def test_prepared_arrays_are_freed_with_their_weights(fast):
    gc.collect()
    apply, before = fast(lambda model, x: model(x)), len(weights._prepared)
    apply(nn.Linear(256, 256), torch.ones(8, 256))
    model = nn.Linear(256, 256)
    apply(model, torch.ones(8, 256))
    gc.collect()
    alive = len(weights._prepared)
    del model
    gc.collect()
    assert before < alive == len(weights._prepared) + 1


def test_batch_norm_follows_its_statistics(fast):
    model, x = nn.Sequential(nn.Conv2d(16, 32, 3), nn.BatchNorm2d(32)), torch.randn(2, 16, 8, 8)
    compiled = fast(model)
    for _ in range(2):
        assert_close(compiled.eval()(x), model(x))
        model.train()(x + 1)
