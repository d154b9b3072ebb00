"""A `matmul` kernel as its schedules see it: a batch of products of two matrices, and an epilogue."""

import math

from emitters.gpu.context import GpuContext
from emitters.gpu.device import VECTOR_BYTES
from emitters.gpu.slabs import Operand
from emitters.indexing.algebra import Index, Indices, delinearize
from emitters.indexing.sizes import ceil_div
from emitters.kernel.elements import formats
from emitters.kernel.ir.builder import Value
from emitters.kernel.lanes import Lanes
from emitters.kernel.stage import StageBody

MAX_SUM_STEPS = 2048
"""A float sum of more additions than this is added up in parts, which bounds its rounding error."""
_MAX_TENSOR_STEPS = 4096
"""The same for tensor cores. They add many steps at once, but they truncate, so their errors do not cancel."""
_MAX_ROUNDED_STEPS = 1 << 16
"""The same where every output has 16 bits or fewer, whose own rounding is then still the larger error."""


class Product:
    def __init__(self, context: GpuContext) -> None:
        self._context, matmul = context, context.kernel.hero
        (lhs, rhs), batch, depth = matmul.operands, matmul.attributes["batch"], matmul.attributes["depth"]
        self.batch_dims, k_dims = lhs.array.dims[:batch], lhs.array.dims[-depth:]
        self._m_dims, self._n_dims = lhs.array.dims[batch:-depth], rhs.array.dims[batch + depth :]
        self.m, self.n, self.k = map(math.prod, (self._m_dims, self._n_dims, k_dims))
        self.element = matmul.array.element
        self.zero = context.builder.constant(formats.register_type(self.element), 0)

        def left(batch: Indices, step: Index, row: Index) -> Indices:
            return (*batch, *delinearize(row, self._m_dims), *delinearize(step, k_dims))

        def right(batch: Indices, step: Index, column: Index) -> Indices:
            return (*batch, *delinearize(step, k_dims), *delinearize(column, self._n_dims))

        self.left = Operand(lhs, context.memory, left, self.batch_dims, self.k, self.m)
        self.right = Operand(rhs, context.memory, right, self.batch_dims, self.k, self.n)
        self.uses_tensor_cores = lhs.array.element is not self.element or "is_tf32" in matmul.attributes

    @property
    def part_steps(self) -> int:
        """Roughly how many steps go into each part of the sum. In a very long sum, the parts grow with their number."""
        if not self.element.is_float:
            return self.k
        most = _MAX_TENSOR_STEPS if self.uses_tensor_cores else MAX_SUM_STEPS
        if self.uses_tensor_cores and all(output.array.element.size <= 2 for output in self._context.kernel.outputs):
            most = _MAX_ROUNDED_STEPS
        return ceil_div(self.k, ceil_div(self.k, max(most, 4 * math.isqrt(self.k))))

    @property
    def epilogue_width(self) -> int:
        """How many columns a thread finishes at a time: 16 bytes of the widest array, if the rows stay aligned."""
        kernel = self._context.kernel
        streams = [*kernel.outputs, *(value for value, stage in kernel.pointwise.items() if stage)]
        widest = max(self.element.size // 2, *(value.array.element.size for value in streams))
        return math.gcd(self.n, VECTOR_BYTES // widest)

    def add_product(self, x: Value, y: Value, total: Value) -> Value:
        b = self._context.builder
        return b.muladd(x, y, total) if b.unit.allow_contraction else x * y + total

    def finish(self, lanes: Lanes, batch: Indices, row: Index, column: Index, sums: Value) -> None:
        """Apply the epilogue, which is the elementwise work that was fused onto the product, and store the results."""
        context = self._context
        emitter = context.emitter(lanes)
        emitter.held[context.kernel.hero] = sums
        index = (*batch, *delinearize(row, self._m_dims), *delinearize(column, self._n_dims))
        StageBody(context, context.kernel.stages[0]).point(emitter, index)
