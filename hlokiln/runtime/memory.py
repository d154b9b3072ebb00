"""Aligned memory that can tell when it is free to be reused.

Reuse matters because faulting in a fresh page takes longer than most kernels take to fill it.
"""

import sys

import numpy as np

_ALIGNMENT = 64


class AlignedBuffer:
    """`size` bytes whose `address` is the start of a cache line.

    They lie at `offset` in the slightly larger array `owner`, and `bytes` is a view of exactly them.
    """

    __slots__ = ("_idle_references", "address", "bytes", "offset", "owner")

    def __init__(self, size: int) -> None:
        self.owner = np.empty(size + _ALIGNMENT, np.uint8)
        start = self.owner.ctypes.data
        self.offset = -start % _ALIGNMENT
        self.address = start + self.offset
        self.bytes = self.owner[self.offset : self.offset + size]
        self._idle_references = sys.getrefcount(self.owner)

    def is_idle(self) -> bool:
        """Return whether no other array shares this memory. Every view, however derived, keeps `owner` referenced."""
        return sys.getrefcount(self.owner) == self._idle_references
