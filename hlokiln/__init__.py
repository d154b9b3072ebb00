"""What a user's program imports: `enable`, `jit`, the client of the service, and the artifact with its loader.

JAX imports this package in every program, to see whether `HLOKILN_ENABLE` is set. So its names load on first use.
"""

import importlib
from typing import TYPE_CHECKING, Any

from hlokiln import _old_paths, forks
from hlokiln.errors import Error

__all__ = ["Artifact", "AsyncClient", "Client", "Error", "disable", "enable", "jit", "load", "report"]

_HOMES = {
    "Artifact": "runtime.artifact",
    "AsyncClient": "client",
    "Client": "client",
    "disable": "adapters.enabling",
    "enable": "adapters.enabling",
    "jit": "adapters",
    "load": "runtime.artifact",
    "report": "embedded.tally",
}
_SUBPACKAGES = ("adapters", "client")

_old_paths.install()

if TYPE_CHECKING:  # A type checker would accept any misspelt name from a module that has `__getattr__`.
    from hlokiln.adapters import jit
    from hlokiln.adapters.enabling import disable, enable
    from hlokiln.client import AsyncClient, Client
    from hlokiln.embedded.tally import report
    from hlokiln.runtime.artifact import Artifact, load
else:

    def __getattr__(name: str) -> Any:
        if name not in _HOMES and name not in _SUBPACKAGES:
            return _old_paths.attributes_of(__name__)(name)
        with forks.postponed():
            home = importlib.import_module(f"{__name__}.{_HOMES.get(name, name)}")
        return globals().setdefault(name, getattr(home, name) if name in _HOMES else home)

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
