"""The GPU back end: the schedules of kernels, and the launch plan that runs them."""

import importlib
from typing import Any

from hlokiln import forks


def __getattr__(name: str) -> Any:
    """Offer the simulator under its public names. It uses the whole compiler, so this package cannot import it."""
    if name in ("SimulationError", "simulate"):
        with forks.postponed():
            return getattr(importlib.import_module("emitters.simulator"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
