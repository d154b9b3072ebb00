"""Finds attention in HLO, and replaces it with the internal `attention`, which never stores the matrix of scores.

No fixed pattern is matched, because every library writes attention differently. Instead, all that is computed from a
product is traced as scalar expressions, through whatever reshapes and transposes lie between the steps. If that turns
out to be a softmax and a second product, the expressions become the computations that the operation calls.

- `digits.py` follows the elements of an array through reshapes and transposes.
- `expressions.py` builds the scalar expressions.
- `tracing.py` follows a product's result to the reductions and the products that use it.
- `axes.py` views the traced arrays in the dimensions of a fused operation.
- `softmax.py` decides whether a trace is attention, and builds the operation.
- `gradient.py` does the same for its gradient.
- `fuse.py` is the pass.
"""
