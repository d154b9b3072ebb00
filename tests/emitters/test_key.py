"""What changes the key, and what does not."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from emitters import fingerprint
from emitters.hlo import canonical
from emitters.options import Options
from tests.emitters.hlo.samples import SAMPLES
from tests.emitters.hlo.support import encoded, entry, to_json, to_proto

OPERATIONS = {
    "add": "add({}, {})",
    "subtract": "subtract({}, {})",
    "call": "call({}, {}), to_apply=add",
    "map": "map({}, {}), to_apply=add",
    "rng": "rng({}, {}), distribution=rng_uniform",
}


@st.composite
def graphs(draw):
    """Steps of (operation, operand, constant). Each also takes the step before it, so none is dead."""
    finite = st.floats(width=32, allow_nan=False)
    return [
        (draw(st.sampled_from(list(OPERATIONS))), draw(st.integers(0, n)), draw(finite))
        for n in range(draw(st.integers(1, 6)))
    ]


def instructions(graph):
    lines = ["v0 = f32[] parameter(0)"]
    for n, (operation, operand, value) in enumerate(graph):
        lines += [
            f"c{n} = f32[] constant({value!r})",
            f"m{n} = f32[] multiply(v{n}, c{n})",
            f"{'ROOT ' * (n + 1 == len(graph))}v{n + 1} = f32[] {OPERATIONS[operation].format(f'm{n}', f'v{operand}')}",
        ]
    return lines


def module(lines):
    return entry("; ".join(lines))


@given(graphs(), st.randoms(use_true_random=False))
def test_names_order_metadata_and_dead_code_leave_no_trace(graph, random):
    lines = [*instructions(graph), "dead = f32[] call(v0), to_apply=negate"]
    lines = [line + random.choice(["", ', metadata={op_name="x"}', ", sharding={replicated}"]) for line in lines]
    random.shuffle(lines)
    renamed = module(lines).replace("v0", "input.7").replace("main", "other").replace("=add", "=%add")
    assert encoded(renamed) == encoded(module(instructions(graph)))


@given(graphs(), st.randoms(use_true_random=False))
def test_ids_and_the_wire_form_leave_no_trace(graph, random):
    text = module(instructions(graph))
    document = to_json(text)
    random.shuffle(document["computations"])
    for computation in document["computations"]:
        listed = computation["instructions"]
        random.shuffle(listed)
        ids = {instruction.get("id", "0"): n << 40 for n, instruction in enumerate(listed)}
        computation["rootId"] = ids[computation.get("rootId", "0")]
        for instruction in listed:
            instruction["id"] = ids[instruction.get("id", "0")]
            instruction["operandIds"] = [ids[operand] for operand in instruction.get("operandIds", [])]
    assert encoded(document) == encoded(text)


@given(graphs(), st.data())
def test_any_change_to_the_graph_shows(graph, data):
    n = data.draw(st.integers(0, len(graph) - 1))
    operation, operand, value = graph[n]
    changes = [(other, operand, value) for other in OPERATIONS if other != operation]
    changes += [(operation, other, value) for other in range(n + 1) if other != operand]
    changes += [(operation, operand, -value), (operation, operand, float(np.nextafter(np.float32(value), 0) or 1))]
    changed = [*graph[:n], data.draw(st.sampled_from(changes)), *graph[n + 1 :]]
    assert encoded(module(instructions(changed))) != encoded(module(instructions(graph)))


@pytest.mark.parametrize(
    ("sample", "old", "new"),
    [
        ("constant", "-0.0", "0.0"),
        ("constant", "nan", "-nan"),
        ("constant", "nan", "nan(0x1)"),
        ("constant", "{0,1}", "{1,0}"),
        ("parameter", "{0,1}", "{1,0}"),
        ("reduce", "ROOT c = f32[] add", "ROOT c = f32[] maximum"),
        ("sort", "compare(a, b)", "compare(b, a)"),
        ("dot", "dot_bf16_bf16_f32", "unset"),
        ("convolution", "0x1}", "0x0}"),
        ("topk", "false", "true"),
        ("batch-norm-training", "0.001", "0.0010001"),
        ("collective-permute", "{{0,0}}", "{}"),
        ("custom-call Eigh", '"1,1', '"0,1'),
        ("add", "HloModule m", "HloModule m, input_output_alias={ {}: (0, {}) }"),
        ("add", "HloModule m", "HloModule m, buffer_donor={ (0, {}) }"),
        ("add", "  y =", "  unused = f32[] parameter(1)  y ="),
    ],
)
def test_what_can_change_a_result_or_a_call_shows(sample, old, new):
    text = entry(SAMPLES[sample])
    changed = text.replace(old, new)
    assert encoded(text) != encoded(changed) == encoded(to_proto(changed))


@pytest.mark.parametrize(
    ("sample", "old", "new"),
    [
        ("sort", "to_apply", "is_stable=true, to_apply"),
        ("scatter", "to_apply", "unique_indices=true, indices_are_sorted=true, to_apply"),
        ("convolution batch groups", "highest", "default"),
        ("tanh", "tanh(x)", "tanh(x), result_accuracy={tolerance={atol=0,rtol=1e-3,ulps=2}}"),
        ("compare integers", "GE", "GE, type=UNSIGNED, order=TOTAL"),
        ("compare integers", "GE", "GE, type=TOTALORDER"),
        ("custom-call Sharding", '"Sharding"', '"Sharding", backend_config="unspecified_dims=[0]"'),
    ],
)
def test_hints_leave_no_trace(sample, old, new):
    assert old in SAMPLES[sample]
    assert encoded(entry(SAMPLES[sample].replace(old, new))) == encoded(entry(SAMPLES[sample]))


def test_an_instructions_layout_counts_only_at_a_bitcast():
    def chain(opcode, first, second):
        body = f"x:f32[2,3]; a = f32[2,3]{first} negate(x); b = f32[3,2]{second} {opcode}(a); y = f32[3,2] copy(b)"
        return encoded(entry(body))

    layouts = [("{1,0}", "{1,0}"), ("{0,1}", "{1,0}"), ("{1,0}", "{0,1}")]
    assert len({chain("reshape", *pair) for pair in layouts}) == 1
    assert len({chain("bitcast", *pair) for pair in layouts}) == 3


def test_two_draws_stay_two():
    draws = "x:f32[]; a = f32[] rng(x, x), distribution=rng_normal; b = f32[] rng(x, x), distribution=rng_normal"
    first, second = canonical.decode(encoded(entry(f"{draws}; y = f32[] add(a, b)"))).entry.root.operands
    assert first is not second


def test_equal_computations_count_once():
    twice = "x:f32[]; a = f32[] call(x), to_apply=negate; y = f32[] call(a), to_apply="
    twin = "twin { p = f32[] parameter(0)  q = f32[] negate(p) }"
    assert encoded(entry(twice + "twin") + twin) == encoded(entry(twice + "negate"))


def test_the_key_covers_the_module_the_target_the_options_and_the_compiler(monkeypatch):
    keys = [
        fingerprint.key(b"a", "x86-64-v3", Options()),
        fingerprint.key(b"b", "x86-64-v3", Options()),
        fingerprint.key(b"a", "x86-64-v4", Options()),
        fingerprint.key(b"a", "x86-64-v3", Options(allow_excess_precision=True)),
        fingerprint.key(b"a", "x86-64-v3", Options(allow_contraction=False)),
    ]
    assert keys[0] == fingerprint.key(b"a", "x86-64-v3", Options())
    monkeypatch.setattr(fingerprint, "compiler_fingerprint", lambda: "another")
    assert len({*keys, fingerprint.key(b"a", "x86-64-v3", Options())}) == 6
