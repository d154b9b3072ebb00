"""Searches and filters the entries of a Redis store.

A script that visits every entry takes about 2 µs for each, and Redis serves no other client meanwhile. So redis.lua
keeps what a search needs in columns: strings with a row for each entry. A node downloads the few columns that a
selection uses, and filters and sorts them itself.
"""

from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from hlokiln.names import EAGER_OPERATIONS
from service.cache.stores.base import Selection
from service.common.concurrency import sized_call

# These describe the layout that redis.lua writes.
_KEY_BYTES = 65
_TYPES = {"target": "S16", "size": "<f8", "hits": "<f8", "used": "<f8"}
_NAME_END, _ROW_END = "\0\xfe", "\xff"

_SAMPLE_STRIDE = 64
_SAMPLE_MARGIN = 64


class Survey(NamedTuple):
    """What the step `survey` of redis.lua reports about the columns, for one selection."""

    pages: int
    """The number of strings that the column of names is split into."""
    keyed_rows: Sequence[int]
    """The rows whose keys begin with the search."""
    pinned_rows: Sequence[int]


async def search(
    send: Callable[..., Awaitable[list[Any]]], prefix: str, survey: Survey, selection: Selection, skip: int, count: int
) -> tuple[list[str], int, int]:
    """Return the keys on one page of a selection, the selection's size, and the number of entries that it folds."""
    used = [column for column in _TYPES if column == selection.sort or (column == "target" and selection.target)]
    # The names are read first. Columns only grow, so the others then have at least as many rows.
    strings = [*(f"names:{page}" for page in range(survey.pages)), *used]
    replies = [reply or b"" for reply in await send(*(("GET", f"{prefix}:columns:{each}") for each in strings))]
    names = b"".join(replies[: survey.pages])
    columns = {column: np.frombuffer(data, _TYPES[column]) for column, data in zip(used, replies[survey.pages :])}
    choose = partial(_choose, names, columns, survey, selection, skip, count)
    rows, total, folded = await sized_call(len(names), choose)
    spans = [(row * _KEY_BYTES + 1, (row + 1) * _KEY_BYTES - 1) for row in rows]
    keys = await send(*(("GETRANGE", f"{prefix}:columns:key", *span) for span in spans))
    return [key.rstrip(b"\0").decode() for key in keys], total, folded


def _choose(
    names: bytes, columns: dict[str, NDArray[Any]], survey: Survey, selection: Selection, skip: int, count: int
) -> tuple[list[int], int, int]:
    """Return the rows on one page of a selection, the selection's size, and the number of rows that it folds."""
    # Latin-1 makes a character of each byte, and Python searches and compares such text faster than it does bytes.
    lines = names.decode("latin-1").split(_ROW_END)[:-1]
    sought = selection.search.casefold().encode().decode("latin-1") or _NAME_END  # Only a free row has no name.
    chosen = np.frombuffer(bytearray([sought in line for line in lines]), bool)
    chosen |= _mask(survey.keyed_rows, len(lines))
    if selection.only_pinned:
        chosen &= _mask(survey.pinned_rows, len(lines))
    if selection.target:
        chosen &= columns["target"][: len(lines)] == selection.target.encode()
    rows = matches = np.flatnonzero(chosen)
    if selection.folds:
        eager = EAGER_OPERATIONS + _NAME_END
        rows = rows[np.array([not lines[row].startswith(eager) for row in rows.tolist()], bool)]

    if selection.sort == "name":
        values = np.array(lines, object)[rows]
    elif selection.sort == "target":
        targets = columns["target"][rows].tolist()
        values = np.array([f"{target.decode()}\0{lines[row]}" for target, row in zip(targets, rows.tolist())], object)
    else:
        values = columns[selection.sort][rows]
    start, stop = min(skip, len(rows)), min(skip + count, len(rows))
    if selection.descending:
        page = _ranked(values, len(rows) - stop, len(rows) - start)[::-1]
    else:
        page = _ranked(values, start, stop)
    return rows[page].tolist(), len(rows), len(matches) - len(rows)


def _mask(rows: Sequence[int], length: int) -> NDArray[np.bool_]:
    return np.isin(np.arange(length), np.array(rows, int))


def _ranked(values: NDArray[Any], start: int, stop: int) -> NDArray[np.intp]:
    """Return `argsort(values, kind="stable")[start:stop]`, without sorting the values that are far from that range.

    As in Floyd and Rivest's selection, a sorted sample gives two bounds that almost always enclose the range.
    """
    sample = np.sort(values[::_SAMPLE_STRIDE])
    low, high = start // _SAMPLE_STRIDE - _SAMPLE_MARGIN, stop // _SAMPLE_STRIDE + _SAMPLE_MARGIN
    nowhere = np.zeros(len(values), bool)
    # Each bound is a slice, because NumPy would drop trailing zero bytes from a lone string.
    below = values < sample[low : low + 1] if low > 0 else nowhere
    above = values > sample[high : high + 1] if high < len(sample) else nowhere
    if below.sum() > start or above.sum() > len(values) - stop:
        below = above = nowhere
    near, skipped = np.flatnonzero(~(below | above)), below.sum()
    return near[np.argsort(values[near], kind="stable")[start - skipped : stop - skipped]]
