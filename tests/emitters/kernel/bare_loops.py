"""Compiles elementwise operations into a bare vector loop, without the readers, the passes or a schedule."""

import ctypes

import numpy as np
import pytest

from emitters.hlo.module import Instruction
from emitters.hlo.shapes import PRED, ArrayShape
from emitters.kernel.codegen import object_code
from emitters.kernel.elements import formats
from emitters.kernel.elements.elementwise import emit_elementwise
from emitters.kernel.ir.builder import Unit
from emitters.kernel.ir.llvm_text import print_unit
from emitters.kernel.ir.types import I64, POINTER
from emitters.machine import MACHINES
from hlokiln.runtime.linker import Library
from tests.differential.compare import RUNNABLE_TARGETS
from tests.reference.elementwise import element_of

each_target = pytest.mark.parametrize("target", RUNNABLE_TARGETS)
BEST_TARGET = RUNNABLE_TARGETS[-1]


def parameter(element):
    return Instruction("parameter", ArrayShape(element))


def literal(number, element):
    return Instruction("constant", ArrayShape(element), (), {"literal": np.array(number, element.dtype)})


def operation(opcode, *operands, to=None, **attributes):
    element = PRED if opcode in ("compare", "is-finite") else to or operands[-1].array.element
    return Instruction(opcode, ArrayShape(element), operands, attributes)


def loop_text(target, parameters, roots, lanes, allow_excess_precision=False):
    """Return the LLVM text of `run(length, arrays)`, which takes an array for each parameter and then each root."""
    unit = Unit(MACHINES[target], allow_excess_precision)
    b = unit.define("run", [I64, POINTER])
    b.function.exported = True
    length, table = b.parameters
    with b.loop(0, length, lanes) as index:

        def address(number, element):
            return b.offset(
                b.load_invariant(b.offset(table, number, POINTER), POINTER), index, formats.memory_type(element)
            )

        def value_of(node):
            element = node.array.element
            if node.opcode == "constant":
                return formats.constant(b, node.attributes["literal"], element)
            if node.opcode == "parameter":
                loaded = b.load_invariant(address(parameters.index(node), element), formats.memory_type(element), lanes)
                return formats.from_memory(loaded, element)
            operands = [value_of(operand) for operand in node.operands]
            if node.opcode == "order-key":
                return formats.order_key(*operands, node.operands[0].array.element, node.attributes["total_order"])
            return emit_elementwise(node, operands)

        for number, root in enumerate(roots, len(parameters)):
            element = root.array.element
            b.store(address(number, element), b.splat(formats.to_memory(value_of(root), element), lanes))
    return print_unit(unit)


def compile_loop(target, parameters, roots, lanes=8, allow_excess_precision=False):
    """Return a function that takes an array for each parameter, and returns an array for each root."""
    text = loop_text(target, parameters, roots, lanes, allow_excess_precision)
    library = Library(object_code(text, MACHINES[target]), "run")

    def run(*inputs):
        length = len(inputs[0])
        padded = -(-length // lanes) * lanes
        outputs = [np.empty(padded, root.array.element.dtype) for root in roots]
        arrays = [np.resize(x, padded) for x in inputs] + outputs
        table = np.array([array.ctypes.data for array in arrays], np.uint64)
        ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_void_p)(library.address("run"))(padded, table.ctypes.data)
        return [output[:length] for output in outputs]

    return run


def apply(target, opcode, *inputs, lanes=8, **attributes):
    """Compile one operation and return its result on the arrays `inputs`."""
    parameters = [parameter(element_of(x)) for x in inputs]
    return compile_loop(target, parameters, [operation(opcode, *parameters, **attributes)], lanes)(*inputs)[0]
