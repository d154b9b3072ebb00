"""Highlighting a listing, and finding the place of an error in a module. These tests need no browser."""

import json

import pytest
from markupsafe import Markup

import emitters
from emitters import pipeline
from emitters.options import Options
from service.compile.job import CompileRequest
from service.dashboard.listings import error_locations, highlighting
from service.dashboard.views.playground import Draft
from tests.service.harness import ROOT, new_module


@pytest.mark.parametrize("target", ["x86-64-v4", "aarch64", "sm_90"])
def test_highlighting_keeps_every_character(target):
    artifact = emitters.compile(ROOT / "examples" / "softmax.hlo", target)
    listings = {part: artifact.text(part) for part in ("hlo", "optimized-hlo", "llvm")}
    for part, text in (listings | {"asm": pipeline.assembly(artifact)}).items():
        lines = ["", *text.splitlines(), "<b>&amp;", ""]
        html = highlighting.highlight(lines, highlighting.lexer(part, target))
        assert [
            Markup("".join(piece.partition(">")[2] for piece in f">{line}".split("<"))).unescape() for line in html
        ] == lines
    if target == "aarch64":
        assert (
            'class="c' not in highlighting.highlight(["\tldp x0, x1, [sp, #16]!"], highlighting.lexer("asm", target))[0]
        )


def located(text):
    return error_locations.locate(CompileRequest(text.encode(), None, Options()))


def test_an_error_far_along_a_line_is_in_its_excerpt():
    found, length = located(new_module().replace("wide)", f"{' ' * 5000}typo){' ' * 5000}"))
    assert (found.line, found.excerpt[2][1][len(found.indent) :], length) == (6, "typo)", 4)


def test_an_error_in_an_envelope_is_found_behind_escapes():
    module = '\ufeff// 🔥 "é"\n' + new_module().replace("wide)", "typo)")
    text = json.dumps({"target": "sm_90", "module": module.replace("\n", "\r\n")})
    found, length = located(text)
    assert (found.line, found.column - 1, length) == (1, text.index("typo"), 4)


def test_a_draft_of_an_earlier_release_is_read():
    stored = '{"version":1,"text":"x","target":"host","error":"no","fault":[1,2,[[1,"x"]]," "]}'
    draft = Draft.model_validate_json(stored)
    assert (draft.fault.column, draft.fault_length, draft.overridden) == (2, 1, [])
    assert json.loads(draft.model_dump_json())["fault"] == [1, 2, [[1, "x"]], " "]  # That release can read it back.
