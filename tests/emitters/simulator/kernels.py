"""Runs small kernels that are written in PTX by hand."""

import numpy as np

from emitters.simulator import Counts
from emitters.simulator.interpreter import Program
from emitters.simulator.threads import Grid
from hlokiln.runtime.memory import AlignedBuffer


def kernel(body, arrays):
    """Return the PTX of a kernel whose `body` finds its arrays' addresses in %a0, %a1 and so on.

    %t is the thread's number, %t64 is the same in 64 bits, and %s is the address of 4,096 bytes of shared memory.
    """
    parameters = ", ".join(f".param .u64 array{n}" for n in range(arrays))
    loads = " ".join(f"ld.param.b64 %a{n}, [array{n}];" for n in range(arrays))
    return f""".version 8.1
    .target sm_90
    .address_size 64
    .visible .entry k({parameters}) {{
    .reg .pred %p<9>; .reg .b16 %h<9>; .reg .b32 %r<20>, %t; .reg .b64 %d<9>, %a<9>, %t64, %s;
    .shared .align 16 .b8 tile[4096];
    {loads} mov.u32 %t, %tid.x; cvt.u64.u32 %t64, %t; mov.b64 %s, tile;
    {body}
    ret; }}"""


def element(register, base, size):
    """Return the instruction that points `register` at this thread's `size` bytes of the array at `base`."""
    return f"mad.lo.u64 {register}, %t64, {size}, {base};"


def run(body, *arrays, threads=32, blocks=1, reverse=False):
    """Run a kernel on `arrays`, which it changes in place, and return its counts."""
    buffers, counts = [AlignedBuffer(array.nbytes + 64) for array in arrays], Counts()
    starts = [buffer.bytes[-buffer.address % 128 :][: array.nbytes] for buffer, array in zip(buffers, arrays)]
    for start, array in zip(starts, arrays):
        start[:] = array.ravel().view(np.uint8)
    ranges = [(start.ctypes.data, start.size) for start in starts]
    addresses = [address for address, _ in ranges]
    Program(kernel(body, len(arrays))).launch(
        "k", Grid(blocks, threads), addresses, ranges, reverse=reverse, counts=counts
    )
    for start, array in zip(starts, arrays):
        array[...] = start.view(array.dtype).reshape(array.shape)
    return counts
