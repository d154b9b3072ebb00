"""Aligned memory, and its reuse: a fresh page costs more to fault in than most kernels take to fill it."""

import sys

import numpy as np

_ALIGNMENT = 64


class AlignedBuffer:
    """`size` bytes at an `address` that starts a cache line."""

    __slots__ = ("_idle_references", "address", "bytes", "offset", "owner")

    def __init__(self, size: int) -> None:
        self.owner = np.empty(size + _ALIGNMENT, np.uint8)
        start = self.owner.ctypes.data
        self.offset = -start % _ALIGNMENT
        self.address = start + self.offset
        self.bytes = self.owner[self.offset : self.offset + size]
        self._idle_references = sys.getrefcount(self.owner)

    def is_idle(self) -> bool:
        """Whether no array looks into this block. Every view of it, however derived, holds a reference to its owner."""
        return sys.getrefcount(self.owner) == self._idle_references
