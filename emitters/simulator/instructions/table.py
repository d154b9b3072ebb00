"""The table of instructions. A definition matches a whole mnemonic, so an unknown modifier is refused too."""

import functools
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

DTYPES: dict[str, np.dtype[Any]] = {
    "pred": np.dtype(bool),
    **{f"{kind}{8 * size}": np.dtype(f"{'ui'[kind == 's']}{size}") for kind in "bus" for size in (1, 2, 4, 8)},
    **{f"f{8 * size}": np.dtype(f"f{size}") for size in (2, 4, 8)},
    "bf16": np.dtype("u2"),
    **dict.fromkeys(["f16x2", "bf16x2", "tf32"], np.dtype("u4")),
}
"""How a value of each of PTX's types is held. The float types that NumPy lacks are held as their bits."""

# These match the types of a kind, as one group of a pattern.
INTEGER = "([us](?:16|32|64))"
BITS = "(b(?:16|32|64))"
SCALAR = "([bus](?:8|16|32|64)|f32|f64)"

Shape: TypeAlias = tuple[int, ...]
"""The number of members in each of an instruction's operands."""


class Form(NamedTuple):
    """What an instruction does. `function` takes an array for each operand, and returns the results' arrays."""

    results: Sequence[str]
    """The type of each result. The members of a vector count separately, here and in `operands`."""
    operands: Sequence[str]
    function: Callable[..., Any]
    has_context: bool = False
    """If so, the function first takes the `Memory` and the threads' ids, and always returns a sequence of results."""
    reads_parameter: bool = False
    carry_in: bool = False
    """If so, the carry flag follows the operands."""
    carry_out: bool = False
    """If so, the carry flag follows the results."""


_Definition: TypeAlias = Callable[..., Form]
_DEFINITIONS: list[tuple[re.Pattern[str], _Definition]] = []


def defines(pattern: str) -> Callable[[_Definition], _Definition]:
    """Register a function that takes a `Shape` and the groups of `pattern`. In a pattern, a dot is only a dot."""

    def register(definition: _Definition) -> _Definition:
        _DEFINITIONS.append((re.compile(pattern.replace(".", r"\.")), definition))
        return definition

    return register


@functools.cache
def form(mnemonic: str, shape: Shape) -> Form:
    """Return the meaning of an instruction, or raise `ValueError` if the table lacks it."""
    for pattern, definition in _DEFINITIONS:
        if match := pattern.fullmatch(mnemonic):
            return definition(shape, *match.groups())
    raise ValueError(f"no definition matches {mnemonic}")


def alike(type: str, count: int, function: Callable[..., Any]) -> Form:
    """Return the form of an instruction whose result and `count` operands all have one type."""
    return Form([type], [type] * count, function)


def bits_of(type: str) -> int:
    return 8 * DTYPES[type].itemsize
