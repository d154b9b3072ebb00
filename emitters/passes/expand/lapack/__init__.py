"""Computes JAX's calls to LAPACK in line, where the matrices are so small that the call would be most of the work.

`routines.py` knows each call's interface, `costs.py` decides whether to inline it, `algorithms.py` has the arithmetic
of one matrix, and `batches.py` runs that arithmetic on a batch, with a matrix in each lane.
"""

from emitters.passes.expand.lapack.routines import expand_if_small

__all__ = ["expand_if_small"]
