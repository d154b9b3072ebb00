"""What the loader and generated CPU code agree on. It is part of the artifact format."""

import enum

ENTRY = "hlokiln_main"
"""`void hlokiln_main(void **frame)`, in the program's object."""

LAUNCH = "hlokiln_launch"
"""The runtime object's one function. A program gets it through its frame, so the two link apart."""


class Frame(enum.IntEnum):
    """The words of a call's frame. The parameters' addresses follow them, and then the results'."""

    LAUNCH = 0
    POOL = 1
    SCRATCH = 2
    SCRATCH_STRIDE = 3
    ARENA = 4
    CONSTANTS = 5


def pool_size(threads: int) -> int:
    """The bytes of a thread pool. They start as zeros, but for the number of threads in the first word."""
    return 512 + 64 * threads
