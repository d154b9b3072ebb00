"""Lets a framework's CPU arrays play the part of GPU arrays, so that their exchange can be tested with no GPU."""

from emitters.simulator import simulate
from emitters.simulator.device import SimulatedDevice
from hlokiln.runtime.artifact import Artifact
from hlokiln.runtime.gpu import arrays


def pose_as_the_cpu(monkeypatch):
    """Load artifacts on a simulated GPU that DLPack takes for the CPU. Return the list of its copies' sizes."""
    sizes, copy = [], SimulatedDevice.copy
    monkeypatch.setattr(Artifact, "load", simulate)
    monkeypatch.setattr(SimulatedDevice, "dlpack_device", (1, 0))
    monkeypatch.setattr(SimulatedDevice, "copy", lambda self, *args: (sizes.append(args[2]), copy(self, *args)))
    monkeypatch.setattr(arrays, "_HOST_DEVICES", ())
    monkeypatch.setattr(arrays, "_LEGACY_STREAM", None)
    return sizes
