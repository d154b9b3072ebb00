"""Replaces each complex value with two real arrays, so that no later pass or kernel knows about complex numbers.

`split.py` is the pass. It builds elementwise operations with `arithmetic.py` and `functions.py`, which get their extra
precision from `double_double.py` and `precise_log.py`.
"""

from emitters.passes.split_complex.split import split_complex

__all__ = ["split_complex"]
