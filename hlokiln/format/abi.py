"""The calling convention between the loader and generated CPU code. It is a part of the artifact's format."""

import enum

ENTRY = "hlokiln_main"
"""The function that the `program` section exports: `void hlokiln_main(void **frame)`."""

LAUNCH = "hlokiln_launch"
"""The function that the `runtime` section exports, which runs a kernel on the thread pool.

A program finds the function's address in its frame, so the two sections can be linked separately.
"""


class Frame(enum.IntEnum):
    """The first 64-bit words of a call's frame. The address of each parameter follows, and then of each result."""

    LAUNCH = 0
    """The address of `hlokiln_launch`."""
    POOL = 1
    """The address of the thread pool's state."""
    SCRATCH = 2
    """The address of the first thread's scratch memory."""
    SCRATCH_STRIDE = 3
    """The number of bytes from one thread's scratch memory to the next thread's."""
    ARENA = 4
    """The address of the memory for intermediate arrays."""
    CONSTANTS = 5
    """The address of the `constants` section."""


def pool_size(threads: int) -> int:
    """Return the size in bytes of a pool's state. It starts as zeros, except that its first word holds `threads`."""
    return 512 + 64 * threads
