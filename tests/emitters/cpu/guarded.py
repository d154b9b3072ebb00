"""Runs random modules with an inaccessible page directly before or after every buffer, so that an overrun crashes.

Run it as `python -m tests.emitters.cpu.guarded SEED...`. It prints each seed before running it. With `--networks`
before the seeds, the modules are convolutional networks, and with `--short-rows` they work on many short rows.
"""

import ctypes
import mmap
import sys

import numpy as np

import hlokiln.runtime.executable
from hlokiln.runtime.memory import AlignedBuffer
from tests.differential.compare import RUNNABLE_TARGETS, compiler_mismatch
from tests.differential.generator import generate
from tests.differential.networks import generate_network
from tests.differential.short_rows import generate_short_rows
from tests.emitters.cpu.emulation import emulated

PAGE = mmap.PAGESIZE
GENERATORS = {"--networks": generate_network, "--short-rows": generate_short_rows}


def guard(at_end):
    """Make the loader allocate its buffers against a guard page, at their end or their start, and return their type."""

    class GuardedBuffer(AlignedBuffer):
        def __init__(self, size):
            inside = -(-size // PAGE) * PAGE
            self.owner = np.frombuffer(mmap.mmap(-1, inside + 2 * PAGE), np.uint8)
            self.owner[:] = 0xA5
            start = self.owner.ctypes.data
            for page in (start, start + PAGE + inside):
                assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(page), PAGE, 0) == 0
            self.offset = PAGE + (inside - size) * at_end
            self.address, self.bytes = start + self.offset, self.owner[self.offset : self.offset + size]

        def is_idle(self):
            return False

    hlokiln.runtime.executable.AlignedBuffer = GuardedBuffer
    return GuardedBuffer


def guarded_copy(array, buffer_type):
    """Return a copy of `array` in a buffer of `buffer_type`."""
    buffer = buffer_type(array.nbytes)
    copy = np.ndarray(array.shape, array.dtype, buffer.owner, buffer.offset)
    copy[...] = array
    return copy


class Guarded(np.ndarray):
    """An argument that is copied into a guarded buffer. The differential test passes each argument's `copy()`."""

    def copy(self):
        return guarded_copy(self, hlokiln.runtime.executable.AlignedBuffer)


if __name__ == "__main__":
    generator = GENERATORS.get(sys.argv[1], generate)
    are_networks = generator is generate_network
    targets = list(dict.fromkeys([*RUNNABLE_TARGETS, *["x86-64-v4"] * are_networks]))
    for seed in map(int, sys.argv[1 + (generator is not generate) :]):
        print(seed, flush=True)
        guard(at_end=seed % 3 > 0)
        case = generator(seed)
        case = case._replace(arguments=[np.asarray(x).view(Guarded) for x in case.arguments])
        with emulated(targets[seed // 3 % len(targets)]) as target:
            problem = compiler_mismatch(case, target)
        assert problem is None, problem
