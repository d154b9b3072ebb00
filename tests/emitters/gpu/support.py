from emitters.simulator.device import SimulatedDevice
from hlokiln.artifact import unpack
from hlokiln.gpu.executable import GpuExecutable


def simulated(artifact, reverse=False, program=None):
    """A compiled artifact in the simulator, perhaps with other LLVM text than its own."""
    return GpuExecutable(*unpack(bytes(artifact)), SimulatedDevice(program or artifact.text("llvm"), reverse))
