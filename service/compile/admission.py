"""Admission by bytes: the limit on the memory that requests hold in an API node, from their upload to their answer.

Small and large requests have a budget each, so a flood of large ones cannot shut out the small ones.
"""

import threading
from typing import Self

from hlokiln.errors import QueueFull

SMALL_BYTES = 1 << 20
"""The most that a small request holds."""


class Admission:
    """Keeps the totals of all holds. Threads may share it."""

    def __init__(self, budget_bytes: int) -> None:
        self.budget_bytes = budget_bytes
        self.refusals = 0
        self._held = {"small": 0, "large": 0}
        self.lock = threading.RLock()

    @property
    def held_bytes(self) -> int:
        return sum(self._held.values())

    def resize(self, before: int, after: int, may_refuse: bool) -> None:
        """Change one hold's size. A hold that is alone in its budget may pass it, or it could never be served."""
        with self.lock:
            self._held[_kind(before)] -= before
            others = self._held[_kind(after)]
            is_refused = may_refuse and others > 0 and others + after > self.budget_bytes
            size = before if is_refused else after
            self._held[_kind(size)] += size
            self.refusals += is_refused
        if is_refused:
            raise QueueFull(
                f"this node holds {others} bytes of other requests, and has no room for {after} more "
                "(--max-held-bytes); send the request again"
            )


class Hold:
    """The bytes that one request holds, until they are released or its `with` block ends."""

    def __init__(self, admission: Admission, size: int = 0) -> None:
        """Start with `size` bytes that are in memory already, and so are counted even if they do not fit."""
        self._admission = admission
        self._size = size
        self._is_released = False
        if size:
            admission.resize(0, size, may_refuse=False)

    def grow_to(self, size: int) -> None:
        """Hold at least `size` bytes, or raise QueueFull."""
        with self._admission.lock:
            if self._is_released:  # A thread is still decompressing for a request that has been cancelled.
                raise QueueFull("the request has ended")
            if size > self._size:
                self._admission.resize(self._size, size, may_refuse=True)
                self._size = size

    def release(self) -> None:
        with self._admission.lock:
            self._admission.resize(self._size, 0, may_refuse=False)
            self._size, self._is_released = 0, True

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.release()


def _kind(size: int) -> str:
    return "small" if size <= SMALL_BYTES else "large"
