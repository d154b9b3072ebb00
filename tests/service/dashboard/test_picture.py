"""The picture of kernels, without a browser."""

import json

import jax
import numpy as np
from jax import lax

from hlokiln.format import container, outline
from hlokiln.format.outline import KernelOutline, Outline, Place, StepOutline
from hlokiln.runtime.artifact import Artifact
from service.dashboard import picture
from service.dashboard.common.rendering import render
from service.dashboard.picture import layout
from tests.emitters.support import compiled
from tests.service.harness import ROOT

MATRIX = np.ones((64, 64), np.float32)
RELEASED = ROOT / "tests" / "hlokiln" / "format" / "released"


def with_outline(text):
    """Return an artifact that has this outline and no listing."""
    return Artifact(container.pack({"target": "x86-64-v3"}, {}, {"outline": text}))


def drawn(function, *arguments):
    """Return the function's picture, drawn from nothing but its artifact's outline."""
    artifact = compiled(function, *arguments, target="x86-64-v3")
    drawing = picture.draw(with_outline(artifact.text("outline")))
    assert drawing.launches == artifact.manifest["launches"]
    return drawing


def html(drawing):
    return render(None, "picture", picture=drawing, entry={"key": "0" * 64}).body.decode()


def wires(drawing):
    """Return, for each row, the rows that its wires come from, found by following the lanes as a reader would."""
    lanes, sources = {}, []
    for position, row in enumerate(drawing.rows):
        sources.append({lanes[wire.lane] for wire in row.arriving})
        lanes = {wire.lane: lanes[wire.lane] for wire in row.passing}
        assert not row.step or row.lane not in lanes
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
    first, _, last = (row.step for row in drawing.rows)
    assert (drawing.rows[0].stages, first.kernel.shapes) == ([{"matmul": 1, "maximum": 1}], ["f32[64,64]"])
    assert (first.parameters, first.results, last.parameters, last.results) == ([0, 1], [], [1], [0])


def test_a_repeated_run_is_drawn_once():
    def layers(x, weights):
        x = lax.sort(x)
        for w in weights:
            x = lax.optimization_barrier(jax.nn.softmax(x @ w))  # Without it, two layers would fuse as attention.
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
    stages = drawing.rows[3].stages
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


def test_an_unknown_kind_of_step_is_drawn_with_its_wires():
    first, second = Place("arena", 0), Place("arena", 64)
    steps = [
        StepOutline("launch", "add_fusion.0", [Place("parameter", 0)], [first]),
        StepOutline("call", "lapack_spotrf", [first], [second]),
        StepOutline("launch", "add_fusion.0", [second], [Place("result", 0)]),
    ]
    drawing = layout.arrange(Outline({"add_fusion.0": KernelOutline("add", [{"add": 1}], ["f32[4]"], False, 1)}, steps))
    assert (drawing.rows[1].step.name, drawing.rows[1].kind, drawing.launches) == ("call lapack_spotrf", "other", 2)
    assert wires(drawing) == [set(), {0}, {1}]
    assert "call lapack_spotrf" in html(drawing)


def test_an_outline_of_a_later_version_asks_for_an_upgrade():
    assert "Upgrade this node" in html(picture.draw(with_outline(json.dumps({"version": outline.VERSION + 1}))))


def test_a_released_artifact_without_an_outline_is_drawn():
    drawing = picture.draw(Artifact((RELEASED / "format-1.bin").read_bytes()))
    assert [(row.kind, row.step.kernel.line, row.step.kernel.shapes, row.step.results) for row in drawing.rows] == [
        ("elementwise", 1, ["s32[5]"], [0]),
        ("product", 9, ["f32[96,96]"], []),
        ("reduction", 23, ["f32[96,96]"], [1]),
    ]
    assert drawing.rows[2].stages == [
        {"reduce maximum": 1},
        {"maximum": 1, "subtract": 1, "exponential": 1, "reduce add": 1},
        {"divide": 1},
    ]
    assert wires(drawing) == [set(), set(), {1}]


def test_a_released_artifact_with_a_loop_and_branches_is_drawn():
    drawing = picture.draw(Artifact((RELEASED / "format-1-sm_90.bin").read_bytes()))
    assert (drawing.kernels, drawing.launches) == (6, 7)
    assert [(row.depth, row.title or row.step.name, sources) for row, sources in zip(drawing.rows, wires(drawing))] == [
        (0, "copy_fusion.0", set()),
        (0, "copy_fusion.1", set()),
        (0, "while", set()),
        (1, "compare_fusion.2", {0}),
        (0, "do", set()),
        (1, "branch 0", set()),
        (2, "negate_fusion.3", {1}),
        (1, "branch 1", set()),
        (2, "add_fusion.4", {1}),
        (1, "add_fusion.5", {0}),
        (1, "copy_fusion.1", {6, 8}),
    ]
