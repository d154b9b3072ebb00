"""What a user's program imports: `jit`, the client of the service, and the artifact with its loader."""

from typing import TYPE_CHECKING

from hlokiln import _old_paths
from hlokiln.adapters import jit
from hlokiln.client import AsyncClient, Client
from hlokiln.errors import Error
from hlokiln.runtime.artifact import Artifact, load

__all__ = ["Artifact", "AsyncClient", "Client", "Error", "jit", "load"]

_old_paths.install()
if not TYPE_CHECKING:  # A type checker would accept any misspelt name from a module that has `__getattr__`.
    __getattr__ = _old_paths.attributes_of(__name__)
