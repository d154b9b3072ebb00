"""The single operator that `nn.TransformerEncoderLayer` calls for inference, built from the rules of its parts."""

from typing import Any

from emitters.aten.operators.activations import gelu, relu
from emitters.aten.operators.attention import attention
from emitters.aten.operators.normalisation import layer_norm
from emitters.aten.table import Call, aten, lowers
from emitters.hlo.builder import HloArray, dot

_KEY_PADDING = 1
"""The kind of mask that is [batch, key]. The others broadcast to [batch, head, query, key] as they are."""


@lowers(aten._transformer_encoder_layer_fwd)
def encoder_layer(call: Call, x: HloArray, width: int, heads: int, *arguments: Any) -> HloArray:
    projections, (uses_gelu, norms_first, eps), norms = arguments[:4], arguments[4:7], arguments[7:11]
    perceptron, masking, element = arguments[11:15], arguments[15:], x.element
    mask = masking[0].eq(0) if masking and masking[0] is not None else None
    mask = mask[:, None, None] if mask is not None and masking[1:] == (_KEY_PADDING,) else mask

    def linear(y: HloArray, weight: HloArray, bias: HloArray) -> HloArray:
        return dot(y.convert(element), weight, (2, 1), element=call.opmath) + bias.widen()

    def attend(y: HloArray) -> HloArray:
        parts = linear(y, *projections[:2]).convert(element).reshape((*y.dims[:2], 3, heads, width // heads))
        query, key, value = (parts[:, :, part].move_axis(2, 1) for part in range(3))
        mixed = attention(call, query, key, value, attn_mask=mask)[0]
        return linear(mixed.move_axis(1, 2).reshape(y.dims), *projections[2:])

    def feed_forward(y: HloArray) -> HloArray:
        return linear((gelu if uses_gelu else relu)(linear(y, *perceptron[:2])), *perceptron[2:])

    x = x.widen()
    for block, (weight, bias) in ((attend, norms[:2]), (feed_forward, norms[2:])):
        if norms_first:
            x += block(layer_norm(call, x, [width], weight, bias, eps)[0])
        else:
            x = layer_norm(call, x + block(x), [width], weight, bias, eps)[0]
    return x
