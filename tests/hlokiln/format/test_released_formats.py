"""An artifact of each released format version still runs. These files are never made again."""

import re
from pathlib import Path

import numpy as np
import pytest
import scipy.special

import hlokiln
from emitters.export.object_file import export
from emitters.gpu import simulate
from emitters.pipeline import assembly
from hlokiln.format import launch_plan
from hlokiln.format.container import unpack
from hlokiln.format.targets import why_not_runnable
from tests.emitters.gpu.assemble import assemble
from tests.emitters.support import normal

FORMAT_1 = Path(__file__).with_name("released") / "format-1.bin"
FORMAT_1_GPU = FORMAT_1.with_name("format-1-sm_90.bin")


@pytest.mark.skipif(bool(why_not_runnable("x86-64-v2")), reason="the file holds x86 code")
def test_format_1():
    run = hlokiln.load(FORMAT_1)
    state, x = np.arange(5, dtype=np.int32), normal(96, 70) / 8
    _, result = run(state, x, donate=True)
    assert state.tolist() == [1, 2, 3, 4, 5]
    np.testing.assert_allclose(result, scipy.special.softmax(x @ x.T * np.arange(96) / 96, -1), rtol=1e-5)


def test_format_1_exports():
    """tests/emitters/export also links this object into a C program and runs it."""
    assert b"old_run" in export(hlokiln.Artifact(FORMAT_1.read_bytes()), "old").object_file


def test_format_1_for_a_gpu():
    """Three turns of a loop over an f32[512], with a branch in it."""
    artifact = hlokiln.Artifact(FORMAT_1_GPU.read_bytes())
    array = {"dtype": "f32", "shape": [512]}
    assert (artifact.target, artifact.signature) == ("sm_90", {"parameters": [array], "results": [array]})

    kernels, (_, copy, loop) = launch_plan.decode(unpack(bytes(artifact))[1]["plan"])
    assert kernels[1] == launch_plan.EntryPoint("kernel_1", blocks=1, threads=256)
    parameter, result, scratch = (
        launch_plan.Slice(2, 0, 2048),
        launch_plan.Slice(3, 0, 2048),
        launch_plan.Slice(launch_plan.ARENA, 2176, 0),
    )
    assert copy == launch_plan.LaunchStep(1, [parameter, result, scratch], argument=0)
    assert loop.predicate == launch_plan.Slice(launch_plan.ARENA, 64, 1)
    branch = loop.body[0]
    assert (branch.dtype, [[step.kernel for step in steps] for steps in branch.branches]) == ("s32", [[3], [4]])

    assert re.findall(r"\.entry (\w+)", assembly(artifact)) == [kernel.name for kernel in kernels]
    assert assemble(artifact) == 0


def test_format_1_for_a_gpu_runs_under_the_loader():
    """The released manifest, constants, launch plan and kernels together give the right result in today's loader."""
    artifact, x = hlokiln.Artifact(FORMAT_1_GPU.read_bytes()), normal(512)
    run = simulate(artifact)
    np.testing.assert_array_equal(run(x)[0], -4 * x)
