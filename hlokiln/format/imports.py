"""An artifact's imports: the library functions and callbacks that its code calls, which a loader must bind."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple


class ImportedArray(NamedTuple):
    """An operand or a result of an import. One whose `dtype` is "token" has no memory, and gets no address.

    Elements of 2 or 4 bits are packed as XLA packs them: several to a byte, the first in the lowest bits.
    """

    dtype: str
    shape: tuple[int, ...]
    major_to_minor: tuple[int, ...]


class Import(NamedTuple):
    """A call through XLA's foreign function interface, with all that is known about it before it runs."""

    target: str
    attributes: str
    """The text of an MLIR dictionary, such as `{uplo = 76 : ui8}`."""
    operands: tuple[ImportedArray, ...]
    results: tuple[ImportedArray, ...]
    has_side_effect: bool
    aliases: tuple[tuple[int, int], ...] = ()
    """Pairs of a result's number and the number of the operand whose memory it has."""


def elements_per_byte(dtype: str) -> int:
    """Return how many elements of an import's array are packed into a byte, or zero if that type is not packed."""
    return {"s2": 4, "u2": 4, "s4": 2, "u4": 2, "f4e2m1fn": 2}.get(dtype, 0)


def to_manifest(imports: Sequence[Import]) -> list[dict[str, Any]]:
    def arrays(listed: Sequence[ImportedArray]) -> list[dict[str, Any]]:
        return [array._asdict() for array in listed]

    return [{**each._asdict(), "operands": arrays(each.operands), "results": arrays(each.results)} for each in imports]


def of_manifest(manifest: Mapping[str, Any]) -> list[Import]:
    """Return the imports that a manifest lists, in the order of the table that the code indexes."""

    def arrays(listed: Sequence[Mapping[str, Any]]) -> tuple[ImportedArray, ...]:
        return tuple(ImportedArray(x["dtype"], tuple(x["shape"]), tuple(x["major_to_minor"])) for x in listed)

    def call(x: Mapping[str, Any]) -> Import:
        operands, results, aliases = arrays(x["operands"]), arrays(x["results"]), map(tuple, x.get("aliases", ()))
        return Import(x["target"], x["attributes"], operands, results, x["has_side_effect"], tuple(aliases))

    return [call(each) for each in manifest.get("imports", ())]
