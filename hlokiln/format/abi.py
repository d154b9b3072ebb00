"""The calling convention between the loader and generated CPU code. It is a part of the artifact's format."""

import enum

ENTRY = "hlokiln_main"
"""The function that the `program` section exports: `void hlokiln_main(void **frame)`."""

HOSTED_ENTRY = "hlokiln_main_hosted"
"""A second entry, in a program that has loops or imports: `intptr_t hlokiln_main_hosted(void **frame, void **host)`.

It returns zero, or else the first other status that a call to the host returned. `hlokiln_main` calls it with no host,
so a loader that knows nothing of hosts can still run a program that has no imports.
"""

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


class HostWord(enum.IntEnum):
    """The first 64-bit words at `host`. What follows them is the loader's own."""

    POLL = 0
    """The address of `intptr_t poll(void **host)`, which loops call now and then. Any status but zero stops them."""
    IMPORTS = 1
    """The address of a table with the address of an entry for each import.

    An entry starts with the address of `intptr_t call(void *entry, void **arrays, void **host)`, where `arrays` has the
    address of each operand and then of each result.
    """


class PoolWord(enum.IntEnum):
    """The 64-bit words of a pool's state that the loader sets. The rest starts as zeros.

    The last two are zero for a pool with threads of its own. Only an artifact whose manifest says `borrows_threads`
    reads them, and it then runs its parallel kernels on an OpenMP runtime's threads.
    """

    THREADS = 0
    """The number of threads, counting the caller."""
    PARALLEL = 4
    """The address of `GOMP_parallel`."""
    THREAD_NUMBER = 5
    """The address of `omp_get_thread_num`."""


def pool_size(threads: int) -> int:
    """Return the size in bytes of a pool's state."""
    return 512 + 64 * threads
