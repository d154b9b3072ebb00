"""Lets a framework's CPU arrays play the part of GPU arrays, so that their exchange can be tested with no GPU."""

from types import SimpleNamespace

import emitters
import hlokiln
from emitters.simulator import simulate
from emitters.simulator.device import SimulatedDevice
from hlokiln.runtime.artifact import Artifact
from hlokiln.runtime.gpu import arrays


def _compile(module, target, options):
    artifact = emitters.compile(module, target, options)
    artifact.cache = "miss"
    return artifact


def jit(function, **settings):
    """This is `hlokiln.jit` with no service, whose libraries a machine with a GPU may lack."""
    return hlokiln.jit(function, client=SimpleNamespace(compile=_compile), **settings)


def spy_on_copies(monkeypatch, device_class):
    """Return a list that collects the size of each copy that such a device makes."""
    sizes, copy = [], device_class.copy
    monkeypatch.setattr(device_class, "copy", lambda self, *args: (sizes.append(args[2]), copy(self, *args)))
    return sizes


def pose_as_the_cpu(monkeypatch):
    """Load artifacts on a simulated GPU that DLPack takes for the CPU. Return the list of its copies' sizes."""
    monkeypatch.setattr(Artifact, "load", simulate)
    monkeypatch.setattr(SimulatedDevice, "dlpack_device", (1, 0))
    monkeypatch.setattr(arrays, "_HOST_DEVICES", ())
    monkeypatch.setattr(arrays, "_LEGACY_STREAM", None)
    return spy_on_copies(monkeypatch, SimulatedDevice)
