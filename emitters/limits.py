"""How large a module may be. Within these limits compile time and memory grow linearly; past one, it is refused."""

SOURCE_BYTES = 1 << 30
"""The most bytes of a module as text, JSON or a binary proto, after decompression.

A constant takes about five times as many bytes in JSON.
"""

INSTRUCTIONS = 500_000
"""The most instructions in a module, counted as written and again with each computation copied for each caller."""

RANK = 32
"""The most dimensions of an array."""

TUPLE_DEPTH = 32
"""The deepest that tuples may nest inside tuples."""

TUPLE_ELEMENTS = 100_000
"""The most elements in one tuple, including the elements of the tuples inside it."""

NESTING = 32
"""The deepest that loops, branches and reducers may nest. `call` and `fusion` are inlined, so they do not count."""

ARRAY_BYTES = 1 << 40
"""The most bytes in one array, even an array that is never stored.

Strides, paddings and window sizes have the same limit, so that no index overflows.
"""

ARENA_BYTES = 64 << 30
"""The most bytes of intermediate arrays that one call may hold at once."""
