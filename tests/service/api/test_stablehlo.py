"""StableHLO through the routes, the client and the commands. The reader's own tests cover what it reads."""

import hashlib
import io

import jax
import numpy as np
from jax import export

from tests.service.harness import new_module, problem

X = np.ones(3, np.float32)


def test_every_form_reaches_the_same_entry(server, command, tmp_path):
    function = jax.jit(lambda x: x * 41.5)
    lowered, exported, bytecode = function.lower(X), export.export(function)(X).serialize(), io.BytesIO()
    lowered.compiler_ir("stablehlo").operation.write_bytecode(bytecode)
    key = server.compile(lowered.compiler_ir("hlo").as_serialized_hlo_module_proto())["key"]
    for body in (lowered.as_text(), {"module": lowered.as_text(debug_info=True)}, bytecode.getvalue()):
        assert server.compile(body)["key"] == key

    asked = {"digests": [hashlib.sha256(exported).hexdigest()]}
    assert server.request("POST", "/missing", json=asked).json()["missing"] == asked["digests"]
    (tmp_path / "f.export").write_bytes(exported)
    assert command("warm", "f.export").endswith("1 cached\n")
    assert server.request("POST", "/missing", json=asked).json()["missing"] == []
    assert f"cache hit, key {key}" in command("compile", "f.export")
    np.testing.assert_array_equal(server.client.compile(exported).load()(X)[0], X * 41.5)


def test_malformed_text_gets_its_line_and_a_crash_of_the_parser_fails_only_its_request(server):
    assert problem(server.post("module @m {\n  func.func @main(\n}"), 400).startswith("line 2, column 19: ")
    # MLIR's parser recurses, and has no limit on depth.
    assert "workers died" in problem(server.post("#deep = " + "[" * 1_000_000), 422)
    assert server.compile(new_module())["cache"] == "miss"
