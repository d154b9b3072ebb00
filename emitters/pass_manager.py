"""Runs the passes of one compile: times each, and verifies and dumps its result when the environment asks for that.

`HLOKILN_VERIFY=1` runs a verifier after every pass. `HLOKILN_DUMP=FOLDER` writes every pass's result to that folder.
"""

import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from emitters.debug.dump import Dump
from emitters.invariants import BrokenInvariant
from hlokiln.errors import ModuleError

_Result = TypeVar("_Result")


class PassManager:
    """Runs passes for the compile called `name`, which names its dump."""

    def __init__(self, name: str) -> None:
        self.seconds: dict[str, float] = {}
        """The time that each pass took, without the time to verify or dump its result."""
        self._verifies = os.environ.get("HLOKILN_VERIFY", "0") not in ("", "0")
        folder = os.environ.get("HLOKILN_DUMP")
        self._dump = Dump(Path(folder).expanduser() / name) if folder else None

    def run(self, name: str, work: Callable[[], _Result], verify: Callable[[_Result], None] | None = None) -> _Result:
        """Return the result of the pass `work`. If it crashes or its result is wrong, the error names the pass."""
        start = time.perf_counter()
        try:
            result = work()
        except ModuleError:
            raise
        except Exception as error:
            error.add_note(f"This happened in the compiler's pass {name!r}.")
            raise
        self.seconds[name] = time.perf_counter() - start
        # The dump comes first, so that it shows a result that the verifier rejects.
        if self._dump:
            self._dump.add(name, result, self.seconds[name])
        if self._verifies and verify:
            try:
                verify(result)
            except BrokenInvariant as error:
                raise BrokenInvariant(f"the pass {name!r} broke an invariant: {error}") from None
        return result
