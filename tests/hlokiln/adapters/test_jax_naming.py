"""The place that hlokiln's messages give for a module."""

import inspect

from hlokiln.adapters.jax import naming


def test_the_calling_place_is_the_users_line_and_not_one_of_hlokilns():
    place, line = naming.calling_place(None), inspect.currentframe().f_lineno
    assert place == f"a module ({__file__}:{line})"
