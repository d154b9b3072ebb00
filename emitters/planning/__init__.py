"""From simple HLO to a plan: fusion into kernels, their order, and their buffers."""
