"""The front end for PyTorch, which lowers a functional graph of ATen operators to HLO.

`interpreter.py` walks the graph and applies the rules in `operators/`, which fill the table in `table.py`. PyTorch
first rewrites every other operator into those, by the decompositions that `decomposing.py` chooses.
"""

from emitters.aten import operators  # noqa: F401  Importing the rules fills the table.
from emitters.aten.decomposing import decompositions
from emitters.aten.elements import ELEMENTS
from emitters.aten.interpreter import Evaluated, draws_random_numbers, evaluate, why_unsupported
from emitters.aten.strides import strided
from emitters.aten.table import Check

__all__ = [
    "ELEMENTS",
    "Check",
    "Evaluated",
    "decompositions",
    "draws_random_numbers",
    "evaluate",
    "strided",
    "why_unsupported",
]
