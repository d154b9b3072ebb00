"""Tests the layout of filters that stay the same from call to call."""

from functools import partial

import numpy as np
import pytest
from jax import lax

import emitters
from emitters.cpu.matmul.packed_filters import is_packed, packed_filter, packed_in_each_call
from emitters.hlo.builder import HloArray, parameter
from emitters.hlo.module import Computation, Instruction
from emitters.hlo.printer import print_entry
from emitters.hlo.readers import read
from emitters.machine import MACHINES
from emitters.passes.convolutions import Convolution
from tests.differential.compare import RUNNABLE_TARGETS
from tests.emitters.support import lower, whole


def convolution(x, w, groups):
    """Return a channels-first convolution as a function, and as an instruction over two parameters."""
    strides = (1,) * (x.ndim - 2)
    function = partial(lax.conv_general_dilated, window_strides=strides, padding="SAME", feature_group_count=groups)
    (found,) = (each for each in read(lower(function, x, w)).entry.instructions() if each.opcode == "convolution")
    return function, found


def run(parameters, result, target, *arguments):
    text = f"HloModule m\n{print_entry(Computation(tuple(parameters), result))}"
    return emitters.compile(text, target).load()(*arguments)[0]


@pytest.mark.parametrize("target", RUNNABLE_TARGETS)
@pytest.mark.parametrize(
    ("image", "kernel", "groups"),
    [((2, 5, 9, 7), (37, 5, 3, 2), 1), ((1, 6, 50), (64, 3, 5), 2), ((1, 20, 9, 9), (20, 1, 3, 3), 20)],
)
def test_a_view_of_the_packed_filter_gives_the_same_convolution(target, image, kernel, groups):
    x, w = whole(*image), whole(*kernel)
    function, original = convolution(x, w, groups)
    stored, view = packed_filter(original, MACHINES[target])
    packed = run([original.operands[1]], stored.instruction, target, w)
    parameters = original.operands[0], parameter(1, stored.instruction.shape)
    operands = parameters[0], view(HloArray(parameters[1])).instruction
    replaced = Instruction("convolution", original.shape, operands, original.attributes)
    np.testing.assert_array_equal(run(parameters, replaced, target, x, packed), function(x, w))
    assert is_packed(Convolution(replaced), MACHINES[target]) == (kernel[1] > 1)
    assert not is_packed(Convolution(original), MACHINES[target])


def test_a_filter_with_few_output_features_is_left_alone():
    _, original = convolution(whole(1, 8, 20, 20), whole(3, 8, 3, 3), 1)
    assert packed_filter(original, MACHINES["x86-64-v3"]) is None


def test_only_a_large_filter_with_its_taps_innermost_is_packed_by_a_kernel_of_its_own():
    machine, (_, original) = MACHINES["x86-64-v3"], convolution(whole(1, 96, 5, 5), whole(96, 96, 3, 3), 1)
    packed = packed_in_each_call(Convolution(original), machine)
    assert is_packed(packed, machine)
    assert packed_in_each_call(packed, machine) is packed
    small = Convolution(convolution(whole(1, 16, 5, 5), whole(16, 16, 3, 3), 1)[1])
    assert packed_in_each_call(small, machine) is small
