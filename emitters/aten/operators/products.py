"""Matrix products. Narrow operands stay narrow, and only the sums are wide."""

from typing import Any

from emitters.aten.elements import Value
from emitters.aten.operators.pointwise import scaled
from emitters.aten.table import Call, aten, lowers
from emitters.hlo.builder import HloArray, dot


@lowers(aten.mm.default, aten.bmm.default, aten._int_mm)
def mm(call: Call, a: HloArray, b: HloArray) -> HloArray:
    return dot(a, b, (a.rank - 1, b.rank - 2), a.rank - 2, call.opmath)


@lowers(aten.addmm.default, aten.baddbmm.default)
def addmm(call: Call, bias: HloArray, a: HloArray, b: HloArray, *, beta: Value = 1, alpha: Value = 1) -> HloArray:
    product = scaled(mm(call, a, b), alpha)
    return product if beta == 0 else product + scaled(bias.convert(product.element), beta)


@lowers(aten.addbmm)
def addbmm(call: Call, bias: HloArray, a: HloArray, b: HloArray, *, beta: Value = 1, alpha: Value = 1) -> HloArray:
    (batch, rows, depth), columns = a.dims, b.dims[2]
    left, right = a.move_axis(0, 1).reshape((rows, batch * depth)), b.reshape((batch * depth, columns))
    return addmm(call, bias, left, right, beta=beta, alpha=alpha)


@lowers(aten._trilinear)
def trilinear(call: Call, *arguments: Any) -> HloArray:
    """Multiply three arrays, each with some axes of size 1 inserted, and sum over some axes, as `nn.Bilinear` does."""
    factors: list[HloArray] = []
    for x, inserted in zip(arguments[:3], arguments[3:6]):
        rank, sizes = x.rank + len(inserted), iter(x.dims)
        factors.append(x.widen().reshape(1 if axis in inserted else next(sizes) for axis in range(rank)))
    total = (factors[0] * factors[1] * factors[2]).sum(*sorted(arguments[6]))
    return total.reshape(size for axis, size in enumerate(total.dims) if axis not in arguments[6])
