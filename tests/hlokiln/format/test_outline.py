"""The outline's encoding. The file released/outline-1.json pins version 1, and is never written again."""

import json
from pathlib import Path

import pytest

from hlokiln.errors import NewerArtifact
from hlokiln.format import outline
from hlokiln.format.outline import KernelOutline, Place, StepOutline

VERSION_1 = (Path(__file__).with_name("released") / "outline-1.json").read_text()


def test_version_1_is_read_whole():
    plan = outline.decode(VERSION_1)
    stage = {"compare": 1, "add": 1, "select": 1, "reshape": 1, "scatter": 1}
    assert plan.kernels["scatter_fusion.5"] == KernelOutline("scatter", [stage], ["f32[64]"], in_place=True, line=39)
    loop = plan.steps[2]
    assert (loop.kind, loop.reads) == ("while", (Place("arena", 64),))
    update = StepOutline("launch", "scatter_fusion.5", reads=(Place("arena", 0),), writes=(Place("result", 0),))
    assert loop.bodies[1][1].bodies[1] == (update,)
    assert outline.decode(outline.encode(plan)) == plan


def test_unknown_fields_are_skipped():
    extended = json.loads(VERSION_1) | {"imports": []}
    extended["kernels"]["copy_fusion.0"]["cost"] = extended["steps"][0]["ordered"] = 1
    assert outline.decode(json.dumps(extended)) == outline.decode(VERSION_1)


def test_a_later_version_is_refused_by_its_number():
    with pytest.raises(NewerArtifact, match="version 2; this release reads 1"):
        outline.decode(json.dumps({"version": 2}))
