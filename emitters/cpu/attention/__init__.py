"""The CPU's schedule for `attention`.

A block of queries keeps its whole rows of scores in scratch, so memory is linear in the length. Each step of the
softmax is then the very operation that the module has, with its own rounding, and no sum is ever rescaled.

- `shape.py` views the operation as a batch of matrices, and chooses its tiles and blocks.
- `products.py` packs the operands, and calls the micro-kernels of `matmul`.
- `hiding.py` finds the keys that a mask hides from a whole block.
- `schedule.py` emits the loops and the softmax.
"""
