"""Searches and filters the entries of a Redis store.

A script that visits every entry takes about 2 µs for each, and Redis serves no other client meanwhile. So redis.lua
keeps what a search needs in columns: strings with a row for each entry. A node downloads the few columns that a
selection uses, and filters and sorts them with NumPy, which takes no Python step for each entry.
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
_NAME_END, _ROW_END = b"\0\xfe", b"\xff"

_WORD_BYTES = 8
_LEADING_BYTES = np.array([(1 << 64) - (1 << 8 * (_WORD_BYTES - count)) for count in range(_WORD_BYTES + 1)], np.uint64)
"""Item n is the mask that keeps the first n bytes of a big-endian word."""

_Rows = NDArray[np.intp]
_Digit = Callable[[_Rows], NDArray[Any]]
"""Returns one number for each of some rows. Rows are ordered by a list of digits, the most significant first."""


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
    if not survey.pages:
        return [], 0, 0
    used = [column for column in _TYPES if column == selection.sort or (column == "target" and selection.target)]
    strings = [*(f"names:{page}" for page in range(survey.pages)), *used]
    (replies,) = await send(("MGET", *(f"{prefix}:columns:{each}" for each in strings)))
    replies = [reply or b"" for reply in replies]
    names = b"".join(replies[: survey.pages])
    columns = {column: np.frombuffer(data, _TYPES[column]) for column, data in zip(used, replies[survey.pages :])}
    choose = partial(_choose, names, columns, survey, selection, skip, count)
    rows, total, folded = await sized_call(len(names), choose)
    spans = [(row * _KEY_BYTES + 1, (row + 1) * _KEY_BYTES - 1) for row in rows]
    keys = await send(*(("GETRANGE", f"{prefix}:columns:key", *span) for span in spans))
    return [key.rstrip(b"\0").decode() for key in keys], total, folded


class _Names:
    """The column of names. A row is empty, or has its entry's name and its twins', each with an end mark."""

    def __init__(self, column: bytes) -> None:
        # The padding lets a word be read at any position, and a comparison fail before it runs off the end.
        padded = column + _ROW_END * _WORD_BYTES
        self._bytes = np.frombuffer(padded, np.uint8)
        self._words = np.ndarray(len(column) + 1, ">u8", padded, strides=(1,))
        self._ends = np.flatnonzero(self._bytes[: len(column)] == ord(_ROW_END))
        self._starts = np.append(0, self._ends + 1)[:-1]

    def __len__(self) -> int:
        return len(self._ends)

    def containing(self, text: bytes) -> _Rows:
        if not text:
            return np.flatnonzero(self._ends > self._starts)
        return np.searchsorted(self._ends, self._matches(np.flatnonzero(self._bytes == text[0]), text))

    def named(self, name: bytes) -> _Rows:
        return np.searchsorted(self._ends, self._matches(self._starts, name + _NAME_END))

    def digits(self) -> list[_Digit]:
        longest = int((self._ends - self._starts).max(initial=0))
        return [partial(self._word, offset) for offset in range(0, longest, _WORD_BYTES)]

    def _matches(self, positions: _Rows, text: bytes) -> _Rows:
        """Return those of the positions at which the text begins."""
        for offset, byte in enumerate(text):
            if len(positions):
                positions = positions[self._bytes[offset:][positions] == byte]
        return positions

    def _word(self, offset: int, rows: _Rows) -> NDArray[np.uint64]:
        """Return the 8 bytes at an offset into each row as a number, with zeros for those past the row's end."""
        ends = self._ends[rows]
        positions = np.minimum(self._starts[rows] + offset, ends)
        word: NDArray[np.uint64] = self._words[positions] & _LEADING_BYTES[np.minimum(ends - positions, _WORD_BYTES)]
        return word


def _choose(
    column: bytes, columns: dict[str, NDArray[Any]], survey: Survey, selection: Selection, skip: int, count: int
) -> tuple[list[int], int, int]:
    """Return the rows on one page of a selection, the selection's size, and the number of rows that it folds."""
    names = _Names(column)

    def mask(rows: Sequence[int] | _Rows) -> NDArray[np.bool_]:
        return np.bincount(np.asarray(rows, np.intp), minlength=len(names))[: len(names)] > 0

    chosen = mask(names.containing(selection.search.casefold().encode())) | mask(survey.keyed_rows)
    if selection.only_pinned:
        chosen &= mask(survey.pinned_rows)
    if selection.target:
        chosen &= columns["target"][: len(names)] == selection.target.encode()
    rows = np.flatnonzero(chosen & ~mask(names.named(EAGER_OPERATIONS.encode())) if selection.folds else chosen)

    digits: list[_Digit]
    if selection.sort == "name":
        digits = names.digits()
    elif selection.sort == "target":
        digits = [*(half.__getitem__ for half in columns["target"].view(">u8").reshape(-1, 2).T), *names.digits()]
    else:
        digits = [columns[selection.sort].__getitem__]
    start, stop = (len(rows) - skip - count, len(rows) - skip) if selection.descending else (skip, skip + count)
    page = rows[_lowest(rows, digits, stop) & ~_lowest(rows, digits, start)]
    page = page[np.lexsort([page, *(digit(page) for digit in reversed(digits))])]
    return page.tolist()[:: -1 if selection.descending else 1], len(rows), int(chosen.sum()) - len(rows)


def _lowest(rows: _Rows, digits: list[_Digit], count: int) -> NDArray[np.bool_]:
    """Return which of the rows are the first `count` in order. This is a radix selection, so it sorts nothing."""
    if not 0 < count < len(rows):
        return np.full(len(rows), count > 0)
    lowest, tied = np.zeros(len(rows), bool), np.arange(len(rows))
    for digit in digits:
        values = digit(rows[tied])
        bound = np.partition(values, count)[count]
        below = tied[values < bound]
        lowest[below] = True
        count, tied = count - len(below), tied[values == bound]
    lowest[tied[:count]] = True
    return lowest
