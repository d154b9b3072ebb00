"""The compiler. Start with `pipeline.py`, which runs every pass in order."""

import importlib
from typing import TYPE_CHECKING, Any

from hlokiln import forks

__all__ = ["compile"]

if TYPE_CHECKING:
    from emitters.pipeline import compile
else:

    def __getattr__(name: str) -> Any:
        """Import the passes on first use. A process that finds its modules in a cache needs only the fingerprint."""
        if name not in ("compile", "gpu"):
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        with forks.postponed():
            pipeline = importlib.import_module("emitters.pipeline")
        return pipeline.compile if name == "compile" else globals()[name]
