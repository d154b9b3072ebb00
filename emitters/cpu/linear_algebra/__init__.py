"""Dense linear algebra on real matrices, as routines that take every size and stride at run time.

`panels.py` has the data layout that they all share, and `routine_sets.py` declares them. `blocks.py` and
`elimination.py` have the inner loops, and `relay.py` lets threads share one factorisation. Each algorithm has a file
of its own, and `schedule.py` emits the kernels that call them.
"""
