"""Admission by bytes: the limit on the memory that requests hold in an API node, from their upload to their answer.

Small and large requests have a budget each, so a flood of large ones cannot shut out the small ones.
"""

import threading
from typing import Self

from hlokiln.errors import QueueFull

SMALL_BYTES = 1 << 20
"""The most that a small request holds."""


class Admission:
    """The totals of all holds. A hold may grow on another thread, so they change only under `lock`."""

    def __init__(self, budget_bytes: int) -> None:
        self.budget_bytes = budget_bytes
        self.refusals = 0
        self.totals = {"small": 0, "large": 0}
        self.lock = threading.RLock()

    @property
    def held_bytes(self) -> int:
        return sum(self.totals.values())


class Hold:
    """The bytes that one request holds, until they are released or its `with` block ends."""

    def __init__(self, admission: Admission, size: int = 0) -> None:
        """Start with `size` bytes that are in memory already, and so are counted even if they do not fit."""
        self._admission = admission
        self._size = 0
        self._is_released = False
        if size:
            self._resize(size)

    def grow_to(self, size: int) -> None:
        """Hold at least `size` bytes, or raise QueueFull.

        A hold that is alone in its budget may pass it, or its request could never be served. A hold that is refused is
        released at once, so that of several that grow together, the last one is served.
        """
        with self._admission.lock:
            if self._is_released:  # A thread is still decompressing for a request that has been cancelled.
                raise QueueFull("the request has ended")
            if size <= self._size:
                return
            self._resize(size)
            others = self._admission.totals[_kind(self._size)] - self._size
            if others and others + self._size > self._admission.budget_bytes:
                self._admission.refusals += 1
                self.release()
                raise QueueFull(
                    "this node holds too many bytes of other requests (--max-held-bytes); send the request again"
                )

    def release(self) -> None:
        with self._admission.lock:
            self._resize(0)
            self._is_released = True

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.release()

    def _resize(self, size: int) -> None:
        with self._admission.lock:
            self._admission.totals[_kind(self._size)] -= self._size
            self._admission.totals[_kind(size)] += size
            self._size = size


def _kind(size: int) -> str:
    return "small" if size <= SMALL_BYTES else "large"
