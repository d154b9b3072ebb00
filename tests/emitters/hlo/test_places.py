"""The part of a module's text that each refusal blames. In these tests it stands between « and »."""

import json
import re

import pytest

from emitters.hlo.readers import places, read
from emitters.hlo.verifier import verify
from hlokiln.errors import ModuleError
from tests.service.harness import ROOT

MODULE = """HloModule m, is_scheduled=true
sum {
  x = f32[] parameter(0)
  y = f32[] parameter(1)
  ROOT r = f32[] add(x, y)
}
ENTRY main {
  // r = f32[] add(x, y)
  x = f32[4] parameter(0)
  zero = f32[] constant(0)
  wide = f32[4] broadcast(zero), dimensions={}, metadata={op_name="a"}
  y = f32[4] add(x, wide)
  ROOT r = f32[] reduce(y, zero), dimensions={0}, to_apply=sum
}
"""


def marked(text):
    """Return the text with marks around what its refusal blames."""
    with pytest.raises(ModuleError) as refusal:
        verify(read(text))
    start, end = places.span_of(refusal.value, text)
    if stated := re.match(r"line (\d+), column (\d+)", str(refusal.value)):
        before = text[:start].split("\n")
        assert (len(before), len(before[-1]) + 1) == (int(stated[1]), int(stated[2]))
    return f"{text[:start]}«{text[start:end]}»{text[end:]}"


@pytest.mark.parametrize(
    ("right", "wrong"),
    [
        ("add(x, wide)", "add(x, wide«»"),
        ("add(x, wide)", "add(x,«»"),
        ("parameter(1)\n  ROOT r = f32[] add(x, y)", "parameter(1)\n  ROOT r = f32[] add(x, y«»"),
        ("f32[4] add(x, wide)", "f32[4]«»"),
        ("constant(0)", "constant(0«»"),
        ('{op_name="a"}', '{op_name="a"«»'),
        ('dimensions={}, metadata={op_name="a"}', "dimensions=«»"),
        ("to_apply=sum\n}\n", "to_apply=sum«»\n"),
        ("add(x, wide)", "add(x,\n    «7»)"),
        ("add(x, wide)", "add(x «wide»)"),
        ("y = f32[4] add", "«y» f32[4] add"),
        ("add(x, wide)", "«plus»(x, wide)"),
        ("y = f32[4]", "y = «f33[4]»"),
        ("constant(0)", "constant(«{1, 2}»)"),
        ("constant(0)", "constant(0), «colour=red»"),
        ("dimensions={0}", "«dimensions={zero}»"),
        ("dimensions={0}", "dimensions={0}, «colour=red»"),
        ("dimensions={0}", "dimensions={0}, «dimensions»={0}"),
        ("reduce(y, zero), dimensions={0}, to_apply=sum", "«reduce(y, zero), dimensions={0}»"),
        ("zero = f32[] constant", "«x» = f32[] constant"),
        ("to_apply=sum\n", "to_apply=sum\n  «ROOT» s = f32[] negate(r)\n"),
        ("to_apply=sum\n}\n", "to_apply=sum\n}\n«ENTRY» other {\n  x = f32[] parameter(0)\n}"),
        ("ENTRY main", "ENTRY «sum»"),
        ("is_scheduled=true", "«num_partitions=2»"),
        ("is_scheduled=true", "«mood»=good"),
        # The rest are found after parsing.
        ("add(x, wide)", "add(x, «%wider»)"),
        ("add(x, wide)", "add(x, «add»)"),
        ("to_apply=sum", "to_apply=«product»"),
        ("add(x, wide)", "«add(x, zero)»"),
        ("add(x, wide)", "add(x, f32[5] «wide»)"),
        ("y = f32[4] add", "y = «s32[4]» add"),
        ("ROOT r = f32[] reduce", "ROOT r = «(f32[], f32[])» reduce"),
        ("broadcast(zero), dimensions={}", "«broadcast(zero), dimensions={3}»"),
        ("f32[] parameter(1)", "f32[] «parameter(2)»"),
        ("sum {", "«sum (x: f32[]) -> f32[]» {"),
        ("is_scheduled=true", "«entry_computation_layout»={(f32[5])->f32[]}"),
    ],
)
def test_a_mistake_in_hlo_text(right, wrong):
    assert MODULE.count(right) == 1
    expected = MODULE.replace(right, wrong)
    assert marked(re.sub("[«»]", "", expected)) == expected


@pytest.mark.parametrize("change", [{"opcode": "plus"}, {"colour": "red"}, {"operandIds": []}])
def test_a_mistake_in_json(change):
    module = json.loads((ROOT / "examples" / "request.json").read_text())["module"]
    module["computations"][-1]["instructions"][-1] |= {"name": "slip", **change}
    text = json.dumps(module, indent=1)
    assert marked(text) == text.replace('"slip"', '«"slip"»')


def test_a_mistake_in_the_syntax_of_json_or_stablehlo():
    assert marked('{\n  "name": oops}') == '{\n  "name": «oops»}'
    text = "func.func @main(%x: tensor<f32>) -> tensor<f32> {\n  return %typo : tensor<f32>\n}"
    assert marked(text) == text.replace("%typo", "«%typo»")
