"""Which changes to a module make a hit and which a miss, and that a real model compiles correctly, on both stores."""

import json
import random
from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import emitters
from tests.reference.xla import hlo_module_from_text
from tests.service.harness import BINARY
from tests.service.xla_json import as_json


def as_proto(text):
    return hlo_module_from_text(text).as_serialized_hlo_module_proto()


FORMS = {
    "text": lambda text: text,
    "text as XLA prints it": lambda text: hlo_module_from_text(text).to_string(),
    "proto": as_proto,
    "json": lambda text: as_json(as_proto(text)),
    "plainer json": lambda text: as_json(as_proto(text), preserving_proto_field_name=True, use_integers_for_enums=True),
}


@dataclass(frozen=True)
class Program:
    """The meaning of a request. Every field affects the result, so changing any field must change the key."""

    steps: tuple[tuple[str, int, int], ...]
    constant: float
    reducer: str
    layout: str = "{1,0}"
    target: str = "x86-64-v3"
    excess_precision: bool = False

    def text(self, seed):
        """Return the module's text, with names, order, metadata and dead code drawn from `seed`."""
        chance = random.Random(seed)
        names = [f"v{number}" for number in chance.sample(range(1000), 40)]
        matrix, row, lines = "f32[3,5]{1,0}", "f32[3]{0}", []

        def add(shape, opcode, operands=(), literal="", attributes=""):
            name = names.pop()
            metadata = f', metadata={{op_name="{name}" source_line={seed % 99}}}' if chance.random() < 0.5 else ""
            lines.append(
                (name, operands, f"{name} = {shape} {opcode}({', '.join(operands)}{literal}){attributes}{metadata}")
            )
            return name

        x, y = add(f"f32[3,5]{self.layout}", "parameter", literal="0"), add(matrix, "parameter", literal="1")
        constant = add("f32[]", "constant", literal=repr(self.constant))
        values = [x, y, add(matrix, "broadcast", [constant], attributes=", dimensions={}")]
        for opcode, left, right in self.steps:
            values.append(add(matrix, opcode, [values[left % len(values)], values[right % len(values)]]))
        reducer, a, b, c = (names.pop() for _ in range(4))
        start = add("f32[]", "constant", literal="1")
        reduced = add(row, "reduce", [values[-1], start], attributes=f", dimensions={{1}}, to_apply={reducer}")
        root = add(f"({', '.join([row] + [matrix] * len(values[2:]))})", "tuple", [reduced, *values[2:]])
        for _ in range(chance.randrange(3)):
            add(matrix, "negate", [chance.choice(values)])

        body, defined = [], set()
        while lines:
            line = chance.choice([line for line in lines if defined.issuperset(line[1])])
            lines.remove(line)
            defined.add(line[0])
            body.append(("ROOT " if line[0] == root else "") + line[2])
        nested = [f"{a} = f32[] parameter(0)", f"{b} = f32[] parameter(1)"]
        chance.shuffle(nested)
        nested.append(f"ROOT {c} = f32[] {self.reducer}({a}, {b})")
        return "\n".join(
            [f"HloModule {names.pop()}", f"{reducer} {{", *nested, "}", f"ENTRY {names.pop()} {{", *body, "}"]
        )

    def compile(self, server, seed, form):
        options = {"allow_excess_precision": self.excess_precision}
        return server.client.compile(FORMS[form](self.text(seed)), self.target, options)


steps = st.tuples(st.sampled_from(["add", "subtract", "multiply", "maximum"]), st.integers(0, 9), st.integers(0, 9))
programs = st.builds(
    Program,
    steps=st.lists(steps, min_size=1, max_size=6).map(tuple),
    constant=st.sampled_from([0.0, 0.5, 3.0, float("inf")]),
    reducer=st.sampled_from(["add", "maximum"]),
)
spellings = st.tuples(st.integers(0, 1 << 30), st.sampled_from(list(FORMS)))

CHANGES = {
    "a constant's sign": lambda p: replace(p, constant=-p.constant),
    "a constant's last bit": lambda p: replace(p, constant=float(np.nextafter(np.float32(p.constant), np.float32(1)))),
    "a layout": lambda p: replace(p, layout="{0,1}"),
    "a nested computation": lambda p: replace(p, reducer="minimum"),
    "an opcode": lambda p: replace(p, steps=(("divide", *p.steps[0][1:]), *p.steps[1:])),
    "the target": lambda p: replace(p, target="x86-64-v4"),
    "an option": lambda p: replace(p, excess_precision=True),
}


@settings(max_examples=20)
@given(programs, spellings, spellings)
def test_another_spelling_is_a_hit_on_the_same_bytes(server, server_on_redis, program, one, another):
    first = program.compile(server, *one)
    again = program.compile(server, *another)
    assert (again.key, again.cache) == (first.key, "hit")
    # This server has its own cache and workers, and meets the other spelling first.
    assert bytes(program.compile(server_on_redis, *another)) == bytes(first)
    assert program.compile(server_on_redis, *one).cache == "hit"


@pytest.mark.parametrize("change", CHANGES)
def test_another_meaning_is_a_miss(server, change):
    seen = set()

    @settings(max_examples=5)
    @given(programs, spellings)
    def check(program, spelling):
        changed = CHANGES[change](program)
        original, artifact = program.compile(server, *spelling), changed.compile(server, *spelling)
        assert artifact.key != original.key
        assert artifact.cache == ("hit" if artifact.key in seen else "miss")
        seen.add(artifact.key)

    check()


def test_minus_zero_keeps_its_sign_however_json_spells_it(server):
    text = "HloModule m\nENTRY e {\n ROOT c = f32[3] constant({-0.0, 0, 1})\n}"
    printed = json.dumps({"module": as_json(as_proto(text)) | {"name": 'a"-0,'}})
    assert "[-0.0, 0.0, 1.0]" in printed
    assert server.compile(printed.replace("[-0.0, 0.0, 1.0]", "[-0, 0, 1e-0]"))["key"] == server.compile(text)["key"]


def test_a_dict_may_hold_floats_that_json_cannot(server):
    text = "HloModule m\nENTRY e {\n ROOT c = f32[3] constant({-inf, inf, nan})\n}"
    module = as_json(as_proto(text))
    module["computations"][0]["instructions"][0]["literal"]["f32s"] = [-np.inf, np.inf, np.nan]
    assert server.client.compile(module).key == server.compile(text)["key"]


def test_a_proto_that_begins_like_json(server):
    text = "HloModule m\nENTRY e {\n ROOT c = f32[] constant(7)\n}"
    for length in map(ord, '{"'):
        proto = as_proto(text.replace("HloModule m", "HloModule " + "m" * length))
        assert proto.startswith(bytes([10, length]))
        assert server.compile(proto, {"Content-Type": "application/x-protobuf"})["key"] == server.compile(text)["key"]


def layer_norm(x, gain, bias):
    centred = x - x.mean(-1, keepdims=True)
    return centred * jax.lax.rsqrt((centred**2).mean(-1, keepdims=True) + 1e-5) * gain + bias


def transformer(blocks, x, heads=6):
    length, width = x.shape
    for p in blocks:
        qkv = layer_norm(x, p["g1"], p["b1"]) @ p["qkv"]
        q, k, v = (t.reshape(length, heads, -1) for t in jnp.split(qkv, 3, -1))
        scores = jnp.einsum("qhd,khd->hqk", q, k) * (width // heads) ** -0.5
        scores = jnp.where(jnp.tri(length, dtype=bool), scores, -1e9)
        x = x + jnp.einsum("hqk,khd->qhd", jax.nn.softmax(scores), v).reshape(x.shape) @ p["out"]
        x = x + jax.nn.gelu(layer_norm(x, p["g2"], p["b2"]) @ p["up"]) @ p["down"]
    return x


@pytest.fixture(scope="module")
def model():
    """A 12-layer transformer: its lowering, its flat arguments, and XLA's result."""
    generator, width = np.random.default_rng(0), 384

    def normal(scale, *shape):
        return scale * generator.standard_normal(shape, np.float32)

    matrices = {"qkv": (1, 3), "out": (1, 1), "up": (1, 4), "down": (4, 1)}
    blocks = [
        {name: normal(0.03, rows * width, columns * width) for name, (rows, columns) in matrices.items()}
        | {name: mean + normal(0.1, width) for name, mean in {"g1": 1, "g2": 1, "b1": 0, "b2": 0}.items()}
        for _ in range(12)
    ]
    arguments = (blocks, normal(1, 128, width))
    lowered = jax.jit(transformer).lower(*arguments)
    return lowered.compiler_ir("hlo"), jax.tree.leaves(arguments), np.asarray(lowered.compile()(*arguments))


@pytest.mark.parametrize("which", ["server", "server_on_redis"])
def test_a_transformer_matches_xla_and_is_then_a_hit(request, model, which):
    server, (hlo, arguments, expected) = request.getfixturevalue(which), model
    proto = hlo.as_serialized_hlo_module_proto()
    reply = server.compile({"module": as_json(proto)})
    assert reply["cache"] == "miss"

    artifact = server.client.fetch(reply["key"])
    (result,) = artifact.load()(*arguments)
    np.testing.assert_allclose(result, expected, rtol=5e-4, atol=5e-4 * np.abs(expected).max(), strict=True)

    reordered = as_json(proto) | {"name": "renamed"}
    for computation in reordered["computations"]:
        random.Random(0).shuffle(computation["instructions"])
    for body in (proto, hlo.as_hlo_text(), reordered):
        again = server.post(body, BINARY)
        assert (again.headers["Hlokiln-Cache"], again.data) == ("hit", bytes(artifact))


def test_the_service_and_this_process_build_the_same_bytes(server, model):
    """Unlike two workers of one server, the two processes have different hash seeds and different histories."""
    proto = model[0].as_serialized_hlo_module_proto()
    assert bytes(server.client.compile(proto, "aarch64")) == bytes(emitters.compile(proto, "aarch64"))
