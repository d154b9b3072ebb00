"""`hlokiln.jit` with a GPU target. With no GPU, the CPU and a simulator stand in for the two sides of one."""

import pytest
import torch
from torch import nn

from hlokiln.adapters.torch import on_gpu
from tests.hlokiln.runtime.gpu.support import jit, pose_as_the_cpu, spy_on_copies

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@pytest.fixture
def copies(monkeypatch):
    monkeypatch.setattr(on_gpu, "_DEVICE_TYPE", DEVICE)
    if DEVICE == "cpu":
        return pose_as_the_cpu(monkeypatch)
    from hlokiln.runtime.gpu.cuda import CudaDevice

    return spy_on_copies(monkeypatch, CudaDevice)


def test_arguments_weights_and_results_stay_on_the_device(copies):
    model = nn.Sequential(nn.Embedding(9, 8), nn.LayerNorm(8)).to(DEVICE)
    ids = torch.randint(9, (4, 6), device=DEVICE).T
    compiled = jit(model).lower(ids).compile("sm_80")
    compiled(ids)
    copies.clear()
    torch.testing.assert_close(compiled(ids), model(ids))
    assert not copies


def test_narrow_and_empty_tensors_and_an_update_in_place(copies):
    def function(x, empty):
        return x.mul_(2) > 4, empty + 1

    x, empty = torch.arange(5, dtype=torch.bfloat16, device=DEVICE), torch.ones(0, 2, device=DEVICE)
    expected = function(twin := x.clone(), empty)
    torch.testing.assert_close((jit(function).lower(x, empty).compile("sm_80")(x, empty), x), (expected, twin))


def test_the_module_does_not_depend_on_the_tensors_device():
    def function(x):
        return x + torch.arange(4, device=x.device)

    assert jit(function).lower(torch.ones(4, device="meta")).module == jit(function).lower(torch.ones(4)).module
