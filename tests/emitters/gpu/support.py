from emitters.simulator.device import SimulatedDevice
from hlokiln.format.container import unpack
from hlokiln.runtime.gpu.executable import GpuExecutable


def simulated(artifact, reverse=False, program=None):
    """A compiled artifact in the simulator, perhaps with other LLVM text than its own."""
    return GpuExecutable(*unpack(bytes(artifact)), SimulatedDevice(program or artifact.text("llvm"), reverse))
