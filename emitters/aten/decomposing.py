"""Chooses the decompositions by which PyTorch rewrites the operators that have no rule into those that have one."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch._decomp import core_aten_decompositions, get_decompositions

from emitters.aten.table import aten, rule_for

# PyTorch can decompose these too, but leaves them out of its default table.
_ALSO_DECOMPOSED = """
    _addmm_activation addmv as_strided_copy diag dist grid_sampler_2d ldexp
    narrow_copy new_empty_strided permute_copy special_ndtr tril_indices triu_indices unbind_copy view_copy
    upsample_bicubic2d upsample_bilinear2d upsample_nearest1d upsample_nearest2d upsample_nearest3d
"""


@functools.cache
def decompositions() -> Mapping[torch._ops.OpOverload, Callable[..., Any]]:
    """Return the table of decompositions for AOTAutograd and `torch.export`."""
    table = {**core_aten_decompositions(), **get_decompositions([getattr(aten, x) for x in _ALSO_DECOMPOSED.split()])}
    return {overload: function for overload, function in table.items() if rule_for(overload) is None}
