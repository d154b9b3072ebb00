"""StableHLO as text, as bytecode and as a serialised export."""

import codecs
import io
import subprocess
import sys
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import export, lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxlib import _jax
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import stablehlo

import emitters
from emitters.hlo import readers
from emitters.hlo.readers.stablehlo import parser
from emitters.hlo.readers.stablehlo.export import parse_export
from hlokiln.errors import MalformedModule, ModuleError, UnsupportedModule
from tests.emitters.hlo.support import encoded, verified

X = np.arange(16, dtype=np.float32).reshape(4, 4) / 16


def sharded(x):
    mesh = Mesh(np.array(jax.devices()[:1]), ("rows",))
    return lax.with_sharding_constraint(x + 1, NamedSharding(mesh, PartitionSpec("rows")))


@partial(lax.composite, name="test.square")
def square(x):
    return x * x


PROGRAMS = {
    "plain": jax.jit(lambda x: (jnp.tanh(x @ x).sum(), lax.scan(lambda c, row: (c + row, c), x[0], x))),
    "alias": jax.jit(lambda x: x + 1, donate_argnums=0),
    "donor": jax.jit(lambda x: (x + 1).reshape(16), donate_argnums=0),
    "shardy": jax.jit(sharded),
    "chlo": jax.jit(lambda x: (lax.top_k(x, 2), lax.erf(x), jnp.sinh(x))),
    "composite": jax.jit(lambda x: square(x)),
}


def bytecode(module):
    written = io.BytesIO()
    module.operation.write_bytecode(written)
    return written.getvalue()


def function(body, type="2xf32", name="main"):
    """Return a function from %x to %y, with `body` on line 2."""
    return f"func.func @{name}(%x: tensor<{type}>) -> tensor<{type}> {{\n  {body}\n  return %y : tensor<{type}>\n}}\n"


DOUBLE = function("%y = stablehlo.add %x, %x : tensor<2xf32>")


def run(module, *arguments):
    return emitters.compile(module).load()(*arguments)


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_program_has_one_key_as_hlo_and_in_every_form_of_stablehlo(name):
    lowered = PROGRAMS[name].lower(X)
    module, hlo = lowered.compiler_ir("stablehlo"), lowered.compiler_ir("hlo")
    forms = [
        hlo.as_hlo_text(),
        lowered.as_text(),
        lowered.as_text(debug_info=True),
        module.operation.get_asm(print_generic_op_form=True),
        bytecode(module),
    ]
    if name != "chlo":  # Making a portable artifact decomposes CHLO in a way of its own.
        exported = export.export(PROGRAMS[name])(X)
        forms += [exported.mlir_module(), exported.mlir_module_serialized, exported.serialize()]
    assert set(map(encoded, forms)) == {encoded(hlo.as_serialized_hlo_module_proto())}


def test_text_is_read_however_it_was_saved():
    text = PROGRAMS["alias"].lower(X).as_text(debug_info=True)
    forms = [
        text.replace("\n", "\r\n"),
        codecs.BOM_UTF8 + text.encode(),
        text.encode("utf-16"),
        text.encode("utf-32-le"),
        "// RUN: caf\xe9 %s\n\n  // module {\n".encode("latin-1") + text.encode(),
    ]
    assert set(map(encoded, forms)) == {encoded(text)}
    assert verified(text).name == "jit__lambda" and verified(text).aliases


def test_text_keeps_its_name():
    assert verified(f'module @"eager operations" {{{DOUBLE}}}').name == "eager operations"
    assert encoded(f'module @"\\FF" {{{DOUBLE}}}') == encoded(DOUBLE)


def test_the_entry_is_main_or_the_only_public_function():
    helper = DOUBLE.replace("@main", "private @helper")
    forms = [f"module {{\n // A comment.\n{DOUBLE}}}", helper + DOUBLE.replace("main", "forward")]
    assert set(map(encoded, forms)) == {encoded(DOUBLE)}
    with pytest.raises(UnsupportedModule, match="no function named main, and 2 public"):
        verified(DOUBLE.replace("main", "f") + DOUBLE.replace("main", "g"))


def test_an_hlo_computation_may_be_named_module():
    for first in ("", "// The input.\n", "/* The input. */ ", "ROOT "):
        assert verified(f"module {{ {first}x = f32[] parameter(0) }}").entry.name == "module"


@pytest.mark.parametrize(
    ("type", "values"),
    [("2xf32", np.float32([1.5, -2])), ("2x2xi1", np.array([[True, False], [False, True]])), ("1xi8", np.int8([-3]))],
)
def test_constants_are_taken_from_the_table_of_resources(type, values):
    table = f'{{-# dialect_resources: {{ builtin: {{ w.0: "0x04000000{values.tobytes().hex()}" }} }} #-}}'
    text = function(f"%y = stablehlo.constant dense_resource<w.0> : tensor<{type}>", type) + table
    np.testing.assert_array_equal(run(text, values)[0], values, strict=True)
    assert encoded(bytecode(parser.parse(text))) == encoded(text)


RESOURCE = function("%y = stablehlo.constant dense_resource<w> : tensor<2xf32>")
REVERSED = function("%y = stablehlo.reverse %x, dims = [3] : tensor<2xf32> loc(#loc1)") + '#loc1 = loc("f.py":30:4)'
REFUSED = [
    (function("%y = stablehlo.add %x %x : tensor<2xf32>"), MalformedModule, "line 2, column 24: expected ','"),
    (function("%y = stablehlo.plus %x, %x : tensor<2xf32>"), MalformedModule, "line 2, column 8: .*plus.*jaxlib"),
    (function("%y = torch.aten.relu %x : tensor<2xf32>"), MalformedModule, "line 2, .*torch.*not StableHLO"),
    (DOUBLE[:60], MalformedModule, "line 2, column "),
    (REVERSED, MalformedModule, "line 2, column 8: all dimensions should be between"),
    (function("%y = arith.addf %x, %x : tensor<2xf32>"), UnsupportedModule, "line 2, column 8: .*arith.addf"),
    (RESOURCE.replace("<w>", "<__elided__>"), MalformedModule, "line 2, column 8: the constant's values were left"),
    (RESOURCE, MalformedModule, "line 2, column 8: the constant's values were left"),
    (
        RESOURCE + '{-# dialect_resources: { builtin: { w: "0x040000000000803F" } } #-}',
        MalformedModule,
        "line 2, column 27: the tensor takes 8 bytes, but its resource has 4",
    ),
    (DOUBLE.replace("<2x", "<?x"), UnsupportedModule, r"line 1, column 1: dynamic shapes .* tensor<\?xf32>"),
    (f"module attributes {{mhlo.num_partitions = 2 : i32}} {{{DOUBLE}}}", UnsupportedModule, "for one device"),
    ("module {}", UnsupportedModule, "no function named main"),
    (b"ML\xefR\x0d", MalformedModule, "the MLIR bytecode is damaged"),
]


@pytest.mark.parametrize(("source", "kind", "message"), REFUSED, ids=range(len(REFUSED)))
def test_a_refusal_names_its_cause_and_its_place(source, kind, message):
    with pytest.raises(kind, match=message) as raised:
        verified(source)
    assert "\n" not in str(raised.value)


def test_bytecode_with_an_elided_constant_is_refused():
    with pytest.raises(MalformedModule, match="values were left out"):
        verified(bytecode(parser.parse(RESOURCE.replace("<w>", "<__elided__>"))))


def test_the_oldest_portable_artifact_is_read():
    portable = _jax.mlir.serialize_portable_artifact(DOUBLE, stablehlo.get_minimum_version())
    assert encoded(portable) == encoded(DOUBLE)


def test_an_export_takes_the_arguments_that_jax_dropped():
    def step(unused, x, key, also_unused, y):
        return x - y

    arguments = np.zeros(3, jnp.bfloat16), X, jax.random.key(0), True, X.T.copy()
    exported = export.export(jax.jit(step, donate_argnums=4))(*arguments)
    assert exported.module_kept_var_idx == (1, 4)
    kept = jax.jit(step, donate_argnums=4, keep_unused=True).lower(*arguments)
    assert encoded(exported.serialize()) == encoded(kept.as_text())
    assert encoded(exported.serialize(vjp_order=0)) == encoded(kept.as_text())


def test_a_dropped_argument_may_have_any_of_the_schemas_types():
    from jax._src.export.serialization import _dtype_to_dtype_kind

    arguments = [jax.ShapeDtypeStruct((2,), dtype) for dtype in _dtype_to_dtype_kind]
    with jax.enable_x64():
        exported = export.export(jax.jit(lambda x, *rest: x + 1))(X, *arguments)
        kept = jax.jit(lambda x, *rest: x + 1, keep_unused=True).lower(X, *arguments).compiler_ir("stablehlo")
    assert (
        list(parse_export(bytes(exported.serialize())).dropped.values())
        == [str(type) for type in ir.SymbolTable(kept.operation)["main"].type.inputs][1:]
    )


@pytest.mark.parametrize("platforms", [("tpu", "cuda", "cpu"), ("tpu", "cuda")])
def test_an_export_for_several_platforms_runs_the_cpus_branches_or_else_the_first_platforms(platforms):
    def only_on_cuda(x):
        return jax.ffi.ffi_call("cusolver_potrf_ffi", x)(x)

    @jax.jit
    def inner(x):
        return lax.platform_dependent(x, cpu=lambda x: x + 1, tpu=lambda x: x + 2, cuda=only_on_cuda)

    def outer(unused, x):
        return lax.fori_loop(0, 3, lambda _, x: lax.cond(x.sum() > 0, inner, jnp.negative, x), x)

    exported = export.export(jax.jit(outer), platforms=platforms)(X[0], X)
    np.testing.assert_array_equal(run(exported.serialize(), X[0], X)[0], X + (3 if "cpu" in platforms else 6))


def test_symbolic_shapes_are_refused_unless_a_caller_fixes_them():
    shape = jax.ShapeDtypeStruct(export.symbolic_shape("rows, 4"), np.float32)
    exported = export.export(jax.jit(lambda x: x / x.shape[0]))(shape)
    with pytest.raises(UnsupportedModule, match=r"argument 0 .* symbolic shape \(rows, 4\); export .* concrete shapes"):
        verified(exported.serialize())
    with pytest.raises(UnsupportedModule, match=r"parameter 0 is a tensor<\?x4xf32>"):
        verified(exported.mlir_module())
    np.testing.assert_array_equal(run(jax.jit(exported.call).lower(X).as_text(), X)[0], X / 4)


def test_a_cut_export_is_refused():
    data = bytes(export.export(PROGRAMS["alias"])(X).serialize())
    assert readers.is_binary(data)
    for length in range(1, data.index(b"ML\xefR") + 200, 23):
        with pytest.raises(ModuleError):
            verified(data[:length])


def test_jaxlib_is_imported_for_stablehlo_only_and_its_absence_is_explained():
    program = """
import sys
from emitters.hlo.readers import read
read("e { x = f32[] parameter(0) }")
assert "jaxlib" not in sys.modules
sys.modules["jaxlib"] = None
try:
    read(sys.argv[1])
except ValueError as error:
    print(error)
del sys.modules["jaxlib"]
read(sys.argv[1])
assert "jax" not in sys.modules
"""
    assert "pip install 'hlokiln[stablehlo]'" in subprocess.check_output(
        [sys.executable, "-c", program, DOUBLE], text=True
    )
