"""Tests loop nests, and the builder's sharing and hoisting of values."""

import ctypes

import numpy as np
import pytest

from emitters.indexing.algebra import linearize
from emitters.kernel.codegen import assembly, object_code
from emitters.kernel.ir.builder import Unit
from emitters.kernel.ir.llvm_text import print_unit
from emitters.kernel.ir.types import I64, POINTER
from emitters.kernel.lanes import Lanes
from emitters.kernel.loops import loop_nest, vector_loop
from emitters.machine import MACHINES
from hlokiln.runtime.linker import Library
from tests.differential.compare import RUNNABLE_TARGETS


def function(target=RUNNABLE_TARGETS[0]):
    """Return the builder of an empty function `f(counts, first, second)`."""
    b = Unit(MACHINES[target]).define("f", [POINTER, I64, I64])
    b.function.exported = True
    return b


def visits(b, first=0, second=0):
    """Run the function, and return the positions that it counted, in order and each as often as it was counted."""
    counts = np.zeros(64, np.int64)
    library = Library(object_code(print_unit(b.unit), b.machine), "f")
    signature = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64)
    signature(library.address("f"))(counts.ctypes.data, first, second)
    return np.repeat(np.arange(64), counts).tolist()


def count(b, position, lanes=1, mask=None):
    """Emit an increment of the counts at `position`."""
    address = b.offset(b.parameters[0], position, I64)
    b.store(address, b.load(address, I64, lanes, mask) + 1, mask)


@pytest.mark.parametrize("bounds", [(3, 20), (5, 5), (9, 2), (0, 1)])
def test_a_loop_takes_a_step_and_bounds_given_at_run_time(bounds):
    b = function()
    with b.loop(*b.parameters[1:], 4) as counter:
        count(b, counter)
    assert visits(b, *bounds) == list(range(*bounds, 4))


def test_a_nest_loops_over_only_the_named_axes():
    b = function()
    with loop_nest(b, (2, 5, 3), axes=(0, 2)) as index:
        count(b, Lanes(b).value(linearize(index, (2, 5, 3))))
    assert visits(b) == [0, 1, 2, 15, 16, 17]


@pytest.mark.parametrize("target", RUNNABLE_TARGETS)
@pytest.mark.parametrize("extent", [1, 3, 8, 9, 23])
def test_a_vector_loop_visits_each_element_once(target, extent):
    b = function(target)
    vector_loop(b, extent, 8, lambda lanes, at: count(b, lanes.start(at), 8, lanes.mask))
    assert visits(b) == list(range(extent))


@pytest.mark.parametrize("unroll", [False, True])
@pytest.mark.parametrize("vectorize", [False, True])
def test_loop_hints_are_printed_as_metadata(unroll, vectorize):
    b = function()
    with b.loop(0, 8, unroll=unroll, vectorize=vectorize) as counter:
        count(b, counter)
    text = print_unit(b.unit)
    assert ("llvm.loop.unroll.disable" in text) != unroll
    assert ('"llvm.loop.vectorize.enable", i1 false' in text) != vectorize
    assert object_code(text, b.machine)


@pytest.mark.parametrize("unroll", [False, True])
def test_the_unroll_hint_reaches_ptxas(unroll):
    b = function("sm_90")
    with b.loop(*b.parameters[1:], unroll=unroll) as counter:
        count(b, counter)
    assert ('.pragma "nounroll"' in assembly(print_unit(b.unit), b.machine)) != unroll


def test_invariants_are_shared_and_hoisted_but_not_out_of_a_branch():
    b = function()
    _, x, y = b.parameters
    with b.loop(0, 8) as counter:
        product = x * y
        with b.when(counter > 3):
            assert x * y is product
            quotient = x / y
    assert product.region is b.function.body
    assert quotient.region is not b.function.body and x / y is not quotient
