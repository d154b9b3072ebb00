"""Matrix products. Narrow operands stay narrow, and only the sums are wide."""

from emitters.aten.elements import Value, opmath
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


@lowers(aten._weight_int8pack_mm)
def weight_int8_mm(call: Call, x: HloArray, weight: HloArray, scales: HloArray) -> HloArray:
    return dot(x, weight.convert(x.element), (1, 1), element=opmath(x.element)) * scales.widen()
