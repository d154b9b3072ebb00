"""Compiles a module for a GPU, and loads it on the simulator."""

from collections.abc import Mapping

from emitters import pipeline
from emitters.simulator.counts import Counts
from emitters.simulator.device import SimulatedDevice
from hlokiln.errors import InvalidRequest
from hlokiln.format import targets
from hlokiln.runtime.artifact import Artifact, contents_of
from hlokiln.runtime.gpu.executable import GpuExecutable


def simulate(
    module: pipeline.Source | Artifact,
    target: str = "sm_90",
    options: Mapping[str, object] | None = None,
    *,
    reverse: bool = False,
) -> GpuExecutable:
    """Compile `module` for a GPU, unless it is an artifact already, and return a function that executes its PTX.

    With `reverse`, the updates that a GPU may apply in any order are applied from last to first.
    """
    return SimulatedModule(module, target, options).load(reverse)


class SimulatedModule:
    """A GPU `artifact`, which can be loaded on any number of simulated GPUs."""

    def __init__(
        self, module: pipeline.Source | Artifact, target: str = "sm_90", options: Mapping[str, object] | None = None
    ) -> None:
        target = module.target if isinstance(module, Artifact) else target
        if target not in targets.COMPUTE_CAPABILITIES:
            raise InvalidRequest(f"the simulator runs {' and '.join(targets.COMPUTE_CAPABILITIES)}, not {target!r}")
        self.artifact = module if isinstance(module, Artifact) else pipeline.compile(module, target, options)

    def device(self, reverse: bool = False) -> SimulatedDevice:
        """Return a new simulated GPU that holds the artifact's kernels."""
        return SimulatedDevice(pipeline.assembly(self.artifact), reverse)

    def load(self, reverse: bool = False) -> GpuExecutable:
        """Return the function that runs the artifact's launch plan on a new simulated GPU."""
        return GpuExecutable(*contents_of(self.artifact), self.device(reverse))

    def count(self, *arguments: object) -> dict[str, Counts]:
        """Run the artifact once, and return the counts of each kernel that ran, by its name."""
        device = self.device()
        counts = device.counts = {}
        GpuExecutable(*contents_of(self.artifact), device)(*arguments)
        return counts
