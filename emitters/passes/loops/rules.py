"""The tables of rewrite rules for loops."""

from emitters.passes.loops.hoisting import hoist_invariants
from emitters.passes.loops.layout import transpose_invariant_matrices
from emitters.passes.loops.stacks import skip_filling_stacks
from emitters.passes.loops.state import share_state
from emitters.passes.loops.unrolling import pair_turns, unroll_short_loop
from emitters.passes.rewrite import Rules

LOOPS: Rules = {"while": [share_state, hoist_invariants, unroll_short_loop]}
LATE_LOOPS: Rules = {"while": [transpose_invariant_matrices, skip_filling_stacks, pair_turns]}
"""These need the guards to be gone from the indices, and the last hides the loop's counter from all other rules."""
