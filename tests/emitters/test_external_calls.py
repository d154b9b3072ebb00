"""Custom calls through the FFI: how they are read and keyed, and what the passes may do with them."""

import pytest

import emitters
from emitters.hlo.printer import print_module
from emitters.hlo.readers import read
from emitters.options import Options
from emitters.pipeline import identify
from hlokiln.errors import InvalidModule, UnsupportedModule
from tests.emitters.hlo.support import to_json, to_proto

FFI = "api_version=API_VERSION_TYPED_FFI"
EFFECT = f"{FFI}, custom_call_has_side_effect=true"
MODULE = f"""HloModule m
ENTRY e {{
  x = f32[2,3] parameter(0)
  n = s32[] parameter(1)
  first = () custom-call(x), custom_call_target="first", {EFFECT}
  second = () custom-call(n), custom_call_target="second", {EFFECT}
  c = (f32[2,3]{{0,1}}, s32[]) custom-call(x, n), custom_call_target="solve", {FFI},
    operand_layout_constraints={{f32[2,3]{{0,1}}, s32[]}}, output_to_operand_aliasing={{{{0}}: (0, {{}})}},
    backend_config={{side = 76 : ui8}}
  ROOT r = f32[2,3] get-tuple-element(c), index=0
}}"""


def key(module):
    return identify(module, "x86-64-v3", Options()).key


def calls_in(module):
    return [
        line.split('"')[1] for line in emitters.compile(module).text("optimized-hlo").splitlines() if "call " in line
    ]


def test_every_form_has_one_key():
    printed = print_module(read(MODULE))
    assert {key(form) for form in (printed, print_module(read(printed)), to_proto(MODULE), to_json(MODULE))} == {
        key(MODULE)
    }


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ('"solve"', '"other"'),
        ("76", "82"),
        ("(f32[2,3]{0,1}, s32[]) custom", "(f32[2,3], s32[]) custom"),
        ("constraints={f32[2,3]{0,1}", "constraints={f32[2,3]{1,0}"),
        (" output_to_operand_aliasing={{0}: (0, {})},", ""),
        (f'"second", {EFFECT}', f'"second", {FFI}'),
    ],
)
def test_all_that_the_callee_can_see_is_in_the_key(old, new):
    assert old in MODULE and key(MODULE.replace(old, new)) != key(MODULE)


def test_effects_stay_in_the_order_of_the_source():
    lines = MODULE.splitlines()
    lines[4:6] = lines[5], lines[4]
    assert [name for name in calls_in(MODULE) if name != "solve"] == ["first", "second"]
    assert [name for name in calls_in("\n".join(lines)) if name != "solve"] == ["second", "first"]


def test_pure_calls_are_merged_or_dropped_and_effects_are_not():
    def module(attributes):
        call = f'f32[] custom-call(x), custom_call_target="f", {attributes}'
        return f"ENTRY e {{ x = f32[] parameter(0)  a = {call}  b = {call}  unused = {call}  ROOT r = add(a, b) }}"

    assert (calls_in(module(FFI)), calls_in(module(EFFECT))) == (["f"], ["f"] * 3)


def test_a_targets_name_stays_text():
    artifact = emitters.compile(MODULE.replace('"solve"', r'"@x\"\n}"'))
    assert '@x"\n}' in [each["target"] for each in artifact.manifest["imports"]]
    assert "@x" not in artifact.text("llvm")


@pytest.mark.parametrize(
    ("old", "new", "complaint"),
    [
        ("{0}: (0,", "{0}: (2,", "does not exist"),
        ("{0}: (0,", "{1}: (0,", "a result that aliases an operand"),
        ("{0}: (0, {})", "{0}: (0, {}), {0}: (0, {})", "twice"),
        ("{f32[2,3]{0,1}, s32[]}", "{f32[2,3]{0,1}}", "a shape for each operand"),
        ("{f32[2,3]{0,1}, s32[]}", "{f32[2,3]{0,2}, s32[]}", "does not fit"),
    ],
)
def test_a_call_that_contradicts_itself_is_refused(old, new, complaint):
    with pytest.raises(InvalidModule, match=complaint):
        emitters.compile(MODULE.replace(old, new))


def test_a_reducer_cannot_call_out():
    module = f"""
    f {{ a = f32[] parameter(0)  b = f32[] parameter(1)
      ROOT c = f32[] custom-call(a, b), custom_call_target="f", {FFI} }}
    ENTRY e {{ x = f32[9] parameter(0)  z = f32[] constant(0)  ROOT r = reduce(x, z), dimensions={{0}}, to_apply=f }}"""
    with pytest.raises(UnsupportedModule, match="cannot make a call through the FFI"):
        emitters.compile(module)
