"""Runs GPU artifacts: the launch plan, the loader that walks it, and the CUDA driver under that."""
