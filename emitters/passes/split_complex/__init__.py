"""Replaces each complex value with two real arrays, so that no later pass or kernel knows about complex numbers.

`split.py` is the pass. It builds elementwise operations with `arithmetic.py` and `functions.py`, which get their extra
precision from `double_double.py` and `precise_log.py`. `interleaving.py` removes the copies that would split an array
only to join it again.
"""

from emitters.passes.split_complex.interleaving import INTERLEAVING
from emitters.passes.split_complex.split import split_complex

__all__ = ["INTERLEAVING", "split_complex"]
