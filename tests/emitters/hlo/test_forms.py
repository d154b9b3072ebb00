"""The three readers and the printer agree with each other and with XLA."""

import json
import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from emitters.hlo import canonical
from emitters.hlo.module import Computation, ConvolutionDimensions, Instruction, Module, WindowDimension
from emitters.hlo.opcodes import OPCODES
from emitters.hlo.printer import print_module
from emitters.hlo.readers import read
from emitters.hlo.shapes import ELEMENT_TYPES, F32, TOKEN, ArrayShape
from tests.emitters.hlo.samples import SAMPLES
from tests.emitters.hlo.support import encoded, entry, to_json, to_proto, verified

# Some releases of XLA lack these opcodes.
NOT_IN_EVERY_XLA = ("atan", "domain", "exp10", "exp2", "fma", "log10", "log2", "mulhi")


def test_every_opcode_has_a_sample():
    used = {instruction.opcode for body in SAMPLES.values() for instruction in read(entry(body)).entry.instructions()}
    assert used == set(OPCODES)


@pytest.mark.parametrize("name", SAMPLES)
def test_every_form_of_a_sample_is_the_same_module(name):
    text = entry(SAMPLES[name])
    expected = encoded(text)
    printed = print_module(canonical.decode(expected))
    assert encoded(printed) == encoded(print_module(read(text))) == expected
    if name not in NOT_IN_EVERY_XLA:
        assert encoded(to_proto(text)) == encoded(to_proto(printed)) == expected
        assert encoded(to_json(text)) == encoded(json.dumps(to_json(text, compact=True))) == expected


def test_attributes_have_the_documented_values():
    def attributes(name):
        return canonical.decode(encoded(entry(SAMPLES[name]))).entry.root.attributes

    assert attributes("convolution") == {
        "window": (WindowDimension(2, stride=2, high=1), WindowDimension(3, reversed=True)),
        "dim_labels": ConvolutionDimensions(0, 3, (1, 2), 1, 0, (2, 3), 0, 1, (2, 3)),
        "feature_group_count": 2,
        "batch_group_count": 1,
    }
    assert attributes("reduce-window")["window"][1].base_dilation == 2
    assert attributes("pad") == {"padding": ((1, 2, 0), (-1, 0, 1))}
    assert attributes("slice") == {"slice": ((1, 3, 1), (0, 7, 3))}
    assert attributes("compare") == {"direction": "LT", "total_order": True}
    assert attributes("compare integers") == {"direction": "GE", "total_order": False}
    assert attributes("map") == {}


def test_a_loop_calls_its_condition_first():
    condition, body = read(to_proto(entry(SAMPLES["while"]))).entry.root.calls
    assert (condition.name, body.name) == ("finite", "negate")


def _training_step(x):
    def loss(w):
        pooled = lax.reduce_window(w, -jnp.inf, lax.max, (2, 2), (2, 2), "SAME")
        return jax.nn.logsumexp(lax.conv(x[None, None], pooled[None, None], (1, 2), "SAME"))

    return x - jax.grad(loss)(x)


PROGRAMS = {
    "training step": _training_step,
    "scan": lambda x: lax.scan(lambda carry, row: (jnp.tanh(carry @ x + row), carry.argmax()), x[0], x),
    "sort and index": lambda x: x.at[jnp.argsort(x[0])[:3]].add(jnp.sort(x)[::2]),
    "switch": lambda x: lax.switch(x[0, 0].astype(int), [jnp.sin, lax.cummax, jnp.exp], x),
    "typed key": lambda x: jax.random.normal(jax.random.key(x[0, 0].astype(int)), (3,)),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_every_form_of_a_jax_program_is_the_same_module(name):
    computation = jax.jit(PROGRAMS[name]).lower(np.ones((6, 6), np.float32)).compiler_ir("hlo")
    expected = encoded(computation.as_serialized_hlo_module_proto())
    assert encoded(computation.as_hlo_text()) == expected
    assert encoded(computation.get_hlo_module().to_string()) == expected
    assert encoded(to_json(computation.as_hlo_text())) == expected
    assert encoded(to_proto(print_module(canonical.decode(expected)))) == expected


def test_xla_dumps_in_text_and_in_proto_are_the_same_module(tmp_path):
    program = "import jax; jax.jit(lambda x: jax.lax.fori_loop(0, 3, lambda i, y: y * y + i, x), donate_argnums=0)(2.0)"
    flags = f"--xla_dump_to={tmp_path} --xla_dump_hlo_as_text --xla_dump_hlo_as_proto"
    subprocess.run([sys.executable, "-c", program], env=os.environ | {"XLA_FLAGS": flags}, check=True)
    dumps = list(tmp_path.glob("*lambda*optimizations.txt"))
    assert len(dumps) == 2
    for path in dumps:
        assert "StackFrames" in path.read_text()
        assert encoded(path) == encoded(path.with_suffix(".hlo.pb"))


def _module_of_constant(literal, element):
    shape = ArrayShape(element, literal.shape)
    return Module(Computation((), Instruction("constant", shape, (), {"literal": literal})), (), shape)


@pytest.mark.parametrize("element", [element for element in ELEMENT_TYPES.values() if element is not TOKEN], ids=str)
def test_printed_constants_keep_every_bit(element):
    if element.bits <= 16:
        patterns = np.arange(2 if element.name == "pred" else 1 << element.bits, dtype=f"u{element.size}")
    else:
        patterns = np.random.default_rng(0).integers(0, 256, 4000 * element.size, np.uint8)
        patterns[: 2 * element.size] = 255  # A NaN with a sign and a payload.
    literal = patterns.view(element.dtype).reshape(2, -1)
    again = read(print_module(_module_of_constant(literal, element))).entry.root.attributes["literal"]
    assert (again.dtype, again.shape, again.tobytes()) == (literal.dtype, literal.shape, literal.tobytes())


@pytest.mark.parametrize("dims", [(0,), (0, 2), (2, 0), (2, 0, 3), (1, 1, 1)])
def test_empty_and_single_element_constants_survive_printing(dims):
    module = _module_of_constant(np.ones(dims, np.float32), F32)
    assert encoded(print_module(module)) == encoded(to_proto(print_module(module))) == canonical.encode(module)


def test_a_proto_stores_a_constant_in_memory_order():
    literal = read(to_proto(entry("y = s32[2,1,3]{0,2,1} constant({{{1,2,3}}, {{4,5,6}}})"))).entry.root.attributes
    assert literal["literal"].tolist() == [[[1, 2, 3]], [[4, 5, 6]]]
    assert literal["literal"].flags.c_contiguous


def test_the_printer_can_leave_out_large_constants():
    text = print_module(read(entry(SAMPLES["constant"])), max_literal=5)
    assert "constant({...})" in text


def test_names_are_sanitised_and_made_unique():
    module = read(entry("x:f32[]; y = f32[] negate(x); z = f32[] negate(y)"))
    for instruction in module.entry.instructions():
        instruction.name = "1 <b>\n}"
    module.name = 'é"'
    module.entry = Computation(module.entry.parameters, module.entry.root, module.name)
    assert encoded(to_proto(print_module(module))) == canonical.encode(module)


def test_the_printer_shows_what_only_the_passes_use():
    module = verified(entry(SAMPLES["while"]))
    loop = module.entry.root
    wide = Instruction("while", loop.shape, loop.operands * 2, {}, loop.calls, "wide")
    pack = Instruction("pack", loop.shape, (wide,), {"tile": (6, 64), "exact": True}, loop.calls[:1], "p")
    module.entry = Computation(module.entry.parameters, pack)
    text = print_module(module)
    assert "%wide = f32[] while(%x, %x), condition=%finite, body=%negate" in text
    assert "%p = f32[] pack(%wide), tile={6,64}, exact=true, calls={%finite}" in text
