"""Loads artifacts into this process and runs them, on the CPU or on a GPU."""
