from emitters.simulator.device import SimulatedDevice
from hlokiln.format.container import unpack
from hlokiln.runtime.gpu.executable import GpuExecutable


def simulated(artifact, reverse=False, program=None):
    """Load an artifact into the simulator. If `program` is given, that LLVM text replaces the artifact's own."""
    return GpuExecutable(*unpack(bytes(artifact)), SimulatedDevice(program or artifact.text("llvm"), reverse))
