"""Runs GPU artifacts. The loader follows an artifact's launch plan on a `Device`: the CUDA driver or a simulator."""
