"""The CPU's schedules for `attention` and `attention-gradient`.

A block of queries keeps its whole rows of scores in scratch, so memory is linear in the length. Each step of the
softmax is then the very operation that the module has, with its own rounding, and no sum is ever rescaled.

- `shape.py` views an operation as a batch of matrices, and chooses its tiles and blocks.
- `products.py` keeps matrices in scratch, and multiplies them with the micro-kernels of `matmul`.
- `reductions.py` finds the sum, the peak or the largest magnitude of many vectors.
- `block.py` has the loops over a block of queries, and moves its operands and results.
- `hiding.py` finds the keys that a mask hides from a whole block.
- `forward.py` and `gradient.py` are the two schedules.
"""
