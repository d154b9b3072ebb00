"""The tables of rewrite rules for loops."""

from emitters.passes.loops.hoisting import hoist_invariants
from emitters.passes.loops.state import share_state
from emitters.passes.loops.unrolling import pair_turns, unroll_short_loop
from emitters.passes.rewrite import Rules

LOOPS: Rules = {"while": [share_state, hoist_invariants, unroll_short_loop]}
PAIRED_TURNS: Rules = {"while": [pair_turns]}
"""This hides a loop's counter behind a barrier, so it waits until the other rules have finished with the loop."""
