"""The CPU's schedule for `matmul`, the one operation that dots and convolutions are both rewritten to.

The result is computed a register tile at a time by the micro-kernel. The left operand is never packed: the micro-kernel
broadcasts its elements from wherever they lie, which for a convolution is the padded image itself. The right operand is
packed a block at a time by the elemental emitter, so whatever transposes, converts or computes it is fused into the
packing.

- `product.py` views the operands as matrices.
- `microkernel.py` chooses the register tile and emits the innermost loops.
- `blocking.py` chooses the size of the blocks that stay in cache.
- `schedule.py` emits the loops around the micro-kernel.
"""
