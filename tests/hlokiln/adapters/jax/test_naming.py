"""The place that hlokiln's messages give for a module."""

import inspect
from concurrent.futures import ThreadPoolExecutor

from jax._src import source_info_util

from hlokiln.adapters.jax import naming


def test_the_calling_place_is_the_users_line_and_not_one_of_hlokilns():
    place, line = naming.calling_place(None), inspect.currentframe().f_lineno
    assert place == f"a module ({__file__}:{line})"


def test_the_calling_place_is_found_while_jax_replays_an_equation_of_its_own():
    with ThreadPoolExecutor(1) as pool:  # That thread's stack has no line of the user's.
        recorded = pool.submit(source_info_util.current).result()
    with source_info_util.user_context(recorded.traceback):
        place, line = naming.calling_place(None), inspect.currentframe().f_lineno
    assert place == f"a module ({__file__}:{line})"
