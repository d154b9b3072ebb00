"""Highlighting a listing, and finding the place of an error in a module. These tests need no browser."""

import pytest
from markupsafe import Markup

import emitters
from emitters import pipeline
from service.dashboard.listings import error_locations, highlighting
from tests.service.harness import ROOT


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


@pytest.mark.parametrize(
    ("message", "text", "place"),
    [
        ("line 2, column 3: no", "a\n\t b\nc", (2, 3)),
        (
            "instruction 'y' (add) in computation 'g': no",
            "f {\n y = f32[] a()\n}\nENTRY %g (x) {\n %y = (s8[]) b()",
            (5, 2),
        ),
        ("instruction 'y.1' (add) in computation 'f': no", "f {\n yy.1 = f32[] a()\n  ROOT y.1 = f32[] a()", (3, 8)),
        ("instruction 'y' (add) in computation 'f': no", '{"name": "f",\n "instructions": [{"name": "y"}]}', (2, 20)),
        ("the arena is too large", "f {}", None),
    ],
)
def test_locating_an_error(message, text, place):
    found = error_locations.locate(message, text)
    assert (found and (found.line, found.column)) == place


def test_an_error_far_along_a_line_is_in_its_excerpt():
    found = error_locations.locate("line 1, column 5001: no", "x" * 5000 + "!" + "x" * 5000)
    assert found.excerpt[0][1][len(found.indent)] == "!"
