"""`attention` on one thread, for a nested computation or a tiny loop. A row's scores wait in scratch."""

import math

from emitters.gpu.attention.softmax import Place, Softmax
from emitters.gpu.context import GpuContext
from emitters.hlo.module import Instruction
from emitters.hlo.shapes import F32
from emitters.indexing.algebra import Indices, delinearize
from emitters.kernel.attention import AttentionAxes
from emitters.kernel.elements import formats
from emitters.kernel.ir import types
from emitters.kernel.ir.builder import Value
from emitters.kernel.lanes import Lanes
from emitters.kernel.loops import counted_loop
from emitters.kernel.maths import exact


def emit_serially(context: GpuContext) -> None:
    b, operation, scalar = context.builder, context.kernel.hero, Lanes(context.builder)
    axes, softmax, (queries, keys, values) = AttentionAxes(operation), Softmax(context), operation.operands[:3]

    def element(operand: Instruction, index: Indices) -> Value:
        return formats.convert(context.emitter().value(operand, index), operand.array.element, F32)

    with context.grid.blocks(axes.batches * axes.queries, 1) as number:
        batch, query = delinearize(number, (axes.batches, axes.queries))
        row, matrix = axes.row_index(batch, query), axes.batch_index(batch)
        scores = context.grid.shared_array(context.kernel.outputs[1].array.element, axes.keys)
        peak, total = (b.variable(b.constant(types.F32, start)) for start in (-math.inf, 0))
        with counted_loop(b, axes.keys) as key:
            product = b.variable(b.constant(types.F32, 0))
            with counted_loop(b, axes.key_depth) as step:
                product.set(
                    b.muladd(element(queries, (*row, step)), element(keys, (*matrix, key, step)), product.get())
                )
            score = softmax.score(Place(scalar, row, key), product.get())
            scores.write(scalar, (key,), score)
            peak.set(exact.maximum(peak.get(), softmax.widened(score)))
        with counted_loop(b, axes.keys) as key:
            exponential = softmax.exponential(softmax.shifted(scores.read(scalar, (key,)), peak.get()))
            scores.write(scalar, (key,), exponential)
            total.set(total.get() + softmax.widened(exponential))
        softmax.store(row, peak.get(), total.get())
        with counted_loop(b, axes.value_depth) as column:
            result = b.variable(b.constant(types.F32, 0))
            with counted_loop(b, axes.keys) as key:
                weight = softmax.weight(Place(scalar, row, key), scores.read(scalar, (key,)), peak.get(), total.get())
                result.set(b.muladd(weight, element(values, (*matrix, key, column)), result.get()))
            context.memory[context.kernel.outputs[0]].write(scalar, (*row, column), result.get())
