"""The CPU's sorts, all of which are stable.

`schedule.py` loops over the rows, and `parts.py` shares a long row among threads. A comparator that orders keys goes to
`keyed.py`, which chooses among `network.py`, `radix.py` and `tally.py`. Any other goes to `merge.py`.
"""
