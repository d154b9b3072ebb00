"""The CPU's sorts, all of which are stable.

`schedule.py` loops over the rows, and `parts.py` shares a long row among threads. A comparator that orders keys goes to
`keyed.py`, which has the routines of `network.py` and `radix.py` to choose from. Any other goes to `merge.py`.
"""
