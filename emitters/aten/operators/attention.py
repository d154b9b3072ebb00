"""Scaled dot-product attention and its gradient, as plain HLO. The compiler finds attention in that form."""

import math
from typing import Any

from emitters.aten.elements import opmath
from emitters.aten.operators.normalisation import softmax_parts
from emitters.aten.table import Call, aten, lowers
from emitters.hlo.builder import HloArray, dot, elementwise, iota, where
from emitters.hlo.shapes import PRED, S32


def _has_dropout(query: Any, key: Any, value: Any, dropout: float = 0.0, *args: Any, **kwargs: Any) -> str | None:
    return "with dropout" if dropout else None


@lowers(aten._scaled_dot_product_flash_attention_for_cpu, unless=_has_dropout)
def attention(
    call: Call,
    query: HloArray,
    key: HloArray,
    value: HloArray,
    dropout: float = 0.0,
    is_causal: bool = False,
    *,
    attn_mask: HloArray | None = None,
    scale: float | None = None,
) -> list[HloArray]:
    """Return the result, and the logarithm of each row's sum of exponentials. The arrays are [batch, head, row, d]."""
    scores = _scores(query, key, is_causal, attn_mask, scale)
    weights, peak, total = softmax_parts(scores, [scores.rank - 1], may_be_masked=attn_mask is not None)
    result = _product(weights.convert(value.element), value, 2)
    rows = query.dims[:3]
    return [result.reshape((*rows, value.dims[3])), (peak + elementwise("log", total)).reshape(rows)]


@lowers(aten._scaled_dot_product_flash_attention_for_cpu_backward)
def attention_backward(
    call: Call,
    grad: HloArray,
    query: HloArray,
    key: HloArray,
    value: HloArray,
    result: HloArray,
    log_total: HloArray,
    dropout: float,
    is_causal: bool,
    *,
    attn_mask: HloArray | None = None,
    scale: float | None = None,
) -> list[HloArray]:
    scores = _scores(query, key, is_causal, attn_mask, scale)
    weights = elementwise("exponential", scores - _grouped(log_total[..., None], key))
    expected = _grouped((grad.widen() * result.widen()).sum(3), key)
    of_scores = weights * (_product(_grouped(grad, key), value, 3) - expected) * _scale(query, scale)
    of_scores, weights = of_scores.convert(query.element), weights.convert(query.element)
    return [_product(of_scores, key, 2).reshape(query.dims), _over_rows(of_scores, query), _over_rows(weights, grad)]


def _scale(query: HloArray, scale: float | None) -> float:
    return 1 / math.sqrt(max(query.dims[3], 1)) if scale is None else scale


def _grouped(x: HloArray, key: HloArray) -> HloArray:
    """Split the heads of `x` into the groups that share a head of `key`, if any do. No key is then copied."""
    batch, heads, *rest = x.dims
    return x if heads == key.dims[1] else x.reshape((batch, key.dims[1], heads // key.dims[1], *rest))


def _product(x: HloArray, y: HloArray, axis: int) -> HloArray:
    return dot(x, y, (x.rank - 1, axis), 2, opmath(x.element))


def _over_rows(scores: HloArray, x: HloArray) -> HloArray:
    """Return the transpose of `scores` times `x`, summed over the heads of each group."""
    rows = (*scores.dims[:2], math.prod(scores.dims[2:-1]))
    return dot(scores.reshape((*rows, scores.dims[-1])), x.reshape((*rows, x.dims[-1])), (2, 2), 2, opmath(x.element))


def _scores(query: HloArray, key: HloArray, is_causal: bool, mask: HloArray | None, scale: float | None) -> HloArray:
    scores = _product(_grouped(query, key), key, 3) * _scale(query, scale)
    if is_causal:
        row, column = (iota(S32, scores.dims, scores.rank - back) for back in (2, 1))
        scores = where(row >= column, scores, -math.inf)
    if mask is None:
        return scores
    mask = _grouped(mask.broadcast_to((*query.dims[:3], key.dims[2])), key)
    return where(mask, scores, -math.inf) if mask.element is PRED else scores + mask.convert(scores.element)
