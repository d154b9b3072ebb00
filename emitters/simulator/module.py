"""Compiles a module for a GPU, and loads it on the simulator."""

from collections.abc import Mapping

from emitters import pipeline
from emitters.gpu.backend import GpuCode
from emitters.options import Options
from emitters.simulator.device import SimulatedDevice
from emitters.simulator.retarget import HostKernels, retarget
from hlokiln.errors import InvalidRequest
from hlokiln.format import targets
from hlokiln.format.container import unpack
from hlokiln.runtime.artifact import Artifact
from hlokiln.runtime.gpu.executable import GpuExecutable


def simulate(
    module: pipeline.Source,
    target: str = "sm_90",
    options: Mapping[str, object] | None = None,
    *,
    reverse: bool = False,
) -> GpuExecutable:
    """Compile `module` for a GPU, and return a function that runs those kernels on this CPU.

    With `reverse`, blocks, warps and threads take their turns from last to first.
    """
    return SimulatedModule(module, target, options).load(reverse)


class SimulatedModule:
    """A GPU `artifact`, together with the `unit` of kernel IR that its PTX was made from.

    The simulator runs the kernel IR, which an artifact does not store, so it has to compile the module itself.
    """

    def __init__(
        self, module: pipeline.Source, target: str = "sm_90", options: Mapping[str, object] | None = None
    ) -> None:
        if target not in targets.COMPUTE_CAPABILITIES:
            raise InvalidRequest(f"the simulator runs {' and '.join(targets.COMPUTE_CAPABILITIES)}, not {target!r}")
        chosen = Options.parse(options)
        built, code = pipeline.build_with_code(pipeline.identify(module, target, chosen).canonical, target, chosen)
        assert isinstance(code, GpuCode)
        self.artifact, self.unit = Artifact(built.artifact), code.unit
        self._kernels: HostKernels | None = None

    def device(self, reverse: bool = False) -> SimulatedDevice:
        """Return a new simulated GPU that holds the module's kernels. The first call compiles them for the CPU."""
        if self._kernels is None:
            self._kernels = retarget(self.unit)
        return SimulatedDevice(self._kernels, reverse)

    def load(self, reverse: bool = False) -> GpuExecutable:
        """Return the function that runs the artifact's launch plan on a new simulated GPU."""
        return GpuExecutable(*unpack(bytes(self.artifact)), self.device(reverse))
