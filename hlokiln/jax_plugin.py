"""The entry point that JAX loads as it starts, which is how `HLOKILN_ENABLE=1` reaches a program with no edit.

JAX loads this in every program, whether or not the variable is set, so it imports next to nothing.
"""

import hlokiln
from hlokiln.embedded import settings


def initialize() -> None:
    if settings.is_on("HLOKILN_ENABLE"):
        hlokiln.enable()
