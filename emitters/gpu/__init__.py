"""The GPU back end: a schedule for each kind of kernel, and the launch plan that runs the kernels.

Start at `backend.py`. `device.py`, `grid.py` and `team.py` describe a thread, a launch and a group of threads, and the
schedules that `schedules.py` picks from are written on top of those three.
"""

import importlib
from typing import Any

from hlokiln import forks


def __getattr__(name: str) -> Any:
    """Offer the simulator under its public names. It uses the whole compiler, so this package cannot import it."""
    if name in ("SimulationError", "simulate"):
        with forks.postponed():
            return getattr(importlib.import_module("emitters.simulator"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
