"""The GPU's code for `matmul`, the one operation that dots and convolutions are both rewritten to.

lowering.py       rewrite rules that choose the operands' types, and split long sums
convolutions.py   the layout of a convolution's operands
product.py        a `matmul` as two operands and an epilogue
schedule.py       the choice of a tile, and the pipeline in which a block computes it
multipliers.py    how a block's threads share a tile, on tensor cores or by multiply-adds
direct.py         products too small for a tile
"""
