"""Replaces each complex value with two real arrays, so that no later stage knows about complex numbers."""

from emitters.passes.split_complex.split import split_complex

__all__ = ["split_complex"]
