"""HLO's element types and elementwise operations in the kernel IR."""
