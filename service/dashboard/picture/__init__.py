"""The picture of an artifact's kernels."""
