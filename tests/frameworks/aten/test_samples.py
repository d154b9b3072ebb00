"""A seeded choice of PyTorch's own operator samples. `samples.py` runs them all."""

import random

import pytest
import torch

from tests.frameworks.aten.samples import op_db, outcomes


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "dtype, gradients", [(torch.float32, False), (torch.float32, True), (torch.bfloat16, False), (torch.int64, False)]
)
def test_samples_give_eagers_results(dtype, gradients):
    infos = [info for info in op_db if dtype in info.supported_dtypes("cpu") and info.supports_autograd]
    found = list(outcomes(random.Random(f"{dtype} {gradients}").sample(infos, 20), dtype, 1, gradients))
    assert [(each.name, each.detail) for each in found if each.verdict == "failed"] == []
    assert sum(each.verdict == "passed" for each in found) >= 12
