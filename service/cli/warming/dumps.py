"""Picks the modules in the folders that JAX and XLA dump to, and turns each into what a JAX process would ask for.

A process under `hlokiln.enable` asks for the StableHLO that JAX lowered, converted by its own jaxlib. Both kinds of
folder hold that StableHLO, so it is preferred to XLA's own HLO, which leaves out large constants and decomposes some
operations differently. It is converted here if jaxlib is installed, because this environment is more likely than the
service's to have the program's release of jaxlib, and releases convert some operations differently too.
"""

import re
from collections.abc import Sequence
from pathlib import Path

from hlokiln.adapters.repeatable import repeatable
from hlokiln.errors import UnsupportedModule
from hlokiln.names import WRAPPER_TARGET
from service.cli.warming.dump_names import name_in_dump

_JAX_FILE = re.compile(r"jax_ir\d+_.*_compile\.mlir")
_XLA_STEM = r"(?:\d+\.)?module_\d+\..+"
_XLA_FILE = re.compile(rf"({_XLA_STEM})\.before_optimizations\.(?:hlo\.pb|txt)")
_XLA_FORMS = ("/module.mlir", ".before_optimizations.hlo.pb", ".before_optimizations.txt")
"""What follows the stem in the files that hold one unoptimised module, with the best form first."""
# The target as MLIR, HLO text and the binary proto write it. In the proto, it follows its field's tag and its length.
_WRAPPER = re.compile(rb'(?:custom_call @|custom_call_target="|\xe2\x01.)%b\b' % WRAPPER_TARGET.encode(), re.DOTALL)
_MODULE_NAME = re.compile(r'(?m)^module @(?:"[^"]*"|\S+)')


def select(children: Sequence[Path]) -> list[Path]:
    """Return one file for each unoptimised module that was dumped among a folder's children."""
    chosen = [path for path in children if _JAX_FILE.fullmatch(path.name)]
    stems = {path.with_name(found[1]): None for path in children if (found := _XLA_FILE.fullmatch(path.name))}
    for stem in stems:
        forms = (Path(f"{stem}{form}") for form in _XLA_FORMS)
        chosen.append(next(path for path in forms if path.is_symlink() or path.exists()))
    return chosen


def is_wrapper(path: Path) -> bool:
    """Return whether the file is a dump of a module that only calls hlokiln's code."""
    is_dump = _is_stablehlo_dump(path) or _XLA_FILE.fullmatch(path.name)
    return bool(is_dump and path.is_file() and _WRAPPER.search(path.read_bytes()))


def request_body(path: Path) -> bytes:
    """Return what to send for a file. That is the file as it stands, unless it is a dump of StableHLO."""
    if not _is_stablehlo_dump(path):
        return path.read_bytes()
    text = path.read_text(encoding="utf-8-sig", errors="replace")
    name = name_in_dump(text)
    try:
        from hlokiln.adapters.jax_hlo import to_hlo

        return repeatable(to_hlo(text), name)
    except (ImportError, UnsupportedModule):  # The service's jaxlib gets its turn, and reports any error.
        escaped = "".join(f"\\{byte:02X}" for byte in name.encode())
        return _MODULE_NAME.sub(lambda _: f'module @"{escaped}"', text, count=1).encode()


def _is_stablehlo_dump(path: Path) -> bool:
    in_xlas_dump = path.name == "module.mlir" and re.fullmatch(_XLA_STEM, path.parent.name)
    return bool(in_xlas_dump or _JAX_FILE.fullmatch(path.name))
