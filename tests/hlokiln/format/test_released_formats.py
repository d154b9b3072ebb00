"""An artifact of each released format version still runs. These files are never made again."""

import ctypes
import re
from pathlib import Path

import numpy as np
import pytest
import scipy.special

import hlokiln
from emitters.export.object_file import export
from emitters.kernel import codegen
from emitters.machine import MACHINES
from emitters.pipeline import assembly
from emitters.simulator.device import SimulatedDevice
from hlokiln.format import launch_plan
from hlokiln.format.container import unpack
from hlokiln.format.targets import resolve, why_not_runnable
from hlokiln.runtime.gpu.executable import GpuExecutable
from hlokiln.runtime.linker import Library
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


class SerialDevice(SimulatedDevice):
    """Runs the kernels in a released artifact's own LLVM listing on this CPU, one thread after another.

    The simulator cannot run them, because it needs kernel IR, which an artifact does not store. These kernels have one
    block, and use nothing of the GPU's but the thread's number, so that number can simply be one more parameter.
    """

    def __init__(self, artifact):
        machine = MACHINES[resolve("host")]
        text = artifact.text("llvm").replace("nvptx64-nvidia-cuda", machine.triple)
        text = re.sub(r"ptx_kernel (void @\w+\()", r"\1i32 %thread, ", text)
        text = text.replace("call i32 @llvm.nvvm.read.ptx.sreg.tid.x()", "add i32 %thread, 0")
        self.code = codegen.object_code(text, machine)

    def launch(self, calls):
        for call in calls:
            name, blocks, threads = call.kernel
            assert blocks == 1
            library = Library(self.code, name)
            kernel = ctypes.CFUNCTYPE(None, *[ctypes.c_uint64] * (len(call.words()) + 1))(library.address(name))
            for thread in range(threads):
                kernel(thread, *call.words())


def test_format_1_for_a_gpu_runs_under_the_loader():
    """The released manifest, constants, launch plan and kernels together give the right result in today's loader."""
    artifact, x = hlokiln.Artifact(FORMAT_1_GPU.read_bytes()), normal(512)
    run = GpuExecutable(*unpack(bytes(artifact)), SerialDevice(artifact))
    np.testing.assert_array_equal(run(x)[0], -4 * x)
