"""Turns MLIR's diagnostics into refusals that begin with a line and a column, as the other readers' do."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from jaxlib import version
from jaxlib.mlir import ir

from emitters.hlo.refusals import brief, in_text, located
from hlokiln.errors import MalformedModule, ModuleError, TextPlace, UnsupportedModule

_LONGEST_CAUSE = 500
# MLIR gives the text that it parses the file name "-". Other files are named by debug info.
_OWN_LOCATION = re.compile(r'loc\("-":([1-9]\d*):(\d+)\)')
_FIRST_ERROR = re.compile(r"(?:[A-Z_]+: )?(?:(?:-:([1-9]\d*):(\d+)|.*?): error: )?(?:[A-Z_]+: )?(.*)")
_UNKNOWN_OPERATION = re.compile(r"is unknown|unregistered (operation|dialect)|not found for custom op")
_ELIDED_CONSTANT = (
    "the constant's values were left out when the module was written: its dense_resource is elided, or missing from "
    "the table at the end. Print the module without large_elements_limit or --mlir-elide-*, or send its bytecode"
)
_OTHER_RELEASE = f"too new for jaxlib {version.__version__}, which reads StableHLO here"


def place(location: Any) -> TextPlace | None:
    """Return the place of an `ir.Location`, or None if the location is not in the module's text."""
    found = _OWN_LOCATION.fullmatch(str(location))
    return TextPlace(int(found[1]), int(found[2])) if found else None


def syntax_error(error: Any) -> ModuleError:
    """Return the refusal for the `ir.MLIRError` that parsing or verifying a text raised."""
    first = error.error_diagnostics[0]
    cause = brief(first.message, _LONGEST_CAUSE)
    if unknown := _UNKNOWN_OPERATION.search(cause):
        cause = f"{cause.partition('. If this')[0] if unknown[1] else cause}; it is not StableHLO, or {_OTHER_RELEASE}"
    refusal, found = MalformedModule(cause), place(first.location)
    return in_text(refusal, found) if found else located(refusal, f"at {brief(first.location)}")


@contextmanager
def blaming_the_bytecode() -> Iterator[None]:
    """Turn an exception from MLIR's bindings into a refusal. Damaged bytecode makes them fail in several ways."""
    try:
        yield
    except ModuleError:
        raise
    except (ir.MLIRError, RuntimeError, ValueError) as error:
        found = getattr(error, "error_diagnostics", None)
        cause = brief(found[0].message if found else _split(str(error))[1], _LONGEST_CAUSE)
        raise MalformedModule(f"the MLIR bytecode is damaged, cut short, or {_OTHER_RELEASE}: {cause}") from error


def conversion_error(report: str) -> ModuleError:
    """Return the refusal for the report of a failed conversion. Such a report goes on to print the operation."""
    start, cause = _split(report)
    if "dense_resource<" in report and "dense elements" in cause:
        return in_text(MalformedModule(_ELIDED_CONSTANT), start)
    return in_text(UnsupportedModule(f"the module cannot be converted to HLO: {brief(cause, _LONGEST_CAUSE)}"), start)


def _split(report: str) -> tuple[TextPlace | None, str]:
    """Return the place and the cause of the first error in a report of jaxlib's."""
    found = _FIRST_ERROR.match(report)
    assert found
    return TextPlace(int(found[1]), int(found[2])) if found[1] else None, found[3]
