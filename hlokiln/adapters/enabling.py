"""`hlokiln.enable` and `hlokiln.disable`, which put hlokiln under every function that JAX compiles."""

import logging
import os
import sys
from collections.abc import Mapping

from hlokiln import forks
from hlokiln.embedded import settings, tally

_log = logging.getLogger("hlokiln")


def enable(url: str | None = None, *, fallback: bool = True, options: Mapping[str, object] | None = None) -> None:
    """Have hlokiln compile every module that JAX compiles for one CPU device from now on.

    `url`, or else `HLOKILN_URL`, names a service. With neither, modules are compiled in this process. A module that
    hlokiln cannot compile goes to XLA, unless `fallback` is false or `HLOKILN_FALLBACK` is 0; it then raises
    `UnsupportedModule`. `options` are the compiler's. Functions that are already compiled keep their code.
    """
    with forks.postponed():
        from hlokiln.adapters.jax import executables, seam
        from hlokiln.adapters.jax.takeover import Takeover
        from hlokiln.embedded.supplier import Supplier

    takeover = Takeover(
        Supplier(url or os.environ.get("HLOKILN_URL"), options),
        falls_back=fallback and settings.is_on("HLOKILN_FALLBACK", default=True),
        checks=settings.is_on("HLOKILN_CHECK"),
    )
    if takeover.checks or settings.is_on("HLOKILN_REPORT"):
        tally.print_summary_at_exit()
    try:
        seam.install(takeover.compile)
        executables.install()
    except seam.SeamMoved as error:
        if not takeover.falls_back:
            raise
        _log.warning("hlokiln is not enabled, and XLA compiles everything: %s", error)


def disable() -> None:
    """Let XLA compile again. Functions that hlokiln has already compiled keep its code."""
    if seam := sys.modules.get("hlokiln.adapters.jax.seam"):
        seam.uninstall()
