"""Passes over `while` loops. In flat HLO, a loop has one operand, one parameter and one result for each array."""
