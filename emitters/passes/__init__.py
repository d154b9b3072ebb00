"""Passes from a verified module to simple HLO, which is all that planning has to understand."""
