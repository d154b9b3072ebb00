"""The reasons that the service gives for a cache miss."""

import logging
from types import SimpleNamespace

import pytest

import emitters
from service.observe.misses import explain

MODULE = """HloModule {name}{header}
ENTRY main {{
  x = f32[{rows},2]{layout} parameter(0)
  c = f32[] constant({constant})
  wide = f32[{rows},2] broadcast(c), dimensions={{}}
  ROOT y = f32[{rows},2] {opcode}(x, wide)
}}
"""


def module(name="m", header="", rows=3, layout="", constant=1.5, opcode="add"):
    return MODULE.format(**locals())


def table(size, last):
    return f"HloModule m\nENTRY e {{\n ROOT c = s32[{size}] constant({{{'7, ' * (size - 1)}{last}}})\n}}"


@pytest.mark.parametrize(
    ("before", "now", "words"),
    [
        (module(), [module(constant=2.5)], "a constant was f32[] constant(1.5), is f32[] constant(2.5)"),
        (module(), [module(opcode="multiply")], "an instruction was f32[3,2] add("),
        (module(), [module(layout="{0,1}")], "the layout or donation was"),
        (module(), [module(header=", input_output_alias={ {}: (0, {}) }")], "the layout or donation was"),
        (module(), [module(), "aarch64"], "the target was x86-64-v3, is aarch64"),
        (module(), [module(), "x86-64-v3", {"allow_excess_precision": True}], "precision was false, is true"),
        (module(), [module(), "x86-64-v3", {"allow_contraction": False}], "contraction was true, is false"),
        (table(1000, 8), [table(1000, 9)], "7, 9})"),
        (table(20_000, 8), [table(20_000, 9)], "large constant"),
    ],
    ids=range(9),
)
def test_each_change_is_named(before, now, words):
    (reason,) = explain(emitters.compile(before, "x86-64-v3"), emitters.compile(*now, *["x86-64-v3"][len(now) - 1 :]))
    assert (words in reason, len(reason) < 400) == (True, True), reason


def test_a_manifest_from_before_an_option_has_its_default():
    before, same, strict = (emitters.compile(module(), options={"allow_contraction": on}) for on in (True, True, False))
    older = SimpleNamespace(
        manifest={**before.manifest, "options": {"allow_excess_precision": False}}, text=before.text
    )
    assert explain(older, strict) == ["the option allow_contraction was true, is false"]
    assert "option" not in explain(older, same)[0]


@pytest.mark.parametrize("fixture", ["server", "server_on_redis"])
def test_the_reason_reaches_the_reply_the_log_and_inspect(request, fixture, command, caplog):
    server = request.getfixturevalue(fixture)
    assert "why" not in server.compile(module("growing", rows=32))
    reply = server.compile(module("growing", rows=33))
    assert reply["why"] == ["parameter 0 was f32[32,2], is f32[33,2]", "result 0 was f32[32,2], is f32[33,2]"]
    assert reply["why"][0] in command("inspect", reply["key"], "--url", server.url)
    with caplog.at_level(logging.INFO, "hlokiln"):
        artifact = server.client.compile(module("growing", rows=34))
    assert artifact.why[0] == "parameter 0 was f32[33,2], is f32[34,2]"
    assert artifact.why[0] in caplog.text
    assert server.client.compile(module("growing", rows=34)).why == []
