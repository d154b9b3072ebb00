"""Fourier transforms on the CPU.

The lanes of a vector always hold independent transforms, so a butterfly needs no shuffle, and one length is as good as
another. A *round* is a kernel that takes a *block* of as many transforms as there are lanes into scratch, runs the
passes of the mixed-radix Cooley-Tukey algorithm on it, and stores it. A transform with too few neighbours to fill the
lanes is cut into two rounds of many short ones.

- `lowering.py` rebuilds an `fft` from rounds, which `rounds.py` describes and chooses by their cost.
- `tables.py` computes the roots of unity that a round reads.
- `schedule.py` emits a round as calls of the routines in `passes.py` and `transfers.py`, which compute with the complex
  vectors of `points.py`.
"""
