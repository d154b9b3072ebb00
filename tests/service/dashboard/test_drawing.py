"""What the pages compute, without a browser."""

import random
import re

import jax
import numpy as np
import pytest
from jax import lax
from markupsafe import Markup

import emitters
from emitters import pipeline
from hlokiln.runtime.artifact import Artifact
from service.common.naming import guess_name
from service.dashboard.listings import error_locations, highlighting
from service.dashboard.picture import layout
from service.observe import latency
from tests.service.harness import ROOT, new_module

MATRIX = np.ones((64, 64), np.float32)


def lowered(function, *arguments):
    return jax.jit(function).lower(*arguments).compiler_ir("hlo").as_serialized_hlo_module_proto()


def drawn(function, *arguments):
    artifact = emitters.compile(lowered(function, *arguments), "x86-64-v3")
    drawing = layout.draw(artifact.text("optimized-hlo"))
    assert drawing.launches == artifact.manifest["launches"]
    return drawing


def wires(drawing):
    """For each row, the rows that its wires come from, found by following the lanes as the eye would."""
    lanes, sources = {}, []
    for position, row in enumerate(drawing.rows):
        sources.append({lanes[wire.lane] for wire in row.arriving})
        lanes = {wire.lane: lanes[wire.lane] for wire in row.passing}
        assert not row.launch or row.lane not in lanes
        lanes |= {row.lane: position} if row.is_read else {}
    assert lanes == {}
    return sources


def test_a_residual_connection_passes_the_launches_between():
    def block(x, w):
        hidden = jax.nn.relu(x @ w)
        return lax.sort(hidden) @ w + hidden

    drawing = drawn(block, MATRIX, MATRIX)
    assert [row.kind for row in drawing.rows] == ["product", "sorting", "product"]
    assert wires(drawing) == [set(), {0}, {0, 1}]
    first, _, last = (row.launch for row in drawing.rows)
    assert (first.kernel.stages, first.kernel.shapes) == ([{"matmul": 1, "maximum": 1}], ["f32[64,64]"])
    assert (first.parameters, first.results, last.parameters, last.results) == ([0, 1], [], [1], [0])


def test_a_repeated_run_is_drawn_once():
    def layers(x, weights):
        x = lax.sort(x)
        for w in weights:
            x = jax.nn.softmax(x @ w)
        return lax.sort(x)

    drawing = drawn(layers, MATRIX, [MATRIX] * 9)
    assert [(row.depth, row.title[:7] or row.kind) for row in drawing.rows] == [
        (0, "sorting"),
        (0, "9 times"),
        (1, "product"),
        (1, "reduction"),
        (0, "sorting"),
    ]
    assert wires(drawing) == [set(), set(), {0}, {2}, {3}]
    stages = drawing.rows[3].launch.kernel.stages
    assert [list(stage)[-2:] for stage in stages] == [["reduce maximum"], ["exponential", "reduce add"], ["divide"]]


def test_each_branch_reads_what_came_before_and_feeds_what_comes_after():
    def choose(flag, x):
        return lax.sort(lax.cond(flag, lambda y: y * 2, lambda y: y @ y, x @ x))

    drawing = drawn(choose, True, MATRIX)
    heads = [position for position, row in enumerate(drawing.rows) if row.title]
    assert [drawing.rows[position].title for position in heads] == ["branch 0", "branch 1"]
    product = next(position for position, row in enumerate(drawing.rows) if row.kind == "product")
    sources = wires(drawing)
    assert [sources[position + 1] for position in heads] == [{product}, {product}]
    assert sources[-1] == {heads[1] - 1, len(drawing.rows) - 2}


def test_an_update_in_place_reads_its_target():
    drawing = drawn(lambda x, n: lax.fori_loop(0, n, lambda i, y: y.at[i].set(x[i] + 1), x @ x), MATRIX, 3)
    assert [row.title for row in drawing.rows if row.title] == ["while", "do"]
    update = next(n for n, row in enumerate(drawing.rows) if row.depth and row.kind == "movement")
    assert "product" in {drawing.rows[source].kind for source in wires(drawing)[update]}


@pytest.mark.parametrize("name", ["format-1.bin", "format-1-sm_90.bin"])
def test_an_earlier_releases_artifact_is_drawn(name):
    listing = Artifact((ROOT / "tests" / "compiler" / "released" / name).read_bytes()).text("optimized-hlo")
    assert layout.draw(listing).kernels == len(re.findall(r"(?m)^\S+_fusion", listing)) > 0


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
    fault = error_locations.locate(message, text)
    assert (fault and (fault.line, fault.column)) == place


def test_an_error_far_along_a_line_is_in_its_excerpt():
    fault = error_locations.locate("line 1, column 5001: no", "x" * 5000 + "!" + "x" * 5000)
    assert fault.excerpt[0][1][len(fault.indent)] == "!"


def test_guessing_a_name():
    bodies = [f"\n{new_module()}".encode(), lowered(lax.sort, MATRIX), b'{"module": {"name": "m.1"}}', b"\xff nonsense"]
    assert list(map(guess_name, bodies)) == ["shift", "jit_sort", "m.1", ""]


def test_percentiles_are_within_a_twentieth():
    rng, counters = random.Random(0), {"hits": 7}
    times = sorted(rng.lognormvariate(-3, 2) for _ in range(1000))
    for name in map(latency.counter, times):
        counters[name] = counters.get(name, 0) + 1
    for percent in (1, 50, 90, 99, 100):
        assert latency.percentile(counters, percent) == pytest.approx(times[percent * 10 - 1], rel=0.05)
    assert latency.percentile({"hits": 7}, 50) is None
