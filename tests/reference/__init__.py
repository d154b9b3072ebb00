"""A slow, plain NumPy evaluator of HLO modules, which the tests compare the compiler with.

It is written from HLO's operation semantics, and shares only the expansions of compound operations with the compiler.
"""

from tests.reference.evaluator import evaluate

__all__ = ["evaluate"]
