"""The CPU's schedule for `matmul`, the one operation that dots and convolutions are both rewritten to.

The result is computed a register tile at a time by a micro-kernel. The left operand is never packed: the micro-kernel
reads its elements from wherever they lie, which for a convolution may be the padded image itself. The right operand is
read in place too where that is cheaper. Otherwise the elemental emitter packs it, so whatever transposes, converts or
computes it is fused into the packing.

These files rewrite HLO, so that the schedule is given the form that it computes fastest:

- `lowering.py` has the tables of rules, and chooses the layout of a convolution or a narrow dot.
- `convolutions.py` and `depthwise.py` have the forms of wide and of depthwise layers, and of their filters' gradients.
- `parts.py` cuts the long sum of such a gradient into parts.
- `row_pairs.py` shares the loads of a large filter between two rows of its output.
- `left_operand.py` copies a transposed left operand.
- `words.py` multiplies narrow integers and bf16 two or four at a time.
- `prepacking.py` packs weights that do not change, and `narrow_weights.py` finds their narrowest form.
- `weights.py` recognises prepacked and narrow weights, and `weight_rules.py` makes them the right operand.
- `packed_filters.py` has the layout for a filter that stays the same from call to call.

These are the schedule:

- `product.py` views the operands as matrices.
- `microkernel.py` emits the innermost loops.
- `computed_tile.py` emits them for narrow weights and few rows, with the loops of `steps.py`.
- `tiles.py` chooses the register tile, and whether to pack.
- `blocking.py` chooses the size of the blocks that stay in cache.
- `panels.py` packs the right operand, or finds it in memory.
- `prefetching.py` chooses what is prefetched meanwhile.
- `margins.py` lets the tiles at the edges of an image skip its padding.
- `epilogue.py` applies the fused elementwise work to each tile.
- `schedule.py` emits the loops around the micro-kernel.
- `lanewise.py` is a schedule of its own, for the batch of inner products that a depthwise layer becomes.
"""
