"""Products with quantised weights. Each is a dot of the widened weights, which the compiler never stores."""

import torch

from emitters.aten.table import Call, aten, lowers
from emitters.hlo.builder import HloArray, concatenate, dot, stack


@lowers(aten._weight_int8pack_mm)
def weight_int8_mm(call: Call, x: HloArray, weight: HloArray, scales: HloArray) -> HloArray:
    return dot(x, weight.convert(x.element), (1, 1), element=call.opmath) * scales.widen()


@lowers(aten._weight_int4pack_mm_for_cpu)
def weight_int4_mm(call: Call, x: HloArray, packed: HloArray, group: int, scales_and_zeros: HloArray) -> HloArray:
    """Each `group` of rows has a scale and a zero for each column, and a weight is (nibble - 8) * scale + zero."""
    depth, columns = x.dims[1], packed.dims[0]
    grouped = _nibbles(packed, depth).reshape((depth // group, group, columns)).convert(call.opmath)
    scales, zeros = (scales_and_zeros[:, None, :, part].widen() for part in (0, 1))
    return dot(x.widen(), ((grouped - 8) * scales + zeros).reshape((depth, columns)), (1, 0))


def _nibbles(packed: HloArray, depth: int) -> HloArray:
    """Unpack weights to [depth, column]. PyTorch packs them in blocks of columns, to suit the CPU that it runs on.

    With vectors, the low nibbles of a block's row are its first half. Without them, and in a last block that is
    narrower, they are its even columns.
    """
    capability, columns, parts = torch.backends.cpu.get_cpu_capability(), packed.dims[0], []
    width = 64 if capability == "AVX512" else 32
    whole = columns // width * width
    for blocks, size in ((packed[:whole], width), (packed[whole:], columns - whole)):
        if blocks.dims[0]:
            rows = blocks.reshape((blocks.dims[0] // size, depth, size // 2)).move_axis(0, 1)
            is_halved = size == width and capability in ("AVX2", "AVX512")
            parts.append(stack([rows & 15, rows >> 4], 2 if is_halved else 3).reshape((depth, blocks.dims[0])))
    return concatenate(parts, 1) if len(parts) > 1 else parts[0]
