"""A reducer, a map and a scatter's combiner that have a loop inside, for every back end."""

import numpy as np

# Euclid's algorithm: a loop over a tuple.
_GCD = """
more { s = (s32[], s32[]) parameter(0)  b = s32[] get-tuple-element(s), index=1  zero = s32[] constant(0)
  ROOT go = pred[] compare(b, zero), direction=NE }
step { s = (s32[], s32[]) parameter(0)  a = s32[] get-tuple-element(s), index=0  b = s32[] get-tuple-element(s), index=1
  r = s32[] remainder(a, b)  ROOT t = (s32[], s32[]) tuple(b, r) }
gcd { a = s32[] parameter(0)  b = s32[] parameter(1)  s = (s32[], s32[]) tuple(a, b)
  w = (s32[], s32[]) while(s), condition=more, body=step  ROOT g = s32[] get-tuple-element(w), index=0 }
"""


def gcd_module(rows):
    return f"""{_GCD} ENTRY e {{
      x = s32[{rows},37] parameter(0)  zero = s32[] constant(0)  at = s32[{rows}] parameter(1)
      by_row = s32[{rows}] reduce(x, zero), dimensions={{1}}, to_apply=gcd
      flipped = s32[{rows},37] reverse(x), dimensions={{0}}
      pairs = s32[{rows},37] map(x, flipped), dimensions={{0,1}}, to_apply=gcd
      empty = s32[4,37] broadcast(zero), dimensions={{}}
      bins = s32[4,37] scatter(empty, at, x), update_window_dims={{1}}, inserted_window_dims={{0}},
        scatter_dims_to_operand_dims={{0}}, index_vector_dim=1, to_apply=gcd
      ROOT t = (s32[{rows}], s32[{rows},37], s32[4,37]) tuple(by_row, pairs, bins)
    }}"""


def assert_gcds(run, rows):
    at = np.arange(rows, dtype=np.int32) % 4
    x = (np.random.default_rng(0).integers(1, 50, (rows, 37)) * (at[:, None] + 2)).astype(np.int32)
    by_row, pairs, bins = run(x, at)
    np.testing.assert_array_equal(by_row, np.gcd.reduce(x, 1))
    np.testing.assert_array_equal(pairs, np.gcd(x, x[::-1]))
    np.testing.assert_array_equal(bins, [np.gcd.reduce(x[at == n]) for n in range(4)])
