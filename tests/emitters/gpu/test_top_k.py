"""Tests the GPU's selection of the k best elements as executed PTX."""

import jax.numpy as jnp
import numpy as np
import pytest

import emitters
from emitters.gpu import top_k
from tests.emitters.gpu.assemble import assemble
from tests.emitters.gpu.support import counted

_TYPES = {"f32": np.float32, "bf16": jnp.bfloat16, "f64": np.float64, "s8": np.int8, "pred": np.bool_}


def _module(type, rows, length, k, largest=True):
    return f"""ENTRY e {{ x = {type}[{rows},{length}] parameter(0)
      ROOT t = ({type}[{rows},{k}], s32[{rows},{k}]) topk(x), k={k}, largest={str(largest).lower()} }}"""


def _with_ties(type, rows, length):
    rng = np.random.default_rng(length)
    x = rng.integers(-128, 128, (rows, length)).astype(_TYPES[type])
    if "f" in type:
        x[:, rng.integers(0, length, 4)] = [np.nan, -np.inf, -0.0, np.inf]
    return x


@pytest.mark.parametrize(
    ("type", "rows", "length", "k", "largest", "launches"),
    [
        ("f32", 37, 13, 1, True, 1),
        ("f64", 5, 301, 3, False, 1),
        ("s8", 3, 1600, 128, False, 1),
        ("pred", 2, 700, 33, False, 1),
        ("bf16", 2, 4099, 17, True, 2),
        ("f32", 3, 6500, 40, True, 2),
    ],
)
def test_selections(type, rows, length, k, largest, launches):
    counts = counted(_module(type, rows, length, k, largest), _with_ties(type, rows, length))
    assert (counts.launches, counts.bank_conflicts) == (launches, 0)


def test_three_levels(monkeypatch):
    monkeypatch.setattr(top_k, "_FEWEST_STRETCHES", 1)
    monkeypatch.setattr(top_k, "_FEWEST_SORTED_STRETCHES", 2)
    assert counted(_module("f32", 1, 4700, 50), _with_ties("f32", 1, 4700)).launches == 3


@pytest.mark.parametrize(("rows", "length", "k", "launches"), [(32, 32000, 40, 2), (1, 1 << 30, 128, 3)])
def test_a_long_row_takes_few_launches(rows, length, k, launches):
    artifact = emitters.compile(_module("f32", rows, length, k), "sm_80")
    assert (artifact.manifest["launches"], assemble(artifact)) == (launches, 0)


def test_a_long_row_is_read_in_whole_vectors():
    x = _with_ties("f32", 2, 5000)
    assert counted(_module("f32", 2, 5000, 5), x).wide_bytes >= x.nbytes
