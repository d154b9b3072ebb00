"""Differential tests: random modules are compiled and run, and compared with the evaluator in `tests/reference`.

`generator.py` builds modules from the families of operations in `pointwise.py`, `movement.py` and `reductions.py`, and
`gradients.py` has JAX differentiate random networks. `search.py` runs either for as long as it is told to.
"""
