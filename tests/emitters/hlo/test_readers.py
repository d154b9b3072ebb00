"""The readers accept modules as people write and save them, and refuse the rest with a message that says where."""

import json
import re

import numpy as np
import pytest

from emitters import limits
from emitters.hlo.readers import read
from hlokiln.errors import InvalidModule, MalformedModule, ModuleError, ModuleTooLarge, UnsupportedModule
from tests.emitters.hlo.samples import SAMPLES
from tests.emitters.hlo.support import encoded, entry, to_json, to_message, to_proto, verified

PLAIN = """HloModule m

ENTRY main {
  p = (f32[2], s32[]) parameter(0)
  x = f32[2] get-tuple-element(p), index=0
  c = f32[2] constant({1, -0.0})
  n = f32[2] negate(x)
  ROOT y = f32[2] add(n, c)
}
"""

SPELLINGS = {
    "long form": """HloModule m, is_scheduled=true, entry_computation_layout={((f32[2]{0}, s32[]))->f32[2]{0}}
        ENTRY %main (p: (f32[2], s32[])) -> f32[2] {
          %p = (f32[2]{0}, /*index=1*/s32[]) parameter(0), sharding={{replicated}, {maximal device=0}}
          %x = f32[2]{0} get-tuple-element((f32[2]{0}, s32[]) %p), index=0
          %c = f32[2]{0} constant({1, -0}), metadata={op_name="a}//b/*\\"" source_line=3}
          %n = f32[2]{0} negate(f32[2]{0} %x), backend_config={"a":[{"b":"}"}]}, control-predecessors={%c}
          ROOT %y = f32[2]{0} add(f32[2]{0} %n, f32[2]{0} %c), frontend_attributes={a="b"}
        }, execution_thread="main" """,
    "no header, ENTRY or ROOT": PLAIN.replace("HloModule m", "").replace("ENTRY", "").replace("ROOT", ""),
    "comments": "// it's first\n" + PLAIN.replace("\n", ' // a "quote\n').replace("(n,", "(n /* one\ntwo */,"),
    "one line": " ".join(PLAIN.split()).replace(" = ", "=").replace(", ", ","),
    "spaces": PLAIN.replace("[2]", "[ 2 ] { 0 }").replace("(x)", " ( x ) ").replace("index=", "\n\tindex = "),
    "shapes left out": re.sub(r"f32\[2\] (?=get|neg|add)", "", PLAIN),
    "nested": PLAIN.replace("add(n, c)", "add(negate(f32[2] p#0), f32[2] constant({1.0 -0.0}))"),
    "users first": "e { ROOT y = add(n, c) n = negate(p#0) c = f32[2] constant({1e0, -0,}) "
    "p = (f32[2], s32[]) parameter(0) }",
    "stack frames": PLAIN.replace(
        "\n\n",
        '\n\nFileNames\n1 "a.py"\n\nFunctionNames\n1 "<module>"\n\nFileLocations\n1 {file_name_id=1 line=2}\n\n'
        "StackFrames\n1 {file_location_id=1 parent_frame_id=1}\n\n",
    ),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_every_spelling_of_a_module_has_the_same_canonical_form(name):
    assert encoded(SPELLINGS[name]) == encoded(PLAIN)


def test_a_computation_written_in_place():
    inline = "x:f32[]; y = f32[] call(x), to_apply={ a = f32[] parameter(0)  ROOT b = f32[] negate(a) }"
    assert encoded(entry(inline)) == encoded(entry("x:f32[]; y = f32[] call(x), to_apply=negate"))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252"])
@pytest.mark.parametrize("form", ["text", "json"])
def test_files_as_users_save_them(tmp_path, form, encoding):
    text = f"\n// café\n{PLAIN}" if form == "text" else json.dumps(to_json(PLAIN), indent=2)
    path = tmp_path / "module"
    path.write_text(text, encoding=encoding, newline="\r\n")
    assert encoded(path) == encoded(PLAIN)


@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
def test_an_error_has_its_line_however_lines_end(ending):
    text = f"// One\n/* Two\nThree */\n{PLAIN}".replace("negate", "?negate").replace("\n", ending)
    for source in (text, text.encode("utf-16")):
        with pytest.raises(MalformedModule, match="line 10, column 14"):
            read(source)


@pytest.mark.parametrize("stray", ["\x1b[31m", "\0"])
def test_text_with_a_stray_control_character_is_still_text(stray):
    assert encoded(f"// A comment{stray}\n{PLAIN}".encode()) == encoded(PLAIN)
    with pytest.raises(MalformedModule, match="line 7, column 14"):
        read(PLAIN.replace("negate", f"{stray}negate").encode())


@pytest.mark.parametrize("name_length", [1, ord("{"), ord("\t"), 0x1A, 300])
def test_a_proto_whose_first_bytes_look_like_text_is_read_as_a_proto(name_length):
    assert encoded(to_proto(PLAIN.replace("HloModule m", "HloModule " + "m" * name_length))) == encoded(PLAIN)


def test_json_as_other_printers_write_it():
    document = to_json(PLAIN)
    assert encoded({"hloModule": document}) == encoded(PLAIN)
    assert encoded(json.dumps(document).replace("-0.0", "-0")) == encoded(PLAIN)
    instructions = document["computations"][0]["instructions"]
    instructions[0] |= {"isHostTransfer": False, "window": None, "shuffleMode": None, "sparsityConfig": {}}
    instructions.reverse()
    assert encoded(document) == encoded(PLAIN)


def test_a_total_order_is_read_from_either_attribute():
    body = "x:f32[3]; y = pred[3] compare(x, x), direction=LT"
    assert encoded(entry(f"{body}, order=TOTAL")) == encoded(entry(f"{body}, type=TOTALORDER")) != encoded(entry(body))
    document = to_json(entry(body))
    document["computations"][-1]["instructions"][-1] |= {"comparisonType": "", "comparisonOrder": "TOTAL"}
    assert read(document).entry.root.attributes["total_order"] is True


def test_a_constant_that_is_parsed_in_several_chunks_keeps_every_value():
    values = np.arange(400_000, dtype=np.float32)
    text = entry(f"y = f32[400000] constant({{{','.join(map(str, range(400_000)))}}})")
    assert np.array_equal(read(text).entry.root.attributes["literal"], values)


@pytest.mark.parametrize(
    ("body", "error", "message"),
    [
        ("y = f32[99] constant({...})", MalformedModule, "as_serialized_hlo_module_proto"),
        ("y = (f32[], f32[]) constant({...})", MalformedModule, "xla_dump_large_constants"),
        ("y = f32[2,2] constant({{1,2,3},{4}})", MalformedModule, "does not match f32"),
        ("y = f32[1000000000] constant({1})", MalformedModule, "does not match f32"),
        ("y = s8[] constant(128)", MalformedModule, "'128' is not a value of s8"),
        ("y = s32[] constant(1.5)", MalformedModule, "'1.5' is not a value of s32"),
        ("y = f16[] constant(1e9)", MalformedModule, "'1e9' is not a value of f16"),
        ("y = f64[] constant(1e999)", MalformedModule, "'1e999' is not a value of f64"),
        ("y = f4e2m1fn[] constant(nan)", MalformedModule, "'nan' is not a value of f4e2m1fn"),
        ("y = f16[] constant(nan(0x400))", MalformedModule, r"'nan\(0x400\)' is not a value of f16"),
        ("y = token[] constant(0)", InvalidModule, "must be an array"),
        ("x:f32[]; y = f32[] frobnicate(x)", UnsupportedModule, "unknown opcode 'frobnicate'"),
        ("x:f32[]; y = f32[] negate(x), speed=9", UnsupportedModule, "attribute 'speed' is unknown"),
        ("x:f32[]; y = f32[] negate(x), dimensions={}", UnsupportedModule, "attribute 'dimensions' is unknown"),
        ("x:f32[]; y = f32[] negate(z)", InvalidModule, "operand 'z' does not exist"),
        ("x:f32[]; y = f32[] negate(s32[] x)", InvalidModule, "shape written before 'x'"),
        ("x:f32[]; y = f32[] negate(x#0)", InvalidModule, "must be a tuple"),
        ("x:f32[]; y = f32[] negate(x); y = f32[] negate(x)", InvalidModule, "the same name or id, 'y'"),
        ("y = f32[] negate(z); z = f32[] negate(y)", InvalidModule, "cycle"),
        ("x:f32[]; y = f32[] call(x), to_apply=main", InvalidModule, "recursive"),
        ("x:f32[]; y = f32[] call(x), to_apply=nothing", InvalidModule, "no computation 'nothing'"),
        ("x:f32[]; y = f32[] call(x)", InvalidModule, "to_apply is missing"),
        ("x:f32[]; y = f32[] call(x), to_apply={negate, add}", InvalidModule, "must name one computation, not 2"),
        (
            "p:pred[]; y = pred[] conditional(p, p, p), true_computation=a, false_computation=b, branch_computations=c",
            InvalidModule,
            "branch_computations cannot be combined",
        ),
        ("x:f32[]; y = f32[] parameter(2)", InvalidModule, "2 should be 1"),
        ("x:f32[]; y = reshape(x)", MalformedModule, "cannot be inferred"),
        ("x:f32[]; y = pred[] compare(x, x)", InvalidModule, "direction is missing"),
        ("x:f32[]; y = pred[] compare(x, x), direction=UP", InvalidModule, "one of EQ"),
        ("x:f32[]; y = pred[] compare(x, x), direction=LT, direction=GT", MalformedModule, "twice"),
        ("x:f32[]; y = pred[] compare(x, x), direction=LT, order=WEAK", UnsupportedModule, "WEAK"),
        ("x:s32[]; y = pred[] compare(x, x), direction=LT, type=UNSIGNED", InvalidModule, "not defined on s32"),
        ("x:f32[]; y = f32[] tanh(x), result_accuracy={mode=sloppy}", MalformedModule, "result_accuracy"),
        ("x:f32[]; y = f32[] dot(x, x), operand_precision={low,low}", InvalidModule, "operand_precision"),
        ("x:f32[2]; y = f32[2] reverse(x), dimensions={a}", MalformedModule, "dimensions: expected"),
        ("x:f32[2]; y = f32[2] map(x), dimensions={7}, to_apply=negate", InvalidModule, "in order"),
        ("y:f32[<=4]", UnsupportedModule, "dynamic shapes"),
        ("y:u1[4]", UnsupportedModule, "type 'u1'"),
        ("y:f32[8,8]{1,0:T(2,2)}", UnsupportedModule, "untiled"),
        ("y:f32[2,3]{0,0}", InvalidModule, "layout"),
        ("y:f32[4294967296,4294967296,0]", ModuleTooLarge, "one array"),
        (f"y:f32[{','.join('1' * 33)}]", ModuleTooLarge, "rank of 33"),
        (f"y:{'(' * 5000}{')' * 5000}", ModuleTooLarge, "tuples nest"),
        ("x:f32[]; t:token[]; y = token[] outfeed(x, t); z = f32[] negate(x)", UnsupportedModule, "host"),
        ("x:f32[1]; n:s32[]; y = f32[1] dynamic-reshape(x, n)", UnsupportedModule, "dynamic shapes"),
        ('y = f32[] custom-call(), custom_call_target="print"', UnsupportedModule, "custom call 'print'"),
        ("x:f32[]; y = f32[] all-reduce(x), replica_groups={{0,1}}, to_apply=add", UnsupportedModule, "one device"),
        ("x:f32[]; y = f32[] all-reduce(x), replica_groups=[1,2]<=[2], to_apply=add", UnsupportedModule, "one device"),
    ],
)
def test_text_refusals_name_the_instruction(body, error, message):
    with pytest.raises(error, match=message) as refusal:
        read(entry(body))
    assert re.search(r"instruction '(y|z|x#0)'", str(refusal.value))


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("", "the module is empty"),
        ("// Saved today.\n{}", "line 1, column 1: invalid JSON"),
        (PLAIN.replace("negate(x)", "negate(x"), "line 7, column 22: instruction 'n'.* on line 8"),
        (PLAIN.replace("negate", "/* a\nb */ negative"), "line 8, column 6: instruction 'n'"),
        (PLAIN.replace("index=0", "index=zero"), "line 5, column 36: instruction 'x'"),
        (PLAIN.replace("negate(x)", "call(x)"), "line 7, column 14: instruction 'n'.*to_apply is missing"),
        (PLAIN.removesuffix("}\n"), "line 8, column 28: expected an instruction"),
        (PLAIN + "/* the end", "line 10, column 1: this comment or string is never closed"),
        (PLAIN + PLAIN.partition("\n")[2], "a second computation is marked ENTRY"),
        (PLAIN.replace("  n =", "  ROOT n ="), "already has a root"),
        (PLAIN.replace("main", "main (p: f32[]) -> f32[2]"), "does not match the signature written before its body"),
        (PLAIN.replace("HloModule m", "HloModule m, num_partitions=2"), "one device"),
        (PLAIN.replace("HloModule m", "HloModule m, mood=good"), "attribute 'mood' is unknown"),
        (PLAIN.replace("(x)", "(" + "negate(" * 5000), "nest deeper"),
        ('{\n  "name": }', "line 2, column 11: invalid JSON"),
        ({}, "no computations"),
        (b"\x0a\x01m\x1a\x7f", "damaged or cut short"),
        (7, "not int"),
    ],
)
def test_refusals_of_a_whole_module_name_the_cause(source, message):
    with pytest.raises(ModuleError, match=message):
        verified(source)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"newMeaning": 1}, UnsupportedModule, "newMeaning: this field is unknown"),
        ({"sparsityConfig": {"lhs": {}}}, UnsupportedModule, "sparsityConfig: lhs"),
        ({"opcode": "ragged-dot", "raggedDotDimensionNumbers": {}}, UnsupportedModule, "operation is not supported"),
        ({"id": "many"}, MalformedModule, "id: expected an integer"),
        ({"id": 1 << 63}, MalformedModule, "id: expected an integer"),
        ({"tupleIndex": 0, "tuple_index": 1}, MalformedModule, "in camelCase and in snake_case"),
        ({"operandIds": 3}, MalformedModule, "expected an array"),
        ({"operandIds": [77]}, InvalidModule, "'77' does not exist"),
        ({"shape": {"elementType": "F128"}}, UnsupportedModule, "'F128' is unknown"),
        ({"shape": {"elementType": "F32", "dimensions": [-2]}}, InvalidModule, "negative"),
        ({"shape": {"elementType": 11, "dimensions": [2], "isDynamicDimension": [True]}}, UnsupportedModule, "dynamic"),
        ({"shape": {"elementType": "F32", "layout": {"tiles": [{}]}}}, UnsupportedModule, "tiles"),
        ({"shape": None}, InvalidModule, "no element type"),
        ({"literal": None}, InvalidModule, "left out"),
        ({"literal": {"shape": {"elementType": 11, "dimensions": [2, 3]}, "f32s": [1]}}, InvalidModule, "has 1"),
        ({"literal": {"f32s": [1e99]}}, MalformedModule, "fit float32"),
        ({"literal": {"f16s": "!"}}, MalformedModule, "base64"),
    ],
)
def test_json_refusals_name_the_instruction(change, error, message):
    document = to_json(entry(SAMPLES["constant"]))
    document["computations"][-1]["instructions"][-1] |= change
    with pytest.raises(error, match=f"instruction 'y'.*{message}"):
        read(document)


def test_json_nested_past_the_limit():
    document = to_json(PLAIN)
    instruction = document["computations"][0]["instructions"][0]
    for _ in range(5000):
        instruction["shape"] = {"elementType": "TUPLE", "tupleShapes": [instruction["shape"]]}
    with pytest.raises(ModuleTooLarge, match="tuples nest"):
        read(document)


def test_a_field_from_a_newer_xla_is_refused():
    message = to_message(entry(SAMPLES["dot"]))
    message.computations[-1].instructions[-1].dot_dimension_numbers.MergeFromString(b"\x78\x01")
    with pytest.raises(UnsupportedModule, match="instruction 'y', dot_dimension_numbers: field 15 is unknown"):
        read(message.SerializeToString())


def test_too_many_instructions_or_bytes_are_refused_while_reading(monkeypatch):
    monkeypatch.setattr(limits, "INSTRUCTIONS", 4)
    for source in (PLAIN, to_proto(PLAIN), to_json(PLAIN)):
        with pytest.raises(ModuleTooLarge, match="limit of 4 instructions"):
            read(source)
    monkeypatch.setattr(limits, "SOURCE_BYTES", 10)
    with pytest.raises(ModuleTooLarge, match="limit of 10"):
        read(PLAIN)
