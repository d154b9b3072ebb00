"""Computes JAX's calls to LAPACK with our own code, where that is faster than the library.

`routines.py` knows each call's interface, and `costs.py` decides how to compute it. For tiny matrices, `algorithms.py`
has the unrolled arithmetic of one, and `batches.py` runs that on a batch, with a matrix in each lane. `blocked.py`
gives larger ones to the CPU's routines.
"""

from emitters.passes.expand.lapack.routines import expand_if_faster

__all__ = ["expand_if_faster"]
