"""Each module here is one family of operations. Its `cases()` yields the `Case`s that the sweep times."""
